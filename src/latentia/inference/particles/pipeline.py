"""A model compiled to the stages that the particle kernels run, and the table of rows that the stages read."""

from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from latentia.backends.cpu.particles.particle_filter import (
    ADD_OBSERVATION_NOISE,
    ALL_WEIGHTS_ZERO,
    BLOCK_SIZE,
    OBSERVATION_LOG_DENSITY,
    OBSERVE,
    PROPAGATE,
    PROPOSE,
    START,
    SUCCESS,
    TRANSITION_LOG_DENSITY,
    simulate_rows,
)
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.core.scratch import get_scratch
from latentia.data.dataset import SequenceDataset
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import ContinuousSystem, GeneralSystem
from latentia.jit.functions.adapter import FunctionAdapter
from latentia.jit.functions.interpreter import evaluate_once
from latentia.jit.functions.signatures import ArgumentSpan, CallSignature, Function

VECTOR_WIDTH = 16  # Particles per SIMD vector.
_MAX_WINDOW_CELLS = 1 << 16


class Proposal(NamedTuple):
    """A user's proposal distribution: `proposal` and `proposal_log_density` of `lt.Particles`."""

    sampler: Function
    log_density: Function | None


class ParticlePipeline[M: ContinuousSystem]:
    """An ordered list of compiled stages. A subclass adds those that its kind of model needs.

    Parameters
    ----------
    model : M
    dataset : SequenceDataset
        Determines the inputs and whether rows have times.
    state_count, column_count : int
        Dimensions n of the state and d of the observation.

    Attributes
    ----------
    stages : ndarray of shape (stages, 8)
        The stages as the kernels read them.
    stage_mask : int
        Union of the stages' masks.
    previous_row, state_row, mean_row, density_row : int
        First row, in a block, of the previous state, the new state, a mean or observation, and a log density.
    """

    state_angles: tuple[int, ...] = ()
    observation_angles: tuple[int, ...] = ()
    has_proposal = False
    has_optimal_proposal = False

    def __init__(self, model: M, dataset: SequenceDataset, state_count: int, column_count: int) -> None:
        self.model, self.state_count, self.column_count = model, state_count, column_count
        self._input_count, self._has_times = len(dataset.input_names), dataset.dt is not None
        self._y_offset = 2 + self._input_count  # A row of the table is [t, dt, *u, *y], and then a subclass's fields.
        self._row_size = self._y_offset + column_count
        self._x_span: ArgumentSpan = "x", "x", 0, state_count
        self._new_span: ArgumentSpan = "new", "x", state_count, state_count
        self._y_span: ArgumentSpan = "y", "row", self._y_offset, column_count
        self.previous_row, self.state_row, self.mean_row = 0, state_count, 2 * state_count
        self.density_row = self.mean_row + max(state_count, column_count)
        self.functions: list[FunctionAdapter] = []
        self.stages: Ints = np.empty((0, 8), np.int64)
        self.stage_mask = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        # Function handles are addresses, which differ between processes.
        self.__dict__.update(state)
        self.stages = np.column_stack([[function.handle for function in self.functions], self.stages[:, 3:]])

    def build_rows(self, window: RowWindow) -> tuple[Floats, Bools]:
        """Build the table that the stages read.

        Parameters
        ----------
        window : RowWindow

        Returns
        -------
        rows : ndarray of shape (rows, row_size)
        proposal_mask : ndarray of bool, shape (rows,)
            The rows on which a user's proposal can be used.
        """
        rows, y = np.empty((len(window), self._row_size)), window.rows.to_floats()
        rows[:, : self._y_offset] = window.arguments
        rows[:, self._y_offset : self._y_offset + self.column_count] = y if y.shape[1] else np.nan
        return rows, ~np.any(np.isnan(y), axis=1)

    def iterate_windows(
        self, dataset: SequenceDataset, start: int, stop: int, origins: Ints | None, max_rows: int
    ) -> Iterator[RowWindow]:
        """Split a range of rows into windows whose tables have bounded size.

        Parameters
        ----------
        dataset, start, stop, origins
            See `RowWindow`.
        max_rows : int
            Maximum length of a window.

        Yields
        ------
        RowWindow
        """
        length = max(min(_MAX_WINDOW_CELLS // self._row_size, max_rows), 1)
        for first in range(start, stop, length):
            yield RowWindow(dataset, first, min(first + length, stop), origins)

    def get_block(self) -> Floats:
        """Return this thread's scratch memory for one block of particles.

        Returns
        -------
        ndarray of shape (density_row + 1, BLOCK_SIZE)
        """
        return get_scratch("particle block", self.density_row + 1, BLOCK_SIZE)

    def run_stages(
        self, rows: Floats, stage_masks: Ints, key: int, x: Floats, window: RowWindow, first_index: int = 0
    ) -> Floats:
        """Run unweighted particles through consecutive rows.

        Parameters
        ----------
        rows, stage_masks, key, x
            See `simulate_rows`.
        window : RowWindow
        first_index : int, default 0
            Index in `window` of the first of `rows`, for error messages.

        Returns
        -------
        ndarray of shape (rows, ·, particles)
            The new states, then the means or observations, and last the log densities.
        """
        out = np.zeros((len(rows), self.density_row + 1 - self.state_count, x.shape[1]))
        status, row = simulate_rows(self.stages, rows, stage_masks, key, np.ascontiguousarray(x), self.get_block(), out)
        if status != SUCCESS:
            self.raise_for_status(status, window.get_row_number(first_index + row))
        return out

    def simulate_paths(
        self, window: RowWindow, starts: Floats | None, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Simulate states and observations.

        Parameters
        ----------
        window : RowWindow
        starts : ndarray of shape (paths, sequences, n) or None
            See `GaussianSystem.simulate_paths`. None draws one path from the initial distribution.
        rng : Generator

        Returns
        -------
        states : ndarray of shape (paths, rows, n)
        observations : ndarray of shape (paths, rows, d)
        """
        self.require_observation()
        n, size = self.state_count, self.state_count + self.column_count
        path_count, start_mask = (1, START) if starts is None else (len(starts), 0)
        offsets, max_rows = window.rows.sequence_offsets + window.start, _MAX_WINDOW_CELLS // path_count
        paths = np.empty((path_count, len(window), size))
        for s in range(len(offsets) - 1):
            x, key = np.zeros((n, 1)) if starts is None else starts[:, s].T, int(rng.integers(2**63))
            for part in self.iterate_windows(window.dataset, offsets[s], offsets[s + 1], window.origins, max_rows):
                stage_masks = np.where(part.transition_mask, PROPAGATE, start_mask) | OBSERVE | ADD_OBSERVATION_NOISE
                out = self.run_stages(self.build_rows(part)[0], stage_masks, key, np.vstack([x, x]), part)
                paths[:, part.start - window.start : part.stop - window.start] = out[:, :size].transpose(2, 0, 1)
                x = out[-1, :n]
        return paths[..., :n], paths[..., n:]

    def compute_noise_covariances(self, rows: Floats) -> Floats:
        """Compute the covariance that `ADD_OBSERVATION_NOISE` adds.

        Parameters
        ----------
        rows : ndarray of shape (rows, row_size)

        Returns
        -------
        ndarray of shape (rows, d, d)
        """
        return np.zeros((len(rows), self.column_count, self.column_count))

    def require_observation(self) -> None:
        """Raise `ModelError` if the model cannot draw observations."""
        if not self.stage_mask & OBSERVE:
            raise ModelError(
                t"This operation needs draws of the observations, and the model gives only their log_density. "
                t"Give lt.StateSpace an {'observation':parameter}(x, rng) as well."
            )

    def raise_for_status(self, status: int, row: int) -> NoReturn:
        """Raise the error for a kernel's status.

        Parameters
        ----------
        status : int
        row : int
            Row number in the user's data.
        """
        if status != ALL_WEIGHTS_ZERO:
            self.functions[status].raise_stored_error(row)
        raise DataError(
            t"All particle weights are zero at row {row:row}: no particle can produce that observation. Use more "
            t"particles, larger noise variances or a proposal, or mark the row missing if it is an outlier."
        )

    def _add_stage(self, function: FunctionAdapter, mask: int, input_row: int, output_row: int, sign: int = 0) -> None:
        """Append a stage, whose log density is added to the weights with the given `sign`."""
        random_stream = mask & -mask  # The lowest bit, so that draws do not depend on which other stages exist.
        self.functions.append(function)
        self.stages = np.concatenate(
            [self.stages, [(*function.handle, mask, input_row, output_row, sign, random_stream)]]
        )
        self.stage_mask |= mask

    def _compile_sampler(
        self, name: str, function: Function, size: int, *leading: ArgumentSpan, as_density: bool = False
    ) -> FunctionAdapter:
        """Compile a function that draws `size` numbers or, with `as_density`, the log density of its draws."""
        call = CallSignature(name, leading, size, self._input_count, self._has_times, True, False)
        return FunctionAdapter(
            call, function, self.model.params, width=VECTOR_WIDTH, mode="density" if as_density else "values"
        )

    def _compile_log_density(self, name: str, function: Function, *leading: ArgumentSpan) -> FunctionAdapter:
        call = CallSignature(name, leading, 1, self._input_count, self._has_times, False, True)
        return FunctionAdapter(call, function, self.model.params, width=VECTOR_WIDTH)

    def _add_proposal(self, proposal: Proposal) -> None:
        """Add the stages that draw from `proposal` and subtract its log density. The caller adds the transition's."""
        n, x, y = self.state_count, self._x_span, self._y_span
        sampler = self._compile_sampler("proposal", proposal.sampler, n, x, y)
        self._add_stage(sampler, PROPOSE, self.previous_row, self.state_row)
        if proposal.log_density is not None:
            density = self._compile_log_density("proposal_log_density", proposal.log_density, self._new_span, x, y)
        else:
            density = self._compile_sampler("proposal", proposal.sampler, n, x, y, as_density=True)
            if not density.handle[0]:
                raise ModelError(
                    t"The proposal {density.code}. Give its density: {'proposal_log_density':parameter}(new, x, y)."
                )
        self._add_stage(density, PROPOSE, self.previous_row, self.density_row, -1)
        self.has_proposal = True


class GeneralPipeline(ParticlePipeline[GeneralSystem]):
    """The pipeline of a model that is defined by samplers and log densities.

    Parameters
    ----------
    model : GeneralSystem
    dataset : SequenceDataset
    requested_mask : int, default OBSERVE
        The stages to compile besides `START` and `PROPAGATE`.
    proposal : Proposal, optional
    """

    def __init__(
        self,
        model: GeneralSystem,
        dataset: SequenceDataset,
        requested_mask: int = OBSERVE,
        proposal: Proposal | None = None,
    ) -> None:
        super().__init__(model, dataset, *_infer_dimensions(model, dataset))
        n, x, rows = self.state_count, self._x_span, (self.previous_row, self.state_row)
        self._add_stage(self._compile_sampler("initial", model.initial, n), START, *rows)
        self._add_stage(self._compile_sampler("dynamics", model.dynamics, n, x), PROPAGATE, *rows)
        if proposal is not None:
            self._add_proposal(proposal)
        if self.has_proposal or requested_mask & TRANSITION_LOG_DENSITY:
            self._add_transition_density()
        if requested_mask & OBSERVATION_LOG_DENSITY:
            density = self._compile_log_density("log_density", model.log_density, self._y_span, x)
            self._add_stage(density, OBSERVATION_LOG_DENSITY, self.state_row, self.density_row, 1)
            self._reject_unread_columns(density, dataset)
        if requested_mask & OBSERVE and model.observation is not None:
            sampler = self._compile_sampler("observation", model.observation, self.column_count, x)
            self._add_stage(sampler, OBSERVE, self.state_row, self.mean_row)

    def _reject_unread_columns(self, density: FunctionAdapter, dataset: SequenceDataset) -> None:
        """Reject a table with more columns than the density reads, since y[0] may then be the wrong one."""
        if isinstance(density.code, str) or not all(isinstance(name, str) for name in dataset.columns):
            return
        read = [name for i, name in enumerate(dataset.columns, self._y_offset) if i in density.code.row_inputs]
        if 0 < len(read) < len(dataset.columns):
            option = Option("columns", code="lt.Data(table, columns=...)")
            raise DataError(
                t"The data has the columns {', '.join(map(str, dataset.columns))}, but log_density reads only "
                t"{', '.join(map(str, read))}. Select the observed columns with {option}."
            )

    def _add_transition_density(self) -> None:
        """Add the model's transition density or, if it can be derived, that of its `dynamics`."""
        model, x = self.model, self._x_span
        if model.dynamics_log_density is not None:
            density = self._compile_log_density("dynamics_log_density", model.dynamics_log_density, self._new_span, x)
        else:
            density = self._compile_sampler("dynamics", model.dynamics, self.state_count, x, as_density=True)
        if model.dynamics_log_density is not None or density.handle[0]:
            self._add_stage(density, PROPOSE | TRANSITION_LOG_DENSITY, self.previous_row, self.density_row, 1)
        elif self.has_proposal:
            raise ModelError(
                t"dynamics {density.code}. A proposal needs its density: "
                t"give {'dynamics_log_density':parameter}(new, x)."
            )


def _infer_dimensions(model: GeneralSystem, dataset: SequenceDataset) -> tuple[int, int]:
    """Find n from one draw of the initial state, and d from the data or else from one draw of the observation."""
    row = RowWindow(dataset, 0, 1).arguments[0]
    row[0] = 0
    options = len(dataset.input_names), dataset.dt is not None, True
    call = CallSignature("initial", (), 0, *options)
    state = evaluate_once(call, model.initial, model.params, row, np.empty(0))
    model.validate_names(len(state))
    if dataset.columns or model.observation is None:
        return len(state), len(dataset.columns)
    call = CallSignature("observation", (("x", "x", 0, len(state)),), 0, *options)
    return len(state), len(evaluate_once(call, model.observation, model.params, row, state))
