"""torchvision's conversions and `Normalize`, as arithmetic on a picture or on a batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.decoders.pictures.picture import pixels_of

#: One number for all channels, or one for each.
Channels = tuple[float, ...]
#: A batch's rows are converted this much at a time, so that they stay in the processor's cache.
_CACHED_BYTES = 256 << 10


class Form(NamedTuple):
    """What becomes of a picture's bytes: a `kind` of object, and perhaps float32 arithmetic."""

    kind: type
    #: The operations and their operands, in torchvision's order. None while they are still bytes.
    arithmetic: tuple[tuple[np.ufunc, Channels], ...] | None = None
    channels: int = 3

    @property
    def is_pillow(self) -> bool:
        return self.kind is Image.Image

    @property
    def is_bytes(self) -> bool:
        return self.arithmetic is None

    @property
    def is_shifted(self) -> bool:
        return any(operation is np.subtract for operation, _ in self.arithmetic or ())


PILLOW = Form(Image.Image)
# The two round differently. v1 divides, and v2 multiplies.
_DIVIDED, _MULTIPLIED = ((np.divide, (255.0,)),), ((np.multiply, (1 / 255,)),)


def _to_tensor(transform: Any, form: Form) -> Form | None:
    fits = form.is_pillow and torch.get_default_dtype() is torch.float32
    return Form(torch.Tensor, _DIVIDED, form.channels) if fits else None


def _pil_to_tensor(transform: Any, form: Form) -> Form | None:
    return Form(torch.Tensor, None, form.channels) if form.is_pillow else None


def _to_image(transform: Any, form: Form) -> Form | None:
    return Form(tv_tensors.Image, form.arithmetic, form.channels)


def _to_pure_tensor(transform: Any, form: Form) -> Form | None:
    return None if form.is_pillow else Form(torch.Tensor, form.arithmetic, form.channels)


def _to_dtype(transform: Any, form: Form) -> Form | None:
    dtype = transform.dtype
    if isinstance(dtype, dict):
        dtype = dtype.get(form.kind, dtype.get("others"))
    if form.is_pillow:
        return None
    if dtype is (torch.uint8 if form.is_bytes else torch.float32):
        return form
    if dtype is not torch.float32:
        return None
    scaling = _DIVIDED if type(transform) is v1.ConvertImageDtype else _MULTIPLIED
    # ConvertImageDtype has no such switch, and always scales.
    return Form(form.kind, scaling if getattr(transform, "scale", True) else (), form.channels)


def _channels(values: Any, count: int) -> Channels | None:
    if isinstance(values, (torch.Tensor, np.ndarray)):
        values = values.tolist()
    values = tuple(values) if isinstance(values, (list, tuple)) else (values,)
    if len(values) in (1, count) and all(isinstance(v, (float, int, np.floating)) for v in values):
        return tuple(map(float, values))
    return None


def _normalize(transform: Any, form: Form) -> Form | None:
    mean, std = _channels(transform.mean, form.channels), _channels(transform.std, form.channels)
    if form.arithmetic is None or mean is None or std is None or not all(std):
        return None
    return Form(form.kind, (*form.arithmetic, (np.subtract, mean), (np.divide, std)), form.channels)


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


def _operand(channels: Any) -> NDArray[np.float32]:
    return np.array(channels, np.float32).reshape(-1, 1, 1)


class Conversion:
    """Turns bytes in the shape (channels, height, width) into a form of tensor, bit for bit."""

    def __init__(self, form: Form) -> None:
        self.kind = form.kind
        self.dtype = np.uint8 if form.is_bytes else np.float32
        self._arithmetic = [(ufunc, _operand(values)) for ufunc, values in form.arithmetic or ()]

    def calculate(self, out: NDArray[Any]) -> None:
        """Finish, in place, one picture or several whose bytes were copied there."""
        for operation, operand in self._arithmetic:
            operation(out, operand, out)

    def write_stack(self, planes: NDArray[np.uint8], out: NDArray[Any]) -> None:
        count = max(1, _CACHED_BYTES // out[0].nbytes)
        for start in range(0, len(out), count):
            rows = out[start : start + count]
            rows[...] = planes[start : start + count]
            self.calculate(rows)


class FoldedConversion(Conversion):
    """Does all the arithmetic as `bytes * scale + shift`, which may differ in the last bit."""

    def __init__(self, form: Form) -> None:
        super().__init__(form)
        scale, shift = np.ones(form.channels), np.zeros(form.channels)
        for operation, values in form.arithmetic or ():
            shift = operation(shift, values)
            scale = scale if operation is np.subtract else operation(scale, values)
        self.scale, self.shift = _operand(scale), _operand(shift)
        steps: list[Any] = [(np.multiply, self.scale), (np.add, self.shift)]
        self._arithmetic = [] if form.is_bytes else steps[: 1 + form.is_shifted]


#: Making one takes longer than converting a small picture.
exact_conversion = functools.lru_cache(maxsize=64)(Conversion)
folded_conversion = functools.lru_cache(maxsize=64)(FoldedConversion)


class Pending(NamedTuple):
    """A picture that lacks only its conversion, which may write straight into a batch."""

    #: With any strides.
    planes: NDArray[np.uint8]
    conversion: Conversion

    def to_tensor(self, channels_last: bool = False) -> torch.Tensor:
        channels, height, width = self.planes.shape
        out: NDArray[Any]
        if channels_last:
            out = np.empty((height, width, channels), self.conversion.dtype).transpose(2, 0, 1)
        else:
            out = np.empty(self.planes.shape, self.conversion.dtype)
        out[...] = self.planes
        self.conversion.calculate(out)
        tensor = torch.from_numpy(out)
        kind = self.conversion.kind
        return tensor if kind is torch.Tensor else tensor.as_subclass(kind)


class PictureColumn:
    """A batch's pictures, written in order. Small ones have their arithmetic done together."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self._most_waiting = array, _CACHED_BYTES // array[0].nbytes
        #: The rows that hold only their bytes so far, and their conversion.
        self._start = self._stop = 0
        self._conversion: Conversion | None = None

    def fits(self, picture: Pending) -> bool:
        array = self._array
        return picture.planes.shape == array.shape[1:] and picture.conversion.dtype == array.dtype

    def write(self, row: int, picture: Pending) -> None:
        if row != self._stop or picture.conversion is not self._conversion:
            self.finished()
            self._start, self._conversion = row, picture.conversion
        self._array[row] = picture.planes
        self._stop = row + 1
        if self._stop - self._start > self._most_waiting:
            self.finished()

    def finished(self) -> NDArray[Any]:
        if self._conversion is not None:
            self._conversion.calculate(self._array[self._start : self._stop])
        self._start = self._stop
        return self._array


def planes_of(value: Any) -> tuple[NDArray[np.uint8], Form] | None:
    """The bytes of what another transform returned, if it is an RGB or a grey picture."""
    if (form := form_of(value)) is None:
        return None
    if form.is_pillow:
        return pixels_of(value).transpose(2, 0, 1)[:3], form
    return value.as_subclass(torch.Tensor).numpy(), form


def form_of(value: Any) -> Form | None:
    """None for anything but an RGB or a grey picture of bytes."""
    if isinstance(value, Image.Image):
        channels = {"RGB": 3, "L": 1}.get(value.mode)
        return Form(Image.Image, None, channels) if channels and all(value.size) else None
    if type(value) in (torch.Tensor, tv_tensors.Image):
        plain = value.as_subclass(torch.Tensor)  # Each attribute of a subclass costs a dispatch.
        is_picture = plain.dtype is torch.uint8 and plain.shape[:-2] in ((1,), (3,))
        if is_picture and plain.is_cpu and plain.numel():
            return Form(type(value), None, len(plain))
    return None
