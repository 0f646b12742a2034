"""Declared missing-value codes such as -999: validating `missing=` and replacing the codes by NaN."""

import re
from collections.abc import Iterable
from numbers import Real

import numpy as np

from latentia.core.arrays import Array
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.columns import Column, Levels

type MissingCodes = tuple[str | float, ...]

MIN_FILL_VALUE = 1e20  # netCDF and GRIB fill values are at least this large.
# Repeated digits (-999, 99.9, -8888), logger overflow codes, and the limits of 16-bit and 32-bit integers.
_CONVENTIONAL_DIGITS = re.compile(r"9{2,}|9{3,}8|8{3,}|7{3,}|[67]999|3276[78]|65535|214748364[78]|4294967295")


def validate_missing_codes(missing: object) -> MissingCodes | None:
    """Validate the `missing=` argument.

    Parameters
    ----------
    missing : object
        None, a number, a string, or an iterable of numbers and strings.

    Returns
    -------
    tuple of str or float, or None
        The codes other than NaN.
    """
    if missing is None:
        return None
    codes = list(missing) if isinstance(missing, Iterable) and not isinstance(missing, str) else [missing]
    if not all(isinstance(code, str | Real) for code in codes):
        raise DataError(t"{'missing':parameter} must be a number, a string or a list of them; got {missing!r}.")
    return tuple(float(code) if isinstance(code, Real) else str(code) for code in codes if code == code)


def get_numeric_codes(codes: MissingCodes) -> list[float]:
    """Return the numbers that missing-value codes match.

    Parameters
    ----------
    codes : tuple of str or float
        The codes.

    Returns
    -------
    list of float
        Each numeric code, also rounded to single precision, as float32 sources store it.
    """
    numbers = [number for code in codes if (number := _parse_number(code)) is not None]
    with np.errstate(over="ignore"):
        return numbers + [float(np.float32(number)) for number in numbers if abs(number) > 2**31 or number % 1]


def mask_column(column: Column, codes: MissingCodes) -> Column:
    """Replace missing-value codes by NaN.

    Parameters
    ----------
    column : Column
        The column, which is not modified.
    codes : tuple of str or float
        The codes.

    Returns
    -------
    Column
        The masked column. A text column whose other values are all numbers becomes numeric.
    """
    numbers = get_numeric_codes(codes)
    if column.levels is None:
        is_code = np.isin(column.values, numbers) if column.values.dtype.kind in "iuf" else np.False_
        return Column(np.where(is_code, np.nan, column.values)) if is_code.any() else column
    parsed = [_parse_number(level) for level in column.levels]
    pairs = zip(column.levels, parsed, strict=True)
    is_kept = np.array([str(level).strip() not in codes and number not in numbers for level, number in pairs], bool)
    if is_kept.all():
        return column
    is_numeric = all(number is not None for number, kept in zip(parsed, is_kept, strict=True) if kept)
    # Digits that remain after a numeric code is removed were text in the source, and stay symbols.
    is_numeric &= None in parsed or not all(isinstance(level, str) for level in column.levels) or not is_kept.any()
    lookup = np.where(is_kept, np.array(parsed, float) if is_numeric else np.cumsum(is_kept) - 1, np.nan)
    indices = np.where(np.isnan(column.values), len(lookup), column.values).astype(np.intp)
    levels = tuple(level for level, kept in zip(column.levels, is_kept, strict=True) if kept)
    return Column(np.append(lookup, np.nan)[indices], None if is_numeric else levels)


def mask_matrix(
    values: Array, levels: tuple[Levels | None, ...], codes: MissingCodes | None
) -> tuple[Array, tuple[Levels | None, ...]]:
    """Apply `mask_column` to each column of a matrix.

    Parameters
    ----------
    values : ndarray of shape (rows, columns)
        The matrix, which is not modified.
    levels : tuple
        The levels of each text column, and None for each numeric one.
    codes : tuple of str or float, or None
        The missing-value codes.

    Returns
    -------
    values : ndarray of shape (rows, columns)
    levels : tuple
    """
    if not codes:
        return values, levels
    columns = [mask_column(Column(*pair), codes) for pair in zip(values.T, levels, strict=True)]
    return np.column_stack([column.values for column in columns]), tuple(column.levels for column in columns)


def is_conventional_code(value: float) -> bool:
    """Test whether instruments and archives commonly write a value for a missing cell.

    Parameters
    ----------
    value : float
        The value.

    Returns
    -------
    bool
    """
    if abs(value) >= MIN_FILL_VALUE:
        return bool(np.isfinite(value))
    return abs(value) > 9 and bool(_CONVENTIONAL_DIGITS.fullmatch(format_code(abs(value)).replace(".", "")))


def format_code(value: float) -> str:
    """Format a missing-value code.

    Parameters
    ----------
    value : float
        The code.

    Returns
    -------
    str
        The fewest digits that select `value` when passed as `missing=`.
    """
    short = f"{value:.7g}"
    with np.errstate(over="ignore"):
        is_single_precision = value in get_numeric_codes((float(short),))
    return short if is_single_precision else repr(float(value)).removesuffix(".0")


def create_missing_option(values: Iterable[float]) -> Option:
    """Create the suggestion to declare missing-value codes.

    Parameters
    ----------
    values : iterable of float
        The codes.

    Returns
    -------
    Option
        Its value is a list of numbers, which are integers where possible.
    """
    texts = [format_code(value) for value in values]
    numbers = [int(text) if text.lstrip("-").isdecimal() else float(text) for text in texts]
    return Option("missing", numbers, code=f"lt.Data(..., missing=[{', '.join(texts)}])")


def _parse_number(value: object) -> float | None:
    try:
        return float(value) if isinstance(value, str | Real) else None
    except ValueError:
        return None
