"""The engine for one short sequence, on which preparing tiles would take longer than the recursions."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import cast, override

import numpy as np

from latentia.backends.cpu.hmm.banded import find_diagonal_offsets
from latentia.backends.cpu.hmm.transition_operator import TransitionOperator
from latentia.backends.semirings import MAX_PLUS, SCALED, select_semiring
from latentia.core.arrays import Floats, Ints
from latentia.data.dataset import SequenceDataset
from latentia.emissions.compiled import CompiledEmission
from latentia.inference.hmm import tiles
from latentia.inference.hmm.engine import TileEngine
from latentia.inference.hmm.outputs import RowResults
from latentia.inference.hmm.parameters import HMMParameters
from latentia.inference.hmm.tiles import Tiles
from latentia.jit.numba_internals import specialize_kernel
from latentia.jit.simd import MAX_WIDTH, WIDTH

# Beyond this many rows, tiles are faster unless the chain mixes quickly and there is too little work for two threads.
_MAX_ROW_COUNT, _MAX_SELF_PROBABILITY = 4096, 0.98
_MIN_VITERBI_LANE_ROWS = 3 * MAX_WIDTH

type _Kernel = Callable[[Floats, int, Floats | None, Ints | None], float]


class SequenceKernels:
    """The compiled operations of one model. Create it with `create_sequence_kernels`.

    Parameters
    ----------
    parameters : HMMParameters
        The model.
    kernel, emission_arrays : SequenceKernel, object
        The result of `CompiledEmission.get_sequence_kernel`.
    """

    def __init__(self, parameters: HMMParameters, kernel: Callable[..., float], emission_arrays: object) -> None:
        self.parameters, self._kernel, self._emission_arrays = parameters, kernel, emission_arrays

    def is_faster(self, row_count: int) -> bool:
        """Test whether the kernels are faster than tiles on a sequence for which `is_short_sequence` is true.

        Parameters
        ----------
        row_count : int
            Length of the sequence.

        Returns
        -------
        bool
        """
        return row_count < _MAX_ROW_COUNT or (
            self._mixes_quickly and not tiles.needs_threads(row_count, len(self.parameters.initial))
        )

    @cached_property
    def _mixes_quickly(self) -> bool:
        matrix = self.parameters.transitions.get_matrix()
        return select_semiring(matrix) == SCALED and bool(matrix.diagonal().max() <= _MAX_SELF_PROBABILITY)

    @cached_property
    def min_viterbi_lane_rows(self) -> int:
        """The length from which decoding uses all lanes. Best paths merge sooner than sums over paths converge."""
        row_count = max(_MIN_VITERBI_LANE_ROWS, 2 * len(self.parameters.initial))
        return min(row_count if self._mixes_quickly else _MAX_ROW_COUNT, tiles.TILE_LIMITS.min_parallel_row_count)

    @cached_property
    def run_forward(self) -> _Kernel:
        """The kernel with the chain bound, for the likelihood."""
        return self._bind_chain(select_semiring(self.parameters.transitions.get_matrix()), None, None)

    @cached_property
    def run_smoother(self) -> _Kernel:
        """The kernel with the chain bound, for smoothing."""
        return self._bind_chain(select_semiring(self.parameters.transitions.get_matrix()), np.empty((0, 0)), None)

    @cached_property
    def run_viterbi(self) -> _Kernel:
        """The kernel with the chain bound, for decoding."""
        return self._bind_chain(MAX_PLUS, None, np.empty(0, np.int64))

    def _bind_chain(self, semiring: int, probs: Floats | None, states: Ints | None) -> _Kernel:
        """Select the signature with these outputs now, because Numba's dispatch would take a tenth of a call."""
        matrix, values = self.parameters.transitions.get_matrix(), np.empty((0, 0))
        values.setflags(write=False)
        with np.errstate(divide="ignore"):
            forward, backward = TransitionOperator(matrix if semiring == SCALED else np.log(matrix), semiring).oriented
        arguments = self._emission_arrays, (semiring, self.parameters.log_initial, *forward, *backward)
        return partial(specialize_kernel(self._kernel, (*arguments, values, WIDTH, probs, states)), *arguments)


def create_sequence_kernels(parameters: HMMParameters) -> SequenceKernels | None:
    """Prepare a model for `ShortSequenceEngine`.

    Parameters
    ----------
    parameters : HMMParameters
        The components of a model for which `is_compilable` is true.

    Returns
    -------
    SequenceKernels or None
        None unless the emission and the transitions are compilable too.
    """
    emission, transitions = parameters.emission, parameters.transitions
    if not (emission.is_compilable and transitions.is_compilable):
        return None
    if find_diagonal_offsets(transitions.get_matrix()) is not None:  # The banded kernel is faster.
        return None
    prepared = cast("CompiledEmission[object, object]", emission).get_sequence_kernel()
    return SequenceKernels(parameters, *prepared) if prepared else None


def is_short_sequence(dataset: SequenceDataset, state_count: int) -> bool:
    """Test whether `ShortSequenceEngine` accepts a dataset.

    Parameters
    ----------
    dataset, state_count
        The data, and the number of states.

    Returns
    -------
    bool
    """
    values = dataset.values
    return (
        len(dataset.sequence_offsets) == 2
        and len(values) * state_count + values.size <= tiles.TILE_LIMITS.max_short_cell_count
        and not (dataset.store or dataset.device or dataset.levels[0])
        and dataset.labels is None
    )


class ShortSequenceEngine(TileEngine):
    """Runs the likelihood, smoothing or decoding in one kernel. Anything irregular runs again on tiles.

    Parameters
    ----------
    kernels : SequenceKernels
        The model's kernels.
    dataset : SequenceDataset
        Data for which `is_short_sequence` is true.
    """

    def __init__(self, kernels: SequenceKernels, dataset: SequenceDataset) -> None:
        self.dataset, self._kernels, self._values = dataset, kernels, np.ascontiguousarray(dataset.values, float)

    @property
    def _lane_count(self) -> int:
        return 1 if len(self._values) < tiles.TILE_LIMITS.min_parallel_row_count else WIDTH

    @cached_property
    @override
    def tiles(self) -> Tiles:  # type: ignore[override]
        parameters = self._kernels.parameters
        return Tiles(self.dataset, len(parameters.initial), parameters.emission.max_lag, parameters.transitions)

    @override
    def compute_log_likelihood(self, parameters: HMMParameters) -> float:
        if parameters is self._kernels.parameters:
            log_likelihood = self._kernels.run_forward(self._values, self._lane_count, None, None)
            if math.isfinite(log_likelihood):
                return log_likelihood
        return super().compute_log_likelihood(parameters)

    @override
    def smooth(self, parameters: HMMParameters, with_pairs: bool = False) -> RowResults:
        if parameters is self._kernels.parameters and not with_pairs:
            probs = np.empty((len(self._values), len(parameters.initial)))
            log_likelihood = self._kernels.run_smoother(self._values, self._lane_count, probs, None)
            if math.isfinite(log_likelihood):
                return log_likelihood, [probs]
        return super().smooth(parameters, with_pairs)

    @override
    def decode(self, parameters: HMMParameters) -> RowResults:
        if parameters is self._kernels.parameters:
            states = np.empty(len(self._values), np.int64)
            lane_count = 1 if len(states) < self._kernels.min_viterbi_lane_rows else WIDTH
            log_prob = self._kernels.run_viterbi(self._values, lane_count, None, states)
            if math.isfinite(log_prob):
                return log_prob, [states]
        return super().decode(parameters)
