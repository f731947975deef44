"""A loader's seed, and the keys from which the generators of its sampler are seeded."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from feedline.randomness.generators import global_handles, handle_of, mix

#: For each loader, its sampler's own generators: the checksum of the state, the id and the key.
_in_use: weakref.WeakKeyDictionary[Seeds, list[tuple[int, int, int]]] = weakref.WeakKeyDictionary()


class Seeds:
    def __init__(self) -> None:
        #: None in matching mode, and until a seed has been drawn.
        self.seed: int | None = None
        #: Whether a framework has seen to it that all ranks have the same one.
        self.is_common = False
        self._is_loaded = False
        self._global_keys: list[int] | None = None
        self._own_keys: list[int] | None = None

    def adopt(self, seed: int | None, is_common: bool = False) -> None:
        if seed != self.seed:
            self._global_keys = self._own_keys = None
        self.seed, self.is_common = seed, self.is_common or is_common

    def keys_of_global_states(self) -> list[int]:
        """One for each global generator, from its state when this is first asked.

        Ranks that have drawn different seeds may rely on these being equal, or different.
        """
        if self._global_keys is None:
            self._global_keys = [handle.checksum() for handle in global_handles()]
        return self._global_keys

    def keys_for(self, generators: list[Any], by_seed: bool, by_state: bool) -> list[int]:
        """One for each of a sampler's own generators. Generators that are alike get the same.

        With `by_seed` that is the loader's seed, unless another loader was there first. With
        `by_state`, or if no one chose the seed, the generator's state decides.
        """
        assert self.seed is not None
        if self._own_keys is not None and len(self._own_keys) == len(generators):
            return self._own_keys
        others = [entry for seeds, some in _in_use.items() if seeds is not self for entry in some]
        entries = []
        for generator in generators:
            checksum = handle.checksum() if (handle := handle_of(generator)) else 0
            alike = [(identity, key) for state, identity, key in others if state == checksum]
            if by_state:
                key = checksum
            elif any(identity == id(generator) for identity, _ in alike):
                key = self.seed  # Samplers that share one generator draw different orders.
            elif alike:
                key = alike[0][1]
            else:
                key = self.seed if by_seed or self._is_loaded else mix(checksum) >> 1
            entries.append((checksum, id(generator), key))
        _in_use[self], self._own_keys = entries, [key for _, _, key in entries]
        return self._own_keys

    def saved(self) -> dict[str, Any]:
        own = any(key != self.seed for key in self._own_keys or ())
        return {"global_keys": self._global_keys, "sampler_keys": self._own_keys if own else None}

    def load(self, state: Mapping[str, Any]) -> None:
        self.seed, self._is_loaded = state["seed"], True
        self._global_keys, self._own_keys = state.get("global_keys"), state.get("sampler_keys")
