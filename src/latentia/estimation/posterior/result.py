"""`Posterior`, the result of `lt.sample_posterior`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.atomic_write import PathLike
from latentia.core.errors import ModelError
from latentia.core.extras import require_extra
from latentia.core.messages import Message, Option
from latentia.core.validation import create_generator, to_float_array, validate_integer
from latentia.core.values import ValueObject
from latentia.data.tables import to_frame
from latentia.estimation.parameter_labels import list_parameter_names
from latentia.estimation.posterior.averaging import average_forecasts, average_smoothed
from latentia.estimation.posterior.convergence import compute_bulk_ess, compute_r_hat, compute_tail_ess
from latentia.estimation.posterior.values import replace_parameters
from latentia.estimation.result import Frame
from latentia.estimation.uncertainty import get_critical_value
from latentia.inference.results import Prediction, Result
from latentia.io.serialization import save_value
from latentia.models.base import Model
from latentia.models.hmm import HMM
lazy from latentia.reporting.layout import format_html, format_text
lazy from latentia.reporting.posterior import summarize_posterior

_MAX_R_HAT, _MIN_ESS = 1.05, 100
_AVERAGED_DRAWS = 200


class Posterior[M: Model](ValueObject):
    """Draws of a model's parameters. Print it for a summary.

    Parameters
    ----------
    model : model
        The estimate of `lt.fit`, or the given `StateSpace`. It supplies the structure and the constant parameters.
    draws : mapping of str to array_like of shape (chains, draws, ...)
        Values of the free parameters. As an attribute, it has the constant parameters too.
    priors : mapping of str to str
        Description of each free parameter's prior.
    notes : sequence of str
        Sentences for the summary.

    Examples
    --------
    >>> model = lt.HMM(1, lt.Poisson())
    >>> posterior = lt.sample_posterior(model, [3, 5, 4, 2, 6], draws=200)
    >>> posterior.forecast([3, 5, 4, 2, 6], steps=2).quantile(0.5).ravel()
    array([4., 4.])
    """

    saved_type = "Posterior"

    def __init__(
        self, model: M, draws: Mapping[str, ArrayLike], priors: Mapping[str, str], notes: Sequence[str] = ()
    ) -> None:
        self.model, self.priors, self.notes = model, dict(priors), tuple(notes)
        values = model.get_parameters()
        arrays = {name: to_float_array(name, draws[name]) for name in self.priors}
        self._shape = shape = next(iter(arrays.values())).shape[:2]
        for name, array in arrays.items():
            if array.shape != (expected := shape + values[name].shape):
                raise ModelError(t"The draws of {name:parameter} have shape {array.shape}; expected {expected}.")
        self.draws: dict[str, Floats] = {
            name: np.broadcast_to(arrays.get(name, value), shape + value.shape) for name, value in values.items()
        }

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | {"draws": {name: self.draws[name] for name in self.priors}}

    @cached_property
    def scalar_draws(self) -> dict[str, Floats]:
        """The draws of each entry that varies, with shape (chains, draws), by names such as "emission.rates[0, 0]"."""
        return {name: draws for name, draws in self._entry_draws.items() if draws.min() < draws.max()}

    @cached_property
    def _entry_draws(self) -> dict[str, Floats]:
        entries = [draws[:, :, *index] for draws in self.draws.values() for index in np.ndindex(draws.shape[2:])]
        return dict(zip(list_parameter_names(self.model), entries, strict=True))

    @cached_property
    def _diagnostics(self) -> Floats:
        functions = compute_r_hat, compute_bulk_ess, compute_tail_ess
        return np.array([[function(draws) for draws in self._entry_draws.values()] for function in functions])

    @property
    def warnings(self) -> tuple[str, ...]:
        """The message that is issued as a `FitWarning` if an R-hat exceeds 1.05 or an ESS is below 100."""
        names, (r_hats, *sizes) = list(self._entry_draws), self._diagnostics
        least_sizes, problems = np.minimum(*sizes), []
        if np.isnan(r_hats).all():
            problems.append("the chains are too short to assess, or did not move")
        if (r_hats > _MAX_R_HAT).any():
            problems.append(f"{names[np.nanargmax(r_hats)]} has R-hat {np.nanmax(r_hats):.3f}")
        if (least_sizes < _MIN_ESS).any():
            problems.append(f"{names[np.nanargmin(least_sizes)]} has an ESS of {np.nanmin(least_sizes):.0f}")
        advice = t"Raise {Option('draws')} and {Option('warmup')}, or use stronger priors or fewer states."
        return (Message(t"The draws are unreliable: {', and '.join(problems)}. {advice}"),) if problems else ()

    def compute_parameter_columns(self, level: float = 0.95) -> dict[str, Floats | list[str]]:
        """Compute the table of `parameters` without requiring a dataframe library.

        Parameters
        ----------
        level : float, default 0.95
            Probability of the intervals.

        Returns
        -------
        dict
        """
        get_critical_value(level)  # Validates it.
        rows = []
        for name, draws in self._entry_draws.items():
            if name in self.scalar_draws:
                with np.errstate(over="ignore"):  # A very vague prior can give an empty state any value.
                    mean, sd = draws.mean(), draws.std(ddof=1)
                rows.append([mean, sd, *np.quantile(draws, [(1 - level) / 2, (1 + level) / 2])])
            else:
                rows.append([draws[0, 0], 0.0, draws[0, 0], draws[0, 0]])
        headings = "mean", "sd", "low", "high", "r_hat", "ess_bulk", "ess_tail"
        columns = dict(zip(headings, [*np.transpose(rows), *self._diagnostics], strict=True))
        return {"parameter": list(self._entry_draws), **columns}

    def parameters(self, level: float = 0.95) -> Frame:
        """Tabulate each parameter's mean, standard deviation, central interval and convergence diagnostics.

        Parameters
        ----------
        level : float, default 0.95
            Probability of the intervals.

        Returns
        -------
        dataframe
            With columns parameter, mean, sd, low, high, r_hat, ess_bulk and ess_tail. The last three are NaN for a
            constant entry.
        """
        return to_frame(self.compute_parameter_columns(level), None)

    def select_models(self, n: int = _AVERAGED_DRAWS) -> list[M]:
        """Create the models of evenly spaced draws from all chains.

        Parameters
        ----------
        n : int, default 200
            Number of models. If there are fewer draws, all are used.

        Returns
        -------
        list of model
        """
        total = self._shape[0] * self._shape[1]
        count = min(validate_integer("n", n, 1), total)
        indices = [divmod(index * total // count, self._shape[1]) for index in range(count)]
        values = [{name: np.array(self.draws[name][index]) for name in self.priors} for index in indices]
        return [replace_parameters(self.model, each) for each in values]

    def smooth(self, data: DataSource, *, n: int = _AVERAGED_DRAWS) -> Result:
        """Compute the distribution of each row's state given all rows, averaged over the draws.

        Parameters
        ----------
        data : array_like, dataframe or Data
            The observations.
        n : int, default 200
            Number of draws to average.

        Returns
        -------
        Result
            As from the model's `smooth`. Its `log_likelihood` is the mean over the draws.
        """
        dataset, models = self.model.prepare_data(data), self.select_models(n)
        return replace(average_smoothed((model.smooth(dataset) for model in models), len(models)), model=self.model)

    def forecast(
        self,
        data: DataSource,
        steps: int | None = None,
        *,
        future: DataSource = None,
        n: int = _AVERAGED_DRAWS,
        seed: Seed = 0,
    ) -> Prediction:
        """Compute the distribution of the rows that follow each sequence, including the parameters' uncertainty.

        Parameters
        ----------
        data, steps, future
            As in the model's `forecast`.
        n : int, default 200
            Number of draws to average.
        seed : int, numpy.random.Generator or None, default 0
            For an HMM whose forecasts are simulated.

        Returns
        -------
        Prediction
            The mixture of the draws' forecasts.
        """
        dataset, rng = self.model.prepare_data(data), create_generator(seed)
        forecasts = [
            model.forecast(dataset, steps, future=future, seed=int(rng.integers(2**63)))
            if isinstance(model, HMM)
            else model.forecast(dataset, steps, future=future)
            for model in self.select_models(n)
        ]
        return replace(average_forecasts(forecasts), model=self.model)

    def to_arviz(self) -> object:
        """Export the free parameters. This requires the extra ``latentia[arviz]``.

        Returns
        -------
        xarray.DataTree
            ArviZ's data structure, with a "posterior" group.
        """
        with require_extra("arviz", "to_arviz"):
            import arviz
        return cast(object, arviz.from_dict({"posterior": {name: np.array(self.draws[name]) for name in self.priors}}))

    def save(self, path: PathLike) -> None:
        """Write the model, the draws and the descriptions of the priors as JSON, which `lt.load` restores exactly.

        Parameters
        ----------
        path : str or path
            File to write.
        """
        save_value(self, path)

    @override
    def __repr__(self) -> str:
        return format_text(summarize_posterior(self))

    def _repr_html_(self) -> str:
        return format_html(summarize_posterior(self))
