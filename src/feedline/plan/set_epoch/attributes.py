"""Reads from the code of a `set_epoch` method which attributes it sets."""

from __future__ import annotations

import marshal
import struct
import sys
import types
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from feedline.batch.fingerprint import fingerprint
from feedline.system import bytecode, objects, torch_private

#: An object and the name of one of its attributes, or a dict and one of its keys.
Slot = tuple[Any, str]
_MISSING = object()
_DEEPEST = 4
_MOST_MEMBERS = 4096
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RESUME")
_NO_EFFECT = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "BUILD_", "NOP", "EXTENDED_ARG", "COPY")


def has_set_epoch(value: Any) -> bool:
    return callable(getattr(type(value), "set_epoch", None))


def _assignments(function: types.FunctionType) -> Iterator[tuple[str, bool, bool]]:
    """Each name that gets more than a constant, whether it is a global, and whether it gets just
    the function's argument.
    """
    own, *arguments = function.__code__.co_varnames[:2] or ("",)
    statement: list[Any] = []
    for one in objects.instructions(function.__code__):
        if one.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            loads = [step.argval for step in statement if step.opname.startswith("LOAD_FAST")]
            local = {n for load in loads for n in (load if type(load) is tuple else [load])} - {own}
            is_simple = all(step.opname.startswith(_NO_EFFECT) for step in statement)
            if local or not is_simple:
                yield one.argval, one.opname == "STORE_GLOBAL", is_simple and local == {*arguments}
        statement = [] if one.opname.startswith(_STATEMENT_ENDS) else [*statement, one]


def _item_assignments(function: types.FunctionType) -> Iterator[tuple[str, str, bool]]:
    """For `self.config["epoch"] = epoch`: the dict's name, the key, and whether it gets just the
    function's argument.
    """
    code, steps = function.__code__, objects.instructions(function.__code__)
    for at, one in enumerate(steps):
        if (name := bytecode.name_stored(code, at)) is None:
            continue
        if one.opname == "STORE_SUBSCR" and steps[at - 1].opname == "LOAD_CONST":
            loads = [step.argval for step in steps[max(0, at - 4) : at - 2]]
            yield name, steps[at - 1].argval, code.co_varnames[1::-1] in (tuple(loads), loads[-1])
        elif one.argval == "update":
            calls = (bytecode.keywords(code, later) for later in range(at, len(steps)))
            yield from ((name, key, False) for key in next(filter(None, calls), ()))


def _namespace(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else objects.attributes(holder)


def _get(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)


class _CountingValue(Synchronized):  # type: ignore[type-arg]
    """What a `multiprocessing.Value` is made, so that even a write of the same number shows."""

    __module__ = Synchronized.__module__
    writes = 0

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["writes"] = self.writes + 1
        super().__setattr__(name, value)


def _writes_to(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return torch_private.writes_to(value)
    return value.writes if type(value) is _CountingValue else 0


def _is_boxed_number(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.shape in ((), (1,))
    return objects.is_multiprocessing_object(value) and hasattr(value, "value")


def _unboxed(value: Any) -> Any:
    if type(value) in objects.SCALARS:
        return value
    if isinstance(value, np.generic) or _is_boxed_number(value):
        return value.item() if hasattr(value, "item") else value.value
    return (id(value),)


def _own_copy(number: Any) -> Any:
    """An equal number that is another object. Python 3.14 has no such thing for ints up to 256."""
    if type(number) is float or not 0 <= number <= 256:
        return type(number)(repr(number))
    digits = struct.pack("<iH", 1, number) if number else struct.pack("<i", 0)
    return marshal.loads(b"l" + digits)


class EpochAttributes:
    """Where an object keeps what its `set_epoch` has done."""

    def __init__(self, user_object: Any) -> None:
        self._user_object = user_object
        #: What the call assigns, what of that is the number itself, and the lists that it may edit.
        self._assigned: list[Slot] = []
        self._numbers: list[Slot] = []
        self._sequences: list[Slot] = []
        #: Whether the call only stores its number, so that it can be undone by another.
        self.is_plain = True
        self._add(user_object, "set_epoch", frozenset(), 0)
        self.is_plain &= bool(self._numbers) and len(self._numbers) == len(self._assigned)

    def _add(self, holder: Any, method: str, assigned: frozenset[str], depth: int) -> None:
        names, own, dicts = set(assigned), objects.attributes(holder) or {}, set[str]()
        self._assigned += [
            (holder, name)
            for name in sorted(assigned)
            if name in own or hasattr(type(holder), name)
        ]
        for function in objects.methods(type(holder), method):
            names |= objects.names_in(function.__code__)
            for name, is_global, is_number in _assignments(function):
                slot = (sys.modules.get(function.__module__) if is_global else holder, name)
                self._assigned.append(slot)
                self._numbers += [slot] if is_number and function.__name__ == method else []
                assigned |= {name}
            for name, key, is_number in _item_assignments(function):
                if isinstance(items := own.get(name, function.__globals__.get(name)), dict):
                    self._assigned.append((items, key))
                    self._numbers += [(items, key)] * (is_number and function.__name__ == method)
                    dicts.add(name)
        self.is_plain &= names <= {*assigned, *dicts, "set_epoch", "super"}
        for name in sorted(names):
            value = own.get(name)
            if _is_boxed_number(value):
                self._assigned.append((holder, name))
                self.is_plain = False
            elif isinstance(value, (list, np.ndarray, torch.Tensor)) or name in assigned:
                self._sequences.append((holder, name))
            is_few = isinstance(value, (list, tuple)) and len(value) <= _MOST_MEMBERS
            for inner in (value if is_few else [value]) if depth < _DEEPEST else ():  # type: ignore[union-attr]
                is_code = isinstance(inner, (type, types.ModuleType, types.FunctionType))
                if objects.attributes(inner) is not None and not (
                    is_code or _is_boxed_number(inner)
                ):
                    self._add(inner, "set_epoch", assigned, depth + 1)

    def readings(self) -> list[Any]:
        """Differs from an earlier one if `set_epoch` has changed something in between."""
        values = (_get(*slot) for slot in self._assigned)
        return [(_unboxed(value), _writes_to(value)) for value in values]

    def tag(self) -> list[Any]:
        """Put a copy in place of each number, so that even a call with the same one will show."""
        tags = []
        for holder, name in self._assigned:
            namespace = _namespace(holder)
            value = namespace.get(name, _MISSING) if isinstance(namespace, dict) else None
            if type(value) is Synchronized:
                value.__class__ = _CountingValue
            if is_number := type(value) in (int, float):
                value = namespace[name] = _own_copy(value)
            tags.append(value if is_number or value is _MISSING else None)
        return tags

    def has_tags(self, tags: list[Any]) -> bool:
        return all(
            tag is None or (_namespace(holder) or {}).get(name, _MISSING) is tag
            for (holder, name), tag in zip(self._assigned, tags, strict=False)
        )

    def sequences(self) -> list[int | None]:
        """The fingerprints of the lists and arrays that `set_epoch` may shuffle or replace."""
        values = (getattr(holder, name, None) for holder, name in self._sequences)
        kinds = (list, tuple, np.ndarray, torch.Tensor)
        return [fingerprint(value) if isinstance(value, kinds) else None for value in values]

    def number(self) -> int | None:
        """The epoch that the object has, if it shows one."""
        slots = [(self._user_object, "epoch"), *self._numbers]
        values = (_unboxed(_get(*slot)) for slot in slots)
        return next((value for value in values if type(value) is int), None)

    def has_been_set(self) -> bool:
        """Whether the object has an epoch above 0 that is not the one its class begins with."""
        number, kind = self.number(), type(self._user_object)
        if number is None or number <= 0:
            return False
        names = ["epoch", *(name for _, name in self._numbers)]
        first = [getattr(kind, name, None) for name in names]
        for function in objects.methods(kind, "__init__"):
            steps = objects.instructions(function.__code__)
            if any(isinstance(holder, dict) for holder, _ in self._numbers):
                first += function.__code__.co_consts
            first += [a.argval for a, b in zip(steps, steps[2:], strict=False) if b.argval in names]
        return not any(type(value) is int and value == number for value in first)
