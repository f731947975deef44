"""Sizes in bytes, as users write them and read them."""

import re

_PREFIXES = "KMGT"
# Nobody means so few bytes: such a number stands for gigabytes, megabytes or samples.
_SMALLEST_BARE_BYTES = 10_000


def parse_bytes(size: int | float | str, name: str) -> int:
    """Read `2_000_000`, "2GB" or "1.5 GiB". `name` is the argument that an error blames."""
    value: float = 0
    has_unit = False
    if isinstance(size, str):
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", size.strip().upper()):
            number, prefix, binary = match.groups()
            power = _PREFIXES.index(prefix) + 1 if prefix else 0
            value = float(number) * (1024 if binary else 1000) ** power
            has_unit = match[0] != number
    elif isinstance(size, (int, float)) and not isinstance(size, bool):
        value = size
    if not 0 < value < float("inf") or (has_unit and value < 1):
        raise ValueError(f'{name} must be a positive number of bytes or like "2GB", not {size!r}')
    if value < _SMALLEST_BARE_BYTES and not has_unit:
        raise ValueError(f'{name}={size!r} needs a unit, as in "{value:g}GB" or "{value:g}MB"')
    return int(value)


def format_bytes(size: float) -> str:
    for prefix in ("", *_PREFIXES):
        if size < 999.5 or prefix == _PREFIXES[-1]:
            break
        size /= 1000
    return f"{size:.3g} {prefix}B"
