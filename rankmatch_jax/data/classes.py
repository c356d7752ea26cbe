"""Class labels: converts votes to one class for each row, and keeps rare classes in training."""

import dataclasses

import numpy as np

from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.tasks import CLASSIFICATION, DISTRIBUTION

MIN_TRAINING_EXAMPLES = 2  # With two, cross-validation can predict either from the other.


def has_one_class_per_row(dataset: Dataset) -> bool:
    """Returns whether the targets are one-hot, and most are not the agreement of several votes."""
    targets = dataset.targets[dataset.has_label]
    if dataset.task != DISTRIBUTION or not len(targets) or not np.isin(targets, (0, 1)).all():
        return False
    return dataset.vote_counts is None or np.median(dataset.vote_counts[dataset.has_label]) == 1


def infer_classification(dataset: Dataset, task_name: str | None) -> Dataset:
    """Makes the task classification if `task_name` is None and each row has one class."""
    if task_name is not None or dataset.issues or not has_one_class_per_row(dataset):
        return dataset
    schema = dataset.table_schema and dataclasses.replace(
        dataset.table_schema, is_classification=True
    )
    return dataclasses.replace(convert_to_classification(dataset), table_schema=schema)


def find_ties(distributions: np.ndarray) -> np.ndarray:
    """Returns the `[rows]` mask of `[rows, classes]` distributions with several maxima."""
    return np.sum(distributions == distributions.max(-1, keepdims=True), axis=-1) > 1


def convert_to_classification(dataset: Dataset) -> Dataset:
    """Replaces each label distribution by its most probable class, or by the first of several."""
    one_hot = np.arange(dataset.targets.shape[1]) == dataset.targets.argmax(-1, keepdims=True)
    targets = np.where(dataset.has_label[:, None], one_hot, np.nan)
    vote_counts = np.where(dataset.has_label, 1.0, np.nan)
    return dataclasses.replace(
        dataset, targets=targets, task=CLASSIFICATION, vote_counts=vote_counts
    )


def prioritize_class_examples(targets: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Moves each class's first `MIN_TRAINING_EXAMPLES` rows to the start of `indices`."""
    is_positive = targets[indices] == 1
    ranks = np.where(is_positive, is_positive.cumsum(0), np.inf).min(-1)
    return indices[np.argsort(np.minimum(ranks, MIN_TRAINING_EXAMPLES + 1), kind="stable")]


def release_rare_classes(
    targets: np.ndarray, group_ids: np.ndarray, is_available: np.ndarray, is_held_out: np.ndarray
) -> np.ndarray:
    """Returns groups to training until each class has `MIN_TRAINING_EXAMPLES` there, or all it has.

    Args:
      targets: `[rows, classes]` of 0, 1 or NaN.
      group_ids: `[rows]`; rows with equal ids are released together.
      is_available: `[rows]`, the rows that train unless they are held out.
      is_held_out: `[rows]`, the drawn test or validation set.

    Returns:
      A subset of `is_held_out`. It keeps at least half of the rows, so that a set in which most
      classes are rare can still be scored.
    """
    is_positive, remaining = (targets == 1) & is_available[:, None], is_held_out
    for required_count in range(1, MIN_TRAINING_EXAMPLES + 1):
        for column in np.flatnonzero(is_positive[~remaining].sum(0) < required_count):
            indices = np.flatnonzero(is_positive[:, column] & remaining)
            if len(indices) and is_positive[~remaining, column].sum() < required_count:
                reduced = remaining & (group_ids != group_ids[indices[0]])
                remaining = reduced if 2 * reduced.sum() >= is_held_out.sum() else remaining
    return remaining
