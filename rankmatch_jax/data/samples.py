"""A learner's training set: the training rows' inputs, and the targets of the labeled rows."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec, MultiInputSpec, Size, get_part_values
from rankmatch_jax.data.decoding.sources import ImageSource, Modality
from rankmatch_jax.data.file_scan import hash_content, hash_contents
from rankmatch_jax.data.parallel import map_with_errors
from rankmatch_jax.data.splits import hash_to_unit_interval
from rankmatch_jax.tasks import Task
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.errors import UserError
from rankmatch_jax.utils.progress import create_progress_bar

# No digest in this process is older. The margin covers coarse timestamps and clock skew.
_EARLIEST_DIGEST_TIME = time.time() - 10


def check_source_is_unchanged(source: ImageSource | None, digest: str) -> None:
    """Raises `ValueError` if a file no longer has `digest`, the cache key of what was decoded."""
    is_recent = isinstance(source, Path) and source.stat().st_ctime > _EARLIEST_DIGEST_TIME
    if is_recent and hash_content(source) != digest:
        raise ValueError("it was modified while it was in use")


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """The undecoded inputs of some rows.

    Attributes:
      values: `[rows, feature_dim]` feature vectors, or one `ImageSource` per row, which is None
        for an absent image. For a `MultiInputSpec`, a tuple per row with a value for each part.
      digests: the content digest of each row.
      input_spec: how to decode `values`.
      part_digests: for a `MultiInputSpec`, the `digests` of each part, by name.
    """

    values: Any
    digests: Sequence[str]
    input_spec: InputSpec
    part_digests: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_values(cls, values: Any, input_spec: InputSpec) -> "Inputs":
        """Returns the inputs with the digests of `values`."""
        if not isinstance(input_spec, MultiInputSpec):
            if input_spec.is_spatial:
                return cls(values=values, digests=hash_contents(values), input_spec=input_spec)
            # Adding 0.0 makes -0.0 equal 0.0 in bytes.
            digests = [cache.hash_bytes(row) for row in np.asarray(values, np.float64) + 0.0]
            return cls(values=values, digests=digests, input_spec=input_spec)
        part_digests = {
            name: cls.from_values(get_part_values(values, input_spec, name), part).digests
            for name, part in input_spec.specs
        }
        digests = [cache.hash_values(row) for row in zip(*part_digests.values(), strict=True)]
        return cls(values=values, digests=digests, input_spec=input_spec, part_digests=part_digests)

    def get_part(self, name: str) -> "Inputs":
        """Returns the input `name` of `input_spec.parts`, with its own digests; for "", `self`."""
        if not name:
            return self
        return Inputs(
            values=get_part_values(self.values, self.input_spec, name),
            digests=self.part_digests[name],
            input_spec=self.input_spec.parts[name],
        )

    @property
    def is_present(self) -> np.ndarray:
        """`[rows]`, false where the image or volume of a part is absent."""
        return np.array([value is not None for value in self.values], bool)

    @property
    def modality(self) -> Modality:
        return self.input_spec.modality

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, indices: np.ndarray) -> "Inputs":
        is_spatial = self.input_spec.is_spatial
        values = [self.values[i] for i in indices] if is_spatial else self.values[indices]
        return dataclasses.replace(
            self,
            values=values,
            digests=[self.digests[i] for i in indices],
            part_digests={name: [d[i] for i in indices] for name, d in self.part_digests.items()},
        )

    def _open_pixel_cache(self, size: Size) -> cache.DiskCache:
        return cache.DiskCache("pixels", self.input_spec, size)

    def _decode_row(self, size: Size, index: int) -> np.ndarray:
        pixels = self.input_spec.decode(self.values[index], size)
        check_source_is_unchanged(self.values[index], self.digests[index])
        return pixels

    def _map_rows(
        self, function: Callable[[int], np.ndarray], indices: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yields `function(index)` from a thread pool. An error becomes a `UserError`."""
        results = map_with_errors(function, indices, self.input_spec.decode_chunk_size)
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, str):
                raise UserError(f"{self.values[index]} cannot be read: {result}.")
            yield result

    def decode(self, size: Size) -> cache.CachedArray:
        """Returns a lazy `[rows, *input_spec.get_shape(size)]` array, backed by the disk cache."""

        def decode_rows(indices: np.ndarray) -> Iterable[np.ndarray]:
            rows = self._map_rows(functools.partial(self._decode_row, size), indices)
            return create_progress_bar("Decoding", len(indices), rows)

        spec, disk_cache = self.input_spec, self._open_pixel_cache(size)
        shape = spec.get_shape(size)
        return cache.CachedArray(disk_cache, self.digests, shape, spec.dtype, decode_rows)

    def iterate_decoded(self, size: Size, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the rows of `decode(size)` at `indices`, while later ones are being decoded."""
        spec, disk_cache = self.input_spec, self._open_pixel_cache(size)

        def load_row(index: int) -> np.ndarray:
            key = self.digests[index]
            if disk_cache.touch(key) and (entry := disk_cache.get(key)):
                return np.frombuffer(entry, spec.dtype).reshape(spec.get_shape(size))
            pixels = self._decode_row(size, index)
            disk_cache.put(key, pixels.tobytes())
            return pixels

        return self._map_rows(load_row, indices)


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """The training rows of a dataset. They include no test input and no hidden label.

    Attributes:
      inputs: one per row.
      targets: `[rows, targets]`, NaN where unknown.
      task: defines the meaning of `targets`.
      target_names: one per column of `targets`.
      group_ids: `[rows]`; rows with equal ids are held out together.
      vote_counts: `[rows]`, the number of votes behind each row's targets; NaN where unknown.
      ratings: the value of each class, if the classes are a rating scale.
    """

    inputs: Inputs
    targets: np.ndarray
    task: Task
    target_names: Sequence[str]
    group_ids: np.ndarray
    vote_counts: np.ndarray
    ratings: Sequence[float] = ()

    @functools.cached_property
    def labeled(self) -> np.ndarray:
        """The indices of the rows with at least one target."""
        return np.flatnonzero(~np.isnan(self.targets).all(-1))

    @functools.cached_property
    def unlabeled(self) -> np.ndarray:
        """The indices of the rows with no target."""
        return np.flatnonzero(np.isnan(self.targets).all(-1))

    @functools.cached_property
    def labeled_group_count(self) -> int:
        return len(np.unique(self.group_ids[self.labeled]))

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, indices: np.ndarray) -> "Samples":
        names = ("inputs", "targets", "group_ids", "vote_counts")
        return dataclasses.replace(self, **{name: getattr(self, name)[indices] for name in names})

    def select_most_observed(self) -> tuple[np.ndarray, list[int]]:
        """Returns the rows with the most often observed target, and the columns they all have."""
        is_observed = ~np.isnan(self.targets)
        indices = np.flatnonzero(is_observed[:, is_observed.sum(0).argmax()])
        return indices, np.flatnonzero(is_observed[indices].all(0)).tolist()

    def _hash_rows(self, indices: np.ndarray, salt: str = "") -> np.ndarray:
        """Hashes the rows' inputs except metadata, so that a further column keeps the folds."""
        inputs, names = self.inputs, self.inputs.input_spec.spatial_parts or [""]
        columns = [inputs.part_digests.get(name, inputs.digests) for name in names]
        return hash_to_unit_interval(["".join(c[i] for c in columns) for i in indices], salt)

    def subsample_indices(self, indices: np.ndarray, max_count: int) -> np.ndarray:
        """Returns at most `max_count` of `indices`, in their original order.

        Rows are drawn by content hash, so the selection and its cache entries stay valid when rows
        are sorted, renamed or added.
        """
        if len(indices) <= max_count:
            return indices
        return indices[np.sort(np.argsort(self._hash_rows(indices), kind="stable")[:max_count])]

    def limit_unlabeled(self, max_count: int) -> "Samples":
        """Returns the labeled rows and at most `max_count` unlabeled rows."""
        return self[np.union1d(self.labeled, self.subsample_indices(self.unlabeled, max_count))]

    def make_folds(self, fold_count: int) -> list[np.ndarray]:
        """Splits the labeled indices into at most `fold_count` folds of whole groups.

        A single group cannot be held out, so it alone is split by row. Errors on such folds can
        select hyperparameters, but do not estimate the error on a new group.
        """
        group_ids = self.group_ids[self.labeled]
        if self.labeled_group_count == 1:
            group_ids = np.arange(len(group_ids))
        _, first_indices, group_indices, sizes = np.unique(
            group_ids, return_index=True, return_inverse=True, return_counts=True
        )
        order = np.argsort(self._hash_rows(self.labeled[first_indices], "folds"))
        if len(sizes) < fold_count:
            return [self.labeled[group_indices == index] for index in order]
        midpoints = np.empty(len(sizes))
        midpoints[order] = np.cumsum(sizes[order]) - sizes[order] / 2
        folds = (fold_count * midpoints[group_indices] / len(group_ids)).astype(int)
        return [self.labeled[folds == fold] for fold in np.unique(folds)]

    def drop_rows(self, indices: np.ndarray) -> "Samples":
        """Returns the samples without the rows at `indices`."""
        return self[np.setdiff1d(np.arange(len(self)), indices)]

    def mask_labels(self, indices: np.ndarray) -> "Samples":
        """Returns the samples with the rows at `indices` unlabeled."""
        targets = self.targets.copy()
        targets[indices] = np.nan
        return self.replace_targets(targets)

    def replace_targets(self, targets: np.ndarray) -> "Samples":
        """Returns the samples with other `[rows, targets]` targets."""
        return dataclasses.replace(self, targets=targets)
