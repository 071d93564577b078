"""Hyperparameters of the steering model. Override any field with `--set NAME=VALUE`."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from signs_and_steering.config import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt, Probability, Range
from signs_and_steering.steering import car

FrameRow = Annotated[int, 0, car.FRAME_HEIGHT]


@dataclass(frozen=True, kw_only=True)
class SteeringRecipe:
    """The common fields. Each subclass adds those of one method for generating recovery examples."""

    # Only `build` reads these.
    ARCHITECTURE_FIELDS = (
        "rows",
        "side_crop_px",
        "shrink",
        "widths",
        "padding",
        "standardize",
        "dropout",
        "last_dropout",
    )

    rows: tuple[FrameRow, FrameRow]  # The start and stop of the vertical crop.
    side_crop_px: Annotated[int, 0, car.FRAME_WIDTH // 2] = 0  # The columns that are cropped from each side.
    shrink: tuple[PositiveInt, PositiveInt]  # The height and width of the average pooling after the crop.
    widths: tuple[PositiveInt, PositiveInt, PositiveInt]  # The filter counts of the strided convolutions.
    padding: Literal["valid", "same"]  # Of the strided convolutions.
    standardize: bool  # Use each frame's own mean and variance, instead of x / 127.5 - 1.
    dropout: Fraction
    last_dropout: Fraction  # The last hidden layer has ten units, so dropout there adds noise to the output.

    side_cameras: bool = True
    min_bias: Fraction  # The floor of bias annealing.
    # The ranges of the augmentations that apply to every image.
    brightness: Range
    tint: Fraction = 0  # Each channel is scaled independently.
    saturation: Range = (1, 1)
    shadow_brightness: Range
    # The probability of each other augmentation.
    synthetic_roads: Probability = 0  # Replaces the recorded frame. See synthetic_roads.py.
    flip: Probability = 0.5
    shadow: Probability = 0.5
    tree_shadows: Probability = 0
    pitch: Probability = 0

    skip_standstill: bool
    validation_fraction: Fraction
    closed_loop: bool  # Hold out segments, and replay them after training, instead of holding out random rows.
    epochs: PositiveInt
    epoch_samples: PositiveInt
    epoch_rows: PositiveInt = 1_000_000  # An epoch samples from at most this many rows, so that they stay cached.
    batch_size: Annotated[int, 1, 10_000]
    optimizer: Literal["adam", "muon"]  # See training.create_optimizer.
    learning_rate: NonNegativeFloat
    weight_decay: NonNegativeFloat

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_samples / self.batch_size)


@dataclass(frozen=True, kw_only=True)
class ShiftRecipe(SteeringRecipe):
    """Translate the frame, and correct the recorded steering in proportion."""

    shift_px: tuple[NonNegativeFloat, NonNegativeFloat]  # The maximum x and y.
    steering_per_px: NonNegativeFloat
    side_correction: NonNegativeFloat


@dataclass(frozen=True, kw_only=True)
class PoseRecipe(SteeringRecipe):
    """Synthesize the view from a perturbed pose, and label it by pure pursuit. See labels.py."""

    offset_sd_m: NonNegativeFloat
    heading_sd_deg: NonNegativeFloat
    curvature_sd_per_m: Fraction  # Curvature is added to the road, since most laps have few tight curves.
    lead_s: NonNegativeFloat  # The command latency. A label is computed for the pose after this time.
    smoothing_m: PositiveFloat  # The standard deviation of the Gaussian filter that removes weaving from the path.
    # Each of these has a value for low road curvature, and one for high.
    lookahead_m: tuple[PositiveFloat, PositiveFloat]
    recovery: tuple[Fraction, Fraction]  # The fraction of a small offset to correct within the lookahead.


ORIGINAL = ShiftRecipe(
    rows=(40, 120),
    shrink=(1, 1),
    widths=(24, 36, 48),
    padding="valid",
    standardize=False,
    dropout=0.5,
    last_dropout=0.5,
    min_bias=0,
    brightness=(0.25, 1.25),
    shadow_brightness=(0.5, 0.5),
    skip_standstill=False,
    validation_fraction=0.2,
    closed_loop=False,
    epochs=12,
    epoch_samples=10_240,
    batch_size=256,
    optimizer="adam",
    learning_rate=1e-4,
    weight_decay=0,
    shift_px=(100, 20),
    steering_per_px=0.007,
    side_correction=0.2,
)
FAST = PoseRecipe(
    rows=(48, 128),  # The recording camera's hood hides the ground below row 128 of the driving camera.
    side_crop_px=16,
    shrink=(2, 4),
    widths=(16, 32, 48),
    padding="same",
    standardize=True,
    dropout=0.05,
    last_dropout=0,
    min_bias=0.3,
    brightness=(0.4, 1.4),
    tint=0.2,
    saturation=(0.2, 1.5),
    shadow_brightness=(0.3, 0.8),
    synthetic_roads=0.45,
    tree_shadows=0.35,
    pitch=0.6,
    skip_standstill=True,
    validation_fraction=0.1,
    closed_loop=True,
    epochs=3,
    epoch_samples=16_000,
    epoch_rows=1200,
    batch_size=64,
    optimizer="muon",
    learning_rate=1e-2,
    weight_decay=0.05,
    offset_sd_m=1.1,
    heading_sd_deg=4,
    curvature_sd_per_m=0.008,
    lead_s=0.08,
    smoothing_m=5,
    lookahead_m=(7, 4),
    recovery=(0.15, 0.5),
)
RECIPES: dict[str, SteeringRecipe] = {"fast": FAST, "original": ORIGINAL}
