"""Under spawn and forkserver, each epoch's workers are as new as torch's."""

import json
import multiprocessing
import os
import signal
import sys

import psutil
import pytest
import torch

import feedline
from tests.engine.support import Items, eventually, holdings, run_script, running, start_script

started_anew = pytest.mark.parametrize("method", ["spawn", "forkserver"])

MODULE = """
import functools, os, pathlib

ON_IMPORT = pathlib.Path("value").read_text(), os.environ.get("FIRST"), os.environ.get("SECOND")
calls = 0

@functools.cache
def cached():
    return pathlib.Path("value").read_text()

def sample():
    global calls
    calls += 1
    return *ON_IMPORT, cached(), calls
"""
SCRIPT = """
    import json, os, pathlib, sys
    import feedline, torch
    import users_module

    IN_SCRIPT = pathlib.Path("value").read_text(), os.environ.get("FIRST")

    class Data:
        seen = []

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.seen.append(index)
            return json.dumps([*users_module.sample(), *IN_SCRIPT, self.seen])

    def epochs(kind, method):
        loader = kind(Data(), None, num_workers=1, multiprocessing_context=method)
        os.environ["FIRST"] = "set"
        os.environ.pop("SECOND", None)
        for epoch in range(3):
            pathlib.Path("value").write_text(str(epoch))
            if epoch == 2:
                os.environ["SECOND"] = os.environ.pop("FIRST")
            yield list(loader)

    if __name__ == "__main__":
        # torch's fork server keeps its first environment, so spawn is the oracle for both.
        print(list(epochs(torch.utils.data.DataLoader, "spawn")))
        print(list(epochs(feedline.DataLoader, sys.argv[1])))
"""


@started_anew
def test_each_epoch_imports_the_users_code_afresh(tmp_path, method):
    (tmp_path / "users_module.py").write_text(MODULE)
    (tmp_path / "value").write_text("")
    theirs, ours = run_script(tmp_path, SCRIPT, method).splitlines()
    assert ours == theirs
    assert '["2", null, "set", "2", 2, "2", null, [0, 1]]' in ours


def test_libraries_are_imported_ahead_but_never_a_users_module_of_the_same_name(tmp_path):
    (tmp_path / "datasets.py").write_text("import os; PID = os.getpid()")
    source = """
        import os, sys
        AHEAD = "h5py" in sys.modules
        import datasets, h5py, numpy, torch
        import feedline
        DRAWN = torch.rand(1).item(), numpy.random.rand()

        class Data:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return AHEAD, datasets.PID == os.getpid(), *DRAWN

        if __name__ == "__main__":
            import json
            options = {"num_workers": 2, "multiprocessing_context": "spawn"}
            loader = feedline.DataLoader(Data(), None, **options)
            print(json.dumps([*loader, *loader]))
    """
    ahead, own_import, *draws = zip(*json.loads(run_script(tmp_path, source)), strict=True)
    assert ahead == (False, False, True, True) and all(own_import)
    assert [len(set(values)) for values in draws] == [4, 4]


def test_what_a_spawned_worker_has_not_flushed_is_written(tmp_path):
    source = """
        import atexit, gzip, pathlib, sys
        import feedline, torch

        class Data:
            def __init__(self, name):
                self.name = name

            def __len__(self):
                return 1

            def __getitem__(self, index):
                self.log = gzip.open(f"{self.name}.gz", "wt")
                atexit.register(pathlib.Path(f"{self.name}.exited").touch)
                return self.log.write("a line")

        if __name__ == "__main__":
            list(feedline.DataLoader(Data("log"), num_workers=1, multiprocessing_context="spawn"))
            print(gzip.open("log.gz").read(), pathlib.Path("log.exited").exists())
    """
    assert run_script(tmp_path, source) == "b'a line' True\n"


def test_a_script_without_a_guard_gets_the_usual_error(tmp_path):
    source = """
        import feedline
        list(feedline.DataLoader(range(2), num_workers=1, multiprocessing_context="spawn"))
    """
    with start_script(tmp_path, source) as process:
        assert "if __name__ == '__main__':" in process.communicate(timeout=100)[1]
    assert process.returncode == 1


def loader_of(function, length=1, **options):
    options |= {"num_workers": 1, "multiprocessing_context": "forkserver"}
    return feedline.DataLoader(Items(length, function), None, **options)


@pytest.fixture
def helpers():
    """The processes that `multiprocessing` keeps for the whole program."""
    with loader_of(int) as loader:
        list(loader)
    return holdings()["processes"]


def test_a_clean_process_that_died_is_replaced(helpers):
    with loader_of(int) as loader:
        assert list(loader) == [0]
        (pid,) = holdings()["processes"] - helpers
        psutil.Process(pid).kill()
        eventually(lambda: not running(pid))
        assert list(loader) == [0]


@pytest.mark.skipif(bool(os.environ.get("FEEDLINE_PORTABLE")), reason="needs a template")
class TestTemplate:
    def test_loaders_share_it_until_the_last_is_closed(self, helpers):
        first, second = (loader_of(lambda index: os.getppid()) for _ in range(2))
        (template,) = first
        assert list(second) == [template]
        first.close()
        assert running(template)
        second.close()
        assert holdings()["processes"] == helpers

    def test_it_reports_a_death_while_it_imports(self, tmp_path, monkeypatch):
        library = tmp_path / "site-packages/timm"
        library.mkdir(parents=True)
        (library / "__init__.py").write_text(
            "import multiprocessing, time\n"
            "time.sleep(0 if multiprocessing.current_process().daemon else 100)"
        )
        monkeypatch.syspath_prepend(library.parent)
        monkeypatch.delitem(sys.modules, "timm", raising=False)

        def die(index):
            signal.pause() if index else None

        with loader_of(die, 2, worker_init_fn=lambda _: __import__("timm")) as loader:
            batches = iter(loader)
            next(batches)
            (worker,) = [
                p
                for p in psutil.Process().children(True)
                if p.parent().parent().ppid() == os.getpid()
            ]
            worker.send_signal(signal.SIGABRT)
            with pytest.raises(
                RuntimeError, match=r"worker \(pid \d+\) is killed by signal: Abort"
            ):
                next(batches)


def test_tensors_shared_through_the_file_system_serve_every_epoch():
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        count = torch.zeros(1).share_memory_()
        with loader_of(lambda index: int(count.add_(1))) as loader:
            assert [list(loader) for _ in range(4)] == [[1], [2], [3], [4]]
    finally:
        torch.multiprocessing.set_sharing_strategy("file_descriptor")


def test_a_queue_and_a_managers_list_serve_every_epoch():
    context = multiprocessing.get_context("forkserver")
    with context.Manager() as manager:
        queue, items = context.Queue(), manager.list()
        with loader_of(lambda index: queue.put(len(items)) or items.append(index)) as loader:
            for epoch in range(3):
                list(loader)
                assert queue.get(timeout=10) == epoch
        queue.close()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_start_after_their_epoch_print_nothing(tmp_path, method):
    source = """
        import sys, time, feedline
        from tests.engine.support import Items
        if __name__ == "__main__":
            dataset = Items(512, lambda index: time.sleep(0.01) or index)
            options = {"num_workers": "auto", "multiprocessing_context": sys.argv[1]}
            loader = feedline.DataLoader(dataset, 8, **options)
            for steps in (64, 64, 30, 1, 0, 64):
                for _ in zip(range(steps), loader): pass
    """
    with start_script(tmp_path, source, method) as process:
        errors = process.communicate(timeout=100)[1]
    assert process.returncode == 0 and "Traceback" not in errors, errors
