"""The seasonal ARIMA model with regressors, as a linear Gaussian state-space model."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.arima.moments import (
    MAX_VARIANCE_RATIO,
    apply_autoregression,
    compute_impulse_response,
    compute_initial_covariance,
    multiply_polynomials,
)
from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array, validate_choice, validate_integer
from latentia.data.roles import DataRequirements, Name, Roles
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.gaussian import MAX_STATES, InitialState
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrices import Matrix
from latentia.models.continuous.matrix_functions import RegressionOffset
from latentia.models.continuous.params import ParamValue, freeze_value
from latentia.parameters.constraints import POSITIVE, Constraint
from latentia.parameters.fixed import Fixed, parse_names
from latentia.parameters.lag_polynomials import INVERTIBLE_MA, STATIONARY_AR

POLYNOMIAL_CONSTRAINTS = frozendict(
    ar=STATIONARY_AR, ma=INVERTIBLE_MA, seasonal_ar=STATIONARY_AR, seasonal_ma=INVERTIBLE_MA
)
MAX_ORDER, MAX_DIFFERENCES = 100, 3


class ARIMA(LinearGaussian):
    """A regression of one column with seasonal ARIMA errors.

    With the lag operator B and the period s::

        w_t = (1 − B)^d (1 − B^s)^D (y_t − coefficients · regressors_t) − constant
        (1 − Σ ar_i B^i)(1 − Σ seasonal_ar_i B^is) w_t = (1 + Σ ma_i B^i)(1 + Σ seasonal_ma_i B^is) N(0, variance)

    The log-likelihood is the exact one of the differenced series, with missing values integrated out. The first state
    is the series less its regression, and the others are its forecasts for the following rows.

    Parameters
    ----------
    order : tuple of int, default (0, 0, 0)
        (p, d, q): the autoregressive order, the number of differences and the moving-average order.
    seasonal_order : tuple of int, optional
        (P, D, Q, s): the same at multiples of the period s, in rows.
    constant : bool, optional
        Whether the differenced series has a mean, which is a drift if d = 1. Defaults to True without differencing.
    regressors : sequence of str, optional
        Input columns.
    params : dict, optional
        Any of the arrays `ar`, `ma`, `seasonal_ar` and `seasonal_ma`, and the numbers `constant`, `variance` and, for a
        regressor "price", `price_coefficient`.
    fixed : str, list of str or dict, optional
        The `params` that `lt.fit` must not change, or a boolean mask of the entries for each name.
    roles : Roles, optional
        Column roles, which `lt.fit` records.

    Examples
    --------
    A random walk with drift:

    >>> y = [0.0, 1.0, 4.0, 5.0, 8.0]
    >>> model = lt.fit(lt.ARIMA((0, 1, 0), constant=True), y).model
    >>> model.forecast(y, steps=2).means.ravel().round(3)
    array([10., 12.])
    """

    saved_type = "ARIMA"

    observed_column_count = 1
    control = initial_mean = initial_cov = stationary_dt = None

    def __init__(
        self,
        order: Sequence[int] = (0, 0, 0),
        seasonal_order: Sequence[int] | None = None,
        constant: bool | None = None,
        regressors: Sequence[Name] = (),
        *,
        params: Mapping[str, ArrayLike | None] | None = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        self.order, self.seasonal_order = _parse_order(order), _parse_seasonal_order(seasonal_order)
        (p, d, q), (seasonal_p, seasonal_d, seasonal_q, period) = self.order, self.seasonal_order or (0, 0, 0, 1)
        self.period = period
        self.n_states = max(p + d + period * (seasonal_p + seasonal_d), q + period * seasonal_q + 1)
        if self.n_states > MAX_STATES:
            raise ModelError(
                t"With this {'seasonal_order':parameter} the model has {self.n_states:,} states, past the limit of "
                t"{MAX_STATES:,}. Describe a long season by sine and cosine regressors."
            )
        validate_choice("constant", constant, (True, False, None))
        self.constant = d + seasonal_d == 0 if constant is None else bool(constant)
        self.regressors = parse_names("regressors", regressors)
        self.polynomial_orders = dict(zip(POLYNOMIAL_CONSTRAINTS, (p, q, seasonal_p, seasonal_q), strict=True))
        self.coefficient_keys = tuple(
            f"{name}_coefficient" if isinstance(name, str) else f"input_{name}_coefficient" for name in self.regressors
        )
        differencing = np.eye(1, 1 + d + period * seasonal_d)[0]
        for lag in [1] * d + [period] * seasonal_d:
            differencing[lag:] = differencing[lag:] - differencing[:-lag]
        self.differencing = -differencing[1:]

        # The matrices are cached properties, since a fit creates many models and reads the matrices of none.
        names = ["value", *(f"forecast_{step}" for step in range(1, self.n_states))]
        ContinuousModel.__init__(self, None, None, names, roles)
        self.__setstate__({"params": self._parse_params(params)})
        self.fixed = self._parse_fixed(fixed)
        self.state_groups = {"value": [0]}

    def _parse_params(self, params: Mapping[str, ArrayLike | None] | None) -> dict[str, ParamValue | None]:
        shapes: dict[str, tuple[int, ...]] = {key: (size,) for key, size in self.polynomial_orders.items() if size}
        shapes |= dict.fromkeys(["constant"] * self.constant + [*self.coefficient_keys, "variance"], ())
        if not isinstance(params, Mapping | None) or set(params or ()) - shapes.keys():
            raise ModelError(t"{'params':parameter} must be a dict with any of: {', '.join(shapes)}; got {params!r}.")
        values: dict[str, ParamValue | None] = dict.fromkeys(shapes)
        for key, given in (params or {}).items():
            if given is None:
                continue
            value = to_finite_array(key, given)
            if value.size != math.prod(shapes[key]):
                raise ModelError(t"{key:parameter} must have {math.prod(shapes[key])} value(s); got {value.size}.")
            value = value.reshape(shapes[key])
            if not key.endswith("ma"):  # The likelihood of a moving average does not require invertibility.
                self._create_constraint(key, value).validate_value(key, value)
            values[key] = freeze_value(value)
        return values

    @property
    def label(self) -> str:
        """The orders in the usual notation, such as "ARIMA(0,1,1)(0,1,1)[12]"."""
        text = "ARIMA({},{},{})".format(*self.order)
        text += "({},{},{})[{}]".format(*self.seasonal_order) if self.seasonal_order else ""
        return text + (" with constant" if self.constant else "")

    @cached_property
    @override
    def requirements(self) -> DataRequirements:
        return DataRequirements(
            self.roles, inputs=self.regressors, fills_skipped_steps=True, infer_step=True, fill_inputs=True
        )

    @cached_property
    @override
    def row_arguments(self) -> frozenset[str]:
        return frozenset(["u"] if self.regressors else [])  # The base class would build every matrix to find out.

    # Parameters

    @override
    def get_learnable_parameters(self) -> dict[str, ParamValue | None]:
        return dict(self.params)

    @override
    def with_values(self, values: Mapping[str, ParamValue]) -> Self:
        return self.replace_unchecked(params=self.params | {key: freeze_value(values[key]) for key in values})

    @override
    def _create_constraint(self, key: str, value: ParamValue | None) -> Constraint:
        if key == "variance":
            return POSITIVE
        return POLYNOMIAL_CONSTRAINTS.get(key) or super()._create_constraint(key, value)

    def expand_polynomials(self) -> tuple[Floats, Floats]:
        """Multiply out the seasonal factors.

        Returns
        -------
        ar, ma : ndarray
            Coefficients from lag 1 of the ARMA model of the differenced series. Unset coefficients count as zero.
        """
        ar, ma, seasonal_ar, seasonal_ma = (
            np.zeros(size) if self.params.get(key) is None else self.params[key].copy()
            for key, size in self.polynomial_orders.items()
        )
        return multiply_polynomials(ar, seasonal_ar, self.period, -1.0), multiply_polynomials(
            ma, seasonal_ma, self.period, 1.0
        )

    # State-space form

    @cached_property
    def _integrated_ar(self) -> Floats:
        return multiply_polynomials(self.expand_polynomials()[0], self.differencing.copy(), 1, -1.0)

    @cached_property
    @override
    def dynamics(self) -> Matrix:  # type: ignore[override]
        """The companion matrix of the autoregression and the differencing."""
        dynamics = np.eye(self.n_states, k=1)
        dynamics[-1, ::-1][: len(self._integrated_ar)] = self._integrated_ar
        return _freeze_array(dynamics)

    @cached_property
    @override
    def dynamics_cov(self) -> Matrix | None:  # type: ignore[override]
        """The covariance of rank one with which an innovation revises the forecasts, or None before a fit."""
        if self.list_unset_parameters():
            return None
        return _freeze_array(np.outer(self._noise_loadings, self._noise_loadings))

    @cached_property
    def _noise_loadings(self) -> Floats:
        weights = compute_impulse_response(self._integrated_ar, self.expand_polynomials()[1], self.n_states)
        return math.sqrt(self.params["variance"]) * weights

    @cached_property
    @override
    def noise_roots(self) -> dict[str, Floats]:
        root = np.zeros((1, self.n_states, self.n_states))
        root[0, 0] = self._noise_loadings
        return {"dynamics_cov": root, "observation_cov": np.zeros((1, 1, 1))}

    @cached_property
    @override
    def dynamics_offset(self) -> Matrix | None:  # type: ignore[override]
        """The effect of `constant`."""
        offset = np.zeros(self.n_states)
        offset[-1] = (self.params.get("constant") or 0.0) * (1 - self.expand_polynomials()[0].sum())
        return _freeze_array(offset) if self.constant else None

    @cached_property
    @override
    def observation(self) -> Matrix:  # type: ignore[override]
        """The row that selects the first state."""
        return _freeze_array(np.eye(1, self.n_states))

    @cached_property
    @override
    def observation_cov(self) -> Matrix | None:  # type: ignore[override]
        """Zero."""
        return _freeze_array(np.zeros((1, 1)))

    @cached_property
    @override
    def observation_offset(self) -> Matrix | None:  # type: ignore[override]
        """The regression, as a function of the inputs."""
        coefficients = np.array([self.params[key] for key in self.coefficient_keys], float)
        return RegressionOffset(coefficients) if self.regressors else None

    @property
    @override
    def is_fully_diffuse(self) -> bool:
        return False

    @override
    def get_initial_state(self) -> InitialState:
        return self._initial_state

    @cached_property
    def _initial_state(self) -> InitialState:
        self.require_values()
        size, differencing, diffuse_count = self.n_states, self.differencing.copy(), len(self.differencing)
        mean, root = np.full(size, self.params.get("constant", 0.0)), np.zeros((size, size))
        apply_autoregression(mean, differencing, 0)
        # This scale cancels the filter's -ln(2π)/2 per diffuse state, which leaves the likelihood of the differences.
        root[:diffuse_count] = compute_homogeneous_solutions(differencing, size) / math.sqrt(2 * math.pi)
        finite_block = np.s_[diffuse_count:, diffuse_count:]
        covariance = compute_initial_covariance(*self.expand_polynomials(), differencing, size)[finite_block]
        if np.isnan(covariance).any():
            raise ModelError(
                t"The autoregression in {'params':parameter} is too near a unit root: its variance is over "
                t"{MAX_VARIANCE_RATIO:g} times that of its innovations. Use another difference instead."
            )
        eigenvalues, eigenvectors = np.linalg.eigh(self.params["variance"] * covariance)
        if diffuse_count < size:
            root[finite_block] = np.linalg.qr((eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T, mode="r")
        return InitialState(mean, root, np.arange(size) < diffuse_count)


def compute_homogeneous_solutions(differencing: Floats, length: int) -> Floats:
    """Compute a basis of the series whose differences are zero.

    Parameters
    ----------
    differencing : ndarray of shape (k,)
        The coefficients c of y_t = Σ c_i y_t-i.
    length : int
        Number of rows.

    Returns
    -------
    ndarray of shape (k, length)
        Solutions whose first k values are the rows of the identity matrix.
    """
    solutions, coefficients = np.eye(len(differencing), length), differencing.copy()
    for solution in solutions:
        apply_autoregression(solution, coefficients, len(coefficients))
    return solutions


def _freeze_array(array: Floats) -> Floats:
    array.setflags(write=False)
    return array


def _parse_order(order: Sequence[int], name: str = "order", letters: str = "pdq") -> tuple[int, ...]:
    if isinstance(order, str) or not np.iterable(order) or len(order := tuple(order)) != len(letters):
        raise ModelError(t"{name:parameter} must be the integers ({', '.join(letters)}); got {order!r}.")
    limits = MAX_ORDER, MAX_DIFFERENCES, MAX_ORDER, None
    return tuple(
        validate_integer(f"{letter} in {name}", value, 0, limit)
        for letter, value, limit in zip(letters, order, limits, strict=False)
    )


def _parse_seasonal_order(seasonal_order: Sequence[int] | None) -> tuple[int, ...] | None:
    if seasonal_order is None:
        return None
    values = _parse_order(seasonal_order, "seasonal_order", "PDQs")
    if any(values[:3]) and values[3] < 2:
        raise ModelError(t"The period s in {'seasonal_order':parameter} must be 2 or more rows; got {values[3]}.")
    return values if any(values[:3]) else None
