"""Inference for an emission that depends on earlier states: it runs on their histories, and reports the states."""

import math
from functools import cached_property
from typing import override

import numpy as np

from latentia.backends.cpu.hmm.history import run_history_backward, run_history_forward
from latentia.core.arrays import Floats
from latentia.data.batch import PackedBatch
from latentia.inference.hmm.engine import Engine
from latentia.inference.hmm.forward_backward import compute_emission_statistics, compute_row_log_densities
from latentia.inference.hmm.outputs import RowResults
from latentia.inference.hmm.parameters import HMMParameters, HMMStatistics, stack_matrices
from latentia.numerics.histories import find_constant_histories, sum_histories
from latentia.transitions.history import HistoryTransitions

_MAX_DIRECT_CELLS = 1 << 24  # Rows × histories that one pass holds in memory. More run in tiles.


class ExpandedEngine(Engine):
    """An engine that takes and returns quantities per state, and computes them per history.

    Data in memory runs through kernels that visit only the possible transitions. Other data, and any whose
    probabilities would underflow there, runs through `engine`.

    Parameters
    ----------
    engine : Engine
        The data, prepared for the chain of histories.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self.dataset, self.tiles = engine, engine.dataset, engine.tiles

    @override
    def compute_log_likelihood(self, parameters: HMMParameters) -> float:
        expanded = expand_parameters(parameters)
        if result := self._run_directly(parameters, expanded, with_posteriors=False):
            return result[0]
        return self._engine.compute_log_likelihood(expanded)

    @override
    def filter(self, parameters: HMMParameters) -> RowResults:
        log_likelihood, (probs, predicted, log_densities) = self._engine.filter(expand_parameters(parameters))
        arrays = [sum_histories(array, len(parameters.initial)) for array in (probs, predicted)]
        return log_likelihood, [*arrays, log_densities]

    @override
    def smooth(self, parameters: HMMParameters, with_pairs: bool = False) -> RowResults:
        expanded, state_count = expand_parameters(parameters), len(parameters.initial)
        if result := self._run_directly(parameters, expanded, with_posteriors=True):
            log_likelihood, probs = result[0], result[1].T[: len(self.dataset)]
        else:
            log_likelihood, (probs,) = self._engine.smooth(expanded)
        arrays = [sum_histories(probs, state_count)]
        if with_pairs:  # A history includes the previous state.
            pair_probs = sum_histories(probs, state_count**2).reshape(-1, state_count, state_count).mT.copy()
            pair_probs[self.dataset.sequence_offsets[:-1]] = 0
            arrays.append(pair_probs)
        return log_likelihood, arrays

    @override
    def decode(self, parameters: HMMParameters) -> RowResults:
        log_prob, (histories,) = self._engine.decode(expand_parameters(parameters))
        return log_prob, [histories // len(parameters.initial) ** parameters.emission.state_lag]

    @override
    def run_e_step(self, parameters: HMMParameters) -> tuple[float, HMMStatistics]:
        expanded, row_initial = expand_parameters(parameters), parameters.row_initial
        if result := self._run_directly(parameters, expanded, with_posteriors=True):
            (log_likelihood, weights, pair_probs), batch = result, self._batch
            initial = (
                row_initial.compute_statistics(batch, weights)
                if row_initial
                else weights[:, self.dataset.sequence_offsets[:-1]].sum(axis=1)
            )
            transitions = parameters.transitions.compute_statistics(batch, pair_probs)
            emission = compute_emission_statistics(expanded, batch, weights)
        else:
            log_likelihood, (initial, transitions, emission) = self._engine.run_e_step(expanded)
        if not row_initial:
            initial = sum_histories(np.asarray(initial), len(parameters.initial))
        return log_likelihood, (initial, transitions, emission)

    @cached_property
    def _batch(self) -> PackedBatch:
        return PackedBatch(self.dataset)

    @np.errstate(invalid="ignore")
    def _run_directly(
        self, parameters: HMMParameters, expanded: HMMParameters, with_posteriors: bool
    ) -> tuple[float, Floats, Floats] | None:
        """Return the log-likelihood, the histories' weights and the states' pair probabilities, if that is exact."""
        row_count, history_count = len(self.dataset), len(expanded.initial)
        if self.dataset.store or row_count * history_count > _MAX_DIRECT_CELLS:
            return None
        batch, transitions = self._batch, parameters.transitions
        likelihoods = np.empty((history_count, batch.size))
        compute_row_log_densities(expanded, batch, likelihoods)
        shifts = likelihoods.max(axis=0)
        np.exp(np.subtract(likelihoods, shifts, out=likelihoods), out=likelihoods)
        matrices = stack_matrices(transitions.compute_matrices(batch))
        alpha, norms = np.empty((row_count, history_count // len(matrices))), np.empty(row_count)
        arguments = expanded.initial, matrices, likelihoods, batch.start_mask, alpha, norms
        log_likelihood = run_history_forward(*arguments) + float(shifts[:row_count].sum())
        if not math.isfinite(log_likelihood):
            return None
        pair_probs = np.zeros(matrices.shape)
        if with_posteriors:
            run_history_backward(*arguments, pair_probs)
            likelihoods[:, row_count:] = 0
        return log_likelihood, likelihoods, pair_probs if transitions.is_time_varying else pair_probs[:, :, 0]


def expand_parameters(parameters: HMMParameters) -> HMMParameters:
    """Create the equivalent HMM whose states are histories.

    The states before a sequence affect no scored row, so they are taken to equal its first state. Each path of states
    then corresponds to exactly one path of histories, which makes the Viterbi path exact.

    Parameters
    ----------
    parameters : HMMParameters
        A model whose emission has a positive `state_lag`.

    Returns
    -------
    HMMParameters
    """
    state_count, lag = len(parameters.initial), parameters.emission.state_lag
    initial = np.zeros(state_count ** (lag + 1))
    initial[find_constant_histories(state_count, lag)] = parameters.initial
    transitions, emission = HistoryTransitions(parameters.transitions, state_count, lag), parameters.emission
    return HMMParameters(
        initial, transitions, emission.expand_states(), parameters.context_length, row_initial=parameters.row_initial
    )
