"""Loads the images or volumes of new samples, or the features that the disk cache has for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec, Size, get_part_values
from rankmatch_jax.data.file_scan import hash_content
from rankmatch_jax.data.samples import check_source_is_unchanged
from rankmatch_jax.models.base import Featurizer


def encode_stacked(
    encode: Callable[[np.ndarray], np.ndarray], rows: list[np.ndarray]
) -> np.ndarray:
    """Returns `encode(np.stack(rows))`, such that no output depends on the number of `rows`.

    A single row is repeated, since it would run in another program, with other rounding errors.
    """
    return encode(np.stack(rows if len(rows) > 1 else 2 * rows))[: len(rows)]


class LoadedRow(NamedTuple):
    """One sample, ready for `RowLoader.featurize_rows`.

    Attributes:
      sources: The raw value of each input, by name.
      digests: The content digest of each input that has a cached featurizer, by name.
      features: The cache entries that exist, by featurizer.
      pixels: The decoded inputs of the other featurizers, by name and size.
    """

    sources: dict[str, Any]
    digests: dict[str, str]
    features: dict[Featurizer, np.ndarray]
    pixels: dict[tuple[str, Size], np.ndarray]


class RowLoader:
    """Decodes each input once for each size. Its methods are thread-safe.

    Args:
      input_spec: How to decode a sample.
      featurizers: Those that will be looked up, other than `InputPresence`.
      use_cache: Whether frozen features are read from and written to the disk cache. The entries
        are those of training, and are keyed by a hash of the whole file.
    """

    def __init__(
        self, input_spec: InputSpec, featurizers: Sequence[Featurizer], use_cache: bool
    ) -> None:
        self._input_spec, self._parts = input_spec, input_spec.parts
        self._featurizers = [
            f for f in featurizers if self._parts[f.input_name].is_spatial and f.decode_size
        ]
        self._caches = {
            f: disk_cache
            for f in self._featurizers
            if use_cache and (disk_cache := f.open_cache(self._parts[f.input_name]))
        }

    def load_row(self, value: Any) -> LoadedRow:
        """Loads the raw `value` of one sample. Raises the decoder's error if it is unreadable."""
        sources = {n: get_part_values([value], self._input_spec, n)[0] for n in self._parts}
        digests = {n: hash_content(sources[n]) for n in {f.input_name for f in self._caches}}
        features: dict[Featurizer, np.ndarray] = {
            f: np.frombuffer(entry, f.output_dtype)
            for f, disk_cache in self._caches.items()
            if (entry := disk_cache.get(digests[f.input_name]))
            and disk_cache.touch(digests[f.input_name])
        }
        keys = {(f.input_name, f.decode_size) for f in self._featurizers if f not in features}
        pixels = {(n, size): self._parts[n].decode(sources[n], size) for n, size in keys}
        for name in digests.keys() & {name for name, _ in keys}:
            check_source_is_unchanged(sources[name], digests[name])
        return LoadedRow(sources=sources, digests=digests, features=features, pixels=pixels)

    def featurize_rows(self, rows: Sequence[LoadedRow], featurizer: Featurizer) -> np.ndarray:
        """Returns the output of `featurizer` for `rows`, `[rows, ...]`."""
        name, size = featurizer.input_name, featurizer.decode_size
        is_present = np.array([row.sources[name] is not None for row in rows])
        if not self._parts[name].is_spatial:
            return featurizer.apply(np.stack([row.sources[name] for row in rows]), is_present)
        if featurizer not in self._caches:
            x = np.stack([row.pixels[name, size] for row in rows]) if size else None
            return featurizer.apply(x, is_present)
        if missing := [row for row in rows if featurizer not in row.features]:
            outputs = encode_stacked(featurizer, [row.pixels[name, size] for row in missing])
            for row, features in zip(missing, outputs, strict=True):
                row.features[featurizer] = features
                self._caches[featurizer].put(row.digests[name], features.tobytes())
        return featurizer.impute_absent(
            np.stack([r.features[featurizer] for r in rows]), is_present
        )
