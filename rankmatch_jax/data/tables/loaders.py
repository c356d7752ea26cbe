"""Loads a `Table` from a file of any supported format, or from a data frame."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.dataset import check_limits
from rankmatch_jax.data.tables import label_studio, layout
from rankmatch_jax.data.tables.delimited_text import load_delimited_text
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.input_inference import score_file_column
from rankmatch_jax.data.tables.table import Column, Table, format_cell_number
from rankmatch_jax.utils.errors import UserError, format_names


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return format_cell_number(value)
    if isinstance(value, list | dict | np.ndarray):
        return json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else "")
    return "" if value is None else str(value).strip()


def _convert_series(name: str, series: Any) -> list[Column]:
    """Converts a series to one column, or to several if it holds numeric lists of equal length."""
    if series.dtype.kind == "f" or (series.dtype.kind in "iu" and series.abs().max() < 2**53):
        return [Column(name, series.to_numpy(np.float64, na_value=np.nan))]
    values = series.astype(object).where(series.notna(), None).tolist()
    non_null = [value for value in values if value is not None]
    sizes = {len(value) if isinstance(value, list | np.ndarray) else 0 for value in non_null}
    if len(sizes) == 1 and max(sizes) > 1 and np.array(non_null[0]).dtype.kind in "iuf":
        return [
            Column(f"{name}_{i + 1}", ["" if v is None else _format_cell(v[i]) for v in values])
            for i in range(max(sizes))
        ]
    return [Column(name, [*map(_format_cell, values)])]


def convert_data_frame(frame: Any, path: Path = Path("the data frame")) -> Table:
    """Converts a data frame read from `path`. A non-default index becomes the first column."""
    check_limits(len(frame), 0)
    if not frame.size:
        raise UserError(f"{path.name} has no rows.")
    items = [(str(name).strip(), series) for name, series in frame.items()]
    if frame.index.name or not np.array_equal(frame.index, np.arange(len(frame))):
        index_name = "" if frame.index.name in (None, *frame.columns) else str(frame.index.name)
        items.insert(0, (index_name, frame.index.to_series()))
    columns = [column for name, series in items for column in _convert_series(name, series)]
    line_numbers = range(1, len(frame) + 1)
    return Table(path.name, path.parent, columns, line_numbers, positions=range(len(frame)))


def _find_error_cells(path: Path, sheet_name: str) -> Iterator[tuple[int, int, str]]:
    """Yields the row, column and text of errors and uncached formulas, which Calamine omits."""
    if path.suffix.lower() == ".xls":
        import xlrd

        for row, cells in enumerate(xlrd.open_workbook(path).sheet_by_name(sheet_name).get_rows()):
            for column, cell in enumerate(cells):
                if cell.ctype == xlrd.XL_CELL_ERROR:
                    yield row, column, xlrd.error_text_from_code[cell.value]
        return
    import openpyxl

    with path.open("rb") as file:
        books = [openpyxl.load_workbook(file, read_only=True, data_only=d) for d in (True, False)]
        for values, formulas in zip(*(book[sheet_name].iter_rows() for book in books), strict=True):
            for cell, formula in zip(values, formulas, strict=True):
                is_empty = cell.value is None and cell.data_type == "n"
                if cell.data_type == "e" or (is_empty and formula.data_type == "f"):
                    yield cell.row - 1, cell.column - 1, cell.value or "a formula with no value"


def _iterate_sheets(path: Path) -> Iterator[tuple[str, list[layout.Row]]]:
    """Yields the name and rows of each visible sheet. A merged cell fills its range."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_path(path)
    for metadata in book.sheets_metadata:
        sheet = book.get_sheet_by_name(metadata.name, load_merged_cells=True)
        if metadata.visible != SheetVisibleEnum.Visible or not sheet.height:
            continue
        rows = [[*map(_format_cell, cells)] for cells in sheet.to_python(skip_empty_area=False)]
        column_count = len(rows[0])
        if not all(map(all, rows)):
            for row, column, text in _find_error_cells(path, metadata.name):
                if row < len(rows) and column < column_count:
                    rows[row][column] = f"#ERROR! {text}"
        for (top, left), (bottom, right) in sheet.merged_cell_ranges or []:
            for cells in rows[top : bottom + 1] if left < column_count else []:
                cells[left : right + 1] = [rows[top][left]] * len(cells[left : right + 1])
        margin = sheet.start[1] if sheet.start else 0
        yield metadata.name, [(number, cells[margin:]) for number, cells in enumerate(rows, 1)]


def _load_workbook(
    path: Path, required_names: Sequence[str], layout_version: int, resolver: FileResolver | None
) -> Table:
    def is_match(table: Table) -> bool:
        if required_names or resolver is None:
            return all(map(table.find_column, required_names))
        return any(score_file_column(column, resolver)[1] for column in table.columns)

    tables, errors = {}, []
    for sheet_name, rows in _iterate_sheets(path):
        try:
            tables[sheet_name] = layout.build_table(path, rows, "", required_names, layout_version)
        except UserError as error:
            errors.append(error)
    matches = {sheet_name: table for sheet_name, table in tables.items() if is_match(table)}
    if len(matches) > 1:
        raise UserError(f"{path} has a table in the sheets {format_names(matches)}; expected one.")
    if not matches and (errors or not tables):
        raise errors[-1] if errors else UserError(f"{path.name} is empty.")
    return next(iter((matches or tables).values()))


def _load_data_frame(path: Path) -> Any:
    import pandas as pd

    if path.suffix.lower() == ".parquet":
        return pd.read_parquet(path)
    no_conversion = {"dtype": False, "convert_dates": False, "precise_float": True}
    is_json_lines = path.suffix.lower() != ".json"
    frame = pd.read_json(path, lines=is_json_lines, encoding="utf-8-sig", **no_conversion)
    return pd.json_normalize(frame.to_dict("records")).set_index(frame.index)


def load_table(
    path: Path,
    required_names: Sequence[str] = (),
    options: layout.ParseOptions = layout.DEFAULT_OPTIONS,
    resolver: FileResolver | None = None,
) -> Table:
    """Loads a table from a file.

    Args:
      path: The file. Its suffix selects the format; the default is delimited text.
      required_names: Column names that the table has, which select a workbook's sheet.
      options: The text encoding and the layout version.
      resolver: Without `required_names`, selects the sheet with a column that names files.

    Returns:
      The table.
    """
    if not path.is_file():
        raise UserError(f"The file {path} does not exist.")
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm", ".xls"):
        from python_calamine import CalamineError

        try:
            return _load_workbook(path, required_names, options.layout_version, resolver)
        except (CalamineError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is not a readable Excel file: {error}") from error
    if suffix not in (".parquet", ".json", ".jsonl", ".ndjson"):
        return label_studio.convert_export(load_delimited_text(path, required_names, options))
    try:
        return label_studio.convert_export(convert_data_frame(_load_data_frame(path), path))
    except (ValueError, TypeError) as error:
        hint = " Expected a list of records, or the suffix .jsonl." if suffix == ".json" else ""
        raise UserError(f"{path} is unreadable: {error}.{hint}") from error
