"""Pictures for benchmarks, cut from the photographs that scikit-image and scikit-learn ship.

Noise would mislead: it is several times as large as a photograph once compressed, and a decoder's
time follows the file's size.
"""

import functools
import importlib.resources
import random
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import generated

_SOURCES = {
    "skimage": [
        "data/astronaut.png",
        "data/chelsea.png",
        "data/coffee.png",
        "data/motorcycle_left.png",
        "data/rocket.jpg",
    ],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}
_TILE = (500, 375)
_DISTINCT_PIXELS = 200_000_000


@functools.cache
def photographs() -> dict[str, Image.Image]:
    """The originals by name, in RGB. Each is about 500 pixels wide."""
    found = {}
    for package, names in _SOURCES.items():
        for name in names:
            with Image.open(importlib.resources.files(package) / name) as picture:
                # Through an array, to drop colour profiles that PNG decoders warn about.
                found[Path(name).stem] = Image.fromarray(np.asarray(picture.convert("RGB")))
    return found


def _cut(size: tuple[int, int], draw: random.Random) -> Image.Image:
    source = draw.choice(list(photographs().values()))
    zoom = min(source.width / size[0], source.height / size[1]) * draw.uniform(0.8, 1)
    width, height = size[0] * zoom, size[1] * zoom
    left, top = draw.uniform(0, source.width - width), draw.uniform(0, source.height - height)
    return source.resize(size, Image.Resampling.LANCZOS, (left, top, left + width, top + height))


def photograph(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """A picture of (width, height). A large one is a mosaic, since an enlargement has no detail."""
    draw = random.Random(seed)
    if size[0] <= 2 * _TILE[0] and size[1] <= 2 * _TILE[1]:
        return _cut(size, draw)
    mosaic = Image.new("RGB", size)
    for top in range(0, size[1], _TILE[1]):
        for left in range(0, size[0], _TILE[0]):
            mosaic.paste(_cut(_TILE, draw), (left, top))
    return mosaic


def image_folder(size: tuple[int, int], count: int, suffix: str = "jpg", classes: int = 8) -> Path:
    """A folder of `count` pictures of (width, height), with a subfolder for each class.

    JPEGs have quality 90 and 4:2:0 chroma. Past 200 million pixels the files repeat.
    """

    def generate(root: Path) -> None:
        distinct = max(1, _DISTINCT_PIXELS // (size[0] * size[1]))
        paths = [root / f"class{n % classes}" / f"{n}.{suffix}" for n in range(count)]
        for number, path in enumerate(paths):
            path.parent.mkdir(exist_ok=True)
            if number < distinct:
                photograph(size, seed=number).save(path, quality=90)
            else:
                path.write_bytes(paths[number % distinct].read_bytes())

    return generated(f"images-{size[0]}x{size[1]}-{count}-{suffix}", generate)
