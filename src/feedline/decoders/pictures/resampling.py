"""Antialiased resizing of uint8 pixels, with Pillow's filters, from a box with fractional edges.

A crop of the original has such edges in a reduced picture. Rounding them instead would triple the
difference from Pillow's pixels.
"""

import importlib.util

import numpy as np
from PIL import Image

from feedline.decoders.pictures.picture import Pixels, from_pillow, row_bytes, to_pillow

#: Left, top, right and bottom.
Box = tuple[float, float, float, float]

#: How far each filter reaches to either side, in output pixels, by torchvision's names.
FILTER_REACH = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


def resample_in_pillow(pixels: Pixels, box: Box, width: int, height: int, kernel: str) -> Pixels:
    return from_pillow(
        to_pillow(pixels).resize((width, height), Image.Resampling[kernel.upper()], box)
    )


resample = resample_in_pillow

# Three to four times as fast, but it has no wheels for Linux on Arm.
if importlib.util.find_spec("cykooz_resizer"):
    import cykooz_resizer as simd

    _ALGORITHMS = {
        "bilinear": simd.ResizeAlg.convolution(simd.FilterType.bilinear),
        "bicubic": simd.ResizeAlg.convolution(simd.FilterType.catmull_rom),
        "lanczos": simd.ResizeAlg.convolution(simd.FilterType.lanczos3),
    }

    def resample_with_simd(
        pixels: Pixels, box: Box, width: int, height: int, kernel: str
    ) -> Pixels:
        left, top, right, bottom = box
        crop = simd.CropBox(left, top, right - left, bottom - top)
        rows, columns, channels = pixels.shape
        layout = simd.PixelType.U8x3 if channels == 3 else simd.PixelType.U8x4
        source = simd.ImageData(columns, rows, layout, row_bytes(pixels))
        result = simd.ImageData(width, height, layout)
        options = simd.ResizeOptions(_ALGORITHMS[kernel], use_alpha=False, crop_box=crop)
        simd.Resizer().resize(source, result, options)
        return np.frombuffer(result.get_buffer(), np.uint8).reshape(height, width, channels)

    resample = resample_with_simd
