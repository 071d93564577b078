"""Benchmarks, each with its baseline. Run one from the repository's root: python -m benchmarks.serving"""

import contextlib
import subprocess
import sys
import time

import psutil


def measure_process(*arguments: object) -> tuple[float, float]:
    """Run Python with `arguments`. Return the elapsed seconds, and the peak megabytes of it and its children."""
    start_s, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # A process can exit between two calls.
                processes = [process, *process.children()]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(0.05)
        if exit_code := process.wait():
            raise RuntimeError(f"{arguments} exited with code {exit_code}")
    return time.perf_counter() - start_s, peak_bytes / 1e6
