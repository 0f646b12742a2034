"""Rendering results of ten million rows as PNG, and writing the HTML report."""

import io
import tempfile
from functools import partial
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib import pyplot

import latentia as lt
from benchmarks.timing import format_number, measure_seconds
from benchmarks.workloads import make_gaussian_hmm


def render_png(figure):
    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)


def measure_plot(operation, data, kind=None):
    result = operation(data)
    return f"{format_number(measure_seconds(lambda: render_png(lt.plot(result, kind))))} s"


def render_line(y):
    figure = pyplot.figure(figsize=(10, 4))
    figure.subplots().plot(y, linewidth=0.5)
    render_png(figure)


def measure_report(model, y):
    fit = lt.fit(model, y)
    with tempfile.TemporaryDirectory() as directory:
        return f"{format_number(measure_seconds(lambda: fit.report(Path(directory) / 'report.html')))} s"


def run_suite(runner):
    matplotlib.use("Agg")
    group, model = "Plotting 10 million rows", make_gaussian_hmm(3, 1)
    y = runner.simulate_rows(model, 10_000_000)[:, 0]
    series = pd.Series(y, pd.date_range("2020", periods=len(y), freq="s"))
    local_level = lt.LinearGaussian(dynamics=1, observation=1, dynamics_cov=1e-4, observation_cov=1)
    plots = {
        "Series shaded by state": (model.decode, y),
        "State probabilities, with dates": (model.smooth, series),
        "Phase portrait": (model.decode, y, "portrait"),
        "Densities": (model.decode, y, "densities"),
        "Residual checks": (model.residuals, y),
        "Filtered band": (local_level.filter, y),
    }
    for name, arguments in plots.items():
        runner.report_measurement(group, name, partial(measure_plot, *arguments))
    if runner.include_peers:
        runner.report_time(group, "Baseline: a Matplotlib line, with no states", partial(render_line, y), "s")
    runner.report_measurement("The report", "3 states, 100,000 rows", partial(measure_report, model, y[:100_000]))
