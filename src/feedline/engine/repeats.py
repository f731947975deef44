"""Tells whether a stream's replicas repeat each other, as they do when nothing splits it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from feedline.batch.fingerprint import COMPARED_SAMPLES, same_samples
from feedline.plan.stream_order import End, ReplicaStatus
from feedline.randomness.search import Search
from feedline.system import objects

#: The verdicts. None means that the replicas differ, or may.
UNDECIDED, BY_SAMPLES, BY_LENGTH = "undecided", "samples", "length"
_CONVINCING_SAMPLES = 32
# Each replica's batches are held until the verdict.
_MOST_HELD_BYTES = 128 << 20

Answers = Sequence[tuple[Any, ReplicaStatus | None]]


class RepeatCheck:
    """One for each epoch. It looks at the first two replicas.

    Without `drops_repeats` it only warns. `length` is the stream's, or 0 if it has none or if
    something may have split it unseen. `log_once` says a thing once for the loader.
    """

    def __init__(
        self, drops_repeats: bool, length: Callable[[], int], log_once: Callable[..., None]
    ) -> None:
        self.drops_repeats, self._length, self._log_once = drops_repeats, length, log_once
        self._delivered: tuple[list[int], list[int]] = ([], [])

    @property
    def length(self) -> int:
        return self._length()

    def verdict(self, first: Answers, second: Answers, batch_bytes: float) -> str | None:
        """From the answers so far, before any has been delivered."""
        if any(status is None or status.may_split for _, status in (*first, *second)):
            return None
        if not (first and second):
            return UNDECIDED
        verdict = _compare(first, second, batch_bytes)
        if verdict != BY_SAMPLES and self.length:
            verdict = BY_LENGTH
        if verdict in (BY_SAMPLES, BY_LENGTH):
            self._log_once(
                "nothing splits the stream among the workers, so only one worker's samples are "
                "delivered. To use all, take a share by get_worker_info() in __iter__. "
                "keep_repeats=True delivers every worker's, as torch does."
            )
        return verdict

    def watch(self, replica: int, fingerprints: Sequence[int], complete: bool = False) -> None:
        """Warn of repeats that are being delivered."""
        if replica < 2 and (fingerprints or complete):
            self._delivered[replica].extend(fingerprints)
            if all(self._delivered) and same_samples(*self._delivered, complete):
                self._log_once(
                    "Every worker yields the same samples, so each epoch repeats them once per "
                    "worker. Let the dataset's __iter__ take a share by "
                    "torch.utils.data.get_worker_info(), or use num_workers=1.",
                    warnings.warn,
                )

    def end(self) -> None:
        self.watch(0, (), complete=True)


def length_if_unsplit(stream: Any, worker_init_fn: Any) -> int:
    """A stream's length, or 0 if the `worker_init_fn` may have split it.

    It may if it can get at the stream, or if it or a function that it calls assigns anything.
    """
    search = Search(worker_init_fn)
    if any(holder is stream for holder, _ in search.holders):
        return 0
    for function in (*objects.functions_of(worker_init_fn)[:1], *search.functions):
        steps = objects.instructions(function.__code__)
        stores = (s.opname.startswith("STORE_") and "FAST" not in s.opname for s in steps)
        if any(stores) or "dataset" in function.__code__.co_names:
            return 0
    try:
        return len(stream)
    except (TypeError, NotImplementedError):
        return 0


def _compare(first: Answers, second: Answers, batch_bytes: float) -> str | None:
    """Only the first samples count that suffice, so that timing cannot change the verdict."""
    prints: tuple[list[int], list[int]] = ([], [])
    drew = False
    for held, pair in enumerate(zip(first, second, strict=False), 1):
        for some, (_, status) in zip(prints, pair, strict=True):
            assert status is not None
            some += status.fingerprints
            drew = drew or status.drew
        ends = [outcome is End for outcome, _ in pair]
        is_alike = prints[0] == prints[1] and (len(set(prints[0])) > 1 or not drew)
        if is_alike and (all(ends) or len(prints[0]) >= _CONVINCING_SAMPLES):
            return BY_SAMPLES if prints[0] else None
        # Replicas that draw may have shuffled the same samples.
        if prints[0] != prints[1] and not drew:
            return None
        is_full = held * batch_bytes > _MOST_HELD_BYTES or held >= COMPARED_SAMPLES
        if any(ends) or is_full or len(prints[0]) >= COMPARED_SAMPLES:
            return BY_SAMPLES if same_samples(*prints, all(ends)) else None
    return UNDECIDED
