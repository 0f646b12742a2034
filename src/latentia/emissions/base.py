"""`Emission`, the base class that implements every role in `protocols` from the members of `Family`."""

import inspect
from collections.abc import Callable
from typing import Any, Self, cast, override

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import NO_LEVELS, InputLevels, Name, format_names
from latentia.emissions import numerical
from latentia.emissions.numerical_initialization import initialize_family
from latentia.emissions.options import RegressionOptions, is_unset_option
from latentia.emissions.predictive import PredictiveFamily
from latentia.emissions.scales import SAMPLE_ROWS as SAMPLE_ROWS
from latentia.parameters.constraints import VectorReader
lazy from latentia.emissions.generalized_linear import GeneralizedLinear


class ScoredFamily(PredictiveFamily):
    """The `EmissionModel` role, implemented from `log_density` and `supports`, with the data that it requires."""

    column_names: tuple[Name, ...] | None = None  # The observed columns, if the emission selects them by name.
    input_names: tuple[Name, ...] = ()  # The inputs that it reads.
    state_lag = 0  # Number of preceding states that the density depends on.

    def list_input_terms(self, name: str = "input_coefficients") -> list[str]:
        """Name the regressor that each input coefficient multiplies.

        Parameters
        ----------
        name : str, default "input_coefficients"
            The coefficients, as `get_parameters` names them.

        Returns
        -------
        list of str
        """
        return [*map(str, self.input_names)]

    def get_input_levels(self) -> InputLevels:
        """Return the inputs that may be categorical, as `DataRequirements.input_levels` takes them.

        Returns
        -------
        frozendict
        """
        return NO_LEVELS

    @property
    def reads_characters(self) -> bool:
        """Whether the symbols are single characters, so that a string is a sequence of observations."""
        return False

    def validate_data(self, dataset: SequenceDataset) -> None:
        """Raise `DataError` if the type or number of columns is wrong. Values are validated when they are read.

        Parameters
        ----------
        dataset : SequenceDataset
            Data to validate.
        """
        dataset.require_numbers()
        self._validate_data_width(dataset)

    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        """Return which rows contribute to the likelihood.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray of bool, shape (N,)
        """
        return batch.get_cached(_find_nonempty_rows)

    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        """Compute log p(observed values | state) for each state and row.

        Parameters
        ----------
        batch : PackedBatch
            Observations.
        out : ndarray, shape (K, N)
            Receives the log densities, with 0 in rows that are not scored.
        """
        numerical.compute_column_log_densities(self, batch).sum(axis=1, out=out)

    def _validate_data_width(self, dataset: SequenceDataset) -> None:
        if (column_count := self.n_columns) not in (None, len(dataset.columns)):
            raise DataError(
                t"{type(self).__name__} here describes {column_count} column(s), but the data has "
                t"{len(dataset.columns)}: {format_names(dataset.columns)}. "
                t"Select columns with {Option('columns', code='lt.Data(table, columns=...)')}."
            )


class Emission[Statistics = Any](ScoredFamily):
    """The distribution of an observation given its hidden state.

    To add a family, subclass this with `parameters` and `log_density`. `parameters` maps each name to "real",
    "positive" (zero included), "strictly positive", "probability" or "angle". Each parameter has one value per
    state and column, and columns are independent given the state. Add `distribution` to sample and forecast,
    `supports` to reject impossible values, and `discrete` to use the family in `ZeroInflated`.

    Such a family is fitted by Newton's method. For a closed-form M-step, override `initialize_from_data`,
    `compute_statistics` and `update_parameters`; the type parameter is the type of those statistics.

    Parameters
    ----------
    *values, **named_values : array_like, shape (K, D), optional
        Parameter values, in the order of `parameters` or by name. `lt.fit` learns the omitted ones. The options
        `inputs`, `exposure` and `tied` apply to such a family too.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.

    Examples
    --------
    >>> class Laplace(lt.Emission):
    ...     parameters = {"centers": "real", "widths": "positive"}
    ...
    ...     def log_density(self, y, centers, widths):
    ...         return -abs(y - centers) / widths - np.log(2 * widths)
    >>> model = lt.HMM(1, Laplace(centers=[0], widths=[0.5]), [[1]], [1])
    >>> round(model.log_likelihood([1.0, -2.0]), 6)
    -6.0
    """

    has_components = False  # Whether the likelihood of even a single state has several optima.

    def __new__(cls, *values: object, **named_values: object) -> Self:
        variant = cls._create_variant(values, named_values) if named_values else None
        return object.__new__(cls) if variant is None else cast(Self, variant)

    @classmethod
    def _create_variant(cls, values: tuple[object, ...], options: dict[str, object]) -> Emission | None:
        """Return an object of another class, if the constructor's options need one. Python initializes a subclass's."""
        names = options.keys() & RegressionOptions.__optional_keys__ - cls.parameters.keys()
        if all(is_unset_option(name, options[name]) for name in names):
            return None
        if not cls.__init__.__module__.startswith("latentia.") or not inspect.getfullargspec(cls.__init__).varkw:
            return None  # Any other constructor, such as a user's own, receives all its arguments.
        return cls._create_regression(values, options)

    @classmethod
    def _create_regression(cls, values: tuple[object, ...], options: dict[str, Any]) -> Emission:
        """Divide the constructor's arguments between this family and a generalized linear model of it."""
        names = options.keys() & {"fixed", *RegressionOptions.__optional_keys__} - cls.parameters.keys()
        create_family: Callable[..., Emission] = cls
        family = create_family(*values, **{name: value for name, value in options.items() if name not in names})
        return GeneralizedLinear(family, **{name: options[name] for name in names})

    def expand_states(self) -> Emission:
        """Return the equivalent emission with one state per history of `state_lag` + 1 states.

        Returns
        -------
        Emission
        """
        return self

    # The Trainable role.

    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        """Set the unset parameters to values that suit the full dataset, and prepare for fitting.

        Parameters
        ----------
        dataset : SequenceDataset
            Training data.
        state_count : int
            Number of states.

        Returns
        -------
        Emission
        """
        return initialize_family(self, self._subsample_batch(dataset), state_count)

    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> Statistics:
        """Compute the weighted statistics of one batch (the E-step).

        Parameters
        ----------
        batch : PackedBatch
            Observations.
        weights : ndarray, shape (K, N)
            Posterior probabilities. The buffer must be neither modified nor retained.

        Returns
        -------
        object
            Statistics for `update_parameters`: a value that supports `+`, or a tuple of such values.
        """
        return cast(Statistics, numerical.compute_derivatives(self, batch, weights))

    @override
    def update_parameters(self, statistics: Statistics) -> Self:
        return numerical.take_newton_step(self, cast(numerical.Derivatives, statistics))

    @override
    def compute_parameter_gradients(self, statistics: Statistics) -> dict[str, Floats]:
        if not isinstance(statistics, numerical.Derivatives):
            raise NotImplementedError
        return numerical.get_parameter_gradients(self, statistics)

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        return numerical.bound_density(super().from_unconstrained(reader))

    def list_diagnostics(
        self, statistics: Statistics, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        """Report fitted states that are degenerate or empty.

        Parameters
        ----------
        statistics : object
            Statistics at the fitted parameters.
        self_transition_probs : ndarray, shape (K,)
            Probability that each state follows itself.
        state_names : list of str
            Names for the messages.

        Returns
        -------
        list of Diagnostic
        """
        return []

    def count_second_moments(self, column_count: int, lag_count: int) -> int:
        """Estimate the size of one state's statistics.

        Parameters
        ----------
        column_count, lag_count : int
            Numbers of observed columns and of lags.

        Returns
        -------
        int
        """
        return column_count * (lag_count + 1)

    # The Initializable role.

    def extract_features(self, batch: PackedBatch) -> Floats:
        """Return features that discriminate between states, for clustering.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray, shape (feature_count, N)
            NaN marks a missing value.
        """
        return batch.values

    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        """Fit an initialized emission to weighted rows, accurately enough for starting values.

        Parameters
        ----------
        batch : PackedBatch
            Observations.
        weights : ndarray, shape (K, N)
            Weight of each row in each state.
        rng : numpy.random.Generator
            Source of randomness for emissions with components.

        Returns
        -------
        Emission
        """
        if self.step_scaling:
            return numerical.maximize_likelihood(self, batch, weights)
        return self.update_parameters(self.compute_statistics(batch, weights))

    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        """Return the quantity whose posterior mean orders the fitted states, ascending.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray, shape (N,)
        """
        return batch.values[0]

    def has_state_locations(self) -> bool:
        """Test whether the given values locate the states, so that initialization needs no clustering.

        Returns
        -------
        bool
            Whether the first parameter is set and differs between states.
        """
        locations = getattr(self, next(iter(self.cached_constraints), ""), None)
        return locations is not None and bool((locations != locations[0]).any())

    @staticmethod
    @override
    def _is_reserved_name(name: str) -> bool:
        return name in _RESERVED_NAMES

    def _subsample_batch(self, dataset: SequenceDataset) -> PackedBatch:
        """Return enough rows to initialize the unset parameters. Reject a column with no observed value."""
        batch = PackedBatch(dataset.subsample(SAMPLE_ROWS))
        if self.list_unset_parameters() and (is_empty := np.isnan(batch.values).all(axis=1)).any():
            for window in dataset.iterate_windows():
                is_empty &= np.isnan(window.to_floats()).all(axis=0)
            if is_empty.any():
                column = dataset.columns[is_empty.argmax()]
                raise DataError(t"Column {column:column} is missing in every row. Exclude it with {Option('columns')}.")
        return batch


_RESERVED_NAMES = frozenset({*dir(Emission), "fixed", "type", "y"})


def _find_nonempty_rows(batch: PackedBatch) -> Bools:
    return batch.get_range_mask(0, batch.n_rows) if batch.is_complete else ~np.all(np.isnan(batch.values), axis=0)
