"""A user's transform, split into the steps that we fuse and those that run unchanged.

A pipeline is cheap to make and is made for each call, so that a transform which was swapped or
edited in place takes effect.
"""

import functools
import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.decoders.pictures import geometry
from feedline.decoders.pictures.conversion import (
    FOLDS,
    PILLOW,
    Conversion,
    Form,
    Pending,
    fold,
    rgb_planes,
)
from feedline.decoders.pictures.views import MaskView, View
from feedline.randomness.sample_rng import draw_integer
from feedline.sources.layout import Layout
from feedline.sources.source import Transform

Sizing = geometry.Resize | geometry.RandomResizedCrop | None


def _flatten(transform: Any) -> list[Any]:
    if type(transform) in (v1.Compose, v2.Compose):
        return [leaf for part in transform.transforms for leaf in _flatten(part)]
    if type(transform) is torch.nn.Sequential:
        return [leaf for part in transform for leaf in _flatten(part)]
    return [transform]


def _run(transforms: Sequence[Transform], sample: Any) -> Any:
    for transform in transforms:
        sample = transform(sample)
    return sample


def _finished(value: Any) -> Any:
    return value.to_tensor() if type(value) is Pending else value


class Fields(list[Any]):
    """A sample's fields, of which the pictures are `Pending`."""


class Pipeline:
    """The fused head (`steps`, then a conversion), and the stages that follow it."""

    def __init__(self, transform: Transform | None, layout: Layout, has_masks: bool) -> None:
        self._layout = layout
        transforms = [] if transform is None else _flatten(transform)
        self.steps: list[geometry.Step] = []
        self._head_conversions: list[Transform] = []
        form = self._read_head(transforms, has_masks)
        self._head = None if form == PILLOW else Conversion(form)
        self._is_random = any(step.random for step in self.steps)
        rest = transforms[len(self.steps) + len(self._head_conversions) :]
        # Runs of transforms, each with whether they are all stock conversions.
        self._stages = [
            (list(run), is_stock)
            for is_stock, run in itertools.groupby(rest, lambda t: type(t) in FOLDS)
        ]
        self._tails: dict[tuple[int, type], Conversion | None] = {}

    @functools.cached_property
    def sizing(self) -> tuple[Sizing, str]:
        """The step that limits how much of a picture's detail can be seen, if any, and its name."""
        first = next((step for step in self.steps if not isinstance(step, geometry.Flip)), None)
        step = first if isinstance(first, (geometry.Resize, geometry.RandomResizedCrop)) else None
        return step, repr(step)

    @property
    def ends_in_conversion(self) -> bool:
        return self._stages[-1][1] if self._stages else self._head is not None

    def _follows(self, transform: Any, form: Form) -> bool:
        """Whether `transform` would treat each picture of the sample alike, and keep its type."""
        is_v2 = isinstance(transform, v2.Transform)
        if self._layout.is_one_leaf:
            return is_v2 or form.kind is not tv_tensors.Image
        # Among several plain tensors, v2 transforms only the first.
        return is_v2 and form.kind is not torch.Tensor

    def _read_head(self, transforms: list[Any], has_masks: bool) -> Form:
        form = PILLOW
        for transform in transforms:
            if not self._follows(transform, form):
                break
            if folded := fold(transform, form):
                form = folded
                self._head_conversions.append(transform)
                continue
            # Scaling commutes with geometry, but a shift would change what padding holds.
            step = geometry.recognise(transform, form.kind, form.scale is not None, has_masks)
            if step is None or form.shift is not None:
                break
            self.steps.append(step)
        return form

    def _tail(self, stage: int, form: Form) -> Conversion | None:
        key = (stage, form.kind)
        if key not in self._tails:
            folded: Form | None = form
            for transform in self._stages[stage][0]:
                follows = folded and self._follows(transform, folded)
                folded = fold(transform, folded) if folded and follows else None
            self._tails[key] = folded and Conversion(folded)
        return self._tails[key]

    def _convert(self, stage: int, sample: Any) -> Fields | None:
        fields = Fields()
        for value in self._layout.split(sample) or ():
            if type(value) is tv_tensors.Mask:
                fields.append(value)
            elif (found := rgb_planes(value)) and (conversion := self._tail(stage, found[1])):
                fields.append(Pending(found[0], conversion))
            else:
                return None
        if not any(type(value) is Pending for value in fields):
            return None
        transforms = self._stages[stage][0]
        return Fields(v if type(v) is Pending else _run(transforms, v) for v in fields)

    def _leave_head(self, view: View | MaskView) -> Any:
        if isinstance(view, MaskView):
            return _run(self._head_conversions, view.to_mask())
        if self._head is None:
            return view.to_pillow()
        return Pending(view.planes(), self._head)

    def cut(self, views: geometry.Views) -> Fields:
        """Run the head, which is our code alone."""
        draw = random.Random(draw_integer()).random if self._is_random else float
        for step in self.steps:
            step.apply(views, draw)
        return Fields(map(self._leave_head, views))

    def run_stages(self, fields: Fields) -> Any:
        """The sample, or its `Fields` if it lacks only a last conversion."""
        sample: Any = fields
        for stage, (transforms, is_stock) in enumerate(self._stages):
            sample = self.finish(sample)
            sample = (is_stock and self._convert(stage, sample)) or _run(transforms, sample)
        return sample

    def finish(self, sample: Any) -> Any:
        if type(sample) is Fields:
            return self._layout.builder(False)([_finished(value) for value in sample])
        return sample
