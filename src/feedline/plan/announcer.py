"""Tells a loader's sampler and dataset which epoch they are in."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DistributedSampler

from feedline.options import Config
from feedline.plan import samplers
from feedline.plan.epoch_attributes import has_set_epoch
from feedline.plan.listeners import Listener
from feedline.plan.progress import Start, check_fixed_epoch
from feedline.sources.containers import leaves


def listening_sampler(config: Config) -> Any:
    """The outermost of the user's samplers that has `set_epoch`; it tells those inside it."""
    found = next(filter(has_set_epoch, samplers.chain(config.batching[0])), None)
    return None if isinstance(found, samplers.OwnSampler) else found


class Announcer:
    """One epoch's dealings with the objects that have `set_epoch`: the sampler, then datasets."""

    def __init__(self, config: Config, earlier: Announcer | None = None) -> None:
        known = {id(one.target): one.history for one in earlier.listeners} if earlier else {}
        sampler, datasets = listening_sampler(config), filter(has_set_epoch, leaves(config.dataset))
        self.sampler = None if sampler is None else Listener(sampler, known.get(id(sampler)))
        self.datasets = [Listener(dataset, known.get(id(dataset))) for dataset in datasets]
        self.listeners: list[Listener] = (
            [self.sampler, *self.datasets] if self.sampler else self.datasets
        )
        self._dataset = config.dataset
        #: For each listener that we have called: the number, and its sequences afterwards.
        self._called: dict[Listener, tuple[int, list[Any]]] = {}
        self._keys: Sequence[int] = ()
        self._counts: list[int] = []
        #: Whether it is the turn of this epoch, in which case those are watched as it loads.
        self.is_watching = False
        #: The sampler's epoch, as the user has set it.
        self.users_epoch = self.sampler.attributes.number() if self.sampler else None

    @property
    def needs_keys(self) -> bool:
        return not all(listener.attributes.is_plain for listener in self.listeners)

    def announce(self, start: Start, keys: Sequence[int], overrides: bool, loader: object) -> None:
        """With `overrides`, as in `epochs()`, objects that the user has called are called too."""
        self._keys, self._loader = keys, weakref.ref(loader)
        size = len(self._dataset) if self.listeners and hasattr(self._dataset, "__len__") else 0
        for listener in self.listeners:
            history, number = listener.history, listener.attributes.number
            if listener.notice_user() and overrides and number() not in (None, start.epoch - 1):
                check_fixed_epoch(number(), start.epoch)
            if (overrides or not history.is_theirs) and not self._must_wait(listener, size):
                history.is_theirs, history.holder = False, (weakref.ref(self), size)
                epoch = start.epoch + (start.redraw if listener is self.sampler else 0)
                listener.call(epoch, keys)
                self._called[listener] = epoch, listener.attributes.sequences()
        self._counts = [len(listener.history.calls) for listener in self.listeners]
        self.is_watching = bool(self._called)

    def _must_wait(self, listener: Listener, size: int) -> bool:
        """A call that cannot be undone must not change the running epoch of a longer loader."""
        reference, other_size = listener.history.holder or (lambda: None, 0)
        other = reference()
        if other is None or listener.attributes.is_plain or not other.is_watching:
            return False
        return other._loader() is not self._loader() and other_size >= size

    def end(self) -> None:
        self.is_watching = False

    def before_loading(self, fixed: int | None, reads_originals: bool) -> None:
        """`reads_originals` says that the epoch reads the trainer's objects, and not copies."""
        for listener, (epoch, sequences) in self._called.items():
            history = listener.history
            if listener.notice_user() and fixed is not None:
                number = listener.attributes.number()
                check_fixed_epoch(fixed if number is None else number, fixed)
            called_since = history.calls[-1].epoch != epoch
            is_read = reads_originals or listener is self.sampler
            if called_since and is_read and not history.is_theirs:
                self._take_back(listener, epoch, sequences)

    def _take_back(self, listener: Listener, epoch: int, sequences: list[Any]) -> None:
        listener.call(epoch, self._keys)
        if listener.attributes.sequences() != sequences:
            raise RuntimeError(
                f"another iterator has called set_epoch on this {type(listener.target).__name__} "
                f"in the middle of epoch {epoch}, and has changed its order for good. Give each "
                "loader a dataset of its own, or call set_epoch yourself."
            )

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """What changes in the listeners meanwhile is no sign of a call by the user."""
        for listener in self.listeners:
            listener.notice_user()
        try:
            yield
        finally:
            for listener in self.listeners:
                listener.accept()

    def next_pass(self, start: Start, number: int) -> None:
        """For a sampler that is repeated within one iterator."""
        if self.sampler in self._called and not self.sampler.history.is_theirs:
            self.sampler.call(start.epoch + number, self._keys)
            self._called[self.sampler] = start.epoch + number, self.sampler.attributes.sequences()

    def count(self) -> None:
        """The epoch is no peek."""
        for listener, count in zip(self.listeners, self._counts, strict=False):
            listener.history.counted = max(count, listener.history.counted)
        sampler = self.sampler and self.sampler.target
        if isinstance(sampler, DistributedSampler) and sampler.shuffle and not self._called:
            self.listeners[0].notice_user()  # Lightning calls it just after `iter()`.
            history = self.listeners[0].history
            history.epochs_without_call += 1
            # One extra pass is usual for a sampler that the user does call.
            if history.epochs_without_call > 1 + history.is_theirs and not history.has_warned:
                history.has_warned = True
                warnings.warn(
                    f"The DistributedSampler is still at epoch {sampler.epoch}, so this epoch has "
                    "the order of the last. Call its set_epoch before each epoch, or never call it "
                    "and give the loader a seed=.",
                    stacklevel=2,
                )

    def saved(self, mid_epoch: bool = False) -> list[Any]:
        states = []
        for listener in self.listeners:
            history = listener.history
            state = listener.saved(len(history.calls) if mid_epoch else history.counted)
            if mid_epoch and listener not in self._called:
                state["epoch"] = listener.attributes.number()
            if mid_epoch and any(sequences := listener.changed_sequences()):
                state["sequences"] = sequences
            states.append(state)
        return states if any(states) else []

    def load(self, states: Sequence[Mapping[str, Any]]) -> None:
        for listener, state in zip(self.listeners, states, strict=False):
            listener.load(state)

    def changed_since(self, saved: Mapping[str, Any]) -> Any:
        """An object whose `set_epoch` has not given it the order that it had in the saved epoch."""
        for listener, state in zip(self.listeners, saved.get("set_epoch", ()), strict=False):
            pairs = zip(state.get("sequences", ()), listener.attributes.sequences(), strict=False)
            if any(then not in (None, now) for then, now in pairs):
                return listener.target
        return None
