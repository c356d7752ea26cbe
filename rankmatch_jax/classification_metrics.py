"""Metrics of classification and multi-label classification, computed by scikit-learn.

All arguments are `[rows, classes]`: `targets` of 0 and 1, NaN where unknown; `predictions` of
probabilities; and boolean `decisions`. scikit-learn is slow to import, so each function imports it.
"""

import numpy as np

from rankmatch_jax.metrics import EPSILON


def compute_binary_log_losses(targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Returns the binary cross-entropy of each cell, `[rows, classes]`; NaN where unknown."""
    positive, negative = (np.log(np.maximum(p, EPSILON)) for p in (predictions, 1 - predictions))
    return -targets * positive - (1 - targets) * negative


def compute_confusion_matrix(targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Returns row counts by true class and most probable class, `[classes, classes]`."""
    from sklearn import metrics

    labels = np.arange(targets.shape[1])
    return metrics.confusion_matrix(targets.argmax(-1), predictions.argmax(-1), labels=labels)


def compute_multiclass_metrics(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Returns `accuracy`, `balanced_accuracy` and `macro_f1` of the most probable classes."""
    from sklearn import metrics

    true, predicted = targets.argmax(-1), predictions.argmax(-1)
    _, recalls, f1_scores, supports = metrics.precision_recall_fscore_support(
        true, predicted, zero_division=0
    )
    return {
        "accuracy": float(np.mean(true == predicted)),
        "balanced_accuracy": float(recalls[supports > 0].mean()),
        "macro_f1": float(f1_scores.mean()),
    }


def compute_class_metrics(
    targets: np.ndarray, predictions: np.ndarray, decisions: np.ndarray
) -> dict[int, dict[str, float]]:
    """Computes one-vs-rest metrics by column index, over the rows whose target is known.

    Args:
      targets: `[rows, classes]`, 0 or 1; NaN where unknown.
      predictions: `[rows, classes]` probabilities.
      decisions: `[rows, classes]`, whether each class is predicted.

    Returns:
      `auroc`, `average_precision`, `f1`, `precision`, `recall` and `support` (the count of positive
      rows) of each column that has a positive and a negative row.
    """
    from sklearn import metrics

    is_known, is_positive = ~np.isnan(targets), targets == 1
    # An unknown cell counts as a true negative, on which these scores do not depend. The appended
    # column keeps scikit-learn from reading a single column as two classes.
    precisions, recalls, f1_scores, supports = metrics.precision_recall_fscore_support(
        *(np.pad(x, ((0, 0), (0, 1))) for x in (is_positive, decisions & is_known)), zero_division=0
    )
    result = {}
    for column in np.flatnonzero(is_positive.any(0) & (targets == 0).any(0)).tolist():
        true, scores = (x[is_known[:, column], column] for x in (is_positive, predictions))
        result[column] = {
            "auroc": float(metrics.roc_auc_score(true, scores)),
            "average_precision": float(metrics.average_precision_score(true, scores)),
            "f1": float(f1_scores[column]),
            "precision": float(precisions[column]),
            "recall": float(recalls[column]),
            "support": int(supports[column]),
        }
    return result


def compute_multilabel_metrics(
    targets: np.ndarray, predictions: np.ndarray, decisions: np.ndarray
) -> dict[str, float]:
    """Computes the macro averages of `compute_class_metrics`, and the subset accuracy.

    Args:
      targets: `[rows, classes]`, 0 or 1; NaN where unknown.
      predictions: `[rows, classes]` probabilities.
      decisions: `[rows, classes]`, whether each class is predicted.

    Returns:
      `auroc`, `average_precision` and `macro_f1`, unless no column has a positive and a negative
      row; and `accuracy`, the fraction of rows whose known labels are all decided correctly.
    """
    by_class = compute_class_metrics(targets, predictions, decisions).values()
    sources = {"auroc": "auroc", "average_precision": "average_precision", "macro_f1": "f1"}
    averages = {
        name: float(np.mean([scores[source] for scores in by_class]))
        for name, source in sources.items()
        if by_class
    }
    is_correct = (decisions == targets) | np.isnan(targets)
    return averages | {"accuracy": float(is_correct.all(-1).mean())}
