import os

import pytest
import torch

from feedline.system.ranks import local_ranks, rank_in_job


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
    assert local_ranks() == ranks


def test_ranks_that_were_spawned_without_a_launcher_share_the_memory(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    assert local_ranks() == 4


@pytest.mark.parametrize(
    ("environment", "rank"),
    [
        ({}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"WORLD_SIZE": "4"}, None),
        ({"RANK": "0", "LOCAL_RANK": "2", "WORLD_SIZE": "4"}, (0, 4)),
        ({"LOCAL_RANK": "2", "WORLD_SIZE": "4"}, (2, 4)),
    ],
)
def test_before_there_is_a_group_the_launcher_tells_the_rank(monkeypatch, environment, rank):
    monkeypatch.setattr(os, "environ", environment)
    assert rank_in_job() == rank
