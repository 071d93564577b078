import itertools
import subprocess
import threading
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from signs_and_steering import config, console, training
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.signs import recipes as sign_recipes
from signs_and_steering.steering import recipes as steering_recipes

BATCH = np.ones((1, 1), np.float32), np.full((1, 1), 9, np.float32)


@pytest.fixture
def linear_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("errors", "options", "expected_epoch_count", "expected_best_epoch"),
    [
        ([3, 1, 2, 2, 2, 0], {"patience": 2}, 5, 2),
        ([3, 1, 2, 2, 2, 1.2], {"early_epoch_penalty": 1}, 6, 6),
        ([3, 1, 2, 2, 2, 2], {"early_epoch_penalty": 1}, 6, 2),
    ],
    ids=["early stopping", "early epoch slightly better", "early epoch much better"],
)
def test_best_checkpoint_saves_and_restores_weights(
    linear_model, errors, options, expected_epoch_count, expected_best_epoch
):
    from signs_and_steering import callbacks

    biases, saved_biases = [], []

    def validate_epoch(epoch, logs):
        biases.append(linear_model.get_weights()[1])
        logs["error"] = errors[epoch]

    checkpoint = callbacks.BestCheckpoint(
        "error", lambda _: saved_biases.append(linear_model.get_weights()[1]), **options
    )
    validation, logger = (
        keras.callbacks.LambdaCallback(on_epoch_end=validate_epoch),
        callbacks.HistoryLogger(Path("history.csv")),
    )
    linear_model.fit(*BATCH, epochs=6, verbose=0, callbacks=[validation, checkpoint, logger])
    assert (len(checkpoint.history), checkpoint.best_metrics["epoch"]) == (expected_epoch_count, expected_best_epoch)
    assert linear_model.get_weights()[1] == saved_biases[-1] == biases[expected_best_epoch - 1] != biases[0]
    assert list(np.genfromtxt("history.csv", delimiter=",", names=True)["error"]) == errors[:expected_epoch_count]


def test_input_pipeline_stops_its_thread_when_fit_ends_early(linear_model):
    producer_threads = set()

    def generate_batches():
        while True:
            producer_threads.add(threading.current_thread())
            yield BATCH

    with training.open_input_pipeline(generate_batches()) as inputs:
        linear_model.fit(inputs, steps_per_epoch=3, shuffle=False, verbose=0)
    assert [thread.is_alive() for thread in producer_threads] == [False]


def test_input_pipeline_reraises_generator_error(linear_model):
    def generate_batches():
        yield from itertools.repeat(BATCH, 5)
        raise UserError("a frame is corrupt")

    with (
        pytest.raises(UserError, match=r"^a frame is corrupt$"),
        training.open_input_pipeline(generate_batches()) as inputs,
    ):
        linear_model.fit(inputs, steps_per_epoch=10, shuffle=False, verbose=0)


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (6, 20)])
def test_muon_equalizes_singular_values(shape):
    from signs_and_steering.optimizers import Muon

    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape).reshape(-1, shape[-1]), False)
    gradient = (left * np.geomspace(1, 0.05, len(right))) @ right
    weights = keras.Variable(np.zeros(shape, np.float32))
    Muon(0.5).apply([keras.ops.convert_to_tensor(gradient.reshape(shape), "float32")], [weights])
    step = -weights.numpy().reshape(gradient.shape)
    projected = left.T @ step @ right.T
    assert np.sqrt(np.mean(step**2)) == pytest.approx(0.5 * 0.2, rel=1e-3)
    assert np.abs(projected - np.diag(np.diag(projected))).max() < 1e-3
    assert 0.5 < np.diag(projected).min() / np.diag(projected).max() <= 1


def test_muon_applies_nesterov_momentum():
    from signs_and_steering.optimizers import Muon

    bias, optimizer = keras.Variable(np.zeros(2, np.float32)), Muon(1.0)
    for gradient in ([1.0, 0.0], [0.0, 1.0]):
        previous = bias.numpy()
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [bias])
    step = previous - bias.numpy()
    assert step[0] / step[1] == pytest.approx(0.9**2 / 1.9)


def test_schedule_warms_up_and_decays():
    from signs_and_steering.optimizers import WarmupLinearDecay

    rates = [float(WarmupLinearDecay(2, 1000)(step)) for step in (0, 50, 525, 999)]
    assert rates == pytest.approx([0, 2, 1, 0], abs=0.03)


@pytest.mark.parametrize(("weight_decay", "expected_weight"), [(0, 1), (0.1, 0.95)])
def test_adam_decays_weights_without_gradient(weight_decay, expected_weight):
    recipe = replace(steering_recipes.ORIGINAL, learning_rate=0.5, weight_decay=weight_decay)
    weight = keras.Variable(np.ones(1, np.float32))
    training.create_optimizer(recipe, 1).apply([keras.ops.zeros(1)], [weight])
    assert weight.numpy() == pytest.approx([expected_weight])


@pytest.mark.parametrize(
    "recipe", [*sign_recipes.RECIPES.values(), sign_recipes.DetectorRecipe(), *steering_recipes.RECIPES.values()]
)
def test_parse_overrides_round_trips_all_fields(recipe):
    assignments = [f"{field.name}={getattr(recipe, field.name)}" for field in fields(recipe)]
    overrides = config.parse_overrides(recipe, assignments)
    assert len(overrides) == len(fields(recipe))
    assert replace(recipe, **overrides) == recipe


@pytest.mark.parametrize(
    ("assignment", "expected_error"),
    [
        ("shift_px=1,2", "no setting 'shift_px'. Its settings are: rows, side_crop_px"),
        ("shadow=2", "a number from 0 to 1"),
        ("shadow", "a number from 0 to 1"),
        ("dropout=nan", "a number from 0 to 0.9"),
        ("epochs=1.5", "an integer"),
        ("rows=60", "2 comma-separated values"),
        ("brightness=2,1", "a minimum and a maximum"),
        ("optimizer=sgd", "adam or muon"),
        ("standardize=maybe", "true or false"),
    ],
)
def test_parse_overrides_rejects_invalid_value(assignment, expected_error):
    with pytest.raises(UserError, match=expected_error):
        config.parse_overrides(steering_recipes.FAST, [assignment])


def test_format_command_runs_from_any_directory():
    Path("my run").mkdir()
    result = subprocess.run(console.format_command("video.py", "my run"), shell=True, capture_output=True, text=True)
    assert "no frames in my run" in result.stderr
