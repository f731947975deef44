"""A delivered batch is the user's for ever, and the loader's memory stays bounded."""

import os
import shutil
import subprocess
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

import feedline
from feedline.system import host
from tests.engine.support import Items, Stream, both_modes, holdings, picture, run_script


def intact(images, first):
    expected = torch.arange(first, first + len(images))[:, None, None]
    return bool((torch.as_tensor(images) == expected).all())


@both_modes
@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[:2], torch.Tensor.numpy, torch.Tensor.detach]
)
def test_what_is_kept_never_changes(keep, seed):
    with feedline.DataLoader(Items(200, picture), 4, num_workers=2, seed=seed) as loader:
        kept = [keep(images) for number, (images, _) in enumerate(loader) if number % 5 == 0]
        for images, _ in loader:
            images.zero_()
    assert all(intact(images, 20 * number) for number, images in enumerate(kept))


def test_large_batches_arrive_in_reused_memory():
    loader = feedline.DataLoader(Items(400, picture), 8, num_workers=2)
    addresses = [images.data_ptr() for images, _ in loader]
    assert len(set(addresses)) < 16
    assert all(address % os.sysconf("SC_PAGESIZE") == 0 for address in addresses)


def test_a_kept_label_keeps_no_segment():
    before = holdings()
    with feedline.DataLoader(Items(200, picture), 8, num_workers=2) as loader:
        labels = [batch[1] for batch in loader]
    assert holdings() == before
    assert labels[0].untyped_storage().nbytes() == 8 * 8


def test_a_forked_child_and_its_parent_keep_their_own_batch():
    batches = iter(feedline.DataLoader(Items(400, picture), 8, num_workers=2))
    dropped, edited = next(batches)[0], next(batches)[0]
    go_out, go_in = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(go_out, 1)
        good = (dropped.numpy()[:, 0, 0] == np.arange(8)).all()
        edited.numpy()[:] = -1
        os._exit(0 if good else 1)
    del dropped
    assert sum(1 for _ in batches) == 48
    os.write(go_in, b"!")
    assert os.waitpid(pid, 0)[1] == 0
    assert intact(edited, 8) or not host.CAN_PRIVATISE
    os.close(go_in)
    os.close(go_out)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_batches_are_freed():
    dataset = Items(2, lambda index: torch.eye(3).to_sparse())
    references = list(map(weakref.ref, feedline.DataLoader(dataset, None, num_workers=1)))
    assert [reference() for reference in references] == [None, None]


def test_a_collate_fn_may_keep_its_batches():
    history = []

    def with_first(samples):
        history.append(default_collate(samples)[0])
        return history[-1], history[0][:, 0, 0].clone()

    for _, first in feedline.DataLoader(
        Items(200, picture), 8, num_workers=1, collate_fn=with_first
    ):
        assert first.tolist() == list(range(8))


def test_5000_kept_batches_with_256_descriptors(tmp_path):
    source = """
        import resource
        import numpy as np
        import feedline
        from tests.engine.support import Items

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dataset = Items(5000, lambda index: np.full(66_000, index, np.int32))
        kept = list(feedline.DataLoader(dataset, num_workers=2, multiprocessing_context="fork"))
        print(sum(int(b[0, 0]) == int(b[0, -1]) == index for index, b in enumerate(kept)))
    """
    assert run_script(tmp_path, source) == "5000\n"


def test_80_mb_batches_with_a_64_mb_dev_shm(tmp_path):
    shell = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*shell, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    source = """
        import torch, feedline
        from tests.engine.support import Items

        dataset = Items(24, lambda index: torch.full((5_000_000,), float(index)))
        for collate in (None, lambda samples: torch.utils.data.default_collate(samples)):
            loader = feedline.DataLoader(
                dataset, 4, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
            )
            print(sum(int(batch[:, -1].sum()) for batch in loader))
    """
    assert run_script(tmp_path, source, prefix=shell).split() == ["276", "276"]


@both_modes
def test_memory_is_flat_over_100_epochs(seed):
    loader = feedline.DataLoader(Items(64, picture), 32, num_workers=1, seed=seed)
    readings = []
    for _ in range(100):
        for _batch in loader:
            pass
        readings.append((psutil.Process().memory_info().rss, psutil.Process().num_fds()))
    # A worker that is slow to exit keeps its descriptors until the next epoch.
    early, late = np.min(readings[5:20], 0), np.min(readings[-15:], 0)
    assert late[0] - early[0] < 8 << 20
    assert late[1] <= early[1] + 1


@pytest.mark.parametrize("kind", ["matching", "seeded", "stream"])
@pytest.mark.parametrize(("limit", "most"), [("1.7MB", 3), ("1B", 1)])
def test_the_memory_limit_delays_work_and_changes_nothing(tmp_path, kind, limit, most):
    def noted(index):
        (tmp_path / str(index)).touch()
        return picture(index)

    dataset = Stream(192, noted) if kind == "stream" else Items(96, noted)
    options = {"num_workers": 3, "seed": 0 if kind == "seeded" else None, "prefetch_factor": 4}
    labels = []
    for _, batch in feedline.DataLoader(dataset, 8, memory_limit=limit, **options):
        labels += batch.tolist()
        time.sleep(0.02)
        assert len(os.listdir(tmp_path)) - len(labels) <= most * 8
    assert labels == torch.cat([b for _, b in feedline.DataLoader(dataset, 8, **options)]).tolist()


def test_a_batch_that_cannot_fit_is_refused():
    row = np.zeros(1 << 30, np.uint8)
    loader = feedline.DataLoader(Items(1 << 16, lambda index: row), 1 << 16, num_workers=1)
    with pytest.raises(MemoryError, match=r"needs 70.4 TB.*smaller batch_size"):
        next(iter(loader))
