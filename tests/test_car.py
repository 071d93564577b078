"""The vehicle and camera models."""

import numpy as np
import pytest
from conftest import make_recording
from scipy.spatial.transform import Rotation

from signs_and_steering.simulation.track import Track
from signs_and_steering.simulation.vehicle import STEP_S, Drivetrain, Vehicle
from signs_and_steering.steering import car
from signs_and_steering.steering.speed_control import SpeedController


def apply_throttle(drivetrain, throttle, duration_s, grade=0):
    """Hold `throttle` for `duration_s`, and return the final signed speed in m/s."""
    for _ in range(round(duration_s / STEP_S)):
        drivetrain.step(throttle, grade)
    return drivetrain.speed_ms


@pytest.mark.parametrize(
    ("pixel_to_frame", "height_m", "nose_up_deg"),
    [(car.PIXEL_TO_FRAME, 1.21, 1.88), (car.PIXEL_TO_DRIVING_FRAME, 1.265, 0.25)],
    ids=["recording", "driving"],
)
def test_camera_mount_matches_unity_quaternion(pixel_to_frame, height_m, nose_up_deg):
    unity_rotation = Rotation.from_quat([0.08286792, 0.00542134, 0.009921725, 0.99649644]).as_matrix()
    body_rotation = Rotation.from_euler("x", -nose_up_deg, degrees=True).as_matrix()
    for right_m, ahead_m in ((0, 100), (3, 7), (-9, 14)):
        camera_ray = (body_rotation @ unity_rotation).T @ [right_m, -height_m, ahead_m - 2.6] * [1, -1, 1]
        pixel = pixel_to_frame @ car.GROUND_TO_PIXEL @ [right_m, ahead_m, 1]
        expected = car.FOCAL_PX * camera_ray[:2] / camera_ray[2] + (159.5, 79.5)
        assert pixel[:2] / pixel[2] == pytest.approx(expected, abs=0.1)


def test_advance_curvature_lags_steering():
    final_per_m, mean_per_m = car.advance_curvature(0, 0.2, 5, 0.13)
    expected = car.compute_curvature(0.2) * np.array([1 - 1 / np.e, 1 / np.e])
    assert (final_per_m, mean_per_m) == pytest.approx(expected)


def test_advance_curvature_limits_lateral_acceleration():
    assert car.advance_curvature(0, -1, 13, 5)[0] * 13**2 == pytest.approx(-16)
    assert car.advance_curvature(0, 0.45, 13, 5)[0] == pytest.approx(car.compute_curvature(0.45))  # 11.7 m/s².


@pytest.mark.parametrize("key_threshold", [0, 0.22], ids=["mouse", "keyboard"])
def test_recording_curvature_integrates_to_full_turn(key_threshold):
    track = Track(4)
    vehicle, controller, rows = Vehicle(track, 26), SpeedController(26), []
    while vehicle.progress_m < track.length_m:
        steering = vehicle.compute_expert_steering(lookahead_m=8)
        vehicle.steering = np.sign(steering) * (abs(steering) > key_threshold) if key_threshold else steering
        vehicle.throttle = controller.compute_throttle(vehicle.speed_mph)
        rows.append((vehicle.steering, vehicle.speed_mph, vehicle.time_s))
        for _ in range(4):
            vehicle.step()
    recording = make_recording(*np.transpose(rows))
    assert abs(np.degrees(recording.curvatures_per_m[1] @ recording.step_lengths_m)) == pytest.approx(360, abs=10)


def test_drivetrain_brakes_above_5_mph():
    assert apply_throttle(Drivetrain(20), -0.01, 1) == pytest.approx(20 * car.MS_PER_MPH - 2.15 - 0.75, abs=0.1)


def test_drivetrain_reverses_below_5_mph():
    assert apply_throttle(Drivetrain(4), -1, 3) < -2


def test_drivetrain_latches_brake_until_negative_throttle():
    drivetrain = Drivetrain(5.1)
    apply_throttle(drivetrain, -1, 0.02)
    assert apply_throttle(drivetrain, 1, 3) == 0
    apply_throttle(drivetrain, -0.1, 0.02)
    assert apply_throttle(drivetrain, 1, 1) > 4


def test_drivetrain_coasts_downhill_like_jungle_log():
    assert apply_throttle(Drivetrain(5), 0, 3.4, grade=-0.21) / car.MS_PER_MPH == pytest.approx(16, abs=1.5)


@pytest.mark.parametrize("initial_progress_m", [0, 300, 600])
def test_vehicle_conserves_energy_on_track_grades(initial_progress_m):
    track = Track(1)
    vehicle = Vehicle(track, 15)
    vehicle.progress_m = initial_progress_m
    vehicle.reset_to_center_line()
    initial_speed_ms, drag_loss = vehicle.drivetrain.speed_ms, 0  # Energies are per kilogram.
    for _ in range(150):
        vehicle.steering = vehicle.compute_expert_steering(lookahead_m=6)
        vehicle.step()
        drag_loss += 0.1 * vehicle.drivetrain.speed_ms**2 * STEP_S
    distances_m = np.linspace(initial_progress_m, vehicle.progress_m)
    ascent_m = np.trapezoid(np.sin(np.arctan([track.get_grade(distance_m) for distance_m in distances_m])), distances_m)
    kinetic_loss = (initial_speed_ms**2 - vehicle.drivetrain.speed_ms**2) / 2
    assert abs(ascent_m) > 0.2
    assert kinetic_loss - drag_loss == pytest.approx(9.81 * ascent_m, rel=0.05)


def test_track_elevation_returns_to_start():
    track = Track(1)
    grades = np.array([track.get_grade(distance_m) for distance_m in np.arange(0, track.length_m)])
    elevations_m = np.cumsum(grades)
    assert abs(elevations_m[-1]) < 0.01 < 2 < np.ptp(elevations_m)
    assert 0.03 < grades.max() <= 0.3
