"""The dynamic factor model."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
from latentia.data.roles import Roles
from latentia.inference.kalman.collapse import IndependentObservations
from latentia.models.continuous.gaussian import MAX_STATES
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.params import ParamValue, convert_params_to_dict, freeze_value, parse_params
from latentia.models.continuous.stationary import MAX_STABLE_RADIUS, compute_spectral_radius, create_specification
from latentia.parameters.fixed import Fixed

MAX_FACTORS = 100


class DynamicFactor(LinearGaussian):
    """A model of many columns that a few autoregressive factors drive.

    ::

        y_t = means + loadings · f_t + N(0, diag(observation_variances))
        f_t = coefficients[0] · f_t-1 + … + coefficients[order − 1] · f_t-order + N(0, I)

    The factors start in their stationary distribution. The unit variance of their innovations fixes their scale.
    `lt.fit` fixes their rotation: with each column divided by its standard deviation under the model, the factors'
    loadings are orthogonal and in order of decreasing norm, and each factor's largest loading is positive.

    Parameters
    ----------
    factors : int, default 1
        Number of factors, k.
    order : int, default 1
        Number of lags in their vector autoregression. With 0 they are independent over time.
    constant : bool, default True
        Whether each column has a mean. Otherwise all means are zero.
    params : dict, optional
        Any of `loadings` (columns, k), `coefficients` (order, k, k), `observation_variances` (columns,) and `means`
        (columns,). `lt.fit` starts from them.
    fixed : str, list of str or dict, optional
        Entries of `params` that `lt.fit` must not change, or a boolean mask for each name. Fixing a loading or a
        coefficient turns off the rotation.
    roles : Roles, optional
        Column roles, which `lt.fit` records.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = np.sin(np.arange(200) / 5)[:, None] * [1, 2, -1, 3] + 0.3 * rng.normal(size=(200, 4))
    >>> loadings = lt.fit(lt.DynamicFactor(1, order=2), y).model.params["loadings"]
    >>> (loadings / loadings[0]).ravel().round()
    array([ 1.,  2., -1.,  3.])
    """

    saved_type = "DynamicFactor"

    def __init__(
        self,
        factors: int = 1,
        order: int = 1,
        constant: bool = True,
        *,
        params: Mapping[str, ArrayLike | None] | None = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        self.factors = k = validate_integer("factors", factors, 1, MAX_FACTORS)
        self.order = validate_integer("order", order, 0, MAX_STATES // k)
        self.constant = bool(constant)
        lags = ["", *(f"_lag{lag}" for lag in range(1, self.order))]
        names = [f"factor_{j + 1}{lag}" for lag in lags for j in range(k)]
        self.state_groups = {names[j]: [j] for j in range(k)}
        n = len(names)
        noise, start = np.diag(np.arange(n) < k).astype(float), create_specification(np.ones(n, bool))
        super().__init__(np.eye(n, k=-k), np.zeros(n), noise, initial_cov=list(start), names=names, roles=roles)
        self.__setstate__(self._build_attributes(self._parse_params(params)))
        del self.observation_cov  # The property replaces the base class's attribute.
        self.__setstate__({"fixed": self._parse_fixed(fixed)})
        if compute_spectral_radius(np.asarray(self.dynamics)) > MAX_STABLE_RADIUS:
            raise ModelError(t'{"params":parameter}["coefficients"] must describe a stationary autoregression.')

    def _parse_params(self, params: Mapping[str, ArrayLike | None] | None) -> dict[str, ParamValue | None]:
        k, column_count = self.factors, None
        shapes = {"loadings": (-1, k), "coefficients": (self.order, k, k), "observation_variances": (-1,)}
        shapes = {key: shape for key, shape in shapes.items() if shape[0]} | ({"means": (-1,)} if self.constant else {})
        if not isinstance(params, Mapping | None) or (params or {}).keys() - shapes.keys():
            given_names = list(params) if isinstance(params, Mapping) else params
            raise ModelError(
                t"{'params':parameter} must be a dict with any of: {', '.join(shapes)}; got {given_names!r}."
            )
        given = {key: value for key, value in (params or {}).items() if value is not None}
        values: dict[str, ParamValue | None] = dict.fromkeys(shapes)
        for key, value in convert_params_to_dict(parse_params(given)).items():
            array, shape = np.atleast_1d(value), shapes[key]
            if k == 1 and array.ndim == 1:
                array = array.reshape(-1, *shape[1:])
            if shape[0] < 0:
                column_count = column_count or len(array)
                shape = column_count, *shape[1:]
            elif self.order == 1 and array.ndim == 2:
                array = array[None]
            if array.shape != shape:
                raise ModelError(t'{"params":parameter}["{key}"] must have shape {shape}; got {np.shape(value)}.')
            if key == "observation_variances" and array.min() < 0:
                raise ModelError(t'{"params":parameter}["{key}"] must not be negative; got {array.min():g}.')
            values[key] = freeze_value(array)
        return values

    def _build_attributes(self, params: dict[str, ParamValue | None]) -> dict[str, object]:
        k, n = self.factors, self.n_states
        dynamics = np.eye(n, k=-k)
        if (coefficients := params.get("coefficients")) is not None:
            dynamics[:k] = np.swapaxes(coefficients, 0, 1).reshape(k, n)
        sizes = [np.shape(value)[0] for key, value in params.items() if key != "coefficients" and value is not None]
        observation = np.zeros((max(sizes, default=1), n))
        if params["loadings"] is not None:
            observation[:, :k] = params["loadings"]
        matrices = {"dynamics": dynamics, "observation": observation, "observation_offset": params.get("means")}
        return {**matrices, "params": params, "observed_column_count": max(sizes, default=None)}

    @cached_property
    @override
    def observation_cov(self) -> ParamValue | None:  # type: ignore[override]
        """The diagonal matrix of `observation_variances`. It is built on demand, since it is quadratic in size."""
        if any(value is None for value in self.params.values()):
            return None
        matrix = np.diag(self.params["observation_variances"])
        matrix.setflags(write=False)
        return matrix

    @cached_property
    @override
    def _unset_keys(self) -> list[str]:
        return [key for key, value in self.params.items() if value is None]

    @cached_property
    @override
    def independent_observations(self) -> IndependentObservations | None:
        if self._unset_keys or not (variances := self.params["observation_variances"]).all():
            return None
        offsets = self.params["means"] if self.constant else np.zeros(len(variances))
        return IndependentObservations(np.asarray(self.observation), offsets, variances)

    @override
    def get_learnable_parameters(self) -> dict[str, ParamValue | None]:
        return dict(self.params or {})

    @override
    def with_values(self, values: Mapping[str, ParamValue]) -> Self:
        params = self.params | {key: freeze_value(value) for key, value in values.items()}
        return self.replace_unchecked(**self._build_attributes(params))
