"""The protocols of inference methods and of their streams. `systems.py` has those of the models that they read."""

from typing import Protocol, runtime_checkable

from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.atomic_write import PathLike
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_results import Filtered, Smoothed
from latentia.inference.results import Prediction, Residuals


class Stream[R](Protocol):
    """A filter that processes the rows of one sequence incrementally, in constant memory.

    `R` is the result type of the model's `filter`. `latentia.inference.stream.BaseStream` implements the shared parts.

    Attributes
    ----------
    n_rows : int
        Number of rows processed so far.
    log_likelihood : float
        Log-likelihood of those rows.
    """

    n_rows: int
    log_likelihood: float

    def update(self, rows: DataSource) -> R:
        """Filter one row or a chunk of rows. If an exception is raised, the stream is unchanged.

        Parameters
        ----------
        rows : data
            A number, an array with one value per column, or a dict of values is one row. A table is a chunk.

        Returns
        -------
        Filtered
            The result of `filter` for these rows. For one row, its arrays have no row axis.
        """

    def forecast(self, steps: int | None = None, *, future: DataSource = None) -> Prediction:
        """Predict the rows that follow those processed so far.

        Parameters
        ----------
        steps : int, optional
            Number of rows to predict.
        future : data, optional
            Times and inputs of the rows to predict.

        Returns
        -------
        Prediction
            The result of `model.forecast` on all rows so far.
        """

    def save(self, path: PathLike) -> None:
        """Write the stream as JSON, from which `lt.load` resumes it exactly.

        Parameters
        ----------
        path : str or path-like
            Output file.
        """


@runtime_checkable
class InferenceMethod[M](Protocol):
    """An algorithm for models of type `M`, passed to their operations as ``method=``.

    Subclass it and override the operations that the algorithm supports; the others raise `ModelError`. The model
    validates the user's data and passes a `SequenceDataset`, whose rows are sorted by sequence and time, with a
    missing row for each skipped time step. Results are in the user's row order: see `dataset.to_input_order`.

    Examples
    --------
    >>> from latentia.inference.protocols import InferenceMethod
    >>> from latentia.inference.row_window import RowWindow
    >>> from latentia.inference.systems import LinearSystem
    >>> class NoiseOnly(InferenceMethod[LinearSystem]):
    ...     def log_likelihood(self, model, dataset):
    ...         sd = model.evaluate_matrices(RowWindow.from_start(dataset)).observation_root.item()
    ...         return float(-np.nansum((dataset.to_floats() / sd) ** 2 + np.log(2 * np.pi * sd**2)) / 2)
    >>> round(lt.LinearGaussian(1, 1, 1, 1).log_likelihood([0.0, 1.0], method=NoiseOnly()), 3)
    -2.338
    """

    def log_likelihood(self, model: M, dataset: SequenceDataset, /) -> float:
        """Compute log p(data), summed over the sequences.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset

        Returns
        -------
        float
            The log-likelihood, or -inf if the data has zero density.
        """
        raise _create_unsupported_error(self, "log_likelihood")

    def filter(self, model: M, dataset: SequenceDataset, /) -> Filtered:
        """Estimate each row's state given the rows up to it.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset

        Returns
        -------
        Filtered
        """
        raise _create_unsupported_error(self, "filter")

    def smooth(self, model: M, dataset: SequenceDataset, /) -> Smoothed:
        """Estimate each row's state given all rows of its sequence.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset

        Returns
        -------
        Smoothed
        """
        raise _create_unsupported_error(self, "smooth")

    def predictive(self, model: M, dataset: SequenceDataset, /) -> Prediction:
        """Compute each row's distribution given the rows before it.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset

        Returns
        -------
        Prediction
        """
        raise _create_unsupported_error(self, "predictive")

    def forecast(
        self, model: M, past: SequenceDataset, /, steps: int | None = None, future: DataSource = None
    ) -> Prediction:
        """Predict the rows that follow each sequence.

        Parameters
        ----------
        model : M
        past : SequenceDataset
            Observed rows.
        steps, future : optional
            The user's arguments, which ``model.prepare_future(past, steps, future)`` converts to a dataset.

        Returns
        -------
        Prediction
        """
        raise _create_unsupported_error(self, "forecast")

    def sample_states(self, model: M, dataset: SequenceDataset, /, n: int = 1, seed: Seed = None) -> Floats:
        """Draw state paths from their posterior distribution.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset
        n : int, default 1
            Number of paths.
        seed : int or Generator, optional

        Returns
        -------
        ndarray of shape (n, rows, states)
        """
        raise _create_unsupported_error(self, "sample_states")

    def residuals(self, model: M, dataset: SequenceDataset, /) -> Residuals:
        """Compute one-step-ahead normal scores.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset

        Returns
        -------
        Residuals
        """
        raise _create_unsupported_error(self, "residuals")

    def stream(self, model: M, /) -> Stream[Filtered]:
        """Create an incremental filter.

        Parameters
        ----------
        model : M

        Returns
        -------
        Stream
        """
        raise _create_unsupported_error(self, "stream")


def _create_unsupported_error(method: object, operation: str) -> ModelError:
    return ModelError(t"{'method':parameter} {type(method).__name__} does not implement {operation}. Use another one.")
