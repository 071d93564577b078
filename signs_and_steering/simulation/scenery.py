"""Procedural textures and objects of a built-in track: road, curbs, verges, shadows, sky, trees and the hood."""

import cv2
import numpy as np

from signs_and_steering.steering import car

TEXTURE_X_PX_PER_M, TEXTURE_Y_PX_PER_M = 20, 4  # Across and along the road.
TEXTURE_HALF_WIDTH_M = 16
MIN_SHADOW_GAIN = 0.45
WHITE, YELLOW, RED = (228, 228, 222), (200, 172, 70), (205, 75, 65)
GRASS, DRY_GRASS, EARTH, SAND = (78, 108, 50), (150, 140, 66), (140, 100, 62), (190, 172, 135)
CONCRETE, ROCK, WATER = (170, 170, 160), (72, 72, 70), (125, 155, 185)


def generate_road_texture(rng: np.random.Generator, length_m: float, half_width_m: float) -> np.ndarray:
    """Generate the road and its verges in road coordinates, with a new appearance every 25 to 90 m."""
    width, height = 2 * TEXTURE_HALF_WIDTH_M * TEXTURE_X_PX_PER_M, round(length_m * TEXTURE_Y_PX_PER_M)
    texture = np.empty((height, width, 3), np.uint8)
    offset_m = np.arange(width) / TEXTURE_X_PX_PER_M - TEXTURE_HALF_WIDTH_M
    start_row = 0
    while start_row < height:
        section = texture[start_row : start_row + round(rng.uniform(25, 90) * TEXTURE_Y_PX_PER_M)]
        if start_row == 0 or rng.random() < 0.4:
            road_color = rng.uniform(70, 160) * rng.uniform(0.95, 1.05, 3)
            if rng.random() < 0.15:
                road_color *= (1.15, 1, 0.88)
            line_color = _sample_color(rng, WHITE, YELLOW, YELLOW, road_color)
            line_inset_m, line_width_m = rng.uniform(0.15, 0.8), rng.uniform(0.08, 0.22)
            has_center_line = rng.random() < 0.25
        section[:] = road_color
        distance_m = np.arange(len(section)) / TEXTURE_Y_PX_PER_M
        if has_center_line:
            section[np.ix_(distance_m % 7 < 3, np.abs(offset_m) < 0.08)] = WHITE
        for side in (-1, 1):
            edge_offset_m = side * offset_m - half_width_m
            _draw_verge(section, rng, edge_offset_m, distance_m)
            section[:, np.abs(edge_offset_m + line_inset_m) < line_width_m / 2] = line_color
        start_row += len(section)
    gains = cv2.resize(rng.normal(1, 0.06, (height // 24, width // 16)).astype(np.float32), (width, height))
    return cv2.multiply(cv2.blur(texture, (2, 2)), cv2.merge([gains] * 3), dtype=cv2.CV_8U)


def _draw_verge(
    section: np.ndarray, rng: np.random.Generator, edge_offset_m: np.ndarray, distance_m: np.ndarray
) -> None:
    """Draw one side of `section`. `edge_offset_m` is each column's distance outside the road's edge."""
    curb_width_m, curb_selector = rng.uniform(0.5, 1.5), rng.random()
    bands = (0, (GRASS, DRY_GRASS, EARTH, SAND)), (rng.uniform(2, 8), (GRASS, DRY_GRASS, WATER, ROCK))
    for start_m, colors in bands:
        columns = np.flatnonzero(edge_offset_m > start_m)
        gains = rng.normal(1, rng.uniform(0.05, 0.25), (len(section) // 6 + 2, len(columns) // 12, 1))
        patch = np.clip(gains * _sample_color(rng, *colors), 0, 255).astype(np.uint8)
        section[:, columns] = cv2.resize(patch, (len(columns), len(section)))
    is_curb = (edge_offset_m > 0) & (edge_offset_m < curb_width_m)
    if curb_selector < 0.2:
        section[:, is_curb] = _sample_color(rng, WHITE)
        stripe_color, period_m = _sample_color(rng, RED, RED, ROCK), rng.uniform(1, 3)
        section[np.ix_(distance_m % period_m < period_m / 2, is_curb)] = stripe_color
    elif curb_selector < 0.7:
        section[:, is_curb] = _sample_color(rng, CONCRETE, CONCRETE, CONCRETE, SAND, ROCK)


def convert_to_texture_pixels(distance_m: np.ndarray, offset_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (offset_m + TEXTURE_HALF_WIDTH_M) * TEXTURE_X_PX_PER_M, distance_m * TEXTURE_Y_PX_PER_M


def generate_grain_tile(rng: np.random.Generator) -> np.ndarray:
    """Generate a tile of fine brightness noise, with a mean of zero."""
    return cv2.GaussianBlur(rng.normal(0, 0.3, (512, 512)).astype(np.float32), (0, 0), rng.uniform(0.4, 0.8))


def generate_shadow_map(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Generate an illumination map that is above 1 in sunlight and below 1 in shadow."""
    noise = cv2.resize(rng.normal(size=(height // 7, width // 7)), (width, height), interpolation=cv2.INTER_CUBIC)
    return 1 + 2 * (noise + rng.uniform(0.9, 2.2))


def generate_panorama(rng: np.random.Generator, height: int) -> np.ndarray:
    """Generate a 360-degree image of the sky and two ranges of hills."""
    width = round(2 * np.pi * car.FOCAL_PX)
    zenith_color = _sample_color(rng, (70, 110, 190), (100, 140, 205), (150, 155, 165))
    horizon_color = _sample_color(rng, (205, 215, 225), (225, 210, 190))
    image = np.linspace(zenith_color, horizon_color, height)[:, None].repeat(width, axis=1)
    angles = np.linspace(0, 2 * np.pi, width)
    hill_ranges = (45, _sample_color(rng, WATER, ROCK)), (30, _sample_color(rng, GRASS, DRY_GRASS, SAND, ROCK))
    for max_height_px, color in hill_ranges:
        ridge = sum(np.sin(order * angles + rng.uniform(0, 7)) / order for order in rng.integers(2, 40, 12))
        is_hill = np.arange(height, 0, -1)[:, None] < max_height_px * rng.uniform(0.3, 1) * (0.5 + ridge)
        noise = cv2.resize(rng.random((height // 4, width // 7)), (width, height))
        image[is_hill] = (color * (0.7 + noise[..., None] / 2))[is_hill]
    return np.clip(image, 0, 255).astype(np.uint8)


def generate_tree_attributes(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return shape (count, 4): each tree's height in meters, and its RGB color."""
    heights_m = rng.uniform(2, 11, count)
    return np.column_stack([heights_m, rng.uniform(0.4, 1.1, (count, 1)) * _sample_color(rng, GRASS, (85, 90, 45))])


def draw_trees(frame: np.ndarray, bases_px: np.ndarray, px_per_m: np.ndarray, attributes: np.ndarray) -> None:
    trunk = [[-0.02, 0], [0.02, 0], [0.02, -0.2], [-0.02, -0.2]]
    crown = [[-0.24, -0.15], [0.24, -0.15], [0.13, -0.6], [0, -1], [-0.13, -0.6]]
    outlines = bases_px[:, None] + (attributes[:, 0] * px_per_m)[:, None, None] * (trunk + crown)
    for corners, color in zip((outlines * 16).astype(np.int32), attributes[:, 1:].tolist(), strict=True):
        cv2.fillConvexPoly(frame, corners[: len(trunk)], (70, 52, 38), shift=4)
        cv2.fillConvexPoly(frame, corners[len(trunk) :], color, shift=4)


def draw_hood(frame: np.ndarray, camera_offset_m: float) -> None:
    center = (round(car.FRAME_WIDTH / 2 - 75 * camera_offset_m), car.HOOD_ROW + 62)
    for axes, color in (((150, 60), (150, 142, 125)), ((135, 52), (72, 72, 74)), ((128, 47), (128, 128, 122))):
        cv2.ellipse(frame, center, axes, 0, 180, 360, color, -1)


def _sample_color(rng: np.random.Generator, *colors: tuple[int, int, int] | np.ndarray) -> np.ndarray:
    """Choose one of `colors`, and jitter it."""
    return np.clip(colors[rng.integers(len(colors))] * rng.uniform(0.94, 1.06, 3) * rng.uniform(0.8, 1.15), 0, 255)
