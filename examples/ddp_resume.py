"""Distributed training that can be killed at any step and still ends with the same weights.

torchrun --nproc-per-node=2 examples/ddp_resume.py run.pt --kill-at=47
torchrun --nproc-per-node=2 examples/ddp_resume.py run.pt
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from feedline import DataLoader


class NoisyPoints(torch.utils.data.Dataset):
    def __init__(self):
        self.points = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + 0.1 * torch.randn(8), int(point.sum() > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--kill-at", type=int, help="the step at which this run kills itself")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    loader = DataLoader(NoisyPoints(), 16, shuffle=True, num_workers="auto", seed=0, shard=True)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    def save():
        if dist.get_rank() == 0:
            partial = arguments.checkpoint.with_suffix(".partial")
            torch.save({"step": step} | {k: v.state_dict() for k, v in parts.items()}, partial)
            partial.replace(arguments.checkpoint)

    parallel = nn.parallel.DistributedDataParallel(model)
    for epoch, batches in loader.epochs(3):
        for points, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(parallel(points), labels)
            loss.backward()
            optimizer.step()
            step += 1
            if step % 10 == 0:
                save()
            if step == arguments.kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.6f}")
    save()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
