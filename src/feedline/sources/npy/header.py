"""The header of an .npy file, in versions 1 to 3, as `numpy.lib.format` describes it."""

from __future__ import annotations

import ast
import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np

from feedline.sources.runs import Shape, c_strides
from feedline.system.files import read_parts

_MAGIC = b"\x93NUMPY"
_USUAL_READ_BYTES = 256
_MOST_HEADER_BYTES = 1 << 20
# What NumPy writes for a simple dtype. Matching it is 20 times faster than evaluating it.
_USUAL = re.compile(
    rb"\{'descr': '([<>|][biufcSU]\d+)', 'fortran_order': (False|True), "
    rb"'shape': \(((?:\d+, )*\d+,?|)\), \} *\n"
)
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=[,)])")


class Header(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    fortran_order: bool
    #: The header's own bytes, which the data follows.
    raw: bytes
    data_bytes: int

    @property
    def strides(self) -> Shape:
        if self.fortran_order:
            return c_strides(self.shape[::-1], self.dtype.itemsize)[::-1]
        return c_strides(self.shape, self.dtype.itemsize)


def read_header(fd: int, file_size: int, path: str) -> Header:
    """Raises `ValueError` unless the file holds all of an array that needs no unpickling."""
    raw = _read_start(fd, _USUAL_READ_BYTES)
    if raw[:6] != _MAGIC or len(raw) < 10:
        cause = "is empty" if not raw else "does not begin as an .npy file does"
        if raw.startswith(b"PK"):
            cause = "is an .npz archive; save each of its arrays with `np.save`"
        raise ValueError(f"{path!r} {cause}")
    if raw[6] not in (1, 2, 3):
        raise ValueError(f"{path!r} has the unknown .npy version {raw[6]}.{raw[7]}")
    text_start = 10 if raw[6] == 1 else 12
    end = text_start + int.from_bytes(raw[8:text_start], "little")
    if end > min(file_size, _MOST_HEADER_BYTES):
        cause = "is truncated" if end > file_size else "has too long a header"
        raise ValueError(f"{path!r} {cause}: its header claims {end:,} bytes for itself")
    try:
        header = _parse(raw[:end] if end <= len(raw) else _read_start(fd, end), text_start)
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise ValueError(f"{path!r} has a corrupt .npy header: {error}") from None
    if header.dtype.hasobject:
        raise ValueError(
            f"{path!r} holds Python objects, and unpickling them could run any code. "
            "Save it as an array of numbers or strings."
        )
    if end + header.data_bytes > file_size:
        raise ValueError(
            f"{path!r} is truncated: its header claims {header.data_bytes:,} bytes of data "
            f"(shape {header.shape}, {header.dtype}), but it holds {file_size - end:,}"
        )
    return header


def _read_start(fd: int, size: int) -> bytes:
    buffer = bytearray(size)
    return bytes(buffer[: read_parts(fd, (buffer,), 0)])


@functools.lru_cache(maxsize=1024)
def _parse(raw: bytes, text_start: int) -> Header:
    if usual := _USUAL.fullmatch(raw, text_start):
        dtype, fortran_order = np.dtype(usual[1].decode()), usual[2] == b"True"
        shape = tuple(map(int, usual[3].replace(b",", b" ").split()))
    else:
        text = raw[text_start:].decode("utf-8" if raw[6] == 3 else "latin-1")
        try:
            entries = ast.literal_eval(text)
        except SyntaxError:
            entries = ast.literal_eval(_PYTHON_2_LONG.sub("", text))
        dtype = np.lib.format.descr_to_dtype(entries["descr"])
        shape, fortran_order = entries["shape"], entries["fortran_order"]
        if type(shape) is not tuple or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError(f"the shape is {shape!r}")
        if type(fortran_order) is not bool or dtype.shape:
            raise ValueError(f"the order is {fortran_order!r} and the dtype {dtype}")
    fortran_order = fortran_order and len(shape) > 1
    return Header(shape, dtype, fortran_order, raw, math.prod(shape) * dtype.itemsize)
