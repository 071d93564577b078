"""Import Keras lazily and quietly, and configure its back end.

Importing Keras takes seconds. `keras` here is a proxy that imports it on first use, so `--help` responds at once.
"""

import functools
import logging
import os
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from signs_and_steering.console import UserError

# TensorFlow reads these once, at import. A value in the user's environment takes precedence.
_environment_defaults = {
    "TF_ENABLE_ONEDNN_OPTS": "1",  # oneDNN doubles the speed, but is off by default on AMD processors.
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


class _LazyKeras:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_keras(), name)


if TYPE_CHECKING:
    import keras as keras
else:
    keras = _LazyKeras()


def optimize_for_single_frames() -> None:
    """Disable oneDNN, which is tens of times slower on a batch of one. Call this before Keras is imported."""
    _environment_defaults["TF_ENABLE_ONEDNN_OPTS"] = "0"


def reserve_core_for_prefetch() -> None:
    """Keep TensorFlow off one core, for the thread that prepares its inputs. Call this before Keras is imported."""
    thread_count = str(max(1, (os.process_cpu_count() or 1) - 1))
    _environment_defaults.update(TF_NUM_INTRAOP_THREADS=thread_count, TF_NUM_INTEROP_THREADS=thread_count)


@functools.cache
def import_keras() -> Any:
    added_variables = {name: value for name, value in _environment_defaults.items() if name not in os.environ}
    os.environ.update(added_variables)
    # TensorFlow's C++ prints banners before it reads its log level, so the file descriptor has to be redirected.
    stderr_descriptor = os.dup(2)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), 2)
            import keras

            keras.ops.zeros(1)  # The first operation initializes the back end.
    except Exception as error:  # Incompatible library versions can raise any exception.
        raise UserError(
            f"cannot import Keras ({type(error).__name__}: {error}).\n"
            "Reinstall this project in a new environment, to get compatible library versions."
        ) from error
    finally:
        os.dup2(stderr_descriptor, 2)
        os.close(stderr_descriptor)
        if "TF_ENABLE_ONEDNN_OPTS" in added_variables:  # A child process would mistake it for the user's value.
            del os.environ["TF_ENABLE_ONEDNN_OPTS"]
    for logger_name in ("absl", "tensorflow"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="keras")
    return keras


def prefetch_items[Item](items: Iterator[Item], buffer_size: int = 1) -> Generator[Item]:
    """Yield `items`, none of which may be None, while a background thread computes the next `buffer_size`."""
    executor = ThreadPoolExecutor(1)
    try:
        futures = deque(executor.submit(next, items, None) for _ in range(buffer_size))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
