"""Keeps libraries' thread pools from competing with the workers, and from changing results."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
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


def _threaded_blas() -> list[tuple[Any, int]]:
    counts = [(blas, blas.get_num_threads()) for blas in _blas_libraries(len(sys.modules))]
    return [(blas, count) for blas, count in counts if count != 1]


def limit_in_worker() -> None:
    torch.set_num_threads(1)  # OpenMP too.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)


class OneThread:
    """Limits torch and BLAS to one thread, since long sums round differently with several."""

    def __init__(self) -> None:
        self._torch_threads, self._blas = torch.get_num_threads(), _threaded_blas()

    def apply(self) -> None:
        if self._torch_threads != 1:
            torch.set_num_threads(1)
        for blas, _ in self._blas:
            _set_threads(blas, 1)

    def undo(self) -> None:
        if self._torch_threads != 1:
            torch.set_num_threads(self._torch_threads)
        for blas, count in self._blas:
            _set_threads(blas, count)
