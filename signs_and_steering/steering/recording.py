"""Find, assemble and write simulator recordings: driving_log.csv, with its frames in IMG/."""

import csv
import functools
import itertools
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from signs_and_steering import console, file_utils, image_io
from signs_and_steering.console import UserError
from signs_and_steering.steering import car, deduplication, driving_log, timeline
from signs_and_steering.steering.driving_log import DrivingRecord, EmptyLogError, FrameIndex
from signs_and_steering.steering.frames import read_validated_bytes
from signs_and_steering.steering.timeline import DEFAULT_ROW_INTERVAL_S, MAX_ROW_INTERVAL_S

# The time in seconds, a frame from each camera, and (steering, throttle, brake, mph).
type RecorderRow = tuple[float, Sequence[np.ndarray], Sequence[float]]

LOG_NAME = "driving_log.csv"
LOG_NAME_PATTERN = re.compile(r".*driving.?log.*\.csv", re.IGNORECASE)  # Also "Copy of driving_log2.csv".
STANDSTILL_MPH = 0.5
MIN_TOP_SPEED_MPH = 1  # A speed column below this is a placeholder, or is normalized.


@dataclass(frozen=True)
class Recording:
    """Rows of forward driving, in time order. The first axis of every array is the row."""

    frame_paths: np.ndarray  # Shape (n, 3), ordered as car.CAMERAS. None where a side camera has no frame.
    steering: np.ndarray
    speed_mph: np.ndarray
    time_s: np.ndarray
    deleted_s: np.ndarray  # The duration of straight driving whose rows were deleted, just before the next row.
    segment_ids: np.ndarray  # A segment is a run of rows without a pause.
    off_center_m: np.ndarray  # The driver's offset from the line to be learned, from --off-centre.
    checksums: np.ndarray  # The CRC-32 of each center frame's file.

    def __len__(self) -> int:
        return len(self.steering)

    def __getitem__(self, rows: np.ndarray | slice) -> Recording:
        return Recording(*(getattr(self, field.name)[rows] for field in fields(self)))

    def split_segments(self) -> list[Recording]:
        boundaries = [0, *np.flatnonzero(np.diff(self.segment_ids)) + 1, len(self)]
        return [self[start:stop] for start, stop in itertools.pairwise(boundaries)]

    def restore_deleted_rows(self) -> tuple[Recording, np.ndarray]:
        """Fill `deleted_s` with rows of zero steering, for the path. Also return the original rows' indices."""
        deleted_s = np.append(self.deleted_s[:-1], 0)
        counts = 1 + np.ceil(deleted_s / DEFAULT_ROW_INTERVAL_S).astype(int)
        source_rows, original_rows = np.repeat(np.arange(len(self)), counts), np.cumsum(counts) - counts
        restored = self[source_rows]
        for row in np.flatnonzero(deleted_s):
            inserted, end_s = np.s_[original_rows[row] + 1 : original_rows[row + 1]], self.time_s[row + 1]
            restored.time_s[inserted] = np.linspace(end_s - deleted_s[row], end_s, counts[row] - 1, endpoint=False)
            restored.speed_mph[inserted] = self.speed_mph[row : row + 2].mean()
            restored.steering[inserted] = 0
        is_pause = (np.diff(self.segment_ids) != 0) & (deleted_s[:-1] == 0)
        segment_ids = np.append(0, np.cumsum(is_pause))[source_rows]
        return replace(restored, deleted_s=np.zeros(len(restored)), segment_ids=segment_ids), original_rows

    def check_speed(self) -> None:
        """Raise UserError if the speeds cannot give the path that was driven."""
        if self.speed_mph.max() <= MIN_TOP_SPEED_MPH:
            raise UserError(
                f"the speed column's maximum is {self.speed_mph.max():g}, but the driver's path is computed from real "
                "speeds in mph. Use the log as recorded, or train with --recipe original, which ignores speed"
            )

    @functools.cached_property
    def step_durations_s(self) -> np.ndarray:
        """The time from each row to the next, or 0 at the end of a segment."""
        return np.append(np.diff(self.time_s) * (np.diff(self.segment_ids) == 0), 0)

    @functools.cached_property
    def step_lengths_m(self) -> np.ndarray:
        return self.step_durations_s * self.speed_mph * car.MS_PER_MPH

    @functools.cached_property
    def curvatures_per_m(self) -> tuple[np.ndarray, np.ndarray]:
        """The curvature of the driver's path at each row, and its mean over the step to the next row."""
        if self.deleted_s[:-1].any():
            restored, rows = self.restore_deleted_rows()
            initial, mean = restored.curvatures_per_m
            steps_m = restored.step_lengths_m + 1e-9
            return initial[rows], np.add.reduceat(mean * steps_m, rows) / np.add.reduceat(steps_m, rows)
        initial, mean = np.zeros((2, len(self)))
        is_segment_start = np.diff(self.segment_ids, prepend=-1) != 0
        for row, speed_ms in enumerate(self.speed_mph * car.MS_PER_MPH):
            steering = self.steering[row]
            if is_segment_start[row]:  # Assume a steady state.
                curvature, _ = car.advance_curvature(0, steering, speed_ms, duration_s=10)
            initial[row] = curvature
            curvature, mean[row] = car.advance_curvature(curvature, steering, speed_ms, self.step_durations_s[row])
        return initial, mean


def walk_logs(directory: Path) -> Iterator[Path]:
    return (path for path in file_utils.walk_files(directory) if LOG_NAME_PATTERN.fullmatch(path.name))


def walk_zipped_recordings(path: Path) -> Iterator[Path]:
    """Yield the zip archives at or under `path` that contain a driving log."""
    for archive_path in file_utils.walk_files(path) if path.is_dir() else [path]:
        if archive_path.suffix.lower() == ".zip":
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(archive_path) as archive:
                if any(map(LOG_NAME_PATTERN.fullmatch, archive.namelist())):
                    yield archive_path


def find_logs(path: Path) -> list[Path]:
    """Return the logs that a RECORDING argument denotes, or raise UserError if there are none."""
    if not path.exists():
        raise UserError(f"there is no recording at {path}")
    if path.is_file() and path.suffix.lower() != ".zip":
        return [path]
    if log_paths := list(walk_logs(path)):
        return log_paths
    if archive_path := next(walk_zipped_recordings(path), None):
        raise UserError(f"the recording is inside {archive_path}; unzip it first")
    raise UserError(f"{path} is not a recording: there is no {LOG_NAME} under it. {driving_log.SUPPORTED_FORMAT}")


def read_recording(
    paths: Iterable[str | Path], off_center_m: Sequence[float] | None = None, validate_sides: bool = True
) -> Recording:
    """Read and deduplicate all logs at or under `paths`. `off_center_m` has one value per path."""
    log_offsets_m = _assign_log_offsets([Path(path) for path in paths], off_center_m)
    directory_logs = defaultdict(list)
    for log_path in log_offsets_m:
        directory_logs[log_path.parent.resolve()].append(log_path)
    records: dict[Path, list[DrivingRecord]] = {}
    for directory in sorted(directory_logs, key=lambda directory: -len(directory.parts)):
        # A nested recording's frames belong to its own log, and not to a copy of that log in a parent directory.
        nested = [
            other for other in records if records[other] and other.name.lower() != "img" and directory in other.parents
        ]
        log_paths = directory_logs[directory]
        frame_index = driving_log.index_frames(log_paths[0].parent, nested)
        records[directory] = _read_directory(log_paths, frame_index, validate_sides, skip_empty=len(log_offsets_m) > 1)
    records = deduplication.deduplicate_directories(records)
    recordings = [_assemble_recording(records[key], log_offsets_m) for key in directory_logs if records.get(key)]
    if not recordings:
        raise UserError(f"none of these logs can be used: {console.format_truncated_list(list(log_offsets_m))}")
    for previous, recording in itertools.pairwise(recordings):
        recording.segment_ids[:] += previous.segment_ids[-1] + 1
    return Recording(
        *(np.concatenate([getattr(each, field.name) for each in recordings]) for field in fields(Recording))
    )


def write_recording(directory: Path, rows: Iterable[RecorderRow]) -> list[str]:
    """Append `rows` to the recording in `directory`, as the simulator does. Return the center frames' names."""
    image_directory, start_time, center_names = directory.absolute() / "IMG", datetime.now(), []
    image_directory.mkdir(parents=True, exist_ok=True)
    with (directory / LOG_NAME).open("a", encoding="utf-8", newline="") as file:
        for time_s, frames, values in rows:
            timestamp = (start_time + timedelta(seconds=time_s)).strftime("%Y_%m_%d_%H_%M_%S_%f")[:-3]
            paths = [image_directory / f"{camera}_{timestamp}.jpg" for camera in car.CAMERAS]
            for path, frame in zip(paths, frames, strict=True):
                path.write_bytes(image_io.encode_jpeg(frame))
            csv.writer(file).writerow([*paths, *(f"{value:.7g}" for value in values)])
            center_names.append(paths[0].name)
    return center_names


def _assign_log_offsets(paths: list[Path], off_center_m: Sequence[float] | None) -> dict[Path, float]:
    """Map each log to its driver's offset. If several `paths` contain a log, the closest one applies."""
    spellings: dict[Path, Path] = {}
    candidates = defaultdict(list)
    for path, offset_m in zip(paths, off_center_m or [0] * len(paths), strict=True):
        for log_path in find_logs(path):
            depth = len(log_path.relative_to(path).parts)
            candidates[spellings.setdefault(log_path.resolve(), log_path)].append((depth, offset_m))
    for log_path, offsets in candidates.items():
        if len({offset_m for depth, offset_m in offsets if depth == min(offsets)[0]}) > 1:
            raise UserError(f"--off-centre gives {log_path} two different values")
    return {log_path: min(offsets)[1] for log_path, offsets in candidates.items()}


def _read_directory(
    log_paths: list[Path], frame_index: FrameIndex, validate_sides: bool, skip_empty: bool
) -> list[DrivingRecord]:
    """Return the deduplicated, validated records of the logs in one directory."""
    records: list[DrivingRecord] = []
    for log_path in sorted(log_paths, key=lambda path: (path.name.lower() != LOG_NAME, len(path.name))):
        try:
            new_records = driving_log.read_records(log_path, frame_index)
        except EmptyLogError as error:
            if not skip_empty:
                raise
            console.log(f"Skipped {error}.")
            continue
        if deduplication.is_backup_log(new_records, records):
            console.log(
                f"Skipped {log_path}: its {len(new_records):,} rows are a backup of {records[0].log_path.name}."
            )
        else:
            records += new_records
    if not records:
        return []
    records = _validate_frames(deduplication.deduplicate_records(records), validate_sides)
    deduplication.reject_flipped_copies(records)
    return records


def _validate_frames(records: list[DrivingRecord], validate_sides: bool) -> list[DrivingRecord]:
    """Drop invalid or copied side frames and the records with an invalid center frame, and set the checksums."""
    valid_records, errors = [], console.ErrorCollector()

    def read_side_frame(path: Path | None) -> bytes | None:
        with errors:
            return read_validated_bytes(path) if path else None
        return None

    for record in console.create_progress_bar("Checking frames", "row", records):
        with errors:
            center = read_validated_bytes(record.center_path)
            record.checksum = zlib.crc32(center)
            if validate_sides:
                sides = [read_side_frame(path) for path in record.side_paths]
                # Some center-only logs fill the side columns with a copy, which has no stereo baseline.
                is_usable = [side and [center, *sides].count(side) == 1 for side in sides]
                record.side_paths = [
                    path if usable else None for path, usable in zip(record.side_paths, is_usable, strict=True)
                ]
            valid_records.append(record)
    if not valid_records:
        raise UserError(f"{records[0].log_path}: no row has a valid center frame: {errors.messages[0]}")
    errors.log_summary(f"invalid frames of {records[0].log_path}")
    return valid_records


def _assemble_recording(records: list[DrivingRecord], log_offsets_m: dict[Path, float]) -> Recording:
    """Sort `records` by time, which undoes any shuffling, and divide them into segments of forward driving."""
    log_path, time_s = records[0].log_path, timeline.estimate_times(records)
    order = np.argsort(time_s, kind="stable")
    records, time_s = [records[index] for index in order], time_s[order]
    is_reversing = timeline.detect_reversing(records, time_s)
    if is_reversing.any():
        console.log(f"{log_path}: dropped {is_reversing.sum():,} rows of reversing.")
    follows_pause = np.diff(time_s, prepend=time_s[0]) > MAX_ROW_INTERVAL_S
    recording = Recording(
        frame_paths=np.array([[record.center_path, *record.side_paths] for record in records], object),
        steering=np.array([record.row.steering for record in records]),
        speed_mph=np.array([record.row.speed_mph for record in records]),
        time_s=time_s,
        deleted_s=timeline.estimate_deleted_durations(records, time_s) * ~np.roll(is_reversing, -1),
        segment_ids=np.cumsum(follows_pause | is_reversing),
        off_center_m=np.array([log_offsets_m[record.log_path] for record in records], float),
        checksums=np.array([record.checksum for record in records]),
    )
    return recording[~is_reversing]
