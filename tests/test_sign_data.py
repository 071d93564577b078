import functools
import hashlib
import http.server
import json
import os
import pickle
import shutil
import socket
import threading
import tracemalloc
import unicodedata
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import create_symlink, make_solid_image, run_script, save_image
from PIL import Image

from signs_and_steering import file_utils
from signs_and_steering.console import UserError
from signs_and_steering.signs import gtsrb
from signs_and_steering.signs.dataset import decode_training_data, split_dataset
from signs_and_steering.signs.loaders import read_dataset
from signs_and_steering.signs.recipes import FAST


def get_colors(examples):
    return [example.image[0, 0].tolist() for example in examples]


def get_class_names(data, examples):
    return [data.class_names[example.label] for example in examples]


def assert_is_tiny_gtsrb(directory):
    data = read_dataset(directory)
    assert data.classes["2"] == "Speed limit 50"
    train_colors = get_colors(data.train)
    assert train_colors == [[label, track, frame] for label in (2, 10) for track, frame in np.ndindex(3, 2)]
    assert [[example.label, int(example.track[-5:])] for example in data.train] == [color[:2] for color in train_colors]
    assert [example.label for example in data.test] == [color[0] for color in get_colors(data.test)] == [2, 10]


def read_and_split(**overrides):
    return split_dataset(decode_training_data(read_dataset(Path()), (8, 8)), replace(FAST, **overrides), seed=0)


def save_distinct_images(*paths):
    for index, path in enumerate(paths):
        save_image(path, make_solid_image((index % 250, index // 250, 7), 8, 8))


def test_read_dataset_official_and_torchvision_layouts(tiny_gtsrb, capsys):
    assert_is_tiny_gtsrb(tiny_gtsrb)
    (tiny_gtsrb / "GTSRB/Final_Training/Images").rename(tiny_gtsrb / "GTSRB/Training")
    assert_is_tiny_gtsrb(tiny_gtsrb)
    assert "12 training and 2 test images. The benchmark has 39,209" in capsys.readouterr().err


def test_read_dataset_kaggle_layout_with_lowercase_duplicates(tiny_gtsrb):
    for path in tiny_gtsrb.rglob("*.ppm"):
        label = path.parent.name
        name = f"Train/{int(label)}/{label}_{path.stem}.png" if label.isdigit() else f"Test/{path.stem}.png"
        for copy_path in (Path("kaggle", name), Path("kaggle", name.lower())):
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            Image.open(path).save(copy_path)
    save_distinct_images("kaggle/Meta/2.png")
    Path("kaggle/Test/GT-final_test.csv").touch()
    Path("kaggle/Test.csv").write_text("Width,ClassId,Path\n30,10,Test/00001.png\n30,2,Test/00000.png\n")
    assert_is_tiny_gtsrb(Path("kaggle"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1250"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_read_dataset_accepts_spreadsheet_labels(tiny_gtsrb, encoding, delimiter):
    text = 'Prüfung\r\n\r\n"Class Id", Filename \r\n2.0,Kovač\\00000.ppm\r\n,\r\n 10 ,"00001.ppm"'
    (tiny_gtsrb / "GT-final_test.csv").write_bytes(text.replace(",", delimiter).encode(encoding))
    assert_is_tiny_gtsrb(tiny_gtsrb)


@pytest.mark.parametrize(
    ("row", "expected_cause"),
    [("00001.ppm;43", "labeled '43'"), ("00001.ppm;", "line 3: expected a"), ("00000.ppm;3", "line 3: .*again")],
)
def test_read_dataset_rejects_invalid_label(tiny_gtsrb, row, expected_cause):
    (tiny_gtsrb / "GT-final_test.csv").write_text(f"Filename;ClassId\n00000.ppm;2\n{row}\n")
    with pytest.raises(UserError, match=expected_cause):
        read_dataset(tiny_gtsrb)


def test_read_dataset_reports_missing_test_labels(tiny_gtsrb, capsys):
    (tiny_gtsrb / "GT-final_test.csv").unlink()
    assert read_dataset(tiny_gtsrb).test == []
    assert "separate download" in capsys.readouterr().err


def test_read_dataset_matches_unicode_class_names_across_splits():
    decomposed = unicodedata.normalize("NFD", "Überholen")  # macOS stores names in this form.
    save_distinct_images("set/train/Stopp/a.jpg", "set/train/Überholen/day/b.PNG", "set/train/止まれ/c.webp")
    save_distinct_images("set/valid/stopp/d.jpg", f"set/test/{decomposed}/e.jpg")
    data = read_dataset(Path())
    assert [name.lower() for name in get_class_names(data, data.train)] == ["stopp", "überholen", "止まれ"]
    assert [example.label for example in data.validation + data.test] == [0, 1]


def test_read_dataset_accepts_class_named_train():
    save_distinct_images("stop/a.jpg", "train/b.jpg")
    assert list(read_dataset(Path()).classes) == ["stop", "train"]


def test_read_dataset_names_43_numbered_classes_from_gtsrb_or_table():
    save_distinct_images(*(f"archive/myData/{label}/photo.png" for label in range(43)))
    assert read_dataset(Path()).classes == gtsrb.CLASSES
    Path("archive/labels.csv").write_text('ClassId,Name\n0,"Halt, Zoll"\n10,Zehn\n', encoding="utf-8")
    assert read_dataset(Path()).class_names[:11] == ["Halt, Zoll", *"123456789", "Zehn"]
    Path("archive/labels.csv").write_text("ClassId;Name\n0;Fußweg\n", encoding="cp1252")
    with pytest.raises(UserError, match=r"line 2: .*UTF-8"):
        read_dataset(Path())


@pytest.mark.parametrize("class_count", [5, 62])
def test_read_dataset_distinguishes_belgium_from_gtsrb(class_count):
    indices = np.ndindex(class_count, 2, 2)
    train_paths = [f"Training/{label:05}/{track:05}_{frame:05}.ppm" for label, track, frame in indices]
    save_distinct_images(*train_paths, "Testing/00004/00009_00000.ppm")
    data = read_dataset(Path())
    assert data.class_names == [str(label) for label in range(class_count)]
    assert (len(data.train), get_class_names(data, data.test)) == (4 * class_count, ["4"])


def test_read_dataset_includes_image_added_to_gtsrb(tiny_gtsrb):
    save_distinct_images(tiny_gtsrb / "GTSRB/Final_Training/Images/00010/IMG_2001.jpg")
    data = read_dataset(tiny_gtsrb)
    assert (len(data.train), get_class_names(data, data.train)[-1]) == (13, "No overtaking by lorries")


@pytest.mark.parametrize("pattern", ["{:05}_{:05}.png", "sign{}-frame{}.png", "00001_{:05}_{:05}_png.rf.9f3a.png"])
def test_split_dataset_keeps_track_in_one_split(pattern):
    for label, track, frame in np.ndindex(2, 4, 3):
        save_image(f"{label}/{pattern.format(track, frame)}", make_solid_image((label, track, frame), 8, 8))
    data = read_and_split(validation_fraction=0.5)
    train_tracks = {tuple(color[:2]) for color in get_colors(data.train)}
    validation_tracks = {tuple(color[:2]) for color in get_colors(data.validation)}
    assert (len(train_tracks), len(validation_tracks), train_tracks & validation_tracks) == (4, 4, set())


@pytest.mark.parametrize("split_by_track", [True, False])
def test_split_dataset_keeps_duplicates_in_one_split(split_by_track):
    for label, index in np.ndindex(2, 8):
        for name in (f"a{index}.png", f"b{index}.bmp"):
            save_image(f"{label}/{name}", make_solid_image((label, index, 0), 8, 8))
    data = read_and_split(validation_fraction=0.5, split_by_track=split_by_track)
    assert data.validation
    assert not [color for color in get_colors(data.validation) if color in get_colors(data.train)]


def test_split_dataset_keeps_last_track_in_training(tiny_gtsrb):
    data = read_dataset(tiny_gtsrb)
    train = [example for example in data.train if example.label == 2 or int(example.track) == 0]
    validation = split_dataset(replace(data, train=train), replace(FAST, validation_fraction=0.9), seed=0).validation
    assert [example.label for example in validation] == [2] * 4
    with pytest.raises(UserError, match="two known tracks"):
        split_dataset(replace(data, train=[example for example in train if int(example.track) == 0]), FAST, seed=0)


def write_pickle(name, tracks, is_shuffled=False, protocol=3):
    colors = [(label, track, 0) for label in (10, 2) for track in tracks for _ in range(30)]
    images = np.stack([make_solid_image(color, 32, 32) for color in colors])
    images = np.random.default_rng(0).permutation(images) if is_shuffled else images
    Path(name).write_bytes(pickle.dumps({"features": images, "labels": images[:, 0, 0, 0].copy()}, protocol))


@pytest.mark.parametrize(
    ("has_validation", "is_shuffled", "protocol"), [(True, False, 2), (False, False, 5), (True, True, 3)]
)
def test_udacity_pickles_split_by_track(has_validation, is_shuffled, protocol):
    write_pickle("train.p", [0, 1, 2], is_shuffled, protocol)
    write_pickle("test.p", [9])
    if has_validation:
        write_pickle("valid.p", [3], is_shuffled)
    data = split_dataset(read_dataset(Path()), replace(FAST, validation_fraction=0.3), seed=0)
    assert (len(data.train), len(data.validation), len(data.test)) == (120 + 60 * has_validation, 60, 60)
    assert not set(map(tuple, get_colors(data.train))) & set(map(tuple, get_colors(data.validation)))
    assert [example.label for example in data.train] == [color[0] for color in get_colors(data.train)]


class PickledCall:
    """An object that is pickled as a call of `function`."""

    def __init__(self, function, arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


RECONSTRUCT_ARRAY = np.empty(0).__reduce__()[0]


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps({"features": PickledCall(np.ndarray, ((10**5, 99, 99, 3), "u1")), "labels": [0]}),
        pickle.dumps({"features": PickledCall(RECONSTRUCT_ARRAY, (np.ndarray, (10**9,), "O")), "labels": [0]}),
        pickle.dumps({"features": [make_solid_image(0)] * 9000, "labels": [0] * 9000}),
        pickle.dumps({"features": [[[[0] * 999] * 999] * 999], "labels": [0]}),
        b"Nr\xff\xff\xff\x0f.",
        b"\x96\x00\x00\x00\x00\x01\x00\x00\x00.",
    ],
    ids=["ndarray", "reconstruct", "repeated reference", "nested lists", "memo", "bytearray"],
)
def test_udacity_pickles_reject_oversized_allocation(content):
    write_pickle("test.p", [0])
    Path("train.p").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="not a pickle of"):
            read_dataset(Path())
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_udacity_pickles_reject_code():
    write_pickle("test.p", [0])
    Path("train.p").write_bytes(pickle.dumps({"features": PickledCall(os.mkdir, ("executed",))}))
    with pytest.raises(UserError, match="only arrays"):
        read_dataset(Path())
    assert not Path("executed").exists()


def test_summary_counts_default_dataset(tiny_gtsrb):
    shutil.copytree(tiny_gtsrb, "data/gtsrb")
    summary = json.loads(run_script("sign_classifier.py", "--summary", "--json").stdout)
    assert summary == {"train": 10, "validation": 2, "test": 2, "classes": 2}


@pytest.mark.parametrize("initial_state", ["absent", "hidden file", "symlink"])
def test_download_rejects_truncated_archive_and_recovers(tiny_gtsrb, monkeypatch, tmp_path, initial_state):
    Path("data").mkdir()
    if initial_state == "hidden file":
        Path("data/gtsrb").mkdir()
        Path("data/gtsrb/.DS_Store").touch()
    elif initial_state == "symlink":
        Path("other disk").mkdir()
        create_symlink("data/gtsrb", tmp_path / "other disk")
    archive_path = Path(shutil.make_archive("signs", "zip", tiny_gtsrb))
    with zipfile.ZipFile(archive_path, "a") as archive:
        archive.writestr("../../escaped.txt", "")
    content = archive_path.read_bytes()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(gtsrb, "DOWNLOAD_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(gtsrb, "ARCHIVE_MD5", {archive_path.name: hashlib.md5(content).hexdigest()})
        archive_path.write_bytes(content[:-100])
        with pytest.raises(UserError, match="truncated or corrupt"):
            gtsrb.download_dataset(Path("data/gtsrb"))
        assert not any(file_utils.walk_files(Path("data")))
        archive_path.write_bytes(content)
        gtsrb.download_dataset(Path("data/gtsrb"))
        server.shutdown()
    assert_is_tiny_gtsrb(Path("data/gtsrb"))
    assert [path.parent.name for path in Path().rglob("escaped.txt")] == ["official"]
    assert set(os.listdir("data/gtsrb")) - {".DS_Store"} == {"official"}


def test_download_connection_error_gives_advice(monkeypatch):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(gtsrb, "DOWNLOAD_URL", f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}/")
        with pytest.raises(UserError, match=r"(?s)extract GTSRB into data.gtsrb.*--predict"):
            gtsrb.download_dataset(Path("data/gtsrb"))
