"""Train the model with which replay.py finds the road: from one frame to offset, heading and curvature.

python road_estimator.py my_laps                           train on every ground_truth.csv under my_laps
python replay.py model.h5 data --estimator road.keras      score with the result

The pretrained one knows the simulator's lake and jungle tracks and the built-in ones. It only scores, and never labels.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import util
from signs_and_steering import cli, console, file_utils, model_io, training
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.steering import car, road_pose
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.road_pose import CROP_REGION, GROUND_TRUTH_NAME, MIDPOINT_AHEAD_M
from signs_and_steering.steering.view_synthesis import ViewSynthesizer

type LabeledFrames = dict[Path, np.ndarray]  # The road pose of each center frame.

POSE_SCALES = np.array([2, 0.15, 0.04], np.float32)  # Typical magnitudes, which balance the three losses.
SYNTHESIZED_VIEWS_PER_ROW = 3
OFFSET_SD_M, HEADING_SD_RAD = 1.2, math.radians(6)
VALIDATION_FRACTION = 0.04
MIN_ROW_COUNT = 50
BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 64, 4e-3, 0.05


def find_labeled_frames(directories: list[Path]) -> tuple[LabeledFrames, LabeledFrames]:
    """Return the training and the validation frames, with their road poses. The end of each table validates."""
    train_poses: LabeledFrames = {}
    validation_poses: LabeledFrames = {}
    for directory in directories:
        if not (table_paths := sorted(directory.rglob(GROUND_TRUTH_NAME))):
            raise UserError(f"there is no {GROUND_TRUTH_NAME} under {directory}. simulator.py --record writes one")
        for table_path in table_paths:
            rows = list(road_pose.read_ground_truth(table_path).items())
            if len(rows) < MIN_ROW_COUNT:
                raise UserError(f"{table_path} has {len(rows)} rows, expected at least {MIN_ROW_COUNT}")
            train_count = round(len(rows) * (1 - VALIDATION_FRACTION))
            train_poses.update(rows[:train_count])
            validation_poses.update(rows[train_count:])
    return train_poses, validation_poses


def generate_views(path: Path, pose: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield a center frame with its pose, and then views from random poses if it has side frames to give depth."""
    yield CROP_REGION.crop_frame(read_frame(path)), pose
    camera_paths = [path.with_name(path.name.replace("center", camera, 1)) for camera in car.CAMERAS]
    if "center" in path.name and all(camera_path.is_file() for camera_path in camera_paths):
        synthesizer = ViewSynthesizer(CROP_REGION, is_recording=True)
        source = synthesizer.load_stereo_frame(*camera_paths)
        for offset_m, heading_rad in rng.normal(0, (OFFSET_SD_M, HEADING_SD_RAD), (SYNTHESIZED_VIEWS_PER_ROW, 2)):
            change = np.array([offset_m + MIDPOINT_AHEAD_M * math.sin(heading_rad), heading_rad, 0])
            yield synthesizer.synthesize_view(source, offset_m, heading_rad), pose + change


def load_views(poses: LabeledFrames, rng: np.random.Generator) -> training.Batch:
    rows = console.create_progress_bar("Reading", "frame", poses.items())
    images, targets = zip(*(view for path, pose in rows for view in generate_views(path, pose, rng)), strict=True)
    return np.stack(images), np.array(targets, np.float32)


def augment_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change the lighting and the texture, but not the geometry."""
    if rng.random() < 0.3:
        image = util.add_shadow(image, rng, gain=rng.uniform(0.3, 0.8))
    if rng.random() < 0.3:
        image = util.add_patchy_shadows(image, rng, gain=rng.uniform(0.3, 0.8))
    if rng.random() < 0.3:
        image = util.add_occlusion(image, rng, max_fraction=0.4)
    if rng.random() < 0.2:
        image = util.add_motion_blur(image, rng, max_radius_px=1)
    elif rng.random() < 0.2:
        image = util.sharpen_image(image, amount=rng.uniform(0, 1.5))
    if rng.random() < 0.25:
        image = util.mix_channels(image, rng)
    return util.adjust_color(image, rng.uniform(0.5, 1.5) * rng.uniform(0.85, 1.15, 3), rng.uniform(0.4, 1.5))


def generate_batches(images: np.ndarray, poses: np.ndarray, rng: np.random.Generator) -> Iterator[training.Batch]:
    while True:
        indices = rng.integers(len(images), size=BATCH_SIZE)
        yield np.stack([augment_image(images[index], rng) for index in indices]), poses[indices]


def build() -> keras.Model:
    layers = keras.layers
    image = keras.Input(road_pose.INPUT_SHAPE)
    x = layers.GroupNormalization(1, epsilon=4, center=False, scale=False)(image)
    for filter_count, kernel_size, stride in ((16, 5, 2), (32, 3, 2), (48, 3, 2), (64, 3, 2), (64, 3, 1)):
        x = layers.Conv2D(filter_count, kernel_size, stride, "same", activation="relu")(x)
    x = layers.Dense(64, activation="relu")(layers.Flatten()(x))
    pose = layers.Rescaling(POSE_SCALES.tolist())(layers.Dense(len(POSE_SCALES))(x))
    return keras.Model(image, pose, name="road_estimator")


def compute_loss(expected_poses: keras.KerasTensor, poses: keras.KerasTensor) -> keras.KerasTensor:
    return keras.losses.huber(expected_poses / POSE_SCALES, poses / POSE_SCALES, delta=0.1)


def train(model: keras.Model, batches: Iterator[training.Batch], step_count: int) -> None:
    from signs_and_steering import callbacks
    from signs_and_steering.optimizers import Muon, WarmupLinearDecay

    model.compile(Muon(WarmupLinearDecay(LEARNING_RATE, step_count), weight_decay=WEIGHT_DECAY), compute_loss)
    with (
        callbacks.InterruptHandler("No model was written.") as interrupt_handler,
        callbacks.ProgressLogger(step_count) as progress_logger,
        training.open_input_pipeline(batches) as inputs,
    ):
        model.fit(
            inputs, steps_per_epoch=step_count, shuffle=False, verbose=0, callbacks=[progress_logger, interrupt_handler]
        )


def run_training(args: argparse.Namespace) -> None:
    file_utils.check_writable(args.model)
    rng = np.random.default_rng(args.seed)
    train_poses, validation_poses = find_labeled_frames(args.directories)
    batches = generate_batches(*load_views(train_poses, rng), rng)
    validation_images, expected_poses = load_views(validation_poses, rng)
    keras.utils.set_random_seed(args.seed)
    model = build()
    train(model, batches, args.steps)
    with file_utils.write_atomically(args.model) as temporary_path:
        metadata = model_io.ModelMetadata(f"{len(train_poses):,} frames with ground truth")
        model_io.save_model(model, temporary_path, metadata)
    errors = np.abs(model.predict(validation_images, verbose=0) - expected_poses)
    offset_m, heading_rad, curvature_per_m = errors.mean(axis=0)
    print(
        f"Wrote {args.model}. Mean absolute error on {len(errors):,} validation views: offset {offset_m:.2f} m, "
        f"heading {math.degrees(heading_rad):.1f} degrees, curvature {curvature_per_m:.4f} per m."
    )


@cli.define_command
def main(arguments: list[str]) -> None:
    parser, in_range = cli.create_parser(__doc__), cli.make_range_type
    parser.add_argument("directories", type=Path, nargs="+", metavar="DIR", help="recordings with ground truth")
    parser.add_argument("--model", type=Path, default=Path("road.keras"), help="the file to write; default: road.keras")
    parser.add_argument("--steps", type=in_range(1, 10**7), default=8000, metavar="N", help="default: 8000")
    parser.add_argument("--seed", type=in_range(0, 2**32 - 1), default=0, metavar="N", help="default: 0")
    args = parser.parse_intermixed_args(arguments)
    if args.model.suffix != ".keras":
        parser.error("--model must end in .keras")
    run_training(args)


if __name__ == "__main__":
    main()
