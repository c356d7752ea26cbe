"""The time at which a run starts: that of its command, or else that of the call."""

import contextlib
import contextvars
import time
from collections.abc import Iterator

_command_start_time = contextvars.ContextVar[float | None]("command_start_time", default=None)


@contextlib.contextmanager
def record_start_time() -> Iterator[None]:
    """Makes a run in this context count its time from now, which includes a command's imports."""
    token = _command_start_time.set(get_start_time())
    try:
        yield
    finally:
        _command_start_time.reset(token)


def get_start_time() -> float:
    """Returns the `time.monotonic` value of the enclosing `record_start_time`, or the current."""
    return _command_start_time.get() or time.monotonic()
