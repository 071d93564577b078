import errno
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import ROOT, make_solid_image, run_script

import model as model_script
from signs_and_steering.console import UserError
from signs_and_steering.steering.models import load_steering_model


def build_tiny_model(keras, *first_layers, shape=(160, 320, 3), output_count=1):
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(output_count, kernel_initializer="ones")]
    return keras.Sequential([keras.Input(shape), *first_layers, *head])


def write_keras_2_model(first_layer, dense_config=None):
    """Write legacy.h5: a Sequential model in Keras 2.0's format, with a loss that Keras 3 cannot deserialize."""
    first_layer["config"] |= {"name": "first", "batch_input_shape": [None, 160, 320, 3], "dtype": "float32"}
    pool = {"class_name": "GlobalAveragePooling2D", "config": {"name": "pool"}}
    dense = {"class_name": "Dense", "config": {"name": "dense_1", "use_bias": False} | (dense_config or {"units": 1})}
    with h5py.File("legacy.h5", "w") as file:
        file.attrs["keras_version"] = np.bytes_("2.0.9")
        file.attrs["model_config"] = np.bytes_(
            json.dumps({"class_name": "Sequential", "config": [first_layer, pool, dense]})
        )
        file.attrs["training_config"] = json.dumps({"loss": "mse"})
        file["model_weights/dense_1/dense_1/kernel:0"] = np.ones((3, 1), np.float32)
        file["model_weights"].attrs["layer_names"] = np.bytes_(["dense_1"])
        file["model_weights/dense_1"].attrs["weight_names"] = np.bytes_(["dense_1/kernel:0"])


def predict_steering(name, rescale=None):
    """Load a model, and return its output for a frame whose values are all 10."""
    return load_steering_model(name, rescale).model.predict_on_batch(make_solid_image(10)[None]).item()


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_load_rejects_or_replaces_lambda_without_executing_it(keras, name):
    model = build_tiny_model(keras, keras.layers.Lambda(lambda x: (os.makedirs("executed", exist_ok=True), x)[1]))
    model.compile("adam", "mse")
    model.save(name)
    os.rmdir("executed")
    with pytest.raises(UserError, match=r"(?s)Lambda.*--rescale 0.00392157 -0.5.*--rescale 0.00784314 -1"):
        predict_steering(name)
    assert predict_steering(name, (0.5, -1)) == pytest.approx(12)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("class_name", "config", "rescale", "expected_steering"),
    [
        ("Cropping2D", {"cropping": [[70, 25], [0, 0]]}, None, 30),
        ("SpatialDropout2D", {"rate": 0.5, "trainable": True, "noise_shape": None}, None, 30),
        ("Lambda", {"function": ["4wEAAAA=", None, None], "function_type": "lambda"}, (0.5, -1), 12),
    ],
)
def test_load_upgrades_keras_2_layers(class_name, config, rescale, expected_steering):
    write_keras_2_model({"class_name": class_name, "config": config})
    assert predict_steering("legacy.h5", rescale) == pytest.approx(expected_steering)


def test_load_rejects_rescale_without_lambda():
    write_keras_2_model({"class_name": "Cropping2D", "config": {"cropping": [[70, 25], [0, 0]]}})
    with pytest.raises(UserError, match="no Lambda"):
        predict_steering("legacy.h5", (1, 0))


def test_load_upgrades_nested_keras_2_sequential():
    write_keras_2_model({"class_name": "Cropping2D", "config": {"cropping": [[70, 25], [0, 0]]}})
    with h5py.File("legacy.h5", "r+") as file:
        inner = {"name": "dense_1", "layers": json.loads(file.attrs["model_config"])["config"]}
        frame = {"name": "frame", "batch_input_shape": [None, 160, 320, 3]}
        layers = [
            {"class_name": "InputLayer", "name": "frame", "config": frame, "inbound_nodes": []},
            {"class_name": "Sequential", "name": "dense_1", "config": inner, "inbound_nodes": [[["frame", 0, 0, {}]]]},
        ]
        outer = {"name": "outer", "input_layers": [["frame", 0, 0]], "output_layers": [["dense_1", 1, 0]]}
        file.attrs["model_config"] = json.dumps({"class_name": "Model", "config": {"layers": layers} | outer})
    assert predict_steering("legacy.h5") == pytest.approx(30)


@pytest.mark.parametrize(
    ("layer", "expected_name"),
    [
        ({"class_name": "TFSMLayer", "config": {"filepath": "."}}, "TFSMLayer"),
        ({"class_name": "MyLayer", "config": {}}, "MyLayer"),
        ({"class_name": "Dense", "module": "colorsys", "config": {"units": 1}}, "Dense"),
        (
            {
                "class_name": "Activation",
                "config": {"activation": {"class_name": "function", "module": "os", "config": "getcwd"}},
            },
            "getcwd",
        ),
    ],
    ids=["external file", "custom layer", "non-Keras module", "non-Keras function"],
)
def test_load_rejects_non_stock_layer(layer, expected_name):
    write_keras_2_model(layer)
    with pytest.raises(UserError, match=f"contains '{expected_name}', which is not a stock layer"):
        predict_steering("legacy.h5")


def test_load_error_names_specific_cause(keras, color_model_path):
    write_keras_2_model({"class_name": "Flatten", "config": {}}, {"output_dim": 1, "W_regularizer": None})
    build_tiny_model(keras).save_weights("only.weights.h5")
    build_tiny_model(keras, shape=(66, 200, 3)).save("small.h5")
    build_tiny_model(keras, output_count=2).save("two.h5")
    Path("partial.h5").write_bytes(color_model_path.read_bytes()[:3000])
    Path("model.json").write_text("{}")
    Path("pointer.h5").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 761160\n")
    expected_causes = {
        "pointer.h5": "git lfs pull",
        "legacy.h5": "Keras 1",
        "only.weights.h5": "has weights only",
        "small.h5": r"input shape is \(66, 200, 3\)",
        "two.h5": r"output shape is \(2,\), not one steering",
        "partial.h5": "corrupt.*truncated file",
        "model.json": "not a complete .h5 or .keras",
        "absent.h5": "no model file",
    }
    for name, cause in expected_causes.items():
        with pytest.raises(UserError, match=cause):
            predict_steering(name)


def test_load_reads_metadata_despite_wrong_suffix(color_model_path):
    shutil.copy(color_model_path, "modèle.keras")
    assert load_steering_model("modèle.keras").metadata.trained_on == "<b>colors</b>"


def test_load_reports_import_error_instead_of_corrupt_file(monkeypatch):
    Path("keras.py").write_text("raise AttributeError('NumPy is too new')")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    stderr = run_script("sign_classifier.py", "--predict", "new_images", expect_success=False).stderr
    assert "cannot import Keras (AttributeError: NumPy is too new)" in stderr
    assert "corrupt" not in stderr


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_load_rejects_rescale_for_cropping_lambda(keras, name):
    layers = keras.layers
    crop = layers.Lambda(lambda x: x[:, 60:135])
    keras.Sequential([keras.Input((160, 320, 3)), crop, layers.Flatten(), layers.Dense(1)]).save(name)
    with pytest.raises(UserError, match=r"(?s)Lambda layer.*Cropping2D.*if that layer only rescales"):
        predict_steering(name)
    with pytest.raises(UserError, match="also crops or resizes, so --rescale cannot replace it"):
        predict_steering(name, (1, 0))


def test_init_error_omits_unavailable_rescale_option(keras, recording_directory):
    build_tiny_model(keras, keras.layers.Lambda(lambda x: x / 255)).save("legacy.h5")
    with pytest.raises(SystemExit, match="Lambda") as exit_info:
        model_script.main(["--data", recording_directory, "--init", "legacy.h5"])
    assert "--rescale" not in str(exit_info.value)


def test_load_accepts_stock_operations_and_named_output(keras):
    frame = keras.Input((160, 320, 3))
    steering = keras.ops.tanh(keras.ops.mean(frame[:, 60:135] / 20, axis=(1, 2, 3)))
    keras.Model(frame, {"steering": steering}).save("model.keras")
    assert predict_steering("model.keras") == pytest.approx(np.tanh(0.5), abs=1e-3)


def test_load_reports_full_temporary_directory(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(UserError, match=r"^cannot write in the temporary directory .*No space"):
        predict_steering("pretrained")


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_load_rejects_oversized_model_before_allocating(keras):
    layers = keras.layers
    model = keras.Sequential([keras.Input((1000,)), layers.Dense(77), layers.Dense(1)])
    model.save("wide.h5")
    with h5py.File("wide.h5", "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"units": 77', '"units": 1500000')
    model.save("small.keras")
    with zipfile.ZipFile("small.keras") as source, zipfile.ZipFile("wide.keras", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"units": 77', b'"units": 1500000'))
    build_tiny_model(keras, layers.Resizing(20_000, 20_000)).save("resized.h5")
    build_tiny_model(keras).save("sparse.h5")
    with h5py.File("sparse.h5", "r+") as file:
        file.create_dataset("model_weights/sparse", (400_000_000,), "f4")
    code = """
import sys
from signs_and_steering import console, model_io
for name in sys.argv[1:]:
    try:
        model_io.load_model(name)
    except console.UserError:
        print("rejected")
model_io.load_model("pretrained/model.h5")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    paths = [Path(name).absolute() for name in ("wide.h5", "wide.keras", "resized.h5", "sparse.h5")]
    *outcomes, peak_kb = subprocess.check_output([sys.executable, "-c", code, *paths], cwd=ROOT, text=True).split()
    assert outcomes == ["rejected"] * 4
    assert int(peak_kb) < 1_500_000
