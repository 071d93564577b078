"""Terminal output: user errors, log messages, progress bars and commands to paste."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

# tqdm's default lock starts a helper process, which warns of a leaked semaphore if this process is killed.
tqdm.set_lock(threading.RLock())

PACKAGE_DIRECTORY = Path(__file__).parent
# The scripts, pretrained/ and new_images/ are beside the package in a clone, and inside it after a pip install.
IS_INSTALLED = (PACKAGE_DIRECTORY / "scripts").is_dir()
SCRIPT_DIRECTORY = PACKAGE_DIRECTORY / "scripts" if IS_INSTALLED else PACKAGE_DIRECTORY.parent
INSTALLED_COMMANDS = {
    "sign_classifier.py": "sign-classifier",
    "sign_finder.py": "sign-finder",
    "model.py": "steering-model",
    "drive.py": "steering-drive",
    "video.py": "steering-video",
    "replay.py": "steering-replay",
    "road_estimator.py": "steering-road-estimator",
    "simulator.py": "steering-simulator",
    "demo.py": "steering-demo",
}
MAX_LISTED_ITEMS = 5
# Control characters except the newline, bidirectional overrides, and the lone surrogates of undecodable file names.
UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")


class UserError(Exception):
    """An error that the user can fix. Commands print it without a traceback."""


class ErrorCollector:
    """A reusable context manager that records each UserError and suppresses it, so that a loop can continue."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, UserError):
            self.messages.append(str(error))
        return isinstance(error, UserError)

    def log_summary(self, item_description: str) -> None:
        log_skipped(self.messages, item_description)


def log(message: str) -> None:
    """Write `message` to standard error, without disturbing progress bars or `--json` output."""
    try:
        tqdm.write(sanitize_lines(message), file=sys.stderr)
    except OSError:  # A closed pipe must not stop serving or training.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def log_skipped(items: Sequence[str], item_description: str) -> None:
    """Log the number of skipped `items` and list the first of them. Log nothing if there are none."""
    if items:
        log(f"Skipped {len(items):,} {item_description}: {format_truncated_list(items)}")


@contextmanager
def skip_on_error() -> Iterator[None]:
    """Log a UserError at once and suppress it, for an input that the user named and expects a result for."""
    try:
        yield
    except UserError as error:
        log(f"Skipped {sanitize_text(error)}")


def create_progress_bar(label: str, unit: str, iterable: Iterable | None = None, total: int | None = None) -> tqdm:
    """Create a bar that appears after one second, and updates rarely if standard error is not a terminal."""
    interval_s = 0.2 if sys.stderr.isatty() else 20
    label = sanitize_text(label)
    return tqdm(iterable, label, total, unit=unit, mininterval=interval_s, delay=1, leave=False, smoothing=0.05)


def sanitize_lines(message: object) -> str:
    """Replace unprintable characters with spaces, but keep newlines and indentation."""
    return UNPRINTABLE.sub(" ", str(message))


def sanitize_text(text: object) -> str:
    """Return untrusted `text` as one line that is safe to print."""
    return sanitize_lines(str(text).replace("\n", "\r")).strip()


def format_truncated_list(items: Sequence[object]) -> str:
    text = ", ".join(map(sanitize_text, items[:MAX_LISTED_ITEMS]))
    return f"{text} and {len(items) - MAX_LISTED_ITEMS:,} more" if len(items) > MAX_LISTED_ITEMS else text


def format_command(script: str, *arguments: object) -> str:
    """Format the shell command that runs `script`, for this installation and working directory."""
    if IS_INSTALLED and shutil.which(INSTALLED_COMMANDS[script]):
        words = [INSTALLED_COMMANDS[script]]
    else:
        python_on_path = shutil.which("python")
        is_activated = python_on_path and Path(python_on_path).parent == Path(sys.executable).parent
        is_in_clone = Path.cwd() == SCRIPT_DIRECTORY.resolve()
        words = ["python" if is_activated else sys.executable]
        words.append(script if is_in_clone else str(SCRIPT_DIRECTORY / script))
    words += [str(argument) for argument in arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
