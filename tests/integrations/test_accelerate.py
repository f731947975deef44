import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import WeightedRandomSampler

import feedline
from feedline.integrations.drivers import driver_of
from tests.integrations.support import (
    Epochal,
    Noisy,
    NoisyStream,
    engine_runs,
    indices,
    python,
    rows,
    torchrun,
)

accelerate = pytest.importorskip("accelerate")
skip_first_batches = accelerate.skip_first_batches  # Bound before our adapter is there.

LOADERS = {
    "shuffled": lambda: feedline.DataLoader(Noisy(), 3, shuffle=True, seed=1),
    "workers": lambda: feedline.DataLoader(Noisy(), 3, shuffle=True, seed=1, num_workers=2),
    "auto": lambda: feedline.DataLoader(Noisy(), 3, shuffle=True, num_workers="auto"),
    "sampler": lambda: feedline.DataLoader(
        Noisy(), 3, sampler=WeightedRandomSampler([1] * 20, 20), seed=1
    ),
    "batch sampler": lambda: feedline.DataLoader(
        Noisy(), batch_sampler=[[0], [1, 2, 3], [4, 5], [6, 7, 8]], seed=1
    ),
    "set_epoch": lambda: feedline.DataLoader(
        Epochal(), 3, shuffle=True, seed=1, num_workers=1, persistent_workers=True
    ),
    "stream": lambda: feedline.DataLoader(NoisyStream(), 3, seed=1, num_workers=2),
}


def prepare(loader, **configuration):
    configuration = accelerate.DataLoaderConfiguration(**configuration)
    return accelerate.Accelerator(cpu=True, dataloader_config=configuration).prepare(loader)


def epochs(loader, count=3):
    torch.manual_seed(0)
    return [rows(loader) for _ in range(count)]


@pytest.mark.parametrize("case", LOADERS)
def test_prepare_keeps_the_engine_and_the_batches(case):
    loader = LOADERS[case]()
    prepared = prepare(loader)
    seen = epochs(prepared)
    assert seen == epochs(LOADERS[case]())
    assert prepared.stats is loader.stats
    assert loader.stats.batches == sum(map(len, seen))


def test_every_option_survives_both_calls():
    options = {"seed": 1, "threads": 2, "memory_limit": "64MB", "on_error": "skip"}
    loader = feedline.DataLoader(range(20), 4, num_workers="auto", device="cpu", **options)
    with engine_runs() as runs:
        seen = rows(skip_first_batches(prepare(loader), 3))
    assert [run._options for run in runs] == [loader._options]
    assert seen == [[12, 13, 14, 15], [16, 17, 18, 19]]


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("case", LOADERS)
def test_skipping_gives_the_rest_of_the_epoch_and_then_the_next(case, prepared):
    whole = epochs(LOADERS[case]())
    torch.manual_seed(0)
    loader = prepare(LOADERS[case]()) if prepared else LOADERS[case]()
    loader.set_epoch(1)
    rest = skip_first_batches(loader, 2)
    assert [rows(rest), rows(loader)] == [whole[1][2:], whole[2]]
    assert case == "stream" or len(rest) == len(whole[1]) - 2


def test_skips_add_up_and_may_pass_the_end():
    loader = prepare(LOADERS["shuffled"]())
    assert (
        rows(skip_first_batches(skip_first_batches(loader, 2), 3))
        == rows(LOADERS["shuffled"]())[5:]
    )
    assert rows(skip_first_batches(loader, 99)) == []


@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_matching_mode_gives_torchs_batches(workers, seedable):
    def run(kind):
        torch.manual_seed(0)
        loader = kind(Noisy(), 3, shuffle=True, num_workers=workers)
        loader = prepare(loader, use_seedable_sampler=seedable)
        return rows(loader), rows(skip_first_batches(loader, 2)), rows(loader)

    with engine_runs() as runs:
        assert run(feedline.DataLoader) == run(TorchLoader)
    assert len(runs) == 3


def test_skipping_under_install_auto_keeps_the_order():
    with feedline.install("auto"):
        whole = epochs(prepare(TorchLoader(Noisy(), 3, shuffle=True)), 2)
        torch.manual_seed(0)
        loader = prepare(TorchLoader(Noisy(), 3, shuffle=True))
        assert [rows(skip_first_batches(loader, 2)), rows(loader)] == [whole[0][2:], whole[1]]
    assert driver_of(loader).stats.mode == "seeded"


@pytest.mark.parametrize("case", ["shuffled", "auto", "set_epoch", "stream"])
@pytest.mark.parametrize("stop", [2, None], ids=["in mid-epoch", "on the last batch"])
def test_save_state_stores_our_place(case, stop, tmp_path):
    pytest.importorskip("torchdata")  # Accelerate's option insists on it.

    def start():
        configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        return accelerator, accelerator.prepare(LOADERS[case]())

    whole = epochs(LOADERS[case]())
    stop = stop or len(whole[1])
    torch.manual_seed(0)
    accelerator, loader = start()
    list(loader)
    for number, _ in enumerate(loader, 1):
        if number == stop:
            accelerator.save_state(tmp_path)
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    accelerator.save_state(tmp_path)  # Before any batch, this must still be the loaded place.
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    assert rows(loader) == (whole[1][stop:] or whole[2])


def test_a_loaded_seed_holds_through_prepare_and_skipping():
    whole = epochs(LOADERS["shuffled"]())
    loader = feedline.DataLoader(Noisy(), 3, shuffle=True)
    loader.load_state_dict(LOADERS["shuffled"]().state_dict())
    prepared = prepare(loader)
    seen = [rows(prepared), rows(skip_first_batches(prepared, 2)), rows(prepared)]
    assert seen == [whole[0], whole[1][2:], whole[2]]


def test_a_prepared_loader_can_be_pickled():
    rest = skip_first_batches(prepare(LOADERS["shuffled"]()), 2)
    assert rows(pickle.loads(pickle.dumps(rest))) == rows(LOADERS["shuffled"]())[2:]


def test_the_patched_functions_look_and_act_as_before():
    prepare(LOADERS["shuffled"]())
    assert str(inspect.signature(skip_first_batches)) == "(dataloader, num_batches=0)"
    assert pickle.loads(pickle.dumps(skip_first_batches)) is skip_first_batches
    assert type(skip_first_batches(dataloader=TorchLoader(Noisy()))) is TorchLoader
    assert type(prepare(TorchLoader(Noisy())).base_dataloader) is TorchLoader


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    script = Path(__file__).with_name("accelerate_runs.py")
    result = python(*torchrun("-m", "feedline", "run", script), folder=folder)
    assert result.returncode == 0, result.stderr
    found = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return [rank | {"stderr": result.stderr} for rank in found]


@pytest.mark.parametrize(
    "case", ["seed", "drawn seed", "peeked at", "seedable", "split", "stream", "installed"]
)
def test_two_ranks_share_each_epoch_and_skip_alike(ranks, case):
    orders = [[i for rank in ranks for i in indices(rank[case][epoch])] for epoch in range(2)]
    assert [sorted(order) for order in orders] == [list(range(24))] * 2
    assert orders[0] != orders[1] or case == "stream"
    for rank in ranks:
        _, second, skipped, modes = rank[case]
        assert skipped == second[1:]
        assert modes == ["seeded"] * 3


def test_two_ranks_follow_the_order_of_one(ranks):
    batches = [batch for pair in zip(*(r["seed"][0] for r in ranks), strict=True) for batch in pair]
    assert indices(batches) == indices(rows(feedline.DataLoader(Noisy(24), shuffle=True, seed=1)))


@pytest.mark.parametrize("case", ["saved map", "saved sampler", "saved set_epoch", "saved stream"])
def test_two_ranks_resume_from_the_state_that_either_wrote(ranks, case):
    for (rest, epoch), resumed in (rank[case] for rank in ranks):
        assert (len(rest), epoch) == (5, 3)
        assert resumed == (rest, 3)


def test_a_dispatched_stream_saves_the_place_that_was_trained_on(ranks):
    assert ranks[0]["dispatched positions"][:2] == [2, 4]


def test_two_ranks_refuse_what_would_overlap(ranks):
    for rank in ranks:
        assert "Drop shard=" in rank["shard"]
        assert "the same seed=; they have [0, 1]" in rank["unequal seeds"]


def test_feedline_run_reports_for_each_rank_under_torchrun(ranks):
    for rank in range(2):
        assert f"feedline, rank {rank}: DataLoader over Noisy of 24 samples" in ranks[0]["stderr"]
