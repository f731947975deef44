"""The generators under which a sampler or a stream runs, so that a resumed epoch can repeat it."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from feedline.randomness.generators import (
    Generators,
    Handle,
    global_handles,
    states_from_text,
    states_to_text,
)

T = TypeVar("T")

#: The position of the call to `iter`, which comes before that of the first item.
BEGINNING = -1
# Each record is several kilobytes of every checkpoint.
_MOST_RECORDS = 1024
# After so many reads, only generators that were drawn from are still watched.
_CLOSELY_WATCHED_READS = 32


class Draws:
    """The random state under which a sampler or stream is read. This base class does nothing."""

    #: Whether `around` has nothing to do, and need not be called.
    is_idle = True

    def around(self, position: int, function: Callable[[], T]) -> T:
        """Call a function that reads the iterable from this position on."""
        return function()

    def under(self, function: Callable[[], T]) -> T:
        """Call a function that must see the iterable's generators, but does not read it."""
        return function()

    def at_once(self, function: Callable[[], T]) -> T:
        """Call a function that reads several times, and that nothing else interrupts."""
        return function()

    @property
    def drew(self) -> bool:
        return False

    def states(self) -> Any:
        """Those that the next read would find, for `go_to`."""

    def go_to(self, states: Any) -> None:
        """Skip to the states of a later position, or with None to those of the first read."""

    def rewind(self) -> None:
        """Prepare to replay the epoch from its beginning."""

    def next_record(self, position: int) -> int:
        """How far a replay may read in one call."""
        return sys.maxsize

    def forget(self) -> None:
        """The epoch starts again, since its replay failed."""
        self.rewind()

    def saved(self) -> dict[str, Any]:
        """For a checkpoint. The same object comes back for as long as nothing has changed."""
        return _NOTHING


_NOTHING: dict[str, Any] = {}


def swapped(generators: Generators, states: list[Any], function: Callable[[], T]) -> T:
    """Call a function with the generators in these states, which it advances in their place."""
    if not states:
        return function()

    def call() -> T:
        generators.restore(states)
        try:
            return function()
        finally:
            states[:] = generators.save()

    return generators.preserving(call)


class SeededDraws(Draws):
    """The generators start from seeds. With `swaps`, the process's own states stay as they are."""

    def __init__(self, handles: list[Handle], seeds: list[int], swaps: bool = True) -> None:
        self._generators, self._swaps = Generators(handles), swaps

        def seeded() -> Any:
            for handle, seed in zip(handles, seeds, strict=True):
                handle.seed(seed)
            return self._generators.save(), self._generators.fingerprint()

        self._first, self._unmoved = self._generators.preserving(seeded) if swaps else seeded()
        self._states, self._drew, self.is_idle = list(self._first), False, False

    def around(self, position: int, function: Callable[[], T]) -> T:
        return self.under(function)

    def under(self, function: Callable[[], T]) -> T:
        if not self._swaps:
            return function()
        self._swaps = False  # Calls within this one find the states in place.
        try:
            return swapped(self._generators, self._states, function)
        finally:
            self._swaps = True

    at_once = under

    @property
    def drew(self) -> bool:
        self._drew = self._drew or self.under(self._generators.fingerprint) != self._unmoved
        return self._drew

    def states(self) -> Any:
        return self.under(self._generators.save)

    def go_to(self, states: Any) -> None:
        if states is not None:
            self.under(lambda: self._generators.restore(states))

    def rewind(self) -> None:
        self.go_to(self._first)


def checksums_of_globals() -> list[int]:
    fingerprints = (handle.fingerprint() for handle in global_handles())
    return [
        zlib.crc32(fingerprint) if type(fingerprint) is bytes else hash(fingerprint[1])
        for fingerprint in fingerprints
    ]


class RecordedDraws(Draws):
    """Matching mode: the iterable draws from the real generators, which the model may share.

    Their states are recorded at `iter`, at the first read, and at each later read that draws
    after something else has. A replay runs on copies of the `shared` ones, set to those records.
    """

    def __init__(self, shared: list[Handle], own: list[Handle], saved: Mapping[str, Any]) -> None:
        self._shared, self._all = shared, Generators(shared + own)
        first = states_from_text(saved["draws"]) if "draws" in saved else ()
        self._texts: dict[int, str] = dict(saved.get("later_draws", ()))
        self._records = {at: states for at, states in enumerate(first, BEGINNING) if states}
        self._records |= {at: states_from_text(text) for at, text in self._texts.items()}
        if any(len(states) > len(self._all.handles) for states in self._records.values()):
            raise ValueError("the state is for a sampler with more generators of its own")
        self._replays_until = saved.get("read_ahead_to", 0)
        #: By generator, its fingerprint after our last read. Another shows that others have drawn.
        self._left: dict[int, Any] = {}
        #: The generators that the iterable has drawn from.
        self._moved = {
            n for at in self._texts for n, s in enumerate(self._records[at]) if s is not None
        }
        self._reads, self._saved = 0, dict[str, Any]()
        # `_shares` are the global generators that a resumed epoch uses, and not copies of them:
        # those that the user has restored, and those that the model draws from anyway.
        pairs = zip(
            saved.get("checksums", ()), checksums_of_globals() if saved else (), strict=False
        )
        self._shares = self._moved | {n for n, (then, now) in enumerate(pairs) if then == now}
        self._shares -= set(saved.get("on_copies", ()))
        self._shares |= set() if self._records else set(range(len(shared)))
        self._is_replaying = False
        self.rewind()

    @property
    def _on_copies(self) -> list[int]:
        return [n for n in range(len(self._shared)) if n not in self._shares]

    def _copy(self, handles: list[Handle], states: list[Any] | None = None) -> None:
        self._copied = Generators(handles)
        self._states = self._copied.save() if states is None else states

    def around(self, position: int, function: Callable[[], T]) -> T:
        if self._is_replaying and position >= max(self._replays_until, 1):
            self._is_replaying = False
            self._left = dict(enumerate(self.under(self._all.fingerprint)))
            kept = self._on_copies
            self._copy([self._shared[n] for n in kept], [self._states[n] for n in kept])

        def call() -> T:
            if not self._is_replaying:
                return self._recording(position, function)
            self._all.restore(self._records.get(position, ()))
            before, result = self._all.fingerprint(), function()
            after = zip(before, self._all.fingerprint(), strict=True)
            self._moved.update(n for n, (then, now) in enumerate(after) if then != now)
            return result

        result = self.under(call)
        self.is_idle = self._reads > _CLOSELY_WATCHED_READS and not (self._moved or self._states)
        return result

    def under(self, function: Callable[[], T]) -> T:
        return swapped(self._copied, self._states, function)

    def _recording(self, position: int, function: Callable[[], T]) -> T:
        handles = self._all.handles
        self._reads += 1
        closely = range(len(self._shared) if self._reads <= _CLOSELY_WATCHED_READS else 0)
        watched = range(len(handles)) if position <= 0 else self._moved.union(closely)
        before = {n: handles[n].fingerprint() for n in watched}
        if position <= 0:
            self._records[position], self._left, self._saved = self._all.save(), before.copy(), {}
        disturbed = {n: handles[n].get() for n in watched if before[n] != self._left.get(n)}
        result = function()
        after = {
            n: fingerprint
            for n in watched
            if (fingerprint := handles[n].fingerprint()) != before[n]
        }
        self._left |= after
        self._moved.update(after)
        if after.keys() & disturbed.keys() and len(self._texts) < _MOST_RECORDS:
            record = [disturbed.get(n) if n in after else None for n in range(max(after) + 1)]
            self._records[position], self._texts[position] = record, states_to_text(record)
            self._saved = {}
        return result

    @property
    def drew(self) -> bool:
        return bool(self._moved)

    def states(self) -> Any:
        return self.under(self._all.save)

    def go_to(self, states: Any) -> None:
        states = self._records.get(0, ()) if states is None else states
        self.under(lambda: self._all.restore(states))

    def rewind(self) -> None:
        self._is_replaying, self.is_idle = bool(self._records), False
        self._copy(self._shared if self._records else [])

    def next_record(self, position: int) -> int:
        return min((at for at in self._texts if at > position), default=sys.maxsize)

    def forget(self) -> None:
        self._records, self._texts, self._saved = {}, {}, {}
        self._shares, self._replays_until = set(range(len(self._shared))), 0
        self.rewind()

    def saved(self) -> dict[str, Any]:
        if not self._saved and self._records:
            first = [self._records.get(BEGINNING), self._records.get(0)]
            self._saved = {"draws": states_to_text(first)}
            self._saved["later_draws"] = list(map(list, self._texts.items()))
            self._saved |= {"on_copies": self._on_copies, "read_ahead_to": self._replays_until}
            self._saved = {name: value for name, value in self._saved.items() if value}
        return self._saved
