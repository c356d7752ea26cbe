"""Attributes a prediction to regions of an image or volume, by coarse-to-fine occlusion.

Occlusion needs only the model's prediction function, so it also serves models without a gradient.

Reference: Zeiler and Fergus, "Visualizing and understanding convolutional networks", ECCV 2014.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

# The first round covers the input with 4 x 4 or 2 x 2 x 2 regions. Each later one adds 8.
MIN_REGION_COUNT, DEFAULT_REGION_COUNT, ROUND_REGION_COUNT = 16, 24, 8

Region = tuple[slice, ...]  # One slice for each spatial axis.
PredictFn = Callable[[Iterable[np.ndarray]], np.ndarray]  # Maps inputs to `[inputs, targets]`.


class Attribution(NamedTuple):
    """The evidence for one prediction in one image or volume.

    Attributes:
      heatmap: Each pixel's share of the attribution, `[*spatial]` float32. It sums to 1, or is all
        0 if no occlusion changes the prediction.
      top_region: The region whose occlusion changes the prediction most.
      top_change: The prediction with `top_region` occluded minus the prediction, `[targets]`.
    """

    heatmap: np.ndarray
    top_region: Region
    top_change: np.ndarray


def bisect_region(region: Region) -> list[Region]:
    """Halves `region` along each axis that is longer than one pixel."""
    edges = [sorted({axis.start, (axis.start + axis.stop) // 2, axis.stop}) for axis in region]
    halves = [[slice(*bounds) for bounds in itertools.pairwise(axis)] for axis in edges]
    return list(itertools.product(*halves))


def make_grid(shape: Sequence[int], depth: int = 2) -> list[Region]:
    """Partitions a spatial `shape` into `2 ** depth` regions along each axis."""
    regions = [tuple(slice(0, length) for length in shape)]
    for _ in range(depth):
        regions = [child for region in regions for child in bisect_region(region)]
    return regions


def synthesize_background(pixels: np.ndarray) -> np.ndarray:
    """Tiles the input's most typical region, mirrored, to the shape of `[*spatial, channels]`.

    That region's channel means and standard deviations are the nearest to their medians over
    `make_grid`. A flat color would itself be an object on a textured background.
    """
    axes = tuple(range(pixels.ndim - 1))
    tiles = [pixels[region] for region in make_grid(pixels.shape[:-1])]
    statistics = np.array([np.concatenate([tile.mean(axes), tile.std(axes)]) for tile in tiles])
    tile = tiles[np.abs(statistics - np.median(statistics, axis=0)).sum(1).argmin()]
    padding = [(0, length) for length in np.subtract(pixels.shape, tile.shape)]
    return np.pad(tile, padding, mode="symmetric")


def occlude_regions(
    values: np.ndarray, regions: Iterable[Region], background: np.ndarray
) -> np.ndarray:
    """Returns a copy of `values` whose `regions` are those of `background`, of the same shape."""
    occluded = values.copy()
    for region in regions:
        occluded[region] = background[region]
    return occluded


def compute_attribution(
    predict: PredictFn,
    pixels: np.ndarray,
    region_count: int = DEFAULT_REGION_COUNT,
    pools_targets: bool = True,
) -> Attribution:
    """Measures how much the prediction changes when each region is occluded.

    A region of the initial grid scores `sum_t |f_t(occluded) - f_t(pixels)|`. Each later round
    bisects the regions with the highest scores, and divides their scores among their children in
    proportion to the children's own changes.

    Args:
      predict: The model's prediction function.
      pixels: An image or volume, `[*spatial, channels]`.
      region_count: The maximum number of occlusions, at least `MIN_REGION_COUNT`. Each costs one
        forward pass.
      pools_targets: Whether all targets are on one scale. If not, each has the same total weight.

    Returns:
      The heat map, and the occlusion with the largest effect.
    """
    background, (prediction,) = synthesize_background(pixels), predict([pixels])

    def measure_changes(regions: Sequence[Region]) -> np.ndarray:
        occluded = (occlude_regions(pixels, [region], background) for region in regions)
        return predict(occluded) - prediction

    regions = make_grid(pixels.shape[:-1], depth=2 if pixels.ndim == 3 else 1)
    changes = measure_changes(regions)
    target_weights = np.ones(len(prediction))
    if not pools_targets:
        target_weights /= np.maximum(np.abs(changes).sum(0), np.finfo(np.float32).tiny)
    leaves = list(zip(regions, np.abs(changes) @ target_weights, strict=True))
    parent_count = ROUND_REGION_COUNT // 2 ** (pixels.ndim - 1)
    for _ in range((region_count - len(regions)) // ROUND_REGION_COUNT):
        leaves.sort(key=lambda leaf: (len(bisect_region(leaf[0])) == 1, -leaf[1]))
        parents, leaves = leaves[:parent_count], leaves[parent_count:]
        families = [bisect_region(region) for region, _ in parents]
        children = list(itertools.chain.from_iterable(families))
        child_changes = measure_changes(children)
        child_scores = iter(np.abs(child_changes) @ target_weights)
        for (_, score), family in zip(parents, families, strict=True):
            child_weights = np.fromiter(child_scores, float, len(family)) + np.finfo(float).tiny
            leaves += zip(family, score * (child_weights / child_weights.sum()), strict=True)
        regions, changes = regions + children, np.concatenate([changes, child_changes])
    heatmap = np.zeros(pixels.shape[:-1], np.float32)
    total_score = sum(score for _, score in leaves) or 1
    for region, score in leaves:
        heatmap[region] = score / total_score / heatmap[region].size
    top_index = (np.abs(changes) @ target_weights).argmax()
    return Attribution(
        heatmap=heatmap, top_region=regions[top_index], top_change=changes[top_index]
    )
