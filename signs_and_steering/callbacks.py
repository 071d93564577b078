"""Keras callbacks for `fit`. Importing this module imports Keras."""

import csv
import math
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from signs_and_steering import console
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.training import Metrics


class BestCheckpoint(keras.callbacks.Callback):
    """Save the epoch with the lowest `monitor`, stop after `patience` worse epochs, and restore the best weights.

    The metric is noisy, and a model converges as its learning rate decays. So the metric is multiplied by
    1 + `early_epoch_penalty` * (the fraction of epochs that remain).
    """

    def __init__(
        self,
        monitor: str,
        save_checkpoint: Callable[[Metrics], None],
        early_epoch_penalty: float = 0,
        patience: int | None = None,
    ) -> None:
        super().__init__()
        self.monitor, self.save_checkpoint = monitor, save_checkpoint
        self.early_epoch_penalty, self.patience = early_epoch_penalty, patience
        self.history: list[Metrics] = []
        self.best_metrics: Metrics = {}

    def compute_penalized_metric(self, metrics: Metrics) -> float:
        remaining_fraction = 1 - metrics["epoch"] / self.params["epochs"]
        return metrics[self.monitor] * (1 + self.early_epoch_penalty * remaining_fraction)

    def on_epoch_end(self, epoch: int, logs: Metrics) -> None:
        metrics, best = {"epoch": epoch + 1, **logs}, self.best_metrics
        self.history.append(metrics)
        if not best or self.compute_penalized_metric(metrics) < self.compute_penalized_metric(best):
            self.best_metrics, self.best_weights = metrics, self.model.get_weights()
            self.save_checkpoint(metrics)
        elif self.patience is not None and metrics["epoch"] - best["epoch"] > self.patience:
            console.log(f"Stopping early: {self.monitor} has not improved since epoch {best['epoch']}.")
            self.model.stop_training = True

    def on_train_end(self, logs: Metrics | None = None) -> None:
        self.model.set_weights(self.best_weights)


class HistoryLogger(keras.callbacks.Callback):
    """Append each epoch's metrics to a CSV file. Unlike Keras's CSVLogger, this counts epochs from 1."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def on_epoch_end(self, epoch: int, logs: Metrics) -> None:
        with self.path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["epoch", *logs])
            if epoch == 0:
                writer.writeheader()
            writer.writerow({"epoch": epoch + 1, **logs})


class ProgressLogger(keras.callbacks.Callback):
    """Show one progress bar for all epochs, log each epoch's metrics, and raise UserError if the loss diverges."""

    def __init__(self, total_steps: int) -> None:
        super().__init__()
        self.bar = console.create_progress_bar("Training", "batch", total=total_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def on_train_batch_end(self, batch: int, logs: Metrics) -> None:
        self.bar.update()
        if not math.isfinite(logs["loss"]):
            raise UserError(f"training diverged: the loss is {logs['loss']}. Try a lower --set learning_rate=...")

    def on_epoch_end(self, epoch: int, logs: Metrics) -> None:
        console.log(f"epoch {epoch + 1}  " + "  ".join(f"{name} {value:.4g}" for name, value in logs.items()))


class InterruptHandler(keras.callbacks.Callback):
    """Defer Ctrl-C: stop `fit` after the current batch, then log `message` and raise KeyboardInterrupt on exit.

    A KeyboardInterrupt inside Keras or HDF5 could be swallowed, or corrupt the file that is being written.
    """

    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message
        self.is_interrupted = False
        self.previous_handler: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only the main thread can handle signals.
            self.previous_handler = signal.signal(signal.SIGINT, self.request_stop)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self.previous_handler is not None:
            signal.signal(signal.SIGINT, self.previous_handler)
        if self.is_interrupted and error_type is None:
            console.log(self.message)
            raise KeyboardInterrupt

    def request_stop(self, *_: object) -> None:
        self.is_interrupted = True

    def on_train_batch_end(self, batch: int, logs: Metrics) -> None:
        if self.is_interrupted:
            self.model.stop_training = True  # The partial epoch is still validated, and saved if it is the best.
