"""Measures what a worker's tasks take from its machine."""

from __future__ import annotations

import time

from feedline.batch.result import Cost
from feedline.batch.task import Task
from feedline.fetch.fetcher import Fetcher, Sink
from feedline.system import host

# Reading from /proc costs more than a tiny task does.
_READING_INTERVAL_S = 0.1
_LONG_TASK_S = 0.001


class Meter:
    """One worker's processor time, wait for a core, and memory."""

    def __init__(self, forked: bool) -> None:
        self._read_at, self._runnable_s = 0.0, host.runnable_seconds()
        self._shared_bytes = host.peak_memory() if forked else 0  # What it starts with.

    def load(self, fetcher: Fetcher, task: Task, sink: Sink) -> Cost:
        """Have the fetcher load a task. Returns its cost, with this process's share added."""
        fetcher.count_into(Cost())
        cpu_before = time.process_time()
        fetcher.load_task(task, sink)
        cost, now = fetcher.cost, time.perf_counter()
        cost.cpu_s = time.process_time() - cpu_before
        due = now - self._read_at > _READING_INTERVAL_S
        if due or cost.fetch_s > _LONG_TASK_S:
            runnable_s = host.runnable_seconds()
            cost.runnable_s, self._runnable_s = runnable_s - self._runnable_s, runnable_s
        if due:
            cost.worker_bytes, self._read_at = host.peak_memory() - self._shared_bytes, now
        return cost
