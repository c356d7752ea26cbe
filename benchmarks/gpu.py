"""Times train steps and frozen features against PyTorch, with little exclusive use of the GPU.

python -m benchmarks.gpu --output=gpu.json [--peer=PYTHON] [--hold] [--xla_flags=FLAGS]

It needs no data and no pretrained weights. All workers compile concurrently, and are then timed one
at a time. A worker that is not ready by then is suspended during the timing.
"""

import argparse
import contextlib
import itertools
import json
import re
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.interleaved import Workers, start_workers, summarize_workers, wait_for_workers
from benchmarks.network_benchmarks import NETWORK_BENCHMARKS, NetworkBenchmark

WORKLOAD_TIMEOUT_SECONDS = 10


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", required=True, type=Path, help="a JSON file, rewritten after each timing")
    add("--peer", default=sys.executable, help="an interpreter with torch and transformers")
    add("--only", default="", help="a regular expression that selects benchmarks")
    add("--hold", action="store_true", help="time incomplete benchmarks for each line on stdin")
    add("--startup_timeout", default=600, type=float, help="seconds from the start to wait at most")
    add("--rounds", default=3, type=int)
    add("--window", default=0.25, type=float, help="the minimum seconds of one timing")
    add("--time_limit", default=45, type=float, help="seconds after which no timing starts")
    add("--xla_flags", action="append", default=[], help="also time our steps with these XLA_FLAGS")
    add("--tiny", action="store_true", help="check the command with tiny inputs, as on a CPU")
    return parser.parse_args()


def write_results(path: Path, comparisons: Mapping[str, Workers]) -> None:
    rows = [{"work": title} | summarize_workers(workers) for title, workers in comparisons.items()]
    path.write_text(json.dumps({"rows": rows}, indent=1) + "\n")


def print_results(title: str, workers: Workers) -> None:
    row = summarize_workers(workers)
    print(f"{title}: ratio {row['ratio']}")
    for name, seconds in row["medians"].items():
        print(f"  {1000 * seconds:9.3f} ms  {name}")
    for name, worker in workers.items():
        error = worker.status.get("error") or worker.status.get("errors")
        if error or not worker.status:
            print(f"  {name}: {str(error or 'not ready')[-400:]}")


def time_comparisons(comparisons: Mapping[str, Workers], flags: argparse.Namespace) -> None:
    """Times the ready workers of each comparison that has a worker without timings."""
    all_workers = [worker for workers in comparisons.values() for worker in workers.values()]
    suspended = [worker for worker in all_workers if not worker.status]
    pending = [
        workers
        for workers in comparisons.values()
        if any(w.status.get("workloads") and not w.timings for w in workers.values())
    ]
    for worker in suspended:
        worker.send_signal(signal.SIGSTOP)
    deadline = time.perf_counter() + flags.time_limit
    timeout = 60 * WORKLOAD_TIMEOUT_SECONDS if flags.tiny else WORKLOAD_TIMEOUT_SECONDS
    for _, workers in itertools.product(range(flags.rounds), pending):
        for worker in workers.values():
            if time.perf_counter() < deadline:
                worker.time_workloads(flags.window, timeout)
                write_results(flags.output, comparisons)
    for worker in suspended:
        worker.send_signal(signal.SIGCONT)


def main() -> None:
    flags = parse_flags()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Runs the cleanup of the workers.
    deadline = time.perf_counter() + flags.startup_timeout
    benchmarks: dict[str, NetworkBenchmark] = {
        title: benchmark.shrink_inputs() if flags.tiny else benchmark
        for title, benchmark in NETWORK_BENCHMARKS.items()
        if re.search(flags.only, title)
    }
    if not benchmarks:
        sys.exit(f"--only={flags.only} matches none of: {'; '.join(NETWORK_BENCHMARKS)}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        comparisons = {}
        for title, benchmark in benchmarks.items():
            commands = benchmark.make_commands(
                flags.peer, Path(scratch), not flags.tiny, not flags.tiny, flags.xla_flags
            )
            comparisons[title] = stack.enter_context(start_workers(commands))
        all_workers = [worker for workers in comparisons.values() for worker in workers.values()]
        for _ in sys.stdin if flags.hold else [""]:
            wait_for_workers(all_workers, deadline - time.perf_counter())
            write_results(flags.output, comparisons)
            time_comparisons(comparisons, flags)
            for title, workers in comparisons.items():
                print_results(title, workers)
            print("The timing is finished.", flush=True)
            if all(worker.status for worker in all_workers):
                break


if __name__ == "__main__":
    main()
