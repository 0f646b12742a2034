"""The interfaces through which reporting reads fits and selections.

A fit's `repr` and `report` call into this package, so importing `Fit` or `Selection` here would form a cycle.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from numpy.typing import ArrayLike

from latentia.core.arrays import Array, Floats
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.models.base import Model

type Occupancy = tuple[Floats, Floats]  # Each state's expected row count and mean self-transition probability.


@runtime_checkable
class FitResult(Protocol):
    """The members of `lt.Fit` that summaries, plots and reports read."""

    @property
    def model(self) -> Model:
        """The fitted model."""

    @property
    def has_standard_errors(self) -> bool:
        """Whether they have been computed."""

    @property
    def data(self) -> SequenceDataset:
        """The training data."""

    @property
    def log_likelihood(self) -> float:
        """Log-likelihood of the fitted model."""

    @property
    def aic(self) -> float:
        """Akaike information criterion."""

    @property
    def bic(self) -> float:
        """Bayesian information criterion."""

    @property
    def history(self) -> Floats:
        """Log posterior before the first iteration and after each one."""

    @property
    def converged(self) -> bool:
        """Whether the optimizer met its tolerance."""

    @property
    def degenerate(self) -> bool:
        """Whether a state collapsed."""

    @property
    def n_iter(self) -> int:
        """Number of iterations."""

    @property
    def n_params(self) -> int:
        """Number of free parameters."""

    @property
    def n_scored(self) -> int:
        """Number of rows in the likelihood."""

    @property
    def n_starts(self) -> int:
        """Number of starts."""

    @property
    def n_best(self) -> int:
        """Number of starts that reached this optimum."""

    @property
    def occupancy(self) -> Occupancy | None:
        """Use of each discrete state, or None if the states are continuous."""

    @property
    def warnings(self) -> Sequence[str]:
        """Messages of the warnings that the fit issued."""

    @property
    def notes(self) -> Sequence[str]:
        """Warnings and other diagnostics."""

    def compute_parameter_columns(self, level: float = 0.95) -> Mapping[str, ArrayLike]:
        """Compute each parameter's estimate, standard error and confidence interval.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        mapping
            The columns of `Fit.parameters`.
        """

    def compute_effect_columns(self, name: Name) -> Mapping[str, Array]:
        """Compute the stationary probabilities and emission means against an input, with 95% intervals.

        Parameters
        ----------
        name : str or int
            The input.

        Returns
        -------
        mapping
            The columns of `Fit.effects`.
        """


@runtime_checkable
class SelectionResult(Protocol):
    """The members of the result of `lt.select` that summaries, plots and reports read. Sequences are in rank order."""

    @property
    def criterion(self) -> str:
        """Name of the ranking criterion."""

    @property
    def best(self) -> FitResult:
        """The first-ranked fit."""

    @property
    def fits(self) -> Sequence[FitResult]:
        """Each candidate's fit."""

    @property
    def scores(self) -> Sequence[float]:
        """Each candidate's value of the criterion."""

    @property
    def labels(self) -> Sequence[str]:
        """Each candidate's description."""

    @property
    def flaws(self) -> Sequence[str]:
        """The reason why each score is unreliable, or an empty string."""

    @property
    def resolutions(self) -> Mapping[Name, float]:
        """Grid spacing of each column that is scored by cell probabilities."""
