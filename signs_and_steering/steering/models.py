"""Load steering models, run them as policies, and rank their results."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from signs_and_steering import cli, console, file_utils, model_io, preprocessing
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.keras_compat import LambdaLayerError, Rescale
from signs_and_steering.model_io import IncompatibleModelError, ModelMetadata
from signs_and_steering.preprocessing import PreprocessedModel, Steps
from signs_and_steering.steering import car
from signs_and_steering.steering.recording import Recording
from signs_and_steering.steering.view_synthesis import CropRegion

type SteeringModel = keras.Model | PreprocessedModel
type SteerFunction = Callable[[np.ndarray], ArrayLike]  # From uint8 frames (n, 160, 320, 3) to n steering values.

RESCALE_ADVICE = """Or, if that layer only rescales the pixels, replace it with a stock layer:
  for x/255 - 0.5    add  --rescale 0.00392157 -0.5
  for x/127.5 - 1    add  --rescale 0.00784314 -1"""


class LoadedModel(NamedTuple):
    model: SteeringModel
    metadata: ModelMetadata


def add_third_party_arguments(parser: argparse.ArgumentParser) -> None:
    preprocessing.add_prepare_argument(parser)
    parser.add_argument(
        "--rescale",
        type=cli.make_range_type(-1e6, 1e6, float),
        nargs=2,
        metavar=("SCALE", "OFFSET"),
        help="replace the model's Lambda layer with x * SCALE + OFFSET",
    )


def load_steering_model(
    name: str | Path, rescale: Rescale = None, steps: Steps = None, only_if_needed: bool = False
) -> LoadedModel:
    """Load a MODEL argument as a model from raw frames to steering.

    With `only_if_needed`, `rescale` applies only to a model with a Lambda layer, and `steps` to a third-party model.
    """
    path = model_io.resolve_model_path(name, "model.h5")
    try:
        model, metadata = model_io.load_model(path, None if only_if_needed else rescale)
    except IncompatibleModelError as error:
        if not isinstance(error.__cause__, LambdaLayerError):
            raise
        if not rescale:
            raise UserError(f"{error}.\n{RESCALE_ADVICE}") from error
        return load_steering_model(name, rescale, steps)
    steps = None if only_if_needed and metadata.trained_on else steps
    if causes := find_incompatibilities(model, steps):
        raise IncompatibleModelError(path, *causes)
    model = model_io.convert_to_functional(model)
    if steps:
        model = PreprocessedModel(model, steps, car.FRAME_SHAPE)
    try:
        model.predict_on_batch(np.zeros((1, *car.FRAME_SHAPE), np.uint8))  # This also compiles it before serving.
    except Exception as error:
        raise IncompatibleModelError(path, f"inference failed ({console.sanitize_text(error)[-200:]})") from error
    return LoadedModel(model, metadata)


def load_steering_models(
    names: list[str], rescale: Rescale, steps: Steps
) -> tuple[dict[str, LoadedModel], dict[str, str]]:
    """Load MODEL arguments, which may be patterns. Return the models, and the error of each that failed, by name."""
    names = list(dict.fromkeys(str(path) for name in names for path in file_utils.expand_glob(Path(name))))
    models, errors = {}, {}
    for name in names:
        try:
            models[name] = load_steering_model(name, rescale, steps, only_if_needed=len(names) > 1)
        except UserError as error:
            errors[name] = str(error)
    return models, errors


def find_incompatibilities(model: keras.Model, steps: Steps = None) -> list[str]:
    """List the reasons why `model` cannot map a camera frame to steering."""
    return preprocessing.find_shape_errors(model, steps, car.FRAME_SHAPE, [(1,), ()], "one steering value")


def split_at_crop(model: keras.Model) -> tuple[CropRegion, keras.Model]:
    """Split `model` after a leading Cropping2D and AveragePooling2D. Return their region, and the remaining layers.

    The generator applies the region itself, so that it augments far fewer pixels. Other models get full frames.
    """
    crop_region, tensor = CropRegion(), model.input
    layer = _find_only_consumer(model, tensor)
    if isinstance(layer, keras.layers.Cropping2D):
        (top, bottom), (left, right) = layer.cropping
        crop_region = CropRegion(range(top, car.FRAME_HEIGHT - bottom), range(left, car.FRAME_WIDTH - right))
        tensor = layer.output
    layer = _find_only_consumer(model, tensor)
    if isinstance(layer, keras.layers.AveragePooling2D) and layer.strides == layer.pool_size:
        pool_height, pool_width = layer.pool_size
        # Resizing equals pooling only if the pool size divides the crop.
        if len(crop_region.rows) % pool_height == len(crop_region.columns) % pool_width == 0:
            crop_region, tensor = crop_region._replace(pool_size=(pool_height, pool_width)), layer.output
    return crop_region, keras.Model(tensor, model.output)


def predict_steering(steer: SteerFunction, frames: np.ndarray) -> np.ndarray:
    """Return the steering for each of `frames`, validated and clipped to the range -1 to 1."""
    steering = np.asarray(steer(frames), float).ravel()
    if len(steering) != len(frames) or not np.isfinite(steering).all():
        raise UserError(f"expected one finite steering value per frame, but the model returned {steering[:5].tolist()}")
    return steering.clip(-1, 1)


def describe_model(name: str | Path, metadata: ModelMetadata) -> str:
    return f"The model {name} was trained on {metadata.trained_on or 'unknown data'}."


def sample_checksums(recording: Recording) -> list[int]:
    """Return the checksums of an eighth of the frames. They are selected by value, so any copy gives the same ones."""
    return np.unique(recording.checksums[recording.checksums % 8 == 0]).tolist()


def estimate_trained_fraction(metadata: ModelMetadata, recording: Recording) -> float | None:
    """Estimate the fraction of `recording` that was in the model's training data. Return None if that is unknown."""
    checksums = sample_checksums(recording)
    if not checksums or not metadata.frame_checksums:
        return None
    return round(float(np.isin(checksums, metadata.frame_checksums).mean()), 2)  # Rounding hides a CRC collision.


def print_results(
    results: list[dict],
    errors: dict[str, str],
    format_single: Callable[[dict], str],
    sort_key: Callable[[dict], tuple],
    columns: dict[str, str],
    as_json: bool,
) -> None:
    """Print one model's result, or rank several in a table whose `columns` map headers to format strings."""
    if len(results) + len(errors) == 1:
        if errors:
            raise UserError(*errors.values())
        print(json.dumps(results[0]) if as_json else format_single(results[0]))
        return
    rows = sorted(results, key=sort_key) + [{"model": name, "error": error} for name, error in errors.items()]
    print(json.dumps(rows) if as_json else _format_ranking(rows, columns))
    if not results:
        raise UserError("none of the models could be scored")


def _format_ranking(rows: list[dict], columns: dict[str, str]) -> str:
    names = [console.sanitize_text(row["model"]) for row in rows]
    name_width = max(map(len, ["Model", *names]))
    lines = ["  ".join(["Model".ljust(name_width), *columns])]
    for name, row in zip(names, rows, strict=True):
        if "error" in row:
            cells = [f"error: {' '.join(console.sanitize_text(row['error']).split())}"]
        else:
            cells = [template.format(**row).rjust(len(header)) for header, template in columns.items()]
        lines.append("  ".join([name.ljust(name_width), *cells]))
    return "\n".join(lines)


def _find_only_consumer(model: keras.Model, tensor: keras.KerasTensor) -> Any:
    """Return the operation that takes `tensor`, or None unless there is exactly one."""
    consumers = [
        operation
        for operation in model.operations[1:]
        if any(argument is tensor for argument in keras.tree.flatten(operation.input))
    ]
    return consumers[0] if len(consumers) == 1 else None
