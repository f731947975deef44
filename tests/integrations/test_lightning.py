import json
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler, WeightedRandomSampler

import feedline
from tests.integrations.support import (
    CountingStream,
    Derived,
    Epochal,
    Noisy,
    NoisyStream,
    Onward,
    Reshuffled,
    engine_runs,
    indices,
    library,
    python,
    rows,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Checkpoint directory",
    "ignore:.*LeafSpec",
)
lightning = pytest.importorskip("lightning")

from tests.integrations.lightning_runs import Recorder, fit, resumed_runs, trainer  # noqa: E402


def ours(dataset=None, **options):
    dataset = dataset or Noisy(12)
    if isinstance(dataset, Noisy) and "sampler" not in options:
        options["shuffle"] = True
    return lambda: feedline.DataLoader(dataset, 4, **options)


CASES = {
    "seed": (ours(seed=1), {}),
    "workers": (ours(seed=1, num_workers=2, persistent_workers=True), {}),
    "drawn seed": (ours(num_workers="auto"), {}),
    "sampler": (ours(seed=1, sampler=WeightedRandomSampler([1] * 12, 12)), {}),
    "stream": (ours(NoisyStream(12), seed=1), {}),
    "stream with workers": (ours(NoisyStream(12), seed=1, num_workers=2), {}),
    "max_steps": (ours(seed=1), {"max_steps": 8, "max_epochs": -1}),
    "batch limit": (ours(seed=1), {"limit_train_batches": 2}),
    "reloaded": (ours(seed=1), {"reload_dataloaders_every_n_epochs": 1}),
    "reloaded stream": (ours(NoisyStream(12), seed=1), {"reload_dataloaders_every_n_epochs": 1}),
    "validation in mid-epoch": (ours(seed=1), {"val_check_interval": 2}),
    "stream with a state": (lambda: ours(CountingStream(1, 12), seed=1)(), {}),
    "sampler with a state": (lambda: ours(Noisy(99), seed=1, sampler=Onward(12))(), {}),
    "shuffling set_epoch": (lambda: ours(Reshuffled(12), seed=1)(), {}),
    "shuffling set_epoch and batch limit": (
        lambda: ours(Reshuffled(12), seed=1)(),
        {"limit_train_batches": 2},
    ),
    "cycling": (lambda: [ours(seed=1)(), ours(Noisy(8), seed=2)()], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_sees_the_rest_of_an_unbroken_one(case, tmp_path):
    make_loader, options = CASES[case]
    with engine_runs() as runs:
        whole, resumed = resumed_runs(make_loader, tmp_path, **options)
    assert {loader.stats.mode for loader in runs} == {"seeded"}
    assert len({json.dumps(batch) for _, batch in whole}) == len(whole) >= 6
    assert {name.split()[0] for name in resumed} == {"step", "epoch", "validation"}
    for name, (trained, rest) in resumed.items():
        assert rest == whole[trained:], name


def test_a_checkpoint_without_a_state_resumes_under_install(tmp_path):
    with feedline.install("auto"):
        whole, resumed = resumed_runs(
            lambda: TorchLoader(Noisy(12), 4, True, generator=torch.Generator().manual_seed(1)),
            tmp_path,
            only=("step 4", "step 6", "epoch 3"),
        )
    for name, (trained, rest) in resumed.items():
        assert rest == whole[trained:], name


@pytest.mark.parametrize("moment", ["step 4", "epoch 3"])
def test_a_checkpoint_brings_its_seed_to_a_loader_without_one(moment, tmp_path):
    whole, _ = resumed_runs(ours(seed=1), tmp_path, only=())
    assert fit(ours(), tmp_path / f"{moment}.ckpt") == whole[int(moment[-1]) :]


@pytest.mark.parametrize(("moment", "position"), [("step 4", 4), ("epoch 3", 0)])
def test_a_checkpoint_of_version_0_1_resumes(moment, position, tmp_path):
    whole, _ = resumed_runs(ours(seed=1), tmp_path, only=())
    checkpoint = torch.load(tmp_path / f"{moment}.ckpt")
    state = {"version": 1, "seed": 1, "epoch": 1, "position": position}
    state |= {"dataset_length": 12, "batch_size": 4, "order": "shuffled"}
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [state]
    torch.save(checkpoint, tmp_path / "old.ckpt")
    rest = fit(ours(num_workers="auto"), tmp_path / "old.ckpt")
    assert rest == whole[int(moment[-1]) :]
    assert rest[-4] == [1, [[8, 786270162], [9, 927318204], [1, 584728159], [7, 1025112487]]]


def test_a_reloaded_stream_with_a_state_loses_no_batch():
    stream = CountingStream(1, 12)
    seen = fit(ours(stream, seed=1), reload_dataloaders_every_n_epochs=1)
    assert indices(batch for _, batch in seen) == list(range(1, 13)) * 3


@pytest.mark.parametrize("limit", [None, 1], ids=["whole validation", "part of it"])
@pytest.mark.parametrize("options", [{"seed": 1}, {"num_workers": "auto"}], ids=["seed", "auto"])
@pytest.mark.parametrize("kind", [Epochal, Derived])
def test_a_dataset_shared_with_validation_is_in_lightnings_epoch(kind, options, limit):
    dataset = kind(20)
    model = Recorder(
        ours(dataset, sampler=range(12), **options), ours(dataset, sampler=range(12, 20), **options)
    )
    trainer(num_sanity_val_steps=2, val_check_interval=2, limit_val_batches=limit).fit(model)
    trained = indices(batch for _, batch in model.trained)
    assert trained == [100 * epoch + index for epoch in range(3) for index in range(12)]
    assert [i // 100 for i in indices(model.evaluated) if i % 100 == 12] == [0, 0, 1, 2]


def test_fit_sees_the_epochs_of_a_plain_loop():
    loader = ours(seed=1)()
    expected = [[epoch, batch] for epoch in range(3) for batch in rows(loader)]
    assert fit(ours(seed=1, num_workers=2)) == expected


@pytest.mark.filterwarnings("ignore:`?.fit.ckpt_path=")
def test_a_step_that_was_interrupted_is_repeated(tmp_path):
    class Failing(lightning.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == 4:
                raise OSError("out of memory")

    saving = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(OSError, match="out of memory"):
        fit(ours(seed=1), callbacks=[Failing(), saving], enable_checkpointing=True)
    assert fit(ours(seed=1), saving.ckpt_path) == fit(ours(seed=1))[4:]


@pytest.mark.parametrize("steps", [4, 6])
def test_a_run_that_reached_max_steps_can_be_extended(steps, tmp_path):
    options = {"max_epochs": -1, "limit_val_batches": 0}
    resumed_runs(ours(seed=1), tmp_path, only=(), max_steps=steps, **options)
    rest = fit(ours(seed=1), tmp_path / f"epoch {steps}.ckpt", max_steps=10, **options)
    assert rest == fit(ours(seed=1), max_steps=10, **options)[steps:]


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 5, "max_epochs": -1}])
def test_another_dataset_may_follow_the_end_of_an_epoch(limit, tmp_path):
    resumed_runs(ours(seed=1), tmp_path, only=(), **limit)
    loader = feedline.DataLoader(Noisy(10), 5, shuffle=True, seed=2)
    seen = fit(lambda: loader, tmp_path / "epoch 3.ckpt", **limit)
    loader.set_epoch(1)
    assert seen == [[1, batch] for batch in rows(loader)]


def test_matching_mode_resumes_in_the_samplers_order(tmp_path):
    def make_loader():
        sampler = DistributedSampler(Noisy(12), num_replicas=1, rank=0)
        return feedline.DataLoader(Noisy(12), 4, sampler=sampler, num_workers=1)

    whole, resumed = resumed_runs(make_loader, tmp_path, only=("step 4", "step 6", "epoch 3"))
    for name, (trained, rest) in resumed.items():
        assert indices(b for _, b in rest) == indices(b for _, b in whole[trained:]), name


@pytest.mark.parametrize("workers", [0, 2])
def test_matching_mode_gives_torchs_batches(workers):
    def run(kind):
        return fit(lambda: kind(Noisy(12), 4, shuffle=True, num_workers=workers))

    expected = run(TorchLoader)
    with engine_runs() as runs:
        assert run(feedline.DataLoader) == expected
        with feedline.install():
            assert run(TorchLoader) == expected
    assert [type(loader) for loader in runs] == [feedline.DataLoader] * 3 + [TorchLoader] * 3


@pytest.mark.parametrize("in_hook", [False, True])
@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_evaluation_keeps_every_option(stage, in_hook):
    options = {"seed": 3, "memory_limit": "64MB", "on_error": "skip", "num_workers": "auto"}

    def make_loader():
        return feedline.DataLoader(Noisy(10, broken=2), batch_size=4, **options)

    model, given = Recorder(evaluation=make_loader), make_loader()
    with engine_runs() as runs:
        getattr(trainer(), stage)(model, None if in_hook else given)
    assert [loader._options for loader in runs] == [make_loader()._options]
    assert indices(model.evaluated)[3:] == list(range(3, 10))
    assert [skipped.key for skipped in runs[0].stats.skipped] == [2]
    assert in_hook or given.stats.batches == 3
    assert model.evaluated[1:] == rows(make_loader())[1:]


def test_fabric_keeps_the_engine_and_a_loaded_place():
    loader = ours(seed=1)()
    whole = [rows(loader) for _ in range(3)]
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches)
    resumed = ours(seed=1)()
    wrapper = lightning.Fabric(accelerator="cpu").setup_dataloaders(resumed)
    resumed.load_state_dict(loader.state_dict())
    assert [rows(wrapper), rows(wrapper)] == [whole[1][1:], whole[2]]
    assert resumed.stats.batches == 5


@pytest.mark.parametrize("distributed", [False, True])
def test_under_fabric_a_peek_changes_nothing_and_a_loop_of_peeks_moves_on(distributed):
    def wrapped():
        options = {"sampler": DistributedSampler(range(40), 1, 0)} if distributed else {}
        loader = ours(Noisy(40), seed=1, **options)()
        return lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)

    wrapper = wrapped()
    next(iter(wrapper))
    assert rows(wrapper) == rows(wrapped())
    assert len({tuple(indices([next(iter(wrapper)).tolist()])) for _ in range(6)}) == 5


def test_fabric_in_matching_mode_gives_torchs_batches_and_resumes_their_order():
    def start(kind):
        torch.manual_seed(0)
        loader = kind(Noisy(12), 4, sampler=DistributedSampler(range(12), 1, 0))
        return loader, lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)

    _, wrapper = start(TorchLoader)
    next(iter(wrapper))
    expected = rows(wrapper), rows(wrapper)
    loader, wrapper = start(feedline.DataLoader)
    next(iter(wrapper))
    batches, states = zip(*[(batch, loader.state_dict()) for batch in wrapper], strict=True)
    assert (rows(batches), rows(wrapper)) == expected
    loader, wrapper = start(feedline.DataLoader)
    loader.load_state_dict(states[0])
    assert indices(rows(wrapper) + rows(wrapper)) == indices(expected[0][1:] + expected[1])


def test_the_older_package_name_is_adapted_too(tmp_path):
    package = library("pytorch_lightning")

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.seen = []

        def training_step(self, batch):
            self.seen.append(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1)], 0.1)

    def run(epochs, checkpoint=None):
        model = Model()
        model.automatic_optimization = False
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        runner = package.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runner.fit(model, ours(seed=1)(), ckpt_path=checkpoint)
        runner.save_checkpoint(tmp_path / "last.ckpt")
        return model.seen

    assert run(1) + run(2, tmp_path / "last.ckpt") == run(2)


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    script = Path(__file__).with_name("lightning_runs.py")
    result = python("-m", "feedline", "run", script, folder=folder)
    assert result.returncode == 0, result.stderr
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", ["seed", "drawn seed", "sampler", "shard", "set_epoch", "stream"])
def test_ddp_splits_each_epoch_and_resumes(ddp, case):
    epochs = [
        [index for rank in ddp for index in indices(b for e, b in rank[case][0] if e == epoch)]
        for epoch in range(2)
    ]
    assert [len(set(epoch)) for epoch in epochs] == [24, 24]
    assert epochs[0] != epochs[1] or case == "stream"
    for whole, resumed in (rank[case] for rank in ddp):
        assert len(resumed) == 3
        for name, (trained, rest) in resumed.items():
            assert rest == whole[trained:], name


def test_ddp_resumes_matching_mode_in_its_order(ddp):
    for whole, resumed in (rank["matching"] for rank in ddp):
        for name, (trained, rest) in resumed.items():
            assert indices(b for _, b in rest) == indices(b for _, b in whole[trained:]), name


def test_ddp_keeps_the_order_when_the_resumed_run_has_no_seed(ddp):
    assert [rank["no seed"] for rank in ddp] == [rank["seed"][0][2:] for rank in ddp]


def test_ddp_takes_its_order_from_the_seed(ddp):
    first, other = ([b for _, b in run] for run in (ddp[0]["seed"][0], ddp[0]["other seed"]))
    assert indices(first) != indices(other)


def test_ddp_evaluates_each_sample_once_with_every_option(ddp):
    for stage in ("validate", "predict"):
        assert sorted(i for rank in ddp for i in indices(rank[stage])) == list(range(24))
    assert [rank["options kept"] for rank in ddp] == [[True, True]] * 2
    assert all("cannot tell which samples" in rank["refusal"] for rank in ddp)


def test_feedline_run_reaches_the_ranks_that_lightning_starts(ddp):
    assert [rank["installed epochs"] for rank in ddp] == [2, 2]


@pytest.mark.parametrize("case", ["Noisy", "Epochal", "Derived", "matching"])
def test_fabric_on_two_ranks_resumes_from_the_users_loader(ddp, case):
    runs = [rank["fabric", case] for rank in ddp]
    first = 100 if case in ("Epochal", "Derived") else 0
    assert sorted(i - first for whole, _ in runs for i in indices(whole[0])) == list(range(24))
    compared = indices if case == "matching" else list
    for (second, third), (rest, following) in runs:
        assert compared(rest + following) == compared(second[1:] + third)
