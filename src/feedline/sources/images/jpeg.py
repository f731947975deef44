"""JPEG, decoded no larger and no further down than its reader needs."""

from __future__ import annotations

import io
import re
from collections.abc import Callable

import numpy as np
import simplejpeg
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from feedline.sources.images.picture import Info, Picture, Pixels, Raster, from_pillow, unreadable

# Each reduction, and the shrinking that allows it. The margin leaves the last step to a proper
# filter: without it, detailed photographs differ from Pillow's by a mean of up to 5/255.
# libjpeg-turbo's other scales have no SIMD code, and are slower than the full size.
_REDUCTIONS = ((8, 16), (4, 6), (2, 3))
# Below this, several scales round to one size, and a scale can only be asked for by its size.
_NARROWEST_REDUCED = 64
# Chroma is interpolated between rows, so the last decoded rows differ from a whole picture's.
_SPARE_ROWS = 4

_MARKER = re.compile(rb"\xff([^\x00\xff])(..)", re.DOTALL)  # With its segment's length.
_SEQUENTIAL_MARKERS = (b"\xc0", b"\xc1")
_PROGRESSIVE_MARKER = b"\xc2"
_SCAN_MARKER = b"\xda"
_WHOLE_SCAN = b"\x00\x3f\x00"  # Coefficients 0 to 63, at full precision.
_JFIF_MARKER = b"\xe0"  # Any later one is metadata.
_COMMENT_MARKER = 0xFE
# libjpeg's warnings that image data is missing or does not add up (jerror.h).
_DAMAGE = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
# The restarts, and what begins a further scan.
_MARKERS_WITHIN_IMAGE = frozenset([*range(0xD0, 0xD8), 0xC4, 0xDA])
# libjpeg's count leaves out what it had read ahead, and encoders pad to a word.
_PADDING_SLACK_BYTES = 16
_LOST_STRETCH = bytes(256)  # What a disk or a download leaves in place of data.


class _Header:
    """Walks a file's header, and mends its harmless faults in `data`.

    libjpeg reports only its first warning, so one of those would hide damage further on.
    """

    #: Where the height stands. None for rare kinds, such as lossless JPEG.
    height_at: int | None = None
    has_metadata = False

    def __init__(self, data: bytes) -> None:
        self.data: bytes | bytearray = data
        self._notes_at: list[int] = []
        at, is_sequential = 2, False
        while segment := _MARKER.search(data, at):
            if segment.start() != at:  # Stray bytes, where only 0xff is allowed.
                self._mend(at, b"\xff" * (segment.start() - at))
            marker = segment[1]
            at = segment.start(2) + max(int.from_bytes(segment[2], "big"), 2)
            if marker == _SCAN_MARKER:
                if is_sequential and data[at - 3 : at] != _WHOLE_SCAN:  # From Samsung's phones.
                    self._mend(at - 3, _WHOLE_SCAN)
                break
            if marker in _SEQUENTIAL_MARKERS or marker == _PROGRESSIVE_MARKER:
                self.height_at, is_sequential = segment.end() + 1, marker in _SEQUENTIAL_MARKERS
            elif marker >= _JFIF_MARKER:
                self._notes_at.append(segment.start(1))
                self.has_metadata |= marker > _JFIF_MARKER
        self._scan_at = at

    def _mend(self, at: int, content: bytes) -> None:
        if not isinstance(self.data, bytearray):
            self.data = bytearray(self.data)
        self.data[at : at + len(content)] = content

    def without_notes(self) -> bytearray:
        """The file with JFIF's segment and all metadata turned into comments, which nobody checks."""
        data = bytearray(self.data)
        for at in self._notes_at:
            data[at] = _COMMENT_MARKER
        return data

    def is_damage(self, warning: str) -> bool:
        """Some cameras leave bytes after the image data, but damage that ends it early does too."""
        left_over = _LEFT_OVER.search(warning)
        if left_over is None:
            return bool(_DAMAGE.search(warning))
        count, marker = int(left_over[1]), int(left_over[2], 16)
        if marker in _MARKERS_WITHIN_IMAGE:
            return count > _PADDING_SLACK_BYTES
        body = self.data[: self.data.find(bytes([0xFF, marker]), self._scan_at)]
        padding = len(body) - len(body.rstrip(body[-1:]))
        if padding >= count - _PADDING_SLACK_BYTES:
            return padding > count + _PADDING_SLACK_BYTES  # Some of it was taken for image data.
        return _LOST_STRETCH in body[body.rfind(b"\xff" + _SCAN_MARKER) : -count]


class Jpeg(Picture):
    """Much damage shows only at the end of the data, so only an `intact` file is cut short."""

    #: Whether these very bytes were once decoded to their end without a warning.
    intact = False
    #: Called when that has happened, and stopping early would have saved time.
    on_intact: Callable[[], object] | None = None

    def __init__(self, path: str, data: bytes) -> None:
        self._path = path
        self._header = header = _Header(data)
        self._data, self._height_at = header.data, header.height_at
        try:
            self.height, self.width, self._colours, _ = simplejpeg.decode_jpeg_header(self._data)
        except (ValueError, KeyError):  # An unusual subsampling, or faulty metadata.
            self.width, self.height = self._in_pillow().size
            self._colours = ""

    def _in_pillow(self) -> JpegImageFile:
        try:
            return JpegImageFile(io.BytesIO(self._data))
        except (OSError, SyntaxError, ValueError) as error:
            raise unreadable(self._path, f"its JPEG header is damaged ({error})") from error

    def apply_orientation(self) -> None:
        orientation = self._in_pillow().getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in range(2, 9):
            self.orientation = int(orientation)

    def info(self) -> Info:
        info = self._in_pillow().info if self._header.has_metadata else {}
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
            pixels = self._decode_in_pillow(reduction)
        return Raster(pixels, 1 / reduction, 1 / reduction)

    def _decode_checked(self, reduction: int, bottom: float) -> Pixels | None:
        """None leaves the verdict to Pillow, which accepts harmless departures from the format."""
        data = self._data
        rows = int(bottom) + (1 + _SPARE_ROWS) * reduction
        if self.intact and self._height_at and rows < self.height:
            # The decoder has no crop of its own, but it stops at the height in the header.
            data = bytearray(data)
            data[self._height_at : self._height_at + 2] = rows.to_bytes(2, "big")
        is_cmyk = self._colours in ("CMYK", "YCCK")
        width, height = -(-self.width // reduction), -(-self.height // reduction)
        # libjpeg-turbo writes aligned rows past the CPU's cache, but we read them again at once.
        misaligned = np.empty(1 + width * height * 4, np.uint8)[1:]
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(
                data,
                "CMYK" if is_cmyk else "RGBX",
                min_width=width if reduction > 1 else 0,
                buffer=misaligned,
                strict=data is self._data,
            )
        except ValueError as error:
            self._refuse_damage(error)
            return None
        if self.on_intact is not None and rows < self.height:
            self.on_intact()
        if is_cmyk:  # Pillow takes all CMYK to be inverted, as Photoshop writes it.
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
        if self._header.is_damage(str(warning)):
            raise unreadable(self._path, f"it is truncated or corrupt ({warning})") from None

    def _decode_in_pillow(self, reduction: int) -> Pixels:
        image = self._in_pillow()
        image.draft(None, (self.width // reduction, self.height // reduction))
        try:
            return from_pillow(image)
        except (OSError, ValueError) as error:
            raise unreadable(self._path, f"it is truncated or corrupt ({error})") from error
