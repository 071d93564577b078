"""Read GTSDB, the German Traffic Sign Detection Benchmark (Houben et al., 2013)."""

import re
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags

from signs_and_steering import file_utils, image_io
from signs_and_steering.console import UserError
from signs_and_steering.signs import boxes, gtsrb

FIRST_TEST_IMAGE = 600
SEPARATOR = r"[\s;,|]+"
LINE_PATTERN = r"(\d+)\.\w+" + 4 * rf"{SEPARATOR}(-?\d{{1,5}}(?:\.\d*)?)" + rf"{SEPARATOR}(\d{{1,5}})(?:{SEPARATOR})?"
MIN_VISIBLE_FRACTION = 0.5  # A box with less of its area in the image was not drawn on that image.
# The outline of each class, as (x, y) corners from -1 to 1. Any other class is a circle.
CIRCLE = np.array([(np.cos(angle), np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 16, endpoint=False)])
TRIANGLE = np.array([(-0.1, -1), (0.1, -1), (1.05, 1), (-1.05, 1)])
OUTLINES = {gtsrb.PRIORITY_ROAD: 1.05 * CIRCLE[::4], gtsrb.GIVE_WAY: -TRIANGLE} | dict.fromkeys(gtsrb.DANGER, TRIANGLE)
DOWNLOAD_ADVICE = "Get FullIJCNN2013.zip from https://benchmark.ini.rub.de, unzip it, and pass it to --data"


@dataclass(frozen=True)
class AnnotatedImage:
    path: Path
    boxes: np.ndarray  # Shape (n, 4).
    labels: np.ndarray  # Shape (n,).

    def read_image(self) -> np.ndarray:
        return image_io.read_image(self.path, max_side_px=None)


def read_gtsdb(directory: Path) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
    """Return the training and test splits: the numbered images, in any format, beside a gt.txt."""
    table_path = next((path for path in file_utils.walk_files(directory) if path.name == "gt.txt"), None)
    if table_path is None:
        raise UserError(f"the detector trains on GTSDB, but there is no gt.txt under {directory}. {DOWNLOAD_ADVICE}")
    image_paths = {
        int(path.stem): path
        for path in sorted(table_path.parent.iterdir())
        if path.stem.isdecimal() and path.suffix.lower() in image_io.IMAGE_SUFFIXES
    }
    annotations: dict[int, list[list[int]]] = {number: [] for number in image_paths}
    for line_number, line in enumerate(file_utils.read_lines(table_path), 1):
        if not line.strip():
            continue
        location = f"{table_path}, line {line_number}"
        match = re.fullmatch(LINE_PATTERN, line.replace('"', "").strip())
        if not match:
            raise UserError(f"{location}: expected file;left;top;right;bottom;class, but found {line[:80]!r}")
        number, left, top, right, bottom, label = (round(float(value)) for value in match.groups())
        if number not in image_paths:
            raise UserError(f"{location}: image {match[1]} is not in that directory")
        if right < left or bottom < top:
            raise UserError(f"{location}: the box {left, top, right, bottom} has a negative width or height")
        box = np.array([left, top, right + 1, bottom + 1])  # GTSDB's bounds are inclusive.
        width, height = _read_image_size(image_paths[number])
        clipped_box = box.clip(0, [width, height] * 2)
        if boxes.compute_area(clipped_box) < MIN_VISIBLE_FRACTION * boxes.compute_area(box):
            raise UserError(
                f"{location}: the box {left, top, right, bottom} is outside {image_paths[number].name}, which is "
                f"{width}x{height}. If the images were resized, scale the boxes too"
            )
        annotations[number].append([*clipped_box, label])
    train: list[AnnotatedImage] = []
    test: list[AnnotatedImage] = []
    for number, path in sorted(image_paths.items()):
        rows = np.array(annotations[number], int).reshape(-1, 5)
        (train if number < FIRST_TEST_IMAGE else test).append(AnnotatedImage(path, rows[:, :4], rows[:, 4]))
    return train, test


def render_sign_mask(sign_boxes: np.ndarray, labels: np.ndarray, image_px: int) -> np.ndarray:
    """Render a soft float32 mask of a square image, which is 1 on the signs and 0 elsewhere."""
    mask = np.zeros((image_px, image_px), np.float32)
    for box, label in zip(sign_boxes, labels, strict=True):
        outline = boxes.get_centers(box) + OUTLINES.get(label, CIRCLE) * (boxes.get_sizes(box) + 2) / 2
        cv2.fillConvexPoly(mask, (outline - 0.5).round().astype(np.int32), (1,))
    return cv2.blur(mask, (3, 3)).clip(0, 1)


def _read_image_size(path: Path) -> tuple[int, int]:
    """Return the upright width and height, from the header."""
    with image_io.open_image(path) as image:
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_sideways else image.size
