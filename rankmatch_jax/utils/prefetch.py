"""An ordered parallel map with a bounded queue, from which pipelines are composed."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


def map_prefetched(
    function: Callable[[Item], T], items: Iterable[Item], worker_count: int, buffer_size: int
) -> Iterator[T]:
    """Applies `function` to `items` in a thread pool, ahead of the consumer.

    Args:
      function: Runs in the pool. Its exception is raised in place of its result.
      items: Consumed lazily, in the caller's thread.
      worker_count: The number of threads.
      buffer_size: The maximum number of items that are submitted and not yet yielded.

    Yields:
      The results, in the order of `items`.
    """
    pending: collections.deque[Future[T]] = collections.deque()
    with ThreadPoolExecutor(worker_count) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= buffer_size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
