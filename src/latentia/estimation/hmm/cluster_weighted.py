"""The objective of a cluster-weighted model."""

import math
from functools import cached_property
from typing import cast, override

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError
from latentia.data.roles import format_name
from latentia.estimation.hmm.initialization import Initializer
from latentia.estimation.hmm.mixture import to_transition_counts
from latentia.estimation.hmm.objective import HMMObjective
from latentia.inference.hmm.memoryless import compute_conditional_log_likelihood, run_joint_e_step
from latentia.inference.hmm.parameters import HMMStatistics
from latentia.models.cluster_weighted import ClusterWeighted
from latentia.transitions.gate import GateStatistics


class ClusterWeightedObjective(HMMObjective[ClusterWeighted]):
    """EM on the joint density p(y, x) of a row y and its lags x, over the rows that p(y | x) scores."""

    @override
    def run_e_step(self, model: ClusterWeighted) -> tuple[float, HMMStatistics]:
        log_likelihood, counts, context_statistics, emission_statistics = run_joint_e_step(
            self._get_parameters(model), self.engine.tiles
        )
        if not math.isfinite(log_likelihood):
            raise DataError("Some row is too far from every cluster to have a density. Use other starting values.")
        gate_statistics = to_transition_counts(counts), context_statistics
        return log_likelihood, (np.zeros_like(counts), gate_statistics, emission_statistics)

    @override
    def compute_log_likelihood(self, model: ClusterWeighted) -> float:
        return self.run_e_step(model)[0]

    @override
    def get_reported_log_likelihood(self, model: ClusterWeighted, log_likelihood: float) -> float:
        return compute_conditional_log_likelihood(self._get_parameters(model), self.engine.tiles)

    @cached_property
    @override
    def _initializer(self) -> Initializer[ClusterWeighted]:
        return _ClusterWeightedInitializer(self.template, self.base_model, self.dataset)

    @override
    def list_diagnostics(self, model: ClusterWeighted, statistics: HMMStatistics) -> list[Diagnostic]:
        if diagnostics := super().list_diagnostics(model, statistics):
            return diagnostics
        context_statistics = cast(GateStatistics, statistics[1])[1]
        self_transition_probs = self.compute_occupancy(model, statistics).self_transition_probs
        names = [format_name(name) for name in model.names]
        return model.context.list_diagnostics(context_statistics, self_transition_probs, names)


class _ClusterWeightedInitializer(Initializer[ClusterWeighted]):
    """Also fits the distribution of the lags to each start's state weights."""

    @override
    def fit_weights(self, weights: Floats, matrix: Floats, rng: np.random.Generator) -> ClusterWeighted:
        model = super().fit_weights(weights, matrix, rng)
        gate = model.transitions
        given_names = self.template.context.get_parameters() if self.template.list_unset_parameters() else {}
        context = gate.context.fix_parameters(given_names)
        context = context.update_parameters(context.compute_statistics(gate.get_lag_batch(self.batch), weights))
        return model.with_groups(transitions=gate.replace_unchecked(context=context.copy_fixed_masks(gate.context)))
