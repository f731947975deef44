"""From a path to a picture or a mask. A file's content tells its format, never its name."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from feedline.sources.images import png
from feedline.sources.images.intact import IntactFiles
from feedline.sources.images.jpeg import Jpeg
from feedline.sources.images.picture import Decoded, InPillow, Picture, UnreadableError, unreadable

T = TypeVar("T")

#: Admits a 200-megapixel phone's photographs.
MAX_PIXELS = 250_000_000

_JPEG_START = b"\xff\xd8\xff"
# Remembering a smaller file costs more than skipping a part of it saves.
_SMALLEST_REMEMBERED_BYTES = 10_000


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow opens a 16-bit PGM as 32-bit integers, stretched to 65535.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "F" or (image.mode == "I" and np.any(np.asarray(image) >> 8)):
        raise ValueError("its pixels are floats or wide integers, whose range is unknown")
    # Alpha is dropped anyway, and a palette's makes `convert` warn.
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _read(path: str, decode: Callable[[io.FileIO, bytes], T]) -> T:
    """Calls `decode` with the file and its first bytes. Any failure names the file."""
    with io.FileIO(path) as file:
        start = file.read(len(png.START))
        if not start:
            raise unreadable(path, "the file is empty")
        file.seek(0)
        try:
            return decode(file, start)
        except (UnreadableError, MemoryError):
            raise
        except UnidentifiedImageError:
            raise unreadable(path, "its format is unknown, or its header is damaged") from None
        except Exception as error:  # Pillow's plugins raise many kinds on damaged files.
            raise unreadable(path, error) from error


class Decoder:
    """Opens a dataset's files."""

    def __init__(self, max_pixels: int, exif_transpose: bool) -> None:
        if isinstance(max_pixels, bool) or not isinstance(max_pixels, int) or max_pixels < 1:
            raise ValueError(f"max_pixels must be a positive integer, not {max_pixels!r}")
        self.max_pixels = max_pixels
        self.exif_transpose = exif_transpose
        self._intact = IntactFiles()

    def picture(self, path: str) -> Picture:
        def decode(file: io.FileIO, start: bytes) -> Picture:
            if start.startswith(_JPEG_START):
                return self._jpeg(path, file)
            if start == png.START and not self.exif_transpose:
                return self._png(file)
            return InPillow(_to_rgb(self._load(file, start)))

        return _read(path, decode)

    def mask(self, path: str) -> NDArray[Any]:
        """The stored numbers, as (height, width), or (height, width, channels) for colours."""
        values = _read(path, lambda file, start: np.asarray(self._load(file, start)))
        if values.dtype == bool:
            return values.astype(np.uint8)
        # torch has few operations on 16-bit unsigned integers.
        return values.astype(np.int32) if values.dtype.itemsize == 2 else values

    def _jpeg(self, path: str, file: io.FileIO) -> Jpeg:
        # Before the read, so that a file which is being rewritten is never taken for intact.
        status = os.fstat(file.fileno())
        data = file.readall()
        jpeg = Jpeg(path, data)
        self._check_size(jpeg.width, jpeg.height)
        if self.exif_transpose:
            jpeg.apply_orientation()
        if status.st_size == len(data) >= _SMALLEST_REMEMBERED_BYTES:
            jpeg.intact, jpeg.on_intact = self._intact.look_up(status)
        return jpeg

    def _png(self, file: io.FileIO) -> Picture:
        checked = png.Png(file.readall())
        self._check_size(*checked.size)
        pixels = checked.decode_plain()
        if pixels is None:
            return InPillow(_to_rgb(checked.in_pillow()))
        if pixels.ndim == 3:
            return Decoded(pixels, checked.info)
        grey = Image.fromarray(pixels)
        grey.info = checked.info()
        return InPillow(_to_rgb(grey))

    def _load(self, file: io.FileIO, start: bytes) -> Image.Image:
        with io.BufferedReader(file) as buffered:
            is_png = start == png.START
            image = png.Png(buffered.read()).in_pillow() if is_png else Image.open(buffered)
            self._check_size(*image.size)
            image.load()
            if self.exif_transpose:
                ImageOps.exif_transpose(image, in_place=True)
        return image

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise ValueError(
                f"it has {width} x {height} pixels, more than max_pixels={self.max_pixels:,}"
            )
