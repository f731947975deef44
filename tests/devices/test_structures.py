"""Batches of any structure reach the device. "meta" is one that every machine has."""

import collections
import dataclasses
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import feedline
from tests.engine.support import Items, assert_same


def deliver(batch, device="meta", **options):
    return next(
        iter(feedline.DataLoader([0], collate_fn=lambda _: batch, device=device, **options))
    )


class Pair(NamedTuple):
    tokens: object
    lengths: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tokens: object
    lengths: object


class Custom:
    def __init__(self, tokens, lengths):
        self.tokens, self.lengths, self.itself = tokens, lengths, self


class MovesInPlace(types.SimpleNamespace):
    def to(self, device):
        self.tokens, self.lengths = self.tokens.to(device), self.lengths.to(device)


class Encoding(collections.UserDict):
    def to(self, device):
        raise AssertionError("a dict's own method would be slower")


def read_only(**fields):
    return types.MappingProxyType(fields)


def field(batch, name):
    return batch[name] if isinstance(batch, collections.abc.Mapping) else getattr(batch, name)


NAMED = [dict, collections.OrderedDict, Encoding, read_only, Pair, Frozen, Custom, MovesInPlace]


@pytest.mark.parametrize("kept", [[], ["lengths"]])
@pytest.mark.parametrize("make", NAMED)
def test_named_fields_move_unless_kept_and_the_original_is_untouched(make, kept):
    original = make(tokens=torch.ones(2, 3), lengths=torch.tensor([3, 2]))
    ((batch,),) = deliver([(original,)], keep_on_cpu=kept)
    assert type(batch) is type(original)
    assert field(batch, "tokens").is_meta
    assert field(batch, "lengths").is_meta == (not kept)
    assert field(original, "tokens").is_cpu


@pytest.mark.parametrize("position", [1, -1])
@pytest.mark.parametrize("kind", [list, tuple, collections.deque, Pair._make])
def test_positions_count_in_the_outermost_sequence_alone(kind, position):
    original = kind([[torch.ones(1), torch.ones(1)], {"deep": [torch.ones(1)]}])
    batch = deliver(original, keep_on_cpu=[position])
    assert type(batch) is type(original)
    assert [tensor.is_meta for tensor in batch[0]] == [True, True]
    assert batch[1]["deep"][0].is_cpu


class AttrDict(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class Sequences(list):
    pass


def test_a_containers_attributes_move_with_its_items():
    sequences = Sequences([torch.ones(2)])
    sequences.mask, sequences.lengths = torch.ones(2), torch.ones(1)
    original = AttrDict(tokens=torch.ones(2), sequences=sequences)
    batch = deliver(original, keep_on_cpu=["lengths"])
    moved = [batch.tokens, batch["tokens"], batch.sequences[0], batch["sequences"].mask]
    assert all(tensor.is_meta for tensor in moved)
    assert all(t.is_cpu for t in (batch.sequences.lengths, original.tokens, sequences.mask))


def test_all_else_passes_through():
    others = ["text", b"bytes", None, 1.5, np.ones(2), range(3), torch.Size([2]), len, int, {1}]
    tensor, *rest = deliver([torch.ones(1), *others])
    assert tensor.is_meta
    assert all(ours is theirs for ours, theirs in zip(rest, others, strict=True))


def test_a_packed_sequence_leaves_its_batch_sizes_behind():
    packed = deliver(pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False))
    assert packed.data.is_meta
    assert packed.sorted_indices.is_meta
    assert packed.batch_sizes.tolist() == [2, 2, 1]


def test_a_graph_moves_and_the_datasets_own_stays():
    geometric = pytest.importorskip("torch_geometric.data", exc_type=ImportError)
    graph = geometric.Data(x=torch.ones(3, 2), sizes=torch.tensor([3]))
    moved = deliver(graph, keep_on_cpu=["sizes"])
    assert (moved.x.is_meta, moved.sizes.is_meta, graph.x.is_meta) == (True, False, False)


def text(index):
    return {"tokens": torch.full((5, 2), index), "lengths": 5 - index % 4, "name": str(index)}


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_kept_lengths_can_pack_a_sequence(workers):
    options = {"num_workers": workers, "device": "meta", "keep_on_cpu": ["lengths"]}
    batches = list(feedline.DataLoader(Items(400, text), 4, **options))
    assert len(batches) == 100
    assert all(batch["tokens"].is_meta for batch in batches)
    last = batches[-1]
    packed = pack_padded_sequence(torch.ones(4, 5), last["lengths"], batch_first=True)
    assert len(packed.data) == 14
    assert list(last["name"]) == ["396", "397", "398", "399"]


def test_the_cpu_is_a_device_too():
    ours = feedline.DataLoader(Items(20, text), 4, num_workers=2, device="cpu")
    assert_same(list(ours), list(torch.utils.data.DataLoader(Items(20, text), 4)))


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 99, "hpu", "xla"])
def test_an_absent_device_is_refused_at_construction(device):
    with pytest.raises(ValueError, match=f"device={device!r} is not available: ."):
        feedline.DataLoader(range(4), device=device)


@pytest.mark.parametrize("kept", ["lengths", 1, [1.5], [True]])
def test_keep_on_cpu_must_list_keys_or_positions(kept):
    with pytest.raises(TypeError, match="keep_on_cpu takes"):
        feedline.DataLoader(range(4), device="cpu", keep_on_cpu=kept)


def test_a_misspelt_field_is_an_error_that_lists_the_fields():
    with pytest.raises(ValueError, match=r"names \['length'\].*\['tokens', 'lengths', 'name'\]"):
        deliver(text(0), keep_on_cpu=["length"])
    with pytest.raises(ValueError, match=r"names \[2\].*list of 2 fields"):
        deliver([torch.ones(1)] * 2, keep_on_cpu=[2])
