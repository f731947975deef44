"""torchvision's and Hugging Face's own datasets, unchanged but for the import."""

import functools
import itertools

import numpy as np
import torch
import torchvision
from torchvision import transforms as v1

import feedline
from benchmarks.contenders import CORES, feedline_loaders, torch_loaders
from benchmarks.harness import Race, Target, epoch_contents, generated, throughput
from benchmarks.photographs import image_folder
from benchmarks.stock_datasets import stock
from benchmarks.workloads.images import pillow_transform


def race(make_dataset, batch_size, ratio, is_first_epoch, **options):
    """For a first epoch, each round has a new dataset and a new loader."""
    dataset = make_dataset()

    def first_batches(kind, workers):
        torch.manual_seed(0)
        loader = kind(make_dataset(), batch_size, True, num_workers=workers, **options)
        return [epoch_contents([batch]) for batch in itertools.islice(loader, 4)]

    for workers in 0, CORES:  # Draws differ between numbers of workers, as under torch.
        ours = first_batches(feedline.DataLoader, workers)
        theirs = first_batches(torch.utils.data.DataLoader, workers)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    def build(name):
        if is_first_epoch:
            return loaders_of(make_dataset())[name]()
        return loaders_of(dataset)[name]()

    def loaders_of(dataset):
        theirs = torch_loaders(dataset, batch_size, **options)
        ours = feedline_loaders(dataset, batch_size, **options)
        kept = {"persistent_workers": True, **options}
        return (
            theirs | ours | feedline_loaders(dataset, batch_size, [CORES], "feedline kept", **kept)
        )

    def evidence(loader):
        return sum(1 for _ in (range(len(loader)) if is_first_epoch else loader))

    contenders = {name: functools.partial(build, name) for name in loaders_of(dataset)}
    targets = [Target(f"feedline {workers}", ratio) for workers in (CORES, "auto")]
    return Race(contenders, targets, throughput(len(dataset)), evidence, reuse=not is_first_epoch)


def cifar():
    return stock("CIFAR10", pillow_transform("tiny"), 25_000, (32, 32))


def mnist():
    transform = v1.Compose([v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))])
    return stock("MNIST", transform, 60_000, (28, 28))


def folder(recipe):
    return torchvision.datasets.ImageFolder(
        image_folder((500, 375), 2048), pillow_transform(recipe)
    )


def mapped(name, make_columns):
    """A Hugging Face table, mapped from disk."""
    import datasets

    datasets.disable_progress_bars()

    def generate(folder):
        columns = make_columns(np.random.default_rng(0))
        datasets.Dataset.from_dict(columns).save_to_disk(folder)

    return datasets.load_from_disk(generated(f"stock-{name}", generate))


def numbers(rows=20_000):
    def columns(generator):
        return {f"f{number}": generator.random(rows, np.float32) for number in range(40)}

    return mapped("numbers", columns).with_format("torch")


def tokens(ragged=False, rows=30_000):
    def columns(generator):
        lengths = generator.integers(16, 257, rows) if ragged else [128] * rows
        ids = [generator.integers(1, 30_000, length, np.int32) for length in lengths]
        masks = [np.ones(length, np.int8) for length in lengths]
        return {
            "input_ids": ids,
            "attention_mask": masks,
            "label": generator.integers(2, size=rows),
        }

    return mapped("ragged" if ragged else "tokens", columns)


def padding(is_first_epoch):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return race(lambda: tokens(ragged=True), 32, 3, is_first_epoch, collate_fn=collator)


def default_collator(is_first_epoch):
    import transformers

    return race(tokens, 32, 3, is_first_epoch, collate_fn=transformers.default_data_collator)


_RACES = {
    "cifar": functools.partial(race, cifar, 128, 8),
    "mnist": functools.partial(race, mnist, 128, 20),
    "folder-training": functools.partial(race, lambda: folder("training"), 64, 1.7),
    "folder-evaluation": functools.partial(race, lambda: folder("evaluation"), 64, 1.7),
    "numbers": functools.partial(race, numbers, 256, 20),
    "token-tensors": functools.partial(race, lambda: tokens().with_format("torch"), 256, 5),
    "token-lists": functools.partial(race, tokens, 256, 5),
    "padding": padding,
    "default-collator": default_collator,
}
WORKLOADS = {
    f"{'first' if is_first_epoch else 'later'}.{name}": functools.partial(make, is_first_epoch)
    for is_first_epoch in (False, True)
    for name, make in _RACES.items()
}
