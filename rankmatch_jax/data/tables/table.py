"""`Table` and `Column`: cells, with cached views of them as numbers, categories and answers."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.data.dataset import check_limits
from rankmatch_jax.data.decoding.names import normalize_name
from rankmatch_jax.data.tables import cell_parsing, path_patterns
from rankmatch_jax.data.tables.cell_parsing import FLOAT_LITERAL, MISSING_TOKENS, NUMBER_LIKE
from rankmatch_jax.utils.errors import DataIssue, UserError, format_names

ENCODING_HINT = "data.encoding sets another encoding, such as cp1250 or cp1251"
_NUMBER_WITH_UNIT = re.compile(r"[$€£¥]\s*[\d.,]+|[\d.,]+\s*[^\d+-]{0,4}")

RowIssue = tuple[int, DataIssue]  # A row index and an issue of that row.


def tokenize_name(name: str) -> list[str]:
    """Splits a name into lowercase words and numbers, at punctuation and camelCase boundaries."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def format_cell_number(value: float) -> str:
    """Formats a number without a trailing `.0`, and NaN as an empty string."""
    return "" if value != value else repr(float(value)).removesuffix(".0")


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One column of a table.

    Attributes:
      name: The header cell.
      content: Each row's text, or a `[rows]` array if the file format has a numeric type.
      decimal_mark: The table's decimal mark, or None if it is unknown.
      missing_tokens: The normalized cells that denote a missing value.
      sources: For a derived column, the names of the columns that it is computed from.
    """

    name: str
    content: Sequence[str] | np.ndarray
    decimal_mark: str | None = "."
    missing_tokens: frozenset[str] = MISSING_TOKENS
    sources: tuple[str, ...] = ()

    @functools.cached_property
    def cells(self) -> Sequence[str]:
        """Each row's text."""
        if isinstance(self.content, np.ndarray):
            return [*map(format_cell_number, self.content.tolist())]
        return self.content

    @functools.cached_property
    def _sentinel_values(self) -> list[float]:
        return [float(token) for token in self.missing_tokens if FLOAT_LITERAL.fullmatch(token)]

    @functools.cached_property
    def _numbers_and_errors(self) -> tuple[np.ndarray, dict[str, str]]:
        errors = {}
        if isinstance(self.content, np.ndarray):
            values = self.content.astype(np.float64)
        else:
            value_by_cell, null_tokens = {}, self.missing_tokens | {"none"}
            for cell in set(self.content):
                try:
                    if self.decimal_mark == "." and FLOAT_LITERAL.fullmatch(cell):
                        value_by_cell[cell] = float(cell)
                    elif normalize_name(cell) not in null_tokens:
                        value_by_cell[cell] = cell_parsing.parse_number(cell, self.decimal_mark)
                except ValueError as error:
                    errors[cell] = str(error)
            values = np.array([value_by_cell.get(cell, np.nan) for cell in self.content])
        if self._sentinel_values:
            values[np.isin(values, self._sentinel_values)] = np.nan
        return values, errors

    @property
    def numbers(self) -> np.ndarray:
        """Each row's number, `[rows]`; NaN where the cell is missing or is not a number."""
        return self._numbers_and_errors[0]

    @property
    def parse_errors(self) -> dict[str, str]:
        """The error message of each distinct cell that is neither missing nor a number."""
        return self._numbers_and_errors[1]

    @functools.cached_property
    def non_missing_cells(self) -> list[str]:
        """Each row's text, with an empty string in place of each missing value."""
        sentinels = self._sentinel_values
        missing_cells = {
            cell
            for cell in set(self.cells)
            if normalize_name(cell) in self.missing_tokens
            or (sentinels and FLOAT_LITERAL.fullmatch(cell) and float(cell) in sentinels)
        }
        return ["" if cell in missing_cells else cell for cell in self.cells]

    @functools.cached_property
    def unique_values(self) -> list[str]:
        """The distinct non-missing cells, in order of first occurrence."""
        return [cell for cell in dict.fromkeys(self.non_missing_cells) if cell]

    @property
    def is_empty(self) -> bool:
        return not self.parse_errors and bool(np.isnan(self.numbers).all())

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether most cells are numbers, counting malformed ones and those with a unit."""
        errors = self.parse_errors
        if not errors:
            return True
        if 2 * len(errors) > len(self.cells) and all(map(_NUMBER_WITH_UNIT.fullmatch, errors)):
            return True
        text_count = sum(cell in errors and not NUMBER_LIKE.fullmatch(cell) for cell in self.cells)
        return 2 * text_count < sum(map(bool, self.non_missing_cells))

    @functools.cached_property
    def answers(self) -> list[list[str]]:
        """Each row's answers: a single value, delimited values, or the values in its JSON."""
        whole_cells = set(map(normalize_name, self.unique_values))

        def split_cell(cell: str) -> list[str]:
            if cell[0] in "[{":
                return cell_parsing.parse_json_answers(cell)
            parts = [part.strip() for part in re.split(r"[|;,+]", cell)]
            is_list = "|" in cell or whole_cells.issuperset(map(normalize_name, parts))
            return parts if is_list and not NUMBER_LIKE.fullmatch(cell) else [cell]

        answers_by_cell = {
            cell: [a for a in split_cell(cell) if normalize_name(a) not in self.missing_tokens]
            for cell in self.unique_values
        }
        return [answers_by_cell.get(cell, []) for cell in self.non_missing_cells]

    @functools.cached_property
    def json_fields(self) -> dict[str, "Column"]:
        """For a column of JSON objects, a column `name.key` per key, by its normalized name."""
        if isinstance(self.content, np.ndarray):
            return {}
        objects = cell_parsing.parse_json_objects(self.unique_values)
        keys = dict.fromkeys(key for fields in objects.values() for key in fields)
        check_limits(0, len(keys))
        columns = {}
        for key in keys:
            name = f"{self.name}.{key}"
            values = (objects.get(cell, {}).get(key) for cell in self.non_missing_cells)
            cells = [*map(cell_parsing.format_json_field, values)]
            columns[normalize_name(name)] = Column(
                name=name, content=cells, missing_tokens=self.missing_tokens, sources=(self.name,)
            )
        return columns

    @property
    def positive_codes(self) -> set[str]:
        """The missing-value tokens that are positive integers, such as 9 or 99."""
        return {token for token in self.missing_tokens if token.isdecimal() and int(token)}


def get_names(columns: Iterable[Column]) -> list[str]:
    """Returns the name of each column."""
    return [column.name for column in columns]


def stack_numbers(columns: Iterable[Column]) -> np.ndarray:
    """Returns the columns' numbers, `[rows, columns]`."""
    return np.stack([column.numbers for column in columns], axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length with distinct names.

    Attributes:
      name: The name in messages.
      directory: The base directory of relative paths in the cells.
      columns: The columns in file order. A data frame's row index has an empty name.
      line_numbers: Each row's line number in the file.
      positions: Each row's index below the header, counting rows of empty cells too.
      encoding: The text encoding of the file, if it is not a Unicode encoding.
      skipped: The rows and cells below the header that are not data, with the reason.
      settings: The `DataConfig` values that the file itself declares, by field name.
    """

    name: str
    directory: Path
    columns: Sequence[Column]
    line_numbers: Sequence[int]
    positions: Sequence[int]
    encoding: str | None = None
    skipped: Sequence[DataIssue] = ()
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = collections.Counter(normalize_name(column.name) for column in self.columns)
        for name, count in counts.items():
            if count > 1:
                raise UserError(f"{self.name} has {count} columns named '{name}'; expected one.")

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __getitem__(self, name: str) -> Column:
        if (column := self.find_column(name)) is None:
            names = format_names(get_names(self.columns), 30)
            raise UserError(
                f"{self.name} has no column '{name}'. Its columns are: {names}."
                + self.describe_encoding()
            )
        return column

    @functools.cached_property
    def _column_by_name(self) -> dict[str, Column]:
        return {normalize_name(column.name): column for column in self.columns}

    def find_column(self, name: str) -> Column | None:
        """Returns a column by name, or derives one from a path pattern or from `column.key`."""
        key = normalize_name(name)
        if key not in self._column_by_name and (column := self._derive_column(name)):
            self._column_by_name[key] = column
        return self._column_by_name.get(key)

    def _derive_column(self, name: str) -> Column | None:
        if placeholders := path_patterns.list_placeholders(name):
            if not all(map(self.find_column, placeholders)):
                return None
            cells_by_name = {key: self[key].non_missing_cells for key in placeholders}
            paths = path_patterns.format_paths(name, cells_by_name)
            return Column(name, paths, sources=tuple(self[key].name for key in placeholders))
        key = normalize_name(name)
        for column in self.columns:
            if key.startswith(f"{normalize_name(column.name)}.") and key in column.json_fields:
                return column.json_fields[key]
        return None

    def describe_encoding(self) -> str:
        """Returns a sentence for error messages if the file is not in Unicode, else ""."""
        if self.encoding is None:
            return ""
        return f" {self.name} was decoded as {self.encoding}; {ENCODING_HINT}."

    def format_location(self, index: int) -> str:
        """Returns the file name and line number of the row at `index`."""
        return f"{self.name} row {self.line_numbers[index]}"

    def make_issue(self, index: int, message: str, cell: str = "") -> RowIssue:
        """Returns an issue of the row at `index`, which quotes `cell` unless it is empty."""
        location = self.format_location(index)
        return index, DataIssue(message, f"{location} has '{cell[:40]}'" if cell else location)

    def make_issues(self, mask: np.ndarray, message: str) -> list[RowIssue]:
        """Returns an issue for each row where `mask`, `[rows]`, is true."""
        return [self.make_issue(index, message) for index in np.flatnonzero(mask).tolist()]

    def find_parse_errors(self, column: Column) -> list[RowIssue]:
        """Returns an issue for each cell of `column` that is neither missing nor a number."""
        errors = column.parse_errors
        return [
            self.make_issue(index, f"a cell of '{column.name}' {errors[cell]}", cell)
            for index, cell in enumerate(column.cells if errors else ())
            if cell in errors
        ]

    def find_mixed_percentages(self, column: Column) -> list[RowIssue]:
        """Returns an issue for each nonzero number without `%` in a column that has percentages."""
        if isinstance(column.content, np.ndarray) or not any(
            cell.endswith("%") for cell in column.unique_values
        ):
            return []
        is_plain = ~np.char.endswith(column.cells, "%") & (np.nan_to_num(column.numbers) != 0)
        return self.make_issues(is_plain, f"'{column.name}' mixes percentages and plain numbers")

    def read_numbers(self, names: Sequence[str]) -> tuple[np.ndarray, list[DataIssue]]:
        """Returns the numbers, `[rows, names]`, NaN if missing or invalid, and the parse errors."""
        columns = [self[name] for name in names]
        issues = [issue for column in columns for _, issue in self.find_parse_errors(column)]
        return stack_numbers(columns), issues

    def add_missing_tokens(self, tokens: Sequence[str], labels: Sequence[str] = ()) -> "Table":
        """Returns a table in which `tokens` also denote a missing value, and `labels` never do."""
        all_tokens = MISSING_TOKENS.union(map(normalize_name, tokens))
        all_tokens = all_tokens.difference(map(normalize_name, labels))
        if all_tokens == MISSING_TOKENS:
            return self
        columns = [dataclasses.replace(c, missing_tokens=all_tokens) for c in self.columns]
        return dataclasses.replace(self, columns=columns)

    def restore_positive_codes(self, names: Sequence[str]) -> "Table":
        """Returns a table in which the columns `names` read `positive_codes` as ordinary values."""
        restored_names = set(map(normalize_name, names))
        columns = [
            dataclasses.replace(c, missing_tokens=c.missing_tokens - c.positive_codes)
            if normalize_name(c.name) in restored_names
            else c
            for c in self.columns
        ]
        return dataclasses.replace(self, columns=columns) if names else self
