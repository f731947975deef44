"""The data files that this process keeps open: a bounded number, over all its datasets."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from feedline.storage.interface import File

MOST_OPEN_FILES = 128

_Handle = TypeVar("_Handle")
# Oldest first. A handle closes when it is dropped, so a thread that is reading keeps its own open.
_handles: weakref.WeakKeyDictionary[File, dict[Any, Any]] = weakref.WeakKeyDictionary()


def handle(file: File, opener: Callable[[str], _Handle], anew: bool = False) -> _Handle:
    """What `opener` made of the file's path, kept until the file is dropped or has to make room."""
    opened = _handles.get(file)
    if opened is None:
        while len(_handles) >= MOST_OPEN_FILES:
            with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # Another thread's.
                del _handles[next(iter(_handles))]
        opened = _handles[file] = {}
    if anew:
        opened.pop(opener, None)
    if (found := opened.get(opener)) is None:
        found = opened[opener] = opener(file.path)
    return found
