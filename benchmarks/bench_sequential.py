"""Semi-Markov chains, sparse matrices and n-best decoding."""

import logging
from functools import partial

import numpy as np
from scipy import sparse, stats

import latentia as lt
from benchmarks.workloads import make_gaussian_hmm, run_plain_em

UPDATE_COUNT = 2


def prepare_hmmlearn(initial, matrix, means, y):
    from hmmlearn import hmm

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)

    def run_em():
        options = {"implementation": "scaling", "init_params": "", "n_iter": UPDATE_COUNT, "tol": -np.inf}
        peer = hmm.GaussianHMM(len(initial), "diag", **options)
        peer.startprob_, peer.transmat_ = initial.copy(), matrix.copy()
        peer.means_, peer.covars_ = means[:, None].copy(), np.ones((len(means), 1))
        return peer.fit(y).monitor_.history[0]

    return run_em


def expand_states(rates, jumps, age_count):
    """Return the Markov chain on (state, age) that equals the semi-Markov chain up to `age_count` rows."""
    ages, state_count = np.arange(age_count), len(rates)
    hazards = np.exp(stats.poisson.logpmf(ages, rates[:, None]) - stats.poisson.logsf(ages - 1, rates[:, None]))
    hazards[:, -1] = 1
    matrix = np.diag(1 - hazards.ravel()[:-1].clip(0, 1), 1)
    matrix[:, ::age_count] += (hazards[:, :, None] * jumps[:, None]).reshape(-1, state_count)
    return np.kron(np.full(state_count, 1 / state_count), ages == 0), matrix


def compare_em(runner, group, name, model, y, prepare_peer):
    def run_em():
        return run_plain_em(model, y, UPDATE_COUNT).history[0]

    runner.compare_peers(group, name, run_em, {"hmmlearn": prepare_peer}, divisor=len(y) * UPDATE_COUNT, rtol=1e-6)


def compare_semi_markov(runner, rates, age_count, row_count):
    group = "Semi-Markov EM iteration per row, against one hmmlearn state per age"
    name = f"K={len(rates)}, Poisson rates up to {max(rates)}, {age_count} ages, {row_count:,} rows"
    if not runner.is_selected(group, name):
        return
    state_count, means = len(rates), 2.0 * np.arange(len(rates))
    jumps, emission = (1 - np.eye(state_count)) / (state_count - 1), lt.Gaussian(means, [1] * state_count, prior=None)
    model = lt.HMM(state_count, emission, lt.SemiMarkov(lt.Poisson(rates), jumps), [1 / state_count] * state_count)
    y, chain = runner.simulate_rows(model, row_count), expand_states(np.array(rates), jumps, age_count)
    compare_em(runner, group, name, model, y, partial(prepare_hmmlearn, *chain, means.repeat(age_count), y))


def make_sparse_model(state_count):
    """Return a model with three transitions per state, to states that no band contains."""
    rng, states = np.random.default_rng(0), np.arange(state_count)
    destinations = np.concatenate([states, rng.permutation(states), np.roll(states, 1)])
    matrix = sparse.coo_array((np.repeat([0.8, 0.1, 0.1], state_count), (np.tile(states, 3), destinations)))
    emission = lt.Gaussian(rng.normal(size=state_count), np.ones(state_count), prior=None)
    return lt.HMM(state_count, emission, matrix, np.full(state_count, 1 / state_count))


def run_suite(runner):
    for arguments in (([2.5, 2.7, 5.5], 24, 1_000), ([2.5, 2.7, 5.5], 24, 10_000), ([50, 150], 230, 800)):
        compare_semi_markov(runner, *arguments)

    model = make_sparse_model(300)
    y = model.sample(1_000, seed=1).observations
    peer = partial(
        prepare_hmmlearn, model.initial.probs, model.transitions.matrix.toarray(), model.emission.means[:, 0], y
    )
    compare_em(runner, "Sparse EM iteration, per row", "K=300, 3 transitions per state, 1,000 rows", model, y, peer)

    for state_count in (1_000, 100_000):
        model, rows = make_sparse_model(state_count), y[:64]
        call, divisor = partial(model.log_likelihood, rows), len(rows) * model.transitions.matrix.nnz
        runner.report_time("Sparse log-likelihood, per row and transition", f"K={state_count:,}", call, "ns", divisor)

    model = make_gaussian_hmm(4, 1)
    y = runner.simulate_rows(model, 10_000)
    runner.report_time("The n best paths", "K=4, 10,000 rows, n=100", partial(model.decode_n_best, y, 100), "ms")
