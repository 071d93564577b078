"""Render shapes and text as masks, and composite them onto an image.

A mask is a float32 array of the image's height and width, from 0 to 1. Coordinates are fractions of the image size.
"""

import functools
import string
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

type Region = tuple[float, float, float, float]  # Center x, center y, width and height.

SYMBOL_FONTS = ("DejaVuSans", "DejaVuSans-Bold")  # Matplotlib ships all these fonts.
TEXT_FONTS = (*SYMBOL_FONTS, "DejaVuSansMono", "DejaVuSansMono-Bold", "cmss10")
# The excluded letters resemble the pictograms for danger and for curves.
LETTERS = [letter for letter in string.ascii_letters + "#%&+=?" if letter not in "IijlNSZsz"]
SYMBOLS = [chr(code) for code in (*range(0x2600, 0x2620), *range(0x2630, 0x2670), *range(0x2701, 0x2705))]
SYMBOLS += list("✈✉✕✖✚✘✘✖▲▼■●◆▬◗◖⚒⚓⚔⚙⚑♿←→↓↔↕⇅⇄↶↷↩↪")


def choose_item[Item](items: Sequence[Item], rng: np.random.Generator) -> Item:
    """Choose uniformly at random. `rng.choice` would first convert `items` to an array."""
    return items[int(rng.integers(len(items)))]


def composite_color(image: np.ndarray, mask: np.ndarray, color: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blend `color` over `image` through `mask`, with a camera's blur and noise."""
    alpha = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.2, 0.9) * len(image) / 48)
    noise = 1 + 0.04 * rng.standard_normal((*mask.shape, 1), np.float32)
    layer = cv2.convertScaleAbs(noise * color.astype(np.float32))
    return cv2.blendLinear(layer, image, alpha, 1 - alpha)


def render_polygon(image: np.ndarray, corners: ArrayLike) -> np.ndarray:
    """Render the polygon with the (x, y) `corners`."""
    corners_px = np.multiply(corners, image.shape[1::-1]) - 0.5
    mask = np.zeros(image.shape[:2], np.float32)
    return cv2.fillPoly(mask, [np.round(16 * corners_px).astype(np.int32)], (1,), shift=4)


def render_diagonal_bar(image: np.ndarray, slope: int, half_length: float, thickness: float) -> np.ndarray:
    tangent, normal = half_length * np.array([1, -slope]), 0.3 * thickness * np.array([slope, 1])
    corners = np.array([tangent + normal, tangent - normal, -tangent - normal, normal - tangent])
    return render_polygon(image, 0.5 + corners)


def render_random_symbol(image: np.ndarray, region: Region, rng: np.random.Generator) -> np.ndarray:
    """Render a random letter, symbol or line drawing."""
    selector = rng.random()
    if selector < 0.65:
        characters = LETTERS if selector < 0.2 else SYMBOLS
        return render_text(image, choose_item(characters, rng), region, rng, SYMBOL_FONTS)
    bitmap = np.zeros((48, 48), np.uint8)
    for _ in range(rng.integers(2, 6)):
        start, end = (tuple(point) for point in rng.integers(6, 42, (2, 2)).tolist())
        thickness = int(rng.integers(2, 8))
        if rng.random() < 0.3:
            cv2.circle(bitmap, start, int(rng.integers(4, 12)), (255,), thickness // 2)
        else:
            cv2.line(bitmap, start, end, (255,), thickness)
    return _fit_to_region(image, np.maximum(bitmap, np.fliplr(bitmap)) if selector > 0.8 else bitmap, region, rng)


def render_text(
    image: np.ndarray, text: str, region: Region, rng: np.random.Generator, fonts: tuple = TEXT_FONTS
) -> np.ndarray:
    return _fit_to_region(image, _rasterize_text(text, choose_item(fonts, rng), int(rng.integers(3))), region, rng)


def render_polylines(
    image: np.ndarray, polylines: list[list[int]], region: Region, rng: np.random.Generator
) -> np.ndarray:
    """Render thick `polylines`, each given as x, y, x, y... from 0 to 100. A closed one is filled."""
    bitmap, thickness = np.zeros((101, 101), np.uint8), int(rng.integers(7, 14))
    for polyline in polylines:
        points = np.reshape(polyline, (-1, 2)).astype(np.int32)
        cv2.polylines(bitmap, [points], False, (255,), thickness)
        if polyline[:2] == polyline[-2:]:
            cv2.fillPoly(bitmap, [points], (255,))
    return _fit_to_region(image, bitmap, region, rng)


def _fit_to_region(image: np.ndarray, bitmap: np.ndarray, region: Region, rng: np.random.Generator) -> np.ndarray:
    """Return a mask with the uint8 `bitmap` scaled to `region`, whose size and position are jittered."""
    size = np.array(image.shape[1::-1])
    extent = np.maximum(np.round(size * region[2:] * rng.uniform(0.85, 1.12, 2)), 1).astype(int)
    corner = size * (region[:2] + rng.uniform(-0.015, 0.015, 2)) - extent / 2
    resized = cv2.resize(bitmap, extent.tolist(), interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    return cv2.warpAffine(resized, np.column_stack([np.eye(2), corner]), size.tolist())


@functools.cache
def _rasterize_text(text: str, font_name: str, stroke_weight: int) -> np.ndarray:
    """Return a tightly cropped uint8 bitmap, white on black."""
    import matplotlib

    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/{font_name}.ttf", 48)
    canvas = Image.new("L", (240, 96))
    ImageDraw.Draw(canvas).text((12, 12), text, 255, font, stroke_width=0.8 * stroke_weight)
    return np.asarray(canvas.crop(canvas.getbbox()))
