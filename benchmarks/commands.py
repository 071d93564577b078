"""Measure each command's time and memory, on a small and a large input, in this checkout and in another.

python -m benchmarks.commands RECORDING GTSRB_IN_KAGGLE_LAYOUT GTSDB OTHER_CHECKOUT
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks import measure_process
from signs_and_steering.console import SCRIPT_DIRECTORY

COMMANDS = (
    "sign_classifier.py --help",
    "sign_classifier.py --predict {new_images}/14-stop.jpg",
    "sign_classifier.py --predict {gtsrb}/Test",
    "sign_finder.py {gtsdb}/00600.jpg",
    "sign_finder.py {gtsdb}",
    "simulator.py --record short --track 77 --laps 0.1",
    "simulator.py --record long --track 77 --laps 1",
    "simulator.py --model pretrained --track 77 --speed 25",
    "replay.py pretrained short",
    "replay.py pretrained {recording}",
    "video.py short --overlay pretrained",
    "video.py long --overlay pretrained",
    "model.py --data {recording}",
    "demo.py",
)


def measure_script(script_path: Path, arguments: list[str]) -> str:
    """Return a table cell with the script's time and peak memory."""
    try:
        return "{:.1f} s, {:,.0f} MB".format(*measure_process(script_path, *arguments))
    except RuntimeError:
        return "fails"


def main() -> None:
    recording, gtsrb, gtsdb, other_checkout = (Path(name).absolute() for name in sys.argv[1:])
    paths = {"recording": recording, "gtsrb": gtsrb, "gtsdb": gtsdb, "new_images": SCRIPT_DIRECTORY / "new_images"}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as other_directory:
        for command in COMMANDS:
            script, *arguments = (word.format(**paths) for word in command.split())
            cells = []
            for checkout, working_directory in ((SCRIPT_DIRECTORY, directory), (other_checkout, other_directory)):
                with contextlib.chdir(working_directory):
                    cells.append(measure_script(checkout / script, arguments))
            print(command, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
