"""A constant transition matrix."""

from typing import Self, cast, override

from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.data.batch import PackedBatch
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet
from latentia.transitions.base import Transitions
from latentia.transitions.probabilities import Probabilities
from latentia.transitions.stationary import differentiate_stationary_term, estimate_stationary_matrix
lazy from latentia.transitions.sparse import SparseMarkov


class _SparseDispatch:
    """Makes `Markov` of a SciPy sparse matrix a `SparseMarkov`. As a base class, it leaves the signature unchanged."""

    def __new__(cls, *arguments: object, **options: object) -> Self:
        is_sparse = cls is Markov and hasattr(arguments[0] if arguments else options.get("matrix"), "tocsr")
        return cast(Self, object.__new__(SparseMarkov if is_sparse else cls))


class Markov(Probabilities, Transitions[Floats], _SparseDispatch):
    """A time-homogeneous Markov chain.

    Parameters
    ----------
    matrix : array_like of shape (states, states), optional
        Entry (i, j) is the probability of a transition from state i to state j. A given zero stays zero in a fit.
        With a SciPy sparse matrix, time and memory are proportional to the nonzero entries.
    prior : Dirichlet, optional
        Prior on each row.
    fixed : str, list or mapping, optional
        "matrix", or a mapping from it to a mask of the rows or entries that `lt.fit` must not change.

    Examples
    --------
    >>> transitions = lt.Markov([[0.9, 0.1], [0.5, 0.5]])
    >>> lt.HMM(2, lt.Gaussian(), transitions).dwell_times()
    array([10.,  2.])
    """

    saved_type = "Markov"
    compiled_arguments = frozenset({"matrix", "prior", "fixed"})

    matrix: Floats
    is_time_varying = False
    _parameter_name, _argument_name, _axis_count = "matrix", "transitions", 2

    def __init__(self, matrix: ArrayLike | None = None, *, prior: Dirichlet | None = None, fixed: Fixed = None) -> None:
        super().__init__(matrix, prior, fixed)

    @override
    def get_matrix(self) -> Floats:
        return self.matrix

    @override
    def compute_statistics(self, batch: PackedBatch, pair_probs: Floats) -> Floats:
        return pair_probs

    @override
    def get_transition_counts(self, statistics: Floats) -> Floats:
        return statistics

    @override
    def update_stationary(self, statistics: Floats, initial_counts: Floats) -> Self:
        counts = statistics if self.prior is None else statistics + (self.prior.concentration - 1)
        free_mask = (self.matrix > 0) & ~self.get_fixed_mask("matrix")
        return self.replace_unchecked(matrix=estimate_stationary_matrix(self.matrix, free_mask, counts, initial_counts))

    @override
    def compute_stationary_gradient(self, other: Self, statistics: Floats, initial_counts: Floats) -> Floats:
        gradient = other.compute_parameter_gradients(statistics)["matrix"]
        gradient = gradient + differentiate_stationary_term(other.matrix, initial_counts)
        return self._transform_gradients(other, {"matrix": gradient})

    @override
    def initialize_from_matrix(self, matrix: Floats) -> Self:
        return self if self.matrix is not None else self.replace_unchecked(matrix=matrix)
