"""Applies a function to several runs, such that the failure of one does not affect the others."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

RunId = Any  # Any hashable value, such as an index or a run directory.
ErrorHandler = Callable[[RunId, Exception], None]


def raise_error(run_id: RunId, error: Exception) -> None:
    """Propagates `error`. This is the error handler of a single run."""
    raise error


def map_runs(
    function: Callable[..., T], *arguments: Mapping[RunId, Any], on_error: ErrorHandler
) -> dict[RunId, T]:
    """Calls `function` once per run, like the built-in `map`.

    Args:
      function: The computation of one run.
      *arguments: Each positional argument, by run id. The first mapping selects the runs.
      on_error: Called with the run id and the exception if `function` raises one.

    Returns:
      The results by run id, without the runs that failed.
    """
    results = {}
    for run_id in arguments[0]:
        try:
            results[run_id] = function(*(argument[run_id] for argument in arguments))
        except Exception as error:
            on_error(run_id, error)
    return results


def group_runs(runs: Mapping[RunId, T], get_key: Callable[[T], Any]) -> dict[Any, dict[RunId, T]]:
    """Partitions `runs` by the hashable result of `get_key`."""
    groups: dict[Any, dict[RunId, T]] = {}
    for run_id, run in runs.items():
        groups.setdefault(get_key(run), {})[run_id] = run
    return groups
