"""Encoding, table lookup and weighted counting of symbols."""

import numpy as np
from numpy.typing import NDArray

from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel
from latentia.jit.simd import WIDTH, broadcast_lanes, disable_unrolling, load_lanes, select_where, sum_lanes

type Codes = NDArray[np.int32]


@kernel(refcount=False)
def encode_symbols(y: Floats, keys: Floats, key_codes: Codes, missing_code: int, out: Codes) -> None:
    """Map each value to the code of the key that equals it, or to -1 if there is none.

    Parameters
    ----------
    y : ndarray, shape (N,)
        Values. NaN is missing.
    keys, key_codes : ndarray
        Sorted keys, ending with inf, and the code of each.
    missing_code : int
        Code of NaN.
    out : ndarray of int32, shape (N,)
        Receives the codes.
    """
    for t in range(len(y)):
        offset = y[t] - keys[0]  # The exact index if the keys are consecutive integers.
        low = int(offset) if 0 <= offset < len(keys) else 0
        if keys[low] != y[t]:
            low, high = 0, len(keys) - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if keys[middle] < y[t] else (low, middle)
        out[t] = key_codes[low] if keys[low] == y[t] else -1 if y[t] == y[t] else missing_code


@kernel(refcount=False)
def gather_by_code(table: Floats, codes: Codes, out: Floats) -> None:
    """Compute out[k, t] = table[k, codes[t]].

    Parameters
    ----------
    table : ndarray, shape (K, code_count)
        Value of each code in each state.
    codes : ndarray of int32, shape (N,)
        Non-negative codes.
    out : ndarray, shape (K, N)
        Receives the values.
    """
    for k in range(len(out)):
        for t in range(len(codes)):
            out[k, t] = table[k, np.uint32(codes[t])]


@kernel(refcount=False)
def count_codes(weights: Floats, codes: Codes, counts: Floats) -> None:
    """Compute counts[k, codes[t]] += weights[k, t].

    Parameters
    ----------
    weights : ndarray, shape (K, N)
        Weight of each row in each state.
    codes : ndarray of int32, shape (N,)
        Non-negative codes.
    counts : ndarray, shape (K, code_count)
        Accumulator.
    """
    for t in range(len(codes)):
        for k in range(len(weights)):
            counts[k, np.uint32(codes[t])] += weights[k, t]


@kernel(refcount=False)
def count_codes_by_comparison(weights: Floats, codes: Floats, counts: Floats) -> None:
    """Count like `count_codes`, with one vectorized pass per four codes. The last code is not counted.

    Parameters
    ----------
    weights : ndarray, shape (K, N)
        Weight of each row in each state.
    codes : ndarray, shape (N,)
        Codes as floats.
    counts : ndarray, shape (K, code_count)
        Accumulator.
    """
    disable_unrolling()
    zero = broadcast_lanes(0)
    for k in range(len(weights)):
        for first_code in range(0, counts.shape[1] - 1, 4):
            sum_0 = sum_1 = sum_2 = sum_3 = zero
            for t in range(0, len(codes), WIDTH):
                code, w = load_lanes(zero, codes, t) - first_code, load_lanes(zero, weights, (k, t))
                sum_0, sum_1 = sum_0 + select_where(code == 0, w, 0), sum_1 + select_where(code == 1, w, 0)
                sum_2, sum_3 = sum_2 + select_where(code == 2, w, 0), sum_3 + select_where(code == 3, w, 0)
            totals = sum_lanes(sum_0), sum_lanes(sum_1), sum_lanes(sum_2), sum_lanes(sum_3)
            for i in range(min(4, counts.shape[1] - 1 - first_code)):
                counts[k, first_code + i] += totals[i]
