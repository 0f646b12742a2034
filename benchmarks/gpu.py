"""Time hidden Markov models on a CUDA device against dynamax on the same device: `python -m benchmarks.gpu`.

It requires the `cuda` extra, and dynamax with a CUDA build of JAX in the same environment.
"""

import argparse
import os
import statistics
from functools import partial

import numpy as np

import latentia as lt
from benchmarks.peers import hmm
from benchmarks.timing import format_number, measure_seconds, time_warm_call
from benchmarks.workloads import export_parameters, make_gaussian_hmm, prepare_operation

# State count, column count and row count.
SHAPES = ((2, 1, 10_000_000), (4, 3, 10_000_000), (16, 8, 4_000_000), (64, 4, 1_000_000))
SEQUENCE_LENGTHS = (100, 1000)  # dynamax is timed at each, and its faster batch shape is the one compared.
OPERATIONS = ("em", "score", "decode", "smooth")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def format_per_row(seconds, row_count, operation):
    return format_number(seconds * 1e9 / row_count / (hmm.UPDATE_COUNT if operation == "em" else 1))


def time_on_device(model, y, lengths, operation):
    return time_warm_call(prepare_operation(model, lt.Data(y, lengths=lengths, device="cuda"), operation))


def draw_ragged_lengths(row_count):
    cuts = np.unique(np.random.default_rng(0).integers(1, row_count, row_count // 500))
    return np.diff(cuts, prepend=0, append=row_count)


def compare_shape(model, y, operation):
    """Print one table row, and return the speedup over dynamax."""
    peer_times = []
    for length in SEQUENCE_LENGTHS:
        sequences = list(y.reshape(-1, length, y.shape[1]))
        result, seconds = time_warm_call(hmm.prepare_dynamax(export_parameters(model), sequences, operation))
        peer_times.append((seconds, length, result))
    peer_seconds, length, expected = min(peer_times, key=lambda entry: entry[0])
    actual, batched_seconds = time_on_device(model, y, np.full(len(y) // length, length), operation)
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-7)
    other_seconds = [time_on_device(model, y, lengths, operation)[1] for lengths in (None, draw_ragged_lengths(len(y)))]
    call = lambda: prepare_operation(model, lt.Data(y, device="cuda"), operation)()  # noqa: E731
    durations = peer_seconds, batched_seconds, *other_seconds, measure_seconds(call)
    name = f"K={model.n_states} D={y.shape[1]}, {len(y):,} rows, {operation}"
    speedup = peer_seconds / batched_seconds
    print_row(name, *(format_per_row(seconds, len(y), operation) for seconds in durations), f"{speedup:.1f}×")
    return speedup


def print_crossover(model, y):
    """Print the CPU's time over the device's for an EM iteration, at each size."""
    ratios = []
    for row_count in (10**4, 10**5, 10**6):
        prepare = partial(lt.Data, y[:row_count])
        cpu, gpu = (measure_seconds(prepare_operation(model, prepare(device=name), "em")) for name in ("cpu", "cuda"))
        ratios.append(f"{format_number(cpu / gpu)}×")
    print_row(f"K={model.n_states} D={y.shape[1]}", *ratios)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("operations", nargs="*", choices=OPERATIONS, help="default: all")
    operations = parser.parse_args().operations or OPERATIONS
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would reserve three quarters of the device's memory.
    models = [make_gaussian_hmm(state_count, column_count) for state_count, column_count, _ in SHAPES]
    cases = [(model, model.sample(shape[2], seed=1).observations) for model, shape in zip(models, SHAPES, strict=True)]
    print_heading("ns per row", "dynamax", "latentia", "one sequence", "ragged", "with upload", "Ratio")
    for operation in operations:
        speedup = statistics.geometric_mean(compare_shape(model, y, operation) for model, y in cases)
        print_row(f"Geometric mean, {operation}", "", "", "", "", "", f"{speedup:.1f}×")
    print_heading("Speedup of EM over the CPU", "10,000 rows", "100,000", "1,000,000")
    for model, y in cases:
        print_crossover(model, y)


if __name__ == "__main__":
    main()
