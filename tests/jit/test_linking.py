import numpy as np
import pytest
from numba import types

from latentia.backends.cpu.hmm import passes
from latentia.jit import linking
from latentia.jit.cache import _hash_function
from latentia.jit.decorators import kernel
from latentia.jit.linking import link_kernel


@kernel
def divide_first(values, divisor) -> float:
    if divisor == 0:
        raise ZeroDivisionError("divisor is 0")
    return values[0] / divisor


call_divide_first = link_kernel(divide_first)


@kernel
def divide_if_present(values, divisor):
    return call_divide_first(values, divisor) if len(values) else 0.0


def test_callee_is_loaded_by_its_first_call_and_propagates_exceptions(monkeypatch):
    assert divide_if_present(np.empty(0), 2) == 0
    assert not divide_first.signatures

    def interrupt_loading(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(linking, "load_kernel", interrupt_loading)
        divide_if_present(np.ones(1), 2)
    assert divide_if_present(np.ones(1), 2) == 0.5
    with pytest.raises(ZeroDivisionError, match="divisor is 0"):
        divide_if_present(np.ones(1), 0)


def test_cache_key_does_not_depend_on_other_links():
    expected = _hash_function(passes.run_tile_forward.py_func)
    linking._define_link(__name__, "divide_first", (types.float32[::1], types.float32))
    assert _hash_function(passes.run_tile_forward.py_func) == expected
