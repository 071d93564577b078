"""Compare replay's departures with those of real closed-loop drives, over pairs of model and track. Print JSON.

python -m benchmarks.replay_agreement PAIRS.json

PAIRS.json is a list of objects with `model`, `recording`, `speed_mph`, the drive's `reference_departures` and
`reference_km`, and for a third-party model `rescale` and `prepare`. The recording must match the drive's track,
direction and graphics quality.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from signs_and_steering import preprocessing
from signs_and_steering.steering import closed_loop, replay_report, road_pose
from signs_and_steering.steering.models import SteerFunction, load_steering_model
from signs_and_steering.steering.recording import read_recording
from signs_and_steering.steering.route import build_route

MAX_PASSING_PER_KM = 0.5  # One departure in a lap of either track is a failure.
REPORTED_METRICS = ("departures", "km", "driver_path_km", "mean_road_offset_m", "takeovers_2m")


def load_policy(pair: dict) -> SteerFunction:
    steps = preprocessing.parse_steps(pair["prepare"]) if "prepare" in pair else None
    return load_steering_model(pair["model"], pair.get("rescale"), steps).model.predict_on_batch


def replay_pairs(pairs: list[dict]) -> list[dict]:
    """Add replay's metrics to each pair. Models that share a recording and a speed are replayed together."""
    groups, rows, estimator = defaultdict(list), [], road_pose.load_estimator()
    for pair in pairs:
        groups[pair["recording"], pair["speed_mph"]].append(pair)
    for (recording_path, speed_mph), group in groups.items():
        route = build_route(read_recording([recording_path]), estimator)
        policies = {pair["model"]: load_policy(pair) for pair in group}
        trajectories, _ = closed_loop.simulate_policies(policies, route, speed_mph)
        for pair in group:
            metrics = replay_report.compute_metrics(trajectories[pair["model"]])
            names = {"model": Path(pair["model"]).stem, "recording": Path(recording_path).name}
            rows.append(pair | names | {name: round(metrics[name], 3) for name in REPORTED_METRICS})
    return rows


def summarize_agreement(rows: list[dict]) -> dict:
    reference_per_km = np.array([row["reference_departures"] / row["reference_km"] for row in rows])
    replay_per_km = np.array([row["departures"] / row["km"] for row in rows])
    agrees = (reference_per_km <= MAX_PASSING_PER_KM) == (replay_per_km <= MAX_PASSING_PER_KM)
    interventions_per_km = [row["takeovers_2m"] / row["km"] for row in rows]
    return {
        "pair_count": len(rows),
        "agreeing_count": int(agrees.sum()),
        "rank_correlation": round(spearmanr(reference_per_km, replay_per_km).statistic, 3),
        "rank_correlation_of_takeovers_2m": round(spearmanr(reference_per_km, interventions_per_km).statistic, 3),
    }


def main() -> None:
    rows = replay_pairs(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
    print(json.dumps(summarize_agreement(rows) | {"pairs": rows}, indent=1))


if __name__ == "__main__":
    main()
