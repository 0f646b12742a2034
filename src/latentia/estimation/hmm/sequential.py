"""The objective of the models that run on the sequential engine."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Self, override

import numpy as np

from latentia.core.errors import CollapseError
from latentia.data.dataset import SequenceDataset
from latentia.estimation.em import EMOptimizer, EMRun
from latentia.estimation.hmm.labels import LabeledObjective
from latentia.estimation.hmm.objective import HMMObjective
from latentia.inference.hmm.parameters import HMMStatistics
from latentia.models.hmm import HMM
from latentia.models.hmm_structure import MAX_STATES
from latentia.transitions.semi_markov import SemiMarkov

_MIN_SAMPLE_ROWS, _MARKOV_SAMPLE_ROWS = 2048, 1 << 15
_MARKOV_UPDATES, _MAX_SHORT_DWELL_TIME = 40, 12


class SequentialObjective[M: HMM](HMMObjective[M]):
    """Baum-Welch for semi-Markov chains, sparse matrices and final weights. The arguments are `HMMObjective`'s."""

    @override
    def _set_dataset(self, dataset: SequenceDataset) -> None:
        super()._set_dataset(dataset)
        state_count, width = self.base_model.n_states, len(dataset.columns) * (self.engine.tiles.max_lag + 1)
        chain_cost = 150 if isinstance(self.base_model.transitions, SemiMarkov) else 50
        self.e_step_cost = 4e5 + len(dataset) * state_count * (chain_cost + width * (width + 6) / 12)

    @override
    def subsample(self, row_count: int) -> Self:
        # A segment would end in an arbitrary state, and short segments would cut the long visits.
        if self.base_model.final is not None or (row_count := max(row_count, _MIN_SAMPLE_ROWS)) >= len(self.dataset):
            return self
        return self.with_dataset(self.dataset.subsample(row_count, max(row_count // (2 * _MIN_SAMPLE_ROWS), 1)))

    @override
    def select_extreme_segments(self, model: M) -> None:
        return None

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[M]:
        model = self.base_model
        if model.n_states > MAX_STATES:  # Clustering would take time and memory quadratic in the states.
            uniform = model.initial.replace_unchecked(probs=np.full(model.n_states, 1 / model.n_states))
            yield model.with_groups(initial=uniform) if model.initial.probs is None else model
        elif isinstance(model.transitions, SemiMarkov) and not self.has_single_start:
            yield from self._refine_starts(super().generate_starts(rng))
        else:
            yield from super().generate_starts(rng)

    @override
    def propose_split_merge(self, model: M, statistics: HMMStatistics, rng: np.random.Generator) -> Iterator[M]:
        if model.final is not None or not isinstance(model.transitions, SemiMarkov):
            return iter(())  # The structure gives each state its role.
        return self._refine_starts(super().propose_split_merge(model, statistics, rng))

    @cached_property
    def _markov_objective(self) -> HMMObjective[HMM]:
        model = self.base_model
        return HMMObjective(HMM(model.n_states, model.emission), self.dataset.subsample(_MARKOV_SAMPLE_ROWS, 8))

    def _refine_starts(self, starts: Iterator[M]) -> Iterator[M]:
        """Fit each start as a Markov chain first, which is far cheaper.

        A partition's noise cuts visits short. Geometric durations recover from that, but narrow ones do not. Where
        visits are short anyway, their durations may be what defines the states, so the start itself is tried too.
        """
        transitions, state_count = self.base_model.transitions, self.base_model.n_states
        assert isinstance(transitions, SemiMarkov)
        identity, uniform = np.eye(state_count), np.full(state_count, 1 / state_count)
        matrix = 0.8 * identity + 0.2 * (uniform if transitions.matrix is None else transitions.matrix)
        for start in starts:
            has_long_visits = False
            with suppress(CollapseError):
                emission = start.emission.fix_parameters(self._given_names) if self._given_names else start.emission
                run: EMRun[HMM, HMMStatistics] = EMRun(HMM(state_count, emission, matrix, uniform))
                optimizer = EMOptimizer(self._markov_objective, run, lambda _: None)
                refined = optimizer.maximize_objective(_MARKOV_UPDATES, 1e-6).model
                has_long_visits = float(np.median(refined.dwell_times())) > _MAX_SHORT_DWELL_TIME
                yield start.with_groups(
                    transitions=transitions.initialize_from_matrix(refined.transitions.get_matrix()),
                    emission=refined.emission.copy_fixed_masks(start.emission),
                )
            if not has_long_visits:
                yield start

    @property
    def _given_names(self) -> list[str]:
        return self.template.emission.get_parameter_names()


class LabeledSequentialObjective[M: HMM](SequentialObjective[M], LabeledObjective[M]):
    """`SequentialObjective` on data with labels. The arguments are `LabeledObjective`'s."""

    @override
    def _refine_starts(self, starts: Iterator[M]) -> Iterator[M]:
        return starts  # The labels have placed the states already.
