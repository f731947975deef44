"""Users' samplers and streams. As in torchdata, they or their iterators may have a state."""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

#: Hugging Face's streams go back to a loaded state at every later `iter`, until given None.
_holding_a_state: weakref.WeakSet[Any] = weakref.WeakSet()


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def save_state(iterable: Any, iterator: Any) -> dict[str, Any] | None:
    """A copy of the states of both. None if they have none to give, and must be replayed."""
    owners = {"iterable": iterable, "iterator": None if iterator is iterable else iterator}
    # Mosaic's and litdata's `state_dict` need arguments. That is no reason to fail a batch.
    with contextlib.suppress(Exception):
        if state := {name: one.state_dict() for name, one in owners.items() if is_stateful(one)}:
            return dict(pickle.loads(pickle.dumps(state)))
    return None


def load_state(iterable: Any, state: dict[str, Any] | None) -> Iterator[Any]:
    """An iterator that goes on from what `save_state` returned, or starts if that is None."""
    state = copy.deepcopy(state) if state else {}
    holds_on = hasattr(iterable, "_starting_state_dict")
    if "iterable" in state:
        iterable.load_state_dict(state["iterable"])
        if holds_on:
            _holding_a_state.add(iterable)
    elif holds_on and iterable in _holding_a_state:
        _holding_a_state.remove(iterable)
        iterable.load_state_dict(None)
    iterator: Iterator[Any] = iter(iterable)
    if "iterator" in state:
        iterator.load_state_dict(state["iterator"])  # type: ignore[attr-defined]
    return iterator


def only_advanced(iterator: Iterator[Any]) -> Iterator[Any]:
    """Shields an iterator from `islice`, whose `iter()` would rewind many hand-written ones."""
    if type(iterator).__module__ == "builtins":
        return iterator
    return map(next, itertools.repeat(iterator))
