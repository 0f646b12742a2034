"""The objective of a mixture model."""

import math
from typing import override

import numpy as np

from latentia.core.arrays import Floats
from latentia.estimation.hmm.objective import HMMObjective
from latentia.inference.hmm.memoryless import compute_mixture_log_likelihood, run_mixture_e_step
from latentia.inference.hmm.parameters import HMMStatistics
from latentia.models.mixture import MixtureModel


class MixtureObjective(HMMObjective[MixtureModel]):
    """EM for independent rows, which needs no forward-backward recursions."""

    @override
    def run_e_step(self, model: MixtureModel) -> tuple[float, HMMStatistics]:
        log_likelihood, counts, emission_statistics = run_mixture_e_step(self._get_parameters(model), self.engine.tiles)
        if not math.isfinite(log_likelihood):
            return super().run_e_step(model)  # The recursions raise an error that names the row.
        return log_likelihood, (np.zeros_like(counts), to_transition_counts(counts), emission_statistics)

    @override
    def compute_log_likelihood(self, model: MixtureModel) -> float:
        return compute_mixture_log_likelihood(self._get_parameters(model), self.engine.tiles)


def to_transition_counts(state_counts: Floats) -> Floats:
    """Compute the expected transition counts between independent rows.

    Parameters
    ----------
    state_counts : ndarray of shape (states,)
        Expected number of rows in each state.

    Returns
    -------
    ndarray of shape (states, states)
    """
    return np.outer(state_counts / max(state_counts.sum(), 1), state_counts)
