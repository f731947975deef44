"""Lightning runs that record their batches. As a script, it makes them on two ranks."""

import logging
import os
import random
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import SubsetRandomSampler

import feedline
from tests.integrations.support import CountingStream, Derived, Epochal, Noisy, engine_runs, rows

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Recorder(lightning.LightningModule):
    def __init__(self, training=None, evaluation=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.training_loader, self.evaluation_loader = training, evaluation
        self.trained, self.evaluated = [], []

    def train_dataloader(self):
        return self.training_loader()

    def val_dataloader(self):
        return self.evaluation_loader()

    def predict_dataloader(self):
        return self.evaluation_loader()

    def training_step(self, batch):
        batch = rows(batch) if isinstance(batch, list) else batch.tolist()
        self.trained.append([self.trainer.fit_loop.epoch_progress.current.processed, batch])
        return self.weight**2

    def validation_step(self, batch):
        self.evaluated.append(batch.tolist())

    def predict_step(self, batch):
        self.evaluated.append(batch.tolist())
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SaveEverywhere(lightning.pytorch.callbacks.Checkpoint):
    """Each checkpoint's name says when it was taken, and after how many steps."""

    def __init__(self, folder):
        self.folder, self.names = folder, []

    def save(self, trainer, moment):
        self.names.append(f"{moment} {trainer.global_step}")
        trainer.save_checkpoint(self.folder / f"{self.names[-1]}.ckpt")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "step")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(**quiet | {"accelerator": "cpu", "max_epochs": 3} | options)


def fit(make_loader, checkpoint=None, **options):
    """The epoch and the batch of each step. A resumed run has other global generators."""
    seed = int(os.environ.get("LOCAL_RANK", 0)) + 10 * (checkpoint is not None)
    torch.manual_seed(seed), random.seed(seed)
    model = Recorder(make_loader, lambda: [torch.zeros(2)])
    trainer(**options).fit(model, ckpt_path=checkpoint)
    return model.trained


def resumed_runs(make_loader, folder, only=None, **options):
    """An unbroken run, and for each checkpoint its number of steps and the run that follows it."""
    saver = SaveEverywhere(folder)
    whole = fit(make_loader, callbacks=[saver], enable_checkpointing=True, **options)
    return whole, {
        name: (int(name.split()[1]), fit(make_loader, folder / f"{name}.ckpt", **options))
        for name in (saver.names if only is None else only)
    }


def resumed_under_fabric(make_loader):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    loader, resumed = make_loader(), make_loader()
    wrapper = fabric.setup_dataloaders(loader)
    list(wrapper)
    batches, states = zip(*[(batch, loader.state_dict()) for batch in wrapper], strict=True)
    whole = rows(batches), rows(wrapper)
    wrapper = fabric.setup_dataloaders(resumed)
    resumed.load_state_dict(states[0])
    return whole, (rows(wrapper), rows(wrapper))


def on_two_ranks():
    ddp = {"devices": 2, "strategy": "ddp", "max_epochs": 2}
    rank, dataset = int(os.environ.get("LOCAL_RANK", 0)), Noisy(24)

    def shuffled(**options):
        return lambda: feedline.DataLoader(dataset, 4, shuffle=True, **options)

    sampler = SubsetRandomSampler(range(24))
    cases = {
        "seed": shuffled(seed=1, num_workers=1),
        "drawn seed": shuffled(num_workers="auto"),
        "sampler": lambda: feedline.DataLoader(dataset, 4, sampler=sampler, num_workers="auto"),
        "matching": shuffled(num_workers=1),
        "shard": shuffled(shard=True),
        "set_epoch": lambda: feedline.DataLoader(Derived(24), 4, shuffle=True, seed=1),
        "stream": lambda: feedline.DataLoader(CountingStream(100 * (rank + 1), 12), 4, seed=1),
    }
    moments = ("step 2", "step 3", "epoch 3")
    found = {
        name: resumed_runs(make, Path(name).absolute(), moments, **ddp)
        for name, make in cases.items()
    }
    found["other seed"] = fit(shuffled(seed=2), **ddp)
    given = feedline.DataLoader(dataset, 4, num_workers="auto", seed=1, memory_limit="64MB")
    with engine_runs() as runs:
        for stage in ("validate", "predict"):
            model = Recorder()
            getattr(trainer(**ddp), stage)(model, given)
            found[stage] = model.evaluated
    found["options kept"] = [loader._options == given._options for loader in runs]
    with engine_runs() as runs:
        fit(lambda: TorchLoader(dataset, 4), **ddp)
    found["installed epochs"] = len(runs)
    try:
        trainer(**ddp).predict(Recorder(), feedline.DataLoader(dataset, shard=True))
    except ValueError as error:
        found["refusal"] = str(error)
    found["no seed"] = fit(shuffled(num_workers=1), Path("seed/step 2.ckpt").absolute(), **ddp)
    for kind in (Noisy, Epochal, Derived):
        found["fabric", kind.__name__] = resumed_under_fabric(
            lambda kind=kind: feedline.DataLoader(kind(24), 4, shuffle=True, seed=1)
        )
    found["fabric", "matching"] = resumed_under_fabric(shuffled())
    torch.save(found, f"rank{rank}.pt")


if __name__ == "__main__":
    on_two_ranks()
