"""`shard=`: first with the ranks simulated one after another, then under torchrun."""

import contextlib
import itertools
import json
import random
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import feedline
from tests.engine.support import ROOT, Items, flat


@contextlib.contextmanager
def as_rank(rank, ranks):
    with mock.patch.multiple(
        torch.distributed,
        is_initialized=lambda: True,
        get_rank=lambda: rank,
        get_world_size=lambda: ranks,
    ):
        yield


def tagged(index):
    """The index, with a draw after the point."""
    return index + feedline.rng().random()


def shares(ranks, length, state=None, **options):
    result = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            loader = feedline.DataLoader(Items(length, tagged), seed=0, **options)
            if state:
                loader.load_state_dict(state)
            result.append([batch.tolist() for batch in loader])
            assert state or len(loader) == len(result[-1])
    return result


def interleaved(per_rank):
    columns = [list(itertools.chain(*batches)) for batches in per_rank]
    return [value for row in itertools.zip_longest(*columns) for value in row if value is not None]


def orders(length):
    return st.sampled_from(
        [{"shuffle": True}, {"sampler": data.SubsetRandomSampler(range(length))}]
    )


@given(st.data(), st.integers(1, 30), st.integers(1, 5), st.integers(1, 4))
def test_ranks_split_one_order_with_the_same_draws(choose, length, ranks, batch_size):
    options = choose.draw(orders(length)) | {"batch_size": batch_size}
    whole = interleaved(shares(1, length, **options))

    assert interleaved(shares(ranks, length, shard="exact", **options)) == whole

    padded = shares(ranks, length, shard=True, **options)
    assert len({tuple(map(len, batches)) for batches in padded}) == 1
    values = interleaved(padded)
    assert values[:length] == whole and len(values) == length + -length % ranks
    assert list(map(int, values)) == [int(whole[n % length]) for n in range(len(values))]

    dropped = shares(ranks, length, shard=True, drop_last=True, **options)
    assert interleaved(dropped) == whole[: length - length % (ranks * batch_size)]


def test_a_batch_samplers_batches_are_dealt_out_whole():
    options = {"batch_sampler": [[0], [1, 2, 3], [4, 5], [6], [7, 8]]}
    (whole,) = shares(1, 9, **options)
    first, second = shares(2, 9, shard=True, **options)
    assert first == whole[::2] and second[:2] == whole[1::2]
    assert list(map(int, second[2])) == [0]


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": data.WeightedRandomSampler([1] * 40, 40)}]
)
def test_a_state_of_two_ranks_resumes_on_any_number(ranks, order):
    options = order | {"batch_size": 3, "shard": True}
    with as_rank(1, 2):
        loader = feedline.DataLoader(Items(40, tagged), seed=0, **options)
        list(itertools.islice(loader, 2))
    rest = interleaved(shares(ranks, 40, loader.state_dict(), **options))
    assert rest == interleaved(shares(1, 40, **options))[12:]


def test_a_distributed_samplers_draws_do_not_depend_on_the_ranks():
    def values(rank, ranks):
        sampler = data.DistributedSampler(range(12), ranks, rank)
        return flat(feedline.DataLoader(Items(12, tagged), 2, sampler=sampler, seed=0))

    assert values(1, 3) == values(0, 1)[1::3]


@pytest.mark.parametrize("explicit", [False, True])
def test_a_sampler_that_shards_itself_stays_in_step_under_different_seeds(explicit):
    class Own:
        def __init__(self, rank):
            self.rank, self.num_replicas, self.generator = rank, 2, random.Random(0)

        def __iter__(self):
            return iter(self.generator.sample(range(30), 30)[self.rank :: 2])

    seen = []
    for rank in (0, 1):
        torch.manual_seed(rank)
        options = {"num_workers": "auto", "seed": rank if explicit else None}
        seen += flat(feedline.DataLoader(range(30), 5, sampler=Own(rank), **options))
    assert sorted(seen) == list(range(30))


def test_sharding_twice_or_without_a_process_group_is_an_error(monkeypatch):
    sampler = data.BatchSampler(data.DistributedSampler(range(4), 2, 0), 2, False)
    with pytest.raises(ValueError, match=r"twice.*DistributedSampler"):
        feedline.DataLoader(range(4), batch_sampler=sampler, shard=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        iter(feedline.DataLoader(range(4), shard=True))


def torchrun(folder, script, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["env", "GLOO_SOCKET_IFNAME=lo", *launcher, *address, script, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.fixture(scope="module")
def real_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = torchrun(folder, ROOT / "tests/engine/rank_runs.py")
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("order", ["shard", "drawn seed", "sampler"])
@pytest.mark.parametrize("habit", ["nothing", "peek", "peek, barrier", "own pass, set_epoch"])
def test_real_ranks_cover_each_epoch(real_ranks, order, habit):
    first, second = (rank[f"{order}: {habit}"] for rank in real_ranks)
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [list(range(80))] * 3
    assert len(set(map(tuple, first))) == 3


@pytest.mark.parametrize("order", ["shard", "drawn seed", "sampler"])
@pytest.mark.parametrize("habit", ["own pass", "own pass, barrier", "other epoch", "many peeks"])
def test_real_ranks_in_different_epochs_get_an_error(real_ranks, order, habit):
    for rank in real_ranks:
        assert "shares would overlap" in rank[f"{order}: {habit}"]


def test_real_ranks_need_the_same_seed(real_ranks):
    assert all("same seed" in rank["unequal seeds"] for rank in real_ranks)


@pytest.mark.timeout(300)
def test_the_ddp_example_survives_a_kill(tmp_path):
    script = ROOT / "examples" / "ddp_resume.py"
    assert torchrun(tmp_path, script, "unbroken.pt").returncode == 0
    assert torchrun(tmp_path, script, "broken.pt", "--kill-at=47").returncode != 0
    assert torch.load(tmp_path / "broken.pt")["step"] == 40
    assert torchrun(tmp_path, script, "broken.pt").returncode == 0
    ours, expected = (torch.load(tmp_path / name) for name in ("broken.pt", "unbroken.pt"))
    assert ours["step"] == expected["step"] > 47
    torch.testing.assert_close(ours["model"], expected["model"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        lambda seed: {"num_workers": "auto"},
        lambda seed: {"generator": torch.Generator().manual_seed(seed)},
    ],
    ids=["drawn seed", "generator"],
)
@pytest.mark.parametrize("are_alike", [False, True])
def test_rank_0s_state_leaves_ranks_as_alike_or_unlike_as_they_were(options, are_alike):
    def make(rank):
        seed = 0 if are_alike else rank
        torch.manual_seed(seed)
        return feedline.DataLoader(range(40), 4, True, **options(seed))

    with as_rank(0, 2):
        list(loader := make(0))
        state, expected = loader.state_dict(), flat(loader)
    resumed = []
    for rank in range(2):
        with as_rank(rank, 2):
            (loader := make(rank)).load_state_dict(state)
            resumed.append(flat(loader))
    assert resumed[0] == expected and (resumed[1] == expected) == are_alike
