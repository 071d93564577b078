"""A built-in substitute for the Unity simulator, which needs no display or GPU.

python simulator.py --track 3                      score the model that drive.py serves, over one lap
python simulator.py --model a.h5 b.h5 --track 1 2  rank models, without a server
python simulator.py --record my_laps               write a recording of an expert, with ground truth
"""

import argparse
import math
from contextlib import closing
from pathlib import Path

from signs_and_steering import backend, cli, console, file_utils
from signs_and_steering.console import UserError
from signs_and_steering.serving import UNITY_PORT
from signs_and_steering.simulation import environment
from signs_and_steering.simulation.client import SimulatorClient
from signs_and_steering.steering import models
from signs_and_steering.steering.speed_control import add_speed_argument

RECORDING_OUTPUT_PATTERN = r"IMG|(driving_log|ground_truth)\.csv|track-\d+"
MODEL_OPTIONS = ["model", "speed", "prepare", "rescale"]
RANKING_COLUMNS = {
    "Off the road": "{off_road}",
    "Laps done": "{laps:g}",
    "Mean offset": "{mean_offset_m:.2f} m",
    "Max offset": "{max_offset_m:.2f} m",
}


def score_server(args: argparse.Namespace) -> dict:
    episodes = []
    for track_id in args.track:
        with closing(SimulatorClient(args.port)) as client:
            policy = environment.make_server_policy(client)
            episodes.append(environment.run_episode(policy, track_id, args.laps, args.delay, args.pace))
    return environment.aggregate_episodes(episodes)


def score_models(args: argparse.Namespace) -> tuple[list[dict], dict[str, str]]:
    """Return the result of each model that could be scored, and the error of each other one."""
    backend.optimize_for_single_frames()
    loaded, errors = models.load_steering_models(args.model, args.rescale, args.prepare)
    results = []
    for name, (model, _) in loaded.items():
        try:
            episodes = [
                environment.run_episode(
                    environment.make_model_policy(model, args.speed), track_id, args.laps, args.delay
                )
                for track_id in args.track
            ]
            results.append(environment.aggregate_episodes(episodes) | {"model": name})
        except UserError as error:
            errors[name] = str(error)
    return results, errors


def record_tracks(args: argparse.Namespace) -> None:
    with file_utils.open_output_directory(args.record, "laps", RECORDING_OUTPUT_PATTERN) as output_directory:
        for track_id in args.track:
            directory = output_directory / f"track-{track_id}" if len(args.track) > 1 else output_directory
            environment.record_laps(directory, track_id, args.laps)
    print(f"Recorded {args.record}. To train on it:\n  {console.format_command('model.py', '--data', args.record)}")


def format_result(result: dict) -> str:
    return (
        "Track {track}: {laps:g} laps, {km:.2f} km in {seconds:.0f} s; off the road {off_road} times; "
        "mean offset {mean_offset_m:.2f} m, maximum {max_offset_m:.2f} m."
    ).format(**result)


def get_ranking_key(result: dict) -> tuple:
    return -result["laps"], result["off_road"], result["mean_offset_m"]


@cli.define_command
def main(arguments: list[str]) -> None:
    parser, in_range = cli.create_parser(__doc__), cli.make_range_type
    parser.add_argument("--track", type=in_range(0, 2**32), nargs="+", default=[0], metavar="N", help="default: 0")
    parser.add_argument("--laps", type=in_range(0.01, 1000, float), default=1, metavar="N", help="default: 1")
    parser.add_argument("--delay", type=in_range(0, 5000), default=0, metavar="MS", help="added command latency")
    parser.add_argument("--port", type=in_range(1, 65535), default=UNITY_PORT, help="drive.py's; default: 4567")
    parser.add_argument(
        "--pace", type=in_range(0.05, 1000, float), default=math.inf, metavar="TIMES", help="1 is real time, to watch"
    )
    parser.add_argument("--model", nargs="+", metavar="MODEL", help="run these instead of connecting")
    add_speed_argument(parser)
    models.add_third_party_arguments(parser)
    parser.add_argument("--record", type=Path, metavar="DIR", help="write a recording here instead of connecting")
    parser.add_argument("--json", action="store_true", help="print the score as JSON")
    args = parser.parse_args(arguments)
    if args.record:
        cli.reject_unused_options(parser, arguments, "--record", [*MODEL_OPTIONS, "json", "delay", "port", "pace"])
        return record_tracks(args)
    if args.model:
        cli.reject_unused_options(parser, arguments, "--model", ["port", "pace"])
        results, errors = score_models(args)
    else:
        cli.reject_unused_options(parser, arguments, "a server, whose drive.py takes that option", MODEL_OPTIONS)
        results, errors = [score_server(args)], {}
    models.print_results(results, errors, format_result, get_ranking_key, RANKING_COLUMNS, args.json)


if __name__ == "__main__":
    main()
