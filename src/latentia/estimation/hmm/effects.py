"""An HMM's stationary probabilities and emission means as functions of one input, with confidence intervals."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Array, Floats
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name, format_names
from latentia.estimation.uncertainty import Uncertainty
from latentia.inference.results import get_column_names
from latentia.models.base import Model
from latentia.models.hmm import HMM
from latentia.transitions.stationary import compute_stationary_from_logs

MAX_VALUES = 1000
_DEFAULT_VALUE_COUNT = 25
_SAMPLE_ROWS, _SAMPLE_SEGMENT_COUNT = 1 << 18, 1024


def list_effect_inputs(model: Model) -> list[Name]:
    """List the inputs on which an HMM's transitions or emission depend.

    Parameters
    ----------
    model : model
        A model of any type.

    Returns
    -------
    list of str or int
        Empty unless `model` is an HMM.
    """
    if not isinstance(model, HMM):
        return []
    return list(dict.fromkeys((*model.transitions.input_names, *model.emission.input_names)))


class InputGrid:
    """Rows in which one input varies, and the other inputs and the lagged observations stay at their medians.

    Parameters
    ----------
    model, dataset : model, SequenceDataset
        A fitted HMM and its data.
    name : str or int
        The input that varies.
    values : array_like or None
        Its values. By default they span its range, or are its distinct values if it has few.
    """

    def __init__(self, model: Model, dataset: SequenceDataset, name: Name, values: ArrayLike | None) -> None:
        if not isinstance(model, HMM) or not (names := list_effect_inputs(model)):
            raise ModelError("Effects need an HMM whose transitions or emission have inputs.")
        if name not in names:
            raise ModelError(t"{'name':parameter} must be one of the inputs {format_names(names)}; got {name!r}.")
        if name in model.transitions.input_names and model.transitions.requires_time:
            raise ModelError("These transitions also depend on time, so they have no stationary distribution.")
        sample = dataset.subsample(_SAMPLE_ROWS, _SAMPLE_SEGMENT_COUNT)
        assert sample.inputs is not None
        index = sample.input_names.index(name)
        if levels := sample.input_levels.get(name):
            self._values = _encode_levels(levels if values is None else values, levels)
            self._labels: Array = np.array(levels)[self._values.astype(int)]
        else:
            values = _create_values(sample.inputs[:, index]) if values is None else _parse_values(values)
            self._values = self._labels = values
        self._name, self._model, self._columns = name, model, get_column_names(dataset)

        # Each value is repeated so that its last row has the same value at every lag.
        repeat_count, observations = model.max_lag + 1, sample.to_floats()
        row_count = repeat_count * len(self._values)
        inputs, observations = (_repeat_medians(table, row_count) for table in (sample.inputs, observations))
        inputs[:, index] = self._values.repeat(repeat_count)
        if name in sample.columns:
            observations[:, sample.columns.index(name)] = inputs[:, index]
        offsets = np.array([0, row_count])
        self._batch = PackedBatch(
            SequenceDataset(
                observations, sample.columns, sample.levels, offsets, sample.roles, inputs, sample.input_names
            )
        )
        self._rows = np.arange(repeat_count - 1, row_count, repeat_count)

    def compute_columns[M: Model](self, uncertainty: Uncertainty[M, object], critical_value: float) -> dict[str, Array]:
        """Compute the columns of `Fit.effects`.

        Parameters
        ----------
        uncertainty : Uncertainty
            The normal approximation of the fit.
        critical_value : float
            Half-width of the intervals, in standard errors.

        Returns
        -------
        dict of str to ndarray
        """
        curves = []  # The quantity, column and state of each curve.
        if self._name in self._model.transitions.input_names:
            curves += [("stationary probability", "", str(state)) for state in self._model.names]
        if self._name in self._model.emission.input_names:
            curves += [("mean", column, str(state)) for column in self._columns for state in self._model.names]
        quantities, columns, states = np.repeat(curves, len(self._values), axis=0).T
        result = uncertainty.propagate_uncertainty(self._evaluate_curves, critical_value)
        return {
            "quantity": quantities,
            "column": columns,
            "state": states,
            "value": np.tile(self._labels, len(curves)),
            "estimate": result.estimates,
            "standard_error": result.standard_errors,
            "low": result.bounds[0],
            "high": result.bounds[1],
            "note": result.notes,
        }

    def _evaluate_curves(self, model: Model) -> Floats:
        """Return the curves of `compute_columns`, with shape (curves, values)."""
        assert isinstance(model, HMM)
        batch, curves = self._batch, []
        if self._name in model.transitions.input_names:
            log_matrices = model.transitions.compute_log_matrices(batch)[:, :, self._rows]
            curves.append(compute_stationary_from_logs(np.moveaxis(log_matrices, 2, 0)).T)
        if self._name in model.emission.input_names:
            means = model.emission.compute_marginal_moments(batch)[0]
            curves.extend(np.broadcast_to(means, (*means.shape[:2], batch.size))[:, :, self._rows].swapaxes(0, 1))
        return np.concatenate(curves)


def _create_values(inputs: Floats) -> Floats:
    if len(distinct := np.unique(inputs)) <= _DEFAULT_VALUE_COUNT:
        return distinct
    values = np.linspace(distinct[0], distinct[-1], _DEFAULT_VALUE_COUNT)
    return values if (distinct % 1).any() else np.unique(values.round())  # Numbers of trials must stay integers.


def _parse_values(values: ArrayLike) -> Floats:
    array = np.atleast_1d(to_finite_array("values", values))
    if array.ndim != 1 or not 0 < len(array) <= MAX_VALUES:
        raise ModelError(
            t"{'values':parameter} must be a list of 1 to {MAX_VALUES:,} numbers; got shape {array.shape}."
        )
    return array


def _encode_levels(values: object, levels: tuple[Hashable, ...]) -> Floats:
    items = np.array(values, object).ravel().tolist()
    if not items or any(item not in levels for item in items):
        raise ModelError(t"{'values':parameter} must be among the levels {list(levels)}; got {values!r}.")
    return np.array([levels.index(item) for item in items], float)


def _repeat_medians(table: Floats, row_count: int) -> Floats:
    """Repeat each column's lower median, which is an observed value and so is valid for counts and indicators."""
    return np.tile(np.nanquantile(table, 0.5, axis=0, method="lower"), (row_count, 1))
