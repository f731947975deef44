"""A script for two ranks whose global generators differ. It imports Accelerate late on purpose."""

import os

import torch

import feedline
from tests.integrations.support import Noisy, NoisyStream, engine_runs, rows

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


found = {
    "seed": run(early),
    "drawn seed": run(shuffled(num_workers="auto")),
    "seedable": run(shuffled(num_workers="auto"), use_seedable_sampler=True, data_seed=5),
    "split": run(shuffled(seed=1), split_batches=True),
    "stream": run(feedline.DataLoader(NoisyStream(24), 4, seed=1)),
}
with feedline.install("auto"):
    found["installed"] = run(torch.utils.data.DataLoader(Noisy(24), 4, shuffle=True))

stream = prepare(feedline.DataLoader(NoisyStream(24), 4, seed=1))
found["dispatched positions"] = [stream.state_dict()["position"] for _ in stream]

for name, options in {"shard": {"shard": True}, "unequal seeds": {"seed": rank}}.items():
    try:
        run(shuffled(**options))
    except ValueError as error:
        found[name] = str(error)

torch.save(found, f"rank{rank}.pt")
torch.distributed.destroy_process_group()
