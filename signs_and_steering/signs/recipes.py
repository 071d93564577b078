"""Hyperparameters of the sign classifier and detector. Override any field with `--set NAME=VALUE`."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from signs_and_steering.config import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt, Probability, Range


@dataclass(frozen=True, kw_only=True)
class ClassifierRecipe:
    ARCHITECTURE_FIELDS = ("architecture", "size_px", "widths", "dropout", "l2")  # Only `build` reads these.
    GTSRB_FIELDS = ("mirror", "yellow_background", "synthetic_sign")  # These depend on GTSRB's class ids.

    classes: PositiveInt = 43  # The dataset determines this.

    validation_fraction: Fraction
    split_by_track: bool  # Hold out all frames of a physical sign together. A split by frame leaks it.
    samples_per_class: PositiveInt | None  # Oversample to this, once. None resamples each epoch, by square root.
    min_epoch_samples: NonNegativeInt  # A small dataset is repeated up to this, to get enough steps.

    architecture: Literal["lenet", "convnet"]
    size_px: Annotated[int, 8, 512]
    widths: tuple[Annotated[int, 1, 4096], ...]  # The filter count of each convolution.
    dropout: Fraction
    l2: NonNegativeFloat  # The coefficient of half the summed squared weights, in the loss.

    # The ranges of the augmentations that apply to every image.
    rotation_deg: NonNegativeFloat
    shift_fraction: Fraction  # Of the image width.
    shear_fraction: Fraction
    brightness: Range
    zoom: Range = (1, 1)
    aspect_jitter: Fraction = 0  # Width and height are scaled independently.
    tint: Fraction = 0  # Each channel is scaled independently.
    saturation: Range = (1, 1)

    # The probability of each other augmentation.
    mirror: Probability = 0  # For the classes in gtsrb.FLIPPED_LABELS.
    yellow_background: Probability = 0  # For danger signs, which are yellow in several countries.
    synthetic_sign: Probability = 0  # Redraw the sign's face, usually as an out-of-distribution sign.
    negative_sample: Probability = 0  # Use a fragment or noise, labeled "no sign".
    backlight: Probability = 0
    steep_angle: Probability = 0
    shadow: Probability = 0
    occlusion: Probability = 0
    glare: Probability = 0
    motion_blur: Probability = 0
    low_resolution: Probability = 0
    sharpen: Probability = 0  # Photos are much sharper than GTSRB's video frames.
    grayscale: Probability = 0

    epochs: PositiveInt
    batch_size: Annotated[int, 1, 10_000]
    optimizer: Literal["adam", "muon"]  # See training.create_optimizer.
    learning_rate: NonNegativeFloat
    weight_decay: NonNegativeFloat
    label_smoothing: Fraction
    monitor: Literal["validation_error", "validation_loss"]  # The metric that selects the best epoch.
    early_epoch_penalty: NonNegativeFloat  # See callbacks.BestCheckpoint.
    patience: NonNegativeInt | None  # Stop after more than this many epochs without improvement.

    @property
    def outputs(self) -> int:
        """The output count: one per class, then "no sign" and "unknown sign" if the recipe trains them."""
        return self.classes + (2 if self.synthetic_sign else 1 if self.negative_sample else 0)


ORIGINAL = ClassifierRecipe(
    validation_fraction=0.3,
    split_by_track=False,
    samples_per_class=5000,
    min_epoch_samples=0,
    architecture="lenet",
    size_px=32,
    widths=(32, 64),
    dropout=0.5,
    l2=1e-5,
    rotation_deg=10,
    shift_fraction=2.5 / 32,
    shear_fraction=5 / 32,
    brightness=(0.25, 1.25),
    epochs=100,
    batch_size=128,
    optimizer="adam",
    learning_rate=1e-4,
    weight_decay=0,
    label_smoothing=0,
    monitor="validation_error",
    early_epoch_penalty=0,
    patience=5,
)
FAST = ClassifierRecipe(
    validation_fraction=0.04,
    split_by_track=True,
    samples_per_class=None,
    min_epoch_samples=6400,
    architecture="convnet",
    size_px=48,
    widths=(32, 56, 96, 128, 192),
    dropout=0.1,
    l2=0,
    rotation_deg=14,
    shift_fraction=0.085,
    shear_fraction=0.15,
    brightness=(0.5, 1.6),
    zoom=(0.85, 1.25),
    aspect_jitter=0.08,
    tint=0.12,
    saturation=(0.6, 1.7),
    mirror=0.5,
    yellow_background=0.04,
    synthetic_sign=0.16,
    negative_sample=0.05,
    backlight=0.12,
    steep_angle=0.2,
    shadow=0.25,
    occlusion=0.35,
    glare=0.1,
    motion_blur=0.15,
    low_resolution=0.2,
    sharpen=0.2,
    grayscale=0.05,
    epochs=8,
    batch_size=128,
    optimizer="muon",
    learning_rate=25e-3,
    weight_decay=0.05,
    label_smoothing=0.1,
    monitor="validation_loss",
    early_epoch_penalty=3,
    patience=20,
)
LONG = replace(
    FAST,
    validation_fraction=0.03,
    widths=(40, 80, 128, 192, 256),
    dropout=0.2,
    epochs=40,
    learning_rate=8e-3,
    weight_decay=0.1,
    patience=None,
)
RECIPES = {"fast": FAST, "long": LONG, "original": ORIGINAL}


@dataclass(frozen=True, kw_only=True)
class DetectorRecipe:
    validate_every: Annotated[int, 2, 1000] = 5  # One image in this many is held out.
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (24, 40, 64)  # Filter counts at strides 4, 8 and 16.

    positive_fraction: Fraction = 0.45  # Of all crops, those around a sign.
    hard_negative_fraction: Fraction = 0.75  # Of the other crops, those around a false positive.
    rotation_deg: NonNegativeFloat = 10
    aspect_jitter: Fraction = 0.15
    brightness: Range = (0.4, 2.4)
    tint: Fraction = 0.2
    saturation: Range = (0.25, 1.8)
    flip: Probability = 0.5
    steep_angle: Probability = 0.1
    background_swap: Probability = 0.5  # Paste the signs onto another crop.
    haze: Probability = 0.25
    close_up: Probability = 0.12  # Replace the signs' surroundings with a constant color.
    night: Probability = 0.15
    lamps: Probability = 0.2
    channel_shuffle: Probability = 0.05  # This generalizes to other countries' colors.
    occlusion: Probability = 0.2
    motion_blur: Probability = 0.15
    sharpen: Probability = 0.25

    epochs: PositiveInt = 6  # Hard negatives are mined between epochs.
    epoch_steps: PositiveInt = 1100
    batch_size: Annotated[int, 1, 10_000] = 48
    optimizer: Literal["adam", "muon"] = "muon"
    learning_rate: NonNegativeFloat = 6e-3
    weight_decay: NonNegativeFloat = 0.05
