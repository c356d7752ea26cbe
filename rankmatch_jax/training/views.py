"""Builds the augmented views of a batch, and splits the network's outputs by view."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.augment import images, vectors, volumes
from rankmatch_jax.data.decoding.input_spec import ImageSpec, InputSpec, VolumeSpec
from rankmatch_jax.methods.interface import Output, View
from rankmatch_jax.networks.multi_input import MultiInput, interleave_batches
from rankmatch_jax.training.config import AugmentConfig


def augment_batch(
    config: AugmentConfig, input_spec: InputSpec, strength: str, key: Array, x: Any
) -> Any:
    """Augments a batch of images, volumes or vectors.

    Args:
      config: The enabled augmentations and their magnitudes.
      input_spec: Selects the augmentation functions.
      strength: "weak" or "strong".
      key: A PRNG key.
      x: `[batch, *input_shape]`, or a `MultiInput`, whose metadata is not augmented.

    Returns:
      A batch like `x`. The volumes of a `MultiInput` are padded to a common shape.
    """
    if not config.enabled:
        return x
    if isinstance(x, MultiInput):
        part_spec, count = next(iter(input_spec.parts.values())), len(x.pixels)
        pixels = augment_batch(config, part_spec, strength, key, interleave_batches(x.pixels))
        pixels = pixels.reshape(-1, count, *pixels.shape[1:])
        return x._replace(pixels=tuple(jnp.unstack(pixels, axis=1)))
    match input_spec, strength:
        case ImageSpec(), "weak":
            return images.weak(key, x, config.flip, config.shift)
        case ImageSpec(), _:
            flags = config.color, config.geometry, config.cutout
            return images.strong(key, x, config.flip, config.shift, config.operations, *flags)
        case VolumeSpec(), "weak":
            return volumes.weak(key, x, config.flip)
        case VolumeSpec(), _:
            return volumes.strong(key, x, config.flip)
        case _, "weak":
            return vectors.weak(key, x, config.noise)
    return vectors.strong(key, x, config.noise, config.drop)


def _concatenate_batches(batches: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *batches)


def make_views(
    config: AugmentConfig,
    input_spec: InputSpec,
    views: Mapping[str, View],
    key: Array,
    sources: Mapping[str, Any],
) -> Any:
    """Concatenates the augmented views, so that one forward pass computes all of them.

    Args:
      config: The enabled augmentations and their magnitudes.
      input_spec: Selects the augmentation functions.
      views: The requested views, by name.
      key: A PRNG key.
      sources: The "labeled" and "unlabeled" inputs, each `[batch, *input_shape]` or a
        `MultiInput`.

    Returns:
      `[sum of copies * batch over the views, *input_shape]`, or a `MultiInput` of that length.
    """
    batches = []
    for index, view in enumerate(views.values()):
        x = _concatenate_batches([sources[view.source]] * (view.copies or 1))
        strength = config.labeled if view == View("labeled") else view.augment
        view_key = jax.random.fold_in(key, index)
        batches.append(augment_batch(config, input_spec, strength, view_key, x))
    return _concatenate_batches(batches)


def split_outputs(
    views: Mapping[str, View], sources: Mapping[str, Any], output: Output
) -> dict[str, Output]:
    """Inverts the concatenation of `make_views`.

    Args:
      views: As passed to `make_views`.
      sources: As passed to `make_views`.
      output: Arrays of shape `[..., concatenated batch, dim]`.

    Returns:
      By view, arrays of shape `[..., batch, dim]`, or `[..., copies, batch, dim]` if it has copies.
    """
    outputs, start = {}, 0
    for name, view in views.items():
        batch_size = len(jax.tree.leaves(sources[view.source])[0])
        shape = (view.copies, batch_size) if view.copies else (batch_size,)
        stop = start + math.prod(shape)
        arrays = (x[..., start:stop, :].reshape(*x.shape[:-2], *shape, x.shape[-1]) for x in output)
        outputs[name], start = Output(*arrays), stop
    return outputs
