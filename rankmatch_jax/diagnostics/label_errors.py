"""Label-error scores from out-of-fold predictions."""

import numpy as np

from rankmatch_jax.classification_metrics import compute_binary_log_losses
from rankmatch_jax.diagnostics.conformal import calibrate_intervals
from rankmatch_jax.tasks import Task


def compute_label_error_scores(
    task: Task, targets: np.ndarray, predictions: np.ndarray, vote_counts: np.ndarray
) -> np.ndarray:
    """Scores how likely each label is to be wrong. A typical score is 1; higher is more likely.

    The expected error is the model's error plus a sampling variance of `1 / vote_count`, so the
    same error scores higher in a row with more votes.

    Args:
      task: The task of `targets`.
      targets: `[rows, targets]` observed labels.
      predictions: `[rows, targets]` out-of-fold predictions.
      vote_counts: `[rows]` votes per row; NaN if unknown.

    Returns:
      `[rows]` errors divided by their expected value for the row's vote count.
    """
    if task.is_categorical:
        # The least probable cell decides, so that correct labels do not dilute one wrong label.
        errors = np.nanmax(compute_binary_log_losses(targets, predictions), axis=-1)
    elif task.pools_errors:
        errors = task.compute_row_errors(targets, predictions)
    else:
        scales = calibrate_intervals(task, targets, predictions).compute_error_scales(predictions)
        residuals = np.abs(targets - predictions) / scales
        errors = np.nanmax(residuals / (np.nanmean(residuals, axis=0) + 1e-300), axis=-1) ** 2
    has_votes = vote_counts > 0
    default_count = np.nanmedian(vote_counts) if has_votes.any() else 1
    sampling_variance = 1 / np.where(has_votes, vote_counts, default_count)
    # The model's error is assumed to equal the sampling variance at the median vote count.
    scores = errors / (sampling_variance + np.median(sampling_variance))
    scores /= scores.mean() + 1e-300
    return scores if task.pools_errors else np.sqrt(scores)
