"""This process's place among the ranks of a distributed job."""

import os

import torch
import torch.distributed as dist


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def local_ranks() -> int:
    """How many training processes share this machine, as their launcher says."""
    for name in (
        "LOCAL_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS",
        "SLURM_STEP_TASKS_PER_NODE",
    ):
        # Slurm writes "4(x2)" for four tasks on each of two nodes.
        count = os.environ.get(name, "").partition("(")[0].partition(",")[0]
        if count.isdigit() and int(count) > (name != "LOCAL_WORLD_SIZE"):
            return int(count)
    ranks = world_size()  # Under `mp.spawn`, nothing says.
    return min(ranks, torch.cuda.device_count() or ranks) if ranks > 1 else 1
