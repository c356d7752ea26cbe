"""Runs each workload in a subprocess, and compares the timings of implementations."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
Result = dict[str, Any]
Workload = Callable[[], Result]

# Gives the peers the glibc settings that `runtime.configure_runtime` applies to this library.
_ALLOCATOR_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": 2**29,
    "MALLOC_TOP_PAD_": 2**26,
    "MALLOC_MMAP_THRESHOLD_": 2**25,
}


class Command(NamedTuple):
    """A process's arguments, and the variables that are added to its environment."""

    arguments: Sequence[object]
    environment: Mapping[str, object] = {}

    def add_environment(self, **variables: object) -> "Command":
        return self._replace(environment={**self.environment, **variables})


def make_workload_command(function: str, **arguments: Any) -> Command:
    """Returns the command that calls `function` of `benchmarks.workloads` with JSON `arguments`."""
    text = json.dumps(arguments, default=str)
    return Command([sys.executable, "-m", "benchmarks.workloads", function, text])


def make_peer_command(python: str, module: str, function: str, **arguments: Any) -> Command:
    """Returns the command that runs a reference implementation.

    Args:
      python: The interpreter of the peer's environment.
      module: The name of a module in `third_party/peers`.
      function: The name of a function in `module`.
      **arguments: The function's arguments, which are passed as JSON.
    """
    text = json.dumps(arguments, default=str)
    script = "third_party/peers/run.py"
    return Command([python, script, module, function, text], _ALLOCATOR_ENVIRONMENT)


def start_process(command: Command, **options: Any) -> subprocess.Popen:
    """Starts `command` in the repository's root. `options` are passed to `subprocess.Popen`."""
    variables = os.environ | {name: str(value) for name, value in command.environment.items()}
    return subprocess.Popen([*map(str, command.arguments)], cwd=ROOT, env=variables, **options)


def run_process(command: Command) -> Result:
    """Returns the times and peak memory of `command`, updated by its last line if that is JSON."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = start_process(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        result = {
            "seconds": [time.perf_counter() - start_time],
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "peak_mb": usage.ru_maxrss / 1024,
        }
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise RuntimeError(f"{command.arguments} failed:\n{stderr.read()[-3000:]}")
        last_line = ["", *stdout.read().splitlines()][-1]
    reported = json.loads(last_line) if last_line.startswith("{") else {}
    if "seconds" in reported:  # The process has timed only a part of its work.
        del result["cpu_seconds"]
    return result | reported


def run_command(name: str, *flags: str, **environment: object) -> Result:
    """Runs `python -m rankmatch_jax.<name>` with `run_process`."""
    arguments = [sys.executable, "-m", f"rankmatch_jax.{name}", *flags]
    return run_process(Command(arguments, environment))


def run_workload(function: str, core: int | None = None, **arguments: Any) -> Result:
    """Runs the command of `make_workload_command`, pinned to the CPU `core` if that is set."""
    prefix = [] if core is None else ["taskset", "--cpu-list", core]
    return run_process(Command([*prefix, *make_workload_command(function, **arguments).arguments]))


def run_peer(python: str, module: str, function: str, **arguments: Any) -> Result:
    """Runs the command of `make_peer_command`."""
    return run_process(make_peer_command(python, module, function, **arguments))


def summarize_results(results: Sequence[Result]) -> Result:
    """Returns the median and range of all timings, with the first result's other values."""
    seconds = [value for result in results for value in result["seconds"]]
    others = {key: value for key, value in results[0].items() if key != "seconds"}
    if "cpu_seconds" in others:
        others["cpu_seconds"] = statistics.median(result["cpu_seconds"] for result in results)
    return {"median": statistics.median(seconds), "spread": [min(seconds), max(seconds)]} | others


def summarize_comparison(results: Mapping[str, Sequence[Result]]) -> Result:
    """Returns a row of results.json.

    Args:
      results: The results of each implementation. A name that starts with "ours" is not a peer.

    Returns:
      `ratio`, the fastest peer's median time divided by that of "ours", or None if either has no
      result; the summaries `ours` and `peer`; and the `medians` of all implementations. If all
      report CPU time, which other processes affect less, also `cpu_medians` and `cpu_ratio`.
    """
    summaries = {name: summarize_results(rounds) for name, rounds in results.items()}
    medians = {name: summary["median"] for name, summary in summaries.items()}
    peer_names = [name for name in results if not name.startswith("ours")]
    if "ours" not in results or not peer_names:
        return {"ratio": None, "medians": medians}
    fastest = min(peer_names, key=medians.__getitem__)
    row = {
        "ratio": medians[fastest] / medians["ours"],
        "ours": summaries["ours"],
        "peer": summaries[fastest] | {"name": fastest},
        "medians": medians,
    }
    cpu_medians = {name: summary.get("cpu_seconds", 0) for name, summary in summaries.items()}
    if all(cpu_medians.values()):
        cpu_ratio = min(cpu_medians[name] for name in peer_names) / cpu_medians["ours"]
        row |= {"cpu_ratio": cpu_ratio, "cpu_medians": cpu_medians}
    return row


def compare_timings(round_count: int, ours: Workload, peers: Mapping[str, Workload]) -> Result:
    """Times a peer and this library alternately.

    Args:
      round_count: The number of times that each runs.
      ours: This library's workload.
      peers: Reference workloads by name. Only the fastest of the first round runs again.

    Returns:
      The result of `summarize_comparison`.
    """
    results = {name: [workload()] for name, workload in peers.items()}
    fastest = min(results, key=lambda name: statistics.median(results[name][0]["seconds"]))
    results["ours"] = [ours()]
    for _ in range(round_count - 1):
        results[fastest].append(peers[fastest]())
        results["ours"].append(ours())
    return summarize_comparison(results)
