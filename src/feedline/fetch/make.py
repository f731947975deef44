"""The choice of a fetcher."""

from torch.utils.data import IterableDataset

from feedline.fetch.fetcher import Fetcher
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.recipe import Recipe
from feedline.fetch.stream_fetcher import StreamFetcher
from feedline.fetch.threaded_fetcher import ThreadedFetcher


def make_fetcher(recipe: Recipe, worker_id: int | None = None) -> Fetcher:
    in_worker = worker_id is not None
    if isinstance(recipe.dataset, IterableDataset):
        return StreamFetcher(recipe, in_worker, worker_id or 0)
    return (ThreadedFetcher if recipe.threads > 1 else MapFetcher)(recipe, in_worker)
