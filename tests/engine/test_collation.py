"""Where collation differs from that of torch's workers, on purpose."""

import collections
import time

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

import feedline
from tests.engine.support import Items, assert_same

ways = pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "seed": 0},
        {"num_workers": 1, "collate_fn": lambda samples: default_collate(samples)},
    ],
    ids=["in process", "workers", "shared batches", "custom"],
)
forms = pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
sizes = pytest.mark.parametrize("size", [1, 1000, 50_000])


@ways
@forms
@sizes
def test_mixed_dtypes_are_promoted(options, form, size):
    def sample(index):
        return {"x": form(np.full(size, 300) if index > 1 else np.ones(size, np.uint8))}

    (batch,) = feedline.DataLoader(Items(4, sample), 4, **options)
    assert_same(batch, default_collate([sample(index) for index in range(4)]))
    assert batch["x"][3, 0] == 300


@ways
@forms
@pytest.mark.parametrize("size", [3, 50_000])
def test_unequal_shapes_name_both_samples(options, form, size):
    dataset = Items(20, lambda index: form(np.ones(1 if index == 13 else size)))
    loader = feedline.DataLoader(dataset, 4, sampler=range(10, 14), **options)
    with pytest.raises(RuntimeError, match=rf"sample 10 .*\[{size}\].*sample 13 .*\[1\]"):
        list(loader)


@sizes
def test_parts_that_disagree_or_hold_text(size):
    def sample(index):
        time.sleep(0.003)
        fields = {"a": np.full(size, index), "b": np.full(size, -index), "text": (str(index),)}
        return dict(reversed(fields.items())) if index == 28 else fields

    ours = feedline.DataLoader(Items(40, sample), 8, num_workers=2, seed=0)
    assert_same(list(ours), list(torch.utils.data.DataLoader(Items(40, sample), 8)))


@sizes
@pytest.mark.parametrize("inner", [default_collate, collate_tensor_fn])
def test_a_custom_collate_fn_allocates_nothing_in_dev_shm(inner, size):
    def collate(samples):
        batch = inner(samples)
        assert batch.sum() == 2 * size
        return batch.is_shared()

    dataset = Items(2, lambda index: torch.ones(size))
    assert list(torch.utils.data.DataLoader(dataset, 2, num_workers=1, collate_fn=collate)) == [
        True
    ]
    assert list(feedline.DataLoader(dataset, 2, num_workers=1, collate_fn=collate)) == [False]


@pytest.mark.parametrize("kind", [float, dict, np.float32, collections.deque])
def test_changes_to_the_collate_map_are_honoured(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: "mine")
    dataset = Items(2, lambda index: (kind(), index))
    assert_same(list(feedline.DataLoader(dataset, 2)), [["mine", torch.tensor([0, 1])]])


@pytest.mark.parametrize(
    "samples", [[None], [np.array(["a"])], [2**70], [(1, 2), (1,)], [{1: 1}, {}]]
)
def test_what_torch_refuses_is_refused_alike(samples):
    with pytest.raises(Exception) as theirs:
        default_collate(samples)
    with pytest.raises(theirs.type):
        list(feedline.DataLoader(samples, 2))
