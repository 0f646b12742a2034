"""Run cases and print their results. A suite is a module `bench_*.py` with a function `run_suite(runner)`."""

import os
import platform
import re
import statistics

import numpy as np
from llvmlite import binding

import latentia as lt
from benchmarks.peers import environment
from benchmarks.timing import format_number, measure_seconds, time_warm_call

UNITS_PER_SECOND = {"ns": 1e9, "µs": 1e6, "ms": 1e3, "s": 1}
MIN_SCALED_ROW_COUNT = 2000


def describe_machine():
    processor = binding.get_host_cpu_name() + ", AVX-512" * bool(binding.get_host_cpu_features().get("avx512f"))
    return (
        f"latentia {lt.__version__} on {os.process_cpu_count()} cores, {platform.machine()} ({processor}).\n"
        f"{environment.describe_packages()}.\nPeer environment: {environment.describe_peer_environment()}."
    )


class Runner:
    """Run the cases that match `pattern`, and print a Markdown table for each group of cases."""

    def __init__(self, pattern, include_peers, scale):
        self.pattern, self.include_peers, self.scale = re.compile(pattern), include_peers, scale
        self.current_table, self.speedups, self.missing_peers, self.lines = None, [], {}, []

    def is_selected(self, group, name=""):
        return bool(self.pattern.search(f"{group} {name}"))

    def scale_rows(self, row_count):
        """Apply `--scale` to a row count. Small counts are unchanged."""
        return max(int(row_count * self.scale), min(row_count, MIN_SCALED_ROW_COUNT))

    def simulate_rows(self, model, row_count, seed=1):
        return model.sample(self.scale_rows(row_count), seed=seed).observations

    def compare_peers(self, group, name, call, peers, *, divisor=1, unit="ns", rtol=1e-8, atol=0, inexact=()):
        """Time latentia and each peer on the same work, check that their results are equal, and print a table row.

        Parameters
        ----------
        group, name : str
            Title of the table, and label of the row.
        call : callable
            Does the work with latentia and returns the result.
        peers : dict
            Maps a peer's name to a function that does its untimed setup and returns its equivalent of `call`. A peer
            that is not installed is listed in the row as missing.
        divisor : int
            Number of rows, updates or other items by which the times are divided.
        unit : str
            Key of `UNITS_PER_SECOND`.
        rtol, atol : float
            Tolerances of the equality check. `rtol=None` disables it.
        inexact : tuple of str
            Peers that add floors or jitter. Where their result differs they are marked with ≠, and still count.
        """
        if not self.is_selected(group, name):
            return
        expected, seconds = time_warm_call(call)
        lt.set_threads(1)
        single_thread_seconds = measure_seconds(call)
        lt.set_threads(None)

        peer_seconds, missing = {}, []
        for peer, prepare in peers.items() if self.include_peers else ():
            try:
                actual, duration = environment.time_peer(peer, prepare)
            except ImportError as error:
                self.missing_peers[peer] = str(error)
                missing.append(f"{peer} MISSING")
                continue
            if peer in inexact and not np.allclose(actual, expected, rtol=rtol, atol=atol):
                peer = f"{peer} ≠"
            elif rtol is not None:
                np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=f"{peer} differs on {name}")
            peer_seconds[peer] = duration

        def format_time(duration):
            return format_number(duration * UNITS_PER_SECOND[unit] / divisor)

        self._open_table(group, ("Work", f"latentia, {unit}", "one thread", "Peers, fastest first", "Ratio"))
        ranking = [f"{peer} {format_time(peer_seconds[peer])}" for peer in sorted(peer_seconds, key=peer_seconds.get)]
        ratio = ""
        if peer_seconds:
            self.speedups.append(min(peer_seconds.values()) / seconds)
            ratio = f"{format_number(self.speedups[-1])}×"
        self._print_row(
            name, format_time(seconds), format_time(single_thread_seconds), ", ".join(ranking + missing), ratio
        )

    def report_measurement(self, group, name, measure):
        """Print a table row with the text that `measure()` returns."""
        if self.is_selected(group, name):
            text = measure()
            self._open_table(group, ("Work", "Measured"))
            self._print_row(name, text)

    def report_time(self, group, name, call, unit, divisor=1):
        """Print a table row with the duration of `call`, divided by `divisor`."""
        factor = UNITS_PER_SECOND[unit] / divisor
        self.report_measurement(group, name, lambda: f"{format_number(measure_seconds(call) * factor)} {unit}")

    def _open_table(self, group, headings):
        if self.current_table != (group, headings):
            self.close_table()
            self.current_table = group, headings
            self.print_line(f"\n### {group}\n")
            self._print_row(*headings)
            self.print_line("|---" * len(headings) + "|")

    def close_table(self):
        if len(self.speedups) > 1:
            self._print_row("Geometric mean", "", "", "", f"{format_number(statistics.geometric_mean(self.speedups))}×")
        self.current_table, self.speedups = None, []

    def print_missing_peers(self):
        if self.missing_peers:
            self.print_line("\n### Missing peers\n\nRatios in rows marked MISSING may be too high.\n")
            self.print_line("\n".join(f"- {peer}: {reason}" for peer, reason in self.missing_peers.items()))

    def print_line(self, line):
        """Print Markdown, and keep it in `lines`."""
        self.lines.append(line)
        print(line, flush=True)

    def _print_row(self, *cells):
        self.print_line(f"| {' | '.join(cells)} |")
