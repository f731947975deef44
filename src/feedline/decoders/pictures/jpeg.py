"""JPEG, decoded no larger and no further down than its reader needs."""

import functools
import io

import imagecodecs
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from feedline.decoders.pictures.jpeg_header import Header
from feedline.decoders.pictures.picture import (
    Decoded,
    Info,
    Picture,
    Pixels,
    Raster,
    from_pillow,
    unreadable,
)
from feedline.storage.stores import HashSet

START = b"\xff\xd8\xff"

# Each reduction, and the shrinking that allows it. The margin leaves the last step to a proper
# filter: without it, detailed photographs differ from Pillow's by a mean of up to 5/255.
# libjpeg-turbo's other scales have no SIMD code, and are slower than the full size.
_REDUCTIONS = ((8, 20), (4, 8), (2, 3.5))
# Below this, several scales round to one size, and a scale can only be asked for by its size.
_NARROWEST_REDUCED = 64
# Chroma is interpolated between rows, so the last decoded rows differ from a whole picture's.
_SPARE_ROWS = 4
# Remembering a smaller file costs more than skipping a part of it saves.
_SMALLEST_REMEMBERED_BYTES = 10_000


class Jpeg(Picture):
    """A JPEG file. Much damage shows only at its end, so only an intact one is cut short."""

    def __init__(self, data: bytes, name: str, intact: HashSet) -> None:
        """`intact` has a hash of each file that was once decoded to its end without a warning."""
        self._name, self._intact, self._as_stored = name, intact, data
        self._header = header = Header(data)
        self._data, self._height_at = header.data, header.height_at
        self._needs_info, self._is_damaged = header.has_metadata, False
        try:
            self.height, self.width, self._colours, _ = simplejpeg.decode_jpeg_header(self._data)
        except (ValueError, KeyError):  # An unusual subsampling, or faulty metadata.
            self.width, self.height = self._in_pillow().size
            self._colours = ""

    def _in_pillow(self) -> JpegImageFile:
        try:
            return JpegImageFile(io.BytesIO(self._data))
        except (OSError, SyntaxError, ValueError) as error:
            raise unreadable(self._name, f"its JPEG header is damaged ({error})") from error

    def apply_orientation(self) -> None:
        orientation = self._in_pillow().getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in range(2, 9):
            self.orientation = int(orientation)

    def info(self) -> Info:
        info = self._in_pillow().info if self._needs_info else {}
        if self.orientation != 1:  # Or the picture could be turned a second time.
            info = {key: value for key, value in info.items() if key not in ("exif", "xmp")}
        return info

    def decode(self, shrink: float, bottom: float) -> Raster:
        reduction = 1
        if self._height_at and min(self.width, self.height) >= _NARROWEST_REDUCED:
            reduction = next((factor for factor, least in _REDUCTIONS if shrink >= least), 1)
        pixels = None
        if self._colours:
            pixels = self._decode_checked(reduction, bottom)
        else:
            self._check_without_notes()
        if pixels is None:
            reduction = 1 if self._is_damaged else reduction  # Each scale fills a gap otherwise.
            pixels = self._decode_in_pillow(reduction)
        return Raster(pixels, 1 / reduction, 1 / reduction)

    def as_pillow_would(self) -> Picture | None:
        """A picture that cannot fail any more. None if Pillow might make something else of it."""
        is_usual = self._height_at and self._colours in ("YCbCr", "Gray")
        if not is_usual or self._data is not self._as_stored:
            return None
        self._needs_info = True
        if self._key and self._key in self._intact:
            return self
        try:
            pixels = self._decode_in_turbo(self._data, 1)
        except ValueError:
            return None
        if self._key:
            self._intact.add(self._key)
        return Decoded(pixels, self.info)

    @functools.cached_property
    def _key(self) -> int:
        """Its hash in `intact`, or 0 if it is not worth remembering."""
        if len(self._data) < _SMALLEST_REMEMBERED_BYTES:
            return 0
        return len(self._data) % (1 << 31) << 32 | int(imagecodecs.deflate_crc32(self._data))

    @property
    def _is_cmyk(self) -> bool:
        return self._colours in ("CMYK", "YCCK")

    def _decode_in_turbo(self, data: bytes | bytearray, reduction: int) -> Pixels:
        width, height = -(-self.width // reduction), -(-self.height // reduction)
        # libjpeg-turbo writes aligned rows past the CPU's cache, but we read them again at once.
        misaligned = np.empty(1 + width * height * 4, np.uint8)[1:]
        pixels: Pixels = simplejpeg.decode_jpeg(
            data,
            "CMYK" if self._is_cmyk else "RGBX",
            min_width=width if reduction > 1 else 0,
            buffer=misaligned,
            strict=data is self._data,
        )
        return pixels

    def _decode_checked(self, reduction: int, bottom: float) -> Pixels | None:
        """None leaves the verdict to Pillow, which accepts harmless departures from the format."""
        data = self._data
        rows = int(bottom) + (1 + _SPARE_ROWS) * reduction
        key = self._key if self._height_at and rows < self.height else 0
        if self._height_at and key and key in self._intact:
            # The decoder has no crop of its own, but it stops at the height in the header.
            data = bytearray(data)
            data[self._height_at : self._height_at + 2] = rows.to_bytes(2, "big")
        try:
            pixels = self._decode_in_turbo(data, reduction)
        except ValueError as error:
            self._refuse_damage(error)
            return None
        if key and data is self._data:
            self._intact.add(key)
        if self._is_cmyk:  # Pillow takes all CMYK to be inverted, as Photoshop writes it.
            inks = Image.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes(), "raw", "CMYK;I")
            return from_pillow(inks)
        return pixels

    def _check_without_notes(self) -> None:
        """A warning about the metadata hides any about the image data, and Pillow ignores both."""
        colours = "CMYK" if self._in_pillow().mode == "CMYK" else "GRAY"
        try:
            simplejpeg.decode_jpeg(self._header.without_notes(), colours)
        except ValueError as error:
            self._refuse_damage(error)

    def _refuse_damage(self, warning: ValueError) -> None:
        if not self._header.is_damage(str(warning)):
            return
        if not ImageFile.LOAD_TRUNCATED_IMAGES:
            raise unreadable(self._name, f"it is truncated or corrupt ({warning})") from None
        self._data = self._as_stored  # Pillow makes of it what it would for torchvision.
        self._is_damaged = True

    def _decode_in_pillow(self, reduction: int) -> Pixels:
        image = self._in_pillow()
        image.draft(None, (self.width // reduction, self.height // reduction))
        try:
            return from_pillow(image)
        except (OSError, ValueError) as error:
            raise unreadable(self._name, f"it is truncated or corrupt ({error})") from error
