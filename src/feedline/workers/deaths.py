"""What a worker's death means: an error that names the cause, or another try."""

from __future__ import annotations

import signal
import sys
import warnings
from collections import Counter
from typing import Any, NamedTuple

from feedline.stats import Stats

_TRIES_AFTER_CRASH = 3
# A kill often has nothing to do with the sample, so it takes more to blame one.
_TRIES_AFTER_KILL = 6
_DEATHS_WITHOUT_PROGRESS = 50


class Death(NamedTuple):
    """A worker's exit, and the sample that it held."""

    #: Such as "DataLoader worker (pid 99)".
    worker: str
    exit_code: int | None
    #: Such as "index 17"; empty if it held no task.
    sample: str = ""
    #: Tells that sample's place in the run from all others.
    place: Any = None
    stack: str = ""
    out_of_memory: bool = False

    @property
    def killed(self) -> bool:
        return self.exit_code is None or self.exit_code == -9

    def __str__(self) -> str:
        if self.exit_code is None:
            text = f"{self.worker} was lost"
        elif self.exit_code >= 0:
            text = f"{self.worker} exited unexpectedly with status {self.exit_code}"
        else:
            # The words are torch's, which people search for.
            names = {one.value: f"{signal.strsignal(one)} ({one.name})" for one in signal.Signals}
            text = (
                f"{self.worker} is killed by signal: {names.get(-self.exit_code, -self.exit_code)}"
            )
        text += f" while loading {self.sample}." if self.sample else " while it held no sample."
        if self.exit_code == -9:
            certainty = (
                "The kernel ran out of" if self.out_of_memory else "The likely cause is too little"
            )
            text += f" {certainty} memory: try fewer workers, a memory_limit or smaller batches."
        return f"{text}\n{self.stack}".strip()


class Recovery:
    """Decides whether a death is survived. One for each loader, so that it warns once."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        #: Lowered when the kernel has killed a worker for lack of memory.
        self.most_workers = sys.maxsize
        self._strikes: Counter[Any] = Counter()
        self._since_progress = 0

    def record_progress(self) -> None:
        self._since_progress = 0

    def limit_workers(self, count: int) -> int:
        """Memory has run out with more workers than this. Returns the new limit."""
        self.most_workers = max(1, count)
        return self.most_workers

    def judge(self, death: Death) -> None:
        """Raises unless the worker should be replaced and its work redone."""
        self._stats.worker_deaths += 1
        self._since_progress += 1
        tries = _TRIES_AFTER_KILL if death.killed else _TRIES_AFTER_CRASH
        if death.sample:
            self._strikes[death.place] += 1
            if self._strikes[death.place] >= tries:
                del self._strikes[death.place]
                raise RuntimeError(f"Workers died {tries} times on {death.sample}. {death}")
        elif self._since_progress >= (_DEATHS_WITHOUT_PROGRESS if death.killed else 2 * tries):
            self._since_progress = 0
            raise RuntimeError(f"Workers keep dying before they load anything. {death}")
        if self._stats.worker_deaths == 1:
            warnings.warn(
                f"{death}\nIts work is being redone, so the batches are unchanged. Further deaths "
                "are only counted, in loader.stats.",
                RuntimeWarning,
                stacklevel=2,
            )
