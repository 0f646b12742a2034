"""The kernel that appends cells to CSV lines by copying bytes, without parsing and reformatting the lines."""

import numpy as np
from numpy.typing import NDArray

from latentia.core.arrays import Ints
from latentia.jit.decorators import kernel

type Bytes = NDArray[np.uint8]

MAX_LINE_LENGTH = 1 << 21
_BLOCK_SIZE = 1 << 22
BUFFER_SIZE = _BLOCK_SIZE + 2 * MAX_LINE_LENGTH + 2  # A block ends with the line that crosses its size.
UNSUPPORTED = -1
_TAB, _LF, _CR, _SPACE, _QUOTE, _COMMA, _EQUALS, _AT = b'\t\n\r ",=@'
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"+-.09eE"


@kernel
def join_lines(source: Bytes, suffixes: Bytes, column_count: int, offsets: Ints, out: Bytes) -> int:
    """Write one block of lines, each of which is a line of `source`, a comma and a line of `suffixes`.

    Parameters
    ----------
    source, suffixes : ndarray of uint8
        The contents of two CSV files.
    column_count : int
        Number of cells in each line of `source`.
    offsets : ndarray of shape (2,)
        Read positions in `source` and `suffixes`, which are advanced.
    out : ndarray of uint8
        Output buffer of `BUFFER_SIZE` bytes.

    Returns
    -------
    int
        The number of bytes written. `UNSUPPORTED` if a line is too long, has another number of cells or a quoted
        line break, or has a cell that a spreadsheet might evaluate as a formula.
    """
    # Unsigned indices avoid Numba's wraparound check for negative ones.
    i, j, size, one = np.uint64(offsets[0]), np.uint64(offsets[1]), np.uint64(0), np.uint64(1)
    while size < _BLOCK_SIZE and i < len(source) and j < len(suffixes):
        stop = np.uint64(min(len(source), int(np.int64(i)) + MAX_LINE_LENGTH))
        cell_count, byte = 0, _COMMA
        while byte == _COMMA:
            cell_count += 1
            is_quoted = i < stop and source[i] == _QUOTE
            cell_start = i + np.uint64(is_quoted)
            first_byte = source[cell_start] if cell_start < stop else _ZERO
            if first_byte in (_EQUALS, _AT, _PLUS, _TAB, _SPACE) or (is_quoted and first_byte in (_CR, _MINUS)):
                return UNSUPPORTED
            is_safe, is_inside_quotes, byte = True, False, _LF
            while i < stop:
                byte, i = source[i], i + one
                if not _ZERO <= byte <= _NINE:
                    if byte == _LF or (byte == _COMMA and not is_inside_quotes):
                        break
                    is_inside_quotes ^= bool(is_quoted and byte == _QUOTE)
                    # A cell that starts with a minus sign is safe only if it is a number.
                    if first_byte == _MINUS and i > cell_start + one and byte not in (_POINT, _CR):
                        previous = out[size - one]
                        is_exponent_sign = byte in (_MINUS, _PLUS) and previous in (_LOWER_E, _UPPER_E)
                        is_safe &= is_exponent_sign or (byte in (_LOWER_E, _UPPER_E) and _ZERO <= previous <= _NINE)
                out[size], size = byte, size + one
                byte = _LF  # The end of the file also ends the line.
            if is_inside_quotes or not is_safe:
                return UNSUPPORTED
            if byte == _LF and size and out[size - one] == _CR:
                size -= one
            out[size], size = _COMMA, size + one
        if cell_count != column_count or (i == stop and stop < len(source)):
            return UNSUPPORTED
        stop, byte = np.uint64(min(len(suffixes), int(np.int64(j)) + MAX_LINE_LENGTH)), _COMMA
        while byte != _LF and j < stop:
            byte, j = suffixes[j], j + one
            out[size], size = byte, size + one
        if byte != _LF:
            return UNSUPPORTED
    offsets[0], offsets[1] = i, j
    return np.int64(size)  # type: ignore[return-value]
