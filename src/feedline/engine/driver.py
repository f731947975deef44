"""All that a framework's adapter may ask of the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from feedline.engine.engine import Engine
from feedline.options import Config
from feedline.plan import checkpoint, samplers
from feedline.randomness.generators import draw_seed
from feedline.stats import Stats


class Driver:
    """An engine, and a way to read the arguments of the loader that it runs.

    It has no state of its own, so make one whenever it is needed. `engine` and `read` are for the
    loader; adapters use the rest.
    """

    def __init__(self, engine: Engine, read: Callable[[], Config]) -> None:
        self.engine, self.read = engine, read

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    @property
    def epoch(self) -> int:
        """The one that the next `iter()` runs."""
        return self.engine.epoch

    def set_epoch(self, epoch: int) -> None:
        self.engine.set_epoch(epoch)

    @property
    def counts_epochs(self) -> bool:
        """Whether the batches follow from `epoch` and a seed, which a loaded state may bring."""
        return self.engine.counts_epochs(self.read())

    @property
    def knows_epoch(self) -> bool:
        """Whether `epoch` must replace a framework's own count, which starts at 0 in each run."""
        return self.counts_epochs or bool(self.engine.next_start.saved)

    @property
    def sampler_epoch(self) -> int:
        """The number for a sampler's `set_epoch`. In a loop of peeks it runs ahead of `epoch`."""
        start = self.engine.next_start
        return start.epoch + start.redraw

    @property
    def has_loader_sampler(self) -> bool:
        """Whether the loader made its sampler, whose `set_epoch` is then the loader's own."""
        return isinstance(self.read().key_sampler, samplers.LoaderSampler)

    def skip(self, batches: int) -> None:
        """Have the next `iter()` of a map dataset begin after so many of its epoch's batches."""
        self.engine.skip(self.read(), batches)

    @property
    def shards(self) -> bool:
        """Whether the loader has `shard=`."""
        return bool(self.read().options.shard)

    @property
    def splits_one_order(self) -> bool:
        """Whether each rank takes its share of one order, by `shard=` or through its sampler."""
        return self.shards or bool(samplers.existing_sharding(self.read().sampler))

    @property
    def given_seed(self) -> int | None:
        """The loader's `seed=`."""
        return self.read().options.seed

    def propose_seed(self, generator: Any = None) -> int:
        """The seed in use, or else one that is drawn as the first `iter()` would draw it."""
        seed = self.engine.seeds.seed if self.given_seed is None else self.given_seed
        return draw_seed(generator or self.read().generator) if seed is None else seed

    def adopt_seed(self, seed: int) -> None:
        """Use a seed that all ranks get, unless the loader has `seed=`."""
        if self.given_seed is None:
            self.engine.seeds.adopt(seed, is_common=True)

    def adopt_seed_of(self, state: Mapping[str, Any]) -> None:
        """Take only the seed from a state, which may be of a loader with another dataset."""
        if _is_state(state) and state["seed"] is not None and self.given_seed is None:
            self.engine.seeds.load(state)

    def can_resume(self, state: Mapping[str, Any], on_all_ranks: bool) -> bool:
        """Whether this is one of our states, and, if asked, whether one rank's suits them all.

        It does if they split an order that follows from the seed, and not from a sampler's state.
        """
        if not (_is_state(state) and on_all_ranks):
            return _is_state(state)
        if state["seed"] is None or not self.splits_one_order:
            return False
        return "snapshot" not in checkpoint.load(self.read(), state).saved.get("sampler", {})

    def carry_over(self, state: Mapping[str, Any], epoch: int, on_all_ranks: bool) -> None:
        """Restore what the epochs before `epoch` left in the user's objects. Set the epoch after.

        A state that does not fit is ignored, since any dataset and batch size may begin an epoch.
        """
        try:
            start = checkpoint.load(self.read(), state)
        except ValueError:
            return
        is_before = start.epoch + start.is_mid_epoch == epoch  # A batch limit ends one early.
        if is_before and self.counts_epochs and self.can_resume(state, on_all_ranks):
            self.engine.load_state_dict(self.read(), {**state, "maybe_finished": False})


def _is_state(state: Mapping[str, Any]) -> bool:
    """A checkpoint may hold the state of another library's loader in the place of ours."""
    return {"version", "seed", "position"} <= state.keys()
