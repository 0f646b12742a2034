"""Link functions, which map a parameter's domain to the real line."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Floats
from latentia.numerics.angles import wrap_angles
from latentia.numerics.special import safe_log
from latentia.parameters.constraints import ANGLE, POSITIVE, PROBABILITY, REAL, SIMPLEX, Constraint

_MAX_EXPONENT = 700.0  # Keeps a positive parameter finite and above zero.


class Link(NamedTuple):
    """A domain, its link function and the inverse, for arrays with states and then columns on their first axes."""

    constraint: Constraint
    to_predictor: Callable[[Floats], Floats]
    to_parameter: Callable[[Floats], Floats]


def _compute_exponential(predictors: Floats) -> Floats:
    return np.exp(np.minimum(np.maximum(predictors, -_MAX_EXPONENT), _MAX_EXPONENT))


def _compute_logit(probs: Floats) -> Floats:
    return safe_log(probs) - safe_log(1 - probs)


def _compute_logistic(predictors: Floats) -> Floats:
    return 1 / (1 + _compute_exponential(-predictors))


@np.errstate(invalid="ignore")
def _compute_log_odds(probs: Floats) -> Floats:
    return safe_log(probs) - safe_log(probs[:, :1])


def _compute_softmax(predictors: Floats) -> Floats:
    return np.asarray(special.softmax(predictors, axis=1))


IDENTITY, ANGULAR = Link(REAL, np.asarray, np.asarray), Link(ANGLE, np.asarray, wrap_angles)
LOG, LOGIT = Link(POSITIVE, safe_log, _compute_exponential), Link(PROBABILITY, _compute_logit, _compute_logistic)
SOFTMAX = Link(SIMPLEX, _compute_log_odds, _compute_softmax)


def select_link(constraint: Constraint) -> Link:
    """Return the link of a parameter's domain.

    Parameters
    ----------
    constraint : Constraint
        The domain.

    Returns
    -------
    Link
    """
    return next(
        (link for link in (SOFTMAX, LOG, LOGIT, ANGULAR) if isinstance(constraint, type(link.constraint))), IDENTITY
    )
