"""Checks that all ranks split the same order.

It goes through the process group's key-value store, and makes no collective call. So a rank may
look at a batch, or run a whole epoch, while the others wait elsewhere.
"""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from typing import Any

from feedline.system import ranks, torch_private

# A rank that comes later than this makes the comparison by itself.
_PATIENCE_S = 2.0
_MOST_WAITS_IN_VAIN = 3
_POLL_S = 0.001
_seeds_shared: Counter[str] = Counter()
#: For each topic: the count of collective calls at its last use, and its uses at that count.
_uses: dict[str, tuple[int, int]] = {}


class Agreement:
    """One for each loader. `name` is the same on all ranks, and says what the loader reads."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._waits_in_vain = 0
        #: The count of collective calls at which this rank seems to run an epoch on its own.
        self._alone_at: int | None = None
        self._seed: int | None = None
        self._last_claim: Any = None

    def seed(self, seed: int, is_explicit: bool) -> int:
        """Rank 0's seed. A rank without `seed=` waits until rank 0 has begun."""
        store = torch_private.process_group_store()
        if store is None or ranks.world_size() == 1 or seed == self._seed:
            return seed
        _seeds_shared[self.name] += 1
        key = f"{self._prefix}/seed/{_seeds_shared[self.name]}"
        if not ranks.own_rank():
            store.set(key, str(seed))
        elif not is_explicit:
            seed = int(store.get(key))
        if is_explicit and (other := self._compare("seed", self._use("seed"), seed)):
            raise ValueError(
                "with shard=, all ranks split one order, so they need the same seed=; "
                f"rank {ranks.own_rank()} has {seed} and rank {other[0]} has {other[1]}"
            )
        self._seed = seed
        return seed

    def check(self, claim: dict[str, Any], batches: int) -> None:
        """Raise if a neighbour, after as many collective calls and batches, claims otherwise."""
        if torch_private.process_group_store() is None or ranks.world_size() == 1:
            return
        collectives = torch_private.collectives_so_far()
        if batches <= 1:
            # An epoch that is run again with no collective call may be one rank's own business.
            self._alone_at = collectives if claim == self._last_claim else None
            self._last_claim = claim
        if self._alone_at == collectives:
            return
        label = self._use("epoch", is_new=batches <= 1)
        if other := self._compare("epoch", [*label, batches], claim):
            rank, theirs = other
            name = next(name for name in claim if claim[name] != theirs.get(name))
            raise RuntimeError(
                f"the ranks' shares would overlap: their {name} is {claim[name]} on rank "
                f"{ranks.own_rank()}, but {theirs.get(name)} on rank {rank}. If one of them uses "
                "the loader on its own, call set_epoch(epoch) on all ranks before each epoch."
            )

    def _use(self, topic: str, is_new: bool = True) -> list[int]:
        key, collectives = f"{self.name}/{topic}", torch_private.collectives_so_far()
        then, count = _uses.get(key, (None, 0))
        _uses[key] = collectives, (count if then == collectives else 0) + is_new
        return list(_uses[key])

    def _compare(self, topic: str, label: list[int], claim: Any) -> tuple[int, Any] | None:
        """A neighbour whose claim under the same label is another, and that claim."""
        store, rank, size = (
            torch_private.process_group_store(),
            ranks.own_rank(),
            ranks.world_size(),
        )
        store.set(f"{self._prefix}/{topic}/rank{rank}", json.dumps([label, claim]))
        deadline = time.monotonic() + _PATIENCE_S * (self._waits_in_vain < _MOST_WAITS_IN_VAIN)
        for neighbour in sorted({(rank - 1) % size, (rank + 1) % size}):
            key = f"{self._prefix}/{topic}/rank{neighbour}"
            while (theirs := json.loads(store.get(key)) if store.check([key]) else [[]])[0] < label:
                if time.monotonic() > deadline:
                    self._waits_in_vain += 1
                    self._alone_at = label[0]
                    break
                time.sleep(_POLL_S)
            if theirs[0] == label and theirs[1] != claim:
                return neighbour, theirs[1]
        return None
