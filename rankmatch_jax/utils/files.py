"""Atomic file writes, checksummed arrays, and CSV files that are safe to open in a spreadsheet."""

import contextlib
import csv
import json
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from rankmatch_jax.utils.errors import UserError

_FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@\t\r]")


class CorruptFileError(UserError):
    """A file of a run is missing, truncated or modified."""


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Converts an `OSError` to a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, and renames it to `path` on success."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            if temporary_path.is_dir():
                shutil.rmtree(temporary_path)
            temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise CorruptFileError(f"{path} is corrupt: {error}.") from error


def compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Returns the CRC-32 of the arrays' bytes, in the order of their names."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(
            np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, checksum
        )
    return f"{checksum:08x}"


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes a checksummed safetensors file. Unlike `save_file`, it respects the umask."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(
        path, safetensors.numpy.save(contiguous, {"checksum": compute_checksum(contiguous)})
    )


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads a safetensors file, and verifies its checksum if it has one."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise CorruptFileError(f"{path} is corrupt or missing: {error}.") from error
    if "checksum" in metadata and metadata["checksum"] != compute_checksum(arrays):
        raise CorruptFileError(f"{path} is corrupt: its checksum does not match.")
    return arrays


def write_csv(path: Path, rows: Iterable[Sequence[object]], separator: str = ",") -> None:
    """Writes a CSV file, with an apostrophe before text that a spreadsheet would evaluate.

    Args:
      path: The output file.
      rows: The header, followed by the data rows.
      separator: The field delimiter.
    """
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, delimiter=separator).writerows(
            [
                f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell
                for cell in row
            ]
            for row in rows
        )


def unescape_cell(cell: str) -> str:
    """Removes the apostrophe that `write_csv` puts before a formula."""
    return cell[1:] if cell[:1] == "'" and _FORMULA_PATTERN.match(cell) else cell


def read_csv(path: Path) -> list[list[str]]:
    """Returns the rows that were passed to `write_csv`, as text."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = [[*map(unescape_cell, row)] for row in csv.reader(file)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise CorruptFileError(f"{path} is corrupt: {error}.") from error
    if len({len(row) for row in rows}) != 1:
        raise CorruptFileError(f"{path} is corrupt: it is empty, or a row is truncated.")
    return rows


def format_target_rows(
    ids: Sequence[str], names: Sequence[str], values: np.ndarray
) -> list[list[Any]]:
    """Builds a table of targets or predictions.

    Args:
      ids: The id of each row.
      names: The name of each column of `values`.
      values: `[rows, columns]`.

    Returns:
      The header `["id", *names]`, followed by the rows, with None in place of NaN.
    """
    cells = np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
    return [["id", *names], *([name, *row] for name, row in zip(ids, cells, strict=True))]


def read_targets(path: Path) -> tuple[list[str], np.ndarray]:
    """Returns the ids and `[rows, columns]` values of a CSV file from `format_target_rows`."""
    rows = read_csv(path)[1:]
    try:
        values = [[float(cell or "nan") for cell in row[1:]] for row in rows]
    except ValueError as error:
        raise CorruptFileError(f"{path} is corrupt: {error}.") from error
    return [row[0] for row in rows], np.array(values)
