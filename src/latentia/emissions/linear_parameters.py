"""Validation and storage of the parameters of y = A x + offsets + noise, and the arrays derived from them."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.cholesky import CholeskyFactors, factorize_covariances
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
from latentia.data.roles import InputLevels, format_names
from latentia.emissions.base import Emission
from latentia.emissions.inputs import LevelsArgument, list_terms, parse_levels
from latentia.emissions.linear_summary import CovariancePrior
from latentia.emissions.options import InputNames
from latentia.emissions.shapes import parse_coefficients, parse_covariances
from latentia.parameters.constraints import REAL, Constraint
from latentia.parameters.covariances import STRUCTURES, Covariance
from latentia.parameters.group import parse_input_names, parse_state_parameter
from latentia.parameters.priors import InverseWishart
from latentia.parameters.tied import Tied, index_free_entries, parse_tied_names, validate_tied_value
from latentia.parameters.variances import Variances, expand_variances, factorize_variances

MAX_REGRESSORS = 1000  # order × columns + inputs
_MAX_DENSE_COLUMNS = 256  # Wider diagonal covariances are saved and compared as variances.


class LinearParameters[Statistics](Emission[Statistics]):
    """The coefficients A, the offsets and the scale matrix Σ of each state. x holds the lags, then the inputs.

    Each family has its own attribute names for the offsets and for Σ. Diagonal structures store Σ as variances,
    so the public attribute is a property that returns `dense_covariances`.
    """

    _offsets_name, _sigma_name = "offsets", "covariances"
    _extra_names: tuple[str, ...] = ()  # Further parameters that can be tied.
    _optional: tuple[str, ...] = ("levels",)  # Arguments that are saved only if they are set.
    input_lag = 0  # Number of lags of the inputs in x.
    discrete = is_columnwise = False

    @classmethod
    @override
    def _create_variant(cls, values: tuple[object, ...], options: dict[str, object]) -> Emission | None:
        inputs = options.get("inputs")
        if not isinstance(inputs, Mapping) or inputs.keys() <= {cls._offsets_name} or "saved_type" not in vars(cls):
            return None
        if cls._offsets_name == "offsets":  # An autoregression's constructor rejects these inputs.
            return None
        tied = cls._sigma_name if options.get("tied") is True else options.get("tied")
        return cls._create_regression(values, options | {"tied": tied})

    def _set_linear_parameters(
        self,
        offsets: ArrayLike | None,
        sigma: ArrayLike | None,
        structure: str,
        tied: Tied,
        prior: CovariancePrior,
        *,
        order: int = 0,
        coefficients: ArrayLike | None = None,
        inputs: InputNames = None,
        input_coefficients: ArrayLike | None = None,
        levels: LevelsArgument = None,
    ) -> None:
        if structure not in STRUCTURES:
            raise ModelError(t'{"structure":parameter} must be "full", "diagonal" or "spherical"; got {structure!r}.')
        if not (prior is None or isinstance(prior, InverseWishart) or (isinstance(prior, str) and prior == "auto")):
            raise ModelError(
                t'{"prior":parameter} must be lt.InverseWishart(alpha, beta), "auto" or None; got {prior!r}.'
            )
        self.order = self.max_lag = validate_integer("order", order, 0, MAX_REGRESSORS)
        if isinstance(inputs, Mapping):
            if unknown_names := inputs.keys() - {self._offsets_name}:
                raise ModelError(
                    t"{'inputs':parameter} of {type(self).__name__} can apply only to {self._offsets_name}; "
                    t"got {format_names(sorted(unknown_names, key=str))}."
                )
            inputs = inputs.get(self._offsets_name)
        if isinstance(input_coefficients, Mapping) and input_coefficients.keys() == {self._offsets_name}:
            input_coefficients = input_coefficients[self._offsets_name]
        self.input_names = input_names = parse_input_names(inputs)
        self.inputs, self.structure, self.prior = input_names or None, structure, prior
        self.levels = parse_levels(levels, input_names)
        self._slope_names = ("coefficients",) * bool(order) + ("input_coefficients",) * bool(input_names)
        names = self._offsets_name, *self._slope_names, self._sigma_name, *self._extra_names
        self._tied_names = parse_tied_names(tied, names, type(self).__name__, self._sigma_name)
        self._is_sigma_tied = is_sigma_tied = self._sigma_name in self._tied_names
        self.tied = self._tied_names if set(self._tied_names) - {self._sigma_name} else is_sigma_tied
        self._is_diagonal = structure != "full"
        self._sigma_constraint = (
            Variances(is_spherical=structure == "spherical", tied=is_sigma_tied)
            if self._is_diagonal
            else Covariance(tied=is_sigma_tied)
        )
        values = {
            self._offsets_name: parse_state_parameter(self._offsets_name, offsets, REAL),
            "coefficients": parse_coefficients(
                "coefficients", coefficients, order=self.order, is_tied="coefficients" in self._tied_names
            ),
            "input_coefficients": parse_coefficients(
                "input_coefficients",
                input_coefficients,
                input_count=len(self.list_input_terms()),
                is_tied="input_coefficients" in self._tied_names,
            ),
        }
        others = {name: value for name, value in values.items() if value is not None}
        values[self._sigma_name] = parse_covariances(self._sigma_name, sigma, structure, self._sigma_constraint, others)
        self._set_parameters(**values)
        self._validate_column_counts()
        for name in self._tied_names:
            validate_tied_value(name, vars(self)[name])

    @override
    def list_input_terms(self, name: str = "input_coefficients") -> list[str]:
        return list_terms(self.input_names, self.levels)

    @override
    def get_input_levels(self) -> InputLevels:
        is_unset = bool(self.input_names) and vars(self)["input_coefficients"] is None
        return frozendict(dict.fromkeys(self.input_names, ()) | dict(self.levels)) if is_unset else self.levels

    @cached_property
    def _tied_affine_mask(self) -> Bools:
        """Which columns of `affine_coefficients` are tied, shape (p + 1,)."""
        widths = {name: vars(self)[name].shape[2] for name in self._slope_names} | {self._offsets_name: 1}
        return np.array([name in self._tied_names for name, width in widths.items() for _ in range(width)])

    @cached_property
    def _affine_indices(self) -> Ints:
        """The index of each entry of `affine_coefficients` among the distinct free ones, or -1."""
        fixed_mask = self._fixed_affine_mask
        fixed_mask = np.zeros(self.affine_coefficients.shape, bool) if fixed_mask is None else fixed_mask
        return index_free_entries(fixed_mask, self._tied_affine_mask)

    @property
    def _has_tied_affine(self) -> bool:
        return not isinstance(self.tied, bool) and bool(self._tied_affine_mask.any())

    @cached_property
    def affine_coefficients(self) -> Floats:
        """A with the offsets as its last column, shape (K, D, p + 1)."""
        slopes = [getattr(self, name) for name in self._slope_names]
        return np.concatenate([*slopes, getattr(self, self._offsets_name)[:, :, None]], axis=2)

    @cached_property
    def dense_covariances(self) -> Floats:
        """Σ with shape (K, D, D), for every structure."""
        if self._sigma is None or not self._is_diagonal:
            return self._sigma
        matrices = expand_variances(self._sigma)
        matrices.setflags(write=False)
        return matrices

    @cached_property
    def dense_factors(self) -> CholeskyFactors:
        """Cholesky factors of `dense_covariances`."""
        return factorize_covariances(self.dense_covariances) if self._is_diagonal else self._stored_factors

    @property
    def _sigma(self) -> Floats:
        """Σ as stored: matrices (K, D, D), or variances (K, D) for the diagonal structures."""
        return vars(self)[self._sigma_name]

    @cached_property
    def _stored_factors(self) -> CholeskyFactors:
        """Factors of the stored Σ, with shape (K, D, 1) for the diagonal structures."""
        return factorize_variances(self._sigma) if self._is_diagonal else factorize_covariances(self._sigma)

    @cached_property
    def _marginal_scales(self) -> Floats:
        """Square roots of the diagonal of Σ, shape (K, D, 1)."""
        return np.sqrt(self._get_diagonal(self._sigma))[:, :, None]

    @property
    def _fixed_sigma_mask(self) -> Bools | None:
        mask = self.fixed.get(self._sigma_name) if self.fixed else None
        return mask.diagonal(axis1=1, axis2=2) if mask is not None and self._is_diagonal else mask

    @property
    def _fixed_affine_mask(self) -> Bools | None:
        if not self.fixed or not self.fixed.keys() & {self._offsets_name, *self._slope_names}:
            return None
        slope_masks = [self.get_fixed_mask(name) for name in self._slope_names]
        return np.concatenate([*slope_masks, self.get_fixed_mask(self._offsets_name)[:, :, None]], axis=2)

    def _get_diagonal(self, matrices: Floats) -> Floats:
        """Return the diagonals, shape (K, D), of the stored Σ or of one of its factors."""
        return matrices.reshape(matrices.shape[:2]) if self._is_diagonal else matrices.diagonal(axis1=1, axis2=2)

    def _replace_arrays(self, affine: Floats, sigma: Floats, factors: CholeskyFactors | None = None) -> Self:
        lag_term_count = self.order * affine.shape[1]
        slopes = {"coefficients": affine[:, :, :lag_term_count], "input_coefficients": affine[:, :, lag_term_count:-1]}
        values = {name: slopes[name] for name in self._slope_names}
        new = self.replace_unchecked(**values, **{self._offsets_name: affine[:, :, -1], self._sigma_name: sigma})
        # Seed the cached properties, which the next E-step would otherwise recompute.
        vars(new)["affine_coefficients"] = affine
        if factors:
            vars(new)["_stored_factors"] = factors
        return new

    def _repeat_for_states(self, name: str, state_count: int) -> Self:
        """Repeat a parameter that has one value, and its fixed mask, for each state."""
        fixed = self.fixed and {
            key: mask.repeat(state_count, axis=0) if key == name else mask for key, mask in self.fixed.items()
        }
        return self.replace_unchecked(**{name: vars(self)[name].repeat(state_count, axis=0)}, fixed=fixed)

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        slopes = dict.fromkeys(self._slope_names, REAL)
        return {self._offsets_name: REAL, **slopes, self._sigma_name: self._sigma_constraint}

    # These overrides read `vars(self)`, so that they never expand stored variances to matrices.

    @override
    def _get_own_parameters(self) -> dict[str, Floats]:
        return {name: value for name in self.get_constraints() if (value := vars(self)[name]) is not None}

    @override
    def get_parameters(self) -> dict[str, Floats]:
        return {name: getattr(self, name) for name in self._get_own_parameters()}

    @override
    def get_parameter_names(self) -> list[str]:
        return list(self._get_own_parameters())

    @override
    def list_unset_parameters(self) -> list[str]:
        return [name for name in self.get_constraints() if vars(self)[name] is None]

    @override
    def fix_parameters(self, names: Iterable[str]) -> Self:
        masks = dict(self.fixed or {})
        for name in names:
            shape = vars(self)[name].shape
            masks[name] = np.broadcast_to(True, (*shape[:2], shape[1]) if name == self._sigma_name else shape)
        return self.replace_unchecked(fixed=masks)

    @override
    def escape_boundary(self, before: Self) -> Self:
        return self

    @override
    def get_arguments(self) -> dict[str, object]:
        if not self._is_diagonal or self._sigma is None or self._sigma.shape[1] <= _MAX_DENSE_COLUMNS:
            # Omitting these when unset preserves the digests of checkpoints that were written without them.
            arguments = super().get_arguments() | {"levels": dict(self.levels) or None}
            return {name: value for name, value in arguments.items() if value is not None or name not in self._optional}
        # The constructor accepts the variances alone, so comparing and saving never build the matrices.
        without_sigma, sigma = self.replace_unchecked(**{self._sigma_name: None}), self._sigma
        if self.structure == "spherical":
            sigma = self.dense_covariances if without_sigma.n_columns is None else sigma[:, 0]
        return without_sigma.get_arguments() | {self._sigma_name: sigma}

    @override
    def has_independent_columns(self) -> bool:
        return self._is_diagonal or self.n_columns == 1

    @override
    def count_second_moments(self, column_count: int, lag_count: int) -> int:
        if self._is_diagonal and not lag_count:
            return column_count
        return (column_count * (lag_count + 1)) ** 2

    @override
    def with_state_count(self, state_count: int) -> Self:
        for name in self._tied_names:
            if (value := vars(self)[name]) is not None and len(value) == 1 < state_count:
                return self._repeat_for_states(name, state_count).with_state_count(state_count)
        return super().with_state_count(state_count)


def create_sigma_property() -> property:
    """Create a family's public attribute for Σ.

    Returns
    -------
    property
        Reads `dense_covariances`.
    """
    return property(lambda emission: emission.dense_covariances, doc="Scale matrices, shape (K, D, D).")
