"""Libraries that build torch's loaders themselves give the same batches under `install()`."""

import copy
import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import feedline
from feedline.integrations.drivers import driver_of
from tests.integrations.support import draw, library, plain

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def assert_unchanged(run, batches):
    """`run` gives the same with and without us, and the engine delivers so many batches."""
    torch.manual_seed(0)
    expected = plain(run()), draw()
    stats = {}
    with feedline.install(on_iterate=lambda loader: stats.update({driver_of(loader).engine: None})):
        torch.manual_seed(0)
        assert (plain(run()), draw()) == expected
    assert sum(engine.stats.batches for engine in stats) == batches
    return expected[0]


def tokenizer():
    transformers, tokenizers = library("transformers"), library("tokenizers")
    words = {word: n for n, word in enumerate(["[PAD]", "[MASK]", *"abcdefgh"])}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )


def sentences():
    rows = [[2 + (row + n) % 8 for n in range(3 + row % 7)] for row in range(24)]
    return library("datasets").Dataset.from_dict({"input_ids": rows})


class Spy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_ids, labels, attention_mask):
        self.seen.append((input_ids, labels, attention_mask))
        return {"loss": self.weight**2}


def train(folder, workers, checkpoint=None):
    transformers, model = library("transformers"), Spy()
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        dataloader_num_workers=workers,
        eval_strategy="epoch",
        save_steps=8,
        report_to=[],
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5)
    trainer = transformers.Trainer(model, arguments, collator, sentences(), sentences())
    trainer.train(checkpoint)
    return model.seen


@WORKERS
def test_transformers_trainer_trains_evaluates_and_resumes(workers, tmp_path):
    def run():
        return train(tmp_path, workers), train(tmp_path, workers, tmp_path / "checkpoint-8")

    assert_unchanged(run, batches=2 * (6 + 3) + 4 + 3)


def test_transformers_trainer_resumes_in_its_order_under_auto(tmp_path):
    def words(batches):
        return [torch.where(labels < 0, ids, labels).tolist() for ids, labels, _ in batches]

    expected, loaders = words(train(tmp_path, 0)), []
    with feedline.install("auto", on_iterate=loaders.append):
        assert words(train(tmp_path, 0)) == expected
        assert words(train(tmp_path, 0, tmp_path / "checkpoint-8")) == expected[8 + 3 :]
    assert {driver_of(loader).stats.mode for loader in loaders} == {"seeded"}


@WORKERS
def test_a_datasets_transform_sees_whole_batches(workers):
    pad = tokenizer().pad
    dataset = sentences().with_transform(lambda rows: pad(rows, return_tensors="pt"))
    assert_unchanged(lambda: list(DataLoader(dataset, 4, True, num_workers=workers)), batches=6)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_datasets_stream_follows_set_epoch(options):
    def run():
        stream = sentences().to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=5)
        collator = library("transformers").DataCollatorWithPadding(tokenizer())
        loader = DataLoader(stream, 4, collate_fn=collator, **options)
        return [stream.set_epoch(epoch) or list(loader) for epoch in (0, 5, 0)]

    _, (first, other, again) = assert_unchanged(run, batches=18)
    assert first == again != other


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_resumed_datasets_stream_is_whole_again_in_the_next_epoch(options):
    def make():
        stream = library("datasets").Dataset.from_dict({"i": range(40)}).to_iterable_dataset()
        return feedline.DataLoader(stream, 4, **options)

    with make() as loader, make() as resumed:
        list(itertools.islice(loader, 6))
        resumed.load_state_dict(loader.state_dict())
        epochs = [torch.cat([batch["i"] for batch in resumed]).tolist() for _ in range(2)]
    assert epochs == [list(range(24, 40)), list(range(40))]


class Forwarding(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = library("datasets").Dataset.from_dict({"i": range(40)}).to_iterable_dataset()

    def __iter__(self):
        return (row["i"] for row in self.rows)

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


@pytest.mark.parametrize("done", [6, 10])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_wrapped_datasets_stream_stays_whole_after_a_resume_and_a_peek(options, done):
    loader, resumed = (feedline.DataLoader(Forwarding(), 4, seed=0, **options) for _ in range(2))
    with loader, resumed:
        list(itertools.islice(loader, done))
        resumed.load_state_dict(loader.state_dict())
        lengths = [len(list(resumed)) for _ in range(3) if next(iter(resumed)) is not None]
    assert lengths == [10 - done or 10, 10, 10]


def graph(nodes):
    edges = torch.randint(nodes, (2, 3 * nodes))
    return library("torch_geometric").data.Data(torch.rand(nodes, 4), edges, y=torch.tensor(nodes))


@WORKERS
@pytest.mark.parametrize("name", ["DataLoader", "DataListLoader"])
def test_pyg_batches_graphs(name, workers):
    kind, graphs = getattr(library("torch_geometric").loader, name), list(map(graph, range(2, 14)))
    assert_unchanged(lambda: list(kind(graphs, 4, True, num_workers=workers)), batches=3)


@pytest.mark.parametrize("filter_per_worker", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_pyg_samples_neighbours(options, filter_per_worker):
    pyg, data = library("torch_geometric"), graph(20)

    class OneHop(pyg.sampler.BaseSampler):  # PyG's own samplers need a compiled extension.
        sample_from_edges = None

        def sample_from_nodes(self, seeds):
            edges = torch.isin(data.edge_index[1], seeds.node).nonzero()[:, 0]
            edges = edges[torch.rand(len(edges)) < 0.7]
            nodes, (row, column) = data.edge_index[:, edges].unique(return_inverse=True)
            about = seeds.input_id, seeds.time
            return pyg.sampler.SamplerOutput(nodes, row, column, edges, metadata=about)

    def run():
        settings = {"batch_size": 10, "shuffle": True, "filter_per_worker": filter_per_worker}
        loader = pyg.loader.NodeLoader(copy.copy(data), OneHop(), **settings, **options)
        return list(loader), list(loader)

    _, ((_, batches), _) = assert_unchanged(run, batches=4)
    assert [kind for kind, _ in batches] == ["Data", "Data"]


def volumes():
    monai = library("monai")
    transforms = monai.transforms
    pipeline = transforms.Compose(
        [
            transforms.RandSpatialCropSamplesd("image", 4, num_samples=2),
            transforms.RandFlipd("image", 0.5),
            transforms.RandGaussianNoised("image", 1),
        ]
    )
    images = torch.arange(6 * 512.0).view(6, 1, 8, 8, 8)
    items = [{"image": monai.data.MetaTensor(image, meta={"name": "a"})} for image in images]
    return monai.data.Dataset(items, pipeline)


def without_ids(batch):
    for operations in batch["image"].applied_operations:
        for operation in operations:
            del operation["id"]  # The address of a transform.
    return batch


@WORKERS
@pytest.mark.parametrize("name", ["DataLoader", "ThreadDataLoader"])
def test_monai_keeps_its_metadata_and_its_draws(name, workers):
    kind, dataset = getattr(library("monai").data, name), volumes()

    def run():
        loader = kind(dataset, batch_size=2, shuffle=True, num_workers=workers)
        return [*map(without_ids, loader), *map(without_ids, loader)]

    assert_unchanged(run, batches=6)


def test_monai_under_auto_draws_as_a_seeded_loader_does():
    monai, dataset = library("monai"), volumes()

    def values(loader):
        torch.manual_seed(0)
        return [batch["image"].tolist() for _ in range(2) for batch in loader]

    with feedline.install("auto"):
        tuned = values(monai.data.DataLoader(dataset, batch_size=2))
    torch.manual_seed(0)
    seed = torch.empty((), dtype=torch.int64).random_().item()
    collate = monai.data.list_data_collate
    assert tuned == values(feedline.DataLoader(dataset, 2, collate_fn=collate, seed=seed))
    assert tuned[:3] != tuned[3:]


@pytest.mark.parametrize("use_prefetcher", [False, True])
@pytest.mark.parametrize("use_multi_epochs_loader", [False, True])
def test_timm_augments_alike(use_prefetcher, use_multi_epochs_loader, tmp_path):
    timm = library("timm.data")
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 24, 24, 3))):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number % 2}/{number}.png")

    def run():
        loader = timm.create_loader(
            timm.create_dataset("", str(tmp_path)),
            (3, 8, 8),
            4,
            is_training=True,
            auto_augment="rand-m9",
            num_workers=2,
            device=torch.device("cpu"),
            use_prefetcher=use_prefetcher,
            use_multi_epochs_loader=use_multi_epochs_loader,
        )
        return list(loader), list(loader)

    assert_unchanged(run, batches=4)
