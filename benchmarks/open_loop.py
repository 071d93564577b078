"""Evaluate a steering model in open loop: on recorded frames, without view synthesis or a vehicle. Print JSON.

python -m benchmarks.open_loop MODEL RECORDING
"""

import itertools
import json
import sys

import numpy as np

from signs_and_steering import backend
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.models import load_steering_model
from signs_and_steering.steering.recording import read_recording

BATCH_SIZE = 96


def main() -> None:
    model, _ = load_steering_model(sys.argv[1])
    recording = read_recording([sys.argv[2]])
    path_batches = itertools.batched(recording.frame_paths.ravel(), BATCH_SIZE, strict=False)
    batches = backend.prefetch_items(np.stack([read_frame(path) for path in paths]) for paths in path_batches)
    center, left, right = np.concatenate([model.predict_on_batch(batch) for batch in batches]).reshape(-1, 3).T
    scores = {
        "left_steers_further_right": float(np.mean(left > right)),
        "mse": float(np.mean((center - recording.steering) ** 2)),
        "mse_of_never_steering": float(np.mean(recording.steering**2)),
    }
    print(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
