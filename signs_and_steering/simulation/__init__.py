"""The built-in simulator: procedural tracks, the vehicle, episodes and the protocol client."""
