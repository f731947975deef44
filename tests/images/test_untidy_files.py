"""Files as users really have them give torchvision's pixels, or an error with their path."""

import random
import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

import feedline
from benchmarks.photographs import photograph
from tests.images.support import both, difference, encoded, write

PHOTO = photograph((403, 301), seed=1)
JPEG = encoded(PHOTO, quality=95)
PNG = encoded(PHOTO, "PNG")
SHRINK = v2.Compose([v2.Resize(48), v2.CenterCrop(32)])


def with_alpha(mode):
    image = PHOTO.convert(mode)
    image.putalpha(Image.linear_gradient("L").resize(PHOTO.size))
    return image


def with_wrong_scan_parameters(data):
    """As some Samsung phones write them."""
    end = data.index(b"\xff\xda") + 14
    return data[: end - 3] + b"\0\0\0" + data[end:]


def ending_in(data, stray):
    return data[:-2] + stray + data[-2:]


UNTIDY = {
    "grey.jpg": lambda: encoded(PHOTO.convert("L")),
    "cmyk.jpg": lambda: encoded(PHOTO.convert("CMYK"), quality=95),
    "progressive.jpg": lambda: encoded(PHOTO, progressive=True, quality=95),
    "444.jpg": lambda: encoded(PHOTO, subsampling=0),
    "422.jpg": lambda: encoded(PHOTO, subsampling=1),
    "440.jpg": lambda: imagecodecs.jpeg8_encode(np.asarray(PHOTO), subsampling="440"),
    "411.jpg": lambda: imagecodecs.jpeg8_encode(np.asarray(PHOTO), subsampling="411"),
    "lossless.jpg": lambda: imagecodecs.jpeg8_encode(np.asarray(PHOTO), lossless=True),
    "rgb.jpg": lambda: encoded(PHOTO, keep_rgb=True),
    "restarts.jpg": lambda: encoded(PHOTO, restart_marker_rows=1, quality=95),
    "thumbnail.jpg": lambda: encoded(PHOTO, exif=b"Exif\0\0II*\0\x08" + bytes(9) + JPEG[:2000]),
    "two_frames.jpg": lambda: encoded(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(9)]),
    "trailer.jpg": lambda: JPEG + b"a motion photo's video",
    "padded.jpg": lambda: ending_in(JPEG, bytes(500)),
    "zeros_for_an_end.jpg": lambda: JPEG[:-2] + bytes(4096),
    "grey_in_colour_with_zeros.jpg": lambda: (
        encoded(PHOTO.convert("L").convert("RGB"))[:-2] + bytes(12)
    ),
    "no_end.png": lambda: PNG[:-12],
    "zeros_for_a_last_checksum.png": lambda: PNG[:-4] + bytes(4),
    "half_an_end.png": lambda: PNG[:-5],
    "zeros_for_an_end.png": lambda: UNTIDY["palette.png"]()[:-12] + bytes(100),
    "stray_bytes.jpg": lambda: ending_in(JPEG, b"abcdefghijkl"),
    "text_at_end.jpg": lambda: ending_in(JPEG, b"a camera's note " * 300),
    "old_frame_at_end.jpg": lambda: ending_in(JPEG, JPEG[5000:9000]),
    "progressive_with_noise.jpg": lambda: ending_in(UNTIDY["progressive.jpg"](), bytes(range(200))),
    "padded_with_second_picture.jpg": lambda: UNTIDY["padded.jpg"]() + JPEG,
    "jfif_2.jpg": lambda: JPEG.replace(b"JFIF\0\x01", b"JFIF\0\x02", 1),
    "part_of_profile.jpg": lambda: encoded(PHOTO, icc_profile=bytes(100)).replace(
        b"ICC_PROFILE\0\x01\x01", b"ICC_PROFILE\0\x01\x03", 1
    ),
    "gap_in_header.jpg": lambda: JPEG.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "scan_parameters.jpg": lambda: with_wrong_scan_parameters(JPEG),
    "png_inside.jpg": lambda: PNG,
    "gif_inside.jpg": lambda: encoded(PHOTO, "GIF"),
    "jpeg_inside.PNG": lambda: JPEG,
    "palette.png": lambda: encoded(PHOTO.quantize(), "PNG"),
    "keyed.png": lambda: encoded(PHOTO, "PNG", transparency=PHOTO.getpixel((0, 0))),
    "alpha.png": lambda: encoded(with_alpha("RGB"), "PNG"),
    "grey_alpha.png": lambda: encoded(with_alpha("L"), "PNG"),
    "grey.png": lambda: encoded(PHOTO.convert("L"), "PNG", dpi=(72, 72)),
    "one_bit.png": lambda: encoded(PHOTO.convert("1"), "PNG"),
    "deep_colour.png": lambda: imagecodecs.png_encode(np.asarray(PHOTO) * np.uint16(257)),
    "photo.webp": lambda: encoded(with_alpha("RGB"), "WEBP", method=0),
    "photo.BMP": lambda: encoded(PHOTO, "BMP"),
    "фото.tiff": lambda: encoded(PHOTO, "TIFF", compression="tiff_lzw"),
    "small_integers.tif": lambda: encoded(PHOTO.convert("I"), "TIFF"),
    "photo.ppm": lambda: encoded(PHOTO, "PPM"),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_give_torchvisions_pixels(tmp_path, name):
    ours, theirs = both(write(tmp_path, {f"a/{name}": UNTIDY[name]()}))
    assert ours[0][0].mode == "RGB"
    assert ours[0][0].tobytes() == theirs[0][0].tobytes()
    for transform, tolerance in [(v2.CenterCrop(50), 0), (SHRINK, 2)]:
        ours, theirs = both(tmp_path, transform)
        first, second = ours[0][0], ours[0][0]  # The second read stops below the crop.
        assert first.tobytes() == second.tobytes()
        assert difference(first, theirs[0][0]) <= tolerance


def test_a_palette_with_alpha_gives_its_colours(tmp_path):
    palette = PHOTO.quantize()
    write(tmp_path, {"a/1.png": encoded(palette, "PNG", transparency=bytes(range(256)))})
    assert feedline.ImageFolder(tmp_path)[0][0].tobytes() == palette.convert("RGB").tobytes()


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")])
def test_sixteen_bits_are_scaled(tmp_path, format, dtype):
    grey = PHOTO.convert("L")
    deep = Image.fromarray((np.asarray(grey) * np.uint16(257)).astype(dtype))
    write(tmp_path, {"a/1.png": encoded(deep, format)})
    assert feedline.ImageFolder(tmp_path)[0][0].tobytes() == grey.convert("RGB").tobytes()


def rotated(orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(PHOTO, format, exif=exif, quality=95)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_exif_orientation_is_applied_only_when_asked_for(tmp_path, orientation, format):
    ours, theirs = both(write(tmp_path, {"a/1.jpg": rotated(orientation, format)}))
    assert ours[0][0].tobytes() == theirs[0][0].tobytes()
    upright = ImageOps.exif_transpose(theirs[0][0])
    flip_and_cut = [v2.RandomHorizontalFlip(1), v2.Resize((90, 60)), v2.CenterCrop((101, 33))]
    for transform in (flip_and_cut, [*flip_and_cut, v2.PILToTensor()], [ImageOps.exif_transpose]):
        for cache in (False, True):
            compose = v2.Compose(transform)
            dataset = feedline.ImageFolder(tmp_path, compose, exif_transpose=True, cache=cache)
            assert difference(dataset[0][0], compose(upright)) < 2


@pytest.mark.parametrize("cache", [False, True])
def test_a_users_transform_sees_the_metadata(tmp_path, cache):
    write(tmp_path, {"a/1.jpg": rotated(6), "a/2.png": rotated(6, "PNG")})
    transform = v2.Compose([v2.Resize((30, 40)), ImageOps.exif_transpose])
    dataset = feedline.ImageFolder(tmp_path, transform, cache=cache)
    assert [dataset[n % 2][0].size for n in range(4)] == [(30, 40)] * 4


def overwritten(data, filler):
    middle = len(data) // 2
    return data[:middle] + filler + data[middle + len(filler) :]


DAMAGED = {
    "empty": lambda: b"",
    "web page": lambda: b"<html>404</html>",
    "header only": lambda: JPEG[:100],
    "marker only": lambda: JPEG[:3],
    "truncated": lambda: JPEG[:-3000],
    "truncated and closed": lambda: JPEG[:-3000] + JPEG[-2:],
    "truncated progressive": lambda: UNTIDY["progressive.jpg"]()[:-3000],
    "truncated cmyk": lambda: UNTIDY["cmyk.jpg"]()[:-3000] + JPEG[-2:],
    "untidy header, closed": lambda: UNTIDY["gap_in_header.jpg"]()[:-3000] + JPEG[-2:],
    "untidy scan, closed": lambda: UNTIDY["scan_parameters.jpg"]()[:-3000] + JPEG[-2:],
    "odd version, closed": lambda: UNTIDY["jfif_2.jpg"]()[:-3000] + JPEG[-2:],
    "odd profile, closed": lambda: UNTIDY["part_of_profile.jpg"]()[:-3000] + JPEG[-2:],
    "411, closed": lambda: UNTIDY["411.jpg"]()[:-3000] + JPEG[-2:],
    "zeroed middle, ends early": lambda: overwritten(encoded(PHOTO, quality=100), bytes(4096)),
    "longer restart interval": lambda: UNTIDY["restarts.jpg"]().replace(
        b"\xff\xd3", bytes(range(200)) + b"\xff\xd3"
    ),
    "last bytes zeroed": lambda: JPEG[:-4] + bytes(4),
    "zeroed end": lambda: JPEG[:-9000] + bytes(9000),
    "zeroed and closed": lambda: JPEG[:-9000] + bytes(90_000) + JPEG[-2:],
    "zeroed middle": lambda: overwritten(JPEG, bytes(4096)),
    "garbled middle": lambda: overwritten(JPEG, random.Random(0).randbytes(4096)),
    "hole": lambda: JPEG[:9000] + JPEG[13000:],
    "truncated png": lambda: PNG[:-3000],
    "png cut between chunks": lambda: PNG[: PNG.rindex(b"IDAT") - 4],
    "png with a zeroed end": lambda: PNG[:-3000] + bytes(3000),
    "png header only": lambda: PNG[:30],
    "flipped png byte": lambda: PNG[:-30] + bytes([PNG[-30] ^ 1]) + PNG[-29:],
    "garbled palette png": lambda: overwritten(UNTIDY["palette.png"](), b"1234"),
    "truncated webp": lambda: UNTIDY["photo.webp"]()[:-3000],
    "truncated bmp": lambda: UNTIDY["photo.BMP"]()[:-3000],
    "floats": lambda: encoded(PHOTO.convert("F"), "TIFF"),
}


@pytest.mark.parametrize("damage", DAMAGED)
@pytest.mark.parametrize("transform", [None, SHRINK], ids=["whole", "cropped"])
def test_damage_is_an_error_with_the_path_on_every_read(tmp_path, damage, transform):
    dataset = feedline.ImageFolder(
        write(tmp_path, {"a/mälicious.jpg": DAMAGED[damage]()}), transform
    )
    for _ in range(2):
        with pytest.raises(OSError, match=r"a/mälicious\.jpg': \w+"):
            dataset[0]


@pytest.mark.parametrize("damage", sorted(DAMAGED.keys() - {"floats"}))
def test_pillows_switch_for_truncated_files_is_honoured(tmp_path, monkeypatch, damage):
    def outcome(dataset):
        try:
            return dataset[0][0].tobytes()
        except OSError:
            return "refused"

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    ours, theirs = both(write(tmp_path, {"a/1.jpg": DAMAGED[damage]()}), v2.CenterCrop(290))
    assert outcome(ours) == outcome(ours) == outcome(theirs)
    assert outcome(ours) != "refused" or damage not in ("truncated", "truncated png")


def test_a_jpeg_that_lacks_only_its_end_marker_loads(tmp_path):
    dataset = feedline.ImageFolder(write(tmp_path, {"a/1.jpg": JPEG, "a/2.jpg": JPEG[:-2]}))
    assert dataset[1][0].tobytes() == dataset[0][0].tobytes()


def test_a_file_that_is_damaged_after_a_good_read_is_checked_again(tmp_path):
    dataset = feedline.ImageFolder(write(tmp_path, {"a/1.jpg": JPEG}), SHRINK)
    assert dataset[0][0].size == (32, 32)
    write(tmp_path, {"a/1.jpg": DAMAGED["truncated and closed"]()})
    with pytest.raises(OSError, match="corrupt"):
        dataset[0]


@pytest.mark.parametrize("options", [{}, {"optimize": True, "subsampling": 0}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_stray_image_data_is_accepted_and_a_cut_anywhere_is_not(tmp_path, mode, options):
    draw = random.Random(0)
    dataset = feedline.ImageFolder(write(tmp_path, {"a/1.jpg": b""}))
    for seed in range(40):
        data = encoded(photograph((200, 150), seed).convert(mode), quality=90, **options)
        at = draw.randrange(1000, len(data) - 1000)
        write(tmp_path, {"a/1.jpg": ending_in(data, data[at : at + 500].rstrip(b"\xff"))})
        assert dataset[0][0].tobytes() == pil_loader(tmp_path / "a/1.jpg").tobytes()
        for end in (b"", data[-2:]):
            write(tmp_path, {"a/1.jpg": data[:at] + end})
            with pytest.raises(OSError, match="truncated"):
                dataset[0]


def test_random_damage_never_escapes_as_another_error(tmp_path):
    draw = random.Random(0)
    small = PHOTO.resize((80, 70))
    originals = [encoded(small, format) for format in ("JPEG", "PNG", "BMP", "WEBP")]
    dataset = feedline.ImageFolder(write(tmp_path, {"a/1.jpg": b""}), SHRINK, max_pixels=10**6)
    errors = 0
    for _ in range(600):
        data = bytearray(draw.choice(originals))
        for _ in range(3):
            data[draw.randrange(draw.choice([40, 700]))] = draw.randrange(256)
        write(tmp_path, {"a/1.jpg": bytes(data)})
        try:
            assert dataset[0][0].size == (32, 32)
        except OSError as error:
            assert "1.jpg" in str(error)
            errors += 1
    assert 100 < errors < 600


def claiming_to_be_huge(format):
    if format == "JPEG":
        at = JPEG.index(b"\xff\xc0") + 5
        return JPEG[:at] + (60_000).to_bytes(2, "big") * 2 + JPEG[at + 4 :]
    data = PNG if format == "PNG" else UNTIDY["palette.png"]()
    header = b"IHDR" + (60_000).to_bytes(4, "big") * 2 + data[24:29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4, "big") + data[33:]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "palette PNG"])
def test_a_huge_picture_is_refused_by_its_header(tmp_path, format):
    dataset = feedline.ImageFolder(write(tmp_path, {"a/1.jpg": claiming_to_be_huge(format)}))
    with pytest.raises(OSError, match=r"1\.jpg.*60000 x 60000 pixels, more than max_pixels"):
        dataset[0]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_max_pixels_is_the_largest_size_allowed(tmp_path, format):
    write(tmp_path, {"a/1.jpg": encoded(PHOTO, format)})
    fitting = feedline.ImageFolder(tmp_path, v2.PILToTensor(), max_pixels=403 * 301)
    assert fitting[0][0].shape == torch.Size([3, 301, 403])
    with pytest.raises(OSError, match="max_pixels=121,302"):
        feedline.ImageFolder(tmp_path, max_pixels=403 * 301 - 1)[0]
    with pytest.raises(ValueError, match="max_pixels"):
        feedline.ImageFolder(tmp_path, max_pixels=0)
