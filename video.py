"""Encode the frames of a run, in order, as an H.264 video that browsers can play.

python video.py --fps=48 run1              write run1.mp4
python video.py run1 --overlay model.h5    also draw the model's path and its saliency
"""

import contextlib
import os
from collections.abc import Generator
from pathlib import Path

import numpy as np

from signs_and_steering import backend, cli, console, file_utils, video_io
from signs_and_steering.console import UserError
from signs_and_steering.image_io import IMAGE_SUFFIXES
from signs_and_steering.steering import models, visualization
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.recording import read_recording, walk_logs

type Telemetry = dict[str, float]
type FrameEntry = tuple[str | Path, Telemetry]  # A str takes much less memory than a Path, which matters in long runs.


def list_frames(directory: Path) -> list[FrameEntry]:
    """List the frames in `directory`, or the center frames of the recordings under it."""
    if not directory.exists():
        raise UserError(f"there is no directory {directory}")
    if directory.is_file() or any(walk_logs(directory)):
        recording = read_recording([directory], validate_sides=False)
        rows = zip(recording.frame_paths[:, 0], recording.steering, recording.speed_mph, strict=True)
        return [(path, {"driver": steering, "speed_mph": speed_mph}) for path, steering, speed_mph in rows]
    names = [name for name in os.listdir(directory) if name[0] != "." and Path(name).suffix.lower() in IMAGE_SUFFIXES]
    if not names:
        command = console.format_command("drive.py", "pretrained", "run1")
        raise UserError(f"there are no frames in {directory}. To save some: {command}")
    names.sort(key=file_utils.get_natural_sort_key)
    return [(os.path.join(directory, name), {}) for name in names]


def decode_frames(entries: list[FrameEntry]) -> Generator[tuple[np.ndarray, Telemetry]]:
    errors = console.ErrorCollector()
    with console.create_progress_bar("Encoding", "frame", entries) as bar:
        for path, telemetry in bar:
            with errors:
                yield read_frame(Path(path)), telemetry
    errors.log_summary("files that are not valid frames")


@cli.define_command
def main(arguments: list[str]) -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("directory", type=Path, metavar="DIR", help="frames that drive.py saved, or a recording")
    parser.add_argument("--fps", type=cli.make_range_type(0.1, 1000, float), default=60, help="default: 60")
    parser.add_argument("--overlay", metavar="MODEL", help="a model file, or the word: pretrained")
    models.add_third_party_arguments(parser)
    args = parser.parse_args(arguments)
    if (args.rescale or args.prepare) and not args.overlay:
        parser.error("--rescale and --prepare require --overlay")
    decoded = decode_frames(list_frames(args.directory))
    directory = args.directory.resolve() if args.directory.name in ("", "..") else args.directory
    video_path = directory.parent / f"{directory.name}.mp4"
    file_utils.check_writable(video_path)
    if args.overlay:
        backend.optimize_for_single_frames()
        model, _ = models.load_steering_model(args.overlay, args.rescale, args.prepare)
        visualizer = visualization.VisualBackProp(model)
        frames = (visualization.render_video_frame(visualizer, frame, telemetry) for frame, telemetry in decoded)
    else:
        frames = (frame for frame, _ in decoded)
    with contextlib.closing(decoded):  # This also clears the progress bar on Ctrl-C.
        print(f"Wrote {video_io.write_video(frames, video_path, args.fps):,} frames to {video_path}.")


if __name__ == "__main__":
    main()
