"""Which directories are splits and which are classes, and how CSV files label images."""

import json
from collections import Counter
from pathlib import Path

import pytest
from conftest import make_solid_image, save_image

import sign_classifier
from signs_and_steering.console import UserError
from signs_and_steering.signs import gtsrb
from signs_and_steering.signs.classifier import Classifier
from signs_and_steering.signs.evaluation import align_labels
from signs_and_steering.signs.loaders import read_dataset

ROOT = Path("set")
UDACITY_NAMES = {
    key: f"{name[:11]} ({name[12:]}km/h)" if name.startswith("Speed") else name.lower()
    for key, name in gtsrb.CLASSES.items()
}


def write_files(image_names, texts=None):
    """Write a distinct image for each of the space-separated `image_names`, and the files in `texts`."""
    for index, name in enumerate(image_names.split()):
        save_image(ROOT / name, make_solid_image((index, 0, 0), 8, 8))
    for name, text in (texts or {}).items():
        (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / name).write_text(text, encoding="utf-8")


def write_directories(names):
    write_files(" ".join(f"{name}/{index}.png" for index, name in enumerate(names.split())))


def read_assignments(root=ROOT):
    """Map the path of each image to "split:class"."""
    data = read_dataset(root)
    return {
        example.source.relative_to(root).as_posix(): f"{split}:{data.class_names[example.label]}"
        for split in ("train", "validation", "test")
        for example in getattr(data, split)
    }


def assert_assignments(image_names, expected):
    """Assert the "split:class" of each image. A dash means that the image is skipped."""
    assignments = read_assignments()
    assert [assignments.get(name, "-") for name in image_names.split()] == expected.split()


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("training_set/a training_set/b test_set/a test_set/b", "train:a train:b test:a test:b"),
        ("TrainSet/a TrainSet/b dev/b", "train:a train:b validation:b"),
        (
            "seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_pred/seg_pred",
            "train:a train:b test:a -",
        ),
        ("my_test/DATA/a my_test/DATA/b my_test/TEST/a my_test/TEST/b", "train:a train:b test:a test:b"),
        ("images/train/a images/train/b images/val/a", "train:a train:b validation:a"),
        ("a/train a/test b/train b/test", "train:a test:a train:b test:b"),
        ("a b test/a test/b", "train:a train:b test:a test:b"),
        ("train/a train/b", "train:a train:b"),
        ("valid/a valid/b", "train:a train:b"),
        ("x/y/a x/y/b", "train:a train:b"),
        ("a/images b/images", "train:a train:b"),
        ("a a/more b", "train:a train:a train:b"),
        ("a b test", "train:a train:b train:test"),
        ("a test train", "train:a train:test train:train"),
        ("train/test train/train test/test test/train", "train:test train:train test:test test:train"),
        ("train/a train/b test/a test/c", "train:a train:b test:a test:c"),
        ("train/a train/b test", "train:a train:b -"),
        ("train/a train/b test/unknown samples", "train:a train:b - -"),
        ("train/a train/b test/a backup/a backup/b", "train:a train:b test:a - -"),
    ],
)
def test_read_dataset_infers_splits_and_classes(directories, expected):
    write_directories(directories)
    assert_assignments(" ".join(f"{name}/{index}.png" for index, name in enumerate(directories.split())), expected)


@pytest.mark.parametrize(
    ("directories", "expected_line"),
    [
        ("speed/30 speed/50 warning/ice warning/children", "speed/ contains 30/, 50/"),
        ("signs/a signs/b new", "new/ contains 1 image"),
        ("one/a one/b two/a two/b", "two/ contains a/, b/"),
        ("train/a train/b holdout/a", "holdout/ contains a/"),
        ("train/a/day train/a/night train/b/day train/b/night test/a/day", "train/a/ contains day/, night/"),
        ("train/a train/b test/0 test/1", "test/ contains 0/, 1/"),
        ("train/speed/30 train/speed/50 train/warning/ice train/warning/children", "speed/ contains 30/, 50/"),
        ("train/speed/30 train/speed/50 train/stop test/speed/30 test/speed/50", "train/speed/ contains 30/, 50/"),
    ],
)
def test_read_dataset_rejects_ambiguous_tree(directories, expected_line):
    write_directories(directories)
    with pytest.raises(UserError, match=f"(?s)cannot tell which directories.*{expected_line}"):
        read_dataset(ROOT)


@pytest.mark.parametrize("directories", ["train test", "train valid test extra", "train/images valid/images", "."])
def test_read_dataset_rejects_unlabeled_splits(directories):
    write_directories(directories)
    with pytest.raises(UserError, match="but no labels"):
        read_dataset(ROOT)


@pytest.mark.parametrize("directory", ["", "images/", "photos/"])
@pytest.mark.parametrize(
    "text",
    [
        "id,filename,label\n1,0.png,stop\n0,1.png,yield",
        "id,label\n0,stop\n1,yield",
        "image_id,category\n000,stop\n001,yield",
        "Class;Image\nstop;0.JPG\nyield;1.JPG",
        ",file_path,target\n0,C:\\old\\0.png,stop\n1,C:\\old\\1.png,yield",
        "name,class\n0.png,stop\n1.png,yield",
        "file,class_id,class_name\n0.png,14,stop\n1.png,13,yield",
        "img,label,class\n0.png,stop,1\n1.png,yield,0",
        "filename, stop, yield\n0.png, 1, 0\n1.png, 0, 1",
        "file,class_id,class_name\n0.png,1.4e+01,stop\n1.png,13.0,yield",
        "0.png,stop\n1.png,yield",
    ],
)
def test_read_dataset_labels_flat_directory_from_table(directory, text):
    write_files(names := f"{directory}0.png {directory}1.png {directory}2.png", {"signs.csv": text})
    assert_assignments(names, "train:stop train:yield -")


@pytest.mark.parametrize(
    ("image_names", "tables", "expected"),
    [
        pytest.param(
            "train/1.png train/2.png test/1.png",
            {
                "train.csv": "id,label\n1,a\n2,b",
                "test.csv": "id,file\n1,1.png",
                "sample_submission.csv": "id,label\n1,a",
            },
            "train:a train:b -",
            id="Kaggle competition",
        ),
        pytest.param(
            "img/1.png img/2.png img/3.png",
            {"train.csv": "id,label\n1,a\n2,b", "val.csv": "id,label\n3,b"},
            "train:a train:b validation:b",
            id="table per split",
        ),
        pytest.param(
            "a/1.png b/1.png b/2.png",
            {"train.csv": "path,label\na/1.png,a\nb/1.png,b", "test.csv": "path,label\nb/2.png,b"},
            "train:a train:b test:b",
            id="table per split, with class directories",
        ),
        pytest.param(
            "1.png 2.png 3.png",
            {"all.csv": "file,label,split\n1.png,a,train\n2.png,b,train\n3.png,a,test"},
            "train:a train:b test:a",
            id="split column",
        ),
        pytest.param(
            "train/1.png train/2.png train/3.png valid/1.png",
            {
                "train/_classes.csv": "filename, Unlabeled, label, b\n1.png, 0, 1, 0\n2.png, 0, 0, 1\n3.png, 1, 0, 0",
                "valid/_classes.csv": "filename, b, notes\n1.png, 1, checked",
            },
            "train:label train:b - validation:b",
            id="Roboflow CSV",
        ),
        pytest.param(
            "day/1.png day/2.png night/1.png night/2.png",
            {"labels.csv": "path,label\nday/1.png,a\nday/2.png,b\nnight/1.png,b\nnight/2.png,b"},
            "train:a train:b train:b train:b",
            id="directories that are not classes",
        ),
        pytest.param(
            "stop_sign/1.png yield/2.png",
            {"labels.csv": "file,label\n1.png,stop\n2.png,yield"},
            "train:stop train:yield",
            id="one directory named for its class",
        ),
        pytest.param(
            "speed/30/1.png speed/50/2.png stop/3.png",
            {"labels.csv": "file,label\n1.png,30\n2.png,50\n3.png,stop"},
            "train:30 train:50 train:stop",
            id="nested classes",
        ),
        pytest.param(
            "a/1.png b/2.png 1.png",
            {"labels.csv": "file,class_id\n1.png,b"},
            "train:a train:b test:b",
            id="loose test images",
        ),
        pytest.param(
            "a/1.png a/2.png a/3.png a/new.png test/5.png",
            {"labels.csv": "file,label\n1.png,a\n2.png,a\n3.png,test\n5.png,test"},
            "train:a train:a train:a train:a train:test",
            id="moved and added images",
        ),
        pytest.param(
            "stop/1.png yield/2.png",
            {"labels.csv": "file,label\n1.png,0\n2.png,1"},
            "train:stop train:yield",
            id="numbers for named directories",
        ),
        pytest.param(
            "0.png 1.png",
            {"train.csv": "id,label\n0,1\n1,0", "classes.csv": "id,name\n0,stop\n1,yield"},
            "train:yield train:stop",
            id="table of names",
        ),
    ],
)
def test_read_dataset_combines_tables_and_directories(image_names, tables, expected):
    write_files(image_names, tables)
    assert_assignments(image_names, expected)


@pytest.mark.parametrize(
    ("text", "expected_cause"),
    [
        ("id,filename\n0,2.png\n1,3.png", "but no labels"),
        ("file,label\n1.png,a", "line 2: 1.png could be"),
        ("file,a,b\n2.png,1,0\n3.png,0,1\n4.png,1,1", r"line 4: 4.png has 2 classes \(a, b\)"),
        ("file,class,label\n2.png,a,x\n3.png,a,y", "class and label group the images differently"),
        ("file,a,b\n2.png,1,0\n3.png,0,1\n4.png,0,#REF!", "line 4: expected 0 or 1 .* '#REF!'"),
        ("file,label\n2.png,a,b", "line 2: more columns"),
    ],
)
def test_read_dataset_rejects_ambiguous_table(text, expected_cause):
    write_files("train/1.png test/1.png train/2.png train/3.png train/4.png", {"labels.csv": text})
    with pytest.raises(UserError, match=expected_cause):
        read_dataset(ROOT)


@pytest.mark.parametrize(
    "annotations",
    [
        {"labels/day/1.txt": "0 0.5 0.5 0.2 0.2\n", "labels/night/2.txt": ""},
        {"Annotations/1.xml": "<annotation><object><bndbox/></object></annotation>"},
        {"coco.json": '{"images": [{"file_name": "day/1.png"}], "annotations": [{"bbox": [1, 1, 2, 2]}]}'},
        {"_annotations.csv": "filename,class,xmin,ymin,xmax,ymax\n1.png,stop,1,1,2,2"},
    ],
    ids=["YOLO", "Pascal VOC", "COCO", "CSV"],
)
def test_read_dataset_rejects_detection_dataset(annotations):
    write_files("day/1.png night/2.png", annotations)
    with pytest.raises(UserError, match=r"detection dataset.*sign_finder.py.* --train --data set"):
        read_dataset(ROOT)


def test_read_dataset_ignores_unrelated_files():
    texts = {"a/1.txt": "Taken at dusk", "b/2.json": "{}", "history.csv": "epoch,loss\n1,0.5", "notes.csv": ""}
    write_files("a/1.png b/2.png", texts)
    assert_assignments("a/1.png b/2.png", "train:a train:b")


def test_read_dataset_keeps_different_images_with_same_name():
    write_files(names := "de/train/a/1.png de/train/b/1.png fr/train/a/1.png fr/train/b/1.png")
    (ROOT / "fr/train/b/1.png").write_bytes((ROOT / "de/train/b/1.png").read_bytes())
    assert_assignments(names, "train:a train:b train:a -")


def test_read_dataset_recognizes_gtsrb_with_udacity_names(tiny_gtsrb):
    rows = "".join(f"{key},{name}\n" for key, name in UDACITY_NAMES.items())
    (tiny_gtsrb / "signnames.csv").write_text(f"ClassId,SignName\n{rows}")
    assert read_dataset(tiny_gtsrb).classes == gtsrb.CLASSES


@pytest.mark.parametrize(
    ("case", "expected_counts"),
    [
        ("other-split-names", {"train:stop": 3, "train:yield": 3, "test:stop": 3, "test:yield": 3}),
        ("id-column", {f"train:{label}": 1 for label in (14, 13, 17, 12, 38, 35, 25, 4)}),
        (
            "roboflow-classes-csv",
            {
                f"{split}:{name}": count
                for split, count in (("train", 6), ("validation", 2), ("test", 2))
                for name in ("give-way", "limit-50", "no-entry")
            },
        ),
    ],
)
def test_read_dataset_reads_real_case(sample_data, case, expected_counts):
    assert Counter(read_assignments(sample_data / "cases/sign-sets" / case).values()) == expected_counts


@pytest.mark.parametrize(
    ("case", "expected_cause"),
    [
        ("stray-directory", "(?s)signs/ contains stop/, yield/.*new photos/ contains 3 images"),
        ("nested-classes", "warning/ contains children/, ice/"),
        ("yolo-export", "sign_finder.py.* --train"),
    ],
)
def test_read_dataset_rejects_real_case(sample_data, case, expected_cause):
    with pytest.raises(UserError, match=expected_cause):
        read_dataset(sample_data / "cases/sign-sets" / case)


def test_summary_lists_classes_with_counts(capsys):
    write_files("train/a/1.png train/a/2.png train/止/3.png valid/a/4.png test/止/5.png")
    sign_classifier.main(["--summary", "--data", ROOT])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [["2", "1", "0", "a"], ["1", "0", "1", "止"]]
    sign_classifier.main(["--summary", "--data", ROOT, "--json"])
    assert json.loads(capsys.readouterr().out) == {"train": 3, "validation": 1, "test": 1, "classes": 2}


def get_aligned_labels(root, classes):
    return [example.label for example in align_labels(read_dataset(root), Classifier(None, classes))]


def test_align_labels_matches_names_and_logs_numbers(capsys):
    write_directories("13 no_entry STOP")
    assert sorted(get_aligned_labels(ROOT, gtsrb.CLASSES)) == [13, 14, 17]
    assert 'matched by their number in the model: 13 is "Give way".' in capsys.readouterr().err


def test_align_labels_rejects_numbers_that_may_be_speed_limits():
    write_directories("20 30")
    assert get_aligned_labels(ROOT, {"30": "30", "20": "20"}) == [1, 0]
    with pytest.raises(UserError, match=r'20 could be "Speed limit 20", or .* "Bend to the right"'):
        get_aligned_labels(ROOT, gtsrb.CLASSES)
    write_files("", {"labels.csv": "ClassId,Name\n20,Speed limit 20\n30,Speed limit 30"})
    assert get_aligned_labels(ROOT, gtsrb.CLASSES) == [0, 1]


def test_align_labels_matches_gtsrb_in_other_wording_or_order(tiny_gtsrb):
    assert get_aligned_labels(tiny_gtsrb, UDACITY_NAMES) == [2, 10]
    text_order = sorted(gtsrb.CLASSES)
    assert get_aligned_labels(tiny_gtsrb, {key: key for key in text_order}) == [text_order.index("2"), 2]
