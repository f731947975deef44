"""CUDA's rules for generators, allocators, forks, graphs and NCCL, on a real GPU."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils import data

import feedline
from tests.devices.test_gpu import leave_the_devices_empty  # noqa: F401
from tests.engine.support import Items, assert_same, flat, run_epochs, run_script

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")


def shuffled_on_the_device(kind, **options):
    generator = torch.Generator("cuda").manual_seed(1)
    dataset = Items(50, lambda index: (index, torch.ones(2)))
    return kind(dataset, 4, shuffle=True, generator=generator, **options)


def test_a_generator_and_a_default_device_give_torchs_batches():
    with torch.device("cuda"):
        ours, theirs = (
            run_epochs(shuffled_on_the_device(kind))
            for kind in (feedline.DataLoader, data.DataLoader)
        )
    assert ours[0][0][0].is_cuda
    assert_same(ours, theirs)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_run_with_such_a_generator_resumes(seed):
    with torch.device("cuda"):
        first, second = (shuffled_on_the_device(feedline.DataLoader, seed=seed) for _ in range(2))
        list(first)
        batches = iter(first)
        for _ in range(3):
            next(batches)
        second.load_state_dict(first.state_dict())
        assert_same(run_epochs(second), [list(batches), list(first)])


@pytest.mark.parametrize("seed", [None, 0])
def test_forked_workers_load_beside_an_unused_generator(seed):
    dataset = Items(16, lambda index: index + int(torch.rand(())))
    dataset.generator = torch.Generator("cuda")
    torch.rand(1, device="cuda", generator=dataset.generator)
    assert flat(feedline.DataLoader(dataset, 4, num_workers=2, seed=seed)) == list(range(16))


def test_auto_reads_rows_where_they_are():
    rows = torch.arange(20_000, device="cuda")
    loader = feedline.DataLoader(data.TensorDataset(rows), 8, num_workers="auto")
    seen = []
    for (batch,) in loader:
        torch.cuda._sleep(1_000_000)  # Reading waits for this, and so looks slow.
        seen.append(batch)
    assert torch.equal(torch.cat(seen), rows) and not loader.stats.workers


PLAIN_ALLOCATOR = """
    #include <cuda_runtime.h>
    #include <map>
    #include <vector>
    static std::map<std::pair<cudaStream_t, size_t>, std::vector<void*>> unused;
    extern "C" void* take(size_t size, int device, cudaStream_t stream) {
        auto& blocks = unused[{stream, size}];
        void* block = nullptr;
        if (blocks.empty()) cudaMalloc(&block, size);
        else block = blocks.back(), blocks.pop_back();
        return block;
    }
    extern "C" void give_back(void* block, size_t size, int device, cudaStream_t stream) {
        unused[{stream, size}].push_back(block);
    }
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_allocator_without_statistics_or_record_stream(tmp_path):
    (tmp_path / "plain.cc").write_text(PLAIN_ALLOCATOR)
    command = ["nvcc", "-shared", "-Xcompiler", "-fPIC", "plain.cc", "-o", "plain.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    source = """
        import torch
        plain = torch.cuda.memory.CUDAPluggableAllocator("./plain.so", "take", "give_back")
        torch.cuda.memory.change_current_allocator(plain)
        from tests.devices.test_gpu import checksum, noise_loader, slow_checksums
        expected = torch.stack(list(map(checksum, noise_loader())))
        for workers in (0, 4):
            loader = noise_loader(num_workers=workers, device="cuda")
            print(torch.equal(slow_checksums(loader), expected))
    """
    assert run_script(tmp_path, source).split() == ["True", "True"]


def test_a_forked_child_may_drop_all_that_its_parent_had(tmp_path):
    source = """
        import gc, mmap, os, torch
        from tests.devices.test_gpu import checksum, noise_loader
        loader = noise_loader(num_workers=2, device="cuda")
        batches = iter(loader)
        sums = [checksum(next(batches)) for _ in range(20)]
        if not (pid := os.fork()):
            own = [mmap.mmap(-1, 1 << 20) for _ in range(100)]
            loader.stats, loader.close()
            del loader, batches
            gc.collect()
            os._exit(sum(memory[0] for memory in own))
        print(os.waitpid(pid, 0)[1])
        sums += map(checksum, batches)
        print(torch.equal(torch.stack(sums).cpu(), torch.stack([*map(checksum, noise_loader())])))
    """
    assert run_script(tmp_path, source).split() == ["0", "True"]


@pytest.mark.parametrize("options", ["", "device='cuda'", "pin_memory=True"])
def test_a_loader_in_a_thread_leaves_a_capture_intact(tmp_path, options):
    source = f"""
        import concurrent.futures, time, torch
        from tests.devices.test_gpu import noise_loader
        total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
        batches = iter(noise_loader(num_workers=2, {options}))
        def drain():
            return sum(time.sleep(0.005) or 1 for _ in batches)
        with concurrent.futures.ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
            total += 1
            print(thread.submit(drain).result())
        graph.replay()
        print(total.item())
    """
    assert run_script(tmp_path, source).split() == ["200", "1.0"]


def test_ranks_agree_under_nccl_without_set_device(tmp_path):
    source = """
        import os, feedline, torch
        torch.distributed.init_process_group("nccl")
        rank = torch.distributed.get_rank()
        torch.manual_seed(rank)
        loader = feedline.DataLoader(range(40), 4, shuffle=True, shard=True)
        os.write(1, "".join(f"{index} " for batch in loader for index in batch).encode())
        assert not torch.cuda.is_initialized()
    """
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    output = run_script(tmp_path, source, prefix=[*launch, "--master-addr=127.0.0.1"])
    assert sorted(map(int, output.split())) == list(range(40))
