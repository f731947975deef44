"""What 0.1.0 stored still opens, and its seeds still give its batches."""

import itertools
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.engine.support import seed_everything
from tests.releases import programs

RECORDED = json.loads((Path(__file__).parent / "0.1.0.json").read_text())
needs_torchvision = pytest.mark.skipif(not find_spec("torchvision"), reason="needs torchvision")
SEEDED = [
    pytest.param(name, marks=[needs_torchvision] * ("crops" in name or "image" in name))
    for name in RECORDED
    if name.startswith("seeded")
]


def assert_gives(loader, recorded):
    steps = list(itertools.islice(programs.steps(loader), len(recorded)))
    assert [step["epoch"] for step in steps] == [step["epoch"] for step in recorded]
    for step, expected in zip(steps, recorded, strict=True):
        assert step["batch"] == pytest.approx(expected["batch"], rel=1e-6)


@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_gives_the_same_order_and_draws(name, tmp_path):
    assert_gives(programs.build(name, tmp_path), RECORDED[name])
    if "stream" not in name:
        assert_gives(programs.build(name, tmp_path, num_workers=2), RECORDED[name])


@pytest.mark.parametrize("name", SEEDED)
def test_a_seeded_state_resumes(name, tmp_path):
    for done, step in enumerate(RECORDED[name], 1):
        loader = programs.build(name, tmp_path, seed=None)
        loader.load_state_dict(step["state"])
        assert_gives(loader, RECORDED[name][done:])


@pytest.mark.parametrize("name", [name for name in RECORDED if name.startswith("matching")])
def test_a_matching_state_finishes_its_epoch(name, tmp_path):
    seed_everything(99)
    loader = programs.build(name, tmp_path)
    loader.load_state_dict(RECORDED[name][1]["state"])
    # The noise on each index is below a tenth, and matching mode draws it anew.
    indices = [list(map(round, step["batch"])) for step in RECORDED[name][2:]]
    batches = [programs.numbers(batch) for batch in loader] if loader.epoch == 0 else []
    assert [list(map(round, batch)) for batch in batches] == indices
