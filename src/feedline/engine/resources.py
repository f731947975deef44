"""What a loader keeps from one epoch to the next. None of it is copied or pickled."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

from feedline.engine.seeded_local_feed import Habits
from feedline.engine.stream_feed import RepeatCheck
from feedline.stats import Stats
from feedline.transport.arena import Arena
from feedline.tuning.monitor import Monitor
from feedline.tuning.placement import Placement
from feedline.workers.deaths import Recovery
from feedline.workers.local.processes import Processes


class Resources:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.stats = Stats()
        self.arena = Arena()
        self.recovery = Recovery(self.stats)
        self.placement = Placement()
        self.habits = Habits()
        self.repeat_check = RepeatCheck()
        self.sessions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idle_crews: list[Processes] = []
        #: Ray ends an actor when its handle is dropped.
        self.idle_actors: set[Any] = set()

    @functools.cached_property
    def monitor(self) -> Monitor:
        return Monitor()

    def borrow_crew(self, context: Any) -> Processes:
        while self._idle_crews:
            crew = self._idle_crews.pop()
            if not crew.forks and crew.context.get_start_method() == context.get_start_method():
                return crew
            crew.close()
        return Processes(context)

    def return_crew(self, crew: Processes) -> None:
        """Keep spawned processes for the next epoch, and forked ones until they have exited."""
        if crew.children and not self._idle_crews:
            self._idle_crews.append(crew)
        else:
            crew.close()

    def close(self) -> None:
        for session in list(self.sessions):
            session.close()
        while self._idle_crews:
            self._idle_crews.pop().close()
        self.idle_actors.clear()
        self.arena.trim(everything=True)
