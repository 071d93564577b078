import os
import signal
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from conftest import ROOT, make_solid_image, run_script, wait_until

from signs_and_steering import file_utils, image_io, video_io
from signs_and_steering.console import UserError
from signs_and_steering.steering import visualization
from signs_and_steering.steering.recording import write_recording


def read_video(path):
    """Return the metadata and the frames of a video, decoded independently of `video_io`."""
    reader = imageio_ffmpeg.read_frames(str(path))
    metadata = next(reader)
    return metadata, [np.frombuffer(frame, np.uint8).reshape(*metadata["size"][::-1], 3) for frame in reader]


def test_video_encodes_valid_frames_in_numeric_order():
    directory = Path("mon été v1.2")
    directory.mkdir()
    for index in range(25):
        (directory / f"{index}.jpg").write_bytes(image_io.encode_jpeg(make_solid_image((10 * index, 90, 20))))
    (directory / "25.jpg").write_bytes((directory / "0.jpg").read_bytes()[:800])
    for name in ("notes.txt", ".DS_Store", "._1.jpg"):
        (directory / name).write_text("not a frame")
    Path(f"{directory}.mp4").write_text("previous")
    assert "25.jpg" in run_script("video.py", "--fps=48", f"{directory}{os.sep}").stderr
    metadata, frames = read_video(f"{directory}.mp4")
    assert (metadata["codec"], metadata["pix_fmt"][:7], metadata["fps"]) == ("h264", "yuv420p", 48)
    assert [frame[..., 0].mean() for frame in frames] == pytest.approx(range(0, 250, 10), abs=4.9)
    assert Path(f"{directory}-1.mp4").read_text() == "previous"


def test_video_rejects_missing_or_empty_directory():
    assert "no directory run1" in run_script("video.py", "run1", expect_success=False).stderr
    Path("run1").mkdir()
    assert "no frames in run1" in run_script("video.py", "run1", expect_success=False).stderr
    assert os.listdir() == ["run1"]


@pytest.mark.parametrize("frame_count", [1, 300])
def test_write_video_keeps_existing_file_on_encoder_failure(frame_count):
    Path("run1.mp4").write_text("previous")
    odd_frame = make_solid_image(0, 33, 33)  # H.264 requires even dimensions.
    with pytest.raises(UserError, match=r"(?s)encoder failed.*not divisible by 2"):
        video_io.write_video(iter([odd_frame] * frame_count), Path("run1.mp4"), 60)
    assert os.listdir() == ["run1.mp4"]
    assert Path("run1.mp4").read_text() == "previous"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no process groups to send Ctrl-C to")
def test_video_reports_ctrl_c_as_interrupt():
    Path("run1").mkdir()
    Path("frame.jpg").write_bytes(image_io.encode_jpeg(make_solid_image(99)))
    for index in range(20_000):
        os.link("frame.jpg", f"run1/{index}.jpg")
    command = [sys.executable, ROOT / "video.py", "run1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until(lambda: any(Path().glob(f"{file_utils.TEMPORARY_PREFIX}*/run1.mp4")))
        os.killpg(process.pid, signal.SIGINT)  # A terminal signals the encoder too.
        assert process.communicate(timeout=30)[1].strip().endswith("Stopped.")
    assert (process.returncode, sorted(os.listdir())) == (130, ["frame.jpg", "run1"])


def test_overlay_draws_model_and_driver_paths(color_model_path):
    frames = [make_solid_image((110, 0, 30))] * 3  # The model steers right, and the driver left.
    write_recording(Path("laps"), [(row / 10, frames, (-0.3, 1, 0, 20)) for row in range(4)])
    run_script("video.py", "laps", "--overlay", color_model_path)
    metadata, frames = read_video("laps.mp4")
    assert (metadata["size"], len(frames)) == ((960, 480), 4)
    road = frames[0][50:300].astype(int)
    driver_columns, model_columns = (
        np.nonzero(np.abs(road - color).sum(axis=2) < 130)[1]
        for color in (visualization.DRIVER_COLOR, visualization.MODEL_COLOR)
    )
    assert driver_columns.mean() < 420 < 540 < model_columns.mean()
