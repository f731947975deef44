"""What the trainer and a worker say to each other.

    trainer                                    worker
    SETUP    a `Setup`, once per dataset       READY     the dataset is loaded
    TASK     a `Request`                          REPLY     a `Reply`; several if the task is slow
    FORGET   addresses of dropped segments
    RELEASE  drop the dataset                  RELEASED  a forked worker exits instead

A message is a pickled pair of its kind and its content. Tasks for any worker go through a shared
queue instead, each after its number, which the kernel copies straight to the taker's board.
"""

from __future__ import annotations

import pickle
import struct
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.result import Cost
from feedline.batch.task import Task
from feedline.system.segment import Address
from feedline.transport import codec
from feedline.transport.shipping import Parcel

SETUP, TASK, FORGET, RELEASE, READY, REPLY, RELEASED = range(7)
#: How an item of a reply holds its outcomes.
PACKED, SINGLE, PART = range(3)

TASK_NUMBER = struct.Struct("q")
LARGEST_SHARED_TASK_BYTES = 64 << 10


class Surroundings(NamedTuple):
    """What a new process would inherit, for one that was kept from an earlier epoch."""

    folder: str
    environment: dict[str, str]
    import_path: list[str]


class Setup(NamedTuple):
    worker_id: int
    num_workers: int
    #: None for a forked worker, which has the recipe already.
    parcel: Parcel | None
    surroundings: Surroundings | None


class Request(NamedTuple):
    number: int
    task: Task
    segment: Address
    #: For a part of a batch: its rows, and the size of the whole.
    part: tuple[slice, int] | None


class Reply(NamedTuple):
    request: int
    outcomes: int
    items: list[tuple[int, Any]]
    used_bytes: int
    notes: list[Any]
    #: Only in a task's last reply, as are the fields below.
    cost: Cost | None = None
    span: tuple[float, float] = (0, 0)
    reusable: bool = True


def pack_request(request: Request) -> bytes:
    """In plain values where it can be, since every class in a pickle costs a microsecond."""
    number, task, segment, part = request
    if type(task.keys) is not np.ndarray or type(task.positions) is not range:
        return codec.dumps((TASK, (number, tuple(task), tuple(segment), part, None)))
    epoch, numbers, keys, positions, *rest = task
    numbers, positions = ((r.start, r.stop, r.step) for r in (numbers, positions))  # type: ignore
    fields = (epoch, numbers, keys.tobytes(), positions, *rest)
    return pickle.dumps((TASK, (number, fields, tuple(segment), part, keys.shape)))


def unpack_request(content: Any) -> Request:
    number, fields, segment, part, shape = content
    if shape is not None:
        epoch, numbers, keys, positions, *rest = fields
        keys = np.ndarray(shape, np.int64, bytearray(keys))
        fields = (epoch, range(*numbers), keys, range(*positions), *rest)
    return Request(number, Task(*fields), Address(*segment), part)
