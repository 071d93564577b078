import re
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

import replay
import road_estimator
from signs_and_steering.console import UserError
from signs_and_steering.simulation.environment import measure_ground_truth
from signs_and_steering.simulation.track import Track
from signs_and_steering.simulation.vehicle import Vehicle
from signs_and_steering.steering import car, road_pose
from signs_and_steering.steering.recording import read_recording

HEADER = "image,offset_m,heading_error_deg,curvature_per_m\n"


@pytest.fixture(scope="module")
def ground_truth(recording_directory):
    return road_pose.read_ground_truth(recording_directory / "ground_truth.csv")


def test_ground_truth_matches_driving_log(recording_directory, ground_truth):
    recording = read_recording([recording_directory])
    assert list(ground_truth) == list(recording.frame_paths[:, 0])
    offset_m, _, curvature_per_m = np.transpose(list(ground_truth.values()))
    assert np.abs(offset_m).max() < 0.5
    assert np.corrcoef(curvature_per_m, car.compute_curvature(recording.steering))[0, 1] > 0.9


def test_ground_truth_describes_midpoint_with_right_positive():
    vehicle = Vehicle(Track(1))
    initial = measure_ground_truth(vehicle)
    vehicle.heading_rad += np.radians(10)
    turned = measure_ground_truth(vehicle)
    assert turned["heading_error_deg"] - initial["heading_error_deg"] == pytest.approx(10, abs=0.5)
    assert turned["offset_m"] - initial["offset_m"] == pytest.approx(1.435 * np.sin(np.radians(10)), abs=0.02)


def test_pretrained_estimator_agrees_with_labels_of_synthesized_views(ground_truth):
    images, expected = road_estimator.load_views(dict(list(ground_truth.items())[::4]), np.random.default_rng(0))
    errors = np.abs(road_pose.load_estimator().predict_on_batch(images) - expected).mean(axis=0)
    assert (errors < 0.6 * np.abs(expected).mean(axis=0)).all()
    assert (ROOT / "pretrained" / "road.keras").stat().st_size <= 1_000_000


def test_training_learns_offset_and_replay_accepts_the_result(recording_directory, capsys):
    road_estimator.main([recording_directory, "--steps", 100])
    assert float(re.search(r"offset (\S+) m", capsys.readouterr().out)[1]) < 0.5  # A constant has 0.75 m.
    replay.main(["pretrained", recording_directory, "--estimator", "road.keras"])
    assert "departures from the road" in capsys.readouterr().out


def test_load_estimator_rejects_steering_model(color_model_path):
    with pytest.raises(UserError, match="is not a road estimator"):
        road_pose.load_estimator(color_model_path)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (None, "there is no ground_truth.csv"),
        ("image,offset_m\n", "lacks the columns heading_error_deg, curvature_per_m"),
        (HEADER + "a.jpg,1,nan,0\n", "line 2: .* expected finite numbers"),
        (HEADER + "a.jpg,1\n", "line 2: .* expected finite numbers"),
        (HEADER + "a.jpg,1,0,0\n", "has 1 rows, expected at least 50"),
        (HEADER + "".join(f"{index}.jpg,1,0,0\n" for index in range(50)), r"0\.jpg"),
    ],
    ids=["no table", "missing columns", "nan", "short row", "few rows", "missing frames"],
)
def test_main_rejects_invalid_ground_truth(content, expected_error):
    if content:
        Path("ground_truth.csv").write_text(content)
    with pytest.raises(SystemExit, match=expected_error):
        road_estimator.main(["."])
