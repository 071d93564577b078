"""Detect traffic signs in street photos and dashcam videos.

python sign_finder.py photo.jpg            list its signs, and write an annotated copy
python sign_finder.py drive.mp4            list each sign once, and write an annotated video
python sign_finder.py --train --data PATH  train the detector on GTSDB, and evaluate it
"""

import argparse
import functools
import json
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import util
from signs_and_steering import cli, config, console, file_utils, model_io, preprocessing, run_report, training
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.signs import annotation, boxes, detection_data, detection_metrics
from signs_and_steering.signs.classifier import load_classifier, load_selected_classifier
from signs_and_steering.signs.detection_data import AnnotatedImage
from signs_and_steering.signs.detector import PADDING_LEVEL, detect_signs, load_detector, propose_boxes
from signs_and_steering.signs.recipes import DetectorRecipe

type Pyramid = tuple[np.ndarray, np.ndarray]  # An image, and a copy that is downsampled by DOWNSAMPLING_FACTOR.
type Region = tuple[int, np.ndarray]  # The index of an image, and a box in it.

DEFAULT_DATA = Path("data", "gtsdb")
CROP_PX = 96
DOWNSAMPLING_FACTOR = 4
NEGATIVE_LOSS_WEIGHT = 2  # A full image has far more negative cells than a crop has.
BOX_LOSS_WEIGHT = 2


def build_pyramid(image: np.ndarray) -> Pyramid:
    scale = 1 / DOWNSAMPLING_FACTOR
    return image, cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def sample_crop(
    pyramid: Pyramid, sign_boxes: np.ndarray, box: np.ndarray, recipe: DetectorRecipe, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Crop around `box` at a random position, scale and rotation. Return the crop, and `sign_boxes` mapped into it."""
    target_px = math.exp(rng.uniform(*np.log(boxes.SIZE_RANGE_PX)))
    image = pyramid[0]
    if boxes.get_sizes(box).max() > 2.5 * target_px:  # Warping the full image would alias.
        image, sign_boxes, box = pyramid[1], sign_boxes / DOWNSAMPLING_FACTOR, box / DOWNSAMPLING_FACTOR
    zoom = min(target_px / boxes.get_sizes(box).max(), 2) * (1 + recipe.aspect_jitter * rng.uniform(-1, 1, 2))
    rotation_deg = rng.uniform(-1, 1) * recipe.rotation_deg
    if rng.random() < recipe.steep_angle:
        zoom, rotation_deg = zoom * rng.uniform(0.65, 1, 2), 2 * rotation_deg
    flip = (-1 if rng.random() < recipe.flip else 1, 1)
    linear = cv2.getRotationMatrix2D((0, 0), rotation_deg, 1)[:, :2] * zoom * flip
    shift_px = rng.uniform(0.2, 0.8, 2) * CROP_PX - linear @ boxes.get_centers(box)
    # OpenCV's origin is the center of the first pixel, and that of boxes is its corner.
    matrix = np.column_stack([linear, shift_px + linear @ (0.5, 0.5) - 0.5])
    crop = cv2.warpAffine(image, matrix, (CROP_PX, CROP_PX), borderValue=[PADDING_LEVEL] * 3)
    centers = boxes.get_centers(sign_boxes) @ linear.T + shift_px
    return crop, boxes.make_boxes(centers, boxes.get_sizes(sign_boxes) * zoom)


def augment_crop(
    crop: np.ndarray, sign_boxes: np.ndarray, recipe: DetectorRecipe, rng: np.random.Generator
) -> np.ndarray:
    """Randomly change the lighting and the camera. The boxes do not move."""

    def paste_signs(background: np.ndarray, box_scale: float) -> np.ndarray:
        for left, top, right, bottom in boxes.scale_boxes(sign_boxes, box_scale).clip(0):
            region = np.s_[round(top) : round(bottom), round(left) : round(right)]
            background[region] = crop[region]
        return background

    if rng.random() < recipe.night:
        crop = util.adjust_brightness(crop, rng.uniform(0.15, 0.5))
    if rng.random() < recipe.lamps:
        crop = paste_signs(util.add_lamps(crop, rng), box_scale=1)
    if rng.random() < recipe.channel_shuffle:
        crop = np.ascontiguousarray(crop[..., rng.permutation(3)])
    if rng.random() < recipe.occlusion:
        crop = util.add_occlusion(crop, rng, max_fraction=0.14, patch_count=3)
    if rng.random() < recipe.motion_blur:
        crop = util.add_motion_blur(crop, rng, max_radius_px=2)
    if rng.random() < recipe.sharpen:
        crop = util.sharpen_image(crop, amount=rng.uniform(0.3, 2))
    gains = rng.uniform(*recipe.brightness) * (1 + recipe.tint * rng.uniform(-1, 1, 3))
    saturation, haze = rng.uniform(*recipe.saturation), rng.uniform(0, 60) * (rng.random() < recipe.haze)
    crop = util.adjust_color(crop, gains, saturation, offset=haze)
    if rng.random() < recipe.close_up and len(sign_boxes):
        crop = paste_signs(np.full_like(crop, rng.choice([PADDING_LEVEL, 255])), box_scale=rng.uniform(1, 1.4))
    return crop


def generate_batches(
    examples: list[AnnotatedImage],
    pyramids: list[Pyramid],
    hard_negatives: list[Region],
    recipe: DetectorRecipe,
    rng: np.random.Generator,
) -> Iterator[training.Batch]:
    """Yield one epoch of crops around signs, hard negatives and random regions, with their encoded targets."""
    positives = [(index, box) for index, example in enumerate(examples) for box in example.boxes]
    labels = np.concatenate([example.labels for example in examples])
    weights = np.bincount(labels)[labels] ** -0.5  # Oversample rare classes.

    def sample_random_region() -> Region:
        index = int(rng.integers(len(examples)))
        center = rng.uniform(0, pyramids[index][0].shape[1::-1])
        return index, boxes.make_boxes(center, np.full(2, 20 * 10 ** rng.random()))

    def crop_region(index: int, box: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        crop, crop_boxes = sample_crop(pyramids[index], examples[index].boxes, box, recipe, rng)
        is_visible = boxes.compute_intersection(np.array([0, 0, CROP_PX, CROP_PX]), crop_boxes) > 0
        return crop, crop_boxes[is_visible], examples[index].labels[is_visible]

    def draw_sample(region: Region) -> tuple[np.ndarray, np.ndarray]:
        if rng.random() >= recipe.positive_fraction:
            is_hard = hard_negatives and rng.random() < recipe.hard_negative_fraction
            region = hard_negatives[rng.integers(len(hard_negatives))] if is_hard else sample_random_region()
        crop, crop_boxes, crop_labels = crop_region(*region)
        if len(crop_boxes) and rng.random() < recipe.background_swap:
            background, background_boxes, _ = crop_region(*sample_random_region())
            if not len(background_boxes):
                mask = detection_data.render_sign_mask(crop_boxes, crop_labels, CROP_PX)
                foreground = util.adjust_brightness(crop, 2 ** rng.uniform(-1, 1))
                crop = cv2.blendLinear(foreground, background, mask, 1 - mask)
        return augment_crop(crop, crop_boxes, recipe, rng), boxes.encode_targets(crop_boxes, CROP_PX)

    for indices in rng.choice(len(positives), (recipe.epoch_steps, recipe.batch_size), p=weights / weights.sum()):
        crops, targets = zip(*(draw_sample(positives[index]) for index in indices), strict=True)
        yield np.stack(crops), np.stack(targets)


def build(recipe: DetectorRecipe) -> keras.Model:
    """Build a fully convolutional model, which outputs an objectness logit and a box for each 8 px cell."""
    layers = keras.layers

    def apply_convolution(x: keras.KerasTensor, width: int, kernel_size: int = 3, stride: int = 1) -> keras.KerasTensor:
        return layers.Conv2D(width, kernel_size, stride, "same", activation="relu", kernel_initializer="he_normal")(x)

    stem_width, fine_width, coarse_width = recipe.widths
    image = keras.Input((None, None, 3))
    # In log space, an edge has the same contrast in shadow as in sunlight.
    x = keras.ops.log(layers.Rescaling(1 / (PADDING_LEVEL + 8), 8 / (PADDING_LEVEL + 8))(image))
    x = apply_convolution(x, stem_width, kernel_size=6, stride=4)
    x = fine = apply_convolution(apply_convolution(x, fine_width, stride=2), fine_width)
    for stride in (2, 1, 1):
        x = apply_convolution(x, coarse_width, stride=stride)
    x = fine + layers.UpSampling2D()(layers.Conv2D(fine_width, 1)(x))
    prior = keras.initializers.Constant([-4, 0, 0, 0, 0])  # Nearly every cell is negative.
    head = layers.Conv2D(5, 1, kernel_initializer="zeros", bias_initializer=prior)
    return keras.Model(image, head(apply_convolution(x, fine_width)), name="finder")


def compute_detection_loss(targets: keras.KerasTensor, grid_outputs: keras.KerasTensor) -> keras.KerasTensor:
    """Sum a focal loss on objectness (Lin et al. 2017) and an L1 loss on boxes. See `boxes.encode_targets`."""
    ops = keras.ops
    is_positive, cell_weight, logits = targets[..., 0], targets[..., 5], grid_outputs[..., 0]
    focal_weight = ops.abs(is_positive - ops.sigmoid(logits))
    focal_loss = focal_weight * ops.binary_crossentropy(is_positive, logits, from_logits=True)
    box_loss = ops.sum(ops.abs(targets[..., 1:5] - grid_outputs[..., 1:5]), axis=-1)
    weight = cell_weight * (NEGATIVE_LOSS_WEIGHT - (NEGATIVE_LOSS_WEIGHT - 1) * is_positive)
    return ops.sum(weight * focal_loss + BOX_LOSS_WEIGHT * is_positive * box_loss, axis=(1, 2))


def mine_hard_negatives(
    detector: keras.Model, examples: list[AnnotatedImage], pyramids: list[Pyramid], indices: range
) -> list[Region]:
    """Return the detector's false positives in the examples at `indices`."""
    proposals = [(index, box) for index in indices for box in propose_boxes(detector, pyramids[index][0])[0]]
    return [(index, box) for index, box in proposals if not (boxes.compute_iou(box, examples[index].boxes) > 0.3).any()]


def train(examples: list[AnnotatedImage], recipe: DetectorRecipe, seed: int, model_path: Path) -> keras.Model:
    """Fit a detector, mining hard negatives between epochs, and save it to `model_path` after each."""
    from signs_and_steering import callbacks

    keras.utils.set_random_seed(seed)
    rng, detector = np.random.default_rng(seed), training.build_model(build, recipe)
    detector.compile(training.create_optimizer(recipe, recipe.epoch_steps), compute_detection_loss)
    pyramids = [build_pyramid(example.read_image()) for example in examples]
    hard_negatives: list[Region] = []
    with (
        callbacks.InterruptHandler(f"The detector so far is {model_path}.") as interrupt_handler,
        callbacks.ProgressLogger(recipe.epochs * recipe.epoch_steps) as progress_logger,
    ):
        for epoch in range(recipe.epochs):
            if epoch:
                hard_negatives += mine_hard_negatives(detector, examples, pyramids, range(epoch % 2, len(examples), 2))
            batches = generate_batches(examples, pyramids, hard_negatives, recipe, rng)
            with training.open_input_pipeline(batches) as inputs:
                detector.fit(
                    inputs,
                    steps_per_epoch=recipe.epoch_steps,
                    initial_epoch=epoch,
                    epochs=epoch + 1,
                    shuffle=False,  # The generator shuffles.
                    verbose=0,
                    callbacks=[progress_logger, interrupt_handler],
                )
            model_io.save_model(detector, model_path, model_io.ModelMetadata(trained_on=f"{len(examples):,} scenes"))
            if interrupt_handler.is_interrupted:
                break
    return detector


def run_training(args: argparse.Namespace) -> None:
    start_s = time.monotonic()
    recipe = replace(DetectorRecipe(), **config.parse_overrides(DetectorRecipe(), args.set))
    examples, test = detection_data.read_gtsdb(args.data)
    validation = examples[:: recipe.validate_every]
    del examples[:: recipe.validate_every]
    if not any(len(example.labels) for example in examples):
        raise UserError(
            f"{args.data} has too few training images with signs. They are numbered below "
            f"{detection_data.FIRST_TEST_IMAGE}, and one in {recipe.validate_every} is held out"
        )
    console.log(f"{len(examples):,} training, {len(validation):,} validation and {len(test):,} test images.")
    classifier = load_classifier("pretrained")
    with file_utils.open_output_directory(args.out, "finder", run_report.OUTPUT_PATTERN) as output_directory:
        model_path = output_directory / "finder.keras"
        detector = train(examples, recipe, args.seed, model_path)
        split_metrics = {
            name: detection_metrics.evaluate_detector(detector, classifier, split)
            for name, split in (("validation", validation), ("test", test))
            if split
        }
        results = {f"{split}_{key}": value for split, row in split_metrics.items() for key, value in row.items()}
        settings = run_report.collect_settings(recipe, args)
        metrics = run_report.write_report(output_directory, detector, settings, results, {}, start_s)
    if args.json:
        print(json.dumps(metrics))
        return
    for split, row in split_metrics.items():
        print(f"On the {split} images: {detection_metrics.format_metrics(row)}")
    print(f"To use this detector:\n  {console.format_command('sign_finder.py', 'photo.jpg', '--finder', model_path)}")


def run_detection(args: argparse.Namespace) -> None:
    if not (paths := annotation.find_media_files(args.paths)):
        raise UserError(f"found no images or videos in {console.format_truncated_list(args.paths)}")
    if args.out and any(path.resolve().is_relative_to(args.out.resolve()) for path in paths):
        raise UserError(f"--out {args.out} contains input files. Choose another directory")
    classifier, results = load_selected_classifier(args.model, args.prepare), []
    detect = functools.partial(detect_signs, load_detector(args.finder), classifier)
    with file_utils.open_output_directory(args.out, "found", annotation.OUTPUT_PATTERN) as output_directory:
        for result in annotation.annotate_files(paths, detect, classifier.class_names, output_directory):
            results.append(result)
            if not args.json:
                print(annotation.format_result(result))
    if not results:
        raise UserError("none of the files could be read")
    if args.json:
        print(json.dumps(results))
    console.log(f"Annotated copies are in {output_directory}.")


@cli.define_command
def main(arguments: list[str]) -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("paths", type=Path, nargs="*", metavar="PATH", help="images, videos, or directories of them")
    parser.add_argument("--model", metavar="FILE", help="the sign classifier; default: pretrained")
    preprocessing.add_prepare_argument(parser)
    parser.add_argument("--finder", metavar="FILE", help="the detector; default: pretrained")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: new, in runs/")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--train", action="store_true", help="train a detector on GTSDB")
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, metavar="PATH", help="default: data/gtsdb")
    training.add_override_arguments(parser)
    parser.set_defaults(recipe="finder")
    args = parser.parse_intermixed_args(arguments)
    if args.train == bool(args.paths):
        parser.error("give either some images or videos, or --train")
    if args.train:
        cli.reject_unused_options(parser, arguments, "--train", ["model", "prepare", "finder"])
        return run_training(args)
    cli.reject_unused_options(parser, arguments, "detection", ["data", "set", "seed"])
    run_detection(args)


if __name__ == "__main__":
    main()
