"""Parses multi-label targets: one column of ticks for each label, or one column of joined tags."""

import re
from collections.abc import Sequence

import numpy as np

from rankmatch_jax.data.tables import cell_parsing
from rankmatch_jax.data.tables.table import Column, normalize_name

_TICK_VALUES = {
    **dict.fromkeys(("true", "yes", "y", "x", "✓", "✔", "☑", "checked"), 1.0),
    **dict.fromkeys(("false", "no", "n", "☐", "unchecked"), 0.0),
}
_TAG_SEPARATOR = re.compile(r"[|;,\n]|(?<=[\w ])\+(?=[\w ])")
_NO_TAGS = ("none", "[]")


def _parse_ticks(column: Column) -> np.ndarray:
    """Returns `[rows]` values: 0 or 1, NaN for a missing cell, and infinity for any other."""
    values = {cell: _TICK_VALUES.get(normalize_name(cell), np.inf) for cell in column.parse_errors}
    ticks = np.where(
        np.isin(column.numbers, (0, 1)) | np.isnan(column.numbers), column.numbers, np.inf
    )
    for index, cell in enumerate(column.cells if values else ()):
        ticks[index] = values.get(cell, ticks[index])
    return ticks


def is_tick_column(column: Column) -> bool:
    """Returns whether every cell is missing, 0, 1, or a word such as `yes`, `false` or `x`."""
    return not np.isinf(_parse_ticks(column)).any()


def read_ticks(columns: Sequence[Column]) -> np.ndarray:
    """Returns `[rows, columns]` values: 0 or 1, NaN if unknown, and infinity for an invalid cell.

    An empty cell is unknown in a table that writes its negatives out, and otherwise negative.
    """
    ticks = np.stack([*map(_parse_ticks, columns)], axis=1)
    is_empty = np.array([[not cell for cell in column.cells] for column in columns], bool).T
    if 10 * np.sum(ticks == 0) < is_empty[~is_empty.all(-1)].sum():
        ticks[is_empty] = 0
    return ticks


def read_tags(column: Column, labels: Sequence[str] = ()) -> list[list[str] | None]:
    """Splits each cell into tags.

    Spaces separate tags only if no other separator occurs and the words recur in combinations.

    Args:
      column: The column.
      labels: The known tags, if there are any. A cell that equals one is not split.

    Returns:
      Each row's tags, or None if they are unknown. An empty cell has no tags, unless other cells
      say that with `none` or `[]`.
    """
    known = set(map(normalize_name, labels))
    cells = [*filter(None, map(normalize_name, column.unique_values))]
    words = {word for cell in cells for word in cell.split()}
    has_word_tags = known >= words - set(_NO_TAGS) if known else len(words) < len(cells)
    splits_words = has_word_tags and not any(map(_TAG_SEPARATOR.search, cells))

    def split_cell(cell: str) -> list[str]:
        if normalize_name(cell) in known:
            return [cell]
        if normalize_name(cell) in _NO_TAGS:
            return []
        if cell[0] in "[{":
            return cell_parsing.parse_json_answers(cell)
        tags = cell.split() if splits_words else _TAG_SEPARATOR.split(cell)
        return [tag.strip() for tag in tags if tag.strip()]

    tags_by_cell = {cell: split_cell(cell) for cell in column.unique_values}
    if all(tags_by_cell.values()):
        tags_by_cell[""] = []
    return [tags_by_cell.get(cell) for cell in column.cells]


def may_hold_ticks(columns: Sequence[Column]) -> bool:
    """Returns whether several columns hold only ticks, and not exactly one in each labeled row."""
    if len(columns) < 2 or not all(map(is_tick_column, columns)):
        return False
    ticks = np.stack([*map(_parse_ticks, columns)], axis=1)
    counts = np.nansum(ticks[~np.isnan(ticks).all(-1)], axis=1)
    return bool((counts != 1).any()) or not all(column.is_numeric for column in columns)


def may_hold_tags(column: Column) -> bool:
    """Returns whether some cells list several recurring values, and no cell repeats one."""
    if column.is_numeric:
        return False
    rows = [[*map(normalize_name, tags)] for tags in read_tags(column) if tags]
    if any(len(set(row)) < len(row) for row in rows):
        return False
    if any(len(answers) > 1 for answers in column.answers):
        return True
    # Class names share words too, as "good" and "very good" do, but in fewer combinations.
    min_ratio = 1 if any(map(_TAG_SEPARATOR.search, column.unique_values)) else 2
    return len({*map(tuple, rows)}) > min_ratio * len({tag for row in rows for tag in row})
