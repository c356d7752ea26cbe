"""Lists the files in a directory, and resolves a table's cells to files."""

import collections
import functools
import os
import re
import urllib.parse
from pathlib import Path

from rankmatch_jax.data.decoding.sources import Modality
from rankmatch_jax.data.tables.table import normalize_name
from rankmatch_jax.utils.errors import UserError

SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
    + (".heic", ".heif", ".dcm", ".dicom", ".pgm", ".ppm", ".jp2"),
    "volume": (".nii", ".nii.gz", ".mgz", ".mgh"),
}
_SUFFIX = re.compile(f"({'|'.join(map(re.escape, sum(SUFFIXES.values(), ())))})$", re.I)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio prepends it to uploaded files.


def infer_modality(name: str) -> Modality | None:
    """Returns the modality that a file name's suffix denotes, or None."""
    return next(
        (key for key, suffixes in SUFFIXES.items() if name.lower().endswith(suffixes)), None
    )


def list_files(directory: Path) -> list[str]:
    """Lists the non-hidden files below `directory`, sorted. Visits a linked directory once."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory.")
    files, visited, pending = [], set(), collections.deque([str(directory)])
    while pending:
        parent = pending.pop()
        if (real_path := os.path.realpath(parent)) in visited:
            continue
        visited.add(real_path)
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if not os.path.isdir(entry):
                files.append(entry.path)
            elif entry.is_symlink():
                pending.appendleft(entry.path)  # Visited last, so that files keep their real paths.
            else:
                pending.append(entry.path)
    return sorted(files)


def _normalize_stem(name: str) -> str:
    """Removes the suffix, and the leading zeros of a number, which spreadsheets drop."""
    return re.sub(r"^0+(?=\d+$)", "", _SUFFIX.sub("", name))


def normalize_path(cell: str) -> str:
    """Returns a cell as a path with forward slashes; for a URL, its path component."""
    if re.match(r"\w+://|/data/local-files/", cell):
        url = urllib.parse.urlsplit(cell)
        cell = urllib.parse.unquote(url.query[2:] if url.query.startswith("d=") else url.path)
    return cell.replace("\\", "/")


class FileResolver:
    """Resolves cells to files: by path, or else by name, stem or parent directory.

    Attributes:
      table_directory: The base directory of relative paths.
      search_directory: A second base directory, which is also searched recursively; or None.
      root_directory: The directory in which files are searched by name.
    """

    def __init__(self, table_directory: Path, search_directory: Path | None = None) -> None:
        self.table_directory, self.search_directory = table_directory, search_directory
        self.root_directory = search_directory or table_directory
        self._listings: dict[str, dict[str, list[str]]] = {}

    @functools.cached_property
    def files(self) -> list[str]:
        """The files below `search_directory`, or else those directly in `table_directory`."""
        if self.search_directory is not None:
            return list_files(self.search_directory)
        return sorted(entry.path for entry in os.scandir(self.table_directory) if entry.is_file())

    @functools.cached_property
    def _file_index(self) -> dict[tuple[str | None, str | None], list[str]]:
        """Input files by `(parent, stem)`, `(None, stem)` and `(any ancestor, None)`."""
        index = collections.defaultdict(list)
        for file in filter(infer_modality, self.files):
            *ancestors, name = normalize_name(file[len(str(self.root_directory)) :]).split("/")
            parent = normalize_name(os.path.basename(os.path.dirname(file)))
            stem = _normalize_stem(name)
            for key in {(parent, stem), (None, stem), *((a, None) for a in ancestors)}:
                index[key].append(file)
        return index

    def _list_spellings(self, parent: str, name: str) -> list[str]:
        """Lists the entries of `parent` that equal `name` after normalization."""
        if name in (".", ".."):
            return [name]
        if parent not in self._listings:
            listing = self._listings[parent] = collections.defaultdict(list)
            for entry in os.listdir(parent) if os.path.isdir(parent) else []:
                listing[normalize_name(entry)].append(entry)
        return self._listings[parent].get(normalize_name(name), [])

    def _find_by_path(self, base_directory: Path, path: str) -> list[str]:
        """Returns the file at `path`, or else those that differ only in case or Unicode form."""
        if os.path.isfile(full_path := os.path.join(base_directory, path)):
            return [full_path]
        if not infer_modality(path):
            return []
        matches = ["/" if path.startswith("/") else str(base_directory)]
        for part in filter(None, path.split("/")):
            matches = [
                os.path.join(m, name) for m in matches for name in self._list_spellings(m, part)
            ]
        return matches

    def _find_by_name(self, name: str, parents: list[str]) -> list[str]:
        """Returns the files `name` whose trailing directories match the most of `parents`."""
        stem = _normalize_stem(name)
        matches = self._file_index.get((None, stem), [])
        if infer_modality(name):
            # Checking the parent first avoids a linear search if all directories share file names.
            for files in (self._file_index.get(("".join(parents[-1:]), stem), []), matches):
                if matches := [f for f in files if normalize_name(os.path.basename(f)) == name]:
                    break
        elif len(matches) > 1:
            exact = [f for f in matches if _SUFFIX.sub("", normalize_name(f)).endswith(f"/{name}")]
            matches = exact or matches
        for depth, parent in enumerate(reversed(parents), 2):
            narrowed = [f for f in matches if normalize_name(f).split("/")[-depth:][0] == parent]
            if not narrowed:
                # If `parent` exists, a file of this name in another directory is another input.
                return [] if (parent, None) in self._file_index else matches
            matches = narrowed
        return matches

    def find_matches(self, cell: str) -> list[str]:
        """Returns all files that `cell` may refer to."""
        path = normalize_path(cell)
        for base_directory in filter(None, (self.table_directory, self.search_directory)):
            if matches := self._find_by_path(base_directory, path):
                return matches
        parts = [part for part in normalize_name(path).split("/") if part not in ("", ".")]
        if not parts:
            return []
        *parents, name = parts
        matches = self._find_by_name(name, parents)
        if not matches and _UPLOAD_PREFIX.match(name):
            matches = self._find_by_name(_UPLOAD_PREFIX.sub("", name), [])
        return matches or self._file_index.get((name, None), [])

    def resolve_file(self, cell: str) -> str | None:
        """Returns the file that `cell` refers to, or None unless exactly one matches."""
        matches = self.find_matches(cell)
        return matches[0] if len(matches) == 1 else None
