"""A user's transform, split into the steps that we fuse and those that run unchanged.

A pipeline is cheap to make and is made for each call, so that a transform which was swapped or
edited in place takes effect.
"""

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.decoders.pictures import geometry
from feedline.decoders.pictures.conversion import (
    FOLDS,
    PILLOW,
    Conversion,
    Form,
    Pending,
    folded_conversion,
    planes_of,
)
from feedline.decoders.pictures.draws import QuickDraws
from feedline.decoders.pictures.exact_views import StackView
from feedline.decoders.pictures.transforms import flatten, read_run
from feedline.decoders.pictures.views import MaskView, View
from feedline.randomness.sample_rng import draw_integer
from feedline.sources.layout import Layout
from feedline.sources.source import Transform

Sizing = geometry.Resize | geometry.RandomResizedCrop | None
Draw = Callable[[], float]

_RESIZES = (geometry.Resize, geometry.RandomResizedCrop)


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
        self._layout, self._has_masks = layout, has_masks
        transforms = flatten(transform)
        head = read_run(transforms, PILLOW, self._accepts)
        self.steps, self._head_conversions = head.steps, head.conversions
        self._head = None if head.form.is_pillow else folded_conversion(head.form)
        self._is_random = head.is_random
        rest = transforms[len(head.transforms) :]
        # Runs of transforms, each with whether they are all stock conversions.
        self._stages = [
            (list(run), is_stock)
            for is_stock, run in itertools.groupby(rest, lambda t: type(t) in FOLDS)
        ]
        self._tails: dict[tuple[int, Form], Conversion | None] = {}

    @functools.cached_property
    def sizing(self) -> tuple[Sizing, str]:
        """The step that limits how much of a picture's detail can be seen, if any, and its name."""
        first = next((step for step in self.steps if not isinstance(step, geometry.Flip)), None)
        step = first if isinstance(first, _RESIZES) else None
        return step, repr(step)

    @property
    def ends_in_conversion(self) -> bool:
        return self._stages[-1][1] if self._stages else self._head is not None

    @property
    def unfused(self) -> list[Transform]:
        return [one for run, is_stock in self._stages if not is_stock for one in run]

    def _accepts(self, transform: Any, step: geometry.Step | None, form: Form) -> bool:
        """Whether `transform` would treat each picture of the sample alike, and keep its type."""
        if isinstance(step, geometry.Pad):  # A seed gives the steps after it torchvision's draws.
            return False
        lacks_mask_value = isinstance(step, geometry.RandomCrop) and step.padding.mask_value is None
        if self._has_masks and lacks_mask_value:
            return False
        is_v2 = isinstance(transform, v2.Transform)
        if self._layout.is_one_leaf:
            return is_v2 or form.kind is not tv_tensors.Image
        # Among several plain tensors, v2 transforms only the first.
        return is_v2 and form.kind is not torch.Tensor

    def _tail(self, stage: int, form: Form) -> Conversion | None:
        if (key := (stage, form)) not in self._tails:
            transforms = self._stages[stage][0]
            run = read_run(transforms, form, self._accepts)
            is_whole = len(run.transforms) == len(transforms)
            self._tails[key] = folded_conversion(run.form) if is_whole else None
        return self._tails[key]

    def _convert(self, stage: int, sample: Any) -> Fields | None:
        fields = Fields()
        for value in self._layout.split(sample) or ():
            if type(value) is tv_tensors.Mask:
                fields.append(value)
            elif (found := planes_of(value)) and (conversion := self._tail(stage, found[1])):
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

    def draw_for_sample(self) -> Draw:
        """The current sample's source of uniform numbers."""
        return random.Random(draw_integer()).random if self._is_random else float

    @functools.cached_property
    def cuts_stacks(self) -> bool:
        """Whether all its work can be done for many pictures of one size at once."""
        resizes = any(isinstance(step, _RESIZES) for step in self.steps)
        is_one_picture = self._layout.is_one_leaf and not self._has_masks
        return is_one_picture and self._head is not None and not (self._stages or resizes)

    def cut_stack(self, planes: NDArray[np.uint8], draws: Sequence[Draw]) -> Pending:
        """What `cut` gives for each of these pictures with its draws, as one stack."""
        assert self._head is not None
        views = [StackView(planes)]
        for step in self.steps:
            step.apply(views, QuickDraws(lambda: np.array([draw() for draw in draws])))
        return Pending(views[0].planes, self._head)

    def cut(self, views: Sequence[View | MaskView]) -> Fields:
        """Run the head, which is our code alone."""
        draws = QuickDraws(self.draw_for_sample())
        for step in self.steps:
            step.apply(views, draws)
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
