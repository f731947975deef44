"""Workers that deadlock or are refused because they were forked. No script here has a guard."""

import functools
import http.server
import multiprocessing
import os
import textwrap
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import (
    Items,
    Stream,
    assert_same,
    both_modes,
    draws,
    flat,
    holdings,
    run_epochs,
    run_script,
    seed_everything,
    start_script,
)

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/syscall"), reason="needs Linux")

LOCK = threading.Lock()
#: The default before Python 3.14.
FORKS = "import multiprocessing; multiprocessing.set_start_method('fork')"


def locked(index):
    with LOCK:
        return draws(index)


def epochs_of(kind, dataset, count=2, **options):
    seed_everything()
    return run_epochs(kind(dataset, 4, num_workers=2, **options), count)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Items, {"shuffle": True}), (Items, {"persistent_workers": True}), (Stream, {})],
)
def test_a_held_lock_costs_one_log_line_and_no_batch(kind, options, caplog):
    expected = epochs_of(data.DataLoader, kind(40, locked), 3, **options)
    with LOCK:
        assert_same(epochs_of(feedline.DataLoader, kind(40, locked), 3, **options), expected)
    (line,) = caplog.messages
    assert "was deadlocked" in line and "in locked" in line


@pytest.mark.parametrize("workers", [2, "auto"])
def test_seeded_mode_too_and_later_epochs_do_not_fork(workers, caplog):
    expected = run_epochs(feedline.DataLoader(Items(40, locked), 4, True, seed=0))
    with LOCK, feedline.DataLoader(Items(40, locked), 4, True, num_workers=workers, seed=0) as ours:
        assert_same(run_epochs(ours), expected)
        ours.dataset.function = lambda index: LOCK.locked()
        assert not any(flat(ours)) and not ours.stats.worker_deaths
    assert len(caplog.messages) == 1


class Counts(Items):
    """Each worker numbers its samples, and one of them needs the lock."""

    count = 0

    def __getitem__(self, index):
        self.count += 1
        with LOCK if data.get_worker_info().id == 1 else threading.Lock():
            return index, self.count


def test_a_worker_that_has_delivered_keeps_its_state():
    expected = epochs_of(data.DataLoader, Counts(40), 1)
    with LOCK:
        assert_same(epochs_of(feedline.DataLoader, Counts(40), 1), expected)


def test_the_clean_workers_get_the_dataset_as_it_was_at_iter():
    dataset = Items(16, locked)
    with LOCK:
        batches = iter(feedline.DataLoader(dataset, 4, num_workers=2))
        dataset.function = str
        assert flat(batch[0] for batch in batches) == list(range(16))
    assert dataset.function is str


def test_a_deadlock_in_worker_init_fn_leaves_nothing_behind():
    list(feedline.DataLoader(range(2), num_workers=1, multiprocessing_context="spawn"))
    before = holdings()
    with LOCK, feedline.DataLoader(range(8), 2, num_workers=2, worker_init_fn=locked) as loader:
        assert flat(loader) == list(range(8))
    del loader
    assert holdings() == before


def sleeps(index):
    return time.sleep(2.5) or index


def polls(index):
    return threading.Event().wait(2.5) or index


def waits_for_a_thread(index):
    done = threading.Event()
    threading.Timer(2.5, done.set).start()
    return done.wait() and index


@both_modes
@pytest.mark.parametrize("function", [sleeps, polls, waits_for_a_thread])
def test_slow_storage_is_no_deadlock(function, seed, caplog):
    assert flat(feedline.DataLoader(Items(2, function), num_workers=2, seed=seed)) == [0, 1]
    assert not caplog.messages


def test_a_shared_lock_is_no_deadlock(caplog):
    lock = multiprocessing.Lock()
    lock.acquire()
    batches = iter(feedline.DataLoader(Items(1, lambda _: lock.acquire()), num_workers=1))
    (timer := threading.Timer(2.5, lock.release)).start()
    assert flat(batches) == [True] and not caplog.messages
    timer.join()


def test_a_start_method_that_the_user_named_stands():
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 2.5}
    with LOCK, pytest.raises(RuntimeError, match="timed out"):
        list(feedline.DataLoader(Items(4, locked), **options))


def test_a_lock_that_only_forks_can_share_is_named():
    dataset = Items(4, locked)
    dataset.epoch = multiprocessing.Value("i", 0)
    with LOCK, pytest.raises(RuntimeError, match=r"deadlocked.*dataset\.epoch .*get_context"):
        list(feedline.DataLoader(dataset, num_workers=1))


def test_shared_memory_stays_shared():
    dataset, seen = Items(4), torch.zeros(4).share_memory_()
    dataset.function = lambda index: locked(index) and seen[index].fill_(1).item()
    with LOCK:
        list(feedline.DataLoader(dataset, num_workers=1))
    assert seen.tolist() == [1] * 4


def test_what_the_script_has_set_reaches_the_clean_workers(tmp_path):
    (tmp_path / "settings.py").write_text("SIZE = 1\nclass Defaults:\n    shift = 0\n")
    (tmp_path / "reading.py").write_text(
        "import threading, settings, torch\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "POOL, NAMES, UNSET = ThreadPoolExecutor(1), [], object()\n"
        "def read(index, scale=UNSET):\n"
        "    value = POOL.submit(int, index).result() + settings.Defaults.shift + len(NAMES)\n"
        "    return torch.ones(settings.SIZE) * (value if scale is UNSET else -1)\n"
    )
    (tmp_path / "training.py").write_text(
        "import collections, feedline, reading, settings, torch\n"
        f"{FORKS}\n"
        "print('began')\n"
        "settings.SIZE, settings.Defaults.shift = 3, 10\n"
        "reading.NAMES.append('a'), torch.set_default_dtype(torch.float64)\n"
        "Sample = collections.namedtuple('Sample', 'value')\n"
        "class Samples:\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, index): return Sample(reading.read(index))\n"
        "for workers in (0, 2):\n"
        "    batches = list(feedline.DataLoader(Samples(), 2, num_workers=workers))\n"
        "    print([(type(b) is Sample, b.value.dtype, b.value.tolist()) for b in batches])\n"
    )
    for source in ("import training", (tmp_path / "training.py").read_text()):
        began, here, in_workers = run_script(tmp_path, source).splitlines()
        assert (began, in_workers) == ("began", here) and "[11.0, 11.0, 11.0]" in here


PROJECT = {
    "project/__init__.py": "",
    "project/config.py": """
        import contextvars, functools, random, threading
        random.seed(42)
        LOG, SIZE, CLIENT, COUNT = open("train.log", "w"), 1, None, 0
        LOCAL, VARIABLE = threading.local(), contextvars.ContextVar("size", default=1)

        @functools.lru_cache(maxsize=4)
        def settings(name, *, kind):
            return {"size": 1}

        class Single(type):
            known = {}
            def __call__(cls):
                return cls.known.setdefault(cls, super().__call__())

        class Options(metaclass=Single):
            size = 1

        @functools.singledispatch
        def size_of(value):
            return 1

        STEPS = []

        class Step:
            def __init_subclass__(cls):
                STEPS.append(cls.__name__)

        class First(Step): ...
        class Second(Step): ...
        AUGMENT_A = AUGMENT_B = 0

        def count():
            global COUNT
            COUNT += 1
    """,
    "project/data.py": """
        import importlib, random
        from random import uniform
        from numpy.random import rand

        class Sizes:
            def __init__(self, pool):
                self.pool, self.module = pool, "project.config"

            def __len__(self):
                return 4

            def __getitem__(self, index):
                from . import config
                from .config import SIZE

                self.pool.submit(config.count).result()
                return [
                    *(SIZE, importlib.import_module(self.module).SIZE, config.size_of("")),
                    *(config.settings("a", kind=2)["size"], config.Options().size),
                    *(config.LOCAL.size, config.VARIABLE.get(), config.count.size),
                    *(config.COUNT, random.random(), uniform(0, 1), rand(), *config.STEPS),
                    *(kind.__name__ for kind in config.Step.__subclasses__()),
                    *(name for name in dir(config) if name.startswith("AUGMENT")),
                    hasattr(config, "AUGMENT_A"),
                ]

        class Connected(Sizes):
            def __getitem__(self, index):
                super().__getitem__(index)
                try:
                    return importlib.import_module(self.module).CLIENT is None
                except Exception:
                    return True
    """,
}
TRAINING = """
    import concurrent.futures, sqlite3, sys, feedline, torch
    from project import config, data
    config.SIZE = config.settings("a", kind=2)["size"] = config.Options().size = 7
    config.LOCAL.size = config.count.size = 7
    config.VARIABLE.set(7), config.size_of.register(str, lambda text: 7)
    config.CLIENT = sqlite3.connect(":memory:")
    print("began", file=config.LOG, flush=True)
    dataset = getattr(data, sys.argv[1])(concurrent.futures.ThreadPoolExecutor(1))
    for kind in torch.utils.data, feedline:
        torch.manual_seed(0)
        batches = list(kind.DataLoader(dataset, None, num_workers=2))
        print(batches, open("train.log").read().split())
        dataset.pool.submit(int).result()  # From now on its forks hang.
"""


def write_project(folder):
    (folder / "project").mkdir()
    for name, source in PROJECT.items():
        (folder / name).write_text(textwrap.dedent(source))


def test_the_users_modules_keep_their_state_and_do_not_run_again(tmp_path):
    write_project(tmp_path)
    output, errors = outcome_of(tmp_path, TRAINING, "Sizes")
    theirs, ours = output.splitlines()
    assert ours == theirs and ours.startswith("[[" + "7, " * 8) and ours.endswith("['began']")
    assert errors.count("was deadlocked") == 1


def test_a_global_that_cannot_be_sent_is_an_error_where_it_is_used(tmp_path):
    write_project(tmp_path)
    output, errors = outcome_of(tmp_path, TRAINING, "Connected")
    assert len(output.splitlines()) == 1
    assert "project.config.CLIENT did not reach" in errors.splitlines()[-1]


def test_a_progress_bar_hides_no_deadlock(caplog):
    tqdm = pytest.importorskip("tqdm").tqdm
    dataset = Items(2, lambda index: sum(locked(index)[0] for _ in tqdm([0], disable=True)))
    with LOCK:
        assert flat(feedline.DataLoader(dataset, num_workers=1)) == [0, 1]
    assert len(caplog.messages) == 1


def outcome_of(tmp_path, source, *arguments):
    with start_script(tmp_path, FORKS + textwrap.dedent(source), *arguments) as process:
        return process.communicate(timeout=100)


def test_polars_after_the_parent_has_used_it(tmp_path):
    pytest.importorskip("polars")
    source = """
        import feedline, polars as pl
        frame = pl.DataFrame({"shop": [n % 8 for n in range(80_000)], "sold": range(80_000)})
        class Shops:
            def __len__(self): return 8
            def __getitem__(self, index):
                return frame.filter(pl.col("shop") == index)["sold"].sum()
        for workers in (0, 2):
            print([b.tolist() for b in feedline.DataLoader(Shops(), 2, num_workers=workers)])
    """
    output, errors = outcome_of(tmp_path, source)
    here, in_workers = output.splitlines()
    assert here == in_workers and errors.count("was deadlocked") == 1


@pytest.fixture
def url(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(8)))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        (thread := threading.Thread(target=server.serve_forever)).start()
        yield f"http://127.0.0.1:{server.server_port}/bytes"
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("reading", "options", "fault"),
    [
        ("self.system.cat(url)", "", "was refused"),
        ("self.system.cat(url)", "on_error='skip'", "was refused"),
        ("(self.file.seek(0), self.file.read())[1]", "", "was deadlocked"),
    ],
)
def test_an_async_file_system(tmp_path, url, reading, options, fault):
    pytest.importorskip("aiohttp")
    source = f"""
        import feedline, fsspec
        url = "{url}"
        class Remote:
            def __init__(self):
                self.system = fsspec.filesystem("http")
                self.file = self.system.open(url)
            def __len__(self): return 8
            def __getitem__(self, index): return {reading}[index] if index % 2 else index
        print([b.tolist() for b in feedline.DataLoader(Remote(), 4, num_workers=2, {options})])
    """
    output, errors = outcome_of(tmp_path, source)
    assert output == "[[0, 1, 2, 3], [4, 5, 6, 7]]\n", errors
    assert errors.count(fault) == 1 and "Traceback" not in errors


def test_a_video_capture_cannot_be_sent_and_the_error_says_what_to_do(tmp_path):
    cv2 = pytest.importorskip("cv2")
    path = str(tmp_path / "clip.mp4")
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 10, (320, 240))
    for shade in range(50):
        writer.write(np.full((240, 320, 3), shade, np.uint8))
    writer.release()
    dataset = Items(8, lambda index: dataset.capture.read()[1])
    dataset.capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 2])
    with pytest.raises(RuntimeError, match=r"deadlocked.*capture \(a cv2.*on first use"):
        list(feedline.DataLoader(dataset, 4, num_workers=2))
    dataset.capture.release()
