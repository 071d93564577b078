"""Run everything offline, in about two minutes: train a steering model, drive a new track, classify and detect signs.

python demo.py

All output is written to a new directory under runs/.
"""

import subprocess
import sys
from pathlib import Path

import cv2
from PIL import Image

from signs_and_steering import cli, console, file_utils, image_io
from signs_and_steering.simulation.client import find_free_port
from signs_and_steering.simulation.track import Track

TRAINING_TRACK_IDS = (1000, 1001, 1002, 1003, 1004, 1005)
TEST_TRACK_ID = 0
ROADSIDE_SIGNS = {"14-*": (1060, 90, 130), "13-*": (150, 140, 90), "17-*": (840, 180, 44)}  # Left, top and size.


def echo_command(script: str, *arguments: object) -> list[str]:
    """Print a command as the user would type it, and return its argument list."""
    print(f"\n$ {console.format_command(script, *arguments)}")
    return [sys.executable, str(console.SCRIPT_DIRECTORY / script), *map(str, arguments)]


def run_script(script: str, *arguments: object) -> None:
    if exit_code := subprocess.run(echo_command(script, *arguments)).returncode:
        raise console.UserError(f"{script} failed with exit code {exit_code}")


def render_roadside_signs(path: Path) -> None:
    """Save a frame of a built-in track, with some of the signs in new_images/ on posts."""
    track = Track(TEST_TRACK_ID)
    image = image_io.resize_image(track.render_frame(track.points[0], track.headings_rad[0]), 1280, 640)
    for pattern, (left, top, size) in ROADSIDE_SIGNS.items():
        (sign_path,) = (console.SCRIPT_DIRECTORY / "new_images").glob(pattern)
        cv2.line(image, (left + size // 2, top), (left + size // 2, top + 2 * size), (90, 90, 90), size // 16)
        image[top : top + size, left : left + size] = image_io.resize_image(image_io.read_image(sign_path), size, size)
    Image.fromarray(image).save(path)


def run_demo(directory: Path, laps: float = 0.4, epochs: int = 2) -> None:
    recording, model_path, frames = directory / "laps", directory / "model.h5", directory / "drive"
    run_script("simulator.py", "--record", recording, "--track", *TRAINING_TRACK_IDS, "--laps", laps)
    run_script(
        "model.py", "--data", recording, "--epochs", epochs, "--model", model_path, "--out", directory / "training"
    )
    port = find_free_port()  # Another drive.py may be using the default.
    with subprocess.Popen(echo_command("drive.py", model_path, frames, "--speed", 25, "--port", port)) as server:
        try:
            run_script("simulator.py", "--track", TEST_TRACK_ID, "--laps", laps, "--port", port)
        finally:
            server.terminate()
    run_script("video.py", "--fps", 25, frames, "--overlay", model_path)
    run_script("sign_classifier.py", "--predict", "new_images", "--out", directory / "signs")
    render_roadside_signs(directory / "street.png")
    run_script("sign_finder.py", directory / "street.png", "--out", directory / "found")
    print(
        "\nOpen these:\n"
        f"  {frames}.mp4, the model driving a track that it did not train on\n"
        f"  {directory / 'signs' / 'top5.jpg'}, the top-5 predictions for each sign\n"
        f"  {directory / 'found' / 'street-signs.jpg'}, the signs detected in a street"
    )


@cli.define_command
def main(arguments: list[str]) -> None:
    cli.create_parser(__doc__).parse_args(arguments)
    run_demo(file_utils.create_run_directory("demo"))


if __name__ == "__main__":
    main()
