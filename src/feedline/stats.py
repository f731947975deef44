"""`loader.stats`: whether the loop waits for data, and where loading spends its time."""

from __future__ import annotations

from collections import deque
from typing import Literal, NamedTuple, Protocol

from feedline.batch.result import Cost, Skipped
from feedline.batch.task import describe
from feedline.reporting.advice import change_to_try
from feedline.reporting.display import counted, format_rate, format_seconds, logger, printable
from feedline.reporting.sizes import format_bytes
from feedline.system import gpu_idle, imitations

_SPANS_KEPT = 4096
_DECISIONS_KEPT = 100
_SLOWEST_SHOWN = 3
_DECISIONS_SHOWN = 3
#: The worker number of the training process's own spans, which are its waits.
TRAINER = -1
#: The stretch of time that the hint judges: a loop that waits for most of it gets a warning.
HINT_WINDOW_S = 60.0
_NEGLIGIBLE_WAIT = 0.1
_LOGGED = (
    *("wait_fraction", "wait_s", "loop_s", "gpu_idle_fraction", "gpu_idle_s", "first_batch_s"),
    *("batches", "samples", "samples_per_second", "fetch_s", "collate_s", "transfer_s"),
    *("workers", "worker_use", "worker_deaths", "peak_bytes_in_flight"),
)


class Decision(NamedTuple):
    """One change that the tuner made."""

    workers: int
    depth: int
    reason: str


class Span(NamedTuple):
    """A stretch of time in which a worker loaded, or in which the `TRAINER` waited."""

    worker: int
    start: float
    end: float


class SlowSample(NamedTuple):
    #: The sampler's key, as text.
    key: str
    seconds: float


class ReadPath(NamedTuple):
    """How a dataset is read, and what stands in the way of reading each batch at once."""

    name: Literal["fast", "partly fast", "plain"]
    obstacles: tuple[str, ...] = ()

    @property
    def is_fast(self) -> bool:
        return self.name == "fast"

    def in_practice(self, unusual_batches: int = 0) -> ReadPath:
        """With the obstacles that only loading shows."""
        found = list(map(imitations.describe_failure, sorted(imitations.failed)))
        if unusual_batches:
            found.append(f"samples were read one by one {counted(unusual_batches, 'time')}")
        if not found or self.name == "plain":
            return self
        return ReadPath("partly fast", (*self.obstacles, *found))

    def __str__(self) -> str:
        return printable(
            f"{self.name} path" + ": " * bool(self.obstacles) + "; ".join(self.obstacles)
        )


class _Reading(NamedTuple):
    """The totals at one checkup. The hint compares two that are a window apart."""

    loop_s: float
    wait_s: float
    gpu_idle_s: float | None


class Observer(Protocol):
    """Called, on the trainer's thread, when a `next()` begins to load and when it has a batch."""

    def asked(self) -> None: ...

    def answered(self) -> None: ...


class Stats:
    """What a loader has delivered, what that cost, and how long the loop waited for it.

    The figures are totals since the loader was built. The engine adds to the plain attributes,
    and the properties are derived from them.
    """

    def __init__(self) -> None:
        self.mode = "matching"
        self.workers = 0
        #: Whether the tuner chooses the number of workers.
        self.auto = False
        #: As it was foreseen when the latest epoch began.
        self.planned_path: ReadPath | None = None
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
        #: The worker-seconds that were available up to the latest reading, and the workers then.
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
    def path(self) -> ReadPath | None:
        """How the dataset has been read. None before the first epoch."""
        return self.planned_path and self.planned_path.in_practice(self.cost.unusual_batches)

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
        workers = counted(self.workers, "worker") + (" (auto)" if self.auto else "")
        heading = f"Feedline loader: {self.mode} mode, {workers}"
        if not self.batches:
            return f"{heading}, no batch yet"
        cost = self.cost
        rows = [("waiting", f"{self.wait_fraction:.0%} of {format_seconds(self.loop_s)}")]
        if (idle := self.gpu_idle_fraction) is not None:
            rows.append(("GPU idle", f"{idle:.0%} of that time, for lack of a batch"))
        rate = f"{format_rate(self.samples_per_second)} samples/s"
        rows.append(("delivered", f"{counted(self.batches, 'batch', 'batches')}, {rate}"))
        if self.first_batch_s is not None:
            rows.append(("first batch", format_seconds(self.first_batch_s)))
        stages = {"fetch": cost.fetch_s, "collate": cost.collate_s, "transfer": cost.transfer_s}
        times = [f"{stage} {format_seconds(seconds)}" for stage, seconds in stages.items()]
        rows.append(("loading", ", ".join(times)))
        if (path := self.path) is not None:
            rows.append(("path", path.name))
            rows += [("obstacle", obstacle) for obstacle in path.obstacles]
        if (use := self.worker_use) is not None:
            rows.append(("worker use", f"{use:.0%}"))
            rows.append(("in flight", f"{format_bytes(self.peak_bytes_in_flight)} at most"))
        if slowest := self.slowest[:_SLOWEST_SHOWN]:
            named = [f"index {index} ({format_seconds(seconds)})" for index, seconds in slowest]
            rows.append(("slowest", ", ".join(named)))
        if skipped := self.skipped:
            rows.append(("skipped", counted(len(skipped), "sample")))
        if self.worker_deaths:
            rows.append(("replaced", counted(self.worker_deaths, "dead worker")))
        for decision in list(self.decisions)[-_DECISIONS_SHOWN:]:
            rows.append(("tuner", f"{counted(decision.workers, 'worker')}: {decision.reason}"))
        return "\n".join([heading, *(f"  {name:<13}{printable(text)}" for name, text in rows)])

    def advice(self) -> str | None:
        """The change to try, or None if the loop hardly waits."""
        idle = self.gpu_idle_fraction
        lost = self.wait_fraction if idle is None else idle
        return self._change_to_try() if self.batches and lost > _NEGLIGIBLE_WAIT else None

    def _change_to_try(self) -> str:
        return change_to_try(
            self.cost,
            workers=self.workers,
            auto=self.auto,
            worker_use=self.worker_use or 0,
            slow_starts=self.epochs > 1 and self.start_s > self.wait_s / 2,
        )

    def checkup(self) -> None:
        """Take a reading of the totals, and warn if the loop mostly waits.

        The engine calls it on the trainer's thread when an epoch opens, then about once a second.
        """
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
            logger.warning(message, who, lost_s, seconds, self._change_to_try())

    def record_skipped(self, skipped: Skipped) -> None:
        name = describe(skipped.key)
        if name not in self._skipped:
            self._skipped[name] = skipped
            logger.warning("skipped index %s: %r", name, skipped.error)
