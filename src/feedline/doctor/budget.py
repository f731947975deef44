"""The time that a diagnosis may take, and the bar that shows it passing."""

from __future__ import annotations

import math
from time import perf_counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_REDRAW_S = 0.2
# Kept back for stopping a process that is stuck, and for writing the report.
_RESERVE_S = 1.0


class Budget:
    def __init__(self, seconds: float, progress: bool) -> None:
        if not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be a positive number, not {seconds!r}")
        self.seconds = seconds
        self._began = self._drawn_at = perf_counter()
        console = Console(stderr=True)
        # No thread redraws it and no stream is redirected, since the experiments fork.
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (progress and (console.is_terminal or console.is_jupyter)),
        )
        self._task = self._bar.add_task("", total=seconds)

    @property
    def spent_s(self) -> float:
        return perf_counter() - self._began

    @property
    def left_s(self) -> float:
        return self.seconds - min(_RESERVE_S, self.seconds / 8) - self.spent_s

    def begin(self, activity: str) -> None:
        self._bar.start()
        self._bar.update(self._task, description=activity, completed=self.spent_s, refresh=True)

    def tick(self) -> None:
        if (now := perf_counter()) - self._drawn_at > _REDRAW_S:
            self._drawn_at = now
            self._bar.update(self._task, completed=self.spent_s, refresh=True)

    def close(self) -> None:
        if not self._bar.disable:  # Stopping a hidden bar prints an empty line.
            self._bar.stop()
