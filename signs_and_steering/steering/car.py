"""The simulator's vehicle and camera models, shared by the labels, replay and the built-in tracks.

The geometry is from udacity/self-driving-car-sim (7aeb57cf). report.md describes how lag and grip were measured.
Right is positive for steering, curvature, offsets and headings. A pose is that of the rear axle.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

WHEELBASE_M = 2.87
WIDTH_M = 2.0
MAX_WHEEL_ANGLE_RAD = np.radians(25)  # At a steering of 1.
MAX_SPEED_MPH = 30.0
MAX_ACCELERATION_MS2 = 5.7
MS_PER_MPH = 0.44704
STEERING_LAG_S = 0.13  # The time constant with which curvature follows steering.
GRIP_MS2 = 16.0  # The maximum lateral acceleration.
MIN_BRAKING_MPH = 5  # Below this, a negative throttle reverses the car.

FRAME_WIDTH, FRAME_HEIGHT = 320, 160
FRAME_SHAPE = (FRAME_HEIGHT, FRAME_WIDTH, 3)
CAMERAS = ("center", "left", "right")  # In the order of a driving log's columns.
CAMERA_OFFSETS_M = np.array([0.0, -0.806, 0.825])
CAMERA_AHEAD_M = 2.6
# The camera is pitched down by 9.5 degrees on a car that rests nose-up: by 1.88 while it records, and by 0.25 while a
# model drives it, since the simulator's two modes use different cars. Names without DRIVING refer to the former.
CAMERA_HEIGHT_M, CAMERA_PITCH_RAD = 1.21, np.radians(9.5 - 1.88)
DRIVING_CAMERA_HEIGHT_M, DRIVING_CAMERA_PITCH_RAD = 1.265, np.radians(9.5 - 0.25)
CAMERA_YAW_RAD, CAMERA_ROLL_RAD = np.radians([0.72, 1.2])  # The mounting error of all three cameras.
FOCAL_PX = FRAME_HEIGHT / 2 / np.tan(np.radians(60) / 2)
HORIZON_ROW = (FRAME_HEIGHT - 1) / 2 - FOCAL_PX * np.tan(CAMERA_PITCH_RAD)
HOOD_ROW = 135  # The hood reveals which camera took a frame, so models crop it out.


def make_rotation_matrix(from_axis: int, to_axis: int, angle_rad: float) -> np.ndarray:
    """Return the 3x3 matrix that rotates `from_axis` toward `to_axis`."""
    matrix = np.eye(3)
    matrix[from_axis, from_axis] = matrix[to_axis, to_axis] = np.cos(angle_rad)
    matrix[to_axis, from_axis], matrix[from_axis, to_axis] = np.sin(angle_rad), -np.sin(angle_rad)
    return matrix


# Homographies between three coordinate systems:
#   ray: a direction from the camera, as (right, down, ahead)
#   pixel: (x, y, 1) in a rectified frame, without mounting error. PIXEL_TO_FRAME maps it to the real frame.
#   ground: (meters right, meters ahead, 1) from the rear axle
RIGHT, DOWN, AHEAD = range(3)
_INTRINSICS = np.array([[FOCAL_PX, 0, (FRAME_WIDTH - 1) / 2], [0, FOCAL_PX, (FRAME_HEIGHT - 1) / 2], [0, 0, 1]])
_PITCH = make_rotation_matrix(DOWN, AHEAD, CAMERA_PITCH_RAD)
_ROLL = make_rotation_matrix(RIGHT, DOWN, CAMERA_ROLL_RAD)
_YAW = make_rotation_matrix(RIGHT, AHEAD, CAMERA_YAW_RAD)
RAY_TO_PIXEL = _INTRINSICS @ _PITCH
PIXEL_TO_RAY = np.linalg.inv(RAY_TO_PIXEL)
PIXEL_TO_FRAME = _INTRINSICS @ _ROLL @ _PITCH @ _YAW @ PIXEL_TO_RAY
GROUND_TO_PIXEL = RAY_TO_PIXEL @ np.array([[1, 0, 0], [0, 0, CAMERA_HEIGHT_M], [0, 1, -CAMERA_AHEAD_M]])
PIXEL_TO_GROUND = np.linalg.inv(GROUND_TO_PIXEL)
FRAME_TO_RAY = PIXEL_TO_RAY @ np.linalg.inv(PIXEL_TO_FRAME)
# From the driving camera's frame to the recording camera's ray that meets the ground at the same point.
DRIVING_FRAME_TO_RAY = np.diag([1, CAMERA_HEIGHT_M / DRIVING_CAMERA_HEIGHT_M, 1]) @ np.linalg.inv(
    _INTRINSICS @ _ROLL @ make_rotation_matrix(DOWN, AHEAD, DRIVING_CAMERA_PITCH_RAD) @ _YAW
)
PIXEL_TO_DRIVING_FRAME = np.linalg.inv(RAY_TO_PIXEL @ DRIVING_FRAME_TO_RAY)


def compute_curvature(steering: ArrayLike) -> np.ndarray:
    """Return the steady-state curvature in radians per meter, by the bicycle model."""
    return np.tan(np.multiply(steering, MAX_WHEEL_ANGLE_RAD)) / WHEELBASE_M


def advance_curvature(
    curvature_per_m: ArrayLike, steering: ArrayLike, speed_ms: ArrayLike, duration_s: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `steering` for `duration_s`, with lag and limited grip. Return the final and the mean curvature."""
    max_per_m = GRIP_MS2 / np.maximum(np.square(speed_ms), 1)
    target_per_m = np.clip(compute_curvature(steering), -max_per_m, max_per_m)
    decay = np.maximum(duration_s, 1e-9) / STEERING_LAG_S
    error_per_m = curvature_per_m - target_per_m
    return target_per_m + error_per_m * np.exp(-decay), target_per_m - error_per_m * np.expm1(-decay) / decay


def compute_pursuit_steering(right_m: float, ahead_m: float, heading_rad: float) -> float:
    """Pure pursuit: return the steering whose arc takes a car with `heading_rad` through the given point."""
    lateral_m = right_m * math.cos(heading_rad) - ahead_m * math.sin(heading_rad)
    curvature_per_m = 2 * lateral_m / (right_m**2 + ahead_m**2)
    return min(max(float(math.atan(curvature_per_m * WHEELBASE_M) / MAX_WHEEL_ANGLE_RAD), -1), 1)


def make_pose_matrix(right_m: float, ahead_m: float, heading_rad: float) -> np.ndarray:
    """Return the 3x3 matrix from the ground coordinates of a car at this pose to those in which the pose is given."""
    cos, sin = np.cos(heading_rad), np.sin(heading_rad)
    return np.array([[cos, sin, right_m], [-sin, cos, ahead_m], [0, 0, 1]])
