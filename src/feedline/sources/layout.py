"""The shape of `fields`: one leaf, or tuples and dicts of leaves, which every sample repeats."""

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


class Marker(enum.Enum):
    """A field that tells where the sample came from."""

    INDEX = "INDEX"
    PATH = "PATH"


def _leaves(fields: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(fields, (Mapping, tuple)):
        for key, child in fields.items() if isinstance(fields, Mapping) else enumerate(fields):
            yield from _leaves(child, (*path, key))
    else:
        yield path, fields


def _template(fields: Any) -> Any:
    """The same shape, with None for each leaf."""
    if isinstance(fields, Mapping):
        return {key: _template(child) for key, child in fields.items()}
    if not isinstance(fields, tuple):
        return None
    items = map(_template, fields)
    return type(fields)(*items) if hasattr(fields, "_fields") else tuple(items)


def _fill(template: Any, batch: bool, values: Iterable[Any], in_tuple: bool = False) -> Any:
    values = iter(values)
    if template is None:
        value = next(values)
        # Torch's collation leaves strings in a tuple if the sample has them in one.
        return tuple(value) if batch and in_tuple and type(value) is list else value
    if type(template) is dict:
        return {key: _fill(child, batch, values) for key, child in template.items()}
    items = [_fill(child, batch, values, True) for child in template]
    if type(template) is not tuple:
        return type(template)(*items)
    return items if batch else tuple(items)


class Layout:
    """The shape of a dataset's samples. It puts one value for each leaf together."""

    def __init__(self, fields: Any) -> None:
        self._template = _template(fields)
        #: The keys and positions that lead to each leaf.
        self.paths = [path for path, _ in _leaves(fields)]
        self.is_one_leaf = self._template is None

    def builder(self, batch: bool, has_text: bool = False) -> Callable[[Any], Any]:
        """A function from the leaves' values to a sample, or from their columns to a batch."""
        template = self._template
        if template is None:
            return operator.itemgetter(0)
        if type(template) is dict and all(child is None for child in template.values()):
            return self._flat_dict
        if template == (None,) * len(self.paths) and type(template) is tuple and not has_text:
            return list if batch else tuple
        return functools.partial(_fill, template, batch)

    def _flat_dict(self, values: Any) -> dict[Any, Any]:
        return dict(zip(self._template, values))  # noqa: B905 (`strict` is slow)

    def split(self, sample: Any) -> list[Any] | None:
        """The value of each leaf, unless a transform has given the sample another shape."""
        if self._template is None:
            return [sample]
        found = list(_leaves(sample)) if type(sample) is type(self._template) else []
        return [value for _, value in found] if [path for path, _ in found] == self.paths else None


def split_fields(fields: Any) -> tuple[Layout, dict[str, Any]]:
    """The layout of a `fields` argument, and each leaf under its name in messages."""
    fields = tuple(fields) if isinstance(fields, list) else fields
    leaves = {
        "field " + ".".join(map(repr, path)) if path else "the field": leaf
        for path, leaf in _leaves(fields)
    }
    if all(isinstance(leaf, Marker) for leaf in leaves.values()):
        raise ValueError("fields holds no data")
    return Layout(fields), leaves
