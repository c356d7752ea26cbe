"""Fits the regressions between the images of a sample, on the reference set and without labels."""

from collections.abc import Sequence

import numpy as np

from rankmatch_jax.learners.probe.components import compute_principal_axes
from rankmatch_jax.models.encoder import FeatureSlice
from rankmatch_jax.models.input_imputer import InputImputer, compute_presence_mask

MAX_AXIS_COUNT = 32
MIN_ROWS_PER_AXIS = 5


def _fit_shrunk_regression(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Regresses each column of `y` on the leading columns of `x`, with James-Stein shrinkage.

    Returns:
      `[x columns, y columns]`, near 0 where `x` explains no more than it would by chance.
    """
    weights = np.zeros((x.shape[1], y.shape[1]), np.float32)
    x = x[:, : len(x) // MIN_ROWS_PER_AXIS].astype(float)
    if x.size:
        coefficients = np.linalg.lstsq(x, y)[0]
        fitted = x @ coefficients
        chance = ((y - fitted) ** 2).sum(0) * x.shape[1] / (len(x) - x.shape[1])
        shrinkage = 1 - chance / np.maximum((fitted**2).sum(0), 1e-12)
        weights[: x.shape[1]] = coefficients * shrinkage.clip(min=0)
    return weights


def fit_input_imputer(
    features: np.ndarray, input_slices: Sequence[Sequence[FeatureSlice]]
) -> InputImputer:
    """Fits an imputer.

    Args:
      features: Standardized features of the reference set, `[references, feature_dim]`.
      input_slices: The slices of each image or volume, which are adjacent and start at column 0.
    """
    all_axes, all_scores, loadings, masks = [], [], [], []
    for slices in input_slices:
        block = features[:, slices[0].columns.start : slices[-1].columns.stop]
        widths = np.array([s.columns.stop - s.columns.start for s in slices])
        axes = compute_principal_axes(block, np.repeat(widths**-0.5, widths), MAX_AXIS_COUNT)
        axes = axes if axes.size else np.zeros((block.shape[1], 1), np.float32)
        scores = block @ axes
        all_axes.append(axes)
        all_scores.append(scores)
        loadings.append(np.linalg.pinv(scores) @ block)
        masks.append(compute_presence_mask(block)[:, 0])
    inputs = list(zip(all_scores, masks, strict=True))
    weights = [
        np.hstack([_fit_shrunk_regression(x[mask & other], y[mask & other]) for y, other in inputs])
        for x, mask in inputs
    ]
    return InputImputer(axes=tuple(all_axes), weights=tuple(weights), loadings=tuple(loadings))
