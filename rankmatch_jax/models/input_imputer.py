"""Imputes the features of an absent image from the other images of its sample."""

import itertools
from typing import Any

import numpy as np

from rankmatch_jax.models.base import serializable
from rankmatch_jax.utils.arrays import get_array_namespace

MAX_ABSENT_MEAN_SQUARE = 1e-4  # The standardized features of a present image have about 1.


def compute_presence_mask(features: Any) -> Any:
    """Returns the `[rows, 1]` mask of the rows whose standardized features are not all zero.

    `NamedInput` outputs the mean for an absent image, which standardization maps to zero.
    """
    return (features * features).mean(1, keepdims=True) > MAX_ABSENT_MEAN_SQUARE


@serializable
class InputImputer:
    """Replaces an absent input's features by the mean of their regressions on the present inputs.

    With the mean alone, a sample that lacks one of two similar views would get half of its signal.

    Attributes:
      axes: For each input, the map to its principal components, `[feature_dim, axes]`.
      weights: For each input, the regression of all inputs' components on its own,
        `[axes, total axes]`.
      loadings: For each input, the map from its components to its features, `[axes, feature_dim]`.
    """

    axes: tuple[np.ndarray, ...]
    weights: tuple[np.ndarray, ...]
    loadings: tuple[np.ndarray, ...]

    def __call__(self, features: Any) -> Any:
        """Imputes standardized `[rows, columns]` features. Columns after the inputs' are kept."""
        xp = get_array_namespace(features)
        bounds = np.cumsum([0, *map(len, self.axes)]).tolist()
        blocks = [features[:, start:stop] for start, stop in itertools.pairwise(bounds)]
        masks = [compute_presence_mask(block) for block in blocks]
        inputs = zip(blocks, self.axes, self.weights, strict=True)
        scores: Any = sum((block @ axes) @ weights for block, axes, weights in inputs)
        scores = scores / xp.maximum(sum(mask.astype(scores.dtype) for mask in masks), 1)
        outputs, start = [], 0
        for block, mask, loadings in zip(blocks, masks, self.loadings, strict=True):
            estimate = scores[:, start : start + len(loadings)] @ loadings
            outputs.append(xp.where(mask, block, estimate))
            start += len(loadings)
        if bounds[-1] < features.shape[1]:
            outputs.append(features[:, bounds[-1] :])
        return xp.concatenate(outputs, axis=1)
