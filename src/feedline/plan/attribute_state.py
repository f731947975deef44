"""The state of a sampler or stream that has no `state_dict`: the attributes that reading changes.

Many count their passes, shuffle their own list in place, or hold a generator. Then a peek or a
resume would change all later orders, unless those are put back. Nothing else is: a flag that is
put back without the data that it stands for would lose samples.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from feedline.batch.fingerprint import fingerprint
from feedline.randomness.generators import handle_of, states_from_text, states_to_text
from feedline.system import bytecode, objects

# Longer lists would add tens of megabytes to each checkpoint.
_MOST_ENTRIES = 1 << 22
_MOST_BUCKETS = 1 << 17


class _Attribute:
    """One attribute, from when we first saw it. This base class is for a counter."""

    def __init__(self, value: Any) -> None:
        self.value = value
        #: Tells it from an attribute that began otherwise, as another rank's may.
        self.first = fingerprint(self.save(value))

    def is_still(self, value: Any) -> bool:
        return type(value) is int

    def save(self, value: Any) -> Any:
        return value

    def restore(self, saved: Any) -> Any:
        """Returns the attribute's value."""
        return saved


class _Generator(_Attribute):
    def is_still(self, value: Any) -> bool:
        return value is self.value

    def save(self, value: Any) -> Any:
        return (handle := handle_of(value)) and states_to_text(handle.get())

    def restore(self, saved: Any) -> Any:
        if handle := handle_of(self.value):
            handle.set(states_from_text(saved))
        return self.value


class _Shuffled(_Attribute):
    """A list or vector, or buckets of them. Only the order of their entries is saved."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._sequences = [(one, one.copy()) for one in _sequences_in(value)]
        self.first = fingerprint([first for _, first in self._sequences])

    def is_still(self, value: Any) -> bool:
        return value is self.value and all(_has_same_entries(*pair) for pair in self._sequences)

    def save(self, value: Any) -> Any:
        return [_order_of(*pair) for pair in self._sequences]

    def restore(self, saved: Any) -> Any:
        for (sequence, first), order in zip(self._sequences, saved, strict=True):
            is_list = order is not None and type(sequence) is list
            sequence[:] = map(first.__getitem__, order) if is_list else order or first
        return self.value


def _is_sequence(value: Any) -> bool:
    is_vector = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu"
    return is_vector or type(value) is list


def _sequences_in(value: Any) -> list[Any]:
    members = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    buckets = members if len(members) <= _MOST_BUCKETS else ()
    sequences = list(filter(_is_sequence, (value, *buckets)))
    return sequences if sum(map(len, sequences)) <= _MOST_ENTRIES else []


def _is_unmoved(now: Any, first: Any) -> bool:
    if type(now) is not list:
        return np.array_equal(now, first)
    return len(now) == len(first) and all(map(operator.is_, now, first))


def _has_same_entries(now: Any, first: Any) -> bool:
    if type(now) is not list:
        return np.array_equal(np.sort(now), np.sort(first))
    return _is_unmoved(now, first) or sorted(map(id, now)) == sorted(map(id, first))


def _order_of(now: Any, first: Any) -> list[int] | None:
    """A vector's numbers, or where each entry of a list was at first."""
    if _is_unmoved(now, first):
        return None
    if type(now) is not list:
        return list(now.tolist())
    places = dict(zip(map(id, first), range(len(first)), strict=True))
    return list(map(places.__getitem__, map(id, now)))


@functools.lru_cache(maxsize=256)
def _names_used(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """All that reading names, and its counters, unless it changes anything else beside them."""
    if kind.__module__.partition(".")[0] in ("builtins", "feedline", "torch"):
        return frozenset(), frozenset()
    codes = [function.__code__ for function in objects.methods(kind, "__iter__", "__next__")]
    places = [(code, at) for code in codes for at in range(len(objects.instructions(code)))]
    named = frozenset[str]().union(*map(objects.names_in, codes))
    if any(bytecode.name_stored(*place) for place in places):
        return named, frozenset()
    steps = (objects.instructions(code)[at] for code, at in places)
    return named, frozenset(one.argval for one in steps if one.opname == "STORE_ATTR")


#: By the iterable's id, and then by name.
_known: dict[int, dict[str, _Attribute]] = {}


def _attributes(iterable: Any) -> dict[str, tuple[_Attribute, Any]]:
    """Each with its present value. One that has been replaced or refilled begins anew."""
    kind: Any = type(iterable)
    (named, counters), own = _names_used(kind), objects.attributes(iterable)
    if not named or own is None:
        return {}
    if (known := _known.get(id(iterable))) is None:
        known = {}
        with contextlib.suppress(TypeError):  # It allows no weak references.
            weakref.finalize(iterable, _known.pop, id(iterable), None)
            _known[id(iterable)] = known
    found = {}
    for name in sorted(counters | (named & own.keys())):
        value = own.get(name, getattr(kind, name, None))
        if name in known and known[name].is_still(value):
            pass
        elif name in counters and type(value) is int:
            known[name] = _Attribute(value)
        elif isinstance(iterable, IterableDataset) and handle_of(value):
            known[name] = _Generator(value)  # A sampler's are the mode's business.
        elif "shuffle" in named and _sequences_in(value):
            known[name] = _Shuffled(value)
        else:
            known.pop(name, None)
            continue
        found[name] = known[name], value
    return found


def has_any(iterable: Any) -> bool:
    return bool(_known.get(id(iterable)) or _attributes(iterable))


def save(iterable: Any) -> dict[str, Any]:
    found = _attributes(iterable)
    return {name: [one.first, one.save(value)] for name, (one, value) in found.items()}


def restore(iterable: Any, saved: Mapping[str, Any]) -> None:
    for name, (attribute, _) in _attributes(iterable).items() if saved else ():
        if name in saved and saved[name][0] == attribute.first:
            objects.attributes(iterable)[name] = attribute.restore(saved[name][1])
