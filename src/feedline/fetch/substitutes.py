"""Which samples may stand in for a bad one, under `on_error="skip"`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from feedline.batch.task import Task
from feedline.randomness.generators import mix

_TRIES = 64


def candidates(task: Task, keys: list[Any], row: int, position: int) -> Iterator[Any]:
    """Keys to try in turn. They depend on the plan alone, never on the worker or the time."""
    substitutes = task.substitutes or ()
    if type(substitutes) is range:
        return (mix(task.epoch, position, attempt) % len(substitutes) for attempt in range(_TRIES))
    # Other indices may be held out for validation, so use only what the sampler has given.
    return iter([*keys[row + 1 :], *keys[:row], *substitutes])
