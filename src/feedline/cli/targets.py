"""Finds what `train.py:make_loader` or `package.module:name` refers to."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import operator
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from feedline.doctor import places
from feedline.doctor.errors import DiagnosisError


def _import_file(path: Path) -> ModuleType:
    """Under its own name, so that spawned workers can import its classes."""
    sys.path.insert(0, str(path.parent))
    taken = sys.modules.get(path.stem)
    if taken is not None and getattr(taken, "__file__", None) == str(path):
        return taken
    name = path.stem if taken is None else f"_feedline_target_{path.stem}"
    source = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=source)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    source.exec_module(module)
    return module


def find_target(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise DiagnosisError(
            f"{target} is not of the form train.py:make_loader. To run a whole script, write: "
            "feedline doctor -- train.py"
        )
    is_file = source.lower().endswith(".py") or os.sep in source
    if is_file and not os.path.isfile(source):
        raise DiagnosisError(f"there is no file {source}")
    sys.argv = [source]  # It may parse its arguments as it is imported.
    sys.path.insert(0, os.getcwd())
    try:
        path = Path(source).absolute()
        module = _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise DiagnosisError(f"importing {source} failed: {places.brief(error)}") from None
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise DiagnosisError(f"{source} has no {name}") from None
