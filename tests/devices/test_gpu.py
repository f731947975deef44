"""What only a real GPU can show."""

import gc
import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import default_collate

import feedline
from feedline.devices.cuda import Cuda
from tests.devices.test_structures import text
from tests.engine.support import Items, assert_same, both_modes, run_script
from tests.images.support import folder_of, training

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")

BATCHES = 200
_CYCLES = 20_000_000  # About 10 ms, in which workers load several batches.


def noise(index):
    return np.random.default_rng(index).integers(0, 1 << 30, (256, 256), np.int32), index


def checksum(batch):
    return torch.stack([tensor.sum(dtype=torch.int64) for tensor in batch])


def noise_loader(**options):
    return feedline.DataLoader(Items(8 * BATCHES, noise), 8, **options)


@pytest.fixture(scope="module", autouse=True)
def leave_the_devices_empty():
    """While a device holds memory, every loader's stats watch it, which later tests would see."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def expected():
    return torch.stack(list(map(checksum, noise_loader())))


def slow_checksums(batches):
    """Each batch is dropped long before its kernels run, and the loop never waits for them."""
    sums = []
    for batch in batches:
        torch.cuda._sleep(_CYCLES)
        sums.append(checksum([tensor.cuda(non_blocking=True) for tensor in batch]))
        del batch
    return torch.stack(sums).cpu()


@both_modes
@pytest.mark.parametrize("workers", [0, 4])
def test_every_batch_survives_a_slow_asynchronous_consumer(expected, workers, seed):
    with noise_loader(num_workers=workers, seed=seed, device="cuda") as loader:
        for _ in range(2):
            assert_same(slow_checksums(loader), expected)


def test_a_consumer_on_a_stream_of_its_own(expected):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(slow_checksums(noise_loader(num_workers=4, device="cuda")), expected)


def test_a_consumer_that_changes_its_stream(expected):
    streams, sums = itertools.cycle([torch.cuda.Stream(), torch.cuda.current_stream()]), []
    batches = iter(noise_loader(num_workers=4, device="cuda"))
    for stream in itertools.islice(streams, BATCHES):
        with torch.cuda.stream(stream):
            batch = next(batches)
            torch.cuda._sleep(_CYCLES)
            sums.append(checksum(batch))
            del batch
    torch.cuda.synchronize()
    assert_same(torch.stack(sums).cpu(), expected)


def test_slow_copies_keep_their_segments(expected, monkeypatch):
    start_copy = Cuda.start_copy

    def after_a_delay(self, pinned, out):
        assert pinned.is_pinned()
        torch.cuda._sleep(_CYCLES // 2)
        start_copy(self, pinned, out)

    monkeypatch.setattr(Cuda, "start_copy", after_a_delay)
    sums = list(map(checksum, noise_loader(num_workers=4, device="cuda")))
    assert_same(torch.stack(sums).cpu(), expected)


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda", "keep_on_cpu": [0]}])
def test_a_user_may_start_a_copy_and_drop_the_batch(expected, options):
    assert_same(slow_checksums(noise_loader(num_workers=4, **options)), expected)


def test_pin_memory_pins():
    assert all(t.is_pinned() for t in next(iter(noise_loader(num_workers=2, pin_memory=True))))


def test_large_columns_are_not_copied_on_the_host(monkeypatch):
    staged, pinned_copy = [], Cuda.pinned_copy

    def noting(self, tensor):
        staged.append(tensor.nbytes)
        return pinned_copy(self, tensor)

    monkeypatch.setattr(Cuda, "pinned_copy", noting)
    assert sum(1 for _ in noise_loader(num_workers=2, device="cuda")) == BATCHES
    assert set(staged) == {8 * 8}


def test_a_refusal_to_pin_warns_and_leaves_no_error_behind(monkeypatch):
    monkeypatch.setattr(Cuda, "_refused", False)
    cuda, memory = Cuda(torch.device("cuda")), np.zeros(1 << 20, np.uint8)
    unpin = cuda.pin(memory)
    with pytest.warns(RuntimeWarning, match="cannot pin"):
        assert cuda.pin(memory) is None  # It is registered already.
    unpin()
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_device_memory_is_bounded():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    slow_checksums(noise_loader(num_workers=4, prefetch_factor=30, device="cuda"))
    assert torch.cuda.memory_reserved() - before < 40 * (2 << 20)


def test_kept_lengths_pack_a_sequence():
    options = {"num_workers": 2, "device": "cuda", "keep_on_cpu": ["lengths"]}
    for batch in feedline.DataLoader(Items(40, text), 4, **options):
        assert pack_padded_sequence(batch["tokens"], batch["lengths"], True).data.is_cuda


def test_pictures_are_normalised_as_on_the_cpu(tmp_path):
    dataset = feedline.ImageFolder(folder_of(tmp_path, 32), training(128))
    on_gpu, on_cpu = (
        list(feedline.DataLoader(dataset, 8, num_workers=2, seed=0, device=device))
        for device in ("cuda", None)
    )
    assert on_gpu[0][0].is_cuda
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False, rtol=0, atol=0)


def note_cuda(samples):
    return default_collate(samples), torch.cuda.is_initialized()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_never_touch_cuda(method):
    options = {"num_workers": 1, "multiprocessing_context": method, "collate_fn": note_cuda}
    assert not any(touched for _, touched in feedline.DataLoader(range(4), device=0, **options))


def test_construction_leaves_cuda_uninitialised(tmp_path):
    source = """
        import feedline, torch
        feedline.DataLoader(range(4), device="cuda")
        print(torch.cuda.is_initialized())
    """
    assert run_script(tmp_path, source) == "False\n"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one(expected):
    sums = list(map(checksum, noise_loader(num_workers=2, device="cuda:1")))
    assert (sums[0].device.index, torch.cuda.current_device()) == (1, 0)
    assert_same(torch.stack(sums).cpu(), expected)
