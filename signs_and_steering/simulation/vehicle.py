"""The car on a built-in track, with the Unity simulator's steering, braking and reversing."""

import math

import numpy as np

from signs_and_steering.simulation.track import POINT_SPACING_M, Track
from signs_and_steering.steering import car

STEP_S = 0.02  # Unity's physics runs at 50 Hz.
DRAG_PER_S = 0.1
GRAVITY_MS2 = 9.81
BRAKING_MS2, REVERSING_MS2 = 215, 1.6  # At a throttle of -1, from the torques in CarController.cs.
MAX_BRAKING_MS2 = 8  # With locked wheels.


class Drivetrain:
    """The longitudinal dynamics. `speed_ms` is negative when the car moves backward."""

    def __init__(self, speed_mph: float = 0) -> None:
        self.speed_ms, self.brake = speed_mph * car.MS_PER_MPH, 0.0

    @property
    def speed_mph(self) -> float:
        """The unsigned speed, as the simulator reports it."""
        return abs(self.speed_ms) / car.MS_PER_MPH

    def step(self, throttle: float, grade: float) -> None:
        motor_ms2 = max(throttle, 0) * car.MAX_ACCELERATION_MS2
        if self.speed_ms > car.MIN_BRAKING_MPH * car.MS_PER_MPH:
            self.brake = max(-throttle, 0)
        elif throttle < 0:
            self.brake, motor_ms2 = 0, throttle * REVERSING_MS2
        # Otherwise the brake keeps its last value, as in Unity, so it can latch.
        gravity_ms2 = GRAVITY_MS2 * math.sin(math.atan(grade))
        speed_ms = self.speed_ms + (motor_ms2 - gravity_ms2 - DRAG_PER_S * self.speed_ms) * STEP_S
        braked_ms = abs(speed_ms) - min(self.brake * BRAKING_MS2, MAX_BRAKING_MS2) * STEP_S
        self.speed_ms = math.copysign(min(max(braked_ms, 0), car.MAX_SPEED_MPH * car.MS_PER_MPH), speed_ms)


class Vehicle:
    def __init__(self, track: Track, speed_mph: float = 0) -> None:
        self.track, self.drivetrain = track, Drivetrain(speed_mph)
        self.time_s = self.progress_m = self.steering = self.throttle = 0.0
        self.reset_to_center_line()

    @property
    def speed_mph(self) -> float:
        return self.drivetrain.speed_mph

    def reset_to_center_line(self) -> None:
        index = round(self.progress_m / POINT_SPACING_M) % len(self.track.points)
        self.position, self.heading_rad = self.track.points[index].copy(), float(self.track.headings_rad[index])
        self.offset_m = self.curvature_per_m = 0.0

    def step(self) -> None:
        """Advance by STEP_S with the current `steering` and `throttle`."""
        self.drivetrain.step(self.throttle, self.track.get_grade(self.progress_m))
        speed_ms = self.drivetrain.speed_ms
        curvatures_per_m = car.advance_curvature(self.curvature_per_m, self.steering, speed_ms, STEP_S)
        self.curvature_per_m, mean_per_m = map(float, curvatures_per_m)
        turn_rad = mean_per_m * speed_ms * STEP_S
        mean_heading_rad = self.heading_rad + turn_rad / 2
        self.position += speed_ms * STEP_S * np.array([math.sin(mean_heading_rad), math.cos(mean_heading_rad)])
        self.heading_rad += turn_rad
        self.time_s += STEP_S
        distance_m, self.offset_m = map(float, self.track.project_to_road(self.position))
        half_lap_m = self.track.length_m / 2
        self.progress_m += (distance_m - self.progress_m + half_lap_m) % self.track.length_m - half_lap_m

    def render_frame(self, camera: int = 0, is_recording: bool = False) -> np.ndarray:
        return self.track.render_frame(self.position, self.heading_rad, camera, is_recording)

    def compute_expert_steering(self, lookahead_m: float) -> float:
        """Return the pure pursuit steering toward the center line."""
        east_m, north_m = self.track.get_point(self.progress_m + lookahead_m) - self.position
        return car.compute_pursuit_steering(east_m, north_m, self.heading_rad)
