"""Streams, predictions, forecasts and posterior paths of HMMs."""

from functools import partial

import numpy as np

import latentia as lt
from benchmarks.peers.hmm import prepare_hmmlearn
from benchmarks.workloads import export_parameters, make_gaussian_hmm, make_hmm, prepare_stream_updates

PER_ROW_OPERATIONS = {
    "a stream's chunk": lambda model, y: model.stream().update(y),
    "predictive means": lambda model, y: model.predictive(y).means,
    "predictive quantile": lambda model, y: model.predictive(y).quantile(0.05),
    "residuals": lambda model, y: model.residuals(y),
    "10 posterior paths": lambda model, y: model.sample_states(y, 10, seed=0),
}
FORECAST_OPERATIONS = {
    "means": lambda model, y: model.forecast(y, 20).means,
    "quantile": lambda model, y: model.forecast(y, 20).quantile(0.05),
    "1,000 paths": lambda model, y: model.forecast(y, 20).sample(1000, seed=0),
}


def prepare_hmmlearn_rows(model, y):
    """hmmlearn has no stream. Its nearest equivalent scores a single row, which is less work."""
    score_row = prepare_hmmlearn(export_parameters(model), y[:1], "score")
    return lambda: [score_row() for _ in y]


def run_suite(runner):
    scalar_model, poisson_model = make_gaussian_hmm(2, 1), make_hmm(2, lt.Poisson([3, 12]))
    streams = {
        "Gaussian K=2 D=1, a number": (scalar_model, lambda y: y[:, 0].tolist()),
        "Gaussian K=2 D=1, a dict": (scalar_model, lambda y: [{"y": value} for value in y[:, 0].tolist()]),
        "Gaussian K=4 D=3, an array": (make_gaussian_hmm(4, 3), list),
        "Gaussian K=16 D=8, an array": (make_gaussian_hmm(16, 8), list),
        "Poisson K=2, a number": (poisson_model, lambda y: y[:, 0].tolist()),
    }
    for name, (model, convert_rows) in streams.items():
        y = runner.simulate_rows(model, 200)
        call, peers = (
            prepare_stream_updates(model, convert_rows(y)),
            {"hmmlearn": partial(prepare_hmmlearn_rows, model, y)},
        )
        runner.compare_peers("One stream update", name, call, peers, divisor=len(y), unit="µs", rtol=None)

    models = {
        "Gaussian K=4 D=3": make_gaussian_hmm(4, 3),
        "Poisson K=2": poisson_model,
        "AR K=4 D=3": make_gaussian_hmm(4, 3, order=1),
    }
    for name, model in models.items():
        y = runner.simulate_rows(model, 200_000)
        for label, operation in PER_ROW_OPERATIONS.items():
            runner.report_time("Analysis, per row", f"{name}, {label}", partial(operation, model, y), "ns", len(y))
    for name, model in models.items():
        y = runner.simulate_rows(model, 1000)
        for label, operation in FORECAST_OPERATIONS.items():
            runner.report_time("20 steps after 1,000 rows", f"{name}, {label}", partial(operation, model, y), "ms")

    transitions = lt.Logistic(["y"], lag=1, offsets=-2 * (1 - np.eye(2)), coefficients=[[0, 1], [-1, 0]])
    model = lt.HMM(2, make_gaussian_hmm(2, 1, order=1).emission, transitions, scalar_model.initial)
    name = "AR K=2, transitions driven by the last observation"
    runner.report_time("Simulation, per row", name, partial(model.sample, 5000, seed=0), "µs", 5000)
