"""Training setup that all models share: command-line options, the optimizer and the input pipeline."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from signs_and_steering import backend, cli, config
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError

type Batch = tuple[np.ndarray, np.ndarray]  # Inputs and targets.
type Metrics = dict[str, float]

TRAINING_OPTIONS = ("recipe", "epochs", "set", "seed", "init")
RESUME_MESSAGE = "The best model so far is {}. To resume from it, pass it to --init."
PREFETCH_BATCHES = 8


def add_training_arguments(parser: argparse.ArgumentParser, recipe_names: Iterable[str]) -> None:
    parser.add_argument("--recipe", choices=list(recipe_names), default="fast", help="default: fast")
    parser.add_argument("--epochs", type=cli.make_range_type(1, 10_000), metavar="N", help="default: the recipe's")
    add_override_arguments(parser)
    parser.add_argument("--init", metavar="MODEL", help="fine-tune this model file, or the word: pretrained")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for figures and metrics; default: new, in runs/")
    parser.add_argument("--summary", action="store_true", help="describe the data and stop")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_override_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="override fields of the recipe"
    )
    parser.add_argument("--seed", type=cli.make_range_type(0, 2**32 - 1), default=0, metavar="N", help="default: 0")


def collect_overrides(recipe: Any, args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `recipe` that `--set`, `--epochs` and `--init` override."""
    overrides = config.parse_overrides(recipe, args.set + ([f"epochs={args.epochs}"] if args.epochs else []))
    if args.init:
        config.reject_overrides(overrides, recipe.ARCHITECTURE_FIELDS, "the --init model has its own architecture")
        overrides.setdefault("learning_rate", recipe.learning_rate / 2)  # A lower rate preserves learned features.
    return overrides


def build_model(build: Callable[[Any], keras.Model], recipe: Any) -> keras.Model:
    """Call the user-replaceable `build`, and report incompatible layers as UserError."""
    try:
        return build(recipe)
    except ValueError as error:
        raise UserError(f"build(recipe) failed: {error}") from error


def create_optimizer(recipe: Any, steps_per_epoch: int) -> keras.optimizers.Optimizer:
    """Create Adam with a constant learning rate, or Muon with warmup and linear decay."""
    if recipe.optimizer == "adam":
        return keras.optimizers.Adam(recipe.learning_rate, weight_decay=recipe.weight_decay or None)
    from signs_and_steering.optimizers import Muon, WarmupLinearDecay

    schedule = WarmupLinearDecay(recipe.learning_rate, recipe.epochs * steps_per_epoch)
    return Muon(schedule, weight_decay=recipe.weight_decay)


@contextmanager
def open_input_pipeline(batches: Iterator[Batch]) -> Iterator[Any]:
    """Yield `batches` as an input for `fit`, prefetched on a thread that stops when the block ends."""
    with closing(backend.prefetch_items(batches, PREFETCH_BATCHES)) as prefetched:
        if keras.backend.backend() == "tensorflow":
            with _open_tf_dataset(prefetched) as dataset:
                yield dataset
        else:
            yield prefetched


@contextmanager
def _open_tf_dataset(batches: Iterator[Batch]) -> Iterator[Any]:
    """Wrap `batches` in a dataset without autotuning, whose thread can delay the end of `fit` by a minute."""
    import tensorflow as tf

    first_batch = next(batches)
    generator_errors = []

    def generate_batches() -> Iterator[Batch]:
        yield first_batch
        try:
            yield from batches
        except Exception as error:
            generator_errors.append(error)
            raise

    signature = tuple(tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in first_batch)
    options = tf.data.Options()
    options.autotune.enabled = False
    try:
        yield tf.data.Dataset.from_generator(generate_batches, output_signature=signature).with_options(options)
    except Exception:
        if generator_errors:  # TensorFlow replaces these with an exception of its own.
            raise generator_errors[0] from None
        raise
