"""Read Udacity's pickles of GTSRB, without letting them run code or allocate more memory than their size."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from signs_and_steering import file_utils
from signs_and_steering.console import UserError
from signs_and_steering.signs import gtsrb
from signs_and_steering.signs.dataset import Dataset, Example

ALLOCATION_ERROR = "the pickle requests more memory than its content can fill"


def read_dataset(paths: dict[str, Path]) -> Dataset:
    """Read the `paths` of train.p, test.p and, if present, valid.p."""
    train, test = _read_examples(paths["train.p"]), _read_examples(paths["test.p"])
    validation = _read_examples(paths["valid.p"]) if "valid.p" in paths else []
    if all(example.track for example in train + validation):  # A new split by track leaves more data for training.
        return Dataset(gtsrb.CLASSES, train + validation, test)
    return Dataset(gtsrb.CLASSES, train, test, validation)


def _read_examples(path: Path) -> list[Example]:
    images, labels = _read_arrays(path)
    # The files have no track numbers, but each track's frames are consecutive unless someone has shuffled them.
    tracks = np.full(len(labels), "", object)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        if rows[-1] - rows[0] + 1 == len(rows) and len(rows) % gtsrb.FRAMES_PER_TRACK == 0:
            tracks[rows] = [f"{path.name} {index // gtsrb.FRAMES_PER_TRACK}" for index in range(len(rows))]
    return [Example(f"{path.name}[{row}]", images[row], int(labels[row]), tracks[row]) for row in range(len(labels))]


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images of shape (n, height, width, 3), and labels of shape (n,)."""
    try:
        content = path.read_bytes()
        # Parsing the opcodes validates each declared length, which unpickling would allocate first.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
                raise ValueError(ALLOCATION_ERROR)
        stored = _RestrictedUnpickler(io.BytesIO(content), encoding="latin1").load()
        images = _convert_to_array(stored["features"], len(content))
        labels = _convert_to_array(stored["labels"], len(content)).ravel()
    except Exception as error:  # A corrupt pickle can raise nearly any exception.
        cause = file_utils.diagnose_lfs_pointer(path) or error
        raise UserError(f"{path} is not a pickle of 'features' and 'labels': {cause}") from error
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size:
        raise UserError(f"{path}: 'features' must be 8-bit RGB images, not {images.dtype} of shape {images.shape}")
    if len(labels) != len(images) or not np.isin(labels, range(len(gtsrb.CLASSES))).all():
        raise UserError(f"{path}: 'labels' must have one class from 0 to 42 for each of the {len(images):,} images")
    return images, labels


class _RecordedCall:
    """A substitute for NumPy's constructors, which only records its arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"):
            return _RecordedCall
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 stores bytes this way.
            return lambda text, _: text
        raise pickle.UnpicklingError(f"the pickle references {module}.{name}, but only arrays are allowed")


def _convert_to_array(stored: Any, file_bytes: int) -> np.ndarray:
    """Convert an unpickled array, or a list of arrays or numbers, using only bytes that are in the file."""
    if not isinstance(stored, list | tuple):
        return _reconstruct_array(stored)
    if _reconstruct_array(stored[0]).size * len(stored) > file_bytes:
        raise ValueError(ALLOCATION_ERROR)
    return np.stack([_reconstruct_array(item) for item in stored])


def _reconstruct_array(stored: Any) -> np.ndarray:
    if isinstance(stored, int | float):
        return np.array(stored)
    if not isinstance(stored, _RecordedCall):
        raise ValueError(f"expected an array, but found a {type(stored).__name__}")
    if stored.state:
        _, shape, stored_dtype, is_fortran_order, content = stored.state
    elif len(stored.arguments) == 4:  # Protocol 5.
        content, stored_dtype, shape, order = stored.arguments
        is_fortran_order = order == "F"
    elif isinstance(stored.arguments[0], _RecordedCall):  # A scalar.
        (stored_dtype, content), shape, is_fortran_order = stored.arguments, (), False
    else:
        raise ValueError("the pickle declares an array without its content")
    dtype = np.dtype(stored_dtype.state[1] + stored_dtype.arguments[0])  # The byte order, then a code such as u1.
    values = np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, dtype)
    return values.reshape(shape, order="F" if is_fortran_order else "C")
