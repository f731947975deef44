"""Names a view of an `np.memmap` by its file, so that a pickle need not hold its data."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.system import host
from feedline.system.file_identity import FileIdentity, identify


class MappedRange:
    """The part of a file that an `np.memmap` maps. Its views share it, so a pickle maps it once."""

    def __init__(self, file: FileIdentity, offset: int, size: int) -> None:
        self.file, self._offset, self._size = file, offset, size
        self._mappings: dict[str, NDArray[np.uint8]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedRange, (self.file, self._offset, self._size)

    def map(self, mode: Literal["r", "c"]) -> NDArray[np.uint8]:
        if mode not in self._mappings:
            try:
                memory = np.memmap(self.file.path, np.uint8, mode, self._offset, (self._size,))
            except ValueError:
                self.file.verify()
                raise OSError(f"{self.file.path!r} was truncated after it was mapped") from None
            self.file.verify()
            self._mappings[mode] = memory
        return self._mappings[mode]


class MemmapReference(NamedTuple):
    """An array as a place in a mapped file. It can be pickled, and opened in another process."""

    mapped: MappedRange
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    is_memmap: bool

    @property
    def path(self) -> str:
        return self.mapped.file.path

    def is_current(self) -> bool:
        """Whether the path still leads to the file that was mapped."""
        return self.mapped.file.is_current()

    def open(self, writable: bool = False) -> NDArray[Any]:
        """The array, mapped again. Raises `OSError` if the file is another, or has shrunk.

        A writable one is copy-on-write, so that its edits never reach the user's file.
        """
        memory = self.mapped.map("c" if writable else "r")
        view = np.ndarray(self.shape, self.dtype, memory, self.start, self.strides)
        if self.is_memmap:
            view = view.view(np.memmap)
            vars(view).update(vars(memory))
        return view


#: The range of each mapping that some reference names.
_ranges: weakref.WeakKeyDictionary[mmap.mmap, weakref.ref[MappedRange]]
_ranges = weakref.WeakKeyDictionary()


def reference_to(array: NDArray[Any]) -> MemmapReference | None:
    """None unless a path leads to the array's values.

    So also for a file that was deleted or replaced, and for a copy-on-write map, which may hold
    edits of its own.
    """
    # A slice of a memmap repeats the whole one's `offset`, so find the whole one.
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and array.size):
        return None
    mapped = _ranges[whole.base]() if whole.base in _ranges else None
    if mapped is None or not mapped.file.is_current():
        if whole.mode == "c" or (path := _mapped_path(whole.base, whole.filename)) is None:
            return None
        mapped = MappedRange(identify(path), whole.offset, whole.nbytes)
        _ranges[whole.base] = weakref.ref(mapped)
    start = array.ctypes.data - whole.ctypes.data
    layout = (array.shape, array.strides, array.dtype)
    return MemmapReference(mapped, start, *layout, isinstance(array, np.memmap))


def _mapped_path(mapping: mmap.mmap, name: str | None) -> str | None:
    """The path that leads to the mapped file now. `name` is the one that it was opened under."""
    if path := host.mapped_path(np.frombuffer(mapping, np.uint8)):
        return path if os.path.isfile(path) else None
    if name is None or not os.path.isfile(name):
        return None
    # Windows lets no one replace a mapped file.
    return name if sys.platform == "win32" or _is_held_open(name, mapping.size()) else None


def _is_held_open(path: str, size: int) -> bool:
    """Whether a mapping of a file of this size is of the one at `path`.

    An `mmap.mmap` holds a descriptor but does not say which. So the file must be among the open
    ones of that size, and none of them may have been deleted.
    """
    held = []
    for fd in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            held.append(os.fstat(int(fd)))
    links = {status.st_ino: status.st_nlink for status in held if status.st_size == size}
    return os.stat(path).st_ino in links and all(links.values())
