"""Closed-loop replay of a route (after Bojarski et al. 2016, arXiv 1604.07316, section 6).

A policy steers virtual cars along the route's reference line, and gets each frame warped to the car's pose. One car is
reset when it leaves the road, which is a departure. Two more are reset when they are 1 m and 2 m from the driver's
path, which is an intervention.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from signs_and_steering import backend, console
from signs_and_steering.console import UserError
from signs_and_steering.steering import car
from signs_and_steering.steering.models import SteerFunction, predict_steering
from signs_and_steering.steering.route import Route
from signs_and_steering.steering.speed_control import compute_cornering_speed_mph
from signs_and_steering.steering.view_synthesis import CropRegion, StereoFrame, ViewSynthesizer

ROAD_CAR, PATH_CAR_1M, PATH_CAR_2M = range(CAR_COUNT := 3)
INTERVENTION_THRESHOLDS_M = np.array([[1], [2]])  # The first is NVIDIA's.
ROAD_HALF_WIDTH_M = 4.7  # On the simulator's lake and jungle tracks.
LATENCY_S = 0.075  # At 20 frames per second, a command takes effect one frame late, and is then held for one frame.
MAX_SPEED_CHANGE_MS2 = 3.0  # About the speed controller's maximum braking.
MAX_PARALLEL_SEGMENTS = 32
FULL_FRAME_SYNTHESIZER = ViewSynthesizer(CropRegion())


@dataclass(frozen=True)
class Trajectory:
    """Each array has shape (CAR_COUNT, rows)."""

    route: Route
    speed_mph: float
    offset_m: np.ndarray  # At each frame: ROAD_CAR's from the reference, and the others' from the driver's path.
    is_reset: np.ndarray  # Whether that frame had a departure or an intervention.


class VirtualCars:
    """One policy's cars. Each state array has shape (CAR_COUNT, segments), and is relative to the reference.

    The rows are further apart than the frames of a real drive. So that this adds no delay, a frame's command applies
    over one step that is centered LATENCY_S after the frame. The state is that of the start of this step, from which
    the pose at the frame is extrapolated.
    """

    def __init__(self, route: Route, speed_mph: float) -> None:
        self.route, self.target_mph = route, speed_mph
        shape = CAR_COUNT, route.segment_ids[-1] + 1
        self.offset_m, self.heading_rad, self.curvature_per_m = np.zeros((3, *shape))
        self.speed_ms = np.full(shape, speed_mph * car.MS_PER_MPH)
        self.needs_reset = np.ones(shape, bool)
        row_shape = CAR_COUNT, len(route)
        self.trajectory = Trajectory(route, speed_mph, np.zeros(row_shape), np.zeros(row_shape, bool))

        latency_m, centers_m = LATENCY_S * speed_mph * car.MS_PER_MPH, np.cumsum(route.step_m) - route.step_m / 2
        self.step_to_frame_m = route.step_m / 2 - latency_m
        self.step_curvature_per_m = np.interp(centers_m + latency_m, centers_m, route.curvature_per_m)
        is_path_car = np.arange(CAR_COUNT)[:, None] != ROAD_CAR
        self.target_offset_m = is_path_car * route.path_offset_m
        self.target_heading_rad = is_path_car * route.driver_heading_rad

    def observe_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Record the cars at the frames of `rows`, and return their offsets and headings relative to the driver's.

        Each of `rows` is in a different segment.
        """
        route, cars = self.route, np.s_[:, self.route.segment_ids[rows]]
        road_per_m, needs_reset = route.curvature_per_m[rows], self.needs_reset[cars]
        for state, reset_values in (
            (self.offset_m, self.target_offset_m[:, rows]),
            (self.heading_rad, self.target_heading_rad[:, rows]),
            (self.curvature_per_m, road_per_m),
        ):
            state[cars] = np.where(needs_reset, reset_values, state[cars])
        offset_m, heading_rad = advance_pose(
            self.offset_m[cars],
            self.heading_rad[cars],
            self.curvature_per_m[cars],
            road_per_m,
            self.step_to_frame_m[rows],
        )

        self.trajectory.offset_m[:, rows] = error_m = offset_m - self.target_offset_m[:, rows]
        is_departure = is_off_road(offset_m[ROAD_CAR], heading_rad[ROAD_CAR], road_per_m)
        is_intervention = np.abs(error_m[PATH_CAR_1M:]) > INTERVENTION_THRESHOLDS_M
        self.trajectory.is_reset[:, rows] = self.needs_reset[cars] = np.vstack([is_departure, is_intervention])
        # A view moves along the driver's lateral axis, which also moves it along the curve if the driver is angled.
        lateral_m, driver_heading_rad = offset_m - route.driver_offset_m[rows], route.driver_heading_rad[rows]
        road_turn_rad = -road_per_m * lateral_m * np.tan(driver_heading_rad)
        return lateral_m / np.cos(driver_heading_rad), heading_rad + road_turn_rad - driver_heading_rad

    def advance_rows(self, rows: np.ndarray, steering: np.ndarray) -> None:
        """Drive the steps of `rows` with `steering` (CAR_COUNT, rows), slowing for curves as drive.py does."""
        cars, step_m = np.s_[:, self.route.segment_ids[rows]], self.route.step_m[rows]
        speed_ms = self.speed_ms[cars]
        duration_s = step_m / speed_ms
        self.curvature_per_m[cars], mean_per_m = car.advance_curvature(
            self.curvature_per_m[cars], steering, speed_ms, duration_s
        )
        self.offset_m[cars], self.heading_rad[cars] = advance_pose(
            self.offset_m[cars], self.heading_rad[cars], mean_per_m, self.step_curvature_per_m[rows], step_m
        )
        target_ms = np.minimum(self.target_mph, np.vectorize(compute_cornering_speed_mph)(steering)) * car.MS_PER_MPH
        max_change_ms = MAX_SPEED_CHANGE_MS2 * duration_s
        self.speed_ms[cars] = np.clip(target_ms, speed_ms - max_change_ms, speed_ms + max_change_ms)


def advance_pose(
    offset_m: np.ndarray, heading_rad: np.ndarray, car_per_m: np.ndarray, road_per_m: np.ndarray, step_m: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and heading after `step_m` of the reference, given the car's and the reference's curvature."""
    # A car drives a shorter distance on the inside of a curve, and a longer one at an angle to the reference.
    driven_m = step_m * (1 - road_per_m * offset_m) / np.maximum(np.cos(heading_rad), 0.5)
    turn_rad = car_per_m * driven_m - road_per_m * step_m
    return offset_m + driven_m * np.sin(heading_rad + turn_rad / 2), heading_rad + turn_rad


def is_off_road(offset_m: np.ndarray, heading_rad: np.ndarray, road_per_m: np.ndarray) -> np.ndarray:
    """Return whether any wheel is beyond the road's edge, given the pose of the rear axle."""
    front_offset_m = offset_m + car.WHEELBASE_M * np.sin(heading_rad) - road_per_m * car.WHEELBASE_M**2 / 2
    return np.maximum(np.abs(offset_m), np.abs(front_offset_m)) + car.WIDTH_M / 2 > ROAD_HALF_WIDTH_M


def simulate_policy(
    steer: SteerFunction, route: Route, speed_mph: float, synthesizer: ViewSynthesizer = FULL_FRAME_SYNTHESIZER
) -> Trajectory:
    trajectories, errors = simulate_policies({"policy": steer}, route, speed_mph, synthesizer)
    if errors:
        raise UserError(errors["policy"])
    return trajectories["policy"]


def simulate_policies(
    policies: dict[str, SteerFunction],
    route: Route,
    speed_mph: float,
    synthesizer: ViewSynthesizer = FULL_FRAME_SYNTHESIZER,
) -> tuple[dict[str, Trajectory], dict[str, str]]:
    """Return the trajectories, and the error of each policy that failed. All share the decoding and stereo matching."""
    active, errors = {name: VirtualCars(route, speed_mph) for name in policies}, {}
    batches = (
        (rows, [synthesizer.load_stereo_frame(*paths) for paths in route.frame_paths[rows]])
        for rows in _batch_rows(route)
    )
    with console.create_progress_bar("Replaying", "row", total=len(route)) as bar:
        for rows, sources in backend.prefetch_items(batches):
            for name, cars in list(active.items()):
                views = _render_views(synthesizer, sources, *cars.observe_rows(rows))
                try:
                    cars.advance_rows(rows, predict_steering(policies[name], views).reshape(CAR_COUNT, -1))
                except UserError as error:
                    errors[name] = str(error)
                    del active[name]
            if not active:
                break
            bar.update(len(rows))
    return {name: cars.trajectory for name, cars in active.items()}, errors


def simulate_zero_steering(route: Route, speed_mph: float) -> Trajectory:
    """Simulate the baseline that never steers, which needs no frames."""
    cars = VirtualCars(route, speed_mph)
    for rows in _batch_rows(route):
        cars.observe_rows(rows)
        cars.advance_rows(rows, np.zeros((CAR_COUNT, len(rows))))
    return cars.trajectory


def _render_views(
    synthesizer: ViewSynthesizer, sources: list[StereoFrame], offsets_m: np.ndarray, headings_rad: np.ndarray
) -> np.ndarray:
    poses = zip(sources * CAR_COUNT, offsets_m.flat, headings_rad.flat, strict=True)
    return np.stack([synthesizer.synthesize_view(*pose) for pose in poses])


def _batch_rows(route: Route) -> Iterator[np.ndarray]:
    """Yield the next row of several segments at once."""
    segments = np.split(np.arange(len(route)), np.flatnonzero(np.diff(route.segment_ids)) + 1)
    for group in itertools.batched(segments, MAX_PARALLEL_SEGMENTS, strict=False):
        for step in range(max(map(len, group))):
            yield np.array([segment[step] for segment in group if step < len(segment)])
