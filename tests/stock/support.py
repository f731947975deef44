"""The comparisons with torch's loader, and with ours on its plain path."""

import copy

import torch

import feedline
from tests.engine.support import assert_same, global_states, run_epochs, seed_everything


def hidden(dataset):
    """The same dataset as a subclass, which gets no shortcut."""
    twin = copy.copy(dataset)
    twin.__class__ = type("Hidden", (type(dataset),), {"__module__": __name__})
    return twin


def outcome(loader, epochs=2):
    """The batches or the type of the error, and how the generators are left."""
    seed_everything()
    try:
        return run_epochs(loader, epochs), global_states()
    except (ValueError, TypeError, RuntimeError) as error:
        return type(error)


def assert_matches_torch(dataset, batch_size=5, **options):
    """Returns how our loader read it."""
    options = {"shuffle": True} | options
    expected = outcome(torch.utils.data.DataLoader(dataset, batch_size, **options))
    with feedline.DataLoader(dataset, batch_size, **options) as loader:
        assert_same(outcome(loader), expected)
        return loader.stats.path if type(expected) is tuple else None


def assert_seeded_as_without_shortcuts(dataset, plain, batch_size=5, **options):
    options = {"shuffle": True, "seed": 3} | options
    here = options | {"num_workers": 0, "multiprocessing_context": None}
    expected = outcome(feedline.DataLoader(plain, batch_size, **here))
    with feedline.DataLoader(dataset, batch_size, **options) as loader:
        assert_same(outcome(loader), expected)
        return loader.stats.path
