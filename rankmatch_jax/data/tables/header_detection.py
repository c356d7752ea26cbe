"""Locates a table's header, and a row of units, from the types and positions of its cells."""

import collections
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from rankmatch_jax.data.tables.cell_parsing import MISSING_TOKENS, NUMBER_LIKE
from rankmatch_jax.data.tables.file_resolver import infer_modality
from rankmatch_jax.data.tables.table import normalize_name

Row = tuple[int, list[str]]  # A line number and the cells of that line.

MAX_LEADING_ROWS = 50
_UNIT_SYMBOL = (
    r"([pnuµμmcdhkMG]?(m|g|s|l|L|mol|Hz|Pa|N|J|W|Wh|V|A|K|T|S|M|cal|bar|eV|Ω|B|b)"
    r"|(?i:[°º]\s?[cf]?|deg\s?[cf]?|degrees?|celsius|kelvin|rad|%|‰|percent|pp[mb]|psi|rpm|bpm|db"
    r"|mmhg|px|pixels?|sec|min|h|hr|d|yr|(second|minute|hour|day|week|month|year)s?|ha|in|ft|lbs?|oz"
    r"|mph|(milli|centi|kilo)?(met(er|re)|gram|lit(er|re))s?|usd|eur|gbp|[$€£¥]|a\.?u\.?|units?))"
    r"(\^?-?[1-4]|⁻?[¹²³])?"
)
_UNIT = re.compile(rf"\[.*\]|\(.*\)|(1/)?{_UNIT_SYMBOL}([/·* ]{_UNIT_SYMBOL})*")


class HeaderLocation(NamedTuple):
    """The index of a table's first row, whether it is a header, and whether units follow it."""

    row_index: int
    has_header: bool
    has_units: bool = False


def infer_cell_type(cell: str) -> str:
    """Returns "number", "file", "code" (text with a digit) or "word"."""
    if NUMBER_LIKE.fullmatch(cell):
        return "number"
    if infer_modality(cell.partition("?")[0]):
        return "file"
    return "code" if any(map(str.isdigit, cell)) else "word"


def _select_filled_cells(cells: Sequence[str]) -> dict[int, str]:
    return {i: cell for i, cell in enumerate(cells) if cell.casefold() not in MISSING_TOKENS}


def _list_column_values(rows: Sequence[list[str]]) -> list[list[str]]:
    columns = itertools.zip_longest(*rows, fillvalue="")
    return [list(_select_filled_cells(cells).values()) for cells in columns]


def infer_column_types(rows: Sequence[list[str]]) -> dict[int, str]:
    """Returns the most common cell type by column index. Omits "word", which names have too."""
    columns = enumerate(_list_column_values(rows))
    types = {i: statistics.mode(map(infer_cell_type, cells)) for i, cells in columns if cells}
    return {index: cell_type for index, cell_type in types.items() if cell_type != "word"}


def _are_consecutive(numbers: list[int]) -> bool:
    return len(numbers) > 2 and all(b == a + 1 for a, b in itertools.pairwise(numbers))


def _is_scale_or_years(cells: Sequence[str]) -> bool:
    """Returns whether the integers in `cells` are consecutive, as in `-1,0,+1` or `2019,2020`."""
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[+-]?[0-9]{1,4}", cell)]
    return _are_consecutive(numbers) and (
        numbers[0] < 0 < numbers[-1] or 1900 <= numbers[0] <= 2100
    )


class _RowClassifier:
    """Compares a table's leading rows with the cell types of its body."""

    def __init__(self, numbered_rows: Sequence[Row]) -> None:
        self.line_numbers, self.rows = zip(*numbered_rows, strict=True)
        self.widths = [sum(map(bool, cells)) for cells in self.rows]
        self.min_width = max(statistics.median_low(self.widths), min(max(self.widths), 2))
        self.full_width_indices = [*filter(self.is_full_width, range(len(self.rows)))] or [0]
        self.column_types = infer_column_types(self.rows[self.full_width_indices[0] + 1 :][-30:])

    def is_full_width(self, index: int) -> bool:
        """Returns whether the row is as wide as the body and is not one merged title cell."""
        cells = self.rows[index]
        if not cells[0]:  # A row index has no name.
            return self.widths[index] + 1 >= self.min_width
        is_merged = len({*cells} - {""}) == 1 and infer_cell_type(cells[0]) != "number"
        return self.widths[index] >= self.min_width and (self.min_width == 1 or not is_merged)

    def match_types(self, index: int, cell_type: str | None = None) -> list[bool]:
        """Returns, per filled cell in a column of `cell_type`, whether it has its column's type."""
        return [
            infer_cell_type(cell) == self.column_types[column]
            for column, cell in _select_filled_cells(self.rows[index]).items()
            if column in self.column_types and cell_type in (None, self.column_types[column])
        ]

    def has_type(self, index: int, cell_type: str) -> bool:
        """Returns whether the row has a cell of `cell_type` in a column of that type."""
        return any(self.match_types(index, cell_type))

    def has_only_names(self, index: int) -> bool:
        return set(self.match_types(index)) == {False}

    def is_data_row(self, index: int) -> bool:
        matches = self.match_types(index)
        return self.has_type(index, "file") or 2 * sum(matches) > max(len(matches), 2)

    def is_metadata_row(self, index: int) -> bool:
        """Returns whether a row such as `Year,2024` has a word where the body has another type."""
        return 0 in self.column_types and infer_cell_type(self.rows[index][0]) == "word"

    def is_rectangular(self, start: int) -> bool:
        return len({len(cells) for cells in self.rows[start:]}) == 1

    def pair_with_later_values(self, index: int) -> list[tuple[str, list[str]]]:
        """Pairs each cell of a row with the values below it, without repeats of that row."""
        later_rows = [cells for cells in self.rows[index + 1 :] if cells != self.rows[index]]
        return list(zip(self.rows[index], _list_column_values(later_rows), strict=False))

    def has_recurring_value(self, index: int) -> bool:
        pairs = self.pair_with_later_values(index)
        return any(values.count(c) > 1 and infer_cell_type(c) != "number" for c, values in pairs)

    def has_category_names(self, index: int) -> bool:
        """Returns whether the row has a new value in every categorical text column."""
        is_new = {
            bool(cell) and cell not in values
            for column, (cell, values) in enumerate(self.pair_with_later_values(index))
            if self.column_types.get(column) != "number"
            and len(values) > 7
            and min(collections.Counter(values).values()) > 1
        }
        return is_new == {True}

    def is_typed_like_data(self, index: int) -> bool:
        """Returns whether the row is data and not a header, if it is the table's first row."""
        if self.has_type(index, "file"):
            return True
        numbers = [int(cell) for cell in self.rows[index] if cell.isdecimal()]
        if _are_consecutive(numbers) and numbers[0] < 2 and not self.has_type(index, "code"):
            return False
        return set(self.match_types(index)) == {True} and self.rows[index][0] != ""

    def has_data_typed_names(self, index: int) -> bool:
        """Returns whether a row is a header although it has the body's types: `400,401,kind`."""
        cells = self.rows[index]
        if self.has_type(index, "file") or not self.is_rectangular(index):
            return False
        if _is_scale_or_years(cells) and not self.has_type(index, "code"):
            return True
        numbers = [float(cell) for cell in cells if re.fullmatch(r"[0-9]+(\.[0-9]+)?", cell)]
        is_increasing = len(numbers) > 2 and numbers == sorted(set(numbers))
        has_numbers = bool(self.match_types(index, "number"))
        return (is_increasing or not has_numbers) and self.has_category_names(index)

    def precedes_units(self, index: int) -> bool:
        """Returns whether the next row gives the columns' units or descriptions."""
        if index + 2 >= len(self.rows) or self.has_type(index + 1, "file"):
            return False
        header, row = self.rows[index : index + 2]
        # "1" is the unit of a dimensionless quantity.
        has_numbers = sum(self.match_types(index + 1, "number")) > row.count("1")
        named_indices = {column for column, name in enumerate(header) if name}
        cells = _select_filled_cells(row)
        units = [c for i, c in cells.items() if self.column_types.get(i) == "number" and c != "1"]
        if has_numbers or not units or cells.keys() - named_indices:
            return False
        if self.has_recurring_value(index + 1):
            return False
        # A header has no repeated names, and only a row index has no name.
        if len(set(units)) < len(units) or named_indices - {0, *cells}:
            return True
        all_longer = all(len(c.split()) > len(header[i].split()) for i, c in cells.items())
        if all_longer and len(set(header)) == len(header) == len(cells) > 2:
            return True  # Descriptions such as `length in mm`.
        unit_count = sum(bool(_UNIT.fullmatch(cell)) for cell in cells.values())
        return 2 * unit_count + (0 not in cells) > len(cells)

    def is_short_header(self, index: int) -> bool:
        """Returns whether a row above the first data row names only the leading columns."""
        names = [cell for cell in self.rows[index] if cell]
        is_title = any(" " in name for name in names) and self.is_rectangular(index + 1)
        return 1 < len(names) == len(set(names)) and self.has_only_names(index) and not is_title

    def is_header_after_title(self, title_index: int, index: int) -> bool:
        if self.widths[index] < self.widths[title_index] or self.has_recurring_value(index):
            return False
        if self.column_types:
            return self.has_only_names(index)
        follows_blank_line = self.line_numbers[index] > self.line_numbers[index - 1] + 1
        return follows_blank_line and self.has_category_names(index)


def find_version_1_header(rows: Sequence[Row], required_names: Sequence[str]) -> HeaderLocation:
    """Locates the header as layout version 1 does: first by `required_names`, then by types."""
    names = {normalize_name(name) for name in required_names if not name.isdecimal()}
    for index, (_, cells) in enumerate(rows[:MAX_LEADING_ROWS]):
        if names and names.issubset(map(normalize_name, cells)):
            return HeaderLocation(row_index=index, has_header=True)
    classifier = _RowClassifier(rows)
    start, *later_indices = classifier.full_width_indices[:MAX_LEADING_ROWS]
    for index in later_indices:
        is_narrower = classifier.widths[index] < classifier.widths[start]
        if is_narrower or not classifier.has_only_names(index):
            break
        start = index
    return HeaderLocation(row_index=start, has_header=not classifier.is_typed_like_data(start))


def find_header(rows: Sequence[Row]) -> HeaderLocation:
    """Locates the header, or else the first data row, among a file's leading non-empty `rows`."""
    classifier = _RowClassifier(rows)
    start, *later_indices = classifier.full_width_indices[:MAX_LEADING_ROWS]
    # A title with a comma in it is as wide as a narrow table, and the header comes after it.
    for index in later_indices:
        if classifier.has_type(start, "file") or classifier.precedes_units(start):
            break
        if classifier.is_header_after_title(start, index):
            start = index
        elif not classifier.is_metadata_row(index):
            break
    has_header = not classifier.is_typed_like_data(start) or classifier.has_data_typed_names(start)
    if not has_header or classifier.is_data_row(start):
        while start > 0 and classifier.is_data_row(start - 1):
            start, has_header = start - 1, False
    if not has_header and start > 0 and classifier.is_short_header(start - 1):
        start, has_header = start - 1, True
    has_units = has_header and classifier.precedes_units(start)
    return HeaderLocation(row_index=start, has_header=has_header, has_units=has_units)
