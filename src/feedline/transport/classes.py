"""Lets a batch refer to a class that cannot be imported, such as one defined in a function."""

from __future__ import annotations

import functools
import pickle
import sys
from typing import Any


def is_importable(definition: Any) -> bool:
    """Whether the class or function is what its own name leads to."""
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


#: In a spawned worker: for each class that came by value, its `id` in the trainer.
trainer_ids: dict[type, int] = {}


def reduce_class(kind: type) -> Any:
    """Refers to a local class, which a worker has only because the trainer has it."""
    if kind not in trainer_ids and (kind.__module__ == "builtins" or is_importable(kind)):
        return NotImplemented
    return _trainer_class, (trainer_ids.get(kind, id(kind)), kind.__name__)


@functools.lru_cache(maxsize=64)  # An entry keeps its class alive, so the id stays its own.
def _trainer_class(identity: int, name: str) -> type:
    pending: list[type] = [object]
    seen = set()
    while pending:
        kind = pending.pop()
        if id(kind) == identity and kind.__name__ == name:
            return kind
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
    raise pickle.UnpicklingError(f"the class {name} was made in a worker, and exists only there")
