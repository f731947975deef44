"""What a loader keeps from one epoch to the next. None of it is copied or pickled."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

from feedline.engine.seeded_local_feed import Habits
from feedline.engine.stream_feed import RepeatCheck
from feedline.stats import Stats
from feedline.tuning.monitor import Monitor
from feedline.tuning.placement import Placement
from feedline.workers.factory import PoolFactory


class Resources:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.stats = Stats()
        self.pools = PoolFactory(self.stats)
        self.arena = self.pools.arena
        self.placement = Placement()
        self.habits = Habits()
        self.repeat_check = RepeatCheck()
        self.sessions: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.cached_property
    def monitor(self) -> Monitor:
        return Monitor()

    def close(self) -> None:
        for session in list(self.sessions):
            session.close()
        self.pools.close()
