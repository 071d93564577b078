import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import run_script

import replay
from signs_and_steering import model_io
from signs_and_steering.console import UserError
from signs_and_steering.simulation.environment import record_laps
from signs_and_steering.simulation.track import Track
from signs_and_steering.steering import car, closed_loop, models, replay_report, road_pose
from signs_and_steering.steering.closed_loop import CAR_COUNT, PATH_CAR_2M, ROAD_CAR
from signs_and_steering.steering.recording import read_recording
from signs_and_steering.steering.route import Route, build_route


def steer_straight(frames):
    return np.zeros(len(frames))


def make_route(length_m, step_m=1.0, curvature_per_m=0.0, driver_offset_m=0.0):
    """Make a route of one segment, without frames."""
    zeros = np.zeros(round(length_m / step_m))
    offset_m = zeros + driver_offset_m
    return Route(
        zeros, zeros.astype(int), zeros + step_m, zeros + curvature_per_m, offset_m, zeros, offset_m, zeros == 0
    )


def simulate_pose_policy(route, speed_mph, compute_steering):
    """Drive with a function of the offsets and headings relative to the driver, instead of a function of frames."""
    cars = closed_loop.VirtualCars(route, speed_mph)
    for rows in np.arange(len(route))[:, None]:
        cars.advance_rows(rows, np.broadcast_to(compute_steering(*cars.observe_rows(rows)), (CAR_COUNT, 1)))
    return cars.trajectory


def score_recording(steer, recording, estimator):
    return replay_report.compute_metrics(closed_loop.simulate_policy(steer, build_route(recording, estimator), 20))


def remove_side_frames(recording):
    return replace(recording, frame_paths=np.where([True, False, False], recording.frame_paths, None))


@pytest.fixture(scope="module")
def estimator():
    return road_pose.load_estimator()


@pytest.fixture(scope="module")
def recording(recording_directory):
    return read_recording([recording_directory])


@pytest.fixture(scope="module")
def pretrained_steer():
    return models.load_steering_model("pretrained").model.predict_on_batch


def test_score_separates_pretrained_model_from_its_negation(recording_directory, pretrained_steer):
    metrics = replay.score("pretrained", recording_directory, speed_mph=20)
    assert metrics["departures"] == metrics["driver_path_km"] == 0 < metrics["never_steering_departures"]
    assert metrics["beats_never_steering"]
    negated = replay.score(lambda frames: -pretrained_steer(frames), recording_directory)
    assert "does not beat never steering" in replay_report.format_metrics(negated)


def test_baseline_equals_score_of_zero_steering(recording, estimator):
    metrics = score_recording(steer_straight, recording[:100], estimator)
    for name in ("departures", "takeovers_1m", "takeovers_2m", "charged_offset_m"):
        assert metrics[f"never_steering_{name}"] == metrics[name] > 0
    assert metrics["beats_never_steering"] is False
    assert metrics["autonomy"] == pytest.approx(max(0, 1 - 6 * metrics["takeovers_1m"] / metrics["seconds"]))


def test_straight_road_gives_no_verdict():
    metrics = replay_report.compute_metrics(closed_loop.simulate_zero_steering(make_route(300), 20))
    assert metrics["beats_never_steering"] is None
    assert "too straight" in replay_report.format_metrics(metrics)


def test_policy_on_center_line_has_no_departure_when_driver_is_at_the_edge():
    trajectory = simulate_pose_policy(
        make_route(300, driver_offset_m=3), 20, lambda offset_m, heading_rad: -0.1 * (offset_m + 3) - heading_rad
    )
    metrics = replay_report.compute_metrics(trajectory)
    assert metrics["departures"] == metrics["mean_road_offset_m"] == 0 < metrics["takeovers_2m"]


@pytest.mark.parametrize("step_m", [0.5, 1, 2])
@pytest.mark.parametrize("speed_mph", [9, 30])
def test_offset_follows_bicycle_model_after_latency_and_lag(step_m, speed_mph):
    trajectory = simulate_pose_policy(make_route(100, step_m), speed_mph, lambda *_: 0.01)
    row = trajectory.is_reset[PATH_CAR_2M].argmax()
    delay_m = (closed_loop.LATENCY_S + car.STEERING_LAG_S) * speed_mph * car.MS_PER_MPH
    expected_m = car.compute_curvature(0.01) * ((row + 0.5) * step_m - delay_m) ** 2 / 2
    assert trajectory.offset_m[PATH_CAR_2M, row] == pytest.approx(expected_m, rel=0.02)
    assert trajectory.offset_m[PATH_CAR_2M, row - 1] <= 2 < trajectory.offset_m[PATH_CAR_2M, row]
    assert abs(trajectory.offset_m[PATH_CAR_2M, row + 1]) < 0.01


def test_higher_speed_destabilizes_high_gain_policy():
    route = replace(make_route(300), curvature_per_m=0.01 * np.sin(np.arange(300) / 20))

    def count_departures(speed_mph):
        trajectory = simulate_pose_policy(
            route, speed_mph, lambda offset_m, heading_rad: -0.3 * offset_m - heading_rad / 2
        )
        return trajectory.is_reset[ROAD_CAR].sum()

    assert count_departures(5) == 0 < count_departures(30)


def test_view_lies_on_center_line_of_curve_when_driver_is_angled():
    radius_m, driver_offset_m, driver_heading_rad = 15, 2, 0.3
    route = make_route(1, curvature_per_m=1 / radius_m, driver_offset_m=driver_offset_m)
    cars = closed_loop.VirtualCars(replace(route, driver_heading_rad=np.array([driver_heading_rad])), 15)
    offset_m, heading_rad = (values[ROAD_CAR, 0] for values in cars.observe_rows(np.array([0])))
    pose_matrix = car.make_pose_matrix(driver_offset_m - radius_m, 0, driver_heading_rad)  # From the curve's center.
    right_m, ahead_m, _ = pose_matrix @ [offset_m, 0, 1]
    assert np.hypot(right_m, ahead_m) == pytest.approx(radius_m, abs=0.03)
    assert driver_heading_rad + heading_rad == pytest.approx(np.arctan2(ahead_m, -right_m), abs=0.005)


def test_advance_pose_keeps_offset_on_concentric_circle():
    assert closed_loop.advance_pose(2.0, 0.0, 1 / 8, 1 / 10, 1.0) == pytest.approx((2, 0))


@pytest.mark.parametrize(
    ("offset_m", "heading_deg", "expected"), [(3.6, 0, False), (-3.8, 0, True), (3.3, 10, True), (3.3, -10, False)]
)
def test_is_off_road_considers_every_wheel(offset_m, heading_deg, expected):
    assert closed_loop.is_off_road(offset_m, np.radians(heading_deg), 0) == expected


def test_route_does_not_depend_on_row_rate_driver_speed_or_logged_steering(recording, estimator):
    """Each frame is logged twice, by a driver at half the speed whose steering column is wrong."""
    doubled = recording[np.repeat(np.arange(len(recording)), 2)]
    slow = replace(
        doubled, speed_mph=doubled.speed_mph / 2, time_s=np.arange(len(doubled)) * 0.12, steering=-doubled.steering
    )
    # The routes are compared, since a count of zero steering's departures is chaotic: each reset moves the next.
    routes = [build_route(each, estimator) for each in (recording, slow)]
    expected_rad, actual_rad = (
        np.interp(range(300), np.cumsum(route.step_m), np.cumsum(route.curvature_per_m * route.step_m))
        for route in routes
    )
    assert np.ptp(expected_rad) > 2
    assert actual_rad == pytest.approx(expected_rad, abs=0.1)
    assert routes[1].step_m.sum() == pytest.approx(routes[0].step_m.sum(), rel=0.02)


@pytest.mark.parametrize(("stride", "expected_rate"), [(2, "4.2"), (3, "2.8"), (4, "2.1")])
def test_sparse_frames_raise_error_with_row_rate(recording, estimator, stride, expected_rate):
    with pytest.raises(UserError, match=f"at {expected_rate} rows per second, its frames are .* m apart"):
        build_route(recording[::stride], estimator)


def test_low_row_rate_is_rejected_only_for_driver_path(recording, estimator):
    slow = replace(recording, speed_mph=recording.speed_mph / 2, time_s=recording.time_s * 2)[:60]
    assert build_route(slow, estimator).is_road.all()
    with pytest.raises(UserError, match=r"driver's path: the log has 4\.2 rows per second"):
        build_route(remove_side_frames(slow), estimator)


def test_center_only_recording_uses_driver_path(recording, estimator, pretrained_steer, capsys):
    metrics = score_recording(pretrained_steer, remove_side_frames(recording[:120]), estimator)
    assert metrics["driver_path_km"] == metrics["km"]
    assert metrics["departures"] == 0 < metrics["never_steering_departures"]
    assert "1 without both side cameras" in capsys.readouterr().err
    assert "driver's path replaces the road's center" in replay_report.format_metrics(metrics)


def test_only_segment_that_fails_side_camera_check_uses_driver_path(recording, estimator, capsys):
    frame_paths, segment_ids = recording.frame_paths[:100].copy(), np.arange(100) // 50
    frame_paths[50:] = frame_paths[50:, [0, 2, 1]]
    route = build_route(replace(recording[:100], frame_paths=frame_paths, segment_ids=segment_ids), estimator)
    assert (route.is_road == (route.segment_ids == 0)).all()
    assert "1 in which the road estimator mismeasures" in capsys.readouterr().err


def test_short_segments_and_standstill_are_not_scored(recording, estimator, capsys):
    bursts = replace(recording[:100], segment_ids=np.arange(100) // 6)
    standstill = replace(recording, speed_mph=np.where(np.arange(len(recording)) < 5, 20, 0.4))
    for unscorable in (bursts, standstill):
        with pytest.raises(UserError, match="too short"):
            build_route(unscorable, estimator)
    route = build_route(replace(bursts, segment_ids=np.minimum(bursts.segment_ids, 10)), estimator)
    assert route.step_m.sum() == pytest.approx(recording.step_lengths_m[60:100].sum(), rel=0.03)
    assert "60 rows are in segments under 20 m" in capsys.readouterr().err


def test_pause_resets_cars(recording, estimator):
    route = build_route(remove_side_frames(replace(recording[:40], segment_ids=np.arange(40) // 20)), estimator)
    route = replace(route, curvature_per_m=np.zeros(len(route)))
    offset_m = closed_loop.simulate_policy(lambda frames: np.full(len(frames), 0.02), route, 20).offset_m[ROAD_CAR]
    first_row = route.segment_ids.argmax()
    assert abs(offset_m[first_row]) < 0.01 and offset_m[first_row - 1] > 0.5


def test_score_rejects_invalid_speed_and_steering(recording_directory):
    with pytest.raises(UserError, match="speed_mph is 0, expected 1 to 30"):
        replay.score(steer_straight, recording_directory, speed_mph=0)
    with pytest.raises(UserError, match="finite"):
        replay.score(lambda frames: steer_straight(frames) * np.nan, recording_directory)


def test_main_reports_overlap_with_training_data(recording, recording_directory, color_model_path, capsys):
    metadata = model_io.ModelMetadata("half of the laps", models.sample_checksums(recording[: len(recording) // 2]))
    model_io.save_model(model_io.load_model(color_model_path)[0], "half.h5", metadata)
    replay.main(["half.h5", recording_directory, "--json"])
    output = capsys.readouterr()
    assert json.loads(output.out)["trained_share"] == pytest.approx(0.5, abs=0.25)
    assert "half.h5 was trained on half of the laps" in output.err
    assert "overestimates" in output.err
    record_laps("other", 2, laps=0.05)
    replay.main(["half.h5", "other"])
    assert "overestimates" not in capsys.readouterr().err


def test_real_lake_recording_is_scored_against_the_road(sample_data):
    metrics = replay.score("pretrained", sample_data / "lake", speed_mph=30)
    assert metrics["departures"] == metrics["driver_path_km"] == 0
    assert metrics["never_steering_departures"] > 8


def test_command_prints_json_and_writes_figures(recording_directory, color_model_path):
    metrics = json.loads(run_script("replay.py", color_model_path, recording_directory, "--speed", 15, "--json").stdout)
    assert metrics["km"] == pytest.approx(0.3 * Track(1).length_m / 1000, abs=0.005)
    assert metrics["seconds"] == pytest.approx(1000 * metrics["km"] / (15 * car.MS_PER_MPH))
    assert metrics["takeovers_1m"] > metrics["takeovers_2m"] >= metrics["departures"] > 0
    assert metrics["departures_per_km"] == pytest.approx(metrics["departures"] / metrics["km"])
    assert {path.name for path in Path("runs").glob("*/*")} == {"offsets.png", "failures.jpg"}
