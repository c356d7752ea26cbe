"""Progress bars: live in terminals and notebooks, and a few plain lines in log files."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import tqdm.auto
import tqdm.std

MAX_LOG_UPDATES = 5
MIN_LOG_INTERVAL_SECONDS = 10


class _LineProgressBar(tqdm.std.tqdm):
    """Writes each update as a complete line, without carriage returns."""

    _displayed_count: int | None = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        # `close` sets `disable` before the last update, and then writes the newline itself.
        if self.disable or self.n < self.total:
            print(self, end="" if self.disable else "\n", file=self.fp, flush=True)
            self._displayed_count = self.n
        return False

    def close(self) -> None:
        # tqdm writes a last update only if `last_print_t` is after its delay.
        if not self.disable:
            is_displayed = self._displayed_count == self.n
            self.last_print_t = -math.inf if is_displayed else self._time()
        super().close()


def create_progress_bar(
    description: str,
    total: int,
    iterable: Iterable[Any] | None = None,
    *,
    initial: int = 0,
    disable: bool = False,
) -> Any:
    """Creates a tqdm bar on standard error, which appears only if the work takes over 2 seconds.

    Args:
      description: The bar's prefix.
      total: The number of items or steps.
      iterable: The items, if the caller iterates over the bar instead of calling `update`.
      initial: The number of steps that are already complete.
      disable: Whether to show nothing.

    Returns:
      A live bar in a terminal or notebook. Elsewhere, a bar that writes at most
      `MAX_LOG_UPDATES` lines and a final one.
    """
    options: dict[str, Any] = {"total": total, "initial": initial, "disable": disable, "delay": 2}
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm.auto.tqdm(iterable, description, **options)
    return _LineProgressBar(
        iterable,
        description,
        miniters=math.ceil(total / MAX_LOG_UPDATES),
        mininterval=MIN_LOG_INTERVAL_SECONDS,
        maxinterval=math.inf,
        bar_format="{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]",
        **options,
    )
