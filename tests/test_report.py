"""The numbers in report.md and README.md match the runs stored in report/. The wording around them is free."""

import json
import re
from dataclasses import asdict
from statistics import mean

import pytest
from conftest import ROOT

from signs_and_steering.signs import recipes as sign_recipes
from signs_and_steering.steering import recipes as steering_recipes

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("report/*/*.md"), ROOT / "pretrained/README.md"]
SIGN_SEED_RUNS = [f"signs-fast-{seed}" for seed in range(11, 16)]
DETECTOR_RUNS = [f"finder-{seed}" for seed in range(3)]
NUMBER = re.compile(r"\d+(?:[.,]\d+)*%?")


def load_run(name):
    """Merge a run's results, settings, data counts and scores into one dictionary."""
    run = {}
    for path in (ROOT / "report" / name).glob("*.json"):
        run |= json.loads(path.read_text(encoding="utf-8"))
    return run | run.get("settings", {}) | run.get("data", {}) | run.get("results", {})


def find_missing(page, expected_sequences):
    """Return each sequence whose numbers are not consecutive numbers of `page`."""
    page_numbers = f" {' '.join(NUMBER.findall((ROOT / page).read_text(encoding='utf-8')))} "
    return [text for text in expected_sequences if f" {' '.join(NUMBER.findall(text))} " not in page_numbers]


def collect_values(run_names, key):
    return [load_run(name)[key] for name in run_names]


@pytest.mark.parametrize("path", sorted(ROOT.glob("report/*/metrics.json")), ids=lambda path: path.parent.name)
def test_stored_settings_match_recipes(path):
    name, stored = path.parent.name, json.loads(path.read_text(encoding="utf-8"))["settings"]
    recipes = {
        "signs": sign_recipes.RECIPES,
        "steering": steering_recipes.RECIPES,
        "finder": {"finder": sign_recipes.DetectorRecipe()},
    }[name.partition("-")[0]]
    current = json.loads(json.dumps(asdict(recipes[stored["name"]])))
    current["epochs"] = {"signs-original": 10}.get(name, current["epochs"])  # By --epochs.
    if name == "signs-original":  # This run is from format 1, which stored fewer fields.
        current = {field: value for field, value in current.items() if field in stored}
    assert len(current) > 12
    assert {field: stored.get(field) for field in current} == current


def test_classifier_numbers():
    template = (
        "{epochs} {minutes:.1f} {training_accuracy:.2%} {validation_accuracy:.2%} {test_accuracy:.2%} "
        "{test_mistakes} {test_calibration_error:.2%} {test_unsure:.1%} {correct} {pictures}"
    )
    runs = [load_run(name) for name in ("signs-original", *SIGN_SEED_RUNS, "signs-long")]
    recipes = original, fast, pretrained = runs[0], runs[1], runs[-1]
    accuracies = collect_values(SIGN_SEED_RUNS, "test_accuracy")
    single_pass_accuracy = mean(collect_values(SIGN_SEED_RUNS, "test_one_pass_accuracy"))
    expected = [
        *(template.format(**run, correct=run["pictures"] - run["mistakes"]) for run in runs),
        " ".join("{parameters:,}".format(**run) for run in recipes),
        " ".join("{train:,} {validation:,}".format(**run) for run in recipes),
        f"{fast['train'] + fast['validation']:,} {fast['test']:,} {fast['classes']}",
        f"{100 * (original['validation_accuracy'] - original['test_accuracy']):.1f} 4.1",
        " ".join(str(run["learning_rate"]) for run in recipes),
        f"{mean(accuracies):.2%} {min(accuracies):.2%}",
        f"{single_pass_accuracy:.2%} {pretrained['test_one_pass_accuracy']:.2%}",
        f"{67 * pretrained['unsure']:.0f} 67 {pretrained['sure_mistakes']}",
    ]
    assert find_missing("report.md", expected) == []


def test_out_of_distribution_numbers():
    keys = ("real_unknown_sure", "other_limits_sure", "known_limits_right")
    columns = [[scores["share"] for scores in collect_values(SIGN_SEED_RUNS, key)] for key in keys]
    rows = [map(mean, columns), [max(columns[0]), max(columns[1]), min(columns[2])]]
    rows += [[load_run(name)[key]["share"] for key in keys] for name in ("signs-long", "signs-no-lookalikes")]
    assert find_missing("report.md", [" ".join(f"{value:.1%}" for value in row) for row in rows]) == []


@pytest.mark.parametrize("subset", ["all", "five_a_class"])
def test_transfer_numbers(subset):
    accuracies, seconds = ([seed[key] for seed in load_run("signs-belgium")[subset]] for key in ("accuracy", "seconds"))
    assert find_missing("report.md", [f"{mean(accuracies):.2%} {min(accuracies):.2%} {mean(seconds):.0f}"]) == []


def test_detector_numbers():
    template = (
        "{seed} {minutes:.1f} {test_prohibitory:.1%} {test_danger:.1%} {test_mandatory:.1%} "
        "{test_mean_average_precision:.1%} {test_f1:.3f} {test_missed} {test_false}"
    )
    precision, f1 = (mean(collect_values(DETECTOR_RUNS, key)) for key in ("test_mean_average_precision", "test_f1"))
    expected = [template.format(**load_run(name)) for name in DETECTOR_RUNS]
    expected += [f"{precision:.1%} F1 {f1:.3f}", f"{load_run('finder-0')['parameters']:,}"]
    assert find_missing("report.md", expected) == []


def test_steering_numbers():
    original, fast, replica = map(load_run, ("steering-original", "steering-fast-0", "steering-replica"))
    templates = ("{parameters:,}", "{epochs} {epoch_samples:,}", "{batch_size}")
    expected = [
        " ".join("{model} {data} {speed_mph} {departures}".format(**lap) for lap in replica["laps"]),
        " ".join("{model} {lake} {jungle}".format(**model) for model in replica["published"]),
        *(f"{template.format(**original)} {template.format(**fast)}" for template in templates),
        "{rows:,} {km:.1f} {speed_mean:.0f}".format(**fast),
        "{straight_share:.0%}".format(**fast),
        "{synthetic_roads:.0%}".format(**fast),
        "{learning_rate} {weight_decay}".format(**fast),
        " ".join(f"{errors['share']:.0%}" for errors in load_run("steering-views").values()),
    ]
    assert find_missing("report.md", expected) == []


def test_readme_numbers():
    accuracies = collect_values(SIGN_SEED_RUNS, "test_accuracy")
    laps = load_run("steering-replica")["laps"]
    departures = [lap["departures"] for lap in laps if (lap["data"], lap["track"]) == ("udacity", "jungle")]
    expected = [
        "{test_accuracy:.2%} {minutes:.0f}".format(**load_run("signs-original")),
        f"{mean(accuracies):.2%} {mean(collect_values(SIGN_SEED_RUNS, 'minutes')):.1f}",
        f"{min(accuracies):.2%} {load_run('signs-long')['test_accuracy']:.2%}",
        f"{mean(collect_values(DETECTOR_RUNS, 'test_mean_average_precision')):.1%}",
        " ".join(map(str, departures)),
    ]
    assert find_missing("README.md", expected) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
