"""Timers. The peer environment imports this module too, so it must not import latentia or need Python 3.15."""

import os
import subprocess
import sys
import time
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[1]

# Source of get_peak_memory() in MB, for code that runs in a subprocess on Linux. ru_maxrss would include the parent.
PEAK_MEMORY_SOURCE = r"""
import re
def get_peak_memory(): return int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) / 1024
"""


def time_call(call):
    """Return the result of one call and its duration in seconds."""
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def time_warm_call(call, time_budget=1.0, needs_warm_up=True):
    """Return the result of a first call and the minimum duration of the calls after it, in seconds.

    The call is repeated three times, or fewer if `time_budget` seconds pass, and then until 0.5 s have passed. Unless
    `needs_warm_up` is true, a first call of over 2 s counts as a measurement.
    """
    result, first_duration = time_call(call)
    durations = [first_duration] if first_duration > 2 and not needs_warm_up else []
    total = sum(durations)
    while not durations or total < (time_budget if len(durations) < 3 else 0.5):
        durations.append(time_call(call)[1])
        total += durations[-1]
    return result, min(durations)


def measure_seconds(call):
    """Return the minimum duration of a warm call."""
    return time_warm_call(call)[1]


def time_subprocess(code, **environment):
    """Run `code` in a new Python process. Return its standard output and its duration in seconds."""
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return time_call(lambda: subprocess.check_output(command, env=environment, text=True))


def format_number(value):
    """Format a positive number with two or three significant digits."""
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"
