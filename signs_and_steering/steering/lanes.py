"""Detect from a recording's frames whether the driver keeps to one side of the road.

A flip moves such a driver to the other side, and a model that trains on both wanders between the lanes.
So their offset is subtracted from the path, and the labels steer toward the road's center.
"""

import statistics
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from signs_and_steering import console, image_io
from signs_and_steering.steering import car
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.recording import Recording

SECTION_M = 1000  # Sections are classified separately, since one log can contain several tracks.
MIN_LENGTH_M = 400  # In a shorter recording, one curve or verge would dominate.
FRAMES_PER_SECTION = 60
MIN_LANE_OFFSET_M = 1.25
# The ground grid of a strip across the road, far enough ahead for both verges to be visible.
STRIP_RIGHT_M, STRIP_AHEAD_M = np.linspace(-9, 9, 91), np.linspace(11, 16, 6)


def detect_lane_keeping(recording: Recording) -> Recording:
    """Return `recording` with `off_center_m` set in the sections where the driver keeps a lane."""
    distance_m = np.cumsum(recording.step_lengths_m)
    if distance_m[-1] < MIN_LENGTH_M:
        return recording
    section_count = max(1, round(distance_m[-1] / SECTION_M))
    sample_distances_m = np.linspace(0, distance_m[-1], section_count * FRAMES_PER_SECTION, endpoint=False)
    section_rows = np.searchsorted(distance_m, sample_distances_m).reshape(section_count, -1)
    section_offsets_m = np.array([estimate_road_offset_m(recording, rows) for rows in section_rows])
    offsets_m = section_offsets_m[np.searchsorted(section_rows[1:, 0], np.arange(len(recording)), side="right")]
    keeps_lane = np.abs(offsets_m) >= MIN_LANE_OFFSET_M
    if keeps_lane.any():
        offset_m = statistics.median_low(offsets_m[keeps_lane])  # This never averages the two lanes.
        console.log(
            f"In {keeps_lane.mean():.0%} of the rows the driver keeps a lane, about {abs(offset_m):.1f} m "
            f"{'right' if offset_m > 0 else 'left'} of the center. The model learns the center; see --off-centre."
        )
    return replace(recording, off_center_m=offsets_m * keeps_lane)


def estimate_road_offset_m(recording: Recording, rows: np.ndarray) -> float:
    """Estimate the driver's typical offset from the road's center, from a median that removes shadows."""
    strips = map(_sample_strip, recording.frame_paths[rows, 0], _compute_curvatures_ahead(recording, rows), strict=True)
    colors = np.median(np.concatenate(list(strips)), axis=0)
    # Chromaticity has a higher weight than brightness, so that a white line counts as road.
    brightness = colors.mean(axis=1, keepdims=True) + 20  # The constant suppresses noise in dark pixels.
    features = np.hstack([(colors + 20) / brightness, 0.2 * np.log(brightness)])
    distances = np.linalg.norm(features - features[np.abs(STRIP_RIGHT_M) <= 1].mean(axis=0), axis=1)
    road_weights = np.maximum(distances.max() / 2 - distances, 0) + 1e-6
    return -float(np.average(STRIP_RIGHT_M, weights=road_weights))


def _compute_curvatures_ahead(recording: Recording, rows: np.ndarray) -> np.ndarray:
    """Return the mean curvature per meter of the driver's path, from each of `rows` to the strip."""
    steps_m, length_m = recording.step_lengths_m, STRIP_AHEAD_M[-1]
    distance_m, heading_rad = np.cumsum(steps_m), np.cumsum(recording.curvatures_per_m[1] * steps_m)
    return (np.interp(distance_m[rows] + length_m, distance_m, heading_rad) - heading_rad[rows]) / length_m


def _sample_strip(frame_path: Path, curvature_per_m: float) -> np.ndarray:
    right_m, ahead_m = np.meshgrid(STRIP_RIGHT_M, STRIP_AHEAD_M)
    ground = np.dstack([right_m + curvature_per_m / 2 * ahead_m**2, ahead_m]).astype(np.float32)
    x, y = cv2.split(cv2.perspectiveTransform(ground, car.PIXEL_TO_FRAME @ car.GROUND_TO_PIXEL))
    return image_io.remap_image(read_frame(frame_path), x, y)
