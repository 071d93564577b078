"""Evaluate a detector on GTSDB: average precision for each category, and F1 over the 43 classes."""

from collections.abc import Sequence

import numpy as np

from signs_and_steering import backend
from signs_and_steering.backend import keras
from signs_and_steering.signs import boxes, gtsrb
from signs_and_steering.signs.classifier import Classifier
from signs_and_steering.signs.detection_data import AnnotatedImage
from signs_and_steering.signs.detector import MIN_PROPOSAL_SCORE, Detection, classify_proposals, filter_detections

IOU_THRESHOLD = 0.5
MIN_RANKED_SCORE = 0.1  # Average precision also ranks proposals that are too weak to report.
CATEGORIES = {"prohibitory": gtsrb.PROHIBITORY, "danger": gtsrb.DANGER, "mandatory": gtsrb.MANDATORY}


def evaluate_detector(
    detector: keras.Model, classifier: Classifier, examples: list[AnnotatedImage]
) -> dict[str, float]:
    candidates, detections = [], []
    for image in backend.prefetch_items(example.read_image() for example in examples):
        candidates.append(classify_proposals(detector, classifier, image, MIN_RANKED_SCORE))
        proposals = [candidate for candidate in candidates[-1] if candidate.objectness > MIN_PROPOSAL_SCORE]
        detections.append(filter_detections(proposals, len(classifier.classes)))
    precisions = {name: compute_average_precision(examples, candidates, ids) for name, ids in CATEGORIES.items()}
    mean_precision = float(np.mean(list(precisions.values())))
    return {"mean_average_precision": mean_precision, **precisions, **compute_f1(examples, detections)}


def compute_average_precision(
    examples: list[AnnotatedImage], candidates: list[list[Detection]], class_ids: Sequence[int]
) -> float:
    """Return the area under the precision-recall curve, treating all of `class_ids` as one category."""
    matches: list[tuple[float, bool]] = []
    ground_truth_count = 0
    for example, image_candidates in zip(examples, candidates, strict=True):
        true_boxes = example.boxes[np.isin(example.labels, class_ids)]
        detections = [detection for detection in image_candidates if detection.class_id in class_ids]
        probabilities = [detection.probability for detection in detections]
        matches += zip(probabilities, _match_detections(detections, true_boxes), strict=True)
        ground_truth_count += len(true_boxes)
    is_true_positive = np.array([is_match for _, is_match in sorted(matches, key=lambda match: -match[0])], bool)
    precision = np.cumsum(is_true_positive) / np.arange(1, len(matches) + 1)
    return float(precision[is_true_positive].sum() / max(ground_truth_count, 1))


def compute_f1(examples: list[AnnotatedImage], detections: list[list[Detection]]) -> dict[str, float]:
    """Count a true positive only for a correct box and class. A sign that is reported as unknown is missed."""
    true_positive_count = detection_count = 0
    for example, image_detections in zip(examples, detections, strict=True):
        for class_id in {detection.class_id for detection in image_detections} - {None}:
            class_detections = [detection for detection in image_detections if detection.class_id == class_id]
            true_positive_count += sum(_match_detections(class_detections, example.boxes[example.labels == class_id]))
            detection_count += len(class_detections)
    ground_truth_count = sum(len(example.labels) for example in examples)
    return {
        "signs": ground_truth_count,
        "missed": ground_truth_count - true_positive_count,
        "false": detection_count - true_positive_count,
        "f1": 2 * true_positive_count / max(ground_truth_count + detection_count, 1),
    }


def format_metrics(metrics: dict[str, float]) -> str:
    return (
        "mean average precision {mean_average_precision:.1%}, and F1 {f1:.3f} over all classes: "
        "{missed} of {signs} signs are missed, with {false} false positives."
    ).format(**metrics)


def _match_detections(detections: list[Detection], true_boxes: np.ndarray) -> list[bool]:
    """Greedily match `detections`, sorted by descending probability, to `true_boxes`. Return which ones match."""
    matches = []
    for detection in detections:
        ious = boxes.compute_iou(detection.box, true_boxes)
        matches.append(bool((ious >= IOU_THRESHOLD).any()))
        if matches[-1]:
            true_boxes = np.delete(true_boxes, ious.argmax(), axis=0)
    return matches
