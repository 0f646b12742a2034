"""Standard errors of HMMs, against statsmodels and in EM iterations."""

from copy import copy
from functools import partial

from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import latentia as lt
from benchmarks.timing import format_number, measure_seconds
from benchmarks.workloads import make_gaussian_hmm
from latentia.estimation.factory import create_objective


def compute_standard_errors(fit):
    return copy(fit).compute_parameter_columns()  # A copy drops the cached result.


def run_em_iteration(objective, model):
    return objective.run_m_step(model, objective.run_e_step(model)[1])


def prepare_statsmodels(model, y):
    emission, peer = model.emission, MarkovRegression(y, 2, switching_variance=True)
    values = [*model.transitions.matrix[:, 0], *emission.means.ravel(), *emission.covariances.ravel()]
    return partial(peer.hessian, values)


def measure_cost(runner, model, row_count):
    y = runner.simulate_rows(model, row_count)
    fit, objective = lt.fit(model, y), create_objective(model, y, None)
    seconds = measure_seconds(partial(compute_standard_errors, fit))
    iteration_seconds = measure_seconds(partial(run_em_iteration, objective, fit.model))
    return f"{seconds / fit.n_params / iteration_seconds:.1f} ({format_number(1e3 * seconds)} ms in all)"


def run_suite(runner):
    model = make_gaussian_hmm(2, 1)
    y = runner.simulate_rows(model, 10_000)
    fit = lt.fit(model, y)
    peers = {"statsmodels": partial(prepare_statsmodels, fit.model, y)}
    call = partial(compute_standard_errors, fit)
    runner.compare_peers("Standard errors", "K=2 D=1, 10,000 rows", call, peers, unit="ms", rtol=None)

    for state_count, column_count, row_count in ((2, 1, 100_000), (4, 3, 2000), (4, 3, 50_000), (8, 4, 100_000)):
        model = make_gaussian_hmm(state_count, column_count)
        name = f"K={state_count} D={column_count}, {row_count:,} rows"
        measure = partial(measure_cost, runner, model, row_count)
        runner.report_measurement("Standard errors, in EM iterations per parameter", name, measure)
