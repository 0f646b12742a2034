"""Out-of-core and Dask fits: memory, scaling and network traffic.

With a small `--scale`, the files fall below the size at which latentia stops loading them into memory.
"""

import json
import os
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import dask.array
import duckdb
import numpy as np
import psutil
from distributed import Client, LocalCluster

import latentia as lt
from benchmarks.timing import PEAK_MEMORY_SOURCE, format_number, time_subprocess
from latentia.estimation.factory import create_objective

LARGE_ROW_COUNT, SMALL_ROW_COUNT = 200_000_000, 20_000_000
PARTITION_COUNT, WARMUP_UPDATE_COUNT = 20, 3
EM_STATEMENT = "lt.fit(model, data, accelerate=False, tol=0, max_iter=3)"

# Each measurement runs in a new process, so that it has its own peak memory.
MEASUREMENT_SCRIPT = """
import json, time, numpy as np, latentia as lt
model = lt.HMM(2, lt.Gaussian([-0.5, 2.5], [2, 2]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
warm_up_rows = np.random.default_rng(0).normal(size=50_000)
lt.fit(model, warm_up_rows, max_iter=1, tol=0).model.decode(warm_up_rows)
start = time.perf_counter()
data = {data_expression}
{statement}
print(json.dumps([time.perf_counter() - start, get_peak_memory()]))
"""


def make_model(state_count, column_count):
    means = 3 * np.arange(state_count)[:, None] * np.ones(column_count)
    emission = lt.Gaussian(means, [np.eye(column_count)] * state_count)
    matrix = 0.96 * np.eye(state_count) + 0.04 / state_count
    return lt.HMM(state_count, emission, matrix, np.full(state_count, 1 / state_count))


def simulate_partition(row_count, seed, state_count=2, column_count=1):
    return make_model(state_count, column_count).sample(row_count, seed=seed).observations


@cache
def write_parquet(directory, row_count):
    """Write one Parquet file and hard links to it, each of which is read in full. Return the code that opens them."""
    (path := directory / str(row_count)).mkdir()
    columns = {"y": simulate_partition(row_count // PARTITION_COUNT, 0)[:, 0]}
    duckdb.connect().register("rows", columns).table("rows").write_parquet(str(path / "0.parquet"))
    for index in range(1, PARTITION_COUNT):
        os.link(path / "0.parquet", path / f"{index}.parquet")
    return f"lt.Data({str(path)!r})"


def write_memory_map(directory, row_count):
    """Write a binary file, and return the code that maps it."""
    partition, path = simulate_partition(row_count // PARTITION_COUNT, 0), directory / "y.bin"
    with path.open("wb") as file:
        for _ in range(PARTITION_COUNT):
            partition.tofile(file)
    return f"np.memmap({str(path)!r}, float, 'r')"


def report_out_of_core(runner, directory):
    @cache
    def measure_statement(write_data, row_count, statement):
        script = MEASUREMENT_SCRIPT.format(data_expression=write_data(directory, row_count), statement=statement)
        return json.loads(time_subprocess(PEAK_MEMORY_SOURCE + script)[0])

    def describe_run(write_data, row_count, statement):
        seconds, peak_memory = measure_statement(write_data, row_count, statement)
        times = f"{format_number(seconds)} s, {format_number(seconds / row_count * 1e9)} ns a row"
        return f"{times}; peak resident memory {peak_memory:,.0f} MB"

    def describe_growth():
        seconds = [measure_statement(write_parquet, row_count, EM_STATEMENT)[0] for row_count in (small, large)]
        return f"{seconds[1] / seconds[0]:.1f}× the time"

    report = partial(runner.report_measurement, "Out of core, K=2 D=1")
    small, large = runner.scale_rows(SMALL_ROW_COUNT), runner.scale_rows(LARGE_ROW_COUNT)
    default_fit = "lt.fit(lt.HMM(2, lt.Gaussian()), data)"
    for row_count in (small, large):
        name = f"Parquet, {row_count:,} rows, 3 EM updates"
        report(name, partial(describe_run, write_parquet, row_count, EM_STATEMENT))
    report("Parquet, ten times the rows", describe_growth)
    report(f"Parquet, {small:,} rows, a default fit", partial(describe_run, write_parquet, small, default_fit))
    report(f"Parquet, {large:,} rows, decode", partial(describe_run, write_parquet, large, "model.decode(data)"))
    report(f"Memory map, {large:,} rows, 3 EM updates", partial(describe_run, write_memory_map, large, EM_STATEMENT))


def read_counters(client):
    """Return wall time, loopback bytes, CPU time of the client and scheduler, and CPU time of the workers."""
    loopback_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    worker_seconds = sum(client.run(time.process_time).values())
    return np.array([time.perf_counter(), loopback_bytes, time.process_time(), worker_seconds])


@cache
def measure_cluster(worker_count, row_count, update_count=10):
    """Measure one EM iteration on single-threaded workers, once the partitions have been placed and balanced."""
    model, partition_size = make_model(4, 3), row_count // PARTITION_COUNT
    tasks = [dask.delayed(simulate_partition)(partition_size, seed, 4, 3) for seed in range(PARTITION_COUNT)]
    array = dask.array.concatenate([dask.array.from_delayed(task, (partition_size, 3), float) for task in tasks])
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=worker_count, **options) as cluster, Client(cluster) as client:
        objective, counters = create_objective(model, array, None), []
        model = next(objective.generate_starts(np.random.default_rng(0)))
        for count in (WARMUP_UPDATE_COUNT, update_count):
            for _ in range(count):
                log_likelihood, statistics = objective.run_e_step(model)
                model = objective.run_m_step(model, statistics)
            counters.append(read_counters(client))
    costs = (counters[1] - counters[0]) / update_count
    names = ("seconds", "bytes", "scheduler_seconds", "worker_seconds")
    return dict(zip(names, costs, strict=True)) | {"log_likelihood": log_likelihood}


def report_dask(runner):
    row_count = runner.scale_rows(SMALL_ROW_COUNT)

    def describe_speedup():
        one, two = measure_cluster(1, row_count), measure_cluster(2, row_count)
        assert one["log_likelihood"] == two["log_likelihood"]
        times = f"{one['seconds'] * 1e3:,.0f} ms against {two['seconds'] * 1e3:,.0f} ms"
        return f"{one['seconds'] / two['seconds']:.2f}× ({times})"

    def describe_traffic():
        kilobytes = measure_cluster(2, row_count)["bytes"] / 1e3
        return f"{kilobytes:,.0f} kB on the loopback interface; the data is {row_count * 3 * 8 / 1e6:,.0f} MB"

    def describe_scheduler_time():
        return f"{format_number(measure_cluster(2, row_count)['scheduler_seconds'] * 1e3)} ms"

    def extrapolate_to_100_workers():
        """Assume that the serial cost of the client and the scheduler is proportional to the worker count."""
        one, two, factor = measure_cluster(1, row_count), measure_cluster(2, row_count), 50
        seconds = two["worker_seconds"] / 2 + factor * two["scheduler_seconds"]
        return (
            f"{format_number(seconds)} s an iteration on {factor * row_count:,} rows, "
            f"{format_number(factor * one['seconds'] / seconds)}× one worker, "
            f"transferring {format_number(factor * two['bytes'] / 1e6)} MB"
        )

    group = f"Dask, an iteration on {row_count:,} rows in {PARTITION_COUNT} partitions, K=4 D=3"
    report = partial(runner.report_measurement, group)
    report("Two single-threaded workers against one", describe_speedup)
    report("Bytes transferred", describe_traffic)
    report("CPU time in client and scheduler", describe_scheduler_time)
    report("ESTIMATE, not measured: 100 workers, each with as many rows", extrapolate_to_100_workers)


def run_suite(runner):
    with tempfile.TemporaryDirectory(prefix="latentia-") as directory:
        report_out_of_core(runner, Path(directory))
    report_dask(runner)
