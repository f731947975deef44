"""Finds the places where a sequential JPEG's encoder could have stopped.

It stops after a whole unit (the blocks of all colours for one spot) and fills the byte with ones.
Huffman codes fall into step by themselves, so reading may begin anywhere shortly before.
"""

from __future__ import annotations

from collections.abc import Iterator

_RUN_UP_BYTES = 2048
_LONGEST_CODE = 16

#: From a code, in digits, to its symbol.
_Table = dict[str, int]


def _read_tables(content: bytes) -> dict[int, _Table]:
    tables: dict[int, _Table] = {}
    while content:
        counts, content, table = content[1:17], content[17:], tables.setdefault(content[0], {})
        table.clear()
        code = 0
        for length, count in enumerate(counts, 1):
            for symbol in content[:count]:
                table[f"{code:0{length}b}"] = symbol
                code += 1
            code, content = code * 2, content[count:]
    return tables


class Coding:
    """From the contents of the header's segments: all Huffman tables, the frame and the scan."""

    def __init__(self, tables: bytes, frame: bytes, scan: bytes) -> None:
        known = _read_tables(tables)
        samplings = dict(zip(frame[6::3], frame[7::3], strict=False))
        #: The tables for the first coefficient and for the others, of each block in a unit.
        self._blocks: list[tuple[_Table, _Table]] = []
        for colour, choice in zip(scan[1:-3:2], scan[2:-3:2], strict=False):
            across, down = divmod(samplings.get(colour, 0), 16) if scan[0] > 1 else (1, 1)
            pair = known.get(choice >> 4, {}), known.get(16 + choice % 16, {})
            self._blocks += [pair] * (across * down)
        if not all(map(all, self._blocks)):  # Frames of videos leave their tables out.
            self._blocks = []

    def can_end(self, data: bytes, slack: int = 0) -> bool:
        """Whether the image data could end where `data` does, or up to `slack` bytes before."""
        tail = data[-_RUN_UP_BYTES:].replace(b"\xff\0", b"\xff")
        bits = f"{int.from_bytes(tail, 'big'):0{8 * len(tail)}b}"
        return any(
            -(-end // 8) >= len(tail) - slack and "0" not in bits[end : end + -end % 8]
            for end in self._unit_ends(bits)
        )

    def _unit_ends(self, bits: str) -> Iterator[int]:
        at = 0
        while self._blocks:
            for first, others in self._blocks:
                done = 0
                while done < 64:
                    table = others if done else first
                    for length in range(1, _LONGEST_CODE + 1):
                        if (symbol := table.get(bits[at : at + length])) is not None:
                            break
                    zeros, size = divmod(symbol or 0, 16)
                    at += length + size
                    done += zeros + 1 if symbol or not done else 64  # Symbol 0 ends a block.
            if at > len(bits):
                return
            yield at
