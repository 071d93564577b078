"""Serve a steering model to the Udacity simulator, or to simulator.py.

python drive.py model.h5        then choose Autonomous Mode in the simulator
python drive.py model.h5 run1   also save every frame in run1/, for video.py
"""

import base64
import binascii
import contextlib
import math
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from signs_and_steering import backend, cli, console, file_utils
from signs_and_steering.serving import UNITY_PORT, live_view
from signs_and_steering.serving.live_view import SimulatorStatus
from signs_and_steering.serving.recorder import OUTPUT_PATTERN, FrameRecorder
from signs_and_steering.steering import models
from signs_and_steering.steering.frames import JPEG_END_MARKER, read_frame
from signs_and_steering.steering.models import SteeringModel
from signs_and_steering.steering.speed_control import SpeedController, add_speed_argument

LOCALIZED_NUMBER = re.compile(r"-?\d+(?:([.,\u066b/])\d+)?", re.ASCII)
MAX_LOGGED_ERRORS = 20
JPEG_START_MARKER = b"\xff\xd8"


@dataclass
class Connection:
    controller: SpeedController
    decimal_separator: str = "."
    steering: float = 0
    jpeg: bytes | None = None  # The frame from which `steering` was predicted.
    status: SimulatorStatus = field(default_factory=SimulatorStatus)


class TelemetryHandler:
    """Replies to every telemetry message, since the simulator sends the next one only after a reply."""

    def __init__(self, server: Any, model: SteeringModel, speed_mph: float, recorder: FrameRecorder | None) -> None:
        self.server, self.model, self.speed_mph, self.recorder = server, model, speed_mph, recorder
        self.connections: dict[str, Connection] = {}
        self.is_stopping = False
        self.logged_warnings: dict[str, str] = {}
        server.on("connect", self.handle_connect)
        server.on("disconnect", self.handle_disconnect)
        server.on("telemetry", self.handle_telemetry)

    def handle_connect(self, sid: str, *_: Any) -> None:
        self.connections[sid] = Connection(SpeedController(self.speed_mph))
        console.log("A simulator connected.")
        # The simulator can fail to send its first frames, and then waits for a command. "0" is valid in every locale.
        self.server.emit("steer", {"steering_angle": "0", "throttle": "0"}, to=sid)

    def handle_disconnect(self, sid: str, *_: Any) -> None:
        self.connections.pop(sid, None)
        if self.recorder:
            self.recorder.register_disconnect(sid)
        console.log("A simulator disconnected.")

    def handle_telemetry(self, sid: str, data: Any = None, *_: Any) -> None:
        start_s, connection = time.perf_counter(), self.connections[sid]
        if self.recorder:
            self.recorder.register_message(sid)
        if not data:
            self.server.emit("manual", {}, to=sid)
            connection.controller = SpeedController(self.speed_mph)  # The user changes the speed and the direction.
            connection.status.report_manual_mode()
            return
        try:
            speed_mph, decimal_separator = parse_speed(data["speed"])
            connection.decimal_separator = decimal_separator or connection.decimal_separator
            jpeg = decode_base64_jpeg(data["image"])
            # The simulator keeps three messages in flight, so a fast server receives each frame three times.
            is_new_frame = jpeg != connection.jpeg
            if is_new_frame:
                frame = read_frame(jpeg)
                connection.steering = models.predict_steering(self.model.predict_on_batch, frame[None]).item()
                connection.jpeg, connection.status.frame = jpeg, frame
        except Exception as error:  # Any message without a reply would stall the simulator.
            self.send_command(sid, throttle=0)
            connection.status.report_error(self.log_error(error))
            return
        throttle = 0 if self.is_stopping else connection.controller.compute_throttle(speed_mph, connection.steering)
        self.send_command(sid, throttle)
        connection.status.report_command(connection.steering, throttle, speed_mph)
        if is_new_frame:
            connection.status.latencies_ms.append(1000 * (time.perf_counter() - start_s))
            if self.recorder:
                self.recorder.save_frame(sid, jpeg)
        self.server.sleep(0)  # Yield, so that the reply is sent before the next frame is read.

    def log_error(self, error: Exception) -> str:
        """Return a warning for `error`, and log it unless the same cause was logged before."""
        cause = console.sanitize_text(f"the message has no {error}" if isinstance(error, KeyError) else error)[:200]
        warning = f"Cannot steer on some frames, so the throttle is off for them: {cause}"
        key = re.sub(r"\d+", "", cause)  # Causes that differ only in a number count as one.
        if key not in self.logged_warnings and len(self.logged_warnings) < MAX_LOGGED_ERRORS:
            self.logged_warnings[key] = warning
            console.log(warning)
        return self.logged_warnings.get(key, warning)

    def send_command(self, sid: str, throttle: float) -> None:
        # The simulator parses strings in its own locale: a German one reads "-0.125" as -125.
        connection = self.connections[sid]
        command = {"steering_angle": connection.steering, "throttle": throttle}
        texts = {name: f"{value:.5f}".replace(".", connection.decimal_separator) for name, value in command.items()}
        self.server.emit("steer", texts, to=sid)

    def release_throttle(self) -> None:
        self.is_stopping = True
        for sid in list(self.connections):
            self.send_command(sid, throttle=0)


def decode_base64_jpeg(text: str) -> bytes:
    """Return the file's content. A truncation raises the same error at any length, so that it is logged once."""
    with contextlib.suppress(binascii.Error):
        content = base64.b64decode(text)
        if JPEG_END_MARKER in content or not content.startswith(JPEG_START_MARKER):
            return content
    raise ValueError("the image is truncated")


def parse_speed(value: Any) -> tuple[float, str | None]:
    """Return the speed in mph, and its decimal separator if it has one."""
    match = LOCALIZED_NUMBER.fullmatch(text := str(value))
    decimal_separator = match[1] if match else None
    speed_mph = float(text.replace(decimal_separator or ".", "."))
    if not math.isfinite(speed_mph):
        raise ValueError(f"the speed is {text}")
    return speed_mph, decimal_separator


@cli.define_command
def main(arguments: list[str]) -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("model", metavar="MODEL", help="a model file, or the word: pretrained")
    models.add_third_party_arguments(parser)
    parser.add_argument("directory", type=Path, nargs="?", metavar="DIR", help="where to save the frames")
    add_speed_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument(
        "--port", type=cli.make_range_type(0, 65535), default=UNITY_PORT, help="default: 4567; 0 selects a free port"
    )
    args = parser.parse_intermixed_args(arguments)

    from signs_and_steering.serving import server

    backend.optimize_for_single_frames()
    model, metadata = models.load_steering_model(args.model, args.rescale, args.prepare)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(server.open_listener(args.host, args.port))
        recorder = None
        if args.directory:
            directory = stack.enter_context(file_utils.open_output_directory(args.directory, "run", OUTPUT_PATTERN))
            recorder = FrameRecorder(directory)
        handler = TelemetryHandler(server.SimulatorServer(), model, args.speed, recorder)
        host = f"[{args.host}]" if ":" in args.host else args.host
        console.log(description := models.describe_model(args.model, metadata))
        app = live_view.create_app(model, description, lambda: [each.status for each in handler.connections.values()])
        console.log(f"Ready at http://{host}:{listener.getsockname()[1]} (open it to watch). Ctrl-C stops.")
        server.serve_until_stopped(listener, handler.server, app, handler.release_throttle)
    if recorder:
        recorder.log_summary()


if __name__ == "__main__":
    main()
