"""EM iterations for each emission family, for wide data and for data with missing cells."""

from functools import partial

import numpy as np

import latentia as lt
from benchmarks.peers.hmm import UPDATE_COUNT
from benchmarks.timing import format_number, measure_seconds
from benchmarks.workloads import compare_hmm, make_gaussian_hmm, make_hmm, mask_cells, prepare_operation


def prepare_hmmlearn_mixture(model, y):
    from hmmlearn.hmm import GMMHMM

    weights, components, column_count = model.emission.weights, model.emission.emission, y.shape[1]
    covariance_type, covariance_shape = ("full", (column_count, column_count)) if column_count > 1 else ("diag", (1,))

    def run_em():
        options = {"implementation": "scaling", "init_params": "", "n_iter": UPDATE_COUNT, "tol": -np.inf}
        peer = GMMHMM(*weights.shape, covariance_type=covariance_type, **options)
        peer._init = lambda *_: None  # It would run k-means although every parameter is given.
        peer.n_features = column_count
        peer._init_covar_priors()
        peer._fix_priors_shape()
        peer.startprob_, peer.transmat_ = model.initial.probs.copy(), model.transitions.matrix.copy()
        peer.weights_, peer.means_ = weights.copy(), components.means.reshape(*weights.shape, -1).copy()
        peer.covars_ = components.covariances.reshape(weights.shape + covariance_shape).copy()
        return peer.fit(y).monitor_.history[0]

    return run_em


def compare_mixture(runner, state_count, component_count, column_count, row_count):
    group = "EM iteration with mixture emissions, per row"
    name = f"K={state_count}, {component_count} components, D={column_count}, {row_count:,} rows"
    if runner.is_selected(group, name):
        components = make_gaussian_hmm(state_count * component_count, column_count).emission
        weights = np.full((state_count, component_count), 1 / component_count)
        model = make_hmm(state_count, lt.Mixture(component_count, components, weights))
        y = runner.simulate_rows(model, row_count)
        peers = {"hmmlearn": partial(prepare_hmmlearn_mixture, model, y)}
        runner.compare_peers(group, name, prepare_operation(model, y, "em"), peers, divisor=len(y) * UPDATE_COUNT)


def measure_nanoseconds_per_row(model, y):
    return measure_seconds(prepare_operation(model, y, "em")) * 1e9 / (len(y) * UPDATE_COUNT)


def measure_missing_cells(runner, model, row_count):
    y = runner.simulate_rows(model, row_count)
    complete, masked = (measure_nanoseconds_per_row(model, data) for data in (y, mask_cells(y, seed=0)))
    return f"{format_number(masked)} ns against {format_number(complete)} ns with none: {masked / complete:.2f}×"


def measure_emission(runner, emission):
    model = make_hmm(3, emission)
    return f"{format_number(measure_nanoseconds_per_row(model, runner.simulate_rows(model, 200_000)))} ns"


def run_suite(runner):
    compare_mixture(runner, 2, 2, 1, 100_000)
    compare_mixture(runner, 4, 3, 3, 30_000)

    rng, group = np.random.default_rng(0), "EM iteration on symbols and counts, per row"
    for state_count, symbol_count, row_count in ((2, 4, 500_000), (8, 32, 100_000)):
        model = make_hmm(state_count, lt.Categorical(rng.dirichlet(np.full(symbol_count, 2.0), state_count)))
        name = f"Categorical K={state_count}, {symbol_count} symbols, {row_count:,} rows"
        compare_hmm(runner, group, name, model, row_count, "em")
    compare_hmm(runner, group, "Poisson K=3, 500,000 rows", make_hmm(3, lt.Poisson([13, 20, 30])), 500_000, "em")

    for column_count, row_count in ((30, 10_000), (100, 3000)):
        for operation in ("em", "score"):
            name, model = f"K=4 D={column_count}, {row_count:,} rows, {operation}", make_gaussian_hmm(4, column_count)
            compare_hmm(runner, "Wide full covariances, per row", name, model, row_count, operation, ["hmmlearn"])

    for state_count, column_count, row_count in ((2, 1, 1_000_000), (4, 3, 500_000), (16, 8, 100_000), (4, 30, 50_000)):
        runner.report_measurement(
            "EM iteration with 5% of cells missing, per row",
            f"K={state_count} D={column_count}, {row_count:,} rows",
            partial(measure_missing_cells, runner, make_gaussian_hmm(state_count, column_count), row_count),
        )

    gamma, angles = lt.Gamma([1, 3, 9], [1, 2, 3]), lt.VonMises([3, 1, 0], [0.5, 1, 4])
    emissions = {
        "Gamma": gamma,
        "NegativeBinomial": lt.NegativeBinomial([2, 10, 40], [1, 3, 9]),
        "StudentT": lt.StudentT([0, 2, 4], [1, 2, 3], 5),
        "Zero-inflated gamma × von Mises": lt.Independent([lt.ZeroInflated(gamma, [0.3, 0.1, 0.01]), angles]),
    }
    group = "EM iteration of other families, K=3, per row"
    for name, emission in emissions.items():
        runner.report_measurement(group, name, partial(measure_emission, runner, emission))
