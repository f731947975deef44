"""What a loader keeps from one epoch to the next, within one process."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from feedline.engine.session import Session
from feedline.randomness.search import SearchCache
from feedline.reporting.display import logger
from feedline.stats import Stats
from feedline.tuning.monitor import Monitor
from feedline.tuning.pacing import Estimate
from feedline.tuning.placement import Placement
from feedline.workers.factory import PoolFactory

# Lines that differ only before their last so many characters, as in a name, are duplicates.
_COMPARED_CHARACTERS = 40


class Resources:
    """The stats, the shared memory and what tuning has learned. None of it is copied or pickled."""

    def __init__(self) -> None:
        self.pid, self.stats = os.getpid(), Stats()
        self.pools, self.search_cache = PoolFactory(self.stats), SearchCache()
        self.placement, self.in_process_batch = Placement(), Estimate()
        #: Those that are alive. Their iterators own them.
        self.sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._log_lines: set[str] = set()

    @functools.cached_property
    def monitor(self) -> Monitor:
        return Monitor()

    def log_once(self, text: str, say: Callable[[str], Any] | None = None) -> None:
        """Log a line, or pass it to `say`, once for the loader."""
        if (key := text[-_COMPARED_CHARACTERS:]) in self._log_lines:
            return
        self._log_lines.add(key)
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
