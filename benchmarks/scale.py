"""Measure loading and training on ten copies of a recording, and the built-in simulator's rendering rate.

python -m benchmarks.scale DIRECTORY_WITH_ONE_RECORDING
"""

import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import measure_process
from signs_and_steering.simulation.track import Track
from signs_and_steering.steering.recording import LOG_NAME, read_recording

YEAR_PATTERN = re.compile(r"_20\d\d_")


def replicate_recording(source: Path, destination: Path, copy_count: int) -> None:
    """Write one log that repeats `source` in `copy_count` different years, with symbolic links to its frames."""
    (destination / "IMG").mkdir(parents=True)
    log_text, frame_paths = (source / LOG_NAME).read_text(), list((source / "IMG").resolve().iterdir())
    years = [f"_{2030 + index}_" for index in range(copy_count)]
    (destination / LOG_NAME).write_text("".join(YEAR_PATTERN.sub(year, log_text) for year in years))
    for year in years:
        for path in frame_paths:
            (destination / "IMG" / YEAR_PATTERN.sub(year, path.name)).symlink_to(path)


def main() -> None:
    source = Path(sys.argv[1])
    row_count = len(read_recording([source], validate_sides=False))
    with tempfile.TemporaryDirectory() as root:
        for copy_count in (1, 10):
            replicate_recording(source, directory := Path(root, f"copies{copy_count}"), copy_count)
            duration_s, peak_mb = measure_process("model.py", "--summary", "--data", directory)
            print(f"loading and validating {copy_count * row_count:,} rows: {duration_s:.1f} s, {peak_mb:.0f} MB")
        outputs = "--model", directory / "model.h5", "--out", directory / "out"
        _, peak_mb = measure_process("model.py", "--data", directory, "--epochs", 1, *outputs)
        print(f"training on them: {peak_mb:.0f} MB")
    track, start_s = Track(12345), time.perf_counter()
    for position, heading_rad in zip(track.points, track.headings_rad, strict=True):
        track.render_frame(position, heading_rad)
    print(f"rendering: {len(track.points) / (time.perf_counter() - start_s):.0f} frames per second")


if __name__ == "__main__":
    main()
