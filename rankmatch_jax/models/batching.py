"""The one inference path: sources of batches, and the pipeline that applies a function to them.

Its stages run concurrently, with a bounded queue after each: a pool of threads decodes rows, a few
threads each run one batch through the devices, and the consumer writes the results in order.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec
from rankmatch_jax.data.parallel import map_with_errors
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.models.base import FeatureLookup, Featurizer, Model
from rankmatch_jax.models.row_loader import RowLoader, encode_stacked
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.prefetch import map_prefetched
from rankmatch_jax.utils.progress import create_progress_bar

T = TypeVar("T")
Item = TypeVar("Item")

ROW_CHUNK_SIZE = 256
_MAX_DECODED_BATCH_BYTES = 2**28
_EVICTION_INTERVAL_ROWS = 2**15
# While one thread waits for the devices, the others prepare and finish batches on the host.
_CPU_WORKER_COUNT, _ACCELERATOR_WORKER_COUNT = 2, 4


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A `FeatureLookup` for fixed rows, which computes each result once.

    Attributes:
      compute_features: Returns a featurizer's output for the rows.
      results: The outputs so far, by featurizer or by the key that was passed to `memoize_result`.
    """

    compute_features: FeatureLookup
    results: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def memoize_result(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the result of `compute`, which is called only for a new `key`."""
        if key not in self.results:
            self.results[key] = compute()
        return self.results[key]

    def __call__(self, featurizer: Featurizer) -> Any:
        return self.memoize_result(featurizer, lambda: self.compute_features(featurizer))


def iterate_chunks(row_count: int, chunk_size: int = ROW_CHUNK_SIZE) -> Iterator[np.ndarray]:
    """Yields the indices below `row_count`, in consecutive arrays of at most `chunk_size`."""
    for start in range(0, row_count, chunk_size):
        yield np.arange(start, min(start + chunk_size, row_count))


def _iterate_batch_indices(row_count: int, batch_size: int) -> Iterator[np.ndarray]:
    """Like `iterate_chunks`, but appends a last single row, which would compile another shape."""
    for start in range(0, max(row_count - 1, min(row_count, 1)), batch_size):
        stop = start + batch_size
        yield np.arange(start, row_count if stop >= row_count - 1 else stop)


def map_pipelined(function: Callable[[Item], T], batches: Iterable[Item]) -> Iterator[T]:
    """Yields `function(batch)` for each batch in order, with several batches in progress.

    The first batch runs in the caller's thread, so compilation and lazy loading happen once.
    """
    iterator = iter(batches)
    yield from map(function, itertools.islice(iterator, 1))
    worker_count = _CPU_WORKER_COUNT if cpu_ops.is_cpu_backend() else _ACCELERATOR_WORKER_COUNT
    yield from map_prefetched(function, iterator, worker_count, buffer_size=worker_count + 1)


def encode_rows(
    encode: Callable[[np.ndarray], np.ndarray],
    rows: Iterator[np.ndarray],
    row_count: int,
    batch_size: int,
    description: str = "Computing frozen features",
) -> Iterator[np.ndarray]:
    """Applies `encode` to a stream of decoded rows, in pipelined batches.

    Args:
      encode: Maps `[batch, ...]` to `[batch, ...]`.
      rows: The decoded inputs.
      row_count: The length of `rows`.
      batch_size: The number of rows in one call of `encode`.
      description: The prefix of the progress bar.

    Yields:
      The output for each row.
    """
    chunks = iterate_chunks(row_count, batch_size)
    batches = (list(itertools.islice(rows, len(chunk))) for chunk in chunks)
    with create_progress_bar(description, row_count) as progress_bar:
        for outputs in map_pipelined(functools.partial(encode_stacked, encode), batches):
            yield from outputs
            progress_bar.update(len(outputs))


def _select_batch_size(featurizers: Iterable[Featurizer], spec: InputSpec, min_size: int) -> int:
    """Returns at least `min_size` rows, and enough to fill each network's call if they fit."""
    batch_size = min_size
    for featurizer in featurizers:
        part = spec.parts[featurizer.input_name]
        if part.is_spatial and featurizer.decode_size:
            row_bytes = math.prod(part.get_shape(featurizer.decode_size))
            max_size = 2 ** int(math.log2(max(_MAX_DECODED_BATCH_BYTES / row_bytes, 1)))
            batch_size = max(batch_size, min(featurizer.get_batch_size(part), max_size))
    return batch_size


def iterate_cached_batches(inputs: Inputs, featurizers: Iterable[Featurizer]) -> Iterator[Batch]:
    """Yields batches of validated `inputs`, whose pixels and features go through the disk cache."""
    spec = inputs.input_spec
    # The others give features that are complete before the first batch.
    featurizers = [f for f in featurizers if not f.open_cache(spec.parts[f.input_name])]
    batch_size = _select_batch_size(featurizers, spec, ROW_CHUNK_SIZE)
    featurize = functools.cache(lambda featurizer: featurizer.featurize(inputs))

    def read_features(indices: np.ndarray, featurizer: Featurizer) -> np.ndarray:
        return featurize(featurizer)[indices]

    for indices in _iterate_batch_indices(len(inputs), batch_size):
        yield Batch(functools.partial(read_features, indices))


def iterate_raw_batches(
    values: Any,
    indices: Sequence[int] | np.ndarray,
    input_spec: InputSpec,
    featurizers: Sequence[Featurizer],
    on_error: Callable[[int, str], None],
    use_cache: bool = False,
) -> Iterator[tuple[list[int], Batch]]:
    """Yields batches of inputs that have not been validated, and holds few of them in memory.

    Args:
      values: `[rows, features]` vectors, or a sequence of images, volumes or tuples of parts.
      indices: The rows of `values` to use.
      input_spec: How to decode them.
      featurizers: Those that will be looked up, other than `InputPresence`.
      on_error: Called with the index and the error message of each row that cannot be decoded.
        No batch contains such a row.
      use_cache: Whether frozen features are read from and written to the disk cache.

    Yields:
      The indices of a batch's rows, and the batch. Up to `predict_chunk_size` rows are one batch.
    """
    row_indices = np.asarray(indices, int)
    batch_size = _select_batch_size(featurizers, input_spec, input_spec.predict_chunk_size)
    chunks = (row_indices[c].tolist() for c in _iterate_batch_indices(len(indices), batch_size))
    if not input_spec.is_spatial:
        for chunk in chunks:
            yield chunk, Batch(functools.partial(lambda x, f: f(x), values[chunk]))
        return
    loader = RowLoader(input_spec, featurizers, use_cache)
    results = map_with_errors(
        lambda index: loader.load_row(values[index]), row_indices, input_spec.decode_chunk_size
    )
    with create_progress_bar("Predicting", len(indices)) as progress_bar:
        for batch_index, chunk in enumerate(chunks, 1):
            if use_cache and batch_index * batch_size % _EVICTION_INTERVAL_ROWS < batch_size:
                cache.evict_lru_entries()
            rows = {}
            for position, result in enumerate(itertools.islice(results, len(chunk))):
                if isinstance(result, str):
                    on_error(chunk[position], result)
                else:
                    rows[chunk[position]] = result
            if rows:
                yield list(rows), Batch(functools.partial(loader.featurize_rows, [*rows.values()]))
            progress_bar.update(len(chunk))


def concatenate_batches(outputs: Iterable[Any]) -> Any:
    """Concatenates arrays or pytrees of arrays along axis 0. Returns None if there is none."""
    trees = list(outputs)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees) if trees else None


def predict_dataset(
    model: Model, inputs: Inputs, function: Callable[[FeatureLookup], Any] | None = None
) -> np.ndarray:
    """Applies a model to validated inputs, with its features cached on disk.

    Args:
      model: The model.
      inputs: At least one input.
      function: A method of `model` to apply in place of its `__call__`.

    Returns:
      The predictions, `[rows, targets]`, or the outputs of `function`, `[rows, ...]`.
    """
    batches = iterate_cached_batches(inputs, model.featurizers)
    return concatenate_batches(map_pipelined(function or model, batches))
