"""Generated lists of torchvision's transforms, with some of the user's own among them."""

import random

import torch
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

SIZES = st.one_of(st.integers(4, 14), st.tuples(st.integers(4, 14), st.integers(4, 14)))
MARGINS = st.one_of(
    st.integers(0, 3), st.tuples(*[st.integers(0, 3)] * 2), st.tuples(*[st.integers(0, 3)] * 4)
)
MODES = st.sampled_from(["constant", "constant", "edge", "reflect", "symmetric"])
FILLS = st.sampled_from([0, 0, 77, (1, 2, 3)])
KERNELS = st.sampled_from(
    [getattr(v1.InterpolationMode, name) for name in ("BILINEAR", "BICUBIC", "NEAREST")]
)


def maybe_mirrored(picture):
    """Draws from two generators, and gives a picture of the type that it got."""
    return v2.functional.hflip(picture) if random.random() < torch.rand(()) else picture


def noisy(picture):
    """What `randn_like` gives depends on the strides."""
    return picture + torch.randn_like(picture) if picture.is_floating_point() else picture


def geometry(module):
    padding = {"fill": FILLS, "padding_mode": MODES}
    chances = st.sampled_from([0.5, 0.1, 0, 1])
    return st.one_of(
        st.builds(module.RandomHorizontalFlip, chances),
        st.builds(module.RandomVerticalFlip, chances),
        st.builds(module.RandomCrop, SIZES, st.none() | MARGINS, st.booleans(), **padding),
        st.builds(module.RandomCrop, st.sampled_from([(10, 9), (7, 12), (10, 12)])),
        st.builds(module.CenterCrop, SIZES),
        st.builds(module.Pad, MARGINS, **padding),
        st.builds(module.Resize, SIZES, KERNELS),
        st.builds(
            module.RandomResizedCrop,
            SIZES,
            st.sampled_from([(0.08, 1.0), (0.9, 1.0)]),
            st.sampled_from([(3 / 4, 4 / 3), (2, 3)]),
            KERNELS,
        ),
        st.sampled_from([maybe_mirrored, module.ColorJitter(0.5), module.Grayscale()]),
    )


def to_floats(module):
    if module is v1:
        return [[v1.ToTensor()], [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)]]
    return [
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
        [v2.ToImage(), v2.ToDtype(torch.float32)],
        [v2.PILToTensor(), v2.ConvertImageDtype(torch.float32)],
        [v2.ToImage(), v2.ToDtype(torch.float64, scale=True)],
    ]


@st.composite
def transforms(draw):
    module = draw(st.sampled_from([v1, v2]))
    steps = draw(st.lists(geometry(module), max_size=3))
    conversions = draw(st.sampled_from(to_floats(module))).copy()
    conversions += draw(
        st.sampled_from(
            [
                [],
                [module.Normalize([0.1307], [0.3081])],
                [module.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], inplace=True)],
            ]
        )
    )
    for step in draw(st.lists(geometry(module) | st.just(noisy), max_size=1)):
        conversions.insert(draw(st.integers(1, len(conversions))), step)
    return module.Compose([*steps, module.Compose(conversions)])
