"""What a loader keeps from one epoch to the next, within one process."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from feedline.engine.session import Session
from feedline.randomness.search import Memory
from feedline.reporting.display import logger
from feedline.stats import Stats
from feedline.tuning.monitor import Monitor
from feedline.tuning.pacing import Estimate
from feedline.tuning.placement import Placement
from feedline.workers.factory import PoolFactory

# Remarks that end alike are about the same thing.
_TELLING_CHARACTERS = 40


class Resources:
    """The stats, the shared memory and what tuning has learned. None of it is copied or pickled."""

    def __init__(self) -> None:
        self.pid, self.stats = os.getpid(), Stats()
        self.pools, self.memory = PoolFactory(self.stats), Memory()
        self.placement, self.in_process_batch = Placement(), Estimate()
        #: Those that are alive. Their iterators own them.
        self.sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._remarks: set[str] = set()

    @functools.cached_property
    def monitor(self) -> Monitor:
        return Monitor()

    def remark(self, text: str, say: Callable[[str], Any] | None = None) -> None:
        """Log a line, or pass it to `say`, once for the loader."""
        if (key := text[-_TELLING_CHARACTERS:]) in self._remarks:
            return
        self._remarks.add(key)
        if say is None:
            logger.warning("Feedline: %s", text)
        else:
            say(text)

    def close_sessions(self) -> None:
        for session in list(self.sessions):
            session.close()

    def close(self) -> None:
        self.close_sessions()
        self.pools.close()
