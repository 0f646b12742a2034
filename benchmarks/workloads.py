"""Models and operations that several benchmarks share. They use only latentia's public API."""

import math
from functools import partial

import numpy as np

import latentia as lt
from benchmarks.peers import hmm
from benchmarks.peers.hmm import UPDATE_COUNT
from benchmarks.peers.nonlinear import VOLATILITY_MEAN, VOLATILITY_NOISE, VOLATILITY_PERSISTENCE, make_lorenz_step

HMM_PEERS = {"hmmlearn": hmm.prepare_hmmlearn, "dynamax": hmm.prepare_dynamax, "pylibhmm": hmm.prepare_pylibhmm}


def make_gaussian_hmm(state_count, column_count, order=0, separation=2.0, matrix=None, seed=0):
    """Return a sticky HMM with overlapping states: means about `separation` apart per column, variances about 1."""
    rng = np.random.default_rng(seed)
    identity, matrix_shape = np.eye(column_count), (state_count, column_count, column_count)
    factors = rng.normal(size=matrix_shape) / (2 * column_count**0.5)
    covariances = factors @ factors.mT + 0.75 * identity
    means = separation * rng.normal(size=(state_count, column_count))
    if column_count == 1:
        means = separation * np.arange(state_count)
    if order:
        coefficients = 0.5 * identity + 0.1 * rng.normal(size=matrix_shape)
        emission = lt.Autoregressive(order, coefficients=coefficients, offsets=means, covariances=covariances)
    else:
        emission = lt.Gaussian(means, covariances)
    if matrix is None:
        matrix = 0.9 * np.eye(state_count) + 0.1 * rng.dirichlet(np.ones(state_count), state_count)
    return lt.HMM(state_count, emission, matrix, np.full(state_count, 1 / state_count))


def make_hmm(state_count, emission):
    """Return a sticky HMM with the given emission."""
    template = make_gaussian_hmm(state_count, 1)
    return lt.HMM(state_count, emission, template.transitions, template.initial)


def make_banded_hmm(state_count, bidirectional):
    """Return an HMM whose state stays or increases by one and, if `bidirectional`, may also decrease by one."""
    identity = np.eye(state_count)
    matrix = 0.98 * identity + 0.02 * np.eye(state_count, k=1) + 0.02 * bidirectional * np.eye(state_count, k=-1)
    model = make_gaussian_hmm(state_count, 1, matrix=matrix / matrix.sum(axis=1, keepdims=True))
    return lt.HMM(state_count, model.emission, model.transitions, model.initial if bidirectional else identity[0])


def make_logistic(inputs, offsets):
    return lt.Logistic(list(inputs), offsets=offsets, coefficients=np.zeros((*offsets.shape, len(inputs))))


def make_seasonal(offsets):
    return lt.Seasonal("year", 2, offsets=offsets, coefficients=np.zeros((*offsets.shape, 4)))


def make_dense_linear_model(state_count, column_count, seed=0):
    """Return a stable linear Gaussian model with no zeros in its dynamics, observation or noise matrices."""
    rng, identity = np.random.default_rng(seed), np.eye(state_count)
    dynamics, dynamics_factor = rng.normal(size=(2, state_count, state_count))
    observation_factor = rng.normal(size=(column_count, column_count))
    return lt.LinearGaussian(
        dynamics=dynamics * (0.95 / abs(np.linalg.eigvals(dynamics)).max()),
        observation=rng.normal(size=(column_count, state_count)),
        dynamics_cov=dynamics_factor @ dynamics_factor.T / state_count + 0.1 * identity,
        observation_cov=observation_factor @ observation_factor.T / column_count + np.eye(column_count),
        initial_mean=np.zeros(state_count),
        initial_cov=identity,
    )


def simulate_structural(row_count, **options):
    """Return a series from `lt.structural(**options)`, with 5% of its values missing."""
    variances = dict(zip(lt.structural(**options).params, (1.0, 0.1, 0.001, 0.05), strict=False))
    return mask_cells(lt.structural(**options, params=variances).sample(row_count, seed=1).observations)[:, 0]


def make_lorenz_model():
    return lt.NonlinearGaussian(make_lorenz_step(np), lambda x: x[:1], 0.01 * np.eye(3), 1.0, [1, 1, 25], np.eye(3))


def make_volatility_model():
    mean, persistence, noise = VOLATILITY_MEAN, VOLATILITY_PERSISTENCE, VOLATILITY_NOISE
    return lt.StateSpace(
        initial=lambda rng: rng.normal(mean, noise / math.sqrt(1 - persistence**2)),
        dynamics=lambda x, rng: mean + persistence * (x - mean) + noise * rng.standard_normal(),
        log_density=lambda y, x: -0.5 * (math.log(2 * math.pi) + x[0] + y[0] ** 2 * math.exp(-x[0])),
        observation=lambda x, rng: math.exp(x[0] / 2) * rng.standard_normal(),
    )


def mask_cells(y, fraction=0.05, seed=2):
    """Return a copy of `y` with a random fraction of its cells set to NaN."""
    return np.where(np.random.default_rng(seed).random(y.shape) < fraction, np.nan, y)


def run_plain_em(model, data, update_count=UPDATE_COUNT):
    return lt.fit(model, data, accelerate=False, tol=0, max_iter=update_count)


def prepare_operation(model, y, operation):
    """Return latentia's call for an operation of `benchmarks.peers.hmm`.

    The result of "em" includes the log density of the default prior, which is a few millionths of a nat.
    """
    return {
        "em": lambda: run_plain_em(model, y).history[0],
        "score": lambda: model.log_likelihood(y),
        "decode": lambda: model.decode(y).states,
        "smooth": lambda: model.smooth(y).probs,
    }[operation]


def prepare_stream_updates(model, rows):
    """Return a call that passes `rows` to a stream one at a time."""
    stream = model.stream()
    stream.update(rows[0])

    def update_stream():
        for row in rows:
            stream.update(row)

    return update_stream


def export_parameters(model):
    """Convert an HMM to the plain arrays that the peers take."""
    emission = {
        name.removeprefix("emission."): np.array(value)
        for name, value in model.get_parameters().items()
        if name.startswith("emission.")
    }
    family, column_count = type(model.emission).__name__, model.sample(2, seed=0).observations.shape[1]
    return hmm.HMMParameters(family, column_count, model.initial.probs, model.transitions.matrix, emission)


def select_hmm_peers(model, y, operation, names=HMM_PEERS):
    """Return the `peers` argument of `Runner.compare_peers` for an HMM operation."""
    return {name: partial(HMM_PEERS[name], export_parameters(model), y, operation) for name in names}


def compare_hmm(runner, group, name, model, row_count, operation, peers=HMM_PEERS, sequence_length=None, **options):
    """Time an operation on simulated rows against the named peers, per row and EM update by default."""
    if not runner.is_selected(group, name):
        return
    y = runner.simulate_rows(model, row_count)
    # pylibhmm adds jitter to each covariance, which changes the eighth digit.
    options = {"rtol": 1e-7, "divisor": len(y) * (UPDATE_COUNT if operation == "em" else 1)} | options
    if sequence_length:
        y = [y[start : start + sequence_length] for start in range(0, len(y) - sequence_length + 1, sequence_length)]
    call = prepare_operation(model, y, operation)
    runner.compare_peers(group, name, call, select_hmm_peers(model, y, operation, peers), **options)
