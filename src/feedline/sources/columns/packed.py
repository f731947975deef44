"""Fields packed as in netCDF: a stored count stands for `count * scale_factor + add_offset`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.columns.column import Blocks, Column, native
from feedline.sources.columns.runs import Shape

_FACTORS = ("scale_factor", "add_offset")
_LIMITS = ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")
ATTRIBUTES = frozenset((*_FACTORS, *_LIMITS, "_Unsigned"))
# What netCDF takes for missing where a field has no `_FillValue`. Bytes have no such value.
_DEFAULT_FILLS = {
    "i2": -(2**15 - 1),
    "i4": -(2**31 - 1),
    "i8": -(2**63 - 2),
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


class Counts(NamedTuple):
    """What a file's counts are, which of them stand for no value, and what the others become."""

    dtype: np.dtype[Any]
    missing: tuple[Any, ...]
    least: tuple[Any, ...]
    greatest: tuple[Any, ...]
    #: The dtypes after the scaling and after the offset, which decide the rounding.
    scaled: np.dtype[Any]
    unpacked: np.dtype[Any]


class Packing(NamedTuple):
    """How one file packs a field."""

    scale: Any
    offset: Any
    counts: Counts


def _is_unsigned(attributes: Mapping[str, Any], stored: np.dtype[Any]) -> bool:
    says = np.ravel(attributes.get("_Unsigned", "")).astype(str).tolist()
    return stored.kind == "i" and says in (["true"], ["True"])


def is_packed(attributes: Mapping[str, Any], stored: np.dtype[Any]) -> bool:
    """Whether a field with these attributes and this dtype holds counts, and not its values."""
    if stored.kind not in "iuf" or not attributes:
        return False
    return any(name in attributes for name in _FACTORS) or _is_unsigned(attributes, stored)


def packing_of(attributes: Mapping[str, Any], stored: np.dtype[Any], field: str) -> Packing:
    """What netCDF4 makes of these attributes. `field` names the field and its file."""
    stored = native(stored)
    dtype = np.dtype(f"u{stored.itemsize}") if _is_unsigned(attributes, stored) else stored
    given = {name: np.ravel(attributes[name]) for name in _FACTORS if name in attributes}
    for name, value in given.items():
        if value.size != 1 or value.dtype.kind not in "iuf":
            raise ValueError(
                f"cannot unpack {field}: its {name} is {value.tolist()}, and not one number. "
                "Pass unpack=False for the stored numbers."
            )

    def counts_in(attribute: Any) -> tuple[Any, ...]:
        """None of them, unless the field can hold them all. A NaN stays one by itself."""
        values = np.ravel(attribute)
        if values.dtype.kind not in "iuf":
            return ()
        with np.errstate(all="ignore"):
            held = values.astype(stored)
        return tuple(held.view(dtype)) if np.array_equal(held, values, equal_nan=True) else ()

    fill, missing, bounds, least, greatest = (
        counts_in(attributes.get(name, ())) for name in _LIMITS
    )
    if len(bounds) == 2:
        least, greatest = bounds[:1], bounds[1:]
    scale, offset = (
        given[name][0] if name in given else dtype.type(neutral)
        for name, neutral in zip(_FACTORS, (1, 0), strict=True)
    )
    scaled = np.result_type(dtype, scale.dtype)
    unpacked = np.result_type(scaled, offset.dtype)
    if (scale, offset) == (1, 0):
        scaled = unpacked = scale.dtype if len(given) == 2 else dtype
    if unpacked.kind != "f":
        if (scale, offset) == (1, 0) and not (fill or missing or least or greatest):
            return Packing(scale, offset, Counts(dtype, (), (), (), dtype, dtype))
        # Integers could overflow, and have no NaN.
        scaled = unpacked = np.result_type(unpacked, dtype, np.float32)
    missing += fill or counts_in(_DEFAULT_FILLS.get(stored.str[1:], ()))
    return Packing(scale, offset, Counts(dtype, missing, least, greatest, scaled, unpacked))


class UnpackedColumn(Column):
    """The values of a column of counts, with NaN for missing ones. Its files have one `Counts`."""

    def __init__(self, column: Column, packings: Sequence[Packing]) -> None:
        self._column, self._counts = column, packings[0].counts
        super().__init__(column.name, column.length, column.shape, self._counts.unpacked)
        self._scales = np.array([packing.scale for packing in packings], self._counts.scaled)
        self._offsets = np.array([packing.offset for packing in packings], self.dtype)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        stored = np.empty(out.shape, self._column.dtype)
        self._column.read_boxes(corners, size, stored)
        values = out.reshape(len(out), -1)
        counts = stored.reshape(values.shape).view(self._counts.dtype)
        file_numbers = self.file_ends().searchsorted(corners[:, :1], "right")
        np.multiply(counts, self._scales[file_numbers], values, dtype=self._counts.scaled)
        values += self._offsets[file_numbers]
        for limits, is_missing in (
            (self._counts.missing, np.equal),
            (self._counts.least, np.less),
            (self._counts.greatest, np.greater),
        ):
            for limit in limits:
                values[is_missing(counts, limit)] = np.nan

    def prefetch_boxes(self, corners: Indices, size: Shape) -> None:
        self._column.prefetch_boxes(corners, size)

    def file_ends(self) -> Indices:
        return self._column.file_ends()

    def blocks(self) -> Blocks | None:
        return self._column.blocks()
