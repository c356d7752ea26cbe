"""Evaluation metrics, computed in float64 from `[samples, targets]` arrays."""

import numpy as np
from numpy.typing import ArrayLike

EPSILON = np.finfo(np.float64).eps

CORRELATIONS = frozenset({"spearman", "rating_spearman"})
PROPORTIONS = frozenset({"accuracy", "balanced_accuracy", "macro_f1", "auroc", "average_precision"})
HIGHER_IS_BETTER = CORRELATIONS | PROPORTIONS | {"cosine", "intersection", "r2"}


def distribution_metrics(targets: ArrayLike, predictions: ArrayLike) -> dict[str, float]:
    """Computes the six standard metrics of label distribution learning, averaged over samples.

    For KL, Clark and Canberra, both arguments are clipped to `[EPSILON, 1]`, as in PyLDL.

    Reference: Geng, "Label distribution learning", IEEE TKDE 2016.
    """
    d = np.asarray(targets, np.float64)
    h = np.asarray(predictions, np.float64)
    d_clipped, h_clipped = d.clip(EPSILON, 1), h.clip(EPSILON, 1)
    relative_errors = np.abs(d_clipped - h_clipped) / (d_clipped + h_clipped)
    per_sample = {
        "kl": np.sum(d_clipped * np.log(d_clipped / h_clipped), axis=-1),
        "cosine": (d * h).sum(-1) / (np.linalg.norm(d, axis=-1) * np.linalg.norm(h, axis=-1)),
        "intersection": np.minimum(d, h).sum(-1),
        "chebyshev": np.abs(d - h).max(-1),
        "clark": np.linalg.norm(relative_errors, axis=-1),
        "canberra": relative_errors.sum(-1),
    }
    return {name: float(values.mean()) for name, values in per_sample.items()}


def rating_metrics(
    targets: ArrayLike, predictions: ArrayLike, ratings: ArrayLike
) -> dict[str, float]:
    """Computes metrics for distributions over an ordinal rating scale.

    Args:
      targets: Label distributions, `[samples, classes]`.
      predictions: Predicted distributions, `[samples, classes]`.
      ratings: The ordered value of each class, `[classes]`. Distances are in these units.

    Returns:
      The earth mover's distance `emd`, and `rating_mae` and `rating_spearman` of the mean rating.
    """
    d, h, values = (np.asarray(x, np.float64) for x in (targets, predictions, ratings))
    emd = np.abs(np.cumsum(d - h, axis=-1))[:, :-1] @ np.abs(np.diff(values))
    scores = regression_metrics(d @ values[:, None], h @ values[:, None])
    return {
        "emd": float(emd.mean()),
        "rating_mae": scores["mae"],
        "rating_spearman": scores["spearman"],
    }


def row_errors(task: str, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Computes the primary metric of each row.

    Args:
      task: "distribution" for the KL divergence, or "regression" for the mean absolute error.
      targets: `[rows, targets]`. Missing regression targets are NaN and are ignored.
      predictions: `[rows, targets]`.

    Returns:
      The errors, `[rows]`.
    """
    if task == "regression":
        return np.nanmean(np.abs(targets - predictions), axis=-1)
    d = targets.clip(EPSILON, 1)
    return np.sum(d * np.log(d / predictions.clip(EPSILON, 1)), axis=-1)


def _compute_target_metrics(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Computes the regression metrics of one column from two `[samples]` arrays."""
    errors = np.abs(targets - predictions)
    mse = np.mean(errors**2)
    a, b = (compute_ranks(x) - (len(x) + 1) / 2 for x in (targets, predictions))
    norm = np.sqrt((a @ a) * (b @ b))
    return {
        "mae": float(errors.mean()),
        "rmse": float(np.sqrt(mse)),
        "r2": float(1 - mse / targets.var()) if np.ptp(targets) else 0.0,
        "spearman": float(a @ b / norm) if norm else 0.0,
        "gmean": float(np.exp(np.log(np.maximum(errors, get_error_floor(targets))).mean())),
    }


def get_error_floor(targets: np.ndarray) -> float:
    """Returns the value that replaces smaller errors in the geometric mean for `targets`."""
    return 1e-10 * min(np.abs(targets).max(), 1) or 1e-10


def compute_ranks(x: np.ndarray) -> np.ndarray:
    """Returns the 1-based ranks of `[samples]` values, averaged over ties, and NaN for NaN.

    This avoids the slow import of `scipy.stats`.
    """
    _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    return np.where(np.isnan(x), np.nan, (counts.cumsum() - (counts - 1) / 2)[inverse])


def target_metrics(targets: ArrayLike, predictions: ArrayLike) -> dict[int, dict[str, float]]:
    """Computes regression metrics by column index, over the rows whose target is not NaN.

    The metrics are `mae`, `rmse`, `r2`, `spearman`, and `gmean`, the geometric mean of the absolute
    errors. `r2` of constant targets and `spearman` of a constant column are 0.
    """
    targets, predictions = np.asarray(targets, np.float64), np.asarray(predictions, np.float64)
    return {
        column: _compute_target_metrics(targets[observed, column], predictions[observed, column])
        for column, observed in enumerate(~np.isnan(targets).T)
        if observed.any()
    }


def regression_metrics(targets: ArrayLike, predictions: ArrayLike) -> dict[str, float]:
    """Averages `target_metrics` over the target columns."""
    scores = list(target_metrics(targets, predictions).values())
    return {name: float(np.mean([column[name] for column in scores])) for name in scores[0]}


def subset_metrics(
    targets: np.ndarray, predictions: np.ndarray, subsets: np.ndarray
) -> dict[str, float]:
    """Computes the MAE and the geometric mean error within each subset of the samples.

    Args:
      targets: Regression targets, `[samples, targets]`.
      predictions: `[samples, targets]`.
      subsets: The subset name of each sample, `[samples]`.

    Returns:
      The metrics under the keys `mae_<subset>` and `gmean_<subset>`.
    """
    result: dict[str, float] = {}
    for subset in np.unique(subsets):
        scores = regression_metrics(targets[subsets == subset], predictions[subsets == subset])
        result |= {f"{name}_{subset}": scores[name] for name in ("mae", "gmean")}
    return result
