"""Measure drive.py's round-trip latency while it saves frames, against a baseline server and over a long run.

python -m benchmarks.serving RECORDING [--model FILE] [--frames 100000]
"""

import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from signs_and_steering import cli, model_io
from signs_and_steering.simulation.client import SimulatorClient, find_free_port
from signs_and_steering.steering.recording import read_recording

LIVE_PAGE_FPS = 25
LONG_RUN_INTERVALS = 5


class Connection(NamedTuple):
    client: SimulatorClient
    process: psutil.Process
    port: int


@contextmanager
def start_server(*arguments: object) -> Iterator[Connection]:
    """Run Python with `arguments`, in which {port} and {directory} are substituted, and connect to that port."""
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *(str(argument).format(port=port, directory=directory) for argument in arguments)]
        with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                with closing(SimulatorClient(port)) as client:
                    client.receive_command()
                    yield Connection(client, process, port)
            finally:
                process.terminate()


def print_latency(label: str, connection: Connection, jpegs: list[bytes], frame_count: int) -> None:
    latencies_ms = []
    for index in range(frame_count):
        start_s = time.perf_counter()
        connection.client.send_telemetry(jpegs[index % len(jpegs)], speed_mph=9)
        connection.client.receive_command()
        latencies_ms.append(1000 * (time.perf_counter() - start_s))
    median_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
    memory_mb = connection.process.memory_info().rss / 1e6
    print(f"{label:28} median {median_ms:6.2f} ms, 99% {p99_ms:6.2f} ms, {memory_mb:.0f} MB")


def poll_status(port: int, stop_event: threading.Event) -> None:
    """Request the status and its image as often as the live page does, until `stop_event` is set."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    next_request_s = time.monotonic()
    while not stop_event.wait(max(0, next_request_s - time.monotonic())):
        next_request_s += 1 / LIVE_PAGE_FPS
        opener.open(f"http://127.0.0.1:{port}/status").read()


def main() -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--model", default="pretrained")
    parser.add_argument("--frames", type=int, default=0, help="also serve this many frames, in five intervals")
    args = parser.parse_args()
    model_path = model_io.resolve_model_path(args.model, "model.h5")
    jpegs = [path.read_bytes() for path in read_recording([args.recording], validate_sides=False).frame_paths[:500, 0]]
    with start_server("-m", "benchmarks.baseline_server", model_path, "{port}", "{directory}") as connection:
        print_latency("baseline server", connection, jpegs, 100)
    with start_server("drive.py", model_path, "{directory}", "--port", "{port}") as connection:
        print_latency("drive.py", connection, jpegs, 2000)
        poller = threading.Thread(target=poll_status, args=(connection.port, stop_event := threading.Event()))
        poller.start()
        print_latency("drive.py, live page open", connection, jpegs, 2000)
        stop_event.set()
        poller.join()
        if interval_frames := args.frames // LONG_RUN_INTERVALS:
            for interval in range(1, LONG_RUN_INTERVALS + 1):
                print_latency(f"drive.py, to frame {interval * interval_frames:,}", connection, jpegs, interval_frames)


if __name__ == "__main__":
    main()
