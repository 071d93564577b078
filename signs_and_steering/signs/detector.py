"""Two-stage sign detection: a fully convolutional detector proposes boxes, and the classifier labels them."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from signs_and_steering import image_io, model_io
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.signs import boxes
from signs_and_steering.signs.classifier import CONFIDENCE_THRESHOLD, Classifier, predict_with_tta

MIN_PROPOSAL_SCORE = 0.2
DETECTION_THRESHOLD = 0.4  # This and the next two were chosen on GTSDB's validation split.
UNKNOWN_SIGN_THRESHOLD = 0.92
CROP_MARGIN = 0.05  # The fraction of a box's size that is added on each side for the classifier.
MIN_TTA_SCORE = 0.9  # Test-time augmentation costs 25 passes, so only strong proposals get it.
MAX_PROPOSALS = 300
MAX_PIXELS = 16_000_000  # A larger image is downsampled to this.
PYRAMID_FACTOR = 3
MAX_DENSE_PYRAMID_PIXELS = 150_000  # A smaller image can afford twice as many levels, which miss fewer signs.
STRIDE_PX = 16  # The detector's input size must be a multiple of this.
PADDING_LEVEL = 100
RECEPTIVE_RADIUS_PX = 5 * STRIDE_PX


@dataclass(frozen=True)
class Detection:
    box: np.ndarray
    objectness: float  # The detector's score.
    class_probabilities: np.ndarray  # All outputs of the classifier.
    class_id: int | None  # None for a sign of an unknown class.
    probability: float

    @property
    def prominence(self) -> float:
        return self.probability * boxes.compute_area(self.box).item()


def load_detector(name: str | Path | None = None) -> keras.Model:
    path = model_io.resolve_model_path(name or "pretrained", "finder.keras")
    model, _ = model_io.load_model(path)
    if model_io.get_io_shapes(model) != ([(None, None, 3)], [(None, None, 5)]):
        raise UserError(f"{path} is not a detector from sign_finder.py --train. Pass a sign classifier to --model")
    return model


@functools.cache
def load_pretrained_detector() -> keras.Model:
    return load_detector()


def detect_signs(detector: keras.Model, classifier: Classifier, image: np.ndarray) -> list[Detection]:
    """Return the signs in an RGB `image`, by descending probability, with unknown signs last."""
    return filter_detections(classify_proposals(detector, classifier, image), len(classifier.classes))


def propose_boxes(
    detector: keras.Model, image: np.ndarray, min_score: float = MIN_PROPOSAL_SCORE
) -> tuple[np.ndarray, np.ndarray]:
    """Run the detector over an image pyramid. Return boxes of shape (n, 4), and objectness scores of shape (n,)."""
    size = np.array(image.shape[1::-1])
    scale = min(1, math.sqrt(MAX_PIXELS / size.prod()))
    factor = math.sqrt(PYRAMID_FACTOR) if size.prod() <= MAX_DENSE_PYRAMID_PIXELS else PYRAMID_FACTOR
    level, all_boxes, all_scores = image, [], []
    while True:
        width, height = np.maximum(1, np.round(size * scale)).astype(int)
        level = image_io.resize_image(level, width, height)
        # A sign at the edge needs the context that it had in training.
        padding = STRIDE_PX, STRIDE_PX + -height % STRIDE_PX, STRIDE_PX, STRIDE_PX + -width % STRIDE_PX
        padded = cv2.copyMakeBorder(level, *padding, cv2.BORDER_CONSTANT, value=[PADDING_LEVEL] * 3)
        level_boxes, level_scores = boxes.decode_outputs(predict_grid(detector, padded), min_score)
        all_boxes.append((level_boxes - STRIDE_PX) * np.tile(size / (width, height), 2))
        all_scores.append(level_scores)
        if min(width, height) <= boxes.SIZE_RANGE_PX[1]:
            break
        scale /= factor
    proposals, scores = boxes.apply_weighted_nms(np.concatenate(all_boxes), np.concatenate(all_scores), MAX_PROPOSALS)
    centers = boxes.get_centers(proposals)
    is_inside = ((centers > 0) & (centers < size)).all(axis=1)
    return proposals[is_inside].clip(0, np.tile(size, 2)), scores[is_inside]


def predict_grid(detector: keras.Model, image: np.ndarray) -> np.ndarray:
    """Return the detector's outputs, of shape (rows, columns, 5), from a batch of the image's overlapping halves.

    Without AVX-512, TensorFlow's oneDNN is hundreds of times slower on a batch of one.
    """
    width = image.shape[1]
    tile_width = STRIDE_PX * math.ceil(width / 2 / STRIDE_PX) + RECEPTIVE_RADIUS_PX
    left, right = detector.predict_on_batch(np.stack([image[:, :tile_width], image[:, -tile_width:]]))
    column_count = width // boxes.CELL_PX // 2
    return np.concatenate([left[:, :column_count], right[:, -column_count:]], axis=1)


def classify_proposals(
    detector: keras.Model, classifier: Classifier, image: np.ndarray, min_score: float = MIN_PROPOSAL_SCORE
) -> list[Detection]:
    """Return every proposal with its top class, by descending probability."""
    proposals, scores = propose_boxes(detector, image, min_score)
    if not len(scores):
        return []
    crops = [crop_box(image, box) for box in proposals]
    all_outputs, _ = predict_with_tta(classifier, crops, allow_tta=scores > MIN_TTA_SCORE)
    class_count, detections = len(classifier.classes), []
    for box, score, outputs in zip(proposals, scores, all_outputs, strict=True):
        class_id = int(outputs[:class_count].argmax())
        probability = _combine_scores(score, float(outputs[class_id]), can_reject=len(outputs) > class_count)
        detections.append(Detection(box, score, outputs, class_id, probability))
    return sorted(detections, key=lambda detection: -detection.probability)


def filter_detections(candidates: list[Detection], class_count: int) -> list[Detection]:
    """Keep confident `candidates`, relabel confident signs of no known class as unknown, and drop nested boxes."""
    detections = []
    for candidate in candidates:
        probabilities = candidate.class_probabilities
        sign_probability = float(candidate.objectness * (1 - probabilities[class_count : class_count + 1].sum()))
        if candidate.probability >= DETECTION_THRESHOLD and probabilities[candidate.class_id] >= CONFIDENCE_THRESHOLD:
            detections.append(candidate)
        elif sign_probability >= UNKNOWN_SIGN_THRESHOLD:
            detections.append(replace(candidate, class_id=None, probability=sign_probability))
    # A numeral can be detected as a small sign, and a sign with its post as a large one.
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: (detection.class_id is None, -detection.probability)):
        if not any(_is_nested(detection.box, other.box) for other in kept):
            kept.append(detection)
    return kept


def crop_box(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Crop `box` with CROP_MARGIN. The result has at least one pixel."""
    rounded = np.floor(boxes.scale_boxes(box, 1 + 2 * CROP_MARGIN) + 0.5).astype(int)
    left, top = rounded[:2].clip(0, np.array(image.shape[1::-1]) - 1)
    right, bottom = np.maximum(rounded[2:], (left + 1, top + 1))
    return image[top:bottom, left:right]


def _combine_scores(objectness: float, class_probability: float, can_reject: bool) -> float:
    """Return the probability that a box contains a sign and that its class is correct.

    The classifier often gives a lamp 90%, but rarely 99.9%. So the scores are added as logits, with weights from a
    logistic regression on validation data. A classifier without a "no sign" output is overconfident, and is capped.
    """

    def compute_logit(probability: float) -> float:
        return math.log((probability + 1e-4) / (1 - probability + 1e-4))

    class_logit = compute_logit(class_probability if can_reject else min(class_probability, 0.95))
    return class_probability / (1 + math.exp(6 - 1.5 * compute_logit(objectness) - class_logit))


def _is_nested(box: np.ndarray, other: np.ndarray) -> bool:
    smaller_area = min(boxes.compute_area(box).item(), boxes.compute_area(other).item())
    return bool(boxes.compute_intersection(box, other) > 0.7 * smaller_area)
