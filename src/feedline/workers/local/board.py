"""Shared memory where each worker shows what it holds, readable after its death or in a stall."""

from __future__ import annotations

import faulthandler
import os
import signal
import time

from feedline.fetch.fetcher import NO_ROW, ROW, STOP
from feedline.system.segment import Address, Segment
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
    """A slot for each worker: a few integer cells, and room for its Python stacks."""

    def __init__(self, address: Address | None = None) -> None:
        self.segment = Segment(address)
        self.segment.grow(SLOTS * _SLOT_BYTES)
        self._memory = self.segment.map(SLOTS * _SLOT_BYTES).data

    def cells(self, slot: int) -> memoryview[int]:
        return self._memory[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES].cast("q")

    def reset(self, slot: int) -> None:
        cells = self.cells(slot)
        cells[ROW], cells[STOP], cells[TASK] = NO_ROW, 0, NO_TASK

    def close(self) -> None:
        self.segment.close()
        del self._memory

    def _seek_stacks(self, slot: int) -> None:
        os.lseek(self.segment.fd, SLOTS * _SLOT_BYTES + slot * _STACK_BYTES, os.SEEK_SET)

    def write_stacks_here(self, slot: int) -> None:
        """In a worker: on a crash or on request, from C, so even while the GIL is stuck."""
        self._seek_stacks(slot)
        faulthandler.enable(self.segment.fd)
        if _STACK_SIGNAL:
            faulthandler.register(_STACK_SIGNAL, self.segment.fd)

    def request_stacks(self, children: list[Child]) -> None:
        if _STACK_SIGNAL and children:
            for child in children:
                child.signal(_STACK_SIGNAL)
            time.sleep(0.1)

    def read_stacks(self, slot: int) -> str:
        """What the worker has written since the last call."""
        self._seek_stacks(slot)
        written = os.read(self.segment.fd, _STACK_BYTES).rstrip(b"\0")
        self._seek_stacks(slot)
        os.write(self.segment.fd, bytes(len(written)))
        text = written.strip(b"\0").decode(errors="replace").partition("\nExtension modules")[0]
        # Frames below ours belong to `multiprocessing` and, after a fork, to the trainer.
        return "\n\n".join(map(_above_worker_loop, text.split("\n\n"))).strip()


def _above_worker_loop(stack: str) -> str:
    lines = stack.splitlines()
    ours = os.path.join("feedline", "workers", "")
    return "\n".join(lines[: next((n for n, line in enumerate(lines) if ours in line), None)])
