import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from signs_and_steering import backend, model_io
from signs_and_steering.simulation.environment import record_laps
from signs_and_steering.steering.recording import Recording

ROOT = Path(__file__).parents[1]


def run_script(name, *arguments, cwd=None, expect_success=True):
    """Run a script in a subprocess, and assert its exit status and that it prints no traceback or banner."""
    command = [sys.executable, ROOT / name, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=280)
    assert (result.returncode == 0) == expect_success, result.stderr
    assert_clean_output(result.stdout + result.stderr)
    return result


def assert_clean_output(output):
    assert not re.search("Traceback|Warning|WARNING|absl|oneDNN|[Ee]ventlet|cuda", output), output


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s
        time.sleep(0.02)
    return result


@contextmanager
def start_server(model, frame_directory, *options):
    """Run drive.py on a free port."""
    log_path = frame_directory.with_suffix(".log")
    with log_path.open("w") as log_file:
        command = [sys.executable, ROOT / "drive.py", model, frame_directory, "--port", "0", *options]
        process = subprocess.Popen(command, stderr=log_file, stdout=log_file)
    try:
        port = int(wait_until(lambda: re.search(r"Ready at http://127.0.0.1:(\d+)", log_path.read_text()))[1])
        yield SimpleNamespace(port=port, process=process, frame_directory=frame_directory, log_path=log_path)
    finally:
        process.terminate()
        process.wait(20)
    assert_clean_output(log_path.read_text())


def make_solid_image(color, width=320, height=160):
    return np.full((height, width, 3), color, np.uint8)


def make_recording(steering, speed_mph, time_s):
    """Make a recording of one segment, without frames."""
    zeros = np.zeros(len(steering), int)
    unused_fields = dict.fromkeys(["deleted_s", "segment_ids", "off_center_m", "checksums"], zeros)
    return Recording(np.zeros((len(zeros), 3)), np.array(steering), zeros + speed_mph, time_s, **unused_fields)


def save_image(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def create_symlink(path, target):
    """Create a symbolic link, or skip the test if that needs a privilege, as it does on Windows."""
    try:
        Path(path).symlink_to(target)
    except OSError:
        if os.name != "nt":
            raise
        pytest.skip("this account cannot create symbolic links")


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sample_data():
    if not os.environ.get("SAMPLE_DATA"):
        pytest.skip("SAMPLE_DATA does not name a directory of real samples")
    return Path(ROOT, os.environ["SAMPLE_DATA"])


@pytest.fixture(scope="session")
def keras():
    return backend.import_keras()


@pytest.fixture(scope="session")
def recording_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("laps")
    record_laps(directory, 1, laps=0.3)
    return directory


@pytest.fixture(scope="session")
def color_model_path(tmp_path_factory, keras):
    """A model whose steering is (red - blue) / 255, and is not finite for a pure green frame."""
    frame = keras.Input((160, 320, 3))
    hidden_layer, output_layer = keras.layers.Dense(2, activation="relu"), keras.layers.Dense(1)
    mean_color = keras.layers.GlobalAveragePooling2D()(frame)
    model = keras.Model(frame, output_layer(hidden_layer(mean_color)))
    hidden_layer.set_weights([np.array([[1, 0], [0, 1e30], [-1, 0]]), np.array([255, -250e30])])
    output_layer.set_weights([np.array([[1 / 255], [1e30]]), np.array([-1])])
    path = tmp_path_factory.mktemp("model") / "model.h5"
    model_io.save_model(model, path, model_io.ModelMetadata(trained_on="<b>colors</b>"))
    return path


@pytest.fixture
def tiny_gtsrb(tmp_path):
    """GTSRB's official layout with classes 2 and 10, each in three tracks of two frames."""
    root = tmp_path / "signs"
    test_directory = root / "GTSRB" / "Final_Test" / "Images"
    for index, label in enumerate((2, 10)):
        class_directory = root / "GTSRB" / "Final_Training" / "Images" / f"{label:05}"
        for track, frame in np.ndindex(3, 2):
            save_image(class_directory / f"{track:05}_{frame:05}.ppm", make_solid_image((label, track, frame), 30, 31))
        save_image(test_directory / f"{index:05}.ppm", make_solid_image((label, 9, 9), 30, 31))
    (test_directory / "GT-final_test.test.csv").write_text("Filename;Width\n00000.ppm;30\n00001.ppm;30\n")
    (root / "GT-final_test.csv").write_text("Filename;Width;ClassId\n00000.ppm;30;2\n00001.ppm;30;10\n")
    return root


@pytest.fixture
def custom_signs():
    """A user's dataset with named class directories: eight images each of a red, a green and a blue disc."""
    rng = np.random.default_rng(0)
    for name, color in {"stopp": (200, 30, 30), "Vorfahrt gewähren": (30, 200, 30), "止まれ": (30, 30, 200)}.items():
        for index in range(8):
            image = rng.integers(90, 140, (40, 40, 3), dtype=np.uint8)
            save_image(f"my_signs/{name}/IMG_{2000 + index}.png", cv2.circle(image, (20, 20), 15, color, -1))
    return Path("my_signs")
