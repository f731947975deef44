"""A rank's share of an order."""

from __future__ import annotations

from typing import NamedTuple

from feedline.system import ranks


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
    if not ranks.has_group() and ranks.job_size() > 1:
        raise RuntimeError(
            f"shard={shard!r} needs torch.distributed.init_process_group() before the first epoch: "
            f"WORLD_SIZE is {ranks.job_size()}, and every rank would load everything"
        )
    return Share(ranks.own_rank(), ranks.world_size(), shard == "exact")
