"""The states of users' samplers and datasets.

One with `state_dict` and `load_state_dict` gives its own, and as in torchdata its iterator may too.
The state of any other iterable is that of its attributes, and of the iterables that it wraps.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import ChainDataset, IterableDataset

from feedline.batch.fingerprint import fingerprint
from feedline.plan import attribute_state, samplers
from feedline.randomness.generators import Generators, global_handles
from feedline.randomness.search import find_holders
from feedline.sources.containers import leaves
from feedline.system import objects

#: By id, how each stateful iterable was last read.
_last_steps: dict[int, dict[str, Any]] = {}
#: By id, iterables that were given a state from an epoch's end, and so may yield nothing.
_maybe_spent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, torch.nn.Module)  # Weights are no place.


def stateful_parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, IterableDataset):
        return [dataset] if _has_state(dataset) else []
    return list(filter(is_stateful, leaves(dataset)))


def _wrapped(iterable: Any) -> list[Any]:
    if isinstance(iterable, ChainDataset):
        return list(iterable.datasets) if isinstance(iterable.datasets, (list, tuple)) else []
    if not isinstance(iterable, IterableDataset):
        return samplers.wrapped(iterable)
    # A stream of the user's decides itself what becomes of an inner one's `state_dict`.
    inner = (objects.attributes(iterable) or {}).values()
    streams = [one for one in inner if isinstance(one, IterableDataset) and not is_stateful(one)]
    return [one for one in streams if not _leads_to(one, iterable)]


def _leads_to(stream: Any, outer: Any) -> bool:
    found = {id(stream): stream}
    for one in (due := [stream]):  # It grows meanwhile.
        for inner in (objects.attributes(one) or {}).values():
            if isinstance(inner, IterableDataset) and id(inner) not in found:
                due.append(found.setdefault(id(inner), inner))
    return id(outer) in found


def _has_state(iterable: Any) -> bool:
    if is_stateful(iterable) or attribute_state.has_any(iterable):
        return True
    return any(map(_has_state, _wrapped(iterable)))


class _GivenByUs(dict[str, Any]):
    """A state that a Hugging Face stream has from us.

    Such a stream goes back to a loaded state at every later `iter`, until it is given None.
    """


def _starting_states(iterable: Any) -> list[tuple[Any, Any]]:
    """The Hugging Face streams in an iterable, each with the state that it would start from."""
    holders = find_holders(iterable) if "datasets" in sys.modules else ()
    states = ((one, (objects.attributes(one) or {}).get("_starting_state_dict")) for one in holders)
    return [(stream, state) for stream, state in states if state is not None]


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
    for stream, start in _starting_states(iterable):
        stream.load_state_dict(_GivenByUs(start))


def iterate_from(iterable: Any, state: Mapping[str, Any] | None) -> Iterator[Any]:
    """An iterator that goes on from what `save_state` returned, or starts if that is None."""
    state = state or {}
    if "iterable" in state:
        _load(iterable, state)
    elif _has_state(iterable):
        for stream, start in _starting_states(iterable):
            if type(start) is _GivenByUs:
                stream.load_state_dict(None)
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
    if not is_stateful(value):
        parts = [as_it_is(part) for part in _wrapped(value)]
        state = {"attributes": attribute_state.save(value), "parts": any(parts) and parts}
        return _last_steps.get(id(value), {}) | {k: v for k, v in state.items() if v}
    now = save_state(value)
    return _last_steps.get(id(value), {}) | ({"now": now} if now else {})


def _state_apart_from_generators(value: Any) -> int:
    generators = Generators(global_handles())

    def look() -> int:
        generators.seed(0)
        return fingerprint(save_state(value))

    return generators.preserving(look)


def put_as_it_was(value: Any, saved: Mapping[str, Any]) -> None:
    if not is_stateful(value):
        attribute_state.restore(value, saved.get("attributes", {}))
        for part, state in zip(_wrapped(value), saved.get("parts", ()), strict=False):
            put_as_it_was(part, state)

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
    if not _maybe_spent:
        return False
    parts = [may_be_spent(part) for part in _wrapped(iterable)]
    return _maybe_spent.pop(id(iterable), None) is not None or any(parts)
