"""A later torch that has renamed a private name. It is hidden only while Feedline is imported."""

import json

from feedline.system import torch_private
from tests.engine.support import run_script

SCRIPT = """
    import json, multiprocessing, pkgutil, sys, warnings
    import numpy as np, torch
    from torch.utils import data

    class Samples(data.Dataset):
        def __len__(self): return 24
        def __getitem__(self, index):
            return {"x": np.full((128, 128), index) + np.random.rand(), "name": str(index)}

    def epochs(kind, **options):
        torch.manual_seed(0), np.random.seed(0)
        loader = kind(Samples(), 4, True, **options)
        return [(b["x"].sum().item(), b["name"]) for _ in range(2) for b in loader]

    def without(name):
        module, attributes = name.split(":")
        *path, last = attributes.split(".")
        owner = pkgutil.resolve_name(f"{module}:{'.'.join(path)}")
        owner = next((base for base in getattr(owner, "__mro__", ()) if last in vars(base)), owner)
        value = vars(owner)[last]
        delattr(owner, last)
        import feedline
        setattr(owner, last, value)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            for options in ({}, {"num_workers": 2, "persistent_workers": True}):
                expected = epochs(data.DataLoader, **options)
                assert epochs(feedline.DataLoader, **options) == expected
                with feedline.install():
                    assert epochs(data.DataLoader, **options) == expected
            names = sum((names for _, names in epochs(feedline.DataLoader, num_workers="auto")), [])
            assert sorted(names[:24]) == sorted(names[24:]) and names[:24] != names[24:]
        try:
            seeded = len(epochs(feedline.DataLoader, seed=0))
        except RuntimeError as error:
            seeded = name in str(error) and "refused"
        print(json.dumps([sum(name in str(w.message) for w in caught), seeded]), flush=True)

    for name in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=without, args=(name,))
        process.start(), process.join()
        assert process.exitcode == 0, name
"""


def test_the_installed_torch_has_every_name():
    assert [name for name, (_, exists) in torch_private.looked_up.items() if not exists] == []


def test_a_lost_name_costs_a_shortcut_or_the_engine_and_never_a_batch(tmp_path):
    names = [name for name in torch_private.looked_up if not name.endswith(":")]
    results = map(json.loads, run_script(tmp_path, SCRIPT, *names).splitlines())
    assert dict(zip(names, results, strict=True)) == {
        name: [1, "refused"] if torch_private.looked_up[name][0] else [0, 12] for name in names
    }
