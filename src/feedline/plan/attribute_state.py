"""The state of a sampler or stream that has no `state_dict`: the attributes that reading changes.

Many count their passes, shuffle their own list in place, or hold a generator. Then a peek or a
resume would change all later orders, unless those attributes are put back.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from feedline.batch.fingerprint import fingerprint
from feedline.randomness.generators import handle_of, states_from_text, states_to_text
from feedline.system import objects

_NUMBERS = frozenset((int, float, bool, type(None)))
_PLAIN = _NUMBERS | {str}
# About what one attribute may add to a checkpoint. More than that is data, and no order.
_MOST_BYTES, _NUMBER_BYTES = 32 << 20, 8
#: Enough for a dict of buckets of indices. What is nested deeper is data.
_DEEPEST = 2
#: By id, each object's attributes as we first saw them. A state holds only what differs.
_first: dict[int, dict[str, Any]] = {}


class _NotPlain(Exception):
    """The value is too large, or no number, text, generator or collection of indices."""


@functools.lru_cache(maxsize=256)
def _names_used(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that reading assigns, and all that it names."""
    if kind.__module__.partition(".")[0] in ("builtins", "feedline", "torch"):
        return frozenset(), frozenset()
    reading = objects.methods(kind, "__iter__", "__next__")
    named = frozenset[str]().union(*(objects.names_in(function.__code__) for function in reading))
    # What `set_epoch` assigns is saved with its calls.
    of_the_epoch = _assigned_in(objects.methods(kind, "set_epoch"))
    return _assigned_in(reading) - of_the_epoch, named - of_the_epoch


def _assigned_in(functions: list[Any]) -> frozenset[str]:
    steps = (one for function in functions for one in objects.instructions(function.__code__))
    return frozenset(one.argval for one in steps if one.opname == "STORE_ATTR")


def _encoded(value: Any, depth: int = 0, room: float = _MOST_BYTES) -> Any:
    """A copy that any checkpoint can hold: a plain value, or a pair of kind and content."""
    kind = type(value)
    if kind in _PLAIN and (kind is not str or len(value) <= room):
        return value
    if isinstance(value, np.integer):
        return int(value)
    if (handle := handle_of(value)) is not None and not depth:
        return "generator", states_to_text(handle.get())
    if kind is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        name, value = value.dtype.str, value[: int(room)].tolist()
    elif kind is torch.Tensor and value.ndim == 1 and value.dtype is torch.int64 and value.is_cpu:
        name, value = "tensor", value[: int(room)].tolist()
    elif isinstance(value, dict) and not depth:
        room /= len(value) or 1
        return "dict", [[_encoded(key, 1), _encoded(item, 1, room)] for key, item in value.items()]
    elif kind in (list, tuple):
        name = kind.__name__
    else:
        raise _NotPlain
    if len(value) * _NUMBER_BYTES > room:
        raise _NotPlain
    if _NUMBERS.issuperset(map(type, value)):
        return name, list(value)
    if depth >= _DEEPEST:
        raise _NotPlain
    return name, [_encoded(item, depth + 1, room / len(value)) for item in value]


def _decoded(encoded: Any, present: Any = None) -> Any:
    """Where it can, it fills the `present` value, to which other objects may refer."""
    if type(encoded) in _PLAIN:
        return encoded
    kind, content = encoded
    if kind == "generator":
        if (handle := handle_of(present)) is not None:
            handle.set(states_from_text(content))
        return present
    if kind == "dict":
        present = present if isinstance(present, dict) else {}
        present.clear()
        present.update((_decoded(key), _decoded(item)) for key, item in content)
        return present
    if kind == "tuple":
        return tuple(map(_decoded, content))
    if kind == "list":
        present = present if type(present) is list else []
        present[:] = map(_decoded, content)
        return present
    return torch.tensor(content, device="cpu") if kind == "tensor" else np.array(content, kind)


def _snapshot(iterable: Any) -> dict[str, Any]:
    """Empty if one of those that it assigns is not plain, since half a state would do harm."""
    kind: Any = type(iterable)
    assigned, named = _names_used(kind)
    own, snapshot = objects.attributes(iterable), dict[str, Any]()
    if own is None:
        return snapshot
    for name in sorted(named):
        if name not in own and name not in assigned:
            continue
        value = own.get(name, getattr(kind, name, None))
        # A sampler's generators are the mode's business.
        is_generator = handle_of(value) is not None
        may_be_shuffled = "shuffle" in named and isinstance(value, (list, dict, np.ndarray))
        if isinstance(iterable, IterableDataset) if is_generator else may_be_shuffled:
            with contextlib.suppress(_NotPlain):
                snapshot[name] = _encoded(value)
        if name in assigned and not is_generator and name not in snapshot:
            try:
                snapshot[name] = _encoded(value)
            except _NotPlain:
                return {}
    return snapshot


def _first_seen(iterable: Any) -> dict[str, Any]:
    if (first := _first.get(id(iterable))) is None:
        first = _snapshot(iterable)
        with contextlib.suppress(TypeError):  # It allows no weak references.
            weakref.finalize(iterable, _first.pop, id(iterable), None)
            _first[id(iterable)] = first
    return first


def has_any(iterable: Any) -> bool:
    return bool(_names_used(type(iterable))[1] and _first_seen(iterable))  # type: ignore[arg-type]


def save(iterable: Any) -> dict[str, Any]:
    """What has changed since we first saw the object. Empty if it has no state."""
    if not (has_any(iterable) and (now := _snapshot(iterable))):
        return {}
    first = _first_seen(iterable)
    changed = {name: value for name, value in now.items() if first.get(name) != value}
    return {"first": fingerprint(first), "changed": changed}


def restore(iterable: Any, saved: Mapping[str, Any]) -> None:
    """An object that began otherwise, as another rank's may, is left as it is."""
    if saved and saved["first"] == fingerprint(first := _first_seen(iterable)):
        now, own = _snapshot(iterable), objects.attributes(iterable)
        for name, value in (first | saved["changed"]).items():
            has_become_generator = value is None and handle_of(own.get(name))
            if (name not in now or now[name] != value) and not has_become_generator:
                own[name] = _decoded(value, own.get(name))
