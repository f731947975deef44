"""Seeded mode seeds every generator that a sample draws from, and fetches each sample once."""

import copy
import functools
import itertools
import json
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from feedline.randomness import per_sample
from feedline.randomness.proof import cannot_draw
from feedline.randomness.search import SearchCache
from tests.engine import elsewhere
from tests.engine.elsewhere import noise
from tests.engine.support import Items, assert_same, flat, global_states, run_epochs

LENGTH = 12


def worker_id():
    info = data.get_worker_info()
    return info.id if info else 0


def holding(value, draw):
    dataset = Items(LENGTH, lambda index: float(draw(dataset.held)))
    dataset.held = value
    return dataset


def imports_it(index):
    from tests.engine import elsewhere

    return elsewhere.generator.random()


def keyword_default(index, *, generator=random.Random()):  # noqa: B008
    return generator.random()


def opencv_draw(index):
    return float(sys.modules["cv2"].randu(np.zeros(1), 0, 1)[0])


class Helper(Items):
    def augment(self):
        return [elsewhere.registry["noise"][0].random() for _ in range(1)][0]  # noqa: RUF015

    def __getitem__(self, index):
        return self.augment()


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = random.Random()


class ByAttribute(Items):
    def __getitem__(self, index):
        if not hasattr(self, "generator"):
            self.set_up()
        return self.generator.random()

    def set_up(self):
        self.generator = self.function()


class ByProperty(Items):
    _generator = None

    @property
    def generator(self):
        if self._generator is not None:
            return self._generator
        self._generator = torch.Generator().manual_seed(0)
        return self._generator

    def __getitem__(self, index):
        return torch.rand((), generator=self.generator).item()


class ByCachedProperty(Items):
    @functools.cached_property
    def generator(self):
        return np.random.default_rng(np.random.randint(99))

    def __getitem__(self, index):
        return self.generator.random() + np.random.rand()


class ByProcess(Items):
    def __init__(self, length):
        self.length, self.generators = length, {}

    def __getitem__(self, index):
        if os.getpid() not in self.generators:
            self.generators[os.getpid()] = random.Random(os.getpid())
        return self.generators[os.getpid()].random()


class ByException(Items):
    def __getitem__(self, index):
        try:
            generator = self.generator
        except AttributeError:
            generator = self.generator = np.random.default_rng(0)
        return generator.random()


class Reseeds(Items):
    """The usual cure for torch's repeats."""

    def __init__(self, length):
        self.length, self.generator, self.is_seeded = length, np.random.RandomState(0), False

    def __getitem__(self, index):
        if not self.is_seeded:
            self.generator.seed(torch.initial_seed() % 2**32)
            self.is_seeded = True
        return self.generator.rand()


def add_mask(graph):
    if graph.mask is None:
        graph.mask = elsewhere.noise()
    return graph


class EditsTheSample(Items):
    """Its branches test something and assign it, as set-up does."""

    def __init__(self, length):
        self.length, self.generator, self.shown = length, random.Random(0), 0

    def __getitem__(self, index):
        sample, graph = {"x": 0.0}, add_mask(types.SimpleNamespace(mask=None))
        if self.length and sample["x"] is not None:
            sample["x"] = sample["x"] + self.generator.random()
        if graph.mask is not None:
            graph.mask = graph.mask + self.generator.random()
        if self.shown < 999:
            self.shown += 1
            sample["x"] += self.generator.random()
        return sample["x"] + graph.mask


def deep(value, depth):
    for _ in range(depth):
        value = types.SimpleNamespace(inner=value)
    return value


def innermost(value):
    while hasattr(value, "inner"):
        value = value.inner
    return value


def in_an_array(value):
    array = np.empty(1, object)
    array[0] = value
    return array


def torch_draw(generator):
    return torch.rand((), generator=generator)


def members(make, draw):
    return data.ConcatDataset([holding(make(seed), draw) for seed in range(40)])


PLACES = {
    "an imported function": lambda: Items(LENGTH, lambda index: noise()),
    "another module": lambda: Items(LENGTH, lambda index: elsewhere.generator.random()),
    "a local import": lambda: Items(LENGTH, imports_it),
    "a helper method": lambda: Helper(LENGTH),
    "a nested class": lambda: Items(
        LENGTH, lambda i: torch_draw(elsewhere.Settings.Noise.generator)
    ),
    "a keyword's default": lambda: Items(LENGTH, keyword_default),
    "a cached function": lambda: Items(LENGTH, lambda i: elsewhere.cached_generator().rand()),
    "a late global": lambda: Items(LENGTH, lambda i: elsewhere.late_generator().random()),
    "the last of many records": lambda: holding(
        [{"n": n} for n in range(30_000)] + [{"n": random.Random()}], lambda r: r[-1]["n"].random()
    ),
    "behind many objects": lambda: holding(
        ([[[n] for n in range(250)] for _ in range(250)], Slotted()),
        lambda held: held[1].generator.random(),
    ),
    "very deep": lambda: holding(deep(np.random.RandomState(), 99), lambda v: innermost(v).randn()),
    "a set": lambda: holding({Slotted()}, lambda held: next(iter(held)).generator.random()),
    "an array of objects": lambda: holding(in_an_array(random.Random()), lambda a: a[0].random()),
    "a bit generator": lambda: holding(np.random.PCG64(), lambda bits: bits.random_raw() / 2**64),
    "a copy": lambda: holding(np.random.default_rng(), lambda g: copy.deepcopy(g).random()),
    "a child": lambda: holding(np.random.default_rng(), lambda g: g.spawn(1)[0].random()),
    "one for each worker": lambda: holding(
        list(map(np.random.default_rng, range(3))), lambda all: all[worker_id()].random()
    ),
    "a seed sequence": lambda: holding(
        np.random.SeedSequence(0), lambda s: np.random.default_rng(s.spawn(1)[0]).random()
    ),
    "reseeded by the clock": lambda: Items(LENGTH, lambda index: random.seed() or random.random()),
    "reseeded on first use": lambda: Reseeds(LENGTH),
    "edited in a branch": lambda: EditsTheSample(LENGTH),
    "on the spot": lambda: Items(LENGTH, lambda index: np.random.default_rng().random()),
    "Python's on the spot": lambda: Items(LENGTH, lambda index: random.Random().random()),
    "made by a method": lambda: ByAttribute(LENGTH, lambda: np.random.default_rng(0)),
    "made by a property": lambda: ByProperty(LENGTH),
    "made by a cached property": lambda: ByCachedProperty(LENGTH),
    "made for each process": lambda: ByProcess(LENGTH),
    "made on an exception": lambda: ByException(LENGTH),
    "many of NumPy's": lambda: members(np.random.RandomState, lambda g: g.randn()),
    "many of Python's": lambda: members(random.Random, lambda g: g.gauss(0, 1)),
    "many of torch's": lambda: members(lambda n: torch.Generator().manual_seed(n), torch_draw),
    "OpenCV's": lambda: pytest.importorskip("cv2") and Items(LENGTH, opencv_draw),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_is_seeded_wherever_it_lives(place):
    def load(workers):
        elsewhere.forget()
        loader = feedline.DataLoader(PLACES[place](), 2, True, num_workers=workers, seed=0)
        return [value for epoch in run_epochs(loader) for value in flat(epoch)]

    values = load(0)
    assert load(3) == values and len(set(values)) == len(values)


def test_a_librarys_global_generator_is_seeded(tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "some_library"
    package.mkdir(parents=True)
    (package / "state.py").write_text("import random\nshared = random.Random()")
    (package / "__init__.py").write_text(
        "from . import state\nnoise = lambda i: state.shared.random()"
    )
    monkeypatch.syspath_prepend(package.parent)
    dataset = Items(LENGTH, __import__("some_library").noise)
    first, second = (flat(feedline.DataLoader(dataset, 2, num_workers=n, seed=0)) for n in (0, 2))
    assert first == second


def test_albumentations_differs_between_samples_and_not_between_worker_counts(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")
    augment = library.Compose([library.GaussNoise(p=1), library.RandomBrightnessContrast(p=1)])
    dataset = Items(16, lambda index: augment(image=np.full((8, 8, 3), 99, np.uint8))["image"])
    first, second, matching = (
        torch.cat(sum(run_epochs(feedline.DataLoader(dataset, 2, **options)), []))  # noqa: RUF017
        for options in ({"seed": 0}, {"seed": 0, "num_workers": 2}, {"num_workers": 2})
    )
    assert torch.equal(first, second)
    assert len(first.unique(dim=0)) == len(matching.unique(dim=0)) == 32


def test_albumentations_that_a_sample_builds_is_seeded(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library, grid = pytest.importorskip("albumentations"), np.arange(256, dtype=np.uint8)
    dataset = Items(
        8,
        lambda i: library.Compose([library.RandomCrop(2, 2)])(image=grid.reshape(16, 16))["image"],
    )
    assert_same(*(list(feedline.DataLoader(dataset, 2, seed=0)) for _ in range(2)))


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random, np.random.RandomState])
def test_only_generators_that_are_drawn_from_are_seeded(make, monkeypatch):
    seeds = []
    salted = feedline.randomness.own.salted
    monkeypatch.setattr(feedline.randomness.own, "salted", lambda *a: seeds.append(a) or salted(*a))
    list(feedline.DataLoader(members(make, lambda g: g.random()), 16, seed=0))
    assert len(seeds) == 40 * LENGTH


@pytest.mark.parametrize("many", [1, 40])
@pytest.mark.parametrize(
    ("make", "reseed", "draw"),
    [
        (np.random.RandomState, lambda g, n: g.seed(n), lambda g: g.randn()),
        (random.Random, lambda g, n: g.seed(n), lambda g: g.random()),
        (torch.Generator, lambda g, n: g.manual_seed(n), lambda g: torch_draw(g).item()),
    ],
)
def test_a_seed_that_the_sample_sets_stands(make, reseed, draw, many):
    generators = [make() for _ in range(many)]
    dataset = Items(8, lambda index: (reseed(generators[0], index), draw(generators[0]))[1])
    expected = [dataset[index] for index in range(8)]
    assert flat(feedline.DataLoader(dataset, 2, seed=0)) == expected


def test_the_trainers_generators_are_left_as_they_were():
    def make():
        legacy = np.random.RandomState(0)
        legacy.randn()  # One normal number is left over.
        many = [torch.Generator().manual_seed(n) for n in range(40)]
        return np.random.default_rng(0), legacy, random.Random(0), many

    def draw(held):
        return held[0].random() + held[1].randn() + held[2].random() + torch_draw(held[3][5]).item()

    dataset = holding(make(), draw)
    list(feedline.DataLoader(dataset, 2, seed=0))
    assert type(dataset.held[0].bit_generator) is np.random.PCG64
    assert type(dataset.held[2]) is random.Random
    assert draw(dataset.held) == draw(make())


def test_a_generator_that_cannot_be_seeded_in_time_is_named():
    class Hidden(Items):
        def __getitem__(self, index):
            return vars(self).setdefault("".join("gen"), np.random.default_rng(0)).random()

    with pytest.raises(RuntimeError, match=r"generator gen was made while a sample was loading"):
        list(feedline.DataLoader(Hidden(999), 2, num_workers=1, seed=0))


def imports_late(index):
    from imported_late import noise

    return noise()


def test_the_generator_of_a_module_that_a_sample_imports_is_seeded(tmp_path, monkeypatch):
    source = "import random\nown = random.Random(0)\ndef noise(): return own.random()"
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    first, second = (
        flat(feedline.DataLoader(Items(LENGTH, imports_late), 2, num_workers=workers, seed=0))
        for workers in (1, 3)
    )
    assert first == second and len(set(first)) == LENGTH


def test_a_generator_that_threads_make_and_share_is_an_error():
    dataset = ByAttribute(LENGTH, lambda: np.random.default_rng(0))
    with pytest.raises(RuntimeError, match="generator that all threads share"):
        list(feedline.DataLoader(dataset, 2, threads=3, seed=0))


def test_opencvs_generator_is_seeded_in_each_thread():
    pytest.importorskip("cv2")
    first, second = (
        flat(feedline.DataLoader(Items(LENGTH, opencv_draw), 6, threads=threads, seed=0))
        for threads in (2, 3)
    )
    assert first == second and len(set(first)) == LENGTH


def test_the_seed_in_worker_info_follows_the_sample():
    dataset = Items(LENGTH, lambda index: data.get_worker_info().seed)
    first, second = (flat(feedline.DataLoader(dataset, 4, num_workers=n, seed=0)) for n in (1, 3))
    assert first == second and len(set(first)) == LENGTH


class EditsInPlace(Items):
    generator = None

    def __init__(self, draws):
        self.length, self.draws, self.rows = 600, draws, np.full((600, 2), 255.0)

    def __getitem__(self, index):
        row = self.rows[index]
        row /= 255
        if self.draws == "rarely" and index % 150 == 149:
            random.random()
        if self.draws == "from a late generator" and self.generator is None:
            self.generator = np.random.default_rng(0)
        return row


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("draws", ["never", "rarely", "from a late generator"])
def test_each_sample_is_fetched_once(draws, workers):
    loader = feedline.DataLoader(EditsInPlace(draws), 8, True, num_workers=workers, seed=0)
    assert torch.cat(list(loader)).unique().tolist() == [1]


class Rows(data.Dataset):
    def __init__(self):
        self.x, self.names = np.random.rand(99, 2), [str(n) for n in range(99)]
        self.unused = np.random.default_rng()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": torch.from_numpy(self.x[index]).float(), "n": int(self.names[index])}


@pytest.mark.parametrize(
    "dataset",
    [
        Rows(),
        data.Subset(Rows() + Rows(), [1]),
        range(9),
        [(1, "a")] * 99,
        Items(9, "{}".format),
        Items(9, lambda index: json.dumps(index)),
    ],
)
def test_plain_rows_are_proven_to_draw_nothing(dataset):
    assert cannot_draw(dataset, SearchCache())


@pytest.mark.parametrize(
    "function",
    [
        lambda index: torch.empty(2).normal_(),
        lambda index: torch.nn.functional.dropout(torch.ones(2)),
        lambda index: torch.nn.Linear(1, 1).weight,
        lambda index: torch.initial_seed(),
        lambda index: torch.get_rng_state(),
        lambda index: np.random.rand(),
        lambda index: getattr(torch, "ra" + "nd")(1),
        lambda index: feedline.rng().random(),
        lambda index: data.get_worker_info().seed,
        lambda index: elsewhere.noise(),
        functools.partial(torch.randint, 9),
        np.random.rand,
        random.randrange,
        lambda index: functools.reduce(random.uniform, (0, 1)),
        {0: random.random}.get,
        torch.nn.Dropout(),
    ],
)
def test_nothing_that_may_draw_is_proven_not_to(function):
    assert not cannot_draw(Items(9, function), SearchCache())


def seeded(seed=42):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("seeds", [(None, None), (1, 1), (1, 2), (None, 2)])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: data.RandomSampler(range(50), generator=seeded()),
        lambda: data.SubsetRandomSampler(range(50), seeded()),
        lambda: data.WeightedRandomSampler([1] * 50, 50, generator=seeded()),
    ],
)
def test_samplers_that_were_seeded_alike_stay_in_step(sampler, seeds):
    def make(seed):
        return feedline.DataLoader(range(50), 5, sampler=sampler(), num_workers="auto", seed=seed)

    first, second = map(make, seeds)
    orders = [(flat(first), flat(second)) for _ in range(2)]
    assert all(one == other for one, other in orders) and orders[0] != orders[1]
    state, expected = second.state_dict(), flat(second)
    del first, second
    resumed = make(None)
    resumed.load_state_dict(state)
    assert flat(resumed) == expected


def test_samplers_that_share_one_generator_do_not():
    generator = seeded()
    first, second = (
        feedline.DataLoader(
            range(50),
            5,
            sampler=data.RandomSampler(range(50), generator=generator),
            num_workers="auto",
        )
        for _ in range(2)
    )
    assert flat(first) != flat(second)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_line_leaves_the_trainer_as_it_was():
    own = np.random.default_rng(0), random.Random(0)
    dataset = Items(2, lambda index: own[0].random() + own[1].random() + random.Random().random())

    def look():
        functions = np.random.bit_generator.randbits, random.Random.seed, sys.gettrace()
        kinds = type(own[0].bit_generator), type(own[1])
        states = global_states(), own[0].bit_generator.state, own[1].getstate()
        return states, functions, kinds, torch.get_num_threads(), per_sample.current.seed

    def interrupt_at(call):
        """Returns how many calls there were."""
        calls = itertools.count()

        def count(frame, event, argument):
            if event in ("call", "c_return") and next(calls) == call:
                sys.setprofile(None)
                raise KeyboardInterrupt

        batches = iter(feedline.DataLoader(dataset, 2, seed=0))
        try:
            sys.setprofile(count)
            next(batches)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return next(calls)

    np.random.randn()
    interrupt_at(-1)
    before, calls = look(), interrupt_at(-1)
    for call in range(0, calls, 5):
        interrupt_at(call)
        assert_same(look(), before)
    assert calls > 300
