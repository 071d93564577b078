"""Decode and validate camera frames. Training, replay and serving all decode here, so they get the same pixels."""

import functools
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from signs_and_steering import image_io
from signs_and_steering.console import UserError
from signs_and_steering.steering.car import FRAME_HEIGHT, FRAME_WIDTH

JPEG_END_MARKER, JPEG_SCAN_MARKER = b"\xff\xd9", b"\xff\xda"
JPEG_SCAN_HEADER_BYTES = 14


def read_frame(source: Path | bytes) -> np.ndarray:
    """Decode a file or its content to a uint8 RGB array of shape (160, 320, 3)."""
    with image_io.open_image(source) as image:
        _check_size(image)
        return np.asarray(image_io.convert_to_rgb(image))


def read_validated_bytes(path: Path) -> bytes:
    """Return the content of a frame file. Raise UserError if it is truncated or has the wrong size."""
    with suppress(OSError, UserError):  # A JPEG with a valid header and an end marker need not be decoded.
        if (content := path.read_bytes()).endswith(JPEG_END_MARKER):
            _check_header(content[: content.rfind(JPEG_SCAN_MARKER) + JPEG_SCAN_HEADER_BYTES])
            return content
    read_frame(path)
    return path.read_bytes()


@functools.lru_cache(4)  # All frames from one recorder have the same header.
def _check_header(header: bytes) -> None:
    with image_io.open_image(header) as image:
        _check_size(image)


def _check_size(image: Image.Image) -> None:
    if image.size != (FRAME_WIDTH, FRAME_HEIGHT):
        raise ValueError(f"the size is {image.width}x{image.height}, expected {FRAME_WIDTH}x{FRAME_HEIGHT}")
