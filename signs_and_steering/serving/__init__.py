"""The server for the simulator's protocol, and the live page."""

UNITY_PORT = 4567  # The Unity simulator connects to no other port.
