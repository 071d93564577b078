"""Hold a target speed on grades of up to 30%.

The simulator's throttle is also its brake and its reverse gear, and the speed that it reports has no sign.
Time is counted in frames, so that the result is the same in simulated time.
"""

import argparse
import math
from dataclasses import dataclass, field

from signs_and_steering import cli
from signs_and_steering.steering import car

DEFAULT_SPEED_MPH = 9
PROPORTIONAL_GAIN_PER_MPH = 0.12  # A higher gain overshoots at ten frames per second.
INTEGRAL_GAIN_PER_FRAME = 0.002
LATENCY_FRAMES, MAX_PREDICTED_INCREASE_MPH = 3, 4
MIN_START_THROTTLE = 0.6  # At a standstill, for any target speed. A 30% grade needs 0.5.
# A brake of 0.04 locks the wheels, and a brake that is applied as the speed falls below 5 mph stays applied.
BRAKE_GAIN_PER_MPH, MAX_BRAKE = 0.01, 0.015
BRAKE_THRESHOLD_MPH, TOLERANCE_MPH = car.MIN_BRAKING_MPH + 1.5, 0.5
# Any negative throttle releases a latched brake. The period is prime, since the physics can skip every nth command.
RELEASE_THROTTLE, RELEASE_PERIOD_FRAMES = -1e-5, 23
# The speed cap hides any excess over a target of 30 mph, so the car brakes just below the cap.
FULL_BRAKE_MPH = car.MAX_SPEED_MPH - 0.1
# The direction is ambiguous near 0 mph. So a recovery ends at this speed, which is then the minimum target.
CRAWL_MPH = 2
MIN_SLOWDOWN_MPH, RESPONSE_TIMEOUT_FRAMES = 0.15, 14
REPEATED_FRAME_WEIGHT = 0.25  # At 200 frames per second, four frames report each physics step.
MAX_CORNERING_MS2 = 5.6  # Far below the grip: a curve is detected only from the steering, and commands are late.


def add_speed_argument(parser: argparse.ArgumentParser, min_mph: float = 0) -> None:
    speed_type = cli.make_range_type(min_mph, car.MAX_SPEED_MPH, float)
    parser.add_argument("--speed", type=speed_type, default=DEFAULT_SPEED_MPH, help="mph; default: %(default)s")


@dataclass
class RollbackDetector:
    """Infers the direction of travel from the speed's response to the commands.

    MAX_BRAKE slows any car that moves forward, and full throttle slows any car that moves backward.
    So if either of them has no effect before a timeout, the car moves in the other direction.
    """

    is_rolling_back: bool = False
    timeout_frames: float = RESPONSE_TIMEOUT_FRAMES
    elapsed_frames: float = 0
    peak_mph: float = 0

    def update_direction(self, speed_mph: float, change_mph: float, is_fully_braking: bool) -> None:
        self.peak_mph = max(self.peak_mph, speed_mph)
        self.elapsed_frames += 1 if change_mph else REPEATED_FRAME_WEIGHT
        if self.is_rolling_back and speed_mph < max(CRAWL_MPH, -LATENCY_FRAMES * change_mph):
            self.is_rolling_back = False
        elif speed_mph < self.peak_mph - MIN_SLOWDOWN_MPH or not (is_fully_braking or self.is_rolling_back):
            self.elapsed_frames, self.peak_mph = 0, speed_mph
        elif self.elapsed_frames >= self.timeout_frames:
            if self.is_rolling_back:  # A false positive: commands take longer than the timeout to have an effect.
                self.timeout_frames *= 2
            self.is_rolling_back, self.elapsed_frames = not self.is_rolling_back, 0


@dataclass
class SpeedController:
    """PI control of the throttle, with light braking and recovery from a rollback."""

    target_mph: float
    integral: float = 0
    previous_mph: float | None = None
    throttle: float = 0  # The last command.
    frames_since_brake: float = math.inf
    slow_frame_count: int = 0  # Consecutive frames below 5 mph.
    rollback: RollbackDetector = field(default_factory=RollbackDetector)

    def compute_throttle(self, speed_mph: float, steering: float = 0) -> float:
        """Advance by one frame, and return a throttle from -1 to 1. A negative value brakes."""
        change_mph = 0 if self.previous_mph is None else speed_mph - self.previous_mph
        self.previous_mph = speed_mph
        self.rollback.update_direction(speed_mph, change_mph, is_fully_braking=self.throttle == -MAX_BRAKE)
        if self.rollback.is_rolling_back:
            self.target_mph, self.integral, self.throttle = max(self.target_mph, CRAWL_MPH), MIN_START_THROTTLE, 1
            return self.throttle
        throttle = self._compute_forward_throttle(speed_mph, change_mph, steering)
        self.frames_since_brake = 0 if throttle < 0 else self.frames_since_brake + 1
        self.slow_frame_count = self.slow_frame_count + 1 if speed_mph < car.MIN_BRAKING_MPH else 0
        self.throttle = min(throttle, RELEASE_THROTTLE) if self._needs_release(speed_mph, change_mph) else throttle
        return self.throttle

    def _compute_forward_throttle(self, speed_mph: float, change_mph: float, steering: float) -> float:
        target_mph = min(self.target_mph, FULL_BRAKE_MPH - TOLERANCE_MPH)
        error_mph = min(target_mph, compute_cornering_speed_mph(steering)) - speed_mph
        # An accelerating car keeps accelerating until this command takes effect.
        increase_mph = min(max(LATENCY_FRAMES * change_mph, 0), MAX_PREDICTED_INCREASE_MPH)
        gain = max(PROPORTIONAL_GAIN_PER_MPH, (MIN_START_THROTTLE - self.integral) / max(target_mph, 1))
        throttle = gain * (error_mph - increase_mph) + self.integral
        if throttle < 1:  # Anti-windup.
            self.integral = min(max(self.integral + INTEGRAL_GAIN_PER_FRAME * error_mph, 0), 1)
        if speed_mph > BRAKE_THRESHOLD_MPH and error_mph < -TOLERANCE_MPH:
            self.integral *= 0.8  # The climb that accumulated the integral has ended.
            return -MAX_BRAKE if speed_mph > FULL_BRAKE_MPH else -min(BRAKE_GAIN_PER_MPH * -error_mph, MAX_BRAKE)
        return min(max(throttle, 0), 1)

    def _needs_release(self, speed_mph: float, change_mph: float) -> bool:
        """Return True if the brake may latch, or may have latched, unless this command is negative."""
        # The simulator repeats a frame up to three times, and applies only the last reply.
        ends_braking = self.frames_since_brake <= (1 if change_mph else LATENCY_FRAMES)
        if ends_braking and speed_mph < 2 * BRAKE_THRESHOLD_MPH:
            return True  # The speed can fall below 5 mph before this command takes effect.
        return self.slow_frame_count % RELEASE_PERIOD_FRAMES == RELEASE_PERIOD_FRAMES - 1


def compute_cornering_speed_mph(steering: float) -> float:
    """Return the speed at which `steering` causes a lateral acceleration of MAX_CORNERING_MS2."""
    return math.sqrt(MAX_CORNERING_MS2 / max(abs(float(car.compute_curvature(steering))), 1e-6)) / car.MS_PER_MPH
