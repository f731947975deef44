"""Loads samples one at a time, as a worker would: first with a stopwatch, then with a profiler."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from time import perf_counter, process_time
from typing import Any, NamedTuple

from feedline.batch.task import describe
from feedline.doctor import contents
from feedline.doctor.hot_lines import HotLine, hottest_lines
from feedline.doctor.profilers import sample_stacks
from feedline.doctor.subject import Setting, Subject
from feedline.doctor.watchers import Call, Watchers
from feedline.sources.containers import needs_getitems
from feedline.system import host, torch_private

_MOST_SAMPLES = 5000
_FEWEST_SAMPLES = 3
_WEIGHED_SAMPLES = 16
_KEPT_BATCHES = 256
_LENGTH_CALLS = 3
_OUTLIER_TIMES_MEDIAN = 10
_SHORTEST_OUTLIER_S = 0.01
_RETRIED_OUTLIERS = 2
_END = object()


class Timed(NamedTuple):
    key: Any
    #: Without the time spent waiting for a core.
    seconds: float
    cpu_s: float


@dataclass
class Survey:
    dataset: str
    length: int | None
    #: In an epoch, if the loader knows.
    batches: int | None
    batch_size: float = 1
    #: The first batches' keys.
    keys: list[list[Any]] = field(default_factory=list)
    samples: int = 0
    mean_s: float = 0
    median_s: float = 0
    #: The share of all the time, and the time of a typical sample, in which no code ran.
    blocked: float = 0
    median_blocked_s: float = 0
    #: The share of the survey that was spent waiting for a core, which other programs had.
    crowded: float = 0
    #: The description and time of each sample that was far slower than the rest, worst first.
    outliers: list[tuple[str, float]] = field(default_factory=list)
    sample_bytes: float = 0
    sample_pixels: float = 0
    hot_lines: list[HotLine] = field(default_factory=list)
    exact_lines: bool = True
    watched_samples: int = 0
    calls: list[Call] = field(default_factory=list)
    #: A listing that every call of `__len__` made.
    length_listing: Call | None = None
    big_lists: list[contents.BigList] = field(default_factory=list)

    @property
    def batch_s(self) -> float:
        return self.mean_s * self.batch_size

    @property
    def batch_bytes(self) -> float:
        return self.sample_bytes * self.batch_size


class _Reader:
    """Samples in the loader's order, epoch after epoch."""

    def __init__(self, subject: Subject, loader: Any) -> None:
        self._subject, self._loader, self._dataset = subject, loader, subject.dataset
        self._in_bulk = subject.batched and needs_getitems(subject.dataset, seeded=True)
        self._stream: Iterator[Any] = iter(())
        self.batches: list[list[Any]] = []
        self.keys = itertools.count() if subject.is_stream else self._keys()

    def _keys(self) -> Iterator[Any]:
        while True:
            keys = None
            for batch in torch_private.index_sampler(self._loader):
                keys = list(batch) if self._subject.batched else [batch]
                if len(self.batches) < _KEPT_BATCHES:
                    self.batches.append(keys)
                yield from keys
            if keys is None:
                return

    def read(self, key: Any) -> Any:
        if self._subject.is_stream:
            return next(self._stream, _END)
        return self._dataset.__getitems__([key]) if self._in_bulk else self._dataset[key]

    def restart(self) -> bool:
        """Begin a stream again, and drop its first sample, which pays for opening it."""
        self._stream = iter(self._dataset)
        return next(self._stream, _END) is not _END

    def run(self, seconds: float) -> Iterator[Any]:
        """Keys for so long."""
        deadline = perf_counter() + seconds
        for count, key in enumerate(itertools.islice(self.keys, _MOST_SAMPLES), 1):
            yield key
            late_s = perf_counter() - deadline
            if late_s > (0 if count >= _FEWEST_SAMPLES else seconds):
                return


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _timed(reader: _Reader, key: Any) -> tuple[Any, Timed]:
    runnable_s, cpu_s, start = host.runnable_seconds(), process_time(), perf_counter()
    sample = reader.read(key)
    seconds, cpu_s = perf_counter() - start, process_time() - cpu_s
    cpu_s = min(cpu_s, seconds)
    return sample, Timed(key, max(cpu_s, seconds - (host.runnable_seconds() - runnable_s)), cpu_s)


def _outliers(times: list[Timed], reader: _Reader | None, deadline: float) -> list[Timed]:
    """A pause that does not come back, like a garbage collection, counts only if it is common."""
    median_s = statistics.median(timed.seconds for timed in times)
    floor_s = max(_OUTLIER_TIMES_MEDIAN * median_s, _SHORTEST_OUTLIER_S)
    slow = sorted((t for t in times if t.seconds > floor_s), key=lambda t: -t.seconds)
    if len(slow) > _RETRIED_OUTLIERS:
        return slow
    return [
        timed
        for timed in slow
        if reader is not None
        and (perf_counter() + timed.seconds > deadline or _timed(reader, timed.key)[1][1] > floor_s)
    ]


def _time_samples(survey: Survey, subject: Subject, reader: _Reader, seconds: float) -> None:
    sizes: list[int] = []
    times, pixels = [], []
    for key in reader.run(seconds):
        sample, timed = _timed(reader, key)
        if sample is _END:
            if reader.restart():
                continue
            break
        times.append(timed)
        if len(sizes) < _WEIGHED_SAMPLES:
            sizes.append(contents.data_bytes(sample))
            pixels.append(sum(map(contents.picture_pixels, contents.leaves(sample))))
    if not times:
        raise ValueError("the loader has no samples, or too few to time")
    times = times[1:] or times  # The first pays for imports and for opening files.
    total_s = sum(timed.seconds for timed in times)
    survey.samples, survey.mean_s = len(times), total_s / len(times)
    survey.median_s = statistics.median(timed.seconds for timed in times)
    survey.blocked = max(0.0, 1 - sum(timed.cpu_s for timed in times) / total_s) if total_s else 0
    survey.median_blocked_s = statistics.median(timed.seconds - timed.cpu_s for timed in times)
    survey.sample_bytes, survey.sample_pixels = statistics.mean(sizes), statistics.mean(pixels)
    slow = _outliers(times, None if subject.is_stream else reader, perf_counter() + seconds)
    survey.outliers = [(describe(timed.key), timed.seconds) for timed in slow]


def _watch_samples(survey: Survey, subject: Subject, reader: _Reader, seconds: float) -> None:
    watchers = Watchers(__file__)
    for watchers.sample in range(_LENGTH_CALLS if survey.length is not None else 0):
        len(subject.dataset)
    listings = [call for call in watchers.calls if call.kind == "listing"]
    if len({call.sample for call in listings}) == _LENGTH_CALLS:
        survey.length_listing = listings[0]
    watchers.calls, watchers.sample = [], None

    def read_all() -> None:
        for key in reader.run(seconds):
            watchers.sample = survey.watched_samples
            ended = reader.read(key) is _END
            watchers.sample = None
            survey.watched_samples += not ended
            if ended and not reader.restart():
                return

    stacks, survey.exact_lines = sample_stacks(read_all)
    survey.hot_lines = hottest_lines(stacks, _Reader.read)
    survey.calls = watchers.calls


def survey_samples(subject: Subject, seconds: float) -> Generator[Survey, None, None]:
    dataset, loader = subject.dataset, subject.loader(Setting("torch", 0))
    survey = Survey(type(dataset).__name__, _length(dataset), _length(loader))
    if subject.setting.workers:
        torch_private.set_worker_info(0, 1, 0, dataset)
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(0)
    reader = _Reader(subject, loader)
    if subject.is_stream:
        reader.restart()
    start, runnable_s = perf_counter(), host.runnable_seconds()
    _time_samples(survey, subject, reader, 0.6 * seconds)
    survey.crowded = (host.runnable_seconds() - runnable_s) / (perf_counter() - start)
    _watch_samples(survey, subject, reader, 0.4 * seconds)
    survey.keys = reader.batches
    survey.batch_size = loader.batch_size or statistics.mean(map(len, reader.batches or [[0]]))
    if not subject.is_stream and loader.batch_size:
        survey.batch_size = max(map(len, reader.batches))
    with contextlib.suppress(RuntimeError):  # A container that changes while it is read.
        survey.big_lists = contents.big_lists(dataset)
    yield survey
