"""The posterior mean in weight space, with closed-form leave-one-group-out predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from rankmatch_jax.learners.probe.missing import compute_inverse_root, group_columns_by_missing_rows

STUDENT_T_DOF = 4.0  # Degrees of freedom of the noise distribution, which downweights outliers.


class Posterior(NamedTuple):
    """The `[features, columns]` coefficients and `[rows, columns]` predictions of a ridge fit."""

    coefficients: np.ndarray
    out_of_fold_predictions: np.ndarray


def _compute_group_errors(hat_factor: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Returns a group's held-out errors, `inv(I - hat_factor @ hat_factor.T) @ residuals`."""
    row_count, feature_count = hat_factor.shape
    if row_count <= feature_count:
        return np.linalg.solve(np.eye(row_count) - hat_factor @ hat_factor.T, residuals)
    # The Woodbury identity limits the system to `feature_count` equations.
    capacitance = np.eye(feature_count) - hat_factor.T @ hat_factor
    return residuals + hat_factor @ np.linalg.solve(capacitance, hat_factor.T @ residuals)


def _solve_ridge(
    design: np.ndarray,
    targets: np.ndarray,
    noise_variances: np.ndarray,
    groups: Sequence[np.ndarray] = (),
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits a weighted ridge regression to the observed cells of each column of `targets`.

    Args:
      design: `[rows, features]`.
      targets: `[rows, columns]`, NaN where missing.
      noise_variances: `[rows]`.
      groups: Sets of row indices that are held out together. Other rows, and those of a
        group that has all of a column's labels, are held out alone.

    Returns:
      The coefficients `[features, columns]`, the held-out errors `[rows, columns]`, and one minus
      each cell's leverage `[rows, columns]`. The last two are NaN where `targets` is.
    """
    std = np.sqrt(noise_variances)[:, None]
    weighted = design / std
    factor = linalg.cholesky(weighted.T @ weighted + np.eye(design.shape[1]), lower=True)
    # The hat matrix of `targets / std` is `hat_factor @ hat_factor.T`.
    hat_factor = linalg.solve_triangular(factor, weighted.T, lower=True, overwrite_b=True).T
    leverage = (hat_factor**2).sum(1)
    imputed = np.nan_to_num(targets) / std
    errors, complements = np.empty(targets.shape), np.empty(targets.shape)
    for columns, missing in group_columns_by_missing_rows(targets):
        # Without the missing rows, the hat matrix gains `correction @ correction.T`.
        missing_factor = hat_factor[missing]
        inverse_root, _ = compute_inverse_root(
            np.eye(len(missing)) - missing_factor @ missing_factor.T
        )
        correction = hat_factor @ (missing_factor.T @ inverse_root)
        scaled = imputed[:, columns]
        scaled[missing] = inverse_root @ (correction.T @ scaled)
        imputed[:, columns] = scaled
        residuals = scaled - hat_factor @ (hat_factor.T @ scaled)
        complement = np.maximum(1 - leverage - (correction**2).sum(1), 1e-12)[:, None]
        complement[missing] = np.nan
        held_out_errors = residuals / complement
        observed_mask = ~np.isnan(complement[:, 0])
        for group in groups:
            indices = group[observed_mask[group]]
            if 1 < len(indices) < len(targets) - len(missing):
                block = np.hstack([hat_factor[indices], correction[indices]])
                held_out_errors[indices] = _compute_group_errors(block, residuals[indices])
        errors[:, columns], complements[:, columns] = std * held_out_errors, complement
    return linalg.cho_solve((factor, True), design.T @ (imputed / std)), errors, complements


def compute_posterior(
    design: np.ndarray,
    targets: np.ndarray,
    noise_variance: float,
    group_ids: np.ndarray,
    tuned_column_count: int | None = None,
    is_robust: bool = True,
) -> Posterior:
    """Fits a ridge regression, with one reweighting step for Student's t noise.

    Args:
      design: `[rows, features]`, such that `design @ design.T` is the kernel matrix.
      targets: `[rows, columns]`, NaN where missing.
      noise_variance: The noise variance of a row that is not an outlier.
      group_ids: `[rows]`. Rows with the same value are held out together.
      tuned_column_count: The number of leading columns to which `noise_variance` applies, and on
        which outliers are detected; None for all.
      is_robust: Whether to apply the reweighting step.

    Returns:
      The coefficients and the out-of-fold predictions, which are NaN where `targets` is.
    """
    variances = np.full(len(targets), noise_variance)
    if is_robust:
        _, errors, complements = _solve_ridge(design, targets[:, :tuned_column_count], variances)
        squared_scores = np.nanmean(errors**2 * complements, axis=1) / noise_variance
        inflation = np.maximum(squared_scores - 1, 0) / (STUDENT_T_DOF + 1)
        variances += inflation * noise_variance / np.nanmean(complements, axis=1)

    order = np.argsort(group_ids, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(group_ids[order])) + 1)
    groups = [group for group in groups if len(group) > 1]
    coefficients, errors, _ = _solve_ridge(design, targets, variances, groups)
    return Posterior(coefficients=coefficients, out_of_fold_predictions=targets - errors)
