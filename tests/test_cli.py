"""Argument order, repeated options, and `--out` directories that also contain a command's model."""

import json
import os
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, make_solid_image, save_image

import model
import replay
import sign_classifier
import sign_finder
from signs_and_steering import cli
from signs_and_steering.simulation.environment import record_laps

STOP_SIGN, NO_ENTRY_SIGN = ROOT / "new_images" / "14-stop.jpg", ROOT / "new_images" / "17-no-entry.jpg"


def test_sign_finder_accepts_options_between_paths(capsys):
    sign_finder.main([STOP_SIGN, "--json", NO_ENTRY_SIGN])
    assert [result["signs"][0]["class_id"] for result in json.loads(capsys.readouterr().out)] == [14, 17]


def test_replay_accepts_options_between_models(color_model_path, capsys):
    Path("broken.h5").touch()
    record_laps("laps", 1, laps=0.04)
    replay.main([color_model_path, color_model_path, "--json", "broken.h5", "laps"])
    assert [row["model"] for row in json.loads(capsys.readouterr().out)] == [str(color_model_path), "broken.h5"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("", [0]), ("--track 1 2", [1, 2]), ("--track 1 --laps 2 --track 2 3 --laps 1", [1, 2, 3])],
)
def test_repeated_list_option_accumulates(arguments, expected):
    parser = cli.create_parser("")
    parser.add_argument("--track", type=int, nargs="+", default=[0])
    parser.add_argument("--laps", type=int, default=1)
    assert vars(parser.parse_args(arguments.split())) == {"track": expected, "laps": 1}


def test_figures_do_not_displace_training_run():
    Path("run").mkdir()
    shutil.copy(ROOT / "pretrained" / "signs.keras", "run")
    Path("run/confusion.png").write_text("from training")
    save_image("signs/Stop/blank.png", make_solid_image(99, 48, 48))
    Path("signs/Give way").mkdir()
    shutil.copy(STOP_SIGN, "signs/Give way")
    for _ in range(2):
        sign_classifier.main(["--evaluate", "--data", "signs", "--model", "run/signs.keras", "--out", "run"])
    sign_classifier.main(["--predict", STOP_SIGN, "--model", "run/signs.keras", "--out", "run"])
    assert sorted(os.listdir("run")) == ["confusion.png", "evaluate", "evaluate-1", "predict", "signs.keras"]
    assert Path("run/confusion.png").read_text() == "from training"
    assert sorted(os.listdir("run/evaluate")) == ["confusion.png", "mistakes.jpg"]


@pytest.mark.parametrize("model_path", ["model.h5", "models/lake.v1.h5"])
def test_model_inside_output_directory_trains_repeatedly(recording_directory, monkeypatch, model_path):
    monkeypatch.setattr(model, "plot_training_data", lambda *_: None)
    overrides = ["epochs=1", "epoch_samples=8", "batch_size=8", "closed_loop=false"]
    for seed in (1, 2):
        model.main(
            [
                "--data",
                recording_directory,
                "--model",
                f"out/{model_path}",
                "--out",
                "out",
                "--seed",
                seed,
                "--set",
                *overrides,
            ]
        )
    assert Path("out", model_path).read_bytes() != Path("out-1", model_path).read_bytes()
    assert json.loads(Path("out-1/metrics.json").read_text())["settings"]["seed"] == 1
