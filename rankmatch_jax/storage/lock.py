"""An exclusive lock on a run directory, which also holds between hosts."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from rankmatch_jax.utils.errors import UserError
from rankmatch_jax.utils.files import wrap_write_errors

LEASE_SECONDS = 60


class RunLockedError(UserError):
    """Another process is training in the run directory."""


def _acquire_lease(lease_path: Path) -> None:
    """Creates the lease file with this host's name, replacing an expired or local one.

    Some network file systems enforce file locks only within one host, so the lock's holder also
    holds this lease and renews it periodically.
    """
    host = socket.gethostname()
    with contextlib.suppress(FileNotFoundError):
        holder, age = lease_path.read_text(), time.time() - lease_path.stat().st_mtime
        if holder == host or age > LEASE_SECONDS:
            # The rename is atomic, so it succeeds on only one host.
            lease_path.rename(lease_path.with_name(f".lease.{host}")).unlink()
    try:
        with lease_path.open("x") as file:
            file.write(host)
    except FileExistsError:
        raise RunLockedError(
            f"Another process is training in {lease_path.parent}, on another machine. If it has"
            f" exited, the lock expires after {LEASE_SECONDS} seconds."
        ) from None


@contextlib.contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Creates and locks the directory, or raises `RunLockedError` without waiting."""
    lock = filelock.FileLock(run_directory / ".lock")
    lease_path = run_directory / ".lease"
    released = threading.Event()

    def renew_lease() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(OSError):
                os.utime(lease_path)

    with contextlib.ExitStack() as stack:
        with wrap_write_errors(run_directory):
            run_directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                raise RunLockedError(f"Another process is training in {run_directory}.") from None
            _acquire_lease(lease_path)
        stack.callback(lease_path.unlink, missing_ok=True)
        stack.callback(released.set)
        threading.Thread(target=renew_lease, daemon=True).start()
        yield
