"""The progress bar of a fit."""

import math
import sys
import threading
import time
from typing import Literal, Self

lazy from rich import progress
lazy from rich.console import Console

_AUTO_DELAY = 1.0  # Seconds.
_REFRESH_INTERVAL = 0.1
_display_lock = threading.Lock()  # Of concurrent fits, only one at a time draws its bar.
_phase_lock = threading.Lock()


class ProgressBar:
    """A context manager that draws a progress bar on standard error.

    Parameters
    ----------
    mode : bool or "auto"
        Whether to draw it. With "auto" it appears after one second, and only in a terminal or notebook.
    """

    def __init__(self, mode: bool | Literal["auto"]) -> None:
        if mode == "auto":
            is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
            delay = _AUTO_DELAY if is_interactive else math.inf
        else:
            delay = 0.0 if mode else math.inf
        self.log_likelihood_per_row = 0.0
        self._next_refresh_time, self._step_count = time.monotonic() + delay, 0
        self._display: progress.Progress | None = None
        self._phase_fractions: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._display:
            try:
                self._display.stop()
            finally:
                _display_lock.release()

    def count_steps(self, count: int) -> None:
        """Count updates, and redraw the bar if the refresh interval has elapsed.

        Parameters
        ----------
        count : int
            Number of new updates.
        """
        self._step_count += count
        if time.monotonic() >= self._next_refresh_time:
            description = f"{self._step_count:,} steps, best {self.log_likelihood_per_row:,.5f} nats per row"
            self._draw_bar("Fitting", description, None)

    def advance_phase(self, phase: str, fraction: float) -> None:
        """Count part of a phase of MCMC, and redraw the bar if the refresh interval has elapsed. It is thread-safe.

        Parameters
        ----------
        phase : str
            Name of the phase.
        fraction : float
            Fraction of it that was just completed.
        """
        with _phase_lock:
            self._phase_fractions[phase] = completed = self._phase_fractions.get(phase, 0.0) + fraction
            if time.monotonic() >= self._next_refresh_time:
                self._draw_bar("MCMC", f"{phase} {completed:.0%}", completed)

    def _draw_bar(self, title: str, description: str, fraction: float | None) -> None:
        self._next_refresh_time = time.monotonic() + _REFRESH_INTERVAL
        if not self._display:
            if not _display_lock.acquire(blocking=False):
                return
            columns = title, progress.BarColumn(12), progress.TimeElapsedColumn(), "{task.description}"
            self._display = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            # A task that reaches its total stops its clock, although another phase may follow.
            self._display.add_task("", total=None if fraction is None else 1.001)
            self._display.start()
        self._display.update(self._display.task_ids[0], description=description, completed=fraction)
