"""How a map dataset is to be read: which shortcuts it has, and what they allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.batch.collate import is_default_collation
from feedline.fetch.recipe import Recipe
from feedline.protocol import BatchSource, Indices
from feedline.sources import stock
from feedline.sources.containers import batch_transform_of, inside_subsets, needs_getitems, tree
from feedline.stats import ReadPath
from feedline.system.imitations import Obstacle


class Shortcuts(NamedTuple):
    """What can read a dataset faster than its `__getitem__`, and the words for that."""

    source: BatchSource | None
    #: Gives what the `collate_fn` would make of the samples, or None.
    read_collated: Callable[[Indices], Any] | None
    path: ReadPath


def find_shortcuts(dataset: Any, collate_fn: Any, batched: bool, threads: int) -> Shortcuts:
    try:
        if not batched:
            raise Obstacle("batch_size is None")
        # Comparing an imitation with its library uses the global generator, which threads share.
        source = tree(dataset).source(imitate=threads == 1)
    except Obstacle as obstacle:
        return Shortcuts(None, None, ReadPath("plain", (str(obstacle),)))
    obstacles, read_collated = list(source.obstacles), None
    if not is_default_collation(collate_fn):
        read_collated = stock.collated_reader(*inside_subsets(source), collate_fn)
        obstacles += [] if read_collated else ["the collate_fn needs single samples"]
    path = ReadPath("partly fast" if obstacles else "fast", tuple(dict.fromkeys(obstacles)))
    return Shortcuts(source, read_collated, path)


class FastPaths(NamedTuple):
    """The shortcuts that a map dataset allows."""

    source: BatchSource | None
    read_collated: Callable[[Indices], Any] | None
    path: ReadPath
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
    shortcuts = find_shortcuts(dataset, recipe.collate_fn, batched, recipe.threads)
    source = shortcuts.source
    getitems = batched and source is None and needs_getitems(dataset, recipe.seeder.is_per_sample)
    batch_transform = None if getitems else batch_transform_of(dataset)
    if batch_transform and not batched:
        raise ValueError("a batch_transform needs batches, but batch_size is None")
    divisible = recipe.collates_by_default and not (getitems or batch_transform)
    if source is None or not divisible:
        return FastPaths(*shortcuts, getitems, batch_transform, divisible, False, True)
    return FastPaths(
        *shortcuts, getitems, batch_transform, divisible, source.pure, source.runs_user_code
    )
