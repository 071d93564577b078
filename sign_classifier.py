"""Classify traffic signs.

python sign_classifier.py                      summarize GTSRB, train, test, and classify new_images/
python sign_classifier.py --predict photo.jpg  classify files or directories with the pretrained model
python sign_classifier.py --evaluate           evaluate the pretrained model on GTSRB's test set
python sign_classifier.py --data my_signs --init pretrained   fine-tune on your signs, one directory per class
"""

import argparse
import functools
import itertools
import json
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import util
from signs_and_steering import cli, config, console, file_utils, model_io, preprocessing, run_report, training
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.signs import dataset, evaluation, figures, gtsrb, loaders, prediction, synthesis
from signs_and_steering.signs.classifier import (
    Classifier,
    add_temperature_scaling,
    ensure_softmax,
    find_incompatibilities,
    load_classifier,
    load_selected_classifier,
    prepare_for_fine_tuning,
)
from signs_and_steering.signs.dataset import Dataset, Example
from signs_and_steering.signs.recipes import RECIPES, ClassifierRecipe
from signs_and_steering.signs.synthesis import Sample

DEFAULT_DATA = Path("data", "gtsrb")


def load_dataset(directory: str | Path | None) -> Dataset:
    """Index the dataset in `directory`. The default is GTSRB, which is downloaded on first use."""
    if directory is None and not any(file_utils.walk_files(DEFAULT_DATA)):
        gtsrb.download_dataset(DEFAULT_DATA)
    return loaders.read_dataset(Path(directory or DEFAULT_DATA))


def augment_image(image: np.ndarray, label: int, recipe: ClassifierRecipe, rng: np.random.Generator) -> Sample:
    """Randomly change the sign, then its pose, the lighting and the camera. Return the image and its new label."""
    rotation_deg = rng.uniform(-1, 1) * recipe.rotation_deg
    shear_px = rng.uniform(-1, 1) * recipe.shear_fraction * image.shape[1]
    shift_px = rng.uniform(-1, 1, 2) * recipe.shift_fraction * image.shape[1]
    gain = rng.uniform(*recipe.brightness)
    zoom = rng.uniform(*recipe.zoom) * (1 + recipe.aspect_jitter * rng.uniform(-1, 1, 2))

    if rng.random() < recipe.synthetic_sign:
        image, label = synthesis.synthesize_sign(image, label, rng)
    elif rng.random() < recipe.negative_sample:
        image, label = util.make_negative_sample(image, rng), recipe.classes
    if rng.random() < recipe.mirror and label in gtsrb.FLIPPED_LABELS:
        image, label = util.flip_horizontally(image), gtsrb.FLIPPED_LABELS[label]
    if rng.random() < recipe.yellow_background and label in gtsrb.DANGER:
        image = util.adjust_color(image, gains=(1, 0.85, rng.uniform(0.1, 0.6)), saturation=1)
    if rng.random() < recipe.backlight:
        image = util.add_backlight(image, rng.uniform(0.38, 0.48), rng.uniform(0.15, 0.7), rng.uniform(0, 200))
    if rng.random() < recipe.steep_angle:
        rotation_deg, shear_px, zoom = 2 * rotation_deg, 2 * shear_px, zoom * rng.uniform(0.7, 1, 2)
    image = util.warp_affine(image, rotation_deg, shift_px, shear_px, zoom)
    if rng.random() < recipe.shadow:
        image = util.add_shadow(image, rng, gain=rng.uniform(0.35, 0.9))
    if rng.random() < recipe.occlusion:
        patch_count = int(rng.integers(1, 7))
        image = util.add_occlusion(image, rng, max_fraction=0.38 / np.sqrt(patch_count), patch_count=patch_count)
    if rng.random() < recipe.glare:
        gain *= rng.uniform(100, 230) / (image.mean() + 1)
    if rng.random() < recipe.motion_blur:
        image = util.add_motion_blur(image, rng, max_radius_px=math.ceil(len(image) / 16))
    if rng.random() < recipe.low_resolution:
        image = util.reduce_resolution(image, scale=rng.uniform(0.35, 0.7))
    if rng.random() < recipe.sharpen:
        image = util.sharpen_image(image, amount=rng.uniform(0.5, 2.5))
    saturation = 0 if rng.random() < recipe.grayscale else rng.uniform(*recipe.saturation)
    channel_gains = 1 + recipe.tint * rng.uniform(-1, 1, 3)
    return util.adjust_color(util.adjust_brightness(image, gain), channel_gains, saturation), label


def count_epoch_samples(examples: list[Example], recipe: ClassifierRecipe) -> np.ndarray:
    """Return each class's sample count per epoch, after class balancing."""
    counts = np.bincount(dataset.get_labels(examples), minlength=recipe.classes)
    if recipe.samples_per_class:
        target_counts = np.where(counts, np.maximum(counts, recipe.samples_per_class), 0)
    else:
        target_counts = np.sqrt(counts) / np.sqrt(counts).sum() * len(examples)
    return np.ceil(target_counts * max(1, recipe.min_epoch_samples / target_counts.sum())).astype(int)


def resample_classes(
    examples: list[Example], recipe: ClassifierRecipe, rng: np.random.Generator
) -> list[tuple[Example, bool]]:
    """Return one epoch's class-balanced examples, each with whether it repeats a previous one."""
    labels, resampled = dataset.get_labels(examples), []
    for label, count in enumerate(count_epoch_samples(examples, recipe)):
        indices = rng.permutation(np.flatnonzero(labels == label))
        resampled += [(examples[indices[i % len(indices)]], i >= len(indices)) for i in range(count)]
    return resampled


def augment_online(examples: list[Example], recipe: ClassifierRecipe, seed: int, epoch: int) -> Iterator[Sample]:
    """Yield one epoch in which every example is newly resampled and augmented."""
    rng = np.random.default_rng([seed, epoch])
    resampled = resample_classes(examples, recipe, rng)
    for index in rng.permutation(len(resampled)):
        example, _ = resampled[index]
        yield augment_image(example.image, example.label, recipe, rng)


def augment_offline(examples: list[Example], recipe: ClassifierRecipe, seed: int, epoch: int) -> Iterator[Sample]:
    """Yield the originals, and the same augmented copies in every epoch. A seed per copy avoids storing them."""
    resampled = resample_classes(examples, recipe, np.random.default_rng([seed, 0]))
    for index in np.random.default_rng([seed, epoch, 1]).permutation(len(resampled)):
        example, is_repeat = resampled[index]
        rng = np.random.default_rng([seed, 0, 2, index])
        yield augment_image(example.image, example.label, recipe, rng) if is_repeat else (example.image, example.label)


def generate_batches(
    examples: list[Example], recipe: ClassifierRecipe, seed: int, output_count: int, steps_per_epoch: int
) -> Iterator[training.Batch]:
    """Yield every epoch's batches: uint8 images (n, size, size, 3) and one-hot targets (n, output_count)."""
    generate_epoch = augment_offline if recipe.samples_per_class else augment_online
    sample_indices = np.arange(count_epoch_samples(examples, recipe).sum())
    for epoch in range(1, recipe.epochs + 1):
        samples = generate_epoch(examples, recipe, seed, epoch)
        for batch_indices in np.array_split(sample_indices, steps_per_epoch):
            images, labels = zip(*itertools.islice(samples, len(batch_indices)), strict=True)
            # A model with only one extra output learns "unknown sign" as "no sign".
            targets = np.minimum(labels, output_count - 1)[:, None] == np.arange(output_count)
            yield np.stack(images), targets.astype(np.float32)


def build(recipe: ClassifierRecipe) -> keras.Model:
    """Build a model from raw RGB images (0 to 255) to probabilities. To replace it, see docs/changing.md."""
    image = keras.Input((recipe.size_px, recipe.size_px, 3))
    regularizer = keras.regularizers.L2(recipe.l2 / 2) if recipe.l2 else None
    build_logits = {"lenet": build_lenet, "convnet": build_convnet}[recipe.architecture]
    return keras.Model(image, keras.layers.Softmax()(build_logits(image, recipe, regularizer)), name="signs")


def build_lenet(image: keras.KerasTensor, recipe: ClassifierRecipe, l2: keras.Regularizer) -> keras.KerasTensor:
    """LeNet with dropout, and a skip connection from every pooled feature map to the dense layers."""
    layers = keras.layers
    x, features = layers.Rescaling(1 / 127.5, -1)(image), []
    for width in recipe.widths:
        x = layers.Conv2D(width, 5, activation="relu", kernel_regularizer=l2)(x)
        x = layers.Dropout(recipe.dropout)(layers.MaxPooling2D()(x))
        features.append(layers.Flatten()(x))
    x = layers.Dropout(recipe.dropout)(layers.ReLU()(layers.Concatenate()(features)))
    for _ in range(2):
        x = layers.Dropout(recipe.dropout)(layers.Dense(1024, activation="relu", kernel_regularizer=l2)(x))
    return layers.Dropout(recipe.dropout)(layers.Dense(recipe.outputs, kernel_regularizer=l2)(x))


def build_convnet(image: keras.KerasTensor, recipe: ClassifierRecipe, l2: keras.Regularizer) -> keras.KerasTensor:
    """Convolutions with batch normalization. Without padding, their computation goes to the central pictogram."""
    layers = keras.layers
    x = normalize_contrast(image)
    for depth, width in enumerate(recipe.widths):
        kernel_size, stride = (5, 2) if depth == 0 else (3, 1)
        x = layers.Conv2D(width, kernel_size, stride, use_bias=False, kernel_regularizer=l2)(x)
        if depth == 1:  # Pooling first leaves a quarter of the values to normalize.
            x = layers.MaxPooling2D()(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    x = layers.Dropout(recipe.dropout)(layers.GlobalAveragePooling2D()(x))
    return layers.Dense(recipe.outputs, kernel_regularizer=l2)(x)


def normalize_contrast(image: keras.KerasTensor) -> keras.KerasTensor:
    """Return four channels: RGB standardized per image, and grayscale standardized locally for backlit signs."""
    layers, ops = keras.layers, keras.ops

    def compute_local_mean(x: keras.KerasTensor) -> keras.KerasTensor:
        pooled = layers.AveragePooling2D(3, 1, "same")(layers.AveragePooling2D(3)(x))
        return layers.Resizing(*image.shape[1:3])(pooled)

    gray = ops.mean(image, axis=-1, keepdims=True)
    detail = gray - compute_local_mean(gray)
    # The constants 4 and 1 stop noise from being amplified in uniform areas.
    color = layers.GroupNormalization(1, epsilon=4, center=False, scale=False)(image)
    return layers.Concatenate()([color, detail * ops.rsqrt(compute_local_mean(detail * detail) + 1)])


def create_model(
    recipe: ClassifierRecipe, data: Dataset, seed: int, init: str | None
) -> tuple[keras.Model, ClassifierRecipe]:
    """Build or load the model to train. Also return `recipe`, less any augmentation that it has no output for."""
    keras.utils.set_random_seed(seed)
    if init:
        return prepare_for_fine_tuning(load_classifier(init, for_training=True), data.classes, recipe.outputs), recipe
    model = training.build_model(build, recipe)
    if causes := find_incompatibilities(model, recipe.classes):
        raise UserError(f"the model from build(recipe) cannot classify signs: {'; '.join(causes)}")
    model = ensure_softmax(model)
    model_io.check_serializable(model, ".keras")
    if model.output_shape[1] == recipe.classes < recipe.outputs:
        console.log('The model has no output for "no sign", so negative_sample and synthetic_sign are set to 0.')
        recipe = replace(recipe, negative_sample=0, synthetic_sign=0)
    return model, recipe


def train(
    model: keras.Model, data: Dataset, recipe: ClassifierRecipe, seed: int, out: Path
) -> tuple[Classifier, training.Metrics, list[training.Metrics]]:
    """Fit `model`. Return the best epoch's calibrated classifier, also saved in `out`, its metrics and the history."""
    from signs_and_steering import callbacks

    steps_per_epoch = math.ceil(count_epoch_samples(data.train, recipe).sum() / recipe.batch_size)
    batches = generate_batches(data.train, recipe, seed, model.output_shape[1], steps_per_epoch)
    train_subset = data.train[:: len(data.train) // 1000 + 1]

    def validate_epoch(_epoch: int, logs: training.Metrics) -> None:
        logs["training_error"], _, _ = evaluation.evaluate_single_pass(model, train_subset, recipe.classes)
        error, loss, temperature = evaluation.evaluate_single_pass(model, data.validation, recipe.classes)
        logs.update(validation_error=error, validation_loss=loss, temperature=temperature)

    def save_checkpoint(metrics: training.Metrics) -> None:
        calibrated = add_temperature_scaling(model, metrics["temperature"])
        model_io.save_model(calibrated, out / "signs.keras", model_io.ModelMetadata(classes=data.classes))

    loss = keras.losses.CategoricalCrossentropy(label_smoothing=recipe.label_smoothing)
    model.compile(training.create_optimizer(recipe, steps_per_epoch), loss)
    checkpoint = callbacks.BestCheckpoint(recipe.monitor, save_checkpoint, recipe.early_epoch_penalty, recipe.patience)
    with (
        callbacks.InterruptHandler(training.RESUME_MESSAGE.format(out / "signs.keras")) as interrupt_handler,
        callbacks.ProgressLogger(recipe.epochs * steps_per_epoch) as progress_logger,
        training.open_input_pipeline(batches) as inputs,
    ):
        model.fit(
            inputs,
            steps_per_epoch=steps_per_epoch,
            epochs=recipe.epochs,
            shuffle=False,  # The generator shuffles.
            verbose=0,
            callbacks=[
                keras.callbacks.LambdaCallback(on_epoch_end=validate_epoch),
                checkpoint,
                callbacks.HistoryLogger(out / "history.csv"),
                progress_logger,
                interrupt_handler,
            ],
        )
    calibrated = add_temperature_scaling(model, checkpoint.best_metrics["temperature"])
    return Classifier(calibrated, data.classes), checkpoint.best_metrics, checkpoint.history


def run_training(data: Dataset, recipe: ClassifierRecipe, args: argparse.Namespace, start_s: float) -> None:
    model, recipe = create_model(recipe, data, args.seed, args.init)
    data = dataset.split_dataset(dataset.decode_training_data(data, model.input_shape[1:3]), recipe, args.seed)
    console.log(dataset.format_summary(data))
    with file_utils.open_output_directory(args.out, "signs", run_report.OUTPUT_PATTERN) as output_directory:
        model_path = output_directory / "signs.keras"
        figures.plot_training_data(
            output_directory, data, count_epoch_samples(data.train, recipe), recipe, augment_image
        )
        classifier, best, history = train(model, data, recipe, args.seed, output_directory)
        console.log(f"The model of epoch {best['epoch']} is {model_path}.")
        results = {
            "best_epoch": best["epoch"],
            "training_accuracy": 1 - best["training_error"],
            "validation_accuracy": 1 - best["validation_error"],
        }
        details = {"data": dataset.summarize_dataset(data), "history": history}
        if test_result := evaluation.evaluate_test_split(classifier, data):
            results |= {f"test_{name}": value for name, value in evaluation.compute_metrics(test_result).items()}
            details |= evaluation.compute_class_metrics(test_result)
            figures.plot_misclassifications(output_directory, test_result)
        predictions = prediction.classify_files(classifier, prediction.find_input_files([Path("new_images")]))
        figures.plot_top5(output_directory, predictions)
        settings = run_report.collect_settings(recipe, args)
        metrics = run_report.write_report(output_directory, classifier.model, settings, results, details, start_s)
    if args.json:
        print(json.dumps(metrics))
        return
    print(prediction.format_results(predictions))
    test_accuracy = f", {results['test_accuracy']:.2%} on the test set" if test_result else ""
    print(f"Accuracy: {results['validation_accuracy']:.2%} in validation{test_accuracy}.")
    print(f"Figures and metrics are in {output_directory}. To use this model:")
    print("  " + console.format_command("sign_classifier.py", "--predict", "new_images", "--model", model_path))


def run_evaluation(args: argparse.Namespace) -> None:
    data = load_dataset(args.data)
    classifier = load_selected_classifier(args.model, args.prepare)
    examples = dataset.decode_examples(evaluation.align_labels(data, classifier))
    result = evaluation.evaluate_classifier(classifier, examples)
    metrics = evaluation.compute_metrics(result)
    if args.json:
        print(json.dumps(metrics | evaluation.compute_class_metrics(result)))
    else:
        print(evaluation.format_metrics(metrics))
    if result.misclassified:
        plot_figures = functools.partial(figures.plot_misclassifications, evaluation=result)
        file_utils.save_optional_figures(args.out, "evaluate", r"confusion\.png|mistakes\.jpg", plot_figures)


def run_prediction(args: argparse.Namespace) -> None:
    if not (paths := prediction.find_input_files(args.predict)):
        raise UserError(f"found no images in {console.format_truncated_list(args.predict)}")
    if not (results := prediction.classify_files(load_selected_classifier(args.model, args.prepare), paths)):
        raise UserError("none of the images could be read")
    print(json.dumps(results) if args.json else prediction.format_results(results))
    plot_figures = functools.partial(figures.plot_top5, results=results)
    file_utils.save_optional_figures(args.out, "predict", r"top5\.jpg", plot_figures)


def adapt_recipe(recipe: ClassifierRecipe, overrides: dict, data: Dataset) -> ClassifierRecipe:
    """Apply `overrides` to `recipe`, and disable whatever does not apply to `data`."""
    config.reject_overrides(overrides, ["classes"], "the dataset determines it")
    if data.validation:
        split_fields = ["validation_fraction", "split_by_track"]
        config.reject_overrides(overrides, split_fields, "the dataset has its own validation split")
    if data.classes != gtsrb.CLASSES:
        enabled_fields = [name for name in recipe.GTSRB_FIELDS if overrides.get(name)]
        config.reject_overrides(overrides, enabled_fields, "it applies only to GTSRB's classes")
        overrides = overrides | dict.fromkeys(recipe.GTSRB_FIELDS, 0)
    return replace(recipe, classes=len(data.classes), **overrides)


@cli.define_command
def main(arguments: list[str]) -> None:
    start_s = time.monotonic()
    parser = cli.create_parser(__doc__)
    parser.add_argument("--data", type=Path, metavar="PATH", help="default: data/gtsrb, downloaded if absent")
    training.add_training_arguments(parser, RECIPES)
    parser.add_argument("--predict", type=Path, nargs="+", metavar="PATH", help="images, or directories of them")
    parser.add_argument("--evaluate", action="store_true", help="evaluate on the test set or on labeled images")
    parser.add_argument("--model", metavar="FILE", help="for --predict and --evaluate; default: pretrained")
    preprocessing.add_prepare_argument(parser)
    args = parser.parse_args(arguments)
    if args.predict:
        unused_options = [*training.TRAINING_OPTIONS, "data", "summary", "evaluate"]
        cli.reject_unused_options(parser, arguments, "--predict", unused_options)
        return run_prediction(args)
    if args.evaluate:
        cli.reject_unused_options(parser, arguments, "--evaluate", [*training.TRAINING_OPTIONS, "summary"])
        return run_evaluation(args)
    cli.reject_unused_options(parser, arguments, "training, which saves signs.keras in --out", ["model", "prepare"])
    if args.summary:
        cli.reject_unused_options(parser, arguments, "--summary", ["epochs", "init", "out"])
    overrides = training.collect_overrides(RECIPES[args.recipe], args)
    data = load_dataset(args.data)
    recipe = adapt_recipe(RECIPES[args.recipe], overrides, data)
    if args.summary:
        data = dataset.split_dataset(data, recipe, args.seed)
        if args.json:
            console.log(dataset.format_summary(data))
        print(json.dumps(dataset.summarize_dataset(data)) if args.json else dataset.format_summary(data))
    else:
        run_training(data, recipe, args, start_s)


if __name__ == "__main__":
    main()
