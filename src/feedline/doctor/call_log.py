"""Logs the library calls that are known to make samples slow."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from feedline.doctor import contents

#: Each kind of call, with a pattern for the files and source lines that show it in a profile.
KINDS = {
    "listing": r"\b([ir]?glob|listdir|scandir|iterdir|walk)\(",
    "hdf5 open": r"h5py._hl.files\.py",
    "hdf5 read": r"h5py._hl.dataset\.py",
    "decode": r"PIL.ImageFile\.py|\b(imread|imdecode|decode_(image|jpeg|png))\(",
}


class ChunkedRead(NamedTuple):
    """One read from a chunked HDF5 dataset."""

    name: str
    chunks: tuple[int, ...]
    rows: int
    bytes: int


class Call(NamedTuple):
    kind: str
    #: The number of the sample that made it.
    sample: int
    seconds: float
    #: A path, a `ChunkedRead` or a number of pixels.
    detail: Any


def _chunked_read(result: Any, dataset: Any, *_: Any) -> ChunkedRead | None:
    if not dataset.chunks:
        return None
    rows = max(1, getattr(result, "size", 1) // max(1, math.prod(dataset.shape[1:])))
    return ChunkedRead(dataset.name, dataset.chunks, rows, getattr(result, "nbytes", 0))


def _opened_path(result: None, file: Any, *arguments: Any) -> str | None:
    # h5py also makes a `File` around an open file's identifier.
    return None if arguments and hasattr(arguments[0], "valid") else str(file.filename)


class CallLog:
    """The calls that samples make. It patches the libraries for good, so use it only in a child."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        #: The sample that is being loaded, or None between samples.
        self.sample: int | None = None
        sys.addaudithook(self._audit)
        if h5py := sys.modules.get("h5py"):
            self._wrap(h5py.File, "__init__", "hdf5 open", _opened_path)
            self._wrap(h5py.Dataset, "__getitem__", "hdf5 read", _chunked_read)
        if pillow := sys.modules.get("PIL.ImageFile"):
            self._wrap(pillow.ImageFile, "load_prepare", "decode", lambda _, im: math.prod(im.size))
        for library in (sys.modules.get("cv2"), torch.ops.image):
            for name in ("imread", "imdecode", "decode_image", "decode_jpeg", "decode_png"):
                if hasattr(library, name):
                    self._wrap(library, name, "decode", lambda x, *_: contents.picture_pixels(x))

    def _note(self, kind: str, seconds: float, detail: Any) -> None:
        if self.sample is not None and detail is not None:
            self.calls.append(Call(kind, self.sample, seconds, detail))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # `glob`, `os.walk` and pathlib all come down to these. One call for a sample tells enough.
        if event in ("os.listdir", "os.scandir") and not any(
            call[:2] == ("listing", self.sample) for call in self.calls[-1:]
        ):
            self._note("listing", 0, str(arguments[0]))

    def _wrap(self, owner: Any, name: str, kind: str, detail: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def logged(*arguments: Any, **keywords: Any) -> Any:
            start = perf_counter()
            result = original(*arguments, **keywords)
            self._note(kind, perf_counter() - start, detail(result, *arguments))
            return result

        setattr(owner, name, logged)
