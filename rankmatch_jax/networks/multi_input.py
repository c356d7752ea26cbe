"""Batches of several inputs, and their conversion to one batch for a shared backbone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# The positions of the slices along an axis, as fractions of its length. Each is a color channel.
SLICE_POSITIONS = (0.38, 0.5, 0.62)
FEATURE_MEAN_MOMENTUM = 0.9


class MultiInput(NamedTuple):
    """A network's inputs for samples that have several images or volumes, or metadata.

    Attributes:
      pixels: One `[batch, *input_shape]` array for each image or volume input.
      is_present: Whether each of those inputs is present, `[batch, inputs]`.
      metadata: Scaled metadata, `[batch, metadata_dim]`, or None.
    """

    pixels: tuple[Any, ...]
    is_present: Any
    metadata: Any = None


def _pad_to_shape(x: Array, shape: Sequence[int]) -> Array:
    """Pads a batch with zeros on both sides of each axis, to `[batch, *shape]`."""
    margins = [target - length for target, length in zip(shape, x.shape[1:], strict=True)]
    if not any(margins):
        return x
    return jnp.pad(x, [(0, 0), *((margin // 2, margin - margin // 2) for margin in margins)])


def get_common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Returns the maximum of `shapes` on each axis."""
    return tuple(max(lengths) for lengths in zip(*shapes, strict=True))


def interleave_batches(batches: Sequence[Array]) -> Array:
    """Pads `batches` to a common shape, and returns `[batch * len(batches), *shape]`, by sample."""
    shape = get_common_shape([x.shape[1:] for x in batches])
    return jnp.stack([_pad_to_shape(x, shape) for x in batches], axis=1).reshape(-1, *shape)


def extract_slices(volumes: Array) -> Array:
    """Converts volumes to one square image for each axis, whose channels are parallel slices.

    Args:
      volumes: `[batch, right, anterior, superior, 1]`.

    Returns:
      `[batch * 3, side, side, 3]`, ordered by sample, where `side` is the longest axis. Superior
      or anterior is on top.
    """
    side, images = max(volumes.shape[1:4]), []
    for axis in (1, 2, 3):
        indices = [int(position * volumes.shape[axis]) for position in SLICE_POSITIONS]
        slices = [jax.lax.index_in_dim(volumes, index, axis, keepdims=False) for index in indices]
        image = jnp.concatenate(slices, -1).swapaxes(1, 2)[:, ::-1]
        images.append(_pad_to_shape(image, (side, side, len(slices))))
    return interleave_batches(images)


def fuse_features(
    x: MultiInput, features: Array, running_mean: Array, train: bool
) -> tuple[Array, Array]:
    """Replaces the features of absent inputs by their mean, and appends the metadata.

    Like BatchNorm, training uses the mean of the batch, and inference its moving average. So a
    sample may lack an input that every training sample had.

    Args:
      x: The batch. In training, an absent input must have the pixels of a present one.
      features: The backbone's output for each input, concatenated, `[batch, inputs * width]`.
      running_mean: The moving average of `features`, `[inputs * width]`.
      train: Whether to use the batch mean and update `running_mean`.

    Returns:
      The head's input, `[batch, inputs * width + metadata_dim]`, and the next `running_mean`.
    """
    mean = running_mean
    if train:
        mean = jax.lax.stop_gradient(features.mean(0))
        running_mean = mean + FEATURE_MEAN_MOMENTUM * (running_mean - mean)
    deviations = (features - mean).reshape(-1, len(x.pixels), len(mean) // len(x.pixels))
    features = mean + (deviations * x.is_present[..., None]).reshape(-1, len(mean))
    if x.metadata is not None:
        features = jnp.concatenate([features, x.metadata], axis=-1)
    return features, running_mean
