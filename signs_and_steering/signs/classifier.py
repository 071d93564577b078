"""The sign classifier: loading, adapting it to new classes, calibration and test-time augmentation."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from signs_and_steering import console, file_utils, image_io, model_io, preprocessing
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.model_io import IncompatibleModelError
from signs_and_steering.preprocessing import PreprocessedModel, Steps
from signs_and_steering.signs import gtsrb
from signs_and_steering.signs.layout import normalize_class_key

type Model = keras.Model | PreprocessedModel  # An alias is lazy, where a field's annotation would import Keras.

CONFIDENCE_THRESHOLD = 0.8  # A prediction below this is reported as "unsure".
TTA_THRESHOLD = 0.98  # An image below this confidence gets test-time augmentation (TTA).
TTA_ZOOMS = (0.85, 1, 1.15, 1.3, 1.45)  # Zooming in helps with small pictograms.
TTA_SHIFTS = ((0, 0), (-0.07, 0), (0.07, 0), (0, -0.07), (0, 0.07))  # Fractions of the image size.
BATCH_SIZE = 128
FORMAT_1_MODEL_NAMES = ("signs_fast", "signs_long", "signs_original")  # Our models that store no class names.
CLASS_NAMES_FILE = "class_names.json"  # Beside a third-party model.
PREPARE_REQUIRED = """this is a third-party model, so give its author's preprocessing to --prepare:
  for values from 0 to 1        add  --prepare "divide=255"
  if read by cv2.imread too     add  --prepare "bgr divide=255"
  for RGB from 0 to 255         add  --prepare raw"""


@dataclass(frozen=True)
class Classifier:
    """A model and its classes. The outputs after those, if any, are "no sign" and then "unknown sign"."""

    model: Model
    classes: dict[str, str]  # Directory name to class name, in output order.
    is_third_party: bool = False

    @property
    def input_size(self) -> tuple[int, int]:
        """The model's input height and width."""
        return self.model.input_shape[1:3]

    @property
    def class_names(self) -> list[str]:
        return list(self.classes.values())

    def resize_input(self, image: np.ndarray) -> np.ndarray:
        height, width = self.input_size
        if self.is_third_party:  # Other projects use OpenCV's default, which does not average when downsampling.
            return cv2.resize(image, (width, height))
        return image_io.resize_image(image, width, height)


def load_classifier(name: str | Path, steps: Steps = None, for_training: bool = False) -> Classifier:
    """Load a MODEL argument. A model that stores no class names has those of CLASS_NAMES_FILE, or else GTSRB's.

    A third-party model requires `steps`, unless it is loaded `for_training` on raw images.
    """
    path = model_io.resolve_model_path(name, "signs.keras")
    model, metadata = model_io.load_model(path)
    is_third_party = not metadata.classes and model.name not in FORMAT_1_MODEL_NAMES
    names_path = path.with_name(CLASS_NAMES_FILE)
    listed_classes = _read_class_names(names_path) if is_third_party and names_path.exists() else {}
    classes = metadata.classes or listed_classes or gtsrb.CLASSES
    causes = [PREPARE_REQUIRED] if is_third_party and not steps and not for_training else []
    if listed_classes:
        description = f"one value for each of the {len(classes)} classes in {names_path}"
        causes += preprocessing.find_shape_errors(model, steps, None, [(len(classes),)], description)
    else:
        advice = f". For other classes, list their names in {names_path}" if is_third_party else ""
        causes += find_incompatibilities(model, len(classes), steps, advice)
    if causes:
        raise IncompatibleModelError(path, *causes)
    try:
        model = ensure_softmax(model)
    except UserError as error:
        raise IncompatibleModelError(path, str(error)) from error
    if steps:
        return Classifier(PreprocessedModel(model, steps, (*model.input_shape[1:3], 3)), classes, is_third_party)
    return Classifier(model, classes)


def _read_class_names(path: Path) -> dict[str, str]:
    """Read a list of names, a mapping from index to name, or a mapping from name to index as in `class_indices`."""
    try:
        stored = json.loads("\n".join(file_utils.read_lines(path)))
        pairs = list(enumerate(stored) if isinstance(stored, list) else stored.items())
        if isinstance(stored, dict) and all(isinstance(index, int) for index in stored.values()):
            pairs = [(index, name) for name, index in pairs]
        names = {int(index): console.sanitize_text(name) for index, name in pairs if isinstance(name, str | int)}
        if not names or sorted(names) != list(range(len(pairs))) or "\ufffd" in "".join(names.values()):
            raise ValueError("each output from 0 on needs one name, in UTF-8")
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(
            f'{path} is not a list of class names in output order, as in ["stop", "yield"]: {error}'
        ) from error
    # Keras sorts numbered directories as text, so the output at index 2 can be the class in directory 10.
    keys = [normalize_class_key(names[index]) for index in range(len(names))]
    if all(map(str.isdecimal, keys)) and len(set(keys)) == len(keys):
        return {key: key for key in keys}
    return {str(index): names[index] for index in range(len(names))}


def load_selected_classifier(name: str | None, steps: Steps = None) -> Classifier:
    """Load the `--model` option, which defaults to the pretrained classifier, and log its path."""
    path = model_io.resolve_model_path(name or "pretrained", "signs.keras")
    console.log(f"Using the pretrained model, {path}." if name in (None, "pretrained") else f"Using {path}.")
    return load_classifier(path, steps)


def find_incompatibilities(model: keras.Model, class_count: int, steps: Steps = None, advice: str = "") -> list[str]:
    """List the reasons why `model` cannot classify images into `class_count` classes."""
    output_shapes = [(class_count + extra_count,) for extra_count in range(3)]
    description = f'one value for each of {class_count} classes, and optionally for "no sign" and "unknown sign"'
    return preprocessing.find_shape_errors(model, steps, None, output_shapes, description + advice)


def ensure_softmax(model: keras.Model) -> keras.Model:
    """Return `model` as a functional model, with a softmax appended if it outputs logits."""
    model = model_io.convert_to_functional(model)
    noise = np.random.default_rng(0).uniform(0, 255, (2, *model.input_shape[1:])).astype(np.float32)
    outputs = keras.ops.convert_to_numpy(model(noise))  # An eager call avoids compiling a function for two images.
    if outputs.min() < 0:
        return keras.Model(model.input, keras.layers.Softmax(name="from_logits")(model.output), name=model.name)
    if not np.allclose(outputs.sum(axis=1), 1, atol=0.01):
        raise UserError("the outputs are neither probabilities nor logits. End the model with a softmax")
    return model


def prepare_for_fine_tuning(base: Classifier, classes: dict[str, str], output_count: int) -> keras.Model:
    """Return the model of `base` without its temperature scaling, and with a new head if `classes` differ."""
    model: keras.Model = base.model
    if base.classes == classes and model.output_shape[1] >= output_count:
        calibration = [layer for layer in model.layers if layer.name == "uncalibrated"]
        return keras.Model(model.input, calibration[0].input, name=model.name) if calibration else model
    dense_layers = [layer for layer in model.layers if isinstance(layer, keras.layers.Dense)]
    if not dense_layers:
        raise UserError("--init replaces the last Dense layer to learn new classes, but this model has none")
    console.log(f"The model gets a new last layer, for these {len(classes)} classes.")
    head = keras.layers.Dense(output_count, "softmax", kernel_initializer="zeros", name=dense_layers[-1].name)
    return keras.Model(model.input, head(dense_layers[-1].input), name=model.name)


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Fit temperature scaling (Guo et al. 2017). Return the minimum cross-entropy, and its temperature."""
    logits = np.log(probabilities.astype(float) + 1e-30)
    # Smoothing assumes one more error than was observed, or an epoch without errors would become overconfident.
    # The cap stops a tiny validation set from making the model underconfident.
    smoothing = min(1 / (len(labels) + 1), 0.02)
    target_logits = (1 - smoothing) * logits[np.arange(len(labels)), labels] + smoothing * logits.mean(axis=1)

    def compute_loss(temperature: float) -> float:
        return float(np.mean(np.log(np.exp(logits / temperature).sum(axis=1)) - target_logits / temperature))

    temperature = float(min(np.geomspace(0.25, 2.5, 50), key=compute_loss))
    return compute_loss(temperature), temperature


def add_temperature_scaling(model: keras.Model, temperature: float) -> keras.Model:
    """Append stock layers that divide the logits of `model` by `temperature`."""
    layers = keras.layers
    # Generated layer names could collide with those of a model that was loaded from a file.
    x = layers.Rescaling(1, offset=1e-30, name="uncalibrated")(model.output)
    x = layers.Activation(keras.ops.log, name="log_probabilities")(x)
    x = layers.Rescaling(1 / temperature, name="temperature")(x)
    return keras.Model(model.input, layers.Softmax(name="calibrated")(x), name=model.name)


def predict_batches(model: Model, images: Sequence[np.ndarray]) -> np.ndarray:
    """Return the outputs, of shape (n, outputs), for n images of the model's input size."""
    padded = [*images, *images[: len(images) % 2]]  # An even count avoids a batch of one, on which oneDNN is slow.
    batches = itertools.batched(padded, BATCH_SIZE, strict=False)
    return np.concatenate([model.predict_on_batch(np.stack(batch)) for batch in batches])[: len(images)]


def predict_with_tta(
    classifier: Classifier, images: Sequence[np.ndarray], allow_tta: np.ndarray | bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs with test-time augmentation, and from a single pass. Both have shape (n, outputs)."""
    class_count = len(classifier.classes)
    single_pass = predict_batches(classifier.model, [classifier.resize_input(image) for image in images])
    outputs = single_pass.copy()
    # A badly cropped view is harmless only if the model can predict "no sign" for it.
    if outputs.shape[1] > class_count and not classifier.is_third_party:
        is_ambiguous = _get_sign_confidence(single_pass, class_count) < TTA_THRESHOLD
        for index in np.flatnonzero(allow_tta & is_ambiguous).tolist():
            views = _generate_views(images[index], *classifier.input_size)
            outputs[index] = average_views(predict_batches(classifier.model, views), class_count)
    return outputs, single_pass


def average_views(outputs: np.ndarray, class_count: int) -> np.ndarray:
    """Average `outputs`, of shape (views, outputs), with higher weights for the views that clearly show a sign."""
    return np.average(outputs, axis=0, weights=_get_sign_confidence(outputs, class_count) ** 4 + 1e-30)


def _get_sign_confidence(outputs: np.ndarray, class_count: int) -> np.ndarray:
    """Return each row's maximum probability, excluding "no sign"."""
    return outputs[:, np.arange(outputs.shape[1]) != class_count].max(axis=1).astype(float)


def _generate_views(image: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    views = []
    for zoom in TTA_ZOOMS:
        zoomed = image_io.resize_image(image, round(zoom * width), round(zoom * height))
        for shift_x, shift_y in TTA_SHIFTS:
            center = (zoomed.shape[1] - 1) / 2 + shift_x * width, (zoomed.shape[0] - 1) / 2 + shift_y * height
            views.append(cv2.getRectSubPix(zoomed, (width, height), center))
    return views
