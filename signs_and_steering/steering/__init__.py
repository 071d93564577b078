"""Behavioral cloning: recordings, labels, view synthesis and closed-loop evaluation."""
