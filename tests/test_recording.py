import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
from conftest import make_solid_image, run_script

from signs_and_steering import image_io
from signs_and_steering.console import UserError
from signs_and_steering.steering.car import CAMERAS
from signs_and_steering.steering.recording import read_recording

NAMES = [[f"{camera}_2020_01_01_10_00_00_{row}00.jpg" for camera in CAMERAS] for row in range(6)]
HEADER = ["center", "left", "right", "steering", "throttle", "brake", "speed"]
# Names in several scripts, each with its Windows code page. In one encoding or another, their bytes include those of a
# line end, a comma, a quote, a bar or a backslash.
USERS = [
    ("Zoë", "cp1252"),
    ("Kovač", "cp1250"),
    ("Дмитрий", "cp1251"),
    ("ポ表", "cp932"),
    ("上丬丢东…", "cp936"),
    ("محمد", "cp1256"),
]
LOG = Path("driving_log.csv")


@pytest.fixture(autouse=True)
def frame_files(temporary_cwd):
    Path("IMG").mkdir()
    for index, name in enumerate(np.ravel(NAMES)):
        Path("IMG", name).write_bytes(image_io.encode_jpeg(make_solid_image(10 * index)))


def make_lines(numbers="-0.25,0.5,0,20.5"):
    return [",".join([*names, numbers]) + "\n" for names in NAMES]


def read_log(text):
    LOG.write_bytes(text if isinstance(text, bytes) else "".join(text).encode())
    return read_recording([LOG])


def generate_log(rng):
    """Generate a log in a random combination of real formats. Also return its steering, speed and camera count."""
    delimiter, decimal_separator = rng.choice(
        [(",", "."), (", ", "."), (", ", ","), (";", ","), (";", "."), ("\t", ","), ("|", "."), (" ", ".")]
    )
    directory = rng.choice(
        ["", "IMG/", "C:\\Users\\Zoë\\my laps\\IMG\\", "/home/a,b/v1.2/IMG/"][: 2 if delimiter == " " else 4]
    )
    user, code_page = rng.choice(USERS)
    directory = directory.replace("Zoë", user)
    camera_count, extra_cells, has_index = (
        rng.choice([3, 3, 1]),
        rng.choice([[], ["1.5"], ["note"], ["", ""]]),
        rng.random() < 0.2,
    )
    quote = '"' if delimiter != ", " and rng.random() < 0.3 else ""
    steering = [rng.choice([0, -1, round(rng.uniform(-1, 1), 5)]) for _ in NAMES]
    speed = [rng.choice([7.79e-05, 30, round(rng.uniform(0, 30), 4)]) for _ in NAMES]
    table = [[""] * has_index + HEADER[:camera_count] + HEADER[3:] + extra_cells] * rng.randrange(2)
    for row, names in enumerate(NAMES):
        numbers = [f"{number:.7G}".replace(".", decimal_separator) for number in (steering[row], 0.75, 0, speed[row])]
        table.append(
            [str(row)] * has_index
            + [directory + name for name in names[:camera_count]]
            + numbers
            + [cell.replace(".", decimal_separator) for cell in extra_cells]
        )
    line_ending = rng.choice(["\n", "\r\n", "\r", "\n\n"])
    text = rng.choice(["", "My laps" + line_ending]) + "".join(
        delimiter.join(quote + cell + quote for cell in cells) + line_ending for cells in table
    )
    return text.encode(rng.choice(["utf-8", "utf-8-sig", code_page, "utf-16"])), steering, speed, camera_count


def test_read_recording_round_trips_random_formats():
    rng = random.Random(0)
    for _ in range(400):
        content, steering, speed, camera_count = generate_log(rng)
        recording = read_log(content)
        assert (list(recording.steering), list(recording.speed_mph)) == (steering, speed), content
        assert [[path.name for path in row if path] for row in recording.frame_paths] == [
            names[:camera_count] for names in NAMES
        ]


def test_corrupt_log_gives_correct_rows_or_error():
    rng, readable_count = random.Random(1), 0
    for _ in range(400):
        content, steering, _, _ = generate_log(rng)
        position = rng.randrange(len(content))
        corrupted = rng.choice(
            [content[:position], content[:position] + b"\0" * 50, content[:position] + b"\xff" + content[position:]]
        )
        try:
            recording = read_log(corrupted)
        except UserError as error:
            assert str(LOG) in str(error)
            continue
        readable_count += 1
        expected_steering = {names[0]: value for names, value in zip(NAMES, steering, strict=True)}
        assert list(recording.steering) == [expected_steering[path.name] for path in recording.frame_paths[:, 0]], (
            corrupted
        )
    assert readable_count > 200


def test_published_formats(sample_data):
    directory = sample_data / "log-forms"
    with (directory / "clean.csv").open() as file:
        rows = list(csv.DictReader(file))
    for log in directory.glob("*.csv"):
        if log.stem == "decimal-comma-no-spaces":
            with pytest.raises(UserError, match=r"line 1: .*decimal commas"):
                read_recording([log])
            continue
        recording = read_recording([log])
        assert list(recording.steering) == [float(row["steering"]) for row in rows], log
        assert list(recording.speed_mph) == [float(row["speed"]) for row in rows], log
        assert recording.frame_paths[:, 1:].astype(bool).all() == ("centre-only" not in log.name)


def test_header_defines_column_order():
    recording = read_log(
        [
            "speed,brake,throttle,Steering Angle,center,left,right\n",
            *(f"20.5,0,1,-0.25,{','.join(names)}\n" for names in NAMES),
        ]
    )
    assert (set(recording.steering), set(recording.speed_mph)) == ({-0.25}, {20.5})


def test_quoted_decimal_commas():
    assert set(read_log(make_lines('"-0,25","0,5",0,"20,5"')).steering) == {-0.25}


@pytest.mark.parametrize(
    ("numbers", "expected_error"),
    [
        ("12.5,0.5,0,20", "line 1: the steering is 12.5.*degrees"),
        ("NaN,0.5,0,20", "line 1: the steering is 'NaN'"),
        (",0.5,0,20", "line 1: the steering is ''"),
        ("0.1,0.5,0,inf", "line 1: the speed"),
        ("0,1,1,0,30", "line 1: .*decimal commas"),
        ("0," * 6000, "line 1 .*limit"),
    ],
)
def test_invalid_value_reports_line(numbers, expected_error):
    with pytest.raises(UserError, match=expected_error):
        read_log(make_lines(numbers))


def test_ambiguous_commas_are_rejected_despite_header():
    with pytest.raises(UserError, match="decimal commas"):
        read_log([",".join(HEADER) + "\n", *make_lines("0,1,1,0,30")])


@pytest.mark.parametrize("text", ["", "\n\n", ",".join(HEADER)])
def test_empty_log_is_rejected(text):
    with pytest.raises(UserError, match="no valid rows"):
        read_log(text)


def test_invalid_frames_are_counted_and_named(capsys):
    Path("IMG", NAMES[0][0]).unlink()
    Path("IMG", NAMES[1][1]).write_bytes(image_io.encode_jpeg(make_solid_image(99))[:900])
    Path("IMG", NAMES[2][0]).write_bytes(image_io.encode_jpeg(make_solid_image(99, 640, 480)))
    recording, stderr = read_log([*make_lines(), "IMG/center_20"]), capsys.readouterr().err
    assert len(recording) == 4
    assert recording.frame_paths[0].astype(bool).tolist() == [True, False, True]
    assert all(text in stderr for text in ("1 missing", "2 invalid", NAMES[0][0], NAMES[1][1], "640x480", "line 7"))


def test_shuffled_rows_are_sorted_by_time():
    recording = read_log(make_lines()[::-1])
    assert [path.name for path in recording.frame_paths[:, 0]] == [names[0] for names in NAMES]
    assert recording.step_lengths_m == pytest.approx([0.1 * 20.5 * 0.44704] * 5 + [0], abs=1e-4)


def test_summary_joins_recordings(recording_directory):
    read_log(make_lines())
    summary = json.loads(run_script("model.py", "--summary", "--json", "--data", ".").stdout)
    assert (summary["rows"], summary["steering_mean"], summary["speed_mean"]) == (6, -0.25, 20.5)
    assert len(read_recording([LOG, recording_directory, "."]).split_segments()) == 2
