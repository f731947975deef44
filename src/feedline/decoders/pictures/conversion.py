"""torchvision's conversions and `Normalize`, folded into one multiplication and one addition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.decoders.pictures.picture import from_pillow

Channels = tuple[float, ...]


class Form(NamedTuple):
    """What becomes of RGB bytes: a `kind` of object, and as float32, `bytes * scale + shift`."""

    kind: type
    scale: Channels | None = None  # None while they are still bytes.
    shift: Channels | None = None  # None until they are normalised.


PILLOW = Form(Image.Image)
_UNIT = (1 / 255,) * 3


def _to_tensor(transform: Any, form: Form) -> Form | None:
    fits = form == PILLOW and torch.get_default_dtype() is torch.float32
    return Form(torch.Tensor, _UNIT) if fits else None


def _pil_to_tensor(transform: Any, form: Form) -> Form | None:
    return Form(torch.Tensor) if form == PILLOW else None


def _to_image(transform: Any, form: Form) -> Form | None:
    return Form(tv_tensors.Image, form.scale, form.shift)


def _to_pure_tensor(transform: Any, form: Form) -> Form | None:
    return None if form == PILLOW else Form(torch.Tensor, form.scale, form.shift)


def _to_dtype(transform: Any, form: Form) -> Form | None:
    dtype = transform.dtype
    if isinstance(dtype, dict):
        dtype = dtype.get(form.kind, dtype.get("others"))
    if form == PILLOW:
        return None
    if dtype is (torch.float32 if form.scale else torch.uint8):
        return form
    if dtype is torch.float32:
        # ConvertImageDtype has no such switch, and always scales.
        return Form(form.kind, _UNIT if getattr(transform, "scale", True) else (1.0,) * 3)
    return None


def _channels(values: Any) -> Channels | None:
    if isinstance(values, (torch.Tensor, np.ndarray)):
        values = values.tolist()
    values = tuple(values) if isinstance(values, (list, tuple)) else (values,)
    if len(values) in (1, 3) and all(isinstance(v, (float, int, np.floating)) for v in values):
        return tuple(map(float, values)) * (3 // len(values))
    return None


def _normalize(transform: Any, form: Form) -> Form | None:
    mean, std = _channels(transform.mean), _channels(transform.std)
    if form.scale is None or mean is None or std is None or not all(std):
        return None
    shift = form.shift or (0.0,) * 3
    return Form(
        form.kind,
        tuple([form.scale[c] / std[c] for c in range(3)]),
        tuple([(shift[c] - mean[c]) / std[c] for c in range(3)]),
    )


FOLDS: dict[type, Callable[[Any, Form], Form | None]] = {
    v1.ToTensor: _to_tensor,
    v2.ToTensor: _to_tensor,
    v1.PILToTensor: _pil_to_tensor,
    v2.PILToTensor: _pil_to_tensor,
    v2.ToImage: _to_image,
    v2.ToPureTensor: _to_pure_tensor,
    v2.ToDtype: _to_dtype,
    v1.ConvertImageDtype: _to_dtype,
    v2.ConvertImageDtype: _to_dtype,
    v1.Normalize: _normalize,
    v2.Normalize: _normalize,
}


def fold(transform: Any, form: Form) -> Form | None:
    """The form after `transform`, or None if it is not a stock conversion that we can follow."""
    follow = FOLDS.get(type(transform))
    return follow(transform, form) if follow else None


class Conversion:
    """Turns bytes in the shape (3, height, width), with any strides, into a form of tensor."""

    def __init__(self, form: Form) -> None:
        self.kind = form.kind
        self.dtype = np.uint8 if form.scale is None else np.float32
        self.scale, self.shift = (
            None if channels is None else np.array(channels, np.float32).reshape(3, 1, 1)
            for channels in (form.scale, form.shift)
        )

    def write(self, planes: NDArray[np.uint8], out: NDArray[Any]) -> None:
        out[...] = planes
        if self.scale is not None:
            out *= self.scale
        if self.shift is not None:
            out += self.shift


class Pending(NamedTuple):
    """A picture that lacks only its conversion, which may write straight into a batch."""

    planes: NDArray[np.uint8]
    conversion: Conversion

    def to_tensor(self) -> torch.Tensor:
        out = np.empty(self.planes.shape, self.conversion.dtype)
        self.conversion.write(self.planes, out)
        tensor = torch.from_numpy(out)
        kind = self.conversion.kind
        return tensor if kind is torch.Tensor else tensor.as_subclass(kind)


def rgb_planes(value: Any) -> tuple[NDArray[np.uint8], Form] | None:
    """The bytes of what another transform returned, and their form, if it is an RGB picture."""
    if isinstance(value, Image.Image):
        return (from_pillow(value).transpose(2, 0, 1)[:3], PILLOW) if value.mode == "RGB" else None
    if type(value) in (torch.Tensor, tv_tensors.Image):
        plain = value.as_subclass(torch.Tensor)  # Each attribute of a subclass costs a dispatch.
        if plain.dtype is torch.uint8 and plain.is_cpu and plain.shape[:-2] == (3,):
            return plain.numpy(), Form(type(value))
    return None
