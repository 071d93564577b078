import errno
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import ROOT, assert_clean_output, create_symlink, make_recording, run_script, wait_until

import model
import replay
from signs_and_steering import config, model_io
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.steering import car, dataset, figures, labels, view_synthesis
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.labels import PursuitTarget, compute_label
from signs_and_steering.steering.models import load_steering_model, split_at_crop
from signs_and_steering.steering.recipes import FAST, ORIGINAL, RECIPES, PoseRecipe
from signs_and_steering.steering.recording import read_recording
from signs_and_steering.steering.view_synthesis import CropRegion, ViewSynthesizer

SHORT_RUN_OPTIONS = ["--set", "epochs=1", "epoch_samples=24", "batch_size=8"]


@pytest.fixture(scope="module")
def recording(recording_directory):
    return read_recording([recording_directory])


@pytest.fixture
def run_short_training(monkeypatch):
    """Run model.main for one epoch of three small batches, without the data figures, and load its output."""
    monkeypatch.setattr(model, "plot_training_data", lambda *_: None)

    def run_training(*arguments):
        model.main([*arguments, *SHORT_RUN_OPTIONS])
        return load_steering_model("model.h5")

    return run_training


def disable_augmentation(recipe):
    return config.isolate_augmentations(recipe, figures.NEUTRAL_VALUES)["none"]


def flatten_weights(keras_model):
    return np.concatenate([weights.ravel() for weights in keras_model.get_weights()])


def read_metrics():
    return json.loads(Path("out/metrics.json").read_text())


def test_build_original_has_published_parameter_count():
    assert model.build(ORIGINAL).count_params() == 770_619


def test_sample_shifted_frame_corrects_for_camera(recording):
    straight, rng = replace(recording, steering=np.zeros(len(recording))), np.random.default_rng(0)
    frames = [read_frame(path) for path in recording.frame_paths[0]]
    steering_by_camera = {}
    for _ in range(20):
        sample = model.sample_shifted_frame(straight, replace(ORIGINAL, shift_px=(0, 0)), CropRegion(), 0, rng)
        camera = [np.array_equal(sample.render_image(False), frame) for frame in frames].index(True)
        steering_by_camera[camera] = sample.steering
    assert steering_by_camera == {0: 0, 1: 0.2, 2: -0.2}


def test_sample_shifted_frame_corrects_for_shift(recording):
    straight, rng = replace(recording, steering=np.zeros(len(recording))), np.random.default_rng(0)
    recipe = replace(ORIGINAL, side_cameras=False, shift_px=(100, 0))
    for _ in range(5):
        sample = model.sample_shifted_frame(straight, recipe, CropRegion(), 0, rng)
        unshifted = np.roll(sample.render_image(False), -round(sample.steering / 0.007), axis=1)
        assert np.abs(unshifted.astype(int) - read_frame(recording.frame_paths[0, 0]))[:, 100:220].mean() < 2


def test_compute_label_steers_toward_path():
    centered = PursuitTarget(0, 9, recovery=0.5, off_center_m=0)
    in_lane = centered._replace(off_center_m=2)
    assert compute_label(in_lane, -2, 0) == 0 > compute_label(in_lane, 0, 0)
    assert compute_label(centered, 0, 0) == 0
    assert compute_label(centered, 0.8, 0) == -compute_label(centered, -0.8, 0) < -0.05
    assert compute_label(centered, 0, 0.1) == -compute_label(centered, 0, -0.1) < -0.05
    assert compute_label(centered, 0, 0, car.compute_curvature(0.1)) == pytest.approx(0.1, abs=0.002)
    near, far = (compute_label(centered._replace(recovery=0.15), offset_m, 0) for offset_m in (-0.5, -2))
    assert far > 8 * near > 0  # Recovery grows faster than the offset.


def test_compute_targets_treats_weaving_as_offset():
    distance_m, wavenumber = np.arange(0, 200, 0.1), 2 * np.pi / 12
    offset_m, heading_rad = 0.2 * np.cos(wavenumber * distance_m), -0.2 * wavenumber * np.sin(wavenumber * distance_m)
    steering = np.arctan(-offset_m * wavenumber**2 * car.WHEELBASE_M) / car.MAX_WHEEL_ANGLE_RAD
    # At 0.1 m/s, the steering lag covers a negligible distance.
    targets = labels.compute_targets(make_recording(steering, 0.1 / car.MS_PER_MPH, 10 * distance_m), FAST)
    for row in range(900, 1020, 10):
        center_line_target = PursuitTarget(0, targets[row].ahead_m, targets[row].recovery, 0)
        expected = compute_label(center_line_target, offset_m[row], heading_rad[row])
        assert compute_label(targets[row], 0, 0) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("rows_per_s", [8, 15])
def test_compute_targets_smooths_keyboard_steering(rows_per_s):
    key_presses = np.tile([0.4, 0, 0, 0], 100)
    targets = labels.compute_targets(make_recording(key_presses, 24, np.arange(400) / rows_per_s), FAST)
    steering = np.array([compute_label(target, 0, 0) for target in targets])[20:-20]
    assert steering.mean() == pytest.approx(0.11, abs=0.015)
    assert steering.std() < key_presses.std() / 2.5  # The remainder corrects the real oscillation of the heading.


def build_sequential(*first_layers):
    layers = keras.layers
    last_layers = [layers.Rescaling(1 / 255), layers.Conv2D(4, 5, 4), layers.Flatten(), layers.Dense(1)]
    return keras.Sequential([keras.Input(car.FRAME_SHAPE), *first_layers, *last_layers])


def build_with_slicing():
    frame = keras.Input(car.FRAME_SHAPE, name="frame")
    x = keras.layers.Flatten()(frame[:, 60:135:5, ::8][..., ::-1] / 255 - 0.5)
    return keras.Model({"frame": frame}, {"steering": keras.ops.tanh(keras.layers.Dense(1)(x))})


def build_with_skip_connection():
    frame, pooling = keras.Input(car.FRAME_SHAPE), keras.layers.GlobalAveragePooling2D
    features = keras.layers.Concatenate()([pooling()(keras.layers.Cropping2D(50)(frame)), pooling()(frame)])
    return keras.Model(frame, keras.layers.Dense(1)(features / 255))


# Each builder, and the expected height and width of the generator's images.
ARCHITECTURES = {
    "fast": (lambda: model.build(FAST), (40, 72)),
    "original": (lambda: model.build(ORIGINAL), (80, 320)),
    "uneven pooling": (lambda: model.build(replace(FAST, rows=(50, 135), shrink=(2, 3))), (85, 288)),
    "hood visible": (lambda: build_sequential(keras.layers.Cropping2D(((70, 10), (30, 6)))), (80, 284)),
    "resize first": (lambda: build_sequential(keras.layers.Resizing(80, 160), keras.layers.Cropping2D(9)), (160, 320)),
    "slicing": (build_with_slicing, (160, 320)),
    "skip connection": (build_with_skip_connection, (160, 320)),
}


def mirror_world(frame):
    """Flip a frame about the car's axis: rectify it, flip it, and restore the camera's mounting error."""
    flip = [[-1, 0, car.FRAME_WIDTH - 1], [0, 1, 0], [0, 0, 1]]
    matrix = car.PIXEL_TO_FRAME @ flip @ np.linalg.inv(car.PIXEL_TO_FRAME)
    road = cv2.warpPerspective(frame[: car.HOOD_ROW], matrix, frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    return np.vstack([road[: car.HOOD_ROW], frame[car.HOOD_ROW :, ::-1]])


def assert_matches_frame(image, frame, crop_region):
    """Resampling blurs a view slightly, but it must match `frame` better than `frame` shifted by two pixels."""
    errors = [
        np.abs(image.astype(int) - crop_region.crop_frame(np.roll(frame, px, axis=1))).mean() for px in (0, -2, 2)
    ]
    assert errors[0] < min(2.5, *errors[1:])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_generator_pixels_match_inference_pixels(recording, name):
    build, expected_size = ARCHITECTURES[name]
    keras.utils.set_random_seed(0)
    full_model, rng = model_io.convert_to_functional(build()), np.random.default_rng(0)
    crop_region, cropped_model = split_at_crop(full_model)
    frame = read_frame(recording.frame_paths[5, 0])
    expected_output = float(full_model(frame[None])[0, 0])
    assert float(cropped_model(crop_region.crop_frame(frame)[None])[0, 0]) == pytest.approx(expected_output, abs=3e-3)
    for recipe in map(disable_augmentation, RECIPES.values()):
        sample = model.create_sampler(recording, recipe, ViewSynthesizer(crop_region, is_recording=True))(5, rng)
        image, steering = model.augment_sample(sample, replace(recipe, flip=0), crop_region, rng)
        flipped, flipped_steering = model.augment_sample(sample, replace(recipe, flip=1), crop_region, rng)
        assert (image.shape[:2], steering, flipped_steering) == (expected_size, sample.steering, -sample.steering)
        assert_matches_frame(image, frame, crop_region)
        assert_matches_frame(
            flipped, mirror_world(frame) if isinstance(recipe, PoseRecipe) else frame[:, ::-1], crop_region
        )


@pytest.mark.parametrize("name", ["hood visible", "slicing"])
def test_train_custom_model_in_thread(run_short_training, recording_directory, monkeypatch, name):
    custom_model = ARCHITECTURES[name][0]()
    initial_weights = flatten_weights(custom_model)
    monkeypatch.setattr(model, "build", lambda _: custom_model)
    thread = threading.Thread(target=run_short_training, args=["--data", recording_directory])
    thread.start()
    thread.join()
    assert not np.array_equal(flatten_weights(custom_model), initial_weights)
    for loaded in (load_steering_model("model.h5").model, keras.models.load_model("model.h5")):
        assert np.array_equal(flatten_weights(loaded), flatten_weights(custom_model))


def test_train_rejects_incompatible_model(run_short_training, recording_directory, monkeypatch):
    class Custom(keras.layers.Layer):
        def call(self, x):
            return x

    builders = {
        "Lambda.*keras.ops": lambda _: build_sequential(keras.layers.Lambda(lambda x: x)),
        "'Custom', which is not a stock layer": lambda _: build_sequential(Custom()),
        r"\(66, 200, 3\)": lambda _: keras.Sequential([keras.Input((66, 200, 3)), keras.layers.Dense(1)]),
        "keras.Input": lambda _: keras.Sequential([keras.layers.Dense(1)]),
        "not one steering": lambda _: keras.Sequential([keras.Input(car.FRAME_SHAPE), keras.layers.Dense(1)]),
        r"build\(recipe\) failed": lambda recipe, build=model.build: build(replace(recipe, rows=(60, 70))),
    }
    for expected_error, build in builders.items():
        monkeypatch.setattr(model, "build", build)
        with pytest.raises(SystemExit, match=expected_error):
            run_short_training("--data", recording_directory)
    assert os.listdir() == []


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_generate_batches_anneals_bias(recipe):
    def draw_sample(row, rng):
        return model.Sample(rng.choice([0, 1]), lambda _: np.zeros((2, 320, 3), np.uint8))

    recipe = replace(disable_augmentation(recipe), epochs=5, epoch_samples=2000, batch_size=2000)
    batches = model.generate_batches(draw_sample, [0], recipe, CropRegion(range(2)), seed=0)
    biases = np.maximum(1 / np.arange(1, 6), recipe.min_bias)
    assert [np.mean(steering == 0) for _, steering in batches] == pytest.approx(biases / (1 + biases), abs=0.03)


def test_split_rows_holds_out_contiguous_segments():
    recording = make_recording(np.arange(5000), 20, np.arange(5000) / 10)
    train_rows, validation_rows = dataset.split_rows(recording, FAST, np.random.default_rng(0))
    assert sorted([*train_rows, *validation_rows]) == list(range(5000))
    segments = dataset.select_rows(recording, validation_rows).split_segments()
    assert [set(np.diff(segment.steering)) for segment in segments] == [{1}] * 5
    with pytest.raises(UserError, match="too short"):
        dataset.split_rows(recording[:30], FAST, np.random.default_rng(0))


def test_train_reports_settings_and_failed_baseline(run_short_training, recording_directory, capsys):
    run_short_training(
        "--data", recording_directory, "--off-centre", 1.5, "--out", "out", "--set", "learning_rate=0", "shadow=0"
    )
    output = capsys.readouterr().out
    assert "does not beat never steering" in output
    assert "To drive" not in output
    settings = read_metrics()["settings"]
    assert settings.keys() > asdict(FAST).keys()
    assert (settings["shadow"], settings["epochs"], settings["off_centre_m"]) == (0, 1, [1.5])
    assert "| off_centre_m | [1.5] |" in Path("out/summary.md").read_text()
    assert Path("out/history.csv").read_text().startswith("epoch,loss,validation_loss\n")


def test_train_on_short_segments(run_short_training, recording_directory, capsys):
    create_symlink("IMG", recording_directory / "IMG")
    rows = (recording_directory / "driving_log.csv").read_text().splitlines(keepends=True)
    Path("driving_log.csv").write_text("".join(row for index, row in enumerate(rows) if index % 12 < 6))
    run_short_training("--data", "driving_log.csv")
    assert "The verdict uses only the loss" in capsys.readouterr().err


def test_train_reports_error_from_prefetch_thread(run_short_training, recording_directory, monkeypatch):
    def read_frame_on_main_thread(path):
        if threading.current_thread() is not threading.main_thread():
            raise UserError(f"{path}: the file is corrupt")
        return read_frame(path)

    monkeypatch.setattr(view_synthesis, "read_frame", read_frame_on_main_thread)
    with pytest.raises(SystemExit, match=r"^error: \S+jpg: the file is corrupt$"):
        run_short_training("--data", recording_directory)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gtsrb", False), ("traffic-signs-data.zip", False), ("assignment3.zip", True), ("design", True)],
)
def test_may_contain_recording(name, expected):
    Path(name).touch()
    assert dataset.may_contain_recording(Path()) == expected


def test_train_on_real_lake_recording(sample_data):
    lake = sample_data / "lake"
    result = run_script("model.py", "--data", lake, "--set", "epochs=1", "epoch_samples=8000", "--out", "out")
    assert result.stdout.strip().endswith("drive.py model.h5 run1")
    assert "Replay on the validation segments" in result.stderr
    trained = keras.models.load_model("model.h5")
    assert keras.models.model_from_json(Path("model.json").read_text()).count_params() == trained.count_params()
    assert replay.score(trained.predict_on_batch, lake)["departures"] == 0
    assert read_metrics()["data"]["rows"] == 360
    assert {"steering.png", "augmentation.jpg", "curves.png", "summary.md"} < set(os.listdir("out"))


def test_train_is_reproducible_and_init_resumes(run_short_training, recording_directory):
    first, repeated, other = (
        flatten_weights(run_short_training("--data", recording_directory, "--seed", seed).model) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert np.array_equal(first, flatten_weights(load_steering_model("model-1.h5").model))
    tuned, metadata = run_short_training("--data", recording_directory, "--init", "model.h5")
    assert 0 < np.abs(flatten_weights(tuned) - other).mean() < np.abs(first - other).mean() / 10
    assert ", after " in metadata.trained_on
    with pytest.raises(SystemExit, match=r"shrink.*its own architecture"):
        run_short_training("--data", recording_directory, "--init", "model.h5", "--set", "shrink=2,2")


def test_init_keeps_its_architecture(run_short_training, recording_directory):
    keras.utils.set_random_seed(0)
    base = model.build(replace(FAST, widths=(24, 36, 48), side_crop_px=0))
    model_io.save_model(base, "base.h5", model_io.ModelMetadata())
    tuned, metadata = run_short_training("--data", recording_directory, "--init", "base.h5", "--out", "out")
    assert 0 < np.abs(flatten_weights(tuned) - flatten_weights(base)).mean() < np.abs(flatten_weights(base)).mean() / 10
    assert metadata.trained_on.endswith(", after base.h5")
    assert "widths" not in read_metrics()["settings"]
    with pytest.raises(SystemExit, match=r"signs\.keras cannot steer"):
        run_short_training("--data", recording_directory, "--init", ROOT / "pretrained/signs.keras")


def test_train_original_on_center_only_log(run_short_training, recording):
    Path("IMG").mkdir()
    for path in recording.frame_paths[:60, 0]:
        path.copy_into("IMG")
    Path("driving_log.csv").write_text("".join(f"{path.name},0.1,1,0,20\n" for path in recording.frame_paths[:60, 0]))
    assert run_short_training("--data", ".", "--recipe", "original").model.count_params() == 770_619


def test_train_uses_built_in_tracks_only_without_driving_data(run_short_training, monkeypatch, capsys):
    monkeypatch.setattr(model, "BUILT_IN_TRACK_IDS", [1000])
    Path("data/gtsrb").mkdir(parents=True)
    Path("data/gtsrb/Train.csv").touch()
    assert run_short_training().metadata.trained_on.endswith("built-in tracks only")
    assert "BUILT-IN TRACKS" in capsys.readouterr().err
    Path("data/laps.zip").touch()
    with pytest.raises(SystemExit, match="not a recording"):
        run_short_training()


def test_train_rejects_unwritable_model_path_first(recording_directory):
    Path("file").touch()
    result = run_script("model.py", "--data", recording_directory, "--model", "file/model.h5", expect_success=False)
    assert "cannot write" in result.stderr
    assert os.listdir() == ["file"]


def test_full_disk_preserves_existing_model(run_short_training, recording_directory, monkeypatch):
    def fail_on_architecture(path, *_, **__):
        if path.name == "model.json":
            raise OSError(errno.ENOSPC, "No space left on device")

    Path("model.h5").write_text("existing")
    monkeypatch.setattr(Path, "write_text", fail_on_architecture)
    with pytest.raises(SystemExit, match="No space"):
        run_short_training("--data", recording_directory, "--out", "out")
    assert Path("model.h5").read_text() == "existing"
    assert load_steering_model("out/best.h5").model.name == "steering"


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_signal_preserves_existing_model_and_checkpoint(recording_directory, signal_name):
    Path("model.h5").write_text("existing")
    options = ["--data", recording_directory, "--out", "out", "--set", "epochs=9999", "epoch_samples=64"]
    with subprocess.Popen([sys.executable, ROOT / "model.py", *options], stderr=subprocess.PIPE, text=True) as process:
        wait_until(Path("out/best.h5").exists)
        process.send_signal(getattr(signal, signal_name))
        assert_clean_output(stderr := process.communicate(timeout=30)[1])
    if signal_name == "SIGINT":
        assert process.returncode == 130
        assert f"The best model so far is {Path('out/best.h5')}." in stderr
    assert Path("model.h5").read_text() == "existing"
    assert load_steering_model("out/best.h5").model.name == "steering"
