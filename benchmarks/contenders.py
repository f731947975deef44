"""The loaders that workloads race, each shuffled and at its best settings."""

import functools
import math

import torch
from torch.utils.data import default_collate

import feedline
from feedline.system import host

CORES = math.ceil(host.usable_cores())


def torch_loaders(dataset, batch_size, workers=(0, CORES), **options):
    """torch's loader for each worker count, with persistent workers."""
    options.setdefault("shuffle", True)
    return {
        f"torch {count}": functools.partial(
            torch.utils.data.DataLoader,
            dataset,
            batch_size,
            num_workers=count,
            persistent_workers=count > 0,
            **options,
        )
        for count in workers
    }


def feedline_loaders(dataset, batch_size, workers=(0, CORES, "auto"), label="feedline", **options):
    """Our loader for each worker count. It starts its workers anew in every epoch."""
    options.setdefault("shuffle", True)
    return {
        f"{label} {count}": functools.partial(
            feedline.DataLoader, dataset, batch_size, num_workers=count, **options
        )
        for count in workers
    }


class Epochs:
    """An iterable that calls `start` for each epoch."""

    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


def thread_loaders(dataset, batch_size, collate_fn=default_collate, threads=CORES):
    """Grain, SPDL and torchdata's nodes. A thread's task is a whole batch, their fastest way."""

    def index_batches():
        order = torch.randperm(len(dataset)).tolist()
        return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    def load(indices):
        return collate_fn([dataset[index] for index in indices])

    def grain_epoch():
        import grain

        batches = grain.MapDataset.source(index_batches()).map(load)
        return batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))

    def spdl_epoch():
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(index_batches()).pipe(load, concurrency=threads)
        pipeline = builder.add_sink(2 * threads).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    def nodes_epoch():
        from torchdata import nodes

        source = nodes.IterableWrapper(index_batches())
        return nodes.Loader(nodes.ParallelMapper(source, load, threads, method="thread"))

    starts = {"grain": grain_epoch, "spdl": spdl_epoch, "torchdata nodes": nodes_epoch}
    return {name: functools.partial(Epochs, start) for name, start in starts.items()}
