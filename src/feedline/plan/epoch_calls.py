"""Calls `set_epoch` on samplers and datasets, unless the user has.

No attribute tells reliably whether the user called it, so the class's method is wrapped. The
wrapper does nothing extra for objects that no seeded loader uses, and instances stay as they are.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import types
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from feedline.plan.schedule import Schedule, check_fixed_epoch
from feedline.randomness.generators import (
    Generators,
    find_generators,
    global_handles,
    handles_of,
    mix,
)

_SALT = -1


@dataclass
class _Record:
    #: What the user has passed since the last epoch began, as a list of at most one.
    calls: list[Any]
    schedule: weakref.ref[Schedule]
    pid: int = field(default_factory=os.getpid)
    #: Whether a call has used a generator since `drew` was last asked.
    drew: bool = False


_records: dict[int, _Record] = {}
_inside = threading.local()


class _Watched:
    def __init__(self, method: Any) -> None:
        self.__wrapped__ = method

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    __name__ = "set_epoch"

    def __call__(self, instance: Any, *args: Any, **kwargs: Any) -> Any:
        record = _records.get(id(instance))
        if record is None or record.pid != os.getpid():
            return self.__wrapped__(instance, *args, **kwargs)
        if not getattr(_inside, "call", False):
            given = [*args, *kwargs.values()][:1]
            schedule = record.schedule()
            if given and schedule is not None and schedule.fixed is not None:
                check_fixed_epoch(given[0], schedule.fixed)
                return None  # It was told before, and may have moved on to the next epoch.
            record.calls = given
        generators = Generators(global_handles() + handles_of(find_generators(instance)))
        before = generators.fingerprint()
        result = self.__wrapped__(instance, *args, **kwargs)
        record.drew |= generators.fingerprint() != before
        return result


def watch(listeners: Iterable[Any], schedule: Schedule) -> None:
    for listener in listeners:
        if id(listener) in _records:
            _records[id(listener)].schedule = weakref.ref(schedule)
            continue
        with contextlib.suppress(TypeError):  # No weak references, or an immutable class.
            weakref.finalize(listener, _records.pop, id(listener), None)
            # A call from before we looked, as when a new loader is built for every epoch.
            earlier = epoch_attribute(listener)
            _records[id(listener)] = _Record([earlier] if earlier else [], weakref.ref(schedule))
            method = inspect.getattr_static(type(listener), "set_epoch")
            if isinstance(method, types.FunctionType):
                type(listener).set_epoch = _Watched(method)


def epoch_attribute(listener: Any) -> int | None:
    epoch = getattr(listener, "epoch", None)
    return epoch if type(epoch) is int else None


def tell(listener: Any, epoch: int, seed: int | None) -> Any:
    """Returns the number that the listener now has: the user's, if they gave one.

    With a seed, the call draws from that, and leaves the trainer's global generators alone.
    """
    record = _records.get(id(listener))
    if record is not None and record.calls:
        return record.calls.pop()
    generators = Generators([] if seed is None else global_handles())
    _inside.call = True
    try:
        with generators.preserved():
            generators.seed(mix(seed or 0, epoch, _SALT))
            listener.set_epoch(epoch)
    finally:
        _inside.call = False
    return epoch


def drew(listener: Any) -> bool:
    """Whether its latest `set_epoch` was random, so that no copy of it can make the same call."""
    record = _records.get(id(listener))
    if record is None:
        return False
    result, record.drew = record.drew, False
    return result
