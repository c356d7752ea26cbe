"""The constant prediction that optimizes each metric on a set of labels."""

from collections.abc import Callable, Sequence

import numpy as np

from rankmatch_jax import metrics
from rankmatch_jax.utils import arrays

# Constants without a closed form are searched on a subsample of about this many target values.
MAX_SEARCH_VALUES, MIN_SEARCH_ROWS = 10_000, 200
CANDIDATE_COUNT, DESCENT_STEPS = 101, 60


def _subsample_rows(targets: np.ndarray) -> np.ndarray:
    row_count = max(MAX_SEARCH_VALUES // targets[0].size, MIN_SEARCH_ROWS)
    return targets[np.random.default_rng(0).permutation(len(targets))[:row_count]]


def _minimize_geometric_error(values: np.ndarray) -> float:
    """Selects the quantile with the lowest geometric mean error on the other values."""
    if len(values) < 2:
        return values[0]
    values = _subsample_rows(values)
    candidates = np.quantile(values, np.linspace(0, 1, CANDIDATE_COUNT), method="nearest")
    errors = np.abs(values - candidates[:, None])
    # Near ties are noise and are smoothed. Exact ties recur in new labels, and count in full.
    bandwidth = np.median(np.abs(values - np.median(values)))
    errors = np.where(errors > 0, np.hypot(errors, bandwidth), metrics.get_error_floor(values))
    return candidates[np.log(errors).sum(-1).argmin()]


def fit_regression_constants(targets: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a `[targets]` constant by metric name, from `[rows, targets]` labels with NaNs."""
    columns = [column[~np.isnan(column)] for column in targets.T]
    estimators: dict[str, Callable[[np.ndarray], float]] = {
        "mean": np.mean,
        "mae": np.median,
        "gmean": _minimize_geometric_error,
    }
    return {
        name: np.array([estimator(column) if len(column) else 0.0 for column in columns])
        for name, estimator in estimators.items()
    }


def _maximize_intersection(targets: np.ndarray) -> np.ndarray:
    """Returns every class's quantile at the one level where these quantiles sum to 1."""
    ordered = np.sort(targets, axis=0)
    return np.array([np.interp(1, ordered.sum(-1), column) for column in ordered.T])


def _evaluate_distance(
    name: str, targets: np.ndarray, constant: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the mean Chebyshev, Clark or Canberra distance, and its gradient in `constant`."""
    if name == "chebyshev":
        errors = constant - targets
        distances = np.abs(errors).max(-1, keepdims=True)
        return distances.mean(), (np.sign(errors) * (np.abs(errors) == distances)).mean(0)
    targets, constant = targets.clip(metrics.EPSILON), constant.clip(metrics.EPSILON)
    relative = (constant - targets) / (constant + targets)
    slopes = 2 * targets / (constant + targets) ** 2
    if name == "canberra":
        return np.abs(relative).sum(-1).mean(), (np.sign(relative) * slopes).mean(0)
    distances = np.linalg.norm(relative, axis=-1, keepdims=True)
    return distances.mean(), (relative * slopes / (distances + metrics.EPSILON)).mean(0)


def _minimize_distance(
    name: str, targets: np.ndarray, initial_values: Sequence[np.ndarray]
) -> np.ndarray:
    """Runs RMSProp on the logits from the best of `initial_values`; returns the best iterate."""
    constant = min(initial_values, key=lambda value: _evaluate_distance(name, targets, value)[0])
    iterates, second_moment = [], np.zeros(len(constant))
    for learning_rate in np.geomspace(0.2, 0.005, DESCENT_STEPS):
        distance, gradient = _evaluate_distance(name, targets, constant)
        iterates.append((distance, constant))
        gradient = constant * (gradient - gradient @ constant)
        second_moment = 0.8 * second_moment + 0.2 * gradient**2
        constant = constant * arrays.softmax(
            -learning_rate * gradient / np.sqrt(second_moment + 1e-20)
        )
        constant /= constant.sum()
    return min(iterates, key=lambda iterate: iterate[0])[1]


def fit_distribution_constants(
    targets: np.ndarray, ratings: Sequence[float]
) -> dict[str, np.ndarray]:
    """Returns a `[classes]` distribution by metric name, from `[rows, classes]` labels."""
    mean = targets.mean(0)
    direction = (targets / np.linalg.norm(targets, axis=-1, keepdims=True)).mean(0)
    constants = {
        "mean": mean,
        "cosine": direction / direction.sum(),
        "intersection": _maximize_intersection(targets),
    }
    # Clark and Canberra distances reward an exact 0 for a class that is usually 0.
    ranks = np.argsort(np.argsort(-(targets > 0).mean(0), kind="stable"))
    supports = [ranks < size for size in np.unique(np.geomspace(1, len(mean), 24).round())]
    initial_values = [*constants.values(), *(mean * mask / (mean @ mask) for mask in supports)]
    subsample = _subsample_rows(targets)
    for name in ("chebyshev", "clark", "canberra"):
        constants[name] = _minimize_distance(name, subsample, initial_values)
    return constants | _fit_rating_constants(targets, ratings)


def _fit_rating_constants(targets: np.ndarray, ratings: Sequence[float]) -> dict[str, np.ndarray]:
    if not len(ratings):
        return {}
    values = np.asarray(ratings, float)
    fraction = (np.median(targets @ values) - values.min()) / (np.ptp(values) or 1)
    lowest, highest = np.eye(len(values))[[values.argmin(), values.argmax()]]
    return {
        "emd": np.diff(np.median(targets.cumsum(-1), axis=0), prepend=0),
        "rating_mae": (1 - fraction) * lowest + fraction * highest,
    }


def fit_classification_constants(
    targets: np.ndarray, ratings: Sequence[float]
) -> dict[str, np.ndarray]:
    """Returns a `[classes]` distribution by metric name, from one-hot `[rows, classes]` labels.

    The class frequencies have Jeffreys' prior, so that an unseen class has a finite log loss.
    """
    counts = targets.sum(0) + 0.5
    return {"mean": counts / counts.sum()} | _fit_rating_constants(targets, ratings)


def fit_multilabel_constants(targets: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `[labels]` probabilities by metric name, from `[rows, labels]` labels with NaNs."""
    frequencies = (np.nansum(targets, axis=0) + 0.5) / ((~np.isnan(targets)).sum(0) + 1)
    label_sets, counts = np.unique(targets == 1, axis=0, return_counts=True)
    return {
        "mean": frequencies,
        "accuracy": label_sets[counts.argmax()].astype(float),
        "macro_f1": np.ones_like(frequencies),
    }
