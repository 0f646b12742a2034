"""The Baum-Welch objective of a hidden Markov model."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Self, override

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import format_name
from latentia.estimation.hmm.compiled import HMMLoop, select_loop_tile
from latentia.estimation.hmm.extreme_segments import EXTREME_ROW_COUNT, find_extreme_rows, generate_narrow_state_starts
from latentia.estimation.hmm.gradient import apply_projection_jacobian, compute_chain_gradient
from latentia.estimation.hmm.initialization import MIN_ROWS_PER_STATE, SAMPLE_SEGMENT_COUNT, Initializer
from latentia.estimation.objective import CompiledLoop, Occupancy, SearchableObjective
from latentia.inference.hmm.engine import TileEngine
from latentia.inference.hmm.engine_factory import create_engine
from latentia.inference.hmm.forward_backward import count_scored_rows
from latentia.inference.hmm.parameters import HMMParameters, HMMStatistics
from latentia.models.hmm import HMM
from latentia.models.hmm_structure import MAX_STATES
from latentia.parameters.group import create_vector_reader
from latentia.transitions.initial import Stationary

MAX_PARAMETERS = 20_000_000
_SORTING_SAMPLE_ROWS = 1 << 15
# In nanoseconds: the part of an E-step's cost that is spent in Python, and the least remainder for which runs in the
# compiled loop gain from threads.
_INTERPRETER_COST, _MIN_PARALLEL_KERNEL_COST = 2e5, 1e4
_MIN_TILED_COST = 7e5  # Below this, the compiled loop on one thread is faster than Python with tiles on several.


class HMMObjective[M: HMM](SearchableObjective[M, HMMStatistics]):
    """Baum-Welch. The statistics are those of the initial distribution, the transitions and the emission.

    Parameters
    ----------
    model : HMM
        The model to fit, kept as `template`. `base_model` is its copy with the emission initialized from the data.
    dataset : SequenceDataset
        The result of ``model.prepare_data``.
    """

    _center: M | None = None  # The fitted model, in the result of `get_local_objective`.
    _incumbent: M | None = None  # The model that selected the extreme segments, if the data consists of those.

    def __init__(self, model: M, dataset: SequenceDataset) -> None:
        state_count = model.n_states
        moment_count = model.emission.count_second_moments(len(dataset.columns), model.max_lag)
        transition_count = state_count if state_count <= MAX_STATES else 1  # A larger matrix is sparse.
        if (size := state_count * (transition_count + moment_count)) > MAX_PARAMETERS:
            raise ModelError(
                f"states × (columns × (order + 1))² is about {size:,}, which is past the limit of {MAX_PARAMETERS:,}. "
                "Use fewer states, columns or lags."
            )
        self.template, self.has_single_start = model, not model.list_unset_parameters()
        if state_count == 1 and not model.emission.has_components:
            self.max_auto_starts = 1
        self.base_model = model.replace_unchecked(
            emission=model.emission.initialize_from_data(dataset, state_count),
            transitions=model.transitions.initialize_from_data(dataset, state_count),
            initial=model.initial.initialize_from_data(dataset, state_count),
            roles=dataset.roles,
        )
        if model.initial.is_row_dependent:  # A stationary start refers to the transitions.
            self.base_model = self.base_model.with_groups()
        self.max_lag, self._context_length = model.emission.max_lag, 0
        self._set_dataset(dataset)
        if self.scored_row_count < state_count:
            raise DataError(
                f"The model has {state_count} states, but the data has only {self.scored_row_count} rows that can be "
                "scored. Use fewer states or more data."
            )

    @override
    def __getstate__(self) -> dict[str, object]:
        """Omit the loop from copies, since its arrays belong to this dataset and process."""
        return {name: value for name, value in vars(self).items() if name != "_compiled_loop"}

    def _set_dataset(self, dataset: SequenceDataset) -> None:
        model = self.base_model
        self.engine = create_engine(model, dataset, max_lag=self._context_length, is_reused=True)
        self.dataset, tiles = self.engine.dataset, self.engine.tiles
        self.scored_row_count = count_scored_rows(model.emission, self._context_length, tiles)
        state_count, width = model.n_states, len(dataset.columns) * (tiles.max_lag + 1)
        self.e_step_cost = _INTERPRETER_COST + len(dataset) * state_count * (
            2 + (state_count + width * (width + 6)) / 12
        )

    def _get_parameters(self, model: M) -> HMMParameters:
        if not self._context_length:
            return model.hmm_parameters
        return model.hmm_parameters.with_emission(model.emission, self._context_length)

    def _has_identified_states(self) -> bool:
        """Return whether the user's values or priors give each state a meaning, so that their order must be kept."""
        groups = self.template.get_parameter_groups().values()
        return self.template.final is not None or any(group.distinguishes_states() for group in groups)

    @cached_property
    def _initializer(self) -> Initializer[M]:
        return Initializer(self.template, self.base_model, self.dataset)

    def with_dataset(self, dataset: SequenceDataset) -> Self:
        """Copy the objective onto other rows, keeping the data-dependent priors.

        Parameters
        ----------
        dataset : SequenceDataset
            Rows with the same columns.

        Returns
        -------
        Self
        """
        objective = copy.copy(self)
        vars(objective).pop("_initializer", None)
        objective._set_dataset(dataset)
        return objective

    @override
    def condition_on_lags(self, lag_count: int) -> Self:
        if lag_count <= self.max_lag:
            return self
        objective = copy.copy(self)
        objective._context_length = lag_count
        objective._set_dataset(self.dataset)
        return objective

    @override
    def subsample(self, row_count: int) -> Self:
        return self if row_count >= len(self.dataset) else self.with_dataset(self.dataset.subsample(row_count))

    @override
    def select_extreme_segments(self, model: M) -> Self | None:
        if len(self.dataset) <= self._initializer.row_count or model.n_states == 1:
            return None
        typical_row_count = max(EXTREME_ROW_COUNT, MIN_ROWS_PER_STATE * model.n_states)
        typical_rows = self.dataset.select_sample_rows(typical_row_count, SAMPLE_SEGMENT_COUNT)
        extreme_rows = find_extreme_rows(self._get_parameters(model), self.engine)
        objective = self.with_dataset(self.dataset.take_rows(np.union1d(extreme_rows, typical_rows)))
        objective._incumbent = model
        return objective

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[M]:
        if self.has_single_start:
            yield self.base_model
        if self._incumbent is not None:
            yield from generate_narrow_state_starts(self._initializer, self._incumbent, rng)
        yield from self._initializer.generate_starts(rng)

    @override
    def propose_split_merge(self, model: M, statistics: HMMStatistics, rng: np.random.Generator) -> Iterator[M]:
        return self._initializer.propose_split_merge(model, model.transitions.get_transition_counts(statistics[1]), rng)

    @override
    def run_e_step(self, model: M) -> tuple[float, HMMStatistics]:
        return self.engine.run_e_step(self._get_parameters(model))

    @override
    def compute_log_likelihood(self, model: M) -> float:
        return self.engine.compute_log_likelihood(self._get_parameters(model))

    @override
    def create_compiled_loop(self, is_concurrent: bool) -> CompiledLoop[M, HMMStatistics] | None:
        # A subclass or another engine has an E-step of its own.
        if type(self) is not HMMObjective or type(self.engine) is not TileEngine or self._context_length:
            return None
        tiles = self.engine.tiles
        is_serial = is_concurrent or len(tiles.spans) == 1 or self.e_step_cost < _MIN_TILED_COST
        return self._compiled_loop if is_serial else None

    @cached_property
    def _compiled_loop(self) -> HMMLoop[M] | None:
        model = self.base_model
        is_compilable = model.is_compilable and all(
            each.is_compilable for each in model.get_parameter_groups().values()
        )
        tile = select_loop_tile(model, self.engine.tiles) if is_compilable else None
        return HMMLoop(tile) if tile else None

    @override
    def gains_from_threads(self) -> bool:
        is_long = self.e_step_cost > _INTERPRETER_COST + _MIN_PARALLEL_KERNEL_COST
        return super().gains_from_threads() or (is_long and self.create_compiled_loop(True) is not None)

    @override
    def run_m_step(self, model: M, statistics: HMMStatistics) -> M:
        initial_counts, transition_statistics, emission_statistics = statistics
        emission = model.emission.update_parameters(emission_statistics)
        if isinstance(model.initial, Stationary):
            transitions = model.initial.update_transitions(model.transitions, transition_statistics, initial_counts)
            return model.with_groups(transitions=transitions, emission=emission)
        return model.replace_unchecked(
            initial=model.initial.update_parameters(initial_counts),
            transitions=model.transitions.update_parameters(transition_statistics),
            emission=emission,
        )

    @override
    def compute_log_prior(self, model: M) -> float:
        chain_log_prior = model.initial.compute_log_prior() + model.transitions.compute_log_prior()
        return chain_log_prior + model.emission.compute_log_prior()

    @override
    def to_unconstrained(self, base: M, model: M) -> Floats:
        groups = base.get_parameter_groups()
        return np.concatenate([group.to_unconstrained(getattr(model, name)) for name, group in groups.items()])

    @override
    def from_unconstrained(self, base: M, vector: Floats) -> M:
        reader, groups = create_vector_reader(vector), base.get_parameter_groups()
        if base is self._center:
            steps = dict(zip(groups, (vector[block] for block in self.coordinate_blocks), strict=True))
            groups = {name: group for name, group in groups.items() if np.count_nonzero(steps[name])}
            reader = create_vector_reader(np.concatenate([vector[:0], *(steps[name] for name in groups)]))
        return base.with_groups(**{name: group.from_unconstrained(reader) for name, group in groups.items()})

    @override
    def get_local_objective(self, model: M) -> Self:
        objective, groups = copy.copy(self), model.get_parameter_groups().values()
        offsets = accumulate((len(group.to_unconstrained(group)) for group in groups), initial=0)
        objective._center, objective.coordinate_blocks = model, list(starmap(slice, pairwise(offsets)))
        return objective

    @override
    def compute_gradient(self, base: M, vector: Floats) -> tuple[float, Floats] | None:
        model = self.from_unconstrained(base, vector)
        try:
            log_posterior, gradient = self._differentiate_log_posterior(base, model)
        except NotImplementedError:  # A component has no gradient.
            return None
        return log_posterior, apply_projection_jacobian(self, base, model, vector, gradient)

    def _differentiate_log_posterior(self, base: M, model: M) -> tuple[float, Floats]:
        """Return the log posterior of `model`, and its gradient with respect to ``to_unconstrained(base, model)``."""
        log_likelihood, statistics = self.run_e_step(model)
        chain_gradient = compute_chain_gradient(base, model, statistics)
        emission_gradient = base.emission.compute_gradient(model.emission, statistics[2])
        return log_likelihood + self.compute_log_prior(model), np.concatenate([chain_gradient, emission_gradient])

    @override
    def escape_boundary(self, model: M, statistics: HMMStatistics) -> M | None:
        updated_model = self.run_m_step(model, statistics)
        groups = updated_model.get_parameter_groups()
        raised_groups = {name: group.escape_boundary(getattr(model, name)) for name, group in groups.items()}
        if all(raised_groups[name] is group for name, group in groups.items()):
            return None
        return updated_model.with_groups(**raised_groups)

    @override
    def compute_occupancy(self, model: M, statistics: HMMStatistics) -> Occupancy:
        counts = model.transitions.get_transition_counts(statistics[1])
        outgoing_counts = counts.sum(axis=1)
        self_transition_probs = counts.diagonal() / np.where(outgoing_counts == 0, 1, outgoing_counts)
        return Occupancy(model.initial.get_counts(statistics[0]) + counts.sum(axis=0), self_transition_probs)

    @override
    def list_diagnostics(self, model: M, statistics: HMMStatistics) -> list[Diagnostic]:
        row_counts, self_transition_probs = self.compute_occupancy(model, statistics)
        advice = "no row belongs to it. Use fewer states, or other starting values."
        empty_states = [
            Diagnostic(Message(t"State {model.names[state]:state} is empty: {advice}"))
            for state in np.flatnonzero(row_counts < 0.5)
        ]
        names = [format_name(name) for name in model.names]
        return empty_states + model.emission.list_diagnostics(statistics[2], self_transition_probs, names)

    @override
    def finalize_model(self, model: M) -> M:
        # Sort exchangeable states by the posterior mean of the first column.
        if self.has_single_start or model.n_states == 1 or self._has_identified_states():
            return model
        sample = self.dataset.subsample(_SORTING_SAMPLE_ROWS)
        sort_keys = model.emission.compute_sort_key(PackedBatch(sample))[: len(sample)]
        observed_mask = ~np.isnan(sort_keys)
        weights = model.smooth(replace(sample, input_positions=None)).probs[observed_mask]
        totals = weights.sum(axis=0)
        means = np.where(totals > 1e-6, sort_keys[observed_mask] @ weights / (totals + (totals == 0)), np.inf)
        order = np.argsort(means, kind="stable").tolist()
        return model if order == sorted(order) else model.reorder(order).replace_unchecked(states=model.states)
