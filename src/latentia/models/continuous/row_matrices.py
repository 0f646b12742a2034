"""Evaluation of a model's time-varying matrices on one row at a time, into arrays that a stream's kernel reads."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.row_system import prepare_row_system
from latentia.backends.cpu.kalman.workspace import EMPTY, as_readonly
from latentia.core.arrays import Floats
from latentia.jit.functions.signatures import list_accepted_arguments
from latentia.models.continuous.matrices import AXES, NOISE_NAMES, Matrix, copy_params, expand_matrix
from latentia.models.continuous.params import Params

# The matrix that each field of `SystemMatrices` is computed from.
SYSTEM_NAMES = ("dynamics", "observation", "dynamics_cov", "observation_cov", "dynamics_offset", "observation_offset")
_FLOAT = np.dtype(float)


class _Source(NamedTuple):
    name: str
    function: Callable[..., object]
    argument_names: tuple[str, ...]
    target: Floats


class RowMatrices:
    """The fast path of `evaluate_matrix`. Functions are called on every row, so a changed global takes effect at once.

    Parameters
    ----------
    matrices : mapping of str to ndarray or callable
        The model's matrices that are not constant, and any `control`.
    params : dict, float, ndarray or None
        The model's `params`.
    system : SystemMatrices
        Flattened matrices of one row, without the control term. The constant ones are shared.
    input_count : int
        Number of input columns.

    Attributes
    ----------
    system : SystemMatrices
        The flattened matrices of the row that was loaded last.
    """

    def __init__(
        self, matrices: Mapping[str, Matrix], params: Params, system: SystemMatrices, input_count: int
    ) -> None:
        dimensions = {"n": system.dynamics_offsets.size, "d": system.observation_offsets.size, "k": input_count}
        shapes = {name: tuple(dimensions[axis] for axis in AXES[name]) for name in matrices}
        boundaries = [0, *accumulate(math.prod(shape) for shape in shapes.values())]
        self._entries = np.zeros(boundaries[-1])  # One array, so that one call tests all entries for finiteness.
        self._params, self._sources = params, []
        factorizations = dict.fromkeys(NOISE_NAMES, (np.zeros((0, 0, 0)), np.zeros((0, 0, 0))))
        stacks = dict(zip(SYSTEM_NAMES, system, strict=True))
        for (name, value), entries in zip(matrices.items(), np.split(self._entries, boundaries[1:]), strict=False):
            stacks[name] = stack = entries.reshape(1, *shapes[name])
            if callable(value):
                argument_names = tuple(list_accepted_arguments(value, ("t", "dt", "u", "params")))
                self._sources.append(_Source(name, value, argument_names, stack[0]))
            elif value.ndim > len(shapes[name]):
                self._sources.append(_Source(name, partial(_index_time_axis, value), ("t",), stack[0]))
            else:
                stack[0] = value
            if name.endswith("_cov"):
                stacks[name] = np.zeros(stack.shape)
                factorizations[name] = stack, stacks[name]
        control, offsets = stacks.get("control", np.zeros((1, 0, 0)))[0], stacks["dynamics_offset"]
        if len(control):
            stacks["dynamics_offset"] = np.zeros(offsets.shape)
        offset_pair = as_readonly(offsets), stacks["dynamics_offset"] if len(control) else EMPTY
        (dynamics_pair, observation_pair) = factorizations.values()
        self._arguments = self._entries, *dynamics_pair, *observation_pair, control, *offset_pair
        self.system = SystemMatrices._make(stacks[name].reshape(1, -1) for name in SYSTEM_NAMES)

    def load_row(self, t: int, dt: float, inputs: Floats | None, row_number: int) -> bool:
        """Write one row's matrices to `system`.

        Parameters
        ----------
        t : int
            Time index.
        dt : float
            Time since the previous row.
        inputs : ndarray of shape (1, inputs) or None
        row_number : int
            The row's number in the user's data, for an error message.

        Returns
        -------
        bool
            False if a matrix is invalid or ill-conditioned, which `evaluate_matrix` must then report or handle.
        """
        for name, function, argument_names, target in self._sources:
            try:
                if argument_names == ("dt",):
                    value = function(dt=dt)
                else:
                    u = inputs[0].copy() if inputs is not None and "u" in argument_names else None
                    arguments = {"t": t, "dt": dt, "u": u, "params": copy_params(self._params)}
                    value = function(**{key: arguments[key] for key in argument_names})
            except Exception as error:
                error.add_note(f"This was raised by the {name} function at row {row_number}.")
                raise
            if not (type(value) is np.ndarray and value.dtype is _FLOAT and value.shape == target.shape):
                try:
                    array = np.asarray(value)
                except ValueError:  # Nested lists of unequal lengths.
                    return False
                if array.dtype.kind not in "fiu":
                    return False
                value = array if array.shape == target.shape else expand_matrix(name, array)
                if value.shape != target.shape:
                    return False
            target[...] = value
        return prepare_row_system(*self._arguments, EMPTY if inputs is None else inputs)


def _index_time_axis(stack: Floats, t: int) -> Floats | None:
    return stack[t] if t < len(stack) else None
