"""Logs with deleted, renumbered or incomplete rows give the right path, or an error that names the cause."""

import csv
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import make_solid_image, save_image

import model
import replay
from signs_and_steering.console import UserError
from signs_and_steering.steering import dataset, labels, timeline
from signs_and_steering.steering.recipes import FAST, ORIGINAL
from signs_and_steering.steering.recording import read_recording

ROW_COUNT = 240


def format_timestamp(time_s):
    return f"2020_01_01_10_{int(time_s // 60):02}_{int(time_s % 60):02}_{round(time_s % 1 * 1000):03}"


def write_center_log(names, values):
    """Write a center-only recording. Each of `values` is (steering, throttle, brake, mph)."""
    save_image("frame.jpg", make_solid_image(99))
    Path("IMG").mkdir(exist_ok=True)
    for name in names:
        shutil.copy("frame.jpg", f"IMG/{name}.jpg")
    write_rows([f"IMG/{name}.jpg", *row] for name, row in zip(names, values, strict=True))


def write_rows(rows):
    with open("driving_log.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


def read_rows(directory):
    with (directory / "driving_log.csv").open() as file:
        return [row for row in csv.reader(file, skipinitialspace=True) if row[0].endswith(".jpg")]


def compute_labels():
    """Return the label of each frame of the recording in the working directory, by file name."""
    recording = read_recording(["."])
    targets = labels.compute_targets(recording, FAST)
    return {
        path.name: labels.compute_label(target, 0, 0)
        for path, target in zip(recording.frame_paths[:, 0], targets, strict=True)
    }


def measure_label_error(rows, kept_rows):
    """Return the RMS difference between the labels of `kept_rows` alone and those of the same frames in all `rows`."""
    write_rows(rows)
    expected = compute_labels()
    write_rows(kept_rows)
    return np.sqrt(np.mean([(label - expected[name]) ** 2 for name, label in compute_labels().items()]))


def write_keyboard_log(names):
    """Write key presses of two rows each, with a long straight in the middle."""
    steering = np.tile([0.25, 0.5, 0, 0, 0, 0], ROW_COUNT // 6)
    steering[100:130] = 0
    steering[-1] = 0.25  # Rows that are deleted from the end of a log leave no gap to detect.
    write_center_log(names, [(value, 1, 0, 25 + row / 100) for row, value in enumerate(steering)])
    return read_rows(Path())


@pytest.mark.parametrize("deleted_fraction", [0.4, 0.8, 1])
@pytest.mark.parametrize("name_format", ["center_{timestamp}", "{row}"])
def test_thinned_keyboard_log_keeps_labels(name_format, deleted_fraction, capsys):
    names = [name_format.format(timestamp=format_timestamp(row / 10), row=row) for row in range(ROW_COUNT)]
    rows, rng = write_keyboard_log(names), random.Random(0)
    assert measure_label_error(rows, [row for row in rows if float(row[1]) or rng.random() > deleted_fraction]) < 0.01
    assert capsys.readouterr().err.count("count as straight driving") == 1


@pytest.mark.parametrize(("max_steering", "deleted_fraction"), [(0, 0.7), (0, 0.9), (0, 1), (0.05, 0.8)])
def test_thinned_real_log_keeps_labels(sample_data, max_steering, deleted_fraction, capsys):
    shutil.copytree(sample_data / "lake" / "IMG", "IMG")
    rows, rng = read_rows(sample_data / "lake"), random.Random(0)
    kept_rows = [row for row in rows if abs(float(row[3])) > max_steering or rng.random() > deleted_fraction]
    assert measure_label_error(rows, kept_rows) < 0.02
    assert capsys.readouterr().err.count("rows seem to have been deleted") == 1


def test_thinned_log_keeps_total_turn():
    rows = write_keyboard_log([f"center_{format_timestamp(row / 10)}" for row in range(ROW_COUNT)])[:97]
    turns_rad = []
    for kept_rows in (rows, [row for index, row in enumerate(rows) if index % 6 < 3]):
        write_rows(
            kept_rows + [[f"IMG/center_{format_timestamp(row / 10)}.jpg", 0, 1, 0, 26] for row in range(97, 110)]
        )
        recording = read_recording(["."])
        turns_rad.append(recording.curvatures_per_m[1] @ recording.step_lengths_m)
    assert turns_rad[1] == pytest.approx(turns_rad[0], rel=0.01)


def test_random_deletion_is_not_treated_as_straight(capsys):
    steering = np.round(0.2 * np.sin(np.arange(ROW_COUNT) / 15), 2)
    write_center_log(
        [f"center_{format_timestamp(row / 10)}" for row in range(ROW_COUNT)], [(s, 1, 0, 20) for s in steering]
    )
    rows, rng = read_rows(Path()), random.Random(0)
    assert measure_label_error(rows, [row for row in rows if rng.random() > 0.3]) < 0.01
    assert "steering is held across them" in capsys.readouterr().err


@pytest.mark.parametrize("rows_between_pauses", [25, 200])
def test_jitter_and_pauses_are_not_deleted_rows(rows_between_pauses):
    intervals_s = np.random.default_rng(0).uniform(0.07, 0.13, 3000)
    intervals_s[::rows_between_pauses] = 8
    intervals_s[1500:] *= 1.4
    assert not timeline.estimate_missing_durations(np.cumsum(intervals_s), np.tile([0, 0.1, 0.2], 1000)).any()


@pytest.mark.parametrize("name_format", ["{row}", "frame_{row:05}", "cam2_{row}_center", "{milliseconds}"])
def test_shuffled_numbered_frames_are_sorted(name_format):
    names = [name_format.format(row=row, milliseconds=1483228800000 + 70 * row) for row in range(60)]
    write_center_log(names, [(row / 100, 1, 0, 20) for row in range(60)])
    write_rows(random.Random(0).sample(read_rows(Path()), 60))
    recording = read_recording(["."])
    assert list(recording.steering) == [row / 100 for row in range(60)]
    assert recording.step_durations_s[:-1] == pytest.approx(0.1)


def test_numbered_laps_are_separate_segments():
    write_center_log(
        [f"lap{lap}_{row}" for row in range(30) for lap in (1, 2)], [(row / 100, 1, 0, 20) for row in range(60)]
    )
    first, second = read_recording(["."]).split_segments()
    assert list(first.steering) + list(second.steering) == [row / 100 for row in [*range(0, 60, 2), *range(1, 60, 2)]]


def test_random_identifiers_keep_row_order():
    write_center_log(random.Random(0).sample(range(10**8), 60), [(row / 100, 1, 0, 20) for row in range(60)])
    assert list(read_recording(["."]).steering) == [row / 100 for row in range(60)]


def test_reversing_is_detected_within_segments_only():
    times_s = [row / 10 for row in range(5)] + [30 + row / 10 for row in range(40)]
    values = [(0, 0, 0, 1)] * 5 + [(0, 0, 0.2, 25)] + [(0, 0, 0, 25 - row / 10) for row in range(39)]
    write_center_log([f"center_{format_timestamp(time_s)}" for time_s in times_s], values)
    assert [len(segment) for segment in read_recording(["."]).split_segments()] == [5, 40]


@pytest.mark.parametrize("is_copied", [False, True], ids=["same file", "copied files"])
def test_center_frame_in_side_columns_is_center_only(recording_directory, is_copied):
    Path("IMG").mkdir()
    rows = read_rows(recording_directory)[:10]
    for row in rows:
        row[1:3] = row[1:3] if is_copied else [row[0], row[0]]
        for path in row[:3]:
            shutil.copy(row[0], Path("IMG", Path(path).name))
    write_rows(rows)
    assert read_recording(["."]).frame_paths.astype(bool).tolist() == [[True, False, False]] * 10


@pytest.mark.parametrize("speed", [0, 0.9], ids=["zero", "normalized"])
def test_missing_speed_is_named(speed):
    write_center_log([f"center_{format_timestamp(row / 10)}" for row in range(60)], [(0.1, 1, 0, speed)] * 60)
    recording, rng = read_recording(["."]), np.random.default_rng(0)
    with pytest.raises(UserError, match=r"speed column.*--recipe original"):
        dataset.split_rows(recording, FAST, rng)
    with pytest.raises(SystemExit, match="speed column"):
        replay.main(["pretrained", "."])
    assert sum(map(len, dataset.split_rows(recording, ORIGINAL, rng))) == 60


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "catalog_0.catalog",
            '{"cam/image_array": "0_cam_image_array_.jpg", "user/angle": 0.1, "user/throttle": 0.3}\n',
        ),
        ("data.txt", "0.jpg 0.000000\n1.jpg 1.510000\n"),
    ],
)
def test_other_formats_are_rejected(name, content):
    Path(name).write_text(content)
    for path in (".", name):
        with pytest.raises(SystemExit, match="Only the Udacity simulator's recordings are supported"):
            model.main(["--summary", "--data", path])
