"""Builds the components of the probe's kernel from the reference set, without labels."""

from typing import NamedTuple

import numpy as np

from rankmatch_jax.models import kernels
from rankmatch_jax.models.kernels import KernelInputs, LinearKernel

PRINCIPAL_AXIS_COUNT = 128
REFERENCE_ROWS_PER_NEIGHBOR = 50
REFERENCE_PRIOR_WEIGHT = 2.0  # For components that depend on the reference set's distribution.
RAMP_COUNT = 12


class KernelComponent(NamedTuple):
    """One summand of the probe's kernel, with the constants that define its prior.

    Attributes:
      kernel: The covariance function.
      variance: The divisor of the squared features that normalizes the kernel, `[]` or
        `[features]`.
      prior_weight: The prior weight, relative to that of the other components.
      ard_indices: The index of the automatic relevance determination (ARD) weight that scales each
        feature, `[features]`; None for no ARD.
    """

    kernel: kernels.Kernel
    variance: float | np.ndarray
    prior_weight: float = 1.0
    ard_indices: np.ndarray | None = None


def compute_principal_axes(
    features: np.ndarray, column_weights: np.ndarray, axis_count: int = PRINCIPAL_AXIS_COUNT
) -> np.ndarray:
    """Computes a randomized PCA of `features * column_weights` (Halko et al., 2011).

    Args:
      features: Centered features, `[rows, feature_dim]`.
      column_weights: `[feature_dim]`.
      axis_count: The maximum number of axes. Those with negligible variance are dropped.

    Returns:
      The `[feature_dim, axes]` matrix that maps `features` to the principal components.
    """
    row_count, dtype = len(features), features.dtype
    axis_count = min(axis_count, *features.shape)
    squared_weights = column_weights[:, None].astype(dtype) ** 2
    if row_count > (sketch_dim := axis_count + 32):
        sketch = np.random.default_rng(0).normal(size=(row_count, sketch_dim)).astype(dtype)
        range_basis = np.linalg.qr(features @ (squared_weights * (features.T @ sketch)))[0]
    else:
        range_basis = np.eye(row_count, dtype=dtype)
    loadings = features.T @ range_basis
    covariance = (loadings.T @ (squared_weights * loadings)).astype(float)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    indices = np.flatnonzero(eigenvalues > 1e-6 * max(eigenvalues[-1], 1e-12))[::-1][:axis_count]
    rotation = (eigenvectors[:, indices] / np.sqrt(eigenvalues[indices])).astype(dtype)
    return squared_weights * (loadings @ rotation)


def _compute_total_variance(features: np.ndarray) -> float:
    return max(features.var(0).sum(), 1e-12)


def make_linear_component(
    columns: slice | np.ndarray, prior_weight: float = 1.0
) -> KernelComponent:
    """Returns a linear kernel on standardized columns: indices, or a slice with both bounds."""
    return KernelComponent(
        kernel=LinearKernel(columns),
        variance=len(np.r_[columns]),
        prior_weight=prior_weight,
    )


def make_pca_component(features: np.ndarray, axes: LinearKernel) -> KernelComponent:
    """Returns a linear kernel on principal components, each times its standard deviation."""
    scores = axes.project_features(features)
    return KernelComponent(
        kernel=axes.apply_coefficients(np.diag(scores.std(0))),
        variance=_compute_total_variance(scores * scores.std(0)),
        prior_weight=REFERENCE_PRIOR_WEIGHT,
    )


def make_cca_component(
    features: np.ndarray, first_axes: LinearKernel, second_axes: LinearKernel
) -> KernelComponent:
    """Builds a linear kernel by canonical correlation analysis (CCA) of two sets of axes.

    Args:
      features: Standardized features of the reference set, `[references, feature_dim]`.
      first_axes: Principal axes of some columns, which are given as indices.
      second_axes: Likewise for other columns.

    Returns:
      A component on the canonical variates, each times the 8th power of its correlation.
    """

    def whiten_scores(axes: LinearKernel) -> tuple[np.ndarray, np.ndarray]:
        scores = axes.project_features(features)
        variances = scores.var(0)
        scale = np.sqrt(variances + 0.02 * variances.max() + 1e-20)
        return scores / scale, axes.weights / scale

    first_scores, first_weights = whiten_scores(first_axes)
    second_scores, second_weights = whiten_scores(second_axes)
    cross_covariance = first_scores.T @ second_scores / len(features)
    left, correlations, right = np.linalg.svd(cross_covariance, full_matrices=False)
    left, right = left * correlations**8, right.T * correlations**8
    weights = np.zeros((features.shape[1], len(correlations)), features.dtype)
    weights[first_axes.columns] += first_weights @ left
    weights[second_axes.columns] += second_weights @ right
    columns = np.unique(np.r_[first_axes.columns, second_axes.columns])
    return KernelComponent(
        kernel=LinearKernel(columns=columns, weights=weights[columns]),
        variance=_compute_total_variance(first_scores @ left + second_scores @ right),
        prior_weight=REFERENCE_PRIOR_WEIGHT,
    )


def make_matern_component(reference: KernelInputs, columns: slice) -> KernelComponent:
    """Returns a Matérn kernel on some projection columns, with an ARD weight for each."""
    projections = reference.projections[:, columns]
    column_count = projections.shape[1]
    kernel = kernels.MaternKernel(
        inverse_lengthscales=np.ones(column_count),
        inducing_points=np.empty((0, column_count)),
        weights=np.empty((0, 0)),
        start_column=columns.start,
    )
    variance = _compute_total_variance(projections)
    return KernelComponent(kernel=kernel, variance=variance, ard_indices=np.arange(column_count))


def make_piecewise_linear_component(
    reference: KernelInputs, columns: slice
) -> KernelComponent | None:
    """Returns an additive kernel with knots at each column's quantiles; None if all are equal."""
    levels = np.linspace(0, 1, RAMP_COUNT + 1)
    quantiles = np.quantile(reference.projections[:, columns], levels, axis=0)
    knots = [np.unique(column) for column in quantiles.T]
    widths = [np.diff(column_knots) for column_knots in knots]
    ard_indices = np.repeat(np.arange(len(knots)), list(map(len, widths)))
    if not len(ard_indices):
        return None
    kernel = kernels.PiecewiseLinearKernel(
        column_indices=columns.start + ard_indices,
        starts=np.concatenate([column_knots[:-1] for column_knots in knots]),
        widths=np.concatenate(widths),
    )
    column_variances = np.bincount(ard_indices, kernel.compute_features(reference).var(0))
    variance = len(knots) * column_variances[ard_indices]
    return KernelComponent(kernel=kernel, variance=variance, ard_indices=ard_indices)


def make_knn_component(
    reference: KernelInputs,
    columns: slice,
    max_neighbors: int,
    value_scale: np.ndarray | float = 1.0,
    prior_weight: float = REFERENCE_PRIOR_WEIGHT,
) -> KernelComponent | None:
    """Builds a kernel on projections that are denoised by averaging their nearest neighbors.

    Args:
      reference: The reference set.
      columns: The projection columns that are searched and averaged.
      max_neighbors: The maximum effective number of neighbors. Twice as many are retrieved,
        since their weights decrease to 0.
      value_scale: Multiplies the averaged values but not the search keys, `[]` or `[columns]`.
      prior_weight: The component's prior weight.

    Returns:
      The component, or None for fewer than `REFERENCE_ROWS_PER_NEIGHBOR` reference rows.
    """
    projections = reference.projections[:, columns]
    neighbor_count = min(max_neighbors, len(projections) // REFERENCE_ROWS_PER_NEIGHBOR)
    if not neighbor_count:
        return None
    kernel = kernels.KnnKernel(
        reference_features=projections.astype(np.float16),
        values=projections * value_scale,
        neighbor_count=2 * neighbor_count,
        start_column=columns.start,
    )
    subset = KernelInputs(reference.features[:256], reference.projections[:256])
    variance = _compute_total_variance(kernel.compute_features(subset))
    return KernelComponent(kernel=kernel, variance=variance, prior_weight=prior_weight)
