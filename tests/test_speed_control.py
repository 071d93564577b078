"""The speed controller, in closed loop with the simulator's longitudinal dynamics."""

import itertools
from collections import deque

import numpy as np
import pytest

from signs_and_steering.simulation.vehicle import STEP_S, Drivetrain
from signs_and_steering.steering import car
from signs_and_steering.steering.speed_control import SpeedController

FRAME_RATES = (10, 20, 60, 200)


class ControlLoop:
    """A controller and a drivetrain, connected with a frame rate and a latency. Each frame is sent `repeats` times."""

    def __init__(self, target_mph, fps, latency_frames, initial_mph=0, repeats=1):
        self.controller, self.drivetrain = SpeedController(target_mph), Drivetrain(initial_mph)
        self.fps, self.repeats, self.pending = fps, repeats, deque([0] * latency_frames)
        self.step_count = self.frame_count = self.throttle = self.max_throttle = self.latched_step_count = 0

    def run_steps(self, grades):
        """Take one physics step for each of `grades`, and return the signed speeds in mph."""
        speeds_mph = []
        for grade in grades:
            while self.frame_count <= self.step_count * STEP_S * self.fps:
                replies = [self.controller.compute_throttle(self.drivetrain.speed_mph) for _ in range(self.repeats)]
                self.pending.append(replies[-1])
                self.throttle, self.frame_count = self.pending.popleft(), self.frame_count + 1
            self.drivetrain.step(self.throttle, grade)
            self.step_count += 1
            self.max_throttle = max(self.max_throttle, self.throttle)
            self.latched_step_count += self.throttle >= 0 and self.drivetrain.brake > 1e-4
            speeds_mph.append(self.drivetrain.speed_ms / car.MS_PER_MPH)
        return np.array(speeds_mph)

    def run_on_grade(self, grade, duration_s):
        return self.run_steps([grade] * round(duration_s / STEP_S))


def assert_recovery(loop, grade, target_mph):
    """Assert that the car moves forward within 20 s, and then stays near `target_mph`."""
    speeds_mph = loop.run_on_grade(grade, 30)[1000:]
    assert speeds_mph.min() > max(target_mph - 4, 0)
    assert speeds_mph.max() < max(target_mph, 2) + 3


@pytest.mark.parametrize("target_mph", [6, 9, 25])
@pytest.mark.parametrize("latency_frames", [1, 3])
@pytest.mark.parametrize("fps", [10, 30, 200])
def test_controller_holds_speed_on_grades(fps, latency_frames, target_mph):
    for grades in ([-0.21, 0.21, -0.21], [0.21, -0.21, 0]):
        loop = ControlLoop(target_mph, fps, latency_frames)
        for previous_grade, grade in itertools.pairwise([grades[0], *grades]):
            max_change = 0.004 * np.arange(1, 1001)  # A crest takes two seconds.
            speeds_mph = loop.run_steps(previous_grade + np.clip(grade - previous_grade, -max_change, max_change))
            assert speeds_mph.min() > -2  # The car rolls back until the first command takes effect.
            assert speeds_mph.max() < target_mph + 3
            assert speeds_mph[500:].min() > target_mph - 3
        assert loop.latched_step_count == 0


@pytest.mark.parametrize("target_mph", [0, 1, 3, 6, 9, 20, 30])
@pytest.mark.parametrize("fps", FRAME_RATES)
def test_controller_recovers_from_rollback(fps, target_mph):
    rng = np.random.default_rng([fps, target_mph])
    for latency_frames, backward_mph in [(3, 0), (1, rng.uniform(0, 8)), (2, rng.uniform(8, 30)), (3, 30)]:
        loop = ControlLoop(target_mph, fps, latency_frames, initial_mph=-backward_mph)
        assert_recovery(loop, 0.3, target_mph)
        assert loop.latched_step_count == 0


@pytest.mark.parametrize("brake", [0, 0.01, 1])
@pytest.mark.parametrize("fps", FRAME_RATES)
def test_controller_recovers_after_interruption(fps, brake):
    """While the controller gets no frames, the car can change its direction and latch its brake."""
    rng = np.random.default_rng(fps)
    for target_mph in (0, 9, 30):
        loop = ControlLoop(target_mph, fps, rng.integers(1, 4))
        loop.run_on_grade(rng.uniform(-0.3, 0.3), 10)
        loop.drivetrain = Drivetrain(0 if brake == 1 else -rng.uniform(0, 30))
        loop.drivetrain.brake = brake
        assert_recovery(loop, 0.3, target_mph)


@pytest.mark.parametrize("grade", [-0.3, -0.1])
@pytest.mark.parametrize(("fps", "repeats"), [*((fps, 1) for fps in FRAME_RATES), (10, 3), (60, 3)])
def test_controller_brakes_downhill_without_latching(fps, repeats, grade):
    for target_mph, latency_frames in itertools.product([0, 6, 9, 25], [1, 3]):
        loop = ControlLoop(target_mph, fps, latency_frames, initial_mph=30, repeats=repeats)
        speeds_mph = loop.run_on_grade(grade, 20)
        assert speeds_mph.min() > 3
        assert speeds_mph[600:].max() < max(target_mph, 6.5) + 2.5
        assert loop.latched_step_count == 0
        assert loop.max_throttle < 0.5  # A false rollback would apply full throttle.


def test_controller_brakes_downhill_despite_long_latency():
    """A brake that takes 1.2 s to act looks like a rollback at first."""
    loop = ControlLoop(9, fps=25, latency_frames=30, initial_mph=25)
    speeds_mph = loop.run_on_grade(-0.2, 60)[1500:]
    assert speeds_mph.min() > 0
    assert speeds_mph.mean() < 14


def test_controller_has_no_windup_at_standstill():
    controller = SpeedController(9)
    for _ in range(10_000):
        controller.compute_throttle(0)
    assert [controller.compute_throttle(9) for _ in range(2)] == [0, 0]


def test_controller_limits_cornering_speed():
    drivetrain, controller = Drivetrain(30), SpeedController(30)
    for _ in range(500):
        drivetrain.step(controller.compute_throttle(drivetrain.speed_mph, steering=-0.6), grade=0)
    assert 4 < drivetrain.speed_ms**2 * car.compute_curvature(0.6) < car.GRIP_MS2
