"""A script for two ranks whose global generators differ. It imports Accelerate late on purpose."""

import os

import torch
from torch.utils.data import SubsetRandomSampler

import feedline
from tests.integrations.support import Derived, Noisy, NoisyStream, engine_runs, rows

rank = int(os.environ["RANK"])
torch.manual_seed(rank)


def shuffled(**options):
    return feedline.DataLoader(Noisy(24), 4, shuffle=True, **options)


early = shuffled(seed=1, num_workers=1)

from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches  # noqa: E402


def prepare(loader, **options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options)).prepare(
        loader
    )


def run(loader, **options):
    loader = prepare(loader, **options)
    with engine_runs() as runs:
        first, second = rows(loader), rows(loader)
        loader.set_epoch(1)
        skipped = rows(skip_first_batches(loader, 1))
    return first, second, skipped, [run.stats.mode for run in runs]


def peeked_at():
    loader = shuffled(num_workers="auto")
    next(iter(loader))  # Each rank draws a seed of its own here.
    return loader


def saved_and_resumed(name, make_loader):
    """The batches and `loader.epoch` of a run after its fourth step, and of one resumed there."""

    def run(is_resumed):
        torch.manual_seed(rank + 10 * is_resumed)
        configuration = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = Accelerator(cpu=True, dataloader_config=configuration)
        loader, seen = accelerator.prepare(make_loader()), []
        if is_resumed:
            accelerator.load_state(name)
        for _ in range(loader.epoch, 3):
            for batch in loader:
                seen.append(batch.tolist())
                if len(seen) == 4 and not is_resumed:
                    for turn in range(2):  # Both write one file, and rank 1 may be the last.
                        if turn == rank:
                            torch.save(loader.state_dict(), f"{name}.bin")
                        accelerator.wait_for_everyone()
                    accelerator.save_state(name)
                    accelerator.wait_for_everyone()
                    if not rank:
                        os.replace(f"{name}.bin", f"{name}/dl_state_dict.bin")
        accelerator.wait_for_everyone()
        return seen if is_resumed else seen[4:], loader.epoch

    return run(False), run(True)


found = {
    "peeked at": run(peeked_at()),
    "seed": run(early),
    "drawn seed": run(shuffled(num_workers="auto")),
    "seedable": run(shuffled(num_workers="auto"), use_seedable_sampler=True, data_seed=5),
    "split": run(shuffled(seed=1), split_batches=True),
    "stream": run(feedline.DataLoader(NoisyStream(24), 4, seed=1)),
}
with feedline.install("auto"):
    found["installed"] = run(torch.utils.data.DataLoader(Noisy(24), 4, shuffle=True))

for name, make_loader in {
    "saved map": lambda: shuffled(num_workers="auto"),
    "saved sampler": lambda: feedline.DataLoader(
        Noisy(24), 4, sampler=SubsetRandomSampler(range(24)), num_workers="auto"
    ),
    "saved set_epoch": lambda: feedline.DataLoader(Derived(24), 4, shuffle=True, seed=1),
    "saved stream": lambda: feedline.DataLoader(NoisyStream(24), 4, seed=1),
}.items():
    found[name] = saved_and_resumed(name, make_loader)

stream = prepare(feedline.DataLoader(NoisyStream(24), 4, seed=1))
found["dispatched positions"] = [stream.state_dict()["position"] for _ in stream]

for name, options in {"shard": {"shard": True}, "unequal seeds": {"seed": rank}}.items():
    try:
        run(shuffled(**options))
    except ValueError as error:
        found[name] = str(error)

torch.save(found, f"rank{rank}.pt")
torch.distributed.destroy_process_group()
