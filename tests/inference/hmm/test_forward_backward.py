import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from joblib import Parallel, cpu_count, delayed
from numpy.lib.array_utils import byte_bounds
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from support import (
    compute_gaussian_log_densities,
    create_random_hmm,
    enumerate_paths,
    load_precision_cases,
    run_plain_em,
    run_reference_recursions,
)

import latentia as lt
from latentia.backends.cpu.hmm import lanes
from latentia.core.threads import get_thread_count
from latentia.inference.hmm import tiles
from latentia.inference.hmm.engine_factory import create_engine
from latentia.jit.simd import MAX_WIDTH, WIDTH


def compute_path_log_prob(model, log_densities, states):
    transition_total = np.log(model.transitions.matrix[states[:-1], states[1:]]).sum()
    return (
        np.log(model.initial.probs[states[0]]) + transition_total + log_densities[np.arange(len(states)), states].sum()
    )


@pytest.mark.parametrize("case", load_precision_cases("hmm.json"))
def test_ill_conditioned_cases_match_high_precision(case, any_tiles):
    model = lt.HMM(
        len(case["matrix"]), lt.Gaussian(case["means"], case["covariances"]), case["matrix"], case["initial"]
    )
    data, rtol, atol = (
        lt.Data(case["y"], lengths=case.get("lengths")),
        case.get("log_rtol", 1e-8),
        case.get("prob_atol", 1e-6),
    )
    filtered, smoothed = model.filter(data), model.smooth(data)
    totals = model.log_likelihood(data), filtered.log_likelihood, smoothed.log_likelihood
    assert_allclose(totals, case["log_likelihood"], rtol=rtol)
    assert_allclose(model.decode(data).log_prob, case["viterbi_log_prob"], rtol=rtol)
    assert_allclose(filtered.probs[case["rows"]], case["filtered"], rtol=0, atol=atol)
    assert_allclose(smoothed.probs[case["rows"]], case["smoothed"], rtol=0, atol=atol)


@pytest.mark.parametrize("seed", range(20))
def test_all_operations_match_path_enumeration(seed, any_tiles):
    rng = np.random.default_rng(seed)
    k, n = rng.integers(1, 4), rng.integers(1, 8)
    model = create_random_hmm(rng, k, rng.integers(1, 4), zeros=seed % 2)
    y = model.sample(n, seed=seed).observations.copy()
    y[rng.random(y.shape) < 0.2] = np.nan
    densities, start = (
        compute_gaussian_log_densities(model.emission, y),
        (model.initial.probs, model.transitions.matrix),
    )

    def compute_last_state_probs(densities):
        paths, log_joint = enumerate_paths(*start, densities)
        return np.bincount(paths[:, -1], np.exp(log_joint - logsumexp(log_joint)), k)

    paths, log_joint = enumerate_paths(*start, densities)
    posterior, one_hot = np.exp(log_joint - logsumexp(log_joint)), np.eye(k)[paths]
    smoothed, filtered, decoded = model.smooth(y, pairs=True), model.filter(y), model.decode(y)
    assert_allclose(model.log_likelihood(y), logsumexp(log_joint), atol=1e-11)
    assert_allclose(
        [decoded.log_prob, compute_path_log_prob(model, densities, decoded.states)], log_joint.max(), atol=1e-11
    )
    assert_allclose(smoothed.probs, np.einsum("p,ptk->tk", posterior, one_hot), atol=1e-12)
    pairs = np.einsum("p,pti,ptj->tij", posterior, one_hot[:, :-1], one_hot[:, 1:])
    assert_allclose(smoothed.pair_probs[1:], pairs, atol=1e-12)
    assert_allclose(filtered.probs, [compute_last_state_probs(densities[: t + 1]) for t in range(n)], atol=1e-12)
    assert_allclose(
        filtered.predicted,
        [compute_last_state_probs(np.vstack([densities[:t], np.zeros(k)])) for t in range(n)],
        atol=1e-12,
    )


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
@pytest.mark.parametrize("seed", range(12))
def test_tiled_data_matches_reference_recursions(seed, any_tiles):
    rng = np.random.default_rng(seed)
    k = (2, 3, 9, 3, 2, 37)[seed % 6]
    model = create_random_hmm(rng, k, 2, zeros=seed % 2)
    if seed >= 6:  # Slow mixing: high self-transition probabilities and nearly equal emissions.
        emission = lt.Gaussian(rng.normal(size=(k, 2)) / 20, np.tile(np.eye(2), (k, 1, 1)))
        model = lt.HMM(k, emission, 0.999 * np.eye(k) + 0.001 * model.transitions.matrix, model.initial)
    sequences = [model.sample(n, seed=rng).observations for n in (1, 900, 1, 33, 400)]
    densities = [compute_gaussian_log_densities(model.emission, y) for y in sequences]
    expected = [run_reference_recursions(model.initial.probs, model.transitions.matrix, d) for d in densities]
    smoothed, decoded, filtered = model.smooth(sequences, pairs=True), model.decode(sequences), model.filter(sequences)
    for actual, name in (
        (filtered.probs, "filtered"),
        (smoothed.probs, "smoothed"),
        (smoothed.pair_probs, "pairs"),
    ):
        assert_allclose(actual, np.concatenate([reference[name] for reference in expected]), atol=1e-9)
    assert_allclose(
        [model.log_likelihood(sequences), filtered.log_densities.sum()],
        sum(reference["total"] for reference in expected),
        rtol=1e-12,
    )
    paths = np.split(decoded.states, np.cumsum([len(y) for y in sequences])[:-1])
    path_total = sum(compute_path_log_prob(model, *item) for item in zip(densities, paths, strict=True))
    assert_allclose([decoded.log_prob, path_total], sum(reference["best"] for reference in expected), rtol=1e-12)
    counts, updated = (
        sum(reference["pairs"].sum(axis=0) for reference in expected),
        run_plain_em(model, sequences, 1).model,
    )
    visited = counts.sum(axis=1) > 1e-6
    assert_allclose(
        updated.transitions.matrix[visited], counts[visited] / counts[visited].sum(axis=1)[:, None], atol=1e-9
    )
    assert_allclose(
        updated.initial.probs, np.mean([reference["smoothed"][0] for reference in expected], axis=0), atol=1e-9
    )


@pytest.mark.parametrize("max_linked_state_count", [0, 10])
@pytest.mark.parametrize("matrix", [np.eye(3), np.eye(3) + np.eye(3, k=1) / 300, np.eye(3) + 1e-4, np.eye(3) + 0.02])
def test_tile_groups_join_exactly_for_any_mixing_time(matrix, max_linked_state_count, monkeypatch):
    monkeypatch.setattr(
        tiles,
        "TILE_LIMITS",
        tiles.TileLimits(
            target_cell_count=1, min_row_count=100, halo=2, min_parallel_row_count=2, max_group_tile_count=4
        ),
    )
    monkeypatch.setattr(lanes, "MIN_LINKED_STEP_COUNT", 1)
    monkeypatch.setattr(lanes, "MAX_LINKED_STATE_COUNT", max_linked_state_count)
    matrix = matrix / matrix.sum(axis=1, keepdims=True)
    model = lt.HMM(3, lt.Gaussian([0, 0.1, 0.3], [1, 1, 1]), matrix, [0.5, 0.3, 0.2])
    y = model.sample(1500, seed=0).observations
    densities = compute_gaussian_log_densities(model.emission, y)
    expected = run_reference_recursions(model.initial.probs, matrix, densities)
    assert_allclose(model.smooth(y).probs, expected["smoothed"], atol=1e-10)
    assert_allclose(model.log_likelihood(y), expected["total"], rtol=1e-12)
    assert_allclose(compute_path_log_prob(model, densities, model.decode(y).states), expected["best"], rtol=1e-12)


@pytest.mark.parametrize(("k", "offsets"), [(13, [0, 1]), (33, [-2, 0]), (64, [0, 1, -63]), (70, [-1, 0, 1, 5])])
def test_banded_chains_match_reference_recursions(k, offsets, any_tiles):
    rng = np.random.default_rng(k)
    matrix = sum(np.eye(k, k=offset) for offset in offsets) * rng.random((k, k)) + 5 * np.eye(k)
    matrix /= matrix.sum(axis=1, keepdims=True)
    model = lt.HMM(k, lt.Gaussian(np.arange(k), np.ones(k)), matrix, rng.dirichlet(np.ones(k)))
    sequences = [model.sample(n, seed=rng).observations for n in (700, 1, 600)]
    sequences[0][300:320] = 3 * k
    densities = [compute_gaussian_log_densities(model.emission, y) for y in sequences]
    expected = [run_reference_recursions(model.initial.probs, matrix, item) for item in densities]
    assert_allclose(
        model.filter(sequences).probs, np.concatenate([reference["filtered"] for reference in expected]), atol=1e-9
    )
    assert_allclose(
        model.smooth(sequences).probs, np.concatenate([reference["smoothed"] for reference in expected]), atol=1e-9
    )
    assert_allclose(model.log_likelihood(sequences), sum(reference["total"] for reference in expected), rtol=1e-12)
    path = model.decode(sequences).states[:700]
    assert_allclose(compute_path_log_prob(model, densities[0], path), expected[0]["best"], rtol=1e-12)


@pytest.mark.parametrize("row_count", [4097, 100_003, 1_234_567])
def test_only_the_last_tile_is_padded_at_any_vector_width(row_count):
    *spans, _ = tiles.split_into_spans(row_count, 40, 2048, 256)
    assert spans
    assert all((span.stop - span.start) % MAX_WIDTH == 0 for span in spans)


def test_unpickled_parameters_keep_the_padding_after_their_matrices():
    model = lt.HMM(9, lt.Gaussian(np.arange(9), np.ones(9)), np.full((9, 9), 1 / 9), "stationary")
    engine = create_engine(model, model.prepare_data(np.arange(9.0)))
    expected = engine.compute_log_likelihood(model.hmm_parameters)
    unpickled = pickle.loads(pickle.dumps(model.hmm_parameters))
    assert engine.compute_log_likelihood(unpickled) == expected
    for matrix, _ in unpickled.create_operator(engine.tiles.get_tile(0).batch, False).oriented:
        assert byte_bounds(np.asarray(matrix.base))[1] >= byte_bounds(matrix)[1] + 8 * WIDTH


def test_likelihood_includes_a_forced_improbable_transition():
    model = lt.HMM(3, lt.Gaussian([0, 20, 40], [1, 1, 1]), [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]], [1, 0, 0])
    assert model.log_likelihood([0, 40, 40]) == pytest.approx(-204.1431, abs=1e-4)


def test_impossible_data_has_zero_likelihood_and_other_operations_name_the_row(any_tiles):
    model = lt.HMM(2, lt.Categorical([[1, 0], [0, 1]]), [[0.5, 0.5], [0, 1]], [1, 0])
    y = np.repeat([0, 1, 0, 1], [100, 150, 1, 99])
    assert model.log_likelihood(y) == -np.inf
    for operation in (model.filter, model.smooth, model.decode):
        with pytest.raises(lt.DataError, match="Row 250 is impossible"):
            operation(y)


@pytest.fixture(scope="module")
def long_case():
    model = create_random_hmm(np.random.default_rng(0), 9, 2)
    return model, model.sample(150_000, seed=0).observations


def test_results_are_bitwise_independent_of_thread_count(long_case):
    model, y = long_case

    def compute_results(threads):
        lt.set_threads(threads)
        return run_plain_em(model, y, 2).model, model.smooth(y).probs.tobytes(), model.decode(y).states.tobytes()

    assert compute_results(1) == compute_results(2)


def test_filter_is_bitwise_independent_of_later_rows(long_case):
    model, y = long_case
    other = np.concatenate([y[:70_001], y[70_001:][::-1] * 2])
    assert_array_equal(model.filter(y).probs[:70_001], model.filter(other).probs[:70_001])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_user_threads_and_forked_processes_give_equal_results(long_case):
    model, y = long_case
    expected = model.log_likelihood(y)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.log_likelihood, [y] * 8)) == [expected] * 8
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(model.log_likelihood, (y,)).get(60) == expected


def test_joblib_workers_give_equal_results_on_one_thread_each(long_case):
    model, y = long_case
    pool = Parallel(n_jobs=max(cpu_count(), 2))
    assert pool([delayed(model.log_likelihood)(y), delayed(get_thread_count)()]) == [model.log_likelihood(y), 1]
