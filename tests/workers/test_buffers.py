"""Arrays and tensors keep their values and layout on every way that pickles them."""

import numpy as np
import pytest
import torch

import feedline
from tests.engine.support import Items, assert_same

CUBE = np.arange(24 * 1024).reshape(24, 32, 32)
VALUES = {
    "transposed": CUBE.transpose(1, 2, 0),
    "with gaps": CUBE[::-2, :, 1::3],
    "read-only": np.frombuffer(CUBE.tobytes(), CUBE.dtype),
    "broadcast": np.broadcast_to(np.arange(3), (5, 3)),
    "big-endian": CUBE.astype(">f4")[::2],
    "empty": np.zeros((0, 3))[:, ::2],
    "scalar": np.broadcast_to(np.float16(2), ()),
    "dates": CUBE.astype("datetime64[s]")[::2],
    "channels last": torch.from_numpy(CUBE).permute(2, 0, 1),
    "bfloat16": torch.from_numpy(CUBE).bfloat16()[::2],
    "empty tensor": torch.zeros(3, 0),
    "expanded": torch.tensor(True).expand(4, 4),
}


@pytest.mark.parametrize("way", ["fork", "forkserver", "cached"])
def test_values_arrive_unchanged_and_writable(way):
    dataset = Items(1, [VALUES].__getitem__)
    if way == "cached":
        cached = feedline.Cached(dataset, limit="8MB")
        _, arrived = cached[0], cached[0]
    else:
        options = {"num_workers": 1, "multiprocessing_context": way, "collate_fn": dict}
        with feedline.DataLoader(dataset, None, **options) as loader:
            (arrived,) = loader
    assert_same(arrived, VALUES)
    assert arrived["channels last"].stride() == VALUES["channels last"].stride()
    assert all(value.flags.writeable for value in arrived.values() if type(value) is np.ndarray)
