"""Each instant of forward driving is read once, however a recording was edited or copied."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import save_image

import util
from signs_and_steering.console import UserError
from signs_and_steering.steering.car import CAMERAS
from signs_and_steering.steering.recording import read_recording

ROW_COUNT = 60
STEERING = [round(0.3 * np.sin(row / 7), 4) if row % 4 else 0 for row in range(ROW_COUNT)]
NAMES = [
    [f"{camera}_2020_01_01_10_00_{row // 10:02}_{row % 10}00.jpg" for camera in CAMERAS] for row in range(ROW_COUNT)
]
ROWS = [[*(f"IMG/{name}" for name in NAMES[row]), STEERING[row], 1, 0, 20 + row / 100] for row in range(ROW_COUNT)]


def generate_frame(name):
    return util.generate_noise(np.random.default_rng(list(name.encode())), 320, 160, grid_size=5)


@pytest.fixture(scope="module")
def frame_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    for name in np.ravel(NAMES):
        save_image(directory / name, generate_frame(name))
    return directory


@pytest.fixture(autouse=True)
def clean_recording(frame_directory, temporary_cwd):
    shutil.copytree(frame_directory, "laps/IMG")
    write_log(ROWS)


def write_log(rows, log="laps/driving_log.csv"):
    Path(log).parent.mkdir(parents=True, exist_ok=True)
    Path(log).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def generate_flipped_rows(rename, directory="laps"):
    """Save flipped frames as `rename(name)`, and yield their rows."""
    for (center, left, right), row in zip(NAMES, ROWS, strict=True):
        for name, source in ((center, center), (left, right), (right, left)):
            save_image(Path(directory, rename(name)), util.flip_horizontally(generate_frame(source)))
        yield [rename(center), rename(left), rename(right), -row[3], *row[4:]]


def assert_matches_original(*paths):
    recording = read_recording(paths or ["laps"])
    assert list(recording.steering) == STEERING
    assert [[path.name for path in row] for row in recording.frame_paths] == NAMES
    assert len(recording.split_segments()) == 1
    return recording


@pytest.mark.parametrize("pattern", ["IMG/{}_flip.jpg", "IMG/m_{}.jpg", "IMG/{} (2).jpg", "IMG_flipped/{}.jpg"])
@pytest.mark.parametrize("log", ["driving_log.csv", "augmented_driving_log.csv"])
def test_flipped_copies_are_dropped(pattern, log, capsys):
    rows = ROWS + list(generate_flipped_rows(lambda name: pattern.format(name[:-4])))
    write_log(random.Random(0).sample(rows, len(rows)), f"laps/{log}")
    assert_matches_original()
    assert ("60 duplicate rows" if log == "driving_log.csv" else "are a backup") in capsys.readouterr().err


def test_copy_without_original_is_dropped():
    write_log(ROWS[:40] + list(generate_flipped_rows(lambda name: f"IMG/flip_{name}")))
    assert list(read_recording(["laps"]).steering) == STEERING[:40]


@pytest.mark.parametrize("directory", ["flipped", "laps/mirror"])
def test_flipped_directory_is_dropped(directory):
    write_log(list(generate_flipped_rows(lambda name: f"IMG/{name}", directory)), f"{directory}/driving_log.csv")
    assert_matches_original(".")


def test_ambiguous_flipped_copies_are_rejected():
    write_log(ROWS + list(generate_flipped_rows(lambda name: f"IMG/{name.replace('2020', '2021')}")))
    with pytest.raises(UserError, match=r"lines \d+ and \d+ are flipped copies"):
        read_recording(["laps"])
    write_log(ROWS + [[*row[:3], -row[3], *row[4:]] for row in ROWS])
    with pytest.raises(UserError, match="lines 2 and 62 repeat one frame with different steering"):
        read_recording(["laps"])


def test_side_camera_rows_are_merged():
    write_log(
        [
            [row[camera], row[3] + correction, *row[4:]]
            for camera, correction in ((1, 0.2), (0, 0), (2, -0.2))
            for row in ROWS
        ]
    )
    assert_matches_original()


def test_oversampled_rows_are_dropped():
    write_log(ROWS + 3 * [row for row in ROWS if abs(row[3]) > 0.2])
    assert_matches_original()


def test_rows_without_timestamps_are_deduplicated():
    for row, names in enumerate(NAMES):
        os.rename(f"laps/IMG/{names[0]}", f"laps/IMG/{row}.jpg")
        save_image(f"laps/IMG/{row}_flip.jpg", util.flip_horizontally(generate_frame(names[0])))
    copies = (("", 1), ("_flip", -1), ("", 1))
    write_log([[f"{row}{end}.jpg", sign * STEERING[row], 1, 0, 20] for row in range(ROW_COUNT) for end, sign in copies])
    shutil.copytree("laps", "laps - Copy")
    assert list(read_recording(["."]).steering) == STEERING


def test_reversing_is_dropped_and_ends_segment(capsys):
    braking = [(0, 1, mph) for mph in (12, 6, 2, 0.1)]
    reversing = [(0, 1, 0.5), (0, 1, 2), (0, 1, 6), (0, 0, 5.9), (0, 0, 6), (1, 0, 4), (1, 0, 2)]
    forward = [(1, 0, 0.3), (1, 0, 2), (0, 0, 4), (0, 0.1, 4.2)]  # The last row is light braking on a descent.
    pedals = braking + reversing + forward
    write_log(ROWS[:10] + [[*row[:4], *numbers] for row, numbers in zip(ROWS[10:], pedals, strict=False)])
    first, second = read_recording(["laps"]).split_segments()
    assert (list(first.speed_mph[10:]), list(second.speed_mph)) == ([12, 6, 2, 0.1], [0.3, 2, 4, 4.2])
    assert "7 rows of reversing" in capsys.readouterr().err


def test_braking_downhill_is_not_reversing():
    pedals = [(0, 1, mph) for mph in (7.7, 4.8, 4.9, 5.1, 4.7, 4.9)] + [(0, 0, 7), (0, 0, 10)]
    write_log(ROWS[:10] + [[*row[:4], *numbers] for row, numbers in zip(ROWS[10:], pedals, strict=False)])
    assert len(read_recording(["laps"])) == 18


def test_copied_directory_and_logs_count_once(capsys):
    shutil.copytree("laps", "Copy")
    write_log(ROWS, "driving_log.csv")
    write_log(ROWS, "notes/driving_log.csv")
    write_log([], "empty/driving_log.csv")
    assert_matches_original(".")
    assert capsys.readouterr().err.count("Skipped") == 3
    write_log(ROWS[:30])
    shutil.rmtree("Copy")
    assert len(read_recording(["."])) == 30  # A copy of the log must not restore deleted rows.


def test_second_log_is_read_but_backup_is_skipped():
    write_log(ROWS[:30])
    write_log(ROWS[30:], "laps/driving_log2.csv")
    assert_matches_original()
    write_log(ROWS, "laps/driving_log2.csv")
    write_log(ROWS, "laps/recovery.csv")
    assert len(read_recording(["laps"])) == 30


def test_frames_are_resolved_in_any_subdirectory():
    os.rename("laps/IMG", "laps/pictures")
    assert_matches_original()
    os.rename("laps/driving_log.csv", "laps/pictures/driving_log.csv")
    assert_matches_original()


def test_duplicate_frame_names_are_resolved_by_path():
    for day, names in zip(("monday", "friday"), NAMES, strict=False):
        save_image(f"laps/{day}/IMG/1.jpg", generate_frame(names[0]))
    write_log([[f"C:\\sim\\{day}\\IMG\\1.jpg", 0, 1, 0, 20] for day in ("monday", "friday")])
    assert [path.parts[1] for path in read_recording(["laps"]).frame_paths[:, 0]] == ["monday", "friday"]
    write_log([["1.jpg", 0, 1, 0, 20]])
    with pytest.raises(UserError, match="could be"):
        read_recording(["laps"])


def test_invalid_rows_are_skipped_up_to_limit(capsys):
    write_log([*ROWS[:-1], [*ROWS[-1][:6], 30187]])
    assert list(read_recording(["laps"]).steering) == STEERING[:-1]
    assert "line 60: the speed is 30187" in capsys.readouterr().err
    write_log(ROWS[:50] + [[*row[:6], 30187] for row in ROWS[50:]])
    with pytest.raises(UserError, match=r"line 51: .*10 of 60 rows"):
        read_recording(["laps"])


@pytest.mark.parametrize("path", ["zipped", "zipped/laps.zip"])
def test_zipped_recording_is_rejected(path):
    shutil.make_archive("zipped/laps", "zip", "laps")
    with pytest.raises(UserError, match=r"laps\.zip; unzip it"):
        read_recording([path])


def test_off_center_applies_by_closest_path():
    write_log(ROWS[:30])
    write_log(ROWS[30:], second := "laps/driving_log2.csv")
    for offsets_m in ({"laps": 0.5, second: 2}, {second: 2, ".": 0.5}, {"laps/driving_log.csv": 0.5, second: 2}):
        assert list(read_recording(offsets_m, list(offsets_m.values())).off_center_m) == [0.5] * 30 + [2] * 30
    with pytest.raises(UserError, match="two different values"):
        read_recording(["laps", Path("laps").absolute()], [0, 1])
