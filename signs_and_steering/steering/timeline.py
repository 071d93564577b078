"""Reconstruct a recording's timeline: the time of each row, reversing, and rows that were deleted for balance."""

import re
from collections.abc import Hashable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from signs_and_steering import console
from signs_and_steering.steering import car
from signs_and_steering.steering.driving_log import DrivingRecord

MAX_ROW_INTERVAL_S = 0.5  # A longer interval ends a segment.
DEFAULT_ROW_INTERVAL_S = 0.1  # For frames without timestamps.
MAX_REVERSING_START_MPH = 3
FRAME_NUMBER = re.compile(r"(.*?)(\d{1,15})(\D*)", re.ASCII)
GAP_FACTOR = 1.55  # An interval of this many times the recorder's has a missing row. Its own jitter is smaller.
RATE_WINDOW_ROWS = 101  # The recorder's rate changes with the scenery, so it is estimated locally.
MIN_GAP_FRACTION = 0.02
MIN_MISSING_FRACTION = 0.06
MIN_GAP_COUNT = 10
MIN_PAUSE_S = 0.7
MAX_STRAIGHT_STEERING = 0.04
MAX_DELETED_S = 60  # A longer gap is a pause.


def estimate_times(records: list[DrivingRecord]) -> np.ndarray:
    """Return each record's time in seconds: from its frame's timestamp, or else its number, or else the row order."""
    time_s = np.array([record.time_s for record in records])
    if not np.isnan(time_s).any():
        return time_s
    console.log(
        f"{records[0].log_path}: not all image names have a timestamp, "
        f"so consecutive frames count as {DEFAULT_ROW_INTERVAL_S} s apart."
    )
    sequences, frame_indices = _parse_frame_numbers(records) or _enumerate_rows(records)
    offset_s = 0.0
    for sequence in dict.fromkeys(sequences):
        rows = [row for row, key in enumerate(sequences) if key == sequence]
        time_s[rows] = offset_s + (frame_indices[rows] - frame_indices[rows].min()) * DEFAULT_ROW_INTERVAL_S
        offset_s = time_s[rows].max() + 2 * MAX_DELETED_S
    return time_s


def _parse_frame_numbers(records: list[DrivingRecord]) -> tuple[list[Hashable], np.ndarray] | None:
    """Return each frame's name pattern and its index in that sequence, or None unless the names count frames."""
    matches = [match for record in records if (match := FRAME_NUMBER.fullmatch(record.center_path.stem))]
    if len(matches) < len(records):
        return None
    sequences: list[Hashable] = [
        (record.center_path.parent, match[1], match[3]) for record, match in zip(records, matches, strict=True)
    ]
    numbers = np.array([int(match[2]) for match in matches])
    increments = np.diff(np.unique(numbers))
    if not len(increments) or len(set(sequences)) > 1 + len(records) / 20:
        return None
    base_increment, median_increment = np.percentile(increments, [10, 50], method="lower")
    if median_increment > 3 * base_increment:  # Random identifiers give about 7 times.
        return None
    return sequences, numbers / base_increment


def _enumerate_rows(records: list[DrivingRecord]) -> tuple[list[Hashable], np.ndarray]:
    return [record.log_path for record in records], np.arange(len(records))


def detect_reversing(records: list[DrivingRecord], time_s: np.ndarray) -> np.ndarray:
    """Return a mask of the time-ordered `records` in which the car reverses.

    Speed is unsigned. Reversing starts when the speed rises under the brake, and ends when it rises under the throttle.
    """
    speeds = [record.row.speed_mph for record in records]
    pedals = [record.row.throttle - record.row.brake for record in records]
    is_reversing = np.zeros(len(records), bool)
    # Rows on the two sides of a pause are unrelated, so each segment starts by driving forward.
    for row in (np.flatnonzero(np.diff(time_s) <= MAX_ROW_INTERVAL_S) + 1).tolist():
        if is_reversing[row - 1]:
            next_speed = speeds[min(row + 1, len(speeds) - 1)]
            is_reversing[row] = not (pedals[row] > 0 and next_speed >= speeds[row])
        elif speeds[row] > speeds[row - 1] and pedals[row] < 0:
            # On a descent, the speed also rises under a light brake, and under any brake below MIN_BRAKING_MPH.
            is_full_brake = max(pedals[row - 1], pedals[row]) < -0.9 and speeds[row - 1] > car.MIN_BRAKING_MPH + 1
            is_reversing[row] = is_full_brake or speeds[row - 1] < MAX_REVERSING_START_MPH
    return is_reversing


def estimate_missing_durations(time_s: np.ndarray, steering: np.ndarray) -> np.ndarray:
    """Return the seconds of missing rows after each row. All are 0 if the gaps are no more than pauses and jitter."""
    intervals_s, no_gaps = np.diff(time_s), np.zeros(len(time_s))
    if len(intervals_s) < 2 * MIN_GAP_COUNT:
        return no_gaps
    windows = sliding_window_view(np.pad(intervals_s, RATE_WINDOW_ROWS // 2, "reflect"), RATE_WINDOW_ROWS)
    is_single_step = windows <= 1.8 * np.percentile(windows, 15, axis=1, keepdims=True)
    recorder_interval_s = windows.mean(axis=1, where=is_single_step)
    is_gap = (intervals_s > GAP_FACTOR * recorder_interval_s) & (intervals_s < MAX_DELETED_S)
    missing_s = (intervals_s - recorder_interval_s) * is_gap
    has_few_gaps = is_gap.sum() < max(MIN_GAP_COUNT, MIN_GAP_FRACTION * len(is_gap))
    # Recovery recordings have frequent pauses, but those are never as short as many deletions, and leave zeros.
    has_only_pauses = np.sum(is_gap & (intervals_s < MIN_PAUSE_S)) < 0.15 * is_gap.sum() and not steering.all()
    if has_few_gaps or has_only_pauses or missing_s.sum() < MIN_MISSING_FRACTION * recorder_interval_s.sum():
        return no_gaps
    return np.append(missing_s, 0)


def has_straight_gaps(time_s: np.ndarray, missing_s: np.ndarray, steering: np.ndarray) -> bool:
    """Return whether the missing rows were deleted for having little steering, as is done to balance a log.

    Random subsampling is the alternative. Its gaps are as frequent in turns as on straights, and geometric in length.
    """
    is_gap, is_straight = missing_s[:-1] > 0, np.abs(steering) <= MAX_STRAIGHT_STEERING
    straight_gap_rate, turn_gap_rate = (
        is_gap[mask].sum() / mask.sum().clip(1)
        for mask in (is_straight[:-1] & is_straight[1:], ~is_straight[:-1] & ~is_straight[1:])
    )
    mean_gap_rows = missing_s[:-1][is_gap].mean() / np.diff(time_s)[~is_gap].mean()
    random_gap_rows = 1 / (1 - is_gap.mean())
    return bool(straight_gap_rate > 2 * turn_gap_rate or mean_gap_rows > 1.3 * random_gap_rows)


def estimate_deleted_durations(records: list[DrivingRecord], time_s: np.ndarray) -> np.ndarray:
    """Return the seconds of straight driving that were deleted after each of the time-ordered `records`."""
    steering = np.array([record.row.steering for record in records])
    missing_s = estimate_missing_durations(time_s, steering)
    if not missing_s.any():
        return missing_s
    is_straight = has_straight_gaps(time_s, missing_s, steering)
    console.log(
        f"{records[0].log_path}: rows seem to have been deleted, leaving {np.count_nonzero(missing_s):,} gaps. "
        + ("They count as straight driving. " if is_straight else "The steering is held across them. ")
        + "The complete log gives the most accurate labels, and training balances the steering itself."
    )
    return missing_s * is_straight
