"""Views whose pixels are torchvision's bit for bit: of one picture, and of a batch of them."""

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from torchvision.transforms import functional

from feedline.decoders.pictures.picture import InPillow
from feedline.decoders.pictures.views import Padding, View


@functools.cache
def _padding_keeps_info(mode: str) -> bool:
    """It depends on the mode, and on Pillow's version."""
    image = Image.new("RGB", (2, 2))
    image.info["dpi"] = (1, 1)
    return bool(functional.pad(image, 1, padding_mode=mode).info)


class ExactView(View):
    """It leaves each resize to Pillow, at its place among the steps and from the full picture."""

    def resize(self, width: int, height: int, kernel: str) -> None:
        if (width, height) != self.size:
            image = self._without_info().resize((width, height), Image.Resampling[kernel.upper()])
            self._show(InPillow(image), False, False)

    def pad(self, left: int, top: int, right: int, bottom: int, padding: Padding) -> None:
        super().pad(left, top, right, bottom, padding)
        if not _padding_keeps_info(padding.mode):
            self._original = self._picture


def _resized(pixels: NDArray[np.uint8], width: int, height: int, kernel: str) -> NDArray[np.uint8]:
    return np.asarray(
        Image.fromarray(pixels).resize((width, height), Image.Resampling[kernel.upper()])
    )


class StackView:
    """Pictures of one size. A crop's corner and a flip's choice may be arrays, one for each."""

    def __init__(self, planes: NDArray[np.uint8]) -> None:
        #: As (pictures, channels, height, width), with any strides. It is never written to.
        self.planes = planes

    @property
    def size(self) -> tuple[int, int]:
        return self.planes.shape[3], self.planes.shape[2]

    def crop(self, left: Any, top: Any, width: int, height: int) -> None:
        if isinstance(left, int) and isinstance(top, int):
            self.planes = self.planes[..., top : top + height, left : left + width]
        else:
            crops = sliding_window_view(np.ascontiguousarray(self.planes), (height, width), (2, 3))
            self.planes = crops[np.arange(len(crops)), :, top, left]

    def flip(self, horizontal: bool, is_chosen: Any) -> None:
        self.planes = self.planes.copy()
        self.planes[is_chosen] = np.flip(self.planes[is_chosen], 3 if horizontal else 2)

    def pad(self, left: int, top: int, right: int, bottom: int, padding: Padding) -> None:
        if padding.mode != "constant":
            margins = (0, 0), (0, 0), (top, bottom), (left, right)
            self.planes = np.pad(self.planes, margins, padding.mode)
            return
        count, channels, height, width = self.planes.shape
        padded = np.empty((count, channels, top + height + bottom, left + width + right), np.uint8)
        padded[...] = np.array(padding.colour, np.uint8).reshape(-1, 1, 1)
        padded[..., top : top + height, left : left + width] = self.planes
        self.planes = padded

    def resize(self, width: int, height: int, kernel: str) -> None:
        """Pillow filters across, rounds, and filters down. Here each pass takes all the planes."""
        count, channels, old_height, old_width = self.planes.shape
        rows = self.planes.reshape(-1, old_width)
        rows = _resized(rows, width, len(rows), kernel)
        columns = rows.reshape(-1, old_height, width).swapaxes(0, 1).reshape(old_height, -1)
        columns = _resized(columns, columns.shape[1], height, kernel)
        self.planes = columns.reshape(height, count, channels, width).transpose(1, 2, 0, 3)
