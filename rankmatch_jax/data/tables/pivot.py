"""Detects a long table, with one row per sample and target, and converts it to a wide one."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rankmatch_jax.data.dataset import check_limits
from rankmatch_jax.data.tables import column_inference
from rankmatch_jax.data.tables.column_inference import contains_word, varies_within_samples
from rankmatch_jax.data.tables.table import Column, Table, normalize_name, tokenize_name
from rankmatch_jax.data.tables.table_schema import TableSchema

_VARIABLE_WORDS = {"variable", "measure", "measurement", "metric", "trait", "parameter", "target"}
_VARIABLE_WORDS |= {"attribute", "quantity", "analyte", "property", "outcome"}
_VALUE_WORDS = {"value", "target", "result", "measurement", "score", "count", "votes"}


def _normalize_target_name(name: str) -> str:
    """Ignores letter case, character width and a final period, which would split one target."""
    return normalize_name(unicodedata.normalize("NFKC", name)).rstrip(".")


def _is_variable_name(name: str) -> bool:
    """Returns whether a column name, such as `target_name`, denotes the names of targets."""
    words = [word for word in tokenize_name(name) if word not in ("name", "type", "id")]
    return bool(words) and words[-1] in _VARIABLE_WORDS


def is_vote_count_name(name: str) -> bool:
    """Returns whether a column name denotes the number or fraction of votes for a class."""
    return contains_word(name, {"count", "counts", "votes", "fraction", "probability"})


def list_target_names(name_column: Column) -> tuple[str, ...]:
    """Returns the distinct values of `name_column` in row order, each in its first spelling."""
    names: dict[str, str] = {}
    for name in name_column.unique_values:
        names.setdefault(_normalize_target_name(name), name)
    return tuple(names.values())


def find_name_column(columns: Iterable[Column], target_names: Sequence[str]) -> Column | None:
    """Returns the first text column whose values include all of `target_names`."""
    required = set(map(normalize_name, target_names))
    for column in columns:
        if not column.is_numeric and required.issubset(map(normalize_name, column.unique_values)):
            return column
    return None


def infer_name_column(
    columns: Iterable[Column], sample_keys: Sequence[object], has_vote_counts: bool
) -> Column | None:
    """Infers the column of target names.

    Args:
      columns: The candidates.
      sample_keys: Each row's sample.
      has_vote_counts: Whether the values are vote counts, in which case any column name qualifies.

    Returns:
      The only text column that qualifies and varies within samples, or None.
    """
    candidates = [
        column
        for column in columns
        if (has_vote_counts or _is_variable_name(column.name))
        and not (column_inference.is_subject_name(column.name) or column.is_numeric)
        and varies_within_samples(column, sample_keys)
    ]
    return candidates[0] if len(candidates) == 1 else None


def find_value_column(columns: Iterable[Column], sample_keys: Sequence[object]) -> Column | None:
    """Returns the one numeric column that varies within samples, or None if that is ambiguous."""
    candidates = [c for c in columns if c.is_numeric and not column_inference.is_id_name(c.name)]
    candidates = [c for c in candidates if varies_within_samples(c, sample_keys)]
    candidates = [c for c in candidates if contains_word(c.name, _VALUE_WORDS)] or candidates
    return candidates[0] if len(candidates) == 1 else None


def select_items(items: Any, indices: Sequence[int]) -> Any:
    """Returns the items at `indices`: an array for an array, and a list otherwise."""
    return items[list(indices)] if isinstance(items, np.ndarray) else [items[i] for i in indices]


def pivot_table(table: Table, schema: TableSchema) -> tuple[Table, list[int]]:
    """Merges the rows that agree in all columns with a role and in all feature columns.

    A row that gives a target a second, different value stays separate, so that the conflict is
    reported.

    Returns:
      The wide table, and for each of its rows the index of its first row in `table`.
    """
    check_limits(0, len(schema.targets))
    name_column, value_column = (table[name] for name in schema.pivot_columns)
    key_names = dict.fromkeys([*schema.column_by_role.values(), *schema.input_columns])
    key_columns = [table[name] for name in key_names]
    records: dict[int, dict[str, str]] = {}  # By the index of their first row.
    first_index_by_key: dict[tuple[str, ...], int] = {}
    for index, key in enumerate(zip(*(column.cells for column in key_columns), strict=True)):
        record = records.setdefault(first_index_by_key.setdefault(key, index), {})
        name = _normalize_target_name(name_column.non_missing_cells[index])
        value = value_column.non_missing_cells[index]
        if value and record.setdefault(name, value) != value:
            records[index] = {name: value}
    indices = list(records)
    columns = [
        dataclasses.replace(c, content=select_items(c.content, indices)) for c in key_columns
    ]
    for target_name in schema.targets:
        name = _normalize_target_name(target_name)
        cells = [record.get(name, "") for record in records.values()]
        columns.append(dataclasses.replace(value_column, name=target_name, content=cells))
    wide_table = dataclasses.replace(
        table,
        columns=columns,
        line_numbers=[table.line_numbers[index] for index in indices],
        positions=[table.positions[index] for index in indices],
    )
    return wide_table, indices
