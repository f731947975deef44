"""Which fields hold masks. Their names suggest it, and their files must not say otherwise."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from feedline.decoders.pictures import jpeg, png
from feedline.decoders.pictures.decoding import PictureDecoder
from feedline.sources.columns.column import PathColumn
from feedline.storage import Storage

_MASK_WORDS = {"annotation", "label", "mask", "seg", "segmentation", "trimap"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILES_INSPECTED, _ROWS_INSPECTED = 5, 128
# Masks have few values, or else wide regions of one value. Photographs have neither, although a
# grey one on a plain background may be half flat.
_FEW_VALUES, _MOST_MASK_VALUES = 32, 256
_FLAT_SHARE, _FLAT_SHARE_OF_GREY = 0.9, 0.5


class _Content(NamedTuple):
    """What a file looks like. It may be like neither a mask nor a picture."""

    path: str
    in_colour: bool = True
    like_mask: bool = False
    like_picture: bool = False


def _has_palette(data: bytes) -> bool:
    return data.startswith(b"GIF") or (data.startswith(png.START) and data[25] == png.PALETTE)


def _inspect(storage: Storage, decoder: PictureDecoder, path: str) -> _Content:
    try:
        data = storage.read_files([path])[0].tobytes()
        if data.startswith(jpeg.START):
            return _Content(path, like_picture=True)
        values = np.atleast_3d(decoder.mask(data, path))
    except OSError:  # Reading that sample will say what is wrong with it.
        return _Content(path)
    pixels = np.ascontiguousarray(values[:: -(-len(values) // _ROWS_INSPECTED)])
    pixels = pixels.view(f"V{pixels.strides[1]}").ravel()
    in_colour, distinct = values.shape[2] > 2, len(set(pixels.tolist()))
    flat = int(np.count_nonzero(pixels[1:] == pixels[:-1])) / len(pixels)
    if distinct <= _FEW_VALUES:  # A blank or tiny file tells nothing.
        return _Content(path, in_colour, like_mask=1 < distinct <= len(pixels) / 4)
    like_mask = distinct <= _MOST_MASK_VALUES and flat >= _FLAT_SHARE
    like_picture = flat < (_FLAT_SHARE if in_colour else _FLAT_SHARE_OF_GREY)
    return _Content(path, in_colour, like_mask, like_picture and not _has_palette(data))


def find_masks(
    keys: Sequence[Any], columns: Sequence[PathColumn], storage: Storage, decoder: PictureDecoder
) -> list[bool]:
    """Of several fields, those whose key says so, or one of the last two parts of their path."""
    parts = [PurePath(column.prefix).parts for column in columns]
    shared, named = set(parts[0]).intersection(*parts), []
    for key, own in zip(keys, parts, strict=True):
        words = _WORD.findall(f"{key} {set(own[-2:]) - shared}")
        named.append(any(word.lower().removesuffix("s") in _MASK_WORDS for word in words))
    for key, column, is_mask in zip(keys, columns, named, strict=True):
        rows = np.unique(np.linspace(0, column.length - 1, _FILES_INSPECTED).astype(np.int64))
        files = [_inspect(storage, decoder, path) for path in column.rows(rows)]
        pictures = [file.path for file in files if file.like_picture]
        masks = [file.path for file in files if file.like_mask]
        if all(named):
            doubt = "all are named like masks"
        elif is_mask and pictures:
            doubt = f"{key!r} is named like one, but {pictures[0]!r} looks like a picture"
        elif not is_mask and masks and not pictures:
            doubt = f"{key!r} is not named like one, but {masks[0]!r} looks like one"
        elif not is_mask and named.count(False) > 1 and not all(f.in_colour for f in files):
            doubt = f"{key!r} is not named like one, but is not in colour"
        else:
            continue
        raise ValueError(
            f"cannot tell which of the fields {list(keys)} hold masks, whose values must not be "
            f"blended: {doubt}. Name them, as in masks={list(keys[-1:])}, or pass masks=[] if "
            "none does."
        )
    return named
