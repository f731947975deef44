"""An object that has `set_epoch`, and the calls that it has had.

The user's call shows in the attributes that the method sets. From then on the object is theirs,
for every loader. Nothing of the user's is patched.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.plan.set_epoch.attributes import EpochAttributes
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
    seeds: Sequence[int] = ()
    #: The fingerprints of the object's sequences before and after.
    sequences: Sequence[tuple[int | None, int | None]] = ()

    def make(self, user_object: Any) -> None:
        """The call draws from the seeds, and leaves the process's global generators alone."""
        handles = global_handles() if self.seeds else []

        def call() -> None:
            for handle, seed in zip(handles, self.seeds, strict=True):
                handle.seed(salted(mix(seed, self.epoch or 0, _SALT), handle.salt))
            user_object.set_epoch(self.epoch)

        Generators(handles).preserving(call)


class History:
    """What is known of one object's `set_epoch`. All loaders share it."""

    def __init__(
        self, user_calls_it: bool, readings: list[Any], tags: list[Any], sequences: list[Any]
    ) -> None:
        #: Whether the user calls it.
        self.user_calls_it = user_calls_it
        #: The object's readings as we last saw them, and just after our last call.
        self.seen, self.tags, self.after_call = readings, tags, list[Any]()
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


class SetEpochTarget:
    """A sampler or dataset that has `set_epoch`, with its history."""

    def __init__(self, user_object: Any, history: History | None = None) -> None:
        self.user_object, self.attributes = user_object, EpochAttributes(user_object)
        if (history := history or _histories.get(id(user_object))) is None:
            shown = self.attributes
            history = History(
                shown.has_been_set(), shown.readings(), shown.tag(), shown.sequences()
            )
            with contextlib.suppress(TypeError):  # It allows no weak references.
                weakref.finalize(user_object, _histories.pop, id(user_object), None)
                _histories[id(user_object)] = history
        self.history, self.name = history, type(user_object).__name__

    def notice_user(self) -> bool:
        """Returns whether the user has called it since we last looked."""
        history, attributes = self.history, self.attributes
        readings = attributes.readings()
        if readings == history.seen and attributes.has_tags(history.tags):
            return False
        called = len(readings) == len(history.seen)  # Else it has got other parts.
        self.accept()
        if called:
            history.user_calls_it, history.epochs_without_call = True, 0
            history.calls.append(Call(attributes.number() if attributes.is_plain else None))
        return called

    def claim(self, caller: Any, samples: int) -> None:
        """We call it from now on. `caller` is that of an epoch of so many samples."""
        self.history.user_calls_it, self.history.holder = False, (weakref.ref(caller), samples)

    def count_calls(self, count: int) -> None:
        """The first so many calls were for epochs that have counted."""
        self.history.counted = max(count, self.history.counted)

    def is_newly_stale(self) -> bool:
        """Count an epoch for which we made no call. True once, if the user made none either."""
        self.notice_user()  # Lightning calls it just after `iter()`.
        history = self.history
        history.epochs_without_call += 1
        # One extra pass is usual for a sampler that the user does call.
        is_stale = history.epochs_without_call > 1 + history.user_calls_it
        is_new, history.has_warned = not history.has_warned, history.has_warned or is_stale
        return is_stale and is_new

    def accept(self) -> None:
        """Whatever has changed in the object, it was no call by the user."""
        self.history.seen, self.history.tags = self.attributes.readings(), self.attributes.tag()

    def call(self, epoch: int, seeds: Sequence[int]) -> None:
        """Unless that was the last call. A second one might shuffle again."""
        history, attributes = self.history, self.attributes
        if history.calls and history.calls[-1].epoch == epoch:
            same = history.after_call == attributes.readings()
            if same or not (attributes.is_plain or attributes.number() != epoch):
                return
        if attributes.is_plain:
            call = Call(epoch)
            call.make(self.user_object)
        else:
            history.generators = history.generators or states_to_text(self._own().save())
            before, call = attributes.sequences(), Call(epoch, seeds)
            call.make(self.user_object)
            call = call._replace(sequences=list(zip(before, attributes.sequences(), strict=False)))
        history.calls.append(call)
        self.accept()
        history.after_call = history.seen

    def _own(self) -> Generators:
        return Generators(handles_of(find_generators(self.user_object)))

    def changed_sequences(self) -> list[int | None]:
        """The fingerprints of the sequences that calls have changed, such as a shuffled list."""
        pairs = zip(self.attributes.sequences(), self.history.first_sequences, strict=False)
        return [now if now != first else None for now, first in pairs]

    def saved(self, count: int) -> dict[str, Any]:
        """The first `count` calls, as spans `[first, last, keys]`, if one may build on another."""
        history, spans = self.history, list[Any]()
        if self.attributes.is_plain or history.user_calls_it or not count:
            return {}
        for epoch, seeds, _ in history.calls[:count]:
            if spans and spans[-1][1:] == [(epoch or 0) - 1, list(seeds)]:
                spans[-1][1] = epoch
            else:
                spans.append([epoch, epoch, list(seeds)])
        return {"calls": spans, "generators": history.generators}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Make the saved calls that this object has not had."""
        spans, history = saved.get("calls", ()), self.history
        calls = [(n, list(seeds)) for first, last, seeds in spans for n in range(first, last + 1)]
        self.notice_user()
        if calls and not history.user_calls_it:
            made = [(epoch, list(seeds)) for epoch, seeds, _ in history.calls]
            if not made or made != calls[: len(made)]:
                made, history.calls, history.generators = [], [], saved["generators"]
                self._own().restore(states_from_text(saved["generators"]))
            for epoch, seeds in calls[len(made) :]:
                self.call(epoch, seeds)
            history.counted = len(history.calls)
        if saved.get("epoch") is not None and saved["epoch"] != self.attributes.number():
            self.user_object.set_epoch(saved["epoch"])  # The user's own number.
            self.notice_user()


class SetEpochReplayer:
    """Repeats the trainer's calls on a kept worker's copy of the dataset. It travels with that."""

    def __init__(self, targets: list[SetEpochTarget]) -> None:
        self._targets = targets
        self.begin()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_targets": []}

    @property
    def has_targets(self) -> bool:
        return bool(self._user_objects)

    def begin(self) -> None:
        """In the trainer, as the workers get their copies."""
        targets = self._targets
        self._user_objects = [target.user_object for target in targets]
        self._last_calls = [target.history.calls[-1:] for target in targets]
        self._counts = [len(target.history.calls) for target in targets]
        self._calls: list[tuple[int, Call]] = []
        self._generators = [
            [] if target.attributes.is_plain else find_generators(target.user_object)
            for target in targets
        ]
        # Samples draw from these too, so the calls go on from states of their own.
        self._states = [Generators(handles_of(some)).save() for some in self._generators]
        self._made = 0

    def calls(self) -> tuple[tuple[int, Call], ...] | None:
        """In the trainer: all since `begin`, or None if a copy cannot repeat one of them."""
        for number, target in enumerate(self._targets):
            self._calls += [(number, c) for c in target.history.calls[self._counts[number] :]]
            self._counts[number] = len(target.history.calls)
        return None if any(call.epoch is None for _, call in self._calls) else tuple(self._calls)

    def repeat_last_calls(self) -> None:
        for user_object, calls in zip(self._user_objects, self._last_calls, strict=True):
            for call in calls:
                if call.epoch is not None:
                    call.make(user_object)

    def follow(self, calls: Sequence[tuple[int, Call]]) -> bool:
        """Make those that are new. Returns whether there were any."""
        new = calls[self._made :]
        for number, call in new:
            user_object, own = (
                self._user_objects[number],
                Generators(handles_of(self._generators[number])),
            )
            attributes = EpochAttributes(user_object)
            before = attributes.sequences()
            swapped(own, self._states[number], lambda: call.make(user_object))  # noqa: B023
            here = zip(before, attributes.sequences(), strict=False)
            pairs = zip(here, call.sequences, strict=False)
            if any(ours[0] == theirs[0] and ours[1] != theirs[1] for ours, theirs in pairs):
                raise RuntimeError(
                    f"{type(user_object).__name__}.set_epoch({call.epoch}) gives each worker "
                    "another order, so samples would be lost. Seed its generator from the epoch, "
                    "or loop without persistent_workers and epochs()."
                )
            self._made += 1
        return bool(new)
