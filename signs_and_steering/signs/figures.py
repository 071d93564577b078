"""The classifier's figures: the dataset, its augmentations, misclassifications and top-5 predictions."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from signs_and_steering import console, fonts, image_io, plotting
from signs_and_steering.signs import dataset, gtsrb, prediction
from signs_and_steering.signs.dataset import Dataset
from signs_and_steering.signs.evaluation import Evaluation
from signs_and_steering.signs.recipes import ClassifierRecipe

# The value that disables each augmentation that has no probability.
NEUTRAL_VALUES: dict = dict(rotation_deg=0, shift_fraction=0, shear_fraction=0, aspect_jitter=0, tint=0)
NEUTRAL_VALUES |= dict(brightness=(1, 1), zoom=(1, 1), saturation=(1, 1))
MAX_CLASS_BARS = 100
MAX_MISCLASSIFIED_IMAGES = 40
MAX_CONFUSIONS = 25
MAX_TOP5_IMAGES = 20


def plot_training_data(
    output_directory: Path, data: Dataset, resampled_counts: np.ndarray, recipe: ClassifierRecipe, augment: Callable
) -> None:
    """Write classes.png, samples.jpg and augmentation.jpg."""
    names, rng = _get_class_labels(data.class_names), np.random.default_rng(0)
    counts = np.bincount(dataset.get_labels(data.train), minlength=len(names))
    _plot_class_counts(output_directory / "classes.png", names, {"images": counts, "after balancing": resampled_counts})

    examples = [data.train[index] for index in rng.integers(len(data.train), size=24)]
    images, captions = [example.image for example in examples], [names[example.label] for example in examples]
    plotting.plot_image_grid(output_directory / "samples.jpg", "Random training images", images, captions, 8)

    # A well-lit, asymmetric danger sign shows the effect of every GTSRB augmentation.
    candidates = [example for example in data.train if recipe.mirror and example.label == gtsrb.ROAD_WORKS]
    example = max(candidates or data.train[:500], key=lambda each: each.image.std() - abs(each.image.mean() - 110))

    def draw_example(variant: ClassifierRecipe) -> tuple[np.ndarray, str]:
        return augment(example.image, example.label, variant, rng)[0], ""

    plotting.plot_augmentations(output_directory / "augmentation.jpg", recipe, NEUTRAL_VALUES, draw_example, 8)


def plot_misclassifications(output_directory: Path, evaluation: Evaluation) -> None:
    """Write confusion.png and mistakes.jpg, unless every prediction is correct."""
    if not evaluation.misclassified:
        return
    evaluation = replace(evaluation, class_names=_get_class_labels(evaluation.class_names))
    _plot_confusions(output_directory / "confusion.png", evaluation)
    names, confidences = evaluation.class_names, evaluation.confidences
    indices = sorted(evaluation.misclassified, key=lambda index: -confidences[index])[:MAX_MISCLASSIFIED_IMAGES]
    images = [evaluation.misclassified[index] for index in indices]
    captions = [
        f"{names[evaluation.labels[index]]}\nas {names[evaluation.predicted_labels[index]]} ({confidences[index]:.0%})"
        for index in indices
    ]
    title = "The most confident misclassifications"
    plotting.plot_image_grid(output_directory / "mistakes.jpg", title, images, captions, 8)


def plot_top5(output_directory: Path, results: list[dict]) -> None:
    """Write top5.jpg for the first `results` of `prediction.classify_files`, if there are any."""
    if not (results := results[:MAX_TOP5_IMAGES]):
        return
    path, row_count = output_directory / "top5.jpg", math.ceil(len(results) / 2)
    with plotting.create_figure(path, "Top-5 predictions", (13, 1.7 * row_count + 0.4), row_count, 4) as axes:
        for index, (result, image_axis, bar_axis) in enumerate(zip(results, axes[::2], axes[1::2], strict=False)):
            with console.skip_on_error():
                image_axis.imshow(image_io.read_image(Path(result["file"])))
            title = fonts.get_legible_text(Path(result["file"]).name[-32:], f"image {index + 1}")
            image_axis.set_title(title + (" (unsure)" if result["unsure"] else ""), size=9)
            class_ids, class_names, probabilities = zip(*prediction.get_ranked_classes(result), strict=True)
            names = list(map(fonts.get_class_label, class_names, class_ids, strict=True))
            bar_axis.bar_label(bar_axis.barh(range(len(names)), probabilities), fmt="{:.1%}", size=8, padding=2)
            bar_axis.set(xlim=(0, 1.3), ylim=(len(names) - 0.4, -0.6), xticks=[])
            bar_axis.set_yticks(range(len(names)), names, size=9)
        for axis in [*axes[::2], *axes[2 * len(results) :]]:
            axis.axis("off")


def _get_class_labels(class_names: list[str]) -> list[str]:
    return [fonts.get_class_label(name, class_id) for class_id, name in enumerate(class_names)]


def _plot_class_counts(path: Path, names: list[str], panels: dict[str, np.ndarray]) -> None:
    names = names[:MAX_CLASS_BARS]
    size_in = (11, 1.5 + 0.18 * len(names))
    with plotting.create_figure(path, "Training images in each class", size_in, column_count=len(panels)) as axes:
        for axis, (label, counts) in zip(axes, panels.items(), strict=True):
            axis.bar_label(axis.barh(range(len(names)), counts[: len(names)]), fmt="{:,.4g}", size=8, padding=2)
            axis.margins(x=0.14)
            axis.set(xlabel=label, ylim=(len(names), -1), yticks=[])
        axes[0].set_yticks(range(len(names)), [f"{name} ({class_id})" for class_id, name in enumerate(names)], size=9)


def _plot_confusions(path: Path, evaluation: Evaluation) -> None:
    """Plot only the rows and columns of the confusion matrix that have the most frequent errors."""
    counts = dict(evaluation.count_confusions().most_common(MAX_CONFUSIONS))
    true_names = list(dict.fromkeys(name for name, _ in counts))
    predicted_names = list(dict.fromkeys(name for _, name in counts))
    matrix = np.array([[counts.get((row, column), 0) for column in predicted_names] for row in true_names])
    title = f"The most frequent of {len(evaluation.misclassified):,} errors in {len(evaluation.labels):,} images"
    with plotting.create_figure(path, title, (5 + 0.32 * len(predicted_names), 3 + 0.32 * len(true_names))) as (axis,):
        axis.imshow(matrix, cmap="Oranges", vmin=0, vmax=1.5 * matrix.max())
        for row, column in np.argwhere(matrix):
            axis.text(column, row, matrix[row, column], ha="center", va="center", size=9)
        axis.set_xticks(
            range(len(predicted_names)), predicted_names, size=9, rotation=45, ha="right", rotation_mode="anchor"
        )
        axis.set_yticks(range(len(true_names)), true_names, size=9)
        axis.set(xlabel="predicted class", ylabel="true class")
