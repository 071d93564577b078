"""Run the examples in docs/changing.md unchanged."""

import inspect
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

import model
import sign_classifier
from signs_and_steering import config, image_io
from signs_and_steering.signs.classifier import load_classifier
from signs_and_steering.signs.prediction import classify_files
from signs_and_steering.steering.models import load_steering_model

PAGE = (ROOT / "docs" / "changing.md").read_text(encoding="utf-8")
STEERING_MODEL, SIGN_MODEL, FEATURE_MAPS, LITERT = re.findall(r"(?s)```python\n(.*?)```", PAGE)


@pytest.fixture(autouse=True)
def clone_layout(keras, monkeypatch, temporary_cwd):
    for directory in ("pretrained", "new_images"):
        shutil.copytree(ROOT / directory, directory)
    for script in (model, sign_classifier):
        monkeypatch.setattr(script, "build", script.build)  # This restores it after the test.


@pytest.mark.parametrize("script", [model, sign_classifier])
def test_set_example_changes_architecture(script):
    (assignments,) = re.findall(rf"python {script.__name__}\.py --set (.*)", PAGE)
    default = script.RECIPES["fast"]
    overridden = replace(default, **config.parse_overrides(default, shlex.split(assignments)))
    assert script.build(overridden).count_params() != script.build(default).count_params()


@pytest.mark.parametrize("script", [model, sign_classifier])
def test_tensorboard_line_uses_only_names_in_scope(script):
    (line,) = re.findall(r"keras\.callbacks\.TensorBoard.*", PAGE)
    scope = vars(script) | dict.fromkeys(inspect.signature(script.train).parameters, Path("run"))
    (callback,) = eval(line, scope)
    assert Path(callback.log_dir) == Path("run/tensorboard")
    assert "callbacks=[" in inspect.getsource(script.train)


def test_custom_steering_model(recording_directory, monkeypatch):
    monkeypatch.setitem(model.RECIPES, "fast", replace(model.RECIPES["fast"], epoch_samples=64))
    shutil.copytree(recording_directory, "my_laps")
    exec(STEERING_MODEL, {})
    assert type(load_steering_model("mine.h5").model.operations[-1]).__name__ == "Tanh"


def test_custom_sign_model(custom_signs):
    exec(SIGN_MODEL, {})
    classifier = load_classifier("my_run/signs.keras")
    assert classifier.input_size == (30, 30)
    assert classify_files(classifier, [custom_signs / "stopp" / "IMG_2000.png"])[0]["top5"][0]["name"] == "stopp"
    assert "test_accuracy" not in json.loads(Path("my_run/metrics.json").read_text())["results"]


def test_feature_maps():
    exec(FEATURE_MAPS, {})
    assert image_io.read_image(Path("feature_maps.png")).std() > 30


def test_litert_export():
    exec(LITERT, {})
    content = Path("model.tflite").read_bytes()
    assert content[4:8] == b"TFL3"
    assert load_steering_model("pretrained").model.get_weights()[1].astype(np.float32).tobytes() in content
