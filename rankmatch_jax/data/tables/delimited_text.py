"""Loads a table from delimited text, such as CSV or TSV."""

import codecs
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rankmatch_jax.data.dataset import check_limits
from rankmatch_jax.data.tables import layout
from rankmatch_jax.data.tables.cell_parsing import NUMBER_LIKE
from rankmatch_jax.data.tables.header_detection import MAX_LEADING_ROWS, Row
from rankmatch_jax.data.tables.table import Table
from rankmatch_jax.utils.errors import UserError

_END_MARKER = "\0"  # Appended as a last line, which only an unclosed quote can include in a cell.
_MARKDOWN_FENCE = re.compile(r"```\w*")


def _get_codec_name(encoding: str) -> str:
    try:
        return codecs.lookup(encoding).name
    except LookupError as error:
        raise UserError(
            f"data.encoding is '{encoding}'; expected a text encoding such as cp1250 or cp1251."
        ) from error


def _infer_separator(text: str) -> str:
    """Returns the separator in the longest run of lines, or a space if few lines contain one."""
    lines = itertools.islice(filter(str.strip, io.StringIO(text, None)), layout.SAMPLE_ROW_COUNT)
    unquoted_lines = [re.sub(r'"[^"]*"', "_", line) for line in lines]

    def count_longest_run(separator: str) -> int:
        runs = itertools.groupby(separator in line for line in unquoted_lines)
        return max((len(list(run)) for has_separator, run in runs if has_separator), default=0)

    separator = max("\t;|,", key=count_longest_run)
    rows = [line.split() for line in unquoted_lines]
    numeric_row_count = sum(any(map(NUMBER_LIKE.fullmatch, cells[1:])) for cells in rows)
    is_spaced = 2 * numeric_row_count > len(rows) or len(set(map(len, rows))) == 1
    is_rare = 2 * sum(separator in line for line in unquoted_lines) < len(rows)
    return " " if is_spaced and is_rare else separator


def _has_unclosed_quote(cells: list[str], separator: str) -> bool:
    """Returns whether a multi-line cell extends to the end of the file or contains whole rows."""
    for index, cell in enumerate(cells):
        if "\n" in cell or "\r" in cell:
            counts = [line.count(separator) for line in cell.splitlines()[1:]]
            has_whole_rows = all(count >= len(cells) - 1 for count in counts[:-1])
            if _END_MARKER in cell or (any(counts) and has_whole_rows and counts[-1] == index):
                return True
    return False


def _parse_rows(name: str, text: str, separator: str) -> list[Row]:
    lines: Iterable[str] = io.StringIO(f"{text}\n{_END_MARKER}", newline="")
    if separator == " ":
        lines = map(str.strip, lines)
    rows: list[Row] = []
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            if _has_unclosed_quote(cells, separator):
                raise csv.Error("unclosed quote")
            rows.append((len(rows) + 1, [cell.strip() for cell in cells]))
            check_limits(len(rows) - MAX_LEADING_ROWS, 0)
    except csv.Error as error:
        raise UserError(
            f'{name} row {len(rows) + 1} has a quote (") that is not closed, so the later rows'
            " would be read as one cell. Remove or close it."
        ) from error
    return [
        (n, row) for n, row in rows[:-1] if len(row) != 1 or not _MARKDOWN_FENCE.fullmatch(row[0])
    ]


def load_delimited_text(
    path: Path, required_names: Sequence[str], options: layout.ParseOptions
) -> Table:
    """Decodes a text file and parses it. The arguments are those of `loaders.load_table`."""
    from bs4 import UnicodeDammit

    requested = _get_codec_name(options.encoding or "cp1252")
    encodings = [requested] if requested.startswith("utf") else ["utf-8", requested]
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=encodings)
    text = decoded.unicode_markup
    if text is None or "\0" in text:
        raise UserError(f"{path} is not a table; expected a CSV, Excel, Parquet or JSON file.")
    encoding = _get_codec_name(str(decoded.original_encoding))
    is_unicode = encoding.startswith("utf")
    if options.encoding and encoding != requested and not is_unicode:
        raise UserError(f"{path} cannot be decoded with data.encoding={options.encoding}.")
    separator = _infer_separator(text)
    rows = _parse_rows(path.name, text, separator)
    table = layout.build_table(path, rows, separator, required_names, options.layout_version)
    return dataclasses.replace(table, encoding=None if is_unicode else encoding)
