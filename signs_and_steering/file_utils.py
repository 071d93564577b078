"""File system helpers: atomic writes with backups, output directories, and listing and reading input files."""

import codecs
import glob
import hashlib
import itertools
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from signs_and_steering.console import UserError, log

TEMPORARY_PREFIX = ".draft-"
IGNORED_FILE_PATTERN = rf"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|{re.escape(TEMPORARY_PREFIX)}.*"
MAX_TABLE_BYTES = 500_000_000
LFS_POINTER_PREFIX = b"version https://git-lfs"


def find_unused_paths(*paths: Path) -> list[Path]:
    """Number `paths` with the lowest suffix that is unused for all of them: model.h5 becomes model-1.h5."""

    def add_suffix(path: Path, number: int) -> Path:
        return path.with_name(f"{path.name}-{number}") if path.is_dir() else path.with_stem(f"{path.stem}-{number}")

    candidates = ([add_suffix(path, number) for path in paths] for number in itertools.count(1))
    return next(candidate for candidate in candidates if not any(map(os.path.lexists, candidate)))


def back_up_files(*paths: Path) -> None:
    """Rename those of `paths` that exist, all with the same numeric suffix."""
    for path, backup_path in zip(paths, find_unused_paths(*paths), strict=True):
        if path.exists():
            log(f"Moved the existing {path} to {path.rename(backup_path)}.")


@contextmanager
def write_atomically(path: Path, backup: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is moved to `path` if the block succeeds.

    Any file written beside the temporary path is moved too, and all backups share one numeric suffix.
    """
    with _create_staging_directory(path.parent) as directory:
        yield directory / path.name
        sources = sorted(directory.iterdir())
        targets = [path.with_name(source.name) for source in sources]
        try:
            if backup:
                back_up_files(*targets)
            for source, target in zip(sources, targets, strict=True):
                source.replace(target)
        except PermissionError as error:  # Windows cannot move a file that is open.
            fallbacks = zip(sources, find_unused_paths(*targets), strict=True)
            saved_paths = [str(source.rename(fallback)) for source, fallback in fallbacks if source.exists()]
            message = f"{path} is in use, so the new version is {' with '.join(saved_paths)}"
            if backup:
                raise UserError(message) from error
            log(message)


@contextmanager
def _create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory that inherits the permissions of `parent`.

    tempfile's has an owner-only ACL on Windows, which a file keeps when it is moved out (CPython issue 128038).
    """
    directory = parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(4)}"
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def check_writable(path: Path) -> None:
    """Create the parents of `path`, and raise UserError if it cannot be written. Call this before long work."""
    if path.is_dir():
        raise UserError(f"cannot write {path}: the path is a directory")
    try:
        with _create_staging_directory(path.parent):
            pass
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def create_run_directory(prefix: str) -> Path:
    """Create a directory under runs/ that is unique even among processes that start in the same second."""
    base_path = directory = Path("runs", f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}")
    check_writable(base_path.with_suffix(".new"))
    while True:
        try:
            directory.mkdir()
            return directory
        except FileExistsError:
            (directory,) = find_unused_paths(base_path)


@contextmanager
def open_output_directory(directory: Path | None, prefix: str, output_pattern: str) -> Iterator[Path]:
    """Lock and yield an empty `directory`, by default a new one under runs/ that is named with `prefix`.

    An existing directory is backed up if all its entries match `output_pattern`, and rejected otherwise.
    """
    directory = directory or create_run_directory(prefix)
    with _lock_directory(directory):
        if other_names := _list_other_names(directory, output_pattern):
            raise UserError(
                f"{directory} contains {min(other_names)}, which is not the output of a previous run. "
                "Choose a new directory"
            )
        if any(walk_files(directory)):
            if directory.samefile("."):
                raise UserError(f"{directory} is the working directory. Choose a new directory")
            back_up_files(directory.resolve() if directory.is_symlink() else directory)
        check_writable(directory.resolve() / prefix)
        yield directory


def _list_other_names(directory: Path, output_pattern: str) -> list[str]:
    names = os.listdir(directory) if directory.is_dir() else []
    return [name for name in names if not re.fullmatch(f"{output_pattern}|{IGNORED_FILE_PATTERN}", name)]


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other processes from `directory`. The operating system releases the lock if this process dies."""
    import filelock

    digest = hashlib.sha256(os.fsencode(os.path.normcase(directory.resolve()))).hexdigest()[:24]
    lock = filelock.FileLock(Path(tempfile.gettempdir(), f"signs-and-steering-{digest}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"{directory} is in use by another run. Stop that run, or choose another directory") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            os.unlink(lock.lock_file)


def save_optional_figures(
    directory: Path | None, prefix: str, output_pattern: str, plot_figures: Callable[[Path], None]
) -> None:
    """Call `plot_figures` with `directory`, or with its subdirectory `prefix` if it has other files, such as a model.

    A failure is only logged, since the result is already printed.
    """
    try:
        if directory and _list_other_names(directory, output_pattern):
            directory /= prefix
        with open_output_directory(directory, prefix, output_pattern) as output_directory:
            plot_figures(output_directory)
        log(f"Figures are in {output_directory}.")
    except (UserError, OSError) as error:
        log(f"No figures were saved: {error}")


def expand_glob(path: Path) -> list[Path]:
    """Expand a pattern such as *.jpg, which Windows shells pass on unexpanded. Return any other path unchanged."""
    matches = [] if path.exists() else sorted(glob.glob(str(path)))
    return [Path(match) for match in matches] or [path]


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts embedded numbers by value, so that 2 precedes 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, except for hidden files and macOS archive metadata."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        parent_path = Path(parent)
        yield from (parent_path / name for name in sorted(names) if not name.startswith("."))


def diagnose_lfs_pointer(path: Path) -> str | None:
    """Return an error message if `path` is a Git LFS pointer, or else None."""
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX:
            return "the file is a Git LFS pointer. Run `git lfs pull` in its repository"
    return None


def read_lines(path: Path) -> list[str]:
    """Read the lines of a table, as UTF-16 if it starts with that byte-order mark and as UTF-8 otherwise."""
    if (byte_count := path.stat().st_size) > MAX_TABLE_BYTES:
        raise UserError(f"{path} has {byte_count:,} bytes, over the limit of {MAX_TABLE_BYTES // 10**6} MB for a table")
    if message := diagnose_lfs_pointer(path):
        raise UserError(f"{path}: {message}")
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = content.decode(encoding, errors="replace").replace("\0", "")  # A crash can leave null bytes.
    return re.split(r"\r\n|\r|\n", text)
