"""Gives two real workers the same keys, to see whether they repeat each other's data."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feedline.batch.fingerprint import COMPARED_SAMPLES, fingerprint, same_samples
from feedline.doctor import child, contents
from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.randomness.generators import Handle, find_generators, global_handles, handles_of

_GLOBAL_NAMES = ("torch's global generator", "NumPy's global generator", "the random module")
_MOST_KEYS = 32
# Fewer samples from each replica of a stream could be alike by chance.
_FEWEST_STREAM_SAMPLES = 8


@dataclass(frozen=True)
class Repeats:
    """What the workers of one library's loader repeat."""

    #: The names of the generators that draw the same numbers in every worker.
    generators: tuple[str, ...] = ()
    #: Whether every worker yields the same samples of a stream.
    stream: bool = False


class _Snapshot(NamedTuple):
    """The fingerprints of one sample, and of the worker's generators after it."""

    pid: int
    sample: int
    states: dict[str, int]


class _Probe:
    """Takes the place of `collate_fn`, and returns a snapshot for each sample."""

    def __init__(self, spec: LoaderSpec) -> None:
        self._dataset, self._collate_fn = spec.dataset, spec.common.get("collate_fn")
        self._generators: dict[str, Handle] = {}
        self._calls = 0

    def _find_generators(self) -> None:
        paths = {id(x): f"dataset{path}" for path, x in contents.held_by(self._dataset)}
        self._generators = dict(zip(_GLOBAL_NAMES, global_handles(), strict=False))
        for number, found in enumerate(find_generators(self._dataset, self._collate_fn), 1):
            name = paths.get(id(found), f"a {type(found).__name__} (no. {number})")
            self._generators.update((name, handle) for handle in handles_of([found]))

    def __call__(self, batch: Any) -> _Snapshot:
        if not self._calls:  # Only now, since the first sample may have made some.
            self._find_generators()
        self._calls += 1
        sample = fingerprint(batch)
        if self._collate_fn is not None:
            with contextlib.suppress(Exception):  # It may need a whole batch.
                self._collate_fn(batch)
        generators = self._generators if self._calls <= _MOST_KEYS + 1 else {}
        states = {name: fingerprint(handle.get()) for name, handle in generators.items()}
        return _Snapshot(os.getpid(), sample, states)


def _drawn_alike(name: str, workers: list[list[_Snapshot]], is_stream: bool) -> bool:
    first, second = ([s.states.get(name) for s in one if s.states] for one in workers)
    # A map dataset's first key comes again last. The same state then means seeding by index.
    advanced = len(set(first)) > 1 and (is_stream or first[0] != first[-1])
    return advanced and len(second) > 1 and first[: len(second)] == second[: len(first)]


def find_repeats(spec: LoaderSpec, library: str, keys: list[list[Any]], samples: int) -> Repeats:
    """A job for a child process. Each worker loads about so many `samples`."""
    batching: dict[str, Any] = {"batch_size": 1 if spec.batched else None}
    if not spec.is_stream:
        chosen = list(itertools.chain.from_iterable(keys))[: min(max(samples, 2), _MOST_KEYS)]
        batching["sampler"] = [key for key in (*chosen, chosen[0]) for _ in range(2)]
    context = multiprocessing.get_context(child.START_METHOD)
    loader = replace(spec, batching=batching, context=context, persistent=False).build(
        Setting(library, 2), collate_fn=_Probe(spec), in_order=True
    )
    most = 2 * min(max(samples, _FEWEST_STREAM_SAMPLES), COMPARED_SAMPLES)
    snapshots = list(itertools.islice(loader, most if spec.is_stream else None))
    by_worker = defaultdict(list)
    for snapshot in snapshots:
        by_worker[snapshot.pid].append(snapshot)
    if len(workers := list(by_worker.values())) != 2:
        return Repeats()
    first, second = ([snapshot.sample for snapshot in one] for one in workers)
    return Repeats(
        tuple(name for name in snapshots[0].states if _drawn_alike(name, workers, spec.is_stream)),
        spec.is_stream and same_samples(first, second, complete=len(snapshots) < most),
    )
