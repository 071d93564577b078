"""Decode and encode videos with ffmpeg, one frame at a time, in constant memory."""

import contextlib
import itertools
import math
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, NamedTuple

import imageio_ffmpeg
import numpy as np

from signs_and_steering import console, file_utils, image_io
from signs_and_steering.console import UserError

# The demuxers that may read a user's file. Playlist formats, which open other files and URLs, must never be added.
SUFFIXES_BY_FORMAT = {
    "mov": ".mp4 .m4v .mov .3gp .3g2 .f4v",
    "matroska": ".mkv .webm",
    "avi": ".avi",
    "mpegts": ".ts .mts .m2ts .m2t",
    "mpeg,mpegvideo": ".mpg .mpeg .vob .m2v",
    "flv,live_flv": ".flv",
    "asf": ".wmv .asf",
    "ogg": ".ogv",
    "mxf": ".mxf",
    "dv": ".dv",
    "h264,hevc,m4v": ".h264 .264 .h265 .265 .hevc",
    "gif,apng,webp_anim": ".apng",
}
VIDEO_SUFFIXES = set(" ".join(SUFFIXES_BY_FORMAT.values()).split())
ANIMATION_FORMATS = {"GIF", "PNG", "WEBP"}  # Pillow's names. The other images in a JPEG or TIFF are not frames.
MIN_FPS, MAX_VARIABLE_FPS, SINGLE_FRAME_FPS = 1, 60, 25
MAX_JITTER_S = 0.015
MAX_SIDE_PX = 8192
MAX_DECODER_DELAY_FRAMES = 4  # In AVI, B-frames delay every timestamp. A longer delay is a real gap at the start.
# ffmpeg skips damaged data and still succeeds. It also logs other errors for intact files, such as a webcam's MJPEG.
DAMAGE_PATTERN = re.compile(
    rb"corrupt decoded frame|Error submitting packet to decoder|Decoding error|LZW decode failed"
    rb"|partial file|File ended prematurely|EBML number"
    rb"|in#0/(?!mpegts).*corrupt input packet"  # Intact MPEG-TS files that were concatenated have these.
)


class Video(NamedTuple):
    fps: float
    frames: Iterator[tuple[float, np.ndarray]]  # The time in seconds, and the RGB frame.


def is_video(path: Path) -> bool:
    """Return whether `path` is an animated image, or has a video's suffix and is not an image."""
    if not path.is_file():  # A pipe can be read only once.
        return False
    try:
        with image_io.open_image(path) as image:
            return image.format in ANIMATION_FORMATS and getattr(image, "is_animated", False)
    except UserError:
        return path.suffix.lower() in VIDEO_SUFFIXES


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[Video]:
    """Decode `path` to upright, progressive frames of one size, with square pixels, at a constant rate.

    Frames are repeated to fill gaps, so their times are those that a player shows. Damage is logged on exit.
    """
    width, height, start_s = _probe_first_frame(path)
    fps, duration_s = _probe_timing(path)
    # If the aspect ratio changes midstream, the later frames are letterboxed. The tolerance absorbs rounding.
    fit_width = f"if(lt(dar,0.99*{width}/{height}),{height}*dar,{width})"
    fit_height = f"if(gt(dar,1.01*{width}/{height}),{width}/dar,{height})"
    filters = f"yadif=deint=interlaced,scale='{fit_width}':'{fit_height}',format=rgb24,pad={width}:{height}:-1:-1"
    if start_s < MAX_DECODER_DELAY_FRAMES / fps:
        filters += f",setpts=PTS-{start_s:f}/TB"
    # The fps filter holds a frame until the next is due. -fps_mode fills the gaps before and between its instances.
    options = ["-vf", f"{filters},fps={fps}:eof_action=pass", "-fps_mode", "cfr", "-r", str(fps), "-f", "rawvideo"]
    total = math.ceil(duration_s * fps)
    with tempfile.TemporaryFile() as log_file:
        with (
            _start_decoder(path, options, log_file) as (decoder, output),
            console.create_progress_bar(path.name, "frame", _read_frames(output, width, height), total) as frames,
        ):
            yield Video(fps, ((index / fps, frame) for index, frame in enumerate(frames)))
            has_failed = not output.read(1) and decoder.wait() != 0
        log_file.seek(0)
        if has_failed or any(map(DAMAGE_PATTERN.search, log_file)):
            console.log(f"{path} is truncated or damaged. Only the frames that could be decoded were used.")


def read_comment(path: Path) -> str:
    """Return the comment in a video's metadata, or an empty string if it has none or cannot be read."""
    with _start_decoder(path, ["-c", "copy", "-frames:v", "0", "-f", "ffmetadata"]) as (_, output):
        comments = (line.removeprefix(b"comment=") for line in output if line.startswith(b"comment="))
        return next(comments, b"").decode(errors="replace").strip()


def write_video(frames: Iterator[np.ndarray], path: Path, fps: float, comment: str = "") -> int:
    """Encode RGB `frames` as H.264, and return the frame count."""
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    if (first_frame := next(frames, None)) is None:
        raise UserError(f"cannot write {path}: there are no frames")
    frame_count, options = 0, ["-pix_fmt", "yuv420p", "-movflags", "+faststart", "-metadata", f"comment={comment}"]
    with file_utils.write_atomically(path) as temporary_path:
        writer = FFMPEG_VideoWriter(
            str(temporary_path.absolute()), first_frame.shape[1::-1], fps, preset="superfast", ffmpeg_params=options
        )
        encoder = writer.proc
        try:
            for frame in itertools.chain([first_frame], frames):
                try:
                    encoder.stdin.write(np.ascontiguousarray(frame).data)
                except OSError:  # A failed encoder closes its pipe. Its error is reported below.
                    break
                frame_count += 1
            _, error_output = encoder.communicate()  # moviepy's `close` ignores this and the exit status.
        finally:
            encoder.kill()
            encoder.wait()
            with contextlib.suppress(OSError):  # Closing flushes any buffered frames into the broken pipe.
                encoder.stdin.close()
            writer.proc = None
        if encoder.returncode:
            details = error_output.decode(errors="replace").strip()[:600]
            raise UserError(f"cannot write {path}: the encoder failed.\n{details}")
    return frame_count


@contextlib.contextmanager
def _start_decoder(
    path: Path, options: list[str], log_file: IO[bytes] | int = subprocess.DEVNULL
) -> Iterator[tuple[subprocess.Popen, IO[bytes]]]:
    """Run ffmpeg on the first video stream of `path` that is not cover art. Yield the process and its output."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-loglevel", "warning", "-max_error_rate", "1"]
    command += ["-protocol_whitelist", "file", "-format_whitelist", ",".join(SUFFIXES_BY_FORMAT)]
    command += ["-i", f"file:{path.absolute()}", "-map", "0:V:0", *options, "pipe:1"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log_file) as process:
        try:
            assert process.stdout
            yield process, process.stdout
        finally:
            process.kill()
            process.wait()


def _read_frames(stream: IO[bytes], width: int, height: int) -> Iterator[np.ndarray]:
    while len(content := stream.read(3 * width * height)) == 3 * width * height:
        yield np.frombuffer(content, np.uint8).reshape(height, width, 3)


def _parse_framecrc(lines: Iterator[bytes]) -> tuple[dict[str, str], Iterator[int]]:
    """Parse ffmpeg's framecrc format into its header fields, and each packet's decoding timestamp."""
    header: dict[str, str] = {}
    for line in lines:
        if not line.startswith(b"#"):
            return header, (int(row.split(b",")[1]) for row in itertools.chain([line], lines))
        name, _, value = line.decode().partition(" 0: ")
        header[name.removeprefix("#")] = value.strip()
    return {}, iter([])


def _probe_first_frame(path: Path) -> tuple[int, int, float]:
    """Return the upright width and height, one of them enlarged to make the pixels square, and the time in seconds."""
    with _start_decoder(path, ["-frames:v", "1", "-enc_time_base", "demux", "-f", "framecrc"]) as (_, output):
        header, timestamps = _parse_framecrc(output)
        timestamp = next(timestamps, 0)
    if not header:
        raise UserError(f"{path}: {_diagnose_unreadable(path)}")
    width, height = map(int, header["dimensions"].split("x"))
    pixel_aspect = Fraction(header["sar"]) or 1
    if pixel_aspect > 1:
        width = 2 * round(width * pixel_aspect / 2)
    elif pixel_aspect < 1:
        height = 2 * round(height / pixel_aspect / 2)
    if max(width, height) > MAX_SIDE_PX:
        raise UserError(f"{path}: its frames are {width}x{height}, over the limit of {MAX_SIDE_PX:,} pixels on a side")
    return width, height, float(timestamp * Fraction(header["tb"]))


def _probe_timing(path: Path) -> tuple[float, float]:
    """Return a constant frame rate that suits the fastest part of the video, and its approximate duration in seconds.

    This reads every timestamp, without decoding, because a header gives only the average or the initial rate.
    """
    with _start_decoder(path, ["-c", "copy", "-f", "framecrc"]) as (_, output):
        header, timestamps = _parse_framecrc(output)
        histogram = Counter(end - start for start, end in itertools.pairwise(timestamps) if end > start)
    if not histogram:
        return SINGLE_FRAME_FPS, 0
    intervals_s = np.array(list(histogram), float) * float(Fraction(header["tb"]))
    counts = np.array(list(histogram.values()))
    # Average the shortest common intervals. Timestamps are rounded, so 30 fps can be a mix of 33 and 34 ms.
    short_s = np.quantile(intervals_s, 0.02, weights=counts, method="inverted_cdf")
    is_short = intervals_s < short_s + min(short_s / 2, MAX_JITTER_S)
    peak_fps = 1 / np.average(intervals_s[is_short], weights=counts[is_short])
    duration_s = float(intervals_s @ counts)
    fps = min(peak_fps, max(MAX_VARIABLE_FPS, counts.sum() / duration_s))
    fps *= math.ceil(MIN_FPS / fps - 1e-6)  # Repeat each frame of a slower video an integer number of times.
    return round(float(fps), 2), duration_s  # moviepy's encoder takes two decimals.


def _diagnose_unreadable(path: Path) -> str:
    with tempfile.TemporaryFile() as log_file:
        with _start_decoder(path, ["-loglevel", "error", "-frames:v", "0", "-f", "null"], log_file) as (decoder, _):
            decoder.wait()
        log_file.seek(0)
        if b"matches no streams" in log_file.readline():  # A damaged header would have logged an error before.
            return "the file has no video stream"
    try:
        return file_utils.diagnose_lfs_pointer(path) or "the file is not a video, or is damaged"
    except OSError as error:
        return str(error.strerror)
