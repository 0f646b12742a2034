"""Run the switching kernels over a dataset: in windows of bounded size, with groups of sequences in parallel."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.kalman_step import UNLOADED
from latentia.backends.cpu.kalman.layout import SUCCESS, Outputs, Workspace
from latentia.backends.cpu.kalman.workspace import EMPTY, NO_RECORD_INDEX, allocate_padded, allocate_workspace
from latentia.backends.cpu.switching.backward import simulate_regimes, smooth_regimes
from latentia.backends.cpu.switching.forward import RowOutputs, Scratch, filter_regimes
from latentia.backends.cpu.switching.mixtures import Mixtures
from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.threads import parallel_map
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.inference.innovations import get_gate_thresholds
from latentia.inference.kalman.filter_pass import raise_for_status
from latentia.inference.row_window import RowWindow
from latentia.inference.switching.protocols import SwitchingSystem
from latentia.jit.row_builder import pad_size

_MAX_WINDOW_CELLS = 1 << 21  # Entries of the regimes' matrices in one window.
_MAX_WINDOW_ROWS = 1 << 13
_NO_OUTPUTS = Outputs._make([*[EMPTY] * 7, NO_RECORD_INDEX, EMPTY])


class Continuation(NamedTuple):
    """What a pass needs of the earlier rows of each sequence.

    Attributes
    ----------
    states : Mixtures
    origins : ndarray of shape (sequences,)
        The time index of the next row.
    last_inputs : ndarray of shape (sequences, inputs), or None
        The inputs of the last row, which transitions with a lag read.
    """

    states: Mixtures
    origins: Ints
    last_inputs: Floats | None


def allocate_mixtures(count: int, regime_count: int, n: int) -> Mixtures:
    """Allocate mixtures of zeros.

    Parameters
    ----------
    count, regime_count, n : int
        Length of the first axis, and the numbers of regimes and of states.

    Returns
    -------
    Mixtures
    """
    return Mixtures._make(np.zeros((count, regime_count, *shape)) for shape in ((), (n,), (n, n)))


@dataclass
class SwitchingPass:
    """One run of the IMM or Kim filter over a dataset.

    Attributes
    ----------
    model : SwitchingSystem
    dataset : SequenceDataset
    is_imm : bool
    continuation : Continuation, optional
        Given if the sequences continue earlier ones.
    gate : float, optional
    """

    model: SwitchingSystem
    dataset: SequenceDataset
    is_imm: bool
    continuation: Continuation | None = None
    gate: float | None = None

    def __post_init__(self) -> None:
        self.state_count, self.column_count = self.model.get_dimensions(self.dataset)
        self.regime_count = len(self.model.regimes)
        self._origins = None if self.continuation is None else self.continuation.origins
        cell_count = self.regime_count * ((self.state_count + self.column_count) ** 2 + self.regime_count)
        self._max_window_rows = max(min(_MAX_WINDOW_ROWS, _MAX_WINDOW_CELLS // cell_count), 1)

    def allocate_outputs(self, row_count: int, has_moments: bool, has_predictions: bool) -> RowOutputs:
        """Allocate the outputs of `run_filter`.

        Parameters
        ----------
        row_count : int
        has_moments, has_predictions : bool
            Whether to store the filtered moments, and each branch's prediction.

        Returns
        -------
        RowOutputs
        """
        n, d, regime_count = self.state_count, self.column_count, self.regime_count
        moments = (np.empty((row_count * has_moments, *shape)) for shape in ((regime_count,), (n,), (n, n)))
        branch_shape = regime_count ** (1 if self.is_imm else 2), row_count * has_predictions
        branches = (np.zeros((*branch_shape, *shape)) for shape in ((), (d + n,), (d * d,), (n * n,)))
        return RowOutputs._make([np.empty(row_count), np.empty(row_count, bool), *moments, *branches])

    def run_filter(
        self, has_moments: bool = False, has_predictions: bool = False, history: Mixtures | None = None
    ) -> tuple[RowOutputs, Continuation]:
        """Filter all sequences.

        Parameters
        ----------
        has_moments, has_predictions : bool
            See `allocate_outputs`.
        history : Mixtures, optional
            Receives each row's mixture.

        Returns
        -------
        outputs : RowOutputs
            In the dataset's row order.
        final : Continuation
        """
        dataset, offsets, states = self.dataset, self.dataset.sequence_offsets, self._copy_initial_states()
        out = self.allocate_outputs(len(dataset), has_moments, has_predictions)
        stored = history or allocate_mixtures(0, self.regime_count, self.state_count)
        thresholds = get_gate_thresholds(self.gate, self.column_count)

        def filter_group(sequences: slice) -> None:
            group_states, scratch = Mixtures._make(array[sequences] for array in states), self.allocate_scratch()
            for window in self._list_windows(sequences):
                rows, is_continuation = slice(window.start, window.stop), window.start > offsets[sequences.start]
                # The kernel needs contiguous arrays, and the predictions have the rows on their second axis.
                parts = [*(array[rows] for array in out[:5]), *(np.ascontiguousarray(a[:, rows]) for a in out[5:])]
                scratch.layouts[:, 0] = UNLOADED
                status, row = filter_regimes(
                    window.rows.to_floats().copy(), window.rows.sequence_offsets.copy(),
                    bool(is_continuation or self.continuation), self.is_imm, *self.evaluate_window(window), thresholds,
                    group_states, Mixtures._make(array[rows] for array in stored), RowOutputs._make(parts), scratch,
                )  # fmt: skip
                if status != SUCCESS:
                    raise_for_status(status, window.get_row_number(row), None)
                for array, part in zip(out[5:], parts[5:], strict=True):
                    array[:, rows] = part

        parallel_map(filter_group, self._groups)
        last_inputs = None if dataset.inputs is None else dataset.inputs[offsets[1:] - 1]
        origins = np.diff(offsets) if self._origins is None else np.diff(offsets) + self._origins
        return out, Continuation(states, origins, last_inputs)

    def run_smoother(self, paths: Floats, uniforms: Floats) -> tuple[RowOutputs, Floats]:
        """Filter and smooth all sequences.

        Parameters
        ----------
        paths, uniforms : ndarray of shape (paths, rows, n) and (paths, rows)
            Standard normal and uniform draws, if paths are to be sampled.

        Returns
        -------
        outputs : RowOutputs
            With smoothed `probs`, `means` and `covariances`.
        paths : ndarray of shape (paths, rows, n)
        """
        n, regime_count, offsets = self.state_count, self.regime_count, self.dataset.sequence_offsets
        history = allocate_mixtures(len(self.dataset), regime_count, n)
        filtered, out = self.run_filter(history=history)[0], self.allocate_outputs(len(self.dataset), True, False)

        def smooth_group(sequences: slice) -> None:
            window = RowWindow(self.dataset, int(offsets[sequences.start]), int(offsets[sequences.stop]), self._origins)
            rows = slice(window.start, window.stop)
            group_paths = np.ascontiguousarray(paths[:, rows])
            smooth_regimes(
                window.rows.sequence_offsets.copy(), *self.evaluate_window(window),
                Mixtures._make(array[rows] for array in history), out.probs[rows], out.means[rows],
                out.covariances[rows], group_paths, np.ascontiguousarray(uniforms[:, rows]),
                np.zeros((2, len(paths)), np.int64), allocate_mixtures(regime_count, regime_count, n),
                allocate_padded(4 * n + 2, pad_size(2 * n)), self._allocate_factor(), np.full((2, 2 * n), -1.0),
            )  # fmt: skip
            paths[:, rows] = group_paths

        parallel_map(smooth_group, self._groups)
        return out._replace(log_densities=filtered.log_densities, rejected=filtered.rejected), paths

    def simulate_paths(self, path_count: int, rng: np.random.Generator) -> tuple[Ints, Floats, Floats]:
        """Simulate the dataset's rows, ignoring their observations.

        Parameters
        ----------
        path_count : int
        rng : Generator

        Returns
        -------
        regimes, states, observations : ndarray of shape (paths, rows, ...)
        """
        log_probs, means, roots = self._copy_initial_states()
        window, sequences = RowWindow.from_start(self.dataset, origins=self._origins), np.arange(len(means))
        start_regimes = (log_probs + rng.gumbel(size=(path_count, *log_probs.shape))).argmax(axis=2)
        draws = rng.standard_normal((path_count, len(means), self.state_count))
        starts = means[sequences, start_regimes] + np.vecmat(draws, roots[sequences, start_regimes])
        shape, (systems, log_matrices) = (path_count, len(window)), self.evaluate_window(window)
        states, observations = (rng.standard_normal((*shape, size)) for size in (self.state_count, self.column_count))
        regimes = np.empty(shape, np.int64)
        simulate_regimes(
            self.dataset.sequence_offsets.copy(), self.continuation is not None, systems, np.exp(log_matrices),
            start_regimes, starts, rng.random(shape), regimes, states, observations,
        )  # fmt: skip
        return regimes, states, observations

    def evaluate_window(self, window: RowWindow) -> tuple[SystemMatrices, Floats]:
        """Evaluate the model on a range of rows.

        Parameters
        ----------
        window : RowWindow

        Returns
        -------
        systems, log_matrices
            See `filter_regimes`.
        """
        # A window caches the matrices of one model.
        systems = [
            regime.get_flat_system(RowWindow(window.dataset, window.start, window.stop, window.origins))
            for regime in self.model.regimes
        ]
        stacks = (np.array(np.broadcast_arrays(*matrices)) for matrices in zip(*systems, strict=True))
        return SystemMatrices._make(stacks), self._compute_log_matrices(window)

    def allocate_scratch(self) -> Scratch:
        """Allocate one thread's memory for `filter_regimes`.

        Returns
        -------
        Scratch
        """
        n, d, count = self.state_count, self.column_count, self.regime_count

        def repeat_array(array: Floats) -> Floats:
            stack = allocate_padded(count * len(array), array.shape[1]).reshape(count, *array.shape)
            stack[:] = array
            return stack

        workspaces = Workspace._make(map(repeat_array, allocate_workspace(n, d, 0, False)))
        mixtures = allocate_mixtures(count, count, n), allocate_mixtures(1, count, n)
        return Scratch(
            workspaces, np.full((count, 2), UNLOADED), *mixtures, np.empty(count), self._allocate_factor(),
            np.full((1, n), -1.0), np.zeros(d + n, bool), _NO_OUTPUTS,
        )  # fmt: skip

    def _allocate_factor(self) -> Floats:
        return allocate_padded((self.regime_count + 1) * (self.state_count + 1), pad_size(self.state_count))

    def _copy_initial_states(self) -> Mixtures:
        if self.continuation is not None:
            return Mixtures._make(array.copy() for array in self.continuation.states)
        sequence_count = len(self.dataset.sequence_offsets) - 1
        return Mixtures._make(array.repeat(sequence_count, axis=0) for array in self.model.get_initial_mixture())

    @cached_property
    def _groups(self) -> list[slice]:
        """Ranges of sequences that fit in one window, or that consist of one longer sequence."""
        offsets, first, groups = self.dataset.sequence_offsets, 0, []
        while first < len(offsets) - 1:
            last = max(int(offsets.searchsorted(offsets[first] + self._max_window_rows, "right")) - 1, first + 1)
            groups.append(slice(first, last))
            first = last
        return groups

    def _list_windows(self, sequences: slice) -> list[RowWindow]:
        start, stop = (int(self.dataset.sequence_offsets[index]) for index in (sequences.start, sequences.stop))
        size = self._max_window_rows
        return [RowWindow(self.dataset, row, min(row + size, stop), self._origins) for row in range(start, stop, size)]

    def _compute_log_matrices(self, window: RowWindow) -> Floats:
        transitions = self.model.transitions
        if not transitions.is_time_varying:
            with np.errstate(divide="ignore"):
                return np.log(transitions.get_matrix(), order="C")[None]

        def evaluate_batch(batch: PackedBatch) -> Floats:
            return np.array(np.moveaxis(transitions.compute_log_matrices(batch), 2, 0)[: batch.n_rows], order="C")

        log_matrices = evaluate_batch(PackedBatch(self.dataset, window.start, window.stop, max_lag=transitions.max_lag))
        if not transitions.max_lag or self.continuation is None:
            return log_matrices
        if transitions.max_lag > 1 or transitions.reads_observations or self.continuation.last_inputs is None:
            raise ModelError(
                t"A stream or forecast of a switching model keeps only the last row's inputs, but its "
                t"{'transitions':parameter} read observations or a lag above 1."
            )
        # Each first row is evaluated again, as the second of a pair whose first row has the previous inputs.
        first, last = self.dataset.sequence_offsets.searchsorted([window.start, window.stop])
        if len(rows := self.dataset.sequence_offsets[first:last] - window.start):
            pairs = window.rows.take_rows(rows.repeat(2))
            assert pairs.inputs is not None
            pairs.inputs[::2] = self.continuation.last_inputs[first:last]
            pairs.sequence_offsets = np.arange(0, len(pairs) + 1, 2)
            log_matrices[rows] = evaluate_batch(PackedBatch(pairs))[1::2]
        return log_matrices
