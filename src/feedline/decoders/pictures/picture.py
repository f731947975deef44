"""A picture whose size is known, and whose pixels may not be decoded yet."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: RGB in the shape (height, width, 3), or with a fourth channel that means nothing. Pillow keeps
#: four, so that those pass to and from it by a plain copy. For torchvision's datasets
#: there is grey too, with one channel.
Pixels = NDArray[np.uint8]
#: What Pillow's `Image.info` holds, which a user's transform may read.
Info = dict[Any, Any]
#: For each EXIF orientation: flip x, flip y, and then transpose.
ORIENTATIONS: dict[Any, tuple[bool, bool, bool]] = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}


def row_bytes(pixels: Pixels) -> bytes:
    rows = pixels.reshape(len(pixels), -1)
    if not rows[0].flags.c_contiguous:
        return rows.tobytes()
    # With a row as one item, a crop is copied row by row rather than byte by byte.
    return rows.view(f"V{rows.shape[1]}").tobytes()


def to_pillow(pixels: Pixels) -> Image.Image:
    height, width, channels = pixels.shape
    mode, layout = ("L", "L") if channels == 1 else ("RGB", "RGBX"[:channels])
    image = Image.new(mode, (width, height), None)
    data = pixels.data if pixels.flags.c_contiguous else row_bytes(pixels)
    image.frombytes(data, "raw", layout)
    return image


def from_pillow(image: Image.Image) -> Pixels:
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return np.frombuffer(rgb.tobytes("raw", "RGBX"), np.uint8).reshape(rgb.height, rgb.width, 4)


def pixels_of(image: Image.Image) -> Pixels:
    """As `from_pillow`, but grey stays grey."""
    if image.mode != "L":
        return from_pillow(image)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 1)


class Raster(NamedTuple):
    """Decoded pixels, which may be read-only, and how many of them span one of the original's."""

    pixels: Pixels
    zoom_x: float = 1
    zoom_y: float = 1


class Picture:
    """An RGB picture that decodes on demand. Its size is as stored, before its `orientation`."""

    width: int
    height: int
    #: The EXIF orientation that is still to be applied.
    orientation = 1

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def decode(self, shrink: float, bottom: float) -> Raster:
        """At least the rows above `bottom`, for a reader that will make them `shrink` x smaller."""
        raise NotImplementedError

    def info(self) -> Info:
        raise NotImplementedError


class Decoded(Picture):
    """Pixels in memory. `size` is the original's (width, height), if they are a smaller copy."""

    def __init__(
        self, pixels: Pixels, info: Callable[[], Info] = dict, size: tuple[int, int] | None = None
    ) -> None:
        rows, columns, _ = pixels.shape
        self.width, self.height = size or (columns, rows)
        self._raster = Raster(pixels, columns / self.width, rows / self.height)
        self._info = info

    def decode(self, shrink: float, bottom: float) -> Raster:
        return self._raster

    def info(self) -> Info:
        return self._info()


class InPillow(Picture):
    """An image of our own, which a transform that wants all of it can have as it is."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.width, self.height = image.size

    def decode(self, shrink: float, bottom: float) -> Raster:
        return Raster(pixels_of(self.image))

    def info(self) -> Info:
        return self.image.info


class UnreadableError(OSError):
    """A file does not hold a whole picture that we may decode."""


def unreadable(name: str, cause: object) -> UnreadableError:
    return UnreadableError(f"cannot read the picture {name!r}: {cause}")
