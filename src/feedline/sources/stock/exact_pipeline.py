"""A torchvision dataset's transform, with its runs of stock steps done faster to the same bits.

A pipeline is made for each batch, so that a transform which was swapped or edited takes effect.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.decoders.pictures import geometry
from feedline.decoders.pictures.conversion import Form, Pending, exact_conversion, form_of
from feedline.decoders.pictures.draws import BatchDraws, TorchDraws
from feedline.decoders.pictures.exact_views import ExactView, StackView
from feedline.decoders.pictures.picture import Decoded, Picture, pixels_of
from feedline.decoders.pictures.transforms import Run, flatten, read_run
from feedline.system.imitations import Imitation

_MOST_WORDS_PER_STEP = 2


def _is_exact(transform: Any, step: geometry.Step | None, form: Form) -> bool:
    """Whether we get the same values. On tensors, resizes and mirrors follow other rules."""
    if form.kind is tv_tensors.Image and not isinstance(transform, v2.Transform):
        return False
    if isinstance(step, (geometry.Resize, geometry.RandomResizedCrop)):
        return form.is_pillow
    is_mirror = isinstance(step, (geometry.Pad, geometry.RandomCrop)) and step.padding.is_mirror
    return form.is_pillow or not is_mirror


def _keeps_strides(transform: Any, step: geometry.Step | None, form: Form) -> bool:
    """Whether we also get the same layout in memory, on which `randn_like` and sums depend."""
    return _is_exact(transform, step, form) and (step is None or form.is_pillow)


def collates_to_tensor(form: Form) -> bool:
    """`set_return_type` can make a batch of `tv_tensors.Image` one of those too."""
    if form.kind is not tv_tensors.Image:
        return form.kind is torch.Tensor
    return type(torch.stack([torch.empty(0).as_subclass(form.kind)])) is torch.Tensor


def case_of(run: Run) -> int:
    """Equal for runs that do the same, so that each is compared with torchvision on its own."""
    return hash((run.steps, run.form, *map(type, run.transforms)))


def _view_of(value: Any) -> ExactView:
    if isinstance(value, Picture):
        return ExactView(value)
    if isinstance(value, torch.Tensor):
        return ExactView(Decoded(value.as_subclass(torch.Tensor).numpy().transpose(1, 2, 0)))
    return ExactView(Decoded(pixels_of(value)))


def _as_torchvision_has_it(value: Any) -> Any:
    return ExactView(value).to_pillow() if isinstance(value, Picture) else value


class _Fused:
    """A run, for one picture at a time. With `into_batch`, no user's code sees the result."""

    def __init__(self, run: Run, into_batch: bool) -> None:
        self.run, self._into_batch = run, into_batch
        self.case = hash((case_of(run), into_batch))
        self._draws = TorchDraws()
        self._conversion = None if run.form.is_pillow else exact_conversion(run.form)
        # All but `ToTensor` keep Pillow's order of bytes.
        is_planar = any(type(one) in (v1.ToTensor, v2.ToTensor) for one in run.conversions)
        self._channels_last = not is_planar

    def apply(self, value: Any) -> Any:
        views = [_view_of(value)]
        for step in self.run.steps:
            step.apply(views, self._draws)
        if self._conversion is None:
            return views[0].to_pillow()
        pending = Pending(views[0].planes(), self._conversion)
        return pending if self._into_batch else pending.to_tensor(self._channels_last)

    def apply_in_torchvision(self, value: Any) -> Any:
        value = _as_torchvision_has_it(value)
        for transform in self.run.transforms:
            value = transform(value)
        return value

    def agrees(self, imitation: Imitation, value: Any) -> bool:
        return imitation.holds(
            self.case,
            lambda: self._evidence(self.apply_in_torchvision(value)),
            lambda: self._evidence(self.apply(value)),
        )

    def _evidence(self, result: Any) -> Any:
        if self._into_batch:
            return result.to_tensor() if type(result) is Pending else result
        return result, isinstance(result, torch.Tensor) and result.is_contiguous()


class ExactPipeline:
    """For pictures that start in `form`. With `into_batch`, the result may be `Pending`."""

    def __init__(self, transform: Any, form: Form, into_batch: bool, imitation: Imitation) -> None:
        self.transforms = flatten(transform)
        self._form, self._into_batch, self._imitation = form, into_batch, imitation
        self._fused: dict[tuple[int, Form], _Fused | None] = {}

    def _fused_from(self, start: int, form: Form) -> _Fused | None:
        try:
            return self._fused[start, form]
        except KeyError:
            return self._fused.setdefault((start, form), self._fuse(start, form))

    def _fuse(self, start: int, form: Form) -> _Fused | None:
        rest = self.transforms[start:]
        run = read_run(rest, form, _is_exact)
        if self._into_batch and len(run.transforms) == len(rest) and collates_to_tensor(run.form):
            return _Fused(run, into_batch=True)
        run = read_run(rest if form.is_pillow else [], form, _keeps_strides)
        # Between two of Pillow's images, only the first run has something to save: the decoding.
        is_faster = run.transforms and (start == 0 or not run.form.is_pillow)
        return _Fused(run, into_batch=False) if is_faster else None

    def forecast(self) -> list[Any]:
        """The runs and the other transforms in turn, if those keep a picture's form."""
        parts: list[Any] = []
        at, form = 0, self._form
        while at < len(self.transforms):
            if fused := self._fused_from(at, form):
                parts.append(fused.run)
                at, form = at + len(fused.run.transforms), fused.run.form
            else:
                parts.append(self.transforms[at])
                at += 1
        return parts

    def apply(self, picture: Picture) -> Any:
        value: Any = picture
        at, transforms = 0, self.transforms
        while at < len(transforms):
            form = form_of(value) if at else self._form
            fused = form and self._fused_from(at, form)
            if fused and fused.agrees(self._imitation, value):
                value, at = fused.apply(value), at + len(fused.run.transforms)
            else:
                value, at = transforms[at](_as_torchvision_has_it(value)), at + 1
        return _as_torchvision_has_it(value)


def is_stackable(run: Run) -> bool:
    """Whether each picture takes the same number of draws, and a stack of them is the faster."""
    resizes = [step for step in run.steps if isinstance(step, geometry.Resize)]
    is_irregular = any(isinstance(step, geometry.RandomResizedCrop) for step in run.steps)
    return not is_irregular and (run.form.channels == 1 or not resizes)


def cut_stack(
    run: Run, planes: NDArray[np.uint8], get_words: Callable[[int], NDArray[np.uint32]]
) -> NDArray[np.uint8]:
    """Apply the run's steps. `get_words` gives a number of random words for each picture."""

    def cut(planes: NDArray[np.uint8], draws: BatchDraws) -> NDArray[np.uint8]:
        views = [StackView(planes)]
        for step in run.steps:
            step.apply(views, draws)
        return views[0].planes

    trial = BatchDraws(np.zeros((1, _MOST_WORDS_PER_STEP * len(run.steps)), np.uint32))
    if run.is_random:
        cut(planes[:1], trial)
    return cut(planes, BatchDraws(get_words(trial.taken)) if trial.taken else trial)
