"""Scores the constant predictions that are the baseline of every metric."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rankmatch_jax import metrics
from rankmatch_jax.tasks import Task


def cross_validate_constants(
    task: Task, targets: np.ndarray, folds: Sequence[np.ndarray], ratings: Sequence[float] = ()
) -> dict[str, np.ndarray]:
    """Fits `Task.fit_constants` for each fold on the labels of the other folds.

    The constants of a categorical task are fitted on all labels. The majority class of the other
    folds tends to be the rarest in a fold, so that it would score below chance.

    Args:
      task: The task of `targets`.
      targets: `[rows, targets]` labels, NaN where missing.
      folds: The row indices of each fold.
      ratings: The value of each class, if the classes are an ordinal scale.

    Returns:
      `[rows, targets]` out-of-fold predictions by metric name.
    """
    if task.is_categorical:
        constants = task.fit_constants(targets, ratings)
        return {name: np.broadcast_to(values, targets.shape) for name, values in constants.items()}
    predictions: dict[str, np.ndarray] = {}
    for indices in folds:
        constants = task.fit_constants(np.delete(targets, indices, axis=0), ratings)
        for name, constant in constants.items():
            predictions.setdefault(name, np.empty(targets.shape))[indices] = constant
    return predictions


def score_constants(
    score_fn: Callable[[np.ndarray], dict[str, float]],
    constants: Mapping[str, np.ndarray],
    shape: tuple[int, ...],
) -> dict[str, float]:
    """Scores the best constant of each metric.

    Args:
      score_fn: Computes all metrics of some predictions.
      constants: From `Task.fit_constants` or `cross_validate_constants`.
      shape: `(rows, targets)` of the predictions that `score_fn` takes.

    Returns:
      The value of every metric of `score_fn`. A subset's metric, such as `mae_few`, uses the
      constant of the whole metric. A rank correlation with a constant is 0.
    """
    scores = {name: score_fn(np.broadcast_to(values, shape)) for name, values in constants.items()}
    result = {}
    for name in scores["mean"]:
        source = next(key for key in (name, name.partition("_")[0], "mean") if key in scores)
        result[name] = 0.0 if name in metrics.CORRELATIONS else scores[source][name]
    return result
