"""Save the frames of drive.py, with one run for each simulator that drives at the same time.

The protocol does not identify a simulator, and Unity's leaves its old socket open when it returns to its menu.
So a new connection continues a run whose connection is closed or idle. If an idle one resumes, the run is split again.
"""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from signs_and_steering import console

# The frames, the timestamps that Udacity's drive.py writes, and the runs of further simulators.
OUTPUT_PATTERN = r"frame_\d{8}\.jpg|\d{4}(_\d\d){5}_\d{3}\.jpg|simulator-\d+"
IDLE_TIMEOUT_S = 1.5


@dataclass
class Run:
    """A directory of frames. `first_indices` has the first frame of each connection that wrote to it, in order."""

    directory: Path
    first_indices: dict[str, int] = field(default_factory=dict)
    next_index: int = 0
    saved_count: int = 0

    @property
    def latest_sid(self) -> str:
        return next(reversed(self.first_indices))

    def get_frame_path(self, index: int) -> Path:
        return self.directory / f"frame_{index:08d}.jpg"


class FrameRecorder:
    """Saves frames without re-encoding them. A write error loses the frame, but does not stop serving."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.runs: list[Run] = []
        self.last_message_s: dict[str, float] = {}
        self.closed_sids: set[str] = set()
        self.has_logged_error = False

    def register_message(self, sid: str) -> None:
        """Mark the connection `sid` as active. Call this for every message, before `save_frame`."""
        self.last_message_s[sid] = time.monotonic()
        if (run := self._find_run(sid)) and run.latest_sid != sid:
            self._split_run(run, sid)

    def register_disconnect(self, sid: str) -> None:
        self.closed_sids.add(sid)

    def save_frame(self, sid: str, jpeg: bytes) -> None:
        run = self._find_run(sid) or self._find_ended_run() or self._create_run()
        run.first_indices.setdefault(sid, run.next_index)
        path = run.get_frame_path(run.next_index)
        run.next_index += 1
        try:
            path.write_bytes(jpeg)
            run.saved_count += 1
        except OSError as error:
            self._log_error(error)
            with contextlib.suppress(OSError):
                path.unlink()

    def log_summary(self) -> None:
        for run in self.runs or [Run(self.directory)]:
            command = console.format_command("video.py", run.directory)
            console.log(f"Saved {run.saved_count:,} frames. To encode them: {command}")

    def _find_run(self, sid: str) -> Run | None:
        return next((run for run in self.runs if sid in run.first_indices), None)

    def _find_ended_run(self) -> Run | None:
        """Return the most recently active of the runs whose connection is closed or idle."""
        idle_before_s = time.monotonic() - IDLE_TIMEOUT_S
        ended_runs = [
            run
            for run in self.runs
            if run.latest_sid in self.closed_sids or self.last_message_s[run.latest_sid] < idle_before_s
        ]
        return max(ended_runs, key=lambda run: self.last_message_s[run.latest_sid], default=None)

    def _create_run(self) -> Run:
        run = Run(self.directory / f"simulator-{len(self.runs) + 1}" if self.runs else self.directory)
        if self.runs:
            console.log(f"Another simulator is driving, so its frames are saved in {run.directory}.")
            with contextlib.suppress(OSError):  # The first write reports it.
                run.directory.mkdir()
        self.runs.append(run)
        return run

    def _split_run(self, run: Run, sid: str) -> None:
        """Move the frames of the connections that followed `sid` from `run` to a new run."""
        new_run, sids = self._create_run(), list(run.first_indices)
        new_run.first_indices = {later: run.first_indices.pop(later) for later in sids[sids.index(sid) + 1 :]}
        new_run.next_index = run.next_index
        for index in range(min(new_run.first_indices.values()), run.next_index):
            with contextlib.suppress(OSError):  # The frame was never written, or an earlier split moved it.
                run.get_frame_path(index).rename(new_run.get_frame_path(index))
                run.saved_count, new_run.saved_count = run.saved_count - 1, new_run.saved_count + 1

    def _log_error(self, error: OSError) -> None:
        if not self.has_logged_error:
            console.log(f"Cannot save frames in {self.directory} ({error.strerror}). Continuing without them.")
        self.has_logged_error = True
