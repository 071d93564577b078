import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, make_solid_image, run_script, save_image, wait_until
from sign_helpers import render_signs, run_ffmpeg, run_with_json

import util
from signs_and_steering import file_utils, video_io
from signs_and_steering.signs import annotation


def get_intervals(result):
    return [(sign["class_id"], round(sign["first_s"], 1), round(sign["last_s"], 1)) for sign in result["signs"]]


def find_annotated_times(path):
    """Return the times of the frames that have a box."""
    lower, upper = np.array(annotation.KNOWN_COLOR) + np.array([[-40], [40]])
    with video_io.open_video(Path(path)) as video:
        return [time_s for time_s, frame in video.frames if ((lower < frame) & (frame < upper)).all(2).sum() > 200]


def test_detection_lists_each_sign_once_in_rotated_video(capsys):
    def render_frame(index):
        stop_signs = [(14, 300 + 6 * index, 60, 40 + index)] if index < 25 else []
        no_entry_signs = [(17, 60, 200, 70), (17, 500, 200, 70)] if index >= 15 else []
        return np.rot90(render_signs(*stop_signs, *no_entry_signs))

    video_io.write_video(map(render_frame, range(40)), Path("sideways.mp4"), 25)
    run_ffmpeg("-display_rotation -90 -i sideways.mp4 -c copy rotated.mov")
    (result,) = run_with_json(capsys, Path("rotated.mov").rename("phone ü.MOV"))
    assert get_intervals(result) == [(14, 0, 1), (17, 0.6, 1.5), (17, 0.6, 1.5)]
    with video_io.open_video(Path(result["annotated"])) as video:
        assert (video.fps, [frame.shape for _, frame in video.frames]) == (25, [(400, 640, 3)] * 40)


@pytest.mark.parametrize(("fps", "repeat_count"), [(10, 4), (1, 1)])
def test_detection_lists_consecutive_signs_at_one_position(capsys, fps, repeat_count):
    class_ids = [14, 13, 17, 38, 4]
    frames = (render_signs((class_id, 80, 40, 60), size=(240, 160)) for class_id in np.repeat(class_ids, repeat_count))
    video_io.write_video(frames, Path("signs.mp4"), fps)
    first_indices = repeat_count * np.arange(5)
    expected_intervals = zip(class_ids, first_indices / fps, (first_indices + repeat_count - 1) / fps, strict=True)
    assert get_intervals(*run_with_json(capsys, "signs.mp4")) == list(expected_intervals)


def test_annotate_files_pads_odd_video_size():
    run_ffmpeg("-f lavfi -i testsrc=s=95x63:d=0.2 odd.gif")
    (result,) = annotation.annotate_files([Path("odd.gif")], lambda _: [], [], Path())
    with video_io.open_video(Path(result["annotated"])) as video:
        assert [frame.shape for _, frame in video.frames] == [(64, 96, 3)] * 5


def test_detection_reports_truncated_videos():
    rng = np.random.default_rng(0)
    video_io.write_video((util.generate_noise(rng, 64, 64, 30) for _ in range(100)), Path("complete.mp4"), 25)
    content = Path("complete.mp4").read_bytes()
    Path("half.mp4").write_bytes(content[: len(content) // 2])
    Path("stub.mp4").write_bytes(content[:300])
    result = run_script("sign_finder.py", "half.mp4", "stub.mp4")
    assert "half.mp4 is truncated" in result.stderr
    assert "stub.mp4: the file is not a video, or is damaged" in result.stderr
    assert "[mov" not in result.stderr and "h264" not in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no process groups to send Ctrl-C to")
def test_detection_leaves_no_process_after_ctrl_c():
    run_ffmpeg("-f lavfi -i testsrc=s=64x64:d=1 short.mp4")
    run_ffmpeg("-stream_loop 1000 -i short.mp4 -c copy long.mp4")
    command = [sys.executable, ROOT / "sign_finder.py", "long.mp4", "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until(lambda: any(Path("out").glob(f"{file_utils.TEMPORARY_PREFIX}*/*.mp4")), timeout_s=200)
        os.killpg(process.pid, signal.SIGINT)
        error_output = process.communicate(timeout=60)[1]
    assert error_output.strip().endswith("Stopped.") and "damaged" not in error_output
    assert (process.returncode, os.listdir("out")) == (130, [])
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_detection_skips_previous_output(capsys):
    user_files = ["clips/road-signs.mp4", "photos/road-signs.jpg", "runs/run1/frame.jpg"]
    for name in user_files[1:]:
        save_image(name, make_solid_image(99, 64, 64))
    Path("clips").mkdir()
    video_io.write_video(iter([make_solid_image(99, 64, 64)]), Path(user_files[0]), 25)
    save_image(file_utils.create_run_directory("signs") / "predictions.png", make_solid_image(99))
    for options in ([], ["--out", "out"], ["--out", "out"], []):
        assert [Path(result["file"]).as_posix() for result in run_with_json(capsys, ".", *options)] == user_files
    shutil.copy("photos/road-signs.jpg", "out-1/my-signs.jpg")
    assert Path("out-1/my-signs.jpg") in annotation.find_media_files([Path()])
    assert annotation.find_media_files([Path("out/frame-signs.jpg")]) == [Path("out/frame-signs.jpg")]
    assert len(annotation.find_media_files([Path("out")])) == 3
    assert annotation.find_media_files([Path("runs")]) == [Path("runs/run1/frame.jpg")]


@pytest.mark.parametrize(
    ("name", "expected_intervals", "expected_frame_count"),
    [
        ("five-signs.mp4", [(14, 0, 0.4), (13, 1.5, 1.9), (17, 3, 3.4), (38, 4.5, 4.9), (4, 6, 6.4)], 90),
        ("30-then-80.mp4", [(1, 0, 0.9), (5, 1.5, 2.4)], 30),
        ("vfr-missed.mp4", [(10, 5, 5.6)], 396),
        ("vfr-drift.mp4", [(10, 3, 3.9)], 180),
        ("lapse-1fps.mp4", [(10, 0, 0)], 2),
        ("anim.gif", [(10, 0, 0.5), (30, 1.4, 1.9)], 20),
        ("h264b.avi", [(10, 0, 0.5), (30, 1.4, 1.9)], 60),
        ("trimmed.mp4", [(30, 0.2, 0.7)], 24),
        ("longaudio.mkv", [(10, 0, 0.5), (30, 1.4, 1.9)], 60),
        ("hole.mp4", [(10, 0, 0.5), (30, 1.4, 1.9)], 60),
        ("anamorphic.mp4", [(10, 0, 0.5), (30, 1.4, 1.9)], 60),
    ],
)
def test_detection_on_sample_videos(sample_data, capsys, monkeypatch, name, expected_intervals, expected_frame_count):
    messages = []
    monkeypatch.setattr(video_io.console, "log", messages.append)
    (result,) = run_with_json(capsys, sample_data / "cases/videos" / name)
    assert get_intervals(result) == expected_intervals
    assert any("damaged" in message for message in messages) == (name == "hole.mp4")
    annotated_times_s = find_annotated_times(result["annotated"])
    expected_range_s = expected_intervals[0][1], expected_intervals[-1][2]
    assert (annotated_times_s[0], annotated_times_s[-1]) == pytest.approx(expected_range_s, abs=0.1)
    with video_io.open_video(Path(result["annotated"])) as video:
        shapes = [frame.shape for _, frame in video.frames]
    assert len(shapes) == expected_frame_count
    assert name != "anamorphic.mp4" or shapes[0] == (272, 480, 3)
