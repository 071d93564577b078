"""The baseline of `benchmarks.serving`: `model.predict` for each frame, with default socket options."""

import base64
import sys
from pathlib import Path

import eventlet
import eventlet.wsgi
import keras
import socketio

from signs_and_steering.serving.server import SimulatorServer
from signs_and_steering.steering.frames import read_frame


def main() -> None:
    model_path, port, frame_directory = sys.argv[1:]
    model = keras.models.load_model(model_path, compile=False)
    server = SimulatorServer()  # The simulator never joins a namespace, so a stock server would receive no frames.

    @server.on("connect")
    def handle_connect(sid: str, _environ: dict) -> None:
        server.emit("steer", {"steering_angle": "0", "throttle": "0"}, to=sid)

    @server.on("telemetry")
    def handle_telemetry(sid: str, telemetry: dict) -> None:
        jpeg = base64.b64decode(telemetry["image"])
        steering = model.predict(read_frame(jpeg)[None], verbose=0).item()
        server.emit("steer", {"steering_angle": str(steering), "throttle": "0.2"}, to=sid)
        Path(frame_directory, "frame.jpg").write_bytes(jpeg)

    eventlet.wsgi.server(eventlet.listen(("127.0.0.1", int(port))), socketio.WSGIApp(server))


if __name__ == "__main__":
    main()
