"""Classify image files, which may be loosely framed, and report the top 5 classes of each."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from signs_and_steering import console, file_utils, image_io
from signs_and_steering.console import UserError
from signs_and_steering.signs import boxes, detector
from signs_and_steering.signs.classifier import (
    CONFIDENCE_THRESHOLD,
    TTA_THRESHOLD,
    Classifier,
    average_views,
    predict_with_tta,
)

TIGHT_CROP_FRACTION = 0.6  # A sign that spans this fraction of both sides needs no cropping.
CHUNK_SIZE = 512  # The number of decoded images in memory.
NO_KNOWN_SIGN = "No known sign"


class Predictions(NamedTuple):
    """The results for n images. A row's deficit from 1 is the probability of no known sign."""

    probabilities: np.ndarray  # Shape (n, classes).
    single_pass_probabilities: np.ndarray  # The same, without test-time augmentation or detection.
    detection_counts: np.ndarray  # Shape (n,). Zero if the detector was not needed.


def find_input_files(paths: list[Path], suffixes: set[str] = image_io.IMAGE_SUFFIXES) -> list[Path]:
    """Expand patterns, and replace each directory with the files under it that have one of `suffixes`."""
    file_paths = []
    for path in itertools.chain(*map(file_utils.expand_glob, paths)):
        if path.is_dir():
            file_paths += [child for child in file_utils.walk_files(path) if child.suffix.lower() in suffixes]
        elif path.exists():
            file_paths.append(path)
        elif path == Path("new_images"):
            file_paths += find_input_files([console.SCRIPT_DIRECTORY / path])
        else:
            console.log(f"Skipped {console.sanitize_text(path)}: there is no such file or directory")
    return file_paths


def classify_files(classifier: Classifier, paths: list[Path]) -> list[dict]:
    """Return the `--predict --json` result of each readable file."""
    results = []
    for chunk in itertools.batched(_read_images(paths), CHUNK_SIZE, strict=False):
        chunk_paths, images = zip(*chunk, strict=True)
        probabilities, _, detection_counts = classify_images(classifier, images, chunk_paths)
        for path, row, detection_count in zip(chunk_paths, probabilities, detection_counts, strict=True):
            results.append({"file": str(path)} | _build_result(row, detection_count, classifier.class_names))
    return results


def classify_images(classifier: Classifier, images: Sequence[np.ndarray], paths: Sequence[Path | None]) -> Predictions:
    """Classify RGB `images`. For an ambiguous one, detect signs and classify the most prominent.

    Detection runs at full resolution on the corresponding file in `paths`, unless that is None.
    """
    class_count = len(classifier.classes)
    outputs, single_pass = predict_with_tta(classifier, images)
    # A third-party model must predict exactly as it does for its author.
    is_ambiguous = (single_pass[:, :class_count].max(axis=1) < TTA_THRESHOLD) & (not classifier.is_third_party)
    detection_counts = np.zeros(len(images), int)
    for index in np.flatnonzero(is_ambiguous).tolist():
        image = images[index]
        if path := paths[index]:
            with suppress(UserError):  # The downsampled image will do, if the file has become unreadable.
                image = image_io.read_image(path, max_side_px=None)
        if not (detections := detector.detect_signs(detector.load_pretrained_detector(), classifier, image)):
            continue
        detection_counts[index] = len(detections)
        box = max(detections, key=lambda detection: detection.prominence).box
        box_fraction = (boxes.get_sizes(box) / image.shape[1::-1]).min()
        if box_fraction < TIGHT_CROP_FRACTION:
            views, _ = predict_with_tta(classifier, [detector.crop_box(image, box)])
            if box_fraction > TIGHT_CROP_FRACTION / 2:
                views = np.vstack([views, outputs[index]])
            outputs[index] = average_views(views, class_count)
    return Predictions(outputs[:, :class_count], single_pass[:, :class_count], detection_counts)


def format_results(results: list[dict]) -> str:
    lines = []
    for result in results:
        lines.append(console.sanitize_text(result["file"]) + ("  (unsure)" if result["unsure"] else ""))
        lines += [f"  {probability:7.2%}  {key:>2}  {name}" for key, name, probability in get_ranked_classes(result)]
        if result["several_signs"]:
            command = console.sanitize_text(console.format_command("sign_finder.py", result["file"]))
            lines.append(f"  This is the most prominent of several signs. To list them all: {command}")
    return "\n".join(lines)


def get_ranked_classes(result: dict) -> list[tuple[str, str, float]]:
    """Return the id, name and probability of the top 5, preceded by NO_KNOWN_SIGN if that is more probable."""
    ranked = [(str(entry["class_id"]), entry["name"], entry["probability"]) for entry in result["top5"]]
    if result["no_known_sign"] > ranked[0][2]:
        ranked.insert(0, ("", NO_KNOWN_SIGN, result["no_known_sign"]))
    return ranked


def _read_images(paths: list[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    for path in paths:
        with console.skip_on_error():
            yield path, image_io.read_image(path)


def _build_result(probabilities: np.ndarray, detection_count: int, class_names: list[str]) -> dict:
    return {
        "unsure": bool(probabilities.max() < CONFIDENCE_THRESHOLD),
        "no_known_sign": max(0.0, 1 - float(probabilities.sum())),
        "several_signs": bool(detection_count > 1),
        "top5": [
            {"class_id": class_id, "name": class_names[class_id], "probability": float(probabilities[class_id])}
            for class_id in np.argsort(-probabilities)[:5].tolist()
        ],
    }
