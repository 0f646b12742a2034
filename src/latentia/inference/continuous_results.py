"""Results of continuous-state models. Each has one row per row of the data, in its input order."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import ndtr, ndtri

from latentia.core.arrays import Array, Bools, Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.validation import to_float_array
from latentia.data.dataset import SequenceDataset
from latentia.inference.components import Decomposition
from latentia.inference.innovations import Innovations, compute_squared_distances
from latentia.inference.results import NamedModel, Result, create_row_key_columns
from latentia.numerics.angles import wrap_angles


def get_state_names(model: NamedModel, state_count: int) -> tuple[str, ...]:
    """Return the names of a model's states.

    Parameters
    ----------
    model : Model
    state_count : int

    Returns
    -------
    tuple of str
        The model's `names`, or "x0", "x1" and so on.
    """
    return tuple(model.names or (f"x{i}" for i in range(state_count)))


@dataclass(frozen=True, eq=False)
class StateEstimates[M: NamedModel = Any](Result[M], Decomposition):
    """The first two moments of each row's state.

    Attributes
    ----------
    means : ndarray of shape (rows, states)
    covariances : ndarray of shape (rows, states, states)
        A variance is inf while the data has not determined a diffuse state.
    log_likelihood : float
    """

    means: Floats
    covariances: Floats
    log_likelihood: float

    @override
    def _get_state_moments(self) -> tuple[Floats, Floats]:
        return self.means, self.covariances

    @override
    def get_columns(self) -> dict[str, object]:
        columns: dict[str, object] = {}
        for (name, means), sds in zip(self.components.items(), self.component_sds.values(), strict=True):
            columns |= {name: means, f"{name}_sd": sds}
        return columns

    def compute_nees(self, states: ArrayLike) -> Floats:
        """Compute the normalized estimation error squared, whose mean is the number of states if the model is right.

        Parameters
        ----------
        states : array_like, shaped like `means`
            The true states, with NaN for those that are unknown.

        Returns
        -------
        ndarray of shape (rows,)
            The squared Mahalanobis distance of the true states from `means`.
        """
        truth, shape = to_float_array("states", states), self.means.shape
        if truth.shape != shape and (*truth.shape, 1) != shape:
            raise DataError(t"{'states':parameter} must have the shape of means, {shape}; got {truth.shape}.")
        errors = truth.reshape(shape) - self.means
        for k in getattr(self.model, "state_angles", None) or ():
            errors[..., k] = wrap_angles(errors[..., k])
        return compute_squared_distances(errors, self.covariances)

    def select_row(self, row: int) -> Self:
        """Return the estimate for one row, whose arrays have no row axis.

        Parameters
        ----------
        row : int

        Returns
        -------
        Self
        """
        arrays = {
            each.name: value for each in fields(self) if isinstance(value := vars(self).get(each.name), np.ndarray)
        }
        return replace(self, **{name: array[row] for name, array in arrays.items()})


@dataclass(frozen=True, eq=False)
class Filtered[M: NamedModel = Any](StateEstimates[M]):
    """The state's `means` and `covariances` given the rows up to each row.

    Attributes
    ----------
    log_densities : ndarray of shape (rows,)
        log p(row | earlier rows), which is 0 for a missing row.
    """

    log_densities: Floats

    def attach_diagnostics(
        self,
        get_innovations: Callable[[], Innovations] | None,
        get_smoothed: Callable[[], Smoothed | None] | None = None,
    ) -> None:
        """Supply the attributes that are computed on first use.

        Parameters
        ----------
        get_innovations : callable or None
            Returns the innovations, in input order and with a row axis.
        get_smoothed : callable, optional
            Returns `smoothed`.
        """
        vars(self)["_sources"] = get_innovations, get_smoothed

    @cached_property
    def _innovations(self) -> Innovations:
        if (get_innovations := vars(self).get("_sources", [None])[0]) is None:
            raise ModelError("This result has no innovations. Read them from the result of model.filter(data).")
        innovations = get_innovations()
        return innovations if np.ndim(self.log_densities) else Innovations._make(array[0] for array in innovations)

    @property
    def innovation(self) -> Floats:
        """Each row minus its prediction from the rows before it, of shape (rows, columns). NaN for a missing cell."""
        return self._innovations.innovation

    @property
    def innovation_cov(self) -> Floats:
        """The covariance of `innovation`, of shape (rows, columns, columns)."""
        return self._innovations.innovation_cov

    @property
    def nis(self) -> Floats:
        """The normalized innovation squared of each row: chi-square, with a degree of freedom per observed cell."""
        return compute_squared_distances(self.innovation, self.innovation_cov)

    @property
    def rejected(self) -> Bools:
        """Whether the gate rejected each row."""
        return self._innovations.rejected

    @cached_property
    def smoothed(self) -> Smoothed | None:
        """After an update of a stream with a `lag`, the state that many rows before the last, if there is one."""
        get_smoothed: Callable[[], Smoothed | None] | None = vars(self).get("_sources", [None, None])[1]
        return get_smoothed() if get_smoothed else None


@dataclass(frozen=True, eq=False)
class Smoothed[M: NamedModel = Any](StateEstimates[M]):
    """The state's `means` and `covariances` given all rows."""


@dataclass(frozen=True, eq=False)
class Sample[M: NamedModel = Any](Result[M]):
    """A simulated path.

    Attributes
    ----------
    states : ndarray of shape (rows, states)
    observations : ndarray of shape (rows, columns)
    """

    states: Floats
    observations: Array

    @classmethod
    def from_paths(cls, model: M, dataset: SequenceDataset, states: Floats, observations: Floats) -> Self:
        """Create a sample from the first path that a simulator returns.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset
            The simulated rows.
        states, observations : ndarray of shape (paths, rows, ...)
            In the dataset's internal row order.

        Returns
        -------
        Sample
        """
        return cls(model, dataset, dataset.to_input_order(states[0]), dataset.to_input_order(observations[0]))

    @override
    def get_columns(self) -> dict[str, object]:
        dataset, column_count = self.data, self.observations.shape[1]
        names = self.model.roles.columns or (["y"] if column_count == 1 else [f"y{j}" for j in range(column_count)])
        columns = create_row_key_columns(dataset)
        if dataset.inputs is not None:
            inputs = zip(dataset.input_names, dataset.to_input_order(dataset.inputs).T, strict=True)
            columns |= {name: values for name, values in inputs if isinstance(name, str)}
        columns |= {str(name): values for name, values in zip(names, self.observations.T, strict=True)}
        for name, values in zip(get_state_names(self.model, self.states.shape[1]), self.states.T, strict=True):
            columns[f"{name}_state" if name in columns else name] = values
        return columns


class NormalMarginals(ABC):
    """The `cdf` and `quantile` of a `Distribution` whose columns are normal, from its `means` and `sds`."""

    means: Floats

    @property
    @abstractmethod
    def sds(self) -> Floats:
        """Standard deviations, of shape (rows, columns)."""

    def cdf(self, x: Floats) -> Floats:
        """Evaluate each column's marginal P(y ≤ x).

        Parameters
        ----------
        x : ndarray of shape (rows, columns)

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            is_step = ((self.sds == 0) | np.isinf(x)) & ~np.isnan(x)
            return np.where(is_step, x >= self.means, ndtr((x - self.means) / self.sds))

    def quantile(self, q: float) -> Floats:
        """Compute each column's marginal quantile.

        Parameters
        ----------
        q : float

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        # An infinite standard deviation times ndtri(0.5) = 0 would be NaN.
        return self.means.copy() if q == 0.5 else self.means + ndtri(q) * self.sds


@dataclass(frozen=True, eq=False)
class Normal(NormalMarginals):
    """A multivariate normal `Distribution` for each row.

    Attributes
    ----------
    means : ndarray of shape (rows, columns)
    covariances : ndarray of shape (rows, columns, columns)
    """

    means: Floats
    covariances: Floats

    @property
    @override
    def sds(self) -> Floats:
        return np.sqrt(self.covariances.diagonal(axis1=1, axis2=2))
