"""The (path, target) pairs of a folder, in a form that workers share."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.sources.packed_list import PackedList


class Samples(Sequence[tuple[str, Any]]):
    """A read-only list. Paths are packed; targets are few objects, however many refer to them."""

    def __init__(self, samples: Sequence[tuple[str, Any]]) -> None:
        self._paths = PackedList(map(operator.itemgetter(0), samples))
        self._targets = list(map(operator.itemgetter(1), samples))

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: Any) -> Any:
        pair = self._paths[index], self._targets[index]
        return list(zip(*pair, strict=True)) if type(index) is slice else pair

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return zip(self._paths, self._targets, strict=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, Samples)):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return [*self, *other]

    def __repr__(self) -> str:
        return f"<{len(self)} samples>"
