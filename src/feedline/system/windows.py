"""Windows' anonymous shared memory, and its way to share a file that deletes itself.

Its files would not do for memory: they are not sparse, and cannot be deleted while mapped.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import msvcrt
import os
import sys
import weakref
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.system.mapping import array_at

assert sys.platform == "win32"  # Type checkers skip the rest elsewhere.

#: How far a section can grow, unless it was given a capacity. It is the limit on a batch's size.
_GROWING_CAPACITY_BYTES = 16 << 30

_INVALID_HANDLE = HANDLE(-1).value
_PAGE_READWRITE = 0x04
_SEC_RESERVE, _SEC_COMMIT = 0x400_0000, 0x800_0000
_MEM_COMMIT = 0x1000
_FILE_MAP_COPY, _FILE_MAP_WRITE, _FILE_MAP_READ = 1, 2, 4
_GENERIC_READ_WRITE = 0xC000_0000
_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING = 3
_INFINITE = _WAIT_FAILED = 0xFFFF_FFFF
_ERROR_COMMITMENT_LIMIT = 1455

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def _bind(name: str, result: Any, *parameters: Any, failure: Any = None) -> Any:
    """A function of the kernel's that raises `OSError` in place of returning `failure`."""

    def check(value: Any, *call: Any) -> Any:
        if value != failure:
            return value
        error = ctypes.WinError(ctypes.get_last_error())
        if error.winerror == _ERROR_COMMITMENT_LIMIT:
            raise OSError(errno.ENOMEM, f"cannot get shared memory: {error.strerror}")
        raise error

    function = _kernel[name]
    function.restype, function.argtypes, function.errcheck = result, parameters, check
    return function


_create_section = _bind("CreateFileMappingW", HANDLE, HANDLE, c_void_p, *[DWORD] * 3, LPCWSTR)
_open_section = _bind("OpenFileMappingW", HANDLE, DWORD, BOOL, LPCWSTR)
_map_view = _bind("MapViewOfFile", c_void_p, HANDLE, DWORD, DWORD, DWORD, c_size_t)
_unmap_view = _bind("UnmapViewOfFile", BOOL, c_void_p, failure=0)
_allocate = _bind("VirtualAlloc", c_void_p, c_void_p, c_size_t, DWORD, DWORD)
_query = _bind("VirtualQuery", c_size_t, c_void_p, c_void_p, c_size_t, failure=0)
_create_mutex = _bind("CreateMutexW", HANDLE, c_void_p, BOOL, LPCWSTR)
_wait_for = _bind("WaitForSingleObject", DWORD, HANDLE, DWORD, failure=_WAIT_FAILED)
_release_mutex = _bind("ReleaseMutex", BOOL, HANDLE, failure=0)
_close_handle = _bind("CloseHandle", BOOL, HANDLE, failure=0)
_FILE_PARAMETERS = (LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
_create_file = _bind("CreateFileW", HANDLE, *_FILE_PARAMETERS, failure=_INVALID_HANDLE)


class _PagesAlike(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION: a run of pages that are in one state."""

    _fields_ = (
        *(("base", c_void_p), ("allocation", c_void_p), ("allocation_protection", DWORD)),
        *(("size", c_size_t), ("state", DWORD), ("protection", DWORD), ("kind", DWORD)),
    )


class Section:
    """A `Segment` with a name but no file. It reserves its capacity, and commits what is used."""

    fd: int | None = None
    can_lock = True

    def __init__(self, handle: int, name: str, capacity: int) -> None:
        self._handle, self._name, self._capacity = handle, name, capacity
        self.address = name, capacity
        self._views: list[NDArray[np.uint8]] = []
        self.close = weakref.finalize(self, _close_section, handle, self._views)

    @classmethod
    def create(cls, size: int, capacity: int) -> Section:
        name, capacity = f"feedline-{os.urandom(16).hex()}", capacity or _GROWING_CAPACITY_BYTES
        flags = _PAGE_READWRITE | (_SEC_COMMIT if size == capacity else _SEC_RESERVE)
        handle = _create_section(_INVALID_HANDLE, None, flags, *divmod(capacity, 1 << 32), name)
        section = cls(handle, name, capacity)
        section.grow(size)
        return section

    @classmethod
    def open(cls, name: str, capacity: int) -> Section:
        return cls(_open_section(_FILE_MAP_READ | _FILE_MAP_WRITE, False, name), name, capacity)

    @property
    def _whole(self) -> NDArray[np.uint8]:
        if not self._views:
            self._views.append(self.map(self._capacity))
        return self._views[0]

    @property
    def size(self) -> int:
        first = _PagesAlike()
        _query(self._whole.ctypes.data, ctypes.byref(first), ctypes.sizeof(first))
        return min(int(first.size), self._capacity) if first.state == _MEM_COMMIT else 0

    def grow(self, size: int, spare: int = 0) -> None:
        if size > self._capacity:
            raise MemoryError(
                f"on Windows, a batch from a worker cannot exceed {self._capacity >> 30} GiB. "
                "Use a smaller batch_size."
            )
        if self.size < size:
            self.commit(0, min(size + spare, self._capacity))

    def commit(self, offset: int, size: int) -> None:
        if size:
            _allocate(self._whole.ctypes.data + offset, size, _MEM_COMMIT, _PAGE_READWRITE)

    def write(self, data: memoryview, offset: int) -> None:
        self.commit(offset, len(data))
        self._whole[offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    def map(self, size: int, *, private: bool = False) -> NDArray[np.uint8]:
        if not self.close.alive:  # Its handle may stand for something else by now.
            raise OSError(errno.EBADF, "the shared memory is closed")
        address = _map_view(
            self._handle, _FILE_MAP_COPY if private else _FILE_MAP_WRITE, 0, 0, size
        )
        return array_at(address, size, functools.partial(_unmap_view, address))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        mutex = _create_mutex(None, False, f"{self._name}-lock")
        try:
            _wait_for(mutex, _INFINITE)  # It succeeds too if the holder has died.
            try:
                yield
            finally:
                _release_mutex(mutex)
        finally:
            _close_handle(mutex)


def _close_section(handle: int, views: list[NDArray[np.uint8]]) -> None:
    views.clear()
    _close_handle(handle)


def open_shared(path: str) -> int:
    """Open a file that its creator has marked for deletion on closing, which `os.open` cannot."""
    access, sharing = _GENERIC_READ_WRITE, _SHARE_READ_WRITE_DELETE
    handle = _create_file(path, access, sharing, None, _OPEN_EXISTING, 0, None)
    return msvcrt.open_osfhandle(handle, os.O_RDWR | os.O_NOINHERIT)
