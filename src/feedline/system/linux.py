"""Linux's versions of the functions in `portable`, which documents them."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedline.system import portable
from feedline.system.mapping import array_at

CAN_PRIVATISE = True
CAN_FORK_SAFELY = True

_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_POPULATE_READ = 22
_PR_GET_DUMPABLE = 3
_FUTEX_CALL = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}.get(os.uname().machine)
_FUTEX_PRIVATE = 128  # No other process can end such a wait.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD_BYTES = 32 << 20  # glibc refuses more.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def usable() -> bool:
    """Whether other processes can open our descriptors in /proc; not after a `setuid`."""
    return (
        hasattr(_libc, "memfd_create")
        and os.path.isdir("/proc/self/fd")
        and _libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1
    )


def memfd(name: str) -> int:
    # The Pythons of conda and uv are built for an old glibc, and lack `os.memfd_create`.
    fd: int = _libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC)
    if fd == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot create shared memory: {os.strerror(code)}")
    return fd


def create_memory_file() -> tuple[int, str]:
    fd = memfd("feedline")
    # /proc may belong to another pid namespace than `os.getpid()` does.
    return fd, f"/proc/{os.readlink('/proc/self')}/fd/{fd}"


def remove_memory_file(path: str) -> None:
    """A memfd has no name to remove."""


def _mmap(address: int | None, size: int, flags: int, fd: int) -> int:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    result: int = _libc.mmap(address, size, protection, flags | _MAP_NORESERVE, fd, 0)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    return result


def map_file(fd: int, size: int, private: bool) -> NDArray[np.uint8]:
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _mmap(None, size, flags, fd)
    return array_at(address, size, functools.partial(_libc.munmap, address, size))


def privatise(mapping: NDArray[np.uint8], fd: int) -> None:
    _mmap(mapping.ctypes.data, mapping.size, mmap.MAP_PRIVATE | _MAP_FIXED, fd)


def mapped_path(mapping: NDArray[np.uint8]) -> str | None:
    start = mapping.ctypes.data
    end = start + mapping.size + -mapping.size % mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{end:x}")  # May end in " (deleted)".
    except OSError:
        return None


def prefault(memory: NDArray[np.uint8]) -> None:
    # Only advice: where it fails (before Linux 5.14), the pages fault in one by one. For shared
    # memory the read variant gives writable pages too, and maps sixteen at a time.
    address = memory.ctypes.data
    before = address % mmap.PAGESIZE
    _libc.madvise(address - before, memory.size + before, _MADV_POPULATE_READ)


def keep_heap() -> None:
    if hasattr(_libc, "mallopt"):  # musl has none.
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 * _LARGEST_MMAP_THRESHOLD_BYTES)


def end_with_trainer(lifeline: socket.socket, trainer_pid: int) -> None:
    # The kernel sends the signal, so it works while a C call holds the GIL. PR_SET_PDEATHSIG
    # would not do: it follows the forking thread, and under forkserver the wrong process.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        lifeline.recv(1)
        os._exit(1)  # It closed before we asked.


def is_running(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")


def threads_waiting_for_each_other(pid: int) -> list[portable.WaitingThread]:
    threads = []
    try:
        for folder in sorted(Path(f"/proc/{pid}/task").iterdir()):
            call, _, operation, _, timeout, *_ = (folder / "syscall").read_text().split()
            if int(call) != _FUTEX_CALL or not int(operation, 16) & _FUTEX_PRIVATE:
                return []
            switches = _counter(folder / "status", "voluntary_ctxt_switches")
            threads.append(portable.WaitingThread(int(folder.name), switches, timeout != "0x0"))
    except (OSError, ValueError):  # It is running or has ended, or we may not look.
        return []
    return threads


def open_files() -> dict[int, str]:
    return {int(fd): f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")}


def task_queue() -> tuple[socket.socket, socket.socket] | None:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """This process's groups, v1 and v2, and their ancestors, whose limits bind it too."""
    with contextlib.suppress(FileNotFoundError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(group.lstrip("/"))
                # Some kernels list "cpuacct,cpu" for the folder "cpu,cpuacct". "cpu" links to it.
                for mount in {controllers, controllers and controller}:
                    for level in (relative, *relative.parents):
                        yield root / mount / level


def _numbers(file: Path) -> list[int]:
    """A control file's numbers; none if it is absent or says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def _counter(file: Path, name: str) -> int:
    with contextlib.suppress(OSError):
        for line in file.read_text().splitlines():
            if line.startswith((f"{name} ", f"{name}:")):
                return int(line.split()[1])
    return 0


_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> float:
    cores: float = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu", _CGROUP_ROOT, _CGROUP_MEMBERSHIP):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, quota[0] / quota[1])
    return cores


def free_memory() -> int:
    free = portable.free_memory()
    for group in _cgroups("memory", _CGROUP_ROOT, _CGROUP_MEMBERSHIP):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _numbers(group / limit_file)) and (used := _numbers(group / usage_file)):
                # The usage includes the page cache, which the kernel gives back on demand.
                cache = sum(
                    _counter(group / "memory.stat", f"{prefix}{kind}_file")
                    for kind in ("active", "inactive")
                )
                free = min(free, limit[0] - used[0] + cache)
    return max(free, 0)


def oom_kills() -> int:
    return _counter(Path("/proc/vmstat"), "oom_kill")


def runnable_seconds() -> float:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except OSError:
        return 0.0


def peak_memory() -> int:
    status = Path("/proc/self/status")
    # Batch memory has a budget of its own, and mapped files belong to the page cache.
    mapped = _counter(status, "RssShmem") + _counter(status, "RssFile")
    return (_counter(status, "VmHWM") - mapped) * 1024
