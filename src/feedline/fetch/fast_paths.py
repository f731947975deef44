"""How a map dataset is to be read: which shortcuts it has, and what they allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.fetch.recipe import Recipe
from feedline.protocol import BatchSource
from feedline.sources.containers import as_source, batch_transform_of, needs_getitems


class FastPaths(NamedTuple):
    """The shortcuts that a map dataset allows."""

    source: BatchSource | None
    #: Whether the dataset's `__getitems__` must get each batch whole.
    getitems: bool
    batch_transform: Callable[[Any], Any] | None
    #: Whether a batch can be made in pieces, by several workers.
    divisible: bool
    #: Whether no user code runs and nothing is drawn.
    pure: bool
    runs_user_code: bool


def fast_paths_of(recipe: Recipe) -> FastPaths:
    dataset, batched = recipe.dataset, recipe.batched
    source = as_source(dataset) if batched else None
    getitems = batched and source is None and needs_getitems(dataset, recipe.seeder.is_per_sample)
    batch_transform = None if getitems else batch_transform_of(dataset)
    if batch_transform and not batched:
        raise ValueError("a batch_transform needs batches, but batch_size is None")
    divisible = recipe.collates_by_default and not (getitems or batch_transform)
    if source is None or not divisible:
        return FastPaths(source, getitems, batch_transform, divisible, False, True)
    return FastPaths(
        source, getitems, batch_transform, divisible, source.pure, source.runs_user_code
    )
