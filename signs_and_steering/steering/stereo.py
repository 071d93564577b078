"""Estimate depth from the center and side cameras, by semi-global stereo matching.

Depth is stored as parallax: the pixels that a point moves when the camera moves one meter sideways. A parallax map is
float32, has half the resolution of a frame, ends at the hood, and is rectified to remove the mounting error.
"""

from typing import Any

import cv2
import numpy as np

from signs_and_steering.steering import car

type CameraFrames = list[Any]  # A frame for each of car.CAMERAS, or None for a missing side camera.

MAP_SIZE = MAP_WIDTH, MAP_HEIGHT = car.FRAME_WIDTH // 2, car.HOOD_ROW // 2
PARALLAX_AT_ONE_METER = float(car.FOCAL_PX) / 2
MAX_DISPARITY_PX = 32  # The nearest visible road has 27.


def make_downsampling_matrix(factor_x: float, factor_y: float) -> np.ndarray:
    """Return the homography from an image's pixel coordinates to those of a downsampled copy."""
    return np.array([[1 / factor_x, 0, (1 / factor_x - 1) / 2], [0, 1 / factor_y, (1 / factor_y - 1) / 2], [0, 0, 1]])


PIXEL_TO_MAP = make_downsampling_matrix(2, 2)
_RECTIFICATION = PIXEL_TO_MAP @ car.PIXEL_TO_FRAME @ np.linalg.inv(PIXEL_TO_MAP)
_BELOW_HORIZON_PX = np.maximum(2 * np.arange(MAP_HEIGHT) + 0.5 - car.HORIZON_ROW, 0)
_ROW_PARALLAX = _BELOW_HORIZON_PX / 2 * np.cos(car.CAMERA_PITCH_RAD) / car.CAMERA_HEIGHT_M
FLAT_GROUND_PARALLAX = np.tile(_ROW_PARALLAX[:, None], MAP_WIDTH).astype(np.float32)  # The sky has 0.
# Matches near the edges are false, since only one camera sees those points.
_IS_MATCHABLE = (np.arange(MAP_WIDTH) > FLAT_GROUND_PARALLAX + 2) & (np.arange(MAP_WIDTH) < MAP_WIDTH - 3)


def estimate_parallax(frames: CameraFrames) -> np.ndarray:
    """Return the center camera's parallax map. Without side cameras, assume flat ground."""
    center, left, right = frames
    if left is None and right is None:
        return FLAT_GROUND_PARALLAX
    center = _rectify_frame(center)
    # A side camera sees all of its own half of the center frame, so with both, each matches only that half.
    first_column = 0 if left is None or right is None else MAP_WIDTH // 2
    parallax = np.full((MAP_HEIGHT, MAP_WIDTH), -1, np.float32)
    if right is not None:
        disparity = _compute_disparity(center, _rectify_frame(right), first_column)
        parallax[:, first_column:] = disparity / car.CAMERA_OFFSETS_M[2]
    if left is not None:  # A horizontal flip turns the left camera into a right one.
        disparity = _compute_disparity(cv2.flip(center, 1), cv2.flip(_rectify_frame(left), 1), first_column)
        parallax[:, ::-1][:, first_column:] = disparity / -car.CAMERA_OFFSETS_M[1]
    return _fill_holes(parallax)


def _rectify_frame(frame: np.ndarray) -> np.ndarray:
    """Convert to grayscale at MAP_SIZE, with horizontal epipolar lines."""
    gray = cv2.resize(cv2.cvtColor(frame[: 2 * MAP_HEIGHT], cv2.COLOR_RGB2GRAY), MAP_SIZE, interpolation=cv2.INTER_AREA)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(gray, _RECTIFICATION, MAP_SIZE, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _compute_disparity(center: np.ndarray, right: np.ndarray, first_column: int) -> np.ndarray:
    """Return the disparity in pixels from `first_column` on. It is negative where there is no match."""
    padded = [cv2.copyMakeBorder(image, 0, 0, MAX_DISPARITY_PX, 0, cv2.BORDER_REPLICATE) for image in (center, right)]
    matcher = cv2.StereoSGBM.create(
        0, MAX_DISPARITY_PX, blockSize=3, P1=16, P2=600, preFilterCap=63, mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY
    )
    fixed_point = matcher.compute(padded[0][:, first_column:], padded[1][:, first_column:])[:, MAX_DISPARITY_PX:]
    return np.where(_IS_MATCHABLE[:, first_column:], fixed_point / np.float32(16), -1)


def _fill_holes(parallax: np.ndarray) -> np.ndarray:
    """Fill each unmatched pixel with the mean of nearby matches in its row, and apply a median filter."""
    is_matched = (parallax >= 0).astype(np.float32)
    local_sum = cv2.blur(parallax * is_matched, (21, 1)) + 0.001 * FLAT_GROUND_PARALLAX
    local_mean = local_sum / (cv2.blur(is_matched, (21, 1)) + 0.001)
    return cv2.medianBlur(np.where(parallax >= 0, parallax, local_mean), 5)
