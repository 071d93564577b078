import struct
from pathlib import Path

import numpy as np
import pytest
from conftest import make_solid_image
from PIL import Image, ImageOps

import util
from signs_and_steering import image_io
from signs_and_steering.console import UserError
from signs_and_steering.steering import frames

IMAGE = np.concatenate([make_solid_image((204, 51, 0), 32, 32), make_solid_image((0, 51, 204), 32, 32)], axis=1)


def assert_decodes_to(name, expected):
    actual = image_io.read_image(Path(name))
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 3


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.JPG", "RGB"),
        ("a.jpg", "CMYK"),
        ("a.png", "P"),
        ("é.png", "RGBA"),
        ("a.webp", "RGB"),
        ("a.avif", "RGB"),
        ("a.bmp", "RGB"),
        ("a.ppm", "RGB"),
    ],
)
def test_read_image_decodes_formats_and_modes(name, mode):
    Image.fromarray(IMAGE).convert(mode).save(name, quality=95)
    assert_decodes_to(name, IMAGE)


@pytest.mark.parametrize("name", ["a.png", "a.pgm", "a.tif"])
def test_read_image_scales_16_bit_values(name):
    Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save(name)
    assert_decodes_to(name, make_solid_image(100, 9, 9))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_read_image_composites_transparency_over_white(mode):
    Image.new(mode, (9, 9)).save("a.png")
    assert_decodes_to("a.png", make_solid_image(255, 9, 9))


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "RGB"), ("a.jpg", "CMYK"), ("a.png", "RGBA"), ("a.tif", "RGB")])
def test_read_image_applies_exif_orientation(name, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).convert(mode).save(name, exif=exif, quality=95)
    assert_decodes_to(name, IMAGE)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.avif"])
def test_read_image_applies_orientation_to_grayscale(name, orientation):
    stored = Image.fromarray(np.add.outer(4 * np.arange(24), 3 * np.arange(40)).astype(np.uint8))
    stored.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(stored).convert("RGB"))
    stored.save(name, exif=stored.getexif(), quality=95)
    assert_decodes_to(name, expected)


def test_read_image_tolerates_invalid_exif():
    orientation_tag = struct.pack("<HHLL", 0x0112, 3, 1, 6)
    text_resolution_tag = struct.pack("<HHL4s", 0x011A, 2, 3, b"72")  # The standard requires a rational.
    exif = b"Exif\0\0II*\0" + struct.pack("<LH", 8, 2) + orientation_tag + text_resolution_tag + bytes(4)
    Image.fromarray(np.rot90(IMAGE)).save("mistyped.jpg", exif=exif, quality=95)
    assert_decodes_to("mistyped.jpg", IMAGE)
    Image.fromarray(IMAGE).save("corrupt.png", exif=b"Exif\0\0not a TIFF header")
    assert_decodes_to("corrupt.png", IMAGE)


@pytest.mark.parametrize(
    ("dtype", "white_level"), [(np.float32, 1), (np.float32, 255), (np.float32, 65_535), (np.int32, 255)]
)
def test_read_image_scales_32_bit_values(dtype, white_level):
    levels = np.tile(np.arange(256), (4, 1))
    Image.fromarray((levels * white_level / 255).astype(dtype)).save("a.tif")
    assert_decodes_to("a.tif", np.dstack([levels] * 3))


@pytest.mark.parametrize("name", ["mistyped-exif.jpg", "float.tif", "rotated-gray.tif"])
def test_read_image_decodes_real_case(sample_data, name):
    image = image_io.read_image(sample_data / "cases/images" / name)
    expected = image_io.read_image(sample_data / "cases/images/float.tif")
    assert (image.shape, image.max()) == ((180, 300, 3), 255)
    assert np.abs(image @ util.LUMA_WEIGHTS - expected[..., 0]).mean() < 3


def test_read_image_rejects_side_over_jpeg_limit():
    Image.new("RGB", (66_000, 2)).save("strip.png")
    with pytest.raises(UserError, match="66000x2, over the limit of 65,500"):
        image_io.read_image(Path("strip.png"))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".ppm", ".gif", ".tif"])
def test_read_image_raises_only_user_error_on_corruption(suffix):
    path, rng, error_count = Path(f"a{suffix}"), np.random.default_rng(0), 0
    Image.fromarray(IMAGE).save(path)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for index in rng.integers(min(len(content), 120), size=30):
        path.write_bytes(np.where(np.arange(len(content)) == index, ~content, content).tobytes())
        try:
            assert image_io.read_image(path).shape[2] == 3
        except UserError:
            error_count += 1
    assert error_count


def test_read_image_downsamples_large_image():
    Image.new("RGB", (4000, 3000), (9, 99, 199)).save("large.jpg")
    assert_decodes_to("large.jpg", make_solid_image((9, 99, 199), 320, 240))


@pytest.mark.parametrize("side_px", [12_000, 90_000])
def test_read_image_rejects_image_over_pixel_limit(side_px):
    Path("huge.ppm").write_bytes(f"P6 {side_px} {side_px} 255 ".encode())
    with pytest.raises(UserError, match="120 megapixels"):
        image_io.read_image(Path("huge.ppm"))


@pytest.mark.parametrize(
    ("name", "content", "expected_advice"),
    [
        ("a.HEIC", b"\0\0\0\x18ftypheic", "Export the image as JPEG"),
        ("a.jpg", b"version https://git-lfs.github.com/", "git lfs pull"),
    ],
)
def test_read_image_error_gives_advice(name, content, expected_advice):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=expected_advice):
        image_io.read_image(Path(name))


def test_adjust_brightness_saturates():
    assert util.adjust_brightness(make_solid_image((240, 100, 0)), 1.25)[0, 0].tolist() == [255, 125, 0]


def test_read_validated_bytes_rejects_invalid_frame_after_cached_header():
    valid = image_io.encode_jpeg(np.random.default_rng(0).integers(256, size=(160, 320, 3), dtype=np.uint8))
    small = image_io.encode_jpeg(np.zeros((80, 160, 3), np.uint8))
    with_thumbnail = small[:2] + b"\xff\xef" + (len(valid) + 2).to_bytes(2) + valid + small[2:]
    path = Path("frame.jpg")
    for content, cause in ((valid[:5000], "truncated"), (small, "160x80"), (with_thumbnail, "160x80")):
        path.write_bytes(valid)
        assert frames.read_validated_bytes(path) == valid
        path.write_bytes(content)
        with pytest.raises(UserError, match=cause):
            frames.read_validated_bytes(path)
