"""What each of two ranks gets when rank 0 also uses the loader on its own. For torchrun."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import feedline

ORDERS = {
    "shard": lambda: {"shuffle": True, "shard": True, "seed": 0},
    "drawn seed": lambda: {"shuffle": True, "shard": "exact"},
    "sampler": lambda: {"sampler": DistributedSampler(range(80)), "seed": 0},
}
ALONE = {
    "nothing": lambda loader: None,
    "peek": lambda loader: next(iter(loader)),
    "many peeks": lambda loader: [next(iter(loader)) for _ in range(4)],
    "own pass": list,
    "other epoch": lambda loader: loader.set_epoch(5),
}
HABITS = [*ALONE, "peek, barrier", "own pass, barrier", "own pass, set_epoch"]


def run(order, habit):
    loader, epochs = feedline.DataLoader(range(80), 2, **ORDERS[order]()), []
    if not dist.get_rank():
        ALONE[habit.partition(",")[0]](loader)
    if habit.endswith("barrier"):
        dist.barrier()
    for epoch in range(3):
        if habit.endswith("set_epoch"):
            loader.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            epochs[-1] += batch.tolist()
            dist.all_reduce(torch.zeros(1))  # As a backward pass does.
    return epochs


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (RuntimeError, ValueError) as error:
        return str(error)
    finally:
        dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    found = {
        f"{order}: {habit}": outcome(run, order, habit) for order in ORDERS for habit in HABITS
    }
    found["unequal seeds"] = outcome(iter, feedline.DataLoader(range(4), seed=rank, shard=True))
    Path(f"{rank}.json").write_text(json.dumps(found))
    time.sleep(0.5)  # torch 2.6 can deadlock if a group is destroyed right after a collective.
    dist.destroy_process_group()
