"""An ordered parallel map over input files, with per-file errors."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from rankmatch_jax.utils.prefetch import map_prefetched

T = TypeVar("T")
Source = TypeVar("Source")

MISSING_FILE_ERROR = "it is missing"
_MAX_WORKERS = 64


def map_with_errors(
    function: Callable[[Source], T], sources: Sequence[Source] | np.ndarray, chunk_size: int
) -> Iterator[T | str]:
    """Applies `function` to each source in a thread pool, prefetching two chunks per thread.

    Args:
      function: reads one source. It must not return a string.
      sources: files, arrays, records or row indices.
      chunk_size: the maximum number of sources in one job.

    Yields:
      For each source in order, the result of `function`, or the error message if it raised.
    """

    def call_function(source: Source) -> T | str:
        try:
            return function(source)
        except FileNotFoundError:
            return MISSING_FILE_ERROR
        except Exception as error:  # Decoders raise many exception types on corrupt files.
            return " ".join(str(error).split()) or type(error).__name__

    worker_count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    # With few sources, smaller jobs keep every thread busy until the end.
    size = min(chunk_size, math.ceil(len(sources) / (4 * worker_count)) or 1)
    starts = range(0, len(sources), size)
    jobs = (map(call_function, sources[start : start + size]) for start in starts)
    for results in map_prefetched(list, jobs, worker_count, buffer_size=2 * worker_count + 1):
        yield from results
