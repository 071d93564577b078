"""`--prepare`: reproduce a third-party model's OpenCV preprocessing, and check that a model fits its inputs."""

import argparse
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from signs_and_steering import model_io
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError

NVIDIA_INPUT_SHAPE = (66, 200, 3)
NVIDIA_STEPS = "rows=60:135 yuv blur=3 size=200x66 divide=255"
SIZE_PATTERN = r"([1-9]\d{0,2})[x\xd7]([1-9]\d{0,2})"
NUMBER_PATTERN = r"(-?\d{1,9}(?:\.\d+)?)"


class Operation(NamedTuple):
    syntax: str  # As --help shows it.
    pattern: str
    function: Callable[..., np.ndarray]  # Takes an image, then the numbers that `pattern` captures.


class Step(NamedTuple):
    text: str
    operation: Operation
    arguments: list[float]


type Steps = list[Step] | None


def _crop_rows(image: np.ndarray, top: float, bottom: float) -> np.ndarray:
    if not top < bottom <= len(image):
        raise ValueError(f"the image has rows 0 to {len(image)}")
    return image[int(top) : int(bottom)]


def _resize_image(image: np.ndarray, width: float, height: float, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    return cv2.resize(image, (int(width), int(height)), interpolation=interpolation)


_resize_by_area = functools.partial(_resize_image, interpolation=cv2.INTER_AREA)
OPERATIONS = [
    Operation("rows=TOP:BOTTOM", r"rows=(\d{1,4}):(\d{1,4})", _crop_rows),
    Operation("size=WIDTHxHEIGHT", f"size={SIZE_PATTERN}", _resize_image),
    Operation("size=WIDTHxHEIGHT:area", f"size={SIZE_PATTERN}:area", _resize_by_area),
    Operation("yuv", "yuv", lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2YUV)),
    Operation("bgr", "bgr", lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2BGR)),
    Operation("grey", "gr[ae]y", lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)),
    Operation("equalise (after grey)", "equali[sz]e", cv2.equalizeHist),
    Operation("blur=N (odd)", r"blur=(\d?[13579])", lambda image, n: cv2.GaussianBlur(image, (int(n), int(n)), 0)),
    Operation("divide=N", rf"divide=(?![-0.]*$){NUMBER_PATTERN}", lambda image, n: image / np.float32(n)),
    Operation("subtract=N", f"subtract={NUMBER_PATTERN}", lambda image, n: image - np.float32(n)),
    Operation("raw (for none)", "raw", lambda image: image),
]
SYNTAX_HELP = ", ".join(operation.syntax for operation in OPERATIONS)


def add_prepare_argument(parser: argparse.ArgumentParser) -> None:
    description = f"the preprocessing that a third-party model expects, in order: {SYNTAX_HELP}"
    parser.add_argument("--prepare", type=parse_steps, metavar="STEPS", help=description)


def parse_steps(line: str) -> list[Step]:
    texts = re.sub(r"\s*=\s*", "=", line.lower()).replace(", ", " ").split()
    return [_parse_step(text) for text in texts or [""]]


def _parse_step(text: str) -> Step:
    for operation in OPERATIONS:
        if match := re.fullmatch(operation.pattern, text):
            return Step(text, operation, [float(number) for number in match.groups()])
    raise argparse.ArgumentTypeError(f"{text!r} is not a step. The steps are: {SYNTAX_HELP}")


def apply_steps(steps: Steps, image: np.ndarray) -> np.ndarray:
    """Apply `steps` in order. The result has shape (height, width, channels), with one channel for grayscale."""
    for step in steps or []:
        try:
            image = step.operation.function(image, *step.arguments)
        except (cv2.error, ValueError) as error:
            cause = error if isinstance(error, ValueError) else f"its input is {image.dtype} of shape {image.shape}"
            raise UserError(f"--prepare cannot apply {step.text}: {cause}") from error
    return np.atleast_3d(image)


def find_shape_errors(
    model: keras.Model, steps: Steps, image_shape: tuple | None, output_shapes: list[tuple], output_description: str
) -> list[str]:
    """List the reasons why `model`, after `steps`, cannot map an RGB image to one of `output_shapes`.

    An `image_shape` of None means that images are resized to the model's input, which may have any fixed size.
    """
    inputs, outputs = model_io.get_io_shapes(model)
    errors = []
    actual_input = f"the input shape is {', '.join(map(str, inputs)) or 'unknown'}"
    if len(inputs) != 1 or len(inputs[0]) != 3 or None in inputs[0]:
        expected_shape = image_shape or "(height, width, 3)"
        errors.append(
            f"{actual_input}, not one image of fixed size. Start the model with keras.Input({expected_shape})"
        )
    elif inputs[0] != (shape := apply_steps(steps, np.zeros(image_shape or (*inputs[0][:2], 3), np.uint8)).shape):
        if steps:
            errors.append(f"{actual_input}, but --prepare produces {shape}")
        else:
            advice = "Preprocess inside the model or, for a third-party model, give its author's steps to --prepare"
            if inputs[0] == NVIDIA_INPUT_SHAPE:
                advice += f'. For this shape, the most common are\n  --prepare "{NVIDIA_STEPS}"'
            errors.append(f"{actual_input}, but images have shape {shape}. {advice}")
    if inputs and not (len(outputs) == 1 and outputs[0] in output_shapes):
        errors.append(f"the output shape is {', '.join(map(str, outputs))}, not {output_description}")
    return errors


class PreprocessedModel:
    """Wrap a model and its `steps`, so that it takes raw RGB images of `image_shape` as this project's models do."""

    def __init__(self, model: keras.Model, steps: list[Step], image_shape: tuple[int, ...]) -> None:
        self.model, self.steps = model, steps
        self.input_shape: tuple = (None, *image_shape)

    def preprocess_batch(self, images: np.ndarray) -> np.ndarray:
        return np.stack([apply_steps(self.steps, image) for image in images])

    def predict_on_batch(self, images: np.ndarray) -> np.ndarray:
        return self.model.predict_on_batch(self.preprocess_batch(images))

    def compute_row_range(self) -> tuple[int, int]:
        """Return the start and stop of the raw image's rows that the steps keep."""
        _, height, width, _ = self.input_shape
        row_indices = np.tile(np.arange(height, dtype=np.float32)[:, None], width)
        kept_rows = apply_steps([step for step in self.steps if step.text.startswith(("rows", "size"))], row_indices)
        return round(float(kept_rows.min())), round(float(kept_rows.max())) + 1
