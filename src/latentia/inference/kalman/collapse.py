"""The Kalman filter in time that is linear in the columns, for many columns with independent noise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, cast, override

import numpy as np

from latentia.backends.cpu.kalman.collapse import collapse_rows
from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.backends.cpu.kalman.workspace import as_readonly
from latentia.core.arrays import DataSource, Floats, Ints, Seed
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_results import Filtered, NormalMarginals, Smoothed
from latentia.inference.kalman.method import KALMAN, GaussianMethod
from latentia.inference.kalman.results import compute_prediction, create_path_sampler
from latentia.inference.results import Prediction
from latentia.inference.systems import GaussianSystem, LinearSystem
from latentia.io.future import match_past_sequences
lazy from latentia.inference.kalman.stream import GaussianStream

MIN_WORK = 200_000  # Rows × columns². Below it, building the collapsed model costs more than it saves.
_MAX_CELLS = 1 << 26  # Of the collapsed loadings, which are held for all rows at once.


class IndependentObservations(NamedTuple):
    """The constant observation equation y = offsets + loadings · x + N(0, diag(variances))."""

    loadings: Floats
    offsets: Floats
    variances: Floats

    def find_observed_states(self) -> Ints:
        """Find the states that some column depends on.

        Returns
        -------
        ndarray of int
            Their indices, or [0] if there are none.
        """
        indices = np.flatnonzero(self.loadings.any(axis=0))
        return indices if len(indices) else np.zeros(1, int)


class CollapsibleSystem(LinearSystem, Protocol):
    """A linear model whose observation equation can be replaced."""

    @property
    def independent_observations(self) -> IndependentObservations | None:
        """The observation equation, if it is constant with positive diagonal noise and no state is diffuse."""

    def with_pseudo_observations(self, loadings: Floats, /) -> LinearSystem:
        """Replace the observation equation by y_t = loadings[t] · x_t + N(0, I).

        Parameters
        ----------
        loadings : ndarray of shape (rows, m, n)

        Returns
        -------
        LinearSystem
        """


class Collapsed(NamedTuple):
    """A model and data with one column per observed state, and each row's log density that they leave out."""

    model: LinearSystem
    dataset: SequenceDataset
    remainders: Floats


def replace_observations(dataset: SequenceDataset, values: Floats) -> SequenceDataset:
    """Give a dataset other observed columns.

    Parameters
    ----------
    dataset : SequenceDataset
        Rows in memory.
    values : ndarray of shape (rows, m)

    Returns
    -------
    SequenceDataset
        Its results are in the internal row order of `dataset`.
    """
    count = values.shape[1]
    return dataset.with_rows(values=values, columns=tuple(range(count)), levels=(None,) * count, source_rows=None)


def collapse_observations(
    model: CollapsibleSystem, equation: IndependentObservations, dataset: SequenceDataset
) -> Collapsed:
    """Reduce the columns to one per observed state, without changing the distribution of the states.

    Parameters
    ----------
    model : CollapsibleSystem
    equation : IndependentObservations
        Its observation equation.
    dataset : SequenceDataset
        Rows in memory.

    Returns
    -------
    Collapsed
    """
    states = equation.find_observed_states()
    shape = len(dataset), len(states)
    roots, scores, remainders = np.zeros((*shape, len(states))), np.empty(shape), np.empty(len(dataset))
    inputs = dataset.to_floats(), equation.loadings.T[states], equation.offsets, equation.variances**-0.5
    values, loadings, offsets, weights = map(as_readonly, inputs)
    collapse_rows(values, loadings, offsets, weights, roots, scores, remainders)
    row_loadings = np.zeros((*shape, model.n_states))
    row_loadings[:, :, states] = roots
    return Collapsed(model.with_pseudo_observations(row_loadings), replace_observations(dataset, scores), remainders)


class CollapsingMethod(GaussianMethod):
    """The Kalman filter on collapsed observations. Where they do not apply, it is the ordinary one."""

    def _collapse_rows(self, model: GaussianSystem, dataset: SequenceDataset) -> Collapsed | None:
        system = cast(CollapsibleSystem, model)
        model.get_dimensions(dataset)
        if dataset.store or (equation := system.independent_observations) is None:
            return None
        m, d = len(equation.find_observed_states()), len(equation.variances)
        if len(dataset) * d * d < MIN_WORK or len(dataset) * m * model.n_states > _MAX_CELLS:
            return None
        # On complete rows the ordinary filter reaches a steady state, in which a row costs only d².
        if d < m * m and not np.isnan(dataset.to_floats()).any():
            return None
        return collapse_observations(system, equation, dataset)

    @override
    def compute_log_likelihood(self, model: GaussianSystem, dataset: SequenceDataset) -> float:
        if (collapsed := self._collapse_rows(model, dataset)) is None:
            return super().compute_log_likelihood(model, dataset)
        return KALMAN.compute_log_likelihood(*collapsed[:2]) + float(collapsed.remainders.sum())

    @override
    def filter(self, model: GaussianSystem, dataset: SequenceDataset) -> Filtered:
        if (collapsed := self._collapse_rows(model, dataset)) is None:
            return super().filter(model, dataset)
        result = KALMAN.filter(*collapsed[:2])
        log_densities = result.log_densities + collapsed.remainders
        means, covariances = map(dataset.to_input_order, (result.means, result.covariances))
        log_likelihood = result.log_likelihood + float(collapsed.remainders.sum())
        return Filtered(model, dataset, means, covariances, log_likelihood, dataset.to_input_order(log_densities))

    @override
    def smooth(self, model: GaussianSystem, dataset: SequenceDataset) -> Smoothed:
        if (collapsed := self._collapse_rows(model, dataset)) is None:
            return super().smooth(model, dataset)
        result = KALMAN.smooth(*collapsed[:2])
        means, covariances = map(dataset.to_input_order, (result.means, result.covariances))
        return Smoothed(model, dataset, means, covariances, result.log_likelihood + float(collapsed.remainders.sum()))

    @override
    def sample_states(self, model: GaussianSystem, dataset: SequenceDataset, n: int = 1, seed: Seed = None) -> Floats:
        if (collapsed := self._collapse_rows(model, dataset)) is None:
            return super().sample_states(model, dataset, n, seed)
        paths = KALMAN.sample_states(collapsed.model, collapsed.dataset, n, seed)
        return dataset.to_input_order(paths.swapaxes(0, 1)).swapaxes(0, 1)

    @override
    def predictive(self, model: GaussianSystem, dataset: SequenceDataset) -> Prediction:
        if (collapsed := self._collapse_rows(model, dataset)) is None:
            return super().predictive(model, dataset)
        result = KALMAN.predictive(*collapsed[:2])
        log_densities = dataset.to_input_order(collapsed.remainders + np.asarray(result.log_densities))
        return replace(_project_states(model, dataset, result), log_densities=log_densities)

    @override
    def forecast(
        self, model: GaussianSystem, past: SequenceDataset, steps: int | None = None, future: DataSource = None
    ) -> Prediction:
        future_rows = model.prepare_future(past, steps, future)
        if (collapsed := self._collapse_rows(model, past)) is None:
            return super().forecast(model, past, steps, future)
        sequences = match_past_sequences(past, future_rows)
        states = KALMAN.create_pass(*collapsed[:2]).run_filter()[1].map_arrays(lambda array: array[sequences])
        origins = np.diff(past.sequence_offsets)[sequences]
        paths = create_path_sampler(model, future_rows, states, origins)
        return replace(self.predict_from_states(model, future_rows, states, origins), past=past, paths=paths)

    def predict_from_states(
        self, model: GaussianSystem, future: SequenceDataset, states: GaussianStates, origins: Ints
    ) -> Prediction:
        """Predict unobserved rows.

        Parameters
        ----------
        model : CollapsibleSystem
        future : SequenceDataset
        states : GaussianStates
        origins : ndarray of shape (sequences,)
            The state before each sequence of `future`, and the time index of its first row.

        Returns
        -------
        Prediction
            Without its `past` and `paths`.
        """
        system = cast(CollapsibleSystem, model).with_pseudo_observations(np.zeros((1, model.n_states)))
        rows = replace_observations(future, np.full((len(future), 1), np.nan))
        return _project_states(model, future, compute_prediction(KALMAN.create_pass(system, rows, states, origins)))

    @override
    def stream(self, model: GaussianSystem, gate: float | None = None, lag: int | None = None) -> GaussianStream:
        return KALMAN.stream(model, gate=gate, lag=lag)


def _project_states(model: GaussianSystem, dataset: SequenceDataset, collapsed: Prediction) -> Prediction:
    """Convert a prediction of collapsed rows to one of all columns, in the input's order."""
    equation = cast(CollapsibleSystem, model).independent_observations
    assert equation and collapsed.state_means is not None and collapsed.state_covariances is not None
    means, covariances = map(dataset.to_input_order, (collapsed.state_means, collapsed.state_covariances))
    return Prediction(model, dataset, ProjectedNormal(equation, means, covariances), None, means, covariances)


@dataclass(frozen=True, eq=False)
class ProjectedNormal(NormalMarginals):
    """The `Distribution` of the observations given normal states. Only `covariances` is quadratic in the columns.

    Attributes
    ----------
    equation : IndependentObservations
    state_means, state_covariances : ndarray of shape (rows, n) and (rows, n, n)
    """

    equation: IndependentObservations
    state_means: Floats
    state_covariances: Floats

    @cached_property
    @override
    def means(self) -> Floats:  # type: ignore[override]
        return self.state_means @ self.equation.loadings.T + self.equation.offsets

    @cached_property
    def variances(self) -> Floats:
        """Variances, of shape (rows, columns)."""
        states = self.equation.find_observed_states()
        loadings, covariances = self.equation.loadings[:, states], self.state_covariances[:, states][:, :, states]
        products = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        return np.maximum(covariances.reshape(len(covariances), -1) @ products.T, 0) + self.equation.variances

    @cached_property
    def covariances(self) -> Floats:
        """Covariances, of shape (rows, columns, columns)."""
        loadings, _, variances = self.equation
        return loadings @ self.state_covariances @ loadings.T + np.diag(variances)

    @property
    @override
    def sds(self) -> Floats:
        return np.sqrt(self.variances)
