"""The car's pose on the road: its ground truth, and its estimation from one frame. road_estimator.py trains the model.

A road pose is (offset_m, heading_rad, curvature_per_m): the offset from the center line of the point midway between the
axles, the heading relative to the road there, and the road's curvature there. Right is positive.
"""

import csv
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from signs_and_steering import file_utils, model_io
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.steering import car
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.view_synthesis import CropRegion

GROUND_TRUTH_NAME = "ground_truth.csv"
POSE_COLUMNS = ("offset_m", "heading_error_deg", "curvature_per_m")
MIDPOINT_AHEAD_M = car.WHEELBASE_M / 2  # From the rear axle.
CROP_REGION = CropRegion(rows=range(38, 134), pool_size=(2, 2))  # It starts above the horizon, to include climbs.
INPUT_SHAPE = (*CROP_REGION.output_size[::-1], 3)
BATCH_SIZE = 64


def load_estimator(name: str | Path = "pretrained") -> keras.Model:
    """Load a model from CROP_REGION of a frame to a road pose."""
    path = model_io.resolve_model_path(name, "road.keras")
    model, _ = model_io.load_model(path)
    shapes, expected_shapes = model_io.get_io_shapes(model), ([INPUT_SHAPE], [(len(POSE_COLUMNS),)])
    if shapes != expected_shapes:
        raise UserError(
            f"{path} is not a road estimator: its input and output shapes are {shapes}, expected {expected_shapes}. "
            "Train one with road_estimator.py"
        )
    return model


def estimate_poses(estimator: keras.Model, frame_paths: Iterable[Path]) -> np.ndarray:
    """Return the road pose for each frame, with shape (n, 3)."""
    images = (CROP_REGION.crop_frame(read_frame(path)) for path in frame_paths)
    batches = itertools.batched(images, BATCH_SIZE, strict=False)
    return np.concatenate([estimator.predict_on_batch(np.stack(batch)) for batch in batches], dtype=float)


def measure_side_camera_error(estimator: keras.Model, frame_paths: np.ndarray) -> float:
    """Return the median error, in meters, of the distance that `estimator` measures between the two side cameras.

    `frame_paths` has shape (n, 3). The result is infinite if no row has both side frames.
    """
    pairs = [(left, right) for _, left, right in frame_paths if left and right]
    if not pairs:
        return math.inf
    poses = estimate_poses(estimator, itertools.chain.from_iterable(pairs))
    left_poses, right_poses = poses[::2], poses[1::2]
    expected_m = np.ptp(car.CAMERA_OFFSETS_M) * np.cos(left_poses[:, 1])
    return float(np.median(np.abs(right_poses[:, 0] - left_poses[:, 0] - expected_m)))


def write_ground_truth(directory: Path, image_names: Sequence[str], states: Sequence[dict[str, float]]) -> None:
    """Write one row for each center frame. Each of `states` has POSE_COLUMNS, and may have more."""
    with (directory / GROUND_TRUTH_NAME).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["image", *states[0]])
        writer.writeheader()
        writer.writerows({"image": name} | state for name, state in zip(image_names, states, strict=True))


def read_ground_truth(path: Path) -> dict[Path, np.ndarray]:
    """Map each center frame that the table at `path` names, in the IMG directory beside it, to its road pose."""
    poses, reader = {}, csv.DictReader(file_utils.read_lines(path), restval="")
    if missing_columns := [name for name in ("image", *POSE_COLUMNS) if name not in (reader.fieldnames or [])]:
        raise UserError(f"{path} lacks the columns {', '.join(missing_columns)}. See docs/scoring.md for its format")
    for row in reader:
        values = [row[name] for name in POSE_COLUMNS]
        try:
            pose = np.asarray_chkfinite(values, float)
        except ValueError as error:
            raise UserError(f"{path}, line {reader.line_num}: the pose is {values}, expected finite numbers") from error
        poses[path.parent / "IMG" / row["image"]] = pose * (1, math.pi / 180, 1)
    return poses
