"""Reads each row's targets from a table, with one reader per `TargetFormat`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rankmatch_jax.data.dataset import check_limits
from rankmatch_jax.data.tables import multilabel_cells
from rankmatch_jax.data.tables.cell_parsing import SPREADSHEET_ERROR, parse_number
from rankmatch_jax.data.tables.table import (
    Column,
    RowIssue,
    Table,
    format_cell_number,
    normalize_name,
    stack_numbers,
    tokenize_name,
)
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.tasks import DISTRIBUTION, MULTILABEL, REGRESSION, Task
from rankmatch_jax.utils.errors import DataIssue, format_names

_NOMINAL_WORDS = {"class", "digit", "target", "category", "cluster", "topic", "type"}


class RawTargets(NamedTuple):
    """The targets of all rows, before the rows of one sample are merged.

    Attributes:
      names: The target or class names.
      values: `[rows, names]`, NaN where unknown. Votes are not normalized.
      counts: The number of answers in each row, `[rows]`.
      issues: The errors of invalid rows.
    """

    names: list[str]
    values: np.ndarray
    counts: np.ndarray
    issues: list[RowIssue]


def _parse_class_key(answer: str, decimal_mark: str | None) -> tuple[bool, float, str]:
    """Returns `(is_text, number, text)`, which compares numbers by value and sorts them first."""
    try:
        return False, parse_number(answer, decimal_mark or "."), ""
    except ValueError:
        return True, 0, normalize_name(answer)


def _count_answers(
    table: Table, answers: Mapping[Column, Sequence[Sequence[str]]], schema: TableSchema
) -> RawTargets:
    """Counts how often each row names each class, from each column's answers by row."""
    distinct = dict.fromkeys(a for rows in answers.values() for row in rows for a in row)
    decimal_mark = next(iter(answers)).decimal_mark
    keys = {answer: _parse_class_key(answer, decimal_mark) for answer in distinct}
    spellings = {k: a if k[0] else format_cell_number(k[1]) for a, k in reversed(keys.items())}
    names = list(schema.labels) or [spellings[key] for key in sorted(spellings)]
    check_limits(0, len(names))
    index_by_key = {_parse_class_key(name, "."): index for index, name in enumerate(names)}
    votes, issues = np.zeros((len(table), len(names))), []
    message = f"a label is not among {format_names(names)}"
    for column, rows in answers.items():
        issues += [e for e in table.find_parse_errors(column) if SPREADSHEET_ERROR in e[1].message]
        for index, row_answers in enumerate(rows):
            for answer in row_answers:
                if keys[answer] in index_by_key:
                    votes[index, index_by_key[keys[answer]]] += 1
                else:
                    issues.append(table.make_issue(index, message, answer))
    return RawTargets(names=names, values=votes, counts=votes.sum(-1), issues=issues)


def _read_choices(table: Table, columns: Sequence[Column], schema: TableSchema) -> RawTargets:
    """Counts each answer in `columns` as one vote for its class."""
    targets = _count_answers(table, {column: column.answers for column in columns}, schema)
    targets.values[targets.counts == 0] = np.nan
    return targets


def _read_tags(table: Table, columns: Sequence[Column], schema: TableSchema) -> RawTargets:
    """Reads each tag in `columns` as a positive label, and a row's other labels as negative."""
    tags = {column: multilabel_cells.read_tags(column, schema.labels) for column in columns}
    answers = {column: [row or [] for row in rows] for column, rows in tags.items()}
    targets = _count_answers(table, answers, schema)
    values = np.minimum(targets.values, 1)
    values[np.all([[row is None for row in rows] for rows in tags.values()], axis=0)] = np.nan
    return targets._replace(values=values, counts=np.ones(len(table)))


def _read_ticks(table: Table, columns: Sequence[Column], schema: TableSchema) -> RawTargets:
    """Reads each column as one binary label."""
    names, values = [column.name for column in columns], multilabel_cells.read_ticks(columns)
    message = "a label is not 0, 1, yes, no or x (data.missing lists the values that are unknown)"
    issues = [
        table.make_issue(row, message, columns[column].cells[row])
        for row, column in np.argwhere(np.isinf(values)).tolist()
    ]
    values[np.isinf(values)] = 0
    return RawTargets(names=names, values=values, counts=np.ones(len(table)), issues=issues)


def _read_ratings(table: Table, columns: Sequence[Column], schema: TableSchema) -> RawTargets:
    """Averages the answers in `columns` to one regression target."""
    totals, counts, issues = np.zeros(len(table)), np.zeros(len(table)), []
    for column in columns:
        for index, row_answers in enumerate(column.answers):
            for answer in (answer for answer in row_answers if normalize_name(answer) != "none"):
                try:
                    totals[index] += parse_number(answer, column.decimal_mark)
                    counts[index] += 1
                except ValueError as error:
                    message = f"a cell of '{column.name}' {error}"
                    issues.append(table.make_issue(index, message, answer))
        issues += table.find_mixed_percentages(column)
    means = totals / np.where(counts > 0, counts, np.nan)
    name = columns[0].name if len(columns) == 1 else "mean"
    return RawTargets(names=[name], values=means[:, None], counts=counts, issues=issues)


def _read_measurements(table: Table, columns: Sequence[Column], schema: TableSchema) -> RawTargets:
    """Reads each column as one regression target."""
    issues = [issue for column in columns for issue in table.find_parse_errors(column)]
    issues += [issue for column in columns for issue in table.find_mixed_percentages(column)]
    names, values = [column.name for column in columns], stack_numbers(columns)
    return RawTargets(names=names, values=values, counts=np.ones(len(table)), issues=issues)


def _read_votes(table: Table, columns: Sequence[Column], schema: TableSchema) -> RawTargets:
    """Reads each column as the votes for one class."""
    names, values = [column.name for column in columns], stack_numbers(columns)
    issues = [issue for column in columns for issue in table.find_parse_errors(column)]
    if issues and schema.is_classification and all(map(multilabel_cells.is_tick_column, columns)):
        values, issues = multilabel_cells.read_ticks(columns), []
        values[(values == 0).all(-1)] = np.nan
    # Rows are normalized, so percentages and plain numbers conflict only within a row.
    mixed = [issue for column in columns for issue in table.find_mixed_percentages(column)]
    issues += [(i, issue) for i, issue in mixed if any(c.cells[i].endswith("%") for c in columns)]
    has_votes = ~np.isnan(values).all(-1)
    totals = np.nansum(values[has_votes], axis=1)
    if len(totals) and (not (values == 0).any() or np.ptp(totals) < 1e-6 * totals.max()):
        values[has_votes] = np.nan_to_num(values[has_votes], posinf=np.inf)  # Blank means zero.
    if schema.ignored:  # All of a row's votes may be in ignored columns.
        values[(values == 0).all(-1)] = np.nan
    if schema.labels:
        index_by_name = {normalize_name(name): index for index, name in enumerate(names)}
        if index_by_name.keys() - set(map(normalize_name, schema.labels)):
            issues.append((0, DataIssue(f"data.labels lacks some of {format_names(names)}")))
        names = list(schema.labels)
        padded = np.hstack([values, 0 * values[:, :1]])  # Zero for classes without a column.
        values = padded[:, [index_by_name.get(normalize_name(name), -1) for name in names]]
    return RawTargets(names=names, values=values, counts=np.ones(len(table)), issues=issues)


class FormatSpec(NamedTuple):
    """The task of a `TargetFormat`, and the function that reads its columns."""

    task: Task
    read: Callable[[Table, Sequence[Column], TableSchema], RawTargets]


FORMAT_SPECS = {
    "measurements": FormatSpec(task=REGRESSION, read=_read_measurements),
    "ratings": FormatSpec(task=REGRESSION, read=_read_ratings),
    "votes": FormatSpec(task=DISTRIBUTION, read=_read_votes),
    "choices": FormatSpec(task=DISTRIBUTION, read=_read_choices),
    "ticks": FormatSpec(task=MULTILABEL, read=_read_ticks),
    "tags": FormatSpec(task=MULTILABEL, read=_read_tags),
}


def read_targets(table: Table, schema: TableSchema) -> RawTargets:
    """Reads the columns `schema.targets` in the format `schema.form`."""
    return FORMAT_SPECS[schema.form].read(table, [table[name] for name in schema.targets], schema)


def parse_rating_scale(labels: Sequence[str], is_ordered: bool) -> list[float]:
    """Returns the value of each label of a scale such as 1 to 5, or [] for nominal classes.

    `is_ordered` is whether the user listed the labels in order; they then default to 1, 2, 3.
    """
    prefix = re.sub(r"[\d.+−-]+$", "", os.path.commonprefix(list(labels)))
    suffixes = [label[len(prefix) :].replace("−", "-") for label in labels]
    if len(labels) > 2 and all(re.fullmatch(r"[+-]?\d+(\.\d+)?", suffix) for suffix in suffixes):
        values, words = [*map(float, suffixes)], set(tokenize_name(prefix))
        is_nominal = words & _NOMINAL_WORDS or (words == {"label"} and values[0] == 0)
        if (np.diff(values) > 0).all() and (is_ordered or not is_nominal):
            return values
    return [float(rank) for rank in range(1, len(labels) + 1)] if is_ordered else []
