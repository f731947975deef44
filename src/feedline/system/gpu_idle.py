"""How long a CUDA device stands still while the loop waits for a batch.

One event is queued as `next()` begins and one as it ends. The device stamps the first when it has
done all earlier work, and the second no sooner than the batch is there. So the time between the
stamps is zero if the device stayed busy, and otherwise the time that it had nothing to do.
Events are only ever queried, so the loop is never synchronised.
"""

from __future__ import annotations

import contextlib
from collections import deque
from time import perf_counter
from typing import Any

import torch

from feedline.system.cuda_rules import beside_captures, keep_in_forks

# Events cost microseconds. In a loop of very short steps, only a burst in each period is timed.
_BURST = 32
_PERIOD_S = 0.1
_MOST_PENDING = 256


def device_in_use() -> int | None:
    """A device that holds tensors. An event on any other would create a context there."""
    if not torch.cuda.is_initialized():
        return None
    devices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    try:
        return next((device for device in devices if torch.cuda.memory_reserved(device)), None)
    except RuntimeError:  # A pluggable allocator keeps no statistics.
        return None


def _events_allowed() -> bool:
    """Not in a forked child, nor while this thread captures a graph, which a query would break."""
    return torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()


class GpuIdle:
    """Sums one device's idle time, as the observer of a loader's waits."""

    def __init__(self, device: int) -> None:
        self._device = device
        #: Each timed wait's two events, and its length on the host.
        self._pending: deque[tuple[Any, Any, float]] = deque()
        self._first: Any = None
        self._asked_at = self._period_began = 0.0
        self._burst_left = 0
        self._idle_s = self._timed_wait_s = self._untimed_wait_s = 0.0
        keep_in_forks(self)

    def _stamp(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def asked(self) -> None:
        now = self._asked_at = perf_counter()
        self._first = None
        if now - self._period_began > _PERIOD_S:
            self._period_began, self._burst_left = now, _BURST
            self._collect()
        if self._burst_left and len(self._pending) < _MOST_PENDING and _events_allowed():
            self._burst_left -= 1
            self._first = self._stamp()

    def answered(self) -> None:
        waited_s = perf_counter() - self._asked_at
        if self._first is None:
            self._untimed_wait_s += waited_s
        else:
            self._pending.append((self._first, self._stamp(), waited_s))
            self._first = None

    def _collect(self) -> None:
        if not _events_allowed():
            return
        pending = self._pending
        # Any thread may read the stats, so each event is taken out before it is queried.
        with beside_captures(), contextlib.suppress(IndexError):
            while True:
                first, second, waited_s = wait = pending.popleft()
                if not (first.query() and second.query()):
                    pending.appendleft(wait)
                    break
                self._idle_s += min(max(first.elapsed_time(second) / 1e3, 0), waited_s)
                self._timed_wait_s += waited_s

    @property
    def seconds(self) -> float:
        """The idle time so far. Waits that were not timed count like those that were."""
        self._collect()
        if not self._timed_wait_s:
            return 0.0
        return self._idle_s * (1 + self._untimed_wait_s / self._timed_wait_s)
