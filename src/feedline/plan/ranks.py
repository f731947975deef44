"""This process's place among the ranks of `torch.distributed`."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch.distributed as dist


class Share(NamedTuple):
    """Rank r of R takes the items r, r + R, r + 2R and so on of one global order."""

    rank: int = 0
    ranks: int = 1
    #: Whether the last items go to some ranks only, rather than being padded or dropped.
    exact: bool = False

    def items(self, total: int, batch_size: int, drop_last: bool) -> int:
        """How many of so many items this rank takes."""
        if drop_last and not self.exact:
            return total // (batch_size * self.ranks) * batch_size
        return -(-(total - (self.rank if self.exact else 0)) // self.ranks)


def share_for(shard: bool | str) -> Share:
    if not shard:
        return Share()
    if dist.is_available() and dist.is_initialized():
        return Share(dist.get_rank(), dist.get_world_size(), shard == "exact")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RuntimeError(
            f"shard={shard!r} needs torch.distributed.init_process_group() before the first epoch: "
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, and every rank would load everything"
        )
    return Share(exact=shard == "exact")


def agree_on_seed(seed: int, explicit: bool, share: Share) -> int:
    """Rank 0's seed. Every rank must call this."""
    if share.ranks == 1:
        return seed
    seeds: list[Any] = [None] * share.ranks
    dist.all_gather_object(seeds, (seed, explicit))
    if any(given and other != seeds[0][0] for other, given in seeds):
        raise ValueError(
            "with shard=, all ranks split one order, so they need the same seed=; "
            f"they have {[other for other, _ in seeds]}"
        )
    return int(seeds[0][0])
