"""Forecasts from many origins, with one pass of a model's filter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import cast

import numpy as np

from latentia.core.arrays import DataSource, Floats, Ints
from latentia.data.dataset import SequenceDataset, get_indices_in_sequence
from latentia.estimation.backtest.scores import Scores, score_paths, score_prediction
from latentia.inference.continuous_results import Filtered, Normal
from latentia.inference.hmm.prediction import StateMixture
from latentia.inference.kalman.collapse import CollapsingMethod
from latentia.inference.kalman.method import GaussianMethod
from latentia.inference.kalman.results import compute_prediction
from latentia.inference.kalman.states import create_states
from latentia.inference.results import Prediction
from latentia.io.data import Data
from latentia.models.base import Model
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.generalized import GeneralizedStructural
from latentia.models.hmm import HMM
from latentia.transitions.markov import Markov
lazy from latentia.inference.laplace.method import predict_from_states

PATH_COUNT = 1000
_MAX_CHUNK_CELLS = 1 << 22


@dataclass(frozen=True, eq=False)
class Windows:
    """The rows that are forecast from each of some origins.

    Attributes
    ----------
    dataset : SequenceDataset
        All rows, in memory and in their internal order.
    origins : ndarray of int
        Each window's first row, in increasing order. Its forecast reads only the rows before it.
    horizon : int
        Length of a window, unless its sequence ends sooner.
    """

    dataset: SequenceDataset
    origins: Ints
    horizon: int

    @cached_property
    def sequences(self) -> Ints:
        """The sequence of each window."""
        return self.dataset.sequence_offsets.searchsorted(self.origins, "right") - 1

    @cached_property
    def offsets(self) -> Ints:
        """Where each window begins in `rows`, and where the last one ends."""
        lengths = np.minimum(self.dataset.sequence_offsets[self.sequences + 1] - self.origins, self.horizon)
        return np.append(0, lengths.cumsum())

    @cached_property
    def rows(self) -> Ints:
        """The rows of all windows, concatenated."""
        return np.repeat(self.origins, np.diff(self.offsets)) + get_indices_in_sequence(self.offsets)

    def create_future(self) -> SequenceDataset:
        """Copy the windows' times and inputs, without their observations.

        Returns
        -------
        SequenceDataset
            One sequence per window.
        """
        rows = self.dataset.take_rows(self.rows)
        return replace(rows, values=np.full(rows.values.shape, np.nan), sequence_offsets=self.offsets)


type _Predictor = Callable[[Windows], Prediction]


def score_windows(model: Model, windows: Windows, level: float, rng: np.random.Generator) -> Scores:
    """Forecast each window from the rows before it, and score the forecasts.

    Parameters
    ----------
    model : Model
    windows : Windows
    level : float
        Probability of the central intervals.
    rng : numpy.random.Generator
        For the forecasts that are scored by simulation.

    Returns
    -------
    Scores
        Aligned with `windows.rows`.
    """
    values, parts = windows.dataset.to_floats(), []
    if predict := _create_predictor(model, windows):
        row_cells = (getattr(model, "n_states", 1) + values.shape[1]) ** 2
        chunk_size = max(_MAX_CHUNK_CELLS // (row_cells * windows.horizon), 1)
        for start in range(0, len(windows.origins), chunk_size):
            chunk = replace(windows, origins=windows.origins[start : start + chunk_size])
            parts.append(score_prediction(predict(chunk), values[chunk.rows], level))
    else:
        for origin, forecast in zip(windows.origins, _stream_forecasts(model, windows), strict=True):
            y = values[origin : origin + len(forecast.means)]
            if isinstance(forecast.distribution, Normal) or isinstance(model, GeneralizedStructural):
                parts.append(score_prediction(forecast, y, level))
            else:
                parts.append(score_paths(forecast.means, forecast.sample(PATH_COUNT, seed=rng), y, level))
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def _create_predictor(model: Model, windows: Windows) -> _Predictor | None:
    """Filter the data, and return a function that forecasts many windows at once; or None if there is no such way."""
    if isinstance(model, HMM):
        return _create_hmm_predictor(model, windows)
    method = model.resolve_method(None) if isinstance(model, GaussianModel) else None
    if not (isinstance(method, GaussianMethod) or isinstance(model, GeneralizedStructural)):
        return None
    filtered = cast(Filtered, model.filter(windows.dataset))
    if np.isinf(filtered.covariances[windows.origins - 1]).any():
        return None

    def predict(chunk: Windows) -> Prediction:
        future, last_rows = chunk.create_future(), chunk.origins - 1
        states = create_states(filtered.means[last_rows], filtered.covariances[last_rows])
        if isinstance(model, GeneralizedStructural):
            return predict_from_states(model, future, states, np.arange(len(last_rows)))
        system, indices = cast(GaussianModel, model), chunk.origins - chunk.dataset.sequence_offsets[chunk.sequences]
        if isinstance(method, CollapsingMethod):
            return method.predict_from_states(system, future, states, indices)
        return compute_prediction(cast(GaussianMethod, method).create_pass(system, future, states, indices))

    return predict


def _create_hmm_predictor(model: HMM, windows: Windows) -> _Predictor | None:
    dataset, transitions = windows.dataset, model.transitions
    if model.emission.max_lag or set(dataset.input_names) & set(dataset.columns):
        return None
    if type(transitions) is Markov:
        probs, steps = np.empty((len(windows.rows), model.n_states)), get_indices_in_sequence(windows.offsets)
        # Unlike a filtered row, a predicted one is never conditioned on the sequence's final state.
        probs[steps == 0] = model.filter(dataset).predicted[windows.origins]
        for step in range(1, steps.max() + 1):
            rows = np.flatnonzero(steps == step)
            probs[rows] = probs[rows - 1] @ transitions.matrix
    else:
        probs = np.concatenate([np.asarray(forecast.probs) for forecast in _stream_forecasts(model, windows)])

    def predict(chunk: Windows) -> Prediction:
        future, start = chunk.create_future(), windows.offsets[windows.origins.searchsorted(chunk.origins[0])]
        chunk_probs = probs[start : start + len(future)]
        return Prediction(model, future, StateMixture(model.emission, future, chunk_probs))

    return predict


def _stream_forecasts(model: Model, windows: Windows) -> Iterator[Prediction]:
    """Advance one stream per sequence, and forecast each window when the stream reaches it."""
    dataset = windows.dataset
    if not (model.requirements.requires_time or "dt" in getattr(model, "row_arguments", ())):
        dataset = replace(dataset, times=None, dt=None, roles=dataset.roles.replace_unchecked(time=None, step=None))
    dataset = replace(dataset, roles=dataset.roles.replace_unchecked(by=None))
    for first, last in pairwise([*np.unique(windows.sequences, return_index=True)[1], len(windows.origins)]):
        stream, start = model.stream(), dataset.sequence_offsets[windows.sequences[first]]
        for origin, length in zip(windows.origins[first:last], np.diff(windows.offsets[first : last + 1]), strict=True):
            chunk = dataset.get_window(start, origin)
            if chunk.times is not None and dataset.time_range is not None:
                chunk = replace(chunk, time_range=chunk.times[[0, -1]])
            stream.update(chunk)
            start, future = origin, _create_future_table(dataset.get_window(origin, origin + length))
            yield stream.forecast(int(length)) if future is None else stream.forecast(future=future)


def _create_future_table(rows: SequenceDataset) -> DataSource:
    """Return what a forecast may know about some rows: their times, and the inputs that are not observed columns."""
    names = [name for name in rows.input_names if not (isinstance(name, str) and name in rows.columns)]
    inputs: Floats = np.asarray(rows.inputs)[:, [*map(rows.input_names.index, names)]] if names else np.zeros((0, 0))
    times = rows.times if rows.time_range is not None else None  # Row numbers continue by themselves.
    if not names:
        return None if times is None else Data({rows.get_time_name(): times}, time=rows.get_time_name())
    return Data(dict(zip(names, inputs.T, strict=True)) if isinstance(names[0], str) else inputs, time=times)
