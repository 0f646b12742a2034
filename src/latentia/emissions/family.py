"""The members that define a family of distributions: parameters, log density, support and SciPy distribution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Option, Text
from latentia.data.batch import PackedBatch
from latentia.data.roles import Name, format_names
from latentia.emissions.options import is_unset_option
from latentia.parameters.constraints import ANGLE, NON_NEGATIVE, POSITIVE, PROBABILITY, REAL, Constraint
from latentia.parameters.group import Fixed, ParameterGroup, parse_state_parameter

MISSING_OPTION = Option("missing", code="lt.Data(table, missing=...)")  # Suggested for values outside the support.
_CONSTRAINTS_BY_NAME = {
    "real": REAL,
    "positive": NON_NEGATIVE,
    "strictly positive": POSITIVE,
    "probability": PROBABILITY,
    "angle": ANGLE,
}


class FrozenDistribution(Protocol):
    """The methods of a frozen SciPy distribution that are used. Each is needed only by the operations that call it."""

    logpdf: Callable[[Floats], Floats]
    cdf: Callable[[Floats], Floats]
    ppf: Callable[[float], Floats]
    mean: Callable[[], Floats]
    var: Callable[[], Floats]
    rvs: Callable[..., ArrayLike]


@dataclass(frozen=True)
class StepScaling:
    """Optimizer state of a family that is fitted numerically, with P parameters.

    Attributes
    ----------
    units : ndarray, shape (P, K, D)
        Change in each parameter that changes a row's log density by about ½.
    min_units : ndarray, shape (P, K, D)
        Units below which a state has collapsed.
    columns : tuple
        Column names, for error messages.
    grid_values : ndarray, shape (D, value_count), optional
        Values at which the density bound is enforced. None if no column is rounded.
    log_resolutions : ndarray, shape (D,)
        Log grid spacing, or -inf for a column that is not rounded.
    """

    units: Floats
    min_units: Floats
    columns: tuple[Name, ...]
    grid_values: Floats | None = None
    log_resolutions: Floats | float = 0.0


class _KeyedFunction[Result]:
    """A function of a batch that compares by `key`, so that successive copies of an emission share cache entries."""

    def __init__(self, function: Callable[[PackedBatch], Result], key: tuple[object, ...]) -> None:
        self.function, self.key = function, key

    def __call__(self, batch: PackedBatch) -> Result:
        return self.function(batch)

    @override
    def __hash__(self) -> int:
        return hash(self.key)

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _KeyedFunction) and other.key == self.key


class Family(ParameterGroup):
    """A parametric family with one value of each parameter per state and column.

    Parameters
    ----------
    *values, **named_values : array_like, shape (K, D), optional
        Parameter values, in the order of `parameters` or by name.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    """

    parameters: ClassVar[Mapping[str, str | Constraint]] = {}
    discrete: bool | None = None  # Whether densities are probability masses. None if undeclared.
    is_columnwise = True  # Whether the density is a product over the columns.
    step_scaling: StepScaling | None = None  # Set only while the family is fitted numerically.
    _support_description: Text = "values that its supports() accepts"  # Completes "Gamma needs ...".

    def __init__(self, *values: ArrayLike | None, fixed: Fixed = None, **named_values: ArrayLike | None) -> None:
        class_name, constraints = type(self).__name__, self.get_constraints()
        if not constraints:
            raise ModelError(
                f'{class_name} has no parameters. Subclass lt.Emission with parameters = {{"name": "real"}}.'
            )
        named_values = {name: value for name, value in named_values.items() if not is_unset_option(name, value)}
        positional_values = dict(zip(constraints, values, strict=False))
        if len(values) > len(constraints) or not set(named_values) <= set(constraints) - set(positional_values):
            raise ModelError(
                f"{class_name} takes each of {', '.join(constraints)} once, and fixed=; "
                f"got {len(values)} positional argument(s) and the keywords {list(named_values)}."
            )
        for name, constraint in constraints.items():
            if self._is_reserved_name(name):
                raise ModelError(
                    t'{class_name} cannot name a parameter "{name:parameter}", which lt.Emission uses. Rename it.'
                )
            setattr(self, name, parse_state_parameter(name, (positional_values | named_values).get(name), constraint))
        self._validate_column_counts()
        self.fixed = self._parse_fixed(fixed)

    def log_density(self, y: Floats, *values: Any, **named_values: Any) -> Floats:
        """Compute log p(y | parameters) elementwise. The default uses `distribution`.

        Parameters
        ----------
        y : ndarray
            Observations, never NaN.
        *values, **named_values : ndarray
            Parameters, passed by name. They broadcast against `y`.

        Returns
        -------
        ndarray
            Log densities with the broadcast shape.
        """
        frozen = self._freeze_distribution("be fitted or scored without log_density", named_values)
        return frozen.logpmf(y) if hasattr(frozen, "logpmf") else frozen.logpdf(y)

    def distribution(self, *values: Any, **named_values: Any) -> FrozenDistribution | None:
        """Create the distribution that sampling, residuals and forecasts use.

        Parameters
        ----------
        *values, **named_values : ndarray
            Parameters, passed by name.

        Returns
        -------
        object or None
            A frozen SciPy distribution, or an object with its `rvs`, `cdf`, `ppf`, `mean` and `var`.
        """
        return None

    def supports(self, y: Floats) -> Bools:
        """Test which values the family can produce.

        Parameters
        ----------
        y : ndarray
            Observations.

        Returns
        -------
        ndarray of bool
            True by default.
        """
        return np.ones(y.shape, bool)

    @property
    def n_columns(self) -> int | None:
        """Number of columns, or None until a parameter value determines it."""
        return next((value.shape[1] for value in self._get_own_parameters().values() if value.ndim > 1), None)

    def is_discrete(self) -> bool:
        """Test whether densities are probability masses.

        Returns
        -------
        bool
            `discrete` if it is declared, otherwise whether `distribution` has a `pmf`.
        """
        if self.discrete is not None:
            return self.discrete
        return hasattr(self.distribution(**self.get_parameters()), "pmf")

    def has_independent_columns(self) -> bool:
        """Test whether the density is a product over the columns.

        Returns
        -------
        bool
            The answer for the current options and column count.
        """
        return self.is_columnwise or self.n_columns == 1

    def get_parameter_names(self) -> list[str]:
        """List the parameters that have values, without building the values.

        Returns
        -------
        list of str
            The keys of `get_parameters`.
        """
        return list(self.get_parameters())

    def validate_support(self, batch: PackedBatch) -> Bools:
        """Raise `DataError` at the first observed value outside the support.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray of bool, shape (D, N)
            The observed mask.
        """
        observed_mask = ~np.isnan(batch.values)
        with np.errstate(invalid="ignore"):
            is_invalid = observed_mask & ~self.supports(batch.values)
        batch.reject_cells(is_invalid, t"{type(self).__name__} needs {self._support_description}.")
        return observed_mask

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        constraints = {}
        for index, (name, declared) in enumerate(self.parameters.items()):
            if not isinstance(declared, Constraint) and declared not in _CONSTRAINTS_BY_NAME:
                raise ModelError(
                    t'The parameter "{name:parameter}" must be declared as one of '
                    t"{format_names(_CONSTRAINTS_BY_NAME)}; got {declared!r}."
                )
            constraint = declared if isinstance(declared, Constraint) else _CONSTRAINTS_BY_NAME[declared]
            if self.step_scaling and constraint is REAL:
                constraint = Constraint(self.step_scaling.units[index])
            constraints[name] = constraint
        return constraints

    @override
    def get_arguments(self) -> dict[str, object]:
        if type(self).__init__ is not Family.__init__:
            return super().get_arguments()
        return {name: getattr(self, name) for name in (*self.parameters, "fixed")}

    @override
    def reorder(self, order: Ints) -> Self:
        reordered, scaling = super().reorder(order), self.step_scaling
        if scaling is None:
            return reordered
        scaling = replace(scaling, units=scaling.units[:, order], min_units=scaling.min_units[:, order])
        return reordered.replace_unchecked(step_scaling=scaling)

    @staticmethod
    def _is_reserved_name(name: str) -> bool:
        return name in ("fixed", "type", "y")

    def _validate_options(self, options: Mapping[str, object]) -> None:
        """Reject unknown keywords. A constructor receives `RegressionOptions` only if they are all unset."""
        for name, value in options.items():
            if not is_unset_option(name, value):
                raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")

    def _set_parameters(self, **values: Floats | None) -> None:
        """Assign validated parameters in a constructor. Their attributes are typed as arrays but None until fitted."""
        for name, value in values.items():
            setattr(self, name, value)

    def _validate_column_counts(self) -> None:
        shapes = {name: value.shape for name, value in self._get_own_parameters().items() if value.ndim > 1}
        if len({shape[1] for shape in shapes.values()}) > 1:
            description = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
            raise ModelError(f"The parameters disagree on the number of columns: {description}.")

    def _get_cached[Result](
        self, batch: PackedBatch, method: Callable[[PackedBatch], Result], *options: object
    ) -> Result:
        """Return `method(batch)`, computed once per fit. It may depend on hashable `options`, not on parameters."""
        return batch.get_cached(_KeyedFunction(method, (type(self), method.__name__, *options)))

    def _freeze_distribution(
        self, operation: str, values: Mapping[str, Floats] | None = None, required_methods: tuple[str, ...] = ()
    ) -> FrozenDistribution:
        """Return `distribution` at `values`, which default to the parameters of all states with shape (K, D, 1)."""
        values = values or {name: value[:, :, None] for name, value in self.get_parameters().items()}
        frozen, class_name = self.distribution(**values), type(self).__name__
        if frozen is None:
            raise ModelError(
                f"{class_name} cannot {operation}. Define a method distribution(self, {', '.join(values)}) that "
                "returns a frozen SciPy distribution."
            )
        for method in required_methods:
            if not hasattr(frozen, method):
                raise ModelError(f"{class_name} cannot {operation}: the result of distribution() has no {method}().")
        return frozen
