"""A Socket.IO server for the Unity simulator, with low latency. All use of eventlet is in this module."""

import contextlib
import errno
import ipaddress
import logging
import os
import select
import signal
import socket
import threading
import warnings
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from signs_and_steering.cli import UserError

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # eventlet warns on import that it is in maintenance mode.
    import eventlet.debug
    import eventlet.tpool
    import eventlet.websocket
    import eventlet.wsgi
    import socketio

MAX_MESSAGE_BYTES = 1_000_000  # A frame has about 20,000.
ENGINE_IO_NOOP = "6"


class SimulatorServer(socketio.Server):
    def __init__(self) -> None:
        null_logger = logging.Logger("null", logging.CRITICAL)  # The user cannot act on a client's protocol errors.
        super().__init__(
            async_mode="eventlet",
            async_handlers=False,  # Handle and save frames in order.
            always_connect=True,  # This lets the connect handler send the first command.
            max_http_buffer_size=MAX_MESSAGE_BYTES,
            logger=null_logger,
            engineio_logger=null_logger,
        )

    def _handle_eio_connect(self, eio_sid: str, environ: dict) -> None:
        super()._handle_eio_connect(eio_sid, environ)
        # The simulator never sends the packet that joins a namespace, so its frames would all be dropped.
        if environ.get("HTTP_USER_AGENT", "").startswith("websocket-sharp"):
            self._handle_eio_message(eio_sid, "0")


class _LowLatencyWebSocket(eventlet.websocket.RFC6455WebSocket):
    """Eventlet's WebSocket, without the two delays that cost 48 ms a frame."""

    _message_bytes = 0

    @staticmethod
    def _apply_mask(data: bytes, mask: tuple[int, ...], length: int | None = None, offset: int = 0) -> bytes:
        # Eventlet unmasks byte by byte, in Python.
        key = (bytes(mask) * (len(data) // 4 + 2))[offset % 4 :]
        return (np.frombuffer(data, np.uint8) ^ np.frombuffer(key, np.uint8, len(data))).tobytes()

    def _recv_frame(self, message: Any = None) -> Any:
        if message is None:
            self._message_bytes = 0
        else:
            self._message_bytes += len(message.data[-1]) + 2
            if self._message_bytes > MAX_MESSAGE_BYTES:  # eventlet limits only the size of a fragment.
                raise eventlet.websocket.FailedConnectionError(1009, "The message is over the limit of 1 MB.")
            # The simulator delays fragments until the last is acknowledged (Nagle's algorithm), and the
            # operating system delays acknowledgments by 40 ms or more, unless it has data to send.
            if not select.select([self.socket], [], [], 0)[0]:
                self.send(ENGINE_IO_NOOP)
        return super()._recv_frame(message)


def open_listener(host: str, port: int) -> Any:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # Eventlet's defaults, like SO_REUSEADDR on Windows, would silently share a busy port.
        listener = eventlet.listen((host, port), family, reuse_addr=os.name != "nt", reuse_port=False)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is busy. Stop the other drive.py, or choose another --port") from error
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def serve_until_stopped(
    listener: Any, server: SimulatorServer, web_app: Callable, before_exit: Callable[[], None]
) -> None:
    """Serve until SIGINT or SIGTERM. Then call `before_exit`, and flush the messages that it sends.

    No handler runs after this returns.
    """
    eventlet.websocket.RFC6455WebSocket = _LowLatencyWebSocket
    eventlet.debug.hub_exceptions(False)
    routes = socketio.WSGIApp(server, web_app)
    received_signals: list[int] = []

    def handle_request(environ: dict, start_response: Callable) -> Any:
        if not _is_same_origin(environ):
            start_response("403 Forbidden", [("Content-Type", "text/plain")])
            return [b"Pages from other sites may not connect. Open this server by its IP address."]
        if received_signals and not environ["PATH_INFO"].startswith("/socket.io"):
            start_response("503 Service Unavailable", [("Content-Type", "text/plain")])
            return [b"drive.py has stopped."]  # A request for an image would restart the thread pool.
        environ["eventlet.input"].get_socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return routes(environ, start_response)

    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if hasattr(signal, name) and threading.current_thread() is threading.main_thread():
            signal.signal(getattr(signal, name), lambda number, _: received_signals.append(number))
    server_thread = eventlet.spawn(eventlet.wsgi.server, listener, handle_request, log=server.logger, debug=False)
    while not received_signals and not server_thread.dead:
        eventlet.sleep(0.1)
    before_exit()
    eventlet.sleep(0.3)
    # Eventlet would do this at exit, which runs the event loop again while the interpreter shuts down.
    eventlet.tpool.killall()


def run_in_thread(function: Callable, *arguments: Any) -> Any:
    """Call `function` on another thread, so that the event loop keeps handling frames."""
    return eventlet.tpool.execute(function, *arguments)


def _is_same_origin(environ: dict) -> bool:
    """Return False for a cross-site request, including one through DNS rebinding."""
    host = environ.get("HTTP_HOST", "localhost")
    if environ.get("HTTP_ORIGIN", f"http://{host}") != f"http://{host}":
        return False
    if environ.get("HTTP_SEC_FETCH_SITE", "none") not in ("none", "same-origin") and environ["PATH_INFO"] != "/":
        return False
    with contextlib.suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", socket.gethostname().lower()) or bool(ipaddress.ip_address(name))
    return False
