"""Fine-tune the pretrained sign classifier on all of BelgiumTSC, and on five images per class. Print JSON.

python -m benchmarks.belgium DIRECTORY_WITH_TRAINING_AND_TESTING
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import measure_process

SEEDS = (0, 1, 2)
IMAGES_PER_CLASS = 5


def copy_few_shot_subset(source: Path, destination: Path, seed: int) -> Path:
    """Copy the test split, and IMAGES_PER_CLASS random training images of each class. Return `destination`."""
    rng = random.Random(seed)
    shutil.copytree(source / "Testing", destination / "Testing")
    for class_directory in sorted(source.glob("Training/0*")):
        (target := destination / "Training" / class_directory.name).mkdir(parents=True)
        for image_path in rng.sample(sorted(class_directory.glob("*.ppm")), IMAGES_PER_CLASS):
            shutil.copy(image_path, target)
    return destination


def measure_fine_tuning(data_directory: Path, seed: int, output_directory: Path) -> dict[str, float]:
    options = "--data", data_directory, "--init", "pretrained", "--seed", seed, "--out", output_directory
    duration_s, _ = measure_process("sign_classifier.py", *options)
    results = json.loads((output_directory / "metrics.json").read_text(encoding="utf-8"))["results"]
    return {
        "seed": seed,
        "seconds": duration_s,
        "pictures": results["test_pictures"],
        "accuracy": results["test_accuracy"],
    }


def main() -> None:
    source = Path(sys.argv[1])
    scores: dict[str, list] = {"all": [], "five_a_class": []}
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as directory:
            subset = copy_few_shot_subset(source, Path(directory, "subset"), seed)
            scores["all"].append(measure_fine_tuning(source, seed, Path(directory, "full-run")))
            scores["five_a_class"].append(measure_fine_tuning(subset, seed, Path(directory, "subset-run")))
    print(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
