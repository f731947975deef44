"""PNG: checksums, which Pillow skips for image data, and a faster way to the usual kinds."""

import io
import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile
from PIL.PngImagePlugin import PngImageFile

START = b"\x89PNG\r\n\x1a\n"
#: Colour types, which a file has in its byte 25, after the bits of a sample.
GREY, RGB, PALETTE = 0, 2, 3

_CHUNK_FRAME_BYTES = 12  # Length and type before the content, and a checksum after it.
_HEADER_END = 33
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
# Bytes per pixel, by the header's last five fields: 8-bit grey, RGB and RGBA, not interlaced.
_PLAIN_KINDS = {b"\x08\x00\0\0\0": 1, b"\x08\x02\0\0\0": 3, b"\x08\x06\0\0\0": 4}


class Png:
    """A file whose essential chunks are unharmed as far as it goes, or else a `ValueError`.

    If it ends early, Pillow decodes it, and raises unless every pixel is there.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._compressed: list[memoryview] = []
        self._has_metadata, self._is_whole = False, True
        view, at, kind = memoryview(data), len(START), b""
        while kind != b"IEND":
            kind = data[at + 4 : at + 8]
            end = at + _CHUNK_FRAME_BYTES + int.from_bytes(view[at : at + 4], "big")
            if end > len(data) or not kind.isalpha():  # Zeros may stand in the place of the end.
                if at < _HEADER_END:
                    raise ValueError("it is truncated")
                self._is_whole = False
                break
            if kind[:1].islower():
                self._has_metadata = True
            elif kind != b"IEND" and _checksum(view[at + 4 : end - 4]) != data[end - 4 : end]:
                if not ImageFile.LOAD_TRUNCATED_IMAGES:
                    raise ValueError(f"it is corrupt (a checksum of {kind.decode()} is wrong)")
                self._is_whole = False
            elif kind == b"IDAT":
                self._compressed.append(view[at + 8 : end - 4])
            at = end
        if not data.startswith(b"\0\0\0\rIHDR", len(START)):
            raise ValueError("it is corrupt (it does not start with a header)")
        self.size: tuple[int, int] = struct.unpack_from(">II", data, 16)

    def in_pillow(self) -> PngImageFile:
        return PngImageFile(io.BytesIO(self._data))

    def info(self) -> dict[Any, Any]:
        return self.in_pillow().info if self._has_metadata else {}

    def decode_plain(self) -> NDArray[np.uint8] | None:
        """Grey, RGB or RGBA pixels. None leaves other kinds, and any doubt, to Pillow."""
        channels = _PLAIN_KINDS.get(self._data[24:29])
        if channels is None or not self._is_whole:
            return None
        width, height = self.size
        try:
            # libdeflate inflates twice as fast as the decoder's zlib. So the decoder gets a copy
            # without compression, and only undoes the rows' filters.
            rows = imagecodecs.deflate_decode(
                b"".join(self._compressed), out=height * (1 + width * channels)
            )
            chunk = b"IDAT" + imagecodecs.deflate_encode(rows, level=0)
            length = (len(chunk) - 4).to_bytes(4, "big")
            parts = [self._data[:_HEADER_END], length, chunk, _checksum(chunk), _END_CHUNK]
            pixels: NDArray[np.uint8] = imagecodecs.spng_decode(b"".join(parts))
        except (imagecodecs.DeflateError, imagecodecs.SpngError):
            return None
        return pixels


def _checksum(data: Any) -> bytes:
    return int(imagecodecs.deflate_crc32(data)).to_bytes(4, "big")
