"""The German Traffic Sign Recognition Benchmark: its classes, their symmetries, and its download."""

import hashlib
import http.client
import re
import shutil
import ssl
import urllib.request
import zipfile
from pathlib import Path

import truststore
from tqdm.utils import CallbackIOWrapper

from signs_and_steering import console, file_utils
from signs_and_steering.console import UserError

CLASSES = {  # Directory name to class name.
    "0": "Speed limit 20",
    "1": "Speed limit 30",
    "2": "Speed limit 50",
    "3": "Speed limit 60",
    "4": "Speed limit 70",
    "5": "Speed limit 80",
    "6": "End of speed limit 80",
    "7": "Speed limit 100",
    "8": "Speed limit 120",
    "9": "No overtaking",
    "10": "No overtaking by lorries",
    "11": "Priority at next junction",
    "12": "Priority road",
    "13": "Give way",
    "14": "Stop",
    "15": "No vehicles",
    "16": "No lorries",
    "17": "No entry",
    "18": "Danger",
    "19": "Bend to the left",
    "20": "Bend to the right",
    "21": "Double bend",
    "22": "Uneven road",
    "23": "Slippery road",
    "24": "Road narrows on the right",
    "25": "Road works",
    "26": "Traffic lights",
    "27": "Pedestrians",
    "28": "Children",
    "29": "Cyclists",
    "30": "Ice or snow",
    "31": "Wild animals",
    "32": "End of all limits",
    "33": "Turn right ahead",
    "34": "Turn left ahead",
    "35": "Ahead only",
    "36": "Ahead or right",
    "37": "Ahead or left",
    "38": "Keep right",
    "39": "Keep left",
    "40": "Roundabout",
    "41": "End of no overtaking",
    "42": "End of no overtaking by lorries",
}
BENCHMARK_COUNTS = (39_209, 12_630)  # Training and test images.
FRAMES_PER_TRACK = 30  # A track is the video frames of one physical sign.

SPEED_LIMITS = {"20": 0, "30": 1, "50": 2, "60": 3, "70": 4, "80": 5, "100": 7, "120": 8}  # Numerals to class id.
END_OF_LIMIT_80 = 6
PRIORITY_ROAD = 12
GIVE_WAY = 13
ROAD_WORKS = 25
ICE_OR_SNOW = 30
END_OF_ALL_LIMITS = 32
PROHIBITORY = (*SPEED_LIMITS.values(), 9, 10, 15, 16)  # Red rings.
DANGER = (11, *range(18, 32))  # Upright triangles.
MANDATORY = tuple(range(33, 41))  # Blue discs.
# The class of each sign after a horizontal flip. A flipped pictogram keeps its class, as other countries draw it so.
FLIPPED_LABELS = {label: label for label in (11, 12, 13, 15, 17, 18, 21, 22, 23, 25, 26, 27, 28, 29, 30, 31, 35)}
FLIPPED_LABELS |= {19: 20, 20: 19, 33: 34, 34: 33, 36: 37, 37: 36, 38: 39, 39: 38}
# Any quarter turn makes most discs an unknown sign. For these exceptions, only the listed rotations do.
UNKNOWN_ROTATIONS_DEG = {15: (), 40: (), 33: (180,), 34: (180,), 36: (180,), 37: (180,), 38: (45, -45), 39: (45, -45)}

DOWNLOAD_URL = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
ARCHIVE_MD5 = {
    "GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
    "GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
    "GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
}
MAX_ARCHIVE_BYTES = 1_000_000_000


def has_same_classes(classes: dict[str, str]) -> bool:
    """Return whether `classes` are GTSRB's in any wording or language: 0 to 42, with the same speed limits."""
    return classes.keys() == CLASSES.keys() and all(
        numerals in re.findall(r"\d+", classes[str(class_id)]) for numerals, class_id in SPEED_LIMITS.items()
    )


def download_dataset(directory: Path) -> None:
    """Download and extract GTSRB into `directory`. After a failure, verified archives are kept for the next call."""
    archive_directory = directory.resolve() / ".download"  # A symbolic link's target may not exist yet.
    archive_directory.mkdir(parents=True, exist_ok=True)
    console.log(f"Downloading GTSRB to {directory}.")
    for name, checksum in ARCHIVE_MD5.items():
        if (archive_directory / name).exists():
            continue
        try:
            _download_file(DOWNLOAD_URL + name, checksum, archive_directory / name)
        except (OSError, http.client.HTTPException) as error:
            is_untrusted = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
            action = "Download it in a browser, and" if is_untrusted else "Run this again, or"
            predict_command = console.format_command("sign_classifier.py", "--predict", "new_images")
            raise UserError(
                f"cannot download {DOWNLOAD_URL}{name} ({error}).\n{action} extract GTSRB into {directory} "
                "(official, Kaggle or Udacity layout), or pass it to --data.\n"
                f"Classifying images needs no dataset: {predict_command}"
            ) from error
    # A subdirectory can be moved into place atomically even if `directory` is a mount point or has hidden files.
    with file_utils.write_atomically(directory / "official") as temporary_path:
        for name in ARCHIVE_MD5:
            with zipfile.ZipFile(archive_directory / name) as archive:
                archive.extractall(temporary_path)  # This drops ".." and drive letters, and creates no links.
    shutil.rmtree(archive_directory)


def _download_file(url: str, expected_md5: str, path: Path) -> None:
    # Use the system's certificates: python.org's macOS build has none, and a school's proxy adds its own.
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with (
        urllib.request.urlopen(url, timeout=30, context=context) as response,
        file_utils.write_atomically(path) as temporary_path,
        temporary_path.open("w+b") as file,
        console.create_progress_bar(path.name, "B", total=response.length) as bar,
    ):

        def count_bytes(byte_count: int) -> None:
            bar.update(byte_count)
            if file.tell() > MAX_ARCHIVE_BYTES:
                raise OSError(f"the file is over the limit of {MAX_ARCHIVE_BYTES:,} bytes")

        bar.unit_scale = True
        shutil.copyfileobj(CallbackIOWrapper(count_bytes, response, "read"), file)
        file.seek(0)
        actual_md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if actual_md5 != expected_md5:
            raise OSError(f"the file is truncated or corrupt: its checksum is {actual_md5}, expected {expected_md5}")
