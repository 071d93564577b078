import os
from pathlib import Path

import pytest

from signs_and_steering import file_utils
from signs_and_steering.console import UserError
from signs_and_steering.file_utils import write_atomically


def read_directory():
    return {name: Path(name).read_text() for name in os.listdir()}


def prepare_output_directory(directory):
    with file_utils.open_output_directory(directory, "run", r"\d\.jpg") as output_directory:
        return output_directory


def test_write_atomically_backs_up_only_on_success():
    for text in ("first", "second"):
        with write_atomically(Path("model.h5")) as temporary_path:
            temporary_path.write_text(text)
    with pytest.raises(KeyboardInterrupt), write_atomically(Path("model.h5")) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert read_directory() == {"model-1.h5": "first", "model.h5": "second"}


def test_write_atomically_keeps_both_versions_of_locked_file(monkeypatch):
    def deny_access(*_):
        raise PermissionError

    Path("run1.mp4").write_text("old")
    monkeypatch.setattr(file_utils, "back_up_files", deny_access)
    with pytest.raises(UserError, match=r"in use.*run1-1\.mp4"), write_atomically(Path("run1.mp4")) as temporary_path:
        temporary_path.write_text("new")
    assert read_directory() == {"run1.mp4": "old", "run1-1.mp4": "new"}


def test_write_atomically_backs_up_sibling_files_with_one_suffix():
    for name in ("model.h5", "model.json", "model-1.json"):
        Path(name).write_text(f"old {name}")
    with write_atomically(Path("model.h5")) as temporary_path:
        temporary_path.write_text("new")
        temporary_path.with_suffix(".json").write_text("new")
    assert read_directory() == {
        "model.h5": "new",
        "model.json": "new",
        "model-1.json": "old model-1.json",
        "model-2.h5": "old model.h5",
        "model-2.json": "old model.json",
    }


def test_write_atomically_stages_with_default_permissions():
    """On Windows, mode 0o700 sets an owner-only ACL that the file would keep."""
    Path("reference").mkdir()
    with write_atomically(Path("model.h5")) as temporary_path:
        assert temporary_path.parent.stat().st_mode == Path("reference").stat().st_mode
        temporary_path.touch()


def test_output_directory_backs_up_previous_run_and_rejects_other_files():
    directory = prepare_output_directory(Path("run.a"))
    (directory / "1.jpg").touch()
    (directory / ".DS_Store").touch()
    assert os.listdir(prepare_output_directory(directory)) == []
    assert Path("run.a-1/1.jpg").exists()
    (directory / "thesis.tex").touch()
    with pytest.raises(UserError, match=r"contains thesis\.tex"):
        prepare_output_directory(directory)
    with pytest.raises(UserError, match="cannot write"):
        prepare_output_directory(directory / "thesis.tex")
    assert os.listdir(directory) == ["thesis.tex"]


def test_default_output_directories_are_unique():
    assert len({prepare_output_directory(None) for _ in range(5)}) == 5
