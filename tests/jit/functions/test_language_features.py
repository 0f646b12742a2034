"""Functions that use recent Python features compile once, and are compiled again when a captured value changes."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pytest

import latentia as lt
from latentia.jit.functions.adapter import FunctionAdapter
from latentia.jit.functions.signatures import CallSignature

if TYPE_CHECKING:
    from numpy.typing import NDArray

pytestmark = pytest.mark.filterwarnings("error")
ROW, POINTS = np.array([1.0, 1.0]), np.array([[0.5, 2.0, 3.0]])
SETTINGS = frozendict(gain=2.0, activation=math.tanh)


def compile_function(function):
    return FunctionAdapter(CallSignature("dynamics", (("x", "x", 0, 1),), 1), function)


def define_function(source):
    exec(source, namespace := {"__name__": "user_module"})
    return namespace["dynamics"]


@dataclass
class Oscillator:
    frequency: float
    amplitudes: tuple[float, ...] = (2.0,)

    def __call__(self, x: NDArray) -> NDArray:
        return self.amplitudes[0] * math.sin(self.frequency * x[0])


@dataclass(frozen=True)
class FrozenOscillator:
    frequency: float

    def __call__[T](self, x: T) -> T:
        return math.sin(self.frequency * x[0])


def annotated_dynamics(x: NDArray) -> NDArray:
    def compute_square(value: NDArray) -> NDArray:
        return value * value

    return compute_square(x[0])


FUNCTIONS = {
    "dataclass": Oscillator(1.5),
    "frozen dataclass": FrozenOscillator(1.5),
    "deferred annotations": annotated_dynamics,
    "frozendict": lambda x: SETTINGS["gain"] * SETTINGS["activation"](x[0]),
    "math.integer": lambda x: math.factorial(int(x[0])) * math.comb(4, 2),
    "lazy module": define_function("lazy import math\ndef dynamics(x): return math.sin(x[0])"),
    "lazy name": define_function("lazy from math import cos\ndef dynamics(x): return cos(x[0])"),
    "lazy submodule": define_function("lazy import scipy.special\ndef dynamics(x): return scipy.special.expit(x[0])"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_compiled_and_traced_once(name, monkeypatch):
    function = FUNCTIONS[name]
    compiled = compile_function(function)
    assert compiled.handle[0], compiled.code
    np.testing.assert_allclose(compiled(ROW, POINTS)[0], [function(x) for x in POINTS.T], rtol=1e-12)
    monkeypatch.setattr(FunctionAdapter, "_trace_functions", None)
    assert compile_function(function).code is compiled.code


def test_unused_lazy_import_may_be_unavailable():
    function = define_function(
        "lazy import absent_module\ndef dynamics(x, use=False): return absent_module.f(x) if use else x"
    )
    np.testing.assert_array_equal(compile_function(function)(ROW, POINTS), POINTS)


def test_stream_reads_a_rebound_frozendict():
    settings = frozendict(drift=1.0)
    stream = lt.NonlinearGaussian(lambda x: x + settings["drift"], lambda x: x, 0, 1, 0, 0).stream()
    for _ in range(3):
        stream.update(0.0)
    settings = frozendict(drift=10.0)
    assert stream.update(0.0).means == pytest.approx([12])
