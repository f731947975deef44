"""The generators that a sampler runs under."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

from feedline.randomness.generators import (
    Generators,
    Handle,
    global_handles,
    mix,
    states_from_text,
    states_to_text,
)

_ITER, _FIRST_PULL = 0, 1


class Draws:
    """Matching mode: the sampler uses the real generators, and we note their states.

    A sampler draws when `iter` is called on it or, if lazy, from its first item on. With the
    states at both moments, a resumed epoch repeats the order.
    """

    def __init__(self, shared: list[Handle], own: list[Handle]) -> None:
        self._shared, self._all = Generators(shared), Generators(shared + own)
        self._noted: list[Any] = [None, None]
        self._text: str | None = None
        #: Whether pulls after the first need `pulling` too.
        self.private = False

    def starting(self) -> contextlib.AbstractContextManager[None]:
        return self._at(_ITER)

    def pulling(self) -> contextlib.AbstractContextManager[None]:
        return self._at(_FIRST_PULL)

    @contextlib.contextmanager
    def _at(self, moment: int) -> Iterator[None]:
        if moment == _ITER or self._noted[moment] is None:
            self._noted[moment], self._text = self._all.save(), None
        yield

    def saved(self) -> str:
        if self._text is None:
            self._text = states_to_text(self._noted)
        return self._text


class _PrivateDraws(Draws):
    """The sampler continues its own states, and the trainer's are put back after each call."""

    _states: list[Any]

    @contextlib.contextmanager
    def _swapped(self, generators: Generators) -> Iterator[None]:
        with generators.preserved():
            generators.restore(self._states)
            try:
                yield
            finally:
                self._states = generators.save()


class ReplayedDraws(_PrivateDraws):
    """Matching mode, resumed. The sampler's own generators are set, and stay so."""

    def __init__(self, shared: list[Handle], own: list[Handle], saved: str) -> None:
        super().__init__(shared, own)
        self._own, self._text, self.private = Generators(own), saved, True
        self._noted = list(states_from_text(saved))
        self._states = self._shared.save()
        if any(noted is not None and len(noted) != len(self._all.handles) for noted in self._noted):
            raise ValueError(
                f"the state is for a sampler with {len(self._noted[0]) - len(shared)} generators "
                f"of its own, but this one has {len(own)}"
            )

    def _at(self, moment: int) -> Any:
        noted = self._noted[moment]
        if noted is not None:
            count = len(self._shared.handles)
            self._states = list(noted[:count])
            self._own.restore(noted[count:])
            if moment == _FIRST_PULL:
                self._noted[moment] = None
        return self._swapped(self._shared)


class SeededDraws(_PrivateDraws):
    def __init__(self, seed: int, epoch: int, own: list[Handle], among_ranks: bool) -> None:
        super().__init__(global_handles(), own)
        self.private = True
        with self._all.preserved():
            self._shared.seed(mix(seed, epoch))
            for handle in own:
                # Ranks rely on such a generator being equal, or different, as they made it.
                state = states_to_text(handle.get()) if among_ranks else ""
                handle.seed(mix(zlib.crc32(state.encode()) or seed, epoch, handle.salt))
            self._states = self._all.save()

    def _at(self, moment: int) -> Any:
        return self._swapped(self._all)
