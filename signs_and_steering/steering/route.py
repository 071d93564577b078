"""Turn a recording into a route: a reference line for replay to drive along, and the pose of each frame beside it.

The reference is the road's center line, estimated from the frames, in each segment that passes the side-camera check.
Elsewhere it is the driver's path, integrated from the logged steering.
"""

from dataclasses import dataclass, fields

import numpy as np

from signs_and_steering import console
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.steering import road_pose
from signs_and_steering.steering.recording import MAX_ROW_INTERVAL_S, STANDSTILL_MPH, Recording
from signs_and_steering.steering.road_pose import MIDPOINT_AHEAD_M

MIN_SEGMENT_M = 20  # Over a shorter distance, even zero steering stays on a typical curve.
FRAME_SPACING_M = 1.0  # One frame is kept for each such distance, whatever the row rate and the driver's speed.
MAX_FRAME_SPACING_M = 2.0
MIN_STEERING_RATE_HZ = 7.5  # A slower log misses key presses, so its steering does not integrate to the driver's path.
MAX_SIDE_CAMERA_ERROR_M = 0.33  # A fifth of the distance between those cameras.
MAX_CHECKED_ROWS = 100  # Per segment.
OFFSET_SMOOTHING_M = 2.0


class UnscorableRecordingError(UserError):
    """A recording is too short or too sparse to replay."""


@dataclass(frozen=True)
class Route:
    """The first axis of every array is the row. A row covers `step_m` of the reference, centered on its frame."""

    frame_paths: np.ndarray
    segment_ids: np.ndarray  # Consecutive, from 0.
    step_m: np.ndarray
    curvature_per_m: np.ndarray  # Of the reference.
    driver_offset_m: np.ndarray  # The recording car's pose, relative to the reference.
    driver_heading_rad: np.ndarray
    path_offset_m: np.ndarray  # The line that interventions are measured from: the driver's, less --off-centre.
    is_road: np.ndarray  # Whether the reference is the road's center line.

    def __len__(self) -> int:
        return len(self.step_m)


def build_route(recording: Recording, estimator: keras.Model) -> Route:
    """Build the route of the segments that can be scored, and log what is omitted or uses the driver's path."""
    recording.check_speed()
    all_segments = recording.split_segments()
    segments = [segment for segment in all_segments if _measure_steps_m(segment).sum() >= MIN_SEGMENT_M]
    if not segments:
        raise UnscorableRecordingError(
            f"cannot replay the recording: every segment is too short. One needs {MIN_SEGMENT_M} m of driving, "
            f"with at most {MAX_ROW_INTERVAL_S} s between rows"
        )
    if omitted_count := len(recording) - sum(map(len, segments)):
        console.log(f"{omitted_count:,} rows are in segments under {MIN_SEGMENT_M} m, and are not scored.")
    _check_frame_spacing(segments)

    errors_m = [_check_side_cameras(segment, estimator) for segment in segments]
    is_road = [error_m <= MAX_SIDE_CAMERA_ERROR_M for error_m in errors_m]
    if not all(is_road):
        _log_fallback(errors_m)
        _check_steering_rate([segment for segment, passes in zip(segments, is_road, strict=True) if not passes])
    parts = [
        _build_segment(segment, index, estimator if is_road[index] else None)
        for index, segment in enumerate(console.create_progress_bar("Finding the road", "segment", segments))
    ]
    return Route(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Route)))


def _build_segment(segment: Recording, segment_id: int, estimator: keras.Model | None) -> Route:
    rows, distance_m = _select_frames(segment)
    if estimator is None:
        turns_rad = segment.curvatures_per_m[1] * _measure_steps_m(segment)
        step_m = np.gradient(distance_m)
        curvature_per_m = np.gradient((np.cumsum(turns_rad) - turns_rad)[rows]) / step_m
        offset_m, heading_rad = segment.off_center_m[rows], np.zeros(len(rows))
    else:
        poses = road_pose.estimate_poses(estimator, segment.frame_paths[rows, 0])
        offset_m, heading_rad, curvature_per_m = _convert_to_rear_axle(poses, distance_m)
        # A driver on the inside of a curve passes more of the center line than they drive.
        step_m = np.gradient(distance_m) * np.cos(heading_rad) / np.maximum(1 - curvature_per_m * offset_m, 0.5)
    return Route(
        frame_paths=segment.frame_paths[rows],
        segment_ids=np.full(len(rows), segment_id),
        step_m=step_m,
        curvature_per_m=curvature_per_m,
        driver_offset_m=offset_m,
        driver_heading_rad=heading_rad,
        path_offset_m=offset_m - segment.off_center_m[rows],
        is_road=np.full(len(rows), estimator is not None),
    )


def _convert_to_rear_axle(poses: np.ndarray, distance_m: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rear axle's smoothed offset, its heading and the road's curvature there, from road poses (n, 3)."""
    from scipy.ndimage import gaussian_filter1d

    offset_m, heading_rad, curvature_per_m = poses.T
    offset_m = offset_m - MIDPOINT_AHEAD_M * np.sin(heading_rad) - curvature_per_m * MIDPOINT_AHEAD_M**2 / 2
    return (
        gaussian_filter1d(offset_m, OFFSET_SMOOTHING_M / np.diff(distance_m).mean()),
        heading_rad + curvature_per_m * MIDPOINT_AHEAD_M,
        np.interp(distance_m, distance_m + MIDPOINT_AHEAD_M, curvature_per_m),
    )


def _measure_steps_m(segment: Recording) -> np.ndarray:
    return segment.step_lengths_m * (segment.speed_mph > STANDSTILL_MPH)


def _select_frames(segment: Recording) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each FRAME_SPACING_M of driving, and the distance driven before each of those rows."""
    steps_m = _measure_steps_m(segment)
    distance_m = np.append(0, np.cumsum(steps_m[:-1]))
    _, rows = np.unique(distance_m // FRAME_SPACING_M, return_index=True)
    return rows, distance_m[rows]


def _check_side_cameras(segment: Recording, estimator: keras.Model) -> float:
    """Return the estimator's side-camera error in meters, on rows that are spread evenly along `segment`."""
    rows, _ = _select_frames(segment)
    sampled_rows = rows[:: len(rows) // MAX_CHECKED_ROWS + 1]
    return road_pose.measure_side_camera_error(estimator, segment.frame_paths[sampled_rows])


def _log_fallback(errors_m: list[float]) -> None:
    failed_errors_m = [error_m for error_m in errors_m if MAX_SIDE_CAMERA_ERROR_M < error_m < np.inf]
    causes = []
    if unchecked_count := errors_m.count(np.inf):
        causes.append(f"{unchecked_count} without both side cameras")
    if failed_errors_m:
        causes.append(
            f"{len(failed_errors_m)} in which the road estimator mismeasures the distance between the side cameras "
            f"by {np.median(failed_errors_m):.2f} m (the limit is {MAX_SIDE_CAMERA_ERROR_M} m)"
        )
    console.log(f"Of {len(errors_m)} segments, these use the driver's path as the road's center: {'; '.join(causes)}.")


def _measure_row_rate_hz(segments: list[Recording]) -> float:
    return float(1 / np.median(np.concatenate([np.diff(segment.time_s) for segment in segments])))


def _check_frame_spacing(segments: list[Recording]) -> None:
    steps_m = np.concatenate([_measure_steps_m(segment) for segment in segments])
    if (spacing_m := np.average(steps_m, weights=steps_m)) > MAX_FRAME_SPACING_M:
        raise UnscorableRecordingError(
            f"cannot replay the recording: at {_measure_row_rate_hz(segments):.1f} rows per second, its frames are "
            f"{spacing_m:.1f} m apart, expected at most {MAX_FRAME_SPACING_M} m. Use the log with all of its rows, "
            "or record at a lower speed"
        )


def _check_steering_rate(segments: list[Recording]) -> None:
    if (rate_hz := _measure_row_rate_hz(segments)) < MIN_STEERING_RATE_HZ:
        raise UnscorableRecordingError(
            f"cannot replay the driver's path: the log has {rate_hz:.1f} rows per second, expected at least "
            f"{MIN_STEERING_RATE_HZ}. Use the log with all of its rows"
        )
