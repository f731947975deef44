"""Fields that are folders with a file for each sample."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.sources.columns.column import PathColumn
from feedline.sources.packed_list import PackedList
from feedline.storage import Storage, listing


def path_in(name: str, leaf: Any) -> str:
    """The absolute path that a field gives, which a later change of folder leaves right."""
    if not isinstance(leaf, (str, os.PathLike)):
        raise TypeError(
            f"{name} is a {type(leaf).__name__}, but must be a path. "
            "Several fields go in a tuple or a dict."
        )
    return os.path.abspath(os.path.expanduser(leaf))


def paired_paths(
    storage: Storage, folders: Mapping[str, str], suffixes: tuple[str, ...], recursive: bool
) -> dict[str, PathColumn]:
    """For each field, the paths of the files in its folder. Equal rows have equal stems."""
    names = {}
    for field, folder in folders.items():
        names[folder] = listing.list_files(storage, folder, suffixes, recursive=recursive)
        if not names[folder]:
            kinds = ", ".join(suffixes)
            raise FileNotFoundError(f"cannot read {field}: {folder!r} has no {kinds} files")
    names = listing.pair_by_name(names) if names else {}
    packed: dict[str, PackedList[str]] = {}
    for folder in names:  # Folders with the same names share one list.
        same = [packed[other] for other in packed if names[other] == names[folder]]
        packed[folder] = same[0] if same else PackedList(names[folder])
    return {
        field: PathColumn(field, os.path.join(folder, ""), packed[folder])
        for field, folder in folders.items()
    }
