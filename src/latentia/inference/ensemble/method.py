"""The ensemble Kalman filter, and its stream."""

from dataclasses import replace
from typing import Unpack, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource, Floats, Ints, Seed
from latentia.core.errors import ModelError
from latentia.core.validation import create_generator, to_finite_array, validate_integer
from latentia.core.values import ValueObject
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_stream import ContinuousStream, StreamProgress, copy_rows
from latentia.inference.ensemble.filter_pass import EnsemblePass
from latentia.inference.ensemble.localization import GaspariCohn, Neighborhoods
from latentia.inference.ensemble.results import (
    EnsembleFiltered,
    EnsembleSmoothed,
    compute_filtered,
    compute_prediction,
    compute_smoothed,
)
from latentia.inference.ensemble.smoother import EnsembleSmoother
from latentia.inference.ensemble.system import EnsembleModel, EnsembleSystem
from latentia.inference.kalman.results import wrap_entries
from latentia.inference.protocols import InferenceMethod
from latentia.inference.results import Prediction, Residuals
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import GaussianSystem, is_gaussian_system
from latentia.io.future import match_past_sequences

MAX_MEMBERS = 1_000_000
MAX_LOCALIZED_MEMBERS = 2000  # Each state's analysis builds a matrix of members².
MAX_ENSEMBLE_ENTRIES = 1_000_000_000


class EnKF(ValueObject, InferenceMethod[GaussianSystem]):
    """The square-root ensemble Kalman filter, for a linear or nonlinear Gaussian model with many states.

    The analysis is the deterministic, symmetric ensemble transform. With `localization` it is the LETKF.

    Parameters
    ----------
    members : int, default 50
        Size of the ensemble.
    inflation : float, default 1
        Multiplies the anomalies after each analysis.
    localization : GaspariCohn, optional
        Updates each state only from the observations near it.
    seed : int, Generator or None, default 0
        Source of the initial ensemble and of the process noise.

    Examples
    --------
    >>> model = lt.LinearGaussian(1, 1, 1, 1, initial_mean=0, initial_cov=1)
    >>> result = model.filter([2.0], method=lt.EnKF(10_000))
    >>> result.means.round(1), result.variances.round(1)
    (array([[1.]]), array([[0.5]]))
    """

    saved_type = "EnKF"

    def __init__(
        self, members: int = 50, inflation: float = 1.0, localization: GaspariCohn | None = None, seed: Seed = 0
    ) -> None:
        if not isinstance(localization, GaspariCohn | None):
            raise ModelError(
                t"{'localization':parameter} must be lt.GaspariCohn(half_width) or None; got {localization!r}."
            )
        self.members = validate_integer("members", members, 2, MAX_LOCALIZED_MEMBERS if localization else MAX_MEMBERS)
        if (factor := to_finite_array("inflation", inflation)).ndim or factor < 1:
            raise ModelError(
                t"{'inflation':parameter} must be a factor of at least 1, such as 1.03; got {inflation!r}."
            )
        self.inflation, self.localization = float(factor), localization
        seed = int(seed.integers(2**63)) if isinstance(seed, np.random.Generator) else seed
        self.seed = None if seed is None else validate_integer("seed", seed, 0)

    @override
    def log_likelihood(self, model: GaussianSystem, dataset: SequenceDataset) -> float:
        return float(self.create_pass(model, dataset).run_filter()[0].sum())

    @override
    def filter(self, model: GaussianSystem, dataset: SequenceDataset) -> EnsembleFiltered:
        return compute_filtered(self.create_pass(model, dataset))[0]

    @override
    def smooth(self, model: GaussianSystem, dataset: SequenceDataset) -> EnsembleSmoothed:
        return compute_smoothed(self.create_pass(model, dataset))

    @override
    def sample_states(self, model: GaussianSystem, dataset: SequenceDataset, n: int = 1, seed: Seed = None) -> Floats:
        paths = EnsembleSmoother(self.create_pass(model, dataset)).draw_paths(n, create_generator(seed))
        return dataset.reorder_paths(paths.swapaxes(0, 1))

    @override
    def predictive(self, model: GaussianSystem, dataset: SequenceDataset) -> Prediction:
        return compute_prediction(self.create_pass(model, dataset))

    @override
    def forecast(
        self, model: GaussianSystem, past: SequenceDataset, steps: int | None = None, future: DataSource = None
    ) -> Prediction:
        rows, past_pass = model.prepare_future(past, steps, future), self.create_pass(model, past)
        ensembles, sequences = past_pass.run_filter()[1], match_past_sequences(past, rows)
        future_pass = replace(
            past_pass,
            dataset=rows,
            keys=[past_pass.keys[s] for s in sequences],
            ensembles=[ensembles[s] for s in sequences],
            origins=np.diff(past.sequence_offsets)[sequences],
        )
        return compute_prediction(future_pass, past)

    @override
    def residuals(self, model: GaussianSystem, dataset: SequenceDataset) -> Residuals:
        prediction = self.predictive(model, dataset)
        errors = wrap_entries(dataset.to_input_order(dataset.to_floats()) - prediction.means, model.observation_angles)
        return Residuals(errors / np.sqrt(prediction.variances), model, dataset)

    @override
    def stream(self, model: GaussianSystem) -> EnsembleStream:
        return EnsembleStream(model, self)

    def draw_key(self) -> int:
        """Draw the number that seeds a run.

        Returns
        -------
        int
        """
        return int(create_generator(self.seed).integers(2**63))

    def create_pass(
        self, model: GaussianSystem, dataset: SequenceDataset, neighborhoods: Neighborhoods | None = None
    ) -> EnsemblePass:
        """Create a run of this filter from row 0.

        Parameters
        ----------
        model : GaussianSystem
        dataset : SequenceDataset
        neighborhoods : Neighborhoods, optional
            Those of an earlier pass with the same columns.

        Returns
        -------
        EnsemblePass
        """
        system = _validate_model(model)
        n, d = system.n_states, system.get_column_count(dataset)
        validate_integer("The number of members times states", self.members * max(n, d), 1, MAX_ENSEMBLE_ENTRIES)
        if self.localization and neighborhoods is None:
            observed_states = None
            if self.localization.observation_coordinates is None:
                observed_states = EnsembleSystem(system, dataset).find_observed_states(RowWindow(dataset, 0, 1))
            neighborhoods = self.localization.find_neighborhoods(n, d, observed_states)
        key = self.draw_key()
        keys = [(key, s) for s in range(len(dataset.sequence_offsets) - 1)]
        return EnsemblePass(system, dataset, self.members, self.inflation, neighborhoods, keys)


class EnsembleStream(ContinuousStream[GaussianSystem, EnsembleFiltered]):
    """The result of `model.stream()` for `lt.EnKF`. It holds the ensemble.

    Parameters
    ----------
    model : GaussianSystem
    method : EnKF
    key : int, optional
        Seed of the random numbers. By default it is drawn from the method's.
    ensemble : array_like of shape (members, states), optional
        The saved state.
    **progress
        See `ContinuousStream`.
    """

    saved_type = "EnsembleStream"

    def __init__(
        self,
        model: GaussianSystem,
        method: EnKF,
        key: int | None = None,
        ensemble: ArrayLike | None = None,
        **progress: Unpack[StreamProgress],
    ) -> None:
        super().__init__(_validate_model(model), **progress)
        if not isinstance(method, EnKF):
            raise ModelError(t"An ensemble stream's {'method':parameter} must be lt.EnKF(...); got {method!r}.")
        model.require_values()
        self.method, self._key = method, method.draw_key() if key is None else validate_integer("key", key, 0)
        self._neighborhoods: Neighborhoods | None = None
        self._ensemble = to_finite_array("ensemble", ensemble).T.copy() if self.n_rows else None
        if self._ensemble is not None and self._ensemble.shape != (model.n_states, method.members):
            raise ModelError(t"A stream's {'ensemble':parameter} must have shape {(method.members, model.n_states)}.")

    @property
    def ensemble(self) -> Floats:
        """A copy of the members after the latest row, of shape (members, states)."""
        if self._ensemble is None:
            raise ModelError("The stream has seen no row yet, so it has no ensemble. Call update first.")
        return self._ensemble.T.copy()

    @property
    def means(self) -> Floats:
        """The ensemble's mean, of shape (states,)."""
        return wrap_entries(self.ensemble.mean(axis=0), self.model.state_angles)

    @property
    def variances(self) -> Floats:
        """The ensemble's variances, of shape (states,)."""
        return np.asarray(self.ensemble.var(axis=0, ddof=1))

    @property
    def covariances(self) -> Floats:
        """The ensemble's covariance, of shape (states, states)."""
        return np.atleast_2d(np.cov(self.ensemble, rowvar=False))

    @override
    def get_arguments(self) -> dict[str, object]:
        ensemble = self.ensemble if self.n_rows else None
        return super().get_arguments() | {"method": self.method, "key": self._key, "ensemble": ensemble}

    @override
    def __repr__(self) -> str:
        return f"EnsembleStream({self.n_rows:,} rows, {self.method.members:,} members)"

    def _create_pass(self, dataset: SequenceDataset, origins: Ints | None) -> EnsemblePass:
        filter_pass = self.method.create_pass(self.model, dataset, self._neighborhoods)
        self._neighborhoods, ensembles = filter_pass.neighborhoods, None if self._ensemble is None else [self._ensemble]
        return replace(filter_pass, keys=[(self._key, 0)], ensembles=ensembles, origins=origins)

    @override
    def _filter_rows(self, dataset: SequenceDataset, origins: Ints | None) -> EnsembleFiltered:
        # Covariances are computed when they are read, which may be after the caller has reused its array.
        result, (self._ensemble,) = compute_filtered(self._create_pass(copy_rows(dataset), origins))
        return result

    @override
    def _forecast_rows(self, past: SequenceDataset, future: SequenceDataset, origins: Ints) -> Prediction:
        return compute_prediction(self._create_pass(future, origins), past)


def _validate_model(model: object) -> EnsembleModel:
    if not is_gaussian_system(model):
        raise ModelError(t"{'method':parameter} lt.EnKF needs a model with Gaussian noise; got {type(model).__name__}.")
    return cast(EnsembleModel, model)
