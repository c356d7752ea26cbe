import argparse
import json
import sys

import pytest

from benchmarks import gpu, interleaved
from benchmarks.processes import Command, summarize_comparison


def make_command(workloads, startup_seconds=0):
    script = f"""import os, time
from third_party.peers.timing import serve_workloads
call_count = iter(range(100))
time.sleep({startup_seconds})
serve_workloads({workloads})"""
    return Command([sys.executable, "-c", script])


def test_summarize_comparison_with_variants_uses_fastest_peer():
    seconds = {"ours": 2, "ours --flag": 0.5, "slow": 9, "fast": 3}
    row = summarize_comparison({name: [{"seconds": [x]}] for name, x in seconds.items()})
    assert (row["ratio"], row["peer"]["name"], row["medians"]) == (1.5, "fast", seconds)


def test_time_comparisons_with_failing_and_late_workers_keeps_other_results(tmp_path):
    commands = {
        "ours": make_command('{"": lambda: 1}'),
        "peer": make_command('{"broken": lambda: 1 / 0, "valid": lambda: 1}'),
        "exits": make_command('{"": lambda: next(call_count) < 2 or os._exit(1)}'),
        "late": make_command("{}", startup_seconds=600),
    }
    output = tmp_path / "results.json"
    flags = argparse.Namespace(output=output, rounds=2, window=0.01, time_limit=60, tiny=False)
    with interleaved.start_workers(commands) as workers:
        interleaved.wait_for_workers([*workers.values()][:3], timeout=60)
        gpu.time_comparisons({"step": workers}, flags)
    (row,) = json.loads(output.read_text())["rows"]
    assert list(row["medians"]) == ["ours", "peer, valid"] and len(workers["ours"].timings[""]) == 2
    assert "ZeroDivisionError" in row["workers"]["peer"]["errors"]["broken"]
    assert "error" in row["workers"]["exits"] and row["workers"]["late"] == "not ready"


def test_compare_workers_with_failing_workload_raises():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        interleaved.compare_workers(1, {"ours": make_command('{"": lambda: 1 / 0}')})
