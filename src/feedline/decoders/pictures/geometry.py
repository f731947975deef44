"""torchvision's crops, resizes and flips as steps on views, with the same distributions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.decoders.pictures.resampling import FILTER_REACH
from feedline.decoders.pictures.views import MaskView, Padding, View

Views = Sequence[View | MaskView]
#: Gives a uniform number in [0, 1).
Draw = Callable[[], float]

_CROP_ATTEMPTS = 10


class Step:
    """One crop, resize or flip, which treats all the views of a sample alike."""

    random: ClassVar[bool] = False

    def apply(self, views: Views, draw: Draw) -> None:
        raise NotImplementedError


def _common_size(views: Views) -> tuple[int, int]:
    size = views[0].size
    for view in views[1:]:
        if view.size != size:
            raise ValueError(
                "a random crop needs the fields of a sample to be of one size, but they are "
                + " and ".join("{} x {}".format(*view.size) for view in views)
            )
    return size


def _offset(room: int, draw: Draw) -> int:
    return int(draw() * (room + 1))


@dataclass
class Flip(Step):
    horizontal: bool
    chance: float
    random = True

    def apply(self, views: Views, draw: Draw) -> None:
        if draw() < self.chance:
            for view in views:
                view.flip(self.horizontal)


@dataclass
class Resize(Step):
    #: Height and width, or the shorter side alone, or nothing if `longest` decides.
    size: tuple[int, ...]
    longest: int | None
    kernel: str

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        if len(self.size) == 2:
            return self.size[1], self.size[0]
        short, long = sorted((width, height))
        if self.size:
            short, long = self.size[0], int(self.size[0] * long / short)
        if self.longest is not None and (long > self.longest or not self.size):
            short, long = int(self.longest * short / long), self.longest
        if not short:
            raise ValueError(f"max_size={self.longest} leaves no pixels of {width} x {height}")
        return (short, long) if width <= height else (long, short)

    def apply(self, views: Views, draw: Draw) -> None:
        for view in views:
            view.resize(*self.size_for(*view.size), self.kernel)


@dataclass
class CenterCrop(Step):
    height: int
    width: int

    def apply(self, views: Views, draw: Draw) -> None:
        for view in views:
            width, height = view.size
            lack_x, lack_y = max(self.width - width, 0), max(self.height - height, 0)
            if lack_x or lack_y:
                view.pad(lack_x // 2, lack_y // 2, -(-lack_x // 2), -(-lack_y // 2), Padding())
            left = round((width + lack_x - self.width) / 2)
            top = round((height + lack_y - self.height) / 2)
            view.crop(left, top, self.width, self.height)


@dataclass
class RandomCrop(Step):
    height: int
    width: int
    #: Left, top, right and bottom.
    margins: tuple[int, int, int, int]
    pad_if_needed: bool
    padding: Padding
    random = True

    def apply(self, views: Views, draw: Draw) -> None:
        width, height = _common_size(views)
        left, top, right, bottom = self.margins
        room_x, room_y = left + width + right - self.width, top + height + bottom - self.height
        if room_x < 0 or room_y < 0:
            if not self.pad_if_needed:
                raise ValueError(
                    f"RandomCrop cannot cut {self.width} x {self.height} pixels from "
                    f"{width} x {height}; pad_if_needed=True would pad it"
                )
            # What is lacking is added on both sides.
            lack_x, lack_y = max(-room_x, 0), max(-room_y, 0)
            left, top, right, bottom = left + lack_x, top + lack_y, right + lack_x, bottom + lack_y
        y, x = _offset(abs(room_y), draw), _offset(abs(room_x), draw)
        for view in views:
            if left or top or right or bottom:
                view.pad(left, top, right, bottom, self.padding)
            view.crop(x, y, self.width, self.height)


@dataclass
class RandomResizedCrop(Step):
    height: int
    width: int
    areas: tuple[float, float]
    ratios: tuple[float, float]
    kernel: str
    random = True

    def choose(self, width: int, height: int, draw: Draw) -> tuple[int, int, int, int]:
        """The crop's left, top, width and height."""
        (least, most), (narrowest, widest) = self.areas, self.ratios
        for _ in range(_CROP_ATTEMPTS):
            area = width * height * (least + (most - least) * draw())
            ratio = narrowest * (widest / narrowest) ** draw()
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                return _offset(width - across, draw), _offset(height - down, draw), across, down
        across, down = self._central_size(width, height)
        return (width - across) // 2, (height - down) // 2, across, down

    def _central_size(self, width: int, height: int) -> tuple[int, int]:
        narrowest, widest = self.ratios
        if width / height < narrowest:
            return width, max(round(width / narrowest), 1)
        if width / height > widest:
            return max(round(height * widest), 1), height
        return width, height

    def greatest_zoom(self, width: int, height: int) -> float:
        """The most output pixels that any crop makes of one of the picture's, along an axis."""
        area = width * height * self.areas[0]
        across, down = self._central_size(width, height)
        across_least = min(math.sqrt(area * self.ratios[0]), across)
        down_least = min(math.sqrt(area / self.ratios[1]), down)
        return max(self.width / max(across_least, 1), self.height / max(down_least, 1))

    def apply(self, views: Views, draw: Draw) -> None:
        crop = self.choose(*_common_size(views), draw)
        for view in views:
            view.crop(*crop)
            view.resize(self.width, self.height, self.kernel)


class _NotStockError(Exception):
    """An argument is one that only torchvision itself can honour, or refuse in its own words."""


def _require(condition: object) -> None:
    if not condition:
        raise _NotStockError


def _integers(value: Any, lengths: tuple[int, ...], least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    _require(len(values) in lengths)
    for item in values:
        _require(type(item) is int and item >= least)
    return values


def _interval(value: Any) -> tuple[float, float]:
    _require(isinstance(value, (list, tuple)) and len(value) == 2 and 0 <= value[0] <= value[1])
    return float(value[0]), float(value[1])


def _kernel(transform: Any, kind: type) -> str:
    name = getattr(transform.interpolation, "value", transform.interpolation)
    if isinstance(name, int):  # One of Pillow's constants.
        name = Image.Resampling(name).name.lower()
    # Pillow always antialiases; on tensors it is a choice.
    _require(name in FILTER_REACH and (kind is Image.Image or transform.antialias is True))
    return str(name)


def _resize(transform: Any, kind: type, scaled: bool) -> Step:
    size = () if transform.size is None else _integers(transform.size, (1, 2), 1)
    longest = transform.max_size
    if longest is not None or not size:
        _require(type(longest) is int and len(size) < 2 and longest > max(size, default=0))
    return Resize(size, longest, _kernel(transform, kind))


def _center_crop(transform: Any, kind: type, scaled: bool) -> Step:
    return CenterCrop(*_integers(transform.size, (2,), 1))


def _fill_for(fill: Any, kind: type) -> Any:
    if isinstance(fill, dict):
        _require(kind in fill or "others" in fill)
        fill = fill.get(kind, fill.get("others"))
    return 0 if fill is None else fill


def _random_crop(transform: Any, kind: type, scaled: bool) -> Step:
    height, width = _integers(transform.size, (2,), 1)
    sides = _integers(transform.padding or 0, (1, 2, 4), 0)
    left, top, right, bottom = sides * (4 // len(sides))
    if isinstance(transform, v2.RandomCrop) and len(sides) == 4:
        top, right = right, top  # It keeps them as left, right, top, bottom.
    mode = transform.padding_mode
    # v1 pads in several goes, and a reflection of a reflection is another picture.
    is_mirror = mode in ("reflect", "symmetric")
    _require(mode in ("constant", "edge") or (is_mirror and not transform.pad_if_needed))
    colour = _integers(_fill_for(transform.fill, kind), (1, 3), 0)
    _require(max(colour) <= (0 if scaled else 255))
    mask_fill = transform.fill
    if isinstance(mask_fill, dict):
        mask_fill = mask_fill.get(tv_tensors.Mask, mask_fill.get("others"))
    # A colour is no value for a mask; with masks, `recognise` leaves that to torchvision.
    mask_value = mask_fill if type(mask_fill) is int and 0 <= mask_fill <= 255 else None
    padding = Padding(mode, colour if len(colour) == 3 else colour[0], mask_value)
    return RandomCrop(height, width, (left, top, right, bottom), transform.pad_if_needed, padding)


def _random_resized_crop(transform: Any, kind: type, scaled: bool) -> Step:
    height, width = _integers(transform.size, (2,), 1)
    ratios = _interval(transform.ratio)
    _require(ratios[0] > 0)
    areas = _interval(transform.scale)
    return RandomResizedCrop(height, width, areas, ratios, _kernel(transform, kind))


_READERS: dict[type, Callable[[Any, type, bool], Step]] = {
    stock: reader
    for module in (v1, v2)
    for stock, reader in {
        module.Resize: _resize,
        module.CenterCrop: _center_crop,
        module.RandomCrop: _random_crop,
        module.RandomResizedCrop: _random_resized_crop,
        module.RandomHorizontalFlip: lambda transform, kind, scaled: Flip(True, transform.p),
        module.RandomVerticalFlip: lambda transform, kind, scaled: Flip(False, transform.p),
    }.items()
}


def recognise(transform: Any, kind: type, scaled: bool, has_masks: bool) -> Step | None:
    """The step that does what `transform` would do to a picture of the type `kind`, if any.

    `scaled` says that the picture's values would no longer be bytes by then.
    """
    reader = _READERS.get(type(transform))
    if reader is None:
        return None
    try:
        step = reader(transform, kind, scaled)
    except _NotStockError:
        return None
    if has_masks and isinstance(step, RandomCrop) and step.padding.mask_value is None:
        return None
    return step
