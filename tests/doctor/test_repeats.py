"""Two real workers are compared, and the doctor says what the loader really does."""

import itertools
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import feedline
from feedline.doctor.loader_spec import LoaderSpec
from feedline.doctor.repeats import Repeats, find_repeats
from tests.doctor.support import AMPLE_S, Counter, Numbers, diagnose, in_child


class Noisy(Numbers):
    def __init__(self):
        self.rng, self.other, self.length = np.random.default_rng(0), torch.Generator(), 16

    def __getitem__(self, index):
        np.random.rand()
        return self.rng.random()


class SeededByIndex(Noisy):
    def __getitem__(self, index):
        self.other.manual_seed(index)
        return torch.rand((), generator=self.other)


def reseed(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def seed_alike(worker):
    reseed(worker)
    np.random.seed(0)


def delay_the_second(worker):
    time.sleep(0.3 * worker)


class SplitCounter(Counter):
    def __iter__(self):
        info = get_worker_info()
        return itertools.islice(super().__iter__(), info.id, None, info.num_workers)


class NoisyStream(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return ((get_worker_info().id, self.rng.random()) for _ in range(40))


@pytest.mark.parametrize(
    ("dataset", "init", "expected"),
    [
        (Noisy, None, Repeats(("dataset.rng",))),
        (Noisy, seed_alike, Repeats(("NumPy's global generator",))),
        (Noisy, reseed, Repeats()),
        (SeededByIndex, None, Repeats()),
        (Counter, None, Repeats(stream=True)),
        (Counter, delay_the_second, Repeats(stream=True)),
        (SplitCounter, None, Repeats()),
        (NoisyStream, None, Repeats(("dataset.rng",))),
    ],
)
def test_what_torchs_workers_repeat_even_with_no_time_to_spare(dataset, init, expected):
    spec = LoaderSpec.of(torch.utils.data.DataLoader(dataset(), 4, worker_init_fn=init))
    assert in_child(find_repeats, spec, "torch", [[0, 1, 2, 3]], samples=0) == expected


def really_repeats(loader):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = [str(sample) for sample in loader]
    return len(set(samples)) < len(samples)


@pytest.mark.parametrize(("dataset", "kind"), [(Noisy, "draws"), (Counter, "stream")])
def test_changing_the_import_is_offered_if_it_helps(own_setting_only, dataset, kind):
    first = diagnose(dataset(), num_workers=2).findings[0]
    assert first.kind == f"repeated-{kind}"
    helps = not really_repeats(feedline.DataLoader(dataset(), None, num_workers=2))
    assert ("change the import" in first.remedy) == helps


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("dataset", [Noisy, Counter])
def test_our_loader_is_blamed_only_if_it_repeats(own_setting_only, dataset, seed):
    loader = feedline.DataLoader(dataset(), None, num_workers=2, seed=seed)
    report = feedline.diagnose(loader, seconds=AMPLE_S)
    assert not any("could not be checked" in note for note in report.notes)
    assert any(finding.harmful for finding in report.findings) == really_repeats(loader)
