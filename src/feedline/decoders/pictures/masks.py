"""Masks: the numbers in a file, where Pillow would stretch, invert or clip them for display."""

import io
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from feedline.decoders.pictures import png
from feedline.decoders.pictures.picture import ORIENTATIONS

CheckSize = Callable[[int, int], None]

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# torch has few operations on the narrow and the unsigned types, and padding needs room for 255.
_WIDER = {"b1": "u1", "i1": "i4", "i2": "i4", "u2": "i4", "u4": "i8", "u8": "i8", "f2": "f4"}


def decode(data: bytes, check_size: CheckSize, exif_transpose: bool) -> NDArray[Any]:
    """The mask, turned as the picture in such a file would be."""
    if data.startswith(_TIFF_STARTS):
        values, orientation = _tiff(data, check_size)  # Pillow turns every TIFF.
    else:
        is_png = data.startswith(png.START)
        image = png.Png(data).in_pillow() if is_png else Image.open(io.BytesIO(data))
        check_size(*image.size)
        values = _png(image, data) if is_png else _other(image)
        orientation = image.getexif().get(ExifTags.Base.Orientation) if exif_transpose else 1
    flip_x, flip_y, transposed = ORIENTATIONS.get(orientation, ORIENTATIONS[1])
    values = values[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    kind = values.dtype.str[1:]
    if kind == "u8" and values.max() >> np.uint64(63):
        raise ValueError("it has numbers that are too large for int64")
    values = values.astype(_WIDER.get(kind, kind), copy=False)
    return values.swapaxes(0, 1) if transposed else values


def _png(image: Image.Image, data: bytes) -> NDArray[Any]:
    bits, colour_type = data[24:26]
    if bits == 16 and colour_type != png.GREY:  # Pillow would keep only the high bytes.
        channels = 3 if colour_type == png.RGB else None  # Not a transparent colour's alpha.
        return np.asarray(imagecodecs.png_decode(data))[..., :channels]
    if image.mode == "L" and bits < 8:  # Pillow repeats the bits until they fill a byte.
        return np.asarray(image.point(lambda value: value >> (8 - bits)))
    return np.asarray(image)


def _tiff(data: bytes, check_size: CheckSize) -> tuple[NDArray[Any], Any]:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        check_size(page.imagewidth, page.imagelength)
        # Further pages of another size are previews.
        if page.imagedepth > 1 or any(other.shape == page.shape for other in file.pages[1:]):
            raise ValueError("it is a stack of several pages, but a mask must be one")
        planes, _, height, width, channels = page.shaped
        values = page.asarray(maxworkers=1).reshape(planes, height, width, channels)
        values = values.transpose(1, 2, 0, 3)
        shape = (height, width) if planes * channels == 1 else (height, width, -1)
        return values.reshape(shape), page.tags.valueof(ExifTags.Base.Orientation.value)


def _other(image: Any) -> NDArray[Any]:
    if image.format != "PPM" or image.mode == "F":
        return np.asarray(image)
    # Pillow inverts bits, and stretches numbers from the file's greatest to its own.
    [(codec, _, _, arguments)] = image.tile
    if image.mode == "1":
        return ~np.asarray(image)
    values, full = np.asarray(image), 65535 if image.mode == "I" else 255
    greatest = full if codec == "raw" else arguments[-1]
    if greatest > full:
        raise ValueError("it has colours of more than 8 bits; save it as PNG or TIFF")
    return values if greatest == full else (values * (greatest / full)).round().astype(values.dtype)
