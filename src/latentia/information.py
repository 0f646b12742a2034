"""Entropy, cross-entropy, Kullback-Leibler divergence and log loss, all in nats."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Self, TypeGuard, cast, overload, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from latentia.core.arrays import Bools, Floats, Seed
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.core.validation import create_generator, to_finite_array
from latentia.emissions.categorical import Categorical
from latentia.emissions.gaussian import Gaussian
from latentia.emissions.poisson import Poisson
from latentia.inference.continuous_results import Sample
from latentia.inference.hmm.results import Sample as HMMSample
from latentia.inference.scored_rows import compute_proper_row_mask
from latentia.io.data import Data
from latentia.models.base import Model
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.state_space import StateSpace
from latentia.models.hmm import HMM
from latentia.parameters.constraints import SIMPLEX
from latentia.parameters.group import ParameterGroup
from latentia.transitions.base import Transitions
from latentia.transitions.stationary import compute_stationary_distribution

type ExactDistribution = ArrayLike | Gaussian | Categorical | Poisson | Transitions
type SequenceModel = HMM | GaussianModel | StateSpace

_SEQUENCE_COUNT = 32
_DEFAULT_ROW_COUNT = 4096
_POISSON_SERIES_MIN_RATE = 1000  # From this rate, the asymptotic series is as accurate as the sum.
_POISSON_SUM_LENGTH = 1400  # Over 12 standard deviations above that rate.


class Estimate(float):
    """A Monte Carlo estimate: a float with a `standard_error` attribute.

    Parameters
    ----------
    value : float
        The estimate.
    standard_error : float, default 0
        Its Monte Carlo standard error.
    """

    standard_error: float

    def __new__(cls, value: float, standard_error: float = 0.0) -> Self:
        estimate = super().__new__(cls, value)
        estimate.standard_error = standard_error
        return estimate

    @override
    def __repr__(self) -> str:
        return f"{float(self):.6g} ± {self.standard_error:.2g}"


@overload
def entropy(p: Model, *, rows: object = ..., seed: Seed = ...) -> Estimate: ...
@overload
def entropy(p: ExactDistribution, *, rows: object = ..., seed: Seed = ...) -> float | Floats: ...
def entropy(p: Model | ExactDistribution, *, rows: object = _DEFAULT_ROW_COUNT, seed: Seed = 0) -> float | Floats:
    """Compute the entropy −E_p[log p], in nats.

    Parameters
    ----------
    p : array_like, Gaussian, Categorical, Poisson, Markov or model
        The distribution. An array holds probabilities along its last axis.
    rows : int or table, default 4096
        For a model, the length of each of the 32 simulated sequences, or a table of their times and inputs.
    seed : int or numpy.random.Generator, default 0
        For a model, the seed of the simulation.

    Returns
    -------
    float or ndarray
        The exact entropy of each distribution in an array or each state of an emission, or the entropy rate of a
        `Markov`. For a model, a Monte Carlo estimate per scored row, with a `standard_error` attribute.

    Examples
    --------
    >>> print(f"{lt.entropy([0.5, 0.5]):.4f}")
    0.6931
    """
    return _estimate_expectation([p], [-1], rows, seed) if isinstance(p, Model) else _compute_exact(p, p)[0]


@overload
def cross_entropy(p: Model, q: Model, *, rows: object = ..., seed: Seed = ...) -> Estimate: ...
@overload
def cross_entropy(
    p: ExactDistribution, q: ExactDistribution, *, rows: object = ..., seed: Seed = ...
) -> float | Floats: ...
def cross_entropy(
    p: Model | ExactDistribution, q: Model | ExactDistribution, *, rows: object = _DEFAULT_ROW_COUNT, seed: Seed = 0
) -> float | Floats:
    """Compute the cross-entropy −E_p[log q], the expected log loss of `q` on data from `p`, in nats.

    Parameters
    ----------
    p, q : array_like, Gaussian, Categorical, Poisson, Markov or model
        The true distribution and its approximation, both of the same kind.
    rows : int or table, default 4096
        For models, the length of each of the 32 simulated sequences, or a table of their times and inputs.
    seed : int or numpy.random.Generator, default 0
        For models, the seed of the simulation.

    Returns
    -------
    float or ndarray
        Exact values or a Monte Carlo estimate, as from `entropy`.

    Examples
    --------
    >>> print(f"{lt.cross_entropy([0.5, 0.5], [0.9, 0.1]):.4f}")
    1.2040
    """
    return _estimate_expectation([p, q], [0, -1], rows, seed) if isinstance(p, Model) else np.add(*_compute_exact(p, q))


@overload
def kl_divergence(p: Model, q: Model, *, rows: object = ..., seed: Seed = ...) -> Estimate: ...
@overload
def kl_divergence(
    p: ExactDistribution, q: ExactDistribution, *, rows: object = ..., seed: Seed = ...
) -> float | Floats: ...
def kl_divergence(
    p: Model | ExactDistribution, q: Model | ExactDistribution, *, rows: object = _DEFAULT_ROW_COUNT, seed: Seed = 0
) -> float | Floats:
    """Compute the Kullback-Leibler divergence E_p[log p − log q], in nats.

    Parameters
    ----------
    p, q : array_like, Gaussian, Categorical, Poisson, Markov or model
        The true distribution and its approximation, both of the same kind.
    rows : int or table, default 4096
        For models, the length of each of the 32 simulated sequences, or a table of their times and inputs.
    seed : int or numpy.random.Generator, default 0
        For models, the seed of the simulation.

    Returns
    -------
    float or ndarray
        Exact values or a Monte Carlo estimate, as from `entropy`. Infinite if `p` has mass outside the support of `q`.

    Examples
    --------
    >>> lt.kl_divergence(lt.Poisson([2, 20]), lt.Poisson([3, 20])).round(4)
    array([0.1891, 0.    ])
    """
    return _estimate_expectation([p, q], [1, -1], rows, seed) if isinstance(p, Model) else _compute_exact(p, q)[1]


def log_loss(model: Model, data: object) -> float:
    """Compute the negative log-likelihood per scored row, in nats.

    On data that the model was not fitted to, this estimates the cross-entropy. A row is not scored if it is entirely
    missing, lacks its autoregressive context, or has an infinite predictive variance because of a diffuse start.

    Parameters
    ----------
    model : model
        A model with all of its parameters set, such as `fit.model`.
    data : array_like, table or Data
        Anything that `model.log_likelihood` accepts.

    Returns
    -------
    float
        The mean of −log p(row | earlier rows) over the scored rows.

    Examples
    --------
    >>> coin = lt.MixtureModel(1, lt.Bernoulli([0.5]), [1])
    >>> round(lt.log_loss(coin, [0, 1, 1]), 4)
    0.6931
    """
    model = _validate_model("model", model)
    if isinstance(model, HMM):
        dataset = model.prepare_data(data)
        scored_count, log_likelihood = model.count_scored_rows(dataset), model.log_likelihood(dataset)
    elif _has_diffuse_start(model):
        log_densities, scored_mask = _score_proper_rows(model, data)
        scored_count, log_likelihood = int(np.count_nonzero(scored_mask)), log_densities[scored_mask].sum()
    else:
        dataset = model.prepare_data(data)
        scored_count = sum(
            int(np.count_nonzero(~np.isnan(window.to_floats()).all(axis=1))) for window in dataset.iterate_windows()
        )
        log_likelihood = model.log_likelihood(dataset)
    if not scored_count:
        raise DataError("data has no row that the model can score, so its log loss is undefined. Pass more rows.")
    return -float(log_likelihood / scored_count)


def _validate_model(name: str, model: object) -> SequenceModel:
    if not isinstance(model, Model):
        raise ModelError(t"{name:parameter} must be a model, such as fit.model; got a {type(model).__name__}.")
    return cast(SequenceModel, model)


def _has_diffuse_start(model: SequenceModel) -> TypeGuard[LinearGaussian]:
    if not isinstance(model, LinearGaussian):
        return False
    model.require_values()
    return bool(model.get_initial_state().diffuse_mask.any())


def _score_proper_rows(model: LinearGaussian, data: object) -> tuple[Floats, Bools]:
    """Return each row's log density, and a mask of the observed rows whose predictive distribution is proper."""
    dataset = model.prepare_data(data)
    prediction = model.predictive(dataset)
    return np.asarray(prediction.log_densities), compute_proper_row_mask(dataset, prediction.covariances)


def _compute_exact(p: object, q: object) -> tuple[Floats, Floats]:
    """Return the entropy of `p` and the divergence of `q` from `p`, in closed form."""
    if not isinstance(p, ParameterGroup) and not isinstance(q, ParameterGroup | Model):
        return _compute_discrete(
            *(
                SIMPLEX.validate_value(name, np.atleast_1d(to_finite_array(name, value)))
                for name, value in (("p", p), ("q", q))
            )
        )
    if not (isinstance(p, ParameterGroup) and isinstance(q, ParameterGroup) and type(p) is type(q)):
        raise ModelError(f"p and q must be of the same kind; got {type(p).__name__} and {type(q).__name__}.")
    if unset_names := p.list_unset_parameters() or q.list_unset_parameters():
        raise ModelError(
            t"{type(p).__name__} has no {' or '.join(unset_names)}. Set them, or use {Option('model', code='lt.fit')}."
        )
    match p, q:
        case Transitions(is_time_varying=False), Transitions(is_time_varying=False):
            p_matrix, q_matrix = p.get_matrix(), q.get_matrix()
            weights = compute_stationary_distribution(_broadcast_states(p_matrix, q_matrix)[0])
            is_recurrent = weights > 0
            entropies, divergences = _compute_discrete(p_matrix[is_recurrent], q_matrix[is_recurrent])
            return weights[is_recurrent] @ entropies, weights[is_recurrent] @ divergences
        case Categorical(order=0), Categorical(order=0):
            # A symbol that q lacks maps to an appended column of zeros.
            indices = {symbol: index for index, symbol in enumerate(q.symbols)}
            padded_probs = np.pad(q.probs, ((0, 0), (0, 1)))
            return _compute_discrete(p.probs, padded_probs[:, [indices.get(symbol, -1) for symbol in p.symbols]])
        case Poisson(), Poisson():
            return _compute_poisson(*_broadcast_states(p.rates, q.rates))
        case Gaussian(), Gaussian() if not (p.input_names or q.input_names):
            return _compute_gaussian(np.subtract(*_broadcast_states(p.means, q.means)), p.covariances, q.covariances)
    raise ModelError(f"No closed form is available for this {type(p).__name__}. Pass complete models for an estimate.")


def _broadcast_states(p: Floats, q: Floats) -> tuple[Floats, ...]:
    """Broadcast two arrays that have equal shapes, or of which one has a single state."""
    if p.shape[-1] != q.shape[-1] or (p.shape != q.shape and p.shape[-1] not in (p.size, q.size)):
        raise ModelError(f"p and q must have equal shapes, or one must have a single row; got {p.shape} and {q.shape}.")
    return np.broadcast_arrays(p, q)


def _compute_discrete(p_probs: Floats, q_probs: Floats) -> tuple[Floats, Floats]:
    p_probs, q_probs = _broadcast_states(p_probs, q_probs)
    return special.entr(p_probs).sum(axis=-1), np.maximum(special.rel_entr(p_probs, q_probs).sum(axis=-1), 0)


def _compute_gaussian(mean_differences: Floats, p_covariances: Floats, q_covariances: Floats) -> tuple[Floats, Floats]:
    column_count = mean_differences.shape[1]
    p_factors, q_factors = factors = np.linalg.cholesky(np.broadcast_arrays(p_covariances, q_covariances))
    p_log_scales, q_log_scales = np.log(factors.diagonal(axis1=-2, axis2=-1))
    traces = (np.linalg.solve(q_factors, p_factors) ** 2).sum(axis=(1, 2))
    squared_distances = (np.linalg.solve(q_factors, mean_differences[:, :, None]) ** 2).sum(axis=(1, 2))
    entropies = column_count * math.log(2 * math.pi * math.e) / 2 + p_log_scales.sum(axis=1)
    divergences = (traces + squared_distances - column_count) / 2 + (q_log_scales - p_log_scales).sum(axis=1)
    return entropies, np.maximum(divergences, 0)


def _compute_poisson(p_rates: Floats, q_rates: Floats) -> tuple[Floats, Floats]:
    """The entropy is a sum over counts for small rates, and an asymptotic series for large ones."""
    counts, small_rates = np.arange(_POISSON_SUM_LENGTH), np.minimum(p_rates, _POISSON_SERIES_MIN_RATE)[..., None]
    probs = np.exp(special.xlogy(counts, small_rates) - small_rates - special.gammaln(counts + 1))
    large_rates = np.maximum(p_rates, _POISSON_SERIES_MIN_RATE)
    series = np.log(2 * math.pi * math.e * large_rates) / 2 - np.polyval([19 / 360, 1 / 24, 1 / 12, 0], 1 / large_rates)
    entropies = np.where(p_rates < _POISSON_SERIES_MIN_RATE, special.entr(probs).sum(axis=-1), series)
    return entropies.sum(axis=1), np.maximum(special.kl_div(p_rates, q_rates), 0).sum(axis=1)


def _estimate_expectation(arguments: Sequence[object], signs: Sequence[int], rows: object, seed: Seed) -> Estimate:
    """Estimate the mean of Σ sign · log density under the first model, over the rows that every model scores."""
    models = [_validate_model(name, argument) for name, argument in zip("pq", arguments, strict=False)]
    p, q = models[0], models[-1]
    if _is_discrete(p) and _is_discrete(q) is False:
        raise ModelError(
            "p has discrete observations and q has continuous ones, so their densities are not comparable. "
            "Use lt.select to compare the models on data, or set discrete = True in a custom emission for counts."
        )
    max_lag = max((model.max_lag for model in models if isinstance(model, HMM)), default=0)
    rng, sequence_means = create_generator(seed), []
    for _ in range(_SEQUENCE_COUNT):
        sample = p.sample(rows, seed=rng)
        data, offsets = _convert_sample(sample, rows, q), sample.data.sequence_offsets
        if isinstance(q, HMM) and _has_zero_probability(q, data):
            return Estimate(np.inf)
        scored_mask = sample.data.to_input_order(
            np.arange(offsets[-1]) - offsets[:-1].repeat(np.diff(offsets)) >= max_lag
        )
        total = np.zeros(len(scored_mask))
        for model, sign in zip(models, signs, strict=True):
            if _has_diffuse_start(model):
                log_densities, proper_mask = _score_proper_rows(model, data)
                total, scored_mask = total + sign * log_densities, scored_mask & proper_mask
            elif sign:
                total += sign * np.asarray(model.filter(data).log_densities)
        if not scored_mask.any():
            raise ModelError(
                f"rows must exceed the models' lags and diffuse start, which use all {len(total)} simulated rows. "
                "Increase rows."
            )
        sequence_means.append(total[scored_mask].mean())
    return Estimate(float(np.mean(sequence_means)), float(np.std(sequence_means, ddof=1)) / _SEQUENCE_COUNT**0.5)


def _is_discrete(model: SequenceModel) -> bool | None:
    """Return whether a model's densities are probabilities, or None if that is unknown or varies by column."""
    if isinstance(model, HMM):
        return model.emission.discrete
    return False if isinstance(model, GaussianModel) else None


def _has_zero_probability(model: HMM, data: Data) -> bool:
    """Return whether `data` is impossible under `model`, including by a value outside the emission's support."""
    model.prepare_data(data)  # A DataError about the columns must reach the caller.
    try:
        return model.log_likelihood(data) == -np.inf
    except DataError:
        return True


def _convert_sample(sample: HMMSample | Sample, rows: object, q: SequenceModel) -> Data:
    """Convert a simulation to `Data` with its column names, its times, and the inputs of both its model and `q`."""
    dataset, observations = sample.data, sample.observations
    names = sample.model.roles.columns or dataset.columns or range(observations.shape[1])
    columns, inputs = dict(zip(names, observations.T, strict=True)), {}
    if dataset.inputs is not None:
        inputs = dict(zip(dataset.input_names, dataset.to_input_order(dataset.inputs).T, strict=True))
        inputs |= {name: np.array(levels)[inputs[name].astype(int)] for name, levels in dataset.input_levels.items()}
    for name in q.requirements.inputs:
        if isinstance(name, str) and name not in inputs and not isinstance(rows, Real):
            table = (rows if isinstance(rows, Data) else Data(rows)).table
            inputs[name] = columns[name] if name in columns else table.get_column(table.find_column(name)).values
    return Data(
        columns if any(isinstance(name, str) for name in columns) else observations,
        by=dataset.to_input_order(
            np.arange(len(dataset.sequence_offsets) - 1).repeat(np.diff(dataset.sequence_offsets))
        ),
        time=None if dataset.times is None else dataset.to_input_order(dataset.times),
        inputs=inputs or None,
    )
