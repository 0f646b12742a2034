"""The distribution of the first state."""

from collections.abc import Iterable
from typing import Self, cast, override

from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.parameters.constraints import Constraint
from latentia.parameters.group import Fixed, parse_input_names
from latentia.parameters.priors import Dirichlet
from latentia.transitions.base import Transitions
from latentia.transitions.probabilities import Probabilities
lazy from latentia.transitions.row_initial import LogisticInitial

type InputNames = Name | Iterable[Name] | None


class _InitialSelector(Probabilities):
    """Selects the class of ``lt.Initial(...)``. In `Initial` itself, `__new__` would hide the signature."""

    def __new__(cls, *values: object, **options: object) -> Self:
        has_inputs = cls is Initial and bool(parse_input_names(options.get("inputs")))
        return cast(Self, object.__new__(LogisticInitial if has_inputs else cls))


class Initial(_InitialSelector):
    """The distribution of the state at the first row of each sequence.

    Parameters
    ----------
    probs : array_like of shape (states,), optional
        Probability of each state. A given zero stays zero in a fit.
    inputs : str, int or list of them, optional
        Names of input columns. With u as their values in a sequence's first row, log(P(k) / P(0)) is then
        ``offsets[k] + coefficients[k] · u``, and ``at(table)`` gives the probabilities. `probs` applies where u is 0.
    offsets, coefficients : array_like of shapes (states,) and (states, inputs), optional
        The parameters with `inputs`. Those of state 0 are normalized to zero.
    prior : Dirichlet, optional
        Prior on `probs`.
    fixed : str, list or mapping, optional
        "probs", or a mapping from it to a mask of the entries that `lt.fit` must not change.

    Examples
    --------
    >>> lt.Initial([0.9, 0.1], fixed="probs").probs
    array([0.9, 0.1])
    """

    saved_type = "Initial"
    compiled_arguments = frozenset({"probs", "prior", "fixed"})

    probs: Floats
    _parameter_name, _argument_name = "probs", "initial"

    input_names: tuple[Name, ...] = ()
    is_row_dependent = False  # Whether the distribution depends on each sequence's first row.

    def __init__(
        self,
        probs: ArrayLike | None = None,
        *,
        inputs: InputNames = None,
        offsets: ArrayLike | None = None,
        coefficients: ArrayLike | None = None,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
    ) -> None:
        if offsets is not None or coefficients is not None or parse_input_names(inputs):
            raise ModelError(t"Initial takes offsets and coefficients only with {'inputs':parameter}. Pass probs.")
        super().__init__(probs, prior, fixed)

    @override
    def get_arguments(self) -> dict[str, object]:
        return {"probs": self.probs, "prior": self.prior, "fixed": self.fixed}

    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        """Compute whatever depends only on the data, once per fit.

        Parameters
        ----------
        dataset, state_count : SequenceDataset, int
            The training data, and the number of states.

        Returns
        -------
        Self
        """
        return self

    def get_counts(self, statistics: object) -> Floats:
        """Extract the expected number of sequences that start in each state.

        Parameters
        ----------
        statistics : object
            The E-step's statistics of the initial distribution.

        Returns
        -------
        ndarray of shape (states,)
        """
        return cast(Floats, statistics)


class Stationary(Initial):
    """``initial="stationary"``: the probabilities follow from the transition matrix, so there is no parameter."""

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {}

    def update_transitions(
        self, transitions: Transitions, statistics: object, initial_statistics: object
    ) -> Transitions:
        """Run the M-step of the transitions, which the first states inform too.

        Parameters
        ----------
        transitions : Transitions
            The current transition model.
        statistics, initial_statistics : object
            The E-step's statistics of the transitions and of the initial distribution.

        Returns
        -------
        Transitions
        """
        return transitions.update_stationary(statistics, self.get_counts(initial_statistics))

    def compute_transitions_gradient(
        self, base: Transitions, other: Transitions, statistics: object, initial_statistics: object
    ) -> Floats:
        """Differentiate the log posterior with respect to ``base.to_unconstrained(other)``.

        Parameters
        ----------
        base, other : Transitions
            As in `ParameterGroup.compute_gradient`.
        statistics, initial_statistics : object
            As in `update_transitions`.

        Returns
        -------
        ndarray of shape (coordinates,)
        """
        return base.compute_stationary_gradient(other, statistics, self.get_counts(initial_statistics))
