"""Compare video.py's time and memory with those of moviepy's ImageSequenceClip, and measure it on a long run.

python -m benchmarks.filming RECORDING
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import measure_process
from signs_and_steering.steering.recording import read_recording

FRAME_COUNTS = (200, 2000, 50_000)
MAX_BASELINE_FRAMES = 2000  # A longer run is encoded once, and only by video.py.
BASELINE_CODE = (
    "import sys, moviepy; moviepy.ImageSequenceClip(sys.argv[1], fps=60).write_videofile(sys.argv[1] + '-baseline.mp4')"
)


def main() -> None:
    frame_paths = read_recording(sys.argv[1:], validate_sides=False).frame_paths[:MAX_BASELINE_FRAMES, 0]
    with tempfile.TemporaryDirectory() as directory:
        copies = [shutil.copy(path, directory) for path in frame_paths]
        for frame_count in FRAME_COUNTS:
            (run_directory := Path(directory, f"run{frame_count}")).mkdir()
            for index in range(frame_count):
                os.link(copies[index % len(copies)], run_directory / f"frame_{index:08d}.jpg")
            commands, repeat_count = {"video.py": ["video.py"]}, 1
            if frame_count <= MAX_BASELINE_FRAMES:
                commands["ImageSequenceClip"], repeat_count = ["-c", BASELINE_CODE], 3
            for name, command in commands.items():
                duration_s, peak_mb = min(measure_process(*command, run_directory) for _ in range(repeat_count))
                print(f"{frame_count:6,} frames, {name:18} {duration_s:6.2f} s, {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
