"""`lt.discretize`: Runge-Kutta integration of an ODE as a discrete-time transition function."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.integrate import DOP853

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array, validate_integer
from latentia.jit.functions.signatures import Function, bind_parameters
from latentia.jit.tracing.arrays import contains_symbol
from latentia.jit.tracing.branches import call_and_merge_branches
from latentia.jit.tracing.operations import compute_loop_gains
from latentia.jit.tracing.symbols import Symbol

type RateFunction = Callable[[Floats, float], Floats]

MAX_SUBSTEPS = 100_000
# Compiled code has no loops. A second version with more substeps is compiled when the first exceeds the tolerance.
_SUBSTEP_COUNT, _REFINED_SUBSTEP_COUNT = 2, 6
# Relative error per substep and component. The adaptive solver's is smaller because it takes more substeps.
_COMPILED_TOLERANCE, _ADAPTIVE_TOLERANCE = 1e-6, 1e-9
_ROUNDING_ERROR = 1e-14
_MIN_STEP_FRACTION = 2.0**-36  # A substep this short is accepted: it contains a discontinuity of the derivative.
_MAX_ADAPTIVE_ATTEMPTS = 30_000


def discretize(derivative: Function, dt: float | None = None, *, substeps: int | None = None) -> Function:
    """Convert the ODE dx/dt = derivative(x) to a discrete-time transition function.

    Parameters
    ----------
    derivative : callable
        Right-hand side of the ODE. Takes `x`, and optionally `t`, `u` and `params` by keyword. `t` is the time
        since row 0, and `u` is constant during a step.
    dt : float, optional
        Positive time step. Defaults to the data's time differences, or 1. Required if `derivative` takes `t`.
    substeps : int, optional
        Number of classical fourth-order Runge-Kutta substeps per row, without error control. By default the
        eighth-order Dormand-Prince method controls the relative error of each component.

    Returns
    -------
    callable
        Transition function for the `dynamics` argument of `NonlinearGaussian`.

    Examples
    --------
    >>> transition = lt.discretize(lambda x: -x, dt=0.5)
    >>> transition([1.0]).round(4)
    array([0.6065])
    """
    if dt is not None and (to_finite_array("dt", dt).ndim or dt <= 0):
        raise ModelError(t"{'dt':parameter} must be a positive number; got {dt!r}.")
    substeps = None if substeps is None else validate_integer("substeps", substeps, 1, MAX_SUBSTEPS)
    return _DiscretizedODE(derivative, None if dt is None else float(dt), substeps)


class _DiscretizedODE:
    """A picklable transition function whose signature has the keyword parameters of `derivative`."""

    def __init__(self, derivative: Function, dt: float | None, substeps: int | None) -> None:
        state, *keywords = bind_parameters("derivative", derivative, ("x",))
        self.derivative, self.dt, self.substeps = derivative, dt, substeps
        self.state_name = None if state.kind == state.POSITIONAL_ONLY else state.name
        self.is_required = {keyword.name: keyword.default is keyword.empty for keyword in keywords}
        if "t" in self.is_required and dt is None:
            raise ModelError(
                "derivative takes t, so lt.discretize requires a fixed dt=. "
                "For irregular time steps, pass the times as an input."
            )
        if "dt" in self.is_required:
            raise ModelError(
                "derivative must not have a parameter named 'dt'. Remove it and pass the time step to lt.discretize."
            )

    @property
    def __signature__(self) -> inspect.Signature:
        is_required = self.is_required | ({"dt": True} if self.dt is None else {})
        parameter = inspect.Parameter
        keywords = [
            parameter(name, parameter.KEYWORD_ONLY, default=parameter.empty if required else None)
            for name, required in is_required.items()
        ]
        return inspect.Signature([parameter("x", parameter.POSITIONAL_OR_KEYWORD), *keywords])

    @override
    def __repr__(self) -> str:
        return f"discretize({self.derivative!r}, dt={self.dt}, substeps={self.substeps})"

    def __call__(self, x: ArrayLike, dt: float = 1.0, t: int = 1, **keywords: object) -> Floats:
        state, dt = np.array(x, dtype=float), dt if self.dt is None else self.dt
        compute_rate, start_time = partial(self._compute_rate, keywords), (t - 1) * dt
        if self.substeps:
            return _integrate_rk4(compute_rate, state, start_time, dt, self.substeps)
        rate, end_state = compute_rate(state, start_time), state
        # A trial substep that is too long can overflow, or leave the domain of the derivative.
        with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
            end_state, is_accurate = _integrate_fixed(compute_rate, state, rate, start_time, dt)
            if is_accurate:
                return end_state
        if contains_symbol(end_state):
            raise ArithmeticError("Compiled code has a fixed number of substeps, so Python integrates this row.")
        return _integrate_adaptive(compute_rate, state, rate, start_time, dt)

    def _compute_rate(self, keywords: dict[str, object], state: Floats, time: float) -> Floats:
        keywords = keywords | ({"t": time} if "t" in self.is_required else {})
        if name := self.state_name:
            rate = call_and_merge_branches(lambda: self.derivative(**{name: state.copy()}, **keywords), state)
        else:
            rate = call_and_merge_branches(lambda: self.derivative(state.copy(), **keywords), state)
        if len(rate) != len(state):
            raise ModelError(t"{'derivative':parameter} returned {len(rate)} values, but the state has {len(state)}.")
        return rate


def _integrate_rk4(compute_rate: RateFunction, state: Floats, start_time: float, dt: float, count: int) -> Floats:
    """Take `count` classical Runge-Kutta substeps."""
    step = dt / count
    for index in range(count):
        time = start_time + index * step
        k1 = compute_rate(state, time)
        k2 = compute_rate(state + step / 2 * k1, time + step / 2)
        k3 = compute_rate(state + step / 2 * k2, time + step / 2)
        k4 = compute_rate(state + step * k3, time + step)
        state = state + step / 6 * (k1 + k4 + 2 * (k2 + k3))
    return state


def _take_dop853_step(
    compute_rate: RateFunction, state: Floats, rate: Floats, time: float, step: float
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the next state, its rate, and each component's error estimate and scale.

    The scale is the smaller of the component's magnitude and the distance that it moves. It depends on neither
    units nor other components, and is not inflated by a large constant offset.
    """
    rates = [rate]
    for stage in range(1, DOP853.n_stages):
        increment = (step * DOP853.A[stage, :stage]) @ np.array(rates)
        rates.append(compute_rate(state + increment, time + step * DOP853.C[stage]))
    stage_rates = np.array(rates)
    next_state = state + (step * DOP853.B) @ stage_rates
    # Hairer's combination of the embedded fifth- and third-order estimates. Their last coefficients are zero.
    error5, error3 = abs(DOP853.E5[:-1] @ stage_rates), abs(DOP853.E3[:-1] @ stage_rates)
    error = abs(step) * error5 * (error5 / (error5 + 0.1 * error3 + 1e-300))
    distance = abs(step) * (abs(rates[0]) + abs(rates[5]) + abs(rates[-1]))
    scale = np.minimum(abs(state) + abs(next_state), distance)
    return next_state, compute_rate(next_state, time + step), error, scale


def _estimate_rounding_error(
    compute_rate: RateFunction, state: Floats, rate: Floats, time: float, step: float
) -> Floats:
    """Return the error that rounding causes in a substep. Near an equilibrium it exceeds any relative tolerance."""
    # Unequal perturbations do not cancel in a difference of two components.
    perturbed = state * (1 - _ROUNDING_ERROR * (2 + np.cos(np.arange(len(state)))))
    return abs(step * (compute_rate(perturbed, time) - rate)) + _ROUNDING_ERROR / 10 * abs(state) + 1e-300


def _integrate_fixed(
    compute_rate: RateFunction, state: Floats, rate: Floats, start_time: float, dt: float
) -> tuple[Floats, np.bool_]:
    """Take a fixed number of substeps, which can be traced. Return the state and whether it is within tolerance."""
    graph = next((value.graph for value in (*state, *rate, dt) if type(value) is Symbol), None)
    if graph is not None:
        graph.is_refinable = True
    count = _REFINED_SUBSTEP_COUNT if graph is not None and graph.is_refined else _SUBSTEP_COUNT
    step, checks = dt / count, []
    rounding_error = _estimate_rounding_error(compute_rate, state, rate, start_time, step)
    loop_gains = compute_loop_gains(list(rate), list(state))
    for index in range(count):
        state, rate, error, scale = _take_dop853_step(compute_rate, state, rate, start_time + index * step, step)
        checks.append(error - _COMPILED_TOLERANCE * scale <= rounding_error)
    # At an equilibrium the state is exact for any step, but its Jacobian is accurate only for a short one.
    checks.append((_COMPILED_TOLERANCE * scale > rounding_error) | (step * step * np.array(loop_gains) <= 1))
    checks.append(abs(state) < np.inf)
    return state, np.all(np.array(checks))


def _integrate_adaptive(
    compute_rate: RateFunction, state: Floats, rate: Floats, start_time: float, dt: float
) -> Floats:
    """Halve and double the substep to keep each component within tolerance.

    SciPy's solvers need an absolute tolerance per component, which depends on units that are not known here.
    """
    initial_state, progress, fraction = state, 0.0, 0.25
    for _ in range(_MAX_ADAPTIVE_ATTEMPTS):
        fraction = min(fraction, 1 - progress)
        time, step, is_shortest = start_time + progress * dt, fraction * dt, fraction <= _MIN_STEP_FRACTION
        try:
            with np.errstate(all="ignore"):
                next_state, next_rate, error, scale = _take_dop853_step(compute_rate, state, rate, time, step)
                rounding_error = _estimate_rounding_error(compute_rate, state, rate, time, step)
                error_ratio = float(np.max(error / (_ADAPTIVE_TOLERANCE * scale + np.fmax(rounding_error, 1e-300))))
        except OverflowError, ValueError:
            if is_shortest:
                raise
            error_ratio = np.inf
        if error_ratio <= 1 or (is_shortest and np.isfinite(error_ratio)):
            state, rate, progress = next_state, next_rate, progress + fraction
            fraction *= 2 if error_ratio < 2**-7 else 1
        elif is_shortest:
            break
        else:
            fraction /= 2
        if progress == 1:
            return state
    raise ModelError(
        f"lt.discretize could not integrate a step of dt = {dt:g} from x = {initial_state} within its tolerance. "
        "The derivative may be NaN, stiff or discontinuous there. Pass substeps= to integrate without error control."
    )
