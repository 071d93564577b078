"""drive.py, through the simulator's protocol."""

import base64
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import socketio
import websocket
from conftest import ROOT, make_solid_image, run_script, start_server

import drive
import video
from signs_and_steering.console import UserError
from signs_and_steering.image_io import encode_jpeg
from signs_and_steering.simulation.client import SimulatorClient, find_free_port

RED, BLUE, GREEN = (encode_jpeg(make_solid_image(color)) for color in ((204, 0, 0), (0, 0, 102), (0, 255, 0)))


@pytest.fixture(scope="module")
def server(color_model_path, tmp_path_factory):
    with start_server(color_model_path, tmp_path_factory.mktemp("drive") / "run") as running_server:
        yield running_server


def connect_client(server):
    client = SimulatorClient(server.port)
    assert client.receive_command() == (0, 0)
    return closing(client)


def make_telemetry(jpeg=RED, speed="5.0000"):
    return {"speed": speed, "image": base64.b64encode(jpeg).decode()}


def request_event(client, data):
    """Send `data` as telemetry, and return the reply as [event, payload]."""
    client.send_message("42" + json.dumps(["telemetry", data]))
    while not (message := client.socket.recv()).startswith("42"):
        pass
    return json.loads(message[2:])


def request_command(client, jpeg=RED, speed_mph=5):
    client.send_telemetry(jpeg, speed_mph)
    return client.receive_command()


def open_url(server, path, **headers):
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}{path}", headers=headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def create_handler(model):
    """Return a handler with the connection "sid", and the list to which it appends the throttle of each command."""
    throttles = []
    mock_server = Mock(emit=lambda event, data, to: event == "steer" and throttles.append(data["throttle"]))
    handler = drive.TelemetryHandler(mock_server, model, 9, None)
    handler.handle_connect("sid")
    return handler, throttles


def test_server_steers_on_rgb_and_saves_each_frame_once_in_order(server):
    previous_paths, frames = set(server.frame_directory.rglob("*.jpg")), [RED, BLUE] * 2
    with connect_client(server) as client:
        for jpeg in frames:
            for _ in range(3):  # Unity sends each frame three times to a fast server.
                client.send_telemetry(jpeg, 5)
        steering = [client.receive_command()[0] for _ in range(12)]
        assert steering == pytest.approx(np.repeat([0.8, -0.4] * 2, 3), abs=0.02)
        assert request_event(client, None) == ["manual", {}]
    new_paths = set(server.frame_directory.rglob("*.jpg")) - previous_paths
    assert [path.read_bytes() for path in sorted(new_paths)] == frames
    assert "trained on <b>colors</b>" in server.log_path.read_text()


def test_server_replies_in_locale_of_each_client(server):
    with connect_client(server) as german, connect_client(server) as english:
        assert request_event(german, make_telemetry(BLUE, "8,5000"))[1]["throttle"] == "0,06000"
        assert request_event(english, make_telemetry(BLUE, "8.5000"))[1]["throttle"] == "0.06000"
        assert request_event(german, make_telemetry(b"broken", "8,5000"))[1]["steering_angle"].startswith("-0,")


@pytest.mark.parametrize(
    "data",
    [
        *(make_telemetry(jpeg) for jpeg in (b"", RED[:700], GREEN, encode_jpeg(make_solid_image(0, 64, 64)))),
        *(make_telemetry(speed=speed) for speed in ("NaN", "fast", None, "9" * 400)),
        {"speed": "1.0", "image": "é"},
        {"speed": "1.0"},
        "text",
        [1],
    ],
    ids=lambda _: "",
)
def test_server_replies_to_invalid_telemetry_with_zero_throttle(server, data):
    with connect_client(server) as client:
        assert request_event(client, data) == ["steer", {"steering_angle": "0.00000", "throttle": "0.00000"}]
        assert request_command(client)[1] == pytest.approx(0.48)


def test_server_creates_controller_per_connection(server):
    with connect_client(server) as first, connect_client(server) as second:
        assert [request_command(first, RED, 8)[1] for _ in range(20)][-1] > 0.15
        assert request_command(second, BLUE, 8) == pytest.approx((-0.4, 0.12), abs=0.01)
    for _ in range(100):
        with connect_client(server) as client:
            assert request_command(client, RED, 8)[1] == 0.12


def test_server_survives_malformed_messages_and_dropped_connections(server):
    for message in ("", "x", "4", "42", "42[", "42[]", "42{}", '42["other"]', "49", '451-["telemetry"]', "42/x,[1]"):
        with connect_client(server) as client:
            client.send_message(message)
            client.socket.send_binary(b"\xff\x00")
    for raw_bytes in (b"\x01\xfe\x03\xf8abcdhalf a frame", b"\xff" * 99, b"\x81\x82\0\0\0\0\xff\xfe"):
        client = SimulatorClient(server.port)
        client.socket.sock.sendall(raw_bytes)
        client.socket.shutdown()
    with socket.create_connection(("127.0.0.1", server.port)) as raw_socket:
        raw_socket.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
    with connect_client(server) as client:
        assert request_command(client)[0] == pytest.approx(0.8, abs=0.02)


def test_server_rejects_oversized_message(server):
    with connect_client(server) as client, pytest.raises((UserError, OSError, websocket.WebSocketException)):
        request_command(client, RED + bytes(2_000_000))


def test_server_acknowledges_incomplete_message_with_noop(server):
    with connect_client(server) as client:
        client.socket.send_frame(websocket.ABNF.create_frame('42["tele', websocket.ABNF.OPCODE_TEXT, fin=0))
        assert client.socket.recv() == "6"


@pytest.mark.parametrize("transport", ["polling", "websocket"])
def test_server_accepts_standard_socketio_client(server, transport, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    client, replies = socketio.Client(), queue.Queue()
    client.on("steer", replies.put)
    client.connect(f"http://127.0.0.1:{server.port}", transports=[transport])
    try:
        assert replies.get(timeout=10)["throttle"] == "0"
        client.emit("telemetry", make_telemetry())
        assert float(replies.get(timeout=10)["steering_angle"]) == pytest.approx(0.8, abs=0.02)
    finally:
        with suppress(Exception):
            client.disconnect()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Host": "rebound.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
@pytest.mark.parametrize("path", ["/socket.io/?EIO=4&transport=polling", "/status"])
def test_server_rejects_cross_site_request(server, headers, path):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        open_url(server, path, **headers)


def test_drive_rejects_busy_port_before_backup(server, color_model_path):
    Path("run1").mkdir()
    Path("run1/frame_00000000.jpg").touch()
    result = run_script("drive.py", color_model_path, "run1", "--port", server.port, expect_success=False)
    assert "is busy" in result.stderr
    assert os.listdir() == ["run1"]


def test_drive_rejects_locked_directory(server, color_model_path):
    result = run_script("drive.py", color_model_path, server.frame_directory, "--port", 0, expect_success=False)
    assert "in use by another run" in result.stderr
    assert list(server.frame_directory.parent.glob("run-*")) == []


def test_handler_replies_after_exception_and_logs_each_cause_once(capsys):
    errors = [RuntimeError(f"out of memory at {size} bytes") for size in (64, 128)] + [AttributeError("odd output")]
    handler, throttles = create_handler(Mock(predict_on_batch=Mock(side_effect=errors)))
    for _ in range(3):
        handler.handle_telemetry("sid", make_telemetry())
    assert throttles == ["0", "0.00000", "0.00000", "0.00000"]
    stderr = capsys.readouterr().err
    assert (stderr.count("out of memory"), stderr.count("odd output")) == (1, 1)


def test_handler_logs_truncation_at_any_length_once(capsys):
    handler, throttles = create_handler(Mock())
    text = make_telemetry()["image"]
    for length in range(4, len(text) - 4, 7):
        handler.handle_telemetry("sid", {"speed": "5.0", "image": text[:length]})
    assert set(throttles[1:]) == {"0.00000"}
    assert re.findall("Cannot steer.*: (.*)", capsys.readouterr().err) == ["the image is truncated"]


def test_handler_resets_controller_in_manual_mode():
    handler, throttles = create_handler(Mock(predict_on_batch=lambda _: [0]))
    for speed_mph in np.arange(12, 20, 0.25):  # The speed rises under the brake, so the car is rolling back.
        handler.handle_telemetry("sid", make_telemetry(speed=str(speed_mph)))
        if throttles[-1] == "1.00000":
            break
    handler.handle_telemetry("sid", None)
    handler.handle_telemetry("sid", make_telemetry(speed="20.0"))
    assert throttles[-2:] == ["1.00000", "-0.01500"]


@pytest.mark.skipif(os.name == "nt", reason="closes a file descriptor with a POSIX shell")
@pytest.mark.parametrize("is_closed_at_start", [False, True])
def test_drive_serves_with_closed_stderr(color_model_path, is_closed_at_start):
    port = find_free_port()
    command = [sys.executable, ROOT / "drive.py", color_model_path, "--port", str(port)]
    shell = ["sh", "-c", 'exec "$@" 2>&-', "sh"] if is_closed_at_start else []
    with subprocess.Popen(shell + command, stderr=subprocess.PIPE) as process:
        try:
            process.stderr.close()
            with connect_client(Mock(port=port)) as client:
                assert request_command(client, b"broken") == (0, 0)
                assert request_command(client)[0] == pytest.approx(0.8, abs=0.02)
        finally:
            process.terminate()


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_drive_survives_write_errors_and_releases_throttle_on_interrupt(color_model_path, tmp_path):
    with start_server(color_model_path, tmp_path / "run") as server, connect_client(server) as client:
        server.frame_directory.rmdir()
        assert all(request_command(client)[1] > 0.4 for _ in range(5))
        server.process.send_signal(signal.SIGINT)
        assert client.receive_command() == pytest.approx((0.8, 0), abs=0.02)
        assert server.process.wait(20) == 0
    assert server.log_path.read_text().count("Cannot save frames") == 1


def test_drive_saves_concurrent_simulators_separately(color_model_path, tmp_path, capsys):
    red_frames = [encode_jpeg(make_solid_image((level, 0, 0))) for level in range(50, 250, 40)]
    blue_frames = [encode_jpeg(make_solid_image((0, 0, level))) for level in range(50, 210, 40)]
    with start_server(color_model_path, tmp_path / "run") as server:
        with connect_client(server) as second, connect_client(server) as first:
            for red_frame, blue_frame in zip(red_frames[:-1], blue_frames, strict=True):
                request_command(first, red_frame)
                request_command(second, blue_frame)
            request_event(first, None)
        with connect_client(server) as reconnected:
            request_command(reconnected, red_frames[-1])
            request_event(reconnected, None)
    for directory, expected in (("run", red_frames), ("run/simulator-2", blue_frames)):
        assert [path.read_bytes() for path in sorted(Path(directory).glob("*.jpg"))] == expected
    video.main(["run"])
    assert "Wrote 5 frames" in capsys.readouterr().out
