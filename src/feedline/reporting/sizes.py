"""Sizes in bytes, as users write them and read them."""

import re

_PREFIXES = "KMGT"


def parse_bytes(size: int | float | str, name: str) -> int:
    """Read `2_000_000`, "2GB" or "1.5 GiB". `name` is the argument that an error blames."""
    value: float = 0
    if isinstance(size, str):
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", size.strip().upper()):
            number, prefix, binary = match.groups()
            power = _PREFIXES.index(prefix) + 1 if prefix else 0
            value = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, (int, float)) and not isinstance(size, bool):
        value = size
    if not 1 <= value < float("inf"):
        raise ValueError(f'{name} must be a positive number of bytes or like "2GB", not {size!r}')
    return int(value)


def format_bytes(size: float) -> str:
    for prefix in ("", *_PREFIXES):
        if size < 999.5 or prefix == _PREFIXES[-1]:
            break
        size /= 1000
    return f"{size:.3g} {prefix}B"
