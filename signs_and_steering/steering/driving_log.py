"""Parse a driving log in any locale or spreadsheet format, and resolve its image paths."""

import csv
import functools
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from signs_and_steering import console, file_utils
from signs_and_steering.console import UserError
from signs_and_steering.steering import car

type FrameIndex = dict[str, list[Path]]  # Lower-case file name to paths.

MAX_LINE_CHARACTERS = 10_000
MAX_INVALID_FRACTION = 0.02  # More invalid rows than this mean that a whole column has another meaning.
VALUE_RANGES = {"steering": (-1, 1), "throttle": (-1, 1), "brake": (-1, 1), "speed": (0, 200)}
HEADER_PATTERNS = ("steer|angle", "throttle|accel|gas", "brake|break|reverse", "speed|mph")
IMAGE_SUFFIX = re.compile(r"\.(?:jpe?g|png)(?![\w.\\/-])", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
TIMESTAMP = re.compile(r"(\d{4})_(\d\d)_(\d\d)_(\d\d)_(\d\d)_(\d\d)_(\d{3})", re.ASCII)
SUPPORTED_FORMAT = "Only the Udacity simulator's recordings are supported, not DonkeyCar tubs or data from real cars"
PADDING_CHARACTERS = " \t\r\n\"'\xa0\ufeff\ufffd\x1a"


class TokenizedLine(NamedTuple):
    line_number: int
    images: list[str]
    values: list[str]  # From the steering column on.
    is_unambiguous: bool  # A decimal separator or another delimiter shows that no comma has split a number.

    def count_numbers(self) -> int:
        """Count the consecutive numeric cells after the images."""
        return next((index for index, value in enumerate(self.values) if not NUMBER.fullmatch(value)), len(self.values))


class LogRow(NamedTuple):
    line_number: int
    images: list[str | None]  # For each of car.CAMERAS, the path as written, with forward slashes.
    steering: float
    throttle: float
    brake: float
    speed_mph: float


@dataclass
class DrivingRecord:
    """A row of a log, with the files of its frames."""

    log_path: Path
    row: LogRow
    center_path: Path
    side_paths: list[Path | None]  # Left and right.
    time_s: float  # From the frame's name. NaN if that has no timestamp.
    checksum: int = 0  # The CRC-32 of the center frame's file, once validated.


class EmptyLogError(UserError):
    """A log has no usable rows. Other logs of the same recording may still be usable."""


def index_frames(directory: Path, excluded_directories: list[Path]) -> FrameIndex:
    """Index the files under `directory`, except those under the resolved `excluded_directories`."""
    index = defaultdict(list)
    is_excluded = functools.cache(lambda parent: any(map(parent.resolve().is_relative_to, excluded_directories)))
    for path in file_utils.walk_files(directory):
        if not (excluded_directories and is_excluded(path.parent)):
            index[path.name.lower()].append(path)
    return index


def read_records(log_path: Path, frame_index: FrameIndex) -> list[DrivingRecord]:
    """Return a record for each row whose center frame is in `frame_index`."""
    records, missing_names = [], []
    for row in parse_log(log_path):
        center_path, *side_paths = paths = [
            _resolve_frame(image, frame_index) if image else None for image in row.images
        ]
        missing = [image for image, path in zip(row.images, paths, strict=True) if image and not path]
        missing_names += [console.sanitize_text(image.rpartition("/")[2]) for image in missing]
        if center_path:
            records.append(DrivingRecord(log_path, row, center_path, side_paths, _parse_timestamp_s(center_path.name)))
    if not records:
        raise EmptyLogError(f"{log_path}: none of its frames, such as {missing_names[0]}, is under {log_path.parent}")
    console.log_skipped(missing_names, f"missing frames of {log_path}")
    return records


def parse_log(log_path: Path) -> list[LogRow]:
    lines, skipped_line_numbers = _tokenize_log(log_path)
    if not lines:
        cause = f"line {skipped_line_numbers[0]} lacks some of" if skipped_line_numbers else "each needs"
        columns = "image names, then steering, throttle, brake and speed"
        raise EmptyLogError(f"{log_path} has no valid rows: {cause} {columns}. {SUPPORTED_FORMAT}")
    _reject_ambiguous_commas(log_path, lines)
    rows, errors = [], console.ErrorCollector()
    for line in lines:
        with errors:
            rows.append(LogRow(line.line_number, _order_by_camera(line.images), *_parse_values(line)))
    if len(errors.messages) > MAX_INVALID_FRACTION * len(lines):
        raise UserError(
            f"{log_path}, {errors.messages[0]}. {len(errors.messages):,} of {len(lines):,} rows are invalid"
        )
    errors.log_summary(f"rows of {log_path} with invalid values")
    console.log_skipped([f"line {number}" for number in skipped_line_numbers], f"incomplete lines of {log_path}")
    return rows


def _tokenize_log(log_path: Path) -> tuple[list[TokenizedLine], list[int]]:
    """Return the data lines, and the numbers of all other lines except for headers and blank lines."""
    lines, skipped_line_numbers, header = [], [], ""
    for line_number, text in enumerate(file_utils.read_lines(log_path), 1):
        if len(text) > MAX_LINE_CHARACTERS:
            raise UserError(f"{log_path}, line {line_number} is over the limit of {MAX_LINE_CHARACTERS:,} characters")
        if not IMAGE_SUFFIX.search(text) and re.search(HEADER_PATTERNS[0], text, re.IGNORECASE):
            header = text
        elif line := _tokenize_line(line_number, text.replace("\N{MINUS SIGN}", "-"), header):
            lines.append(line)
        elif text.strip(PADDING_CHARACTERS + ",;"):
            skipped_line_numbers.append(line_number)
    return lines, skipped_line_numbers


def _tokenize_line(line_number: int, text: str, header: str) -> TokenizedLine | None:
    """Return None if the line is truncated or is not a data row."""
    image_ends = [match.end() for match in IMAGE_SUFFIX.finditer(text)]
    if len(image_ends) not in (1, 3):
        return None
    delimiter = _detect_delimiter(text, image_ends)
    cells = _split_cells(text[: image_ends[-1]] + _replace_decimal_commas(text[image_ends[-1] :], delimiter), delimiter)
    image_columns = [column for column, cell in enumerate(cells) if IMAGE_SUFFIX.search(cell)]
    if len(image_columns) != len(image_ends):
        return None
    values = _select_values(cells, image_columns, _split_cells(header, delimiter))
    if len(values) < len(VALUE_RANGES) or not values[len(VALUE_RANGES) - 1].strip("-"):
        return None
    has_decimals = any(re.search("[.,]", value) for value in values if NUMBER.fullmatch(value))
    images = [cells[column] for column in image_columns]
    return TokenizedLine(line_number, images, values, has_decimals or delimiter != ",")


def _detect_delimiter(text: str, image_ends: list[int]) -> str:
    """Return the character after an image name. Elsewhere, any candidate can be part of a path or a number."""
    after_last = text[image_ends[-1] :].lstrip("\"' ")[:1]
    after_first = text[image_ends[0] : image_ends[-1]][:2]
    return next((delimiter for delimiter in ";\t|," if delimiter in after_last + after_first), " ")


def _replace_decimal_commas(numbers: str, delimiter: str) -> str:
    """If every delimiting comma is followed by a space, convert the other commas to decimal points."""
    if delimiter == "," and "." not in numbers and numbers.count(", ") >= len(VALUE_RANGES):
        return re.sub(r"(?<=\d),(?=\d)", ".", numbers)
    return numbers


def _split_cells(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip(PADDING_CHARACTERS) for cell in cells]


def _select_values(cells: list[str], image_columns: list[int], headers: list[str]) -> list[str]:
    """Select the four numeric cells by `headers` if those match the row, or else all cells after the images."""
    is_center_only = len(image_columns) == 1
    header_matches = len(headers) == len(cells) if is_center_only else len(headers) >= len(cells)
    if header_matches and (columns := _find_value_columns(tuple(headers))):
        return [cells[column] for column in columns if column < len(cells)]
    values = cells[image_columns[-1] + 1 :]
    return values[2:] if is_center_only and values[:2] == ["", ""] else values


@functools.lru_cache
def _find_value_columns(headers: tuple[str, ...]) -> list[int]:
    """Return the column of each of the four numbers, or an empty list unless `headers` names them all."""
    matches = [
        [column for column, header in enumerate(headers) if re.search(pattern, header.lower())]
        for pattern in HEADER_PATTERNS
    ]
    return [columns[0] for columns in matches] if all(matches) else []


def _reject_ambiguous_commas(log_path: Path, lines: list[TokenizedLine]) -> None:
    """Raise UserError if a decimal comma looks like an extra column. A real one is in most unambiguous lines too."""
    line_counts = Counter(line.count_numbers() for line in lines if line.is_unambiguous)
    for line in lines:
        number_count = line.count_numbers()
        if number_count > len(VALUE_RANGES) and line_counts[number_count] < max(1, line_counts.total() / 2):
            raise UserError(
                f"{log_path}, line {line.line_number}: found {number_count} numbers, expected 4, so decimal commas "
                "seem to be mixed with comma delimiters. Record again with the system's decimal separator set to a "
                "point, or use semicolons as delimiters"
            )


def _parse_values(line: TokenizedLine) -> list[float]:
    """Parse and validate steering, throttle, brake and speed."""
    numbers = []
    for (name, (minimum, maximum)), value in zip(VALUE_RANGES.items(), line.values, strict=False):
        if not NUMBER.fullmatch(value):
            raise UserError(f"line {line.line_number}: the {name} is {value[:20]!r}, which is not a number")
        numbers.append(float(value.replace(",", ".")))
        if not minimum <= numbers[-1] <= maximum:
            advice = " (if it is in degrees, divide the column by 25)" if name == "steering" else ""
            raise UserError(
                f"line {line.line_number}: the {name} is {value[:20]}, outside {minimum} to {maximum}{advice}"
            )
    return numbers


def _order_by_camera(images: list[str]) -> list[str | None]:
    """Order `images` as car.CAMERAS: by their names if those identify the cameras, or else by column."""
    paths = [image.replace("\\", "/") for image in images]
    by_name = {path.rpartition("/")[2].lower(): path for path in paths}
    ordered = [next((path for name, path in by_name.items() if camera in name), None) for camera in car.CAMERAS]
    return ordered if len(set(ordered) - {None}) == len(car.CAMERAS) else [*paths, None, None][: len(car.CAMERAS)]


def _resolve_frame(logged_path: str, frame_index: FrameIndex) -> Path | None:
    """Find a frame by name. Prefer the longest matching path suffix, then an IMG directory, then the shallowest."""
    *logged_parents, name = logged_path.lower().split("/")
    candidates = frame_index.get(name, [])
    if len(candidates) < 2:
        return candidates[0] if candidates else None

    def rank_candidate(path: Path) -> tuple[int, bool, int]:
        pairs = zip(reversed(logged_parents), reversed(path.parent.parts), strict=False)
        matching_depth = [*(logged == actual.lower() for logged, actual in pairs), False].index(False)
        return matching_depth, path.parent.name.lower() == "img", -len(path.parts)

    best, second = sorted(candidates, key=rank_candidate, reverse=True)[:2]
    if rank_candidate(best) == rank_candidate(second) and best.read_bytes() != second.read_bytes():
        raise UserError(f"the log's {logged_path} could be {best} or {second}, which differ. Move one directory away")
    return best


def _parse_timestamp_s(name: str) -> float:
    """Return the seconds since 2000 in a frame's file name, or NaN."""
    try:
        year, month, day, hour, minute, second, millisecond = map(int, TIMESTAMP.findall(name)[0])
        elapsed = datetime(year, month, day, hour, minute, second) - datetime(2000, 1, 1)
    except IndexError, ValueError:
        return math.nan
    return elapsed.total_seconds() + millisecond / 1000
