"""Evaluate a classifier on labeled images, with the same inference as `--predict`."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from signs_and_steering import console, image_io
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.signs import dataset, gtsrb, prediction
from signs_and_steering.signs.classifier import CONFIDENCE_THRESHOLD, Classifier, fit_temperature, predict_batches
from signs_and_steering.signs.dataset import Dataset, Example

CALIBRATION_BINS = 15
THUMBNAIL_PX = 96


@dataclass(frozen=True)
class Evaluation:
    """The predictions for n images. Each array has shape (n,)."""

    class_names: list[str]
    labels: np.ndarray
    predicted_labels: np.ndarray
    confidences: np.ndarray
    single_pass_labels: np.ndarray
    misclassified: dict[int, np.ndarray]  # Index to thumbnail.

    def count_confusions(self) -> Counter[tuple[str, str]]:
        """Count the misclassifications by true and predicted class name."""
        names = self.class_names
        return Counter((names[self.labels[i]], names[self.predicted_labels[i]]) for i in self.misclassified)


def align_labels(data: Dataset, classifier: Classifier) -> list[Example]:
    """Return the test examples of `data`, or all if it has none, relabeled with the classifier's class ids."""
    examples = data.test or data.train + data.validation
    labels = np.unique(dataset.get_labels(examples)).tolist()
    ids_by_key = {key: class_id for class_id, key in enumerate(classifier.classes)}
    ids_by_name = {_normalize_name(name): class_id for class_id, name in enumerate(classifier.class_names)}
    is_unnamed = all(key == name for key, name in classifier.classes.items())
    has_gtsrb_ids = gtsrb.has_same_classes(classifier.classes) or (
        is_unnamed and ids_by_key.keys() == gtsrb.CLASSES.keys()
    )
    items, ids, numbered, unknown_names = list(data.classes.items()), {}, {}, []
    for label in labels:
        key, name = items[label]
        if classifier.classes.get(key) == name or (data.classes == gtsrb.CLASSES and has_gtsrb_ids):
            ids[label] = ids_by_key[key]
        elif _normalize_name(name) in ids_by_name:
            ids[label] = ids_by_name[_normalize_name(name)]
        elif name in ids_by_key:
            ids[label], numbered[name] = ids_by_key[name], classifier.classes[name]
        else:
            unknown_names.append(name)
    if unknown_names:
        raise UserError(
            f"the model does not have these classes: {console.format_truncated_list(unknown_names)}. "
            f"Its classes are {console.format_truncated_list(classifier.class_names)}"
        )
    if numbered:
        _report_numbered_classes(numbered, classifier.class_names)
    return [replace(example, label=ids[example.label]) for example in examples]


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_\s]+", " ", name.casefold())


def _report_numbered_classes(numbered: dict[str, str], class_names: list[str]) -> None:
    """Log the name that each class number was matched to. Raise UserError if the numbers may be a sign's numerals."""
    matches = console.format_truncated_list([f'{number} is "{name}"' for number, name in numbered.items()])
    names_by_numerals = {numerals: name for name in class_names[::-1] for numerals in re.findall(r"\d+", name)}
    if all(number in names_by_numerals and number not in name for number, name in numbered.items()):
        first = next(iter(numbered))
        raise UserError(
            f'the class {first} could be "{names_by_numerals[first]}", or the model\'s class number {first}, '
            f'"{numbered[first]}". Use the model\'s class names, in the dataset or in a labels.csv of ClassId and Name'
        )
    console.log(f"Classes are matched by their number in the model: {matches}.")


def evaluate_single_pass(model: keras.Model, examples: list[Example], class_count: int) -> tuple[float, float, float]:
    """Return the error rate, the calibrated loss and its temperature, for `examples` of the model's input size."""
    probabilities = predict_batches(model, [example.image for example in examples])
    labels = dataset.get_labels(examples)
    loss, temperature = fit_temperature(probabilities, labels)
    return float(np.mean(probabilities[:, :class_count].argmax(axis=1) != labels)), loss, temperature


def evaluate_test_split(classifier: Classifier, data: Dataset) -> Evaluation | None:
    """Evaluate after training. Return None if there is no usable test image, so that the run is not lost."""
    examples = dataset.decode_examples(data.test)
    if not data.is_full_benchmark:  # Published scores include the benchmark's few duplicates.
        examples = dataset.drop_leaked_examples(examples, data.train + data.validation, "test")
    try:
        return evaluate_classifier(classifier, examples)
    except UserError as error:
        console.log(f"The test step is skipped: {error}.")
        return None


def evaluate_classifier(classifier: Classifier, examples: Iterator[Example]) -> Evaluation:
    """Classify decoded `examples`."""
    rows: list[tuple] = []
    misclassified = {}
    for chunk in itertools.batched(examples, prediction.CHUNK_SIZE, strict=False):
        images, paths = [example.image for example in chunk], [example.path for example in chunk]
        all_probabilities, all_single_pass, _ = prediction.classify_images(classifier, images, paths)
        for example, probabilities, single_pass in zip(chunk, all_probabilities, all_single_pass, strict=True):
            if probabilities.argmax() != example.label:
                misclassified[len(rows)] = image_io.resize_image(example.image, THUMBNAIL_PX, THUMBNAIL_PX)
            rows.append((example.label, probabilities.argmax(), probabilities.max(), single_pass.argmax()))
    if not rows:
        raise UserError("there are no test images to score")
    labels, predicted_labels, confidences, single_pass_labels = map(np.array, zip(*rows, strict=True))
    return Evaluation(classifier.class_names, labels, predicted_labels, confidences, single_pass_labels, misclassified)


def compute_metrics(evaluation: Evaluation) -> dict[str, float]:
    is_correct = evaluation.predicted_labels == evaluation.labels
    is_confident = evaluation.confidences >= CONFIDENCE_THRESHOLD
    bins = np.minimum(evaluation.confidences * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    calibration_gaps = np.bincount(bins, evaluation.confidences - is_correct)
    return {
        "pictures": len(is_correct),
        "accuracy": float(is_correct.mean()),
        "mistakes": int(np.sum(~is_correct)),
        "one_pass_accuracy": float(np.mean(evaluation.single_pass_labels == evaluation.labels)),
        "sure_mistakes": int(np.sum(is_confident & ~is_correct)),
        "calibration_error": float(np.abs(calibration_gaps).sum() / len(is_correct)),
        "unsure": float(np.mean(~is_confident)),
    }


def compute_class_metrics(evaluation: Evaluation) -> dict:
    """Return the most frequent confusions, and each class's precision and recall."""
    from sklearn.metrics import precision_recall_fscore_support

    names = evaluation.class_names
    precision, recall, _, _ = precision_recall_fscore_support(
        evaluation.labels, evaluation.predicted_labels, labels=range(len(names)), average=None, zero_division=0
    )
    return {
        "most_confused": [
            {"sign": true_name, "read_as": predicted_name, "count": count}
            for (true_name, predicted_name), count in evaluation.count_confusions().most_common(10)
        ],
        "per_class": {name: {"precision": precision[i], "recall": recall[i]} for i, name in enumerate(names)},
    }


def format_metrics(metrics: dict[str, float]) -> str:
    return (
        "Accuracy: {accuracy:.2%} on {pictures:,} images ({one_pass_accuracy:.2%} in a single pass). "
        "Misclassified: {mistakes:,}, of which {sure_mistakes:,} confidently. Low confidence: {unsure:.1%}."
    ).format(**metrics)
