"""A text summary of how a dataset was read and split."""

from collections.abc import Sequence

import numpy as np

from rankmatch_jax.data import outliers
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.decoding.input_spec import get_part_values
from rankmatch_jax.data.splits import SplitAssignment
from rankmatch_jax.data.tables.table_schema import NOT_A_TARGET
from rankmatch_jax.utils.errors import DataIssue, format_names, summarize_issues

_TASK_DESCRIPTIONS = {
    "distribution": "a distribution over",
    "regression": "a regression of",
    "classification": "a classification into",
    "multilabel": "the independent labels",
}


def _format_named_values(names: Sequence[str], values: np.ndarray) -> str:
    return format_names([f"{n} {value:.4g}" for n, value in zip(names, values, strict=True)], 10)


def _find_feature_outliers(dataset: Dataset, indices: np.ndarray) -> list[DataIssue]:
    if dataset.input_spec.is_spatial and not dataset.features:
        return []
    vectors, locations, names = (
        dataset.feature_vectors[indices],
        dataset.row_locations,
        dataset.feature_names,
    )
    return [
        DataIssue(
            "a feature value is an outlier, and is treated as missing",
            f"{locations[indices[i]]} has {vectors[i, j]:g} in {names[j] if names else j}",
        )
        for i, j in np.argwhere(outliers.find_outliers(vectors)).tolist()
    ]


def _find_target_outliers(dataset: Dataset) -> list[DataIssue]:
    if not dataset.task.is_regression:
        return []
    targets, locations = dataset.targets, dataset.row_locations
    cells = np.argwhere(outliers.find_outliers(targets, outliers.TARGET_SPREAD_FACTOR)).tolist()
    deviations = np.abs(targets - np.nanmedian(targets[dataset.has_label]))
    return [
        DataIssue(
            "Warning: a target is far outside the range of the others, and is used as given",
            f"{locations[row]} has {targets[row, column]:g} in {dataset.target_names[column]}",
        )
        for row, column in sorted(cells, key=lambda cell: -deviations[tuple(cell)])
    ]


def _describe_group_rules(dataset: Dataset) -> list[str]:
    if not dataset.group_rules:
        return []
    groups = dataset.groups or ()
    count_line = f"{len(set(groups) - {''}):,} groups, each within one split"
    if ungrouped_count := sum(not group for group in groups):
        count_line += f"; {ungrouped_count:,} samples have no group"
    return [*(f"group: {rule.description}" for rule in dataset.group_rules), count_line]


def _describe_first_row(dataset: Dataset) -> str:
    index = int(dataset.has_label.argmax())
    targets = _format_named_values(dataset.target_names, dataset.targets[index])
    if dataset.task.is_categorical:
        positives = np.flatnonzero(dataset.targets[index] == 1).tolist()
        names = [f"'{dataset.target_names[column]}'" for column in positives]
        targets = format_names(names) or "no label"
    line = f"first labeled row: {dataset.ids[index]} has {targets}"
    if dataset.features:
        vector = dataset.feature_vectors[index]
        line += f", from {_format_named_values(dataset.feature_names, vector)}"
    return line


def _describe_classes(dataset: Dataset, assignment: SplitAssignment) -> list[str]:
    """Counts the training examples of each class, rarest first, and the rows without a positive."""
    if not dataset.task.is_categorical:
        return []
    counts = np.sum(dataset.targets[assignment.get_indices("labeled")] == 1, axis=0)
    names = [
        f"{counts[i]:,} of '{dataset.target_names[i]}'" for i in np.argsort(counts, kind="stable")
    ]
    lines = [f"training examples: {format_names(names, 10)}"]
    if negative_count := np.sum((dataset.targets == 0).all(-1)):
        lines.append(
            f"rows that are negative for every label: {negative_count:,}; write NA in the target"
            " cells of a row that is unlabeled"
        )
    return lines


def _describe_inputs(dataset: Dataset) -> list[str]:
    """Counts the files of several inputs, and names the key that reads ignored columns."""
    spec, schema, lines = dataset.input_spec, dataset.table_schema, []
    if len(spec.spatial_parts) > 1:
        for name in spec.spatial_parts:
            count = sum(x is not None for x in get_part_values(dataset.inputs, spec, name))
            lines.append(f"input '{name}': {count:,} of {len(dataset.ids):,} samples have it")
    if schema and NOT_A_TARGET in schema.ignored.values():
        lines.append(
            "data.feature_columns=NAME,NAME makes the model read ignored columns; list only those"
            " that are known at prediction time"
        )
    return lines


def describe_dataset(
    dataset: Dataset, assignment: SplitAssignment, test_fraction: float = 0.0
) -> list[str]:
    """Summarizes a dataset for the log.

    Args:
      dataset: the validated dataset.
      assignment: its splits.
      test_fraction: the requested size of the test set, for a warning if groups prevent it.

    Returns:
      Lines with the split sizes, the columns' roles, the groups, the first labeled row, the
      excluded rows and the outliers.
    """
    roles = dataset.table_schema.group_columns_by_role() if dataset.table_schema else {}
    excluded = summarize_issues([*dataset.excluded, *assignment.excluded])
    training_indices = assignment.get_indices("labeled", "unlabeled")
    details = [
        *(
            f"{role}: {format_names(n or '(no name)' for n in names)}"
            for role, names in roles.items()
        ),
        *_describe_inputs(dataset),
        *_describe_group_rules(dataset),
        _describe_first_row(dataset),
        *_describe_classes(dataset, assignment),
        *(f"excluded because {line}" for line in excluded),
        *summarize_issues(_find_feature_outliers(dataset, training_indices)),
        *summarize_issues(_find_target_outliers(dataset)),
    ]
    actual_fraction = assignment.counts["test"] / dataset.has_label.sum()
    is_drawn_by_group = (
        test_fraction and any(dataset.groups or ()) and not any(dataset.splits or ())
    )
    if is_drawn_by_group and not 0.5 < actual_fraction / test_fraction < 1.75:
        details.append(
            f"Warning: whole groups make a test set of {actual_fraction:.0%} of the labeled rows;"
            f" data.test_fraction is {test_fraction:g}. Use a split column or data.folds instead."
        )
    task = _TASK_DESCRIPTIONS[dataset.task.name]
    sizes = ", ".join(f"{count} {name}" for name, count in assignment.counts.items() if count)
    targets = format_names(dataset.target_names)
    unit = "sample" if len(dataset.input_spec.spatial_parts) > 1 else dataset.modality
    header = f"Read {len(dataset.ids)} {unit}s for {task} {targets}: {sizes}."
    return [header, *(f"  {line}" for line in details)]
