"""Random generators of any library behind one interface, and the search for an object's own."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

_MASK_64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def mix(*words: int) -> int:
    """Hash integers to 64 bits (SplitMix64's finaliser), alike on every machine and run."""
    state = 0
    for word in words:
        state = (state + word + _GOLDEN) & _MASK_64
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK_64
        state ^= state >> 31
    return state


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One draw, exactly as torch's loader and `RandomSampler` make it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class Stream(NamedTuple):
    """One generator."""

    seed: Callable[[int], object]  # Takes 64 bits.
    get: Callable[[], Any]
    set: Callable[[Any], object]
    #: Like `get`, but only to compare, and safe while another thread draws.
    look: Callable[[], Any] | None = None


def torch_stream(generator: torch.Generator) -> Stream:
    return Stream(
        generator.manual_seed,
        lambda: generator.get_state().numpy(),
        lambda state: generator.set_state(torch.from_numpy(state)),
        lambda: generator.get_state().numpy().tobytes(),
    )


def _python_stream(generator: Any) -> Stream:
    return Stream(generator.seed, generator.getstate, generator.setstate, generator.getstate)


def _legacy_numpy_stream(generator: Any) -> Stream:
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:  # `seed` refuses the others.
        get_state = functools.partial(generator.get_state, legacy=False)
        return _numpy_stream(bits)._replace(get=get_state, set=generator.set_state)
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

    return Stream(lambda seed: reseed(seed >> 32), save, restore, words.tobytes)


def _numpy_stream(bits: np.random.BitGenerator) -> Stream:
    def set_state(state: Any) -> None:
        bits.state = state

    return Stream(lambda seed: set_state(type(bits)(seed).state), lambda: bits.state, set_state)


def _stream_of(value: object) -> Stream | None:
    if isinstance(value, torch.Generator):
        return torch_stream(value) if value.device.type == "cpu" else None
    if isinstance(value, np.random.Generator):
        return _numpy_stream(value.bit_generator)
    if isinstance(value, np.random.RandomState):
        return _legacy_numpy_stream(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _python_stream(value)
    return None


class Generators:
    """Several generators, seeded, saved and restored together."""

    def __init__(self, streams: Iterable[Stream]) -> None:
        self.streams = list(streams)
        # Odd multipliers give each its own seed: all three libraries use the Mersenne Twister.
        self._seeders = [(s.seed, mix(number) | 1) for number, s in enumerate(self.streams)]

    def seed(self, key: int) -> None:
        for seed, multiplier in self._seeders:
            seed(key * multiplier & _MASK_64)

    def save(self) -> list[Any]:
        return [stream.get() for stream in self.streams]

    def restore(self, states: list[Any]) -> None:
        for stream, state in zip(self.streams, states, strict=True):
            stream.set(state)

    def fingerprint(self) -> list[Any]:
        """Differs from an earlier one if any generator was drawn from or seeded in between."""
        return [look() if look else pickle.dumps(get()) for _, get, _, look in self.streams]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.save()
        try:
            yield
        finally:
            self.restore(states)


def global_streams() -> list[Stream]:
    """torch's CPU generator, NumPy's global one and `random`'s."""
    return [
        torch_stream(torch.default_generator),
        _legacy_numpy_stream(np.random.mtrand._rand),
        _python_stream(random),
    ]


# A longer container is a table of records, unless its first item leads to a generator.
_SHORT_CONTAINER = 256
_MOST_OBJECTS = 50_000
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_OPAQUE = (*_LEAVES, types.ModuleType, types.BuiltinFunctionType)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (list, tuple, deque)):
        return value
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        return _function_children(value)
    if isinstance(value, type):
        # Class attributes, such as the generator that all of MONAI's transforms start with.
        # Only the methods that loading calls are followed, to keep the search small.
        return [
            member
            for base in value.__mro__[:-1]
            for name, member in vars(base).items()
            if name in ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
            or isinstance(member, _GENERATOR_TYPES)
        ]
    slots = [
        getattr(value, name, None)
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base)
    ]
    try:
        attributes = object.__getattribute__(value, "__dict__")  # Not through `__getattr__`.
    except AttributeError:
        attributes = {}
    return [*attributes.values(), *slots, type(value)]


_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def _function_children(function: types.FunctionType) -> list[Any]:
    found = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            found.append(cell.cell_contents)
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        is_helper = isinstance(value, types.FunctionType)
        # Follow a module's own helpers and the objects that it names, but not its imports.
        if value is not None and (not is_helper or value.__module__ == function.__module__):
            found.append(value)
    return found


def find_generators(*roots: object) -> list[Any]:
    """The generators that can be reached from the roots, in an order that repeats."""
    found: list[Any] = []
    seen: dict[int, object] = {id(torch.default_generator): None, id(np.random.mtrand._rand): None}

    def visit(value: Any, depth: int) -> None:
        kind = type(value)
        if kind is types.BuiltinFunctionType:  # Such as a stored `rng.random`.
            value = value.__self__
            kind = type(value)
        if issubclass(kind, _OPAQUE) or id(value) in seen:
            return
        if depth > 40 or len(seen) > _MOST_OBJECTS:
            return
        seen[id(value)] = value
        if issubclass(kind, _GENERATOR_TYPES):
            found.append(value)
            return
        children = _children(value)
        if isinstance(value, (dict, list, tuple, deque)) and len(value) > _SHORT_CONTAINER:
            children = iter(children)
            before = len(found)
            visit(next(children), depth + 1)
            if len(found) == before:
                return
            children = itertools.islice(children, _MOST_OBJECTS)
        for child in children:
            visit(child, depth + 1)

    for root in roots:
        visit(root, 0)
    return found


def streams_of(generators: Iterable[object]) -> list[Stream]:
    return [stream for stream in map(_stream_of, generators) if stream is not None]
