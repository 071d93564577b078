"""The live page of drive.py. The page polls for each image, so nothing is rendered while it is closed."""

import base64
import functools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from signs_and_steering import console, image_io
from signs_and_steering.serving import UNITY_PORT
from signs_and_steering.steering import visualization
from signs_and_steering.steering.models import SteeringModel

STALE_TIMEOUT_S = 1.5
LATENCY_WINDOW_FRAMES = 200
NO_FRAME_WARNING = "A simulator has connected, but has sent no frame yet."
MANUAL_MODE_WARNING = "The simulator is in manual mode: W or S is held, so the model is not steering."
STALE_WARNING = "The simulator is connected, but sends no frames. Is its menu open?"


@dataclass
class SimulatorStatus:
    """The latest frame and the latest warning of one simulator. Each is shown until it is stale.

    So if only some frames are invalid, the page shows a steady image together with a steady warning.
    """

    frame: np.ndarray | None = None
    telemetry: dict[str, float] = field(default_factory=dict)
    latencies_ms: deque[float] = field(default_factory=lambda: deque(maxlen=LATENCY_WINDOW_FRAMES))
    command_time_s: float = -math.inf
    warning: str = NO_FRAME_WARNING
    warning_time_s: float = field(default_factory=time.monotonic)

    @property
    def is_driving(self) -> bool:
        return time.monotonic() - self.command_time_s < STALE_TIMEOUT_S

    @property
    def has_warning(self) -> bool:
        return time.monotonic() - self.warning_time_s < STALE_TIMEOUT_S

    def report_command(self, steering: float, throttle: float, speed_mph: float) -> None:
        self.telemetry = {"steering": steering, "throttle": throttle, "speed_mph": speed_mph}
        self.command_time_s = time.monotonic()
        if self.warning in (NO_FRAME_WARNING, MANUAL_MODE_WARNING):
            self.warning_time_s = -math.inf

    def report_error(self, warning: str) -> None:
        self.warning, self.warning_time_s = warning, time.monotonic()

    def report_manual_mode(self) -> None:
        self.report_error(MANUAL_MODE_WARNING)
        self.command_time_s = -math.inf


def create_app(model: SteeringModel, description: str, get_statuses: Callable[[], list[SimulatorStatus]]) -> Callable:
    """Create the WSGI application. `get_statuses` returns one status per simulator, in order of connection."""
    import flask

    from signs_and_steering.serving import server

    app = flask.Flask(__name__, static_folder=None, template_folder=".")
    get_visualizer = functools.cache(lambda: visualization.VisualBackProp(model))

    def render_image(frame: np.ndarray, steering: float) -> dict:
        _, saliency = get_visualizer().compute_saliency(frame)
        image = visualization.draw_overlay(frame, saliency, {visualization.MODEL_COLOR: steering}, scale=2)
        return {"image": base64.b64encode(image_io.encode_jpeg(image)).decode(), "has_saliency": saliency is not None}

    @app.get("/")
    def get_page() -> str:
        port = int(flask.request.environ["SERVER_PORT"])
        port_arguments = [] if port == UNITY_PORT else ["--port", port]
        return flask.render_template(
            "live_view.html",
            description=description,
            simulator_command=console.format_command("simulator.py", "--pace", 1, *port_arguments),
            port=port,
            unity_port=UNITY_PORT,
            visualization=visualization,
        )

    @app.get("/status")
    def get_status() -> dict:
        """The query parameter `displayed_s` is the time of the page's current frame, which is not rendered again."""
        statuses = get_statuses()
        response: dict = {"description": description, "simulator_count": len(statuses)}
        if not statuses:
            return response
        status = max(statuses, key=lambda status: (status.is_driving, status.has_warning and not status.is_driving))
        if not status.is_driving:
            return response | {"warning": status.warning if status.has_warning else STALE_WARNING}
        response |= status.telemetry | {
            "time_s": status.command_time_s,
            "latency_ms": statistics.fmean(status.latencies_ms),
            "warning": status.warning if status.has_warning else "",
        }
        if flask.request.args.get("displayed_s", type=float) != response["time_s"]:
            response |= server.run_in_thread(render_image, status.frame, response["steering"])
        return response

    return app
