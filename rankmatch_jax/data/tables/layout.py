"""Builds a `Table` from the rows of a worksheet or a text file."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.data.dataset import check_limits
from rankmatch_jax.data.tables import header_detection
from rankmatch_jax.data.tables.cell_parsing import MISSING_TOKENS, infer_decimal_mark
from rankmatch_jax.data.tables.header_detection import Row, infer_cell_type
from rankmatch_jax.data.tables.table import Column, Table
from rankmatch_jax.utils.errors import DataIssue, UserError
from rankmatch_jax.utils.files import unescape_cell

SAMPLE_ROW_COUNT = 200
LAYOUT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class ParseOptions:
    """How a file is parsed into a table.

    Attributes:
      encoding: The encoding of a text file that is not valid UTF-8; by default Windows-1252.
      layout_version: Version 1, which stored runs may record, locates the header by the target
        names, skips short leading rows, and keeps a row of units and escaping apostrophes.
    """

    encoding: str | None = None
    layout_version: int = LAYOUT_VERSION


DEFAULT_OPTIONS = ParseOptions()


def _count_cells(cells: Sequence[str]) -> int:
    """Returns the length of a row without its trailing empty cells."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _has_extra_fields(
    body: Sequence[list[str]], column_count: int, separator: str, has_header: bool
) -> bool:
    """Returns whether the cells beyond `column_count` are further fields of their records.

    The alternative is an unquoted separator in a value, such as a decimal comma, which shifts the
    later cells. That affects few rows, or adds about one cell per column.
    """
    long_rows = [cells for cells in body if any(cells[column_count:])]
    extra_count = max(map(_count_cells, body)) - column_count
    if extra_count < 2 or 3 * len(long_rows) < len(body):
        return False
    has_split_number = separator == "," and any(
        left.lstrip("+-").isdecimal() and right[:1].isdecimal()
        for cells in long_rows
        for left, right in itertools.pairwise(cells[: column_count + 1])
    )
    if has_split_number and extra_count <= column_count:
        return False
    sample_rows = [cells[:column_count] for cells in body[:SAMPLE_ROW_COUNT]]
    is_shifted = any(
        cells[index].casefold() not in MISSING_TOKENS and infer_cell_type(cells[index]) != cell_type
        for index, cell_type in header_detection.infer_column_types(sample_rows).items()
        for cells in long_rows
        if cell_type != "code"
    )
    # The last named column may itself be an unquoted list, which must not be truncated.
    tail_types = {infer_cell_type(c) for cells in long_rows for c in cells[column_count - 1 :] if c}
    is_list = tail_types == {"word"} or (len(tail_types) == 1 and column_count <= 2)
    return not is_shifted and not (has_header and is_list)


def _make_column_names(
    first_row: list[str], body: Sequence[list[str]], separator: str, has_header: bool
) -> list[str]:
    """Returns the header's cells, or the numbers from 1 if there is no header."""
    if has_header:
        has_row_numbers = all(  # R writes no name above them.
            len(cells) == len(first_row) + 1 and cells[-1] and cells[0] == str(number)
            for number, cells in enumerate(body, 1)
        )
        return ["", *first_row] if has_row_numbers else first_row
    lengths = [*map(_count_cells, body)]
    column_count = max(len(first_row), statistics.median_low(lengths))
    if _has_extra_fields(body, max(min(lengths), 2), separator, has_header):
        column_count = max(column_count, *lengths)
    return [str(number) for number in range(1, column_count + 1)]


def build_table(
    path: Path,
    rows: Sequence[Row],
    separator: str,
    required_names: Sequence[str] = (),
    layout_version: int = LAYOUT_VERSION,
) -> Table:
    """Builds a table, skipping titles, empty rows, a row of units and repeats of the header.

    Args:
      path: The file that the rows come from.
      rows: All rows of the file.
      separator: The field separator of a text file; "" for a worksheet.
      required_names: Column names that the header has. Only `layout_version` 1 uses them.
      layout_version: See `ParseOptions`.

    Returns:
      The table. Without a header, its columns are named by their number from 1.
    """
    if layout_version > 1:
        rows = [(n, [*map(unescape_cell, row)] if "'" in "".join(row) else row) for n, row in rows]
    filled_indices = [index for index, (_, cells) in enumerate(rows) if any(cells)]
    if not filled_indices:
        raise UserError(f"{path.name} is empty.")
    leading_rows = [rows[index] for index in filled_indices[:SAMPLE_ROW_COUNT]]
    start, has_header, has_units = (
        header_detection.find_header(leading_rows)
        if layout_version > 1
        else header_detection.find_version_1_header(leading_rows, required_names)
    )
    first_row, skipped = leading_rows[start][1], []
    if has_units:
        start += 1
        line_number, units = leading_rows[start]
        location = f"{path.name} row {line_number} ({' '.join(filter(None, units))[:40]})"
        skipped.append(DataIssue("a row gives the columns' units", location))
    rows = [
        (line_number, cells)
        for line_number, cells in rows[filled_indices[start] + has_header :]
        if (len(cells) > 1 or any(cells)) and not (has_header and cells == first_row)
    ]
    positions = [position for position, (_, cells) in enumerate(rows) if any(cells)]
    if not positions:
        raise UserError(f"{path.name} has a header and no rows.")
    check_limits(len(positions), 0)
    line_numbers, body = zip(*(rows[position] for position in positions), strict=True)
    names = _make_column_names(first_row, body, separator, has_header)
    long_rows = [(line_number, cells) for line_number, cells in rows if any(cells[len(names) :])]
    if long_rows and not _has_extra_fields(body, len(names), separator, has_header):
        line_number, cells = long_rows[0]
        raise UserError(
            f"{path.name} row {line_number} has {len(cells)} cells; expected {len(names)}. Check"
            " for a decimal comma, or a value with a comma, that is not in quotes."
        )
    message = f"cells beyond the header's {len(names)} columns have no name"
    skipped += [DataIssue(message, f"{path.name} row {number}") for number, _ in long_rows]
    contents = [*itertools.zip_longest(*(cells[: len(names)] for cells in body), fillvalue="")]
    decimal_mark = infer_decimal_mark(contents, separator)
    contents += [("",) * len(body)] * (len(names) - len(contents))
    columns = [
        Column(name or (str(number) if number > 1 else ""), cells, decimal_mark=decimal_mark)
        for number, (name, cells) in enumerate(zip(names, contents, strict=True), 1)
        if name or any(cells)
    ]
    return Table(path.name, path.parent, columns, line_numbers, positions, skipped=skipped)
