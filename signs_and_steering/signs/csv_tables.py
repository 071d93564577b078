"""Parse the CSV files of a sign dataset: the label of each image, or the name of each class."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from signs_and_steering import console, file_utils, image_io
from signs_and_steering.console import UserError
from signs_and_steering.signs.layout import normalize_class_key, parse_split

# Patterns for the header of each column, in order of priority. Headers have no spaces, punctuation or capitals.
FILE_HEADERS = (
    r"(image|img|file|picture|photo)?(file)?(paths?|filenames?|files?)",
    r"(image|img|picture|photo)(s|name)?",
    r"(image|img|file|picture|photo)id",
    r"name",
    r"id",
)
CLASS_NUMBER_HEADER = r"(class|label|category|sign)(id|index|idx|number|no)"
CLASS_NAME_HEADER = r"(class|label|category|sign)name"
CLASS_HEADERS = (CLASS_NUMBER_HEADER, r"class(es)?", r"labels?", CLASS_NAME_HEADER, r"category|target|sign(type)?")
SPLIT_HEADERS = (r"split|set|subset|usage|partition",)
BOX_HEADERS = (r"xmin|bbox.*",)
# In a table of class names, which has no file column.
KEY_HEADERS = (CLASS_NUMBER_HEADER, r"id|index", r"class", r"label")
NAME_HEADERS = (CLASS_NAME_HEADER, r"name", r"label|class|category|sign|description|meaning")
KNOWN_HEADER = re.compile("|".join(FILE_HEADERS + CLASS_HEADERS + KEY_HEADERS + NAME_HEADERS))
ROBOFLOW_TABLE = "_classes.csv"  # Always one-hot, even if a class is called "label".
MAX_LINE_CHARACTERS = 10_000


class LabelRow(NamedTuple):
    location: str  # The table and line, for messages.
    file_name: str
    class_key: str
    split: str  # Empty unless the table has a split column.


@dataclass(frozen=True)
class Table:
    path: Path
    titles: list[str]  # The header as it is written.
    rows: dict[int, list[str]]  # By line number. A row has at least one cell for each title.

    def find_columns(self, patterns: tuple[str, ...]) -> list[int]:
        """Return the indices of the columns that match `patterns` and are not empty, in order of priority."""
        headers = [_normalize_header(title) for title in self.titles]
        indices = [i for pattern in patterns for i, header in enumerate(headers) if re.fullmatch(pattern, header)]
        return [index for index in indices if any(self.get_cells(index))]

    def get_cells(self, column: int) -> list[str]:
        return [cells[column] for cells in self.rows.values()]

    def check_row(self, line_number: int, text: str) -> str:
        """Return the row's location. Raise UserError if it has extra cells, or if `text` from it is misdecoded."""
        location = f"{console.sanitize_text(self.path)}, line {line_number}"
        if any(extra_cells := self.rows[line_number][len(self.titles) :]):
            raise UserError(f"{location}: more columns than the header's {len(self.titles)}: {extra_cells[0][:80]!r}")
        if "\ufffd" in text:
            raise UserError(f"{location}: the text is not valid UTF-8. Save the table as CSV UTF-8")
        return location


def read_table(path: Path) -> Table:
    """Read the rows under the first recognized header. A table that has none has no rows."""
    delimiter, titles, rows = ",", list[str](), {}
    for line_number, line in enumerate(file_utils.read_lines(path), 1):
        line = line[:MAX_LINE_CHARACTERS]
        if not titles:
            delimiter = max(",;\t|", key=line.count)
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        if not titles and len(cells) == 2 and has_image_suffix(cells[0]) != has_image_suffix(cells[1]):
            titles = ["file", "label"] if has_image_suffix(cells[0]) else ["label", "file"]
            titles = titles if line_number == 1 else []  # Under an unknown header, the columns could be anything.
        if not titles and _is_header(cells):
            titles = cells
        elif titles and any(cells) and cells != titles:
            rows[line_number] = cells + [""] * (len(titles) - len(cells))
    return Table(path, titles, rows)


def has_image_suffix(file_name: str) -> bool:
    return f".{file_name.rpartition('.')[2]}".lower() in image_io.IMAGE_SUFFIXES and "." in file_name


def parse_labels(table: Table, file_column: int) -> list[LabelRow]:
    """Return the class of each file, from a class column or from one-hot columns. It is empty if there are neither."""
    class_columns = [] if table.path.name == ROBOFLOW_TABLE else table.find_columns(CLASS_HEADERS)
    if not class_columns:
        return _parse_one_hot_labels(table, file_column)
    if len(rivals := table.find_columns(("class", "label"))) == 2 and not _are_equivalent(table, *rivals):
        raise UserError(f"{table.path}: the columns class and label group the images differently. Remove one of them")
    split_columns, labels = table.find_columns(SPLIT_HEADERS), []
    for line_number, cells in table.rows.items():
        file_name, label = cells[file_column], cells[class_columns[0]]
        location = table.check_row(line_number, label)
        if not label and has_image_suffix(file_name):
            raise UserError(f"{location}: expected a {table.titles[class_columns[0]]} for {file_name}")
        if label and file_name:
            split = parse_split(tuple(cells[column] for column in split_columns))
            labels.append(LabelRow(location, file_name, normalize_class_key(label), split))
    return labels


def parse_label_names(table: Table, file_column: int) -> dict[str, str]:
    """Map each class key to its name, if a table of labels has a column for each."""
    for key_column in table.find_columns(CLASS_HEADERS)[:1]:
        for name_column in table.find_columns(NAME_HEADERS):
            if name_column not in (file_column, key_column) and _are_equivalent(table, key_column, name_column):
                names = _read_names(table, key_column, name_column)
                if all(map(str.isdecimal, names)) and not any(map(str.isdecimal, names.values())):
                    return names
    return {}


def parse_class_names(table: Table) -> dict[str, str]:
    """Map each class key to its name. The result is empty if the table lacks those columns."""
    for key_column in table.find_columns(KEY_HEADERS):
        for name_column in table.find_columns(NAME_HEADERS):
            if name_column != key_column:
                return _read_names(table, key_column, name_column)
    return {}


def _read_names(table: Table, key_column: int, name_column: int) -> dict[str, str]:
    names: dict[str, str] = {}
    for line_number, cells in table.rows.items():
        class_key, name = normalize_class_key(cells[key_column]), console.sanitize_text(cells[name_column])
        location = table.check_row(line_number, name)
        if class_key and name and names.setdefault(class_key, name) != name:
            raise UserError(f"{location}: class {class_key} is listed again with another name")
    return names


def _parse_one_hot_labels(table: Table, file_column: int) -> list[LabelRow]:
    """Parse a table with a column of 0 and 1 for each class, as in Roboflow's _classes.csv."""
    columns = [index for index, title in enumerate(table.titles) if title and index != file_column]
    if is_roboflow := table.path.name == ROBOFLOW_TABLE:  # A column of notes is not a class.
        columns = [index for index in columns if {"0", "1"} & set(map(normalize_class_key, table.get_cells(index)))]
    values = {
        line_number: [normalize_class_key(cells[column]) for column in columns]
        for line_number, cells in table.rows.items()
        if cells[file_column] and any(cells[column] for column in columns)
    }
    one_hot_count = sum(sorted(row) == ["0"] * (len(row) - 1) + ["1"] for row in values.values())
    if not is_roboflow and (len(columns) < 2 or 2 * one_hot_count <= len(values)):
        return []
    labels = []
    for line_number, row in values.items():
        names = [table.titles[column] for column, value in zip(columns, row, strict=True) if value == "1"]
        location, file_name = table.check_row(line_number, "".join(names)), table.rows[line_number][file_column]
        if len(names) > 1:
            raise UserError(f"{location}: {file_name} has {len(names)} classes ({', '.join(names)}), expected one")
        if invalid_values := set(row) - {"0", "1", ""}:
            raise UserError(f"{location}: expected 0 or 1 for each class, but found {min(invalid_values)[:80]!r}")
        if names and names != ["Unlabeled"]:  # Roboflow's column for images that have no class.
            labels.append(LabelRow(location, file_name, normalize_class_key(names[0]), ""))
    return labels


def _are_equivalent(table: Table, column: int, other_column: int) -> bool:
    """Return whether the values of two columns correspond one to one."""
    cells, other_cells = table.get_cells(column), table.get_cells(other_column)
    return len(set(cells)) == len(set(other_cells)) == len(set(zip(cells, other_cells, strict=True)))


def _is_header(cells: list[str]) -> bool:
    """A header has two known columns, or a file column beside others, which may be one-hot classes."""
    headers = [_normalize_header(cell) for cell in cells if cell]
    has_file_column = any(re.fullmatch("|".join(FILE_HEADERS[:3]), header) for header in headers)
    known_count = sum(bool(KNOWN_HEADER.fullmatch(header)) for header in headers)
    return known_count >= 2 or (has_file_column and len(headers) > 2) or headers[:1] == ["filename"]


def _normalize_header(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())
