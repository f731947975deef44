"""Decoded pictures in shared memory, no larger than the transform needs them."""

import math
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.decoders.pictures import geometry
from feedline.decoders.pictures.picture import Decoded, Picture
from feedline.decoders.pictures.views import View
from feedline.sources.images.pipeline import Sizing
from feedline.storage import budget
from feedline.storage.stores import ByteStore

# Entries are found by a hash of the path and the resolution, so that they stay right when samples
# are replaced, and a transform that needs another resolution gets entries of its own.
_SLOTS_PER_FILE = 8
_MOST_PROBES = 64
_LENGTH_BYTES = 8
# Pixels kept for each output pixel of the smallest crop, along each axis. The margin keeps two
# resizes close to one.
_COVER = 1.25

#: An array, and what is known about it.
Entry = tuple[NDArray[Any], Any]


def _reduced(picture: Picture, sizing: Sizing) -> Entry:
    view = View(picture)
    width, height = view.size
    if isinstance(sizing, geometry.Resize):
        new_width, new_height = sizing.size_for(width, height)
        if new_width * new_height < width * height:
            view.resize(new_width, new_height, sizing.kernel)
    elif sizing is not None and (zoom := _COVER * sizing.greatest_zoom(width, height)) < 1:
        view.resize(math.ceil(width * zoom), math.ceil(height * zoom), "lanczos")
    image = view.to_pillow()
    return np.asarray(image), (image.info, (width, height))


class PictureCache:
    """Decoded files by name. One that does not fit is reduced alike, so no sample shows which."""

    def __init__(self, count: int, limit: int) -> None:
        self._store = ByteStore(max(count * _SLOTS_PER_FILE, _MOST_PROBES), limit)
        budget.promise(self._store, limit)

    def picture(self, name: str, sizing: Sizing, load: Callable[[], Picture]) -> Picture:
        """`name` must tell the picture, and the resolution that `sizing` gives, from all others."""
        pixels, (info, size) = self._entry(name, lambda: _reduced(load(), sizing))
        return Decoded(pixels, info.copy, size)

    def mask(self, name: str, load: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        return self._entry(name, lambda: (np.ascontiguousarray(load()), None))[0]

    def _entry(self, name: str, make: Callable[[], Entry]) -> Entry:
        home = zlib.crc32(name.encode("utf-8", "surrogatepass"))
        for probe in range(_MOST_PROBES):
            slot = (home + probe) % self._store.count
            stored = self._store.get(slot)
            if stored is None:
                array, facts = make()
                header = pickle.dumps((name, array.shape, array.dtype.str, facts))
                # If another worker takes the slot first, a later epoch finds the next one.
                self._store.put(slot, array, header, len(header).to_bytes(_LENGTH_BYTES, "little"))
                return array, facts
            data = stored.data
            end = len(data) - _LENGTH_BYTES - int.from_bytes(data[-_LENGTH_BYTES:], "little")
            stored_name, shape, dtype, facts = pickle.loads(data[end:-_LENGTH_BYTES])
            if stored_name == name:
                return np.ndarray(shape, dtype, data), facts
        return make()
