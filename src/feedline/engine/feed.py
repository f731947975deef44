"""What an iterator draws its batches from."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from feedline.engine.line import Line


class Feed:
    """One epoch's outcomes."""

    @property
    def between_runs(self) -> bool:
        """Whether all that it has taken from the order has been handed over."""
        return True

    def start(self) -> None:
        """Begin loading, where that can go on without the caller."""

    def fill(self, ready: deque[Any]) -> None:
        """Append at least one outcome, or none at the end."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Leave the workers ready for another epoch."""

    def when_loaded(self, action: Callable[[], object]) -> None:
        """Have `action` called at each step from the time that workers have nothing left to do."""


class PoolFeed(Feed):
    """Outcomes from workers."""

    def __init__(self, line: Line, epoch: int) -> None:
        self._line, self._epoch = line, epoch
        self._inbox = line.inboxes[epoch]
        self._when_loaded: Callable[[], object] = lambda: None

    def when_loaded(self, action: Callable[[], object]) -> None:
        self._when_loaded = action

    def _drain(self, submit_rest: Callable[[], bool]) -> None:
        """Let the workers do all that torch's would have done, since they may keep state."""
        line, inbox = self._line, self._inbox

        def discard_and_submit() -> None:
            line.taken(len(inbox))
            inbox.clear()
            self._rest = submit_rest()

        if self._outstanding():
            line.wait(lambda: not line.at_work and not self._rest, discard_and_submit)
        line.taken(len(inbox))
        inbox.clear()
        line.inboxes.pop(self._epoch, None)
        line.notes = {key: note for key, note in line.notes.items() if key[0] != self._epoch}

    def _outstanding(self) -> bool:
        """Whether some of this epoch's work has not come back yet."""
        raise NotImplementedError
