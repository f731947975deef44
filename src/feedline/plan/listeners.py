"""Calls `set_epoch` on samplers and datasets, until the user does.

The user's call shows in the attributes that the method sets. From then on the object is theirs,
for every loader. Nothing of the user's is patched.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.plan.epoch_attributes import EpochAttributes
from feedline.randomness.draws import swapped
from feedline.randomness.generators import (
    Generators,
    find_generators,
    global_handles,
    handles_of,
    mix,
    salted,
    states_from_text,
    states_to_text,
)

_SALT = -1


class Call(NamedTuple):
    """One call to `set_epoch`, as a copy of the object can repeat it."""

    #: None for a call of the user's whose number or draws are not known.
    epoch: int | None
    #: One for each global generator, to seed it from.
    keys: Sequence[int] = ()
    #: The fingerprints of the object's sequences before and after.
    sequences: Sequence[tuple[int | None, int | None]] = ()

    def make(self, target: Any) -> None:
        """The call draws from the keys, and leaves the process's global generators alone."""
        handles = global_handles() if self.keys else []

        def call() -> None:
            for handle, key in zip(handles, self.keys, strict=True):
                handle.seed(salted(mix(key, self.epoch or 0, _SALT), handle.salt))
            target.set_epoch(self.epoch)

        Generators(handles).preserving(call)


class History:
    """What is known of one object's `set_epoch`. All loaders share it."""

    def __init__(
        self, is_theirs: bool, readings: list[Any], marks: list[Any], sequences: list[Any]
    ) -> None:
        #: Whether the user calls it.
        self.is_theirs = is_theirs
        #: The object's readings as we last saw them, and just after our last call.
        self.seen, self.marks, self.after_call = readings, marks, list[Any]()
        #: All calls, and how many of them were for epochs that have counted.
        self.calls: list[Call] = []
        self.counted = 0
        #: How many epochs it has been in since the user's last call, and whether we have said so.
        self.epochs_without_call, self.has_warned = 0, False
        #: The states of its own generators before the first call.
        self.generators: str | None = None
        #: Its sequences as they were at first, which shows those that calls change.
        self.first_sequences = sequences
        #: The epoch that it was last called for, with that epoch's number of samples.
        self.holder: tuple[weakref.ref[Any], int] | None = None


#: By the object's id.
_histories: dict[int, History] = {}


class Listener:
    """An object that has `set_epoch`."""

    def __init__(self, target: Any, history: History | None = None) -> None:
        self.target, self.attributes = target, EpochAttributes(target)
        if (history := history or _histories.get(id(target))) is None:
            shown = self.attributes
            history = History(
                shown.has_been_set(), shown.readings(), shown.mark(), shown.sequences()
            )
            with contextlib.suppress(TypeError):  # It allows no weak references.
                weakref.finalize(target, _histories.pop, id(target), None)
                _histories[id(target)] = history
        self.history = history

    def notice_user(self) -> bool:
        """Returns whether the user has called it since we last looked."""
        history, attributes = self.history, self.attributes
        readings = attributes.readings()
        if readings == history.seen and attributes.has_marks(history.marks):
            return False
        called = len(readings) == len(history.seen)  # Else it has got other parts.
        self.accept()
        if called:
            history.is_theirs, history.epochs_without_call = True, 0
            history.calls.append(Call(attributes.number() if attributes.is_plain else None))
        return called

    def accept(self) -> None:
        """Whatever has changed in the object, it was no call by the user."""
        self.history.seen, self.history.marks = self.attributes.readings(), self.attributes.mark()

    def call(self, epoch: int, keys: Sequence[int]) -> None:
        """Unless that was the last call. A second one might shuffle again."""
        history, attributes = self.history, self.attributes
        if history.calls and history.calls[-1].epoch == epoch:
            same = history.after_call == attributes.readings()
            if same or not (attributes.is_plain or attributes.number() != epoch):
                return
        if attributes.is_plain:
            call = Call(epoch)
            call.make(self.target)
        else:
            history.generators = history.generators or states_to_text(self._own().save())
            before, call = attributes.sequences(), Call(epoch, keys)
            call.make(self.target)
            call = call._replace(sequences=list(zip(before, attributes.sequences(), strict=False)))
        history.calls.append(call)
        self.accept()
        history.after_call = history.seen

    def _own(self) -> Generators:
        return Generators(handles_of(find_generators(self.target)))

    def changed_sequences(self) -> list[int | None]:
        """The fingerprints of the sequences that calls have changed, such as a shuffled list."""
        pairs = zip(self.attributes.sequences(), self.history.first_sequences, strict=False)
        return [now if now != first else None for now, first in pairs]

    def saved(self, count: int) -> dict[str, Any]:
        """The first `count` calls, as spans `[first, last, keys]`, if one may build on another."""
        history, spans = self.history, list[Any]()
        if self.attributes.is_plain or history.is_theirs or not count:
            return {}
        for epoch, keys, _ in history.calls[:count]:
            if spans and spans[-1][1:] == [(epoch or 0) - 1, list(keys)]:
                spans[-1][1] = epoch
            else:
                spans.append([epoch, epoch, list(keys)])
        return {"calls": spans, "generators": history.generators}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Make the saved calls that this object has not had."""
        spans, history = saved.get("calls", ()), self.history
        calls = [(n, list(keys)) for first, last, keys in spans for n in range(first, last + 1)]
        self.notice_user()
        if calls and not history.is_theirs:
            made = [(epoch, list(keys)) for epoch, keys, _ in history.calls]
            if not made or made != calls[: len(made)]:
                made, history.calls, history.generators = [], [], saved["generators"]
                self._own().restore(states_from_text(saved["generators"]))
            for epoch, keys in calls[len(made) :]:
                self.call(epoch, keys)
            history.counted = len(history.calls)
        if saved.get("epoch") is not None and saved["epoch"] != self.attributes.number():
            self.target.set_epoch(saved["epoch"])  # The user's own number.
            self.notice_user()


class Follower:
    """Repeats the trainer's calls on a kept worker's copy of the dataset. It travels with that."""

    def __init__(self, listeners: list[Listener]) -> None:
        self._listeners = listeners
        self.begin()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_listeners": []}

    @property
    def has_listeners(self) -> bool:
        return bool(self._targets)

    def begin(self) -> None:
        """In the trainer, as the workers get their copies."""
        listeners = self._listeners
        self._targets = [listener.target for listener in listeners]
        self._last_calls = [listener.history.calls[-1:] for listener in listeners]
        self._counts = [len(listener.history.calls) for listener in listeners]
        self._calls: list[tuple[int, Call]] = []
        self._generators = [
            [] if listener.attributes.is_plain else find_generators(listener.target)
            for listener in listeners
        ]
        # Samples draw from these too, so the calls go on from states of their own.
        self._states = [Generators(handles_of(some)).save() for some in self._generators]
        self._made = 0

    def calls(self) -> tuple[tuple[int, Call], ...] | None:
        """In the trainer: all since `begin`, or None if a copy cannot repeat one of them."""
        for number, listener in enumerate(self._listeners):
            self._calls += [(number, c) for c in listener.history.calls[self._counts[number] :]]
            self._counts[number] = len(listener.history.calls)
        return None if any(call.epoch is None for _, call in self._calls) else tuple(self._calls)

    def repeat_last_calls(self) -> None:
        for target, calls in zip(self._targets, self._last_calls, strict=True):
            for call in calls:
                if call.epoch is not None:
                    call.make(target)

    def follow(self, calls: Sequence[tuple[int, Call]]) -> bool:
        """Make those that are new. Returns whether there were any."""
        new = calls[self._made :]
        for number, call in new:
            target, own = self._targets[number], Generators(handles_of(self._generators[number]))
            attributes = EpochAttributes(target)
            before = attributes.sequences()
            swapped(own, self._states[number], lambda: call.make(target))  # noqa: B023
            here = zip(before, attributes.sequences(), strict=False)
            pairs = zip(here, call.sequences, strict=False)
            if any(ours[0] == theirs[0] and ours[1] != theirs[1] for ours, theirs in pairs):
                raise RuntimeError(
                    f"{type(target).__name__}.set_epoch({call.epoch}) gives each worker another "
                    "order, so samples would be lost. Seed its generator from the epoch, or loop "
                    "without persistent_workers and epochs()."
                )
            self._made += 1
        return bool(new)
