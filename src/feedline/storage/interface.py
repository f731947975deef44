"""The interface through which every dataset reaches its files.

Files are read in two ways. One that holds many samples is a `File`: the dataset learns once where
they lie, and then reads ranges, which must fail if the file has changed since. One that holds a
single sample is named by its path, and is read as it is at that moment.

Any method may be called from several threads, and in a forked or pickled copy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices

Bytes = NDArray[np.uint8]


class Stat(NamedTuple):
    """What a storage knows about a path."""

    size: int
    #: Changes when the content does.
    version: object
    is_folder: bool


class File:
    """A file as it was when a dataset was made.

    Make it before reading the file's header, so that a change in between is noticed.
    """

    def __init__(self, storage: Storage, path: str) -> None:
        self.path = path
        self.size, self._version, _ = storage.stat(path)

    def compare(self, size: int, version: object, whole: bool = True) -> None:
        """Raise unless these are still the file's, and the last read was `whole`."""
        if size < self.size:
            raise OSError(
                f"{self.path!r} was truncated from {self.size:,} to {size:,} bytes "
                "after the dataset was made"
            )
        if version != self._version or size != self.size:
            raise OSError(f"{self.path!r} has changed since the dataset was made; make it again")
        if not whole:
            raise OSError(f"{self.path!r} is truncated, or its disk failed to read it")


#: Some files, the number of each range's file (None if there is just one), and each one's offset.
Ranges = tuple[Sequence[File], Indices | None, Indices]


class Storage(ABC):
    """A place that holds files. Each dataset has an instance of its own."""

    @abstractmethod
    def list_folder(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of a folder's files and those of its subfolders, in any order."""

    @abstractmethod
    def stat(self, path: str) -> Stat:
        """Raises `FileNotFoundError` if there is nothing at this path."""

    @abstractmethod
    def check(self, file: File) -> None:
        """Raise if the file has changed."""

    @abstractmethod
    def read_range(self, file: File, offset: int, out: Any) -> None:
        """Fill one buffer of bytes."""

    @abstractmethod
    def read_ranges(self, ranges: Ranges, out: Bytes | list[memoryview]) -> None:
        """Fill a buffer, or a row of an array, from each range. Its size is the range's length."""

    @abstractmethod
    def read_files(self, paths: Sequence[str]) -> list[Bytes]:
        """All of each file, in new memory."""

    @abstractmethod
    def read_files_into(self, paths: Sequence[str], out: Sequence[Sequence[Any]]) -> list[int]:
        """Fill some buffers in turn from the start of each file. Returns the bytes that it had."""

    @property
    @abstractmethod
    def is_slow(self) -> bool:
        """Whether reads wait at present. If not, nobody need work out what to prefetch."""

    @abstractmethod
    def prefetch_ranges(self, ranges: Ranges, sizes: Indices | int) -> None:
        """Start to fetch ranges that will be read next. Never waits, and never raises."""

    @abstractmethod
    def prefetch_files(self, paths: Sequence[str]) -> None:
        """The same for whole files."""
