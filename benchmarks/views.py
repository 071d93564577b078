"""Synthesize the held-out right camera's frame, from stereo depth and from a flat ground plane. Print JSON.

python -m benchmarks.views RECORDING...
"""

import json
import sys
from pathlib import Path

import numpy as np

from signs_and_steering.steering import car, stereo
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.recording import read_recording
from signs_and_steering.steering.view_synthesis import CropRegion, StereoFrame, ViewSynthesizer

ROW_COUNT = 200
# From the horizon to the hood, without the columns on the right where the center camera does not see the road.
COMPARED_REGION = np.s_[round(car.HORIZON_ROW) : car.HOOD_ROW, :260]
SYNTHESIZER = ViewSynthesizer(CropRegion(), is_recording=True)


def compute_errors(camera_paths: np.ndarray) -> list[float]:
    """Return one row's mean absolute errors in 8-bit levels, with stereo depth and with flat ground."""
    center, left, right = map(read_frame, camera_paths)
    errors = []
    for parallax in stereo.estimate_parallax([center, left, None]), stereo.FLAT_GROUND_PARALLAX:
        view = SYNTHESIZER.synthesize_view(StereoFrame([center, None, None], parallax), car.CAMERA_OFFSETS_M[2], 0)
        errors.append(np.abs(view.astype(int) - right)[COMPARED_REGION].mean())
    return errors


def main() -> None:
    scores = {}
    for path in map(Path, sys.argv[1:]):
        frame_paths = read_recording([path]).frame_paths
        rows = np.linspace(0, len(frame_paths) - 1, ROW_COUNT).astype(int)
        depth_error, flat_error = np.mean([compute_errors(paths) for paths in frame_paths[rows]], axis=0)
        scores[path.name] = {"depth_error": depth_error, "flat_error": flat_error, "share": depth_error / flat_error}
    print(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
