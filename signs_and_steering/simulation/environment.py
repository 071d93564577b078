"""Run closed-loop episodes on the built-in tracks, and record an expert's laps."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from signs_and_steering import console, image_io
from signs_and_steering.simulation.client import SimulatorClient
from signs_and_steering.simulation.track import POINT_SPACING_M, Track, compute_curvatures
from signs_and_steering.simulation.vehicle import STEP_S, Vehicle
from signs_and_steering.steering import car, road_pose
from signs_and_steering.steering.frames import read_frame
from signs_and_steering.steering.models import SteeringModel, predict_steering
from signs_and_steering.steering.recording import RecorderRow, write_recording
from signs_and_steering.steering.speed_control import SpeedController

type Policy = Callable[[Vehicle], tuple[float, float]]  # Returns steering and throttle.

STEPS_PER_FRAME = 2  # 25 frames per second.
STEPS_PER_RECORDED_ROW = 6
STALL_TIMEOUT_S = 20
EXPERT_SPEED_MPH = 28
EXPERT_LOOKAHEAD_M = 6


def run_episode(policy: Policy, track_id: int, laps: float, delay_ms: float = 0, pace: float = math.inf) -> dict:
    """Drive `laps` at up to `pace` times real time, and return the metrics. A departure resets the car.

    Simulated time stops while the policy runs, so the result does not depend on the machine.
    """
    vehicle = Vehicle(track := Track(track_id))
    goal_m, frame_s = laps * track.length_m, STEPS_PER_FRAME * STEP_S
    pending_commands: deque[tuple[float, tuple[float, float]]] = deque()
    departure_count, offsets_m, last_progress_m, last_progress_s = 0, [], 0.0, 0.0
    next_frame_s = time.monotonic()
    with console.create_progress_bar(f"Track {track_id}", "m", total=round(goal_m)) as bar:
        while vehicle.progress_m < goal_m and vehicle.time_s - last_progress_s < STALL_TIMEOUT_S:
            time.sleep(max(0, next_frame_s - time.monotonic()))
            next_frame_s = max(next_frame_s + frame_s / pace, time.monotonic())
            effective_s = vehicle.time_s + frame_s + delay_ms / 1000  # One frame late, as in Unity.
            pending_commands.append((effective_s, policy(vehicle)))
            for _ in range(STEPS_PER_FRAME):
                while pending_commands and pending_commands[0][0] <= vehicle.time_s + 1e-6:
                    vehicle.steering, vehicle.throttle = np.clip(pending_commands.popleft()[1], -1, 1).tolist()
                vehicle.step()
                offsets_m.append(abs(vehicle.offset_m))
                if offsets_m[-1] + car.WIDTH_M / 2 > track.half_width_m:
                    departure_count += 1
                    vehicle.reset_to_center_line()
            if vehicle.progress_m > last_progress_m + 1:
                bar.update(int(vehicle.progress_m) - int(last_progress_m))
                last_progress_m, last_progress_s = vehicle.progress_m, vehicle.time_s
    if vehicle.progress_m < goal_m:
        console.log(
            f"The car made no progress for {STALL_TIMEOUT_S} s on track {track_id}, so the episode ended early."
        )
    return {
        "track": track_id,
        "laps": min(laps, round(vehicle.progress_m / track.length_m, 3)),
        "off_road": departure_count,
        "mean_offset_m": float(np.mean(offsets_m)),
        "max_offset_m": max(offsets_m),
        "km": vehicle.progress_m / 1000,
        "seconds": vehicle.time_s,
    }


def aggregate_episodes(episodes: list[dict]) -> dict:
    """Combine the metrics of episodes on several tracks."""
    if len(episodes) == 1:
        return episodes[0]
    columns = {name: [episode[name] for episode in episodes] for name in episodes[0]}
    return {name: sum(values) for name, values in columns.items()} | {
        "track": columns["track"],
        "mean_offset_m": float(np.average(columns["mean_offset_m"], weights=columns["seconds"])),
        "max_offset_m": max(columns["max_offset_m"]),
    }


def make_model_policy(model: SteeringModel, speed_mph: float) -> Policy:
    """Make a policy that behaves like drive.py, including its JPEG compression, without a server."""
    controller = SpeedController(speed_mph)

    def compute_command(vehicle: Vehicle) -> tuple[float, float]:
        frame = read_frame(image_io.encode_jpeg(vehicle.render_frame()))
        steering = predict_steering(model.predict_on_batch, frame[None]).item()
        return steering, controller.compute_throttle(vehicle.speed_mph, steering)

    return compute_command


def make_server_policy(client: SimulatorClient) -> Policy:
    """Make a policy that requests each command from drive.py, over a newly connected `client`."""

    def request_command(vehicle: Vehicle) -> tuple[float, float]:
        jpeg = image_io.encode_jpeg(vehicle.render_frame())
        wheel_angle_deg = vehicle.steering * np.degrees(car.MAX_WHEEL_ANGLE_RAD)
        telemetry = jpeg, vehicle.speed_mph, wheel_angle_deg, max(vehicle.throttle, 0)
        client.send_telemetry(*telemetry)
        if vehicle.time_s == 0:  # Unity sends its first frame twice. Discard one reply, and the initial command.
            client.send_telemetry(*telemetry)
            client.receive_command()
            client.receive_command()
        return client.receive_command()

    return request_command


def measure_ground_truth(vehicle: Vehicle) -> dict[str, float]:
    """Return the columns of ground_truth.csv, which describe the point midway between the axles."""
    track, heading_rad = vehicle.track, vehicle.heading_rad
    midpoint = vehicle.position + road_pose.MIDPOINT_AHEAD_M * np.array([math.sin(heading_rad), math.cos(heading_rad)])
    distance_m, offset_m = map(float, track.project_to_road(midpoint))
    index = round(distance_m / POINT_SPACING_M) % len(track.points)
    return {
        "distance_m": round(distance_m % track.length_m, 2),
        "offset_m": round(offset_m, 3),
        "heading_error_deg": round(math.degrees(math.remainder(heading_rad - track.headings_rad[index], math.tau)), 2),
        "curvature_per_m": round(float(compute_curvatures(track.points)[index]), 4),
        "grade": round(track.get_grade(distance_m), 3),
        "speed_mph": round(vehicle.speed_mph, 1),
        "time_s": round(vehicle.time_s, 2),
        "restart_count": 0,  # The expert never leaves the road.
    }


def record_laps(directory: str | Path, track_id: int, laps: float) -> None:
    """Write an expert's `laps` on the center line to `directory`, as the simulator does, and their ground truth."""
    vehicle, controller = Vehicle(track := Track(track_id), EXPERT_SPEED_MPH), SpeedController(EXPERT_SPEED_MPH)
    goal_m, states = laps * track.length_m, []

    def generate_rows() -> Iterator[RecorderRow]:
        with console.create_progress_bar(f"Recording track {track_id}", "m", total=round(goal_m)) as bar:
            while vehicle.progress_m < goal_m:
                vehicle.steering = vehicle.compute_expert_steering(EXPERT_LOOKAHEAD_M)
                vehicle.throttle = controller.compute_throttle(vehicle.speed_mph, vehicle.steering)
                throttle, brake = max(vehicle.throttle, 0), max(-vehicle.throttle, 0)
                frames = [vehicle.render_frame(camera, is_recording=True) for camera in range(len(car.CAMERAS))]
                states.append(measure_ground_truth(vehicle))
                yield vehicle.time_s, frames, (vehicle.steering, throttle, brake, vehicle.speed_mph)
                bar.update(int(vehicle.progress_m) - bar.n)
                for _ in range(STEPS_PER_RECORDED_ROW):
                    vehicle.step()

    image_names = write_recording(Path(directory), generate_rows())
    road_pose.write_ground_truth(Path(directory), image_names, states)
