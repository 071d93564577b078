"""Index the labeled sign images under a directory, from class directories, CSV files or Udacity's pickles."""

import filecmp
import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from signs_and_steering import console, file_utils, image_io
from signs_and_steering.console import UserError
from signs_and_steering.signs import csv_tables, gtsrb, layout, table_labels, udacity_pickles
from signs_and_steering.signs.csv_tables import Table
from signs_and_steering.signs.dataset import Dataset, Example
from signs_and_steering.signs.layout import ImageEntry, Parts

# Two or three short numbers, as in 00003_00029 or sign3-frame29. All but the last identify the track.
TRACK_AND_FRAME = re.compile(r"((?:\D+\d{1,5}|\d{1,5})(?:\D+\d{1,5})?)\D+\d{1,5}\D*")
# The content of a per-image file of bounding boxes, by suffix: YOLO, Pascal VOC and LabelMe.
BOX_PATTERNS = {".txt": rb"\A\W*\d+( +[-\d.e]+){4}", ".xml": rb"<bndbox", ".json": rb'"shapes"'}
COCO_IMAGE_STEM = re.compile(r'"file_name"\s*:\s*"(?:[^"]*[/\\])?([^"/\\]*)\.\w+"')


def read_dataset(root: Path) -> Dataset:
    if not root.is_dir():
        advice = "unzip it first" if root.suffix.lower() == ".zip" else "pass the one that contains the images"
        raise UserError(f"{root} is not a directory; {advice}")
    paths = list(file_utils.walk_files(root))
    pickle_paths = {path.name.lower(): path for path in paths if path.suffix.lower() == ".p"}
    if {"train.p", "test.p"} <= pickle_paths.keys():
        data = udacity_pickles.read_dataset(pickle_paths)
    else:
        data = _read_image_files(root, paths)
    if data.classes == gtsrb.CLASSES and not data.is_full_benchmark:
        console.log(
            f"Read as GTSRB, with {len(data.train) + len(data.validation):,} training and {len(data.test):,} test "
            "images. The benchmark has 39,209 and 12,630, so scores are not comparable with published ones."
        )
    return data


def _read_image_files(root: Path, paths: list[Path]) -> Dataset:
    images, tables = _list_images(paths), table_labels.read_tables(paths)
    if box_path := _find_box_annotations(paths, images, tables):
        raise UserError(
            f"{root} is a detection dataset, with bounding boxes in {box_path.relative_to(root)}, but the classifier "
            f"needs one class per image. Use: {console.format_command('sign_finder.py', '--train', '--data', root)}"
        )
    locations = layout.locate_directories(root, images)
    listed, names = table_labels.apply_tables(tables, images, locations)
    if not (entries := _label_images(root, images, locations, listed)):
        raise UserError(
            f"{root} has {len(images):,} images, but no labels: expected a directory of images for each class, "
            "a CSV file with file and label columns, or train.p and test.p. "
            "For bounding boxes, use sign_finder.py --train"
        )
    has_test_table = any(entry.split == "test" and entry.path in listed for entry in entries)
    if _is_gtsrb(root, entries, names, has_test_table):
        classes = gtsrb.CLASSES
    else:
        class_keys = sorted({entry.class_key for entry in entries}, key=file_utils.get_natural_sort_key)
        classes = {key: names.get(key, console.sanitize_text(key)) for key in class_keys}
    class_ids = {key: class_id for class_id, key in enumerate(classes)}
    splits: dict[str, list[Example]] = {"train": [], "validation": [], "test": []}
    for entry in sorted(entries, key=lambda entry: class_ids[entry.class_key]):
        example = Example(str(entry.path), entry.path, class_ids[entry.class_key], _parse_track(entry))
        splits[entry.split].append(example)
    return Dataset(classes, **splits)


def _list_images(paths: list[Path]) -> list[Path]:
    """Return the image files, without the extras of Kaggle's GTSRB: icons in Meta/, and lower-case repeats."""
    images: dict[tuple[str, str], Path] = {}
    for path in paths:
        if path.suffix.lower() in image_io.IMAGE_SUFFIXES:
            images.setdefault((str(path.parent).lower(), path.name), path)
    directories = {path.parent for path in images.values()}
    train_parents = {each.parent.parent for each in directories if layout.parse_split((each.parent.name,)) == "train"}
    icon_directories = {each for each in directories if each.name.lower() == "meta" and each.parent in train_parents}
    return [path for path in images.values() if path.parent not in icon_directories]


def _find_box_annotations(paths: list[Path], images: list[Path], tables: list[Table]) -> Path | None:
    """Return a file of bounding boxes, if at least half of the `images` have such annotations."""
    image_stems = {path.stem for path in images}
    box_paths: dict[str, Path] = {}  # By image stem.
    for table in tables:
        if table.find_columns(csv_tables.BOX_HEADERS):
            for column in table.find_columns(csv_tables.FILE_HEADERS):
                box_paths |= {PureWindowsPath(cell).stem: table.path for cell in table.get_cells(column)}
    for path in paths:
        if not (pattern := BOX_PATTERNS.get(path.suffix.lower())):
            continue
        with suppress(OSError, UserError):
            if path.stem in image_stems:
                if re.search(pattern, path.read_bytes()):
                    box_paths[path.stem] = path
            elif path.suffix.lower() == ".json" and '"bbox"' in (text := "".join(file_utils.read_lines(path))):
                box_paths |= dict.fromkeys(COCO_IMAGE_STEM.findall(text), path)
    annotations = [box_paths[path.stem] for path in images if path.stem in box_paths]
    return annotations[0] if annotations and 2 * len(annotations) >= len(images) else None


def _label_images(
    root: Path, images: list[Path], locations: dict[Path, Parts], listed: dict[Path, ImageEntry]
) -> list[ImageEntry]:
    """Combine the classes of the directories with the entries that tables have `listed`. Log the unlabeled images."""
    listed = _name_numbered_labels(listed)
    table_directories = _find_table_directories(listed)
    from_tables = [listed[path] for path in images if path in listed and path.parent in table_directories]
    directory_splits = {parent: layout.parse_split(parts) for parent, parts in locations.items()}
    others = [path for path in images if path.parent not in table_directories]
    table_keys = {entry.class_key.casefold() for entry in listed.values()}
    other_keys = {_get_directory_key(parent).casefold() for parent in {path.parent for path in others}}
    table_splits = {entry.split or directory_splits[entry.path.parent] for entry in from_tables}
    entries = []
    if table_keys & other_keys or table_splits <= {"validation", "test"}:
        try:
            entries = layout.index_class_directories(root, others, locations)
        except UserError:
            if not all(path in listed for path in others):
                raise
            from_tables += [listed[path] for path in others]  # The tables resolve an ambiguous tree.
        entries = [entry._replace(split=listed.get(entry.path, entry).split or entry.split) for entry in entries]
    moved = [path for path, _, key, _ in entries if path in listed and listed[path].class_key.lower() != key.lower()]
    if moved:
        console.log(f"The directory's class overrides the table's for {console.format_truncated_list(moved)}.")
    # A table that lists none of the class directories' training images is a table of test labels.
    train_paths = {entry.path for entry in entries if entry.split == "train"}
    default_split = "test" if train_paths and train_paths.isdisjoint(listed) else "train"
    for entry in from_tables:
        entries.append(entry._replace(split=entry.split or directory_splits[entry.path.parent] or default_split))

    labeled_paths = {entry.path for entry in entries}
    unlabeled = [path for path in images if path not in labeled_paths]
    if entries:
        console.log_skipped([str(path) for path in unlabeled], "images that have no class or no split")
    if entries and not from_tables and any(path.name.startswith("00000.") for path in unlabeled):
        console.log("GTSRB's test labels are a separate download, GTSRB_Final_Test_GT.zip.")
    return _drop_copies(entries)


def _get_directory_key(directory: Path) -> str:
    return layout.normalize_class_key(directory.name)


def _name_numbered_labels(listed: dict[Path, ImageEntry]) -> dict[Path, ImageEntry]:
    """Replace class numbers with directory names, if each of several named directories has a number of its own."""
    pairs = {(entry.class_key, path.parent) for path, entry in listed.items()}
    named_pairs = {
        (key, _get_directory_key(parent))
        for key, parent in pairs
        if key.isdecimal() and not parent.name.isdecimal() and not layout.parse_split((parent.name,))
    }
    names = dict(named_pairs)
    if not 1 < len({key for key, _ in pairs}) == len(named_pairs) == len(names) == len(set(names.values())):
        return listed
    return {path: entry._replace(class_key=names[entry.class_key]) for path, entry in listed.items()}


def _find_table_directories(listed: dict[Path, ImageEntry]) -> set[Path]:
    """Return the directories whose name is not the class of most of their listed images."""
    keys_by_directory: dict[Path, Counter[str]] = defaultdict(Counter)
    for path, entry in listed.items():
        keys_by_directory[path.parent][entry.class_key.casefold()] += 1
    return {
        directory
        for directory, keys in keys_by_directory.items()
        if 2 * keys[_get_directory_key(directory).casefold()] <= keys.total()
    }


def _drop_copies(entries: list[ImageEntry]) -> list[ImageEntry]:
    """Use one spelling of each class, and keep one of the files that have the same split, class, name and content."""
    spellings: dict[str, str] = {}
    first_paths: dict[tuple[str, ...], Path] = {}
    kept = []
    for entry in entries:
        entry = entry._replace(class_key=spellings.setdefault(entry.class_key.casefold(), entry.class_key))
        first_path = first_paths.setdefault(entry[1:], entry.path)
        with suppress(OSError):  # Decoding reports an unreadable file.
            if first_path is not entry.path and filecmp.cmp(first_path, entry.path, shallow=False):
                continue
        kept.append(entry)
    return kept


def _is_gtsrb(root: Path, entries: list[ImageEntry], names: dict[str, str], has_test_table: bool) -> bool:
    """Numbered classes are GTSRB's if their `names` are, if all 43 are present, or if the files are named as its."""
    class_keys = {entry.class_key for entry in entries if entry.split == "train"}
    if not class_keys <= gtsrb.CLASSES.keys():
        return False
    if names:
        is_gtsrb = gtsrb.has_same_classes(names)
    else:
        has_gtsrb_names = any(re.fullmatch(r"(\d{5}_){1,2}\d{5}", entry.path.stem) for entry in entries)
        has_gtsrb_path = "gtsrb" in f"{root.absolute().name}/{entries[0].path.relative_to(root)}".lower()
        is_subset = bool(class_keys) and has_gtsrb_names and (has_test_table or has_gtsrb_path)
        is_gtsrb = is_subset or len(class_keys) == len(gtsrb.CLASSES)
    for entry in entries if is_gtsrb else []:
        if entry.class_key not in gtsrb.CLASSES:
            raise UserError(f"{entry.path} is labeled {entry.class_key!r}, but GTSRB's classes are 0 to 42")
    return is_gtsrb


def _parse_track(entry: ImageEntry) -> str:
    """Return the track in the image's name. An image without one is its own track."""
    stem = entry.name.partition(".")[0]
    match = TRACK_AND_FRAME.fullmatch(stem)
    return match[1] if match else stem
