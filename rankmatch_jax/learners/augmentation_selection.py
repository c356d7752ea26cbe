"""Selects the augmentations that preserve the targets, by the marginal likelihood of features."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from rankmatch_jax.augment.images import strong, weak
from rankmatch_jax.data.decoding.input_spec import ImageSpec, get_height_and_width
from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.probe import (
    GaussianProcessProbe,
    compute_linear_log_bayes_factor,
    read_features,
    standardize_targets,
)
from rankmatch_jax.models.featurizers import ImageResizer
from rankmatch_jax.training.config import AugmentConfig

WEAK_AUGMENTATIONS, STRONG_AUGMENTATIONS = ("flip", "shift"), ("color", "geometry", "cutout")
MIN_LABELS, MAX_LABELS = 10, 100
LOG_BAYES_FACTOR_MARGIN = 2.0  # A smaller difference in log evidence may be sampling noise.
# Pixel features with less log evidence than this, per target value, disable no augmentation.
# 0.1 is about 18% of the targets' variance, and 0.7 about 75%.
MIN_FLIP_EVIDENCE_PER_VALUE, MIN_EVIDENCE_PER_VALUE = 0.1, 0.7
MAX_IMAGE_SIZE = 32
MAX_TARGET_SUBSETS = 8
GRID_SIZES = (1, 2, 4, 8)
ORIENTATION_COUNT = 8

log = logging.getLogger(__name__)

_augment_weakly = jax.jit(weak, static_argnums=(2, 3))
# The flags of `STRONG_AUGMENTATIONS` are traced, so all three share one compilation.
_augment_strongly = jax.jit(strong, static_argnums=(2, 3, 4))


def disable_augmentations(config: AugmentConfig, enabled: Mapping[str, bool]) -> AugmentConfig:
    """Returns `config` with each key that is False in `enabled` set to False or 0."""
    disabled = {k: type(getattr(config, k))(0) for k, value in enabled.items() if not value}
    return dataclasses.replace(config, **disabled)


def _apply_augmentation(config: AugmentConfig, name: str, images: np.ndarray) -> np.ndarray:
    """Applies the augmentation `name` alone to uint8 `images`, `[batch, height, width, 3]`."""
    if name == "flip":
        return images[:, :, ::-1]
    key = jax.random.key(0)
    if name == "shift":
        return np.asarray(_augment_weakly(key, images, False, config.shift))
    flags = (name == other for other in STRONG_AUGMENTATIONS)
    return np.asarray(_augment_strongly(key, images, False, 0.0, config.operations, *flags))


def select_augmentations(
    names: Sequence[str],
    features: np.ndarray,
    extract_augmented: Callable[[str], np.ndarray],
    compute_evidence: Callable[[np.ndarray], float],
    min_evidence: float = -np.inf,
) -> dict[str, bool]:
    """Tests which augmentations preserve the targets.

    An augmentation is disabled if its features have less than half the evidence of the original
    features, or less than the change in the features has. A flip loses no information, so it is
    disabled if that change has at least half the evidence of the original features.

    Args:
      names: Keys under `augment`.
      features: The features of the original inputs, `[rows, features]`.
      extract_augmented: Maps a key to the features of the augmented inputs.
      compute_evidence: Maps features to the log Bayes factor of the targets against pure noise.
      min_evidence: If `features` have less evidence, every augmentation stays enabled.

    Returns:
      Whether each augmentation stays enabled.
    """
    enabled = dict.fromkeys(names, True)
    if (original_evidence := compute_evidence(features)) < min_evidence:
        return enabled
    for name in names:
        augmented = extract_augmented(name)
        change_evidence = compute_evidence(features - augmented)
        if name == "flip":
            enabled[name] = bool(
                change_evidence < max(original_evidence / 2, LOG_BAYES_FACTOR_MARGIN)
            )
        else:
            threshold = max(original_evidence / 2, change_evidence) - LOG_BAYES_FACTOR_MARGIN
            enabled[name] = bool(compute_evidence(augmented) > threshold)
        if not enabled[name]:
            log.info("Disabled augment.%s, because it changes the targets.", name)
    return enabled


def _pool_grid(maps: np.ndarray, grid_size: int) -> np.ndarray:
    """Averages `[batch, *spatial, channels]` over a grid that is symmetric under flips."""
    for axis in range(1, maps.ndim - 1):
        length = maps.shape[axis]
        weights = np.eye(length, dtype=np.float32).repeat(grid_size, 0)
        weights = weights.reshape(grid_size, length, length).mean(1)
        maps = np.moveaxis(np.tensordot(maps, weights, (axis, 1)), -1, axis)
    return maps.reshape(len(maps), -1)


def _normalize_maps(maps: np.ndarray) -> np.ndarray:
    return maps / (maps.max((1, 2, 3), keepdims=True) + 1e-12)


def _extract_feature_blocks(images: np.ndarray, grid_sizes: Sequence[int]) -> list[np.ndarray]:
    """Returns `[batch, width]` blocks: the foreground's centroid and, on each of `grid_sizes`, the
    mean color, foreground and gradient energy by orientation. Only the color depends on contrast.
    """
    colors = images.astype(np.float32) / 255
    background = np.median(colors, axis=(1, 2), keepdims=True)
    foreground = _normalize_maps(np.linalg.norm(colors - background, axis=-1, keepdims=True))
    vertical, horizontal = np.gradient(foreground, axis=(1, 2))
    angles = np.arange(ORIENTATION_COUNT, dtype=np.float32) * np.pi / ORIENTATION_COUNT
    energies = np.square(np.square(horizontal * np.cos(angles) + vertical * np.sin(angles)))
    mass = np.square(np.square(foreground[..., 0]))
    centroid = np.tensordot(mass, np.indices(mass.shape[1:]), ((1, 2), (1, 2)))
    blocks = [centroid / (mass.sum((1, 2))[:, None] + 1e-12)]
    for size in grid_sizes:
        blocks += [_pool_grid(maps, size) for maps in (colors, foreground)]
        blocks.append(_pool_grid(energies, size) ** 0.25)
    return blocks


def _compute_linear_evidence(
    block_widths: Sequence[int], targets: np.ndarray, features: np.ndarray
) -> float:
    """Returns the log evidence of a linear kernel per feature block, relative to pure noise."""
    std = features.std(0)
    standardized = (features - features.mean(0)) / np.where(std > 1e-4, std, 1)
    blocks = np.split(standardized, np.cumsum(block_widths)[:-1], axis=1)
    return compute_linear_log_bayes_factor(blocks, targets)


def _downsample_volume(batch: np.ndarray, size: int) -> np.ndarray:
    """Maps `[1, x, y, z, 1]` to `[size, size, size, 1]`."""
    return _pool_grid(batch, size).reshape(size, size, size, 1)


def _select_for_images(
    images: np.ndarray,
    target_subsets: Sequence[np.ndarray],
    config: AugmentConfig,
    names: Sequence[str],
) -> dict[str, bool]:
    """Tests each subset of the targets alone: a joint test misses a change in one of many.

    A linear model on a fine grid degrades under any shift or distortion, also one that preserves
    the targets. So "shift" is tested on the centroid, and the strong augmentations on
    whole-image statistics.
    """

    @functools.cache
    def extract_blocks(name: str, is_augmented: bool) -> list[np.ndarray]:
        inputs = _apply_augmentation(config, name, images) if is_augmented else images
        return _extract_feature_blocks(inputs, {"flip": GRID_SIZES, "shift": ()}.get(name, (1,)))

    def preserves_targets(name: str, targets: np.ndarray) -> bool:
        blocks = extract_blocks(name, False)
        per_value = MIN_FLIP_EVIDENCE_PER_VALUE if name == "flip" else MIN_EVIDENCE_PER_VALUE
        return select_augmentations(
            [name],
            np.hstack(blocks),
            lambda _: np.hstack(extract_blocks(name, True)),
            functools.partial(_compute_linear_evidence, [b.shape[1] for b in blocks], targets),
            min_evidence=max(per_value * targets.size, 2 * LOG_BAYES_FACTOR_MARGIN),
        )[name]

    return {name: all(preserves_targets(name, y) for y in target_subsets) for name in names}


def select_labeled_part(samples: Samples, input_name: str) -> Samples:
    """Returns at most `MAX_LABELS` rows that have the input `input_name`, with that input alone.

    All of them have the target that is most often observed.
    """
    inputs, indices = samples.inputs.get_part(input_name), samples.select_most_observed()[0]
    samples = dataclasses.replace(samples, inputs=inputs)
    return samples[samples.subsample_indices(indices[inputs.is_present[indices]], MAX_LABELS)]


def _standardize_observed_targets(samples: Samples) -> np.ndarray:
    """Returns the standardized target columns that every row of `samples` has."""
    columns = samples.select_most_observed()[1]
    return standardize_targets(samples.task, samples.targets[:, columns])[0]


def compute_pixel_evidence(samples: Samples, images: np.ndarray) -> float:
    """Returns the log Bayes factor of features of `images` against pure noise.

    Args:
      samples: The result of `select_labeled_part`.
      images: Their uint8 images, `[rows, height, width, 3]`.
    """
    blocks, targets = (
        _extract_feature_blocks(images, GRID_SIZES),
        _standardize_observed_targets(samples),
    )
    return _compute_linear_evidence([b.shape[1] for b in blocks], targets, np.hstack(blocks))


def _select_for_each_input(
    samples: Samples, names: Sequence[str], select: Callable[[Samples], Mapping[str, bool]]
) -> dict[str, bool]:
    """Enables the augmentations that `select` enables for every image or volume input."""
    subsets = (select_labeled_part(samples, x) for x in samples.inputs.input_spec.spatial_parts)
    selections = [select(subset) for subset in subsets if len(subset) >= MIN_LABELS]
    return {name: all(enabled.get(name, True) for enabled in selections) for name in names}


def select_by_probe(
    samples: Samples, probe: GaussianProcessProbe, config: AugmentConfig, names: Sequence[str]
) -> dict[str, bool]:
    """Runs `select_augmentations` on the features of pretrained encoders.

    Args:
      samples: Images; at most `MAX_LABELS` labeled rows of each input are read.
      probe: Provides the encoders and the marginal likelihood.
      config: The magnitudes of the augmentations.
      names: Keys under `augment`.

    Returns:
      Whether each augmentation stays enabled.
    """
    probe = dataclasses.replace(probe, pool_size=0)  # The copy leaves the cache of `probe` valid.
    # An image that does not predict the targets must not disable the augmentations of the others.
    has_several_images = len(samples.inputs.input_spec.spatial_parts) > 1
    min_evidence = 2 * LOG_BAYES_FACTOR_MARGIN if has_several_images else -np.inf

    def select(subset: Samples) -> dict[str, bool]:
        encoders, indices = probe.build_process(subset).featurizers, np.arange(len(subset))
        images = [subset.inputs.decode(encoder.decode_size)[indices] for encoder in encoders]

        def extract_augmented(name: str) -> np.ndarray:
            pairs = zip(encoders, images, strict=True)
            return np.hstack(
                [encoder(_apply_augmentation(config, name, x)) for encoder, x in pairs]
            )

        features = read_features(encoders, subset, indices).astype(np.float32)
        compute_evidence = functools.partial(probe.compute_log_bayes_factor, subset, indices)
        return select_augmentations(
            names, features, extract_augmented, compute_evidence, min_evidence
        )

    return _select_for_each_input(samples, names, select)


def select_by_pixels(
    samples: Samples, resizer: ImageResizer, config: AugmentConfig, names: Sequence[str]
) -> dict[str, bool]:
    """Runs `select_augmentations` on features of downsampled images, which need no weights.

    Args:
      samples: Images or volumes; at most `MAX_LABELS` labeled rows of each input are read.
      resizer: The network's featurizer.
      config: The magnitudes of the augmentations.
      names: Keys under `augment`; for volumes only "flip".

    Returns:
      Whether each augmentation stays enabled.
    """
    size = min(*get_height_and_width(resizer.size), MAX_IMAGE_SIZE)
    if size < 2:
        return dict.fromkeys(names, True)

    def select(subset: Samples) -> dict[str, bool]:
        inputs, targets = subset.inputs, _standardize_observed_targets(subset)
        columns = np.array_split(targets, min(targets.shape[1], MAX_TARGET_SUBSETS), axis=1)
        if isinstance(inputs.input_spec, ImageSpec):
            images = dataclasses.replace(resizer, size=size).featurize(inputs)
            return _select_for_images(images[np.arange(len(inputs))], columns, config, names)
        # A volume is flipped on each axis. That axis is the horizontal one of a mean projection.
        volumes = resizer.featurize(inputs)
        downsampled = (_downsample_volume(volumes[np.array([i])], size) for i in range(len(inputs)))
        projections = [[np.moveaxis(x, axis, 2).mean(0) for axis in range(3)] for x in downsampled]
        by_axis = np.swapaxes(np.array(projections), 0, 1)
        return {"flip": all(_select_for_images(x, columns, config, names)["flip"] for x in by_axis)}

    return _select_for_each_input(samples, names, select)
