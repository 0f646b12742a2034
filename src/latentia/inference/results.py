"""Result types that every model family shares. Each is generic in the type `M` of its model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Protocol, SupportsIndex, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Array, Floats, Ints, Seed
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import create_generator, to_float_array
from latentia.data.columns import Column
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Roles
from latentia.inference.components import Decomposition
from latentia.io.future import validate_path_count

_TABULATED_QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}
_MAX_DISPLAYED_CELLS = 24

type PathSampler = Callable[[int, np.random.Generator], Array]


class NamedModel(Protocol):
    """The part of a model that labels the columns of its results."""

    @property
    def names(self) -> Sequence[str] | None:
        """Names of the states, if it has any."""

    @property
    def roles(self) -> Roles:
        """Roles of the columns that the model was fitted to."""


@dataclass(frozen=True, eq=False)
class Result[M = Any]:
    """Arrays with one row per row of the data, in the data's input order.

    Attributes
    ----------
    model : M
    data : SequenceDataset
        The model and data that produced the result, which plots and tables read.
    """

    model: M = field(repr=False)
    data: SequenceDataset = field(repr=False)

    @override
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # `dataclass` would otherwise generate a method that prints up to 1,000 cells of each array.
        cls.__repr__ = vars(cls).get("__repr__", Result.__repr__)  # type: ignore[method-assign]

    @override
    def __repr__(self) -> str:
        values = ((name, getattr(self, name)) for name in self._list_displayed_names())
        lines = [_format_attribute(name, value) for name, value in values if value is not None]
        return f"{type(self).__name__}(\n{''.join(lines)})"

    def _list_displayed_names(self) -> list[str]:
        return [each.name for each in fields(self) if each.repr]

    def get_columns(self) -> dict[str, object]:
        """Return the columns of `to_frame`.

        Returns
        -------
        dict of str to array
        """
        raise NotImplementedError

    def to_frame(self) -> Any:
        """Convert the result to a dataframe.

        Returns
        -------
        dataframe
            Of the same library as the data, and with its index.
        """
        return _create_frame(self.data, self.get_columns())


class Distribution(Protocol):
    """A distribution over the observed columns for each row.

    It may also have `variances`, of shape (rows, columns), if those are cheaper to compute than `covariances`.
    """

    @property
    def means(self) -> Floats:
        """Means, of shape (rows, columns)."""

    @property
    def covariances(self) -> Floats:
        """Covariances, of shape (rows, columns, columns)."""

    def cdf(self, x: Floats) -> Floats:
        """Evaluate each column's marginal P(y ≤ x).

        Parameters
        ----------
        x : ndarray of shape (rows, columns)

        Returns
        -------
        ndarray of shape (rows, columns)
        """

    def quantile(self, q: float) -> Floats:
        """Compute each column's least x with P(y ≤ x) ≥ q.

        Parameters
        ----------
        q : float
            Level, strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (rows, columns)
        """


@dataclass(frozen=True, eq=False)
class Prediction[M: NamedModel = Any](Result[M], Decomposition):
    """The result of `predictive` and `forecast`: each row's distribution given only earlier rows.

    Attributes
    ----------
    distribution : Distribution
        Distribution of the observations.
    probs : ndarray of shape (rows, states), optional
        Predicted state probabilities of an HMM.
    state_means, state_covariances : ndarray, optional
        Predicted moments of a continuous state.
    log_densities : ndarray of shape (rows,), optional
        Log density of each observed row. None in a forecast.
    past : SequenceDataset, optional
        In a forecast, the observed rows that `data` follows.
    paths : callable, optional
        In a forecast, the sampler behind `sample`.
    """

    distribution: Distribution = field(repr=False)
    probs: Floats | None = None
    state_means: Floats | None = None
    state_covariances: Floats | None = None
    log_densities: Floats | None = None
    past: SequenceDataset | None = field(default=None, repr=False)
    paths: PathSampler | None = field(default=None, repr=False)

    @override
    def _list_displayed_names(self) -> list[str]:
        return ["times", "means", "variances", "probs", "log_densities"]

    @property
    def means(self) -> Floats:
        """Means of the observations, of shape (rows, columns)."""
        return self.distribution.means

    @property
    def covariances(self) -> Floats:
        """Covariances of the observations, of shape (rows, columns, columns)."""
        return self.distribution.covariances

    @override
    def _get_state_moments(self) -> tuple[Floats, Floats]:
        if self.state_means is None or self.state_covariances is None:
            raise AttributeError("Only a model with a continuous state has components. An HMM's prediction has probs.")
        return self.state_means, self.state_covariances

    @property
    def times(self) -> Array | None:
        """Each row's time, or None if the data has no times."""
        return None if self.data.times is None else self.data.to_input_order(self.data.times)

    def cdf(self, x: ArrayLike) -> Floats:
        """Evaluate each column's marginal P(y ≤ x).

        Parameters
        ----------
        x : array_like
            A number, one value per column, or one per cell.

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        values, shape = to_float_array("x", x), self.means.shape
        if values.ndim == 1 and shape[1] == 1:
            values = values[:, None]
        trailing_sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim > 2 or any(size not in (1, expected) for size, expected in trailing_sizes):
            raise ModelError(
                t"{'x':parameter} has shape {values.shape}, but it must be a number, one per column, or {shape}."
            )
        return self.distribution.cdf(np.broadcast_to(values, shape))

    def quantile(self, q: ArrayLike) -> Floats:
        """Compute each column's marginal quantiles.

        Parameters
        ----------
        q : float or sequence of float
            Levels, strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (rows, columns) or (levels, rows, columns)
        """
        levels = validate_quantile_levels(q)
        quantiles = np.array([self.distribution.quantile(level) for level in levels.ravel().tolist()])
        return quantiles if levels.ndim else quantiles[0]

    def sample(self, n: int, *, seed: Seed = None) -> Array:
        """Draw joint paths of a forecast.

        Parameters
        ----------
        n : int
            Number of paths.
        seed : int or Generator, optional

        Returns
        -------
        ndarray of shape (n, rows, columns)
        """
        if self.paths is None:
            suggestion = Option("steps", code="model.forecast(data, steps=...).sample(n)")
            raise ModelError(t"Only a forecast has joint paths. Use {suggestion}.")
        return self.paths(validate_path_count(n, self.data), create_generator(seed))

    @override
    def get_columns(self) -> dict[str, object]:
        columns = {} if self.past is None else create_row_key_columns(self.data)
        for index, name in enumerate(get_column_names(self.data)):
            columns |= {f"{name}_{statistic}": values for statistic, values in self._summarize_column(index).items()}
        if self.probs is not None:
            states = zip(self._get_discrete_state_names(), self.probs.T, strict=True)
            columns |= {f"prob_{name}": probs for name, probs in states}
        return columns

    def _get_discrete_state_names(self) -> Sequence[str]:
        return self.model.names or ()

    def _summarize_column(self, index: int, /) -> dict[str, Floats]:
        """Return the tabulated statistics of one observed column."""
        quantiles = dict(zip(_TABULATED_QUANTILES, self._tabulated_quantiles[:, :, index], strict=True))
        return {"mean": self.means[:, index], "sd": np.sqrt(self.variances[:, index]), **quantiles}

    @cached_property
    def variances(self) -> Floats:
        """Variances of the observations, of shape (rows, columns)."""
        variances = getattr(self.distribution, "variances", None)
        return self.covariances.diagonal(axis1=1, axis2=2) if variances is None else variances

    @cached_property
    def _tabulated_quantiles(self) -> Floats:
        return self.quantile(list(_TABULATED_QUANTILES.values()))


class Residuals(np.ndarray):
    """One-step-ahead normal scores, of shape (rows, columns), with NaN where a cell is not scored.

    Under the model they are standard normal and independent between rows; the columns of one row may correlate.
    Indexing and arithmetic return plain arrays.

    Attributes
    ----------
    model : Model or None
    data_source : SequenceDataset or None
        The model and data that produced the scores. None in a view or copy.
    """

    model: Any = None
    data_source: SequenceDataset | None = None

    def __new__(cls, scores: Floats, model: object, dataset: SequenceDataset) -> Residuals:
        self = scores.view(cls)
        self.model, self.data_source = model, dataset
        return self

    @override
    def __array_wrap__(self, array: Array, context: object = None, return_scalar: bool = False) -> Array:  # type: ignore[override]
        return array[()] if return_scalar else np.asarray(array)

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        scores = np.asarray(self)
        if self.data_source is None:
            return scores.__reduce_ex__(protocol)
        return Residuals, (scores, self.model, self.data_source)

    @override
    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def get_columns(self) -> dict[str, object]:
        """Return the columns of `to_frame`.

        Returns
        -------
        dict of str to array
        """
        names = get_column_names(self._get_dataset())
        return {f"{name}_residual": self[:, index] for index, name in enumerate(names)}

    def to_frame(self) -> Any:
        """Convert the scores to a dataframe.

        Returns
        -------
        dataframe
            Of the same library as the data, and with its index.
        """
        return _create_frame(self._get_dataset(), self.get_columns())

    def _get_dataset(self) -> SequenceDataset:
        if self.data_source is None:
            raise ModelError("A view or copy of residuals has no data. Call to_frame on the result of model.residuals.")
        return self.data_source


def _format_attribute(name: str, value: object) -> str:
    """Format one line of a result's `repr`: a number, or an array's first and last cells."""
    prefix = f"    {name}="
    if not isinstance(value, np.ndarray):
        return f"{prefix}{value!r},\n"
    if value.dtype.kind == "M" and value.size <= _MAX_DISPLAYED_CELLS:
        value = np.datetime_as_string(value, "auto")
    if value.ndim > 2:
        return f"{prefix}<array of shape {value.shape}>,\n"
    text = np.array2string(value, 100, precision=4, separator=", ", prefix=prefix, threshold=_MAX_DISPLAYED_CELLS)
    return f"{prefix}{text},{f'  # shape {value.shape}' if value.size > _MAX_DISPLAYED_CELLS else ''}\n"


def _create_frame(dataset: SequenceDataset, columns: dict[str, object]) -> object:
    return dataset.create_frame(cast("dict[str, Array | Column]", columns))


def validate_quantile_levels(q: ArrayLike) -> Floats:
    """Check the levels passed to a `quantile` method.

    Parameters
    ----------
    q : float or sequence of float

    Returns
    -------
    ndarray of shape () or (levels,)
    """
    levels = to_float_array("q", q)
    if levels.ndim > 1 or not ((levels > 0) & (levels < 1)).all():
        raise ModelError(t"The quantile level {'q':parameter} must lie between 0 and 1; got {q!r}.")
    return levels


def get_column_names(data: SequenceDataset | Roles) -> list[str]:
    """Return the names of the observed columns in a table of results.

    Parameters
    ----------
    data : SequenceDataset or Roles

    Returns
    -------
    list of str
        Unnamed columns are "y", or "y0", "y1" and so on.
    """
    columns = data.columns or ()
    return [name if isinstance(name, str) else f"y{name}" if len(columns) > 1 else "y" for name in columns]


def create_sequence_columns(dataset: SequenceDataset, sequence_indices: Ints) -> dict[str, object]:
    """Create the columns that identify sequences.

    Parameters
    ----------
    dataset : SequenceDataset
    sequence_indices : ndarray of int

    Returns
    -------
    dict of str to array
        The sequences' keys. Without keys, their indices, or nothing if the dataset has one sequence.
    """
    if dataset.keys is None:
        return {"sequence": sequence_indices} if len(dataset.sequence_offsets) > 2 else {}
    return {str(name): keys[sequence_indices] for name, keys in dataset.keys.items()}


def create_row_key_columns(dataset: SequenceDataset) -> dict[str, object]:
    """Create the columns that identify forecast or simulated rows.

    Parameters
    ----------
    dataset : SequenceDataset

    Returns
    -------
    dict of str to array
        Each row's sequence and time, where the dataset has them.
    """
    lengths = np.diff(dataset.sequence_offsets)
    columns = create_sequence_columns(dataset, dataset.to_input_order(np.repeat(np.arange(len(lengths)), lengths)))
    if dataset.times is not None:
        columns[dataset.get_time_name()] = dataset.to_input_order(dataset.times)
    return columns
