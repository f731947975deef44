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
from feedline.plan.progress import Start, check_fixed_epoch
from feedline.plan.set_epoch.attributes import has_set_epoch
from feedline.plan.set_epoch.target import SetEpochTarget
from feedline.sources.containers import leaves


def sampler_with_set_epoch(config: Config) -> Any:
    """The outermost of the user's samplers that has `set_epoch`; it tells those inside it."""
    found = next(filter(has_set_epoch, samplers.chain(config.key_sampler)), None)
    return None if isinstance(found, samplers.LoaderSampler) else found


class SetEpochCaller:
    """Makes one epoch's calls to `set_epoch`: on the sampler, then on the datasets."""

    def __init__(self, config: Config, earlier: SetEpochCaller | None = None) -> None:
        known = {id(one.user_object): one.history for one in earlier.targets} if earlier else {}
        sampler, datasets = (
            sampler_with_set_epoch(config),
            filter(has_set_epoch, leaves(config.dataset)),
        )
        self.sampler = None if sampler is None else SetEpochTarget(sampler, known.get(id(sampler)))
        self.datasets = [SetEpochTarget(dataset, known.get(id(dataset))) for dataset in datasets]
        self.targets: list[SetEpochTarget] = (
            [self.sampler, *self.datasets] if self.sampler else self.datasets
        )
        self._dataset = config.dataset
        #: For each target that we have called: the number, and its sequences afterwards.
        self._called: dict[SetEpochTarget, tuple[int, list[Any]]] = {}
        self._seeds: Sequence[int] = ()
        self._counts: list[int] = []
        #: Whether it is the turn of this epoch, in which case those are watched as it loads.
        self.is_watching = False
        #: The sampler's epoch, as the user has set it.
        self.users_epoch = self.sampler.attributes.number() if self.sampler else None

    @property
    def needs_seeds(self) -> bool:
        return not all(target.attributes.is_plain for target in self.targets)

    def call_targets(
        self, start: Start, seeds: Sequence[int], overrides: bool, owner: object
    ) -> None:
        """With `overrides`, as in `epochs()`, objects that the user has called are called too.

        `owner` is any object that tells this loader from others.
        """
        self._seeds, self._owner = seeds, weakref.ref(owner)
        size = len(self._dataset) if self.targets and hasattr(self._dataset, "__len__") else 0
        for target in self.targets:
            history, number = target.history, target.attributes.number
            if target.notice_user() and overrides and number() not in (None, start.epoch - 1):
                check_fixed_epoch(number(), start.epoch)
            if (overrides or not history.user_calls_it) and not self._must_wait(target, size):
                target.claim(self, size)
                epoch = start.epoch + (start.redraw if target is self.sampler else 0)
                target.call(epoch, seeds)
                self._called[target] = epoch, target.attributes.sequences()
        self._counts = [len(target.history.calls) for target in self.targets]
        self.is_watching = bool(self._called)

    def _must_wait(self, target: SetEpochTarget, size: int) -> bool:
        """A call that cannot be undone must not change the running epoch of a longer loader."""
        reference, other_size = target.history.holder or (lambda: None, 0)
        other = reference()
        if other is None or target.attributes.is_plain or not other.is_watching:
            return False
        return other._owner() is not self._owner() and other_size >= size

    def end(self) -> None:
        self.is_watching = False

    def before_loading(self, fixed: int | None, reads_originals: bool) -> None:
        """`reads_originals` says that the epoch reads the trainer's objects, and not copies."""
        for target, (epoch, sequences) in self._called.items():
            history = target.history
            if target.notice_user() and fixed is not None:
                number = target.attributes.number()
                check_fixed_epoch(fixed if number is None else number, fixed)
            called_since = history.calls[-1].epoch != epoch
            is_read = reads_originals or target is self.sampler
            if called_since and is_read and not history.user_calls_it:
                self._take_back(target, epoch, sequences)

    def _take_back(self, target: SetEpochTarget, epoch: int, sequences: list[Any]) -> None:
        target.call(epoch, self._seeds)
        if target.attributes.sequences() != sequences:
            raise RuntimeError(
                f"another iterator has called set_epoch on this {target.name} in the middle of "
                f"epoch {epoch}, and has changed its order for good. Give each loader a dataset of "
                "its own, or call set_epoch yourself."
            )

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """What changes in the targets meanwhile is no sign of a call by the user."""
        for target in self.targets:
            target.notice_user()
        try:
            yield
        finally:
            for target in self.targets:
                target.accept()

    def next_pass(self, start: Start, number: int) -> None:
        """For a sampler that is repeated within one iterator."""
        if self.sampler in self._called and not self.sampler.history.user_calls_it:
            self.sampler.call(start.epoch + number, self._seeds)
            self._called[self.sampler] = start.epoch + number, self.sampler.attributes.sequences()

    def count(self) -> None:
        """The epoch is no peek."""
        for target, count in zip(self.targets, self._counts, strict=False):
            target.count_calls(count)
        sampler: Any = self.sampler and self.sampler.user_object
        is_left_to_user = isinstance(sampler, DistributedSampler) and not self._called
        if is_left_to_user and sampler.shuffle and self.targets[0].is_newly_stale():
            warnings.warn(
                f"The DistributedSampler is still at epoch {sampler.epoch}, so this epoch has "
                "the order of the last. Call its set_epoch before each epoch, or never call it "
                "and give the loader a seed=.",
                stacklevel=2,
            )

    def saved(self, mid_epoch: bool = False) -> list[Any]:
        states = []
        for target in self.targets:
            history = target.history
            state = target.saved(len(history.calls) if mid_epoch else history.counted)
            if mid_epoch and target not in self._called:
                state["epoch"] = target.attributes.number()
            if mid_epoch and any(sequences := target.changed_sequences()):
                state["sequences"] = sequences
            states.append(state)
        return states if any(states) else []

    def load(self, states: Sequence[Mapping[str, Any]]) -> None:
        for target, state in zip(self.targets, states, strict=False):
            target.load(state)

    def changed_since(self, saved: Mapping[str, Any]) -> Any:
        """An object whose `set_epoch` has not given it the order that it had in the saved epoch."""
        for target, state in zip(self.targets, saved.get("set_epoch", ()), strict=False):
            pairs = zip(state.get("sequences", ()), target.attributes.sequences(), strict=False)
            if any(then not in (None, now) for then, now in pairs):
                return target.user_object
        return None
