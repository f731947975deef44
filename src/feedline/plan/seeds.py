"""A loader's seed, and the numbers from which the generators of its sampler are seeded."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from feedline.randomness.generators import global_handles, handle_of, mix

#: For each loader, its sampler's own generators: the checksum of the state, the id and the seed.
_in_use: weakref.WeakKeyDictionary[Seeds, list[tuple[int, int, int]]] = weakref.WeakKeyDictionary()


class Seeds:
    """A loader's seed, and those that follow from it for its sampler's generators."""

    def __init__(self) -> None:
        #: None in matching mode, and until a seed has been drawn.
        self.seed: int | None = None
        #: Whether a framework has seen to it that all ranks have the same one.
        self.is_common = False
        self._is_loaded = False
        self._global_seeds: list[int] | None = None
        self._sampler_seeds: list[int] | None = None

    def adopt(self, seed: int | None, is_common: bool = False) -> None:
        if seed != self.seed:
            self._global_seeds = self._sampler_seeds = None
        self.seed, self.is_common = seed, self.is_common or is_common

    def seeds_of_global_states(self) -> list[int]:
        """One for each global generator, from its state when this is first asked.

        Ranks that have drawn different seeds may rely on these being equal, or different.
        """
        if self._global_seeds is None:
            self._global_seeds = [handle.checksum() for handle in global_handles()]
        return self._global_seeds

    def seeds_for(self, generators: list[Any], by_seed: bool, by_state: bool) -> list[int]:
        """One for each of a sampler's own generators. Generators that are alike get the same.

        With `by_seed` that is the loader's seed, unless another loader was there first. With
        `by_state`, or if no one chose the seed, the generator's state decides.
        """
        assert self.seed is not None
        if self._sampler_seeds is not None and len(self._sampler_seeds) == len(generators):
            return self._sampler_seeds
        others = [entry for seeds, some in _in_use.items() if seeds is not self for entry in some]
        entries = []
        for generator in generators:
            checksum = handle.checksum() if (handle := handle_of(generator)) else 0
            alike = [(identity, chosen) for state, identity, chosen in others if state == checksum]
            if by_state:
                chosen = checksum
            elif any(identity == id(generator) for identity, _ in alike):
                chosen = self.seed  # Samplers that share one generator draw different orders.
            elif alike:
                chosen = alike[0][1]
            else:
                chosen = self.seed if by_seed or self._is_loaded else mix(checksum) >> 1
            entries.append((checksum, id(generator), chosen))
        _in_use[self], self._sampler_seeds = entries, [chosen for _, _, chosen in entries]
        return self._sampler_seeds

    def saved(self) -> dict[str, Any]:
        own = any(chosen != self.seed for chosen in self._sampler_seeds or ())
        return {
            "global_keys": self._global_seeds,
            "sampler_keys": self._sampler_seeds if own else None,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self.seed, self._is_loaded = state["seed"], True
        self._global_seeds, self._sampler_seeds = (
            state.get("global_keys"),
            state.get("sampler_keys"),
        )
