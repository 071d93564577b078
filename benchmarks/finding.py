"""Measure sign_finder.py's throughput on images, a large photo and a video, with and without detection.

python -m benchmarks.finding GTSDB_DIRECTORY
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from signs_and_steering import backend, image_io, video_io
from signs_and_steering.signs import annotation
from signs_and_steering.signs.classifier import load_classifier
from signs_and_steering.signs.detection_data import AnnotatedImage, read_gtsdb
from signs_and_steering.signs.detector import detect_signs, load_detector

VIDEO_FPS = 25
VIDEO_DURATION_S = 30


def measure_throughput(item_count: int, workload: Callable[[], object]) -> float:
    """Return the items per second of `workload`, which processes `item_count` items."""
    start_s = time.perf_counter()
    workload()
    return item_count / (time.perf_counter() - start_s)


def generate_zoom_frames(examples: list[AnnotatedImage]) -> Iterator[np.ndarray]:
    """Yield one second of 1280x720 frames for each example, which zoom into its image."""
    for example in examples:
        image = example.read_image()
        for step in range(VIDEO_FPS):
            yield image_io.resize_image(image[2 * step : 800 - 2 * step, 3 * step : 1360 - 3 * step], 1280, 720)


def main() -> None:
    _, examples = read_gtsdb(Path(sys.argv[1]))
    classifier = load_classifier("pretrained")
    detect = functools.partial(detect_signs, load_detector(), classifier)

    def print_throughput(label: str, item_count: int, workload: Callable[[annotation.DetectFunction], object]) -> None:
        rate = measure_throughput(item_count, lambda: workload(detect))
        baseline_rate = measure_throughput(item_count, lambda: workload(lambda _: []))
        print(f"{label}: {rate:.1f} per second, and {baseline_rate:.1f} without detection")

    def detect_in_examples(detect: annotation.DetectFunction) -> list:
        return list(map(detect, backend.prefetch_items(example.read_image() for example in examples)))

    def annotate_paths(paths: list[Path], output_directory: Path, detect: annotation.DetectFunction) -> list[dict]:
        return list(annotation.annotate_files(paths, detect, classifier.class_names, output_directory))

    for example in examples[:5]:  # Warm up.
        detect(example.read_image())
    print_throughput("images, decoded", len(examples), detect_in_examples)
    with tempfile.TemporaryDirectory() as directory:
        photo_path, video_path = Path(directory, "large.jpg"), Path(directory, "video.mp4")
        Image.fromarray(image_io.resize_image(examples[1].read_image(), 4000, 3000)).save(photo_path)
        frame_count = video_io.write_video(generate_zoom_frames(examples[:VIDEO_DURATION_S]), video_path, VIDEO_FPS)
        for label, item_count, paths in (
            ("images, annotated", len(examples), [example.path for example in examples]),
            ("12-megapixel photos, annotated", 5, [photo_path] * 5),
            ("video frames, annotated", frame_count, [video_path]),
        ):
            print_throughput(label, item_count, functools.partial(annotate_paths, paths, Path(directory)))


if __name__ == "__main__":
    main()
