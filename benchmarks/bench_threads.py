"""Default fits: their gain from a second thread, and the share of their time that holds the GIL."""

import sys
import time
import warnings
from functools import partial

import latentia as lt
from benchmarks.timing import measure_seconds
from benchmarks.workloads import make_gaussian_hmm, make_hmm


def measure_gil_share(call):
    """Return the share of a call's CPU time on one thread that is outside the kernels that release the GIL.

    It is an upper bound, since NumPy releases the GIL too.
    """
    monitoring, kernel_seconds = sys.monitoring, [0.0]

    def record_event(sign, _code, _offset, function, _argument):
        if getattr(function, "targetoptions", {}).get("nogil"):
            kernel_seconds[0] += sign * time.thread_time()
        elif sign < 0:
            return monitoring.DISABLE
        return None

    tool, events = monitoring.PROFILER_ID, monitoring.events
    monitoring.use_tool_id(tool, "benchmarks")
    monitoring.register_callback(tool, events.CALL, partial(record_event, -1))
    monitoring.register_callback(tool, events.C_RETURN, partial(record_event, 1))
    monitoring.set_events(tool, events.CALL)
    try:
        call()  # Disables the events of the other call sites.
        kernel_seconds[0], start = 0.0, time.thread_time()
        call()
        return 1 - kernel_seconds[0] / (time.thread_time() - start)
    finally:
        monitoring.free_tool_id(tool)
        monitoring.restart_events()


def measure_fit(runner, true_model, emission, row_count):
    call = partial(lt.fit, lt.HMM(true_model.n_states, emission), runner.simulate_rows(true_model, row_count))
    lt.set_threads(2)
    seconds = measure_seconds(call)
    lt.set_threads(1)
    serial_seconds, share = measure_seconds(call), measure_gil_share(call)
    lt.set_threads(None)
    return f"{serial_seconds / seconds:.2f}× ({1e3 * serial_seconds:.0f} ms on one); {share:.0%} holds the GIL"


def run_suite(runner):
    warnings.simplefilter("ignore", lt.FitWarning)
    for name, true_model, emission, row_counts in (
        ("Gaussian K=2 D=1", make_gaussian_hmm(2, 1), lt.Gaussian(), (4000, 20_000, 100_000)),
        ("Gaussian K=3 D=2", make_gaussian_hmm(3, 2), lt.Gaussian(), (4000, 20_000, 100_000)),
        ("Gaussian K=5 D=1", make_gaussian_hmm(5, 1), lt.Gaussian(), (4000,)),
        ("Poisson K=4", make_hmm(4, lt.Poisson([1, 4, 9, 30])), lt.Poisson(), (4000, 20_000)),
    ):
        for row_count in row_counts:
            measure = partial(measure_fit, runner, true_model, emission, row_count)
            runner.report_measurement("A default fit on two threads", f"{name}, {row_count:,} rows", measure)
