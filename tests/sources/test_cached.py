import gc
import multiprocessing
import os
import pickle
import random
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline
from feedline import ArrayDataset, Cached
from feedline.system.files import ON_LINUX
from tests.sources.checks import assert_same, assert_source_gives, numbers

FORK = multiprocessing.get_context("fork")
reads = FORK.Array("i", 100)


class Counting:
    """Counts the reads of each index, in any process."""

    def __init__(self, scale=1):
        self.scale = scale

    def __len__(self):
        return 100

    def __getitem__(self, index):
        with reads.get_lock():
            reads[index] += 1
        return np.full(250, index * self.scale, np.int32), index


class Calling:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.function()


@pytest.fixture(autouse=True)
def no_reads_yet():
    reads[:] = [0] * 100


def reads_in_an_epoch(dataset, workers=2):
    before = sum(reads)
    for values, indices in DataLoader(dataset, 10, shuffle=True, num_workers=workers):
        assert (values == indices[:, None]).all()
    return sum(reads) - before


def test_later_epochs_and_other_workers_compute_nothing():
    cached = Cached(Counting())
    assert not cached.pure
    assert 100 <= reads_in_an_epoch(cached) <= 108
    assert cached.stored == 100
    assert cached.pure
    assert reads_in_an_epoch(cached) == reads_in_an_epoch(cached.with_transform(), 0) == 0


def test_what_does_not_fit_is_computed_again():
    cached = Cached(Counting(), limit="50KB")
    reads_in_an_epoch(cached)
    assert 30 < cached.stored < 50
    assert 0 <= reads_in_an_epoch(cached, 0) - (100 - cached.stored) <= 4


def test_what_does_not_fit_can_spill(tmp_path):
    cached = Cached(Counting(), limit="20KB", spill_dir=tmp_path / "new")
    reads_in_an_epoch(cached)
    assert reads_in_an_epoch(cached) == 0
    assert not ON_LINUX or not list((tmp_path / "new").iterdir())  # So even SIGKILL leaves none.
    del cached
    gc.collect()
    assert not list((tmp_path / "new").iterdir())


def test_samples_of_any_kind_come_back_equal():
    read_only = numbers(5)
    read_only.flags.writeable = False
    samples = [
        {"array": numbers((3, 4)).T, "empty": np.zeros((0, 2)), "none": None, "text": "é"},
        (np.array(3), np.float32(2), read_only, np.array(["a", "bc"]), np.array([1, "a"], object)),
        [torch.arange(6).reshape(2, 3).T, torch.tensor(True), torch.ones(2, dtype=torch.bfloat16)],
        torch.tensor([1j]).conj(),
        torch.tensor(1.5, dtype=torch.bfloat16),
    ]
    assert_source_gives(Cached(samples), samples, batches=False)
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 5))
    picture = Image.fromarray(numbers((4, 5, 3), "u1"))
    cached = Cached([(boxes, picture, torch.eye(2).to_sparse())])
    for _ in range(2):
        assert type(cached[0][0]) is tv_tensors.BoundingBoxes
        assert cached[0][0].canvas_size == (4, 5)
        assert cached[0][1] == picture
        assert torch.equal(cached[0][2].to_dense(), torch.eye(2))


def test_a_view_does_not_store_all_that_it_views():
    cached = Cached(torch.zeros(1000, 100), limit="1MB")
    list(cached)
    assert cached.stored == 1000


def test_the_transform_is_random_each_time_and_edits_only_a_copy():
    def add_noise(sample):
        sample += torch.rand(())
        return sample

    data = torch.zeros(2, 3)
    cached = Cached(data, add_noise)
    assert len({cached[0][0].item() for _ in range(20)}) == 20
    assert not data.any()
    assert not cached.with_transform(None)[0].any()


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        np.random.rand,
        lambda: torch.rand(1) < 0,
        lambda: feedline.rng().random() < 0,
        lambda generator=np.random.default_rng(0): generator.random() < 0,  # noqa: B008
        lambda: np.random.default_rng().random(),
    ],
)
def test_a_random_dataset_is_refused(draw):
    cached = Cached(Calling(draw))
    with pytest.raises(ValueError, match=r"index 3.*freeze.*`transform`"):
        cached[3]
    assert cached.stored == 0


def test_one_late_draw_is_refused_too():
    class Rare(Counting):
        def __getitem__(self, index):
            return index == 60 and random.random() < 0

    cached = Cached(Rare())
    with pytest.raises(ValueError, match="drew random numbers"):
        list(cached)


def test_another_threads_draw_is_not_blamed_on_the_dataset():
    def while_another_draws():
        thread = threading.Thread(target=random.random)
        thread.start()
        thread.join()
        return 1

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, Cached(Calling(while_another_draws))).result() == [1] * 100
        with pytest.raises(ValueError, match="two different samples"):
            pool.submit(list, Cached(Calling(random.random))).result()


def test_a_pickle_is_small_and_shares_the_cache():
    cached = Cached(Counting())
    list(cached)
    assert len(pickled := pickle.dumps(cached)) < 1000
    assert reads_in_an_epoch(pickle.loads(pickled), 0) == 0


def test_bad_input():
    with pytest.raises(TypeError, match="map dataset"):
        Cached(iter([]))
    with pytest.raises(TypeError, match="cannot store sample 0"):
        Cached([threading.Lock()])[0]
    with pytest.raises(ValueError, match="limit must be"):
        Cached([1], limit="lots")
    with pytest.raises(ValueError, match="give the batch_transform to Cached"):
        Cached(ArrayDataset(np.zeros(1), batch_transform=abs))


class ByRank(Counting):
    def __getitem__(self, index):
        return Counting(int(os.environ["RANK"]) + 1)[index]


@pytest.mark.skipif(not ON_LINUX, reason="ranks share a cache on Linux only")
@pytest.mark.parametrize(
    ("make", "scales", "shared"),
    [
        (lambda rank: Counting(), (1, 1), True),
        (lambda rank: Counting(rank + 1), (1, 2), False),
        (lambda rank: ByRank(), (1, 2), False),
    ],
)
def test_ranks_share_only_equal_samples(make, scales, shared):
    barrier, job = FORK.Barrier(2, timeout=60), uuid.uuid4().hex

    def run(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=job)
        cached = Cached(make(rank))
        barrier.wait()
        for index in range(rank, 100, 2):
            cached[index]
        barrier.wait()
        assert_same(list(cached), [(np.full(250, n * scales[rank], "i4"), n) for n in range(100)])

    ranks = [FORK.Process(target=run, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        assert process.exitcode == 0
    assert sum(reads) <= 100 + 2 * (4 + 16) if shared else sum(reads) >= 200


def test_random_windows_are_refused_in_seeded_mode_even_if_they_look_alike():
    cached = Cached(feedline.Windows(np.zeros((4, 50)), 8, random=True))
    with pytest.raises(ValueError, match="drew random numbers"):
        list(feedline.DataLoader(cached, 2, seed=0))


class Curriculum(Counting):
    def set_epoch(self, epoch):
        self.scale = epoch

    def __call__(self, sample):
        return sample * self.scale


def in_a_closure(dataset):
    return Calling(lambda: dataset[0])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda follower: follower,
        lambda follower: Subset(ConcatDataset([*[Counting()] * 300, follower]), [0]),
        lambda follower: StackDataset(x=Counting(), y=follower),
        lambda follower: Calling(follower.__len__),
        in_a_closure,
        lambda follower: ArrayDataset(np.zeros(3), v2.Compose([abs, follower])),
    ],
)
def test_a_dataset_that_follows_the_epoch_is_refused(wrap):
    with pytest.raises(ValueError, match="Curriculum has set_epoch"):
        Cached(wrap(Curriculum()))


def set_scale(dataset):
    dataset.transform.transforms[0].scale = 2


CHANGES = {
    "swapped": lambda dataset: setattr(dataset, "transform", np.negative),
    "appended": lambda dataset: dataset.transform.transforms.append(np.negative),
    "edited": set_scale,
}


class Scaling(Counting):
    def __call__(self, sample):
        return sample * self.scale


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reader", ["itself", "worker", "pickled copy"])
def test_a_change_to_the_dataset_is_an_error_and_not_a_stale_epoch(change, reader):
    dataset = ArrayDataset(np.arange(1.0, 41), v2.Compose([Scaling()]))
    cached = Cached(dataset)
    list(cached)
    CHANGES[change](dataset)
    copy = pickle.loads(pickle.dumps(cached)) if reader == "pickled copy" else cached
    with pytest.raises(ValueError, match="was changed after Cached had stored"):
        next(iter(feedline.DataLoader(copy, 20, num_workers=int(reader == "worker"))))


class Labelled(Counting):
    def __init__(self):
        self.labels, self.config = [0] * 200, {"offset": 0}

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.labels[index] + self.config["offset"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: setattr(dataset, "labels", [0] * 199 + [1]),
        lambda dataset: dataset.labels.__setitem__(199, 1),
        lambda dataset: dataset.config.update(offset=1),
    ],
)
def test_new_labels_or_settings_are_an_error(change, workers):
    loader = feedline.DataLoader(cached := Cached(Labelled()), 20, num_workers=workers)
    list(loader)
    change(cached.dataset)
    with pytest.raises(ValueError, match="was changed after Cached had stored"):
        list(loader)


def test_a_sparse_sample_is_freed():
    cached = Cached([torch.eye(2).to_sparse()])
    assert [weakref.ref(cached[0])() for _ in range(2)] == [None, None]


def test_a_harmless_change_costs_a_few_reads():
    class Tallying(Counting):
        tally = 0

        def __getitem__(self, index):
            self.tally += 1
            return super().__getitem__(index)

    cached = Cached(Tallying())
    assert [reads_in_an_epoch(cached, 0) < 100 for _ in range(8)] == [False] + [True] * 7
    assert reads_in_an_epoch(cached, 0) <= 8


def test_a_seldom_augmentation_from_a_generator_made_on_the_spot_is_refused():
    class Seldom(Counting):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return index > 50 and np.random.default_rng().random()

    with pytest.raises(ValueError, match="two different samples"):
        list(Cached(Seldom()))


def test_a_set_epoch_that_changes_no_sample_can_be_waived():
    dataset = Curriculum()
    dataset.set_epoch = None
    assert Cached(dataset)[3][1] == 3


def test_a_cache_that_its_dataset_refers_to_is_freed():
    dataset = Counting()
    dataset.cached = Cached(dataset)
    dataset.cached[0]
    cache = weakref.ref(dataset.cached)
    del dataset
    gc.collect()
    assert cache() is None
