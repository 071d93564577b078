"""The built-in tracks, simulator.py and the demo."""

import csv
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import ROOT, run_script, start_server, wait_until

import demo
import simulator
from signs_and_steering.simulation import environment
from signs_and_steering.simulation.client import SimulatorClient
from signs_and_steering.simulation.environment import run_episode
from signs_and_steering.simulation.track import POINT_SPACING_M, Track, compute_curvatures
from signs_and_steering.steering.models import load_steering_model


@pytest.fixture(scope="module")
def pretrained_server(tmp_path_factory):
    with start_server("pretrained", tmp_path_factory.mktemp("server") / "run", "--speed", "25") as server:
        yield server


@pytest.mark.parametrize("track_id", range(5))
def test_track_is_closed_and_curves_both_ways(track_id):
    track = Track(track_id)
    curvatures_per_m = compute_curvatures(track.points)
    assert 850 < track.length_m < 1200
    assert abs(curvatures_per_m.sum() * POINT_SPACING_M) == pytest.approx(2 * np.pi, abs=0.01)
    assert 20 <= 1 / np.abs(curvatures_per_m).max() < 28
    assert min(curvatures_per_m.max(), -curvatures_per_m.min()) > 1 / 100


def test_record_writes_unity_recorder_format():
    run_script("simulator.py", "--record", "my laps", "--track", 2, "--laps", 0.02)
    with open("my laps/driving_log.csv", encoding="utf-8") as log_file:
        rows = list(csv.reader(log_file))
    assert len(os.listdir("my laps/IMG")) == 3 * len(rows) > 30
    for camera, path in zip(("center", "left", "right"), map(Path, rows[0][:3]), strict=True):
        assert path.is_absolute() and path.exists()
        assert re.fullmatch(camera + r"_\d{4}(_\d\d){5}_\d{3}\.jpg", path.name)
    assert float(rows[0][6]) == environment.EXPERT_SPEED_MPH


def test_run_episode_stops_without_progress():
    assert run_episode(lambda _: (0, -1), 0, laps=1)["laps"] < 0.01


@pytest.mark.parametrize(("delay_ms", "expected_s"), [(0, 0.08), (800, 0.88)])
def test_run_episode_delays_commands(delay_ms, expected_s):
    states = []

    def apply_full_throttle(vehicle):
        states.append((vehicle.time_s, vehicle.throttle))
        return 0, 1

    run_episode(apply_full_throttle, 0, 0.02, delay_ms)
    assert next(time_s for time_s, throttle in states if throttle) == pytest.approx(expected_s)


def test_run_episode_pace_changes_only_wall_time(monkeypatch):
    sleeps_s = []
    monkeypatch.setattr(environment, "time", Mock(monotonic=lambda: sum(sleeps_s), sleep=sleeps_s.append))
    result = run_episode(lambda _: (0, 1), 0, 0.02, pace=2)
    assert sum(sleeps_s) == pytest.approx(result["seconds"] / 2, abs=0.03)
    assert result == run_episode(lambda _: (0, 1), 0, 0.02)


def test_server_score_is_reproducible(pretrained_server):
    options = ("--track", 7, "--laps", 0.25, "--delay", 100, "--port", pretrained_server.port, "--json")
    first, second = (json.loads(run_script("simulator.py", *options).stdout) for _ in range(2))
    assert first == second
    assert (first["laps"], first["off_road"]) == (0.25, 0)


def test_model_policy_matches_server_policy(pretrained_server, capsys):
    """Compare commands on the same frames, since separate episodes amplify the protocol's rounding through the JPEG."""
    model_policy, commands = environment.make_model_policy(load_steering_model("pretrained").model, 25), []
    with closing(SimulatorClient(pretrained_server.port)) as client:
        server_policy = environment.make_server_policy(client)

        def run_both_policies(vehicle):
            commands.append((model_policy(vehicle), server_policy(vehicle)))
            return commands[-1][0]

        expected = run_episode(run_both_policies, 7, laps=0.02, delay_ms=100)
    max_steering_error, max_throttle_error = np.abs(np.diff(commands, axis=1)).max(axis=(0, 1))
    assert max_steering_error < 1e-4
    assert max_throttle_error < 1e-3
    simulator.main(["--model", "pretrained", "--speed", 25, "--track", 7, "--laps", 0.02, "--delay", 100, "--json"])
    assert json.loads(capsys.readouterr().out) == expected | {"model": "pretrained"}


def test_simulator_reports_stopped_server(color_model_path, tmp_path):
    with start_server(color_model_path, tmp_path / "run") as server:
        command = [sys.executable, ROOT / "simulator.py", "--pace", "1", "--port", str(server.port)]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: os.listdir(server.frame_directory))
    assert process.communicate(timeout=30)[1].endswith("drive.py stopped responding\n")


def test_demo_trains_model_that_drives_unseen_track(capfd):
    demo.run_demo(Path("runs/demo"), epochs=1)
    output = capfd.readouterr().out
    assert "0.4 laps" in output
    assert "off the road 0 times" in output
    assert run_episode(lambda _: (0, 0.2), demo.TEST_TRACK_ID, 0.4)["off_road"] > 3
    assert Path("runs/demo/drive.mp4").stat().st_size > 100_000
    assert "Stop, at [" in output
    assert [Path(line.split(",")[0].strip()).is_file() for line in output.splitlines()[-3:]] == [True] * 3
    assert os.listdir() == ["runs"]
