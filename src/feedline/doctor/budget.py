"""The time that a diagnosis may take, and the bar that shows it passing."""

from __future__ import annotations

import math
from time import perf_counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

# Kept back for stopping a process that hangs, and for writing the report.
_RESERVE_S = 1.0
# On a busy machine, starting a few processes can take most of this.
_SHORTEST_PATIENCE_S = 3.0


class Budget:
    """The clock of one diagnosis. Each experiment measures for a share of its `seconds`."""

    def __init__(self, seconds: float, progress: bool) -> None:
        if not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be a positive number, not {seconds!r}")
        self._seconds, self._began = seconds, perf_counter()
        console = Console(stderr=True)
        # No thread redraws it and no stream is redirected, since the experiments fork.
        self._bar = Progress(
            *(BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (progress and (console.is_terminal or console.is_jupyter)),
        )
        self._task = self._bar.add_task("", total=seconds)

    def share(self, fraction: float) -> float:
        return fraction * self._seconds

    @property
    def spent_s(self) -> float:
        return perf_counter() - self._began

    @property
    def left_s(self) -> float:
        return self._seconds - min(_RESERVE_S, self._seconds / 8) - self.spent_s

    def patience_s(self, fraction: float = 1) -> float:
        """How long to wait for a result that the report needs: a fraction of what is left.

        It has a floor, so that using up the time is not taken for a hang.
        """
        return max(_SHORTEST_PATIENCE_S, fraction * self.left_s)

    def show(self, activity: str | None = None) -> None:
        """Draw the bar, with this activity or else with the last."""
        self._bar.start()
        self._bar.update(self._task, description=activity, completed=self.spent_s, refresh=True)

    def hide(self) -> None:
        if not self._bar.disable:  # Stopping a disabled bar prints an empty line.
            self._bar.stop()
