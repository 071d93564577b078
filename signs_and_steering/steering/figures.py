"""The steering figures: cameras, synthesized views, labels and augmentations."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from signs_and_steering import image_io, plotting
from signs_and_steering.steering import car, labels, stereo
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.recipes import PoseRecipe, SteeringRecipe
from signs_and_steering.steering.recording import Recording
from signs_and_steering.steering.view_synthesis import CropRegion, StereoFrame, ViewSynthesizer

# The value that disables each augmentation that has no probability.
NEUTRAL_VALUES: dict = dict(offset_sd_m=0, heading_sd_deg=0, curvature_sd_per_m=0, shift_px=(0, 0), side_cameras=False)
NEUTRAL_VALUES |= dict(brightness=(1, 1), tint=0, saturation=(1, 1))
STEERING_AXIS_LABEL = "steering (right is positive)"


def plot_recording(output_directory: Path, recording: Recording, row: int, recipe: SteeringRecipe) -> None:
    """Write cameras.jpg, views.jpg and labels.png for `row`, where they apply."""
    frames = {
        name: read_frame(path) for name, path in zip(car.CAMERAS, recording.frame_paths[row], strict=True) if path
    }
    plotting.plot_image_grid(output_directory / "cameras.jpg", "The cameras", list(frames.values()), list(frames), 3)
    if len(frames) == len(car.CAMERAS):
        plot_synthesized_views(output_directory / "views.jpg", **frames)
    if isinstance(recipe, PoseRecipe):
        _plot_labels(output_directory / "labels.png", recording[row : row + 250], recipe)


def plot_synthesized_views(path: Path, center: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Compare the right camera's frame with two predictions of it from the other cameras."""
    parallax_maps = {
        "with flat ground": stereo.FLAT_GROUND_PARALLAX,
        "with depth from the left camera": stereo.estimate_parallax([center, left, None]),
    }
    sources = [StereoFrame([center, None, None], parallax) for parallax in parallax_maps.values()]
    synthesizer = ViewSynthesizer(CropRegion(), is_recording=True)
    views = [synthesizer.synthesize_view(source, car.CAMERA_OFFSETS_M[2], 0) for source in sources]
    title = "The center frame, warped to the right camera's position"
    plotting.plot_image_grid(path, title, [*views, right], [*parallax_maps, "the real right camera"], 3)


def plot_steering_histograms(output_directory: Path, panels: dict[str, np.ndarray]) -> None:
    path = output_directory / "steering.png"
    with plotting.create_figure(path, "Steering labels", (12, 3.4), column_count=len(panels)) as axes:
        for axis, (title, steering) in zip(axes, panels.items(), strict=True):
            axis.hist(steering, np.linspace(-1, 1, 42), weights=np.full(len(steering), 100 / len(steering)))
            axis.set(title=title, xlabel=STEERING_AXIS_LABEL, ylabel="% of samples")


def plot_augmented_samples(
    output_directory: Path,
    recipe: SteeringRecipe,
    crop_region: CropRegion,
    draw_sample: Callable[[SteeringRecipe], tuple[np.ndarray, float]],
) -> None:
    """Write augmentation.jpg. `draw_sample` maps a recipe to a model input and its label."""

    def draw_example(variant: SteeringRecipe) -> tuple[np.ndarray, str]:
        image, steering = draw_sample(variant)
        return image_io.resize_image(image, len(crop_region.columns), len(crop_region.rows)), f": {steering:+z.2f}"

    plotting.plot_augmentations(output_directory / "augmentation.jpg", recipe, NEUTRAL_VALUES, draw_example, 4)


def _plot_labels(path: Path, recording: Recording, recipe: PoseRecipe) -> None:
    distance_m = np.cumsum(recording.step_lengths_m)
    steering = [labels.compute_label(target, 0, 0) for target in labels.compute_targets(recording, recipe)]
    with plotting.create_figure(path, "The driver's steering, and the label for the same view", (12, 3.4)) as (axis,):
        axis.fill_between(distance_m, recording.steering, step="post", color="silver", label="recorded")
        axis.plot(distance_m, steering, label="label")
        axis.set(xlabel="distance (m)", ylabel=STEERING_AXIS_LABEL)
        axis.legend()
