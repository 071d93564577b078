"""Match the rows of a dataset's CSV files to its images."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from signs_and_steering import console
from signs_and_steering.console import UserError
from signs_and_steering.signs import csv_tables
from signs_and_steering.signs.csv_tables import LabelRow, Table
from signs_and_steering.signs.layout import ImageEntry, Parts, normalize_class_key, parse_split

# GT-00014.csv only repeats its class directory. The others hold placeholders or a model's outputs, and no labels.
IGNORED_TABLE = re.compile(r"^gt-\d{5}\.|^meta\.|submission|predict|result")
NAME_TABLE = re.compile(r"label|class|name|categor")
SPLIT_PRIORITY = ("", "train", "validation", "test")  # An image that is listed for two splits is in the later one.

type StemIndex = dict[str, list[Path]]


def read_tables(paths: list[Path]) -> list[Table]:
    table_paths = [path for path in paths if path.suffix.lower() in (".csv", ".tsv")]
    return [csv_tables.read_table(path) for path in table_paths if not IGNORED_TABLE.search(path.name.lower())]


def apply_tables(
    tables: list[Table], images: list[Path], locations: dict[Path, Parts]
) -> tuple[dict[Path, ImageEntry], dict[str, str]]:
    """Return an entry for each of `images` that `tables` label, and the name of each class key that they name."""
    entries: dict[Path, ImageEntry] = {}
    names: dict[str, str] = {}
    for table in tables:
        file_columns = table.find_columns(csv_tables.FILE_HEADERS)
        index = _index_by_stem(_select_candidates(table, images, locations)) if file_columns else {}
        file_column = _find_file_column(table, file_columns, index)
        if file_column is not None and (rows := csv_tables.parse_labels(table, file_column)):
            _add_entries(entries, table, rows, index)
            names = csv_tables.parse_label_names(table, file_column) | names
        elif NAME_TABLE.search(table.path.name.lower()):
            if not (table_names := csv_tables.parse_class_names(table)):
                console.log(f"{table.path} is not used: expected the columns file and label, or ClassId and Name.")
            names = table_names | names
    return entries, names


def _select_candidates(table: Table, images: list[Path], locations: dict[Path, Parts]) -> list[Path]:
    """Narrow `images` to those under the table's directory, and then to those of its split, where there are any."""
    directories = {parent for parent in locations if parent.is_relative_to(table.path.parent)} or set(locations)
    if split := parse_split((table.path.stem,)):
        directories = {parent for parent in directories if parse_split(locations[parent]) == split} or directories
    return [path for path in images if path.parent in directories]


def _index_by_stem(images: Iterable[Path]) -> StemIndex:
    index = defaultdict(list)
    for path in images:
        index[_normalize_stem(path.name)].append(path)
    return index


def _normalize_stem(file_name: str) -> str:
    """Drop the directories, suffix, case and leading zeros, since images are often moved or converted."""
    name = re.split(r"[\\/]", file_name)[-1]
    return normalize_class_key(name.rpartition(".")[0] if csv_tables.has_image_suffix(name) else name).casefold()


def _find_file_column(table: Table, columns: list[int], index: StemIndex) -> int | None:
    """Return the first of `columns` whose cells mostly have an image suffix, or else mostly match an image's stem."""
    for is_file in (csv_tables.has_image_suffix, lambda cell: _normalize_stem(cell) in index):
        for column in columns:
            if 2 * sum(map(is_file, table.get_cells(column))) >= len(table.rows):
                return column
    return None


def _add_entries(entries: dict[Path, ImageEntry], table: Table, rows: list[LabelRow], index: StemIndex) -> None:
    table_split = parse_split((table.path.stem,))
    missing_names = []
    for row in rows:
        if not (candidates := index.get(_normalize_stem(row.file_name))):
            missing_names.append(row.file_name)
            continue
        path = _select_image(row, candidates)
        entry = ImageEntry(path, row.split or table_split, row.class_key, path.name)
        previous = entries.get(path, entry)
        if previous.class_key != entry.class_key:
            raise UserError(f"{row.location}: {path.name} is listed again with another class")
        entries[path] = max(previous, entry, key=lambda each: SPLIT_PRIORITY.index(each.split))
    console.log_skipped(missing_names, f"images that {table.path.name} lists, but that are missing")


def _select_image(row: LabelRow, candidates: list[Path]) -> Path:
    """Return the one of `candidates`, which share a stem, that best fits the row's directories, split and class."""
    if len(candidates) == 1:
        return candidates[0]
    *directories, name = re.split(r"[\\/]", row.file_name.casefold())

    def compute_rank(path: Path) -> tuple:
        return (
            [a == b.casefold() for a, b in zip(directories[::-1], path.parent.parts[::-1], strict=False)],
            bool(row.split) and parse_split(path.parent.parts) == row.split,
            -len(path.parts),
            normalize_class_key(path.parent.name).casefold() == row.class_key.casefold(),
            name in (path.name.casefold(), path.stem.casefold()),
        )

    best, second, *_ = sorted(candidates, key=compute_rank, reverse=True)
    if compute_rank(best) == compute_rank(second):
        raise UserError(f"{row.location}: {row.file_name} could be {best} or {second}. Give its path in the table")
    return best
