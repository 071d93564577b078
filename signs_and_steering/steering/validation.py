"""Validate a steering model: by its loss after each epoch, and by replay of held-out segments at the end."""

from pathlib import Path

import numpy as np

from signs_and_steering import console
from signs_and_steering.backend import keras
from signs_and_steering.steering import closed_loop, replay_report, road_pose
from signs_and_steering.steering.recording import Recording
from signs_and_steering.steering.route import UnscorableRecordingError, build_route
from signs_and_steering.steering.view_synthesis import ViewSynthesizer
from signs_and_steering.training import Batch, Metrics

REPLAY_SPEED_MPH = 20  # Above drive.py's default, since latency makes a higher speed the stricter test.


class Validator:
    """`model` takes the views of `synthesizer`. Without `segments`, only the loss on `batches` is computed."""

    def __init__(
        self, model: keras.Model, batches: list[Batch], segments: Recording | None, synthesizer: ViewSynthesizer
    ) -> None:
        self.model, self.batches, self.segments, self.synthesizer = model, batches, segments, synthesizer

    def validate_epoch(self, _epoch: int, logs: Metrics) -> None:
        """Add the validation loss to `logs`, for the callbacks that follow."""
        errors = [self.model.predict_on_batch(images).ravel() - steering.ravel() for images, steering in self.batches]
        logs["validation_loss"] = float(np.mean(np.square(errors)))

    def report_epoch(self, metrics: Metrics, output_directory: Path) -> dict:
        """Compare the epoch of `metrics`, whose weights the model must have, with the zero-steering baseline."""
        loss = metrics["validation_loss"]
        baseline_loss = float(np.mean(np.square([steering for _, steering in self.batches])))
        console.log(f"Validation loss is {loss:.4f}, and never steering would have {baseline_loss:.4f}.")
        results = {
            "best_epoch": int(metrics["epoch"]),
            "validation_loss": loss,
            "validation_never_steering_loss": baseline_loss,
            "beats_never_steering": loss < replay_report.BASELINE_MARGIN * baseline_loss,
        }
        replay_metrics = self.replay_segments(self.segments, output_directory) if self.segments else {}
        if (verdict := replay_metrics.pop("beats_never_steering", None)) is not None:
            results["beats_never_steering"] = verdict
        return results | {f"validation_{name}": value for name, value in replay_metrics.items()}

    def replay_segments(self, segments: Recording, output_directory: Path) -> dict:
        """Log, plot and return the metrics of replay. Return none if `segments` cannot be replayed."""
        try:
            route = build_route(segments, road_pose.load_estimator())
        except UnscorableRecordingError as error:
            console.log(f"The verdict uses only the loss, since validation {error}.")
            return {}
        trajectory = closed_loop.simulate_policy(self.model.predict_on_batch, route, REPLAY_SPEED_MPH, self.synthesizer)
        replay_report.plot_trajectory(output_directory, trajectory)
        metrics = replay_report.compute_metrics(trajectory)
        console.log(f"Replay on the validation segments:\n{replay_report.format_metrics(metrics)}")
        return metrics
