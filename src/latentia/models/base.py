"""The interface that every model family implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from latentia.core.arrays import Array, DataSource, Floats, Seed
from latentia.core.atomic_write import PathLike
from latentia.core.values import ValueObject
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Roles
from latentia.inference.results import Prediction, Residuals, Result
from latentia.io import serialization
lazy from latentia.inference.protocols import Stream


class FitOrigin(NamedTuple):
    """The `model` and `learn` arguments of the `lt.fit` call that returned a model. None is the default of each."""

    model: Model | None = None
    learn: Sequence[str] | None = None


class Model(ValueObject, ABC):
    """An immutable probabilistic model of observed sequences and their hidden states.

    A subclass may add keyword arguments to an operation and narrow its result type. To support `lt.fit`, it also
    needs an objective in `latentia.estimation.factory`.

    Attributes
    ----------
    roles : Roles
        Column roles of the data that the model was fitted to. They are the defaults for later data.
    """

    roles: Roles

    @cached_property
    def fit_origin(self) -> FitOrigin | None:
        """How the parameters were estimated, or None if they were given. It is not part of the model's value."""
        return None if self.roles == Roles() else FitOrigin()

    def record_fit_origin(self, origin: FitOrigin) -> None:
        """Mark the parameters as estimated, so that a backtest estimates them again.

        Parameters
        ----------
        origin : FitOrigin
            The new value of `fit_origin`.
        """
        vars(self)["fit_origin"] = origin

    @property
    @abstractmethod
    def requirements(self) -> DataRequirements:
        """The columns, inputs and times that the model reads."""

    @abstractmethod
    def get_parameters(self) -> dict[str, Floats]:
        """Return the parameters that `lt.fit` can estimate.

        Returns
        -------
        dict of str to ndarray
            Values by attribute path, such as "emission.means".
        """

    @abstractmethod
    def prepare_data(self, data: DataSource) -> SequenceDataset:
        """Read data and validate it against the model.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        SequenceDataset
            The concatenated sequences, which every operation accepts as `data`.
        """

    @abstractmethod
    def log_likelihood(self, data: DataSource) -> float:
        """Compute the natural logarithm of the probability density of the data.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        float
            The sum over the sequences.
        """

    @abstractmethod
    def score_sequences(self, data: DataSource) -> Floats:
        """Compute the log-likelihood of each sequence.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        ndarray of shape (sequences,)
            In order of first appearance.
        """

    @abstractmethod
    def filter(self, data: DataSource) -> Result:
        """Compute the distribution of each row's state given the rows up to it.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        Result
            One distribution per row, in input order.
        """

    @abstractmethod
    def smooth(self, data: DataSource) -> Result:
        """Compute the distribution of each row's state given all rows.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        Result
            One distribution per row, in input order.
        """

    @abstractmethod
    def predictive(self, data: DataSource) -> Prediction:
        """Compute the distribution of each row's observation given the rows before it.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        Prediction
            One distribution per row, in input order.
        """

    @abstractmethod
    def residuals(self, data: DataSource) -> Residuals:
        """Compute one-step-ahead normal scores, which are standard normal if the model is correct.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        Residuals
            An array of shape (rows, columns), with NaN where a cell is not scored.
        """

    @abstractmethod
    def forecast(self, data: DataSource, steps: int | None = None, *, future: DataSource = None) -> Prediction:
        """Compute the distribution of the rows that follow each sequence.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        steps : int, optional
            Number of rows to forecast per sequence. Defaults to 1.
        future : table, optional
            Times and inputs of the rows to forecast, in place of `steps`.

        Returns
        -------
        Prediction
            One distribution per future row.
        """

    @abstractmethod
    def sample(self, rows: DataSource, *, seed: Seed = None) -> Result:
        """Simulate states and observations.

        Parameters
        ----------
        rows : int, list of int or table
            The length of one sequence, the lengths of several, or a table of the rows' times and inputs.
        seed : int or numpy.random.Generator, optional
            Source of randomness.

        Returns
        -------
        Result
            `states` and `observations` of the concatenated sequences.
        """

    @abstractmethod
    def sample_states(self, data: DataSource, n: int = 1, *, seed: Seed = None) -> Array:
        """Sample state paths from their joint distribution given all rows.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        n : int, default 1
            Number of paths.
        seed : int or numpy.random.Generator, optional
            Source of randomness.

        Returns
        -------
        ndarray of shape (n, rows, ...)
            The paths.
        """

    @abstractmethod
    def stream(self) -> Stream[Result]:
        """Create a filter that takes the rows of one sequence incrementally.

        Returns
        -------
        Stream
            A stream with `update`, `forecast` and `save`.
        """

    def save(self, path: PathLike) -> None:
        """Write the model as JSON, which `lt.load` restores exactly.

        Parameters
        ----------
        path : str or path-like
            Destination file. It is replaced atomically.
        """
        serialization.save_value(self, path, is_editable=True)
