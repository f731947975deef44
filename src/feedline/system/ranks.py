"""This process's place among the ranks of a distributed job.

The process group knows it for certain. Datasets are often made before the group is, when only the
launcher's environment variables tell.
"""

import math
import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from feedline.system import host

_USUAL_RANKS_PER_NODE = 8


class Rank(NamedTuple):
    number: int
    world_size: int


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    """The size of the process group, or 1 without one."""
    return dist.get_world_size() if has_group() else 1


def own_rank() -> int:
    """The rank in the process group, or 0 without one."""
    return dist.get_rank() if world_size() > 1 else 0


def _number_in(name: str) -> int | None:
    # Slurm writes "4(x2)" for four tasks on each of two nodes.
    digits = os.environ.get(name, "").partition("(")[0].partition(",")[0]
    return int(digits) if digits.isdigit() else None


def job_size() -> int:
    """Like `world_size`, but before there is a group it is what the launcher says."""
    return world_size() if has_group() else _number_in("WORLD_SIZE") or 1


def rank_in_job() -> Rank | None:
    """None unless the group, or else the launcher, says that this process is one of several."""
    number = own_rank() if has_group() else _number_in("RANK")
    if number is None:
        number = _number_in("LOCAL_RANK")
    size = job_size()
    return Rank(number, size) if number is not None and size > max(number, 1) else None


def local_ranks() -> int:
    """How many training processes share this machine: the launcher's count, or an estimate."""
    if count := _number_in("LOCAL_WORLD_SIZE"):
        return count
    # These count 1 where their one task is another launcher.
    for name in ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"):
        if (count := _number_in(name) or 1) > 1:
            return count
    if world_size() > 1:  # Under `mp.spawn`, nothing says.
        return min(world_size(), torch.cuda.device_count() or world_size())
    return min(job_size(), _USUAL_RANKS_PER_NODE)


def cores_per_rank() -> int:
    return max(1, math.ceil(host.usable_cores() / local_ranks()))
