"""Reads torchvision's transforms: which ones are stock, and the steps that do the same."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.decoders.pictures.conversion import Form, fold
from feedline.decoders.pictures.geometry import (
    CenterCrop,
    Flip,
    Pad,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    Step,
)
from feedline.decoders.pictures.resampling import FILTER_REACH
from feedline.decoders.pictures.views import Padding
from feedline.system.imitations import is_unpatched

TARGET_TRANSFORM = "the target_transform runs for each sample"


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


def _resize(transform: Any, form: Form) -> Step:
    size = () if transform.size is None else _integers(transform.size, (1, 2), 1)
    longest = transform.max_size
    if longest is not None or not size:
        _require(type(longest) is int and len(size) < 2 and longest > max(size, default=0))
    return Resize(size, longest, _kernel(transform, form.kind))


def _center_crop(transform: Any, form: Form) -> Step:
    return CenterCrop(*_integers(transform.size, (2,), 1))


def _fill_for(fill: Any, kind: type) -> Any:
    if isinstance(fill, dict):
        _require(kind in fill or "others" in fill)
        fill = fill.get(kind, fill.get("others"))
    return 0 if fill is None else fill


def _margins(transform: Any) -> tuple[int, int, int, int]:
    sides = _integers(transform.padding or 0, (1, 2, 4), 0)
    left, top, right, bottom = sides * (4 // len(sides))
    if isinstance(transform, v2.RandomCrop) and len(sides) == 4:
        top, right = right, top  # It keeps them as left, right, top, bottom.
    return left, top, right, bottom


def _padding(transform: Any, form: Form) -> Padding:
    mode, fill = transform.padding_mode, transform.fill
    _require(mode in ("constant", "edge", "reflect", "symmetric"))
    colour = _integers(_fill_for(fill, form.kind), (1, form.channels), 0)
    _require(max(colour) <= (255 if form.is_bytes else 0))
    if isinstance(fill, dict):
        fill = fill.get(tv_tensors.Mask, fill.get("others"))
    mask_value = fill if type(fill) is int and 0 <= fill <= 255 else None
    return Padding(mode, colour if len(colour) == 3 else colour[0], mask_value)


def _pad(transform: Any, form: Form) -> Step:
    return Pad(_margins(transform), _padding(transform, form))


def _random_crop(transform: Any, form: Form) -> Step:
    height, width = _integers(transform.size, (2,), 1)
    padding, if_needed = _padding(transform, form), transform.pad_if_needed
    # v1 pads in several goes, and a reflection of a reflection is another picture.
    _require(not (if_needed and padding.is_mirror))
    is_v2 = isinstance(transform, v2.Transform)
    return RandomCrop(height, width, _margins(transform), bool(if_needed), padding, is_v2)


def _random_resized_crop(transform: Any, form: Form) -> Step:
    height, width = _integers(transform.size, (2,), 1)
    ratios = _interval(transform.ratio)
    _require(ratios[0] > 0)
    areas = _interval(transform.scale)
    return RandomResizedCrop(height, width, areas, ratios, _kernel(transform, form.kind))


def _flip(transform: Any, form: Form) -> Step:
    horizontal = isinstance(transform, (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip))
    return Flip(horizontal, float(transform.p))


_READERS: dict[type, Callable[[Any, Form], Step]] = {
    stock: reader
    for module in (v1, v2)
    for stock, reader in {
        module.Resize: _resize,
        module.CenterCrop: _center_crop,
        module.Pad: _pad,
        module.RandomCrop: _random_crop,
        module.RandomResizedCrop: _random_resized_crop,
        module.RandomHorizontalFlip: _flip,
        module.RandomVerticalFlip: _flip,
    }.items()
}


def recognise(transform: Any, form: Form) -> Step | None:
    """The step that does what `transform` would do to a picture of this form, if any."""
    reader = _READERS.get(type(transform))
    # Scaling commutes with geometry, but a shift would change what padding holds.
    if reader is None or form.is_shifted:
        return None
    try:
        return reader(transform, form)
    except _NotStockError:
        return None


def is_unaltered(transform: Any) -> bool:
    """Whether calling it runs the code of its library alone: no hook, and no patch."""
    if not isinstance(transform, torch.nn.Module):
        return is_unpatched(transform, "__call__")
    members = vars(transform)
    has_hooks = members.get("_forward_hooks") or members.get("_forward_pre_hooks")
    return not has_hooks and is_unpatched(transform, "forward")


def flatten(transform: Any) -> list[Any]:
    """The transforms that run in turn, without the containers around them."""
    kind = type(transform)
    if kind in (v1.Compose, v2.Compose, torch.nn.Sequential) and is_unaltered(transform):
        parts = transform if kind is torch.nn.Sequential else transform.transforms
        return [leaf for part in parts for leaf in flatten(part)]
    return [] if transform is None else [transform]


class Run(NamedTuple):
    """Stock transforms in a row, as steps on bytes and then one conversion to `form`."""

    steps: tuple[Step, ...]
    form: Form
    #: The transforms that it stands for, and those of them that are conversions.
    transforms: tuple[Any, ...]
    conversions: tuple[Any, ...]

    @property
    def is_random(self) -> bool:
        return any(step.random for step in self.steps)


def read_run(
    transforms: Sequence[Any], form: Form, accepts: Callable[[Any, Step | None, Form], bool]
) -> Run:
    """The longest run with which these transforms begin. It may be empty.

    `accepts` gets each transform, its step unless it is a conversion, and the form before it.
    """
    steps: list[Step] = []
    conversions: list[Any] = []
    for transform in transforms:
        folded = fold(transform, form)
        step = None if folded else recognise(transform, form)
        if not ((folded or step) and is_unaltered(transform) and accepts(transform, step, form)):
            break
        if step:
            steps.append(step)
        else:
            conversions.append(transform)
        form = folded or form
    length = len(steps) + len(conversions)
    return Run(tuple(steps), form, tuple(transforms[:length]), tuple(conversions))


def runs_unchanged(transform: Any) -> str:
    """The obstacle that a transform is if it is in no run."""
    name = getattr(transform, "__name__", type(transform).__name__)
    return f"the transform {name} runs unchanged, for each sample"
