"""The states of users' samplers and datasets. As in torchdata, their iterators may have one too."""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from feedline.batch.fingerprint import fingerprint
from feedline.randomness.generators import Generators, global_handles
from feedline.sources.containers import leaves

#: Hugging Face's streams go back to a loaded state at every later `iter`, until given None.
_holding_a_state: weakref.WeakSet[Any] = weakref.WeakSet()
#: By id, how each stateful iterable was last read.
_last_steps: dict[int, dict[str, Any]] = {}
#: By id, iterables that were given a state from an epoch's end, and so may yield nothing.
_maybe_spent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, torch.nn.Module)  # Weights are no place.


def stateful_parts(dataset: Any) -> list[Any]:
    return list(filter(is_stateful, leaves(dataset)))


def save_state(iterable: Any, iterator: Any = None) -> dict[str, Any] | None:
    """A copy of the states of both. None if they have none to give, and must be replayed."""
    owners = {"iterable": iterable, "iterator": None if iterator is iterable else iterator}
    # Mosaic's and litdata's `state_dict` need arguments. That is no reason to fail a batch.
    with contextlib.suppress(Exception):
        if state := {name: one.state_dict() for name, one in owners.items() if is_stateful(one)}:
            return dict(pickle.loads(pickle.dumps(state)))
    return None


def _load(iterable: Any, state: Mapping[str, Any]) -> None:
    iterable.load_state_dict(copy.deepcopy(state["iterable"]))
    if hasattr(iterable, "_starting_state_dict"):
        _holding_a_state.add(iterable)


def iterate_from(iterable: Any, state: Mapping[str, Any] | None) -> Iterator[Any]:
    """An iterator that goes on from what `save_state` returned, or starts if that is None."""
    state = state or {}
    if "iterable" in state:
        _load(iterable, state)
    elif hasattr(iterable, "_starting_state_dict") and iterable in _holding_a_state:
        _holding_a_state.remove(iterable)
        iterable.load_state_dict(None)
    iterator: Iterator[Any] = iter(iterable)
    if iterator is iterable and "iterable" in state:
        _load(iterable, state)  # Its `__iter__` may have rewound it.
    if "iterator" in state:
        iterator.load_state_dict(copy.deepcopy(state["iterator"]))  # type: ignore[attr-defined]
    return iterator


def only_advanced(iterator: Iterator[Any]) -> Iterator[Any]:
    """Shields an iterator from `islice`, whose `iter()` would rewind many hand-written ones."""
    if type(iterator).__module__ == "builtins":
        return iterator
    return map(next, itertools.repeat(iterator))


def remember_steps(iterable: Any, state: Any, items: int | None) -> None:
    """It has come to be as it is by reading so many items from a state, or with None all."""
    if id(iterable) not in _last_steps:
        try:
            weakref.finalize(iterable, _last_steps.pop, id(iterable), None)
        except TypeError:  # It allows no weak references.
            return
    _last_steps[id(iterable)] = {"from": state, "items": items}


def take_steps(iterable: Any, steps: Mapping[str, Any]) -> None:
    def read() -> None:
        items = only_advanced(iterate_from(iterable, steps["from"]))
        deque(itertools.islice(items, steps["items"]), maxlen=0)

    Generators(global_handles()).preserving(read)
    remember_steps(iterable, steps["from"], steps["items"])


def as_it_is(value: Any) -> dict[str, Any]:
    """What `put_as_it_was` needs, or nothing if the value has no state.

    The state after an epoch cannot simply be loaded: some iterables then go on with the next
    epoch, and others take it for the place in this one, with nothing left. So the epoch's last
    steps are taken again, from a state in mid-epoch, about which all agree.
    """
    now = save_state(value)
    return _last_steps.get(id(value), {}) | ({"now": now} if now else {})


def _state_apart_from_generators(value: Any) -> int:
    generators = Generators(global_handles())

    def look() -> int:
        generators.seed(0)
        return fingerprint(save_state(value))

    return generators.preserving(look)


def put_as_it_was(value: Any, saved: Mapping[str, Any]) -> None:
    def differs() -> bool:
        return "now" in saved and fingerprint(save_state(value)) != fingerprint(saved["now"])

    if "from" in saved and (differs() or "iterator" in saved["from"]):
        take_steps(value, saved)
    if differs():  # The user has changed it since those steps, or it holds a global generator.
        before = _state_apart_from_generators(value)
        _load(value, saved["now"])
        if "from" in saved and _state_apart_from_generators(value) == before:
            take_steps(value, saved)
        else:
            with contextlib.suppress(TypeError):
                _maybe_spent[id(value)] = value
    if id(value) in _last_steps:
        _last_steps[id(value)] = {name: saved[name] for name in ("from", "items") if name in saved}


def may_be_spent(iterable: Any) -> bool:
    """Whether an empty epoch would come from the state that it was last given. Asks only once."""
    return _maybe_spent.pop(id(iterable), None) is not None
