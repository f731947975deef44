import os

import pytest
import torch

from feedline.sources import cache_budget


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({}, 1),
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "1"}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"WORLD_SIZE": "2"}, 2),
        ({"WORLD_SIZE": "64"}, 8),
    ],
)
def test_launchers_say_how_many_ranks_share_the_memory(monkeypatch, environment, ranks):
    monkeypatch.setattr(os, "environ", environment)
    assert cache_budget.ranks_on_this_node() == ranks


def test_ranks_that_were_spawned_without_a_launcher_share_the_memory(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    assert cache_budget.ranks_on_this_node() == 4
