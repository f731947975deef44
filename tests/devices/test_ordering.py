"""The order of copies, kernels and the reuse of memory, on a simulated GPU."""

import collections
import gc
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import feedline
from feedline.devices import stages
from tests.devices.simulation import SimulatedCuda
from tests.engine.support import Items, Stream, assert_same, both_modes, holdings

BATCH_BYTES = 8 * 128 * 128 * 4


def sample(index):
    return np.full((128, 128), index, np.float32), index


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedCuda()
    monkeypatch.setattr(stages, "Cuda", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return gpu


def loader_of(count=40, function=sample, **options):
    options = {"num_workers": 2, "device": "cuda"} | options
    return feedline.DataLoader(Items(8 * count, function), 8, **options)


def consume(gpu, batches, after_step=lambda: None):
    """What kernels see of each batch, in a loop that never waits for them."""
    seen = []
    for batch in batches:
        for tensor in batch:
            gpu.read_later(tensor, seen)
        del batch, tensor
        after_step()
    gpu.loop_stream.run()
    return [list(pair) for pair in zip(seen[::2], seen[1::2], strict=True)]


@both_modes
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("schedule", ["idle", "eager copies", 1, 2])
def test_kernels_see_each_batch_however_the_streams_advance(gpu, seed, workers, schedule):
    draw = random.Random(schedule)

    def advance():
        if schedule == "eager copies":
            gpu.side_stream.run()
        elif schedule != "idle":
            for stream in draw.sample([gpu.side_stream, gpu.loop_stream], 2):
                stream.run(stream.done + draw.randrange(6))

    with loader_of(num_workers=workers, seed=seed) as loader:
        assert_same(consume(gpu, loader, advance), list(loader_of(num_workers=0, device=None)))


def test_a_stream_arrives_in_torchs_order(gpu):
    ours = feedline.DataLoader(Stream(160, sample), 8, num_workers=2, device="cuda")
    theirs = torch.utils.data.DataLoader(Stream(160, sample), 8, num_workers=2)
    assert_same(consume(gpu, ours), list(theirs))


def test_large_columns_are_read_where_workers_wrote_them(gpu):
    with loader_of(100) as loader:
        consume(gpu, loader, gpu.side_stream.run)
        assert gpu.staged_bytes == 100 * 8 * 8  # The labels alone.
        assert gpu.registrations < 12


def test_memory_that_cannot_be_pinned_is_staged(gpu):
    gpu.can_pin = False
    assert_same(consume(gpu, loader_of()), list(loader_of(device=None)))
    assert gpu.staged_bytes == gpu.copied_bytes


def channels_last(samples):
    pictures, labels = default_collate(samples)
    pictures = (pictures + torch.arange(128)).view(8, 4, 64, 64)
    return pictures.contiguous(memory_format=torch.channels_last).bfloat16(), labels


def test_a_memory_format_and_a_dtype_survive(gpu):
    seen = consume(gpu, loader_of(6, collate_fn=channels_last))
    assert_same(seen, list(map(list, loader_of(6, collate_fn=channels_last, device=None))))
    assert seen[0][0].is_contiguous(memory_format=torch.channels_last)
    assert gpu.staged_bytes < BATCH_BYTES // 4


class MadeOnAccess(collections.UserDict):
    def __getitem__(self, name):
        return torch.as_tensor(self.data[name])


def made_on_access(samples):
    return MadeOnAccess({name: np.full(4, name) for name in range(50)})


def test_tensors_that_are_made_on_access_are_not_mistaken_for_each_other(gpu):
    gpu.prompt = True
    for batch in loader_of(3, num_workers=0, collate_fn=made_on_access):
        assert [tensor[0].item() for tensor in batch.values()] == list(range(50))


def growing(index):
    return np.full((128 + index // 8 * 16, 128), index, np.float32), index


def test_batches_that_outgrow_their_pinned_memory(gpu):
    seen = consume(gpu, loader_of(function=growing))
    assert_same(seen, list(loader_of(function=growing, device=None)))


def test_the_next_batch_is_copied_before_it_is_asked_for_but_not_all_are(gpu):
    ahead = []
    with loader_of(prefetch_factor=10) as loader:
        for delivered, _ in enumerate(loader, 1):
            ahead.append(gpu.copied_bytes // BATCH_BYTES - delivered)
    assert max(ahead) == 2


def test_a_loop_that_never_synchronises_does_not_fill_the_device(gpu):
    consume(gpu, loader_of(80))
    assert gpu.peak_allocated < 11 * BATCH_BYTES


def test_an_abandoned_epoch_does_not_stop_the_prefetching(gpu):
    with loader_of(prefetch_factor=10, persistent_workers=True) as loader:
        for _ in range(3):
            next(iter(loader))
        batches = iter(loader)
        start = gpu.copied_bytes
        ahead = [(gpu.copied_bytes - start) // BATCH_BYTES - n for n, _ in enumerate(batches, 1)]
        assert max(ahead) == 2
        assert_same(consume(gpu, loader), list(loader_of(device=None)))


def test_a_full_device_is_an_error_in_the_batchs_turn_and_harms_no_other(gpu):
    expected = list(loader_of(6, device=None))
    with loader_of(6) as loader:
        gpu.capacity = BATCH_BYTES  # The pictures fit, and then their labels do not.
        batches = iter(loader)
        with pytest.raises(torch.OutOfMemoryError):
            next(batches)
        gpu.capacity = float("inf")
        assert_same(consume(gpu, batches), expected[1:])


def two_pictures(index):
    return sample(index)[0], sample(-index)[0]


def test_a_kept_field_is_ordinary_memory_and_stays_intact(gpu):
    kept = []
    with loader_of(function=two_pictures, keep_on_cpu=[1]) as loader:
        for _ in range(2):  # The second epoch forks.
            for _, field in loader:
                assert gpu.registered
                assert not gpu.is_registered(field.data_ptr(), field.nbytes)
                kept.append(field)
    assert_same(kept, 2 * [batch[1] for batch in loader_of(function=two_pictures, device=None)])


def test_a_fork_during_copies_changes_no_batch_and_the_child_leaves_the_driver_alone(gpu):
    def fork():
        registered = dict(gpu.registered)
        if not (pid := os.fork()):
            os._exit(gpu.registered != registered)
        assert os.waitpid(pid, 0)[1] == 0

    steps = iter(range(100))
    seen = consume(gpu, loader_of(), lambda: next(steps) % 7 or fork())
    assert_same(seen, list(loader_of(device=None)))


@pytest.mark.parametrize("steps", [3, 100])
def test_closing_finishes_the_copies_and_unpins_everything(gpu, steps):
    gc.collect()
    before = holdings()
    with loader_of(20) as loader:
        seen = []
        for _, (pictures, _) in zip(range(steps), loader, strict=False):
            gpu.read_later(pictures, seen)
            assert gpu.registered
    assert not gpu.registered
    assert holdings() == before
    gpu.loop_stream.run()
    assert_same(seen, [batch[0] for batch in loader_of(20, device=None)][:steps])
