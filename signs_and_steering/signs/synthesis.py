"""Synthesize out-of-distribution signs by redrawing the faces of real GTSRB images.

Some faces are redrawn as known classes, so that a model cannot reject a sign by its rendering artifacts alone.
"""

import cv2
import numpy as np

from signs_and_steering.signs import gtsrb, masks
from signs_and_steering.signs.masks import choose_item, composite_color

type Sample = tuple[np.ndarray, int]  # An image and its label.

UNKNOWN = len(gtsrb.CLASSES) + 1  # The output after "no sign".
OTHER_LIMITS = ("5", "10", "10", "15", "25", "35", "40", "40", "40", "45", "75", "90", "90", "110", "130", "130", "140")
BLUE, BLACK = np.array([0.15, 0.3, 0.75]), np.full(3, 0.15)  # As fractions of the sign's white.
UNIT_CIRCLE = np.column_stack([function(np.linspace(0, 2 * np.pi, 24)) for function in (np.cos, np.sin)])
# Labels and polylines for masks.render_polylines. Each unknown pictogram is close to a known one.
DANGER_PICTOGRAMS = [
    (18, [[50, 6, 47, 12, 50, 62, 53, 12, 50, 6], [50, 86, 50, 90]]),  # Danger.
    (19, [[60, 94, 60, 58, 54, 42, 38, 30]]),  # Curve to the left.
    (21, [[38, 94, 38, 40, 62, 66, 62, 22]]),  # Double curve.
    (22, [[8, 90, 16, 80, 26, 66, 36, 70, 50, 84, 64, 70, 74, 66, 84, 80, 92, 90, 8, 90]]),  # Two bumps.
    (UNKNOWN, [[6, 90, 26, 84, 40, 70, 50, 66, 60, 70, 74, 84, 94, 90, 6, 90]]),  # One bump.
    (UNKNOWN, [[8, 90, 8, 72, 28, 74, 50, 88, 72, 74, 92, 72, 92, 90, 8, 90]]),  # A dip.
    (24, [[36, 94, 36, 20], [68, 94, 68, 66, 57, 50, 57, 20]]),  # Narrows on the right.
    (UNKNOWN, [[64, 94, 64, 20], [32, 94, 32, 66, 43, 50, 43, 20]]),  # Narrows on the left.
    (UNKNOWN, [[30, 94, 30, 66, 40, 50, 40, 20], [70, 94, 70, 66, 60, 50, 60, 20]]),  # Narrows on both sides.
]
ARROW_PICTOGRAMS = [
    (35, [[50, 94, 50, 30], [50, 6, 30, 34, 70, 34, 50, 6]]),  # Ahead only.
    (38, [[18, 18, 66, 66], [82, 82, 76, 48, 48, 76, 82, 82]]),  # Keep right.
    (33, [[28, 88, 28, 52, 36, 38, 66, 34], [90, 34, 64, 16, 64, 52, 90, 34]]),  # Turn right ahead.
    (UNKNOWN, [[6, 50, 70, 50], [94, 50, 66, 30, 66, 70, 94, 50]]),  # Turn right here.
    (UNKNOWN, [[94, 50, 30, 50], [6, 50, 34, 30, 34, 70, 6, 50]]),  # Turn left here.
]


def synthesize_sign(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    """Redraw a sign by a random method that suits its shape. The new label is a class id or UNKNOWN."""
    if label in gtsrb.PROHIBITORY:
        methods = {
            _draw_speed_limit: 10,
            _draw_dimension_limit: 1,
            _draw_symbol: 2,
            _draw_strikethrough: 2,
            _draw_no_parking: 1,
            _rotate_disc: 1,
        }
    elif label in gtsrb.DANGER:
        methods = {_draw_symbol: 4, _draw_pictogram: 4, _redraw_pictogram: 1, _rotate_pictogram: 1, _draw_crosswalk: 1}
    elif label in gtsrb.MANDATORY:
        methods = {_draw_symbol: 3, _draw_pictogram: 3, _redraw_pictogram: 1, _draw_square_sign: 4, _rotate_disc: 1}
    elif label == gtsrb.END_OF_ALL_LIMITS:
        methods = {_draw_end_of_limit: 1}
    elif label == gtsrb.PRIORITY_ROAD:
        methods = {_draw_strikethrough: 1}
    else:
        return image, label
    weights = np.array(list(methods.values()))
    return list(methods)[rng.choice(len(methods), p=weights / weights.sum())](image, label, rng)


def _draw_speed_limit(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    text = choose_item(list(gtsrb.SPEED_LIMITS) if rng.random() < 0.55 else OTHER_LIMITS, rng)
    region = (0.5, 0.5, min(0.21 * len(text), 0.5), 0.3 if len(text) < 3 else 0.27)
    mask = masks.render_text(image, text, region, rng)
    return _replace_face(image, label, mask, rng), gtsrb.SPEED_LIMITS.get(text, UNKNOWN)


def _draw_dimension_limit(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    """Draw a limit of weight, width or height: a large digit, with a small unit and small decimals."""
    mask = masks.render_text(image, str(rng.integers(1, 10)), (0.4, 0.5, 0.19, 0.32), rng)
    mask += masks.render_text(image, choose_item(["t", "m"], rng), (0.61, 0.39, 0.1, 0.13), rng)
    mask += masks.render_text(image, choose_item(["5", "5", "8", "10", "50"], rng), (0.62, 0.58, 0.14, 0.17), rng)
    return _replace_face(image, label, np.minimum(mask, 1), rng), UNKNOWN


def _draw_end_of_limit(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    text = choose_item(["80", "80", "80", "30", "50", "60", "70", "100", "120"], rng)
    background, foreground = _estimate_colors(image, label)
    mask = masks.render_text(image, text, (0.5, 0.5, 0.24 * len(text) ** 0.85, 0.33), rng)
    new_label = gtsrb.END_OF_LIMIT_80 if text == "80" else UNKNOWN
    return composite_color(image, mask, (background + 2 * foreground) / 3, rng), new_label


def _draw_symbol(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    center_y, size = (0.62, 0.26) if label in gtsrb.DANGER else (0.5, 0.44)
    mask = masks.render_random_symbol(image, (0.5, center_y, size, size), rng)
    return _replace_face(image, label, mask, rng), UNKNOWN


def _draw_pictogram(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    if label in gtsrb.DANGER:
        pictograms, region = DANGER_PICTOGRAMS, (0.5, 0.59, 0.44, 0.37)
    else:
        pictograms, region = ARROW_PICTOGRAMS, (0.5, 0.5, 0.62, 0.62)
    new_label, polylines = choose_item(pictograms, rng)
    return _replace_face(image, label, masks.render_polylines(image, polylines, region, rng), rng), new_label


def _redraw_pictogram(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    return _replace_face(image, label, _extract_pictogram(image, label), rng), label


def _rotate_pictogram(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    """Rotate a danger sign's pictogram by 90 degrees. Only the snowflake keeps its class."""
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height * 0.61), choose_item([-90, 90], rng), 0.9)
    mask = cv2.warpAffine(_extract_pictogram(image, label), matrix, (width, height))
    return _replace_face(image, label, mask, rng), label if label == gtsrb.ICE_OR_SNOW else UNKNOWN


def _rotate_disc(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    angles_deg = gtsrb.UNKNOWN_ROTATIONS_DEG.get(label, (90, 180, 270))
    if not angles_deg:
        return image, label
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), choose_item(angles_deg, rng), 1)
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE), UNKNOWN


def _draw_strikethrough(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    if label == gtsrb.PRIORITY_ROAD:
        bar = masks.render_diagonal_bar(image, 1, rng.uniform(0.16, 0.24), rng.uniform(0.1, 0.26))
        return composite_color(image, bar, BLACK * _estimate_white(image), rng), UNKNOWN
    bar = masks.render_diagonal_bar(image, choose_item([-1, -1, 1], rng), 0.24, rng.uniform(0.05, 0.1))
    return composite_color(_draw_symbol(image, label, rng)[0], bar, _estimate_red(image), rng), UNKNOWN


def _draw_no_parking(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    """Draw a blue face with one or two red bars, as on "no parking" and "no stopping"."""
    white = _estimate_white(image)
    result = composite_color(image, _render_face_mask(image, label), BLUE * white * rng.uniform(0.5, 1), rng)
    if rng.random() < 0.3:
        digits = masks.render_text(image, str(rng.integers(1000)), (0.5, 0.5, 0.45, 0.2), rng)
        result = composite_color(result, digits, white, rng)
    for slope in (-1, 1)[: rng.integers(1, 3)]:
        result = composite_color(result, masks.render_diagonal_bar(image, slope, 0.24, 0.09), _estimate_red(image), rng)
    return result, UNKNOWN


def _draw_square_sign(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    """Draw a square information sign in the colors of a mandatory disc."""
    background, foreground = _estimate_colors(image, label)
    if rng.random() < 0.35:
        mask = _extract_pictogram(image, label)
    else:
        mask = masks.render_random_symbol(image, (0.5, 0.5, 0.5, 0.6), rng)
    if rng.random() < 0.25:
        text = choose_item("↑↑⬆P", rng)
        mask = masks.render_text(image, text, (0.5, 0.5, rng.uniform(0.25, 0.45), 0.6), rng, masks.SYMBOL_FONTS)
    return composite_color(_draw_square(image, background, foreground, rng), mask, foreground, rng), UNKNOWN


def _draw_crosswalk(image: np.ndarray, label: int, rng: np.random.Generator) -> Sample:
    """Draw a white triangle on a blue square, with the danger sign's pictogram."""
    background, foreground = _estimate_colors(image, label)
    result = _draw_square(image, BLUE * background * rng.uniform(0.6, 1.1), background, rng)
    triangle = masks.render_polygon(image, [(0.5, 0.2), (0.82, 0.78), (0.18, 0.78)])
    result = composite_color(result, triangle, background, rng)
    return composite_color(result, _extract_pictogram(image, label), foreground, rng), UNKNOWN


def _draw_square(
    image: np.ndarray, fill_color: np.ndarray, border_color: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    outer_half_size = rng.uniform(0.41, 0.45)
    inner_half_size = outer_half_size - rng.uniform(0, 0.04)
    for half_size, color in ((outer_half_size, border_color), (inner_half_size, fill_color)):
        corners = 0.5 + half_size * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
        image = composite_color(image, masks.render_polygon(image, corners), color, rng)
    return image


def _replace_face(image: np.ndarray, label: int, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fill the sign's face with its background color, and draw `mask` in its foreground color."""
    background, foreground = _estimate_colors(image, label)
    blank = composite_color(image, _render_face_mask(image, label), background, rng)
    return composite_color(blank, mask, foreground, rng)


def _render_face_mask(image: np.ndarray, label: int) -> np.ndarray:
    """Render the area inside the sign's border, whose position is nearly constant in GTSRB's crops."""
    if label in gtsrb.DANGER:
        return masks.render_polygon(image, [(0.5, 0.29), (0.76, 0.78), (0.24, 0.78)])
    radius = 0.29 if label in gtsrb.PROHIBITORY else 0.34
    return masks.render_polygon(image, 0.5 + radius * UNIT_CIRCLE)


def _extract_pictogram(image: np.ndarray, label: int) -> np.ndarray:
    background, foreground = _estimate_colors(image, label)
    alpha = (image[..., 1] - background[1]) / (foreground[1] - background[1] + 1e-3)
    face = cv2.erode(_render_face_mask(image, label), np.ones((2, 2)))
    return (np.clip(1.3 * alpha - 0.15, 0, 1) * face).astype(np.float32)


def _estimate_colors(image: np.ndarray, label: int) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the background and foreground colors of the sign's face, under this image's lighting."""
    pixels = image[_render_face_mask(image, label) > 0.5].astype(float)
    pixels, count = pixels[np.argsort(pixels[:, 1])], len(pixels)  # From dark to light.
    if label in gtsrb.MANDATORY:
        return pixels[count // 10 : count // 2].mean(axis=0), pixels[-count // 12 :].mean(axis=0)
    background = pixels[count * 6 // 10 : count * 19 // 20].mean(axis=0)
    return background, background * min(pixels[: count // 12 + 1, 1].mean() / (background[1] + 1), 0.5)


def _estimate_white(image: np.ndarray) -> np.ndarray:
    return _estimate_colors(image, gtsrb.PROHIBITORY[0])[0]


def _estimate_red(image: np.ndarray) -> np.ndarray:
    pixels = image.reshape(-1, 3).astype(float)
    return pixels[np.argsort(pixels[:, 1] - pixels[:, 0])[: len(pixels) // 10]].mean(axis=0)
