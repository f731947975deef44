"""Tells the user's code from libraries, and names places in it."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from typing import NamedTuple

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_TORCH = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
_TRACE_LINE = re.compile(r'File "(.*)", line (\d+)')
_LONGEST_MESSAGE = 300


class Place(NamedTuple):
    """A line of code, which prints as file:line."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"


@functools.cache
def _ownership(file: str) -> int:
    """2 for the user's code, 1 for a library that may hold their dataset, 0 for any other."""
    if file.startswith((_OURS, _TORCH, "<frozen", "<built-in", "<thread")):
        return 0
    if _INSTALLED.intersection(file.split(os.sep)):
        return 1
    return 0 if file.startswith(_STANDARD) else 2


def blame(stack: Iterable[Place]) -> Place | None:
    """Of a stack, outermost first: the user's innermost line, or else a library's outermost."""
    places = list(stack)
    own = [place for place in places if _ownership(place.file) == 2]
    return own[-1] if own else next((p for p in places if _ownership(p.file) == 1), None)


def in_trace(text: str) -> list[Place]:
    return [Place(file, int(line)) for file, line in _TRACE_LINE.findall(text)]


def origin(error: BaseException) -> Place | None:
    """The place to blame for an error. A worker's error has its traceback in its text."""
    return blame(in_trace("".join(traceback.format_exception(error, chain=False))))


def brief(error: BaseException) -> str:
    """An error and where it arose, in one line."""
    message = f"{type(error).__name__}: {error}"
    if "Original Traceback" in message:
        lines = message.partition("Original Traceback")[2].splitlines()[1:]
        message = next((line for line in lines if line[:1].strip()), message)
    place = origin(error)
    return message.splitlines()[0][:_LONGEST_MESSAGE] + (f" (at {place})" if place else "")
