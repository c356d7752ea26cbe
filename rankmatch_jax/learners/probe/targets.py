"""Converts labels to the latent targets of the Gaussian process."""

import numpy as np

from rankmatch_jax.learners.probe.gaussian_process import MAX_INDUCING_POINTS
from rankmatch_jax.learners.probe.missing import group_columns_by_missing_rows
from rankmatch_jax.tasks import Task

MAX_SEPARATE_TARGETS = 8  # Up to this count, each target has its own hyperparameters and bins.
MAX_MISSING_FRACTION = 0.3  # Above this, fitting a column on its observed rows alone is cheaper.


def apply_power_transform(targets: np.ndarray, power: float) -> np.ndarray:
    """Returns `targets ** power`, or `log(targets)` if `power` is 0."""
    return targets**power if power else np.log(targets)


def standardize_targets(task: Task, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centers and scales `[rows, columns]` targets, ignoring NaN.

    Returns:
      The standardized targets and the `[columns]` scale, which the classes of a distribution share.
    """
    variance = np.nanvar(targets, axis=0)
    if task.is_distribution:
        variance[:] = variance.mean()
    scale = np.where(variance > 1e-24 * np.nanmean(targets**2, axis=0), np.sqrt(variance), 1)
    return (targets - np.nanmean(targets, axis=0)) / scale, scale


def group_target_columns(targets: np.ndarray) -> list[list[int]]:
    """Returns the sets of columns that share kernel hyperparameters and one factorization.

    Up to `MAX_SEPARATE_TARGETS` columns are fitted separately. Of more, all mostly observed columns
    are one set, and the others are grouped by their missing rows. Unobserved columns are in no set.
    """
    row_count, column_count = targets.shape
    if column_count <= MAX_SEPARATE_TARGETS:
        return [[column] for column in np.flatnonzero(~np.isnan(targets).all(0)).tolist()]
    dense_columns, sparse_sets = list[int](), []
    for columns, missing in group_columns_by_missing_rows(targets):
        if len(missing) <= min(MAX_MISSING_FRACTION * row_count, MAX_INDUCING_POINTS):
            dense_columns += columns
        elif len(missing) < row_count:
            sparse_sets.append(columns)
    return [sorted(dense_columns), *sparse_sets] if dense_columns else sparse_sets
