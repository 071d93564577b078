"""The assignment of drive.py's frames to runs."""

import re
from pathlib import Path
from unittest.mock import Mock

import pytest

from signs_and_steering import file_utils
from signs_and_steering.serving import recorder
from signs_and_steering.serving.recorder import OUTPUT_PATTERN, FrameRecorder


def record_events(events, monkeypatch):
    """Replay `events`: "a" is a frame from connection a, "a?" manual mode, "a!" its disconnection, and "..." 10 s."""
    clock = Mock(return_value=0)
    monkeypatch.setattr(recorder, "time", Mock(monotonic=clock))
    with file_utils.open_output_directory(Path("run"), "run", OUTPUT_PATTERN) as directory:
        frame_recorder = FrameRecorder(directory)
        for event in events.split():
            clock.return_value += 10 if event == "..." else 0.01
            if event.endswith("!"):
                frame_recorder.register_disconnect(event[0])
            elif event != "...":
                frame_recorder.register_message(event[0])
            if event.isalpha():
                frame_recorder.save_frame(event, event.encode())
    frame_recorder.log_summary()


@pytest.mark.parametrize(
    ("events", "expected_runs"),
    [
        pytest.param("", [""], id="no frames"),
        pytest.param("a b a b b", ["aa", "bbb"], id="concurrent"),
        pytest.param("a a a! b b", ["aabb"], id="reconnect"),
        pytest.param("a a ... b a! b", ["aabb"], id="reconnect with the old socket open"),
        pytest.param("a b a! c b c", ["acc", "bb"], id="first reconnects"),
        pytest.param("a b a! b b! c", ["a", "bbc"], id="second reconnects"),
        pytest.param("a? b a", ["b", "a"], id="first starts in manual mode"),
        pytest.param("a ... a? b b", ["a", "bb"], id="first is in manual mode"),
        pytest.param("a a ... b b a b", ["aaa", "bbb"], id="idle connection resumes"),
        pytest.param("a ... b ... c a b c", ["aa", "bb", "cc"], id="two idle connections resume"),
        pytest.param("a ... b ... c b a c", ["aa", "cc", "bb"], id="two idle connections resume in reverse"),
    ],
)
def test_recorder_assigns_frames_to_runs(events, expected_runs, monkeypatch, capsys):
    record_events(events, monkeypatch)
    directories = [Path("run"), *sorted(Path("run").glob("simulator-*"))]
    runs = ["".join(path.read_text() for path in sorted(directory.glob("*.jpg"))) for directory in directories]
    assert runs == expected_runs
    assert re.findall(r"Saved (\d+) frames", capsys.readouterr().err) == [str(len(run)) for run in runs]


def test_recorder_output_is_backed_up_by_next_run(monkeypatch):
    record_events("a b", monkeypatch)
    record_events("c", monkeypatch)
    assert Path("run-1/simulator-2/frame_00000000.jpg").read_text() == "b"
