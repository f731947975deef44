"""The memory that loading would need, the room that there is, and what it really took."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from time import perf_counter

from feedline.doctor.child import process_tree
from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.reporting.sizes import parse_bytes
from feedline.system import host
from feedline.system.footprint import footprint
from feedline.system.ranks import local_ranks
from feedline.tuning.monitor import first_guess

_SHARED_MEMORY = Path("/dev/shm")
# The loop holds one batch while it takes the next.
_LOOP_BATCHES = 2
_READING_TIME_SHARE = 0.03
_READING_TRIES = 10


def starting_workers(setting: Setting) -> int:
    return first_guess() if setting.workers == "auto" else setting.workers


def room_for_batches(setting: Setting) -> tuple[int, str]:
    """The bytes that one training process can fill, and what sets that limit."""
    limits = [(host.free_memory(), "free memory")]
    if setting.library == "torch" and setting.workers and _SHARED_MEMORY.is_dir():
        limits.append((shutil.disk_usage(_SHARED_MEMORY).free, f"room in {_SHARED_MEMORY}"))
    room, name = min(limits)
    return room // local_ranks(), name


def batches_in_flight(spec: LoaderSpec, setting: Setting, batch_bytes: float) -> int:
    """The batches that exist at once, the loop's own included."""
    queued = starting_workers(setting) * spec.batches_per_worker
    if setting.library == "feedline":  # It bounds them by their bytes too.
        given = spec.options.memory_limit
        limit = parse_bytes(given, "memory_limit") if given else room_for_batches(setting)[0] / 4
        queued = min(queued, max(1, int(limit / max(batch_bytes, 1))))
    return queued + _LOOP_BATCHES


class PeakMemory:
    """The most memory that this process and its descendants were seen to add, in `bytes`."""

    def __init__(self) -> None:
        self._pid, self._due, self.bytes = os.getpid(), 0.0, 0
        self._before = footprint(process_tree(self._pid))

    def read(self) -> int:
        # A worker that starts or ends meanwhile shifts everyone's share of the common pages.
        for _ in range(_READING_TRIES):
            total = footprint(tree := process_tree(self._pid))
            if tree == process_tree(self._pid):
                self.bytes = max(self.bytes, total - self._before)
                break
        return self.bytes

    def poll(self) -> None:
        """Read, but seldom enough to leave the cores to the trial."""
        if (start := perf_counter()) > self._due:
            self.read()
            self._due = start + (perf_counter() - start) / _READING_TIME_SHARE
