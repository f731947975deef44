"""A loader of either library that tells when its workers were at work."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from feedline.doctor.subject import Setting, Subject
from feedline.stats import TRAINER, Span
from feedline.workers.local import inherited_files

_SPANS_KEPT = 4096


class _Stamper:
    """In torch's workers: sends each batch with the times of its end and of the one before."""

    def __init__(self, subject: Subject) -> None:
        self._collate_fn = subject.common.get("collate_fn") or default_collate
        self._init_fn = subject.common.get("worker_init_fn")
        forks = subject.for_workers["multiprocessing_context"].get_start_method() == "fork"
        # Else the workers would move the positions of the user's open files.
        self._files = inherited_files.note_open_files() if forks else []
        self._free_at = 0.0

    def start(self, worker: int) -> None:
        inherited_files.reopen(self._files)
        if self._init_fn is not None:
            self._init_fn(worker)
        self._free_at = perf_counter()

    def collate(self, samples: Any) -> Any:
        batch, info = self._collate_fn(samples), get_worker_info()
        assert info is not None
        free_at, self._free_at = self._free_at, perf_counter()
        return batch, info.id, free_at, self._free_at


class Traced:
    def __init__(self, subject: Subject, setting: Setting, **changes: Any) -> None:
        self._stamped = setting.library == "torch" and setting.workers != 0
        if self._stamped:
            stamper = _Stamper(subject)
            changes |= {"collate_fn": stamper.collate, "worker_init_fn": stamper.start}
        self.loader = subject.loader(setting, **changes)
        self._ours = setting.library == "feedline"
        self._spans: list[Span] = []
        #: Held, so that the workers can still be weighed after the loop has stopped.
        self._epoch: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        self.abandon()
        self._epoch = self._unstamped() if self._stamped else iter(self.loader)
        return self._epoch

    def abandon(self) -> None:
        self._epoch = iter(())

    def _unstamped(self) -> Iterator[Any]:
        # torch asks for a batch when it delivers the one that is this many places before it.
        due = [perf_counter()] * (self.loader.num_workers * self.loader.prefetch_factor)
        for number, (batch, worker, free_at, end) in enumerate(self.loader):
            if len(self._spans) < _SPANS_KEPT:
                self._spans.append(Span(worker, min(max(free_at, due[number]), end), end))
                due.append(perf_counter())
            yield batch
            del batch

    @property
    def tasks(self) -> list[Span]:
        spans = self.loader.stats.spans if self._ours else self._spans
        return [span for span in spans if span.worker != TRAINER]

    @property
    def workers(self) -> int:
        """For "auto", the number that the tuner has come to."""
        return int(self.loader.stats.workers if self._ours else self.loader.num_workers)

    def close(self) -> None:
        self.abandon()
        if self._ours:
            self.loader.close()
        self.loader = None  # torch stops persistent workers when their loader is dropped.
