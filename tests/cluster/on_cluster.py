"""Tests on a real cluster of two nodes, with one core each. `test_ray` runs them in isolation.

They run in order. Each pool takes seconds to start, since its actors import torch.
"""

import contextlib
import functools
import gc
import ipaddress
import multiprocessing
import os
import pickle
import signal
import socket
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
from torch.utils.data import TensorDataset, default_collate, get_worker_info

import feedline
from benchmarks import local_cluster
from feedline.workers import deaths
from feedline.workers.ray import actors as ray_actors
from feedline.workers.ray import pool as ray_pool
from tests.engine.support import Items, all_draws, assert_same, eventually, flat, picture, running
from tests.images.support import folder_of, training

# Ray leaves files and child processes for the collector to close.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

_open_loaders = []


@pytest.fixture(autouse=True)
def free_cluster(monkeypatch):
    """Each test begins with every core free, and no worker is taken to be stuck for being slow."""
    monkeypatch.setattr(ray_pool, "_PATIENCE_S", 100)
    yield
    while _open_loaders:
        _open_loaders.pop().close()
    gc.collect()
    if ray.is_initialized():
        eventually(lambda: free_cores() == ray.cluster_resources()["CPU"], 60)


def free_cores():
    return ray.available_resources().get("CPU", 0)


def remote(dataset, batch_size=4, **options):
    options = {"num_workers": 2, "seed": 7, "cluster": "ray"} | options
    _open_loaders.append(feedline.DataLoader(dataset, batch_size, **options))
    return _open_loaders[-1]


def local(dataset, batch_size=4, **options):
    return feedline.DataLoader(dataset, batch_size, seed=7, **options)


def test_a_process_that_has_joined_no_cluster_starts_none():
    with pytest.raises(RuntimeError, match=r"call ray\.init"):
        iter(remote(range(4)))
    assert not ray.is_initialized()


def whereabouts(index):
    time.sleep(0.02)
    return os.getpid(), ray.get_runtime_context().get_node_id()


def workers_by_pid():
    """Each worker's node, once two have started."""
    found = {}
    with remote(Items(8, whereabouts), None, persistent_workers=True) as loader:
        eventually(lambda: found.update(map(tuple, loader)) or len(found) == 2, 60)
    return found


@pytest.fixture(scope="module")
def nodes():
    with local_cluster.two_nodes(1, 1, quick_health_checks=True) as (cluster, other):
        yield cluster, other
        started = psutil.Process().children(recursive=True)
    eventually(lambda: not any(running(process.pid) for process in started), 30)


def test_workers_run_on_both_nodes(nodes):
    assert len(set(workers_by_pid().values())) == 2


@functools.cache
def read_once(path):
    return path.read_text()


def test_each_epoch_imports_the_users_modules_afresh(nodes, tmp_path):
    path = tmp_path / "labels"
    loader = remote(Items(4, lambda index: read_once(path)), None)
    for text in ("first", "second"):
        path.write_text(text)
        assert list(loader) == [text] * 4


def test_a_spare_actor_keeps_the_core_and_serves_any_loader(nodes):
    list(remote(range(1), num_workers=1))
    ((spare, _),) = ray_actors._usable()
    name = ray.get(spare.identity)
    eventually(lambda: free_cores() == 1)
    ((pid, _),) = remote(Items(1, whereabouts), None, num_workers=1)
    assert name.startswith(f"pid {pid} ")


def test_a_shared_tensor_that_the_trainer_changes_is_an_error(nodes):
    scale = torch.ones(1).share_memory_()
    loader = remote(Items(4, lambda index: float(scale)), persistent_workers=True)
    assert flat(loader) == [1] * 4
    scale += 1
    with loader, pytest.raises(RuntimeError, match="shared tensor of the dataset has changed"):
        list(loader)


def test_the_cluster_listens_on_loopback_alone(nodes):
    if local_cluster.only_loopback():
        assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            addresses |= {(process.name(), c.laddr.ip.removeprefix("::ffff:")) for c in listening}
    assert addresses
    assert [pair for pair in addresses if not ipaddress.ip_address(pair[1]).is_loopback] == []


def noisy_collation(samples):
    return {"batch": default_collate(samples), "noise": torch.rand(3)}


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Items(203, all_draws), {"shuffle": True}),
        (Items(50, picture), {"shuffle": True, "drop_last": True}),
        (Items(50, picture), {"collate_fn": noisy_collation}),
        (Items(20, all_draws), {"batch_size": None}),
        (Items(40, str), {"threads": 3}),
        (TensorDataset(torch.arange(20_000).share_memory_()), {"shuffle": True}),
    ],
    ids=["draws", "large", "collate_fn", "unbatched", "threads", "tiny"],
)
def test_batches_equal_the_local_seeded_ones(nodes, dataset, options):
    workers = "auto" if "shuffle" in options else 2
    with remote(dataset, num_workers=workers, persistent_workers=True, **options) as ours:
        theirs = local(dataset, **options)
        for _ in range(2):
            assert_same(list(ours), list(theirs))


def test_pictures_by_a_relative_path_cross_as_bytes(nodes, tmp_path, monkeypatch):
    folder_of(tmp_path / "train", 16)
    monkeypatch.chdir(tmp_path)
    dataset = feedline.ImageFolder("train", training(128), cache="8MB")
    loader = remote(dataset, 8, device="cpu")
    assert_same(list(loader), list(local(dataset, 8)))
    assert loader.stats.cost.bytes < 1.1 * 16 * 3 * 128 * 128


class Counting(Items):
    pickled = epoch = 0

    def __getstate__(self):
        Counting.pickled += 1
        return vars(self)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.function(index) + 1000 * self.epoch


def test_each_epoch_ships_the_current_dataset_once(nodes):
    dataset = Counting(40)
    loader = remote(dataset)
    assert flat(loader) == list(range(40))
    dataset.function = lambda index: -index
    assert flat(loader) == [1000 - index for index in range(40)]
    assert Counting.pickled == 2
    for epoch, batches in loader.epochs(4):
        assert flat(batches) == [1000 * epoch - index for index in range(40)]
    assert Counting.pickled == 3


def test_a_run_resumes_locally_from_the_middle(nodes):
    dataset = Items(80, all_draws)
    loader, resumed = remote(dataset, shuffle=True), local(dataset, shuffle=True)
    batches = iter(loader)
    first = [next(batches) for _ in range(7)]
    resumed.load_state_dict(loader.state_dict())
    del batches
    assert_same(first + list(resumed), list(local(dataset, shuffle=True)))


SCRIPT = """
import collections, numpy as np
Sample = collections.namedtuple("Sample", "values")
class Data:
    def __init__(self): self.values = np.zeros((8, 1000))
    def __len__(self): return 8
    def __getitem__(self, index):
        self.values[index] += index
        return Sample(self.values[index])
"""


def test_a_main_scripts_dataset_may_edit_its_arrays(nodes):
    import __main__

    exec(SCRIPT, vars(__main__))
    batches = list(remote(__main__.Data()))
    assert type(batches[0]) is __main__.Sample
    assert flat(batch.values[:, 0] for batch in batches) == list(range(8))


def test_kept_batches_are_writable_and_outnumber_the_object_store(nodes):
    dataset = Items(80, lambda index: np.full(1 << 20, index, np.float32))
    kept = [batch.add_(1) for batch in remote(dataset, 2)]  # 335 MB; a store holds 157.
    assert flat(batch.mean(1) for batch in kept) == list(range(1, 81))
    assert [batch.add_(1).item() for batch in remote(range(50), 1)] == list(range(1, 51))


def failing(index):
    if index == 5:
        raise KeyError("no such picture")
    return index


def test_an_error_names_its_sample_and_may_be_skipped(nodes):
    batches = iter(remote(Items(12, failing)))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError, match=f"on {socket.gethostname()}.*loading index 5"):
        next(batches)
    assert flat(batches) == [8, 9, 10, 11]
    skipping = {"on_error": "skip"}
    assert flat(remote(Items(12, failing), **skipping)) == flat(
        local(Items(12, failing), **skipping)
    )


def test_worker_init_fn_runs_and_may_fail(nodes):
    def negate(worker_id):
        get_worker_info().dataset.function = lambda index: -index

    assert flat(remote(Items(8), worker_init_fn=negate)) == list(range(0, -8, -1))
    with pytest.raises(ZeroDivisionError, match="worker_init_fn"):
        list(remote(Items(8), worker_init_fn=lambda worker_id: 1 / 0))


def test_what_exists_on_one_machine_alone_is_refused(nodes):
    with pytest.raises(pickle.PicklingError, match=r"holds multiprocessing\.sharedctypes"):
        iter(remote(Items(4, multiprocessing.Value("i"))))


def test_a_second_loader_runs_while_the_first_holds_every_core(nodes):
    batches = iter(remote(range(400), prefetch_factor=2))
    first = next(batches)
    eventually(lambda: not free_cores(), 60)
    with remote(range(8), num_workers=1) as validation:
        assert flat(validation) == list(range(8))
    assert flat([first, *batches]) == list(range(400))


class Slow(Items):
    def __getitem__(self, index):
        time.sleep(0.005)
        return picture(index)[0] + np.random.rand()


class Located(Slow):
    """Leaves a file for each worker, which holds its node."""

    def __init__(self, length, folder):
        self.length, self.folder = length, folder

    def __getitem__(self, index):
        (self.folder / str(os.getpid())).write_text(ray.get_runtime_context().get_node_id())
        return super().__getitem__(index)


def test_a_killed_actor_is_replaced(nodes, tmp_path):
    loader = remote(Located(400, tmp_path), shuffle=True, prefetch_factor=2)
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    victim = int(next(tmp_path.iterdir()).name)
    os.kill(victim, signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match=f"pid {victim} .* was lost"):
        assert_same(first + list(batches), list(local(Slow(400), shuffle=True)))
    assert loader.stats.worker_deaths == 1


def test_a_node_is_removed_in_mid_epoch_and_another_joins(nodes, tmp_path):
    cluster, other = nodes
    loader = remote(Located(200, tmp_path), shuffle=True, persistent_workers=True)
    expected = local(Slow(200), shuffle=True)
    while not any(file.read_text() == other.node_id for file in tmp_path.iterdir()):
        assert_same(list(loader), list(expected))
    batches = iter(loader)
    first = [next(batches) for _ in range(5)]
    time.sleep(0.3)  # Finished batches now lie in the store that is about to go.
    cluster.remove_node(other, allow_graceful=False)
    with pytest.warns(RuntimeWarning, match="was lost"):
        assert_same(first + list(batches), list(expected))
    assert_same(list(loader), list(expected))
    loader.close()
    newcomer = local_cluster.add_node(cluster, 1)
    eventually(lambda: free_cores() == 2, 60)
    assert newcomer.node_id in workers_by_pid().values()


def deadly(index):
    if index == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return index


def test_a_batch_that_kills_every_worker_is_named(nodes, monkeypatch):
    monkeypatch.setattr(deaths, "_TRIES_AFTER_KILL", 2)
    with (
        pytest.warns(RuntimeWarning, match="was lost"),
        pytest.raises(RuntimeError, match=r"died 2 times on the indices \[8, 9, 10, 11\]"),
    ):
        list(remote(Items(16, deadly)))


def stuck(path):
    def load(index):
        Path(path).write_text(str(os.getpid()))
        time.sleep(100)

    return load


def test_a_stuck_worker_is_named_and_stopped(nodes, tmp_path):
    with (
        remote(Items(4, stuck(tmp_path / "pid")), num_workers=1, timeout=30) as loader,
        pytest.raises(RuntimeError, match=r"timed out.*loading the indices \[0, 1, 2, 3\]"),
    ):
        list(loader)
    eventually(lambda: not running(int((tmp_path / "pid").read_text())))


def test_dropping_a_loader_frees_its_cores(nodes):
    list(remote(range(1), num_workers=1))
    ray.get(ray_actors._usable()[0][0].identity)
    eventually(lambda: free_cores() == 1)
    _open_loaders.clear()
    gc.collect()
    eventually(lambda: free_cores() == 2, 30)


def test_leaving_the_cluster_is_an_error_that_starts_no_other(nodes):
    batches = iter(remote(range(8), num_workers=1))
    ray.shutdown()
    with pytest.raises(RuntimeError, match="has left the Ray cluster"):
        next(batches)
    assert not ray.is_initialized()
