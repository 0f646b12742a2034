"""A chain whose visits have explicit durations."""

from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.hmm.sequential_forward import FIRST_VISIT
from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.numerics.special import safe_log
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet
from latentia.parameters.reparameterization import VectorReader
from latentia.transitions.durations import DurationTables, get_grid, tabulate_durations
from latentia.transitions.edges import Edges, EdgeTransitions
from latentia.transitions.probabilities import Probabilities
from latentia.transitions.stationary import compute_stationary_distribution
lazy from latentia.emissions.categorical import Categorical

_DAMPING_QUANTILE = 0.999
_MAX_INITIAL_DWELL_TIME = 1 << 14

# The expected transition counts between successive rows, (K, K), and the statistics of the durations.
type _Statistics = tuple[Floats, object]


class SemiMarkov(Probabilities, EdgeTransitions[_Statistics]):
    """A semi-Markov chain: a visit lasts a random number of rows, and then jumps to another state.

    A visit begins at the first row of a sequence, unless the model has ``initial="stationary"``. The last visit may
    continue beyond the data. There is no maximum duration.

    Parameters
    ----------
    durations : Emission
        A count family with one column, such as ``lt.Poisson()``, for each state's duration − 1.
    matrix : array_like of shape (states, states), optional
        Entry (i, j) is the probability that a visit to j follows one to i, so the diagonal is zero.
    prior : Dirichlet, optional
        Prior on each row of `matrix`.
    fixed : str, list or mapping, optional
        "matrix", or a mapping from it to a mask of the rows or entries that `lt.fit` must not change.

    Examples
    --------
    >>> transitions = lt.SemiMarkov(lt.Poisson([9, 299]), [[0, 1], [1, 0]])
    >>> lt.HMM(2, lt.Gaussian(), transitions).dwell_times().round(6)
    array([ 10., 300.])
    """

    saved_type = "SemiMarkov"

    matrix: Floats
    _parameter_name = _argument_name = "matrix"
    _axis_count = 2
    _is_stationary = False

    def __init__(
        self,
        durations: Emission,
        matrix: ArrayLike | None = None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
    ) -> None:
        self.durations = _validate_durations(durations)
        super().__init__(matrix, prior, fixed)
        if self.matrix is not None and self.matrix.diagonal().any():
            raise ModelError(
                t"The diagonal of a semi-Markov {'matrix':parameter} must be zero, because the durations determine "
                t"how long a state persists; got {self.matrix.diagonal().tolist()}."
            )

    @cached_property
    @override
    def edges(self) -> Edges:
        return Edges.from_log_matrices(safe_log(self.matrix)[:, :, None])

    @cached_property
    def _tables_by_length(self) -> dict[int, DurationTables]:
        return {}

    @override
    def get_duration_tables(self, min_length: int = 1) -> DurationTables:
        tables = None
        while tables is None or tables.length < min_length:  # Always the same steps, so that results are repeatable.
            length = 1 if tables is None else tables.length + 1
            if (tables := self._tables_by_length.get(length)) is None:
                tables = tabulate_durations(self.durations, len(self.matrix), length, self._is_stationary)
                self._tables_by_length[length] = tables
        return tables

    @override
    def get_matrix(self) -> Floats:
        raise ModelError("A semi-Markov chain has no row-to-row transition matrix, which this operation requires.")

    @override
    def compute_dwell_times(self) -> Floats:
        return self.get_duration_tables().means

    @override
    def compute_stationary_probs(self) -> Floats:
        weights = compute_stationary_distribution(self.matrix) * self.compute_dwell_times()
        return np.asarray(weights / weights.sum())

    @override
    def with_start(self, is_stationary: bool) -> Self:
        return self.replace_unchecked(_is_stationary=is_stationary)

    @override
    def with_state_count(self, state_count: int) -> Self:
        if state_count < 2:
            raise ModelError("SemiMarkov needs at least 2 states, because every visit ends with a jump to another.")
        matrix = 1 - np.eye(2) if self.matrix is None and state_count == 2 else self.matrix
        durations = self.durations.with_state_count(state_count)
        return super().with_state_count(state_count).replace_unchecked(durations=durations, matrix=matrix)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        if self.durations.list_unset_parameters():
            return self  # Each start initializes them from its own dwell times.
        ages = get_grid(self.durations, 128)[0].dataset
        return self.replace_unchecked(durations=self.durations.initialize_from_data(ages, state_count))

    @override
    def initialize_from_matrix(self, matrix: Floats) -> Self:
        jumps = (matrix + 1e-3 / _MAX_INITIAL_DWELL_TIME) * (1 - np.eye(len(matrix)))
        exit_probs = jumps.sum(axis=1, keepdims=True)
        durations, jumps = self.durations, jumps / exit_probs
        if durations.list_unset_parameters():  # Fit the geometric durations of the Markov chain.
            exit_probs = exit_probs.clip(1 / _MAX_INITIAL_DWELL_TIME, 0.8)
            batch, support_mask = get_grid(durations, 128 << int(0.1 / exit_probs.min()).bit_length())
            weights = 100 * (exit_probs * (1 - exit_probs) ** np.arange(batch.size) + 1e-12) * support_mask
            initialized = durations.initialize_from_data(batch.dataset, len(matrix))
            given_names = durations.get_parameter_names()
            fitted = initialized.fix_parameters(given_names) if given_names else initialized
            durations = fitted.fit_weighted(batch, weights, np.random.default_rng(0)).copy_fixed_masks(initialized)
        return self.replace_unchecked(durations=durations, matrix=jumps if self.matrix is None else self.matrix)

    @override
    def compute_edge_statistics(
        self, edge_counts: Floats, duration_counts: Floats, tables: DurationTables
    ) -> _Statistics:
        counts = self.edges.to_matrices(edge_counts[None])[0]
        np.fill_diagonal(counts, duration_counts.sum(axis=0) @ np.arange(tables.length))
        weights = tables.complete_counts(duration_counts, self._is_stationary)
        batch, support_mask = get_grid(self.durations, weights.shape[1])
        if self._is_stationary:
            weights += duration_counts[FIRST_VISIT:].sum() * self._compute_length_bias(tables, bool(support_mask.all()))
        return counts, self.durations.compute_statistics(batch, weights)

    def _compute_length_bias(self, tables: DurationTables, is_unbounded: bool) -> Floats:
        """Return visit weights whose gradient is that of −log Σ π_k mean_k, the normalizer of a stationary start.

        A multiple of the current distribution has no gradient. Adding one makes the weights that matter positive.
        """
        masses, durations = np.exp(tables.log_masses), np.arange(1, tables.log_masses.shape[1] + 1)
        biased = masses * durations / tables.means[:, None]
        is_below = biased.cumsum(axis=1) < _DAMPING_QUANTILE if is_unbounded else tables.survival[0] > -np.inf
        scales = self.compute_stationary_probs() / tables.means
        return np.asarray(scales[:, None] * masses * (is_below.sum(axis=1, keepdims=True) + 1 - durations))

    @override
    def get_transition_counts(self, statistics: _Statistics) -> Floats:
        return statistics[0]

    @override
    def update_parameters(self, statistics: _Statistics) -> Self:  # type: ignore[override]
        updated = super().update_parameters(statistics[0] * (1 - np.eye(len(self.matrix))))
        return updated.replace_unchecked(durations=self.durations.update_parameters(statistics[1]))

    @override
    def update_stationary(self, statistics: _Statistics, initial_counts: Floats) -> Self:
        return self.update_parameters(self._add_start_counts(statistics, initial_counts))

    @override
    def compute_gradient(self, other: Self, statistics: _Statistics) -> Floats:
        matrix_gradient = super().compute_gradient(other, statistics[0])
        return np.concatenate([matrix_gradient, self.durations.compute_gradient(other.durations, statistics[1])])

    @override
    def compute_stationary_gradient(self, other: Self, statistics: _Statistics, initial_counts: Floats) -> Floats:
        return self.compute_gradient(other, other._add_start_counts(statistics, initial_counts))

    def _add_start_counts(self, statistics: _Statistics, initial_counts: Floats) -> _Statistics:
        """Add the non-negative jump counts whose gradient is that of the stationary start, which depends on them."""
        matrix, visit_probs = self.matrix, compute_stationary_distribution(self.matrix)
        excess_counts = initial_counts - initial_counts.sum() * self.compute_stationary_probs()
        gradient = np.divide(excess_counts, visit_probs, out=np.zeros(len(matrix)), where=visit_probs > 0)
        values = np.linalg.lstsq(np.eye(len(matrix)) - matrix + visit_probs, gradient)[0]
        min_values = np.where(matrix > 0, values, np.inf).min(axis=1, keepdims=True)
        pseudo_counts = visit_probs[:, None] * matrix * (values - min_values)
        return statistics[0] + pseudo_counts, statistics[1]

    @override
    def get_parameters(self) -> dict[str, Floats]:
        nested = {f"durations.{name}": value for name, value in self.durations.get_parameters().items()}
        return super().get_parameters() | nested

    @override
    def list_unset_parameters(self) -> list[str]:
        nested = [f"durations.{name}" for name in self.durations.list_unset_parameters()]
        return super().list_unset_parameters() + nested

    @override
    def distinguishes_states(self) -> bool:
        return super().distinguishes_states() or self.durations.distinguishes_states()

    @override
    def reorder(self, order: Ints) -> Self:
        return super().reorder(order).replace_unchecked(durations=self.durations.reorder(order))

    @override
    def compute_log_prior(self) -> float:
        return super().compute_log_prior() + self.durations.compute_log_prior()

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        return np.concatenate([super().to_unconstrained(other), self.durations.to_unconstrained(other.durations)])

    @override
    def from_unconstrained(self, read: VectorReader, /) -> Self:
        return super().from_unconstrained(read).replace_unchecked(durations=self.durations.from_unconstrained(read))

    @override
    def escape_boundary(self, previous: Self, /) -> Self:
        escaped, durations = super().escape_boundary(previous), self.durations.escape_boundary(previous.durations)
        return escaped if durations is self.durations else escaped.replace_unchecked(durations=durations)


def _validate_durations(durations: object) -> Emission:
    if not isinstance(durations, Emission) or not (
        durations.discrete is not False if durations.list_unset_parameters() else durations.is_discrete()
    ):
        raise ModelError(
            t"{'durations':parameter} must be a count family, such as lt.Poisson() or lt.NegativeBinomial(); "
            t"got {durations!r}."
        )
    if durations.n_columns not in (None, 1) or durations.input_names or durations.max_lag:
        raise ModelError(
            t"{'durations':parameter} must have one column and no inputs or lags, because a visit spans many rows; "
            t"got {durations!r}."
        )
    if isinstance(durations, Categorical) and not (
        durations.symbols and all(isinstance(symbol, int) and symbol >= 0 for symbol in durations.symbols)
    ):
        raise ModelError(
            t"Categorical {'durations':parameter} need the possible values of duration − 1 as their symbols, as in "
            t"lt.Categorical(symbols=range(20)); got {durations.symbols!r}."
        )
    return durations
