"""Conformal calibration of an ensemble of a teacher and a student."""

import dataclasses

import numpy as np

from rankmatch_jax.diagnostics.conformal import (
    ConformalCalibration,
    calibrate_intervals,
    compute_residuals,
    compute_set_scores,
)
from rankmatch_jax.models.ensemble import DOMINANT_WEIGHT, Holdout
from rankmatch_jax.tasks import Task


def _sum_group_errors(task: Task, errors: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Returns sums of absolute errors, `[targets or 1, groups]`. A missing error counts as 0."""
    errors = np.nan_to_num(np.abs(errors))
    if task.pools_errors:
        errors = errors.mean(-1, keepdims=True)
    return np.stack([np.bincount(group_indices, column) for column in errors.T])


def _estimate_error_ratio(task: Task, holdout: Holdout) -> np.ndarray:
    """Returns the ensemble's mean absolute error over the teacher's, plus one standard error.

    The ensemble weight was selected on the same labels, which biases the plain ratio downward.
    """
    group_indices = np.unique(holdout.group_ids, return_inverse=True)[1]
    group_count = group_indices.max() + 1
    ensemble_totals, teacher_totals = (
        _sum_group_errors(task, compute_residuals(task, holdout.targets, values), group_indices)
        for values in (holdout.blend, holdout.teacher)
    )
    is_measured = teacher_totals.any(-1)
    denominator = np.where(is_measured, teacher_totals.sum(-1), 1)
    ratio = np.where(is_measured, ensemble_totals.sum(-1) / denominator, 1)
    if group_count < 2:
        return np.maximum(ratio, 1)
    residuals = ensemble_totals - ratio[:, None] * teacher_totals
    return ratio + np.sqrt((residuals**2).sum(-1) * group_count / (group_count - 1)) / denominator


def calibrate_ensemble(
    teacher: ConformalCalibration, student_weight: float, holdout: Holdout
) -> ConformalCalibration:
    """Calibrates intervals on the errors of the ensemble.

    The holdout has only a quarter of the labels, so the teacher's cross-validated errors on all
    labels are rescaled to the ensemble's holdout error. If the student dominates, the holdout
    errors are used directly at every coverage for which they have enough groups.

    Args:
      teacher: The teacher's calibration.
      student_weight: The student's ensemble weight, above 0.
      holdout: Predictions of labels that neither model was fitted on.

    Returns:
      The ensemble's calibration.
    """
    ratio = _estimate_error_ratio(teacher.task, holdout)
    rescaled = dataclasses.replace(teacher, residuals=teacher.residuals * ratio)
    is_observed = ~np.isnan(holdout.targets).all(0)
    if student_weight < DOMINANT_WEIGHT or not is_observed.all():
        return rescaled
    direct = calibrate_intervals(teacher.task, holdout.targets, holdout.blend, holdout.group_ids)
    return dataclasses.replace(direct, lower_bound=teacher.lower_bound, fallback=rescaled)


def widen_for_ensemble(
    teacher: ConformalCalibration, predictions: np.ndarray, ensemble_predictions: np.ndarray
) -> ConformalCalibration:
    """Widens the teacher's intervals for an ensemble that has no holdout.

    By the triangle inequality, its error is at most the teacher's plus their difference.

    Args:
      teacher: The teacher's calibration.
      predictions: `[rows, targets]`, the teacher's predictions for some inputs.
      ensemble_predictions: `[rows, targets]`, the ensemble's predictions for the same inputs.

    Returns:
      The ensemble's calibration.
    """
    if teacher.task.is_categorical:
        differences = compute_set_scores(ensemble_predictions) - compute_set_scores(predictions)
    else:
        scales = teacher.compute_error_scales(ensemble_predictions)
        differences = (ensemble_predictions - predictions) / scales
    offsets = np.abs(np.resize(differences, teacher.residuals.shape))
    return dataclasses.replace(teacher, residuals=np.abs(teacher.residuals) + offsets)
