"""A recording as a training dataset: its summary, and its split into training and validation rows."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from signs_and_steering import console, file_utils
from signs_and_steering.console import UserError
from signs_and_steering.steering.recipes import PoseRecipe, SteeringRecipe
from signs_and_steering.steering.recording import (
    MAX_ROW_INTERVAL_S,
    STANDSTILL_MPH,
    Recording,
    walk_logs,
    walk_zipped_recordings,
)

MIN_ROWS = 50
VALIDATION_SEGMENT_ROWS = 100
MAX_VALIDATION_ROWS = 2400  # These are replayed after training.
SIGN_NAME_PATTERN = r"(.*[^a-z])?(gts[rd]b|fullijcnn|(traffic)?sign(s|names)?)([^a-z].*)?"
GTSRB_FILE_PATTERN = r"gt-final_test\.csv|(train|valid|test|meta)(\.csv|\.p)?"


def may_contain_recording(directory: Path) -> bool:
    """Return False if `directory` does not exist, or contains only sign data and hidden files."""
    if not directory.is_dir():
        return directory.exists()
    unrelated = rf"{SIGN_NAME_PATTERN}|{GTSRB_FILE_PATTERN}|\..*|{file_utils.IGNORED_FILE_PATTERN}"
    if not all(re.fullmatch(unrelated, path.name, re.IGNORECASE) for path in directory.iterdir()):
        return True
    return any(walk_logs(directory)) or any(walk_zipped_recordings(directory))


def format_directory_names(recording: Recording) -> str:
    parents = [parent.absolute() for parent in dict.fromkeys(path.parent for path in recording.frame_paths[:, 0])]
    return console.format_truncated_list(
        [(path.parent if path.name.lower() == "img" else path).name for path in parents]
    )


def summarize_recording(recording: Recording) -> dict[str, float]:
    return {
        "rows": len(recording),
        "steering_mean": float(recording.steering.mean()),
        "speed_mean": float(recording.speed_mph.mean()),
        "straight_share": float(np.mean(recording.steering == 0)),
        "km": float(recording.step_lengths_m.sum() / 1000),
    }


def format_summary(recording: Recording) -> str:
    return (
        "{rows:,} rows over {km:.1f} km at a mean of {speed_mean:.1f} mph. "
        "Steering has a mean of {steering_mean:+.4f}, and is zero in {straight_share:.0%} of them."
    ).format(**summarize_recording(recording))


def split_rows(recording: Recording, recipe: SteeringRecipe, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the training rows and of the validation rows."""
    if isinstance(recipe, PoseRecipe):
        recording.check_speed()
    rows = np.arange(len(recording))
    if recipe.skip_standstill:
        rows = rows[recording.speed_mph > STANDSTILL_MPH]
    if len(rows) < MIN_ROWS:
        raise UserError(
            f"the recording is too short to split into training and validation: {len(rows)} rows of driving, "
            f"minimum {MIN_ROWS}. Record about two laps"
        )
    if isinstance(recipe, PoseRecipe) and not recording.step_lengths_m.any():
        raise UserError(
            f"cannot compute steering labels: all {len(recording):,} rows are more than {MAX_ROW_INTERVAL_S} s apart "
            f"(median {np.median(np.diff(recording.time_s)):.1f} s). Record at more than 2 rows per second"
        )
    count = max(1, round(recipe.validation_fraction * len(rows)))
    validation_rows = _hold_out_segments(rows, count, rng) if recipe.closed_loop else rng.permutation(rows)[:count]
    return np.setdiff1d(rows, validation_rows), np.sort(validation_rows)


def select_rows(recording: Recording, rows: np.ndarray) -> Recording:
    """Return the sorted `rows` as a recording in which a new segment starts after every gap."""
    gap_counts = np.cumsum(np.diff(rows, prepend=rows[0]) > 1)
    return replace(recording[rows], segment_ids=recording.segment_ids[rows] + gap_counts)


def _hold_out_segments(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Select one contiguous run from each section of `rows`, since neighboring frames are nearly identical."""
    count = min(count, MAX_VALIDATION_ROWS)
    sections = np.array_split(rows, max(1, count // VALIDATION_SEGMENT_ROWS))
    length = count // len(sections)
    starts = [rng.integers(len(section) - length + 1) for section in sections]
    return np.concatenate([section[start : start + length] for section, start in zip(sections, starts, strict=True)])
