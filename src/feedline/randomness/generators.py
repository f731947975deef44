"""Random generators of any library behind one interface."""

from __future__ import annotations

import base64
import ctypes
import functools
import json
import operator
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.randomness.search import Search
from feedline.system.interrupts import restoring

_MASK_64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_TORCH_SALT, _OPENCV_SALT = -1, -4
OPENCV_DRAWS = frozenset(("randu", "randn", "randShuffle", "kmeans", "grabCut", "theRNG"))
T = TypeVar("T")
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


def key_number(key: Any) -> int:
    """An integer for any of a sampler's keys, alike in every process, which `hash` is not."""
    if isinstance(key, str):
        key = key.encode("utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if isinstance(key, (np.ndarray, torch.Tensor)):
        key = key.tolist()
    if isinstance(key, (tuple, list)):
        return mix(*map(key_number, key))
    try:
        return operator.index(key)
    except TypeError:
        return 0


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One draw, exactly as torch's loader and `RandomSampler` make it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class Handle(NamedTuple):
    """One generator of any library."""

    seed: Callable[[int], object]  # Takes 64 bits.
    get: Callable[[], Any]
    set: Callable[[Any], object]
    #: Like `get`, but only to compare, and safe while another thread draws.
    fingerprint: Callable[[], Any]
    #: Tells its seeds from those of the other generators.
    salt: int = 0

    def checksum(self) -> int:
        return zlib.crc32(states_to_text(self.get()).encode())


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
    # `get_state` and `set_state` take 40 us each. The C state is 624 words and a position.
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
        saved, state = words.copy(), list[Any]()

        def draw() -> None:  # If that moves no word, it was the normal number left over.
            state.extend(map(generator.standard_normal, [None]))

        def put_back() -> None:
            if state and words.tobytes() != saved.tobytes():
                state[0] = None
            if state:
                restore((saved, state[0]))

        restoring(draw, put_back)
        return saved, state[0]

    return Handle(lambda seed: reseed(seed >> 32), save, restore, words.tobytes)


def _numpy_handle(bits: np.random.BitGenerator) -> Handle:
    def set_state(state: Any) -> None:
        bits.state = state

    return Handle(
        lambda seed: set_state(type(bits)(seed).state),
        lambda: bits.state,
        set_state,
        lambda: pickle.dumps(bits.state),
    )


def _sequence_handle(sequence: Any) -> Handle:
    """Its state is the count of the children that `spawn` has made. Its entropy must stay."""

    def count() -> int:
        return int(sequence.n_children_spawned)

    def set_count(children: int) -> None:
        sequence.__init__(**sequence.state | {"n_children_spawned": children})

    def fingerprint() -> bytes:
        return pickle.dumps(sequence.state)

    return Handle(lambda seed: set_count(seed >> 33), count, set_count, fingerprint)


def handle_of(value: object) -> Handle | None:
    """None for a generator that has no state to seed."""
    if isinstance(value, torch.Generator):
        return torch_handle(value)
    if isinstance(value, np.random.Generator):
        return _numpy_handle(value.bit_generator)
    if isinstance(value, np.random.BitGenerator):
        return _numpy_handle(value)
    if isinstance(value, np.random.RandomState):
        return _legacy_numpy_handle(value)
    if isinstance(value, np.random.SeedSequence):
        return _sequence_handle(value)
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


def salted(key: int, salt: int) -> int:
    """One generator's seed. All three libraries use the Mersenne Twister, so each needs its own."""
    return key * (mix(salt) | 1) & _MASK_64


def torch_seeds(keys: NDArray[np.uint64]) -> list[int]:
    """What torch's global generator is seeded with, for samples that have these seeds."""
    seeds: list[int] = (keys * np.uint64(salted(1, _TORCH_SALT))).tolist()
    return seeds


def seed_opencv(opencv: Any, key: int) -> None:
    """It has a generator for each thread, whose state cannot be read."""
    opencv.setRNGSeed(salted(key, _OPENCV_SALT) >> 33)


class Generators:
    """Several generators, seeded, saved and restored together."""

    def __init__(self, handles: Iterable[Handle]) -> None:
        self.handles = list(handles)
        self._seeders = [(handle.seed, salted(1, handle.salt)) for handle in self.handles]

    def seed(self, key: int) -> None:
        for seed, multiplier in self._seeders:
            seed(key * multiplier & _MASK_64)

    def save(self) -> list[Any]:
        return [handle.get() for handle in self.handles]

    def restore(self, states: Sequence[Any]) -> None:
        """Generators beyond the states, and those whose state is None, stay as they are."""
        for handle, state in zip(self.handles, states, strict=False):
            if state is not None:
                handle.set(state)

    def fingerprint(self) -> list[Any]:
        """Differs from an earlier one if any generator was drawn from or seeded in between."""
        return [handle.fingerprint() for handle in self.handles]

    def preserving(self, function: Callable[[], T]) -> T:
        """Call a function, and leave the generators as they were."""
        return restoring(function, functools.partial(self.restore, self.save()))


def global_handles() -> list[Handle]:
    """torch's CPU generator, NumPy's global one and `random`'s."""
    return _global_handles(np.random.mtrand._rand._bit_generator).copy()


@functools.lru_cache(maxsize=1)
def _global_handles(numpy_bits: object) -> list[Handle]:
    return [
        torch_handle(torch.default_generator)._replace(salt=_TORCH_SALT),
        _legacy_numpy_handle(np.random.mtrand._rand)._replace(salt=-2),
        _python_handle(random)._replace(salt=-3),
    ]


def find_generators(*roots: object) -> list[Any]:
    return [found.generator for found in Search(roots).found]


def handles_of(generators: Iterable[object]) -> list[Handle]:
    """Each is seeded according to its place in the list."""
    handles = enumerate(map(handle_of, generators))
    return [handle._replace(salt=salt) for salt, handle in handles if handle is not None]
