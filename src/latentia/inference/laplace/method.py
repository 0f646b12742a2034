"""The operations of a model whose linear Gaussian signal has non-Gaussian observations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Unpack, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.core.arrays import DataSource, Floats, Ints, Seed
from latentia.core.validation import create_generator
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_results import Filtered, Smoothed
from latentia.inference.continuous_stream import ContinuousStream, StreamProgress
from latentia.inference.kalman.method import KALMAN
from latentia.inference.kalman.results import compute_filtered, compute_forecast, compute_prediction
from latentia.inference.kalman.states import (
    build_state,
    compute_moments,
    create_states,
    parse_state,
    serialize_state,
)
from latentia.inference.laplace.families import Family
from latentia.inference.laplace.importance import draw_posterior_paths, estimate_moments, fit_proposal
from latentia.inference.laplace.prediction import SignalMixture
from latentia.inference.laplace.sites import SignalProblem, filter_sites, find_mode
from latentia.inference.protocols import InferenceMethod
from latentia.inference.results import Prediction, Residuals
from latentia.inference.systems import ContinuousSystem, LinearSystem
from latentia.io.future import match_past_sequences


class SignalSystem(ContinuousSystem, Protocol):
    """A model of one column whose distribution depends on a linear Gaussian signal."""

    @property
    def signal(self) -> LinearSystem:
        """The model of the signal."""

    def create_problem(self, dataset: SequenceDataset, /) -> SignalProblem:
        """Validate the observations, and combine them with the model.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        SignalProblem
        """

    def create_family(self, inputs: Floats | None, /) -> Family:
        """Create the distribution of the observations given the signal.

        Parameters
        ----------
        inputs : ndarray of shape (rows, inputs), or None

        Returns
        -------
        Family
        """


@dataclass(frozen=True, eq=False)
class LaplaceSmoothed(Smoothed):
    """The posterior `means` and `covariances` of the states, on the scale of the signal.

    Attributes
    ----------
    modes : ndarray of shape (rows, states)
        The most probable path, at which `log_likelihood` is approximated.
    ess : ndarray of shape (sequences,)
        Effective number of importance samples, or 0 where the moments are those of the Gaussian approximation.
    """

    modes: Floats
    ess: Floats


class LaplaceMethod(InferenceMethod[SignalSystem]):
    """The Laplace approximation with importance sampling given all rows, and moment matching given earlier rows."""

    @override
    def log_likelihood(self, model: SignalSystem, dataset: SequenceDataset) -> float:
        return find_mode(model.create_problem(dataset)).log_likelihood

    @override
    def filter(self, model: SignalSystem, dataset: SequenceDataset) -> Filtered:
        return filter_rows(model, dataset, None)[0]

    @override
    def smooth(self, model: SignalSystem, dataset: SequenceDataset) -> LaplaceSmoothed:
        mode = find_mode(problem := model.create_problem(dataset))
        *moments, ess = estimate_moments(problem, fit_proposal(problem, mode))
        means, covariances, modes = map(dataset.to_input_order, (*moments, mode.states))
        return LaplaceSmoothed(model, dataset, means, covariances, mode.log_likelihood, modes, ess)

    @override
    def predictive(self, model: SignalSystem, dataset: SequenceDataset) -> Prediction:
        sites, *arrays = filter_sites(problem := model.create_problem(dataset))
        linear = compute_prediction(problem.create_pass(sites))
        means, variances, log_densities, state_means, state_covariances = (
            dataset.to_input_order(np.asarray(array))
            for array in (*arrays, linear.state_means, linear.state_covariances)
        )
        distribution = SignalMixture(_create_ordered_family(model, dataset), means, variances)
        return Prediction(model, dataset, distribution, None, state_means, state_covariances, log_densities)

    @override
    def forecast(
        self, model: SignalSystem, past: SequenceDataset, steps: int | None = None, future: DataSource = None
    ) -> Prediction:
        future_rows, problem = model.prepare_future(past, steps, future), model.create_problem(past)
        proposal, last_rows = fit_proposal(problem, find_mode(problem)), past.sequence_offsets[1:] - 1
        means, covariances, ess = estimate_moments(problem, proposal)
        if ess.any():
            states = create_states(means[last_rows], covariances[last_rows])
        else:
            states = problem.create_pass(proposal.sites).run_filter()[1]
        sequences = match_past_sequences(past, future_rows)
        return replace(predict_from_states(model, future_rows, states, sequences), past=past)

    @override
    def sample_states(self, model: SignalSystem, dataset: SequenceDataset, n: int = 1, seed: Seed = None) -> Floats:
        problem = model.create_problem(dataset)
        paths = draw_posterior_paths(problem, fit_proposal(problem, find_mode(problem)), n, create_generator(seed))
        return dataset.to_input_order(paths.swapaxes(0, 1)).swapaxes(0, 1)

    @override
    def residuals(self, model: SignalSystem, dataset: SequenceDataset) -> Residuals:
        problem = model.create_problem(dataset)
        means, variances, y = map(dataset.to_input_order, (*filter_sites(problem)[1:3], problem.y))
        distribution = SignalMixture(_create_ordered_family(model, dataset), means, variances)
        return Residuals(distribution.compute_normal_scores(y[:, None]), model, dataset)

    @override
    def stream(self, model: SignalSystem) -> LaplaceStream:
        return LaplaceStream(model)


def _create_ordered_family(model: SignalSystem, dataset: SequenceDataset) -> Family:
    return model.create_family(None if dataset.inputs is None else dataset.to_input_order(dataset.inputs))


def filter_rows(
    model: SignalSystem, dataset: SequenceDataset, initial_states: GaussianStates | None
) -> tuple[Filtered, GaussianStates]:
    """Run the assumed-density filter.

    Parameters
    ----------
    model : SignalSystem
    dataset : SequenceDataset
    initial_states : GaussianStates or None
        The states that the sequences continue from.

    Returns
    -------
    result : Filtered
    final_states : GaussianStates
    """
    problem = model.create_problem(dataset)
    sites, _, _, log_densities = filter_sites(problem, initial_states)
    result, final_states = compute_filtered(problem.create_pass(sites, initial_states))
    means, covariances, ordered = map(dataset.to_input_order, (result.means, result.covariances, log_densities))
    return Filtered(model, dataset, means, covariances, float(log_densities.sum()), ordered), final_states


def predict_from_states(
    model: SignalSystem, future: SequenceDataset, states: GaussianStates, sequences: Ints
) -> Prediction:
    """Predict unobserved rows.

    Parameters
    ----------
    model : SignalSystem
    future : SequenceDataset
    states : GaussianStates
    sequences : ndarray of int
        For each sequence of `future`, the index in `states` of the state before it.

    Returns
    -------
    Prediction
        Without its `past`.
    """
    rows, family = model.create_problem(future).dataset, _create_ordered_family(model, future)
    states = states.map_arrays(lambda array: array[sequences])
    # The signal does not read t, so any origin after row 0 serves.
    linear = compute_forecast(KALMAN, model.signal, rows, rows, states, np.ones(len(sequences), np.int64))
    distribution = SignalMixture(family, linear.means[:, 0], linear.variances[:, 0])
    paths = partial(_draw_forecast_paths, family, linear)
    return replace(linear, model=model, data=future, distribution=distribution, past=None, paths=paths)


def _draw_forecast_paths(family: Family, signal: Prediction, count: int, rng: np.random.Generator) -> Floats:
    return family.draw_observations(signal.sample(count, seed=rng)[:, :, 0], rng)[:, :, None]


class LaplaceStream(ContinuousStream[SignalSystem, Filtered]):
    """The result of `model.stream()` for a structural model with a non-Gaussian family.

    Parameters
    ----------
    model : SignalSystem
    state : sequence of array_like, optional
        The saved mean and covariance square root.
    **progress
        See `ContinuousStream`.
    """

    saved_type = "LaplaceStream"

    def __init__(
        self, model: SignalSystem, state: Sequence[ArrayLike] | None = None, **progress: Unpack[StreamProgress]
    ) -> None:
        super().__init__(model, **progress)
        model.signal.require_values()
        is_new = state is None or not self.n_rows
        self._state = (
            build_state(*model.signal.get_initial_state())
            if is_new
            else parse_state(state or (), model.signal.n_states)
        )

    @property
    def means(self) -> Floats:
        """The state's mean given all rows so far, of shape (states,)."""
        return compute_moments(self._state)[0][0]

    @property
    def covariances(self) -> Floats:
        """The state's covariance, of shape (states, states)."""
        return compute_moments(self._state)[1][0]

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | {"state": serialize_state(self._state)}

    @override
    def __repr__(self) -> str:
        return f"LaplaceStream({self.n_rows:,} rows)"

    @override
    def _get_column_count(self) -> int:
        return 1

    @override
    def _filter_rows(self, dataset: SequenceDataset, origins: Ints | None) -> Filtered:
        result, self._state = filter_rows(self.model, dataset, None if origins is None else self._state)
        return result

    @override
    def _forecast_rows(self, past: SequenceDataset, future: SequenceDataset, origins: Ints) -> Prediction:
        sequences = match_past_sequences(past, future)
        return replace(predict_from_states(self.model, future, self._state, sequences), past=past)
