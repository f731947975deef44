"""Workers end when they should, and only then."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import feedline
from tests.engine.support import (
    Items,
    both_modes,
    eventually,
    flat,
    holdings,
    picture,
    running,
    start_methods,
    start_script,
)

modes = pytest.mark.parametrize(
    ("method", "mode"),
    [("fork", "seeded"), *itertools.product(multiprocessing.get_all_start_methods(), ["matching"])],
)


def stuck_later(index):
    time.sleep(100 * (index >= 16))
    return picture(index)


@pytest.fixture
def no_collector():
    """Nothing here may wait for a garbage collection."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@modes
def test_each_way_to_stop_is_quick_and_leaves_nothing(method, mode, no_collector):
    seed = 0 if mode == "seeded" else None
    options = {"num_workers": 2, "multiprocessing_context": method, "seed": seed}
    if method != "fork":  # `multiprocessing` starts helpers that serve the whole program.
        process = multiprocessing.get_context(method).Process(target=int)
        process.start()
        process.join()
        process.close()
    before = holdings()

    loader = feedline.DataLoader(Items(64, stuck_later), 8, **options)
    batches = iter(loader)
    next(batches)
    start = time.monotonic()
    del batches
    assert time.monotonic() - start < 1
    assert method != "fork" or holdings() == before

    batches = iter(loader)
    next(batches)
    start = time.monotonic()
    loader.close()
    assert time.monotonic() - start < 1
    assert holdings() == before

    loader = feedline.DataLoader(
        Items(64, picture), 8, persistent_workers=method == "fork", **options
    )
    assert sum(1 for _ in loader) == 8
    del loader
    assert holdings() == before


def test_dropping_epochs_ends_the_workers(no_collector):
    before = holdings()
    loader = feedline.DataLoader(Items(64), 8, num_workers="auto")
    next(next(loader.epochs(5))[1])
    assert holdings() == before


def test_a_stopped_worker_releases_a_shared_lock():
    lock = multiprocessing.get_context("fork").Lock()

    def hold(index):
        with lock:
            time.sleep(100 * index)

    batches = iter(
        feedline.DataLoader(Items(2, hold), None, num_workers=1, multiprocessing_context="fork")
    )
    next(batches)
    time.sleep(0.1)
    del batches
    assert lock.acquire(timeout=1)


TRAINER = """
    import ctypes, os, signal, sys, time
    import psutil
    import feedline

    class Slow:
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            if sys.argv[2] == "block" and index >= 8:
                ctypes.PyDLL(None).sleep(100)
            time.sleep(0.005)
            return index

    if __name__ == "__main__":
        caught = []
        if sys.argv[2] == "handle":
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, lambda number, frame: caught.append(number))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        seed = 0 if sys.argv[3] == "seeded" else None
        loader = feedline.DataLoader(
            Slow(), 2, num_workers=2, multiprocessing_context=sys.argv[1], seed=seed
        )
        batches = iter(loader)
        for number, batch in enumerate(batches):
            assert batch.tolist() == [2 * number, 2 * number + 1]
            if number == 3:
                print(*(child.pid for child in psutil.Process().children(True)), flush=True)
            if len(caught) == 2 and number % 100 == 99:
                print("checkpoint", loader.stats.worker_deaths)
                sys.exit(0)
"""


def signal_trainer(folder, arguments, send):
    with start_script(folder, TRAINER, *arguments, start_new_session=True) as trainer:
        try:
            children = list(map(int, trainer.stdout.readline().split()))
            assert len(children) >= 2
            time.sleep(0.1)
            send(trainer.pid)
            trainer.wait(15)
            eventually(lambda: not any(map(running, children)), 5)
            return trainer.returncode, *trainer.communicate()
        finally:
            trainer.kill()


@modes
def test_blocked_workers_end_with_a_killed_trainer(tmp_path, method, mode):
    if os.environ.get("FEEDLINE_PORTABLE"):
        pytest.skip("the portable path needs the GIL to notice")
    status, _, _ = signal_trainer(
        tmp_path, [method, "block", mode], lambda pid: os.kill(pid, signal.SIGKILL)
    )
    assert status == -signal.SIGKILL


def test_portable_workers_end_with_a_killed_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_PORTABLE", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    signal_trainer(tmp_path, ["fork", "run", "seeded"], lambda pid: os.kill(pid, signal.SIGKILL))
    assert not list(tmp_path.glob("feedline-*"))


@modes
def test_workers_serve_on_through_signals_to_the_group(tmp_path, method, mode):
    def send(pid):
        os.killpg(pid, signal.SIGTERM)
        os.killpg(pid, signal.SIGUSR1)

    status, output, errors = signal_trainer(tmp_path, [method, "handle", mode], send)
    assert (status, output) == (0, "checkpoint 0\n"), errors
    assert "Traceback" not in errors


@modes
def test_ctrl_c_shows_one_traceback(tmp_path, method, mode):
    _, _, errors = signal_trainer(
        tmp_path, [method, "block", mode], lambda pid: os.killpg(pid, signal.SIGINT)
    )
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == 1


@start_methods
@both_modes
def test_two_live_iterators_and_nested_loaders(method, seed):
    options = {"num_workers": 1, "multiprocessing_context": method, "seed": seed}
    with feedline.DataLoader(Items(24, picture), 8, **options) as loader:
        for (images, labels), (others, _) in zip(loader, loader, strict=True):
            assert flat(feedline.DataLoader(range(4), 2, num_workers=1)) == [0, 1, 2, 3]
            assert images[:, 5, 5].tolist() == others[:, 5, 5].tolist() == labels.tolist()


def test_a_loader_inside_a_dataset():
    def inner(index):
        return sum(flat(feedline.DataLoader(range(index + 1), 2, seed=1)))

    assert flat(feedline.DataLoader(Items(4, inner), 2, num_workers=2, seed=0)) == [0, 1, 3, 6]


@both_modes
def test_workers_outlive_the_thread_that_started_them(seed):
    loader, started = feedline.DataLoader(range(40), 2, num_workers=2, seed=seed), []
    thread = threading.Thread(target=lambda: started.append(iter(loader)))
    thread.start()
    thread.join()
    assert flat(started[0]) == list(range(40))


@both_modes
def test_loaders_in_several_threads(seed):
    def check(offset):
        dataset = Items(64, lambda index: picture(index + offset))
        loader = feedline.DataLoader(dataset, 8, num_workers=2, seed=seed)
        batches = [batch for _ in range(3) for batch in loader]
        return flat(images[:, 9, 9] for images, _ in batches) == [*range(offset, offset + 64)] * 3

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(check, [0, 100, 200]))


def test_a_training_step_that_forks():
    context = multiprocessing.get_context("fork")
    loader = feedline.DataLoader(Items(64, picture), 8, num_workers=2)
    for images, labels in loader:
        child = context.Process(target=loader.close)
        child.start()
        child.join()
        assert child.exitcode == 0 and images[:, 0, 0].tolist() == labels.tolist()
    assert labels[-1] == 63
