"""From bytes to a picture or a mask. A file's content tells its format, never its name."""

import contextlib
import io
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from feedline.decoders.pictures import jpeg, masks, png
from feedline.decoders.pictures.picture import (
    Decoded,
    InPillow,
    Picture,
    UnreadableError,
    unreadable,
)
from feedline.storage.stores import HashSet

T = TypeVar("T")

#: Admits a 200-megapixel phone's photographs.
MAX_PIXELS = 250_000_000

# Room for a few times ImageNet. A file that finds no slot is merely checked in full each time.
_INTACT_SLOTS = 1 << 22
_intact: weakref.WeakValueDictionary[None, HashSet] = weakref.WeakValueDictionary()


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow opens a 16-bit PGM as 32-bit integers, stretched to 65535.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "F" or (image.mode == "I" and np.any(np.asarray(image) >> 8)):
        raise ValueError("its pixels are floats or wide integers, whose range is unknown")
    # Alpha is dropped anyway, and a palette's makes `convert` warn.
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _plain_png(checked: png.Png) -> Picture | None:
    if (pixels := checked.decode_plain()) is None:
        return None
    if pixels.ndim == 3:
        return Decoded(pixels, checked.info)
    grey = Image.fromarray(pixels)
    grey.info = checked.info()
    return InPillow(_to_rgb(grey))


def _pillow_admits(width: int, height: int) -> bool:
    return width * height <= (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)


def _naming_errors(decode: Callable[[bytes, str], T], data: bytes, name: str) -> T:
    if not data:
        raise unreadable(name, "the file is empty")
    try:
        return decode(data, name)
    except (UnreadableError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise unreadable(name, "its format is unknown, or its header is damaged") from None
    except Exception as error:  # Pillow's plugins raise many kinds on damaged files.
        raise unreadable(name, error) from error


class PictureDecoder:
    """Decodes a dataset's files. Any failure is an `OSError` with the file's `name`."""

    def __init__(self, max_pixels: int, exif_transpose: bool) -> None:
        if isinstance(max_pixels, bool) or not isinstance(max_pixels, int) or max_pixels < 1:
            raise ValueError(f"max_pixels must be a positive integer, not {max_pixels!r}")
        self._max_pixels, self._exif_transpose = max_pixels, exif_transpose
        # All the decoders and workers of a process share what they learn about JPEG files.
        self._intact = _intact.get(None) or _intact.setdefault(None, HashSet(_INTACT_SLOTS))

    def picture(self, data: bytes, name: str) -> Picture:
        return _naming_errors(self._picture, data, name)

    def mask(self, data: bytes, name: str) -> NDArray[Any]:
        """The stored numbers, as (height, width), or (height, width, channels) for colours."""
        return _naming_errors(self._mask, data, name)

    def as_pillow_would(self, data: bytes, name: str) -> Picture | None:
        """A clean JPEG or PNG of a usual kind. Every other file is for Pillow to judge."""
        with contextlib.suppress(OSError, ValueError):
            if data.startswith(jpeg.START):
                picture = jpeg.Jpeg(data, name, self._intact)
                if _pillow_admits(picture.width, picture.height):
                    return picture.as_pillow_would()
            elif data.startswith(png.START) and _pillow_admits(*(checked := png.Png(data)).size):
                return _plain_png(checked)
        return None

    def _picture(self, data: bytes, name: str) -> Picture:
        if data.startswith(jpeg.START):
            picture = jpeg.Jpeg(data, name, self._intact)
            self._check_size(picture.width, picture.height)
            if self._exif_transpose:
                picture.apply_orientation()
            return picture
        if not data.startswith(png.START):
            return self._in_pillow(Image.open(io.BytesIO(data)))
        checked = png.Png(data)
        self._check_size(*checked.size)
        plain = None if self._exif_transpose else _plain_png(checked)
        return plain or self._in_pillow(checked.in_pillow())

    def _in_pillow(self, image: Image.Image) -> Picture:
        self._check_size(*image.size)
        image.load()
        if self._exif_transpose:
            ImageOps.exif_transpose(image, in_place=True)
        return InPillow(_to_rgb(image))

    def _mask(self, data: bytes, name: str) -> NDArray[Any]:
        return masks.decode(data, self._check_size, self._exif_transpose)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._max_pixels:
            raise ValueError(
                f"it has {width} x {height} pixels, more than max_pixels={self._max_pixels:,}"
            )
