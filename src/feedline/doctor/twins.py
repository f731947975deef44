"""Gives two real workers the same job, to see whether they do the same thing."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import multiprocessing
import pickle
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from feedline.batch.fingerprint import COMPARED_SAMPLES, same_samples
from feedline.doctor import contents, lab
from feedline.doctor.subject import Setting, Subject
from feedline.randomness.generators import Handle, find_generators, global_handles, handles_of

_GLOBAL_NAMES = ("torch's global generator", "NumPy's global generator", "the random module")
_MOST_KEYS = 32
_STATES_COMPARED = 16


@dataclass(frozen=True)
class Twins:
    #: Generators that draw the same numbers in both workers.
    repeated_generators: tuple[str, ...] = ()
    repeated_stream: bool = False


class _Seen(NamedTuple):
    worker: int
    sample: int | None
    states: dict[str, int]


class _Probe:
    """Takes the place of `collate_fn`, and reports on the worker after each sample."""

    def __init__(self, collate_fn: Any, is_stream: bool) -> None:
        self._collate_fn, self._is_stream = collate_fn, is_stream
        self._generators: dict[str, Handle] = {}
        self._calls = 0

    def _find(self, dataset: Any) -> None:
        paths = {id(value): path for path, value in contents.attributes(dataset, "dataset")}
        named = dict(zip(_GLOBAL_NAMES, global_handles(), strict=True))
        for number, found in enumerate(find_generators(dataset, self._collate_fn), 1):
            for stream in handles_of([found]):
                named[paths.get(id(found), f"a {type(found).__name__} (no. {number})")] = stream
        self._generators = named

    def __call__(self, batch: Any) -> _Seen:
        info = get_worker_info()
        assert info is not None
        if not self._calls:  # Only now, since the first sample may have made some.
            self._find(info.dataset)
        self._calls += 1
        mark = None
        if self._is_stream:
            with contextlib.suppress(Exception):  # Samples need not be picklable.
                mark = contents.fingerprint(batch)
        elif self._collate_fn is not None:
            with contextlib.suppress(Exception):  # It may need a whole batch.
                self._collate_fn(batch)
        generators = {} if self._is_stream and self._calls > _STATES_COMPARED else self._generators
        states = {name: zlib.crc32(pickle.dumps(one.get())) for name, one in generators.items()}
        return _Seen(info.id, mark, states)


def _drawn_alike(first: list[_Seen], second: list[_Seen], is_stream: bool) -> tuple[str, ...]:
    found = []
    for name in first[0].states:
        ours, theirs = ([s.states.get(name) for s in seen if s.states] for seen in (first, second))
        # A map dataset's first key comes again last. The same state then means seeding by index.
        moved = len(set(ours)) > 1 and (is_stream or ours[0] != ours[-1])
        if moved and len(theirs) > 1 and all(a == b for a, b in zip(ours, theirs, strict=False)):
            found.append(name)
    return tuple(found)


def compare_workers(
    subject: Subject, keys: list[list[Any]], sample_s: float, seconds: float
) -> Generator[Twins, None, None]:
    batching: dict[str, Any] = {"batch_size": 1 if subject.batched else None}
    if not subject.is_stream:
        count = max(2, min(_MOST_KEYS, int(seconds / 2 / max(sample_s, 1e-9))))
        chosen = list(itertools.islice(itertools.chain.from_iterable(keys), count))
        batching["sampler"] = [key for key in (*chosen, chosen[0]) for _ in range(2)]
    loader = dataclasses.replace(subject, batching=batching).loader(
        Setting("torch", 2),
        collate_fn=_Probe(subject.common.get("collate_fn"), subject.is_stream),
        in_order=True,
        multiprocessing_context=multiprocessing.get_context(lab.START_METHOD),
    )
    seen: tuple[list[_Seen], list[_Seen]] = ([], [])
    deadline, complete = None, True
    for report in loader:
        seen[report.worker].append(report)
        deadline = deadline or perf_counter() + seconds
        enough = min(map(len, seen)) >= COMPARED_SAMPLES or perf_counter() > deadline
        if subject.is_stream and enough:
            complete = False
            break
    if not all(seen):
        yield Twins()
        return
    first, second = ([s.sample for s in one if s.sample is not None] for one in seen)
    repeated = subject.is_stream and bool(first) and same_samples(first, second, complete)
    yield Twins(_drawn_alike(*seen, subject.is_stream), repeated)
