"""Decode, resize and encode images. An image is a uint8 RGB array of shape (height, width, 3)."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from signs_and_steering import console, file_utils
from signs_and_steering.console import UserError

HEIC_SUFFIXES = {".heic", ".heif"}  # These cannot be decoded, but are reported instead of being ignored.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".ppm", ".pgm", ".gif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= HEIC_SUFFIXES
PILLOW_FORMATS = ["PNG", "JPEG", "PPM", "BMP", "WEBP", "AVIF", "GIF", "TIFF"]  # Never EPS, which runs Ghostscript.
MAX_PIXELS = 120_000_000
MAX_SIDE_PX = 65_500  # The limit of JPEG, in which annotated copies are saved.
EXIF_TRANSPOSITIONS = {  # The operation that undoes each orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE_LEVELS = (1, 255, 65_535)  # The conventional ranges of grayscale that is not stored in 8 bits.

# Pillow warns of malformed metadata, which is harmless, and of large images, to which MAX_PIXELS applies.
warnings.filterwarnings("ignore", module="PIL")


def read_image(path: Path, max_side_px: int | None = 320) -> np.ndarray:
    """Read an image, apply its EXIF orientation, and downsample it to `max_side_px` unless that is None."""
    with open_image(path) as image:
        max_side_px = max_side_px or max(image.size)
        image.draft(None, (max_side_px, max_side_px))
        rgb_image = convert_to_rgb(image)
        # ImageOps.exif_transpose also rewrites the metadata, which fails if any tag has the wrong type.
        with suppress(Exception):  # Without a valid orientation, the pixels are used as they are stored.
            rgb_image = rgb_image.transpose(EXIF_TRANSPOSITIONS[image.getexif()[ExifTags.Base.Orientation]])
        rgb_image.thumbnail((max_side_px, max_side_px))
        return np.asarray(rgb_image)


@contextmanager
def open_image(source: Path | bytes) -> Iterator[Image.Image]:
    """Open a file or its content with Pillow. A decoding error in the block is raised as UserError."""
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF, and scrambles it if it is also rotated.
        with (
            io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
            Image.open(file, formats=PILLOW_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_SIDE_PX:
                raise ValueError(f"the size is {image.width}x{image.height}, over the limit of {MAX_SIDE_PX:,} a side")
            yield image
    except Exception as error:  # Pillow's decoders raise many exception types on a corrupt file.
        name = "image" if isinstance(source, bytes) else source
        raise UserError(f"{console.sanitize_text(name)}: {_describe_error(error, source)}") from error


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert any Pillow mode to 8-bit RGB, compositing transparency over white."""
    image.load()
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit and float values instead of scaling them.
        levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        peak = float(levels.max())
        white_level = next((level for level in WHITE_LEVELS if peak <= 2 * level), peak)  # Filters can overshoot.
        image = Image.fromarray((levels * (255 / white_level)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image.paste(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize with area averaging when downsampling, and with bilinear interpolation otherwise."""
    is_downsampling = width * height < image.shape[0] * image.shape[1]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR)


def remap_image(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Sample `image` bilinearly at the float32 pixel coordinates `x` and `y`, replicating its border."""
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode at Pillow's default quality of 75, which is also the simulator's."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG")
    return buffer.getvalue()


def _describe_error(error: Exception, source: Path | bytes) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels"
    if isinstance(error, UnidentifiedImageError):
        if isinstance(source, Path) and (message := file_utils.diagnose_lfs_pointer(source)):
            return message
        if isinstance(source, Path) and source.suffix.lower() in HEIC_SUFFIXES:
            return "HEIC is not supported. Export the image as JPEG"
        return "the format is not JPEG, PNG, WebP, AVIF, BMP, PPM, GIF or TIFF"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
