"""Image augmentation primitives. Each takes a uint8 RGB array of shape (height, width, 3), and returns a new one."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from signs_and_steering import image_io

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
LAMP_COLORS = np.array([(255, 25, 15), (255, 60, 50), (255, 170, 50), (40, 255, 170), (190, 215, 255)])


def warp_affine(
    image: np.ndarray,
    rotation_deg: float = 0,
    shift_px: ArrayLike = (0, 0),
    shear_px: float = 0,
    zoom: ArrayLike = 1,
) -> np.ndarray:
    """Transform about the center. `shear_px` shifts the bottom edge relative to the top, and `zoom` may be (x, y)."""
    height, width = image.shape[:2]
    center = np.array([width - 1, height - 1]) / 2
    linear = cv2.getRotationMatrix2D((0, 0), rotation_deg, 1)[:, :2] @ [[1, shear_px / height], [0, 1]] * zoom
    matrix = np.column_stack([linear, center + shift_px - linear @ center])
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)


def flip_horizontally(image: np.ndarray) -> np.ndarray:
    return cv2.flip(image, 1)


def adjust_brightness(image: np.ndarray, gain: float) -> np.ndarray:
    """Multiply by `gain` and saturate at 255, where uint8 arithmetic would overflow."""
    return cv2.convertScaleAbs(image, alpha=gain)


def adjust_color(image: np.ndarray, gains: ArrayLike, saturation: float, offset: ArrayLike = 0) -> np.ndarray:
    """Scale the `saturation` (0 is grayscale), multiply the channels by `gains`, and add `offset` levels."""
    matrix = (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS) * np.reshape(gains, (-1, 1))
    return cv2.transform(image, np.column_stack([matrix, np.full(3, offset)]))


def mix_channels(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace each channel with a random linear combination of all three, which preserves only the edges."""
    matrix = rng.normal(size=(3, 3))
    matrix /= np.abs(matrix).sum(axis=1, keepdims=True)
    return cv2.transform(image, np.column_stack([matrix, 128 - matrix @ cv2.mean(image)[:3]]))


def add_shadow(image: np.ndarray, rng: np.random.Generator, gain: float) -> np.ndarray:
    """Multiply by `gain` on one side of a random line from the top edge to the bottom edge."""
    height, width = image.shape[:2]
    top_x, bottom_x = rng.integers(width, size=2)
    edge_x = width * rng.integers(2)
    corners = np.array([[top_x, 0], [edge_x, 0], [edge_x, height], [bottom_x, height]], np.int32)
    mask = cv2.fillConvexPoly(np.zeros((height, width), np.uint8), corners, (1,))
    return cv2.copyTo(adjust_brightness(image, gain), mask, image.copy())


def add_patchy_shadows(image: np.ndarray, rng: np.random.Generator, gain: float) -> np.ndarray:
    """Multiply by `gain` in random patches that are wider than they are tall, like shadows across a road."""
    noise = cv2.resize(rng.random((rng.integers(3, 12), rng.integers(2, 6)), np.float32), image.shape[1::-1])
    return cv2.copyTo(adjust_brightness(image, gain), (noise < 0.45).view(np.uint8), image.copy())


def add_backlight(image: np.ndarray, radius: float, gain: float, sky_color: ArrayLike) -> np.ndarray:
    """Multiply a central disc by `gain`, and blend `sky_color` around it. `radius` is a fraction of the width."""
    height, width = image.shape[:2]
    disc = cv2.circle(np.zeros((height, width), np.uint8), (width // 2, height // 2), round(radius * width), (1,), -1)
    return cv2.copyTo(adjust_brightness(image, gain), disc, adjust_color(image, 0.5, 1, sky_color))


def add_lamps(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add up to three glowing discs, like street lamps, tail lights and traffic lights at night."""
    lamps = np.zeros_like(image)
    for _ in range(rng.integers(1, 4)):
        center, radius_px = rng.integers(image.shape[1::-1]).tolist(), int(rng.integers(4, 22))
        color = LAMP_COLORS[rng.integers(len(LAMP_COLORS))] * rng.uniform(0.6, 1)
        cv2.circle(lamps, center, radius_px, color.tolist(), -1)
        if rng.random() < 0.7:  # An overexposed core is white, so a red light resembles a speed limit.
            cv2.circle(lamps, center, round(radius_px * rng.uniform(0.3, 0.8)), (255, 245, 225), -1)
    blur_px = int(rng.integers(1, 8))
    return cv2.add(image, cv2.addWeighted(cv2.blur(lamps, (blur_px, blur_px)), 0.9, cv2.blur(lamps, (21, 21)), 0.5, 0))


def add_motion_blur(image: np.ndarray, rng: np.random.Generator, max_radius_px: int) -> np.ndarray:
    """Convolve with a line of random direction and length."""
    kernel = np.zeros((2 * max_radius_px + 1, 2 * max_radius_px + 1), np.float32)
    x, y = rng.integers(-max_radius_px, max_radius_px + 1, 2)
    cv2.line(kernel, (max_radius_px - x, max_radius_px - y), (max_radius_px + x, max_radius_px + y), (1,))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def reduce_resolution(image: np.ndarray, scale: float) -> np.ndarray:
    """Downsample by `scale`, and upsample to the original size."""
    height, width = image.shape[:2]
    return image_io.resize_image(cv2.resize(image, None, fx=scale, fy=scale), width, height)


def sharpen_image(image: np.ndarray, amount: float) -> np.ndarray:
    """Apply an unsharp mask."""
    return cv2.addWeighted(image, 1 + amount, cv2.blur(image, (5, 5)), -amount, 0)


def add_occlusion(image: np.ndarray, rng: np.random.Generator, max_fraction: float, patch_count: int = 1) -> np.ndarray:
    """Fill random rectangles, each up to `max_fraction` of a side, with the color of a random pixel."""
    size, result = np.array(image.shape[:2]), image.copy()
    for _ in range(patch_count):
        extent = size * rng.uniform(0.05, max_fraction, 2)
        top, left = (rng.beta(2, 2, 2) * (size - extent)).astype(int)
        result[top : top + int(extent[0]), left : left + int(extent[1])] = image[tuple(rng.integers(size))]
    return result


def add_random_shapes(image: np.ndarray, rng: np.random.Generator, shape_count: int) -> np.ndarray:
    """Draw sharp polylines and triangles, in the image's own colors and in random ones."""
    size, result = np.array(image.shape[1::-1]), image.copy()
    spread_px = size * rng.uniform(0.1, 0.6)
    for _ in range(shape_count):
        corners = rng.normal(rng.integers(size), spread_px, (3, 2)).astype(np.int32)
        x, y = rng.integers(size)
        color = (image[y, x] if rng.random() < 0.7 else rng.integers(256, size=3)).tolist()
        if rng.random() < 0.6:
            cv2.polylines(result, [corners], False, color, int(rng.integers(1, size[0] // 8 + 2)))
        else:
            cv2.fillConvexPoly(result, corners, color)
    return result


def generate_noise(rng: np.random.Generator, width: int, height: int, grid_size: int) -> np.ndarray:
    """Upsample a square grid of random colors to an image of smooth noise."""
    return cv2.resize(rng.integers(256, size=(grid_size, grid_size, 3), dtype=np.uint8), (width, height))


def make_negative_sample(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn the crop of a sign into a "no sign" example: noise, a tiny copy of the sign, or a fragment of it."""
    height, width = image.shape[:2]
    selector, direction = rng.random(), rng.normal(size=2)
    if selector < 0.1:
        return generate_noise(rng, width, height, grid_size=round(width ** rng.random()))
    if selector < 0.2:
        return warp_affine(image, shift_px=direction * width / 6, zoom=rng.uniform(0.15, 0.45))
    zoom = 0.9 * 5 ** rng.random()
    distance_px = width * rng.uniform(0.35 if zoom < 2 else 0, 0.35 + 0.25 * zoom)
    fragment = warp_affine(image, shift_px=direction / np.hypot(*direction) * distance_px, zoom=zoom)
    # Upsampling blurs the fragment, and the model must not learn that any sharp image is a sign.
    if selector > 0.65:
        return add_random_shapes(fragment, rng, shape_count=int(rng.integers(1, 16)))
    return sharpen_image(fragment, amount=rng.uniform(0, 2 * zoom))
