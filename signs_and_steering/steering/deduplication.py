"""Remove the copies that people add to recordings, so that each recorded instant appears once.

Duplicates corrupt the labels, which integrate steering along the path, and leak from training into validation.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from signs_and_steering import console
from signs_and_steering.console import UserError
from signs_and_steering.steering.driving_log import MAX_INVALID_FRACTION, TIMESTAMP, DrivingRecord
from signs_and_steering.steering.frames import read_frame

type Series = tuple[Path, str]  # A directory, and a frame name without its numbers.

SIDE_CAMERA_NAME = re.compile(r"(?:^|[_-](?=\w+_\d{4}_))(left|right)[_\d-]", re.IGNORECASE)
FLIPPED_NAME = re.compile("flip|mirror", re.IGNORECASE)
MAX_FLIP_CHECKS = 20


def is_backup_log(records: list[DrivingRecord], primary_records: list[DrivingRecord]) -> bool:
    """Return whether `records` repeat most of the primary log. Their other rows were then deleted on purpose."""
    primary_keys = set(map(_get_instant_key, primary_records))
    return bool(primary_keys) and len(primary_keys & set(map(_get_instant_key, records))) >= 0.9 * len(primary_keys)


def deduplicate_records(records: list[DrivingRecord]) -> list[DrivingRecord]:
    """Keep only the rows that the recorder wrote, among the `records` of one directory."""
    kept = _drop_repeated_rows(_drop_augmented_series(_merge_side_camera_rows(records)))
    if len(kept) < len(records):
        console.log(
            f"{records[0].log_path}: dropped {len(records) - len(kept):,} duplicate rows: side cameras as rows, "
            "flipped or augmented copies, or oversampling. Training does all of these itself."
        )
    return kept


def deduplicate_directories(records: dict[Path, list[DrivingRecord]]) -> dict[Path, list[DrivingRecord]]:
    """Drop each directory's records that also appear in a directory that is more likely to be the original."""
    known_fingerprints: set[Hashable] = set()
    kept = {}
    for directory in sorted(filter(records.get, records), key=lambda key: _rank_series(_get_series(records[key][0]))):
        candidates = records[directory]
        kept[directory] = [record for record in candidates if known_fingerprints.isdisjoint(_get_fingerprints(record))]
        known_fingerprints.update(*map(_get_fingerprints, kept[directory]))
        if duplicate_count := len(candidates) - len(kept[directory]):
            console.log(f"{candidates[0].log_path}: dropped {duplicate_count:,} rows that are also in another log.")
    return kept


def reject_flipped_copies(records: list[DrivingRecord]) -> None:
    """Raise UserError on flipped copies with neutral names, which have opposite steering at the same speed."""
    by_values = {(record.row.steering, record.row.speed_mph): record for record in records}
    pairs = [
        (record, by_values[-steering, speed_mph])
        for (steering, speed_mph), record in by_values.items()
        if steering > 0 and (-steering, speed_mph) in by_values
    ]
    for record, other in pairs[:: len(pairs) // MAX_FLIP_CHECKS + 1]:
        frame, other_frame = (read_frame(each.center_path).astype(int) for each in (record, other))
        if np.abs(frame - other_frame[:, ::-1]).mean() < np.abs(frame - other_frame).mean() / 3:
            raise UserError(
                f"{record.log_path}: lines {record.row.line_number} and {other.row.line_number} are flipped copies, "
                "and the original cannot be identified. Use the log as recorded: training flips frames itself"
            )


def _merge_side_camera_rows(records: list[DrivingRecord]) -> list[DrivingRecord]:
    """Move side frames that have rows of their own, with corrected steering, back to their center rows."""
    center_records, side_paths = [], {}
    for record in records:
        name = record.center_path.name.lower()
        if not any(record.row.images[1:]) and SIDE_CAMERA_NAME.search(name):
            side_paths[name] = record.center_path
        else:
            center_records.append(record)
    if not center_records:
        raise UserError(f"{records[0].log_path}: its rows have only side cameras, and training needs the center camera")
    for record in center_records:
        name = record.center_path.name.lower()
        if side_paths and not any(record.side_paths):
            record.side_paths = [side_paths.get(name.replace("center", side)) for side in ("left", "right")]
    return center_records


def _drop_augmented_series(records: list[DrivingRecord]) -> list[DrivingRecord]:
    """Drop each series that repeats a more likely original, including any rows whose original was deleted."""
    series_keys = defaultdict(set)
    for record in records:
        series_keys[_get_series(record)].add(_get_instant_key(record))
    known_keys: set[Hashable] = set()
    original_series = set()
    for series in sorted(series_keys, key=_rank_series):
        if len(series_keys[series] & known_keys) < len(series_keys[series]) / 10:
            original_series.add(series)
            known_keys |= series_keys[series]
    return [record for record in records if _get_series(record) in original_series]


def _drop_repeated_rows(records: list[DrivingRecord]) -> list[DrivingRecord]:
    first_records: dict[Hashable, DrivingRecord] = {}
    conflicts = []
    for record in records:
        first = first_records.setdefault(_get_instant_key(record), record)
        if first.log_path == record.log_path and first.row.steering != record.row.steering:
            conflicts.append(f"{record.log_path}: lines {first.row.line_number} and {record.row.line_number}")
    if len(conflicts) > MAX_INVALID_FRACTION * len(records):
        raise UserError(
            f"{conflicts[0]} repeat one frame with different steering, as augmented copies do, and the original "
            "cannot be identified. Use the log as recorded: training flips and shifts frames itself"
        )
    return list(first_records.values())


def _get_instant_key(record: DrivingRecord) -> Hashable:
    """Return what all copies of a record share: its time, or else its speed and the numbers in its frame's name."""
    if not math.isnan(record.time_s):
        return record.time_s
    path = record.center_path
    return path.parent, record.row.speed_mph, *(re.findall(r"\d+", path.stem) or [path])


def _get_fingerprints(record: DrivingRecord) -> list[Hashable]:
    """Return keys that identify a copy. Time alone does not, since two recordings can be simultaneous."""
    row = record.row
    if math.isnan(record.time_s):
        return [(record.checksum, row.steering, row.speed_mph)]
    # A measured speed has enough digits to be unique, but the built-in expert's is a constant integer.
    values = (row.speed_mph, abs(row.steering)) if row.speed_mph.is_integer() else row.speed_mph
    return [(record.time_s, record.checksum), (record.time_s, values)]


def _get_series(record: DrivingRecord) -> Series:
    """Group frames by naming pattern, since a script saves all its copies with one prefix or in one directory."""
    return record.center_path.parent, re.sub(r"\d+", "0", TIMESTAMP.sub("", record.center_path.stem.lower()))


def _rank_series(series: Series) -> tuple[bool, bool]:
    """Return a sort key that is lowest for the most likely original."""
    directory, stem = series
    return stem != "center_", bool(FLIPPED_NAME.search("/".join([*directory.parts[-2:], stem])))
