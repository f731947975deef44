"""Workers on Ray, against Ray Data, on two nodes of this machine.

The cluster and the loaders live in a process of their own, cut off from the network, which answers
the harness's questions. The trainer's node has no cores, so every batch crosses between two object
stores.
"""

import contextlib
import functools
import json
import logging
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import torch
import torchvision

import feedline
from benchmarks import local_cluster
from benchmarks.contenders import CORES, Epochs
from benchmarks.harness import Race, Target, throughput
from benchmarks.photographs import image_folder
from benchmarks.workloads.images import averages, pillow_transform, tensor_transform

PICTURES, BATCH_SIZE = 2048, 64
#: From tokens to a batch of 64 pictures as bytes and as floats, each with the batches in an epoch.
SIZES = {
    "1 kB": (1_000, 20_000),
    "1 MB": (1e6, 400),
    "9.6 MB": (9.6e6, 80),
    "38.5 MB": (38.5e6, 30),
}


def folder():
    return image_folder((500, 375), PICTURES)


def ray_data(dataset):
    """A block is a batch, read by one task: Ray Data's fastest way."""
    import ray

    stored = ray.put(dataset)

    def epoch():
        order = torch.randperm(len(dataset)).numpy()

        def load(rows):
            torch.set_num_threads(1)
            source = ray.get(stored)
            pictures, labels = zip(*(source[index] for index in order[rows["id"]]), strict=True)
            return {"pictures": torch.stack(pictures).numpy(), "labels": np.array(labels)}

        rows = ray.data.range(len(dataset), override_num_blocks=len(dataset) // BATCH_SIZE)
        batches = rows.map_batches(load, batch_size=None, batch_format="numpy")
        for batch in batches.iter_torch_batches(batch_size=BATCH_SIZE, prefetch_batches=2):
            yield batch["pictures"], batch["labels"]

    return Epochs(epoch)


def torchvision_folder():
    decode = functools.partial(torchvision.io.decode_image, mode="RGB")
    return torchvision.datasets.ImageFolder(folder(), tensor_transform("training"), loader=decode)


def our_folder():
    return feedline.ImageFolder(folder(), pillow_transform("training"))


def on_ray(dataset, batch_size=BATCH_SIZE, **options):
    """The workers are persistent, as Ray Data's are. New ones would import torch each epoch."""
    options |= {"num_workers": CORES, "cluster": "ray", "persistent_workers": True}
    return feedline.DataLoader(dataset, batch_size, shuffle=True, **options)


class Constant(torch.utils.data.Dataset):
    """Samples that cost next to nothing, so that what is measured is their way."""

    def __init__(self, size, count):
        self.size, self.count = int(size), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.ones(self.size, np.uint8)


IMAGE_LOADERS = {
    "ray data, v2": lambda: ray_data(torchvision_folder()),
    "ray data, our ImageFolder": lambda: ray_data(our_folder()),
    "feedline, v2": lambda: on_ray(torchvision_folder()),
    "feedline": lambda: on_ray(our_folder()),
    "feedline, device=cpu": lambda: on_ray(our_folder(), device="cpu"),
}
SIZE_LOADERS = {
    f"feedline, {name}": functools.partial(on_ray, Constant(*size), 1)
    for name, size in SIZES.items()
}


def cpu_ms_per_batch(loader, processes):
    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = spent()
    count = sum(1 for _ in loader)
    return 1e3 * (spent() - before) / count


def serve():
    """Each line of input names a loader and a question."""
    import ray

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints.
    build = functools.cache(lambda name: (IMAGE_LOADERS | SIZE_LOADERS)[name]())
    # Each of our loaders keeps its cores between epochs, and Ray Data gets as many as one has.
    with local_cluster.two_nodes(0, 4 * CORES, object_store_memory=2 << 30) as (cluster, _):
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        raylet = cluster.head_node.all_processes["raylet"][0].process
        trainers_node = [psutil.Process(), psutil.Process(raylet.pid)]
        questions = {
            "averages": lambda loader: [np.asarray(x).tolist() for x in averages(loader)],
            "speed": throughput(PICTURES),
            "all ones": lambda loader: all(batch.numpy().all() for batch in loader),
            "cpu": lambda loader: cpu_ms_per_batch(loader, trainers_node),
            "start": start_ms,
        }
        for name, question in map(json.loads, sys.stdin):
            print(json.dumps(questions[question](build(name))), file=answers)


def start_ms(loader):
    start = time.perf_counter()
    batches = iter(loader)
    next(batches)
    return 1e3 * (time.perf_counter() - start)


class Server:
    """Starts the cluster's process at the first question."""

    def __init__(self):
        self._exits = contextlib.ExitStack()

    @functools.cached_property
    def _process(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        source = f"import {__name__}; {__name__}.serve()"
        return self._exits.enter_context(local_cluster.isolated_python("-c", source, **pipes))

    def ask(self, name, question):
        print(json.dumps([name, question]), file=self._process.stdin)
        return json.loads(self._process.stdout.readline())

    def close(self):
        with self._exits:
            if self._process.poll() is None:
                self._process.communicate()


class Remote:
    """What the harness takes for a loader."""

    def __init__(self, server, name):
        self.ask, self.close = functools.partial(server.ask, name), server.close


def race(names, question, evidence, targets=(), **options):
    server = Server()
    contenders = {name: functools.partial(Remote, server, name) for name in names}
    measure, check = (lambda remote, q=q: remote.ask(q) for q in (question, evidence))
    return Race(contenders, list(targets), measure, check, **options)


def images():
    folder()
    targets = [Target("feedline", 1), Target("feedline, v2", 1, ("ray data, v2",))]
    tolerance = {"rtol": 0, "atol": 0.25}
    return race(IMAGE_LOADERS, "speed", "averages", targets, unit="pictures/s", tolerance=tolerance)


WORKLOADS = {
    "images": images,
    "receiving": lambda: race(
        SIZE_LOADERS, "cpu", "all ones", unit="ms of CPU per batch on the trainer's node"
    ),
    "epoch-start": lambda: race(
        list(SIZE_LOADERS)[1:2], "start", "all ones", unit="ms from iter() to the first batch"
    ),
}
