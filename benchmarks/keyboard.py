"""Train on only two laps of simulated keyboard steering, recorded at 8 and at 15 rows per second. Print JSON.

python -m benchmarks.keyboard [options for model.py]
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import measure_process
from signs_and_steering import backend
from signs_and_steering.simulation import environment
from signs_and_steering.simulation.track import Track
from signs_and_steering.simulation.vehicle import STEP_S, Vehicle
from signs_and_steering.steering import car
from signs_and_steering.steering.models import SteeringModel, load_steering_model
from signs_and_steering.steering.recording import RecorderRow, read_recording, write_recording
from signs_and_steering.steering.speed_control import SpeedController

TRACK_ID = 1000
RECORDED_LAPS = 2
SPEED_MPH = 25
LOOKAHEAD_M = 7
PRESS_THRESHOLD, RELEASE_THRESHOLD = 0.22, 0.14
STEERING_STEP = 3 * STEP_S  # Steering ramps up while a key is held, and back down when it is released.


def generate_keyboard_rows(rows_per_s: int) -> Iterator[RecorderRow]:
    """Simulate a driver who presses and releases a key, with hysteresis on the expert's steering."""
    vehicle, controller = Vehicle(track := Track(TRACK_ID), SPEED_MPH), SpeedController(SPEED_MPH)
    key_direction, row_count = 0.0, 0
    while vehicle.progress_m < RECORDED_LAPS * track.length_m:
        target = vehicle.compute_expert_steering(LOOKAHEAD_M)
        key_direction = np.sign(target) * (abs(target) > (RELEASE_THRESHOLD if key_direction else PRESS_THRESHOLD))
        vehicle.steering += float(np.clip(key_direction - vehicle.steering, -STEERING_STEP, STEERING_STEP))
        vehicle.throttle = controller.compute_throttle(vehicle.speed_mph)
        if vehicle.time_s >= row_count / rows_per_s:
            row_count += 1
            frames = [vehicle.render_frame(camera, is_recording=True) for camera in range(len(car.CAMERAS))]
            yield vehicle.time_s, frames, (vehicle.steering, 1, 0, vehicle.speed_mph)
        vehicle.step()


def evaluate_on_tracks(model: SteeringModel, track_ids: list[int]) -> dict:
    episodes = [
        environment.run_episode(environment.make_model_policy(model, SPEED_MPH), track_id, laps=1, delay_ms=100)
        for track_id in track_ids
    ]
    return environment.aggregate_episodes(episodes)


def main() -> None:
    scores = {}
    with tempfile.TemporaryDirectory() as root:
        directories = {rows_per_s: Path(root, f"{rows_per_s}-rows-a-second") for rows_per_s in (8, 15)}
        for rows_per_s, directory in directories.items():
            write_recording(directory, generate_keyboard_rows(rows_per_s))
            options = "--data", directory, "--model", directory / "model.h5", "--out", directory / "out"
            measure_process("model.py", *options, *sys.argv[1:])
        backend.optimize_for_single_frames()
        for directory in directories.values():
            steering = read_recording([directory]).steering
            model, _ = load_steering_model(directory / "model.h5")
            scores[directory.name] = {
                "rows": len(steering),
                "straight_share": float(np.mean(steering == 0)),
                "own_track": evaluate_on_tracks(model, [TRACK_ID]),
                "new_tracks": evaluate_on_tracks(model, [0, 1, 2]),
            }
    print(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
