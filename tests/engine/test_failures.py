"""Every failure ends, soon, in an error that names its cause."""

import contextlib
import ctypes
import functools
import gc
import os
import signal
import threading
import time

import pytest

import feedline
from feedline.engine import session
from tests.engine.support import Items, Stream, both_modes, flat, holdings, start_methods


def outcomes(loader):
    batches, seen = iter(loader), []
    while True:
        try:
            seen.append(next(batches))
        except StopIteration:
            return seen
        except Exception as error:
            seen.append(error)


def test_an_error_does_not_keep_the_workers_until_a_collection():
    loader = feedline.DataLoader(Items(100, lambda index: 1 / index), num_workers=1)
    before = holdings()["processes"]
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            list(loader)
        assert holdings()["processes"] <= before
    finally:
        gc.enable()


@start_methods
@both_modes
def test_errors_keep_their_type_and_iteration_goes_on(method, seed):
    class Local(Exception):
        pass

    class Unpicklable(ValueError):
        def __init__(self, text):
            super().__init__(text)
            self.lock = threading.Lock()

    def broken_sample(index):
        if index in (1, 5):
            raise (Local if index == 1 else Unpicklable)("bad pixels")
        return threading.Lock() if index == 7 else index

    def broken_collate(samples):
        return samples[99] if samples[0] == 2 else samples

    options = {"num_workers": 1, "multiprocessing_context": method, "seed": seed}
    loader = feedline.DataLoader(Items(10, broken_sample), 2, collate_fn=broken_collate, **options)
    local, collating, unpicklable, sending, good = outcomes(loader)
    assert [type(local), type(collating), type(unpicklable)] == [Local, IndexError, Unpicklable]
    assert "index 1" in str(local) and "in broken_sample" in str(local)
    assert "indices [2, 3]" in str(collating)
    assert "pickling the batch of indices [6, 7]" in str(sending)
    assert good == [8, 9]


@both_modes
@pytest.mark.parametrize("workers", [0, 2])
def test_one_failure_among_many_small_batches(workers, seed):
    dataset = Items(4000, lambda index: 1 // (index - 3001) * 0 + index)
    seen = outcomes(feedline.DataLoader(dataset, 4, num_workers=workers, seed=seed))
    error = seen.pop(750)
    assert type(error) is ZeroDivisionError
    if workers or hasattr(error, "add_note"):
        assert "index 3001" in str(error) + str(getattr(error, "__notes__", ""))
    assert flat(seen) == [*range(3000), *range(3004, 4000)]


@pytest.mark.parametrize("dataset", [Items(4), Stream(4)])
def test_a_failing_init_fn_surfaces_at_the_first_batch(dataset):
    batches = iter(feedline.DataLoader(dataset, num_workers=1, worker_init_fn=lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError, match="worker_init_fn"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_sampler_or_stream_loses_no_earlier_batch(workers):
    def sampler():
        yield from range(20)
        raise LookupError("no more")

    *batches, error = outcomes(
        feedline.DataLoader(range(30), 2, sampler=sampler(), num_workers=workers)
    )
    assert flat(batches) == list(range(20)) and type(error) is LookupError
    stream = Stream(9, lambda number: 10 // (number - 4))
    seen = outcomes(feedline.DataLoader(stream, None, num_workers=min(workers, 1)))
    assert len(seen) == 9 and type(seen[4]) is ZeroDivisionError


def die_at_777(how, note, index):
    if index == 777:
        note.write_text(str(time.time()))
        if how == "SIGSEGV":
            ctypes.string_at(0)
        os._exit(3) if how == "status 3" else os.kill(os.getpid(), signal.SIGKILL)
    return index


@start_methods
@pytest.mark.parametrize(
    ("how", "hint"), [("SIGKILL", "memory"), ("SIGSEGV", "die_at_777"), ("status 3", "exited")]
)
def test_a_death_names_the_signal_and_the_sample(tmp_path, method, how, hint):
    dataset = Items(2000, functools.partial(die_at_777, how, tmp_path / "when"))
    batches = iter(feedline.DataLoader(dataset, 10, num_workers=1, multiprocessing_context=method))
    with pytest.raises(RuntimeError, match=rf"(?s){how}.*index 777\b") as caught:
        list(batches)
    assert time.time() - float((tmp_path / "when").read_text()) < 1
    assert hint in str(caught.value)
    with pytest.raises(RuntimeError, match="were stopped"):
        next(batches)


def test_a_death_is_seen_although_the_worker_left_a_child():
    def fork_and_die(index):
        if ctypes.CDLL(None).fork() == 0:
            time.sleep(3)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    start = time.monotonic()
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(
            feedline.DataLoader(
                Items(1, fork_and_die), num_workers=1, multiprocessing_context="fork"
            )
        )
    assert time.monotonic() - start < 2.5


def stuck_at_3(seconds, index):
    if index == 3:
        ctypes.PyDLL(None).sleep(seconds)  # It holds the GIL.
    return index


@start_methods
@both_modes
def test_a_timeout_shows_the_stack_and_the_sample(method, seed):
    dataset = Items(4)
    options = {"num_workers": 1, "multiprocessing_context": method, "seed": seed}
    with feedline.DataLoader(dataset, 4, **options) as loader:
        list(loader)
        dataset.function, loader.timeout = functools.partial(stuck_at_3, 100), 0.7
        with pytest.raises(RuntimeError, match=r"(?s)timed out.*index 3.*in stuck_at_3"):
            list(loader)


def test_a_long_stall_warns_once(monkeypatch):
    monkeypatch.setattr(session, "STALL_WARNING_S", 0.2)
    dataset = Items(2, lambda index: time.sleep(0.9) or index)
    with pytest.warns(RuntimeWarning, match=r"(?s)index 0.*test_failures.py") as caught:
        assert flat(feedline.DataLoader(dataset, num_workers=1)) == [0, 1]
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
