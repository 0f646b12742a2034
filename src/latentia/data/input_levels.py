"""Conversion of categorical inputs to codes that are the same for every table that a model reads."""

import numpy as np

from latentia.core.arrays import Array, Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.cell_formats import is_number
from latentia.data.columns import Levels
from latentia.data.roles import DataRequirements, InputLevels, Name, format_name, format_names


def encode_categorical_inputs(
    values: Array, levels: tuple[Levels | None, ...], names: tuple[Name, ...], requirements: DataRequirements
) -> tuple[Floats, InputLevels]:
    """Replace each categorical input by indices into its levels.

    Parameters
    ----------
    values : ndarray of shape (rows, inputs)
        Numbers, or codes for a text column.
    levels : tuple
        The table's levels of each text column, and None for each other column.
    names : tuple
        The model's names for the inputs.
    requirements : DataRequirements
        Its `input_levels` lists the inputs that may be categorical.

    Returns
    -------
    values : ndarray of shape (rows, inputs)
        A recoded copy. A missing cell remains NaN.
    input_levels : frozendict
        The levels of each input that is categorical.
    """
    encoded, input_levels = np.array(values, float), {}
    for name, column, table_levels in zip(names, encoded.T, levels, strict=True):
        expected = requirements.input_levels.get(name)
        if expected is None or not (expected or table_levels):
            continue
        rows = np.flatnonzero(~np.isnan(column))
        distinct, inverse = np.unique(column[rows], return_inverse=True)
        cells = [table_levels[int(code)] for code in distinct] if table_levels else distinct.tolist()
        if not expected:
            if any(is_number(str(cell)) for cell in cells) and not all(is_number(str(cell)) for cell in cells):
                text = next(cell for cell in cells if not is_number(str(cell)))
                raise DataError(
                    t"The input {name:column} has numbers and the text {format_name(text)}. Correct that cell or, if "
                    t"the input is categorical, list its values in {Option('levels', code='levels={name: [...]}')}."
                )
            if requirements.is_partition:
                raise DataError(
                    t"The input {name:column} is text, and this data is read in partitions. List its values in "
                    t"{Option('levels', code='levels={name: [...]}')}."
                )
            expected = tuple(sorted(cells, key=str))
        codes = [expected.index(cell) if cell in expected else -1 for cell in cells]
        if -1 in codes:
            row = rows[(np.array(codes)[inverse] < 0).argmax()]
            cell = cells[distinct.searchsorted(column[row])]
            raise DataError(
                t"The input {name:column} has {format_name(cell)} at row {row:row}, but its levels are "
                t"{format_names(expected)}."
            )
        column[rows], input_levels[name] = np.array(codes)[inverse], expected
    return encoded, frozendict(input_levels)
