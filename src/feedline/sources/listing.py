"""Listing folders in natural order, and pairing their files by name."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

_DIGITS = re.compile(r"([0-9]+)")
_MOST_NAMES_SHOWN = 5


def natural_sorted(names: Iterable[str]) -> list[str]:
    """Sorted with numbers compared by value, so that "2" comes before "10"."""
    names = list(names)
    # One pass over all names joined is several times faster than a key function.
    pieces = _DIGITS.split("\0".join(names))
    numbers = pieces[1::2]
    width = max(map(len, numbers), default=0)
    pieces[1::2] = [number.zfill(width) for number in numbers]
    keys = "".join(pieces).split("\0")
    if len(set(keys)) < len(names):  # Such as "1" and "01".
        return [name for _, name in sorted(zip(keys, names, strict=True))]
    return [names[place] for place in sorted(range(len(names)), key=keys.__getitem__)]


def list_files(
    folder: str | os.PathLike[str], suffixes: tuple[str, ...], *, recursive: bool = False
) -> list[str]:
    """The files that end in one of the lower-case suffixes, in any case, in natural order.

    Names are relative to the folder, with "/" between levels. Hidden files and folders, such as
    the "._" companions that macOS writes, are left out.
    """

    def walk(path: str, prefix: str) -> list[str]:
        found = []
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if name[0] == ".":
                    continue
                if entry.is_dir():
                    if recursive:
                        found += walk(entry.path, f"{prefix}{name}/")
                elif name.lower().endswith(suffixes):
                    found.append(prefix + name)
        return found

    return natural_sorted(walk(os.fspath(folder), ""))


def stem(name: str) -> str:
    """A listed name without its suffix."""
    return name.rpartition(".")[0]


def some_of(names: Sequence[str], most: int = _MOST_NAMES_SHOWN) -> str:
    """The first few names, quoted, for a message."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def pair_by_name(listings: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Each folder's names, ordered so that equal places have equal stems, as the first one is.

    `listings` maps folders to what `list_files` found there. A file without a partner, or with
    two, is a `ValueError` that names it.
    """
    (first, first_names), *_ = listings.items()
    if all(names == first_names for names in listings.values()):
        return dict(listings)
    by_stem = {folder: _by_stem(folder, names) for folder, names in listings.items()}
    for folder in listings:
        for here, there in ((first, folder), (folder, first)):
            alone = [name for key, name in by_stem[here].items() if key not in by_stem[there]]
            if alone:
                raise ValueError(
                    f"files are paired by name, but {there!r} has no partner for "
                    f"{some_of(alone)} in {here!r}"
                )
    return {folder: [names[key] for key in by_stem[first]] for folder, names in by_stem.items()}


def _by_stem(folder: str, names: list[str]) -> dict[str, str]:
    found = dict(zip(map(stem, names), names, strict=True))
    if len(found) < len(names):
        [(repeated, _)] = Counter(map(stem, names)).most_common(1)
        twins = [name for name in names if stem(name) == repeated]
        raise ValueError(
            f"files are paired by name, but {some_of(twins)} in {folder!r} differ only in suffix"
        )
    return found
