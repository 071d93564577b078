"""The live page of drive.py, in a headless browser."""

import itertools
import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import make_solid_image, start_server, wait_until
from playwright.sync_api import sync_playwright

from signs_and_steering import image_io
from signs_and_steering.console import UserError
from signs_and_steering.serving import live_view
from signs_and_steering.simulation.client import SimulatorClient
from signs_and_steering.steering import visualization

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE_ARGUMENTS = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FRAME_COLOR = (150, 20, 120)
# Returns the distinct consecutive values of an expression, over every animation frame of a period.
SAMPLE_SCRIPT = """async () => {
  const values = [], end_ms = performance.now() + %d;
  while (performance.now() < end_ms) {
    const value = %s;
    if (value !== values.at(-1)) values.push(value);
    await new Promise(requestAnimationFrame);
  }
  return values;
}"""
# Returns the text of each rendered line of an element.
LINES_SCRIPT = """element => {
  const lines = new Map(), walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
  while (walker.nextNode()) {
    [...walker.currentNode.data].forEach((character, index) => {
      range.setStart(walker.currentNode, index);
      range.setEnd(walker.currentNode, index + 1);
      const top = Math.round(range.getBoundingClientRect().top);
      lines.set(top, (lines.get(top) ?? "") + character);
    });
  }
  return [...lines.values()];
}"""
requires_signals = pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals to one process")


@pytest.fixture(scope="module")
def browser():
    if not BROWSER_PATH and not os.environ.get("CI"):
        pytest.skip("neither Chromium nor Chrome is on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=BROWSER_PATH, args=OFFLINE_ARGUMENTS) as chromium,
    ):
        yield chromium


@pytest.fixture(scope="module")
def server(color_model_path, tmp_path_factory):
    with start_server(color_model_path, tmp_path_factory.mktemp("live") / "run") as running_server:
        yield running_server


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1366, "height": 650}) as new_page:
        yield new_page


def open_live_page(page, server):
    page.goto(url := f"http://127.0.0.1:{server.port}/")
    return url


def count_screen_pixels(page, color):
    page.screenshot(path="page.png")
    return np.sum(np.abs(image_io.read_image(Path("page.png"), 2000).astype(int) - color).max(axis=-1) < 50)


@contextmanager
def run_client(port, send_message, interval_s=0.03):
    """Connect a client, and call `send_message` with it repeatedly on another thread."""
    stop_event = threading.Event()

    def send_until_stopped(client):
        while not stop_event.wait(interval_s):
            send_message(client)

    with closing(SimulatorClient(port)) as client, ThreadPoolExecutor(1) as executor:
        future = executor.submit(send_until_stopped, client)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


def make_frame_sender(color=FRAME_COLOR, speed_mph=5):
    """Make a sender of solid frames, which differ in one corner so that the server steers on each."""
    images = [make_solid_image(color), make_solid_image(color)]
    images[1][:8, :8] = 0
    jpegs = itertools.cycle(map(image_io.encode_jpeg, images))
    return lambda client: client.send_telemetry(next(jpegs), speed_mph)


def send_manual_mode(client):
    client.send_message('42["telemetry",null]')


@pytest.mark.parametrize(
    ("expected_warning", "send_message"),
    [
        ("manual mode", send_manual_mode),
        ("is not JPEG", lambda client: client.send_telemetry(b"broken", 5)),
        ("finite steering value", make_frame_sender((0, 255, 0))),
        ("Is its menu open", lambda _: None),
    ],
    ids=["manual", "invalid image", "invalid steering", "idle"],
)
def test_page_replaces_image_with_warning(page, server, expected_warning, send_message):
    open_live_page(page, server)
    senders = [make_frame_sender()]
    with run_client(server.port, lambda client: senders[-1](client)):
        page.get_by_role("img").wait_for()
        senders.append(send_message)
        page.get_by_role("img").wait_for(state="hidden")
        page.get_by_text(expected_warning).wait_for()
        assert "Throttle" not in page.inner_text("body")
        assert count_screen_pixels(page, FRAME_COLOR) < 1000
    page.get_by_text("No simulator is driving").wait_for()


def test_page_follows_server_restart(page, color_model_path, tmp_path):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url.partition("?")[0]))
    with start_server(color_model_path, tmp_path / "run") as server:
        url = open_live_page(page, server)
        page.get_by_text(f"simulator.py --pace 1 --port {server.port}").wait_for()
        assert "Start the Udacity simulator" not in page.inner_text("body")
        with run_client(server.port, make_frame_sender()):
            page.get_by_role("img").wait_for()
    page.get_by_text("drive.py has stopped").wait_for()
    assert set(request_urls) == {url, f"{url}status"}

    with (
        start_server("pretrained", tmp_path / "next", "--port", str(server.port)),
        run_client(server.port, make_frame_sender()),
    ):
        page.get_by_text("The model pretrained was trained on").wait_for()
        page.get_by_text("saliency").wait_for()


def test_page_shows_first_car_in_narrow_window(page, server, color_model_path):
    page.set_viewport_size({"width": 400, "height": 800})
    with run_client(server.port, make_frame_sender(speed_mph=10)):
        open_live_page(page, server)
        assert page.get_by_text("10.0 mph").bounding_box()["height"] > 16
        assert f"{color_model_path} was trained on <b>colors</b>" in page.inner_text("body")
        assert "Brake" in page.inner_text("body")
        assert "saliency" not in page.inner_text("body")  # This model has no convolution.
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert count_screen_pixels(page, visualization.MODEL_COLOR) > 300
        with run_client(server.port, make_frame_sender((0, 0, 200), 3)):
            page.get_by_text("2 simulators are connected").wait_for()
            for _ in range(5):
                assert count_screen_pixels(page, FRAME_COLOR) > 50_000
        assert len(page.get_attribute("#trace", "points").split(",")) > 10


def test_page_shows_driving_car_if_first_is_manual(page, server):
    open_live_page(page, server)
    with run_client(server.port, send_manual_mode), run_client(server.port, send_manual_mode):
        page.get_by_text("2 simulators are connected. None of them is driving.").wait_for()
        with run_client(server.port, make_frame_sender()):
            page.get_by_text("3 simulators are connected. This is the first of them that is driving.").wait_for()
            assert count_screen_pixels(page, FRAME_COLOR) > 200_000
            assert "manual mode" not in page.inner_text("body")


@pytest.mark.parametrize(("width", "height"), [(1366, 650), (1024, 600), (400, 800)])
def test_page_fits_image_and_readings_in_window(page, server, width, height):
    page.set_viewport_size({"width": width, "height": height})
    open_live_page(page, server)
    with run_client(server.port, make_frame_sender()):
        page.get_by_role("img").wait_for()
        for element_id in ("view", "steering", "speed", "throttle", "latency"):
            box = page.locator(f"#{element_id}").bounding_box()
            assert box["x"] + box["width"] <= width and box["y"] + box["height"] <= height
        assert page.locator("#view").bounding_box()["width"] > width / 2


@requires_signals
def test_page_reports_suspended_server(page, server):
    open_live_page(page, server)
    with run_client(server.port, make_frame_sender()):
        page.get_by_role("img").wait_for()
        server.process.send_signal(signal.SIGSTOP)
        try:
            page.get_by_text("drive.py is not responding").wait_for()
            assert count_screen_pixels(page, FRAME_COLOR) < 1000
        finally:
            server.process.send_signal(signal.SIGCONT)
        page.get_by_role("img").wait_for()
        assert "not responding" not in page.inner_text("body")


def test_page_is_steady_with_intermittent_truncation(page, server):
    jpeg, send_frame, counter = image_io.encode_jpeg(make_solid_image(0)), make_frame_sender(), itertools.count()

    def truncate_every_fourth_frame(client):
        index = next(counter)
        return send_frame(client) if index % 4 else client.send_telemetry(jpeg[: 100 + index % 1000], 5)

    open_live_page(page, server)
    with run_client(server.port, truncate_every_fourth_frame):
        page.get_by_role("img").wait_for()
        expression = "JSON.stringify([view.getBoundingClientRect(), warning.hidden, warning.textContent])"
        (state,) = page.evaluate(SAMPLE_SCRIPT % (2500, expression))
        assert re.search('false,"Cannot steer on some frames.*the image is truncated', state)
        assert count_screen_pixels(page, FRAME_COLOR) > 200_000
    assert server.log_path.read_text().count("truncated") == 1


def test_page_rate_limits_latency_updates(page, server):
    open_live_page(page, server)
    with run_client(server.port, make_frame_sender()):
        page.get_by_role("img").wait_for()
        readings = page.evaluate(SAMPLE_SCRIPT % (2500, "latency.textContent"))
    assert 1 <= len(readings) <= 3
    assert all(re.fullmatch(r"\d+\.\d ms", reading) for reading in readings)


def test_status_averages_latency():
    status = live_view.SimulatorStatus()
    client = live_view.create_app(None, "", lambda: [status]).test_client()
    status.latencies_ms.extend([2, 2, 2, 10])
    status.report_command(0, 0, 5)
    assert client.get("/status", query_string={"displayed_s": status.command_time_s}).json["latency_ms"] == 4


@pytest.mark.parametrize("width", [320, 400])
def test_page_wraps_command_between_words(page, server, width):
    page.set_viewport_size({"width": width, "height": 800})
    open_live_page(page, server)
    page.get_by_text("No simulator is driving").wait_for()
    lines = page.locator("#command").evaluate(LINES_SCRIPT)
    assert "".join(lines).endswith(f"simulator.py --pace 1 --port {server.port}")
    assert len(lines) > 1
    assert all(line.endswith((" ", "/", "\\")) for line in lines[:-1])
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_page_recommends_unity_on_its_port():
    html = live_view.create_app(None, "", list).test_client().get("/", base_url="http://localhost:4567").text
    assert "choose Autonomous Mode" in html and "--port" not in html


@requires_signals
def test_interrupt_with_open_page_exits_cleanly_and_counts_frames(page, tmp_path):
    send_frame = make_frame_sender()

    def send_until_disconnected(client):
        with suppress(UserError):
            send_frame(client)
            client.receive_command()

    with start_server("pretrained", tmp_path / "run") as server:  # This asserts that there is no traceback.
        open_live_page(page, server)
        with run_client(server.port, send_until_disconnected, interval_s=0.001):
            page.get_by_role("img").wait_for()
            wait_until(lambda: len(os.listdir("run")) > 20)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 0
    assert f"Saved {len(os.listdir('run')):,} frames" in server.log_path.read_text().splitlines()[-1]
