"""Tensors inside the frameworks' own objects travel through the arena."""

import sys
from pathlib import Path

import pytest
import torch

import feedline
from tests.integrations.support import library, plain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def large():
    return torch.rand(256, 256)


def batch_encoding():
    kind = library("transformers").BatchEncoding
    return large(), lambda rows: kind({"x": torch.stack(rows)}), lambda batch: batch["x"]


def detection():
    boxes = library("torchvision.tv_tensors").BoundingBoxes
    target = {"boxes": boxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(8, 8)), "masks": large()}
    return target, list, lambda batch: batch[1]["masks"]


def graphs():
    data = library("torch_geometric").data
    graph = data.Data(large(), torch.randint(256, (2, 50)))
    return graph, data.Batch.from_data_list, lambda batch: batch.x


def meta_tensor():
    data = library("monai").data
    volume = {"image": data.MetaTensor(large(), meta={"name": "é"})}
    return volume, data.list_data_collate, lambda batch: batch["image"]


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line
    return None


@pytest.mark.parametrize("case", [batch_encoding, detection, graphs, meta_tensor])
def test_a_batch_needs_no_dev_shm(case, monkeypatch):
    sample, collate, field = case()
    expected = plain(collate([sample, sample]))

    def full(size):
        raise RuntimeError("/dev/shm is full")

    monkeypatch.setattr(torch.UntypedStorage, "_new_using_fd_cpu", full)
    options = {"collate_fn": collate, "num_workers": 1, "multiprocessing_context": "fork"}
    kept = []
    for batch in feedline.DataLoader([sample] * 8, 2, **options):
        assert "/memfd:" in file_behind(field(batch))
        kept.append(batch)
    assert [plain(batch) == expected for batch in kept] == [True] * 4
