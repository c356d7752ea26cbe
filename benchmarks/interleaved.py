"""Starts the workers of several comparisons concurrently, and then times them one at a time.

A worker is a process that calls `serve_workloads` of `third_party/peers/timing.py`.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from queue import Empty, Queue
from typing import Any

from benchmarks.processes import Command, Result, start_process, summarize_comparison


class Worker:
    """A running worker.

    Attributes:
      status: The worker's first reply, once it has warmed up, and `error` if it has failed.
      timings: The replies so far, by workload name.
    """

    def __init__(self, command: Command) -> None:
        self.status: Result = {}
        self.timings: dict[str, list[Result]] = {}
        self._start_time = time.perf_counter()
        self._replies: Queue[Result] = Queue()
        self._stderr = tempfile.TemporaryFile("w+")  # noqa: SIM115  `_read_replies` closes it.
        self._process: Any = start_process(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            process_group=0,
        )
        threading.Thread(target=self._read_replies, daemon=True).start()

    def _read_replies(self) -> None:
        for line in self._process.stdout:
            if line.startswith(b'{"'):
                reply = json.loads(line)
                if "workloads" in reply:
                    reply["startup_seconds"] = time.perf_counter() - self._start_time
                self._replies.put(reply)
        with self._stderr:
            self._stderr.seek(0)
            self._replies.put({"error": self._stderr.read()[-3000:] or "The worker exited."})

    def wait_until_ready(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for `status`."""
        if not self.status:
            with contextlib.suppress(Empty):
                self.status = self._replies.get(timeout=max(timeout, 0))

    def time_workloads(self, min_seconds: float, timeout: float) -> None:
        """Times each workload once. A worker that fails or exceeds `timeout` is killed."""
        for name in self.status.get("workloads", []):
            if "error" in self.status:
                return
            with contextlib.suppress(BrokenPipeError):  # The next reply then has the error.
                request = json.dumps([name, min_seconds]) + "\n"
                os.write(self._process.stdin.fileno(), request.encode())
            try:
                reply = self._replies.get(timeout=timeout)
            except Empty:
                reply = {"error": f"The workload '{name}' exceeded the timeout of {timeout} s."}
            if "error" in reply:
                self.status |= reply
                self.send_signal(signal.SIGKILL)
            else:
                self.timings.setdefault(name, []).append(reply)

    def send_signal(self, signal_number: int) -> None:
        """Sends a signal to the worker and its child processes."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()


Workers = Mapping[str, Worker]


@contextlib.contextmanager
def start_workers(commands: Mapping[str, Command]) -> Iterator[Workers]:
    """Starts a worker for each of `commands`, and kills them all on exit."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(contextlib.closing(Worker(command)))
            for name, command in commands.items()
        }


def wait_for_workers(workers: Sequence[Worker], timeout: float) -> None:
    """Waits until all `workers` have warmed up or failed, but at most `timeout` seconds."""
    deadline = time.perf_counter() + timeout
    for worker in workers:
        worker.wait_until_ready(deadline - time.perf_counter())


def summarize_workers(workers: Workers) -> Result:
    """Returns `summarize_comparison` of all workloads, with the status of each worker."""
    timings = {
        ", ".join(filter(None, [worker_name, name])): results
        for worker_name, worker in workers.items()
        for name, results in worker.timings.items()
    }
    statuses = {name: worker.status or "not ready" for name, worker in workers.items()}
    return summarize_comparison(timings) | {"workers": statuses}


def compare_workers(round_count: int, commands: Mapping[str, Command]) -> Result:
    """Times one call of each workload per round. Raises `RuntimeError` if any fails."""
    timeout = 3600
    with start_workers(commands) as workers:
        wait_for_workers([*workers.values()], timeout)
        for _ in range(round_count):
            for worker in workers.values():
                worker.time_workloads(0, timeout)
        for name, worker in workers.items():
            if error := worker.status.get("error") or worker.status["errors"]:
                raise RuntimeError(f"The worker '{name}' failed:\n{error}")
        return summarize_workers(workers)
