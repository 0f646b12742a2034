"""A finite mixture within each state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.emissions.mixture import compute_mixture_log_densities, compute_responsibilities
from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import CollapseError, ModelError
from latentia.core.messages import Field, MessagePart, Text
from latentia.core.validation import validate_integer
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.emissions.clustering import run_kmeans, standardize_features
from latentia.emissions.scales import SAMPLE_ROWS
from latentia.emissions.simplex import SimplexEmission
from latentia.emissions.statistics import AdditiveStatistics
from latentia.emissions.wrapper import Wrapper, validate_emission
from latentia.numerics.special import safe_log
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet, compute_probability_gradient, validate_dirichlet_prior

MAX_COMPONENTS = 1024
MAX_TOTAL_COMPONENTS = 8192
_CLUSTERING_ROWS = 1024  # A state's components are initialized from about this many of its rows.


@dataclass
class MixtureStatistics(AdditiveStatistics):
    """The expected row count of each component, shape (K, C), and the inner emission's statistics."""

    counts: Floats
    inner: object


class Mixture(SimplexEmission[MixtureStatistics], Wrapper[MixtureStatistics]):
    """A mixture of components from any family, in each state.

    Parameters
    ----------
    n_components : int
        Number of components per state, C.
    emission : Emission
        Holds K·C parameter sets: the components of state 0, then those of state 1, and so on. Its `fixed`, `prior`
        and `tied` apply to those.
    weights : array_like, shape (K, C), optional
        Mixture weights.
    prior : Dirichlet, optional
        Prior on `weights`.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.

    Examples
    --------
    >>> lt.HMM(2, lt.Mixture(2, lt.Poisson([1, 5, 20, 40]))).emission.emission.rates.shape
    (4, 1)
    """

    saved_type = "Mixture"

    weights: Floats
    has_components = True
    _simplex_name = "weights"

    def __init__(
        self,
        n_components: int,
        emission: Emission,
        weights: ArrayLike | None = None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
    ) -> None:
        self.n_components = validate_integer("n_components", n_components, 1, MAX_COMPONENTS)
        self.emission, self.prior = validate_emission(emission, "Mixture"), validate_dirichlet_prior(prior)
        self._set_probabilities(weights, "components", self.n_components)
        self.column_names = emission.column_names
        self._inherit_requirements()
        self.fixed = self._parse_fixed(fixed)

    @property
    @override
    def reads_characters(self) -> bool:
        return self.emission.reads_characters

    @property
    @override
    def n_columns(self) -> int | None:
        return self.emission.n_columns

    @override
    def _get_inner_states(self, states: Ints) -> Ints:
        return (states[:, None] * self.n_components + np.arange(self.n_components)).ravel()

    @override
    def with_state_count(self, state_count: int) -> Self:
        validate_integer("states × components", state_count * self.n_components, 1, MAX_TOTAL_COMPONENTS)
        if self.prior:
            self.prior.validate_shape((state_count, self.n_components))
        Emission.with_state_count(self, state_count)  # An error in the weights needs no explanation of components.
        try:
            return super().with_state_count(state_count)
        except ModelError as error:
            raise ModelError(
                t"Inside a Mixture, each of {state_count} × {self.n_components} components is a state. {error.message}"
            ) from None

    @override
    def validate_data(self, dataset: SequenceDataset) -> None:
        self.emission.validate_data(dataset)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        shape = state_count, self.n_components
        initialized = self.replace_unchecked(
            weights=np.full(shape, 1 / self.n_components) if self.weights is None else self.weights,
            emission=self.emission.initialize_from_data(dataset, state_count * self.n_components),
        )
        if self.emission.has_state_locations() or not self.emission.list_unset_parameters():
            return initialized
        # EM cannot separate identical components, so break the symmetry in case a run starts from these values.
        batch, new = PackedBatch(dataset.subsample(SAMPLE_ROWS)), initialized.fix_parameters(self.get_parameter_names())
        try:
            new = new._fit_to_clusters(batch, np.ones((state_count, batch.size)), np.random.default_rng(0), 0.5)
        except CollapseError:
            return initialized
        return new.copy_fixed_masks(initialized)

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return self.emission.get_scored_mask(batch)

    def _compute_component_log_densities(self, batch: PackedBatch) -> Floats:
        log_densities = self._get_scratch(self.weights.size, batch.size)
        self.emission.compute_log_densities(batch, log_densities)
        return log_densities

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        components = self._compute_component_log_densities(batch)
        compute_mixture_log_densities(safe_log(self.weights), components, self.get_scored_mask(batch), out)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> MixtureStatistics:
        components, counts = self._compute_component_log_densities(batch), np.empty(self.weights.shape)
        compute_responsibilities(safe_log(self.weights), components, self.get_scored_mask(batch), weights, counts)
        return MixtureStatistics(counts, self.emission.compute_statistics(batch, components))

    @override
    def _get_inner_statistics(self, statistics: MixtureStatistics) -> list[object]:
        return [statistics.inner]

    @override
    def update_parameters(self, statistics: MixtureStatistics) -> Self:
        with self._report_collapse_by_component():
            emission = self.emission.update_parameters(statistics.inner)
        return self.replace_unchecked(weights=self._estimate_probabilities(statistics.counts), emission=emission)

    @override
    def compute_parameter_gradients(self, statistics: MixtureStatistics) -> dict[str, Floats]:
        return {"weights": compute_probability_gradient(statistics.counts, self.prior, self.weights)}

    @contextmanager
    def _report_collapse_by_component(self) -> Iterator[None]:
        """Convert the inner emission's state index in a `CollapseError` to a state and a component."""

        def convert_part(part: MessagePart) -> Text | MessagePart:
            if not (isinstance(part, Field) and part.kind == "state" and isinstance(part.value, int)):
                return part
            state, component = divmod(part.value, self.n_components)
            return t"{state:state} (component {component})"

        try:
            yield
        except CollapseError as error:
            raise CollapseError(error.message.map_parts(convert_part)) from None

    def _fit_to_clusters(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator, smoothing: float) -> Self:
        """Fit the components to clusters of each state's rows. `smoothing` weights the rows of the other clusters."""
        features = self.emission.extract_features(batch)
        weights = weights * self.get_scored_mask(batch)
        responsibilities = np.zeros((len(weights), self.n_components, batch.size))
        for k, state_weights in enumerate(weights):
            if (total := state_weights.sum()) > 0:
                levels = np.linspace(0, total, _CLUSTERING_ROWS + 2)[1:-1]
                rows = np.unique(state_weights.cumsum().searchsorted(levels))
                labels = run_kmeans(standardize_features(features[:, rows]), self.n_components, rng, rounds=4)
                sizes = np.bincount(labels, minlength=self.n_components)[:, None] + 1
                # The jitter separates components whose clusters are empty.
                jitter = rng.uniform(0.5, 1.5, responsibilities[k].shape)
                responsibilities[k] = smoothing * state_weights * sizes / len(rows) * jitter
                responsibilities[k, labels, rows] += total / len(rows)
        with self._report_collapse_by_component():
            emission = self.emission.fit_weighted(batch, responsibilities.reshape(-1, batch.size), rng)
        mixture_weights = self._estimate_probabilities(responsibilities.sum(axis=2))
        return self.replace_unchecked(weights=mixture_weights, emission=emission)

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        fitted = self._fit_to_clusters(batch, weights, rng, 0.02)
        return fitted.update_parameters(fitted.compute_statistics(batch, weights))

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        return self.emission.extract_features(batch)

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        return self.emission.compute_sort_key(batch)

    @override
    def list_diagnostics(
        self, statistics: MixtureStatistics, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        names = [f"{name} (component {c})" for name in state_names for c in range(self.n_components)]
        counts = statistics.counts
        is_empty = (counts < 0.5) & (self.weights > 0) & (counts.sum(axis=1, keepdims=True) >= 0.5)
        diagnostics = [
            Diagnostic(f"State {names[i]} is empty. Use fewer components.") for i in np.flatnonzero(is_empty)
        ]
        inner_probs = (self_transition_probs[:, None] * self.weights).ravel()
        return diagnostics + self.emission.list_diagnostics(statistics.inner, inner_probs, names)

    @override
    def encode_observations(self, batch: PackedBatch) -> Floats:
        return self.emission.encode_observations(batch)

    @override
    def decode_observations(self, encoded: Floats) -> Array:
        return self.emission.decode_observations(encoded)

    def _group_by_state(self, values: Floats) -> Floats:
        """Reshape (K·C, ...) to (K, C, ...)."""
        return values.reshape(*self.weights.shape, *values.shape[1:])

    def _average_components(self, values: Floats) -> Floats:
        """Average (K, C, ...) over the components. One of weight zero is ignored even if its value is infinite."""
        weights = np.expand_dims(self.weights, tuple(range(2, values.ndim)))
        return (weights * np.where(weights > 0, values, 0)).sum(axis=1)

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means, covariances = map(self._group_by_state, self.emission.compute_moments(batch))
        mean = self._average_components(means)
        deviations = means - mean[:, None]
        return mean, self._average_components(covariances + deviations[:, :, :, None] * deviations[:, :, None])

    @override
    def compute_marginal_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means, variances = map(self._group_by_state, self.emission.compute_marginal_moments(batch))
        mean = self._average_components(means)
        return mean, self._average_components(variances + (means - mean[:, None]) ** 2)

    @override
    def compute_row_resultants(self, batch: PackedBatch, state_count: int) -> Array:
        resultants = self.emission.compute_row_resultants(batch, self.weights.size)
        return self._average_components(self._group_by_state(resultants))

    @override
    def compute_resultants(self, state_count: int) -> Array:
        return self._average_components(self._group_by_state(self.emission.compute_resultants(self.weights.size)))

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        return np.minimum(self._average_components(self._group_by_state(self.emission.compute_cdf(batch, x, upper))), 1)

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        return self._search_quantile(batch, level, self._group_by_state(self.emission.compute_quantile(batch, level)))

    def _sample_inner_states(self, states: Ints, rng: np.random.Generator) -> Ints:
        cumulative = self.weights.cumsum(axis=1)
        thresholds = cumulative[:, :-1] / cumulative[:, -1:]
        return states * self.n_components + (rng.random((len(states), 1)) >= thresholds[states]).sum(axis=1)

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return self.emission.sample_batch(batch, self._sample_inner_states(states, rng), rng)

    @override
    def sample_sequences(self, states: Ints, dataset: SequenceDataset, rng: np.random.Generator) -> Array:
        return self.emission.sample_sequences(self._sample_inner_states(states, rng), dataset, rng)
