"""A cached scan of image and volume files: content digests, statistics, thumbnails and errors."""

import collections
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.data.decoding.file_stats import FILE_STATS_DTYPE, THUMBNAIL_SIZE
from rankmatch_jax.data.decoding.input_spec import SpatialSpec
from rankmatch_jax.data.decoding.sources import ImageSource, LazyRecord
from rankmatch_jax.data.parallel import map_with_errors
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.progress import create_progress_bar

ABSENT_DIGEST = "absent"
_HASH_CHUNK_SIZE = 32


def hash_content(source: ImageSource | None) -> str:
    """Returns the digest of the whole content of `source`, which is read again."""
    if source is None:
        return ABSENT_DIGEST
    content = source.read() if isinstance(source, LazyRecord) else source
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if isinstance(content, bytes):
        return cache.hash_bytes(content)
    return cache.hash_values([content.shape, content.dtype, cache.hash_bytes(content)])


def _hash_uncached(sources: Sequence[ImageSource]) -> list[str]:
    # The digest is wrapped in a list because a string result is an error message.
    results = map_with_errors(lambda source: [hash_content(source)], sources, _HASH_CHUNK_SIZE)
    return ["" if isinstance(result, str) else result[0] for result in results]


def _get_file_signature(path: str) -> str:
    """Returns a string that changes when the file does, or "" if the file is inaccessible."""
    if not os.path.exists(path):
        return ""
    status = os.stat(path)
    times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    return f"{os.path.basename(path)} {status.st_ino} {status.st_size} {times}"


def _hash_directory_files(directory: str, paths: Sequence[ImageSource]) -> list[str]:
    """Hashes files of one `directory`, whose digests share one cache entry."""
    disk_cache, key = cache.DiskCache("digests"), cache.hash_values([os.path.abspath(directory)])
    digests = json.loads(bytes(disk_cache.get(key) or b"{}"))
    signatures = [_get_file_signature(str(path)) for path in paths]
    uncached = {
        signature: path
        for signature, path in zip(signatures, paths, strict=True)
        if signature and not digests.get(signature)
    }
    if uncached:
        digests.update(zip(uncached, _hash_uncached(list(uncached.values())), strict=True))
        disk_cache.put(key, json.dumps(digests).encode())
    disk_cache.touch(key)
    return [digests.get(signature, "") for signature in signatures]


def hash_contents(sources: Sequence[ImageSource]) -> list[str]:
    """Returns each source's content digest, or "" if unreadable. Unchanged files are not reread."""
    indices_by_directory = collections.defaultdict(list)
    for index, source in enumerate(sources):
        directory = os.path.dirname(source) if isinstance(source, Path) else None
        indices_by_directory[directory].append(index)
    digests: dict[int, str] = {}
    for directory, indices in indices_by_directory.items():
        batch = [sources[index] for index in indices]
        results = (
            _hash_uncached(batch) if directory is None else _hash_directory_files(directory, batch)
        )
        digests.update(zip(indices, results, strict=True))
    return [digests[index] for index in range(len(sources))]


class FileScan:
    """Scans `sources` on construction, and caches the result for each file by its content.

    Attributes:
      digests: the content digest of each source.
      file_stats: `[sources]` of `FILE_STATS_DTYPE`; zeros for an unreadable source.
      errors: the error message of each unreadable source, by index.
    """

    def __init__(self, sources: Sequence[ImageSource], input_spec: SpatialSpec) -> None:
        self._sources, self._input_spec = sources, input_spec
        self._cache = cache.DiskCache("file_stats", input_spec, FILE_STATS_DTYPE, THUMBNAIL_SIZE)
        self.digests = hash_contents(sources)
        self.file_stats = np.zeros(len(sources), FILE_STATS_DTYPE)
        self.errors: dict[int, str] = {}
        uncached = []
        for index, digest in enumerate(self.digests):
            if digest and (entry := self._cache.get(digest)) and self._cache.touch(digest):
                self.file_stats[index] = np.frombuffer(entry, FILE_STATS_DTYPE, count=1)[0]
            else:
                uncached.append(index)
        results = map_with_errors(
            self._create_entry, [sources[index] for index in uncached], input_spec.decode_chunk_size
        )
        progress = create_progress_bar("Checking files", len(uncached), results)
        for index, result in zip(uncached, progress, strict=True):
            if isinstance(result, str):
                self.errors[index] = result
            else:
                self._cache.put(self.digests[index], result)
                self.file_stats[index] = np.frombuffer(result, FILE_STATS_DTYPE, count=1)[0]

    def _create_entry(self, source: ImageSource) -> bytes:
        """Returns the bytes of the statistics of `source`, followed by those of its thumbnail."""
        stats, thumbnail = self._input_spec.inspect_file(source)
        stats["contrast"] = thumbnail.std()
        stats["block_means"] = thumbnail.reshape(4, THUMBNAIL_SIZE // 4, 4, -1).mean((1, 3)).ravel()
        return stats.tobytes() + thumbnail.tobytes()

    def get_thumbnail(self, index: int) -> np.ndarray:
        """Returns the uint8 `[THUMBNAIL_SIZE, THUMBNAIL_SIZE]` thumbnail of a readable source."""
        entry: bytes | memoryview | None = self._cache.get(self.digests[index])
        if entry is None:  # The cache was deleted, or is not writable.
            entry = self._create_entry(self._sources[index])
            self._cache.put(self.digests[index], entry)
        pixels = np.frombuffer(entry, np.uint8, offset=FILE_STATS_DTYPE.itemsize)
        return pixels.reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE)
