"""Detection of lane keeping from a recording's frames."""

from dataclasses import replace

import numpy as np
import pytest

from signs_and_steering.simulation.environment import record_laps
from signs_and_steering.simulation.track import Track
from signs_and_steering.steering import car
from signs_and_steering.steering.lanes import MIN_LANE_OFFSET_M, detect_lane_keeping, estimate_road_offset_m
from signs_and_steering.steering.recording import read_recording


def record_with_offset(directory, offset_m, laps):
    """Record an expert whose cameras are `offset_m` right of the center line."""
    render_frame = Track.render_frame

    def render_shifted_frame(track, position, heading_rad, *camera_options):
        shifted_position = (car.make_pose_matrix(*position, heading_rad) @ [offset_m, 0, 1])[:2]
        return render_frame(track, shifted_position, heading_rad, *camera_options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Track, "render_frame", render_shifted_frame)
        record_laps(directory, 2, laps)
    return read_recording([directory])


@pytest.mark.parametrize("offset_m", [-1.8, 0, 1.8])
def test_detect_lane_keeping_measures_offset(offset_m, capsys):
    recording = record_with_offset("laps", offset_m, laps=0.45)
    assert estimate_road_offset_m(recording, np.arange(0, len(recording), 5)) == pytest.approx(offset_m, abs=0.4)
    assert detect_lane_keeping(recording).off_center_m == pytest.approx(offset_m, abs=0.4 if offset_m else 0)
    stderr = capsys.readouterr().err
    assert ("left of the center" in stderr, "right of the center" in stderr) == (offset_m < 0, offset_m > 0)
    assert not detect_lane_keeping(recording[:100]).off_center_m.any()  # This is shorter than MIN_LENGTH_M.


def test_detect_lane_keeping_classifies_sections_separately():
    centered = record_with_offset("laps/a", 0, laps=0.8)
    record_with_offset("laps/b", 1.8, laps=0.8)
    recording = detect_lane_keeping(read_recording(["laps"]))
    expected = [path.parts[-3] == "b" for path in recording.frame_paths[:, 0]]
    assert len(recording) == 2 * len(centered)
    assert np.mean((recording.off_center_m > 0) == expected) > 0.98


def test_estimate_road_offset_recovers_real_camera_offsets(sample_data):
    """The side cameras are drivers at known offsets from the real one, who follows the center of the road."""
    recording = read_recording([sample_data / "lake"])
    rows = np.arange(0, len(recording), 6)
    center_m, left_m, right_m = (
        estimate_road_offset_m(replace(recording, frame_paths=recording.frame_paths[:, [camera]]), rows)
        for camera in range(3)
    )
    assert abs(center_m) < MIN_LANE_OFFSET_M / 2
    assert (left_m - center_m, right_m - center_m) == pytest.approx((-0.806, 0.825), abs=0.3)
