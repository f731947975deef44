"""`NpyDataset`: folders of .npy files, and big .npy files."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np

from feedline.sources.column import Column, IndexColumn, PathColumn
from feedline.sources.layout import Layout, Marker
from feedline.sources.listing import list_files, pair_by_name
from feedline.sources.npy.columns import FolderColumn, file_column
from feedline.sources.packed_list import PackedList
from feedline.sources.source import FieldSource, Transform

__all__ = ["NpyDataset"]

_LAST_NUMBER = re.compile(r"(.*?)([0-9]+)([^0-9]*)", re.DOTALL)


class NpyDataset(FieldSource):
    """`fields` is a path, or a tuple or dict of them.

    Each is a folder with one .npy file per sample, or one .npy file with a row per sample.
    """

    #: In `fields`, stands for the path of the sample's file in the first folder.
    PATH = Marker.PATH

    def __init__(
        self,
        fields: Any,
        transform: Transform | None = None,
        *,
        batch_transform: Transform | None = None,
    ) -> None:
        super().__init__(transform, batch_transform)
        layout = Layout(tuple(fields) if isinstance(fields, list) else fields)
        leaves = layout.take_leaves()
        paths = {name: _path(name, leaf) for name, leaf in leaves if not isinstance(leaf, Marker)}
        listings = _list_folders({name: p for name, p in paths.items() if os.path.isdir(p)})
        packed = _pack(listings)
        columns: dict[str, Column] = {}
        for name, path in paths.items():
            try:
                if path in listings:
                    columns[name] = FolderColumn(
                        f"{name} ({path!r})", os.path.join(path, ""), packed[path]
                    )
                else:
                    columns[name] = file_column(f"{name} ({path!r})", path)
            except ValueError as error:
                raise ValueError(f"cannot read {name}: {error}") from None
        folder = next(iter(listings), None)
        big_file = next((columns[name] for name, p in paths.items() if p not in listings), None)
        if folder is not None and big_file is not None:
            _check_names_count_rows(folder, listings[folder], big_file)
        length = next(iter(columns.values())).length
        for name, leaf in leaves:
            if leaf is Marker.INDEX:
                columns[name] = IndexColumn(name, length)
            elif leaf is Marker.PATH and folder is not None:
                columns[name] = PathColumn(name, os.path.join(folder, ""), packed[folder])
            elif leaf is Marker.PATH:
                columns[name] = PathColumn(name, "", list(paths.values()), np.array([length]))
        self._set_columns(layout, [columns[name] for name, _ in leaves])


def _path(name: str, leaf: Any) -> str:
    if not isinstance(leaf, (str, os.PathLike)):
        raise TypeError(
            f"{name} is a {type(leaf).__name__}, but must be the path of a folder or an .npy "
            "file. Several fields go in a tuple or a dict."
        )
    path: str = os.path.abspath(os.path.expanduser(leaf))
    if not os.path.exists(path):
        raise FileNotFoundError(f"cannot read {name}: there is no file or folder {path!r}")
    return path


def _list_folders(folders: dict[str, str]) -> dict[str, list[str]]:
    listings = {}
    for name, folder in folders.items():
        listings[folder] = list_files(folder, (".npy",))
        if not listings[folder]:
            raise FileNotFoundError(f"cannot read {name}: {folder!r} has no .npy files")
    return pair_by_name(listings) if listings else {}


def _pack(listings: dict[str, list[str]]) -> dict[str, PackedList[str]]:
    """Folders with the same names share one list."""
    packed: dict[str, PackedList[str]] = {}
    for folder, names in listings.items():
        twin = next((other for other in packed if listings[other] == names), None)
        packed[folder] = PackedList(names) if twin is None else packed[twin]
    return packed


def _check_names_count_rows(folder: str, names: list[str], big_file: Column) -> None:
    """The names must differ only in a number that counts up from 0 or 1, one for each row."""
    counter = _LAST_NUMBER.fullmatch(names[0])
    if counter is None or int(counter[2]) > 1:
        cause = f"the first is {names[0]!r}"
    else:
        before, after = counter[1], counter[3].lower()
        for number, name in enumerate(names, int(counter[2])):
            digits = name[len(before) : len(name) - len(after)]
            same_words = name.startswith(before) and name.lower().endswith(after)
            if not (same_words and digits and (digits.lstrip("0") or "0") == str(number)):
                cause = f"{name!r} stands where number {number} should"
                break
        else:
            if len(names) == big_file.length:
                return
            cause = f"there are {len(names):,} files and {big_file.length:,} rows"
    raise ValueError(
        f"the files in {folder!r} pair with the rows of {big_file.name} only if their names count "
        f"those rows, from 0 or from 1, but {cause}"
    )
