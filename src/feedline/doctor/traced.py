"""A loader of either library that tells when its workers were at work."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.doctor.stopwatch import SPANS_KEPT
from feedline.stats import TRAINER, Span
from feedline.workers.local import inherited_files


class _Stamper:
    """In torch's workers: sends each batch with the span since the worker's last one."""

    def __init__(self, spec: LoaderSpec) -> None:
        self._collate_fn = spec.common.get("collate_fn") or default_collate
        self._init_fn = spec.common.get("worker_init_fn")
        # Forked workers would otherwise move the positions of the user's open files.
        forks = spec.context.get_start_method() == "fork"
        self._files = inherited_files.note_open_files() if forks else []

    def start(self, worker: int) -> None:
        inherited_files.reopen(self._files)
        if self._init_fn is not None:
            self._init_fn(worker)
        self._span = Span(worker, 0, perf_counter())

    def collate(self, samples: Any) -> Any:
        batch = self._collate_fn(samples)
        self._span = Span(self._span.worker, self._span.end, perf_counter())
        return batch, self._span


class TracedLoader:
    """Wraps a new loader with this setting. Ours keeps spans itself, and torch's is stamped."""

    def __init__(self, spec: LoaderSpec, setting: Setting, **changes: Any) -> None:
        self._ours = setting.library == "feedline"
        self._stamped = not self._ours and setting.workers != 0
        if self._stamped:
            stamper = _Stamper(spec)
            changes |= {"collate_fn": stamper.collate, "worker_init_fn": stamper.start}
        self._loader = spec.build(setting, **changes)
        self._tuned = setting.workers == "auto"
        self._spans: list[Span] = []
        #: Held, so that the workers' memory can still be read after the loop has stopped.
        self._epoch: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        self.abandon_epoch()
        self._epoch = self._unstamped() if self._stamped else iter(self._loader)
        return self._epoch

    def abandon_epoch(self) -> None:
        self._epoch = None

    def _unstamped(self) -> Iterator[Any]:
        # torch asks for a batch when it delivers the one that is this many places before it.
        asked = [perf_counter()] * (self._loader.num_workers * self._loader.prefetch_factor)
        for number, (batch, (worker, free_at, end)) in enumerate(self._loader):
            if len(self._spans) < SPANS_KEPT:
                self._spans.append(Span(worker, min(max(free_at, asked[number]), end), end))
                asked.append(perf_counter())
            yield batch

    @property
    def tasks(self) -> list[Span]:
        spans = self._loader.stats.spans if self._ours else self._spans
        return [span for span in spans if span.worker != TRAINER]

    @property
    def workers(self) -> int:
        """For "auto", the number that the tuner has come to."""
        return int(self._loader.stats.workers if self._tuned else self._loader.num_workers)

    def close(self) -> None:
        self.abandon_epoch()
        if self._ours:
            self._loader.close()
        self._loader = None  # torch stops persistent workers when their loader is dropped.
