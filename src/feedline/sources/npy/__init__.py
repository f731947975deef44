"""`NpyDataset`: folders of .npy files, and big .npy files."""

import re
from typing import Any

import numpy as np

from feedline.sources.columns.column import Column, IndexColumn, PathColumn
from feedline.sources.columns.paired import paired_paths, path_in
from feedline.sources.layout import Marker, split_fields
from feedline.sources.npy.columns import FolderColumn, file_column
from feedline.sources.source import FieldSource, Transform
from feedline.storage import LocalStorage, listing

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
        layout, leaves = split_fields(fields)
        storage, paths, folders = LocalStorage(), {}, {}
        for name, leaf in leaves.items():
            if isinstance(leaf, Marker):
                continue
            paths[name] = path = path_in(name, leaf)
            if (stat := listing.find(storage, path)) is None:
                raise FileNotFoundError(f"cannot read {name}: there is no file or folder {path!r}")
            if stat.is_folder:
                folders[name] = path
        listed = paired_paths(storage, folders, (".npy",), recursive=False)
        columns: dict[str, Column] = {}
        for name, path in paths.items():
            try:
                if name in listed:
                    columns[name] = FolderColumn(f"{name} ({path!r})", storage, listed[name])
                else:
                    columns[name] = file_column(f"{name} ({path!r})", storage, path)
            except ValueError as error:
                raise ValueError(f"cannot read {name}: {error}") from None
        first_folder = next(iter(listed.values()), None)
        big_file = next((columns[name] for name in paths if name not in listed), None)
        if first_folder is not None and big_file is not None:
            _check_names_count_rows(first_folder, big_file)
        length = next(iter(columns.values())).length
        for name, leaf in leaves.items():
            if leaf is Marker.INDEX:
                columns[name] = IndexColumn(name, length)
            elif leaf is Marker.PATH:
                one_file = PathColumn(name, "", list(paths.values()), np.array([length]))
                columns[name] = first_folder or one_file
        self._set_columns(layout, [columns[name] for name in leaves], storage)


def _check_names_count_rows(folder: PathColumn, big_file: Column) -> None:
    """The names must differ only in a number that counts up from 0 or 1, one for each row."""
    names = folder.files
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
        f"the files in {folder.prefix!r} pair with the rows of {big_file.name} only if their "
        f"names count those rows, from 0 or from 1, but {cause}"
    )
