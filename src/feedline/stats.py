"""`loader.stats`: whether the loop waits for data, and where loading spends its time."""

from __future__ import annotations

import logging
from collections import deque
from typing import NamedTuple, Protocol

from feedline.batch.result import Cost, Skipped
from feedline.batch.task import describe
from feedline.devices import gpu_idle
from feedline.reporting import stats_text

logger = logging.getLogger("feedline")
_SPANS_KEPT = 4096
_DECISIONS_KEPT = 100
#: The worker number of the training process's own spans, which are its waits.
TRAINER = -1
#: A loop that waits for most of so long a stretch is told so.
HINT_WINDOW_S = 60.0
_NEGLIGIBLE_WAIT = 0.1
_LOGGED = (
    *("wait_fraction", "wait_s", "loop_s", "gpu_idle_fraction", "gpu_idle_s", "first_batch_s"),
    *("batches", "samples", "samples_per_second", "fetch_s", "collate_s", "transfer_s"),
    *("workers", "worker_use", "worker_deaths", "peak_bytes_in_flight"),
)


class Decision(NamedTuple):
    workers: int
    depth: int
    reason: str


class Span(NamedTuple):
    worker: int
    start: float
    end: float


class SlowSample(NamedTuple):
    #: The sampler's key, as text.
    key: str
    seconds: float


class _Reading(NamedTuple):
    loop_s: float
    wait_s: float
    gpu_idle_s: float | None


class Observer(Protocol):
    """Told, on the trainer's thread, when a `next()` begins to load and when it has a batch."""

    def asked(self) -> None: ...

    def answered(self) -> None: ...


class Stats:
    """Totals since the loader was built."""

    def __init__(self) -> None:
        self.mode = "matching"
        self.workers = 0
        #: Whether the tuner chooses the number of workers.
        self.auto = False
        self.observer: Observer | None = None
        self.batches = 0
        #: The time inside `iter()` and `next()`, and from each `iter()` to its latest batch.
        self.wait_s = self.loop_s = 0.0
        #: The epochs that have begun to deliver, and the sum of their times to the first batch.
        self.epochs, self.start_s = 0, 0.0
        self._first_batch_s: float | None = None
        self.cost = Cost()
        self.peak_bytes_in_flight = 0
        self.worker_deaths = 0
        self.decisions: deque[Decision] = deque(maxlen=_DECISIONS_KEPT)
        self.spans: deque[Span] = deque(maxlen=_SPANS_KEPT)
        self._skipped: dict[str, Skipped] = {}
        self._gpu: gpu_idle.GpuIdle | None = None
        self._readings = deque([_Reading(0, 0, None)])
        self._hinted = False
        #: Workers times the loop's seconds up to the latest reading, and the workers then.
        self._worker_s, self._workers_read = 0.0, 0

    @property
    def first_batch_s(self) -> float | None:
        """From the latest epoch's `iter()` to its first batch."""
        return self._first_batch_s

    @first_batch_s.setter
    def first_batch_s(self, seconds: float | None) -> None:
        self._first_batch_s = seconds
        if seconds is not None:
            self.epochs += 1
            self.start_s += seconds

    @property
    def wait_fraction(self) -> float:
        """The share of the loop's time that it has spent waiting for data."""
        return self.wait_s / self.loop_s if self.loop_s else 0.0

    @property
    def gpu_idle_s(self) -> float | None:
        """The part of the wait in which the GPU had nothing to do. None without CUDA."""
        return None if self._gpu is None else self._gpu.seconds

    @property
    def gpu_idle_fraction(self) -> float | None:
        idle_s = self.gpu_idle_s
        return None if idle_s is None else min(1.0, idle_s / self.loop_s if self.loop_s else 0.0)

    @property
    def samples(self) -> int:
        """Delivered batches times their mean size, since workers load more than is delivered."""
        cost = self.cost
        return round(self.batches * cost.samples / cost.batches) if cost.batches else 0

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.loop_s if self.loop_s else 0.0

    @property
    def fetch_s(self) -> float:
        return self.cost.fetch_s

    @property
    def collate_s(self) -> float:
        return self.cost.collate_s

    @property
    def transfer_s(self) -> float:
        return self.cost.transfer_s

    @property
    def slowest(self) -> list[SlowSample]:
        """The slowest samples, worst first and each once."""
        worst = {key: seconds for seconds, key in sorted(self.cost.slowest)}
        return sorted(map(SlowSample._make, worst.items()), key=lambda slow: -slow.seconds)

    @property
    def worker_use(self) -> float | None:
        """The share of the workers' time that went into loading. None without workers."""
        worker_s = self._worker_s + self.workers * (self.loop_s - self._readings[-1].loop_s)
        return min(1.0, self.cost.busy_s / worker_s) if worker_s else None

    @property
    def skipped(self) -> list[Skipped]:
        """Each sample that `on_error="skip"` has replaced, once."""
        return list(self._skipped.values())

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Flat, and numbers only, as loggers want it. What was not measured is left out."""
        figures = {name: getattr(self, name) for name in _LOGGED} | {
            "seeded": int(self.mode == "seeded"),
            "slowest_sample_s": max(self.cost.slowest, default=[None])[0],
            "skipped_samples": len(self._skipped),
            "tuner_decisions": len(self.decisions),
        }
        return {prefix + name: value for name, value in figures.items() if value is not None}

    def __repr__(self) -> str:
        return stats_text.summary(self)

    def advice(self) -> str | None:
        """The change to try, or None if the loop hardly waits."""
        idle = self.gpu_idle_fraction
        lost = self.wait_fraction if idle is None else idle
        return stats_text.change_to_try(self) if self.batches and lost > _NEGLIGIBLE_WAIT else None

    def checkup(self) -> None:
        """Called on the trainer's thread when an epoch opens, then about once a second."""
        if self.observer is None and (device := gpu_idle.device_in_use()) is not None:
            self.observer = self._gpu = gpu_idle.GpuIdle(device)
        readings, now = self._readings, _Reading(self.loop_s, self.wait_s, self.gpu_idle_s)
        workers = self._workers_read or self.workers
        self._worker_s += workers * (now.loop_s - readings[-1].loop_s)
        self._workers_read = self.workers
        # Very short epochs must not pile up readings.
        if len(readings) > 1 and now.loop_s - readings[-2].loop_s < HINT_WINDOW_S / 60:
            readings.pop()
        readings.append(now)
        while now.loop_s - readings[1].loop_s >= HINT_WINDOW_S:
            readings.popleft()
        if not (self.auto or self._hinted):
            self._hint(readings[0], now)

    def _hint(self, then: _Reading, now: _Reading) -> None:
        seconds = now.loop_s - then.loop_s
        who, lost_s = "the loop", now.wait_s - then.wait_s
        if now.gpu_idle_s is not None:
            who, lost_s = "the GPU", now.gpu_idle_s - (then.gpu_idle_s or 0)
        if seconds >= HINT_WINDOW_S and lost_s > seconds / 2:
            self._hinted = True
            message = "Feedline: %s waited for data for %.0f of the last %.0f seconds; %s"
            logger.warning(message, who, lost_s, seconds, stats_text.change_to_try(self))

    def note_skipped(self, skipped: Skipped) -> None:
        name = describe(skipped.key)
        if name not in self._skipped:
            self._skipped[name] = skipped
            logger.warning("skipped index %s: %r", name, skipped.error)
