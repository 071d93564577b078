import os
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, make_solid_image, run_script, save_image
from PIL import Image
from sign_helpers import render_signs, run_with_json

import sign_finder
from signs_and_steering import image_io
from signs_and_steering.console import UserError
from signs_and_steering.signs import annotation, boxes, detection_metrics, prediction
from signs_and_steering.signs.classifier import BATCH_SIZE, load_classifier, predict_batches
from signs_and_steering.signs.detection_data import AnnotatedImage, read_gtsdb
from signs_and_steering.signs.detector import (
    Detection,
    detect_signs,
    filter_detections,
    load_detector,
    load_pretrained_detector,
    predict_grid,
)
from signs_and_steering.signs.recipes import DetectorRecipe

SHORT_TRAINING_OPTIONS = ["--set", "epochs=2", "epoch_steps=3", "batch_size=4", "widths=4,4,4"]


@pytest.fixture(scope="module")
def classifier():
    return load_classifier("pretrained")


@pytest.fixture
def gtsdb_directory():
    lines = []
    for number in (*range(7), 600):
        left = 30 + number % 9
        save_image(f"gtsdb/FullIJCNN2013/{number:05}.jpg", render_signs((14, left, 20, 40), size=(160, 120)))
        lines.append(f"{number:05}.ppm;{left};20;{left + 39};59;14")
    Path("gtsdb/FullIJCNN2013/gt.txt").write_text("\r\n".join(lines), encoding="utf-16")
    return Path("gtsdb")


def render_night_lights(rng):
    """Render tail lights, traffic lights and street lamps with an optical model that training does not use.

    Each is a Gaussian source with a power-law halo. The sensor's color crosstalk and clipping make its core white.
    """
    y, x = np.indices((200, 200))
    radiance = np.full((200, 200, 3), 0.002)
    for color in rng.choice([(1, 0.02, 0.015), (1, 0.35, 0.02), (0.02, 1, 0.4), (1, 0.85, 0.6)], 3):
        center_x, center_y = rng.uniform(25, 175, 2)
        radius_squared = ((x - center_x) ** 2 + (y - center_y) ** 2) / rng.uniform(4, 11) ** 2
        profile = np.exp(-radius_squared / 2) + 0.01 * (1 + radius_squared) ** -1.5
        radiance += 10 ** rng.uniform(0.3, 2.3) * profile[..., None] * color
    return rng.normal(255 * radiance.clip(0, 1) ** (1 / 2.2), 2).clip(0, 255).astype(np.uint8)


def make_detection(box, class_id=1, probability=0.9):
    return Detection(np.array(box, float), probability, np.zeros(45), class_id, probability)


def test_decode_outputs_inverts_encode_targets():
    rng = np.random.default_rng(0)
    for _ in range(100):
        box = boxes.make_boxes(rng.uniform(32, 64, 2), rng.uniform(14, 60) * rng.uniform(0.95, 1.05, 2))
        grid_outputs = boxes.encode_targets(box[None], 96)
        grid_outputs[..., 0] = 20 * grid_outputs[..., 0] - 10  # Convert objectness to a logit.
        decoded, _ = boxes.apply_weighted_nms(*boxes.decode_outputs(grid_outputs, 0.5), max_count=9)
        assert decoded == pytest.approx(box[None], abs=1e-3)


@pytest.mark.parametrize("size_px", [20, 100, 300])
def test_sample_crop_maps_box_with_image(size_px):
    image, box = make_solid_image(0, 800, 600), np.array([200, 100, 200 + size_px, 100 + size_px])
    image[100 : 100 + size_px, 200 : 200 + size_px] = 255
    pyramid, recipe, rng = sign_finder.build_pyramid(image), DetectorRecipe(rotation_deg=0), np.random.default_rng(0)
    for _ in range(10):
        crop, (crop_box,) = sign_finder.sample_crop(pyramid, box[None], box, recipe, rng)
        rows, columns = np.nonzero(crop[..., 0] > 128)
        expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert crop_box.clip(0, 96) == pytest.approx(expected_box, abs=1)


@pytest.mark.parametrize(
    ("sign_px", "image_size"), [(22, (640, 400)), (150, (640, 400)), (400, (400, 400)), (2900, (4000, 3000))]
)
def test_detect_signs_at_any_scale(classifier, sign_px, image_size):
    left, top = (np.array(image_size) - sign_px) // 2
    image = render_signs((14, left, top, sign_px), size=image_size)
    (detection,) = detect_signs(load_pretrained_detector(), classifier, image)
    assert detection.class_id == 14
    assert boxes.compute_iou(detection.box, np.array([left, top, left + sign_px, top + sign_px])) > 0.5


@pytest.mark.parametrize("width", [48, 160, 176, 400, 416])
def test_predict_grid_matches_untiled_prediction(width):
    image, detector = (
        np.random.default_rng(width).integers(0, 256, (64, width, 3), np.uint8),
        load_pretrained_detector(),
    )
    expected_outputs, _ = detector.predict_on_batch(np.stack([image, image]))
    assert predict_grid(detector, image) == pytest.approx(expected_outputs, abs=1e-4)


def test_inference_avoids_batch_size_one(classifier, monkeypatch):
    batch_sizes, detector = [], load_detector()
    for model in (detector, classifier.model):

        def record_batch_size(batch, predict=model.predict_on_batch):
            batch_sizes.append(len(batch))
            return predict(batch)

        monkeypatch.setattr(model, "predict_on_batch", record_batch_size)
    detections = detect_signs(detector, classifier, render_signs((14, 60, 50, 60)))
    assert [detection.class_id for detection in detections] == [14]
    assert len(predict_batches(classifier.model, [make_solid_image(0, 48, 48)] * (BATCH_SIZE + 1))) == BATCH_SIZE + 1
    assert min(batch_sizes) == 2


def test_detect_signs_ignores_night_lights(classifier):
    rng, detector = np.random.default_rng(5), load_pretrained_detector()
    assert [detect_signs(detector, classifier, render_night_lights(rng)) for _ in range(30)] == [[]] * 30


def test_filter_detections_labels_low_confidence_as_unknown():
    class_probabilities = np.zeros(45)
    class_probabilities[[3, 44]] = 0.6, 0.4
    candidate = Detection(np.array([0, 0, 30, 30]), 0.999, class_probabilities, 3, 0.6)
    (detection,) = filter_detections([candidate], class_count=43)
    assert detection.class_id is None


def test_detection_continues_after_unreadable_image():
    save_image("in/a/street.png", render_signs((14, 60, 50, 60), (17, 400, 200, 90)))
    save_image("in/b/street.png", render_signs())
    save_image("in/dot.png", make_solid_image(0, 1, 1))
    Path("in/broken.jpg").write_text("broken")
    result = run_script("sign_finder.py", "in", "--out", "out")
    assert all(text in result.stdout for text in ("Stop, at [", "No entry, at [", "street.png: no sign found"))
    assert "broken.jpg" in result.stderr
    assert sorted(os.listdir("out")) == ["dot-signs.jpg", "street-signs-1.jpg", "street-signs.jpg"]
    annotated = image_io.read_image(Path("out/street-signs.jpg"), None).astype(int)
    assert np.sum(np.abs(annotated - annotation.KNOWN_COLOR).max(axis=-1) < 60) > 1000


def test_detection_applies_exif_orientation(capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(render_signs((14, 500, 40, 80)))).save("phone.jpg", exif=exif)
    ((sign,),) = (result["signs"] for result in run_with_json(capsys, "phone.jpg"))
    assert (sign["name"], sign["box"]) == ("Stop", pytest.approx([508, 48, 572, 112], abs=10))


def test_classify_files_selects_sign_by_prominence(classifier):
    save_image("street.jpg", render_signs((14, 100, 100, 40), (17, 2000, 900, 90), size=(3000, 2000)))
    results = prediction.classify_files(classifier, [Path("street.jpg")])
    assert (results[0]["top5"][0]["name"], results[0]["unsure"]) == ("No entry", False)
    assert "sign_finder.py street.jpg" in prediction.format_results(results)


def test_detection_metrics_follow_gtsdb_protocol():
    first_box, second_box, background_box = [0, 0, 20, 20], [50, 50, 70, 70], [100, 100, 120, 120]
    examples = [AnnotatedImage(Path(), np.array([first_box, second_box]), np.array([1, 2]))]
    rows = (first_box, 1, 0.9), (first_box, 1, 0.8), (background_box, 1, 0.7), (second_box, 3, 0.6)
    detections = [[make_detection(*row) for row in rows]]
    class_ids = detection_metrics.CATEGORIES["prohibitory"]
    average_precision = detection_metrics.compute_average_precision(examples, detections, class_ids)
    assert average_precision == pytest.approx((1 + 2 / 4) / 2)
    expected_metrics = {"signs": 2, "missed": 1, "false": 3, "f1": pytest.approx(1 / 3)}
    assert detection_metrics.compute_f1(examples, detections) == expected_metrics


def test_train_is_reproducible_and_saves_usable_detector(gtsdb_directory, capsys):
    for name in ("first", "second"):
        metrics = run_with_json(capsys, "--train", "--data", gtsdb_directory, "--out", name, *SHORT_TRAINING_OPTIONS)
    assert (metrics["results"]["validation_signs"], metrics["results"]["test_signs"]) == (2, 1)
    first, second = (load_detector(f"{name}/finder.keras").get_weights() for name in ("first", "second"))
    assert all(map(np.array_equal, first, second, strict=True))
    assert first[-2].any()  # The output kernel is initialized to zero.
    assert len(run_with_json(capsys, gtsdb_directory, "--finder", "first/finder.keras")) == 8


def test_train_without_data_links_to_gtsdb():
    assert "benchmark.ini.rub.de" in run_script("sign_finder.py", "--train", expect_success=False).stderr


def test_detection_rejects_training_option():
    assert "--seed is not used" in run_script("sign_finder.py", ".", "--seed", 1, expect_success=False).stderr


def test_load_detector_rejects_classifier():
    with pytest.raises(UserError, match="is not a detector"):
        load_detector(ROOT / "pretrained" / "signs.keras")


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("00001.ppm;1;2;3", "expected file;left;top;right;bottom;class"),
        ("00001.ppm;1.5;20;30;40", "expected file;left;top;right;bottom;class"),
        ("00001.ppm;1;2;3;4;-1", "expected file;left;top;right;bottom;class"),
        ("00077.ppm;1;2;3;4;5", "image 00077 is not"),
        ("00001.ppm;150;20;190;60;5", "the box .* is outside 00001.jpg, which is 160x120"),
        ("00001.ppm;20;-60;60;-20;5", "the box .* is outside 00001.jpg"),
    ],
)
def test_read_gtsdb_rejects_invalid_line(gtsdb_directory, line, expected_error):
    Path(gtsdb_directory, "FullIJCNN2013", "gt.txt").write_text(f"\n{line}")
    with pytest.raises(UserError, match=f"line 2: {expected_error}"):
        read_gtsdb(gtsdb_directory)


@pytest.mark.parametrize(
    ("coordinates", "expected_box"),
    [
        ("-3;20;69;59", [0, 20, 70, 60]),
        ("30;-4;69;59", [30, 0, 70, 60]),
        ("130;90;165;125", [130, 90, 160, 120]),
        ("30.0; 20.2; 68.9; 59", [30, 20, 70, 60]),
        ('"30","20","69","59"', [30, 20, 70, 60]),
    ],
)
def test_read_gtsdb_parses_and_clips_box(gtsdb_directory, coordinates, expected_box):
    Path(gtsdb_directory, "FullIJCNN2013", "gt.txt").write_text(f"00000.ppm;{coordinates};14")
    assert read_gtsdb(gtsdb_directory)[0][0].boxes.tolist() == [expected_box]


def test_read_gtsdb_checks_boxes_in_upright_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 50)).save("00000.jpg", exif=exif)
    Path("gt.txt").write_text("00000.ppm;10;150;39;179;14")
    assert read_gtsdb(Path())[0][0].boxes.tolist() == [[10, 150, 40, 180]]


def test_read_gtsdb_on_sample_cases(sample_data):
    (example,), _ = read_gtsdb(sample_data / "cases/gtsdb/negative-coordinate")
    assert example.boxes.tolist() == [[0, 411, 816, 447]]
    with pytest.raises(UserError, match=r"line 1: the box \(774, 411, 815, 446\) is outside 00000.jpg"):
        read_gtsdb(sample_data / "cases/gtsdb/boxes-outside-image")
