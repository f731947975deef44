"""Shared memory where each worker shows what it holds, readable after its death or in a stall."""

from __future__ import annotations

import faulthandler
import os
import signal
import time

from feedline.fetch.fetcher import NO_ROW, ROW, STOP
from feedline.system.segment import Address, create_segment, open_segment
from feedline.workers.local.child import Child

#: The cell with the number of the request that a worker holds. The fetcher's come before it.
TASK = STOP + 1
NO_TASK = -1
SLOTS = 2048

_SLOT_BYTES = 128
_STACK_BYTES = 256 << 10
# Ignored by default, so harmless to a worker that is still starting.
_STACK_SIGNAL = getattr(signal, "SIGURG", None)


class Board:
    """A slot for each worker: a few integer cells, and room for its Python stacks.

    `faulthandler` writes only to files, so there are no stacks where the segment is none.
    """

    def __init__(self, address: Address | None = None) -> None:
        size = SLOTS * _SLOT_BYTES
        self.segment = create_segment(size, size) if address is None else open_segment(address)
        self._memory = self.segment.map(size).data

    def cells(self, slot: int) -> memoryview[int]:
        return self._memory[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES].cast("q")

    def reset(self, slot: int) -> None:
        cells = self.cells(slot)
        cells[ROW], cells[STOP], cells[TASK] = NO_ROW, 0, NO_TASK

    def close(self) -> None:
        self.segment.close()
        del self._memory

    def write_stacks_here(self, slot: int) -> None:
        """In a worker: on a crash or on request, from C, so even while the GIL is stuck."""
        if (fd := self.segment.fd) is not None:
            os.lseek(fd, _stacks_offset(slot), os.SEEK_SET)
            faulthandler.enable(fd)
            if _STACK_SIGNAL:
                faulthandler.register(_STACK_SIGNAL, fd)

    def request_stacks(self, children: list[Child]) -> None:
        if _STACK_SIGNAL and children:
            for child in children:
                child.signal(_STACK_SIGNAL)
            time.sleep(0.1)

    def read_stacks(self, slot: int) -> str:
        """What the worker has written since the last call."""
        if (fd := self.segment.fd) is None:
            return ""
        written = os.pread(fd, _STACK_BYTES, _stacks_offset(slot)).rstrip(b"\0")
        os.pwrite(fd, bytes(len(written)), _stacks_offset(slot))
        text = written.strip(b"\0").decode(errors="replace").partition("\nExtension modules")[0]
        # Frames below ours belong to `multiprocessing` and, after a fork, to the trainer.
        return "\n\n".join(map(_above_worker_loop, text.split("\n\n"))).strip()


def _stacks_offset(slot: int) -> int:
    return SLOTS * _SLOT_BYTES + slot * _STACK_BYTES


def _above_worker_loop(stack: str) -> str:
    lines = stack.splitlines()
    ours = os.path.join("feedline", "workers", "")
    return "\n".join(lines[: next((n for n, line in enumerate(lines) if ours in line), None)])
