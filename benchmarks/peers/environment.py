"""Time a peer in this process, or in the virtual environment that `python -m benchmarks.peers` creates."""

import os
import pickle
import platform
import subprocess
import sys
from functools import cache, partial
from importlib import metadata
from pathlib import Path

from benchmarks.timing import PROJECT_DIRECTORY, time_warm_call

PEER_DIRECTORY = Path(os.environ.get("LATENTIA_PEER_DIRECTORY", PROJECT_DIRECTORY / ".venv-peers")).absolute()
PEER_PYTHON = PEER_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
ISOLATED_PEERS = ("dynamax", "numpyro", "particles", "statsforecast")
PEERS_WITHOUT_JIT = ("hmmlearn", "pylibhmm", "simdkalman", "statsforecast")
REPORTED_PACKAGES = (
    *("numpy", "numba", "pandas", "jax", "scikit-learn", "statsmodels", "filterpy"),
    *dict.fromkeys((*PEERS_WITHOUT_JIT, *ISOLATED_PEERS)),
)


def time_peer(name, prepare):
    """Return the result and warm duration of the call that `prepare()` returns. Raise ImportError if it is missing.

    For a peer in `ISOLATED_PEERS`, `prepare` must be picklable. It is timed inside the subprocess, so neither process
    start nor data transfer counts against the peer.
    """
    task = partial(_time_prepared_call, prepare, needs_warm_up=name not in PEERS_WITHOUT_JIT)
    return run_isolated(task) if name in ISOLATED_PEERS else task()


def describe_packages():
    installed = {distribution.name.lower(): distribution.version for distribution in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in REPORTED_PACKAGES if name in installed)
    return f"Python {platform.python_version()}; {versions}"


def describe_peer_environment():
    try:
        return run_isolated(describe_packages)
    except ImportError as error:
        return str(error)


def _time_prepared_call(prepare, needs_warm_up):
    return time_warm_call(prepare(), needs_warm_up=needs_warm_up)


@cache
def _start_worker():
    """Start the one process that runs every isolated task, so that each peer is imported once."""
    if not PEER_PYTHON.exists():
        raise ImportError("not installed; run `python -m benchmarks.peers`")
    # -E ignores PYTHONPATH, which may name packages of this interpreter.
    command = [PEER_PYTHON, "-E", "-m", __name__]
    return subprocess.Popen(command, cwd=PROJECT_DIRECTORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _send_message(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def run_isolated(task):
    """Return the result of a picklable function that runs in the environment of the isolated peers."""
    worker = _start_worker()
    _send_message(task, worker.stdin)
    response = pickle.load(worker.stdout)
    if isinstance(response, ImportError):
        raise response
    return response


def _serve_tasks():
    """Run each pickled task on standard input, and write its result to standard output."""
    responses, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):
        task = pickle.load(sys.stdin.buffer)
        try:
            _send_message(task(), responses)
        except ImportError as error:
            _send_message(error, responses)


if __name__ == "__main__":
    _serve_tasks()
