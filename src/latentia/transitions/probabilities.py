"""The base class of parameter groups that consist of probabilities over the states."""

from typing import ClassVar, Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.parameters.constraints import SIMPLEX, Constraint
from latentia.parameters.group import Fixed, ParameterGroup
from latentia.parameters.priors import (
    Dirichlet,
    compute_probability_gradient,
    estimate_probabilities,
    validate_dirichlet_prior,
)
from latentia.transitions.base import is_exchangeable


class Probabilities(ParameterGroup):
    """One probability per state or per transition.

    Parameters
    ----------
    values : array_like or None
        The probabilities, which sum to one along the last axis.
    prior : Dirichlet or None
        Their prior.
    fixed : str, list or mapping
        The entries that `lt.fit` must not change.
    """

    _parameter_name: ClassVar[str]
    _argument_name: ClassVar[str]  # The model's argument, for error messages.
    _axis_count: ClassVar[int] = 1

    def __init__(self, values: ArrayLike | None, prior: Dirichlet | None, fixed: Fixed) -> None:
        if values is not None:
            name = self._argument_name
            values = to_finite_array(name, values)
            if not values.ndim or values.shape != values.shape[:1] * self._axis_count:
                expected = "one probability per state" if self._axis_count == 1 else "a square matrix"
                raise ModelError(t"{name:parameter} has shape {values.shape}, but it must be {expected}.")
            values = SIMPLEX.validate_value(name, values)
        setattr(self, self._parameter_name, values)
        self.prior = validate_dirichlet_prior(prior)
        self.fixed = self._parse_fixed(fixed)

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {self._parameter_name: SIMPLEX}

    @override
    def with_state_count(self, state_count: int) -> Self:
        if self.prior:
            self.prior.validate_shape((state_count,) * self._axis_count)
        if (values := getattr(self, self._parameter_name)) is not None and len(values) != state_count:
            raise ModelError(
                t"{self._argument_name:parameter} has shape {values.shape}, but the model has {state_count} states."
            )
        return self

    @override
    def distinguishes_states(self) -> bool:
        arrays = self.get_parameters().get(self._parameter_name), self.prior.concentration if self.prior else None
        return any(values is not None and not is_exchangeable(values) for values in arrays)

    @override
    def reorder(self, order: Ints) -> Self:
        name, index = self._parameter_name, np.ix_(*[order] * self._axis_count)
        values = getattr(self, name)
        return self.replace_unchecked(
            **{name: None if values is None else values[index]},
            fixed=self.fixed and {name: self.fixed[name][index]},
            prior=self.prior and self.prior.reorder(order, self._axis_count),
        )

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        name = self._parameter_name
        values = estimate_probabilities(statistics, self.prior, getattr(self, name), self.get_fixed_mask(name))
        return self.replace_unchecked(**{name: values})

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        name = self._parameter_name
        return {name: compute_probability_gradient(statistics, self.prior, getattr(self, name))}

    @override
    def compute_log_prior(self) -> float:
        return self.prior.log_density(getattr(self, self._parameter_name)) if self.prior else 0.0
