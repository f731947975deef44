"""The header of an .npy file, in versions 1 to 3, as `numpy.lib.format` describes it."""

import ast
import functools
import math
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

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
    """What an .npy file says about its array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"]
    #: The header's own bytes, which the data follows.
    raw: bytes
    #: Of the header and the data together.
    file_bytes: int


def parse_header(start: Callable[[int], bytes], file_size: int, name: str) -> Header:
    """Raises `ValueError` unless the file holds all of an array that needs no unpickling.

    `start(n)` gives the file's first n bytes.
    """
    raw = start(_USUAL_READ_BYTES)
    if raw[:6] != _MAGIC or len(raw) < 10:
        cause = "is empty" if not raw else "does not begin as an .npy file does"
        if raw.startswith(b"PK"):
            cause = "is an .npz archive; save each of its arrays with `np.save`"
        raise ValueError(f"{name!r} {cause}")
    if raw[6] not in (1, 2, 3):
        raise ValueError(f"{name!r} has the unknown .npy version {raw[6]}.{raw[7]}")
    text_start = 10 if raw[6] == 1 else 12
    end = text_start + int.from_bytes(raw[8:text_start], "little")
    if end > file_size or end > _MOST_HEADER_BYTES:
        cause = "is truncated" if end > file_size else "has too long a header"
        raise ValueError(f"{name!r} {cause}: its header claims {end:,} bytes for itself")
    try:
        header = _parse(raw[:end] if end <= len(raw) else start(end), text_start)
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise ValueError(f"{name!r} has a corrupt .npy header: {error}") from None
    if header.dtype.hasobject:
        raise ValueError(
            f"{name!r} holds Python objects, and unpickling them could run any code. "
            "Save it as an array of numbers or strings."
        )
    if header.file_bytes > file_size:
        raise ValueError(
            f"{name!r} is truncated: its header claims {header.file_bytes - end:,} bytes of data "
            f"(shape {header.shape}, {header.dtype}), but it holds {file_size - end:,}"
        )
    return header


@functools.lru_cache(maxsize=2048)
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
    size = len(raw) + math.prod(shape) * dtype.itemsize
    return Header(shape, dtype, "F" if fortran_order and len(shape) > 1 else "C", raw, size)
