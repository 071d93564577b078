"""Infer the splits and classes of a dataset from its directory tree.

The structure decides: a directory of images is a class, and a directory of classes is a split. A name such as `valid`
only says which split that is.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from signs_and_steering import console
from signs_and_steering.console import UserError

type Parts = tuple[str, ...]  # Directory names, from the outermost.

SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val|valid|validate|validation|dev)|(?P<test>tests?|testing|eval))"
    r"(?:set|data|dataset|images|labels)?"
)
CLASS_NUMBER = re.compile(r"\d{1,9}([.,]0*)?|\d([.,]\d+)?[eE]\+0\d")  # As in 14, 14.0 or NumPy's 1.4e+01.
MAX_LISTED_DIRECTORIES = 10


class ImageEntry(NamedTuple):
    path: Path
    split: str  # "train", "validation" or "test". Empty if nothing names it.
    class_key: str
    name: str  # The path below the class directory.


@dataclass(eq=False)
class Directory:
    parts: Parts
    images: list[Path] = field(default_factory=list)
    children: dict[str, Directory] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return normalize_class_key(self.parts[-1]).casefold()

    def walk_images(self) -> Iterator[Path]:
        yield from self.images
        for child in self.children.values():
            yield from child.walk_images()

    def contains_classes(self) -> bool:
        """Return whether this is a directory of classes or splits, and not a class with a subdirectory or two."""
        if 2 * len(self.images) >= sum(1 for _ in self.walk_images()):
            return False
        first, *others = self.children.values()
        return bool(others or parse_split(self.parts[-1:])) or first.contains_classes()


class ClassGroup(NamedTuple):
    """Sibling class directories."""

    parent: Directory
    classes: list[Directory]

    @property
    def split(self) -> str:
        return parse_split(self.parent.parts)

    @property
    def keys(self) -> set[str]:
        return {directory.key for directory in self.classes}


def normalize_class_key(text: str) -> str:
    """Map 00014, 14 and 14.0 to "14", and any other text to its composed Unicode form."""
    if CLASS_NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return unicodedata.normalize("NFC", text)


def parse_split(names: Parts) -> str:
    """Return the split that the last possible one of `names` denotes, as seg_train or TestSet do, or else ""."""
    for name in reversed(names):
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
        splits = {match.lastgroup for word in words if (match := SPLIT_WORD.fullmatch(word.lower()))}
        if len(splits) == 1:
            return splits.pop() or ""
    return ""


def locate_directories(root: Path, images: list[Path]) -> dict[Path, Parts]:
    """Map each parent of `images` to its significant names, without `images/` or the wrappers that all share."""
    locations = {
        parent: tuple(name for name in parent.relative_to(root).parts if name.lower() != "images")
        for parent in dict.fromkeys(path.parent for path in images)
    }
    while len({parts[:1] for parts in locations.values()}) == 1 and max(map(len, locations.values())) > 1:
        locations = {parent: parts[1:] for parent, parts in locations.items()}
    if _has_splits_inside_classes(locations.values()):
        return {parent: parts[::-1] for parent, parts in locations.items()}
    return locations


def index_class_directories(root: Path, images: list[Path], locations: dict[Path, Parts]) -> list[ImageEntry]:
    """Return the `images` that are in class directories. Raise UserError if the tree is ambiguous."""
    tree = _build_tree(images, locations)
    groups = _find_groups(root, tree)
    entries = []
    for group, split in _assign_splits(root, tree, groups) if groups else []:
        for directory in group.classes:
            class_key = normalize_class_key(directory.parts[-1])
            for path in directory.walk_images():
                name = "/".join([*locations[path.parent][len(directory.parts) :], path.name])
                entries.append(ImageEntry(path, split, class_key, name))
    return entries


def _has_splits_inside_classes(locations: Iterable[Parts]) -> bool:
    """Return whether the tree is stop/train, stop/test, yield/train and so on."""
    splits_by_class = defaultdict(set)
    for parts in locations:
        if len(parts) != 2 or parse_split(parts[:1]) or not parse_split(parts[1:]):
            return False
        splits_by_class[parts[0]].add(parse_split(parts))
    return any(len(splits) > 1 for splits in splits_by_class.values())


def _build_tree(images: list[Path], locations: dict[Path, Parts]) -> Directory:
    tree = Directory(())
    for path in images:
        directory = tree
        for name in locations[path.parent]:
            if name not in directory.children:
                directory.children[name] = Directory((*directory.parts, name))
            directory = directory.children[name]
        directory.images.append(path)
    return tree


def _find_groups(root: Path, directory: Directory) -> list[ClassGroup]:
    containers = [child for child in directory.children.values() if child.contains_classes()]
    leaves = [child for child in directory.children.values() if child not in containers]
    groups = [group for child in containers for group in _find_groups(root, child)]
    leaf_group = ClassGroup(directory, leaves)
    has_nested_classes = any(not parse_split(group.parent.parts[len(directory.parts) :]) for group in groups)
    if leaf_group.split and has_nested_classes and len(directory.children) > 1:
        raise _make_ambiguity_error(root, directory)
    if groups and not any(leaf_group.keys & group.keys for group in groups):
        # These leaves are not classes, but one may be a split that has a single class.
        return groups + [ClassGroup(leaf, list(leaf.children.values())) for leaf in leaves if leaf.children]
    splits = [parse_split(leaf.parts[-1:]) for leaf in leaves]
    split_count = len(set(splits) - {""})
    are_unlabeled_splits = not leaf_group.split and (split_count == 3 or (split_count == 2 and all(splits)))
    return groups if are_unlabeled_splits or not leaves else [leaf_group, *groups]


def _assign_splits(root: Path, tree: Directory, groups: list[ClassGroup]) -> list[tuple[ClassGroup, str]]:
    """Pair each usable group with its split. The training groups define the classes."""
    unnamed = [group for group in groups if not group.split]
    train = [group for group in groups if group.split == "train"]
    if not train:
        grouped = {directory for group in groups for directory in (group.parent, *group.classes)}
        has_stray_directory = any(
            not (child in grouped or child.contains_classes() or parse_split(child.parts))
            for child in tree.children.values()
        )
        if len(unnamed) > 1 or has_stray_directory:
            raise _make_ambiguity_error(root, tree)
        train, unnamed = unnamed, []
    train_keys = {key for group in train for key in group.keys}
    held_out = [group for group in groups if group.split in ("validation", "test")]
    if train:  # A directory such as test/unknown/ shares no class with training, and is unlabeled.
        held_out = [group for group in held_out if group.keys & train_keys or len(group.classes) > 1]
        if any(not group.keys & train_keys for group in held_out):
            raise _make_ambiguity_error(root, tree)
    if any(group.keys & train_keys for group in unnamed) and not any(group.split == "test" for group in held_out):
        raise _make_ambiguity_error(root, tree)
    return [(group, "train") for group in train] + [(group, group.split) for group in held_out]


def _make_ambiguity_error(root: Path, directory: Directory) -> UserError:
    lines = [f"cannot tell which directories in {console.sanitize_text(root)} are classes and which are splits:"]
    for child in sorted(directory.children.values(), key=lambda child: not child.children)[:MAX_LISTED_DIRECTORIES]:
        contents = [f"{len(child.images):,} images"] if child.images else []
        contents += [f"{name}/" for name in child.children]
        path = console.sanitize_text("/".join(child.parts))
        lines.append(f"  {path}/ contains {console.format_truncated_list(contents)}")
    lines.append("Put each class's images directly in one directory, and give the parent of those to --data.")
    lines.append("Name any splits train, valid and test, with the same class directories in each.")
    return UserError("\n".join(lines))
