"""torchvision's crops, resizes and flips as steps on views."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from feedline.decoders.pictures.draws import Draws
from feedline.decoders.pictures.exact_views import StackView
from feedline.decoders.pictures.views import MaskView, Padding, View

Views = Sequence[View | MaskView | StackView]

_CROP_ATTEMPTS = 10


class Step:
    """One crop, resize or flip, which treats all the views of a sample alike."""

    random: ClassVar[bool] = False

    def apply(self, views: Views, draws: Draws) -> None:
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


@dataclass(frozen=True)
class Flip(Step):
    horizontal: bool
    chance: float
    random = True

    def apply(self, views: Views, draws: Draws) -> None:
        is_chosen = draws.happens(self.chance)
        for view in views:
            view.flip(self.horizontal, is_chosen)


@dataclass(frozen=True)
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

    def apply(self, views: Views, draws: Draws) -> None:
        for view in views:
            view.resize(*self.size_for(*view.size), self.kernel)


@dataclass(frozen=True)
class CenterCrop(Step):
    height: int
    width: int

    def apply(self, views: Views, draws: Draws) -> None:
        for view in views:
            width, height = view.size
            lack_x, lack_y = max(self.width - width, 0), max(self.height - height, 0)
            if lack_x or lack_y:
                view.pad(lack_x // 2, lack_y // 2, -(-lack_x // 2), -(-lack_y // 2), Padding())
            left = round((width + lack_x - self.width) / 2)
            top = round((height + lack_y - self.height) / 2)
            view.crop(left, top, self.width, self.height)


@dataclass(frozen=True)
class Pad(Step):
    #: Left, top, right and bottom.
    margins: tuple[int, int, int, int]
    padding: Padding

    def apply(self, views: Views, draws: Draws) -> None:
        for view in views:
            view.pad(*self.margins, self.padding)


@dataclass(frozen=True)
class RandomCrop(Step):
    height: int
    width: int
    #: Left, top, right and bottom.
    margins: tuple[int, int, int, int]
    pad_if_needed: bool
    padding: Padding
    is_v2: bool
    random = True

    def apply(self, views: Views, draws: Draws) -> None:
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
        x, y = draws.crop_corner(abs(room_x), abs(room_y), self.is_v2)
        for view in views:
            if left or top or right or bottom:
                view.pad(left, top, right, bottom, self.padding)
            view.crop(x, y, self.width, self.height)


@dataclass(frozen=True)
class RandomResizedCrop(Step):
    height: int
    width: int
    areas: tuple[float, float]
    ratios: tuple[float, float]
    kernel: str
    random = True

    def choose(self, width: int, height: int, draws: Draws) -> tuple[int, int, int, int]:
        """The crop's left, top, width and height."""
        for _ in range(_CROP_ATTEMPTS):
            area = width * height * draws.uniform(*self.areas)
            ratio = draws.log_uniform(*self.ratios)
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                return *draws.resized_crop_corner(width - across, height - down), across, down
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

    def apply(self, views: Views, draws: Draws) -> None:
        crop = self.choose(*_common_size(views), draws)
        for view in views:
            view.crop(*crop)
            view.resize(self.width, self.height, self.kernel)
