"""What the trainer and a worker say to each other.

    trainer                                    worker
    SETUP    a `Setup`, once per dataset       READY     the dataset is loaded
    TASK     a `Task`                          REPLY     a `Reply`; several if the task is slow
    FORGET   addresses of dropped segments
    RELEASE  drop the dataset                  RELEASED  a forked worker exits instead

A message is a pickled pair of its kind and its content. Tasks for any worker go through a shared
queue instead, each after its number, which the kernel copies straight to the taker's board.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from feedline.fetch.work import Cost, Run
from feedline.system.segment import Address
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


class Task(NamedTuple):
    number: int
    run: Run
    segment: Address
    #: For a part of a batch: its rows, and the size of the whole.
    part: tuple[slice, int] | None


class Reply(NamedTuple):
    task: int
    outcomes: int
    items: list[tuple[int, Any]]
    used_bytes: int
    notes: list[Any]
    #: Only in a task's last reply, as are the fields below.
    cost: Cost | None = None
    span: tuple[float, float] = (0, 0)
    reusable: bool = True
