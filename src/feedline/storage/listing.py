"""Finding files on any storage: in folders, by a glob, and paired by name."""

import contextlib
import fnmatch
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from feedline.storage.interface import Stat, Storage

Path = str | os.PathLike[str]

_DIGITS = re.compile(r"([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")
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


def find(storage: Storage, path: str) -> Stat | None:
    try:
        return storage.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def list_visible(storage: Storage, folder: str) -> tuple[list[str], list[str]]:
    """A folder's files and subfolders, without hidden ones and without what macOS adds to a zip."""
    files, folders = storage.list_folder(folder)
    shown = [name for name in folders if name[0] != "." and name != "__MACOSX"]
    return [name for name in files if name[0] != "."], shown


def walk(storage: Storage, top: str, under: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each visible folder from `top` down, as a path relative to it, with its visible files."""
    files, folders = list_visible(storage, os.path.join(top, under))
    yield under, files
    for name in folders:
        yield from walk(storage, top, os.path.join(under, name))


def list_files(
    storage: Storage, folder: str, suffixes: tuple[str, ...], *, recursive: bool = False
) -> list[str]:
    """The visible files that end in one of the lower-case suffixes, in any case, in natural order.

    Names are relative to the folder, with "/" between levels.
    """
    found = []
    for under, names in itertools.islice(walk(storage, folder), None if recursive else 1):
        prefix = os.path.join(under, "").replace(os.sep, "/")
        found += [prefix + name for name in names if name.lower().endswith(suffixes)]
    return natural_sorted(found)


def glob(storage: Storage, pattern: str) -> list[str]:
    """The paths that match, as `glob.glob` finds them with `recursive=True`, in natural order."""
    if not _WILDCARD.search(pattern):
        return [pattern] if find(storage, pattern or os.curdir) else []
    head, last = os.path.split(pattern)
    found = []
    for folder in glob(storage, head):
        path = folder or os.curdir
        with contextlib.suppress(NotADirectoryError, PermissionError):
            if last == "**":
                names = [
                    os.path.join(under, name)
                    for under, files in walk(storage, path)
                    for name in ("", *files)
                ]
            else:
                listed = (
                    storage.list_folder(path) if last[:1] == "." else list_visible(storage, path)
                )
                names = fnmatch.filter(itertools.chain(*listed), last)
            found += [os.path.join(folder, name) for name in names]
    return natural_sorted(found)


def _stem(name: str) -> str:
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
    found = dict(zip(map(_stem, names), names, strict=True))
    if len(found) < len(names):
        [(repeated, _)] = Counter(map(_stem, names)).most_common(1)
        alike = [name for name in names if _stem(name) == repeated]
        raise ValueError(
            f"files are paired by name, but {some_of(alike)} in {folder!r} differ only in suffix"
        )
    return found
