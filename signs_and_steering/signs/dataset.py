"""A dataset of labeled sign images: decoding it, and splitting it without leakage."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from signs_and_steering import console, image_io
from signs_and_steering.console import UserError
from signs_and_steering.signs import gtsrb
from signs_and_steering.signs.recipes import ClassifierRecipe


@dataclass(frozen=True)
class Example:
    name: str  # For messages.
    source: Path | np.ndarray  # A file, or the decoded image.
    label: int
    track: str  # Shared by the frames of one physical sign. Empty if unknown.
    digest: bytes = b""  # Of the pixels, once decoded.
    path: Path | None = None  # The file that it was decoded from.

    @property
    def image(self) -> np.ndarray:
        return image_io.read_image(self.source) if isinstance(self.source, Path) else self.source


@dataclass(frozen=True)
class Dataset:
    classes: dict[str, str]  # Directory name to class name, in label order.
    train: list[Example]
    test: list[Example]
    validation: list[Example] = field(default_factory=list)

    @property
    def class_names(self) -> list[str]:
        return list(self.classes.values())

    @property
    def is_full_benchmark(self) -> bool:
        return (len(self.train) + len(self.validation), len(self.test)) == gtsrb.BENCHMARK_COUNTS


def summarize_dataset(data: Dataset) -> dict[str, int]:
    return {
        "train": len(data.train),
        "validation": len(data.validation),
        "test": len(data.test),
        "classes": len({example.label for example in data.train}),
    }


def format_summary(data: Dataset) -> str:
    """Format the size of each split, and a table of the image counts of each class."""
    template = "{train:,} training, {validation:,} validation and {test:,} test images in {classes} classes."
    lines = [template.format(**summarize_dataset(data)), "  Training  Validation     Test  Class"]
    splits = data.train, data.validation, data.test
    counts = np.transpose([np.bincount(get_labels(split), minlength=len(data.classes)) for split in splits])
    for class_id in np.flatnonzero(counts.any(axis=1)):
        lines.append("{:10,}{:12,}{:9,}  {}".format(*counts[class_id], data.class_names[class_id]))
    return "\n".join(lines)


def get_labels(examples: list[Example]) -> np.ndarray:
    return np.array([example.label for example in examples], int)


def decode_examples(examples: list[Example], shape: tuple[int, int] | None = None) -> Iterator[Example]:
    """Yield each readable example with its image in memory, resized to `shape` (height, width) if given."""
    errors = console.ErrorCollector()
    for example in console.create_progress_bar("Loading", "image", examples):
        with errors:
            image = example.image
            yield replace(
                example,
                source=image_io.resize_image(image, *shape[::-1]) if shape else image,
                digest=hashlib.sha256(image.tobytes()).digest(),
                path=example.source if isinstance(example.source, Path) else example.path,
            )
    errors.log_summary("unreadable images")


def decode_training_data(data: Dataset, shape: tuple[int, int]) -> Dataset:
    """Decode the training and validation images into memory, at `shape` (height, width)."""
    train = list(decode_examples(data.train, shape))
    validation = list(drop_leaked_examples(decode_examples(data.validation, shape), train, "validation"))
    return replace(data, train=train, validation=validation)


def drop_leaked_examples(examples: Iterator[Example], train: list[Example], split_name: str) -> Iterator[Example]:
    """Yield the decoded `examples` that are not pixel-identical to one in `train`."""
    train_digests, leaked_names = {example.digest for example in train}, []
    for example in examples:
        if example.digest in train_digests:
            leaked_names.append(example.name)
        else:
            yield example
    console.log_skipped(leaked_names, f"{split_name} images that are also in training")


def split_dataset(data: Dataset, recipe: ClassifierRecipe, seed: int) -> Dataset:
    """Move some training examples to validation, unless `data` already has a validation split."""
    train_labels = {example.label for example in data.train}
    if len(train_labels) < 2:
        raise UserError(
            "training needs readable images of at least two classes, in a directory for each or with a CSV file "
            f"of labels. Found {format_summary(data)}"
        )
    untrained_labels = {example.label for example in data.validation + data.test} - train_labels
    if untrained_labels:
        names = console.format_truncated_list(sorted(data.class_names[label] for label in untrained_labels))
        console.log(f"These classes have no training images, so they will be misclassified: {names}.")
    if data.validation:
        return data
    hold_out = hold_out_tracks if recipe.split_by_track else hold_out_frames
    is_held_out = hold_out(data.train, recipe.validation_fraction, np.random.default_rng(seed))
    if not is_held_out.any() and data.classes != gtsrb.CLASSES:
        console.log("No class seems to have two physical signs, so validation will overestimate the accuracy.")
        single_frames = [replace(example, track=example.name) for example in data.train]
        is_held_out = hold_out_tracks(single_frames, recipe.validation_fraction, np.random.default_rng(seed))
    if not is_held_out.any():
        raise UserError("cannot hold out a validation split: no class has two known tracks or two different images")
    return replace(
        data, train=list(compress(data.train, ~is_held_out)), validation=list(compress(data.train, is_held_out))
    )


def hold_out_frames(examples: list[Example], fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of a random `fraction` of the examples. Identical images get the same value."""
    mask = rng.permutation(len(examples)) < round(fraction * len(examples))
    first_indices: dict[object, int] = {}
    return mask[[first_indices.setdefault(example.digest or index, index) for index, example in enumerate(examples)]]


def hold_out_tracks(examples: list[Example], fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of about `fraction` of the tracks, from the largest classes first. Each class keeps one track."""
    groups, labels = _assign_groups(examples), get_labels(examples)
    # A frame with no known track could show any sign, so it stays in training.
    tracked_groups = np.unique(groups[[bool(example.track) for example in examples]])
    candidates = []
    for label in np.unique(labels):
        class_groups = rng.permutation(np.unique(groups[labels == label]))
        eligible = class_groups[np.isin(class_groups, tracked_groups)][: len(class_groups) - 1]
        candidates += [(rank / len(class_groups), rng.random(), group) for rank, group in enumerate(eligible, 1)]
    group_count = max(1, round(fraction * len(tracked_groups)))
    return np.isin(groups, [group for *_, group in sorted(candidates)[:group_count]])


def _assign_groups(examples: list[Example]) -> np.ndarray:
    """Return a group id for each example, shared with the frames of its track and with identical images."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first_indices: dict[object, int] = {}
    edges = []
    for index, example in enumerate(examples):
        for key in ((example.label, example.track), example.digest or index):
            edges.append((index, first_indices.setdefault(key, index)))
    graph = coo_array((np.ones(len(edges)), np.transpose(edges)), (len(examples), len(examples)))
    return connected_components(graph, directed=False)[1]
