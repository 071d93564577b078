"""Steering labels for any pose, by pure pursuit of the driver's path.

Keyboard steering is too noisy to use as a label, but the path that it integrates to is smooth.
report.md has the formula and a diagram. A point is (meters right, meters ahead).
"""

from typing import NamedTuple

import numpy as np

from signs_and_steering.steering import car
from signs_and_steering.steering.recipes import PoseRecipe
from signs_and_steering.steering.recording import Recording

PATH_SPACING_M = 0.25
CURVATURE_SMOOTHING_M = 40
EXTRAPOLATION_WINDOW_M = 5  # The path continues past each end of a segment with the mean curvature of this length.
# At low curvature, people correct their heading at once and their offset slowly. Tight curves leave no room for that.
LOW_AND_HIGH_CURVATURE_PER_M = (0.015, 0.04)  # The recipe's two settings are interpolated between these.
RECOVERY_DOUBLING_M = 1.5  # Recovery grows with the offset, as the car nears the road's edge.
MAX_RECOVERY = 0.7


class PursuitTarget(NamedTuple):
    """The point that one row steers toward, relative to the driver's pose when the command takes effect."""

    right_m: float
    ahead_m: float
    recovery: float  # The fraction of a small offset to correct by that point.
    off_center_m: float  # The driver's offset from the center of the road.
    lead_m: float = 0  # The distance that the car covers before the command takes effect.


def compute_label(target: PursuitTarget, offset_m: float, heading_rad: float, curvature_per_m: float = 0) -> float:
    """Return the steering for a pose relative to the driver's, on a road with `curvature_per_m` added."""
    offset_m += target.off_center_m + target.lead_m * heading_rad
    recovery = min(target.recovery * (1 + (offset_m / RECOVERY_DOUBLING_M) ** 2), MAX_RECOVERY)
    curve_offset_m = curvature_per_m / 2 * target.ahead_m**2
    right_m = target.right_m + curve_offset_m - recovery * offset_m
    return car.compute_pursuit_steering(right_m, target.ahead_m, heading_rad)


def compute_targets(recording: Recording, recipe: PoseRecipe) -> list[PursuitTarget]:
    """Return one target per row."""
    restored, rows = recording.restore_deleted_rows()
    targets = [target for segment in restored.split_segments() for target in _compute_segment_targets(segment, recipe)]
    return [targets[row] for row in rows]


def _compute_segment_targets(segment: Recording, recipe: PoseRecipe) -> list[PursuitTarget]:
    # Dead reckoning: integrate the steps and turns before each row.
    steps_m = segment.step_lengths_m
    _, curvatures_per_m = segment.curvatures_per_m
    turns_rad = curvatures_per_m * steps_m
    distance_m, heading_rad = np.cumsum(steps_m) - steps_m, np.cumsum(turns_rad) - turns_rad

    # Resample the path, of shape (2, points), at a constant spacing.
    margin_m = max(recipe.lookahead_m) + 6 * recipe.smoothing_m
    grid_m = np.arange(-margin_m, distance_m[-1] + margin_m, PATH_SPACING_M)
    headings_rad = np.interp(grid_m, distance_m, heading_rad)
    for end_m, is_beyond in ((0, grid_m < 0), (distance_m[-1], grid_m > distance_m[-1])):
        is_near_end = np.abs(distance_m - end_m) < EXTRAPOLATION_WINDOW_M
        headings_rad[is_beyond] += (grid_m[is_beyond] - end_m) * curvatures_per_m[is_near_end].mean()
    directions = np.array([np.sin(headings_rad), np.cos(headings_rad)])
    path = (np.cumsum(directions, axis=1) - directions / 2) * PATH_SPACING_M

    # A Gaussian filter alone would cut every corner, so first move the path outward by the same amount.
    smooth_path = _smooth_values(2 * path - _smooth_values(path, recipe.smoothing_m), recipe.smoothing_m)

    lead_m = recipe.lead_s * segment.speed_mph * car.MS_PER_MPH
    origin_m = distance_m + lead_m

    def locate_point(lookahead_m: np.ndarray | float) -> np.ndarray:
        """Return the smooth path's point at `lookahead_m` in the car's coordinates, with shape (2, rows)."""
        x, y = (
            np.interp(origin_m + lookahead_m, grid_m, smooth_path[axis]) - np.interp(origin_m, grid_m, path[axis])
            for axis in (0, 1)
        )
        origin_heading_rad = np.interp(origin_m, grid_m, headings_rad)
        cos, sin = np.cos(origin_heading_rad), np.sin(origin_heading_rad)
        return np.array([x * cos - y * sin, x * sin + y * cos])

    absolute_curvature = np.abs(np.gradient(_smooth_values(headings_rad, recipe.smoothing_m), PATH_SPACING_M))
    local_curvature = np.interp(distance_m, grid_m, _smooth_values(absolute_curvature, CURVATURE_SMOOTHING_M))
    lookahead_m = np.interp(local_curvature, LOW_AND_HIGH_CURVATURE_PER_M, recipe.lookahead_m)
    recovery = np.interp(local_curvature, LOW_AND_HIGH_CURVATURE_PER_M, recipe.recovery)
    # The driver's own weaving is an offset too, so only a fraction of it is corrected.
    right_m, ahead_m = locate_point(lookahead_m) - (1 - recovery) * locate_point(0)
    columns = right_m, ahead_m, recovery, segment.off_center_m, lead_m
    return [PursuitTarget(*row) for row in np.column_stack(columns).tolist()]


def _smooth_values(values: np.ndarray, sigma_m: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter1d

    return gaussian_filter1d(values, sigma_m / PATH_SPACING_M)
