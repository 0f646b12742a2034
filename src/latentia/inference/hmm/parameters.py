"""The components of an HMM, as the recursions take them."""

from copy import copy
from typing import override

import numpy as np

from latentia.backends.cpu.hmm.transition_operator import TransitionOperator
from latentia.backends.semirings import MAX_PLUS, SCALED, select_semiring
from latentia.core.arrays import Floats, Ints
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.parameters.group import Statistics
from latentia.transitions.base import Transitions
lazy from latentia.transitions.row_initial import RowInitial

# The additive statistics of the initial distribution (its expected counts, unless it depends on the first row), of the
# transitions and of the emission.
type HMMStatistics = tuple[Statistics, object, object]


class HMMParameters:
    """The three components of an HMM, with every parameter set.

    Parameters
    ----------
    initial : ndarray of shape (K,)
        Initial probabilities.
    transitions : Transitions
        Transition model.
    emission : Emission
        Emission model.
    context_length : int, default 0
        Score only the rows that follow this many complete rows, to compare models of different orders.
    row_initial : RowInitial, optional
        An initial distribution that differs between sequences. `initial` is then uniform over the states, and the
        ratio of the two multiplies the densities of each first row.
    """

    def __init__(
        self,
        initial: Floats,
        transitions: Transitions,
        emission: Emission,
        context_length: int = 0,
        row_initial: RowInitial | None = None,
    ) -> None:
        self.initial, self.transitions, self.emission = initial, transitions, emission
        self.context_length, self.row_initial = context_length, row_initial
        self.log_initial = np.log(initial, out=np.full(len(initial), -np.inf), where=initial > 0)
        self._constant_operators: dict[bool, TransitionOperator] = {}

    @override
    def __getstate__(self) -> dict[str, object]:
        """Omit the operators, which must not be copied."""
        return self.__dict__ | {"_constant_operators": {}}

    def with_emission(self, emission: Emission, context_length: int) -> HMMParameters:
        """Copy these parameters with the same Markov chain.

        Parameters
        ----------
        emission, context_length
            The replacements.

        Returns
        -------
        HMMParameters
        """
        parameters = copy(self)
        parameters.emission, parameters.context_length = emission, context_length
        return parameters

    def compute_initial_log_ratios(self, batch: PackedBatch) -> tuple[Ints, Floats]:
        """Compare `row_initial`, which must be set, with `initial` at the rows of a batch that start a sequence.

        Parameters
        ----------
        batch : PackedBatch
            The rows.

        Returns
        -------
        indices, log_ratios : ndarray of shapes (n,) and (K, n)
            The packed indices of those rows, and the logarithm of `row_initial` / `initial`.
        """
        assert self.row_initial is not None
        indices, log_probs = self.row_initial.compute_log_probs(batch)
        return indices, (log_probs + np.log(len(log_probs))).repeat(len(self.initial) // len(log_probs), axis=0)

    def compute_initial_probs(self, dataset: SequenceDataset) -> Floats:
        """Compute the distribution of each sequence's first state.

        Parameters
        ----------
        dataset : SequenceDataset
            The sequences.

        Returns
        -------
        ndarray of shape (sequences, K), or (K,) without `row_initial`
        """
        if self.row_initial is None:
            return self.initial
        first_rows = PackedBatch(dataset.take_rows(dataset.sequence_offsets[:-1]))
        return np.asarray(self.initial * np.exp(self.compute_initial_log_ratios(first_rows)[1].T))

    def create_operator(
        self, batch: PackedBatch, is_viterbi: bool, backward_message: Floats | None = None
    ) -> TransitionOperator:
        """Prepare the transitions into the rows of a batch for the CPU kernels. A constant operator is cached.

        Parameters
        ----------
        batch : PackedBatch
            Rows that the transitions enter.
        is_viterbi : bool
            Whether to maximize over paths in place of summing.
        backward_message : ndarray of shape (K,), optional
            Log message that enters the batch from the rows after it.

        Returns
        -------
        TransitionOperator
            The matrices, in the fastest semiring that is exact for them.
        """
        if is_viterbi in self._constant_operators:
            return self._constant_operators[is_viterbi]
        transitions = self.transitions
        if is_viterbi:
            semiring = MAX_PLUS
        else:
            matrices = transitions.compute_matrices(batch)
            semiring = select_semiring(matrices, backward_message if transitions.is_time_varying else None)
        if semiring != SCALED:
            matrices = transitions.compute_log_matrices(batch)
        operator = TransitionOperator(matrices, semiring)
        return operator if transitions.is_time_varying else self._constant_operators.setdefault(is_viterbi, operator)


def stack_matrices(matrices: Floats) -> Floats:
    """Copy transition matrices to one array type, so that a kernel needs only one compiled signature.

    Parameters
    ----------
    matrices : ndarray of shape (K, K) or (K, K, size)
        Result of `compute_matrices` or `compute_log_matrices`.

    Returns
    -------
    ndarray of shape (K, K, 1 or size)
        A writable, C-contiguous copy.
    """
    return np.array(matrices[:, :, None] if matrices.ndim == 2 else matrices, order="C")
