"""A client that reproduces the Unity simulator's protocol, including its deviations from Socket.IO."""

import base64
import contextlib
import json
import socket
import time

import websocket

from signs_and_steering import console
from signs_and_steering.console import UserError

FRAGMENT_BYTES = 1016
TIMEOUT_S = 120
CONNECTION_LOST = "drive.py stopped responding"
# An Engine.IO packet starts with a digit for its type. A message (4) contains a Socket.IO packet, which does too.
CLOSE, PING, PONG = "1", "2", "3"
DISCONNECT, EVENT = "41", "42"


class SimulatorClient:
    def __init__(self, port: int) -> None:
        try:
            self.socket = websocket.create_connection(
                f"ws://127.0.0.1:{port}/socket.io/?EIO=4&transport=websocket",
                socket=_wait_for_server(port),
                header=["User-Agent: websocket-sharp/1.0"],
                suppress_origin=True,
                skip_utf8_validation=True,
            )
        except websocket.WebSocketException as error:
            raise UserError(f"the server on port {port} is not drive.py") from error
        self.send_message(PING)

    def send_message(self, message: str) -> None:
        data = message.encode()
        for start in range(0, len(data), FRAGMENT_BYTES):
            opcode = websocket.ABNF.OPCODE_CONT if start else websocket.ABNF.OPCODE_TEXT
            is_final = start + FRAGMENT_BYTES >= len(data)
            fragment = websocket.ABNF.create_frame(data[start : start + FRAGMENT_BYTES], opcode, int(is_final))
            try:
                self.socket.send_frame(fragment)
            except (OSError, websocket.WebSocketException) as error:
                raise UserError(CONNECTION_LOST) from error

    def send_telemetry(self, jpeg: bytes, speed_mph: float, wheel_angle_deg: float = 0, throttle: float = 0) -> None:
        values = {"steering_angle": wheel_angle_deg, "throttle": throttle, "speed": speed_mph}
        data = {name: f"{value:.4f}" for name, value in values.items()} | {"image": base64.b64encode(jpeg).decode()}
        self.send_message(EVENT + json.dumps(["telemetry", data], separators=(",", ":")))

    def receive_command(self) -> tuple[float, float]:
        """Wait for the next steering and throttle."""
        with contextlib.suppress(OSError, websocket.WebSocketException):
            while message := str(self.socket.recv()):
                if message == PING:
                    self.send_message(PONG)
                elif message.startswith(EVENT + '["steer"'):
                    command = json.loads(message.removeprefix(EVENT))[1]
                    return float(command["steering_angle"]), float(command["throttle"])
        raise UserError(CONNECTION_LOST)

    def close(self) -> None:
        with contextlib.suppress(UserError, OSError):  # The server may have closed first.
            self.send_message(DISCONNECT)
            self.send_message(CLOSE)
            self.socket.close(timeout=1)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_for_server(port: int) -> socket.socket:
    """Connect once the server has loaded its model. Like Unity's, this socket uses Nagle's algorithm and no proxy."""
    deadline_s, is_first_attempt = time.monotonic() + TIMEOUT_S, True
    while time.monotonic() < deadline_s:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), timeout=TIMEOUT_S)
        if is_first_attempt:
            console.log(f"Waiting for drive.py on port {port}.")
        is_first_attempt = False
        time.sleep(0.2)
    command = console.format_command("drive.py", "pretrained", "--port", port)
    raise UserError(f"no server started on port {port} within {TIMEOUT_S} s. Start one: {command}")
