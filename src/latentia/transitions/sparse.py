"""A constant transition matrix that stores only its nonzero entries."""

from collections.abc import Callable
from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
lazy from scipy.sparse import csgraph, linalg

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.numerics.special import safe_log
from latentia.parameters.constraints import SIMPLEX, Constraint
from latentia.parameters.fixed import Fixed, parse_fixed_masks
from latentia.parameters.priors import (
    Dirichlet,
    compute_probability_gradient,
    estimate_probabilities,
    validate_dirichlet_prior,
)
from latentia.parameters.reparameterization import VectorReader
from latentia.transitions.durations import DurationTables
from latentia.transitions.edges import Edges, EdgeTransitions
from latentia.transitions.markov import Markov
from latentia.transitions.stationary import (
    NOT_UNIQUE_MESSAGE,
    compute_stationary_distribution,
    differentiate_stationary_term,
)

MAX_DENSE_STATES = 1024
_ITERATIONS_PER_CHECK, _INVERSE_ITERATION_SHIFT = 40, 1e-13


class SparseMarkov(EdgeTransitions[Floats], Markov):
    """The result of `lt.Markov` for a SciPy sparse matrix. Time and memory are proportional to its nonzero entries.

    Parameters
    ----------
    matrix : sparse array of shape (states, states)
        Transition probabilities. The entries that are zero stay zero in a fit.
    prior : Dirichlet, optional
        Prior with one concentration for all nonzero entries.
    fixed : str, list or mapping, optional
        "matrix", or a mapping from it to a mask of the rows that `lt.fit` must not change.
    indices, indptr : array_like, optional
        With these, `matrix` holds only the nonzero entries, in SciPy's CSR layout. Saved files use this form.
    """

    saved_type = "SparseMarkov"

    def __init__(
        self,
        matrix: ArrayLike,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        indices: ArrayLike | None = None,
        indptr: ArrayLike | None = None,
    ) -> None:
        if indptr is None:
            array = sparse.csr_array(matrix, copy=True)
        else:
            array = sparse.csr_array((matrix, indices, indptr), shape=(np.size(indptr) - 1,) * 2, copy=True)
        array.check_format()
        if array.shape != array.shape[:1] * 2:
            raise ModelError(t"{'transitions':parameter} has shape {array.shape}, but it must be a square matrix.")
        array.sum_duplicates()
        array.eliminate_zeros()
        values = to_finite_array("transitions", array.data) if array.nnz else np.empty(0)
        self.indices, self.indptr = array.indices.astype(np.int64), array.indptr.astype(np.int64)
        rows = self._rows
        if (values < 0).any():
            entry = (values < 0).argmax()
            raise ModelError(
                t"{'transitions':parameter}[{rows[entry]}, {self.indices[entry]}] is {values[entry]:g}, but "
                t"probabilities must not be negative."
            )
        totals = np.bincount(rows, values, array.shape[0])
        if (is_invalid := abs(totals - 1) > 1e-6).any():
            raise ModelError(
                t"The sum of {'transitions':parameter}[{is_invalid.argmax()}] is {totals[is_invalid][0]:g}, but "
                t"probabilities must sum to 1."
            )
        self.values = values / np.where(abs(totals - 1) > 1e-13, totals, 1)[rows]
        self.prior = validate_dirichlet_prior(prior)
        if self.prior and self.prior.concentration.ndim:
            raise ModelError(t"The {'prior':parameter} of a sparse matrix takes one concentration; got {prior!r}.")
        self.fixed = None if fixed is None else parse_fixed_masks(fixed, {"matrix": totals}, "Markov")

    @cached_property
    @override
    def matrix(self) -> sparse.csr_array:  # type: ignore[override]
        """The transition matrix, whose arrays are read-only."""
        return self._to_sparse(self.values)

    @cached_property
    def _rows(self) -> Ints:
        return np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))

    @cached_property
    def _edge_order(self) -> Ints:
        return self.indices.argsort(kind="stable")

    @cached_property
    @override
    def edges(self) -> Edges:
        order = self._edge_order
        probs = self.values[order][None]
        return Edges(len(self.indptr) - 1, self._rows[order], self.indices[order], probs, safe_log(probs))

    @cached_property
    def _blocks(self) -> list[tuple[Ints, Bools]]:
        """The indices into `values` of the rows of each length, (rows, length), and their fixed masks."""
        lengths = np.diff(self.indptr)
        fixed_mask = self.fixed["matrix"][self._rows] if self.fixed else np.zeros(len(self.values), bool)
        blocks = [self.indptr[:-1][lengths == length, None] + np.arange(length) for length in np.unique(lengths)]
        return [(block, fixed_mask[block]) for block in blocks]

    def _to_sparse(self, values: Floats) -> sparse.csr_array:
        return sparse.csr_array((values, self.indices, self.indptr), shape=(len(self.indptr) - 1,) * 2)

    def _map_blocks(self, function: Callable[[Ints, Bools], Floats]) -> Self:
        values = np.empty(len(self.values))
        for block, fixed_mask in self._blocks:
            values[block] = function(block, fixed_mask)
        updated = self.replace_unchecked(values=values)
        vars(updated).update(_rows=self._rows, _edge_order=self._edge_order, _blocks=self._blocks)
        return updated

    @override
    def get_matrix(self) -> Floats:
        if (state_count := len(self.indptr) - 1) > MAX_DENSE_STATES:
            raise ModelError(
                f"This operation needs a dense matrix, which is limited to {MAX_DENSE_STATES:,} states; the model has "
                f"{state_count:,}."
            )
        return np.asarray(self.matrix.toarray())

    @override
    def get_arguments(self) -> dict[str, object]:
        layout = {"indices": self.indices, "indptr": self.indptr}
        return {"matrix": self.values, "prior": self.prior, "fixed": self.fixed} | layout

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {}  # The rows have different lengths, so the methods below apply SIMPLEX block by block.

    @override
    def get_parameters(self) -> dict[str, Floats]:
        return {"matrix.data": self.values}

    @override
    def with_state_count(self, state_count: int) -> Self:
        if len(self.indptr) - 1 != state_count:
            raise ModelError(
                t"{'transitions':parameter} has shape {self.matrix.shape}, but the model has {state_count} states."
            )
        return self

    @override
    def distinguishes_states(self) -> bool:
        return True

    @override
    def reorder(self, order: Ints) -> Self:
        fixed = self.fixed and {"matrix": self.fixed["matrix"][order]}
        return type(self)(self.matrix[order][:, order], prior=self.prior, fixed=fixed)

    @override
    def compute_dwell_times(self) -> Floats:
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / np.bincount(self._rows, self.values * (self._rows != self.indices))

    @override
    def compute_stationary_probs(self) -> Floats:
        if len(self.indptr) - 1 <= MAX_DENSE_STATES:
            return compute_stationary_distribution(self.get_matrix())
        _, components = csgraph.connected_components(self.matrix, connection="strong")
        is_exit = components[self._rows] != components[self.indices]
        closed_components = np.setdiff1d(components, components[self._rows[is_exit]])
        if len(closed_components) > 1:
            raise ModelError(NOT_UNIQUE_MESSAGE)
        states, probs = np.flatnonzero(components == closed_components[0]), np.zeros(len(components))
        jumps = self._to_sparse(self.values * (self._rows != self.indices))[states][:, states]
        ratios = np.ones(1) if len(states) == 1 else _iterate_balance(jumps)
        probs[states] = ratios = _solve_balance(jumps) if ratios is None else ratios
        return np.asarray(probs / ratios.sum())

    @override
    def compute_edge_statistics(self, edge_counts: Floats, duration_counts: Floats, tables: DurationTables) -> Floats:
        counts = np.empty(len(edge_counts))
        counts[self._edge_order] = edge_counts
        return counts

    @override
    def get_transition_counts(self, statistics: Floats) -> sparse.csr_array:
        return self._to_sparse(statistics)

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        return self._map_blocks(
            lambda block, mask: estimate_probabilities(statistics[block], self.prior, self.values[block], mask)
        )

    @override
    def update_stationary(self, statistics: Floats, initial_counts: Floats) -> Self:
        if self.fixed and self.fixed["matrix"].all():
            return self
        dense = Markov(self.get_matrix(), prior=self.prior, fixed=self.fixed)
        matrix = dense.update_stationary(self._to_sparse(statistics).toarray(), initial_counts).matrix
        return self.replace_unchecked(values=matrix[self._rows, self.indices])

    @override
    def compute_gradient(self, other: Self, statistics: Floats) -> Floats:
        gradient = compute_probability_gradient(statistics, self.prior, other.values)
        return np.concatenate(
            [
                SIMPLEX.transform_gradient(self.values[block], other.values[block], gradient[block], mask)
                for block, mask in self._blocks
            ]
        )

    @override
    def compute_stationary_gradient(self, other: Self, statistics: Floats, initial_counts: Floats) -> Floats:
        start_gradient = differentiate_stationary_term(other.get_matrix(), initial_counts)[self._rows, self.indices]
        return self.compute_gradient(other, statistics + start_gradient * other.values)

    @override
    def compute_log_prior(self) -> float:
        return self.prior.log_density(self.values) if self.prior else 0.0

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        return np.concatenate(
            [SIMPLEX.to_unconstrained(self.values[block], other.values[block], mask) for block, mask in self._blocks]
        )

    @override
    def from_unconstrained(self, read: VectorReader, /) -> Self:
        return self._map_blocks(lambda block, mask: SIMPLEX.from_unconstrained(self.values[block], read, mask))

    @override
    def escape_boundary(self, previous: Self, /) -> Self:
        escaped = self._map_blocks(
            lambda block, mask: SIMPLEX.escape_boundary(previous.values[block], self.values[block], mask)
        )
        return self if np.array_equal(escaped.values, self.values) else escaped


def _iterate_balance(jumps: sparse.csr_array) -> Floats | None:
    """Return unnormalized stationary probabilities by power iteration, or None if two starts approach too slowly.

    The chains that mix quickly are those whose factorization would be dense.
    """
    exit_probs, incoming = jumps.sum(axis=1)[:, None], jumps.T.tocsr()
    flows = np.random.default_rng(0).dirichlet(np.ones(len(exit_probs)), 2).T
    distance = abs(np.diff(flows)).sum()
    while distance > 1e-14:
        for _ in range(_ITERATIONS_PER_CHECK):
            flows = (flows + incoming @ (flows / exit_probs)) / 2  # Averaging removes any period.
        if distance / 2 < (distance := abs(np.diff(flows)).sum()) > 1e-14:
            return None
    return np.asarray(flows / exit_probs)[:, 0]


def _solve_balance(jumps: sparse.csr_array) -> Floats:
    """Return the stationary probabilities by inverse iteration, whose small shift keeps the system nonsingular."""
    exit_probs = jumps.sum(axis=1)
    factors = linalg.splu((sparse.diags_array(exit_probs * (1 + _INVERSE_ITERATION_SHIFT)) - jumps).T.tocsc())
    probs = np.full(len(exit_probs), 1 / len(exit_probs))
    for _ in range(_ITERATIONS_PER_CHECK):
        previous, probs = probs, factors.solve(probs * exit_probs)
        probs /= probs.sum()
        if abs(probs - previous).sum() < 1e-13:
            return probs
    raise ModelError(t"These {'transitions':parameter} mix too slowly to determine their stationary distribution.")
