"""The command line. It imports the library lazily, so that `--help` starts quickly."""

import gc
import io
import os
import signal
import sys

from latentia.cli.commands import app as app


def main() -> None:
    """Run the command line."""
    # Importing Numba creates a million long-lived objects, which the collector would traverse repeatedly and at exit.
    gc.set_threshold(200_000, 20, 20)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items():
        if getattr(sys, name) is None:  # The parent process closed the stream.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="latentia")
    finally:
        gc.freeze()
