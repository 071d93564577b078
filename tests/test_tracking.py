import numpy as np
import pytest

from signs_and_steering.signs.detector import Detection
from signs_and_steering.signs.tracking import SignTracker

# The class id and the classifier's confidence of each symbol. "?" is ambiguous, and "U" is confidently unknown.
SYMBOLS = {"A": (1, 0.99), "B": (5, 0.99), "C": (14, 0.99), "?": (None, 0.5), "U": (None, 0.99)}


def make_detection(symbol, size_px=40, center_x=300):
    class_id, confidence = SYMBOLS[symbol]
    class_probabilities = np.zeros(45)
    class_probabilities[44 if class_id is None else class_id] = confidence
    box = np.array([center_x, 100] * 2) + np.array([-0.5, -0.5, 0.5, 0.5]) * size_px
    return Detection(box, 0.99, class_probabilities, class_id, 0.95)


def track_frames(frames, fps):
    """Return each sign's class id, and the indices of its first and last frames."""
    tracker = SignTracker(1 / fps)
    for index, detections in enumerate(frames):
        tracker.add_frame(detections, index / fps)
    return [
        (sign.detection.class_id, round(sign.first_s * fps), round(sign.last_s * fps)) for sign in tracker.list_signs()
    ]


@pytest.mark.parametrize(
    ("fps", "symbols", "expected_signs"),
    [
        pytest.param(12, "AAAABBBB", [(1, 0, 3), (5, 4, 7)], id="class change"),
        pytest.param(12, "AAA...BBB...CCC", [(1, 0, 2), (5, 6, 8), (14, 12, 14)], id="class changes after gaps"),
        pytest.param(12, "AAAABBBBAAAA", [(1, 0, 3), (5, 4, 7), (1, 8, 11)], id="class returns"),
        pytest.param(12, "AAAAB?B?B", [(1, 0, 3), (5, 4, 8)], id="new class is intermittent"),
        pytest.param(12, "AAAABBABB", [(1, 0, 3), (5, 4, 8)], id="new class is misclassified once"),
        pytest.param(12, "AAAAUUUUUU", [(1, 0, 3), (None, 4, 9)], id="new class is unknown"),
        pytest.param(12, "AAAABAAAA", [(1, 0, 8)], id="one misclassification"),
        pytest.param(12, "AAAABBAAAA", [(1, 0, 9)], id="two misclassifications"),
        pytest.param(12, "BAAAAAC", [(1, 0, 6)], id="misclassified at both ends"),
        pytest.param(12, "AAABAAABAAABAAA", [(1, 0, 14)], id="recurring misclassification"),
        pytest.param(12, "????AAAAAA", [(1, 0, 9)], id="ambiguous at first"),
        pytest.param(10, "BAA" + 47 * "." + "AA", [(1, 0, 2), (1, 50, 51)], id="timeout"),
        pytest.param(12, "..A..", [], id="single detection"),
        pytest.param(25, "A", [(1, 0, 0)], id="single frame"),
        pytest.param(1, "..A..", [(1, 2, 2)], id="slow, single detection"),
        pytest.param(1, "ABCB", [(1, 0, 0), (5, 1, 1), (14, 2, 2), (5, 3, 3)], id="slow, class changes"),
        pytest.param(1, "AABAA", [(1, 0, 4)], id="slow, one misclassification"),
        pytest.param(1, "A.A...A", [(1, 0, 2), (1, 6, 6)], id="slow, timeout"),
    ],
)
def test_tracker_lists_signs_at_one_position(fps, symbols, expected_signs):
    frames = [[] if symbol == "." else [make_detection(symbol)] for symbol in symbols]
    assert track_frames(frames, fps) == expected_signs


def test_tracker_ignores_class_of_distant_views():
    frames = [[make_detection("B" if index < 5 else "A", size_px=16 + 4 * index)] for index in range(15)]
    assert track_frames(frames, 12) == [(1, 0, 14)]


def test_tracker_separates_signs_of_different_sizes():
    frames = 4 * [[make_detection("A", size_px=100)]] + 4 * [[make_detection("B", size_px=30)]]
    assert track_frames(frames, 12) == [(1, 0, 3), (5, 4, 7)]


def test_tracker_follows_motion_in_slow_video():
    frames = [[make_detection("A", center_x=300 * index)] for index in range(3)]
    assert track_frames(frames, 1) == [(1, 0, 2)]
