"""Where the random numbers of crops and flips come from."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

_LEAST_INT64 = -(1 << 63)
_FLOAT32_BITS = 24


class Draws(Protocol):
    """A `room` is the greatest offset that a crop can have, and a corner is its left and top."""

    def happens(self, chance: float) -> Any: ...

    def crop_corner(self, room_x: int, room_y: int, is_v2: bool) -> tuple[Any, Any]: ...

    def uniform(self, least: float, most: float) -> float: ...

    def log_uniform(self, least: float, most: float) -> float: ...

    def resized_crop_corner(self, room_x: int, room_y: int) -> tuple[int, int]: ...


class QuickDraws(Draws):
    """torchvision's distributions, from any function that gives uniform numbers in [0, 1).

    For flips and crops that do not resize, it may give an array with a number for each picture.
    """

    def __init__(self, draw: Callable[[], Any]) -> None:
        self._draw = draw

    def _offset(self, room: int) -> Any:
        place = self._draw() * (room + 1)
        return int(place) if isinstance(place, float) else place.astype(np.intp)

    def happens(self, chance: float) -> Any:
        return self._draw() < chance

    def crop_corner(self, room_x: int, room_y: int, is_v2: bool) -> tuple[Any, Any]:
        top = self._offset(room_y)
        return self._offset(room_x), top

    def uniform(self, least: float, most: float) -> float:
        return float(least + (most - least) * self._draw())

    def log_uniform(self, least: float, most: float) -> float:
        return float(least * (most / least) ** self._draw())

    def resized_crop_corner(self, room_x: int, room_y: int) -> tuple[int, int]:
        return self._offset(room_x), self._offset(room_y)


class TorchDraws(Draws):
    """The very numbers that torchvision would take from torch's generator, one at a time."""

    def __init__(self) -> None:
        self._integer = torch.empty(1, dtype=torch.int64)
        self._real = torch.empty(1, dtype=torch.float32)
        self._logarithms: dict[tuple[float, float], list[float]] = {}

    def _offset(self, room: int) -> Any:
        return self._integer.random_(room + 1).item()

    def _unit(self) -> Any:
        return self._real.uniform_().item()

    def happens(self, chance: float) -> Any:
        return self._unit() < float(np.float32(chance))

    def crop_corner(self, room_x: int, room_y: int, is_v2: bool) -> tuple[Any, Any]:
        # v2 draws along each axis that has room, and v1 along both or neither.
        top = self._offset(room_y) if room_y or (room_x and not is_v2) else 0
        left = self._offset(room_x) if room_x or (room_y and not is_v2) else 0
        return left, top

    def uniform(self, least: float, most: float) -> float:
        return self._real.uniform_(least, most).item()

    def log_uniform(self, least: float, most: float) -> float:
        if (ends := (least, most)) not in self._logarithms:
            self._logarithms[ends] = torch.tensor(ends).log().tolist()
        return self._real.uniform_(*self._logarithms[ends]).exp_().item()

    def resized_crop_corner(self, room_x: int, room_y: int) -> tuple[int, int]:
        top = self._offset(room_y)
        return self._offset(room_x), top


class BatchDraws(TorchDraws):
    """The same numbers for many pictures at once, for flips and crops that do not resize.

    Each of those draws takes one 32-bit word from the generator. `words` has a row of them for
    each picture, and each answer is an array.
    """

    def __init__(self, words: NDArray[np.uint32]) -> None:
        self._words = words
        #: How many words each picture has taken.
        self.taken = 0

    def _next_words(self) -> NDArray[np.uint32]:
        self.taken += 1
        return self._words[:, self.taken - 1]

    def _offset(self, room: int) -> Any:
        return self._next_words() % (room + 1)

    def _unit(self) -> Any:
        return self._next_words() % (1 << _FLOAT32_BITS) / (1 << _FLOAT32_BITS)


def _split_into_words(pairs: torch.Tensor) -> NDArray[np.uint32]:
    """A 64-bit draw is two of the generator's words, of which the first is the high one."""
    return pairs.numpy().astype(">i8").view(">u4").astype(np.uint32)


def take_words(pictures: int, each: int) -> NDArray[np.uint32]:
    """The next words of torch's global generator, with a row for each picture."""
    count, twin = pictures * each, torch.Generator()
    twin.set_state(torch.get_rng_state())
    pairs = torch.empty(-(-count // 2), dtype=torch.int64)
    pairs.random_(_LEAST_INT64, None, generator=twin)
    torch.empty(count, dtype=torch.float32).uniform_()  # Pairs could move it one word too far.
    return _split_into_words(pairs)[:count].reshape(pictures, each)


def first_words(seeds: list[int], each: int) -> NDArray[np.uint32]:
    """For each seed, a row of the words with which torch's generator begins."""
    generator, pairs = torch.Generator(), torch.empty(len(seeds), -(-each // 2), dtype=torch.int64)
    for seed, row in zip(seeds, pairs.unbind(), strict=True):
        row.random_(_LEAST_INT64, None, generator=generator.manual_seed(seed))
    return _split_into_words(pairs)
