"""Third-party models: --prepare, incompatibility errors, ranking and saliency."""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import ROOT, make_solid_image, run_script, save_image

import replay
import sign_classifier
import simulator
import util
from signs_and_steering import image_io
from signs_and_steering.console import UserError
from signs_and_steering.preprocessing import NVIDIA_STEPS, apply_steps, parse_steps
from signs_and_steering.signs.classifier import load_classifier
from signs_and_steering.steering import view_synthesis
from signs_and_steering.steering.models import load_steering_model
from signs_and_steering.steering.visualization import VisualBackProp

FRAME = util.generate_noise(np.random.default_rng(0), 320, 160, grid_size=100)
# Each --prepare value, and the code that it stands for.
REFERENCE_PREPROCESSING = {
    NVIDIA_STEPS: lambda x: (
        cv2.resize(cv2.GaussianBlur(cv2.cvtColor(x[60:135], cv2.COLOR_RGB2YUV), (3, 3), 0), (200, 66)) / 255
    ),
    "rows=50:140 size=200x66:area bgr": lambda x: cv2.resize(x[50:140], (200, 66), interpolation=cv2.INTER_AREA)[
        ..., ::-1
    ],
    "Gray, equalize, subtract = 128, divide=127.5": lambda x: (
        (cv2.equalizeHist(cv2.cvtColor(x, cv2.COLOR_RGB2GRAY))[..., None] - 128.0) / 127.5
    ),
    "raw": lambda x: x,
}


def save_linear_model(keras, name, shape, *first_layers, output_count=1, activation=None):
    keras.utils.set_random_seed(0)
    head = [keras.layers.Flatten(), keras.layers.Dense(output_count, activation)]
    (model := keras.Sequential([keras.Input(shape), *first_layers, *head])).save(name)
    return model


@pytest.mark.parametrize("line", REFERENCE_PREPROCESSING)
def test_prepare_matches_reference_preprocessing(keras, line):
    inputs = REFERENCE_PREPROCESSING[line](FRAME)
    expected = save_linear_model(keras, "third_party.h5", inputs.shape).predict_on_batch(inputs[None])
    model, _ = load_steering_model("third_party.h5", steps=parse_steps(line))
    assert model.predict_on_batch(FRAME[None]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "line", ["", "hsv", "blur=4", "divide=0", "divide=-0.0", "size=200", "size=0x5", "subtract=nan"]
)
def test_parse_steps_error_lists_valid_steps(line):
    with pytest.raises(argparse.ArgumentTypeError, match="rows=TOP:BOTTOM"):
        parse_steps(line)


@pytest.mark.parametrize("line", ["rows=60:200", "rows=90:60", "grey yuv", "equalise", "grey divide=255 equalise"])
def test_apply_steps_error_names_failing_step(line):
    with pytest.raises(UserError, match=f"cannot apply {line.split()[-1]}"):
        apply_steps(parse_steps(line), FRAME)


def test_load_steering_model_reports_load_error_then_all_shape_errors(keras):
    save_linear_model(keras, "one.h5", (66, 200, 3), keras.layers.Lambda(lambda x: x / 255), output_count=2)
    with pytest.raises(UserError, match=r"(?s)a Lambda layer.*--rescale"):
        load_steering_model("one.h5")
    with pytest.raises(UserError, match=rf'(?s)2 problems.*--prepare "{NVIDIA_STEPS}".*not one steering'):
        load_steering_model("one.h5", (1, 0))
    with pytest.raises(UserError, match=r"--prepare produces \(75, 320, 3\)"):
        load_steering_model("one.h5", (1, 0), parse_steps("rows=60:135"))


def test_load_steering_model_rejects_multiple_lambdas(keras):
    save_linear_model(keras, "two.keras", (66, 200, 3), *(keras.layers.Lambda(lambda x: x / 2) for _ in range(2)))
    with pytest.raises(UserError, match="2 Lambda layers"):
        load_steering_model("two.keras", (1, 0))


def test_load_classifier_requires_prepare_for_third_party_model(keras, capsys):
    model = save_linear_model(keras, "third_party.h5", (32, 32, 1), output_count=43, activation="softmax")
    with pytest.raises(UserError, match=r"(?s)--prepare raw.*input shape is \(32, 32, 1\)"):
        load_classifier("third_party.h5")
    path = ROOT / "new_images/14-stop.jpg"
    sign_classifier.main(["--predict", path, "--model", "third_party.h5", "--prepare", "grey divide=255", "--json"])
    (result,) = json.loads(capsys.readouterr().out)
    inputs = cv2.cvtColor(cv2.resize(image_io.read_image(path), (32, 32)), cv2.COLOR_RGB2GRAY)[None, ..., None] / 255
    assert result["top5"][0]["probability"] == pytest.approx(model.predict_on_batch(inputs).max(), rel=1e-4)


@pytest.mark.parametrize(
    ("stored", "expected_classes"),
    [
        (["stop", "止まれ"], {"0": "stop", "1": "止まれ"}),
        ({"1": "yield", "0": "stop"}, {"0": "stop", "1": "yield"}),
        ({"yield": 1, "stop": 0}, {"0": "stop", "1": "yield"}),
        ({"10": 0, "2": 1}, {"10": "10", "2": "2"}),
    ],
)
def test_load_classifier_reads_class_names_file(keras, stored, expected_classes):
    save_linear_model(keras, "third_party.h5", (8, 8, 3), output_count=2, activation="softmax")
    Path("class_names.json").write_text(json.dumps(stored, ensure_ascii=False), encoding="utf-8-sig")
    assert list(load_classifier("third_party.h5", parse_steps("raw")).classes.items()) == list(expected_classes.items())


def test_load_classifier_rejects_missing_or_invalid_class_names(keras):
    save_linear_model(keras, "third_party.h5", (8, 8, 3), output_count=3, activation="softmax")
    with pytest.raises(UserError, match=r"43 classes.*list their names in class_names\.json"):
        load_classifier("third_party.h5", parse_steps("raw"))
    expected_causes = dict.fromkeys(["[", "7", "[]", '[["a"]]', '{"1": "a"}'], "not a list of class names")
    for text, cause in (expected_causes | {'["a", "b"]': r"is \(3,\), not .* the 2 classes in"}).items():
        Path("class_names.json").write_text(text)
        with pytest.raises(UserError, match=cause):
            load_classifier("third_party.h5", parse_steps("raw"))


def test_predict_uses_class_names_of_real_model(sample_data, capsys):
    options = ["--model", sample_data / "cases/models/five-classes/signs.keras", "--prepare", "divide=255", "--json"]
    sign_classifier.main(["--predict", ROOT / "new_images/14-stop.jpg", *options])
    (result,) = json.loads(capsys.readouterr().out)
    names = {entry["class_id"]: entry["name"] for entry in result["top5"]}
    assert names == dict(enumerate(["bus stop", "no horn", "no parking", "no U-turn", "school"]))


def test_scripts_accept_prepare_option(keras):
    save_linear_model(keras, "steering.h5", (66, 200, 3), keras.layers.Conv2D(1, 3))
    save_linear_model(keras, "signs.h5", (32, 32, 3), output_count=43, activation="softmax")
    save_image("run/frame.jpg", FRAME)
    run_script("video.py", "run", "--overlay", "steering.h5", "--prepare", NVIDIA_STEPS)
    assert "frame.jpg" in run_script("sign_finder.py", "run", "--model", "signs.h5", "--prepare", "raw").stdout
    assert "not a step" in run_script("drive.py", "steering.h5", "--prepare", "hsv", expect_success=False).stderr
    assert Path("run.mp4").exists()


@pytest.fixture
def ranking_arguments(keras):
    """MODEL arguments for two invalid and three valid models, and the options that they need."""
    layers = keras.layers
    save_linear_model(keras, "straight.h5", (66, 200, 3), layers.Rescaling(0))
    save_linear_model(keras, "with lambda.h5", (66, 200, 3), layers.Lambda(lambda x: x), layers.Rescaling(1e6))
    save_linear_model(keras, "nan.h5", (66, 200, 3), layers.Rescaling(1e38), layers.Rescaling(1e38))
    Path("text.h5").write_text("not a model")
    model_names = ["text.h5", "n*.h5", "with lambda.h5", "straight.h5", "pretrained"]
    return model_names, ["--prepare", NVIDIA_STEPS, "--rescale", 1, 0]


def assert_ranking(rows):
    assert [row["model"] for row in rows[:3]] == ["pretrained", "straight.h5", "with lambda.h5"]
    errors = {row["model"]: row["error"] for row in rows[3:]}
    assert "finite" in errors["nan.h5"]
    assert "not a complete" in errors["text.h5"]


def test_replay_ranks_models_and_decodes_frames_once(ranking_arguments, recording_directory, capsys, monkeypatch):
    model_names, options = ranking_arguments
    decoded_paths, read_frame = [], view_synthesis.read_frame
    monkeypatch.setattr(view_synthesis, "read_frame", lambda path: decoded_paths.append(path) or read_frame(path))
    replay.main([*model_names, recording_directory, *options, "--json"])
    assert_ranking(rows := json.loads(capsys.readouterr().out))
    assert len(decoded_paths) == len(set(decoded_paths)) > 100
    assert rows[1]["takeovers_2m"] == rows[1]["never_steering_takeovers_2m"]
    replay.main(["pretrained", recording_directory, "--json"])
    assert json.loads(capsys.readouterr().out) == rows[0]


def test_simulator_ranks_models_on_multiple_tracks(ranking_arguments, capsys):
    model_names, options = ranking_arguments
    simulator.main(["--model", *model_names, *options, "--track", 1, 2, "--laps", 0.08, "--speed", 30, "--json"])
    assert_ranking(rows := json.loads(capsys.readouterr().out))
    assert (rows[0]["track"], rows[0]["laps"], rows[0]["off_road"]) == ([1, 2], 0.16, 0)
    simulator.main(["--model", "text.h5", "pretrained", "--laps", 0.01])
    table_rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert table_rows == [["pretrained", "0"], ["text.h5", "error:"]]


INPUT_LAYERS = {
    "crop": lambda layers: [layers.Cropping2D(((50, 20), (0, 0)))],
    "resize, then crop": lambda layers: [layers.Resizing(80, 160), layers.Cropping2D(((30, 10), (20, 0)))],
    "crop between convolutions": lambda layers: [
        layers.Conv2D(3, 1, kernel_initializer="ones"),
        layers.Cropping2D(((60, 25), (0, 0))),
        layers.AveragePooling2D(2),
    ],
    "prepare": lambda layers: [],
}


def compute_patch_saliency(keras, input_layers, line=None):
    """Return the saliency map of a black frame with a white patch at row 100, column 240."""
    steps, frame = line and parse_steps(line), make_solid_image(0)
    convolutions = [keras.layers.Conv2D(2, 5, 2, kernel_initializer="ones") for _ in range(2)]
    save_linear_model(keras, "model.keras", apply_steps(steps, frame).shape, *input_layers, *convolutions)
    frame[96:104, 236:244] = 255
    return VisualBackProp(load_steering_model("model.keras", steps=steps).model).compute_saliency(frame)[1]


@pytest.mark.parametrize("name", INPUT_LAYERS)
def test_saliency_peaks_at_stimulus(keras, name):
    line = "size=160x80 rows=30:68" if name == "prepare" else None
    saliency = compute_patch_saliency(keras, INPUT_LAYERS[name](keras.layers), line)
    assert np.unravel_index(saliency.argmax(), saliency.shape) == pytest.approx((100, 240), abs=5)
    assert not saliency[:50].any()


def test_saliency_is_none_for_untraceable_model(keras):
    assert compute_patch_saliency(keras, [keras.Sequential([keras.layers.Cropping2D(((50, 20), (0, 0)))])]) is None
