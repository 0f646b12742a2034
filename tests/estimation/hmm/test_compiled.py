"""The compiled EM loop and the kernel for short sequences, against the general path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import latentia as lt
from latentia.backends.em_rules import DECLINED
from latentia.estimation.em import EMOptimizer, EMRun
from latentia.estimation.hmm.objective import HMMObjective
from latentia.inference.hmm.engine import TileEngine
from latentia.inference.hmm.engine_factory import create_engine

pytestmark = pytest.mark.filterwarnings("ignore::latentia.FitWarning")
FAMILIES = ["gaussian", "autoregressive", "poisson", "categorical"]


def draw_dirichlet(rng, shape):
    return lt.Dirichlet(1 + 3 * rng.random(shape)) if rng.random() < 0.4 else None


def draw_fixed(rng, name, shape):
    return {name: rng.random(shape) < 0.3} if rng.random() < 0.3 else None


def draw_emission(rng, family, state_count):
    column_count = rng.choice([1, 1, 2, 3])
    shape = state_count, column_count
    if family == "poisson":
        return lt.Poisson(rng.gamma(2, 4, shape) * (rng.random(shape) > 0.1), fixed=draw_fixed(rng, "rates", shape))
    if family == "categorical":
        shape = state_count, rng.choice([3, 12])
        probs = rng.dirichlet(np.ones(shape[1]), state_count)
        return lt.Categorical(probs, prior=draw_dirichlet(rng, shape), fixed=draw_fixed(rng, "probs", shape))
    structure, tied = str(rng.choice(["full", "full", "diagonal", "spherical"])), bool(rng.random() < 0.3)
    variances = 0.5 + rng.random((1 if tied else state_count, 1 if structure == "spherical" else column_count))
    covariances = np.broadcast_to(variances, shape)[:, :, None] * np.eye(column_count) + 0.2 * (structure == "full")
    prior = ["auto", "auto", None, lt.InverseWishart(2, 3)][rng.integers(4)]
    options = {"covariances": covariances, "structure": structure, "tied": tied, "prior": prior}
    if family == "gaussian":
        return lt.Gaussian(rng.normal(50, 2, shape), **options)
    order = int(rng.integers(1, 3))
    coefficients = rng.normal(0, 0.15, (*shape, order * column_count))
    return lt.Autoregressive(order, coefficients=coefficients, offsets=rng.normal(5, 2, shape), **options)


def draw_problem(family, seed):
    """Return a model, and sequences from it that may be rounded and may have missing rows."""
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    state_count = int(rng.integers(1, 5))
    matrix = np.eye(state_count) + rng.random((state_count, state_count))
    if rng.random() < 0.25:
        matrix *= ~np.eye(state_count, k=-1, dtype=bool)
    transitions = lt.Markov(
        matrix / matrix.sum(axis=1, keepdims=True),
        prior=draw_dirichlet(rng, matrix.shape),
        fixed=draw_fixed(rng, "matrix", matrix.shape),
    )
    initial = lt.Initial(
        rng.dirichlet(np.full(state_count, 3)),
        prior=draw_dirichlet(rng, state_count),
        fixed=draw_fixed(rng, "probs", state_count),
    )
    model = lt.HMM(state_count, draw_emission(rng, family, state_count), transitions, initial)
    lengths = [[300], [900], rng.integers(1, 60, 25)][rng.integers(3)]
    sequences = [model.sample(int(length), seed=rng).observations.astype(float) for length in lengths]
    if rng.random() < 0.4:
        sequences = [y.round() for y in sequences]
    if rng.random() < 0.4:
        cell_count = sequences[0].shape[1] if rng.random() < 0.3 else 1
        sequences = [np.where(rng.random((len(y), cell_count)) < 0.05, np.nan, y) for y in sequences]
    return model, sequences


def fit_on_general_path(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HMMObjective, "create_compiled_loop", lambda *_: None)
        return lt.fit(*arguments, **options)


def assert_fits_agree(actual, expected):
    assert_allclose(actual.history, expected.history, rtol=1e-9)
    assert (actual.e_steps, actual.converged) == (expected.e_steps, expected.converged)
    for name, value in expected.model.get_parameters().items():
        assert_allclose(actual.model.get_parameters()[name], value, rtol=1e-5, atol=1e-7, err_msg=name)
    assert_allclose(actual.occupancy.row_counts, expected.occupancy.row_counts, rtol=1e-5, atol=1e-7)


@pytest.fixture
def loop_outcomes(monkeypatch):
    """The result of each attempt to run the compiled loop."""
    outcomes, run_loop = [], EMOptimizer._run_compiled_loop
    monkeypatch.setattr(
        EMOptimizer, "_run_compiled_loop", lambda *arguments: outcomes.append(run_loop(*arguments)) or outcomes[-1]
    )
    return outcomes


@pytest.mark.parametrize("family", FAMILIES)
def test_loop_makes_the_updates_of_the_general_path(family, loop_outcomes):
    compiled_count = 0
    for seed in range(40):
        model, sequences = draw_problem(family, seed)
        options = {"accelerate": seed % 4 > 0, "max_iter": 9, "tol": 1e-6}
        loop_outcomes.clear()
        actual = lt.fit(model, sequences, **options)
        compiled_count += not {None, DECLINED} & set(loop_outcomes)
        assert_fits_agree(actual, fit_on_general_path(model, sequences, **options))
    assert compiled_count >= 30


@pytest.mark.parametrize("family", FAMILIES)
def test_short_sequence_has_the_results_of_tiles(family, monkeypatch):
    fallbacks, compute_log_likelihood = [], TileEngine.compute_log_likelihood
    monkeypatch.setattr(
        TileEngine, "compute_log_likelihood", lambda *each: fallbacks.append(1) or compute_log_likelihood(*each)
    )
    for seed in range(30):
        model, (y, *_) = draw_problem(family, seed)
        engine, parameters = create_engine(model, model.prepare_data(y)), model.hmm_parameters
        log_likelihood, (probs,) = engine.smooth(parameters)
        log_prob, (states,) = engine.decode(parameters)
        assert model.log_likelihood(y) == pytest.approx(log_likelihood, rel=1e-13)
        assert_allclose(model.smooth(y).probs, probs, atol=1e-12)
        assert_array_equal(model.decode(y).states, states)
        assert model.decode(y).log_prob == pytest.approx(log_prob, rel=1e-13)
    assert len(fallbacks) <= 12


def test_switching_regression_agrees_with_the_general_path(loop_outcomes):
    rng = np.random.default_rng(0)
    table = {"u": rng.normal(100, 3, 400), "v": rng.normal(size=400)}
    table["y"] = np.repeat([1, -1], 200) * table["v"] + 0.1 * table["u"] + rng.normal(size=400)
    emission = lt.Gaussian([9, 11], [1, 2], inputs=["u", "v"], input_coefficients=[[[0, 0.5]], [[0, -0.5]]])
    model = lt.HMM(2, emission, [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
    actual = lt.fit(model, table, max_iter=9)
    assert not {None, DECLINED} & set(loop_outcomes)
    assert_fits_agree(actual, fit_on_general_path(model, table, max_iter=9))


def test_declined_cycles_run_on_the_general_path(loop_outcomes):
    """The second state has one value in its first column, so its full covariance reaches the floor of rounded data."""
    y = np.random.default_rng(0).normal(0, 3, (300, 2)).round()
    y[200:, 0] = 20
    model = lt.HMM(2, lt.Gaussian([[0, 0], [15, 0]], [9 * np.eye(2)] * 2), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
    actual = lt.fit(model, y)
    assert DECLINED in loop_outcomes
    assert_fits_agree(actual, fit_on_general_path(model, y))


@pytest.mark.parametrize(
    ("emission", "matrix"),
    [
        (lt.Poisson([2, 20]), [[1 - 1e-19, 1e-19], [0.5, 0.5]]),
        (lt.Poisson([1e-19, 3]), [[0.5, 0.5], [0.5, 0.5]]),
        (lt.Categorical([[1 - 2e-19, 1e-19, 1e-19], [0.2, 0.4, 0.4]]), [[0.5, 0.5], [0.5, 0.5]]),
    ],
)
def test_loop_does_not_converge_while_a_parameter_grows_from_zero(emission, matrix):
    y = np.random.default_rng(0).choice(3, 400, p=[0.5, 0.3, 0.2])
    model = lt.HMM(2, emission, matrix, [0.5, 0.5])
    assert_fits_agree(lt.fit(model, y, accelerate=False), fit_on_general_path(model, y, accelerate=False))


def test_regular_result_has_no_diagnostics():
    outcomes = set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        y, structure = rng.standard_t(2, (25, 1 + seed % 2)), ["full", "diagonal", "spherical"][seed % 3]
        model = lt.HMM(4, lt.Gaussian(structure=structure))
        objective = HMMObjective(model, model.prepare_data(y.round(1) if seed % 5 else y))
        optimizer = EMOptimizer(objective, EMRun(next(objective.generate_starts(rng))), lambda _: None)
        e_step = optimizer.maximize_objective(8, 1e-6).e_step
        diagnostics = objective.list_diagnostics(e_step.model, e_step.statistics)
        outcomes.add((e_step.is_regular, bool(diagnostics)))
    assert outcomes - {(False, False)} == {(True, False), (False, True)}


def test_subclass_takes_the_general_path(loop_outcomes):
    class HalvedPoisson(lt.Poisson):
        def compute_log_densities(self, batch, out):
            super().compute_log_densities(batch, out)
            out -= np.log(2) * self.get_scored_mask(batch)

    y, models = np.arange(10), [lt.HMM(1, family([3]), [[1]], [1]) for family in (lt.Poisson, HalvedPoisson)]
    assert models[1].log_likelihood(y) == pytest.approx(models[0].log_likelihood(y) - 10 * np.log(2))
    lt.fit(models[1], y)
    assert loop_outcomes == [None]


def test_undeclared_argument_takes_the_general_path():
    assert lt.Gaussian([0, 1], tied=True).is_compilable
    assert not lt.Gaussian([0, 1], fixed="means").is_compilable


@pytest.mark.parametrize("row_count", [4000, 40_000])
def test_default_fit_is_identical_on_any_thread_count(row_count):
    model = lt.HMM(3, lt.Gaussian([0, 2, 5], [1, 1, 2]), 0.85 * np.eye(3) + 0.05, [1, 0, 0])
    y = model.sample(row_count, seed=0).observations
    expected = lt.fit(lt.HMM(3, lt.Gaussian()), y)
    lt.set_threads(1)
    actual = lt.fit(lt.HMM(3, lt.Gaussian()), y)
    assert actual.model == expected.model
    assert_array_equal(actual.history, expected.history)


@pytest.mark.parametrize("create_seed", [int, np.random.default_rng])
def test_selection_is_identical_on_any_thread_count(create_seed):
    y = lt.HMM(2, lt.Gaussian([0, 3], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [1, 0]).sample(3000, seed=0).observations
    candidates = [lt.HMM(state_count, lt.Gaussian()) for state_count in (2, 1, 3)]
    expected = lt.select(candidates, y, starts=4, seed=create_seed(1))
    lt.set_threads(1)
    actual = lt.select(candidates, y, starts=4, seed=create_seed(1))
    assert actual.labels[0] == "2 states"
    assert (actual.labels, actual.scores) == (expected.labels, expected.scores)


@pytest.mark.parametrize("row_count", [70, 1500])
@pytest.mark.parametrize("state_count", [1, 2, 5, 12, 33])
def test_transition_counts_are_the_sums_of_pair_probabilities(state_count, row_count):
    rng = np.random.default_rng(state_count)
    probs = rng.dirichlet(np.ones(state_count), state_count + 1)
    model = lt.HMM(state_count, lt.Poisson(1 + np.arange(state_count)), probs[1:], probs[0])
    dataset = model.prepare_data(lt.Data(rng.poisson(3, row_count), lengths=[row_count - 20, 20]))
    _, (_, counts, _) = create_engine(model, dataset).run_e_step(model.hmm_parameters)
    assert_allclose(counts, model.smooth(dataset, pairs=True).pair_probs.sum(axis=0), rtol=1e-11)
