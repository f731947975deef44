"""A JPEG's header, and which of libjpeg's warnings about the file mean damage."""

import re

_MARKER = re.compile(rb"\xff([^\x00\xff])(..)", re.DOTALL)  # With its segment's length.
_SEQUENTIAL_MARKERS = (b"\xc0", b"\xc1")
_PROGRESSIVE_MARKER = b"\xc2"
_HUFFMAN_MARKER = b"\xc4"
_SCAN_MARKER = b"\xda"
_JFIF_MARKER = b"\xe0"  # Any later one is metadata.
_COMMENT_MARKER = 0xFE
_END = b"\xff\xd9"
_MOST_FINAL_ZEROS = 2  # A last block without detail is coded as zeros.
# Fewer zeros at the end are likelier to be lost data than padding. Pillow refuses them too.
_LEAST_PADDING = 10
# The restarts, and what begins a further scan.
_MARKERS_WITHIN_IMAGE = frozenset(bytes(range(0xD0, 0xD8)) + _HUFFMAN_MARKER + _SCAN_MARKER)
_WHOLE_SCAN = b"\x00\x3f\x00"  # Coefficients 0 to 63, at full precision.

# libjpeg's warnings that image data is missing or does not add up (jerror.h).
_DAMAGE = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
# libjpeg's count leaves out what it had read ahead, and encoders pad to a word.
_PADDING_SLACK_BYTES = 16
_LOST_STRETCH = bytes(256)  # What a disk or a download leaves in place of data.


class Header:
    """Walks a file's header, and mends its harmless faults in `data`.

    libjpeg reports only its first warning, so one of those would hide damage further on.
    """

    #: Where the height stands. None for rare kinds, such as lossless JPEG.
    height_at: int | None = None
    has_metadata = False

    def __init__(self, data: bytes) -> None:
        self.data: bytes | bytearray = data
        #: Where the markers of JFIF's segment and of all metadata stand.
        self._notes: list[int] = []
        at, is_sequential, components = 2, False, b""
        while segment := _MARKER.search(data, at):
            if segment.start() != at:  # Stray bytes, where only 0xff is allowed.
                self._mend(at, b"\xff" * (segment.start() - at))
            marker = segment[1]
            at = segment.start(2) + max(int.from_bytes(segment[2], "big"), 2)
            if marker >= _JFIF_MARKER:
                self._notes.append(segment.start(1))
            if marker == _SCAN_MARKER:
                if is_sequential and data[at - 3 : at] != _WHOLE_SCAN:  # From Samsung's phones.
                    self._mend(at - 3, _WHOLE_SCAN)
                # Of several scans, whole ones could be missing without a warning.
                if is_sequential and data[segment.end() : segment.end() + 1] == components:
                    self._close(at)
                break
            if marker in _SEQUENTIAL_MARKERS or marker == _PROGRESSIVE_MARKER:
                self.height_at, is_sequential = segment.end() + 1, marker in _SEQUENTIAL_MARKERS
                components = data[segment.end() + 5 : segment.end() + 6]
            self.has_metadata |= marker > _JFIF_MARKER
        self._end = at

    def _mend(self, at: int, content: bytes) -> None:
        if not isinstance(self.data, bytearray):
            self.data = bytearray(self.data)
        self.data[at : at + len(content)] = content

    def _close(self, scan_start: int) -> None:
        """Give it an end marker, if it has none or zeros in its place. Lost pixels still show."""
        data = self.data
        if not data.endswith(_END) and data.find(_END, scan_start) < 0:
            end = len(data.rstrip(b"\0"))
            is_padded = len(data) - end >= _LEAST_PADDING
            self.data = data[: end + is_padded * _MOST_FINAL_ZEROS] + _END

    def without_notes(self) -> bytearray:
        """The file with JFIF's segment and all metadata turned into comments."""
        data = bytearray(self.data)
        for at in self._notes:
            data[at] = _COMMENT_MARKER
        return data

    def is_damage(self, warning: str) -> bool:
        left_over = _LEFT_OVER.search(warning)
        if left_over is None:
            return bool(_DAMAGE.search(warning))
        count, marker = int(left_over[1]), int(left_over[2], 16)
        if marker in _MARKERS_WITHIN_IMAGE:
            return count > _PADDING_SLACK_BYTES
        scans = self.data[self._end : self.data.find(bytes([0xFF, marker]), self._end)]
        return self._ended_early(bytes(scans), count)

    def _ended_early(self, scans: bytes, unused: int) -> bool:
        """Whether bytes are left over since filler was decoded, and not since they are stray."""
        padding = len(scans) - len(scans.rstrip(scans[-1:]))
        if padding >= unused - _PADDING_SLACK_BYTES:
            return padding > unused + _PADDING_SLACK_BYTES  # Some of it was taken for image data.
        return _LOST_STRETCH in scans[:-unused].rpartition(b"\xff" + _SCAN_MARKER)[2]
