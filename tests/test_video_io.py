import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import make_solid_image
from PIL import Image
from sign_helpers import run_ffmpeg

import util
from signs_and_steering import video_io
from signs_and_steering.console import UserError

FRAME_COUNT, LEVEL_STEP = 20, 10


def render_frame(index):
    """Render a 96x64 frame whose gray level encodes `index`, with a red 32x32 square at the top left."""
    frame = make_solid_image(20 + LEVEL_STEP * index, 96, 64)
    frame[:32, :32] = (220, 20, 20)
    return frame


def get_frame_index(frame):
    return round((frame[-12:-4, -12:-4].mean() - 20) / LEVEL_STEP)


def get_square_box(frame):
    rows, columns = np.nonzero(frame[..., 0].astype(int) - frame[..., 1] > 100)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def decode_video(path):
    with video_io.open_video(Path(path)) as video:
        times_s, frames = zip(*video.frames, strict=True)
    return video.fps, times_s, frames


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "source.mp4"
    video_io.write_video(map(render_frame, range(FRAME_COUNT)), path, 25)
    return path


@pytest.fixture(autouse=True)
def source_copy(temporary_cwd, source_path):
    shutil.copy(source_path, "source.mp4")


@pytest.mark.parametrize(
    "conversion",
    [
        "-c:v libaom-av1 -cpu-used 8 av1.mkv",
        "-c:v libvpx-vp9 vp9.webm",
        "-pix_fmt yuv420p10le 10-bit.mp4",
        "-c:v mjpeg full-range.avi",
        "-c:v libx264 -bf 2 b-frames.avi",
        "-c:v libx264 camcorder.m2ts",
        "-c:v libx264 -vf setfield=tff -flags +ildct+ilme interlaced.MTS",
        "-q:v 2 flash.flv",
        "-q:v 2 program.mpg",
        "-q:v 2 windows.wmv",
        "-q:v 8 theora.ogv",
        "raw.h264",
        "-c copy -output_ts_offset 1000 start-time.mkv",
        "-c copy -output_ts_offset 95443 timestamp-wrap.ts",
        "-f lavfi -i sine=d=3 long-audio.mkv",
        "-f lavfi -i color=s=640x480:d=0.04 -map 1 -map 0 -c:v:0 png -disposition:v:0 attached_pic cover-art.mp4",
        "-vf setsar=1,scale=48:64 anamorphic.mp4",
        "-vf split[a][b];[a]palettegen[p];[b][p]paletteuse animated.gif",
        "-f apng animated.png",
        "-lossless 1 animated.webp",
    ],
    ids=lambda conversion: conversion.split()[-1],
)
def test_open_video_decodes_format(conversion, capfd):
    run_ffmpeg(f"-i source.mp4 {conversion}")
    capfd.readouterr()
    path = Path(conversion.split()[-1])
    fps, times_s, frames = decode_video(path)
    assert video_io.is_video(path)
    assert (fps, times_s) == (25, pytest.approx(np.arange(FRAME_COUNT) / 25))
    assert list(map(get_frame_index, frames)) == list(range(FRAME_COUNT))
    assert (frames[5].shape, get_square_box(frames[5])) == ((64, 96, 3), pytest.approx([0, 0, 32, 32], abs=1))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("stored_size", ["96:64", "48:64", "96:32"])
@pytest.mark.parametrize(
    ("rotation_deg", "expected_shape", "expected_box"),
    [(90, (96, 64, 3), [0, 64, 32, 96]), (180, (64, 96, 3), [64, 32, 96, 64])],
)
def test_open_video_applies_rotation_and_pixel_aspect(stored_size, rotation_deg, expected_shape, expected_box):
    run_ffmpeg(f"-i source.mp4 -vf setsar=1,scale={stored_size} stored.mp4")
    run_ffmpeg(f"-display_rotation {rotation_deg} -i stored.mp4 -c copy rotated.mov")
    frame = decode_video("rotated.mov")[2][0]
    assert (frame.shape, get_square_box(frame)) == (expected_shape, pytest.approx(expected_box, abs=1))


def test_open_video_deinterlaces():
    frames = (np.roll(render_frame(0), 3 * index, axis=1) for index in range(FRAME_COUNT))
    video_io.write_video(frames, Path("moving.mp4"), 50)
    run_ffmpeg("-i moving.mp4 -vf interlace=lowpass=off -flags +ildct+ilme -crf 5 interlaced.ts")
    red = decode_video("interlaced.ts")[2][5][4:28, :, 0].astype(int)
    assert np.abs(np.diff(red, axis=0)).max() < 50  # Combing would alternate between the square and the background.


def test_open_video_keeps_odd_size():
    run_ffmpeg("-i source.mp4 -vf format=yuv444p,crop=95:63:0:0,format=yuv420p -c:v libvpx-vp9 odd.webm")
    frames = decode_video("odd.webm")[2]
    assert (frames[-1].shape, get_frame_index(frames[-1])) == ((63, 95, 3), FRAME_COUNT - 1)


def test_open_video_letterboxes_after_size_change(capfd):
    run_ffmpeg("-i source.mp4 -vf crop=64:64:0:0,scale=128:128 -c:v libx264 square.ts")
    run_ffmpeg("-i source.mp4 -c:v libx264 wide.ts")
    Path("joined.ts").write_bytes(Path("wide.ts").read_bytes() + Path("square.ts").read_bytes())
    frames = decode_video("joined.ts")[2]
    assert [frame.shape for frame in frames] == [(64, 96, 3)] * 2 * FRAME_COUNT
    assert get_square_box(frames[-1]) == pytest.approx([16, 0, 48, 32], abs=1)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("source_fps", "expected_fps"), [("240", 240), ("30000/1001", 29.97), ("1", 1), ("0.2", 1)])
def test_open_video_keeps_duration_at_any_rate(source_fps, expected_fps):
    run_ffmpeg(f"-r {source_fps} -i source.mp4 retimed.mp4")
    fps, _, frames = decode_video("retimed.mp4")
    repeat_count = 5 if source_fps == "0.2" else 1
    assert (fps, list(map(get_frame_index, frames))) == (expected_fps, np.repeat(range(20), repeat_count).tolist())


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_open_video_resamples_variable_rate(suffix):
    run_ffmpeg(f"-i source.mp4 -vf setpts='if(lt(N,15),N,15+(N-15)/25)/TB' -fps_mode vfr -bf 0 variable{suffix}")
    fps, _, frames = decode_video(f"variable{suffix}")
    assert (fps, list(map(get_frame_index, frames))) == (25, [*np.repeat(range(15), 25), *range(15, 20)])


def test_open_video_keeps_short_last_frame():
    run_ffmpeg("-i source.mp4 -vf setpts=N*2/TB -frames:v 3 -fps_mode vfr -bf 0 slides.mp4")
    assert list(map(get_frame_index, decode_video("slides.mp4")[2])) == [0, 0, 1, 1, 2]


def test_open_video_keeps_delay_after_audio_start():
    run_ffmpeg("-itsoffset 1 -i source.mp4 -f lavfi -i sine=d=2 -c:v copy -c:a pcm_s16le delayed.mkv")
    assert list(map(get_frame_index, decode_video("delayed.mkv")[2])) == [0] * 25 + list(range(FRAME_COUNT))


def test_open_video_decodes_single_frame():
    run_ffmpeg("-i source.mp4 -frames:v 1 single.mp4")
    assert decode_video("single.mp4")[1] == (0,)


@pytest.mark.parametrize("name", ["-i.mp4", "100%d %s.mp4", "12:30.mp4", "concat:a|b.mp4", "it's [ü];#?.mp4"])
def test_video_io_accepts_any_file_name(name):
    if os.name == "nt" and set(name) & set(":?"):
        pytest.skip("Windows does not allow this name")
    video_io.write_video(map(render_frame, range(3)), Path(name), 25, comment="a comment")
    assert (len(decode_video(name)[2]), video_io.read_comment(Path(name))) == (3, "a comment")


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
@pytest.mark.parametrize("name", ["playlist.mp4", "playlist.m3u8"])
def test_open_video_rejects_playlist(playlist, name):
    run_ffmpeg("-i source.mp4 -c copy other.ts")
    Path(name).write_text(playlist)
    with pytest.raises(UserError, match=f"{name}: the file is not a video"):
        decode_video(name)


@pytest.mark.parametrize(
    ("conversion", "expected_error"),
    [
        ("-f lavfi -i sine=d=1", "has no video stream"),
        ("-f lavfi -i sine=d=1 -f lavfi -i color=d=0.04 -c:v png -disposition:v attached_pic", "has no video stream"),
        ("-i source.mp4 -vf scale=960:64,setsar=10", "9600x64, over the limit"),
    ],
    ids=["audio", "audio with cover art", "too wide"],
)
def test_open_video_names_cause_of_rejection(conversion, expected_error):
    run_ffmpeg(f"{conversion} input.mp4")
    with pytest.raises(UserError, match=expected_error):
        decode_video("input.mp4")


def test_open_video_rejects_missing_file():
    with pytest.raises(UserError, match=r"missing\.mp4: No such file"):
        decode_video("missing.mp4")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".flv", ".ts", ".gif"])
def test_open_video_reports_truncation(suffix, capfd):
    rng = np.random.default_rng(0)
    video_io.write_video((util.generate_noise(rng, 64, 64, 30) for _ in range(100)), Path("noise.mp4"), 25)
    run_ffmpeg(f"-i noise.mp4 -movflags +faststart -q:v 2 complete{suffix}")
    content = Path(f"complete{suffix}").read_bytes()
    Path(f"half{suffix}").write_bytes(content[: len(content) // 2])
    assert 30 < len(decode_video(f"half{suffix}")[2]) < 60
    (message,) = capfd.readouterr().err.splitlines()
    assert message.startswith(f"half{suffix} is truncated or damaged")


def test_open_video_stops_decoder_on_interrupt(capfd):
    run_ffmpeg("-stream_loop 50 -i source.mp4 -c copy long.mp4")
    children = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt), video_io.open_video(Path("long.mp4")) as video:
        next(video.frames)
        (decoder,) = set(psutil.Process().children()) - children
        raise KeyboardInterrupt
    assert (decoder.is_running(), capfd.readouterr().err) == (False, "")


@pytest.mark.parametrize(
    ("name", "image_format", "frame_count", "expected_result"),
    [
        ("still.gif", "GIF", 1, False),
        ("still.png", "PNG", 1, False),
        ("still.webp", "WEBP", 1, False),
        ("with-depth-map.jpg", "MPO", 2, False),
        ("pages.tif", "TIFF", 2, False),
        ("misnamed.mp4", "PNG", 1, False),
        ("misnamed.jpg", "GIF", 2, True),
    ],
)
def test_is_video_detects_animation(name, image_format, frame_count, expected_result):
    first, *others = (Image.fromarray(render_frame(index)) for index in range(frame_count))
    first.save(name, image_format, save_all=True, append_images=others)
    assert video_io.is_video(Path(name)) == expected_result


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_open_video_keeps_animation_delays(suffix):
    first, *others = (Image.fromarray(render_frame(index)) for index in range(3))
    first.save(f"loop{suffix}", save_all=True, append_images=others, duration=[100, 500, 200], loop=0, lossless=True)
    fps, _, frames = decode_video(f"loop{suffix}")
    assert (fps, list(map(get_frame_index, frames))) == (10, [0, 1, 1, 1, 1, 1, 2, 2])
