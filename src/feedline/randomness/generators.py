"""Random generators of any library behind one interface."""

from __future__ import annotations

import base64
import contextlib
import ctypes
import functools
import itertools
import json
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.randomness.search import locate_generators

_MASK_64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_Word = TypeVar("_Word", int, NDArray[np.uint64])


def mix(*words: _Word) -> _Word:
    """Hash integers to 64 bits (SplitMix64's finaliser), alike on every machine and run."""
    state: Any = 0
    for word in words:
        state = (state + word + _GOLDEN) & _MASK_64
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK_64
        state ^= state >> 31
    return state  # type: ignore[no-any-return]


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One draw, exactly as torch's loader and `RandomSampler` make it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class Handle(NamedTuple):
    """One generator."""

    seed: Callable[[int], object]  # Takes 64 bits.
    get: Callable[[], Any]
    set: Callable[[Any], object]
    #: Like `get`, but only to compare, and safe while another thread draws.
    look: Callable[[], Any] | None = None
    #: Tells its seeds from those of the other generators.
    salt: int = 0


def torch_handle(generator: torch.Generator) -> Handle:
    return Handle(
        generator.manual_seed,
        lambda: generator.get_state().numpy(),
        lambda state: generator.set_state(torch.from_numpy(state)),
        lambda: generator.get_state().numpy().tobytes(),
    )


def _python_handle(generator: Any) -> Handle:
    return Handle(generator.seed, generator.getstate, generator.setstate, generator.getstate)


def _legacy_numpy_handle(generator: Any) -> Handle:
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:  # `seed` refuses the others.
        get_state = functools.partial(generator.get_state, legacy=False)
        return _numpy_handle(bits)._replace(get=get_state, set=generator.set_state)
    # `get_state` and `set_state` take 20 us each. The C state is 624 words and a position.
    memory = (ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address)
    memory.owner = bits  # type: ignore[attr-defined]
    words = np.ctypeslib.as_array(memory)
    reseed = generator.seed

    def restore(state: Any) -> None:
        saved, spare_normal = state
        if spare_normal is None:
            reseed(0)  # It drops the normal number that is left over from the last pair.
            words[:] = saved
        else:
            generator.set_state(("MT19937", saved[:-1], int(saved[-1]), 1, spare_normal))

    def save() -> Any:
        saved = words.copy()
        normal = generator.standard_normal()
        state = (saved, normal if words.tobytes() == saved.tobytes() else None)
        restore(state)
        return state

    return Handle(lambda seed: reseed(seed >> 32), save, restore, words.tobytes)


def _numpy_handle(bits: np.random.BitGenerator) -> Handle:
    def set_state(state: Any) -> None:
        bits.state = state

    return Handle(lambda seed: set_state(type(bits)(seed).state), lambda: bits.state, set_state)


def _handle_of(value: object) -> Handle | None:
    if isinstance(value, torch.Generator):
        return torch_handle(value) if value.device.type == "cpu" else None
    if isinstance(value, np.random.Generator):
        return _numpy_handle(value.bit_generator)
    if isinstance(value, np.random.RandomState):
        return _legacy_numpy_handle(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _python_handle(value)
    return None


def _encode_array(array: Any) -> Any:
    return {"dtype": array.dtype.str, "bytes": base64.b64encode(array.tobytes()).decode()}


def _decode_array(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"dtype", "bytes"}:
        return fields
    return np.frombuffer(bytearray(base64.b64decode(fields["bytes"])), fields["dtype"])


def states_to_text(states: Any) -> str:
    """Generators' states, as a value that any checkpoint can hold."""
    return json.dumps(states, default=_encode_array)


def states_from_text(text: str) -> Any:
    def tuples(value: Any) -> Any:  # `random.setstate` insists on them.
        return tuple(map(tuples, value)) if isinstance(value, list) else value

    return tuples(json.loads(text, object_hook=_decode_array))


class Generators:
    """Several generators, seeded, saved and restored together."""

    def __init__(self, handles: Iterable[Handle]) -> None:
        self.handles = list(handles)
        # Odd multipliers give each its own seed: all three libraries use the Mersenne Twister.
        self._seeders = [(s.seed, mix(s.salt) | 1) for s in self.handles]

    def seed(self, key: int) -> None:
        for seed, multiplier in self._seeders:
            seed(key * multiplier & _MASK_64)

    def save(self) -> list[Any]:
        return [handle.get() for handle in self.handles]

    def restore(self, states: Sequence[Any]) -> None:
        for handle, state in zip(self.handles, states, strict=True):
            handle.set(state)

    def fingerprint(self) -> list[Any]:
        """Differs from an earlier one if any generator was drawn from or seeded in between."""
        return [look() if look else pickle.dumps(get()) for _, get, _, look, _ in self.handles]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.save()
        try:
            yield
        finally:
            self.restore(states)


def global_handles() -> list[Handle]:
    """torch's CPU generator, NumPy's global one and `random`'s."""
    return [
        torch_handle(torch.default_generator)._replace(salt=-1),
        _legacy_numpy_handle(np.random.mtrand._rand)._replace(salt=-2),
        _python_handle(random)._replace(salt=-3),
    ]


def find_generators(*roots: object) -> list[Any]:
    return list(locate_generators(*roots).values())


def twin_salts(owned: dict[int, Any]) -> dict[int, int]:
    """For each generator that has the state of an earlier one, that one's way.

    Users seed two generators alike to crop a picture and its mask alike.
    """
    first: dict[str, int] = {}
    handles = handles_of(owned.values(), owned) if len(owned) > 1 else []
    ways = {s.salt: first.setdefault(states_to_text(s.get()), s.salt) for s in handles}
    return {way: twin for way, twin in ways.items() if twin != way}


def handles_of(generators: Iterable[object], salts: Iterable[int] = ()) -> list[Handle]:
    """Without `salts`, each is seeded according to its place in the list."""
    salted = zip(map(_handle_of, generators), salts or itertools.count(), strict=False)
    return [handle._replace(salt=salt) for handle, salt in salted if handle is not None]
