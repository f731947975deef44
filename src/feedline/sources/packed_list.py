"""A big read-only list that workers share."""

import itertools
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

_ITEMS_PER_STEP = 65_536
# UTF-8 never contains this byte, so it tells a pickle from a string.
_PICKLE_MARK = b"\xff"


def _pack(item: object) -> bytes:
    if type(item) is str:
        return item.encode("utf-8", "surrogatepass")
    return _PICKLE_MARK + pickle.dumps(item, pickle.HIGHEST_PROTOCOL)


class PackedList(Sequence[T]):
    """A read-only sequence of any picklable items, stored in two flat buffers.

    Reading an item of a plain list writes its reference count, so each forked worker ends up
    with a copy of the list. Here a read writes nothing and returns a new copy of the item.
    Spawned workers map the buffers, as they do any array in a dataset.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        data = bytearray()
        lengths = [np.zeros(1, np.int64)]
        remaining = iter(items)
        while packed := list(map(_pack, itertools.islice(remaining, _ITEMS_PER_STEP))):
            lengths.append(np.fromiter(map(len, packed), np.int64, len(packed)))
            data += b"".join(packed)
        self.__setstate__((np.frombuffer(data, np.uint8), np.concatenate(lengths).cumsum()))

    def __getstate__(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        return self._arrays

    def __setstate__(self, arrays: tuple[NDArray[np.uint8], NDArray[np.int64]]) -> None:
        self._arrays = arrays
        data, offsets = arrays
        self._data = data.data
        self._starts, self._ends = offsets[:-1].data, offsets[1:].data

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return [self[number] for number in range(len(self))[index]]
        try:
            packed = self._data[self._starts[index] : self._ends[index]]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {self!r}") from None
        if packed and packed[0] == _PICKLE_MARK[0]:
            return pickle.loads(packed[1:])
        return str(packed, "utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, PackedList)):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<PackedList of {len(self)} items>"
