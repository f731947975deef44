"""Notes the library calls that are known to make samples slow.

It patches those libraries for good, so it is for a lab's process only.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch

from feedline.doctor import contents, places

Kind = Literal["listing", "hdf5 open", "hdf5 read", "decode"]


class ChunkedRead(NamedTuple):
    name: str
    chunks: tuple[int, ...]
    rows: int
    bytes: int


class Call(NamedTuple):
    kind: Kind
    #: The number of the sample that made it.
    sample: int
    place: places.Place | None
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


def _pixels(result: Any, *_: Any) -> int:
    return contents.picture_pixels(result)


class Watchers:
    def __init__(self, outermost: str) -> None:
        """Frames outside the file `outermost` are not the dataset's."""
        self._outermost = outermost
        self.calls: list[Call] = []
        #: The sample that is being loaded, or None between samples.
        self.sample: int | None = None
        sys.addaudithook(self._audit)
        if h5py := sys.modules.get("h5py"):
            self._wrap(h5py.File, "__init__", "hdf5 open", _opened_path)
            self._wrap(h5py.Dataset, "__getitem__", "hdf5 read", _chunked_read)
        if pillow := sys.modules.get("PIL.ImageFile"):
            self._wrap(pillow.ImageFile, "load_prepare", "decode", lambda _, im: math.prod(im.size))
        if opencv := sys.modules.get("cv2"):
            for name in ("imread", "imdecode"):
                self._wrap(opencv, name, "decode", _pixels)
        for name in ("decode_image", "decode_jpeg", "decode_png"):
            if hasattr(torch.ops.image, name):
                self._wrap(torch.ops.image, name, "decode", _pixels)

    def _note(self, kind: Kind, seconds: float, detail: Any) -> None:
        if self.sample is not None and detail is not None:
            place = places.calling_place(inspect.currentframe(), self._outermost)
            self.calls.append(Call(kind, self.sample, place, seconds, detail))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # `glob`, `os.walk` and pathlib all come down to these. One call for a sample tells enough.
        if event in ("os.listdir", "os.scandir") and not any(
            call[:2] == ("listing", self.sample) for call in self.calls[-1:]
        ):
            self._note("listing", 0, str(arguments[0]))

    def _wrap(self, owner: Any, name: str, kind: Kind, detail: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            start = perf_counter()
            result = original(*arguments, **keywords)
            self._note(kind, perf_counter() - start, detail(result, *arguments))
            return result

        setattr(owner, name, watched)
