"""Writes the output files of commands, without overwriting the user's own files."""

import contextlib
import fnmatch
import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rankmatch_jax.storage.run_directory import RUN_FILE_PATTERNS, RunDirectory
from rankmatch_jax.utils import cache, files
from rankmatch_jax.utils.errors import UserError

_MAX_EXCEL_ROWS = 2**20
_PARQUET_GROUP_CELLS = 2**19
_ID_CHUNK_SIZE = 4096

Row = Sequence[Any]

log = logging.getLogger(__name__)


def _get_output_marker(path: Path) -> Path:
    """Returns the file that records our last write to `path`. A copy of `path` has none."""
    key = cache.hash_values([os.fsencode(path.resolve())])
    return cache.get_cache_directory() / "written" / key


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_unedited_output(path: Path) -> bool:
    try:
        return _get_output_marker(path).read_bytes() == _hash_file(path)
    except OSError:
        return False


def _find_owning_run(path: Path) -> Path | None:
    """Returns the run directory that reserves `path`, whether or not the file exists yet."""
    for location in (path.parent.resolve() / path.name, path.resolve()):
        for entry in (location, *location.parents):
            is_reserved = any(fnmatch.fnmatch(entry.name.lower(), p) for p in RUN_FILE_PATTERNS)
            if is_reserved and RunDirectory(entry.parent).is_initialized:
                return entry.parent
    return None


def check_output_path(
    path: Path,
    overwrite: bool = False,
    input_paths: Iterable[str | Path | None] = (),
    flag: str = "--output",
) -> None:
    """Checks that a command may write `path`.

    Args:
      path: The output file.
      overwrite: Whether to replace a file that is not an unedited output. It does not apply to
        the files of a run.
      input_paths: Files that the command or its run reads, which count as the user's even if one
        of our commands wrote them. None is skipped.
      flag: The name of the flag in messages.

    Raises:
      UserError: If the file must not be written.
    """
    if path.is_dir():
        raise UserError(f"{flag}={path} is a directory, expected a file.")
    if path.suffix.lower() in (".xls", ".xlsm"):
        raise UserError(f"{flag}={path}: cannot write {path.suffix} files. Use .xlsx or .csv.")
    if run_directory := _find_owning_run(path):
        raise UserError(
            f"{flag}: {path} belongs to the run in {run_directory}, and is never replaced, even"
            " with --overwrite. Name another file."
        )
    if overwrite or not path.exists():
        return
    if any(other and os.path.exists(other) and path.samefile(other) for other in input_paths):
        reason = "is an input of this command or of its run"
    elif not _is_unedited_output(path):
        reason = "is not recorded as an unedited output of our commands"
    else:
        return
    raise UserError(
        f"{path} exists, and {reason}. Name another file, or add --overwrite to replace it."
    )


def list_input_paths(settings: Mapping[str, Any]) -> list[str]:
    """Returns the paths of the tables in `settings`, which are by dotted key."""
    return [settings[key] for key in ("data.file", "data.split_file") if settings.get(key)]


def record_output(path: Path) -> None:
    """Records the hash of an output, so that a later command may replace it while unedited."""
    try:
        files.write_bytes(_get_output_marker(path), _hash_file(path))
    except UserError as error:
        log.info("%s Replacing %s later may need --overwrite.", error, path)


def remove_output_markers(paths: Iterable[str]) -> None:
    """Protects earlier outputs from being overwritten, once a run trains on them."""
    for path in paths:
        with contextlib.suppress(OSError):
            _get_output_marker(Path(path)).unlink()


@contextlib.contextmanager
def _open_array_member(
    archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: tuple[int, ...]
) -> Iterator[IO[bytes]]:
    """Adds an `.npy` header to an `.npz` file, and yields the stream for the array's bytes."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        yield member


@contextlib.contextmanager
def open_embedding_writer(path: Path) -> Iterator[Callable[[Sequence[str], np.ndarray], None]]:
    """Writes an `.npz` file with `ids`, `[rows]`, and float32 `features`, `[rows, dimension]`.

    The file appears atomically on exit. Until then, the embeddings are in a temporary file.

    Yields:
      A function that appends ids and their embeddings. It must be called at least once.
    """
    all_ids: list[str] = []
    with (
        files.write_atomically(path) as temporary_path,
        tempfile.TemporaryFile(dir=path.parent) as buffer,
    ):

        def append_rows(ids: Sequence[str], embeddings: np.ndarray) -> None:
            all_ids.extend(ids)
            with files.wrap_write_errors(path):
                buffer.write(np.asarray(embeddings, np.float32).tobytes())

        yield append_rows
        id_dtype, dtype = np.dtype((str, max(1, max(map(len, all_ids))))), np.dtype(np.float32)
        shape = len(all_ids), buffer.tell() // dtype.itemsize // len(all_ids)
        buffer.seek(0)
        with zipfile.ZipFile(temporary_path, "w") as archive:
            with _open_array_member(archive, "ids", id_dtype, shape[:1]) as member:
                for start in range(0, len(all_ids), _ID_CHUNK_SIZE):
                    chunk = all_ids[start : start + _ID_CHUNK_SIZE]
                    member.write(np.array(chunk, id_dtype).tobytes())
            with _open_array_member(archive, "features", dtype, shape) as member:
                shutil.copyfileobj(buffer, member)
    record_output(path)


def check_row_count(path: Path, row_count: int) -> None:
    """Raises `UserError` if the format of `path` cannot hold `row_count` rows and a header."""
    if path.suffix.lower() == ".xlsx" and row_count >= _MAX_EXCEL_ROWS:
        raise UserError(
            f"--output needs {row_count + 1:,} rows, but an Excel sheet holds at most"
            f" {_MAX_EXCEL_ROWS:,}. Use .csv or .parquet."
        )


def _write_workbook(path: Path, header: Row, rows: Iterator[Row]) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def make_text_cell(value: str) -> WriteOnlyCell:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("?", value))
        cell.data_type = "s"  # Never a formula.
        return cell

    for row_count, row in enumerate(itertools.chain([header], rows)):
        check_row_count(path, row_count)
        sheet.append([make_text_cell(value) if isinstance(value, str) else value for value in row])
    workbook.save(path)


def _write_json(path: Path, header: Row, rows: Iterator[Row]) -> None:
    start, separator, end = ("", "\n", "") if path.suffix.lower() == ".jsonl" else ("[", ",\n", "]")
    with path.open("w", encoding="utf-8") as file:
        file.write(start)
        for index, row in enumerate(rows):
            file.write(separator * (index > 0) + json.dumps(dict(zip(header, row, strict=True))))
        file.write(end + "\n")


def _write_parquet(path: Path, header: Row, rows: Iterator[Row]) -> None:
    """Writes row groups with the types of the first. A column without values there is float64."""
    import pyarrow as pa
    from pyarrow import parquet

    def read_group() -> pa.Table:
        group = list(itertools.islice(rows, _PARQUET_GROUP_CELLS // len(header)))
        return pa.table([[row[index] for row in group] for index in range(len(header))], header)

    table = read_group()
    schema = pa.schema(
        field.with_type(pa.float64()) if field.type == pa.null() else field
        for field in table.schema
    )
    with parquet.ParquetWriter(path, schema) as writer:
        while len(table):
            writer.write_table(table.cast(schema))
            table = read_group()


_TABLE_WRITERS = {
    ".json": _write_json,
    ".jsonl": _write_json,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}


def write_table(path: Path, rows: Iterable[Row]) -> None:
    """Writes a table atomically, in the format of the suffix of `path`; CSV by default.

    Args:
      path: The output file.
      rows: The header and then the data rows, which are written as they are produced.
    """
    suffix, iterator = path.suffix.lower(), iter(rows)
    if suffix in _TABLE_WRITERS:
        with files.write_atomically(path) as temporary_path:
            _TABLE_WRITERS[suffix](temporary_path, list(next(iterator)), iterator)
    else:
        files.write_csv(path, iterator, "\t" if suffix == ".tsv" else ",")
    record_output(path)
