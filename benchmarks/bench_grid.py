"""HMM operations over a grid of sizes, transition structures and emissions, and how their time scales."""

import tempfile
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from threadpoolctl import threadpool_limits

import latentia as lt
from benchmarks.bench_hmm import SHAPES
from benchmarks.peers.hmm import UPDATE_COUNT, prepare_hmmlearn_with_fallback
from benchmarks.timing import format_number, measure_seconds, time_subprocess
from benchmarks.workloads import (
    export_parameters,
    make_banded_hmm,
    make_gaussian_hmm,
    make_hmm,
    prepare_operation,
    run_plain_em,
    select_hmm_peers,
)

MULTIPLY_ADDS_PER_EXP = 16
# State counts and column counts, by row count.
GAUSSIAN_SHAPES = {
    100: ((2, 1), (5, 3), (24, 1), (100, 1)),
    10_000: ((2, 1), (5, 3), (3, 30), (3, 100), (40, 2)),
    3_000: ((256, 1),),
    2_000_000: ((3, 2),),
}


def generate_cases(runner):
    """Yield each case's name, its model, and a function that simulates its data."""

    def make_case(name, model, row_count):
        return name, model, partial(runner.simulate_rows, model, row_count, seed=2)

    def simulate_sequences(model, sequence_count, mean_length):
        rng = np.random.default_rng(2)
        lengths = rng.geometric(1 / mean_length, runner.scale_rows(sequence_count * mean_length) // mean_length)
        return [model.sample(int(length), seed=rng).observations for length in lengths]

    for row_count, shapes in GAUSSIAN_SHAPES.items():
        for state_count, column_count in shapes:
            model = make_gaussian_hmm(state_count, column_count, separation=2 / column_count**0.5, seed=3)
            yield make_case(f"K={state_count} D={column_count}, {row_count:,} rows", model, row_count)
    symbol_probs = np.random.default_rng(3).dirichlet(np.ones(6), 4)
    for row_count in (100, 10_000):
        for emission in (lt.Poisson([1, 4, 9, 30]), lt.Categorical(symbol_probs)):
            yield make_case(f"{type(emission).__name__} K=4, {row_count:,} rows", make_hmm(4, emission), row_count)
    model = make_gaussian_hmm(3, 1, separation=0.3, matrix=0.997 * np.eye(3) + 0.001)
    yield make_case("Overlapping and sticky K=3, 300,000 rows", model, 300_000)
    model = make_gaussian_hmm(6, 2, seed=3)
    yield "2,000 uneven sequences, K=6 D=2", model, partial(simulate_sequences, model, 2000, 60)
    model = make_banded_hmm(6, bidirectional=False)
    yield "Left to right K=6, 300 sequences", model, partial(simulate_sequences, model, 300, 400)
    for state_count, row_count in ((6, 100_000), (128, 6_000)):
        rates = np.eye(state_count, k=1) - np.diag(np.arange(state_count) < state_count - 1)
        matrix = np.eye(state_count) + state_count / row_count * rates
        model = lt.HMM(state_count, make_gaussian_hmm(state_count, 1).emission, matrix, np.eye(state_count)[0])
        yield make_case(f"Left to right K={state_count}, one sequence of {row_count:,}", model, row_count)
    yield make_case("Banded K=4, 300,000 rows", make_banded_hmm(4, bidirectional=True), 300_000)
    yield make_case("Banded K=128, 5,000 rows", make_banded_hmm(128, bidirectional=True), 5000)


def compare_case(runner, case, operation):
    case_name, model, simulate_data = case
    group, name = "Other sizes and shapes, per row", f"{case_name}, {operation}"
    if not runner.is_selected(group, name):
        return
    y = simulate_data()
    row_count = sum(map(len, y)) if isinstance(y, list) else len(y)
    if operation == "em" and row_count < 10 * model.n_states:
        return
    # pylibhmm has no smoother, and dynamax batches only sequences of equal length.
    names = ["pylibhmm"] * (operation != "smooth") + ["dynamax"] * (not isinstance(y, list))
    peers = select_hmm_peers(model, y, operation, names)
    peers["hmmlearn"] = partial(prepare_hmmlearn_with_fallback, export_parameters(model), y, operation)
    call, divisor = prepare_operation(model, y, operation), row_count * (UPDATE_COUNT if operation == "em" else 1)
    runner.compare_peers(group, name, call, peers, divisor=divisor, atol=1e-8, rtol=1e-7, inexact=names)


def measure_growth(runner, row_count, sequence_length=None):
    """Report each operation's time on `row_count` rows as a multiple of its time on a tenth as many."""
    model = make_gaussian_hmm(4, 3)

    def simulate_data(count):
        y = runner.simulate_rows(model, count)
        return lt.Data(y, by=np.arange(len(y)) // sequence_length) if sequence_length else y

    small, large = simulate_data(row_count // 10), simulate_data(row_count)
    operations = {name: getattr(model, name) for name in ("log_likelihood", "filter", "smooth", "decode", "residuals")}
    operations["sample_states"] = lambda y: model.sample_states(y, 1, seed=0)
    operations["EM"] = lambda y: run_plain_em(model, y, update_count=3)
    return ", ".join(
        f"{name} {format_number(measure_seconds(partial(run, large)) / measure_seconds(partial(run, small)))}×"
        for name, run in operations.items()
    )


def measure_relative_times(calls):
    """Report each call's time as a multiple of the first call's."""
    durations = [measure_seconds(call) for call in calls.values()]
    return ", ".join(
        f"{name} {format_number(seconds / durations[0])}×" for name, seconds in zip(calls, durations, strict=True)
    )


def measure_containers(runner, row_count):
    model, columns = make_gaussian_hmm(4, 3), ["a", "b", "c"]
    y = runner.simulate_rows(model, row_count)
    containers = {"array": y, "pandas": pd.DataFrame(y, columns=columns), "Polars": pl.DataFrame(y, schema=columns)}
    return measure_relative_times({name: partial(model.decode, data) for name, data in containers.items()})


def measure_banded_chains(runner, operation, bidirectional):
    models = {f"K={state_count}": make_banded_hmm(state_count, bidirectional) for state_count in (64, 128, 256)}
    models["dense K=256"] = make_gaussian_hmm(256, 1)
    return measure_relative_times(
        {
            name: prepare_operation(model, runner.simulate_rows(model, 50_000), operation)
            for name, model in models.items()
        }
    )


def measure_startup(family):
    values = "np.sin(np.arange(200.0) / 9)" if family == "Gaussian" else "np.arange(200) // 9 % 4"
    code = f"import numpy as np, latentia as lt; lt.fit(lt.HMM(2, lt.{family}()), {values})"
    with tempfile.TemporaryDirectory() as cache_directory:
        cold, *warm = (time_subprocess(code, NUMBA_CACHE_DIR=cache_directory)[1] for _ in range(4))
    return f"{cold:.1f} s with an empty compile cache, {min(warm):.2f} s after"


def measure_arithmetic_rate(runner, state_count, column_count, row_count):
    """Compare the likelihood's multiply-adds per second with those of a large matrix product, on one thread."""
    model, matrix = make_gaussian_hmm(state_count, column_count), np.ones((1000, 1000))
    y = runner.simulate_rows(model, row_count)
    lt.set_threads(1)
    with threadpool_limits(1):
        peak_rate = len(matrix) ** 3 / measure_seconds(lambda: matrix @ matrix)
        seconds = measure_seconds(lambda: model.log_likelihood(y))
    lt.set_threads(None)
    cost_per_state = state_count + column_count * (column_count + 5) / 2 + MULTIPLY_ADDS_PER_EXP
    rate = len(y) * state_count * cost_per_state / seconds
    return f"{rate / 1e9:.0f} multiply-adds a nanosecond, {rate / peak_rate:.0%} of BLAS's {peak_rate / 1e9:.0f}"


def run_suite(runner):
    warnings.simplefilter("ignore", lt.FitWarning)
    for case in generate_cases(runner):
        for operation in ("score", "decode", "smooth", "em"):
            compare_case(runner, case, operation)

    report = partial(runner.report_measurement, "Scaling")
    report("10 million rows against 1 million", partial(measure_growth, runner, 10_000_000))
    report("50 million rows against 5 million", partial(measure_growth, runner, 50_000_000))
    report("500,000 sequences against 50,000", partial(measure_growth, runner, 10_000_000, sequence_length=20))
    for name, operation in (("Likelihood", "score"), ("EM", "em")):
        report(f"{name} on a banded chain", partial(measure_banded_chains, runner, operation, True))
        report(f"{name} on a left-to-right chain", partial(measure_banded_chains, runner, operation, False))
    for row_count in (100, 1_000_000):
        report(f"Decoding {row_count:,} rows, by container", partial(measure_containers, runner, row_count))
    for family in ("Gaussian", "Poisson", "Categorical"):
        report(f"A new process that fits 200 rows, {family}", partial(measure_startup, family))

    for shape in (*SHAPES, (256, 1, 20_000)):
        name = f"Likelihood, K={shape[0]} D={shape[1]}"
        runner.report_measurement("Arithmetic throughput", name, partial(measure_arithmetic_rate, runner, *shape))
