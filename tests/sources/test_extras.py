import importlib
import sys

import pytest


@pytest.mark.parametrize(("extra", "library"), [("hdf5", "h5py"), ("images", "simplejpeg")])
def test_a_missing_library_names_its_extra(monkeypatch, extra, library):
    package = f"feedline.sources.{extra}"
    ours = (package, "feedline.decoders")
    for name in [name for name in sys.modules if name.startswith(ours)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    try:
        with pytest.raises(ImportError, match=f'needs {library}: .* its "{extra}" extra'):
            importlib.import_module(package)
    finally:
        for name in [name for name in sys.modules if name.startswith(ours)]:
            del sys.modules[name]
