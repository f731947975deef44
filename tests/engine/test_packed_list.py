import pickle

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
from tests.engine.support import Items

items = st.text(st.characters()) | st.binary() | st.none() | st.tuples(st.text(), st.integers())


@given(st.lists(items), st.slices(8))
def test_it_reads_like_the_list(plain, part):
    packed = pickle.loads(pickle.dumps(feedline.PackedList(iter(plain))))
    assert list(packed) == plain == packed
    assert packed[part] == plain[part]
    assert [packed[np.int64(-n - 1)] for n in range(len(plain))] == plain[::-1]
    with pytest.raises(IndexError):
        packed[len(plain)]


def test_forked_workers_do_not_copy_it():
    def growth(paths):
        def read_all(index):
            before = psutil.Process().memory_full_info().uss
            assert sum(map(len, paths))
            return psutil.Process().memory_full_info().uss - before

        loader = feedline.DataLoader(
            Items(1, read_all), None, num_workers=1, multiprocessing_context="fork"
        )
        return next(iter(loader))

    plain = [f"/data/train/é/{number:09}.jpg" for number in range(300_000)]
    assert growth(feedline.PackedList(plain)) < 0.05 * growth(plain)
