"""Train NVIDIA's steering model on simulator recordings (behavioral cloning).

python model.py                  train on data/, or on built-in tracks if there is no recording
python model.py --data my_laps   train on your own recordings, and write model.h5 and model.json
python model.py --summary        only describe the data
"""

import argparse
import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import util
from signs_and_steering import cli, console, file_utils, model_io, run_report, training
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.model_io import ModelMetadata
from signs_and_steering.steering import car, dataset, figures, labels, lanes, models
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.recipes import RECIPES, PoseRecipe, ShiftRecipe, SteeringRecipe
from signs_and_steering.steering.recording import Recording, read_recording
from signs_and_steering.steering.synthetic_roads import SyntheticRoad
from signs_and_steering.steering.validation import Validator
from signs_and_steering.steering.view_synthesis import CropRegion, ViewSynthesizer

DEFAULT_DATA = Path("data")
BUILT_IN_TRACK_IDS = range(1000, 1012)  # People test on small ids.
VALIDATION_SAMPLES = 1024
MEMORY_BUDGET_BYTES = 785_000_000  # For the rows, and a cache of about 8,000 stereo frames.
BYTES_PER_ROW = 4000  # Mostly the paths of its frames.


class Sample(NamedTuple):
    """A training example whose image is rendered only if bias annealing accepts its steering."""

    steering: float
    render_image: Callable[[bool], np.ndarray]  # Takes whether to flip, and returns the cropped model input.


type Sampler = Callable[[int, np.random.Generator], Sample]  # Draws a random sample from a row of the recording.


def load_recording(args: argparse.Namespace, recipe: SteeringRecipe) -> tuple[Recording, str]:
    """Return the training data and its description. Without a recording, record the built-in tracks."""
    use_built_in = not args.data and not dataset.may_contain_recording(DEFAULT_DATA)
    paths = [record_built_in_tracks()] if use_built_in else args.data or [DEFAULT_DATA]
    recording = read_recording(paths, args.off_centre)
    if isinstance(recipe, PoseRecipe) and not args.off_centre:
        recording = lanes.detect_lane_keeping(recording)
    source = "built-in tracks only" if use_built_in else dataset.format_directory_names(recording)
    return recording, f"{len(recording):,} rows of {source}"


def record_built_in_tracks() -> Path:
    from signs_and_steering.simulation.environment import record_laps  # This imports SciPy, which is slow.

    directory = file_utils.create_run_directory("built-in-laps")
    console.log(
        f"There is no recording in {DEFAULT_DATA}/, so this trains on BUILT-IN TRACKS, recorded now in {directory}.\n"
        f"For real data, record laps in the simulator's training mode into {DEFAULT_DATA}/, or pass them to --data."
    )
    for track_id in BUILT_IN_TRACK_IDS:
        record_laps(directory / f"track-{track_id}", track_id, laps=1)
    return directory


def sample_shifted_frame(
    recording: Recording, recipe: ShiftRecipe, crop_region: CropRegion, row: int, rng: np.random.Generator
) -> Sample:
    """Translate a random camera's frame, and correct the recorded steering in proportion."""
    camera = rng.choice(np.flatnonzero(recording.frame_paths[row])) if recipe.side_cameras else 0
    shift_px = rng.uniform(-1, 1, 2) * recipe.shift_px
    correction = recipe.steering_per_px * shift_px[0] - recipe.side_correction * np.sign(car.CAMERA_OFFSETS_M[camera])

    def render_image(flip: bool) -> np.ndarray:
        frame = util.warp_affine(read_frame(recording.frame_paths[row, camera]), shift_px=shift_px)
        return crop_region.crop_frame(util.flip_horizontally(frame) if flip else frame)

    return Sample(float(np.clip(recording.steering[row] + correction, -1, 1)), render_image)


def sample_perturbed_pose(
    recording: Recording,
    targets: list[labels.PursuitTarget],
    recipe: PoseRecipe,
    synthesizer: ViewSynthesizer,
    row: int,
    rng: np.random.Generator,
) -> Sample:
    """Synthesize the view from a random pose near the driver's, labeled with the steering back to their path."""
    offset_z, heading_z, curvature_z = rng.normal(size=3).clip(-2.7, 2.7).tolist()
    offset_m, heading_rad = offset_z * recipe.offset_sd_m, math.radians(heading_z * recipe.heading_sd_deg)
    curvature_per_m = curvature_z * recipe.curvature_sd_per_m
    offset_m -= 1.3 * rng.random() * recording.off_center_m[row]  # From the driver's lane to past the road's center.

    def render_image(flip: bool) -> np.ndarray:
        center_path, *side_paths = recording.frame_paths[row]
        source = synthesizer.load_stereo_frame(center_path, *(side_paths if recipe.side_cameras else [None, None]))
        return synthesizer.synthesize_view(source, offset_m, heading_rad, flip, curvature_per_m)

    return Sample(labels.compute_label(targets[row], offset_m, heading_rad, curvature_per_m), render_image)


def create_sampler(recording: Recording, recipe: SteeringRecipe, synthesizer: ViewSynthesizer) -> Sampler:
    if isinstance(recipe, ShiftRecipe):
        return functools.partial(sample_shifted_frame, recording, recipe, synthesizer.crop_region)
    assert isinstance(recipe, PoseRecipe)
    targets = labels.compute_targets(recording, recipe)
    return functools.partial(sample_perturbed_pose, recording, targets, recipe, synthesizer)


def mix_synthetic_roads(sampler: Sampler, road: SyntheticRoad, probability: float) -> Sampler:
    """Return a sampler that, with `probability`, draws from the synthetic `road` instead of from `sampler`."""

    def sample_mixture(row: int, rng: np.random.Generator) -> Sample:
        if not probability or rng.random() >= probability:
            return sampler(row, rng)
        pose = road.sample_pose(rng)
        return Sample(road.compute_label(pose), functools.partial(road.render_view, pose, rng))

    return sample_mixture


def sample_with_bias_annealing(
    sampler: Sampler, row_indices: np.ndarray, recipe: SteeringRecipe, epoch: int, rng: np.random.Generator
) -> Sample:
    """Draw one sample by rejection sampling, accepting it with probability min(1, abs(steering) + bias).

    The bias decays as 1 / epoch, so straight driving becomes rarer.
    """
    bias = max(1 / epoch, recipe.min_bias)
    while True:
        sample = sampler(row_indices[rng.integers(len(row_indices))], rng)
        if abs(sample.steering) + bias >= rng.random():
            return sample


def augment_sample(
    sample: Sample, recipe: SteeringRecipe, crop_region: CropRegion, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Render `sample` with a random flip and random lighting. Return the image and its steering."""
    flip = rng.random() < recipe.flip
    image, steering = sample.render_image(flip), -sample.steering if flip else sample.steering
    if rng.random() < recipe.shadow:
        image = util.add_shadow(image, rng, gain=rng.uniform(*recipe.shadow_brightness))
    if rng.random() < recipe.tree_shadows:
        image = util.add_patchy_shadows(image, rng, gain=rng.uniform(*recipe.shadow_brightness))
    if rng.random() < recipe.pitch:
        shift_y_px = rng.normal(0, 3 / crop_region.pool_size[0])
        image = util.warp_affine(image, rotation_deg=rng.normal(0, 1), shift_px=(0, shift_y_px))
    gains = rng.uniform(*recipe.brightness) * (1 + recipe.tint * rng.uniform(-1, 1, 3))
    return util.adjust_color(image, gains, saturation=rng.uniform(*recipe.saturation)), steering


def generate_batches(
    sampler: Sampler, row_indices: np.ndarray, recipe: SteeringRecipe, crop_region: CropRegion, seed: int
) -> Iterator[training.Batch]:
    """Yield every epoch's batches: uint8 images (n, height, width, 3) and float32 steering (n, 1)."""
    rng = np.random.default_rng(seed)
    for epoch in range(1, recipe.epochs + 1):
        rows = rng.permutation(row_indices)[: recipe.epoch_rows]
        for _ in range(recipe.steps_per_epoch):
            samples = [sample_with_bias_annealing(sampler, rows, recipe, epoch, rng) for _ in range(recipe.batch_size)]
            images, steering = zip(*(augment_sample(each, recipe, crop_region, rng) for each in samples), strict=True)
            yield np.stack(images), np.array(steering, np.float32)[:, None]


def plot_training_data(
    output_directory: Path,
    recording: Recording,
    rows: np.ndarray,
    recipe: SteeringRecipe,
    synthesizer: ViewSynthesizer,
    road: SyntheticRoad,
) -> None:
    """Plot the distribution of the generator's labels, and one row with each augmentation."""
    rng, crop_region = np.random.default_rng(0), synthesizer.crop_region
    sampler = mix_synthetic_roads(create_sampler(recording, recipe, synthesizer), road, recipe.synthetic_roads)
    histograms = {"as recorded": recording.steering[rows]}
    for epoch in (1, recipe.epochs):
        samples = [sample_with_bias_annealing(sampler, rows, recipe, epoch, rng) for _ in range(3000)]
        signs = np.where(rng.random(len(samples)) < recipe.flip, -1, 1)
        histograms[f"from the generator, epoch {epoch}"] = signs * [sample.steering for sample in samples]
    figures.plot_steering_histograms(output_directory, histograms)

    row = rows[len(rows) // 3]
    start = max(0, row - 100)  # Labels are recomputed for each variant of the recipe, so use a short excerpt.

    def draw_sample(variant: SteeringRecipe) -> tuple[np.ndarray, float]:
        excerpt_sampler = create_sampler(recording[start : row + 100], variant, synthesizer)
        sample = mix_synthetic_roads(excerpt_sampler, road, variant.synthetic_roads)(row - start, rng)
        return augment_sample(sample, variant, crop_region, rng)

    figures.plot_recording(output_directory, recording, row, recipe)
    figures.plot_augmented_samples(output_directory, recipe, crop_region, draw_sample)


def build(recipe: SteeringRecipe) -> keras.Model:
    """Build the model of Bojarski et al. 2016, from raw RGB frames to steering. To replace it, see docs/changing.md."""
    layers = keras.layers
    frame = keras.Input(car.FRAME_SHAPE)
    top, bottom = recipe.rows
    x = layers.Cropping2D(((top, car.FRAME_HEIGHT - bottom), (recipe.side_crop_px, recipe.side_crop_px)))(frame)
    if recipe.shrink != (1, 1):
        x = layers.AveragePooling2D(recipe.shrink)(x)
    if recipe.standardize:
        x = layers.GroupNormalization(1, epsilon=4, center=False, scale=False)(x)
    else:
        x = layers.Rescaling(1 / 127.5, -1)(x)
    for width in recipe.widths:
        x = layers.Conv2D(width, 5, 2, recipe.padding, activation="relu")(x)
    for width in (64, 64):
        x = layers.Conv2D(width, 3, activation="relu")(x)
    x = layers.Flatten()(x)
    for width, dropout in ((100, recipe.dropout), (50, recipe.dropout), (10, recipe.last_dropout)):
        x = layers.Dropout(dropout)(layers.Dense(width, activation="relu")(x))
    return keras.Model(frame, layers.Dense(1)(x), name="steering")


def create_model(recipe: SteeringRecipe, seed: int, init: str | None) -> tuple[keras.Model, ModelMetadata]:
    """Build or load the model to train, and check that it can be served and saved."""
    keras.utils.set_random_seed(seed)
    if init:
        model, metadata = model_io.load_model(model_io.resolve_model_path(init, "model.h5"))
    else:
        model, metadata = training.build_model(build, recipe), ModelMetadata()
    if causes := models.find_incompatibilities(model):
        raise UserError(f"{init or 'the model from build(recipe)'} cannot steer: {'; '.join(causes)}")
    model = model_io.convert_to_functional(model)
    model_io.check_serializable(model, ".h5")
    return model, metadata


def train(
    model: keras.Model, recording: Recording, recipe: SteeringRecipe, seed: int, out: Path, metadata: ModelMetadata
) -> tuple[dict, list[training.Metrics]]:
    """Fit `model`, and keep the best epoch's weights in it and in `out`. Return its results and the history."""
    from signs_and_steering import callbacks

    crop_region, cropped_model = models.split_at_crop(model)  # The two models share their weights.
    train_rows, validation_rows = dataset.split_rows(recording, recipe, np.random.default_rng(seed))
    synthesizer = ViewSynthesizer(crop_region, cache_bytes=max(0, MEMORY_BUDGET_BYTES - BYTES_PER_ROW * len(recording)))
    road = SyntheticRoad(crop_region, np.random.default_rng(seed))
    sampler = create_sampler(recording, recipe, synthesizer)
    train_sampler = mix_synthetic_roads(sampler, road, recipe.synthetic_roads)
    train_batches = generate_batches(train_sampler, train_rows, recipe, crop_region, seed)
    plot_training_data(out, recording, train_rows, recipe, synthesizer, road)

    validation_recipe = replace(recipe, epochs=1, epoch_samples=min(VALIDATION_SAMPLES, recipe.epoch_samples))
    validation_batches = list(generate_batches(sampler, validation_rows, validation_recipe, crop_region, seed))
    validation_segments = dataset.select_rows(recording, validation_rows) if recipe.closed_loop else None
    validator = Validator(cropped_model, validation_batches, validation_segments, synthesizer)
    checkpoint = callbacks.BestCheckpoint(
        "validation_loss", lambda _: model_io.save_model(model, out / "best.h5", metadata)
    )

    cropped_model.compile(training.create_optimizer(recipe, recipe.steps_per_epoch), keras.losses.MeanSquaredError())
    with (
        callbacks.InterruptHandler(training.RESUME_MESSAGE.format(out / "best.h5")) as interrupt_handler,
        callbacks.ProgressLogger(recipe.epochs * recipe.steps_per_epoch) as progress_logger,
        training.open_input_pipeline(train_batches) as inputs,
    ):
        cropped_model.fit(
            inputs,
            steps_per_epoch=recipe.steps_per_epoch,
            epochs=recipe.epochs,
            shuffle=False,  # The generator shuffles.
            verbose=0,
            callbacks=[
                keras.callbacks.LambdaCallback(on_epoch_end=validator.validate_epoch),
                checkpoint,
                callbacks.HistoryLogger(out / "history.csv"),
                progress_logger,
                interrupt_handler,
            ],
        )
    return validator.report_epoch(checkpoint.best_metrics, out), checkpoint.history


def run_training(args: argparse.Namespace, recipe: SteeringRecipe, start_s: float) -> None:
    architecture_path = args.model.with_suffix(".json")
    file_utils.check_writable(args.model)
    file_utils.check_writable(architecture_path)
    recording, trained_on = load_recording(args, recipe)
    model, initial_metadata = create_model(recipe, args.seed, args.init)
    if args.init:
        trained_on += f", after {initial_metadata.trained_on or Path(args.init).name}"
    metadata = ModelMetadata(
        trained_on, sorted({*initial_metadata.frame_checksums, *models.sample_checksums(recording)})
    )
    output_pattern = run_report.get_output_pattern(args.out, args.model, architecture_path)
    with file_utils.open_output_directory(args.out, "steering", output_pattern) as output_directory:
        console.log(f"Training on {trained_on}. The best model so far is kept in {output_directory / 'best.h5'}.")
        results, history = train(model, recording, recipe, args.seed, output_directory, metadata)
        with file_utils.write_atomically(args.model) as temporary_path:
            model_io.save_model(model, temporary_path, metadata)
            temporary_path.with_name(architecture_path.name).write_text(model.to_json(), encoding="utf-8")
        settings = run_report.collect_settings(recipe, args) | {"off_centre_m": args.off_centre}
        details = {"data": dataset.summarize_recording(recording) | {"trained_on": trained_on}, "history": history}
        metrics = run_report.write_report(output_directory, model, settings, results, details, start_s)
    if args.json:
        print(json.dumps(metrics))
        return
    print(f"Wrote {args.model} and {architecture_path}; figures and metrics are in {output_directory}.")
    if results["beats_never_steering"]:
        print(f"To drive:\n  {console.format_command('drive.py', args.model, 'run1')}")
    else:
        print("This model does not beat never steering. Record more laps, train for longer, or check the architecture.")


def run_summary(args: argparse.Namespace) -> None:
    if not args.data and not dataset.may_contain_recording(DEFAULT_DATA):
        raise UserError(f"there is no recording in {DEFAULT_DATA}/ to describe. Pass one to --data")
    recording = read_recording(args.data or [DEFAULT_DATA])
    print(json.dumps(dataset.summarize_recording(recording)) if args.json else dataset.format_summary(recording))


@cli.define_command
def main(arguments: list[str]) -> None:
    start_s = time.monotonic()
    parser = cli.create_parser(__doc__)
    parser.add_argument("--data", type=Path, nargs="+", metavar="PATH", help="logs or directories; default: data")
    training.add_training_arguments(parser, RECIPES)
    parser.add_argument("--model", type=Path, default=Path("model.h5"), help="the file to write; default: model.h5")
    parser.add_argument(
        "--off-centre",
        type=cli.make_range_type(-4, 4, float),
        nargs="+",
        metavar="M",
        help="for each --data path, its driver's offset right of the road's center; the model learns the center",
    )
    args = parser.parse_args(arguments)
    if args.summary:
        unused_options = [*training.TRAINING_OPTIONS, "out", "model", "off_centre"]
        cli.reject_unused_options(parser, arguments, "--summary", unused_options)
        return run_summary(args)
    recipe = replace(RECIPES[args.recipe], **training.collect_overrides(RECIPES[args.recipe], args))
    if args.model.suffix != ".h5":
        parser.error("--model must end in .h5")
    if args.off_centre and (len(args.off_centre) != len(args.data or []) or not isinstance(recipe, PoseRecipe)):
        parser.error("--off-centre takes one number for each --data path, and only the fast recipe uses it")
    run_training(args, recipe, start_s)


if __name__ == "__main__":
    main()
