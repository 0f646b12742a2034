"""Detection of missing-value codes, such as -999, that `missing=` does not declare."""

from functools import partial

import numpy as np

from latentia.core.arrays import Array, Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.masking import MIN_FILL_VALUE, create_missing_option, format_code, is_conventional_code

_TAIL_SIZE = 8  # Distinct values kept from each end of a column.


def reject_undeclared_codes(dataset: SequenceDataset) -> None:
    """Raise a DataError if an observed column or an input has a repeated, isolated extreme value.

    Parameters
    ----------
    dataset : SequenceDataset
        The data. It is not checked if `missing=` was given.
    """
    if dataset.roles.missing is not None:
        return
    ranges = np.array(dataset.map_windows(_compute_ranges))
    minima, maxima = np.fmin.reduce(ranges[:, 0]).tolist(), np.fmax.reduce(ranges[:, 1]).tolist()
    names = (*dataset.columns, *dataset.input_names)
    levels = (*dataset.levels, *(None for _ in dataset.input_names))
    for index, (minimum, maximum) in enumerate(zip(minima, maxima, strict=True)):
        if levels[index] or not (_is_candidate(minimum) or _is_candidate(maximum)):
            continue
        values, counts = np.concatenate(dataset.map_windows(partial(_count_tail_values, index)), axis=1)
        values, inverse = np.unique(values, return_inverse=True)
        counts = np.bincount(inverse, counts).astype(float)
        if (is_code := _find_codes(values, counts)).any():
            codes, others = values[is_code].tolist(), values[~is_code]
            raise DataError(
                t"Column {names[index]:column} has {', '.join(map(format_code, codes))} in "
                t"{counts[is_code].sum():,.0f} rows, far from its other values ({others[0]:.6g} to {others[-1]:.6g}), "
                t"so it may be a missing-value code. If it is, pass {create_missing_option(codes)}. "
                t"If the values are real, pass {Option('missing', [])}."
            )


def _is_candidate(extreme: float) -> bool:
    """Return whether a column's minimum or maximum is a conventional code or a round number other than zero."""
    is_round = extreme in (-1, -9) or (extreme % 10 == 0 and not 0 <= extreme < 1000)
    return is_round or (
        (extreme == round(extreme, 4) or extreme == _round_to_single(extreme)) and is_conventional_code(extreme)
    )


def _round_to_single(value: float) -> float:
    return float(np.float32(value)) if abs(value) < MIN_FILL_VALUE else value


def _compute_ranges(window: SequenceDataset) -> Floats:
    """Return the minimum and maximum of each observed column and input, (2, columns + inputs)."""
    blocks = [np.ascontiguousarray(block.T) for block in (window.values, window.inputs) if block is not None]
    return np.hstack([[np.fmin.reduce(block, axis=1), np.fmax.reduce(block, axis=1)] for block in blocks], dtype=float)


def _count_tail_values(index: int, window: SequenceDataset) -> Floats:
    """Return the lowest and highest distinct values of one column, and their counts, (2, values)."""
    column_count = len(window.columns)
    if index < column_count or window.inputs is None:
        column = window.values[:, index]
    else:
        column = window.inputs[:, index - column_count]
    table = np.array(np.unique(column[np.isfinite(column)], return_counts=True), float)
    return np.delete(table, slice(_TAIL_SIZE, -_TAIL_SIZE), axis=1)


def _find_codes(values: Floats, counts: Floats) -> Array:
    """Return a mask of the codes among a column's sorted distinct `values`."""
    is_code = np.zeros(len(values), bool)
    ordinary = values[[not is_conventional_code(value) for value in values.tolist()]].tolist()
    for index, value in enumerate(values.tolist()):
        is_conventional = is_conventional_code(value)
        others = ordinary if is_conventional else [other for other in ordinary if other != value]
        if counts[index] < 2 or not others:
            continue
        gap, extent = max(others[0] - value, value - others[-1]), others[-1] - others[0]
        if not is_conventional:
            # A few discrete levels, as in a switched load, are no evidence of a code.
            ratio = 5 if value < 0 else 100
            is_code[index] = _is_candidate(value) and len(others) > _TAIL_SIZE and gap > ratio * extent
        elif value < 0:
            is_code[index] = gap > 0 and (others[0] >= 0 or gap > (extent if value >= -99 else min(extent, -value / 4)))
        else:
            is_code[index] = len(others) > 1 and gap > extent * (2 if value <= 99 else 1)
    return is_code
