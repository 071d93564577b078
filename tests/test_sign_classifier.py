import json
import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, make_solid_image, run_script, save_image
from PIL import Image, ImageDraw, ImageFont

import sign_classifier
import sign_finder
import util
from signs_and_steering import plotting
from signs_and_steering.image_io import read_image
from signs_and_steering.signs import evaluation, figures, gtsrb, prediction, synthesis
from signs_and_steering.signs.classifier import CONFIDENCE_THRESHOLD, Classifier, fit_temperature, load_classifier
from signs_and_steering.signs.dataset import Example
from signs_and_steering.signs.recipes import FAST, ORIGINAL

SIGN_PATHS = sorted((ROOT / "new_images").glob("[0-9][0-9]-*.jpg"))
SIGN_LABELS = [int(path.name[:2]) for path in SIGN_PATHS]


@pytest.fixture(scope="module")
def pretrained_classifier():
    return load_classifier("pretrained")


@pytest.fixture
def train_one_epoch(monkeypatch):
    """A function that runs `main` for one short epoch without figures, and returns the classifier and the metrics."""
    monkeypatch.setattr(figures, "plot_training_data", lambda *_: None)
    monkeypatch.setattr(plotting, "plot_training_curves", lambda *_: None)
    Path("new_images").mkdir()

    def run_training(*arguments, sample_count=64):
        options = ["--epochs", 1, "--set", f"min_epoch_samples={sample_count}", "batch_size=16"]
        sign_classifier.main([*arguments, "--out", "out", *options])
        return load_classifier("out/signs.keras"), json.loads(Path("out/metrics.json").read_text())

    return run_training


def predict_probabilities(classifier, images):
    return prediction.classify_images(classifier, images, [None] * len(images)).probabilities


def test_build_original_matches_published_parameter_count():
    assert sign_classifier.build(ORIGINAL).count_params() == 9_209_323


def test_build_applies_l2_to_convnet():
    assert len(sign_classifier.build(replace(FAST, l2=1e-4)).losses) == len(FAST.widths) + 1


def test_generate_batches_oversamples_once_for_original_recipe():
    images = np.random.default_rng(0).integers(256, size=(7, 32, 32, 3), dtype=np.uint8)
    examples = [Example("", image, label, "") for image, label in zip(images, [1] * 5 + [4] * 2, strict=True)]
    recipe = replace(ORIGINAL, samples_per_class=20, epochs=2)
    batches = sign_classifier.generate_batches(examples, recipe, seed=0, output_count=43, steps_per_epoch=1)
    (first_epoch, targets), (second_epoch, _) = batches
    assert targets.sum(axis=0)[[1, 4]].tolist() == [20, 20]
    assert sorted(map(bytes, first_epoch)) == sorted(map(bytes, second_epoch))
    assert len(set(map(bytes, first_epoch))) == 40
    assert set(map(bytes, images)) < set(map(bytes, first_epoch))


def test_augment_image_relabels_flipped_arrow_and_preserves_speed_limit():
    image = np.concatenate([make_solid_image(200, 24, 48), make_solid_image(20, 24, 48)], axis=1)
    recipe, rng = replace(FAST, synthetic_sign=0), np.random.default_rng(0)
    samples = [sign_classifier.augment_image(image, 33, recipe, rng) for _ in range(200)]
    for expected_label, direction in ((33, 1), (34, -1)):
        mean_image = np.mean([augmented for augmented, label in samples if label == expected_label], axis=0)
        assert direction * (mean_image[:, :20].mean() - mean_image[:, 28:].mean()) > 50
    assert {sign_classifier.augment_image(image, 2, recipe, rng)[1] for _ in range(200)} == {2, recipe.classes}


@pytest.mark.parametrize("shape", [(48, 48), (8, 8), (31, 70)])
def test_synthesize_sign_preserves_shape_and_includes_known_classes(shape):
    rng, counts = np.random.default_rng(0), Counter()
    for label in np.tile(range(43), 12):
        image = util.generate_noise(rng, shape[1], shape[0], grid_size=int(rng.integers(1, 5)))
        synthetic_image, new_label = synthesis.synthesize_sign(image, label, rng)
        assert (synthetic_image.shape, synthetic_image.dtype) == (image.shape, np.uint8)
        counts[new_label] += label in gtsrb.PROHIBITORY and new_label != label
    assert 20 < sum(counts[label] for label in gtsrb.SPEED_LIMITS.values()) < counts[synthesis.UNKNOWN]


def test_compute_metrics_matches_known_values():
    class StubModel:
        """Predicts an image's red value as the class, with its green value as the confidence in percent."""

        input_shape = (None, 4, 4, 3)

        def predict_on_batch(self, images):
            confidence = images[:, 0, 0, 1:2] / 100
            return np.where(np.arange(3) == images[:, 0, 0, :1], confidence, (1 - confidence) / 2)

    cases = [(0, 0, 90)] * 6 + [(0, 1, 90)] * 2 + [(1, 1, 50), (2, 1, 50)]  # Label, prediction, confidence.
    examples = [Example("", make_solid_image((red, green, 0), 4, 4), label, "") for label, red, green in cases]
    result = evaluation.evaluate_classifier(Classifier(StubModel(), {"0": "a", "1": "b", "2": "c"}), iter(examples))
    expected = {"pictures": 10, "accuracy": 0.7, "mistakes": 3, "sure_mistakes": 2, "unsure": 0.2}
    expected |= {"one_pass_accuracy": 0.7, "calibration_error": 0.8 * (0.9 - 0.75)}
    assert evaluation.compute_metrics(result) == pytest.approx(expected)
    class_metrics = evaluation.compute_class_metrics(result)
    assert class_metrics["most_confused"][0] == {"sign": "a", "read_as": "b", "count": 2}
    assert class_metrics["per_class"]["b"] == {"precision": 0.25, "recall": 1}


def test_fit_temperature_recovers_known_value():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (4000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    underconfident = np.exp(logits / 2) / np.exp(logits / 2).sum(axis=1, keepdims=True)
    assert fit_temperature(underconfident, labels)[1] == pytest.approx(0.5, rel=0.08)


def test_fit_temperature_limits_confidence_without_validation_errors():
    labels = np.arange(1000) % 10
    probabilities = 0.9 * np.eye(10)[labels] + 0.01
    loss, temperature = fit_temperature(probabilities, labels)
    scaled = probabilities[0] ** (1 / temperature)
    assert scaled.max() / scaled.sum() == pytest.approx(0.999, abs=0.0005)
    assert loss == pytest.approx(0.009, abs=0.002)


def test_train_is_deterministic_for_seed(train_one_epoch, tiny_gtsrb):
    first, second = (train_one_epoch("--data", tiny_gtsrb, "--seed", 5)[0].model.get_weights() for _ in range(2))
    assert all(map(np.array_equal, first, second, strict=True))


def test_train_fine_tunes_evaluates_and_resumes_custom_classes(train_one_epoch, custom_signs, capsys):
    shutil.copytree(custom_signs, "data/train")
    save_image("data/test/stopp/new.png", util.flip_horizontally(read_image(custom_signs / "stopp/IMG_2000.png")))
    shutil.copy(custom_signs / "stopp/IMG_2001.png", "data/test/stopp/copy.png")
    Path("new_images/corrupt.png").write_text("not an image")
    classifier, metrics = train_one_epoch("--data", "data", "--init", "pretrained", sample_count=640)
    assert sorted(classifier.class_names) == ["Vorfahrt gewähren", "stopp", "止まれ"]
    assert (metrics["results"]["test_pictures"], metrics["results"]["test_accuracy"]) == (1, 1)
    assert (metrics["settings"]["mirror"], metrics["settings"]["synthetic_sign"]) == (0, 0)
    assert "also in training: " + str(Path("data/test/stopp/copy.png")) in capsys.readouterr().err

    shutil.copy("out/signs.keras", "first.keras")
    sign_classifier.main(["--evaluate", "--data", custom_signs, "--model", "first.keras", "--json"])
    assert json.loads(capsys.readouterr().out)["mistakes"] == 0
    resumed, _ = train_one_epoch("--data", "data", "--init", "first.keras", "--set", "learning_rate=0")
    assert np.array_equal(resumed.model.get_weights()[-2], classifier.model.get_weights()[-2])
    with pytest.raises(SystemExit, match="does not have these classes"):
        sign_classifier.main(["--evaluate", "--data", custom_signs])


@pytest.mark.parametrize(("shape", "output_count", "activation"), [((32, 32), 43, "softmax"), ((20, 36), 44, None)])
def test_train_accepts_custom_model(train_one_epoch, tiny_gtsrb, keras, monkeypatch, shape, output_count, activation):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(output_count, activation)]
    monkeypatch.setattr(sign_classifier, "build", lambda _: keras.Sequential([keras.Input((*shape, 3)), *layers]))
    classifier, metrics = train_one_epoch("--data", tiny_gtsrb)
    assert (classifier.input_size, bool(metrics["settings"]["negative_sample"])) == (shape, output_count > 43)
    assert np.array_equal(classifier.model.get_weights()[0], layers[-1].get_weights()[0])


@pytest.mark.parametrize(
    ("channel_count", "output_count", "activation", "expected_cause"),
    [
        (1, 43, "softmax", r"input shape is \(9, 9, 1\), but images have shape \(9, 9, 3\)"),
        (3, 10, "softmax", "43 classes"),
        (3, 43, "sigmoid", "End the model with a softmax"),
    ],
)
def test_train_rejects_incompatible_model(
    train_one_epoch, tiny_gtsrb, keras, monkeypatch, channel_count, output_count, activation, expected_cause
):
    layers = [keras.Input((9, 9, channel_count)), keras.layers.Flatten(), keras.layers.Dense(output_count, activation)]
    monkeypatch.setattr(sign_classifier, "build", lambda _: keras.Sequential(layers))
    with pytest.raises(SystemExit, match=expected_cause):
        train_one_epoch("--data", tiny_gtsrb)
    assert not Path("out").exists()


def test_train_learns_gtsrb_sample(sample_data):
    data_arguments = ["--data", sample_data / "gtsrb"]
    stdout = run_script("sign_classifier.py", *data_arguments, "--epochs", 2, "--out", "out").stdout
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["data"]["train"] + metrics["data"]["validation"] == 1032
    assert metrics["results"]["test_accuracy"] > 0.3  # A random classifier scores 0.02.
    assert len(metrics["per_class"]) == 43
    assert "14-stop.jpg" in stdout
    assert stdout.strip().endswith(f"--model {Path('out/signs.keras')}")
    figure_names = {"classes.png", "confusion.png", "curves.png", "mistakes.jpg", "top5.jpg"}
    assert figure_names | {"history.csv", "signs.keras"} < set(os.listdir("out"))
    result = run_script("sign_classifier.py", "--evaluate", *data_arguments, "--model", "out/signs.keras", "--json")
    assert json.loads(result.stdout)["accuracy"] == metrics["results"]["test_accuracy"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--predict new_images --epochs 3", "--epochs is not used with --predict"),
        ("--predict new_images --data my_signs", "--data is not used"),
        ("--predict new_images --seed 0", "--seed is not used"),
        ("--evaluate --set dropout=0", "--set is not used"),
        ("--data my_signs --set mirror=0.5", "only to GTSRB"),
        ("--data my_signs --init pretrained --set widths=8,8", "its own architecture"),
    ],
)
def test_main_rejects_unused_option(custom_signs, capsys, arguments, expected_message):
    with pytest.raises(SystemExit) as exit_info:
        sign_classifier.main(arguments.split())
    assert expected_message in capsys.readouterr().err + str(exit_info.value)


def test_predict_prints_result_when_figure_is_unwritable(capsys):
    Path("runs").write_text("not a directory")
    sign_classifier.main(["--predict", ROOT / "new_images/14-stop.jpg"])
    output = capsys.readouterr()
    assert "14  Stop" in output.out
    assert "No figures were saved" in output.err


def test_predict_skips_unrelated_and_corrupt_files():
    Path("my signs").mkdir()
    for path in SIGN_PATHS:
        shutil.copy(path, Path("my signs", f"{path.stem} $^frac$ 標識.JPG"))
    for name in ("corrupt.png", ".DS_Store", "notes.txt"):
        Path("my signs", name).write_text("not an image")
    save_image("blank.png", make_solid_image(128))
    process = run_script("sign_classifier.py", "--predict", "my signs", "bl*.png", "--json")
    *results, blank_result = json.loads(process.stdout)
    assert [result["top5"][0]["class_id"] for result in results] == SIGN_LABELS
    assert (blank_result["unsure"], any(result["unsure"] for result in results)) == (True, False)
    assert "corrupt.png" in process.stderr
    assert "Using the pretrained model" in process.stderr


def write_unusual_images(directory):
    """Write three images with extreme shapes, and two that cannot be used."""
    for name, size in {"dot": (1, 1), "row": (33_000, 3), "column": (2, 33_000), "strip": (66_000, 20)}.items():
        save_image(directory / f"{name}.png", make_solid_image(90, *size))
    (directory / "partial.jpg").write_bytes(SIGN_PATHS[0].read_bytes()[:2000])


@pytest.mark.parametrize(
    ("main", "arguments"), [(sign_classifier.main, ["--predict"]), (sign_finder.main, [])], ids=["predict", "detect"]
)
def test_batch_continues_after_unusual_images(capsys, main, arguments):
    write_unusual_images(Path("images"))
    main([*arguments, "images", SIGN_PATHS[0], "--json"])
    output = capsys.readouterr()
    stems = [Path(result["file"]).stem for result in json.loads(output.out)]
    assert stems == ["column", "dot", "row", SIGN_PATHS[0].stem]
    assert output.err.count("Skipped") == 2


def test_train_and_evaluate_continue_after_unusual_images(train_one_epoch, custom_signs, capsys):
    shutil.copytree(custom_signs, "data/train")
    write_unusual_images(Path("data/train/stopp"))
    for split in ("valid", "test"):
        Path("data", split, "stopp").mkdir(parents=True)
        Path("data", split, "stopp/empty.png").touch()
    _, metrics = train_one_epoch("--data", "data")
    assert metrics["data"]["train"] + metrics["data"]["validation"] == 24 + 3
    assert "  止まれ\n" in capsys.readouterr().err
    sign_classifier.main(["--evaluate", "--data", "data/train", "--model", "out/signs.keras", "--json"])
    assert json.loads(capsys.readouterr().out)["pictures"] == 24 + 3


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: np.pad(image, ((30, 150), (260, 40), (0, 0)), "edge"),
        lambda image: image[15:-15, 20:-20],
        lambda image: util.adjust_color(image, 1, 0),
    ],
    ids=["loose crop", "tight crop", "grayscale"],
)
def test_classify_images_is_invariant_to_crop_and_color(pretrained_classifier, transform):
    probabilities = predict_probabilities(pretrained_classifier, [transform(read_image(path)) for path in SIGN_PATHS])
    assert probabilities.argmax(axis=1).tolist() == SIGN_LABELS


def test_classify_images_is_independent_of_batch(pretrained_classifier):
    images = [np.pad(read_image(path), ((0, 90), (150, 0), (0, 0)), "edge") for path in SIGN_PATHS[:3]]
    expected = np.array([predict_probabilities(pretrained_classifier, [image])[0] for image in images])
    assert predict_probabilities(pretrained_classifier, images) == pytest.approx(expected, abs=1e-4)


def test_classify_images_has_low_confidence_on_noise(pretrained_classifier):
    images = [util.generate_noise(np.random.default_rng(size), 120, 120, size) for size in (1, 3, 10, 40, 120)]
    assert predict_probabilities(pretrained_classifier, images).max() < CONFIDENCE_THRESHOLD


def classify_speed_limit(classifier, numerals, font_px):
    image = Image.new("RGB", (200, 200), (120, 160, 210))
    draw = ImageDraw.Draw(image)
    draw.ellipse((16, 16, 184, 184), "white", (200, 25, 35), 20)
    font = ImageFont.load_default(font_px)  # Training does not use this font.
    draw.text((100, 100), numerals, "black", font, "mm", stroke_width=1.5)
    image.save("limit.png")
    return prediction.classify_files(classifier, [Path("limit.png")])[0]


@pytest.mark.parametrize("numerals", ["40", "130"])
def test_classify_files_rejects_unknown_speed_limit(pretrained_classifier, numerals):
    results = [classify_speed_limit(pretrained_classifier, numerals, font_px) for font_px in range(56, 73, 4)]
    for result in results:
        assert result["unsure"]
        assert prediction.format_results([result]).splitlines()[1].endswith("No known sign")
    # For 130, the probability varies by 0.2 between font sizes.
    assert np.mean([result["no_known_sign"] for result in results]) > 0.5


def test_classify_files_accepts_known_speed_limit(pretrained_classifier):
    result = classify_speed_limit(pretrained_classifier, "60", font_px=68)
    assert (result["top5"][0]["name"], result["unsure"]) == ("Speed limit 60", False)
