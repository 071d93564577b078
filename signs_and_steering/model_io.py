"""Save and load model files with their metadata. Code in a model file is never run."""

import io
import json
import math
import re
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from signs_and_steering import backend, console, file_utils, keras_compat
from signs_and_steering.backend import keras
from signs_and_steering.console import UserError
from signs_and_steering.keras_compat import Rescale

MAX_MODEL_BYTES = 2_000_000_000
MAX_COMPRESSION_RATIO = 20  # Real weights are nearly incompressible.
MAX_LAYER_VALUES = 20_000_000  # Per image. VGG's largest layer outputs 3 million.
METADATA_NAME = "about.json"  # A member of a .keras archive, or an attribute of an .h5 file.
RESCALE_MISMATCH = (
    f"the Lambda layer also crops or resizes, so --rescale cannot replace it. {keras_compat.REBUILD_ADVICE}"
)


@dataclass(frozen=True)
class ModelMetadata:
    trained_on: str = ""
    frame_checksums: list[int] = field(default_factory=list)  # Of a sample of a steering model's training frames.
    classes: dict[str, str] = field(default_factory=dict)  # A classifier's outputs: directory name to class name.


class IncompatibleModelError(UserError):
    """A model file cannot be used, for one or more `causes`."""

    def __init__(self, path: Path, *causes: str) -> None:
        details = causes[0] if len(causes) == 1 else f"there are {len(causes)} problems." + "\n- ".join(["", *causes])
        super().__init__(f"cannot use {path}: {details}")
        self.causes = causes


def resolve_model_path(name: str | Path, pretrained_file_name: str) -> Path:
    """Resolve a MODEL argument, which is a path or the word "pretrained"."""
    path = console.SCRIPT_DIRECTORY / "pretrained" / pretrained_file_name if str(name) == "pretrained" else Path(name)
    if not path.is_file():
        raise UserError(f"there is no model file {path}. Train one, or use the word: pretrained")
    return path


def get_io_shapes(model: keras.Model) -> tuple[list[tuple], list[tuple]]:
    """Return the input shapes and output shapes, without the batch axis. Both are empty for an unbuilt model."""
    inputs, outputs = (getattr(model, name, None) or [] for name in ("inputs", "outputs"))
    return [tuple(tensor.shape[1:]) for tensor in inputs], [tuple(tensor.shape[1:]) for tensor in outputs]


def convert_to_functional(model: keras.Model) -> keras.Model:
    """Return an uncompiled model that shares the weights of `model`, and maps one array to one array."""
    return keras.Model(model.inputs[0], model.outputs[0], name=model.name)


def save_model(model: keras.Model, path: str | Path, metadata: ModelMetadata) -> None:
    """Overwrite `path` atomically with the architecture, weights and `metadata`, but no optimizer state."""
    import h5py

    path, model = Path(path), convert_to_functional(model)
    with file_utils.write_atomically(path, backup=False) as temporary_path:
        try:
            model.save(temporary_path)
            if path.suffix == ".h5":
                with h5py.File(temporary_path, "r+") as file:
                    # Keras's own .h5 config omits each class's module, so keras.ops could not be loaded from it.
                    file.attrs["model_config"] = keras_compat.expand_ellipses(model.to_json())
                    file.attrs[METADATA_NAME] = json.dumps(asdict(metadata))
            else:
                with zipfile.ZipFile(temporary_path, "a") as archive:
                    archive.writestr(METADATA_NAME, json.dumps(asdict(metadata)))
        except (OSError, RuntimeError) as error:  # HDF5 reports a full disk as either.
            raise UserError(f"cannot write {path}: {_get_first_line(error)}") from error


def check_serializable(model: keras.Model, suffix: str) -> None:
    """Save and reload `model` before training, so that no run ends with an unusable file."""
    try:
        if keras_compat.find_lambda_layers(json.loads(model.to_json())):
            raise UserError("the model has a Lambda layer. Use keras.ops instead, as in x[:, 60:135] / 255")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            path = Path(directory, f"model{suffix}")
            save_model(model, path, ModelMetadata())
            load_model(path)
    except (UserError, TypeError, ValueError, NotImplementedError) as error:
        cause = error.causes[0] if isinstance(error, IncompatibleModelError) else _get_first_line(error)
        raise UserError(f"cannot save and reload the model from build(recipe): {cause}") from error


def load_model(path: str | Path, rescale: Rescale = None) -> tuple[keras.Model, ModelMetadata]:
    """Load a Keras 2 or Keras 3 model that consists of stock layers and operations."""
    path = Path(path)
    backend.import_keras()  # An import error must not be attributed to the file.
    try:
        content, suffix, metadata = _read_upgraded_file(path, rescale)
    except Exception as error:  # h5py and zipfile raise many exception types on a corrupt file.
        raise IncompatibleModelError(path, _describe_error(error)) from error
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        copy_path = Path(
            directory, f"model{suffix}"
        )  # Keras selects the format by suffix, and the user's may be wrong.
        try:
            copy_path.write_bytes(content)
        except OSError as error:
            raise UserError(f"cannot write in the temporary directory {directory}: {error.strerror}") from error
        try:
            # Keras queues uninitialized variables per thread and allocates them later. This thread's are discarded.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(_validate_without_allocating, copy_path).result()
            model = keras.saving.load_model(copy_path, compile=False, safe_mode=True)
        except Exception as error:
            is_mismatch = rescale and not isinstance(error, UserError) and "shape" in str(error).lower()
            raise IncompatibleModelError(path, RESCALE_MISMATCH if is_mismatch else _describe_error(error)) from error
    if rescale and not get_io_shapes(model)[0]:  # Keras leaves a Sequential unbuilt if its shapes do not match.
        raise IncompatibleModelError(path, RESCALE_MISMATCH)
    return model, metadata


def _validate_without_allocating(path: Path) -> None:
    """Load without initializing variables, which fails if the config's shapes differ from the stored weights'."""
    with keras.StatelessScope(initialize_variables=False):
        _check_layer_sizes(keras.saving.load_model(path, compile=False, safe_mode=True))


def _check_layer_sizes(model: keras.Model) -> None:
    for operation in getattr(model, "operations", model.layers):
        if isinstance(operation, keras.Model):
            _check_layer_sizes(operation)
        for tensor in keras.tree.flatten([getattr(operation, "input", []), getattr(operation, "output", [])]):
            if (value_count := math.prod(size or 1 for size in tensor.shape)) > MAX_LAYER_VALUES:
                raise UserError(
                    f"layer {operation.name!r} has {value_count:,} values per image, "
                    f"over the limit of {MAX_LAYER_VALUES:,}"
                )


def _read_upgraded_file(path: Path, rescale: Rescale) -> tuple[bytes, str, ModelMetadata]:
    """Return the file's content with a Keras 3 config, the suffix of its real format, and its metadata."""
    import h5py

    _check_byte_count(path.stat().st_size)
    if h5py.is_hdf5(path):
        return _read_upgraded_h5(path, rescale)
    if zipfile.is_zipfile(path):
        return _read_upgraded_archive(path, rescale)
    raise UserError(file_utils.diagnose_lfs_pointer(path) or "the file is not a complete .h5 or .keras model")


def _read_upgraded_h5(path: Path, rescale: Rescale) -> tuple[bytes, str, ModelMetadata]:
    import h5py

    content = io.BytesIO(path.read_bytes())
    _check_declared_weights(content)
    with h5py.File(content, "r+") as file:
        if "model_config" not in file.attrs:
            raise UserError("the file has weights only. Load them into their model, and call model.save('model.h5')")
        file.attrs["model_config"] = keras_compat.upgrade_config(file.attrs["model_config"], rescale)
        stored = {"trained_on": file.attrs.get("trained_on", "")}  # Format 1 has this attribute alone.
        stored |= json.loads(file.attrs.get(METADATA_NAME, "{}"))
    return content.getvalue(), ".h5", _parse_metadata(stored)


def _read_upgraded_archive(path: Path, rescale: Rescale) -> tuple[bytes, str, ModelMetadata]:
    content = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(content, "w") as target:
        _check_byte_count(sum(member.file_size for member in source.infolist()))
        target.writestr("config.json", keras_compat.upgrade_config(source.read("config.json"), rescale))
        target.writestr("metadata.json", source.read("metadata.json"))
        target.writestr("model.weights.h5", weights := source.read("model.weights.h5"))
        _check_declared_weights(io.BytesIO(weights))
        stored = json.loads(source.read(METADATA_NAME)) if METADATA_NAME in source.namelist() else {}
    return content.getvalue(), ".keras", _parse_metadata(stored)


def _check_declared_weights(content: io.BytesIO) -> None:
    """Reject a small HDF5 file that declares huge datasets, which loading would allocate."""
    import h5py

    dataset_sizes: list[int] = []
    with h5py.File(content) as file:
        file.visititems(lambda _, item: dataset_sizes.append(getattr(item, "nbytes", 0)))
    declared_bytes, file_bytes = sum(dataset_sizes), content.getbuffer().nbytes
    _check_byte_count(declared_bytes)
    if declared_bytes > MAX_COMPRESSION_RATIO * file_bytes:
        raise UserError(
            f"the datasets declare {declared_bytes:,} bytes, but the file has {file_bytes:,} "
            f"(maximum ratio {MAX_COMPRESSION_RATIO})"
        )


def _check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise UserError(f"the model has {byte_count:,} bytes, over the limit of {MAX_MODEL_BYTES // 10**9} GB")


def _parse_metadata(stored: dict) -> ModelMetadata:
    return ModelMetadata(
        trained_on=console.sanitize_text(stored.get("trained_on", "")),
        frame_checksums=[int(checksum) for checksum in stored.get("frame_checksums", [])],
        classes={str(key): console.sanitize_text(name) for key, name in stored.get("classes", {}).items()},
    )


def _describe_error(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, PermissionError):
        return str(error.strerror)
    unknown_class = r"(?:Unknown layer:|Could not locate \w+|Cannot deserialize object of type) ['`]([^'`]{1,80})"
    if match := re.search(unknown_class, str(error)):
        return f"the model contains {match[1]!r}, which is not a stock layer, and code from a model is never run"
    reason = str(error).rpartition("Exception encountered: ")[2]
    return f"the file is corrupt, or Keras 3 cannot load it safely ({_get_first_line(reason)})"


def _get_first_line(error: object) -> str:
    return console.sanitize_text(str(error).strip().partition("\n")[0][:200])
