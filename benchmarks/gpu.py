"""Everything that needs a GPU or many cores, in ten minutes: `python -m benchmarks.gpu`.

Trains ResNet-50 and a small model from preloaded batches, from torch's loader and from ours, then
measures how loading grows with workers, then runs the CPU workloads in the time that is left.
"""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
import warnings

import torch
import torchvision
from torch import nn
from torch.utils.data import Subset
from torchvision.transforms import v2

import feedline
from benchmarks import harness
from benchmarks.__main__ import all_workloads, report
from benchmarks.contenders import CORES, Epochs
from benchmarks.harness import Race, Target
from benchmarks.photographs import image_folder
from benchmarks.workloads.images import MEAN, RECIPES, STD, averages, pillow_transform

_FILES = 2048
_REPEATS = 500  # So that no epoch ends while it is being timed.
_MOST_WORKERS = 16
_PICTURE_BYTES = 3 * 224 * 224 * 4


def small_model():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 8)),
    )


def training_step(model, device):
    model = model.to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(pictures, labels):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(pictures.contiguous(memory_format=torch.channels_last))
            loss = nn.functional.cross_entropy(scores, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


class Bench:
    def __init__(self, device, batch_size, seconds):
        self.device, self.batch_size, self.seconds = device, batch_size, seconds
        self.root = image_folder((500, 375), _FILES)

    def _loader(self, kind, dataset, workers, **options):
        endless = Subset(dataset, list(range(_FILES)) * _REPEATS)
        return kind(endless, self.batch_size, shuffle=True, num_workers=workers, **options)

    def ours(self, workers):
        dataset = feedline.ImageFolder(self.root, pillow_transform("training"))
        return self._loader(feedline.DataLoader, dataset, workers, device=self.device)

    def torchs(self, as_bytes):
        """With `as_bytes`, the loop normalises on the device, as careful users have it do."""
        if as_bytes:
            decode = functools.partial(torchvision.io.decode_image, mode="RGB")
            transform = v2.Compose(RECIPES["training"](v2))
            dataset = torchvision.datasets.ImageFolder(self.root, transform, loader=decode)
        else:
            dataset = torchvision.datasets.ImageFolder(self.root, pillow_transform("training"))
        options = {"pin_memory": self.device.type == "cuda", "persistent_workers": True}
        loader = self._loader(torch.utils.data.DataLoader, dataset, CORES, **options)
        mean, std = (255 * torch.tensor(v, device=self.device).view(3, 1, 1) for v in (MEAN, STD))

        def epoch():
            for batch in loader:
                pictures, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
                yield (pictures - mean).div_(std) if as_bytes else pictures, labels

        return Epochs(epoch)

    def torch_has_room(self):
        """Containers have 64 MB of /dev/shm by default, in which torch's workers would fail."""
        needed = (2 * CORES + 2) * self.batch_size * _PICTURE_BYTES
        if sys.platform == "linux" and shutil.disk_usage("/dev/shm").free < needed:
            print(f"\ntorch's loader is left out: it needs {needed / 1e9:.1f} GB in /dev/shm.")
            return False
        return True

    def preloaded(self):
        with self.ours(CORES) as loader:
            batches = list(itertools.islice(loader, 8))
        return Epochs(lambda: itertools.cycle(batches))

    def speed(self, step, loader):
        """Pictures a second, from the time that what was prefetched at the start is used up."""
        batches = iter(loader)

        def run(seconds, least):
            start, count = time.perf_counter(), 0
            while count < least or time.perf_counter() - start < seconds:
                step(*next(batches))
                count += 1
            torch.get_device_module(self.device).synchronize(self.device)
            return count * self.batch_size / (time.perf_counter() - start)

        run(self.seconds / 2, 2 * min(CORES, _MOST_WORKERS))
        return run(self.seconds, 1)

    def race(self, contenders, targets, step):
        def evidence(loader):
            shape, _, colours = averages(itertools.islice(loader, 8))
            return shape, colours

        measure, tolerance = functools.partial(self.speed, step), {"rtol": 0, "atol": 0.5}
        return Race(
            contenders, targets, measure, evidence, "pictures/s", tolerance=tolerance, reuse=False
        )

    def train(self, name, model, rounds):
        contenders = {
            "preloaded": self.preloaded,
            "torch, Pillow": functools.partial(self.torchs, as_bytes=False),
            "torch, v2 as bytes": functools.partial(self.torchs, as_bytes=True),
            "feedline": functools.partial(self.ours, "auto"),
        }
        if not self.torch_has_room():
            contenders = {n: make for n, make in contenders.items() if not n.startswith("torch")}
        race = self.race(contenders, [], training_step(model, self.device))
        medians = harness.run(race, rounds)
        # Each target applies where it can be met: the first is the limit of the second.
        race.targets = [Target("feedline", 0.97, ("preloaded",))]
        torchs = [median for n, median in medians.items() if n.startswith("torch")]
        if torchs and medians["preloaded"] >= 2 * max(torchs):
            race.targets.append(Target("feedline", 2, ("torch",)))
        report(f"gpu.{name}", race, medians)
        return medians["preloaded"]

    def scale(self):
        """Returns the most that these cores can load."""
        most = min(CORES, _MOST_WORKERS)
        counts = sorted({most, *(2**power for power in range(most.bit_length()))})
        names = [f"feedline, {count:2} workers" for count in counts]
        contenders = {
            name: functools.partial(self.ours, count)
            for name, count in zip(names, counts, strict=True)
        }
        targets = [Target(more, 1, (fewer,)) for fewer, more in itertools.pairwise(names)]
        race = self.race(contenders, targets, lambda pictures, labels: None)
        medians = harness.run(race, 1)
        report("gpu.scaling", race, medians)
        return max(medians.values())


def cpu_workloads():
    """One from each module in turn, so that a deadline leaves none of the modules out."""
    workloads = all_workloads()
    modules = [list(names) for _, names in itertools.groupby(workloads, lambda n: n.split(".")[0])]
    left = [name for turn in itertools.zip_longest(*modules) for name in turn if name]
    try:
        while left:
            try:
                race = workloads[left[0]]()
                report(left[0], race, harness.run(race, 1))
            except Exception:
                print(f"\n{left[0]} FAILED\n{traceback.format_exc()}")
            left.pop(0)
    except KeyboardInterrupt:
        print(f"\nOut of time. For the rest: python -m benchmarks {' '.join(left)}")


def run_cpu_workloads(seconds):
    """In a process that sees no GPU, and that can be stopped with all that it has started."""
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", "--cpu-workloads"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            process.wait(seconds - 10)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=3, help="the length of one measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=9.5, help="when the CPU workloads stop")
    parser.add_argument("--cpu-workloads", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if arguments.cpu_workloads:
        cpu_workloads()
        return
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    sys.stdout.reconfigure(line_buffering=True)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, {CORES} cores, torch {torch.__version__}")
    torch.backends.cudnn.benchmark = True
    bench = Bench(device, arguments.batch_size, arguments.seconds)
    supply = bench.scale()
    models = {"resnet50": torchvision.models.resnet50(), "small": small_model()}
    for name, model in models.items():
        if (demand := bench.train(name, model, arguments.rounds)) > supply:
            print(f"  The first target does not apply: it takes {demand / supply:.1f}x the cores.")
    run_cpu_workloads(60 * arguments.minutes - (time.monotonic() - began))


if __name__ == "__main__":
    main()
