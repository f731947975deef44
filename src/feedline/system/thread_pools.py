"""Keeps libraries' thread pools from competing with the workers, and from changing results."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import threadpoolctl
import torch

_OPENBLAS_COUNT = "blas_cpu_number"


@functools.lru_cache(maxsize=1)
def _blas_libraries(modules_imported: int) -> list[Any]:
    """Looking takes milliseconds, and only an import can change the answer."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(blas: Any, count: int) -> None:
    # After a fork, OpenBLAS's own setter starts all its threads, which then spin for 0.1 s.
    if getattr(blas, "threading_layer", "") == "pthreads" and hasattr(blas.dynlib, _OPENBLAS_COUNT):
        ctypes.c_int.in_dll(blas.dynlib, _OPENBLAS_COUNT).value = count
    else:
        blas.set_num_threads(count)


def find_libraries() -> None:
    """Call before forking, so that each worker need not look."""
    _blas_libraries(len(sys.modules))


def _limit_blas() -> list[tuple[Any, int]]:
    counts = [(blas, blas.get_num_threads()) for blas in _blas_libraries(len(sys.modules))]
    changed = [(blas, count) for blas, count in counts if count != 1]
    for blas, _ in changed:
        _set_threads(blas, 1)
    return changed


def limit_in_worker(seeded: bool) -> None:
    torch.set_num_threads(1)  # OpenMP too.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)
    # BLAS rounds long sums differently with fewer threads, and torch's workers leave it alone.
    if seeded:
        _limit_blas()


@contextlib.contextmanager
def as_in_seeded_worker() -> Iterator[None]:
    torch_threads, changed = torch.get_num_threads(), _limit_blas()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(torch_threads)
        for blas, count in changed:
            _set_threads(blas, count)
