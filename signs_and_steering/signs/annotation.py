"""Detect signs in image and video files, and write annotated copies."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from signs_and_steering import backend, console, file_utils, fonts, image_io, video_io
from signs_and_steering.console import UserError
from signs_and_steering.signs import prediction, tracking
from signs_and_steering.signs.detector import Detection

type DetectFunction = Callable[[np.ndarray], list[Detection]]

OUTPUT_PATTERN = r".*-signs(-\d+)?\.(jpg|mp4)"
RUN_DIRECTORY_GLOB = f"runs/*-{8 * '[0-9]'}-{6 * '[0-9]'}*"  # See `file_utils.create_run_directory`.
OUTPUT_COMMENT = "Annotated by signs-and-steering"  # In a copy's metadata, this tells it from a user's own file.
MIN_DETECTION_FPS = 12  # The frames between two detections reuse the last boxes.
UNKNOWN_SIGN = "Unknown sign"
KNOWN_COLOR, UNKNOWN_COLOR = (60, 255, 90), (255, 200, 40)


def find_media_files(paths: list[Path]) -> list[Path]:
    """Expand patterns and directories into images and videos. Skip the output of previous runs in subdirectories."""
    file_paths, skipped_count = [], 0
    for path in itertools.chain(*map(file_utils.expand_glob, paths)):
        for file_path in prediction.find_input_files([path], image_io.IMAGE_SUFFIXES | video_io.VIDEO_SUFFIXES):
            if path in file_path.parents[1:] and _is_previous_output(file_path, path):
                skipped_count += 1
            else:
                file_paths.append(file_path)
    if skipped_count:
        console.log(
            f"Skipped the output of previous runs: {skipped_count:,} of {skipped_count + len(file_paths):,} files."
        )
    return file_paths


def annotate_files(
    paths: list[Path], detect: DetectFunction, class_names: list[str], output_directory: Path
) -> Iterator[dict]:
    """Yield the `--json` result of each readable file, and write its annotated copy in `output_directory`."""
    inputs = backend.prefetch_items(_read_inputs(paths))
    for path, image in console.create_progress_bar("Detecting", "file", inputs, len(paths)):
        output_path = output_directory / f"{path.stem[:50]}-signs{'.mp4' if image is None else '.jpg'}"
        if output_path.exists():  # Files in different directories can have the same name.
            (output_path,) = file_utils.find_unused_paths(output_path)
        with console.skip_on_error():
            if image is None:
                signs = _annotate_video(path, detect, class_names, output_path)
            else:
                signs = _annotate_image(image, detect, class_names, output_path)
            yield {"file": str(path), "signs": signs, "annotated": str(output_path)}


def format_result(result: dict) -> str:
    lines = [console.sanitize_text(result["file"]) + ("" if result["signs"] else ": no sign found")]
    for sign in result["signs"]:
        location = "{first_s:.1f} to {last_s:.1f} s".format(**sign) if "first_s" in sign else f"at {sign['box']}"
        class_id = "" if sign["class_id"] is None else sign["class_id"]
        lines.append(f"  {sign['probability']:4.0%}  {class_id:>2}  {sign['name']}, {location}")
    return "\n".join(lines)


def draw_detections(image: np.ndarray, detections: list[Detection], class_names: list[str]) -> np.ndarray:
    """Return a copy of `image` with boxes. Labels are beside them, since signs are often stacked vertically."""
    image, (height, width) = image.copy(), image.shape[:2]
    font_px = max(12, round(max(height, width) / 60))
    line_px = math.ceil(font_px / 10)
    for detection in detections:
        sign = _serialize_detection(detection, class_names)
        left, top, right, bottom = sign["box"]
        color = UNKNOWN_COLOR if detection.class_id is None else KNOWN_COLOR
        cv2.rectangle(image, (left - line_px, top - line_px), (right + line_px, bottom + line_px), color, line_px)
        text = fonts.get_class_label(sign["name"], sign["class_id"])
        label = _render_label(text, font_px, color)[:height, :width]
        label_height, label_width = label.shape[:2]
        x = right + line_px if right + line_px + label_width <= width else max(0, left - line_px - label_width)
        y = min(top, height - label_height)
        image[y : y + label_height, x : x + label_width] = label
    return image


def _is_previous_output(path: Path, root: Path) -> bool:
    """Return whether `path` is in a run directory below `root`, or is an annotated copy."""
    subdirectories = path.parents[: path.parents.index(root)]
    if any(directory.absolute().match(RUN_DIRECTORY_GLOB) for directory in subdirectories):
        return True
    if not re.fullmatch(OUTPUT_PATTERN, path.name, re.DOTALL):
        return False
    if path.suffix == ".mp4":
        return video_io.read_comment(path) == OUTPUT_COMMENT
    with suppress(UserError), image_io.open_image(path) as image:
        return image.info.get("comment") == OUTPUT_COMMENT.encode()
    return False


def _read_inputs(paths: list[Path]) -> Iterator[tuple[Path, np.ndarray | None]]:
    """Yield each readable path with its decoded image, or with None for a video."""
    for path in paths:
        with console.skip_on_error():
            yield path, None if video_io.is_video(path) else image_io.read_image(path, max_side_px=None)


def _annotate_image(image: np.ndarray, detect: DetectFunction, class_names: list[str], output_path: Path) -> list[dict]:
    detections = detect(image)
    Image.fromarray(draw_detections(image, detections, class_names)).save(
        output_path, quality=90, comment=OUTPUT_COMMENT
    )
    return [_serialize_detection(detection, class_names) for detection in detections]


def _annotate_video(path: Path, detect: DetectFunction, class_names: list[str], output_path: Path) -> list[dict]:
    def annotate_frames(frames: Iterator[tuple[float, np.ndarray]]) -> Iterator[np.ndarray]:
        for index, (time_s, frame) in enumerate(frames):
            if index % detection_stride == 0:
                detections = detect(frame)
                tracker.add_frame(detections, time_s)
            if detections:
                frame = draw_detections(frame, detections, class_names)
            yield _pad_to_even_size(frame)

    with video_io.open_video(path) as video, closing(backend.prefetch_items(video.frames)) as frames:
        detection_stride = max(1, int(video.fps / MIN_DETECTION_FPS))
        tracker = tracking.SignTracker(interval_s=detection_stride / video.fps)
        video_io.write_video(annotate_frames(frames), output_path, video.fps, OUTPUT_COMMENT)
    return [
        _serialize_detection(detection, class_names) | {"first_s": round(first_s, 2), "last_s": round(last_s, 2)}
        for first_s, last_s, detection in tracker.list_signs()
    ]


def _pad_to_even_size(frame: np.ndarray) -> np.ndarray:
    """Repeat the last row or column if their count is odd, which H.264 does not allow."""
    bottom, right = frame.shape[0] % 2, frame.shape[1] % 2
    return cv2.copyMakeBorder(frame, 0, bottom, 0, right, cv2.BORDER_REPLICATE) if bottom or right else frame


def _serialize_detection(detection: Detection, class_names: list[str]) -> dict:
    return {
        "box": detection.box.round().astype(int).tolist(),
        "class_id": detection.class_id,
        "name": UNKNOWN_SIGN if detection.class_id is None else class_names[detection.class_id],
        "probability": detection.probability,
    }


@functools.lru_cache(256)
def _render_label(text: str, font_px: int, color: tuple[int, int, int]) -> np.ndarray:
    mask = Image.fromarray(fonts.render_text(text, font_px))
    label = Image.new("RGB", (mask.width + font_px // 2, max(mask.height, round(1.3 * font_px))), color)
    label.paste("black", (font_px // 4, (label.height - mask.height) // 2), mask)
    return np.asarray(label)
