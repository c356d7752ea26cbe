"""Builds a `Dataset` from a table and its schema, merging the rows of each sample."""

import collections
from collections.abc import Sequence

import numpy as np

from rankmatch_jax.data import classes
from rankmatch_jax.data.dataset import Dataset, make_issues, normalize_votes
from rankmatch_jax.data.tables import (
    column_inference,
    input_columns,
    named_columns,
    pivot,
    target_values,
)
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.input_columns import RawInputs
from rankmatch_jax.data.tables.table import Column, Table, normalize_name
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.data.tables.target_values import RawTargets, read_targets
from rankmatch_jax.tasks import MULTILABEL, Task
from rankmatch_jax.utils.errors import DataIssue

_SUMMARY_ROW_NAMES = ("total", "totals", "sum", "mean", "average")
_CONFLICT_MESSAGE = (
    "a row conflicts with another; correct it, or average repeated ratings with"
    " --config.data.rater_column=COLUMN, or with --config.data.raters instead of data.targets"
)
_TIE_MESSAGE = (
    "a sample has no single class with the most votes; --config.data.task=distribution reads"
    " votes, and --config.data.task=multilabel reads several labels"
)


def read_splits(table: Table, column: Column | None) -> tuple[list[str], list[DataIssue]]:
    """Returns each row's split, "" if it has none, and an issue for each unknown split name."""
    if column is None:
        return [""] * len(table), []
    split_by_cell = column_inference.parse_split_names(column) | {"": ""}
    message = (
        f"'{column.name}' is not train, validation or test (data.split_column=none ignores it)"
    )
    issues = [
        table.make_issue(index, message, cell)[1]
        for index, cell in enumerate(column.non_missing_cells)
        if split_by_cell[cell] is None
    ]
    return [split_by_cell[cell] or "" for cell in column.non_missing_cells], issues


def _merge_targets(
    targets: RawTargets, indices: list[int], raters: Sequence[str] | None, task: Task
) -> tuple[np.ndarray, float, list[int]]:
    """Merges the targets of one sample's rows.

    Args:
      targets: The targets of all rows.
      indices: The sample's rows.
      raters: Each row's rater, or None if the rows must agree. A rater's duplicates count once.
      task: The raters' votes are summed, and their ratings averaged. A label is positive if at
        least half of the raters give it in any of their rows.

    Returns:
      The sample's targets, `[targets]`, its answer count, and the rows that conflict.
    """
    values = targets.values
    indices = [index for index in indices if not np.isnan(values[index]).all()] or indices[:1]
    if raters is None:
        first = indices[0]
        conflicts = [i for i in indices if values[i].tobytes() != values[first].tobytes()]
        return values[first], targets.counts[first], conflicts
    if task == MULTILABEL:
        rater_rows = ([i for i in indices if raters[i] == r] for r in {raters[i] for i in indices})
        answers = np.array([np.fmax.reduce(values[rows]) for rows in rater_rows])
        counts = np.sum(~np.isnan(answers), axis=0)
        return np.where(counts, 2 * np.nansum(answers, axis=0) >= counts, np.nan), 1, []
    indices = list({(raters[i] or i, values[i].tobytes()): i for i in indices}.values())
    if task.is_distribution:
        return values[indices].sum(0), targets.counts[indices].sum(), []
    weights = targets.counts[indices, None] * ~np.isnan(values[indices])
    totals = np.sum(weights * np.nan_to_num(values[indices]), axis=0)
    return totals / np.where(weights.any(0), weights.sum(0), np.nan), weights.sum(0).max(), []


def _find_excluded_rows(
    table: Table, status_column: Column | None, inputs: RawInputs, has_label: np.ndarray
) -> dict[int, DataIssue]:
    """Returns the rejected answers, and the rows without a file that lack a label or a name."""
    excluded = dict(
        table.make_issue(index, "the answer was rejected")
        for index, cell in enumerate(status_column.cells if status_column else ())
        if normalize_name(cell) in column_inference.REJECTED_STATUSES
    )
    if inputs.input_spec.is_spatial:
        excluded |= {i: e for i, e in inputs.issues.items() if not (has_label[i] and inputs.ids[i])}
    return excluded


def build_dataset(
    table: Table, schema: TableSchema, resolver: FileResolver, inputs: RawInputs | None = None
) -> Dataset:
    """Builds one sample per file or id.

    Args:
      table: The table, with the tokens of `schema.missing` already added.
      schema: The roles of its columns.
      resolver: Finds the files that cells name.
      inputs: Each row's input; by default read from the table.

    Returns:
      The data set. Errors in the rows are returned in its `issues`, not raised.
    """
    table = table.restore_positive_codes(schema.missing_exempt)
    if schema.pivot_columns:
        table, indices = pivot.pivot_table(table, schema)
        inputs = inputs and inputs.select_rows(indices)
    columns = {role: table[name] for role, name in schema.column_by_role.items()}
    if inputs is None and "image" in columns:
        inputs = named_columns.read_named_inputs(
            table, schema.file_columns, schema.features, resolver
        )
    elif inputs is None:
        row_numbers = range(len(table))
        inputs = input_columns.read_vector_inputs(
            table, schema.features, columns.get("id"), row_numbers
        )
    has_vectors = not inputs.input_spec.is_spatial
    task, targets = target_values.FORMAT_SPECS[schema.form].task, read_targets(table, schema)
    splits, issues = read_splits(table, columns.get("split"))
    blanks = [""] * len(table)
    group_cells = columns["group"].non_missing_cells if "group" in columns else blanks
    groups = [*map(normalize_name, group_cells)]
    raters = blanks if schema.form in ("choices", "ratings", "tags") else None
    if "rater" in columns:
        raters = columns["rater"].non_missing_cells
    if has_vectors and normalize_name(table.columns[0].cells[-1]) in _SUMMARY_ROW_NAMES:
        issues.append(table.make_issue(-1, "the last row looks like a summary; remove it")[1])

    has_label = ~np.isnan(targets.values).all(-1)
    excluded = _find_excluded_rows(table, columns.get("status"), inputs, has_label)
    issues += [e for index, e in [*inputs.issues.items(), *targets.issues] if index not in excluded]
    indices_by_sample = collections.defaultdict(list)
    for index, key in enumerate(inputs.sample_keys):
        if index not in excluded:
            indices_by_sample[key].append(index)
    first_indices = [indices[0] for indices in indices_by_sample.values()]
    locations = [*map(table.format_location, first_indices)]
    values, counts = targets.values[first_indices], targets.counts[first_indices]
    sample_fields = [splits, groups, inputs.values] if has_vectors else [splits, groups]
    for sample, indices in enumerate(indices_by_sample.values()):
        if len(indices) > 1:
            merged = _merge_targets(targets, indices, raters, task)
            values[sample], counts[sample], conflicts = merged
            for index in indices[1:]:
                if any(str(field[index]) != str(field[indices[0]]) for field in sample_fields):
                    conflicts.append(index)
            issues += [
                DataIssue(_CONFLICT_MESSAGE, f"{table.format_location(i)} with {locations[sample]}")
                for i in dict.fromkeys(conflicts)
            ]
    if table.encoding and not all(issue.location.isascii() for issue in issues):
        issues.append(DataIssue(table.describe_encoding().strip()))
    if task.is_distribution and has_label.any():
        values, counts, value_issues = normalize_votes(values, locations)
    else:
        value_issues = make_issues(locations, np.isinf(values).any(-1), "a target is infinite")
    if schema.is_classification and has_label.any():
        value_issues += make_issues(
            locations, classes.find_ties(values) & values.any(-1), _TIE_MESSAGE
        )

    inputs = inputs.select_rows(first_indices)
    split_keys = None
    if has_vectors and schema.features and "id" not in columns:
        split_keys = input_columns.hash_feature_rows(inputs.values, schema.features)
    ratings = target_values.parse_rating_scale(targets.names, is_ordered=bool(schema.labels))
    dataset = Dataset(
        ids=inputs.ids,
        inputs=inputs.values,
        targets=values,
        target_names=targets.names,
        task=task,
        input_spec=inputs.input_spec,
        splits=[splits[index] for index in first_indices],
        groups=[groups[index] for index in first_indices],
        split_keys=split_keys,
        vote_counts=counts,
        locations=locations,
        features=schema.features,
        ratings=ratings if task.is_distribution else (),
        table_schema=schema,
        issues=issues + value_issues,
        excluded=[*table.skipped, *excluded.values()],
    )
    return (
        classes.convert_to_classification(dataset)
        if schema.is_classification and has_label.any()
        else dataset
    )
