"""Run the Kalman kernels over a dataset: in windows of bounded size, with groups of sequences in parallel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn, cast

import numpy as np

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.kalman_filter import filter_sequences
from latentia.backends.cpu.kalman.layout import (
    FUNCTION_FAILED,
    IMPOSSIBLE,
    RECORDS_FULL,
    SUCCESS,
    DiffuseWorkspace,
    GaussianStates,
    Outputs,
    PropagatorHandle,
    Workspace,
)
from latentia.backends.cpu.kalman.workspace import (
    EMPTY,
    allocate_diffuse_workspace,
    allocate_smoother_factors,
    allocate_states,
    allocate_workspace,
    as_readonly,
    flatten_system,
)
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.threads import parallel_map
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.chunks import advance_in_chunks, are_states_close, estimate_row_cost
from latentia.inference.kalman.covariance_pass import CovariancePass
from latentia.inference.kalman.smoother import Records, run_smoother
from latentia.inference.kalman.states import (
    build_state,
    concatenate_states,
    drop_empty_coefficients,
    get_fully_diffuse_state,
)
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import GaussianSystem, LinearSystem

MAX_WINDOW_CELLS = 1 << 21  # Entries of the joint covariances in one window.
MAX_WINDOW_ROWS = 1 << 15
_MIN_SCALAR_ROWS = 400  # From here, the square-root form's scalar recursion repays its longer set-up.

_MOMENT_OUTPUTS = Outputs._fields[: Outputs._fields.index("smoother_factors")]

type BackwardPass[T] = Callable[[RowWindow, Floats, Records], T]


class Propagator(NamedTuple):
    """One thread's instance of a nonlinear method's rule. See `PropagatorHandle`."""

    address: int
    context: Floats
    extra_row_count: int
    raise_failure: Callable[[int], NoReturn]  # Takes the user's number of the row where a function failed.

    def create_handle(self, row_arguments: Floats) -> PropagatorHandle:
        """Return the kernel's argument for some rows.

        Parameters
        ----------
        row_arguments : ndarray of shape (rows, 2 + inputs)
            Each row's [t, dt, *u].

        Returns
        -------
        PropagatorHandle
        """
        address, context, extra_row_count, _ = self
        return PropagatorHandle(address, context.ctypes.data, extra_row_count, as_readonly(row_arguments))


class ImpossibleError(DataError):
    """The data has zero density under the model."""


@dataclass
class FilterPass:
    """One run of a Gaussian filter over a dataset.

    Attributes
    ----------
    model : GaussianSystem
        A `LinearSystem`, unless `create_propagator` is given.
    dataset : SequenceDataset
    initial_states : GaussianStates, optional
    origins : ndarray, optional
        If the sequences continue earlier ones, the states that those ended in, and the next time indices.
    create_propagator : callable, optional
        For a nonlinear model. It is called once per group of sequences, since threads cannot share a context.
    requires_square_root : bool, default False
        Whether to avoid the covariance form.
    """

    model: GaussianSystem
    dataset: SequenceDataset
    initial_states: GaussianStates | None = None
    origins: Ints | None = None
    create_propagator: Callable[[], Propagator] | None = None
    requires_square_root: bool = False

    def __post_init__(self) -> None:
        n, d = self.state_count, self.column_count = self.model.get_dimensions(self.dataset)
        self.angle_mask = np.zeros(d + n, bool)
        for k in (*(self.model.observation_angles or ()), *(d + k for k in self.model.state_angles or ())):
            self.angle_mask[k] = True
        self.max_window_rows = max(min(MAX_WINDOW_ROWS, MAX_WINDOW_CELLS // (n + d) ** 2), 1)

    def allocate_outputs(self, *names: str) -> dict[str, Floats]:
        """Allocate per-row outputs for the full dataset.

        Parameters
        ----------
        *names : str
            Fields of `Outputs`.

        Returns
        -------
        dict of str to ndarray
        """
        n, d = self.state_count, self.column_count
        widths = {"log_densities": 1, "means": n, "covariances": n * n, "predicted": d + n}
        widths |= {"predicted_observations": d * d, "predicted_states": n * n}
        return {name: np.empty((len(self.dataset), widths[name])) for name in names}

    def run_filter[T](
        self, out: dict[str, Floats] | None = None, backward_pass: BackwardPass[T] | None = None
    ) -> tuple[float, GaussianStates, list[T]]:
        """Filter all sequences.

        Parameters
        ----------
        out : dict of str to ndarray, optional
            Outputs to fill, from `allocate_outputs`.
        backward_pass : callable, optional
            Called for each group of complete sequences with its window, smoother factors and diffuse records.

        Returns
        -------
        log_likelihood : float
        final_states : GaussianStates
            Each sequence's last state.
        results : list
            What `backward_pass` returned for each group.
        """
        parts = self.map_groups(lambda first, last: self._filter_group(first, last, out or {}, backward_pass))
        if len(parts) == 1:
            return parts[0]
        totals, final_states, results = zip(*parts, strict=True)
        return sum(totals), concatenate_states(final_states), [result for group in results for result in group]

    def compute_log_likelihood(self) -> float:
        """Compute the log-likelihood, in covariance form where that is faster and accurate.

        Returns
        -------
        float
        """

        def score_group(first: int, last: int) -> float:
            value = (
                self.create_covariance_pass(first, last).compute_log_likelihood()
                if self.prefers_covariance_form
                else None
            )
            return self._filter_group(first, last, {}, None)[0] if value is None else value

        return sum(self.map_groups(score_group))

    def smooth_states(self, reuses_kernels: bool = False) -> tuple[float, Floats, Floats]:
        """Compute the smoothed states, in covariance form where that is faster and accurate.

        Parameters
        ----------
        reuses_kernels : bool, default False
            Whether to try the likelihood's form even where it is slower, which saves compiling the other.

        Returns
        -------
        log_likelihood : float
        means, covariances : ndarray
            Of shapes (rows, n) and (rows, n²).
        """
        means, covariances = self.allocate_outputs("means", "covariances").values()

        def smooth_group(first: int, last: int) -> float:
            rows = slice(self.dataset.sequence_offsets[first], self.dataset.sequence_offsets[last])
            out = means[rows], covariances[rows]
            value = None
            if self.prefers_covariance_form and (reuses_kernels or self.state_count > 1):
                run = self.create_covariance_pass(first, last)
                value = run.smooth_states(*out) if reuses_kernels or run.is_smoothing_faster() else None
            if value is None:
                return self._filter_group(first, last, {}, partial(run_smoother, means=out[0], covariances=out[1]))[0]
            return value

        return sum(self.map_groups(smooth_group)), means, covariances

    @property
    def has_covariance_form(self) -> bool:
        """Whether `create_covariance_pass` applies. Its cost is cubic in the columns, so they must be few."""
        is_linear_start = self.create_propagator is None and self.initial_states is None and self.origins is None
        return is_linear_start and self.column_count <= self.state_count + 12

    @property
    def prefers_covariance_form(self) -> bool:
        """Whether the covariance form is the faster one."""
        is_scalar = self.state_count + self.column_count == 2
        is_long_scalar = is_scalar and len(self.dataset) > _MIN_SCALAR_ROWS
        return self.has_covariance_form and not (is_long_scalar or self.requires_square_root)

    def create_covariance_pass(self, first: int, last: int) -> CovariancePass:
        """Create a run of the covariance form on one group.

        Parameters
        ----------
        first, last : int
            A range of sequence indices.

        Returns
        -------
        CovariancePass
        """
        offsets = self.dataset.sequence_offsets
        group = RowWindow(self.dataset, offsets.item(first), offsets.item(last))
        model = cast(LinearSystem, self.model)
        return CovariancePass(model, group, self.state_count, self.column_count, self.max_window_rows)

    def map_groups[T](self, function: Callable[[int, int], T]) -> list[T]:
        """Call a function on each of `iterate_groups`, in parallel.

        Parameters
        ----------
        function : callable

        Returns
        -------
        list
        """
        if len(self.dataset) <= self.max_window_rows:
            return [function(0, len(self.dataset.sequence_offsets) - 1)]
        return list(parallel_map(lambda group: function(*group), list(self.iterate_groups())))

    def iterate_groups(self) -> Iterator[tuple[int, int]]:
        """Partition the sequences into groups, independently of the thread count.

        Yields
        ------
        first, last : int
            A range of sequence indices: as many sequences as fit in one window, or one longer sequence.
        """
        offsets, first = self.dataset.sequence_offsets, 0
        while first < len(offsets) - 1:
            last = max(int(offsets.searchsorted(offsets[first] + self.max_window_rows, "right")) - 1, first + 1)
            yield first, last
            first = last

    def build_model_arguments(
        self, window: RowWindow, propagator: Propagator | None
    ) -> tuple[SystemMatrices, PropagatorHandle | None, Bools]:
        """Build the arguments of `filter_sequences` that describe the model.

        Parameters
        ----------
        window : RowWindow
        propagator : Propagator or None

        Returns
        -------
        system, propagator, angles
        """
        if propagator is None:
            return cast(LinearSystem, self.model).get_flat_system(window), None, self.angle_mask
        n, d = self.state_count, self.column_count
        roots = (
            self.model.evaluate_matrix("dynamics_cov", window),
            self.model.evaluate_matrix("observation_cov", window),
        )
        system = SystemMatrices(np.zeros((1, n, n)), np.zeros((1, d, n)), *roots, np.zeros((1, n)), np.zeros((1, d)))
        return flatten_system(system), propagator.create_handle(window.arguments), self.angle_mask

    def allocate_workspaces(
        self, states: GaussianStates, propagator: Propagator | None, is_smoothing: bool
    ) -> tuple[Workspace, DiffuseWorkspace | None]:
        """Allocate the scratch arguments of `filter_sequences`.

        Parameters
        ----------
        states : GaussianStates
            Initial states.
        propagator : Propagator or None
        is_smoothing : bool

        Returns
        -------
        workspace : Workspace
        diffuse : DiffuseWorkspace or None
            A linear model always has one, possibly empty, so that a fit which compares starts compiles one kernel.
        """
        n, d = self.state_count, self.column_count
        if propagator is None:
            return allocate_workspace(n, d, 0, is_smoothing), allocate_diffuse_workspace(states, d)
        return allocate_workspace(n, d, propagator.extra_row_count, is_smoothing), None

    def _get_initial_states(self, first: int, last: int) -> GaussianStates:
        if self.initial_states is not None:
            return self.initial_states.map_arrays(lambda array: array[first:last])
        if self.model.is_fully_diffuse:
            return get_fully_diffuse_state(self.state_count)
        return build_state(*self.model.get_initial_state())

    def _filter_group[T](
        self, first: int, last: int, out: dict[str, Floats], backward_pass: BackwardPass[T] | None
    ) -> tuple[float, GaussianStates, list[T]]:
        """Filter the sequences from `first` up to `last`."""
        dataset, states = self.dataset, self._get_initial_states(first, last)
        group = RowWindow(
            dataset, int(dataset.sequence_offsets[first]), int(dataset.sequence_offsets[last]), self.origins
        )
        row_count, size = len(group), self.state_count + self.column_count
        factors = allocate_smoother_factors(row_count if backward_pass else 0, self.state_count)
        records = Records(len(factors))
        propagator = self.create_propagator() if self.create_propagator else None

        def advance(states: GaussianStates, first_row: int, last_row: int, store: bool) -> tuple[float, GaussianStates]:
            total = 0.0
            for start in range(first_row, last_row, self.max_window_rows):
                stop = min(start + self.max_window_rows, last_row)
                rows, stored = slice(group.start + start, group.start + stop), slice(start, stop if store else start)
                moments = [out[name][rows] if store and name in out else EMPTY for name in _MOMENT_OUTPUTS]
                outputs = Outputs._make([*moments, factors[stored], records.index[stored], records.values])
                window = group if stop - start == row_count else RowWindow(dataset, rows.start, rows.stop, self.origins)
                is_continuation = start > 0 or self.initial_states is not None
                value, states = self._filter_window(window, states, is_continuation, propagator, outputs, records)
                total += value
            return total, states

        # One state with one column is too fast to gain from threads.
        if len(dataset.sequence_offsets) == 2 and propagator is None and size > 2:
            total, states = advance_in_chunks(advance, states, row_count, estimate_row_cost(size), are_states_close)
        else:
            total, states = advance(states, 0, row_count, True)
        return total, states, [backward_pass(group, factors, records)] if backward_pass else []

    def _filter_window(
        self,
        window: RowWindow,
        initial: GaussianStates,
        is_continuation: bool,
        propagator: Propagator | None,
        out: Outputs,
        records: Records,
    ) -> tuple[float, GaussianStates]:
        """Call the kernel on one window, repeating the call with a larger buffer if `records` fills up."""
        offsets = window.rows.sequence_offsets
        final, is_smoothing = allocate_states(initial, len(offsets) - 1), len(out.smoother_factors) > 0
        is_recording = is_smoothing and initial.coefficients.size > 0
        data = as_readonly(window.rows.to_floats()), as_readonly(offsets), is_continuation
        arguments = *data, *self.build_model_arguments(window, propagator), initial.map_arrays(as_readonly), final
        if is_recording and not records.length:
            records.reserve_rows(min(len(window), (self.state_count + 1) * len(final.means)), self.state_count)
        while True:
            total, status, row, record_offset = filter_sequences(
                *arguments,
                out._replace(records=records.values) if is_recording else out,
                records.length,
                *self.allocate_workspaces(initial, propagator, is_smoothing),
            )
            if status != RECORDS_FULL:
                break
            # Extrapolating from the rows so far usually makes one retry enough.
            entries_per_row = (record_offset - records.length) // max(row, 1)
            records.reserve_entries(entries_per_row * len(window) + 2 * records.values.size)
        if status != SUCCESS:
            raise_for_status(status, window.get_row_number(row), propagator)
        if is_recording:
            records.length = record_offset
        return total, drop_empty_coefficients(final)


def raise_for_status(status: int, row: int, propagator: Propagator | None) -> NoReturn:
    """Raise the error for a status of `filter_sequences`.

    Parameters
    ----------
    status : int
    row : int
        Row number in the user's data.
    propagator : Propagator or None
    """
    if status == FUNCTION_FAILED and propagator is not None:
        propagator.raise_failure(row)
    if status == IMPOSSIBLE:
        raise ImpossibleError(
            t"Row {row:row} is impossible: the model predicts a different value with zero variance. "
            t"Give {'observation_cov':parameter} a positive variance."
        )
    raise ModelError(
        t"The filter overflows at row {row:row}: the state or its distance from the data exceeds the range of float64. "
        t"Check whether the dynamics are unstable, and the scale of the data."
    )
