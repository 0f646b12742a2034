"""Time-varying transitions, mixture models, cluster-weighted models and labeled rows."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import latentia as lt
from benchmarks.peers.hmm import UPDATE_COUNT
from benchmarks.timing import format_number, measure_seconds
from benchmarks.workloads import make_gaussian_hmm, make_logistic, make_seasonal, run_plain_em


def measure_transitions(runner, state_count, column_count, row_count, make_transitions):
    """Compare an EM iteration with time-varying transitions to one with a constant matrix."""
    constant_model = make_gaussian_hmm(state_count, column_count)
    y = runner.simulate_rows(constant_model, row_count)
    columns = [f"y{index}" for index in range(column_count)]
    frame = pd.DataFrame(y, columns=columns)
    frame[["a", "b", "c"]] = np.random.default_rng(2).normal(size=(len(y), 3))
    frame["time"] = pd.date_range("2000", periods=len(y), freq="h")
    transitions = make_transitions(np.log(constant_model.transitions.matrix))
    varying_model = lt.HMM(state_count, constant_model.emission, transitions, constant_model.initial)

    def measure_iteration(model):
        data = lt.Data(frame, columns=columns, time="time" if isinstance(model.transitions, lt.Seasonal) else None)
        return measure_seconds(partial(run_plain_em, model, data)) * 1e9 / len(y) / UPDATE_COUNT

    varying, constant = measure_iteration(varying_model), measure_iteration(constant_model)
    ratio = format_number(varying / constant)
    return f"{format_number(varying)} ns, {ratio}× the {format_number(constant)} ns of a constant matrix"


def prepare_scikit_learn(model, y):
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore", ConvergenceWarning)
    peer = GaussianMixture(
        model.n_states,
        tol=0,
        reg_covar=0,
        max_iter=UPDATE_COUNT,
        init_params="random_from_data",
        weights_init=model.weights,
        means_init=model.emission.means,
        precisions_init=np.linalg.inv(model.emission.covariances),
    )
    return lambda: peer.fit(y).means_


def compare_mixture_model(runner, state_count, column_count, row_count):
    group, name = "MixtureModel EM iteration, per row", f"K={state_count} D={column_count}, {row_count:,} rows"
    if not runner.is_selected(group, name):
        return
    components = make_gaussian_hmm(state_count, column_count).emission
    emission = lt.Gaussian(components.means, components.covariances, prior=None)
    model = lt.MixtureModel(state_count, emission, np.full(state_count, 1 / state_count))
    y = runner.simulate_rows(model, row_count)
    runner.compare_peers(
        group,
        name,
        lambda: run_plain_em(model, y).model.emission.means,
        {"scikit-learn": partial(prepare_scikit_learn, model, y)},
        divisor=len(y) * UPDATE_COUNT,
        atol=1e-8,
    )


def measure_labeled_fit(row_count, labeled_fraction):
    sample = make_gaussian_hmm(3, 3).sample(row_count, seed=1)
    labels = np.where(np.random.default_rng(2).random(row_count) < labeled_fraction, sample.states, np.nan)
    data = lt.Data(sample.observations, labels=labels)
    return f"{format_number(1e3 * measure_seconds(lambda: lt.fit(lt.HMM(3, lt.Gaussian()), data)))} ms"


def measure_cluster_weighted(runner):
    y = runner.simulate_rows(make_gaussian_hmm(8, 3, order=1), 200_000)
    model = lt.fit(lt.ClusterWeighted(8), y[:10_000], starts=1).model
    return f"{format_number(measure_seconds(partial(run_plain_em, model, y)) * 1e9 / len(y) / UPDATE_COUNT)} ns"


def run_suite(runner):
    for name, *arguments in (
        ("K=3 D=1, 1 input, 500,000 rows", 3, 1, 500_000, partial(make_logistic, "a")),
        ("K=3 D=3, 3 inputs, 500,000 rows", 3, 3, 500_000, partial(make_logistic, "abc")),
        ("K=3 D=1, 2 harmonics, 500,000 rows", 3, 1, 500_000, make_seasonal),
        ("K=3 D=1, 1 input, 1,000 rows", 3, 1, 1_000, partial(make_logistic, "a")),
        ("K=12 D=3, 3 inputs, 50,000 rows", 12, 3, 50_000, partial(make_logistic, "abc")),
    ):
        group = "Time-varying transitions: EM iteration, per row"
        runner.report_measurement(group, name, partial(measure_transitions, runner, *arguments))
    for shape in ((2, 1, 500_000), (4, 3, 200_000), (16, 8, 50_000), (64, 4, 20_000), (2, 2, 272)):
        compare_mixture_model(runner, *shape)

    report = partial(runner.report_measurement, "Other variants")
    report("ClusterWeighted EM iteration per row, K=8 D=3", partial(measure_cluster_weighted, runner))
    for labeled_fraction in (0.02, 1):
        name = f"A default fit with {labeled_fraction:.0%} of 200,000 rows labeled, K=3 D=3"
        report(name, partial(measure_labeled_fit, runner.scale_rows(200_000), labeled_fraction))
