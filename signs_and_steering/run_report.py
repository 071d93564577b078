"""Write the report of a training run: metrics.json, summary.md and curves.png."""

import argparse
import json
import os
import platform
import re
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from signs_and_steering import plotting
from signs_and_steering.backend import keras

# Every file that a training run can write in its output directory, and the subdirectories of commands that evaluate it.
OUTPUT_PATTERN = (
    r"(augmentation|cameras|classes|confusion|curves|failures|labels|mistakes|offsets|per_class|samples|steering|top5"
    r"|views)\.(png|jpg)|metrics\.json|summary\.md|history\.csv|(signs|finder)\.keras|best\.h5|tensorboard"
    r"|(evaluate|predict|replay)(-\d+)?"
)


def get_output_pattern(output_directory: Path | None, *output_paths: Path) -> str:
    """Extend OUTPUT_PATTERN with those of the run's other `output_paths` that are in `output_directory`."""
    patterns = [OUTPUT_PATTERN]
    for path in map(Path.resolve, output_paths):
        if output_directory and output_directory.resolve() in path.parents:
            entry = Path(path.relative_to(output_directory.resolve()).parts[0])
            patterns.append(rf"{re.escape(entry.stem)}(-\d+)?{re.escape(entry.suffix)}")  # Also match its backups.
    return "|".join(patterns)


def collect_settings(recipe: Any, args: argparse.Namespace) -> dict[str, Any]:
    """Return every setting that affects the run. With `--init`, the recipe's architecture does not."""
    settings = {"name": args.recipe, **asdict(recipe), "seed": args.seed}
    if "init" not in args:
        return settings
    unused_fields = recipe.ARCHITECTURE_FIELDS if args.init else ()
    settings["init"] = args.init and Path(args.init).name
    return {name: value for name, value in settings.items() if name not in unused_fields}


def write_report(
    output_directory: Path, model: keras.Model, settings: dict, results: dict, details: dict, start_s: float
) -> dict:
    """Write the report, and return the content of metrics.json. `start_s` is the run's start, by `time.monotonic`."""
    title = f"Recipe {settings['name']}, seed {settings['seed']}"
    if "history" in details:
        plotting.plot_training_curves(output_directory / "curves.png", title, details["history"], results["best_epoch"])
    results = results | {"minutes": (time.monotonic() - start_s) / 60, "parameters": model.count_params()}
    libraries = ("keras", keras.backend.backend(), "numpy")
    metrics = {
        "settings": settings,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in libraries},
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "results": results,
        **details,
    }
    (output_directory / "metrics.json").write_text(json.dumps(metrics, indent=1) + "\n", encoding="utf-8")

    sections = [
        f"# {title}",
        _format_table(["Result", "Value"], list(results.items())),
        _format_table(["Setting", "Value"], list(settings.items())),
        _format_table(["Layer", "Output", "Parameters"], [_describe_layer(layer) for layer in model.layers]),
        *(f"![{path.stem}]({path.name})" for path in sorted(output_directory.glob("*.[pj][np]g"))),
    ]
    (output_directory / "summary.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return metrics


def _describe_layer(layer: keras.Layer) -> tuple[str, str, str]:
    shapes = ", ".join("x".join(map(str, output.shape[1:])) for output in keras.tree.flatten(layer.output))
    return type(layer).__name__, shapes, f"{layer.count_params():,}"


def _format_table(headers: list[str], rows: list[Any]) -> str:
    lines = [f"| {' | '.join(headers)} |", "|" + "---|" * len(headers)]
    lines += [f"| {name} | {' | '.join(map(_format_cell, values))} |" for name, *values in rows]
    return "\n".join(lines)


def _format_cell(value: object) -> str:
    """Format a Markdown table cell. Strings are escaped, since they can contain a user's file names."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, str):
        return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", value).replace("\n", " ")
    return str(value)
