"""Detection and reporting of states whose variance collapses onto a few rows or onto tied values."""

from typing import Literal

from latentia.core.arrays import Bools, Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import CollapseError, ModelError
from latentia.core.messages import Message, Text
from latentia.data.roles import Name

DEFAULT_PRIOR_WEIGHT = 1e-6  # Equivalent sample size of the default prior, in rows.
MAX_COLLAPSED_VARIANCE = 0.01  # In units of `compute_change_scales`.


def validate_default_prior(prior: object) -> Literal["auto"] | None:
    """Validate the `prior` argument of a family that has only the default prior.

    Parameters
    ----------
    prior : object
        Value received.

    Returns
    -------
    "auto" or None
    """
    if prior is None:
        return None
    if isinstance(prior, str) and prior == "auto":
        return "auto"
    raise ModelError(t'{"prior":parameter} must be "auto" or None for this family; got {prior!r}.')


def detect_collapse(weight: Floats, min_scatter: Floats, dimension: int, self_transition_probs: Floats) -> Bools:
    """Test which states have collapsed.

    Parameters
    ----------
    weight : ndarray
        Expected number of rows in each state.
    min_scatter : ndarray
        Smallest eigenvalue of each state's scatter, in units of `compute_change_scales`.
    dimension : int
        Number of observed columns and regressors.
    self_transition_probs : ndarray
        Probability that each state follows itself.

    Returns
    -------
    ndarray of bool
    """
    has_few_rows = (weight < 5 * dimension) & (min_scatter < MAX_COLLAPSED_VARIANCE * weight)
    # A persistent state may be a constant regime. A transient one has only collected tied values.
    has_only_ties = (min_scatter < DEFAULT_PRIOR_WEIGHT) & (self_transition_probs < 0.8)
    return (has_few_rows | has_only_ties) & (weight >= 0.5)


def create_collapse_diagnostic(state_name: str, weight: float, column: Name, suggestion: Text) -> Diagnostic:
    """Describe a collapsed state whose likelihood the prior keeps finite.

    Parameters
    ----------
    state_name, column : str
        The state, and the column with the least variance.
    weight : float
        Expected number of rows in the state.
    suggestion : str or Template
        Alternative to using fewer states.

    Returns
    -------
    Diagnostic
    """
    message = Message(
        t"State {state_name} collapsed: its {weight:.3g} rows barely vary in column {column:column}, "
        t"which inflates the likelihood. Use fewer states, or {suggestion}."
    )
    return Diagnostic(message, degenerate=True)


def create_collapse_error(state: int, weight: float, column: Name, suggestion: Text) -> CollapseError:
    """Describe a collapsed state whose likelihood is unbounded.

    Parameters
    ----------
    state : int
        Index of the state.
    weight : float
        Expected number of rows in the state.
    column : str or int
        Column whose variance is zero.
    suggestion : str or Template
        Alternative to using fewer states.

    Returns
    -------
    CollapseError
    """
    return CollapseError(
        t"State {state:state} collapsed onto {weight:.3g} rows: its variance in column {column:column} fell to zero, "
        t"where the likelihood has no maximum. Use fewer states, or {suggestion}."
    )
