"""Files that previous releases wrote still load, and give the outputs that those releases gave."""

import json
import shutil

import numpy as np
import pytest
from conftest import ROOT

import model
import video
from signs_and_steering.image_io import read_image, resize_image
from signs_and_steering.signs.classifier import load_classifier, predict_with_tta
from signs_and_steering.signs.detector import load_detector
from signs_and_steering.signs.prediction import classify_files
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.models import load_steering_model
from signs_and_steering.steering.recording import read_recording

FORMAT_1, FORMAT_2 = ROOT / "tests" / "format-1", ROOT / "tests" / "format-2"
EXPECTED_1 = json.loads((FORMAT_1 / "answers.json").read_text(encoding="utf-8"))
EXPECTED_2 = json.loads((FORMAT_2 / "expected.json").read_text(encoding="utf-8"))
ALL_FORMATS = pytest.mark.parametrize(
    ("directory", "expected"), [(FORMAT_1, EXPECTED_1), (FORMAT_2, EXPECTED_2)], ids=["format 1", "format 2"]
)


def predict_stored_frames(model_path):
    frames = np.stack([read_frame(path) for path in read_recording([FORMAT_1 / "laps"]).frame_paths.ravel()])
    return load_steering_model(model_path).model.predict_on_batch(frames).ravel()


def test_format_1_recording():
    recording = read_recording([FORMAT_1 / "laps"])
    assert list(recording.steering) == EXPECTED_1["recorded_steering"]
    assert recording.step_lengths_m == pytest.approx(EXPECTED_1["steps_m"], abs=1e-3)


def test_format_1_frame_directory(capsys):
    shutil.copytree(FORMAT_1 / "run", "run")
    video.main(["run"])
    assert f"Wrote {len(EXPECTED_1['steps_m'])} frames" in capsys.readouterr().out


@ALL_FORMATS
def test_steering_model(directory, expected):
    assert predict_stored_frames(directory / "model.h5") == pytest.approx(expected["model_steering"], abs=1e-3)
    metadata = load_steering_model(directory / "model.h5").metadata
    assert metadata.trained_on == expected["trained_on"]
    assert metadata.frame_checksums == expected.get("frame_checksums", [])


@ALL_FORMATS
def test_steering_model_works_with_init(recording_directory, directory, expected):
    overrides = ["epochs=1", "epoch_samples=8", "batch_size=8", "learning_rate=0"]
    model.main(["--data", recording_directory, "--init", directory / "model.h5", "--set", *overrides])
    assert predict_stored_frames("model.h5") == pytest.approx(expected["model_steering"], abs=1e-3)


def test_format_1_classifier():
    paths = [ROOT / "new_images" / name for name in EXPECTED_1["signs"]]
    results = classify_files(load_classifier(FORMAT_1 / "signs.keras"), paths)
    for result, (name, probability) in zip(results, EXPECTED_1["signs"].values(), strict=True):
        assert result["top5"][0]["name"] == name
        assert result["top5"][0]["probability"] == pytest.approx(probability, abs=1e-3)


def test_format_2_classifier_with_custom_classes():
    classifier = load_classifier(FORMAT_2 / "signs.keras")
    assert list(classifier.classes.items()) == list(EXPECTED_2["classes"].items())
    images = [read_image(ROOT / "new_images" / name) for name in EXPECTED_2["sign_outputs"]]
    _, outputs = predict_with_tta(classifier, images)
    assert outputs == pytest.approx(np.array(list(EXPECTED_2["sign_outputs"].values())), abs=1e-3)


def test_format_2_detector():
    image = resize_image(read_image(ROOT / "new_images" / "14-stop.jpg"), 48, 48)
    grid_outputs = load_detector(FORMAT_2 / "finder.keras").predict_on_batch(np.stack([image, image]))[0]
    assert grid_outputs[3] == pytest.approx(np.array(EXPECTED_2["detector_row_3"]), abs=1e-3)
