"""Later versions of the frameworks, imitated by stand-in modules and edited copies."""

import inspect
import itertools
import sys
import types
import warnings
from pathlib import Path

import pytest
from torch.utils.data import DataLoader as TorchLoader

import feedline
from feedline.integrations import for_accelerate, for_fabric, for_lightning
from feedline.integrations.drivers import is_adapted
from feedline.integrations.patching import Patch, adapt_when_imported, require
from tests.integrations.support import library, python, rows

_numbers = itertools.count()


@pytest.fixture
def stand_in(monkeypatch):
    """Makes an imported module from source. A test may patch it, and no other test sees it."""

    def make(source, name=None, package=None):
        module = types.ModuleType(name or f"stand_in_{next(_numbers)}")
        module.__package__ = package
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        return module

    return make


def doubling(call, dataloader, size):
    return "adapted", dataloader, call(size=2 * size)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "parameters",
    [
        "dataloader, size=1",
        "size=1, dataloader=None",
        "dataloader, added=None, *more, size=1, **others",
    ],
)
def test_a_patch_fits_added_and_reordered_parameters(parameters, in_place, stand_in):
    module = stand_in(f"def build({parameters}): return size")
    imported, signature = module.build, inspect.signature(module.build)
    patch = Patch(module, "build", doubling, in_place)
    adapt_when_imported(module.__name__, lambda _: [patch], is_adapted)
    build, ours = imported if in_place else module.build, feedline.DataLoader(range(2))
    assert build(dataloader=ours) == ("adapted", ours, 2)
    assert build(size=3, dataloader=ours) == ("adapted", ours, 6)
    assert build(size=3, dataloader=TorchLoader(range(2))) == 3
    assert inspect.signature(build) == signature


def test_other_loaders_pass_through_a_signature_that_is_not_the_whole_truth(stand_in):
    module = stand_in("""
import functools
@functools.wraps(lambda dataloader, size: None)
def build(*arguments, **keywords): return arguments, keywords
""")
    adapt_when_imported(module.__name__, lambda _: [Patch(module, "build", doubling)], is_adapted)
    theirs = TorchLoader(range(2))
    with feedline.install():
        assert module.build(1, 2, 3, old_name=theirs) == ((1, 2, 3), {"old_name": theirs})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "no attribute 'last'"),
        ("def last(loader, size): pass", "last has no parameter 'dataloader'"),
        ("last = (lambda n: lambda dataloader, size: n)(1)", "last is not a plain function"),
    ],
)
def test_one_patch_that_does_not_fit_stops_all(source, cause, stand_in):
    module = stand_in(f"def first(dataloader, size): return size\n{source}")
    patches = [Patch(module, name, doubling, in_place=True) for name in ("first", "last")]
    with pytest.warns(UserWarning, match=cause) as caught:
        adapt_when_imported(module.__name__, lambda _: patches, is_adapted)
    assert len(caught) == 1
    assert module.first(feedline.DataLoader(range(2)), 3) == 3


def test_attributes_are_found_behind_other_peoples_patches():
    class Wrapper:
        def __init__(self):
            self.count = 0

        def step(self):
            self.count += 1

    Wrapper.__init__ = lambda self: None
    require(Wrapper, "count", "step")
    with pytest.raises(AttributeError, match="Wrapper has no attribute 'total'"):
        require(Wrapper, "count", "total")


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("skip_first_batches(dataloader, ", "skip_first_batches(dataloader, log=None, ", True),
        ("use_stateful_dataloader", "stateful", False),
        ("iteration", "passes", False),
        ("_fetch_batches", "_gather", False),
    ],
)
def test_a_later_accelerate_is_adapted_wholly_or_not_at_all(old, new, fits, stand_in):
    source = Path(library("accelerate.data_loader").__file__).read_text()
    assert old in source
    module = stand_in(source.replace(old, new), package="accelerate")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adapt_when_imported(module.__name__, for_accelerate.patches, for_accelerate.concerns_us)
    assert len(caught) == (not fits)
    for kind in (TorchLoader, feedline.DataLoader):
        prepared = module.prepare_data_loader(kind(range(6), 2))
        rest = module.skip_first_batches(prepared, num_batches=1)
        assert rows(rest) == [[2, 3], [4, 5]]
        assert {type(one.base_dataloader) for one in (prepared, rest)} == {
            kind if fits else TorchLoader
        }


@pytest.mark.parametrize(
    ("adapter", "name"),
    [
        (for_accelerate, "accelerate.data_loader"),
        (for_fabric, "lightning.fabric"),
        (for_lightning, "lightning.pytorch"),
    ],
)
def test_no_adapter_is_concerned_with_other_loaders(adapter, name):
    assert adapter.patches(library(name))
    others = [TorchLoader(range(2)), [1], None, int, types.SimpleNamespace(_combined_loader=None)]
    with feedline.install():
        assert not any(map(adapter.concerns_us, others))
    assert adapter.concerns_us(feedline.DataLoader(range(2)))


LATER_LIGHTNING = """
import inspect, warnings, torch, feedline
from lightning.pytorch.loops import evaluation_loop, fit_loop
from lightning.pytorch.trainer.connectors import data_connector as connector
from tests.integrations.lightning_runs import fit

stock = connector._DataConnector._prepare_dataloader
connector._DataConnector._prepare_dataloader = lambda self, {}: stock(self, dataloader, shuffle, {})
source = inspect.getsource(connector._process_dataloader)
exec(source.replace("(dataloader, shuffle=is_shuffled, mode=stage)", "({})"), vars(connector))
fit_loop._process_dataloader = evaluation_loop._process_dataloader = connector._process_dataloader

def run():
    return fit(lambda: torch.utils.data.DataLoader(range(8), 2, shuffle=True))

alone, save = run(), fit_loop._FitLoop.on_save_checkpoint
with warnings.catch_warnings(record=True) as caught:
    feedline.DataLoader(range(4)), feedline.DataLoader(range(4))
print(run() == alone, len(caught), fit_loop._FitLoop.on_save_checkpoint is not save)
"""


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            ("dataloader, shuffle, stage", "stage", "dataloader, is_shuffled, stage=stage"),
            "1 False",
        ),
        (("mode, new, dataloader, shuffle", "mode", "stage, 0, dataloader, is_shuffled"), "0 True"),
    ],
    ids=["renamed", "reordered"],
)
def test_a_later_lightning_runs_torchs_loader_as_without_us(change, expected, tmp_path):
    library("lightning")
    result = python("-c", LATER_LIGHTNING.format(*change), folder=tmp_path)
    assert result.stdout == f"True {expected}\n", result.stderr


@pytest.mark.parametrize("use", ["feedline.DataLoader(range(3))", "feedline.install()"])
def test_a_changed_framework_warns_once_and_only_if_feedline_is_used(use, tmp_path):
    for package in ("accelerate", "pytorch_lightning"):
        (tmp_path / package).mkdir()
        for name in ("__init__", "data_loader"):
            (tmp_path / package / f"{name}.py").touch()
    source = f"""
import sys, warnings, feedline
warnings.simplefilter("always")
warnings.showwarning = lambda message, *_: print(str(message).partition(" (")[0])
import accelerate.data_loader
print("unused")
{use}, {use}
print([name for name in sys.modules if "lightning" in name.partition(".")[0]])
import pytorch_lightning
"""
    result = python("-c", source, folder=tmp_path)
    misfit = "Feedline's adapter does not fit this version of"
    expected = ["unused", f"{misfit} accelerate.data_loader", "[]", f"{misfit} pytorch_lightning"]
    assert result.stdout.splitlines() == expected, result.stderr
