"""Matching mode against torch's own loader."""

import collections
import itertools
import pickle
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedline
from tests.engine.support import (
    Items,
    Stream,
    assert_same,
    draws,
    global_states,
    seed_everything,
    start_methods,
)

pytestmark = pytest.mark.filterwarnings("ignore:The DistributedSampler is still")
Point = collections.namedtuple("Point", "x y")


def observe(kind, dataset, make_options, stops):
    """Each epoch's batches, with the generators' states at every step, while the loop draws too."""
    seed_everything()
    options = make_options()
    loader = kind(dataset, **options)
    own = options.get("generator") or getattr(options.get("sampler"), "generator", None)
    seen = []
    for stop in stops:
        for batch in itertools.islice(loader, stop):
            seen.append((batch, torch.rand(1), own and own.get_state()))
        seen.append(global_states())
    return seen


def assert_matches(dataset, make_options=dict, stops=(None, None), **options):
    def all_options():
        return make_options() | options

    assert_same(
        observe(feedline.DataLoader, dataset, all_options, stops),
        observe(data.DataLoader, dataset, all_options, stops),
    )


@pytest.mark.parametrize("sample_s", [0, 0.006])
@pytest.mark.parametrize("length", [4, 5])
def test_a_shuffle_with_a_generator_runs_out_as_torchs_does(length, sample_s):
    dataset = Items(length, lambda index: time.sleep(sample_s) or index)
    assert_matches(dataset, lambda: {"generator": with_generator()}, batch_size=2, shuffle=True)


def values(shape, dtype):
    return np.asarray(np.random.rand(*shape) * 100).astype(dtype)


dtypes = st.sampled_from(
    ["bool", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "complex64"]
)
# Up to sizes at which columns travel through the segment, and rows are placed one by one.
shapes = st.sampled_from([(), (0,), (3,), (2, 3), (700,), (150, 150)])
leaves = st.one_of(
    st.sampled_from(
        [
            int,
            str,
            lambda i: i / 3,
            lambda i: i % 2 == 0,
            lambda i: b"%d" % i,
            lambda i: i if i % 3 else i / 2,
            lambda i: np.float32(i) if i % 2 else np.float64(i),
            lambda i: random.random(),
            lambda i: torch.rand(2, 3).T,
            lambda i: torch.rand(5).bfloat16(),
        ]
    ),
    st.builds(lambda dtype: lambda i: values((), dtype)[()], dtypes.filter("uint16".__ne__)),
    st.builds(lambda shape, dtype: lambda i: values(shape, dtype), shapes, dtypes),
    st.builds(lambda shape, dtype: lambda i: torch.tensor(values(shape, dtype)), shapes, dtypes),
)
CONTAINERS = [
    tuple,
    list,
    lambda items: dict(enumerate(items)),
    lambda items: collections.OrderedDict(enumerate(items)),
    lambda items: Point(items, 1),
]


def container(kind, makers):
    return lambda index: kind([make(index) for make in makers])


samples = st.recursive(
    leaves,
    lambda inner: st.builds(container, st.sampled_from(CONTAINERS), st.lists(inner, max_size=3)),
    max_leaves=5,
)


class Lazy(data.Sampler):
    """Draws each index from the trainer's generator, so it notices when it is asked."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


class EagerBatches:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter([part.tolist() for part in torch.randperm(self.length).split(3)])


def with_generator():
    return torch.Generator().manual_seed(5)


ORDERS = [
    lambda n: {},
    lambda n: {"shuffle": True},
    lambda n: {"shuffle": True, "generator": with_generator()},
    lambda n: {"sampler": Lazy(n)},
    lambda n: {"sampler": data.RandomSampler(range(n), True, 70, with_generator())},
    lambda n: {"sampler": data.RandomSampler(range(n), num_samples=2 * n + 1)},
    lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n)},
    lambda n: {"sampler": data.SubsetRandomSampler(range(0, n, 2), with_generator())},
    lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    lambda n: {"batch_sampler": EagerBatches(n), "batch_size": 1, "drop_last": False},
]


@st.composite
def arguments(draw, workers):
    options = {
        "batch_size": draw(st.sampled_from([1, 2, 5, 8, None])),
        "num_workers": draw(workers),
    }
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.integers(1, 3))
    return options


stops = st.lists(st.none() | st.integers(0, 6), min_size=2, max_size=3)


@settings(max_examples=200)
@given(samples, st.integers(1, 24), st.sampled_from(ORDERS), arguments(st.just(0)), stops)
def test_any_sample_and_sampler_in_process(sample, length, order, options, stops):
    assert_matches(Items(length, sample), lambda: options | order(length), stops)


@settings(max_examples=50)
@given(samples, st.integers(1, 40), st.sampled_from(ORDERS), arguments(st.integers(1, 3)), stops)
def test_any_sample_and_sampler_on_workers(sample, length, order, options, stops):
    assert_matches(Items(length, sample), lambda: options | order(length), stops)


@settings(max_examples=30)
@given(
    st.integers(0, 40),
    arguments(st.integers(0, 3)),
    st.lists(st.just(None), min_size=2, max_size=2),
)
def test_any_stream(length, options, stops):
    assert_matches(Stream(length, draws), stops=stops, **options)


@pytest.mark.parametrize("order", ORDERS[:4])
@pytest.mark.parametrize("persistent", [False, True])
def test_many_batches_to_a_message(order, persistent):
    options = {"batch_size": 4, "num_workers": 2, "persistent_workers": persistent}
    dataset = Items(1203, lambda index: {"index": index, "draw": random.random()})
    assert_matches(dataset, lambda: options | order(1203), (150, 299, None))


class Rewinding(data.IterableDataset):
    def __iter__(self):
        self.left = [[0, 1], [2, 3], [4, 5]]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


def test_iterators_that_rewind_in_iter():
    assert_matches(Rewinding(), batch_size=2, stops=[9, 9])
    assert_matches(range(6), batch_sampler=Rewinding(), stops=[9, 9])


def test_a_persistent_stream_after_a_break():
    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": True}
    assert_matches(Stream(200, draws), stops=(3, 5, None), **options)


@start_methods
def test_every_start_method(method):
    options = {"batch_size": 4, "shuffle": True, "num_workers": 1}
    assert_matches(Items(20, draws), multiprocessing_context=method, **options)


def tensors(length, offset=0):
    rows = torch.arange(length) + offset
    wide = torch.rand(length, 5000)
    return data.TensorDataset(rows, wide, wide.T.contiguous().T[:, :7], rows.bfloat16(), rows > 3)


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return [2 * value for value in super().__getitem__(index)]


class Batched(Items):
    def __getitems__(self, indices):
        return [(index, len(indices), random.random()) for index in indices]


STOCK = {
    "tensors": lambda: tensors(30),
    "split": lambda: data.random_split(tensors(30), [20, 10])[0],
    "negative": lambda: data.Subset(tensors(30), [-1, 3, -7]),
    "concat": lambda: tensors(9) + data.Subset(tensors(20, 9), torch.arange(5, 15)) + tensors(1),
    "stack": lambda: data.StackDataset(a=tensors(9), b=data.Subset(tensors(20), range(9))),
    "stack of draws": lambda: data.StackDataset(Items(9, draws), Items(9, draws)),
    "mixed concat": lambda: (
        data.Subset(Items(9, lambda i: (torch.tensor(i),)), range(4))
        + data.TensorDataset(torch.arange(5))
    ),
    "subclass": lambda: Doubled(torch.arange(9)),
    "getitems": lambda: data.Subset(Batched(20), range(3, 17)),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STOCK)
def test_stock_datasets(name, workers):
    assert_matches(STOCK[name](), batch_size=8, shuffle=True, num_workers=workers, stops=[None])


def test_a_gather_sees_edits_and_never_exposes_the_source():
    source = torch.zeros(6, 2)
    subset = data.Subset(data.TensorDataset(source), [0, 1, 2, 3])
    loader = feedline.DataLoader(subset, 2)
    batches = iter(loader)
    next(batches)[0].add_(1)
    assert not source.any()
    source[2:] = torch.arange(2.0, 6)[:, None]
    assert next(batches)[0][:, 0].tolist() == [2, 3]
    subset.indices[0] = 5
    assert next(iter(loader))[0][0, 0] == 5
    source.resize_(100, 2)


def test_worker_info_and_init_fn():
    def describe(index):
        info = data.get_worker_info()
        return info.id, info.num_workers, info.seed, torch.initial_seed(), info.dataset.mark

    def mark(worker_id):
        data.get_worker_info().dataset.mark = worker_id + torch.get_num_threads() + random.random()

    assert_matches(Items(9, describe), batch_size=2, num_workers=3, worker_init_fn=mark)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_random_collate_fn_with_unusual_results():
    def collate(samples):
        batch = data.default_collate(samples)
        image = torch.rand(2, 3, 150, 150).contiguous(memory_format=torch.channels_last)
        return (
            batch,
            image,
            image.stride(),
            image[:, 1],
            torch.eye(3).to_sparse(),
            np.arange(9)[::2],
        )

    assert_matches(Items(12, draws), batch_size=3, num_workers=2, collate_fn=collate)
    batch = next(iter(feedline.DataLoader(Items(3, draws), num_workers=1, collate_fn=collate)))
    assert batch[1].stride() == batch[2]


def test_a_buffer_that_collate_fn_fills_again():
    buffer = torch.zeros(2)

    def collate(samples):
        return buffer.copy_(torch.tensor(samples))

    for options in ({"num_workers": 1}, {"seed": 0}):
        loader = feedline.DataLoader(range(400), 2, collate_fn=collate, **options)
        assert [value for batch in loader for value in batch.tolist()] == list(range(400))


def test_each_epoch_sees_the_parent_unless_persistent():
    for persistent, expected in ((False, [0, -1]), (True, [0, 1])):
        dataset = Items(2)
        loader = feedline.DataLoader(dataset, None, num_workers=1, persistent_workers=persistent)
        list(loader)
        dataset.function = lambda index: -index
        assert list(loader) == expected


def test_out_of_order_batches_overtake_a_slow_one():
    dataset = Items(12, lambda index: time.sleep(0.5 * (index == 0)) or index)
    batches = [b.tolist() for b in feedline.DataLoader(dataset, 2, num_workers=2, in_order=False)]
    assert batches[0] != [0, 1]
    assert sorted(batches) == [[n, n + 1] for n in range(0, 12, 2)]


def test_finished_batches_do_not_wait_for_a_slow_one(tmp_path):
    def wait_for_the_loop(index):
        while index == 700 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    for batch in feedline.DataLoader(Items(5000, wait_for_the_loop), num_workers=1, timeout=20):
        if batch == 699:
            (tmp_path / "go").touch()
    assert batch == 4999


def test_an_endless_sampler_is_not_drained():
    counter = itertools.count()
    batches = iter(feedline.DataLoader(Items(10**9), 2, sampler=counter, num_workers=2))
    for _ in range(50):
        next(batches)
    assert next(counter) == 2 * (50 + 4)


def test_datapipes_go_to_torch():
    from torch.utils.data.datapipes.iter import IterableWrapper

    assert_matches(IterableWrapper(range(9)).shuffle(), batch_size=2, shuffle=True)
    with pytest.raises(ValueError, match="DataPipes"):
        feedline.DataLoader(IterableWrapper(range(9)), seed=0)


def test_it_is_a_torch_loader():
    loader = feedline.DataLoader[int](range(9), 2, num_workers=1, persistent_workers=True)
    assert isinstance(loader, data.DataLoader)
    assert len(loader) == len(iter(loader)) == 5
    assert iter(loader) is iter(loader)
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 5
    with pytest.raises(NotImplementedError):
        pickle.dumps(iter(loader))
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = 3


def test_a_subclass_keeps_its_own_attributes():
    class Own(feedline.DataLoader):
        def __init__(self, dataset, **options):
            self.device, self.epoch = "elsewhere", -1
            super().__init__(dataset, **options)
            self.seed = self.stats = 7

    assert (Own([1]).device, Own([1]).epoch, Own([1]).stats) == ("elsewhere", -1, 7)
    ours, theirs = (
        observe(kind, Items(9, draws), lambda: {"shuffle": True}, [None])
        for kind in (Own, data.DataLoader)
    )
    assert_same(ours, theirs)


def test_the_profiler_sees_each_next():
    with torch.profiler.profile(acc_events=True) as profile:
        list(feedline.DataLoader(range(4), 2))
    assert any(event.name.startswith("enumerate(DataLoader)#") for event in profile.events())


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_pinning_without_an_accelerator_warns():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert len(list(feedline.DataLoader(range(4), pin_memory=True))) == 4


@pytest.mark.parametrize(
    "option",
    [
        {"num_workers": "many"},
        {"seed": "1"},
        {"threads": 0},
        {"memory_limit": "a lot"},
        {"on_error": "ignore"},
        {"shard": "yes"},
        {"cluster": "slurm"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        feedline.DataLoader(range(4), **option)
