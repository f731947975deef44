"""Keeps the shortcuts that imitate another library honest, since that library may change."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from feedline.system.interrupts import restoring

#: The imitations that have differed from their library, in this process or in one of its workers.
#: None of them is used again.
failed: set[str] = set()


class Obstacle(Exception):
    """Says, in words for the user, why a shortcut does not apply."""


def describe_failure(imitated: str) -> str:
    return f"the shortcut for {imitated} differed from the installed library, and is turned off"


def is_unpatched(instance: Any, *methods: str) -> bool:
    """Whether these methods are still those of the package that defines the instance's class."""
    kind = type(instance)
    package = kind.__module__.partition(".")[0]
    for name in methods:
        # `functools.wraps` copies a function's names, but not its globals.
        home = getattr(getattr(kind, name, None), "__globals__", {}).get("__name__", "")
        if home.partition(".")[0] != package or name in vars(instance):
            return False
    return True


def has_usual_defaults() -> bool:
    """Whether new tensors are float32 on the CPU, and no mode intercepts torch's calls."""
    has_mode = torch.overrides.has_torch_function((None,))
    return not has_mode and torch.get_default_dtype() is torch.float32


def _contents(tensor: torch.Tensor) -> tuple[Any, ...]:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return tensor.device, tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def are_identical(one: Any, other: Any) -> bool:
    """Whether two samples or batches have the same types, order and bits."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Mapping):
        return are_identical(list(one.items()), list(other.items()))
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(are_identical, one, other))
    if isinstance(one, torch.Tensor):
        return _contents(one) == _contents(other)
    if hasattr(one, "tobytes"):  # An array, or Pillow's image.
        one, other = np.asarray(one), np.asarray(other)
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    return bool(one == other) or (one != one and other != other)  # Both may be NaN.


class Imitation:
    """One source's use of a shortcut. Its first uses for each `case` are compared."""

    def __init__(self, imitated: str, comparisons: int) -> None:
        self._imitated, self._comparisons = imitated, comparisons
        self._passed: Counter[Hashable] = Counter()

    def holds(self, case: Hashable, library: Callable[[], Any], ours: Callable[[], Any]) -> bool:
        """Whether the shortcut may be used. Not this time if the library raises or ours is None.

        The two functions must run none of the user's code, and draw only from torch's generator.
        """
        if self._imitated in failed:
            return False
        if self._passed[case] >= self._comparisons:
            return True
        try:
            expected = _rehearsed(library)
        except Exception:
            return False
        try:
            if (imitated := _rehearsed(ours))[0] is None:
                return False
            agrees = are_identical(expected, imitated)
        except Exception:
            agrees = False
        if agrees:
            self._passed[case] += 1
        else:
            failed.add(self._imitated)
            logging.getLogger("feedline").warning("Feedline: %s.", describe_failure(self._imitated))
        return agrees


def _rehearsed(function: Callable[[], Any]) -> tuple[Any, torch.Tensor]:
    """Its result, and the state in which it left torch's generator, which is put back."""
    before = torch.get_rng_state()

    def put_back() -> None:
        if not torch.equal(before, torch.get_rng_state()):
            torch.set_rng_state(before)

    return restoring(lambda: (function(), torch.get_rng_state()), put_back)
