"""`Fit`, the result of `lt.fit`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast, override

from numpy.typing import ArrayLike

from latentia.core.arrays import Array, Floats
from latentia.core.atomic_write import PathLike
from latentia.core.errors import ModelError
from latentia.core.validation import to_float_array
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.data.tables import to_frame
from latentia.estimation.diagnostics import list_model_notes
from latentia.estimation.objective import Occupancy
from latentia.estimation.specification import FitSpecification
from latentia.io.snapshots import require_unchanged
from latentia.models.base import FitOrigin, Model
lazy from latentia.estimation.hmm.effects import InputGrid
lazy from latentia.estimation.parameter_labels import label_parameters, list_parameter_names
lazy from latentia.estimation.uncertainty import Uncertainty, get_critical_value
lazy from latentia.reporting.protocols import FitResult, SelectionResult
lazy from latentia.reporting.report import write_report
lazy from latentia.reporting.summary import format_html_summary, format_text_summary

type Frame = Any  # A dataframe of the library that the data came from.

_METRIC_NAMES = ("log_likelihood", "converged", "n_iter", "n_params", "n_scored", "aic", "bic", "n_starts", "n_best")


class Reportable:
    """Base class of `Fit` and `Selection`, which delegates their presentation to the reporting layer."""

    @override
    def __repr__(self) -> str:
        return format_text_summary(cast("FitResult | SelectionResult", self))

    def _repr_html_(self) -> str:
        return format_html_summary(cast("FitResult | SelectionResult", self))

    def report(self, path: PathLike, command: str | None = None) -> None:
        """Write a self-contained HTML page with the summary, the parameters' intervals and the plots.

        Parameters
        ----------
        path : path-like
            The file to write.
        command : str, optional
            The command line that produced the result, shown on the page.
        """
        write_report(cast("FitResult | SelectionResult", self), path, command)


@dataclass(frozen=True, eq=False, repr=False)
class Fit[M: Model](Reportable):
    """A fitted model with its scores and diagnostics. Print it for a summary.

    Attributes
    ----------
    model : model
        The fitted model.
    log_likelihood : float
        Log-likelihood of `model`.
    history : ndarray of shape (n_iter + 1,)
        Log posterior of the best run at its start and after each update.
    converged : bool
        Whether that run met the tolerance.
    n_iter, e_steps : int
        Its numbers of updates and of passes over the data.
    n_params : int
        Number of free parameters, which excludes fixed values and given zero probabilities.
    n_scored : int
        Number of rows that contribute to the likelihood.
    n_starts, n_best : int
        Number of starts tried, and how many reached this optimum.
    degenerate : bool
        Whether a state collapsed, which inflates the likelihood.
    warnings : tuple of str
        The messages that were issued as a `FitWarning`.
    occupancy : Occupancy or None
        Expected row count and self-transition probability of each state, if the states are discrete.

    Examples
    --------
    >>> fit = lt.fit(lt.HMM(1, lt.Poisson()), [3, 5] * 50)
    >>> fit.converged, fit.n_params, fit.n_scored
    (True, 1, 100)
    """

    model: M
    log_likelihood: float
    history: Floats
    converged: bool
    n_iter: int
    n_params: int
    n_scored: int
    n_starts: int
    n_best: int
    e_steps: int
    degenerate: bool
    warnings: tuple[str, ...]
    occupancy: Occupancy | None
    _objective_notes: tuple[str, ...]
    _specification: FitSpecification[M, SequenceDataset]

    def __post_init__(self) -> None:
        start = self._specification.model
        if start is not self.model:
            earlier = start.fit_origin or FitOrigin()  # A continued fit has the origin of the first one.
            self.model.record_fit_origin(FitOrigin(earlier.model or start, self._specification.learn))

    def with_note(self, note: str) -> Fit[M]:
        """Copy the fit with another note before its own.

        Parameters
        ----------
        note : str

        Returns
        -------
        Fit
        """
        return replace(self, _objective_notes=(note, *self._objective_notes))

    @property
    def data(self) -> SequenceDataset:
        """A copy of the validated data, which every model operation accepts.

        For data that was too large to copy, this raises `DataError` if it has changed since the fit.
        """
        return require_unchanged(self._specification.data)

    @property
    def aic(self) -> float:
        """Akaike information criterion. Lower is better."""
        return compute_criterion("aic", self.log_likelihood, self.n_params, self.n_scored)

    @property
    def bic(self) -> float:
        """Bayesian information criterion. Lower is better."""
        return compute_criterion("bic", self.log_likelihood, self.n_params, self.n_scored)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Messages about collapsed, empty or duplicate states, parameter bounds and autocorrelated residuals."""
        return (*self.warnings, *self._objective_notes, *list_model_notes(self.model, self.data))

    def get_metrics(self) -> dict[str, object]:
        """Return the scores, counts, notes and history as JSON-compatible values.

        Returns
        -------
        dict
            Keyed by attribute name.
        """
        metrics = {name: getattr(self, name) for name in _METRIC_NAMES}
        return metrics | {"notes": list(self.notes), "history": self.history.tolist()}

    @property
    def has_standard_errors(self) -> bool:
        """Whether the standard errors have been computed, so that reading them again costs little."""
        return "_uncertainty" in vars(self)

    @cached_property
    def _uncertainty(self) -> Uncertainty[M, object]:
        require_unchanged(self._specification.data)
        return Uncertainty(self._specification.create_objective(), self.model)

    def compute_parameter_columns(self, level: float = 0.95) -> dict[str, Any]:
        """Compute the table of `parameters` without requiring a dataframe library.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability of the intervals.

        Returns
        -------
        dict
            A list or array for each column.
        """
        critical_value = get_critical_value(level)
        labels = label_parameters(self.model, self._specification.data)
        return {**self._uncertainty.compute_parameter_columns(critical_value), **labels}

    def parameters(self, level: float = 0.95) -> Frame:
        """Tabulate each parameter's estimate, standard error and interval, from the observed information.

        The first call takes one or two E-steps per parameter, or ``n_params**2`` likelihoods without a gradient.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability of the intervals.

        Returns
        -------
        dataframe
            Columns `parameter`, `estimate`, `standard_error`, `low`, `high` and `note`. For a parameter that is fixed,
            on a boundary or not identified, `note` says so and the standard error and interval are NaN.
            `state`, `column` and `term` give the names that the parameter's indices refer to.

        Examples
        --------
        >>> fit = lt.fit(lt.HMM(1, lt.Poisson()), [3, 5] * 50)
        >>> round(list(fit.parameters()["standard_error"])[-1], 2)
        0.2
        """
        return to_frame(self.compute_parameter_columns(level), self._specification.data.frame_backend)

    def parameter_covariance(self) -> Frame:
        """Tabulate the covariance of the estimates, whose diagonal holds the squared standard errors.

        Returns
        -------
        dataframe
            One row and one column per row of `parameters`, in that order and with its names, which are also the index
            in pandas. A parameter that has no standard error has NaN in its row and column.

        Examples
        --------
        >>> fit = lt.fit(lt.HMM(1, lt.Poisson()), [3, 5] * 50)
        >>> round(list(fit.parameter_covariance()["emission.rates[0, 0]"])[-1], 3)
        0.04
        """
        names, covariance = list_parameter_names(self.model), self._uncertainty.compute_parameter_covariance()
        frame = to_frame(dict(zip(names, covariance, strict=True)), self._specification.data.frame_backend)
        if hasattr(frame, "index"):
            frame.index = frame.columns.rename("parameter")
        return frame

    def compute_effect_columns(
        self, name: Name, values: ArrayLike | None = None, level: float = 0.95
    ) -> dict[str, Array]:
        """Compute the table of `effects` without requiring a dataframe library.

        Parameters
        ----------
        name, values, level
            As in `effects`.

        Returns
        -------
        dict of str to ndarray
        """
        critical_value, grid = get_critical_value(level), InputGrid(self.model, self.data, name, values)
        return grid.compute_columns(self._uncertainty, critical_value)

    def effects(self, name: Name, values: ArrayLike | None = None, level: float = 0.95) -> Frame:
        """Tabulate an HMM's stationary probabilities and emission means against one input, with intervals.

        The other inputs, and any lagged observations, stay at their medians. `lt.plot(fit, "effects")` draws the table.

        Parameters
        ----------
        name : str or int
            An input of the transitions, which gives stationary probabilities, or of the emission, which gives means.
        values : array_like, optional
            Values of that input. Defaults to 25 across its range, or to its distinct values if it has no more.
        level : float, default 0.95
            Coverage probability of the pointwise intervals.

        Returns
        -------
        dataframe
            Columns `quantity` ("stationary probability" or "mean"), `column`, `state` and `value`, and then
            `estimate`, `standard_error`, `low`, `high` and `note`.

        Examples
        --------
        >>> table = {"dose": [0, 0, 1, 1] * 25, "response": [0.9, 1.1, 2.9, 3.1] * 25}
        >>> fit = lt.fit(lt.HMM(1, lt.Gaussian(inputs="dose")), table)
        >>> np.round(list(fit.effects("dose", [0, 0.5])["estimate"]), 2)
        array([1., 2.])
        """
        return to_frame(self.compute_effect_columns(name, values, level), self._specification.data.frame_backend)

    def interval(self, function: Callable[[M], ArrayLike], level: float = 0.95) -> tuple[Floats, Floats]:
        """Compute a confidence interval for a function of the model.

        Parameters
        ----------
        function : callable
            Takes a model and returns a number or an array.
        level : float, default 0.95
            Coverage probability.

        Returns
        -------
        low, high : float or ndarray
            Shaped like the result of `function`, and NaN where that depends on a parameter at a boundary.

        Examples
        --------
        >>> fit = lt.fit(lt.HMM(1, lt.Poisson()), [3, 5] * 50)
        >>> np.round(fit.interval(lambda model: model.emission.rates[0, 0]), 1)
        array([3.6, 4.4])
        """
        example = "such as lambda model: model.dwell_times()"
        if not callable(function):
            raise ModelError(
                t"{'function':parameter} must be a function of the model, {example}; got {function!r}. "
                t"For every parameter's interval, use fit.parameters()."
            )
        if (value := function(self.model)) is None:
            raise ModelError(t"{'function':parameter} returned None. It must return a number or an array, {example}.")
        shape, critical_value = (
            to_float_array("The value that function returns", value).shape,
            get_critical_value(level),
        )
        low, high = self._uncertainty.propagate_uncertainty(function, critical_value).bounds.reshape(2, *shape)
        return low, high

    @override
    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_uncertainty"}


def compute_criterion(criterion: str, log_likelihood: float, parameter_count: int, row_count: int) -> float:
    """Compute an information criterion.

    Parameters
    ----------
    criterion : str
        "aic" selects the AIC penalty, and any other value the BIC penalty.
    log_likelihood : float
        The maximized log-likelihood.
    parameter_count, row_count : int
        Numbers of free parameters and scored rows.

    Returns
    -------
    float
    """
    return (2 if criterion == "aic" else math.log(row_count)) * parameter_count - 2 * log_likelihood
