"""One pipeline for each framework, written against torch, with and without `feedline.install()`.

Models are tiny, as an accelerator makes a step cheap for the host. Workers are persistent on both
sides, since that is torch's best setting and `install()` changes nothing in the script.
"""

import functools
import logging
import tempfile
import time
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import feedline
from benchmarks.contenders import CORES
from benchmarks.harness import Race, Target
from benchmarks.photographs import image_folder

_VOCABULARY = 30_000


def _race(build, samples, workers=(0, CORES)):
    """`build(workers)` returns a function that runs an epoch and returns a sum over its batches."""

    def installed(count, mode):
        epoch = build(count)

        def run():
            with feedline.install(mode):
                return epoch()

        return run

    def measure(epoch):
        start = time.perf_counter()
        epoch()
        return samples / (time.perf_counter() - start)

    contenders = {f"torch {count}": functools.partial(build, count) for count in workers}
    contenders |= {f"feedline {n}": functools.partial(installed, n, None) for n in workers}
    contenders["feedline auto"] = functools.partial(installed, CORES, "auto")
    targets = [Target(f"feedline {count}", 1, (f"torch {count}",)) for count in workers]
    return Race(contenders, [*targets, Target("feedline auto", 2)], measure, lambda epoch: epoch())


def _workers(count):
    return {"num_workers": count, "persistent_workers": count > 0}


def _summing(loader, field):
    return lambda: sum(int(field(batch).sum()) for batch in loader)


def lightning_fit():
    """`Trainer.fit` of a linear model on 32 x 32 pictures in a `TensorDataset`."""
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    dataset = TensorDataset(torch.rand(50_000, 3, 32, 32), torch.randint(10, (50_000,)))

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.total = torch.nn.Linear(3 * 32 * 32, 10), 0

        def training_step(self, batch):
            pictures, labels = batch
            self.total += int(labels.sum())
            return torch.nn.functional.cross_entropy(self.layer(pictures.flatten(1)), labels)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def build(workers):
        def fit():
            model = Classifier()
            quiet = (
                "logger",
                "enable_checkpointing",
                "enable_progress_bar",
                "enable_model_summary",
            )
            trainer = lightning.Trainer(max_epochs=2, **dict.fromkeys(quiet, False))
            trainer.fit(model, DataLoader(dataset, 256, shuffle=True, **_workers(workers)))
            return model.total

        return fit

    return _race(build, 2 * len(dataset))


class _Detection(Dataset):
    def __init__(self):
        self.pictures = torch.randint(256, (32, 3, 480, 640), dtype=torch.uint8)

    def __len__(self):
        return 800

    def __getitem__(self, index):
        count = 1 + index % 15
        target = {
            "boxes": torch.rand(count, 4),
            "labels": torch.arange(count),
            "area": torch.rand(count),
            "image_id": torch.tensor(index),
        }
        return self.pictures[index % 32, :, : 400 + index % 80] / 255, target


def _unzip(samples):
    return tuple(zip(*samples, strict=True))


def accelerate_detection():
    """Pictures of unequal size with a dict of targets each, batched as torchvision's recipes do."""
    from accelerate import Accelerator

    dataset = _Detection()

    def build(workers):
        loader = DataLoader(dataset, 8, shuffle=True, collate_fn=_unzip, **_workers(workers))
        prepared = Accelerator().prepare(loader)
        return _summing(prepared, lambda batch: torch.stack([t["image_id"] for t in batch[1]]))

    return _race(build, len(dataset))


def _text(count):
    """Rows of 64 to 256 tokens, and a tokenizer that can pad and mask them."""
    import datasets
    import tokenizers
    import transformers

    words = ["[PAD]", "[MASK]", *map(str, range(2, _VOCABULARY))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "2")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="[PAD]", mask_token="[MASK]"
    )
    draw = np.random.default_rng(0)
    rows = [draw.integers(2, _VOCABULARY, size) for size in draw.integers(64, 257, count)]
    return datasets.Dataset.from_dict({"input_ids": rows}), tokenizer


def transformers_trainer():
    """`Trainer.train` with the masked-language-model collator, whose batch is a `BatchEncoding`."""
    import transformers

    dataset, tokenizer = _text(6400)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)

    class Model(torch.nn.Linear):
        total = 0

        def forward(self, input_ids, labels, attention_mask):
            self.total += int(attention_mask.sum())
            return {"loss": super().forward(input_ids[:, :64] / _VOCABULARY).mean()}

    def train(workers):
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                use_cpu=True,
                num_train_epochs=1,
                per_device_train_batch_size=32,
                dataloader_num_workers=workers,
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(Model(64, 1), arguments, collator, dataset)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return trainer.model.total

    return _race(lambda workers: functools.partial(train, workers), len(dataset))


def _padded_text(streaming):
    import transformers

    dataset, tokenizer = _text(6400)
    source = dataset.to_iterable_dataset(num_shards=8).shuffle(seed=0) if streaming else dataset
    options = {
        "collate_fn": transformers.DataCollatorWithPadding(tokenizer),
        "shuffle": not streaming,
    }

    def build(workers):
        loader = DataLoader(source, 32, **options, **_workers(workers))
        return _summing(loader, lambda batch: batch["attention_mask"])

    return _race(build, len(dataset))


def pyg_molecules():
    """Graphs of 10 to 40 nodes with edge features, joined into a `Batch`."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    def molecule(nodes):
        edges = torch.randint(nodes, (2, 2 * nodes))
        return Data(torch.rand(nodes, 9), edges, torch.rand(2 * nodes, 3), torch.tensor([nodes]))

    graphs = [molecule(10 + number % 31) for number in range(20_000)]

    def build(workers):
        return _summing(GraphLoader(graphs, 32, True, **_workers(workers)), lambda batch: batch.y)

    return _race(build, len(graphs))


def monai_patches():
    """Four flipped 96 x 96 x 96 patches from each cached volume and its mask, as `MetaTensor`s."""
    from monai import data, transforms

    keys, shape = ("image", "label"), (1, 160, 160, 128)
    volumes = [
        {"image": data.MetaTensor(torch.rand(shape)), "label": data.MetaTensor(torch.ones(shape))}
        for _ in range(4)
    ]
    pipeline = transforms.Compose(
        [
            transforms.RandSpatialCropSamplesd(keys, 96, num_samples=4),
            transforms.RandFlipd(keys, 0.5, spatial_axis=0),
            transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
        ]
    )
    dataset = data.Dataset(volumes * 16, pipeline)

    def build(workers):
        loader = data.DataLoader(dataset, batch_size=2, shuffle=True, **_workers(workers))
        return _summing(loader, lambda batch: batch["label"].as_tensor()[:, 0, 0, 0, 0])

    return _race(build, len(dataset))


def timm_imagenet():
    """`create_loader`'s training pipeline on JPEGs of 500 x 375, with its prefetcher."""
    from timm.data import create_dataset, create_loader

    folder = image_folder((500, 375), 512)

    def build(workers):
        loader = create_loader(
            create_dataset("", str(folder)),
            (3, 224, 224),
            64,
            is_training=True,
            device=torch.device("cpu"),
            **_workers(workers),
        )
        return _summing(loader, lambda batch: batch[1])

    return _race(build, 512)


WORKLOADS = {
    "lightning": lightning_fit,
    "accelerate": accelerate_detection,
    "transformers": transformers_trainer,
    "datasets_map": functools.partial(_padded_text, streaming=False),
    "datasets_stream": functools.partial(_padded_text, streaming=True),
    "pyg": pyg_molecules,
    "monai": monai_patches,
    "timm": timm_imagenet,
}
