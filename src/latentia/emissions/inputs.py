"""Inputs as regressors. A categorical input holds codes, and becomes one indicator for each level after its first."""

from collections.abc import Iterable, Mapping

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import InputLevels, Name, format_names

type LevelsArgument = Mapping[Name, Iterable[str | float]] | None

MAX_LEVELS = 500


def parse_levels(levels: LevelsArgument, input_names: tuple[Name, ...]) -> InputLevels:
    """Validate a `levels` argument.

    Parameters
    ----------
    levels : mapping or None
        The values of each categorical input.
    input_names : tuple
        The inputs that it may name.

    Returns
    -------
    frozendict
    """
    if not isinstance(levels, Mapping | None) or not set(levels or ()) <= set(input_names):
        raise ModelError(t"{'levels':parameter} must map names in {Option('inputs')} to their values; got {levels!r}.")
    parsed = {}
    for name, values in (levels or {}).items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        items = tuple(item.item() if isinstance(item, np.generic) else item for item in (values if is_list else ()))
        is_valid = all(isinstance(item, str | int | float) for item in items) and len(set(items)) == len(items)
        if not (is_valid and 2 <= len(items) <= MAX_LEVELS):
            raise ModelError(
                t"{'levels':parameter} must list 2 to {MAX_LEVELS} distinct texts or numbers for the input "
                t"{name:column}; got {values!r}."
            )
        parsed[name] = items
    return frozendict(parsed)


def read_levels(dataset: SequenceDataset, input_names: tuple[Name, ...], declared: InputLevels) -> InputLevels:
    """Add the levels of the text inputs in training data to the declared ones.

    Parameters
    ----------
    dataset : SequenceDataset
        Training data.
    input_names : tuple
        The regressors.
    declared : frozendict
        Levels that the user gave.

    Returns
    -------
    frozendict
    """
    found = {name: levels for name, levels in dataset.subsample(1).input_levels.items() if name in input_names}
    for name, levels in found.items():
        if not 2 <= len(levels) <= MAX_LEVELS:
            raise DataError(
                t"The input {name:column} has {len(levels):,} distinct text value(s), but a categorical input must "
                t"have 2 to {MAX_LEVELS}: {format_names(levels)}. Remove it from {Option('inputs')}, or correct it."
            )
    return frozendict(found | dict(declared))


def list_terms(input_names: tuple[Name, ...], levels: InputLevels) -> list[str]:
    """Name the regressors that some inputs become.

    Parameters
    ----------
    input_names : tuple
        The inputs.
    levels : frozendict
        Levels of the categorical ones.

    Returns
    -------
    list of str
        Such as "depth" or "batch=b".
    """
    return [
        term
        for name in input_names
        for term in ([f"{name}={level}" for level in levels[name][1:]] if name in levels else [str(name)])
    ]


def build_terms(batch: PackedBatch, input_names: tuple[Name, ...], levels: InputLevels, lag: int = 0) -> Floats:
    """Compute the regressors that `list_terms` names.

    Parameters
    ----------
    batch : PackedBatch
        The rows.
    input_names, levels
        As for `list_terms`.
    lag : int, default 0
        Number of rows earlier to read from.

    Returns
    -------
    ndarray of shape (terms, batch.size)
        NaN in the padding, and where the lagged row precedes the start of the sequence.
    """
    inputs = batch.get_inputs(input_names, lag)
    for name, coded_levels in batch.dataset.input_levels.items():
        if name in input_names and levels.get(name) != coded_levels:
            raise DataError(t"The input {name:column} was prepared with other levels. Pass the original table.")
    if not levels:
        return inputs
    blocks = [
        (values == np.arange(1, len(levels[name]))[:, None]) + 0 * values if name in levels else values[None]
        for name, values in zip(input_names, inputs, strict=True)
    ]
    return np.concatenate(blocks)
