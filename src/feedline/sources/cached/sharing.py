"""One store for the ranks on a node, where they have made equal datasets."""

from __future__ import annotations

import hashlib
import os
import pickle
import types
from collections import Counter
from typing import Any

import numpy as np

from feedline.sources.cached.encoding import SamplePickler
from feedline.storage.stores import ByteStore, Store
from feedline.system.memmaps import reference_to
from feedline.system.notices import post_once


class _Describer(SamplePickler):
    """Writes a pickle that is equal for equal datasets, and is never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Store):
            return str, ("a cache",)
        if isinstance(value, np.ndarray) and (reference := reference_to(value)):
            return tuple, (list(reference),)
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            code = value.__code__
            return tuple, ([code.co_filename, code.co_firstlineno, value.__defaults__, cells],)
        return super().reducer_override(value)


def _digest(description: Any) -> str | None:
    digest = hashlib.sha256()
    sink: Any = types.SimpleNamespace(write=digest.update)
    try:
        _Describer(sink, 5).dump(description)
    except Exception:  # Whatever cannot be pickled cannot be compared.
        return None
    return digest.hexdigest()[:40]


_made: Counter[str] = Counter()


def first_store_on_node(dataset: Any, settings: Any, own: ByteStore) -> ByteStore | None:
    """The store of another rank with an equal dataset; or None, and later ranks will find `own`."""
    port = os.environ.get("MASTER_PORT")
    job = (os.environ.get("MASTER_ADDR"), port) if port else os.getppid()
    digest = _digest((job, os.getcwd(), settings, dataset))
    if digest is None:
        return None
    _made[digest] += 1  # A cache that each rank makes anew must not find the one before it.
    notice = post_once(f"{digest}-{_made[digest]}", pickle.dumps(own), own)
    return None if notice is None else pickle.loads(notice)
