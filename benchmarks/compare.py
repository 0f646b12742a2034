"""Time this checkout of latentia against another, to detect regressions.

Each checkout runs in a subprocess of its own. The two take turns on every case, so that changes in machine load affect
both. A ratio above 1 means that this checkout is slower. The exit status is 1 if a case is slower or fails.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path
lazy import resource  # Unix only, and needed only by --cpu-time.

from benchmarks.timing import PROJECT_DIRECTORY
lazy import latentia as lt
lazy from benchmarks.compare_cases import CASES

MIN_ROUND_SECONDS = 0.05


def initialize_worker(source_directory, working_directory, use_cpu_time):
    sys.path[:0] = [str(source_directory), str(PROJECT_DIRECTORY)]
    os.environ["PYTHONPATH"] = str(source_directory)  # For the cases that start a process.
    os.chdir(working_directory)
    warnings.simplefilter("ignore", lt.FitWarning)
    if use_cpu_time:
        os.environ["OMP_NUM_THREADS"] = "1"
        lt.set_threads(1)


def list_cases():
    return list(CASES)


@lru_cache(maxsize=1)
def prepare_case(name):
    call = CASES[name]()
    call()  # Compile the kernels, or load them from the cache.
    return call


def read_cpu_time():
    """Return the CPU seconds of this process and its finished subprocesses."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + usage.ru_utime + usage.ru_stime


def time_round(name, use_cpu_time):
    """Repeat a case for at least `MIN_ROUND_SECONDS`, and return its minimum duration."""
    call, read_clock = prepare_case(name), read_cpu_time if use_cpu_time else time.perf_counter
    deadline, minimum = read_clock() + MIN_ROUND_SECONDS, math.inf
    while (start := read_clock()) < deadline or minimum == math.inf:
        call()
        minimum = min(minimum, read_clock() - start)
    return minimum


def summarize_rounds(rounds):
    """Return the ratio of the two checkouts' minimum times, and its relative noise.

    The median of the rounds' ratios is a second estimate. The noise is the larger of that median's standard error and
    its distance from the first estimate.
    """
    current, other = map(min, zip(*rounds, strict=True))
    log_ratios = [math.log(first / second) for first, second in rounds]
    median = statistics.median(log_ratios)
    # For normal noise, σ is 1.483 times the median absolute deviation, and a median's standard error is 1.253 σ / √n.
    deviation = statistics.median(abs(value - median) for value in log_ratios)
    standard_error = 1.483 * 1.253 * deviation / math.sqrt(len(rounds))
    return current / other, max(standard_error, abs(median - math.log(current / other)))


def compare_case(workers, name, options):
    """Print a case's table row. Return its ratio, and whether it is slower beyond the tolerance and the noise."""

    def run_rounds():
        for index in range(options.rounds):
            order = workers[:: -1 if index % 2 else 1]
            seconds = {worker: worker.submit(time_round, name, options.cpu_time).result() for worker in order}
            yield [seconds[worker] for worker in workers]

    rounds = list(run_rounds())
    if summarize_rounds(rounds)[0] > 1 + options.tolerance:
        rounds += run_rounds()  # Confirm a suspected regression.
    ratio, noise = summarize_rounds(rounds)
    is_significant = abs(math.log(ratio)) > max(math.log1p(options.tolerance), 2 * noise)
    verdict = ("SLOWER" if ratio > 1 else "faster") if is_significant else ""
    current, other = (1e3 * min(durations) for durations in zip(*rounds, strict=True))
    print(f"| {name:<44} | {current:9.3f} | {other:9.3f} | {ratio:5.2f} | ±{noise:5.1%} | {verdict:<6} |", flush=True)
    return ratio, is_significant and ratio > 1


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("other", type=Path, metavar="OTHER_SRC_DIRECTORY", help="the src directory of a checkout")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name matches")
    parser.add_argument("--rounds", type=int, default=6, help="turns per case and checkout; default: %(default)s")
    parser.add_argument("--tolerance", type=float, default=0.05, help="slowdown to accept; default: %(default)s")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time on one thread, for a busy machine")
    options = parser.parse_args()
    if not (options.other / "latentia" / "__init__.py").is_file():
        parser.error(f"OTHER_SRC_DIRECTORY must contain the package latentia; got {options.other}")
    if options.rounds < 3:
        parser.error(f"--rounds must be at least 3 to estimate the noise; got {options.rounds}")
    return options


def main():
    options, ratios, failed_cases = parse_arguments(), [], []
    with contextlib.ExitStack() as stack:
        workers = []
        for source_directory in (PROJECT_DIRECTORY / "src", options.other):
            arguments = source_directory.resolve(), stack.enter_context(tempfile.TemporaryDirectory()), options.cpu_time
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initialize_worker, arguments)
            workers.append(stack.enter_context(worker))
        names = [name for name in workers[0].submit(list_cases).result() if re.search(options.only, name)]
        if not names:
            sys.exit(f"No case matches --only {options.only!r}.")
        print(f"| {'Case':<44} |  This, ms | Other, ms | Ratio |   Noise | Result |\n{'|---' * 6}|")
        for name in names:
            try:
                ratio, is_slower = compare_case(workers, name, options)
            except Exception as error:  # A case that one checkout cannot run must not hide the remaining cases.
                print(f"| {name:<44} | {type(error).__name__}: {error} | | | | FAILED |", flush=True)
                failed_cases.append(name)
                continue
            ratios.append(ratio)
            if is_slower:
                failed_cases.append(name)
    if ratios:
        print(f"\nGeometric mean of {len(ratios)} ratios: {statistics.geometric_mean(ratios):.3f}")
    print(f"Slower or failed: {'; '.join(failed_cases) or 'none'}")
    return int(bool(failed_cases))


if __name__ == "__main__":
    sys.exit(main())
