"""Loads samples one at a time, as a worker would: first against the clock, then with a profiler."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean, median
from time import perf_counter, process_time
from typing import Any, NamedTuple

from feedline.batch.task import describe
from feedline.doctor import contents
from feedline.doctor.call_log import KINDS, Call, CallLog
from feedline.doctor.hot_lines import hottest_lines
from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.doctor.places import Place
from feedline.doctor.profilers import sample_stacks
from feedline.doctor.results import HotLine
from feedline.system import host, torch_private

_MOST_SAMPLES = 5000
_FEWEST_SAMPLES = 3
_WEIGHED_SAMPLES = 16
_KEPT_BATCHES = 256
_LENGTH_CALLS = 3
_END = object()


class SampleTime(NamedTuple):
    #: Without the time spent waiting for a core.
    seconds: float
    cpu_s: float
    key: str


@dataclass
class SampleProfile:
    """What single samples cost, and what the dataset does and holds."""

    #: The dataset's samples and the loader's batches in an epoch, where they are known.
    length: int | None
    batches: int | None
    batch_size: float = 1
    #: The first batches' keys.
    keys: list[list[Any]] = field(default_factory=list)
    times: list[SampleTime] = field(default_factory=list)
    #: The share of the timing that went into waiting for a core, which other programs had.
    crowded: float = 0
    sample_bytes: float = 0
    sample_pixels: float = 0
    #: The samples that the profiler saw, their calls, and the lines that make each kind of call.
    profiled: int = 0
    calls: list[Call] = field(default_factory=list)
    calling_lines: dict[str, list[HotLine]] = field(default_factory=dict)
    hot_lines: list[HotLine] = field(default_factory=list)
    exact_lines: bool = True
    #: A folder that every call of `__len__` listed, and where that method is.
    length_listing: tuple[str, str | None] | None = None
    big_lists: list[contents.BigList] = field(default_factory=list)

    @property
    def mean_s(self) -> float:
        return mean(time.seconds for time in self.times)

    @property
    def median_s(self) -> float:
        return median(time.seconds for time in self.times)

    @property
    def batch_s(self) -> float:
        return self.mean_s * self.batch_size

    @property
    def hottest_place(self) -> str | None:
        return self.hot_lines[0].place if self.hot_lines else None

    @property
    def blocked(self) -> float:
        """The share of the samples' time in which no code ran."""
        return 1 - mean(time.cpu_s for time in self.times) / self.mean_s if self.mean_s else 0


class _Reader:
    """Reads samples in the loader's order, epoch after epoch."""

    def __init__(self, spec: LoaderSpec, loader: Any) -> None:
        self._spec, self._dataset = spec, spec.dataset
        self._in_bulk = spec.batched and getattr(spec.dataset, "__getitems__", None)
        self.batches: list[list[Any]] = []
        self._keys = self._stream_positions() if spec.is_stream else self._sampler_keys(loader)

    def _sampler_keys(self, loader: Any) -> Iterator[Any]:
        for batch in itertools.cycle(torch_private.index_sampler(loader)):
            keys = list(batch) if self._spec.batched else [batch]
            if len(self.batches) < _KEPT_BATCHES:
                self.batches.append(keys)
            yield from keys

    def _stream_positions(self) -> Iterator[int]:
        # Each pass drops its first sample, which pays for opening the stream.
        while next(stream := iter(self._dataset), _END) is not _END:
            self._stream, self._ended = stream, False
            yield from itertools.takewhile(lambda _: not self._ended, itertools.count(1))

    def keys(self, seconds: float) -> Iterator[Any]:
        """The next keys, for so long. A few slow samples may take twice the time."""
        start = perf_counter()
        for count, key in enumerate(itertools.islice(self._keys, _MOST_SAMPLES), 1):
            yield key
            if perf_counter() - start > (1 if count >= _FEWEST_SAMPLES else 2) * seconds:
                return

    def read(self, key: Any) -> Any:
        """The sample, or `_END` after a stream's last."""
        if not self._spec.is_stream:
            return self._dataset.__getitems__([key]) if self._in_bulk else self._dataset[key]
        sample = next(self._stream, _END)
        self._ended = sample is _END
        return sample


def _time_samples(profile: SampleProfile, reader: _Reader, seconds: float) -> None:
    times, pixels = [], []
    sizes: list[int] = []
    began, runnable_before_s = perf_counter(), host.runnable_seconds()
    for key in reader.keys(seconds):
        runnable_s, cpu_s, start = host.runnable_seconds(), process_time(), perf_counter()
        sample = reader.read(key)
        wall_s, cpu_s = perf_counter() - start, process_time() - cpu_s
        cpu_s, runnable_s = min(cpu_s, wall_s), host.runnable_seconds() - runnable_s
        if sample is _END:
            continue
        times.append(SampleTime(max(cpu_s, wall_s - runnable_s), cpu_s, describe(key)))
        if len(sizes) < _WEIGHED_SAMPLES:
            sizes.append(contents.data_bytes(sample))
            pixels.append(sum(contents.picture_pixels(x) for _, x in contents.walk(sample)))
    if not times:
        raise ValueError("the loader has no samples, or too few to time")
    profile.times = times[1:] or times  # The first pays for imports and for opening files.
    profile.sample_bytes, profile.sample_pixels = mean(sizes), mean(pixels)
    profile.crowded = (host.runnable_seconds() - runnable_before_s) / (perf_counter() - began)


def _listing_in_len(dataset: Any, log: CallLog) -> tuple[str, str | None] | None:
    for log.sample in range(_LENGTH_CALLS):
        len(dataset)
    listings = [call for call in log.calls if call.kind == "listing"]
    log.calls, log.sample = [], None
    if len({call.sample for call in listings}) < _LENGTH_CALLS:
        return None
    code = getattr(dataset.__len__, "__code__", None)
    return listings[0].detail, code and str(Place(code.co_filename, code.co_firstlineno))


def _run_profiler(profile: SampleProfile, reader: _Reader, log: CallLog, seconds: float) -> None:
    def read_samples() -> None:
        for key in reader.keys(seconds):
            log.sample = profile.profiled
            profile.profiled += reader.read(key) is not _END
            log.sample = None

    stacks, profile.exact_lines = sample_stacks(read_samples)
    profile.hot_lines, profile.calls = hottest_lines(stacks, _Reader.read), log.calls
    for kind in {call.kind for call in log.calls}:
        profile.calling_lines[kind] = hottest_lines(stacks, _Reader.read, KINDS[kind])


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def profile_samples(spec: LoaderSpec, seconds: float) -> SampleProfile:
    """A job for a child process."""
    dataset, loader = spec.dataset, spec.build(Setting("torch", 0))
    profile = SampleProfile(length_of(dataset), length_of(loader))
    if spec.setting.workers:
        torch_private.set_worker_info(0, 1, 0, dataset)
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(0)
    reader = _Reader(spec, loader)
    _time_samples(profile, reader, 0.6 * seconds)
    log = CallLog()
    if profile.length is not None:
        profile.length_listing = _listing_in_len(dataset, log)
    _run_profiler(profile, reader, log, 0.4 * seconds)
    profile.keys, sizes = reader.batches, [len(keys) for keys in reader.batches]
    # A dataset may be shorter than one batch, and a batch sampler's batches may vary.
    profile.batch_size = (max if loader.batch_size else mean)(sizes or [loader.batch_size or 1])
    with contextlib.suppress(RuntimeError):  # A container that changes while it is read.
        profile.big_lists = contents.big_lists(dataset)
    return profile
