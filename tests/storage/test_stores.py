import copy
import gc
import multiprocessing
import os
import pickle
import random
import signal
import time

import numpy as np
import psutil
import pytest

from feedline.storage.stores import ByteRing, ByteStore
from feedline.system.files import ON_LINUX

FORK = multiprocessing.get_context("fork")


def entry(key, most=3000):
    return np.random.default_rng(key).integers(0, 256, key * 7919 % most, np.uint8)


def count(store):
    return store.holds(slice(None)).sum()


def test_entries_come_back_aligned_and_read_only():
    store = ByteStore(100, 1_000_000)
    assert store.get(3) is None
    for key in range(100):
        assert store.put(key, b"head", entry(key))
    for key in range(100):
        found = store.get(key)
        assert found.tobytes() == b"head" + entry(key).tobytes()
        assert found.ctypes.data % 16 == 0
        assert not found.flags.writeable


def test_an_empty_entry_is_not_an_absent_one():
    store = ByteStore(2, 100)
    store.put(0, np.empty((0, 3)))
    assert len(store.get(0)) == 0
    assert store.get(1) is None


def test_a_full_store_keeps_what_it_has():
    store = ByteStore(100, 20_000)
    stored = [key for key in range(100) if store.put(key, entry(key))]
    assert 5 < len(stored) == count(store) < 100
    assert sum(len(entry(key)) for key in stored) <= 20_000
    assert all(np.array_equal(store.get(key), entry(key)) for key in stored)


def test_the_rest_spills_and_leaves_no_file(tmp_path):
    store = ByteStore(100, 20_000, str(tmp_path))
    assert all(store.put(key, entry(key)) for key in range(100))
    twin = pickle.loads(pickle.dumps(store))
    assert all(np.array_equal(twin.get(key), entry(key)) for key in range(100))
    del store, twin
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_pickled_copy_shares_and_other_copies_start_empty():
    store = ByteStore(4, 100_000_000)  # Large enough to have its file to itself.
    pickled = pickle.dumps(store)
    pickle.loads(pickled).put(1, b"shared")
    assert store.get(1).tobytes() == b"shared"
    assert count(copy.deepcopy(store)) == 0
    del store
    gc.collect()
    assert count(pickle.loads(pickled)) == 0


def test_a_copy_outlives_the_original():
    store = ByteStore(4, 1000)
    store.put(1, b"kept")
    twin = pickle.loads(pickle.dumps(store))
    del store
    assert twin.put(2, b"new") == twin.holds(2)
    assert twin.get(1).tobytes() == b"kept"


def kill_at_random_moments(work, rounds):
    moments = random.Random(0)
    for number in range(rounds):
        processes = [FORK.Process(target=work, args=(2 * number + n,)) for n in range(2)]
        for process in processes:
            process.start()
        time.sleep(0.01 + moments.random() * 0.01)
        for process in processes:
            os.kill(process.pid, signal.SIGKILL)
            process.join()
            assert process.exitcode == -signal.SIGKILL


def test_killed_writers_leave_no_lock_and_no_half_entry():
    store = ByteStore(5000, 300_000_000)

    def write(seed):
        for key in np.random.default_rng(seed).permutation(5000).tolist():
            store.put(key, np.full(50_000, key % 255 + 1, np.uint8))
        time.sleep(60)

    kill_at_random_moments(write, 10)
    assert count(store) > 0
    for key in range(5000):
        if store.holds(key):
            assert np.array_equal(store.get(key), np.full(50_000, key % 255 + 1))
    store.put(0, b"the lock is free")


@pytest.mark.parametrize("limit", [3100, 4096, 50_000])
def test_a_ring_forgets_the_oldest(limit):
    ring = ByteRing(200, limit)
    for newest in range(200):
        ring.put(np.array([newest]), entry(newest)[None])
        tickets = ring.tickets(np.arange(200))
        held = np.flatnonzero(ring.valid(tickets))
        assert held.tolist() == list(range(held[0], newest + 1))
        for key in held.tolist():
            start = ring.offsets(tickets[key])
            assert np.array_equal(ring.memory[start : start + len(entry(key))], entry(key))


def test_a_copy_from_a_ring_is_right_if_its_ticket_stays_valid():
    ring = ByteRing(50, 400_000)

    def write(seed):
        keys = random.Random(seed)
        while True:
            key = keys.randrange(50)
            ring.put(np.array([key]), np.full((1, 60_000), key, np.uint8))

    writers = [FORK.Process(target=write, args=(seed,)) for seed in range(2)]
    for writer in writers:
        writer.start()
    try:
        hits = 0
        while hits < 3000:
            for key in range(50):
                ticket = ring.tickets(key)
                copied = ring.memory[ring.offsets(ticket) :][:60_000].copy()
                if ring.valid(ticket):
                    hits += 1
                    assert (copied == key).all()
    finally:
        for writer in writers:
            writer.kill()
            writer.join()


@pytest.mark.parametrize(("limit", "most_files"), [(1000, 1), (100_000_000, 100)])
def test_a_thousand_stores_share_few_files_and_no_entries(limit, most_files):
    gc.collect()
    before = psutil.Process().num_fds()
    stores = [ByteStore(2, limit) for _ in range(1000)]
    for number, store in enumerate(stores):
        store.put(number % 2, entry(number, 900))
    # Outside Linux a mapping holds a descriptor too.
    assert psutil.Process().num_fds() - before <= most_files * (1 if ON_LINUX else 2)
    for number, store in enumerate(pickle.loads(pickle.dumps(stores))):
        assert np.array_equal(store.get(number % 2), entry(number, 900))
        assert count(store) == 1


def test_a_fork_does_not_take_the_region_that_its_parent_takes_next():
    earlier = ByteStore(1, 100)
    process = FORK.Process(target=lambda: ByteStore(1, 100).put(0, b"the fork's"))
    process.start()
    process.join()
    assert (process.exitcode, count(earlier), count(ByteStore(1, 100))) == (0, 0, 0)


def test_a_copy_whose_spill_file_has_gone_starts_empty(tmp_path):
    neighbour, store = ByteStore(1, 100), ByteStore(1, 0, str(tmp_path))
    store.put(0, b"spilled")
    pickled = pickle.dumps(store)
    del store
    later = ByteStore(1, 0, str(tmp_path))
    later.put(0, b"another")
    assert count(pickle.loads(pickled)) == count(neighbour) == 0
