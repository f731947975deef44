"""Pictures and masks that can be cropped, resized, flipped and padded, in place."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors

from feedline.decoders.pictures.picture import (
    ORIENTATIONS,
    Decoded,
    InPillow,
    Picture,
    Pixels,
    to_pillow,
)
from feedline.decoders.pictures.resampling import FILTER_REACH, resample

# Edges are rounded to this many parts of a pixel, so that sums of them are exact.
_SUBPIXELS = 4096


class Padding(NamedTuple):
    """What new pixels hold: a mode of `np.pad`, and for "constant" the values."""

    mode: Any = "constant"
    colour: int | tuple[int, ...] = 0
    #: None if the fill is a colour, which is no value for a mask.
    mask_value: int | None = 0

    @property
    def is_mirror(self) -> bool:
        return self.mode in ("reflect", "symmetric")


def _padded(array: NDArray[Any], margins: list[tuple[int, ...]], mode: Any, fill: Any) -> Any:
    if mode != "constant":
        return np.pad(array, margins + [(0, 0)] * (array.ndim - 2), mode)
    (top, bottom), (left, right) = margins
    height, width, *channels = array.shape
    result = np.empty((top + height + bottom, left + width + right, *channels), array.dtype)
    result[...] = fill
    result[top : top + height, left : left + width] = array
    return result


class _Axis:
    """Which stretch of the picture the `length` pixels along one axis show."""

    __slots__ = ("first", "flipped", "last", "length", "start", "step")

    def __init__(self, length: int, flipped: bool) -> None:
        self.length = length
        self.flipped = flipped
        self.start: float = 0
        self.step: float = 1
        # The filter sees nothing outside of what was left when the resize came.
        self.first: float = 0
        self.last: float = length

    def crop(self, offset: int, length: int) -> None:
        self.start += (self.length - offset - length if self.flipped else offset) * self.step
        self.length = length

    def resize(self, length: int) -> None:
        self.first, self.last = self.start, self.start + self.length
        self.step = self.length / length
        self.length = length

    def end(self, reach: float = 0) -> float:
        return min(self.start + self.length * self.step + reach * max(self.step, 1), self.last)

    def window(self, zoom: float, reach: float) -> tuple[slice, float, float]:
        """The decoded pixels that the filter reads, and the stretch's edges among them."""
        first = max(self.start - reach * max(self.step, 1), self.first)
        first, start, end, last = (
            round(edge * zoom * _SUBPIXELS) / _SUBPIXELS
            for edge in (first, self.start, self.end(), self.end(reach))
        )
        first = math.floor(first)
        return slice(first, math.ceil(last)), start - first, end - first


class View:
    """A picture with crops, flips and at most one resize pending, which are then done at once."""

    def __init__(self, picture: Picture) -> None:
        self._original = picture
        flip_x, flip_y, self._transposed = ORIENTATIONS[picture.orientation]
        self._show(picture, flip_x, flip_y)

    def _show(self, picture: Picture, flip_x: bool, flip_y: bool) -> None:
        self._picture = picture
        self._kernel: str | None = None
        self._x, self._y = _Axis(picture.width, flip_x), _Axis(picture.height, flip_y)
        self._across, self._down = (self._y, self._x) if self._transposed else (self._x, self._y)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self._across.length, self._down.length

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        self._across.crop(left, width)
        self._down.crop(top, height)

    def flip(self, horizontal: bool, is_chosen: bool) -> None:
        (self._across if horizontal else self._down).flipped ^= is_chosen

    def resize(self, width: int, height: int, kernel: str) -> None:
        if (width, height) == self.size:
            return
        if self._kernel:  # Two resizes blur more than one, which may be their purpose.
            self._show(Decoded(self._render()), self._x.flipped, self._y.flipped)
        self._kernel = kernel
        self._across.resize(width)
        self._down.resize(height)

    def pad(self, left: int, top: int, right: int, bottom: int, padding: Padding) -> None:
        margins = {self._across: (left, right), self._down: (top, bottom)}
        stored = [margins[axis][:: -1 if axis.flipped else 1] for axis in (self._y, self._x)]
        pixels = self._render()
        colour = padding.colour
        fill = colour if isinstance(colour, int) else (*colour, 0)[: pixels.shape[2]]
        pixels = _padded(pixels, stored, padding.mode, fill)
        self._show(Decoded(pixels), self._x.flipped, self._y.flipped)

    def _render(self) -> Pixels:
        """The pixels, neither flipped nor transposed."""
        x, y = self._x, self._y
        # A smaller copy needs a resize even for a crop that happens to have the output's size.
        kernel = self._kernel or "bilinear"
        reach = FILTER_REACH[kernel] if self._kernel else 0
        pixels, zoom_x, zoom_y = self._picture.decode(min(x.step, y.step), y.end(reach))
        if self._kernel is None and zoom_x == zoom_y == 1:
            left, top = int(x.start), int(y.start)
            return pixels[top : top + y.length, left : left + x.length]
        columns, left_edge, right_edge = x.window(zoom_x, reach)
        rows, top_edge, bottom_edge = y.window(zoom_y, reach)
        box = (left_edge, top_edge, right_edge, bottom_edge)
        return resample(pixels[rows, columns], box, x.length, y.length, kernel)

    def planes(self) -> NDArray[np.uint8]:
        """As (channels, height, width), with any strides. It may be read-only, or a cache's."""
        pixels = self._render()[:: -1 if self._y.flipped else 1, :: -1 if self._x.flipped else 1]
        return pixels.transpose((2, 1, 0) if self._transposed else (2, 0, 1))[:3]

    def to_pillow(self) -> Image.Image:
        image = self._without_info()
        image.info = self._original.info()
        return image

    def _without_info(self) -> Image.Image:
        picture = self._picture
        if isinstance(picture, InPillow) and not self._kernel and picture.image.size == self.size:
            image = picture.image
        else:
            image = to_pillow(self._render())
        # Pillow turns pixels around ten times as fast as NumPy.
        if self._x.flipped:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self._y.flipped:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        if self._transposed:
            image = image.transpose(Image.Transpose.TRANSPOSE)
        return image


def _nearest(length: int, new_length: int) -> NDArray[np.intp]:
    # In float32, as torch's "nearest" computes them.
    places = np.arange(new_length, dtype=np.float32) * (np.float32(length) / np.float32(new_length))
    return np.minimum(places.astype(np.intp), length - 1)


class MaskView:
    """Like `View`, for numbers that must never be blended. It gives what v2 gives a `Mask`."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values

    @property
    def size(self) -> tuple[int, int]:
        return self._values.shape[1], self._values.shape[0]

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        self._values = self._values[top : top + height, left : left + width]

    def flip(self, horizontal: bool, is_chosen: bool) -> None:
        if is_chosen:
            self._values = self._values[:, ::-1] if horizontal else self._values[::-1]

    def resize(self, width: int, height: int, kernel: str) -> None:
        old_width, old_height = self.size
        rows = self._values[_nearest(old_height, height)]
        self._values = rows.take(_nearest(old_width, width), axis=1)

    def pad(self, left: int, top: int, right: int, bottom: int, padding: Padding) -> None:
        margins: list[tuple[int, ...]] = [(top, bottom), (left, right)]
        self._values = _padded(self._values, margins, padding.mode, padding.mask_value)

    def to_mask(self) -> Any:
        values = self._values if self._values.ndim == 2 else self._values.transpose(2, 0, 1)
        return torch.from_numpy(values.copy()).as_subclass(tv_tensors.Mask)
