"""Sends a dataset to workers that did not inherit it: pickled once, its arrays held once."""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import itertools
import pickle
import random
import socket
import sys
import types
from collections.abc import Sequence
from multiprocessing import process
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from feedline.system.objects import is_multiprocessing_object, members
from feedline.system.segment import Address, Segment, create_segment, open_segment
from feedline.transport import buffers, classes
from feedline.transport.reopening import reduce_open_file

_SHARED_BUFFER_BYTES = 256
_ALIGNMENT = 64


@functools.cache
def _names_defined_on_import(script: str) -> frozenset[str]:
    """What a spawned worker gets by importing the main script, whose guard it skips."""
    return frozenset(
        node.name
        for statement in ast.parse(Path(script).read_bytes()).body
        if not (isinstance(statement, ast.If) and "__name__" in ast.dump(statement.test))
        for node in ast.walk(statement)
        if isinstance(node, (ast.ClassDef, ast.FunctionDef))
    )


def _worker_can_import(definition: Any) -> bool:
    if not classes.is_importable(definition):
        return False
    if definition.__module__ not in ("__main__", "__mp_main__"):
        return True
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    # `multiprocessing` imports neither a package's __main__.py nor a notebook.
    if script.suffix != ".py" or script.stem == "__main__" or not script.is_file():
        return False
    return definition.__qualname__.partition(".")[0] in _names_defined_on_import(str(script))


def _must_be_inherited(value: Any) -> bool:
    """Whether `multiprocessing` can hand the object over only as it starts a process."""
    if isinstance(value, torch.Tensor):
        return not value.is_cpu and not value.is_meta
    if isinstance(value, torch.UntypedStorage):
        return value.is_shared()
    inherited = is_multiprocessing_object(value) or isinstance(value, socket.socket)
    return inherited and not isinstance(value, process.BaseProcess)


def _global_generators() -> tuple[Any, ...]:
    of_python = random.random.__self__  # type: ignore[attr-defined]
    return of_python, np.random.mtrand._rand, torch.default_generator


def _global_generator(number: int) -> Any:
    return _global_generators()[number]


def _inherited(number: int) -> Any:
    return _handles[number]


_handles: list[Any] = []  # A worker's, while it unpickles.


class DatasetPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends code by value only where a worker cannot import it."""

    can_import = staticmethod(_worker_can_import)
    #: What to pass instead, if the dataset cannot be made fit to send.
    last_resort = 'multiprocessing_context="fork" or num_workers=0'

    def __init__(self, file: io.BytesIO, pieces: list[memoryview]) -> None:
        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if data.nbytes >= _SHARED_BUFFER_BYTES:
                pieces.append(data)
            return data.nbytes < _SHARED_BUFFER_BYTES

        super().__init__(file, 5, set_aside)
        self.handles: list[Any] = []
        self.classes: list[type] = []
        self._hdf5_files: dict[Any, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, types.FunctionType)):
            if self.can_import(value):
                return NotImplemented
            if isinstance(value, type) and value.__module__ != "builtins":
                self.classes.append(value)
            return super().reducer_override(value)
        for number, generator in enumerate(_global_generators()):
            if value is generator:  # `from random import uniform` must draw from the worker's.
                return _global_generator, (number,)
        if _must_be_inherited(value):
            self.handles.append(value)
            return _inherited, (len(self.handles) - 1,)
        if isinstance(value, buffers.STORAGES):
            return buffers.reduce_storage(value)
        reduction = reduce_open_file(value, self._hdf5_files)
        if reduction is NotImplemented and type(value) is np.ndarray and not value.flags.forc:
            return buffers.reduce_array(value)  # Or each worker would get its own copy.
        return reduction


def serialise(
    value: Any, kind: type[DatasetPickler] = DatasetPickler
) -> tuple[list[memoryview], list[Any]]:
    """The pickle followed by its buffers, and the objects that can only be inherited."""
    file = io.BytesIO()
    pieces: list[memoryview] = []
    pickler = kind(file, pieces)
    try:
        pickler.dump(value)
        pickler.dump([(local, id(local)) for local in pickler.classes])
    except Exception as error:
        raise pickle.PicklingError(_explain(value, error, kind)) from error
    return [file.getbuffer(), *pieces], pickler.handles


def deserialise(pieces: Sequence[Any], handles: list[Any]) -> Any:
    _handles[:] = handles
    unpickler = pickle.Unpickler(io.BytesIO(pieces[0]), buffers=pieces[1:])
    value = unpickler.load()
    classes.trainer_ids.update(unpickler.load())
    return value


class Shipment(NamedTuple):
    """Where any number of workers find a pickle and its buffers."""

    segment: Address
    #: The end of the pickle, then that of each buffer. Each starts at the next aligned offset.
    ends: list[int]


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def store(
    value: Any, kind: type[DatasetPickler] = DatasetPickler
) -> tuple[Segment, Shipment, list[Any]]:
    """A new segment with the value as it is now, and the objects that can only be inherited."""
    pieces, handles = serialise(value, kind)
    ends = list(
        itertools.accumulate(pieces, lambda end, piece: _aligned(end) + piece.nbytes, initial=0)
    )
    segment = create_segment(ends[-1], capacity=ends[-1])
    for piece, end in zip(pieces, ends[1:], strict=True):
        segment.write(piece, end - piece.nbytes)
    return segment, Shipment(segment.address, ends[1:]), handles


def load(shipment: Shipment, handles: list[Any]) -> Any:
    """The value, whose arrays are copy-on-write views of the segment."""
    with contextlib.closing(open_segment(shipment.segment)) as segment:
        memory = segment.map(shipment.ends[-1], private=True).data
    spans = itertools.pairwise([0, *shipment.ends])
    return deserialise([memory[_aligned(start) : end] for start, end in spans], handles)


def _explain(value: Any, error: Exception, kind: type[DatasetPickler]) -> str:
    """Follow the members that cannot be pickled, down to the one at fault."""

    def fails(member: Any) -> bool:
        try:
            kind(io.BytesIO(), []).dump(member)
        except Exception:
            return True
        return False

    seen = {id(value)}

    def culprit(value: Any, path: str) -> tuple[Any, str] | None:
        """None if the value fails only through a reference back to one that holds it."""
        inner = () if is_multiprocessing_object(value) else members(value)
        is_item, has_failing_member = isinstance(value, (dict, list, tuple)), False
        for label, member in inner:
            if fails(member):
                has_failing_member = True
                if id(member) not in seen:
                    seen.add(id(member))
                    if found := culprit(
                        member, path + (f"[{label!r}]" if is_item else f".{label}")
                    ):
                        return found
        return None if has_failing_member else (value, path)

    value, path = culprit(value, "") or (value, "the dataset")
    return (
        f"cannot send {path.lstrip('.')} (a {type(value).__module__}.{type(value).__qualname__}) "
        f"to the workers: {error}. Create it on first use in __getitem__ or in worker_init_fn, "
        f"leave it out in __getstate__, or pass {kind.last_resort}."
    )
