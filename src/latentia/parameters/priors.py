"""Priors for maximum a posteriori (MAP) estimation."""

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.simplex import normalize_weights
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import describe_first_entry, to_finite_array
from latentia.core.values import ValueObject


class Dirichlet(ValueObject):
    """A prior on probabilities, which adds `concentration` − 1 to each expected count.

    Parameters
    ----------
    concentration : float or array_like
        At least 1. One number, one per outcome, or an array with the shape of the probabilities.

    Examples
    --------
    A prior that favors self-transitions:

    >>> transitions = lt.Markov(prior=lt.Dirichlet([[10, 1], [1, 10]]))
    >>> transitions.prior.concentration.diagonal()
    array([10., 10.])
    """

    saved_type = "Dirichlet"

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = to_finite_array("concentration", concentration)
        if (is_invalid := self.concentration < 1).any():
            entry = describe_first_entry("concentration", self.concentration, is_invalid)
            raise ModelError(t"{entry}, but below 1 the posterior has no maximum. Pass values of at least 1.")

    def validate_shape(self, shape: tuple[int, ...]) -> None:
        """Raise ModelError unless the concentration applies to probabilities of a given shape.

        Parameters
        ----------
        shape : tuple of int
            Shape of the probabilities.
        """
        if self.concentration.shape not in ((), shape, shape[-1:]):
            raise ModelError(
                t"The Dirichlet has shape {self.concentration.shape}, but its probabilities have {shape}. "
                t"Pass a {'prior':parameter} with one concentration, or one per probability."
            )

    def reorder(self, order: Ints, axes: int) -> Dirichlet:
        """Renumber the states.

        Parameters
        ----------
        order : ndarray of shape (states,)
            State ``order[k]`` becomes state k.
        axes : int
            Number of state axes of the probabilities.

        Returns
        -------
        Dirichlet
            The permuted prior.
        """
        return Dirichlet(self.concentration[np.ix_(*[order] * min(axes, self.concentration.ndim))])

    def log_density(self, probs: Floats) -> float:
        """Compute the log density up to a constant.

        Parameters
        ----------
        probs : ndarray
            Probabilities p. Zeros are structural and are skipped.

        Returns
        -------
        float
            Σ (concentration − 1) log p.
        """
        return float(((self.concentration - 1) * np.log(probs + (probs == 0))).sum())


def validate_dirichlet_prior(prior: object) -> Dirichlet | None:
    """Validate the `prior` argument of a component whose parameters are probabilities.

    Parameters
    ----------
    prior : object
        The argument.

    Returns
    -------
    Dirichlet or None
        The same object.
    """
    if not isinstance(prior, Dirichlet | None):
        raise ModelError(t"A {'prior':parameter} on probabilities must be lt.Dirichlet(...) or None; got {prior!r}.")
    return prior


def validate_beta_prior(prior: object) -> Dirichlet | None:
    """Validate the `prior` argument of a component whose probabilities each have two outcomes.

    Parameters
    ----------
    prior : object
        The argument.

    Returns
    -------
    Dirichlet or None
        The same object.
    """
    dirichlet = validate_dirichlet_prior(prior)
    if dirichlet and dirichlet.concentration.shape not in ((), (2,)):
        raise ModelError(
            t"The Dirichlet has shape {dirichlet.concentration.shape}, but this {'prior':parameter} takes one "
            t"concentration, or two: for failure and for success."
        )
    return dirichlet


def estimate_probabilities(counts: Floats, prior: Dirichlet | None, current: Floats, fixed_mask: Bools) -> Floats:
    """Compute MAP probabilities along the last axis.

    Parameters
    ----------
    counts : ndarray
        Expected counts.
    prior : Dirichlet or None
        None gives the maximum-likelihood estimate.
    current : ndarray
        Current probabilities. Zeros, and rows without counts, are kept.
    fixed_mask : ndarray of bool
        Further entries to keep.

    Returns
    -------
    ndarray
        Probabilities with the shape of `current`.
    """
    return normalize_weights(counts if prior is None else counts + (prior.concentration - 1), current, fixed_mask)


def compute_probability_gradient(counts: Floats, prior: Dirichlet | None, probs: Floats) -> Floats:
    """Differentiate Σ counts · log(probs) plus the log prior with respect to each probability.

    Parameters
    ----------
    counts : ndarray
        Expected count of each outcome, along the last axis.
    prior : Dirichlet or None
        Prior on `probs`.
    probs : ndarray
        Probabilities, shaped like `counts`.

    Returns
    -------
    ndarray
        Partial derivatives. Those of zero probabilities, which have no coordinate, are finite but arbitrary.
    """
    return np.asarray((counts if prior is None else counts + (prior.concentration - 1)) / (probs + (probs == 0)))


def compute_success_gradient(failures: Floats, successes: Floats, prior: Dirichlet | None, probs: Floats) -> Floats:
    """Differentiate a binomial log-likelihood plus the log prior with respect to the probabilities of success.

    Parameters
    ----------
    failures, successes : ndarray
        Expected counts.
    prior : Dirichlet or None
        Prior on the probabilities of failure and success.
    probs : ndarray
        Probabilities of success, shaped like the counts.

    Returns
    -------
    ndarray
    """
    counts, outcome_probs = np.stack([failures, successes], axis=-1), np.stack([1 - probs, probs], axis=-1)
    return np.diff(compute_probability_gradient(counts, prior, outcome_probs))[..., 0]


class InverseWishart(ValueObject):
    """A prior on covariances, which gives the estimate Σ = (β + scatter) / (α + rows).

    Parameters
    ----------
    alpha : float
        Weight α of the prior, in rows. Zero or more.
    beta : float or array_like
        Prior scatter β, in the data's units squared: one number, one per column, or a positive definite matrix.

    Examples
    --------
    A prior variance of 2 with the weight of 5 rows:

    >>> emission = lt.Gaussian(prior=lt.InverseWishart(alpha=5, beta=10))
    >>> float(emission.prior.beta / emission.prior.alpha)
    2.0
    """

    saved_type = "InverseWishart"

    def __init__(self, alpha: float, beta: ArrayLike) -> None:
        weight, self.beta = to_finite_array("alpha", alpha), to_finite_array("beta", beta)
        if weight.ndim or weight < 0:
            raise ModelError(t"{'alpha':parameter} must be one number, zero or more; got {alpha!r}.")
        self.alpha = float(weight)
        matrix = self.beta if self.beta.ndim > 1 else self.beta.min(keepdims=True).reshape(1, 1)
        if matrix.shape != (len(matrix),) * 2 or (matrix.diagonal() <= 0).any():
            raise ModelError(
                t"{'beta':parameter} must be a number above zero, one per column, or a square matrix; got {beta!r}."
            )
        correlations = matrix / np.outer(matrix.diagonal() ** 0.5, matrix.diagonal() ** 0.5)
        if not np.allclose(correlations, correlations.T) or np.linalg.eigvalsh(correlations)[0] <= 0:
            raise ModelError(t"As a matrix, {'beta':parameter} must be symmetric and positive definite; got {beta!r}.")

    def get_matrix(self, column_count: int) -> Floats:
        """Return β as a matrix.

        Parameters
        ----------
        column_count : int
            Number of observed columns.

        Returns
        -------
        ndarray of shape (column_count, column_count)
            A symmetric matrix.
        """
        diagonal = self.get_diagonal(column_count)
        return (self.beta + self.beta.T) / 2 if self.beta.ndim == 2 else np.diag(diagonal)

    def get_diagonal(self, column_count: int) -> Floats:
        """Return the diagonal of β.

        Parameters
        ----------
        column_count : int
            Number of observed columns.

        Returns
        -------
        ndarray of shape (column_count,)
            The prior scatter of each column.
        """
        if self.beta.ndim and len(self.beta) != column_count:
            raise ModelError(
                t"The prior's {'beta':parameter} has shape {self.beta.shape}, but there are {column_count} columns."
            )
        return self.beta.diagonal() if self.beta.ndim == 2 else np.full(column_count, self.beta)
