"""Runs contenders side by side: check that they agree, alternate them, compare medians."""

from __future__ import annotations

import gc
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

DATA = Path(os.environ.get("FEEDLINE_BENCH_DATA", Path(__file__).parent / "data"))


def generated(name: str, generate: Callable[[Path], object]) -> Path:
    """A folder of input data, filled by `generate` the first time that it is needed."""
    folder = DATA / name
    if not folder.exists():
        partial = DATA / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        generate(partial)
        partial.rename(folder)
    return folder


@dataclass
class Target:
    """Our contender `ours` should be `ratio` times as good as the best of `peers`."""

    ours: str
    ratio: float
    #: Prefixes of contenders' names. By default, all that do not start with "feedline".
    peers: tuple[str, ...] = ()


@dataclass
class Race:
    """Contenders on one input. Each is a function that builds a loader, or any iterable."""

    contenders: dict[str, Callable[[], Any]]
    targets: list[Target]
    #: Takes a contender's loader and returns one figure. `throughput(...)` is the usual one.
    measure: Callable[[Any], float]
    #: Takes a contender's loader and returns what all contenders must agree on.
    evidence: Callable[[Any], Any]
    unit: str = "samples/s"
    higher_is_better: bool = True
    #: Keywords of `torch.testing.assert_close` for comparing evidence. Exact by default.
    tolerance: dict[str, float] = field(default_factory=lambda: {"rtol": 0, "atol": 0})
    #: Whether a loader is built once and measured in every round, as persistent workers need.
    reuse: bool = True


def throughput(samples: int, epochs: int = 1) -> Callable[[Iterable[Any]], float]:
    """Samples a second over whole epochs of `samples` each, from `iter()` to the end."""

    def measure(loader: Iterable[Any]) -> float:
        start = time.perf_counter()
        for _ in range(epochs):
            for _batch in loader:
                pass
        return samples * epochs / (time.perf_counter() - start)

    return measure


def _columns(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, (list, tuple)):
        return [column for item in batch for column in _columns(item)]
    return [batch]


def epoch_contents(loader: Iterable[Any]) -> Any:
    """Evidence that ignores the order: each tensor field's dtype, row count and sum."""
    totals: dict[str, torch.Tensor] = {}
    for batch in loader:
        for number, column in enumerate(_columns(batch)):
            if isinstance(column, torch.Tensor):
                # Integers, so that the order of addition cannot matter.
                total = (column * 1024 if column.is_floating_point() else column).long().sum()
                name = f"{number}: {column.dtype}"
                totals[name] = totals.get(name, 0) + torch.stack([torch.tensor(len(column)), total])
    return totals


def _close(loader: Any) -> None:
    getattr(loader, "close", lambda: None)()


def run(race: Race, rounds: int) -> dict[str, float]:
    """Each contender's median. The check comes first, and warms caches and persistent workers."""
    loaders = {}
    expected = None
    for number, (name, build) in enumerate(race.contenders.items()):
        loader = build()
        torch.manual_seed(0)
        evidence = race.evidence(loader)
        if number == 0:
            expected = evidence
        torch.testing.assert_close(
            evidence,
            expected,
            msg=lambda text, name=name: f"{name} differs: {text}",
            **race.tolerance,
        )
        if race.reuse:
            loaders[name] = loader
        else:
            _close(loader)
        del loader
    figures: dict[str, list[float]] = {name: [] for name in race.contenders}
    for _ in range(rounds):
        for name, build in race.contenders.items():
            loader = loaders[name] if race.reuse else build()
            gc.collect()
            figures[name].append(race.measure(loader))
            if not race.reuse:
                _close(loader)
            del loader
    for loader in loaders.values():
        _close(loader)
    return {name: statistics.median(values) for name, values in figures.items()}


def compare(race: Race, medians: dict[str, float], target: Target) -> tuple[str, float]:
    """The best peer, and how many times better than it our contender is."""
    peers = [
        name
        for name in medians
        if name != target.ours
        and (name.startswith(target.peers) if target.peers else not name.startswith("feedline"))
    ]
    best = (max if race.higher_is_better else min)(peers, key=medians.__getitem__)
    ratio = medians[target.ours] / medians[best]
    return best, ratio if race.higher_is_better else 1 / ratio
