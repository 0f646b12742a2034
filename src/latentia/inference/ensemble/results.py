"""Results of the ensemble filter. They hold variances, and run the filter again if covariances are read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self, override

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_results import Filtered, NormalMarginals, Smoothed, StateEstimates, get_state_names
from latentia.inference.ensemble.filter_pass import EnsemblePass, Moments, simulate_ensemble
from latentia.inference.ensemble.smoother import EnsembleSmoother
from latentia.inference.ensemble.system import EnsembleModel, EnsembleSystem
from latentia.inference.results import Prediction
from latentia.io.snapshots import require_unchanged

MAX_COVARIANCE_ENTRIES = 1_000_000_000
_NOT_COMPUTED = np.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class EnsembleEstimates(StateEstimates[EnsembleModel]):
    """The ensemble's `means` and `variances` in each row.

    Attributes
    ----------
    variances : ndarray of shape (rows, states)
    load_covariances : callable
        Computes `covariances`.
    """

    variances: Floats = field(kw_only=True)
    load_covariances: Callable[[], Floats] = field(kw_only=True)

    @property  # type: ignore[explicit-override,misc]
    def covariances(self) -> Floats:
        """The ensemble's covariances, of shape (rows, states, states), which are computed on first use."""
        return self._covariances

    @covariances.setter
    def covariances(self, _: Floats) -> None:
        pass  # The constructor assigns every inherited field.

    @cached_property
    def _covariances(self) -> Floats:
        return self.load_covariances()

    @override
    def __repr__(self) -> str:
        return f"{type(self).__name__}(means={self.means!r}, variances={self.variances!r})"

    @property
    @override
    def components(self) -> dict[str, Floats]:
        return {name: self.means[..., k] for name, (k,) in self.get_state_groups().items()}

    @property
    @override
    def component_sds(self) -> dict[str, Floats]:
        return {name: np.sqrt(self.variances[..., k]) for name, (k,) in self.get_state_groups().items()}

    @override
    def get_state_groups(self) -> dict[str, list[int]]:
        return {name: [k] for k, name in enumerate(get_state_names(self.model, self.means.shape[-1]))}


@dataclass(frozen=True, eq=False, repr=False)
class EnsembleSmoothed(EnsembleEstimates, Smoothed[EnsembleModel]):
    """The moments of the ensemble smoother."""


@dataclass(frozen=True, eq=False, repr=False)
class EnsembleFiltered(EnsembleEstimates, Filtered[EnsembleModel]):
    """The ensemble's moments after each row's analysis and inflation."""

    @override
    def select_row(self, row: int) -> Self:
        return type(self)(
            self.model, self.data, self.means[row], _NOT_COMPUTED, self.log_likelihood, self.log_densities[row],
            variances=self.variances[row], load_covariances=partial(_select_loaded_row, self.load_covariances, row),
        )  # fmt: skip


@dataclass(frozen=True, eq=False)
class EnsembleNormal(NormalMarginals):
    """A `Distribution` that is normal with the moments of the predicted observations.

    Attributes
    ----------
    means, variances : ndarray of shape (rows, columns)
    load_covariances : callable
    """

    means: Floats
    variances: Floats
    load_covariances: Callable[[], Floats]

    @cached_property
    def covariances(self) -> Floats:
        """Covariances, of shape (rows, columns, columns), which are computed on first use."""
        return self.load_covariances()

    @property
    @override
    def sds(self) -> Floats:
        return np.sqrt(self.variances)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EnsemblePrediction(Prediction[EnsembleModel]):
    """A `Prediction` by the ensemble.

    Attributes
    ----------
    state_variances : ndarray of shape (rows, states)
    load_state_covariances : callable
        Computes `state_covariances`.
    """

    state_variances: Floats
    load_state_covariances: Callable[[], Floats]

    @property  # type: ignore[explicit-override,misc]
    def state_covariances(self) -> Floats | None:
        """The predicted covariances of the state, which are computed on first use."""
        return self._state_covariances

    @state_covariances.setter
    def state_covariances(self, _: Floats | None) -> None:
        pass  # The constructor assigns every inherited field.

    @cached_property
    def _state_covariances(self) -> Floats:
        return self.load_state_covariances()

    @override
    def __repr__(self) -> str:
        return f"EnsemblePrediction(means={self.means!r}, variances={self.variances!r})"


def compute_filtered(filter_pass: EnsemblePass) -> tuple[EnsembleFiltered, list[Floats]]:
    """Run a pass for its filtered moments.

    Parameters
    ----------
    filter_pass : EnsemblePass

    Returns
    -------
    result : EnsembleFiltered
    ensembles : list of ndarray
        Each sequence's last.
    """
    model, dataset = filter_pass.model, filter_pass.dataset
    moments = _allocate_moments(dataset, model.n_states)
    log_densities, ensembles = filter_pass.run_filter(filtered=moments)
    means, variances, log_densities = map(dataset.to_input_order, (*moments, log_densities))
    total, load = float(log_densities.sum()), partial(_compute_covariances, filter_pass, "filtered", model.n_states)
    arguments = model, dataset, means, _NOT_COMPUTED, total, log_densities
    return EnsembleFiltered(*arguments, variances=variances, load_covariances=load), ensembles


def compute_smoothed(filter_pass: EnsemblePass) -> EnsembleSmoothed:
    """Run the filter and the smoother.

    Parameters
    ----------
    filter_pass : EnsemblePass

    Returns
    -------
    EnsembleSmoothed
    """
    model, dataset, smoother = filter_pass.model, filter_pass.dataset, EnsembleSmoother(filter_pass)
    smoother.store_moments(moments := _allocate_moments(dataset, model.n_states))
    means, variances = map(dataset.to_input_order, moments)
    arguments = model, dataset, means, _NOT_COMPUTED, smoother.log_likelihood
    load = partial(_compute_covariances, filter_pass, "smoothed", model.n_states)
    return EnsembleSmoothed(*arguments, variances=variances, load_covariances=load)


def compute_prediction(filter_pass: EnsemblePass, past: SequenceDataset | None = None) -> EnsemblePrediction:
    """Run a pass for its one-step-ahead moments.

    Parameters
    ----------
    filter_pass : EnsemblePass
    past : SequenceDataset, optional
        For a forecast, the observed rows.

    Returns
    -------
    EnsemblePrediction
    """
    model, dataset = filter_pass.model, filter_pass.dataset
    n, d = model.n_states, model.get_column_count(dataset)
    states, observations = _allocate_moments(dataset, n), _allocate_moments(dataset, d)
    log_densities = filter_pass.run_filter(predicted=states, observed=observations)[0]
    means, variances = map(dataset.to_input_order, observations)
    return EnsemblePrediction(
        model,
        dataset,
        EnsembleNormal(means, variances, partial(_compute_covariances, filter_pass, "observed", d)),
        state_means=dataset.to_input_order(states.means),
        log_densities=dataset.to_input_order(log_densities) if past is None else None,
        past=past,
        paths=None if past is None else partial(_draw_forecast_paths, filter_pass),
        state_variances=dataset.to_input_order(states.spreads),
        load_state_covariances=partial(_compute_covariances, filter_pass, "predicted", n),
    )


def _allocate_moments(dataset: SequenceDataset, size: int) -> Moments:
    return Moments(np.empty((len(dataset), size)), np.empty((len(dataset), size)))


def _compute_covariances(filter_pass: EnsemblePass, name: str, size: int) -> Floats:
    row_count = len(require_unchanged(filter_pass.dataset))
    if (entry_count := row_count * size**2) > MAX_COVARIANCE_ENTRIES:
        raise ModelError(
            f"The covariances have {entry_count:,} entries, past the limit of {MAX_COVARIANCE_ENTRIES:,}. "
            "Read the variances, or the ensemble of a stream."
        )
    moments = Moments(np.empty((row_count, size)), np.empty((row_count, size, size)))
    if name == "smoothed":
        EnsembleSmoother(filter_pass).store_moments(moments)
    else:
        filter_pass.run_filter(**{name: moments})
    return filter_pass.dataset.to_input_order(moments.spreads)


def _select_loaded_row(load: Callable[[], Floats], row: int) -> Floats:
    return np.asarray(load()[row])


def _draw_forecast_paths(filter_pass: EnsemblePass, path_count: int, rng: np.random.Generator) -> Floats:
    """Simulate from members of the last ensembles, which are drawn at random."""
    dataset, members = filter_pass.dataset, rng.integers(filter_pass.member_count, size=path_count)
    starts = np.array([ensemble[:, members] for ensemble in filter_pass.ensembles or ()])
    paths = simulate_ensemble(EnsembleSystem(filter_pass.model, dataset), dataset, filter_pass.origins, starts, rng)[1]
    return dataset.reorder_paths(paths)
