"""Figures that both tasks use. Matplotlib is imported on first use, and never opens a window."""

import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from signs_and_steering import config, fonts

# The y-axis label of each panel of curves.png, and its metrics. A panel is drawn if the history has them.
CURVE_PANELS = {
    "loss": ["loss", "validation_loss"],
    "error rate": ["training_error", "validation_error"],
}


@contextmanager
def create_figure(
    path: Path, title: str, size_in: tuple[float, float], row_count: int = 1, column_count: int = 1
) -> Iterator[Any]:
    """Yield a flat array of axes, and save the figure to `path` when the block ends."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    # Titles contain file names, so a dollar sign must stay text and a missing glyph must not warn.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(size_in, layout="constrained")
        figure.suptitle(title)
        yield figure.subplots(row_count, column_count, squeeze=False).ravel()
        for text in figure.findobj(Text):
            text.set_fontfamily(fonts.find_families(text.get_text()))
        figure.savefig(path, dpi=90)


def plot_image_grid(
    path: Path, title: str, images: Sequence[np.ndarray], captions: Sequence[str], column_count: int
) -> None:
    if not images:
        return
    row_count, column_width_in = math.ceil(len(images) / column_count), 12 / column_count
    row_height_in = column_width_in * images[0].shape[0] / images[0].shape[1] + 0.5
    with create_figure(path, title, (12, row_count * row_height_in + 0.4), row_count, column_count) as axes:
        for axis in axes:
            axis.axis("off")
        for axis, image, caption in zip(axes, images, captions, strict=False):
            axis.imshow(image)
            lines = (textwrap.fill(line, int(column_width_in * 14)) for line in caption.split("\n"))
            axis.set_title("\n".join(lines), size=9)


def plot_augmentations(
    path: Path,
    recipe: Any,
    neutral_values: dict[str, Any],
    draw_example: Callable[[Any], tuple[np.ndarray, str]],
    column_count: int,
) -> None:
    """Plot each augmentation of `recipe` alone, and then all together.

    `draw_example` maps a recipe to a randomly augmented image and a suffix for its caption.
    """
    variants = config.isolate_augmentations(recipe, neutral_values)
    examples = {"none": draw_example(variants.pop("none"))}
    original_image = examples["none"][0].astype(int)
    for name, variant in variants.items():
        candidates = [draw_example(variant) for _ in range(3)]
        strongest = max(candidates, key=lambda example: np.abs(example[0] - original_image).mean())
        if not np.array_equal(strongest[0], original_image):  # Some act only in combination with another.
            examples[name] = strongest
    for index in range(column_count + -len(examples) % column_count):
        examples[f"all at random, {index + 1}"] = draw_example(recipe)
    images = [image for image, _ in examples.values()]
    captions = [name + suffix for name, (_, suffix) in examples.items()]
    plot_image_grid(path, "Each augmentation alone, then all at random", images, captions, column_count)


def plot_training_curves(path: Path, title: str, history: list[dict[str, float]], best_epoch: int) -> None:
    panels = {label: metrics for label, metrics in CURVE_PANELS.items() if history[0].keys() >= set(metrics)}
    epochs = [row["epoch"] for row in history]
    with create_figure(path, title, (5.5 * len(panels), 3.8), column_count=len(panels)) as axes:
        for axis, (label, metrics) in zip(axes, panels.items(), strict=True):
            for metric in metrics:
                axis.plot(epochs, [row[metric] for row in history], ".-", label=metric)
            axis.axvline(best_epoch, color="gray", linestyle=":", label=f"selected: epoch {best_epoch}")
            axis.set(xlabel="epoch", ylabel=label)
            axis.locator_params(axis="x", integer=True)
            axis.legend()
