"""Rewrite a model's JSON config so that Keras 3 can load it in safe mode."""

import json
from collections.abc import Iterator
from typing import Any

from signs_and_steering.console import UserError

type Rescale = tuple[float, float] | None  # The scale and offset of a Rescaling layer that replaces a Lambda layer.

TRAINING_ONLY_SUFFIXES = ("_initializer", "_regularizer", "_constraint", "noise_shape")
REBUILD_ADVICE = "Rebuild the model with stock layers, such as Cropping2D, Resizing and Rescaling"


class LambdaLayerError(UserError):
    """The model has exactly one Lambda layer, which `--rescale` may be able to replace."""


def upgrade_config(config_json: str | bytes, rescale: Rescale) -> str:
    """Upgrade a Keras 2 config to Keras 3, and replace its one Lambda layer with `rescale`."""
    config = json.loads(config_json)
    if any("nb_filter" in node or "W_regularizer" in node for node in _walk_dicts(config)):
        raise UserError("the model is from Keras 1, which Keras 3 cannot load. Train a new one")
    _upgrade_layers(config)
    lambda_layers = find_lambda_layers(config)
    if len(lambda_layers) > 1:
        raise UserError(f"the model has {len(lambda_layers)} Lambda layers, which are never run. {REBUILD_ADVICE}")
    if lambda_layers and rescale:
        _replace_with_rescaling(lambda_layers[0], *rescale)
    elif lambda_layers:
        raise LambdaLayerError(f"the model has a Lambda layer, whose Python bytecode is never run. {REBUILD_ADVICE}")
    elif rescale:
        raise UserError("the model has no Lambda layer for --rescale to replace. Omit that option")
    return json.dumps(config)


def expand_ellipses(config_json: str) -> str:
    """Replace each `...` in a tensor index with explicit `:` slices, since Keras's .h5 loader fails on it."""
    config = json.loads(config_json)
    full_slice = {"class_name": "__slice__", "config": {"start": None, "stop": None, "step": None}}
    ellipsis = {"class_name": "__ellipsis__", "config": {}}
    operations = [node for node in _walk_dicts(config) if node.get("class_name") == "GetItem"]
    for tensor, key in (call["args"] for operation in operations for call in operation["inbound_nodes"]):
        if isinstance(key, list) and ellipsis in key:
            index, explicit_axis_count = key.index(ellipsis), len(key) - 1 - key.count(None)
            key[index : index + 1] = [full_slice] * (len(tensor["config"]["shape"]) - explicit_axis_count)
    return json.dumps(config)


def find_lambda_layers(config: dict) -> list[dict]:
    return [node for node in _walk_dicts(config) if node.get("class_name") == "Lambda"]


def _replace_with_rescaling(layer: dict, scale: float, offset: float) -> None:
    layer.update(class_name="Rescaling", config={"name": layer["config"]["name"], "scale": scale, "offset": offset})
    for node in _walk_dicts(layer.get("inbound_nodes")):
        node.pop("mask", None)


def _upgrade_layers(config: dict) -> None:
    """Rewrite, in place, the Keras 2 conventions that Keras 3 rejects. None of them affects predictions."""
    for node in _walk_dicts(config):
        node.pop("compile_config", None)
        if not (class_name := node.get("class_name")):
            continue
        if class_name == "Sequential" and isinstance(node["config"], list):
            node["config"] = {"layers": node["config"]}
        if not isinstance(arguments := node.get("config"), dict):
            continue
        if class_name == "Sequential":
            _add_input_layer(arguments["layers"])
        if (shape := arguments.pop("batch_input_shape", None)) and class_name == "InputLayer":
            arguments["batch_shape"] = shape
        if isinstance(axis := arguments.get("axis"), list) and len(axis) == 1:
            arguments["axis"] = axis[0]
        for key, value in list(arguments.items()):
            if key.endswith(TRAINING_ONLY_SUFFIXES) or ((key, value) == ("groups", 1) and "kernel_size" in arguments):
                del arguments[key]
        if class_name in ("Model", "Functional"):
            _renumber_nested_calls(arguments)
        if class_name.startswith("SpatialDropout"):
            arguments.pop("trainable", None)


def _add_input_layer(layers: list[dict]) -> None:
    if (shape := layers[0]["config"].get("batch_input_shape")) and layers[0]["class_name"] != "InputLayer":
        layers.insert(0, {"class_name": "InputLayer", "config": {"batch_shape": shape}})


def _renumber_nested_calls(model_config: dict) -> None:
    """Decrement the node index of each nested Sequential. Keras 2 counted its construction as a call."""
    nested_names = {layer["name"] for layer in model_config["layers"] if layer["class_name"] == "Sequential"}
    calls = [call for layer in model_config["layers"] for call in layer["inbound_nodes"]]
    if calls and isinstance(calls[0], list):
        for source in [source for call in [*calls, model_config["output_layers"]] for source in call]:
            if source[0] in nested_names:
                source[1] = max(source[1] - 1, 0)


def _walk_dicts(node: Any) -> Iterator[dict]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _walk_dicts(child)
