"""Overlay a steering model's saliency and predicted path on a frame, for the live page and for videos."""

from typing import Any

import cv2
import numpy as np

from signs_and_steering import image_io
from signs_and_steering.backend import keras
from signs_and_steering.preprocessing import PreprocessedModel
from signs_and_steering.steering import car
from signs_and_steering.steering.models import SteeringModel

type Color = tuple[int, int, int]

RESIZING_LAYERS = ("Resizing", "AveragePooling2D", "MaxPooling2D", "UpSampling2D")
UNTRACEABLE_OPERATIONS = ("GetItem", "Flip", "Transpose", "Permute", "Reshape", "Roll", "Sequential", "Functional")
VIDEO_SCALE = 3
PATH_LENGTH_M = 16
MODEL_COLOR, DRIVER_COLOR, SALIENCY_COLOR = (40, 230, 255), (255, 255, 255), (255, 60, 190)
TELEMETRY_FORMATS = {"steering": "steering {:+.2f}", "driver": "driver {:+.2f}", "speed_mph": "{:.1f} mph"}
_SALIENCY_LAYER = np.full(car.FRAME_SHAPE, SALIENCY_COLOR, np.uint8)


class VisualBackProp:
    """Saliency by VisualBackProp (arXiv 1611.05418): the product of all convolutions' upsampled mean activations."""

    def __init__(self, model: SteeringModel) -> None:
        self.preprocessor = model if isinstance(model, PreprocessedModel) else None
        keras_model: keras.Model = self.preprocessor.model if self.preprocessor else model
        self.layers = _trace_spatial_layers(keras_model)
        outputs = {"steering": keras_model.outputs[0]}
        for layer in self.layers:
            if isinstance(layer, keras.layers.Conv2D):
                outputs[f"map_{layer.name}"] = keras.ops.mean(keras.ops.relu(layer.output), axis=-1)
        self.activation_model = keras.Model(keras_model.inputs[0], outputs)

    def compute_saliency(self, frame: np.ndarray) -> tuple[float, np.ndarray | None]:
        """Return the steering, and a saliency map of shape (160, 320) from 0 to 1, or None for an untraceable model."""
        inputs = self.preprocessor.preprocess_batch(frame[None]) if self.preprocessor else frame[None]
        outputs = self.activation_model.predict_on_batch(inputs)
        steering = float(np.clip(np.nan_to_num(outputs["steering"].item()), -1, 1))
        if not self.layers:
            return steering, None
        saliency: np.ndarray = np.ones((1, 1), np.float32)
        for layer in self.layers:
            saliency = cv2.resize(saliency, layer.output.shape[2:0:-1])
            if (activation := outputs.get(f"map_{layer.name}")) is None:
                saliency = np.pad(saliency, layer.cropping)
                continue
            saliency = np.nan_to_num(saliency * activation[0])
            saliency /= saliency.max() + 1e-30
            if layer.padding == "valid":  # The outputs cover only the center of the input.
                sizes = zip(layer.kernel_size, layer.strides, strict=True)
                saliency = np.pad(saliency, [((size - 1) // 2 // stride,) * 2 for size, stride in sizes], "edge")
        top, bottom = self.preprocessor.compute_row_range() if self.preprocessor else (0, car.FRAME_HEIGHT)
        saliency = cv2.resize(saliency, (car.FRAME_WIDTH, bottom - top))
        return steering, np.pad(saliency, ((top, car.FRAME_HEIGHT - bottom), (0, 0)))


def draw_overlay(frame: np.ndarray, saliency: np.ndarray | None, paths: dict[Color, float], scale: int) -> np.ndarray:
    """Upsample `frame` by `scale`, with `saliency` and, in each color of `paths`, the wheel paths of that steering."""
    if saliency is not None:
        frame = cv2.blendLinear(_SALIENCY_LAYER, frame, 0.8 * saliency, 1 - 0.8 * saliency)
    image = image_io.resize_image(frame, scale * car.FRAME_WIDTH, scale * car.FRAME_HEIGHT)
    for color, steering in paths.items():
        polylines = [(scale * (project_wheel_path(steering, side) + 0.5)).astype(np.int32) for side in (-1, 1)]
        cv2.polylines(image, polylines, False, color, scale, cv2.LINE_AA)
    return image


def render_video_frame(visualizer: VisualBackProp, frame: np.ndarray, telemetry: dict[str, float]) -> np.ndarray:
    """Draw the overlay with captions. `telemetry` may have the steering of the "driver", and "speed_mph"."""
    steering, saliency = visualizer.compute_saliency(frame)
    legend = {} if saliency is None else {"saliency": SALIENCY_COLOR}
    paths: dict[Color, float] = {}
    if "driver" in telemetry:
        legend["driver's path"], paths[DRIVER_COLOR] = DRIVER_COLOR, telemetry["driver"]
    legend["model's path"], paths[MODEL_COLOR] = MODEL_COLOR, steering
    image = draw_overlay(frame, saliency, paths, VIDEO_SCALE)
    texts = [TELEMETRY_FORMATS[name].format(value) for name, value in ({"steering": steering} | telemetry).items()]
    _draw_captions(image[:40], dict.fromkeys(texts, DRIVER_COLOR))
    _draw_captions(image[-40:], legend)
    return image


def project_wheel_path(steering: float, side: int) -> np.ndarray:
    """Return the (x, y) pixels that a rear wheel passes at constant `steering`. `side` is -1 for left, 1 for right."""
    distance_m = np.linspace(0, PATH_LENGTH_M, 60)
    heading_rad = distance_m * car.compute_curvature(steering)
    wheel_offset_m = side * car.WIDTH_M / 2
    right_m = np.cumsum(np.sin(heading_rad)) * distance_m[1] + wheel_offset_m * np.cos(heading_rad)
    ahead_m = np.cumsum(np.cos(heading_rad)) * distance_m[1] - wheel_offset_m * np.sin(heading_rad)
    pixels = car.PIXEL_TO_DRIVING_FRAME @ car.GROUND_TO_PIXEL @ [right_m, ahead_m, np.ones(len(distance_m))]
    pixels = (pixels[:2] / np.maximum(pixels[2], 1e-3)).T[pixels[2] > 1]
    return pixels[pixels[:, 1] < car.HOOD_ROW]


def _draw_captions(strip: np.ndarray, captions: dict[str, Color]) -> None:
    strip //= 4
    for index, (text, color) in enumerate(captions.items()):
        cv2.putText(strip, text, (14 + 238 * index, 27), cv2.FONT_HERSHEY_SIMPLEX, 0.7, color, 1, cv2.LINE_AA)


def _trace_spatial_layers(model: keras.Model) -> list[Any]:
    """List the convolutions and crops from the last convolution to the input, or none if anything else moves pixels."""
    producers = {id(tensor): node for node in model.operations for tensor in keras.tree.flatten(node.output)}
    convolutions = [node for node in model.operations if isinstance(node, keras.layers.Conv2D)]
    layers, node = [], convolutions[-1] if convolutions else None
    while node and not isinstance(node, keras.layers.InputLayer):
        input_tensor, type_name = keras.tree.flatten(node.input)[0], type(node).__name__
        keeps_aspect = getattr(node, "crop_to_aspect_ratio", False) or getattr(node, "pad_to_aspect_ratio", False)
        keeps_size = input_tensor.shape[1:3] == keras.tree.flatten(node.output)[0].shape[1:3]
        if type_name in ("Conv2D", "Cropping2D"):
            layers.append(node)
        elif type_name in UNTRACEABLE_OPERATIONS or keeps_aspect or not (keeps_size or type_name in RESIZING_LAYERS):
            return []
        node = producers.get(id(input_tensor))
    return layers if node else []
