"""Associate detections across video frames into object tracks, so that each physical sign is listed once."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from signs_and_steering.signs import boxes
from signs_and_steering.signs.classifier import CONFIDENCE_THRESHOLD
from signs_and_steering.signs.detector import Detection

TRACK_TIMEOUT_S = 1.5
MAX_SPEED_SIZES_PER_S = 8  # How fast a sign can cross the frame, in multiples of its size.
MAX_SIZE_RATIO = 2  # A view that is this much smaller than another is classified less reliably.
MIN_VISIBLE_S = 0.15  # A single detection is usually a false positive, unless its frame lasts this long.
MIN_CLASS_CHANGE_S = 0.2  # How long a new class must persist, with each detection weighted by its probability.


class Observation(NamedTuple):
    time_s: float
    detection: Detection


class TrackedSign(NamedTuple):
    first_s: float
    last_s: float
    detection: Detection  # The most confident detection of the sign's class.


@dataclass
class ObjectTrack:
    """The detections at one moving position, which can show several signs in turn."""

    observations: list[Observation] = field(default_factory=list)
    class_ids: set[int | None] = field(default_factory=set)


class SignTracker:
    """Track the detections of frames that are `interval_s` apart."""

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s
        self.frame_count = 0
        self.active_tracks: list[ObjectTrack] = []
        self.finished_signs: list[TrackedSign] = []

    def add_frame(self, detections: list[Detection], time_s: float) -> None:
        """Greedily assign one frame's `detections` to the active tracks, and start a track for each of the rest."""
        self.frame_count += 1
        for track in self.active_tracks.copy():
            if time_s - self.interval_s - track.observations[-1].time_s > TRACK_TIMEOUT_S:
                self.finished_signs += self._extract_signs(track)
                self.active_tracks = [other for other in self.active_tracks if other is not track]
        costs = [
            (self._compute_cost(track, detection, time_s), track_index, detection_index)
            for track_index, track in enumerate(self.active_tracks)
            for detection_index, detection in enumerate(detections)
        ]
        assignments: dict[int, int] = {}
        for cost, track_index, detection_index in sorted(costs):
            if cost < 1 and detection_index not in assignments and track_index not in assignments.values():
                assignments[detection_index] = track_index
        for index, detection in enumerate(detections):
            if index in assignments:
                track = self.active_tracks[assignments[index]]
            else:
                self.active_tracks.append(track := ObjectTrack())
            track.observations.append(Observation(time_s, detection))
            track.class_ids.add(detection.class_id)

    def list_signs(self) -> list[TrackedSign]:
        """Return the signs so far, in order of appearance."""
        signs = itertools.chain(self.finished_signs, *map(self._extract_signs, self.active_tracks))
        return sorted(signs, key=lambda sign: sign.first_s)

    def _compute_cost(self, track: ObjectTrack, detection: Detection, time_s: float) -> float:
        """Return the association cost, which is below 1 for a possible match. A new class must be much closer."""
        last_s, last_detection = track.observations[-1]
        distance_px = np.linalg.norm(boxes.get_centers(detection.box) - boxes.get_centers(last_detection.box))
        size_px = _get_size_px(detection)
        if detection.class_id in track.class_ids:
            max_distance = 1 + MAX_SPEED_SIZES_PER_S * min(time_s - last_s, max(0.5, self.interval_s))
        elif 1 / MAX_SIZE_RATIO < size_px / _get_size_px(last_detection) < MAX_SIZE_RATIO:
            max_distance = 0.6
        else:
            return np.inf
        return float(distance_px / size_px / max_distance)

    def _extract_signs(self, track: ObjectTrack) -> list[TrackedSign]:
        """Split `track` wherever its class changes confidently."""
        if len(track.observations) == 1 and self.frame_count > 1 and self.interval_s < MIN_VISIBLE_S:
            return []
        start_indices = [0, *self._find_class_changes(track.observations), len(track.observations)]
        return [_summarize_sign(track.observations[start:end]) for start, end in itertools.pairwise(start_indices)]

    def _find_class_changes(self, observations: list[Observation]) -> list[int]:
        """Return the index of each observation that begins a reliable run of another class."""
        detections = [detection for _, detection in observations]
        min_size_px = max(map(_get_size_px, detections)) / MAX_SIZE_RATIO

        def group_by_class(indices: list[int]) -> list[list[int]]:
            return [list(run) for _, run in itertools.groupby(indices, lambda index: detections[index].class_id)]

        def is_outlier(before: list[int], run: list[int], after: list[int]) -> bool:
            is_enclosed = detections[before[0]].class_id == detections[after[0]].class_id
            return len(run) == 1 and is_enclosed and len(before) + len(after) > 2

        def is_reliable(run: list[int]) -> bool:
            duration_s = self.interval_s * sum(detections[index].probability for index in run)
            return duration_s >= MIN_CLASS_CHANGE_S and any(_get_size_px(detections[i]) >= min_size_px for i in run)

        is_confident = [detection.class_probabilities.max() >= CONFIDENCE_THRESHOLD for detection in detections]
        runs = group_by_class(np.flatnonzero(is_confident).tolist())
        outliers = {triple[1][0] for triple in zip(runs, runs[1:], runs[2:], strict=False) if is_outlier(*triple)}
        runs = group_by_class([index for run in runs for index in run if index not in outliers])
        runs = group_by_class([index for run in runs if is_reliable(run) for index in run])
        return [run[0] for run in runs[1:]]


def _summarize_sign(observations: list[Observation]) -> TrackedSign:
    """Choose the class by a vote that is weighted by prominence, since larger views are classified more reliably."""
    detections = [detection for _, detection in observations]
    weights: dict[int | None, float] = defaultdict(float)
    for detection in detections:
        weights[detection.class_id] += detection.prominence
    best = max(detections, key=lambda detection: (weights[detection.class_id], detection.probability))
    return TrackedSign(observations[0].time_s, observations[-1].time_s, best)


def _get_size_px(detection: Detection) -> float:
    return float(boxes.get_sizes(detection.box).max())
