"""The shape of `fields`: one leaf, or tuples and dicts of leaves, which every sample repeats."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Marker(enum.Enum):
    """A field that tells where the sample came from."""

    INDEX = "INDEX"
    PATH = "PATH"


def _fill(template: Any, values: Iterator[Any], batch: bool, in_tuple: bool = False) -> Any:
    if template is None:
        value = next(values)
        # Torch's collation leaves strings in a tuple if the sample has them in one.
        return tuple(value) if batch and in_tuple and type(value) is list else value
    if type(template) is dict:
        return {key: _fill(child, values, batch) for key, child in template.items()}
    items = [_fill(child, values, batch, True) for child in template]
    if type(template) is not tuple:
        return type(template)(*items)
    return items if batch else tuple(items)


class Layout:
    """Takes `fields` apart, and puts one value for each leaf together again."""

    def __init__(self, fields: Any) -> None:
        self.leaves: list[Any] = []
        #: The keys and positions that lead to each leaf.
        self.paths: list[tuple[Any, ...]] = []
        self._template = self._take_apart(fields, ())
        if all(isinstance(leaf, Marker) for leaf in self.leaves):
            raise ValueError("fields holds no data")

    def _take_apart(self, fields: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(fields, Mapping):
            return {key: self._take_apart(child, (*path, key)) for key, child in fields.items()}
        if isinstance(fields, tuple):
            items = [self._take_apart(child, (*path, n)) for n, child in enumerate(fields)]
            return type(fields)(*items) if hasattr(fields, "_fields") else tuple(items)
        self.leaves.append(fields)
        self.paths.append(path)
        return None

    def take_leaves(self) -> list[tuple[str, Any]]:
        """Each leaf with its name for messages. The layout forgets them, to pickle cheaply."""
        names = ["field " + ".".join(map(repr, p)) if p else "the field" for p in self.paths]
        leaves, self.leaves = self.leaves, []
        return list(zip(names, leaves, strict=True))

    def builder(self, batch: bool, has_text: bool = False) -> Callable[[Any], Any]:
        """A function from the leaves' values to a sample, or from their columns to a batch."""
        template = self._template
        if template is None:
            return operator.itemgetter(0)
        if type(template) is dict and all(child is None for child in template.values()):
            return lambda values: dict(zip(template, values))  # noqa: B905 (`strict` is slow)
        if template == (None,) * len(self.paths) and type(template) is tuple and not has_text:
            return list if batch else tuple
        return lambda values: _fill(template, iter(values), batch)
