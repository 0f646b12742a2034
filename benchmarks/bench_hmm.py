"""EM, likelihood and Viterbi decoding for Gaussian HMMs."""

import numpy as np

import latentia as lt
from benchmarks.timing import PEAK_MEMORY_SOURCE, time_subprocess
from benchmarks.workloads import compare_hmm, make_gaussian_hmm, make_hmm

# State count, column count and row count.
SHAPES = ((2, 1, 1_000_000), (4, 3, 500_000), (16, 8, 100_000), (64, 4, 50_000))


def compare_shapes(runner, group, operation):
    for state_count, column_count, row_count in SHAPES:
        name = f"K={state_count} D={column_count}, {row_count:,} rows"
        compare_hmm(runner, group, name, make_gaussian_hmm(state_count, column_count), row_count, operation)


def measure_memory(row_count):
    code = f"""
import numpy as np, latentia as lt
model = lt.HMM(2, lt.Gaussian([-1, 1], [1, 1]), [[.9, .1], [.1, .9]], [.5, .5])
y = np.random.default_rng(0).standard_normal({row_count})
baseline = get_peak_memory()
lt.fit(model, y, max_iter=3, tol=0)
print(f"{{get_peak_memory() - baseline:.0f}} MB, loading Numba included")
"""
    return time_subprocess(PEAK_MEMORY_SOURCE + code)[0].strip()


def run_suite(runner):
    group = "EM iteration, per row"
    compare_shapes(runner, group, "em")
    model = make_gaussian_hmm(12, 3, order=1)
    compare_hmm(runner, group, "Autoregressive K=12 D=3, 200,000 rows", model, 200_000, "em", ["dynamax"])
    model = make_gaussian_hmm(4, 3)
    compare_hmm(runner, group, "10,000 sequences of 20, K=4 D=3", model, 200_000, "em", sequence_length=20)
    compare_shapes(runner, "Likelihood, per row", "score")
    compare_shapes(runner, "Viterbi, per row", "decode")

    models = {"Gaussian K=2": make_gaussian_hmm(2, 1), "Poisson K=3": make_hmm(3, lt.Poisson([13, 20, 30]))}
    for name, model in models.items():
        compare_hmm(runner, "One likelihood call on 107 rows", name, model, 107, "score", divisor=1, unit="µs")

    for state_count in (2, 8):
        emission = lt.Gaussian(0.001 * np.arange(state_count), np.ones(state_count))
        model = lt.HMM(state_count, emission, np.eye(state_count), np.full(state_count, 1 / state_count))
        for operation in ("em", "score", "decode"):
            name = f"K={state_count}, {operation}"
            compare_hmm(runner, "A non-mixing chain, per row", name, model, 500_000, operation, ["hmmlearn"])

    name = "EM on 50 million scalar rows, memory beyond the data"
    runner.report_measurement("Memory", name, lambda: measure_memory(runner.scale_rows(50_000_000)))
