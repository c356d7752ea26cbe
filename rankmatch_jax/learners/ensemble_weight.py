"""Estimates a student's weight in an ensemble with its teacher from a few held-out labels."""

from collections.abc import Callable

import numpy as np
from scipy import special

from rankmatch_jax.tasks import Task

PRIOR_MEAN, PRIOR_STD = 0.2, 0.3
# The prior narrows once the models differ by more than this fraction of the teacher's error.
MAX_UNSCALED_DISAGREEMENT = 0.5
# The mass of a uniform component of the prior, through which clear evidence can give any weight.
OUTLIER_PROBABILITY = 0.03
MIN_STUDENT_WEIGHT = 0.08  # A smaller weight becomes 0, which saves the student's inference time.


def compute_disagreement(
    student: np.ndarray, teacher: np.ndarray, teacher_residuals: np.ndarray
) -> float:
    """Returns the RMS difference of two models, in units of the teacher's RMS error by target.

    Args:
      student: Predictions, `[rows, targets]`.
      teacher: The teacher's predictions for the same rows.
      teacher_residuals: Its errors on any held-out rows, NaN where a label is missing. For a target
        with no error, the unit is the standard deviation of `teacher`.
    """
    variances = np.ma.masked_invalid(teacher_residuals**2).mean(0).filled(0)
    variances = np.where(variances > 0, variances, teacher.var(0) + 1e-12)
    return float(np.sqrt(np.mean((student - teacher) ** 2 / variances)))


def _compute_log_prior(weights: np.ndarray, disagreement: float) -> np.ndarray:
    """Returns the log probability of each of `weights`.

    Under squared error, the best weight is `rho / disagreement`, where `rho` is the correlation of
    the teacher's residual with the models' difference. So the Gaussian shrinks by that
    factor, which is measured far more precisely than `rho`.
    """
    scale = MAX_UNSCALED_DISAGREEMENT / max(disagreement, MAX_UNSCALED_DISAGREEMENT)
    gaussian = special.softmax(-(((weights / scale - PRIOR_MEAN) / PRIOR_STD) ** 2) / 2)
    return np.log((1 - OUTLIER_PROBABILITY) * gaussian + OUTLIER_PROBABILITY / len(weights))


def estimate_student_weight(
    task: Task,
    targets: np.ndarray,
    student: np.ndarray,
    teacher: np.ndarray,
    decision_rule: Callable[[np.ndarray], np.ndarray] = np.asarray,
    group_ids: np.ndarray | None = None,
) -> float:
    """Estimates the student's ensemble weight `w` as a posterior mean.

    The likelihood is `mean_error(w) ** -rows`, squared for distributions. For a categorical task it
    is the probability of the labels. Rows of a group are correlated, so they count as
    `sqrt(rows * groups)`. The grid of weights extends beyond [0, 1], so that the mean can reach
    both bounds.

    Args:
      task: Defines the ensemble's average and the error.
      targets: Labels that neither model was trained on, `[rows, targets]`.
      student: The student's `predict_mean`, `[rows, targets]`.
      teacher: The teacher's `predict_mean`, `[rows, targets]`.
      decision_rule: Maps the ensemble's means to its predictions.
      group_ids: `[rows]`; by default, and for a single group, the rows are independent.

    Returns:
      A weight in [0, 1]; 0 if an error is not finite.
    """
    weights = np.linspace(-0.5, 1.5, 41)
    predictions = (decision_rule(task.blend_predictions(w, student, teacher)) for w in weights)
    row_errors = np.array([task.compute_row_errors(targets, x) for x in predictions])
    errors = row_errors.mean(1)
    if not np.isfinite(errors).all():
        return 0.0
    if task.is_categorical:  # A multi-label row's error is the mean over its known labels.
        label_counts = 1 if task.is_distribution else (~np.isnan(targets)).sum(1)
        log_likelihood = -(row_errors * label_counts).sum(1)
    else:
        log_likelihood = -len(targets) * np.log(errors + 1e-300) * (1 + task.is_distribution)
    if group_ids is not None and (group_count := len(np.unique(group_ids))) > 1:
        log_likelihood *= np.sqrt(group_count / len(targets))
    log_prior = _compute_log_prior(
        weights, compute_disagreement(student, teacher, teacher - targets)
    )
    weight = float(weights @ special.softmax(log_likelihood + log_prior))
    return min(round(weight, 3), 1.0) if weight > MIN_STUDENT_WEIGHT else 0.0
