"""Users' samplers and streams. As in torchdata, they or their iterators may have a state."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def save_state(iterable: Any, iterator: Any) -> dict[str, Any] | None:
    """A copy of the states of both, or None if neither has one."""
    state = {}
    if is_stateful(iterable):
        state["iterable"] = iterable.state_dict()
    if iterator is not iterable and is_stateful(iterator):
        state["iterator"] = iterator.state_dict()
    return copy.deepcopy(state) if state else None


def load_state(iterable: Iterable[Any], state: dict[str, Any] | None) -> Iterator[Any]:
    """An iterator that goes on from what `save_state` returned, or starts if that is None."""
    state = copy.deepcopy(state) if state else {}
    if "iterable" in state:
        iterable.load_state_dict(state["iterable"])  # type: ignore[attr-defined]
    iterator = iter(iterable)
    if "iterator" in state:
        iterator.load_state_dict(state["iterator"])  # type: ignore[attr-defined]
    return iterator


def only_advanced(iterator: Iterator[Any]) -> Iterator[Any]:
    """Shields an iterator from `islice`, whose `iter()` would rewind many hand-written ones."""
    if type(iterator).__module__ == "builtins":
        return iterator
    return map(next, itertools.repeat(iterator))
