"""Score a steering model in closed loop on a recording, without a simulator.

python replay.py model.h5 data
python replay.py a.h5 b.h5 pretrained data   rank several models

The model steers a virtual car along the recorded road, and gets each frame warped to the car's pose.
The score is the number of times that the car leaves the road.
"""

import functools
from pathlib import Path
from typing import Any

from signs_and_steering import backend, cli, console, file_utils
from signs_and_steering.console import UserError
from signs_and_steering.steering import car, closed_loop, models, replay_report, road_pose
from signs_and_steering.steering.models import SteerFunction, SteeringModel
from signs_and_steering.steering.recording import read_recording
from signs_and_steering.steering.route import build_route
from signs_and_steering.steering.speed_control import DEFAULT_SPEED_MPH, add_speed_argument

MIN_SPEED_MPH = 1
RANKING_COLUMNS = {
    "Departures per km": "{departures_per_km:.2f}",
    "Total": "{departures}",
    "Mean offset": "{mean_road_offset_m:.2f} m",
    "Never steering": "{never_steering_departures}",
}


def score(
    model: SteerFunction | SteeringModel | str | Path,
    *recordings: str | Path,
    speed_mph: float = DEFAULT_SPEED_MPH,
    estimator: str | Path = "pretrained",
) -> dict[str, Any]:
    """Score a model file, a Keras model or a function, and return the metrics that `replay.py --json` prints.

    A function takes uint8 RGB frames of shape (n, 160, 320, 3), and returns n values from -1 to 1. A batch
    mixes several virtual cars, so it must be stateless.
    """
    if not MIN_SPEED_MPH <= speed_mph <= car.MAX_SPEED_MPH:
        raise UserError(f"speed_mph is {speed_mph}, expected {MIN_SPEED_MPH} to {car.MAX_SPEED_MPH:g}")
    if isinstance(model, str | Path):
        model = models.load_steering_model(model).model
    steer: Any = getattr(model, "predict_on_batch", model)
    route = build_route(read_recording(recordings), road_pose.load_estimator(estimator))
    return replay_report.compute_metrics(closed_loop.simulate_policy(steer, route, speed_mph))


def split_positional_arguments(names: list[str]) -> tuple[list[str], list[str]]:
    """Split into models and recordings, at the first directory or log after the first name, or else at the last."""
    for index, name in enumerate(names[1:], 1):
        if name != "pretrained" and (Path(name).is_dir() or Path(name).suffix.lower() in ("", ".csv", ".zip")):
            return names[:index], names[index:]
    return names[:-1], names[-1:]


def get_ranking_key(result: dict) -> tuple:
    return result["departures"], result["mean_road_offset_m"]


@cli.define_command
def main(arguments: list[str]) -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="model files, or the word: pretrained")
    parser.add_argument("recordings", nargs="+", metavar="RECORDING", help="logs, or directories with logs")
    add_speed_argument(parser, MIN_SPEED_MPH)
    parser.add_argument("--estimator", default="pretrained", metavar="FILE", help="a model from road_estimator.py")
    models.add_third_party_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for one model's figures; default: new, in runs/")
    parser.add_argument("--json", action="store_true", help="print the score as JSON")
    args = parser.parse_intermixed_args(arguments)
    model_names, recording_paths = split_positional_arguments(args.models + args.recordings)
    recording = read_recording(recording_paths)
    backend.reserve_core_for_prefetch()
    loaded, errors = models.load_steering_models(model_names, args.rescale, args.prepare)
    if is_ranking := len(loaded) + len(errors) > 1:
        cli.reject_unused_options(parser, arguments, "several models", ["out"])

    provenance = {}
    for name, (_, metadata) in loaded.items():
        fraction = models.estimate_trained_fraction(metadata, recording)
        warning = (
            f" That includes about {fraction:.0%} of these laps, so this score overestimates it." if fraction else ""
        )
        console.log(models.describe_model(name, metadata) + warning)
        provenance[name] = {"model": name, "trained_on": metadata.trained_on, "trained_share": fraction}

    policies = {name: model.predict_on_batch for name, (model, _) in loaded.items()}
    route = build_route(recording, road_pose.load_estimator(args.estimator))
    trajectories, policy_errors = closed_loop.simulate_policies(policies, route, args.speed)
    results = [
        replay_report.compute_metrics(trajectory) | provenance[name] for name, trajectory in trajectories.items()
    ]
    errors = policy_errors | errors
    models.print_results(results, errors, replay_report.format_metrics, get_ranking_key, RANKING_COLUMNS, args.json)
    if not is_ranking:
        (trajectory,) = trajectories.values()
        plot_figures = functools.partial(replay_report.plot_trajectory, trajectory=trajectory)
        file_utils.save_optional_figures(args.out, "replay", replay_report.OUTPUT_PATTERN, plot_figures)


if __name__ == "__main__":
    main()
