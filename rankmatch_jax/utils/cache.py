"""A content-addressed disk cache with one checksummed file for each entry.

It needs no locks and survives SIGKILL. A deleted or unwritable cache directory is never an error.
"""

import collections
import contextlib
import hashlib
import logging
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.utils.errors import UserError
from rankmatch_jax.utils.files import write_text
from rankmatch_jax.utils.prefetch import map_prefetched

DEFAULT_LIMIT_GB = 20
MAX_MEMORY_BYTES = 2**30
_DISK_BLOCK_BYTES = 4096
_DIRTY_MARKER = "grown"
_WRITER_COUNT, _MAX_PENDING_WRITES = 4, 64

log = logging.getLogger(__name__)


class _MemoryCache:
    """Holds the entries that could not be written, and evicts the oldest at `MAX_MEMORY_BYTES`."""

    def __init__(self) -> None:
        self.entries = collections.OrderedDict[str, bytes]()
        self._byte_count, self._lock = 0, threading.Lock()

    def store_entry(self, path: str, content: bytes) -> None:
        with self._lock:
            self._byte_count += len(content) - len(self.entries.pop(path, b""))
            self.entries[path] = content
            while self._byte_count > MAX_MEMORY_BYTES:
                self._byte_count -= len(self.entries.popitem(last=False)[1])


_memory_cache = _MemoryCache()
_unwritable_directories: set[Path] = set()


def get_cache_directory() -> Path:
    """Returns `RANKMATCH_CACHE` or the default directory, which need not exist."""
    return Path(os.environ.get("RANKMATCH_CACHE", "~/.cache/rankmatch_jax")).expanduser().absolute()


def hash_values(values: Iterable[object]) -> str:
    """Returns 32 hexadecimal digits of the SHA-256 of the values, converted by `str`."""
    return hashlib.sha256("\0".join(map(str, values)).encode(errors="replace")).hexdigest()[:32]


def hash_bytes(content: np.ndarray | bytes) -> str:
    """Returns 32 hexadecimal digits of the SHA-256 of the bytes of `content`."""
    data = np.ascontiguousarray(content).data if isinstance(content, np.ndarray) else content
    return hashlib.sha256(data).hexdigest()[:32]


def warn_unwritable(error: Exception) -> None:
    """Logs a failed write, once for each cache directory."""
    if get_cache_directory() not in _unwritable_directories:
        _unwritable_directories.add(get_cache_directory())
        log.warning(
            "Cannot write to the cache in %s, so some results will be computed again. Set"
            " RANKMATCH_CACHE to use another directory. %s",
            get_cache_directory(),
            error,
        )


def mark_cache_dirty() -> None:
    """Makes the next `evict_lru_entries` measure the cache's size."""
    with contextlib.suppress(OSError):
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        (get_cache_directory() / _DIRTY_MARKER).touch()


class DiskCache:
    """One namespace of the cache.

    Args:
      namespace: The prefix of its directory's name.
      *description: Everything besides an entry's key that determines its content.
    """

    def __init__(self, namespace: str, *description: object) -> None:
        self.directory = (
            f"{get_cache_directory()}/entries/{namespace}-{hash_values(description)[:16]}"
        )
        self._has_written = False

    def get_path(self, key: str) -> str:
        return f"{self.directory}/{key[:2]}/{key}"

    def touch(self, key: str) -> bool:
        """Marks the entry as recently used, and returns whether it exists."""
        try:
            os.utime(self.get_path(key))
        except OSError:
            return self.get_path(key) in _memory_cache.entries or os.path.exists(self.get_path(key))
        return True

    def get(self, key: str) -> memoryview | None:
        """Returns the entry's content, or None if it is missing or corrupt."""
        if (in_memory := _memory_cache.entries.get(self.get_path(key))) is not None:
            return memoryview(in_memory)
        try:
            with open(self.get_path(key), "rb", buffering=0) as file:
                content = memoryview(file.read())
        except OSError:
            return None
        return content[:-4] if _compute_checksum(content[:-4]) == content[-4:] else None

    def put(self, key: str, content: bytes) -> None:
        """Writes an entry, or keeps it in memory if that fails."""
        path = self.get_path(key)
        temporary_path = f"{path}.{os.urandom(6).hex()}"
        try:
            if not (self._has_written and os.path.isdir(os.path.dirname(path))):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                mark_cache_dirty()
                self._has_written = True
            with open(temporary_path, "wb") as file:
                file.writelines([content, _compute_checksum(content)])
            os.replace(temporary_path, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(temporary_path)
            warn_unwritable(error)
            _memory_cache.store_entry(path, content)
        else:
            if path in _memory_cache.entries:  # `get` would return the earlier content.
                _memory_cache.store_entry(path, content)


def _compute_checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4)


class CachedArray:
    """An array whose rows are cache entries. Indexing with an integer array reads those rows.

    Args:
      disk_cache: The namespace of the entries.
      keys: The key of each row.
      shape: The shape of one row.
      dtype: The element type.
      compute: Yields the rows at the given indices. It is called for the rows that are missing at
        construction, and for those that are missing or corrupt when read.
    """

    def __init__(
        self,
        disk_cache: DiskCache,
        keys: Sequence[str],
        shape: tuple[int, ...],
        dtype: type,
        compute: Callable[[np.ndarray], Iterable[np.ndarray]],
    ) -> None:
        self.disk_cache, self._keys, self._compute = disk_cache, keys, compute
        self.shape, self.dtype = (len(keys), *shape), np.dtype(dtype)
        self.nbytes = int(np.prod(self.shape)) * self.dtype.itemsize
        missing = {key: index for index, key in enumerate(keys) if not disk_cache.touch(key)}
        for _ in self._compute_and_store(np.array(list(missing.values()), int)):
            pass

    def _compute_and_store(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        def store_row(row: tuple[int, np.ndarray]) -> np.ndarray:
            index, array = row
            self.disk_cache.put(self._keys[index], np.asarray(array, self.dtype).tobytes())
            return array

        if len(indices):
            rows = zip(indices, self._compute(indices), strict=True)
            yield from map_prefetched(store_row, rows, _WRITER_COUNT, _MAX_PENDING_WRITES)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        flat_indices, missing = indices.reshape(-1), []
        result = np.empty((len(flat_indices), *self.shape[1:]), self.dtype)
        for position, index in enumerate(flat_indices.tolist()):
            if (content := self.disk_cache.get(self._keys[index])) is None:
                missing.append(position)
            else:
                result[position] = np.frombuffer(content, self.dtype).reshape(self.shape[1:])
        for position, array in zip(
            missing, self._compute_and_store(flat_indices[missing]), strict=True
        ):
            result[position] = array
        return result.reshape(*indices.shape, *self.shape[1:])


ArraySource = np.ndarray | CachedArray


def _get_limit_bytes() -> float:
    text = os.environ.get("RANKMATCH_CACHE_GB", str(DEFAULT_LIMIT_GB))
    try:
        return float(text) * 2**30
    except ValueError:
        raise UserError(f"RANKMATCH_CACHE_GB must be a number, not '{text}'.") from None


def evict_lru_entries() -> None:
    """Deletes the least recently used entries, until the cache is within its limit."""
    limit, directory = _get_limit_bytes(), get_cache_directory()
    dirty_marker, limit_path = directory / _DIRTY_MARKER, directory / "limit"
    with contextlib.suppress(OSError):
        if not dirty_marker.exists() and limit_path.read_bytes() == str(limit).encode():
            return
    with contextlib.suppress(OSError, UserError):  # On a full disk, eviction is still needed.
        dirty_marker.unlink(missing_ok=True)
        write_text(limit_path, str(limit))
    entries = []
    for name in ("entries", "programs"):
        for parent, _, files in os.walk(directory / name):
            for file in files:
                with contextlib.suppress(OSError):  # Another process may be evicting too.
                    path = f"{parent}/{file}"
                    status = os.stat(path)
                    size = status.st_size + -status.st_size % _DISK_BLOCK_BYTES
                    entries.append((status.st_mtime_ns, size, path))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size
