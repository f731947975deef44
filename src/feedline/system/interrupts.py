"""Clean-up that Ctrl-C cannot cut short."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def restoring(function: Callable[[], T], restore: Callable[[], object]) -> T:
    """Call `function`, then `restore`, which must be harmless to repeat.

    A `finally` alone, or a context manager, is left half done by an interrupt that lands in it.
    """
    try:
        try:
            return function()
        finally:
            restore()
    except BaseException:
        restore()
        raise
