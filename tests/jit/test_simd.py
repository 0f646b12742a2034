import math

import numba
import numpy as np
from numpy.testing import assert_allclose

from latentia.jit.simd import WIDTH, broadcast_lanes, load_lanes, store_lanes


@numba.njit
def apply_exp_or_log(x, is_log):
    out = np.empty_like(x)
    for index in range(0, len(x), WIDTH):
        value = load_lanes(broadcast_lanes(0), x, index)
        store_lanes(out, index, math.log(value) if is_log else math.exp(value))
    return out


def test_exp_and_log_are_accurate_to_rounding_error():
    x = np.concatenate([np.linspace(-699, 700, 3200), np.linspace(-1, 1, 3200)])
    assert_allclose(apply_exp_or_log(x, False), np.exp(x), rtol=6e-16)
    assert_allclose(apply_exp_or_log(np.exp(x), True), np.log(np.exp(x)), rtol=6e-16)


def test_zero_and_minus_infinity_map_to_each_other():
    assert (apply_exp_or_log(np.full(WIDTH, -np.inf), False) == 0).all()
    assert (apply_exp_or_log(np.zeros(WIDTH), True) == -np.inf).all()
