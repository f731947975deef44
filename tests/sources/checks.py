"""What every source must do, checked against a list of the samples that it should give."""

import multiprocessing
import pickle

import imagecodecs
import numpy as np
import torch
from hypothesis import HealthCheck, settings
from torch.utils.data import default_collate

from feedline import BatchContext

quick = settings(
    max_examples=100, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)

NUMBER_DTYPES = [
    "?",
    "u1",
    "i1",
    "<i2",
    ">i2",
    ">u2",
    "<i4",
    ">i8",
    "<f2",
    "<f4",
    ">f4",
    "<f8",
    "<c8",
]


def numbers(shape, dtype="<f4", seed=0):
    most = 2 if np.dtype(dtype).kind == "b" else 30_000
    return np.random.default_rng(seed).integers(0, most, shape).astype(dtype)


def native(array):
    return array.astype(array.dtype.newbyteorder("="))


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        assert type(actual) is type(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    elif isinstance(expected, torch.Tensor):
        actual = torch.from_numpy(actual) if type(actual) is np.ndarray else actual
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert isinstance(actual, np.ndarray) == isinstance(expected, np.ndarray)
        assert actual.shape == expected.shape
        assert actual.dtype == expected.dtype
        if expected.dtype == object:
            assert_same(list(actual.flat), list(expected.flat))
        else:
            assert np.array_equal(actual, expected)
    else:
        assert type(actual) is type(expected)
        assert actual == expected


def count_inflations(monkeypatch):
    """A counter of the gzip chunks that this process and its forks decode from now on."""
    counter, inflate = multiprocessing.get_context("fork").Value("i"), imagecodecs.deflate_decode

    def counting(*arguments, **options):
        with counter.get_lock():
            counter.value += 1
        return inflate(*arguments, **options)

    monkeypatch.setattr(imagecodecs, "deflate_decode", counting)
    return counter


def read_batch(source, indices):
    return source.read_batch(np.array(indices, np.int64), BatchContext())


def assert_source_gives(source, samples, batches=True):
    """By every way of reading, with indices in any order and with repeats."""
    assert len(source) == len(samples)
    random = np.random.default_rng(0)
    for reader in (source, pickle.loads(pickle.dumps(source))):
        for count in (1, 5, 70):
            indices = random.integers(0, len(samples), count)
            expected = [samples[index] for index in indices]
            if batches:
                assert_same(read_batch(reader, indices), default_collate(expected))
            assert_same(list(reader.read_samples(indices)), expected)
        assert_same([reader[index] for index in indices[:20]], expected[:20])
        assert_same(reader[-1], samples[-1])
    assert_same(list(source.read_samples(np.arange(len(samples)))), list(samples))
