"""A mask holds the numbers that were written to its file, and is never a wrong guess."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline
from benchmarks.photographs import photograph
from tests.images.support import encoded, write

SHAPE = (6, 11)


def numbers(shape, dtype, bits=None):
    dtype, random = np.dtype(dtype).newbyteorder("="), np.random.default_rng(0)
    if dtype.kind in "fb":
        return (
            random.normal(size=shape) > 0 if dtype.kind == "b" else random.normal(size=shape)
        ).astype(dtype)
    most = 2**bits - 1 if bits else min(np.iinfo(dtype).max, 2**63 - 1)
    return random.integers(np.iinfo(dtype).min, most, shape, dtype, endpoint=True)


def png(values, bits, colour_type, *extra_chunks):
    """Written from the specification, since Pillow cannot write most kinds."""
    height, width = values.shape[:2]
    digits = values.reshape(height, -1, 1).astype(int) >> np.arange(bits)[::-1] & 1
    rows = np.pad(np.packbits(digits.reshape(height, -1), axis=1), [(0, 0), (1, 0)])
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def assert_mask_is(root, data, values, dtype):
    write(root, {"1.png": data})
    for cache in (False, True):
        mask = feedline.ImageDataset(root, masks=[0], cache=cache)[0]
        assert mask.dtype == dtype
        assert np.array_equal(mask, values if values.ndim == 2 else values.transpose(2, 0, 1))


@pytest.mark.parametrize("extra", ["plain", "transparent", "gamma"])
@pytest.mark.parametrize(
    ("colour_type", "channels", "bits"),
    [(0, 1, bits) for bits in (1, 2, 4, 8, 16)]
    + [(3, 1, bits) for bits in (1, 2, 4, 8)]
    + [(*kind, bits) for kind in ((2, 3), (4, 2), (6, 4)) for bits in (8, 16)],
)
def test_every_kind_of_png(tmp_path, colour_type, channels, bits, extra):
    values = numbers((*SHAPE, channels), "u2", bits).squeeze()
    chunks = [b"gAMA\0\0\x4e\x20", b"sBIT" + b"\1" * channels] if extra == "gamma" else []
    if colour_type == 3:
        chunks = [*chunks[:1], b"PLTE" + np.random.default_rng(0).bytes(3 << bits)]
    if extra == "transparent" and colour_type < 4:
        chunks.append(b"tRNS" + bytes(2 * channels))
    dtype = torch.int32 if bits == 16 else torch.uint8
    assert_mask_is(tmp_path, png(values, bits, colour_type, *chunks), values, dtype)


TIFF_TYPES = {
    **dict.fromkeys(["?", "u1"], torch.uint8),
    **dict.fromkeys(["i1", "<i2", ">i2", ">u2", "<i4", ">i4"], torch.int32),
    **dict.fromkeys(["<u4", "<i8", ">u8"], torch.int64),
    **dict.fromkeys(["<f2", ">f4"], torch.float32),
    "<f8": torch.float64,
}


@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "tile": (16, 16), "bigtiff": True}])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("dtype", TIFF_TYPES)
def test_every_type_of_grey_tiff(tmp_path, dtype, photometric, options):
    values = numbers(SHAPE, dtype)
    data = tiff(values.astype(dtype), photometric=photometric, **options)
    assert_mask_is(tmp_path, data, values, TIFF_TYPES[dtype])


@pytest.mark.parametrize("bits", [2, 4, 12])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_tiff_with_odd_bits(tmp_path, bits, photometric):
    values = numbers(SHAPE, "u1" if bits < 8 else "u2", bits)
    data = tiff(values, photometric=photometric, bitspersample=bits)
    assert_mask_is(tmp_path, data, values, torch.uint8 if bits < 8 else torch.int32)


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (3, {"photometric": "rgb"}),
        (4, {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
        (4, {"photometric": "separated"}),
        (3, {"photometric": "cielab"}),
        (3, {"photometric": "ycbcr", "subsampling": (1, 1)}),
        (5, {"photometric": "minisblack"}),
    ],
)
def test_tiff_with_channels(tmp_path, channels, options, dtype, planar):
    values = numbers((*SHAPE, channels), dtype)
    stored = values if planar == "contig" else values.transpose(2, 0, 1)
    data = tiff(stored, planarconfig=planar, **options)
    assert_mask_is(tmp_path, data, values, TIFF_TYPES.get(dtype, torch.int32))


def test_tiff_with_a_palette(tmp_path):
    values = numbers(SHAPE, "u1")
    assert_mask_is(tmp_path, tiff(values, colormap=numbers((3, 256), "u2")), values, torch.uint8)


@pytest.mark.parametrize("greatest", [1, 21, 255, 1000, 65535])
def test_pgm_is_not_stretched(tmp_path, greatest):
    values = (numbers(SHAPE, "u4") % (greatest + 1)).astype(">u2" if greatest > 255 else "u1")
    data = b"P5 11 6 %d\n" % greatest + values.tobytes()
    assert_mask_is(tmp_path, data, values, torch.int32 if greatest > 255 else torch.uint8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("format", "turned"), [("TIFF", False), ("PNG", False), ("PNG", True)])
def test_a_mask_is_turned_as_a_picture_is(tmp_path, orientation, format, turned):
    exif = Image.Exif()
    exif[0x0112] = orientation
    write(tmp_path, {"1.png": encoded(Image.fromarray(numbers(SHAPE, "u1")), format, exif=exif)})
    dataset = feedline.ImageDataset((tmp_path, tmp_path), masks=[1], exif_transpose=turned)
    picture, mask = dataset[0]
    assert np.array_equal(mask, np.asarray(picture)[..., 0])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(numbers((5, *SHAPE), "u1"), photometric="minisblack"), "several pages"),
        (tiff(np.full(SHAPE, 2**63, "u8")), "too large"),
        (tiff(numbers((60, 60), "u1"))[:-100], ""),
        (tiff(numbers((60, 60), "u1"), compression="zlib")[:-100], ""),
        (tiff(numbers((101, 100), "u1")), "max_pixels"),
        (png(numbers((101, 100), "u1"), 8, 0), "max_pixels"),
        (png(numbers(SHAPE, "u1"), 8, 0)[:-40], "truncated"),
        (b"P6 1 1 65535\n" + bytes(6), "more than 8 bits"),
    ],
    ids=range(8),
)
def test_a_mask_that_cannot_be_given_as_stored_is_an_error(tmp_path, data, cause):
    dataset = feedline.ImageDataset(write(tmp_path, {"1.tif": data}), masks=[0], max_pixels=10_000)
    with pytest.raises(OSError, match=rf"1\.tif': .*{cause}"):
        dataset[0]


def test_a_wide_mask_keeps_its_numbers_in_a_batch_that_a_narrow_one_begins(tmp_path):
    for number, values in enumerate([np.full(SHAPE, 3, "u1"), np.full(SHAPE, 300, "u2")]):
        write(tmp_path, {f"{number}.png": Image.fromarray(values)})
    dataset = feedline.ImageDataset((tmp_path, tmp_path), v2.ToImage(), masks=[1])
    [(_, masks)] = feedline.DataLoader(dataset, 2, num_workers=1)
    assert masks[:, 0, 0].tolist() == [3, 300]


def regions(number, classes):
    return np.kron(
        np.random.default_rng(number).integers(0, classes, (8, 8)), np.ones((16, 16), int)
    )


CONTENT = {
    "photo": lambda n: encoded(photograph((128, 128), n), "PNG"),
    "jpeg": lambda n: encoded(photograph((128, 128), n)),
    "grey": lambda n: encoded(photograph((128, 128), n).convert("L"), "PNG"),
    "depth": lambda n: tiff(np.add.outer(np.arange(128), np.arange(128)).astype("u2") * 99),
    "classes": lambda n: tiff(regions(n, 3).astype("u1")),
    "blank at first": lambda n: tiff(regions(n, 3).astype("u1") * (n > 3)),
    "instances": lambda n: tiff(regions(n, 5000).astype("u2")),
    "colour-coded": lambda n: tiff(numbers((150, 3), "u1")[regions(n, 150)]),
}


def dataset_of(root, folders, **options):
    for folder, content in folders.items():
        write(root / folder, {f"{number}.png": CONTENT[content](number) for number in range(7)})
    return feedline.ImageDataset([root / folder for folder in folders], **options)


@pytest.mark.parametrize(
    ("folders", "masks"),
    [
        ({"images": "jpeg", "masks": "classes"}, [1]),
        ({"images": "grey", "labels/train": "blank at first"}, [1]),
        ({"annotations": "colour-coded", "images": "photo", "seg": "instances"}, [0, 2]),
        ({"left": "photo", "right": "jpeg"}, []),
    ],
    ids=str,
)
def test_names_that_the_files_agree_with_are_enough(tmp_path, folders, masks):
    sample = dataset_of(tmp_path, folders)[0]
    assert [n for n, field in enumerate(sample) if type(field) is tv_tensors.Mask] == masks


@pytest.mark.parametrize(
    ("folders", "doubt"),
    [
        (
            {"images": "photo", "labels": "jpeg"},
            r"1 is named like one, but .*0\.png' looks like a p",
        ),
        ({"images": "photo", "labels": "photo"}, "looks like a picture"),
        ({"images": "grey", "labels": "grey"}, "looks like a picture"),
        ({"seg_data/images": "photo", "gt/train": "classes"}, "0 is named like one"),
        ({"images": "photo", "manual": "classes", "mask": "classes"}, "1 is not named like one"),
        ({"images": "photo", "gt": "colour-coded"}, "looks like one"),
        ({"gt": "blank at first", "mask": "classes"}, r"4\.png' looks like one"),
        ({"images": "photo", "depth": "depth", "masks": "classes"}, "not in colour"),
        ({"labels": "classes", "masks": "classes"}, "all are named like masks"),
    ],
    ids=str,
)
def test_otherwise_the_user_is_asked(tmp_path, folders, doubt):
    with pytest.raises(ValueError, match=f"{doubt}.*masks="):
        dataset_of(tmp_path, folders)
    assert type(dataset_of(tmp_path, folders, masks=[0])[0][0]) is tv_tensors.Mask
