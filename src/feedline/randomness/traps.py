"""Tells when a generator is about to be used, so that only those in use need be seeded.

An armed trap calls back once, just before anything draws from its generator or reads its state,
and disarms itself. It alters that one object, never its class, and disarming undoes that.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from feedline.randomness.generators import handle_of


class Trap:
    """Watches one generator. `on_use` gets the trap."""

    arming_changes_state = False

    def __init__(self, generator: Any, on_use: Callable[[Any], object]) -> None:
        self.generator, self._on_use = generator, on_use
        handle = handle_of(generator)
        assert handle is not None
        self.seed, self.get, self.set = handle.seed, handle.get, handle.set

    def arm(self) -> None:
        raise NotImplementedError

    def disarm(self) -> None:
        raise NotImplementedError

    def spring(self) -> None:
        self.disarm()
        self._on_use(self)


class _Bits:
    """Stands in for a NumPy bit generator, and for its lock, which every draw takes first."""

    def __init__(self, bits: Any, trap: _NumpyTrap) -> None:
        vars(self).update(_bits=bits, _trap=trap)

    def __getattr__(self, name: str) -> Any:
        if self._trap.is_armed:
            self._trap.spring()
        elif name == "lock":
            return self
        return getattr(self._bits, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__enter__()
        setattr(self._bits, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._bits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.__enter__()
        return self._bits.__reduce_ex__(protocol)

    def __reduce__(self) -> Any:  # NumPy 1's generators call this one.
        return self.__reduce_ex__(2)

    def __enter__(self, *arguments: Any) -> None:
        if self._trap.is_armed:
            self._trap.spring()

    def __exit__(self, *exception: Any) -> None:
        pass

    acquire, release = __enter__, __exit__


class _NumpyTrap(Trap):
    """A `Generator` or `RandomState` is built around a bit generator, and can be built again."""

    def __init__(self, generator: Any, on_use: Callable[[Any], object]) -> None:
        super().__init__(generator, on_use)
        self._bits = bits = generator._bit_generator
        self._stand_in, self.is_armed = _Bits(bits, self), False
        is_legacy = isinstance(generator, np.random.RandomState)
        self.arming_changes_state = is_legacy  # It drops a normal number that was left over.
        kind = np.random.RandomState if is_legacy else np.random.Generator
        self._build = functools.partial(kind.__init__, generator)
        if not is_legacy:
            # The same state as the handle's seeding gives, with a seed sequence for `spawn`.
            self.seed = bits.__init__
            self.get = lambda: (bits.seed_seq, bits.state)
            self.set = self._set_with_sequence

    def _set_with_sequence(self, saved: Any) -> None:
        self._bits.__init__(saved[0])
        self._bits.state = saved[1]

    def arm(self) -> None:
        self.is_armed = False
        self._build(self._stand_in)
        self.is_armed = True

    def disarm(self) -> None:
        self.is_armed = False
        self._build(self._bits)


_python_traps: dict[int, _PythonTrap] = {}


@functools.cache
def _watched(kind: type) -> type:
    def spring(generator: Any, name: str) -> Any:
        _python_traps[id(generator)].spring()
        return getattr(generator, name)

    return type(kind.__name__, (kind,), {"__getattribute__": spring, "__slots__": ()})


class _PythonTrap(Trap):
    """While it is armed, a `random.Random` is of a subclass that reports any attribute's use."""

    def __init__(self, generator: Any, on_use: Callable[[Any], object]) -> None:
        super().__init__(generator, on_use)
        self._kind: Any = type(generator)

    def arm(self) -> None:
        _python_traps[id(self.generator)] = self
        self.generator.__class__ = _watched(self._kind)

    def disarm(self) -> None:
        self.generator.__class__ = self._kind
        _python_traps.pop(id(self.generator), None)


class TorchTrap(Trap):
    """It springs only inside `TorchDraws`. Arming overwrites the generator's state."""

    arming_changes_state = True
    _MARK = 0x5EED_5EED_5EED_5EED

    def arm(self) -> None:
        self.seed(self._MARK)

    def disarm(self) -> None:
        pass

    @property
    def seeded_by_user(self) -> bool:
        return bool(self.generator.initial_seed() != self._MARK)


class TorchDraws(TorchFunctionMode):
    """Calls back before each of torch's functions that is given one of these generators."""

    def __init__(self, generators: list[Any], on_draw: Callable[[Any], object]) -> None:
        self._known, self._on_draw = set(map(id, generators)), on_draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args[-1:], kwargs.get("generator")):
            if id(argument) in self._known:
                self._on_draw(argument)
        return func(*args, **kwargs)


def trap_for(generator: Any, on_use: Callable[[Any], object]) -> Trap | None:
    """None for torch's generators and bare bit generators, which cannot tell of their use."""
    if isinstance(generator, (np.random.Generator, np.random.RandomState)):
        return _NumpyTrap(generator, on_use)
    return _PythonTrap(generator, on_use) if isinstance(generator, random.Random) else None
