"""The metrics, the text and the figures of a replay."""

from pathlib import Path
from typing import Any

import numpy as np

from signs_and_steering import plotting
from signs_and_steering.steering import car, closed_loop
from signs_and_steering.steering.closed_loop import PATH_CAR_2M, ROAD_CAR, ROAD_HALF_WIDTH_M, Trajectory

INTERVENTION_PENALTY_S = 6  # As in NVIDIA's autonomy metric.
BASELINE_MARGIN = 0.8  # A model beats a baseline if it has less than this fraction of its departures or loss.
OUTPUT_PATTERN = r"offsets\.png|failures\.jpg"
MAX_FAILURE_IMAGES = 16


def compute_metrics(trajectory: Trajectory) -> dict[str, Any]:
    """Return the metrics of `replay.py --json`, including those of the zero-steering baseline."""
    route, seconds = trajectory.route, _compute_duration_s(trajectory)
    metrics: dict[str, Any] = {
        "km": float(route.step_m.sum() / 1000),
        "driver_path_km": float(route.step_m[~route.is_road].sum() / 1000),
        "speed_mph": trajectory.speed_mph,
        "seconds": seconds,
        **_compute_driving_metrics(trajectory),
    }
    for name in ("departures", "takeovers_2m", "takeovers_1m"):
        metrics[f"{name}_per_km"] = metrics[name] / metrics["km"]
    metrics["autonomy"] = max(0.0, 1 - INTERVENTION_PENALTY_S * metrics["takeovers_1m"] / seconds)
    baseline = _compute_driving_metrics(closed_loop.simulate_zero_steering(route, trajectory.speed_mph))
    metrics |= {f"never_steering_{name}": value for name, value in baseline.items()}
    count, baseline_count = metrics["departures"], baseline["departures"]
    metrics["beats_never_steering"] = count < BASELINE_MARGIN * baseline_count if count or baseline_count else None
    return metrics


def format_metrics(metrics: dict[str, Any]) -> str:
    lines = [
        "{departures_per_km:.2f} departures from the road per km at {speed_mph:g} mph: {departures} in {km:.2f} km, "
        "where never steering has {never_steering_departures}.",
        "Mean offset from the road's center: {mean_road_offset_m:.2f} m. "
        "Interventions at 2 m from the driver's path: {takeovers_2m}; at 1 m: {takeovers_1m}.",
    ]
    if metrics["driver_path_km"]:
        lines.append(
            "For {driver_path_km:.2f} km the driver's path replaces the road's center, so a departure there can be "
            "the driver's error."
        )
    if metrics["beats_never_steering"] is None:
        lines.append("This road is too straight to distinguish a model from never steering.")
    elif not metrics["beats_never_steering"]:
        lines.append("This model does not beat never steering: it should have at least a fifth fewer departures.")
    return "\n".join(lines).format(**metrics)


def plot_trajectory(output_directory: Path, trajectory: Trajectory) -> None:
    """Write offsets.png, and failures.jpg if there was a departure."""
    route, offset_m, is_departure = trajectory.route, trajectory.offset_m[ROAD_CAR], trajectory.is_reset[ROAD_CAR]
    distance_km, limit_m = np.cumsum(route.step_m) / 1000, ROAD_HALF_WIDTH_M - car.WIDTH_M / 2
    title = f"Replay at {trajectory.speed_mph:g} mph"
    with plotting.create_figure(output_directory / "offsets.png", title, (12, 3.6)) as (axis,):
        axis.axhspan(-limit_m, limit_m, color="green", alpha=0.1, label="on the road")
        axis.plot(distance_km, route.driver_offset_m, color="gray", linewidth=0.6, label="driver")
        axis.plot(distance_km, offset_m, linewidth=0.9, label="model")
        axis.plot(distance_km[is_departure], offset_m[is_departure], "rx", label="departure")
        axis.set(xlabel="distance (km)", ylabel="offset from the center (m)", ylim=(-1.3 * limit_m, 1.7 * limit_m))
        axis.legend(ncols=4, loc="upper right")
    _plot_departures(output_directory / "failures.jpg", trajectory, distance_km)


def _plot_departures(path: Path, trajectory: Trajectory, distance_km: np.ndarray) -> None:
    """Show the driver's view at each departure, and the view from the model's offset."""
    route, synthesizer = trajectory.route, closed_loop.FULL_FRAME_SYNTHESIZER
    rows = np.flatnonzero(trajectory.is_reset[ROAD_CAR])
    images, captions = [], []
    for row in rows[:: len(rows) // (MAX_FAILURE_IMAGES + 1) + 1]:
        source, offset_m = synthesizer.load_stereo_frame(*route.frame_paths[row]), trajectory.offset_m[ROAD_CAR, row]
        images += [source.frames[0], synthesizer.synthesize_view(source, offset_m - route.driver_offset_m[row], 0)]
        captions.append(f"The driver at {distance_km[row]:.2f} km\n{route.frame_paths[row, 0].name}")
        captions.append(f"The model, {abs(offset_m):.1f} m {'right' if offset_m > 0 else 'left'} of the center")
    plotting.plot_image_grid(path, "Departures from the road", images, captions, 4)


def _compute_driving_metrics(trajectory: Trajectory) -> dict[str, float]:
    """Return the departures and interventions, and the mean offsets from the road's center and the driver's path."""
    departure_count, count_1m, count_2m = trajectory.is_reset.sum(axis=1).tolist()
    mean_offsets_m = np.average(np.abs(trajectory.offset_m), axis=1, weights=trajectory.route.step_m).tolist()
    # An intervention resets the offset, which lowers the mean. So each counts as time spent at its 2 m threshold.
    penalty_m = 2 * count_2m * INTERVENTION_PENALTY_S / _compute_duration_s(trajectory)
    return {
        "departures": departure_count,
        "mean_road_offset_m": mean_offsets_m[ROAD_CAR],
        "takeovers_2m": count_2m,
        "takeovers_1m": count_1m,
        "mean_offset_m": mean_offsets_m[PATH_CAR_2M],
        "charged_offset_m": mean_offsets_m[PATH_CAR_2M] + penalty_m,
    }


def _compute_duration_s(trajectory: Trajectory) -> float:
    return float(trajectory.route.step_m.sum() / (trajectory.speed_mph * car.MS_PER_MPH))
