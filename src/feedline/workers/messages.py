"""What the trainer and a worker say to each other.

    trainer                                    worker
    SETUP   a `Setup`, once                    READY  the dataset is loaded; names libraries
    TASK    a `Request`                        REPLY  a `Reply`; several if the task is slow
    FORGET  addresses of dropped segments      ERROR  the text of an error that ends the epoch
    EXIT    no more tasks will come            REFUSED  a library's words against being forked
                                               UNBORN  from a template that could not fork it

A message is a pickled pair of its kind and its content. Tasks for any worker go through a shared
queue instead, each after its number, which the kernel copies straight to the taker's board.
"""

from __future__ import annotations

import itertools
import pickle
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.result import Cost, Deferred, Failure
from feedline.batch.task import Task
from feedline.system.segment import Address
from feedline.transport import codec

SETUP, TASK, FORGET, EXIT, READY, REPLY, ERROR, REFUSED, UNBORN = range(9)
#: How an item of a reply holds its outcomes.
PACKED, SINGLE, PART = range(3)

TASK_NUMBER = struct.Struct("q")
LARGEST_SHARED_TASK_BYTES = 64 << 10


class Request(NamedTuple):
    """A task on its way to a worker, with the segment that its batches go to."""

    number: int
    task: Task
    segment: Address
    #: For a part of a batch: its rows, and the size of the whole.
    part: tuple[slice, int] | None


class Reply(NamedTuple):
    """Some of a request's outcomes, still encoded. The pool makes a `Result` of it."""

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
        return codec.dumps((TASK, (number, tuple(task), segment, part, None)))
    epoch, numbers, keys, positions, *rest = task
    numbers, positions = ((r.start, r.stop, r.step) for r in (numbers, positions))  # type: ignore
    fields = (epoch, numbers, keys.tobytes(), positions, *rest)
    return pickle.dumps((TASK, (number, fields, segment, part, keys.shape)))


def unpack_request(content: Any) -> Request:
    number, fields, segment, part, shape = content
    if shape is not None:
        epoch, numbers, keys, positions, *rest = fields
        keys = np.ndarray(shape, np.int64, bytearray(keys))
        fields = (epoch, range(*numbers), keys, range(*positions), *rest)
    return Request(number, Task(*fields), segment, part)


def decode_outcomes(reply: Reply, task: Task, memory: Any, copy: bool) -> list[Any]:
    """A reply's outcomes. Large arrays are views of the segment's `memory`, unless `copy`."""
    # The batches of a longer task are small, and their segment may still be growing.
    several = len(task.numbers) > 1

    def decode(item: tuple[int, Any]) -> Iterable[Any]:
        form, encoded = item
        if form == PACKED:
            return codec.unpack(codec.decode(encoded, memory, copy or several))
        try:
            return [codec.decode(encoded, memory, copy or several)]
        except Exception as error:
            return [Failure(error, "unpickling a batch that a worker sent")]

    outcomes = itertools.chain.from_iterable(map(decode, reply.items))
    return [Deferred(outcomes)] * reply.outcomes if several else list(outcomes)
