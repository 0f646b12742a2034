"""Gaussian observations around a constant mean, or around a linear function of lags and inputs."""

from typing import Literal, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from latentia.backends.cpu.emissions.autoregression import simulate_autoregression
from latentia.core.arrays import Array, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.emissions.inputs import LevelsArgument, build_terms
from latentia.emissions.linear_compiled import CompiledGaussianEmission
from latentia.emissions.linear_parameters import create_sigma_property
from latentia.emissions.linear_summary import CovariancePrior
from latentia.emissions.options import InputNames
from latentia.parameters.group import Fixed
from latentia.parameters.tied import Tied
lazy from latentia.emissions.switching_mean import SwitchingMean

_COMPILED_ARGUMENTS = frozenset({"covariances", "inputs", "input_coefficients", "structure", "tied", "prior"})


class Autoregressive(CompiledGaussianEmission):
    """y_t ~ N(coefficients · (y_t−1, …, y_t−order) + input_coefficients · u_t + offsets, covariances) in each state.

    With ``form="mean"``, it is Hamilton's model: the deviations y_t − means − input_coefficients · u_t, each taken in
    its own row's state, follow the autoregression. A change of state then shifts the level at once.

    A row with a missing lag, such as each of the first `order` rows of a sequence, is not scored.

    Parameters
    ----------
    order : int, default 1
        Number of lags.
    form : {"intercept", "mean"}, default "intercept"
        What switches with the state. With "mean", states^(order + 1) must be at most 1,024.
    coefficients : array_like, shape (K, D, order·D), optional
        Coefficients of the lags, lag 1 first.
    offsets, means : array_like, shape (K, D), optional
        Intercepts for the intercept form, or means for the mean form.
    covariances, inputs, input_coefficients, levels, structure, tied, prior, fixed
        As for `Gaussian`.

    Examples
    --------
    >>> emission = lt.Autoregressive(coefficients=[0.9, -0.5], offsets=[0, 1], covariances=[1, 2])
    >>> emission.coefficients.shape
    (2, 1, 1)
    """

    saved_type = "Autoregressive"
    compiled_arguments = _COMPILED_ARGUMENTS | {"order", "coefficients", "offsets"}

    coefficients: Floats
    input_coefficients: Floats
    offsets: Floats
    means: Floats
    covariances = create_sigma_property()
    _optional: tuple[str, ...] = ("levels", "means")

    def __init__(
        self,
        order: int = 1,
        *,
        form: Literal["intercept", "mean"] = "intercept",
        coefficients: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        means: ArrayLike | None = None,
        covariances: ArrayLike | None = None,
        inputs: InputNames = None,
        input_coefficients: ArrayLike | None = None,
        levels: LevelsArgument = None,
        structure: str = "full",
        tied: Tied = False,
        prior: CovariancePrior = "auto",
        fixed: Fixed = None,
    ) -> None:
        if form not in ("intercept", "mean") or (form == "mean") != (self._offsets_name == "means"):
            raise ModelError(t'{"form":parameter} of lt.Autoregressive must be "intercept" or "mean"; got {form!r}.')
        if (offsets if form == "mean" else means) is not None:
            raise ModelError(t'{"form":parameter}="intercept" takes offsets, and "mean" takes means; got "{form}".')
        self.form = form
        if form == "mean":
            self.state_lag = self.input_lag = validate_integer("order", order, 0)
        else:
            self._set_parameters(means=None)
        self._set_linear_parameters(
            means if form == "mean" else offsets,
            covariances,
            structure,
            tied,
            prior,
            order=order,
            coefficients=coefficients,
            inputs=inputs,
            input_coefficients=input_coefficients,
            levels=levels,
        )
        self.fixed = self._parse_fixed(fixed)

    @classmethod
    @override
    def _create_variant(cls, values: tuple[object, ...], options: dict[str, object]) -> Emission | None:
        if cls is Autoregressive and options.get("form") == "mean":
            return object.__new__(SwitchingMean)
        return super()._create_variant(values, options)

    @override
    def get_arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().get_arguments().items() if name != "form"}

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        return self._compute_locations(batch), self.dense_covariances[..., None]

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        scales = -self._marginal_scales if upper else self._marginal_scales
        return special.ndtr((x - self._compute_locations(batch)) / scales)

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        return self._compute_locations(batch) + self._marginal_scales * special.ndtri(level)

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return self._sample_gaussian(batch, states, rng)

    @override
    def sample_sequences(self, states: Ints, dataset: SequenceDataset, rng: np.random.Generator) -> Array:
        column_count = self.offsets.shape[1]
        y = rng.standard_normal((len(states), column_count))
        inputs = np.empty((len(y), 0))
        if self.input_names:
            batch = PackedBatch(dataset)
            terms = np.array([build_terms(batch, self.input_names, self.levels, i) for i in range(self.input_lag + 1)])
            terms = np.where(np.isnan(terms), terms[0], terms)  # Before a sequence, the current inputs apply.
            inputs = np.ascontiguousarray(terms.reshape(-1, batch.size).T[: len(y)])
        origin = self._compute_fixed_point(inputs[0]) if self.order else np.zeros(column_count)
        start_mask = dataset.get_start_mask()
        simulate_autoregression(
            self.affine_coefficients, self._stored_factors.root, states, start_mask, inputs, origin, y
        )
        if not np.isfinite(y).all():
            row = np.argwhere(~np.isfinite(y))[0, 0]
            raise ModelError(t"The autoregression is unstable: it overflowed at row {row:row}.")
        return y

    def _compute_fixed_point(self, inputs: Floats) -> Floats:
        """Return the fixed point of the states' average dynamics, which supplies a sequence's initial lags."""
        state_count, column_count = self.offsets.shape
        affine, lag_term_count = self.affine_coefficients, self.order * column_count
        lag_matrices = affine[:, :, :lag_term_count].reshape(state_count, column_count, self.order, column_count)
        feedback = lag_matrices.sum(axis=2).mean(axis=0)
        constant = affine[:, :, lag_term_count:].mean(axis=0) @ np.append(inputs, 1)
        return np.linalg.lstsq(np.eye(column_count) - feedback, constant, rcond=None)[0]


class Gaussian(Autoregressive):
    """y ~ N(means + input_coefficients · inputs, covariances) in each state.

    Parameters
    ----------
    means : array_like, shape (K, D), optional
        Means. For one column, a list with one value per state. `lt.fit` learns omitted parameters.
    covariances : array_like, shape (K, D, D), optional
        Covariances. For one column, a list with one variance per state.
    inputs : str, list of str or mapping, optional
        Names of regressor columns, which make this a switching regression. A text column is categorical.
    input_coefficients : array_like, shape (K, D, terms), optional
        Coefficients of `inputs`. A categorical input has one for each level after its first.
    levels : mapping, optional
        The values of each categorical input, reference first. `lt.fit` finds those of text columns.
    structure : {"full", "diagonal", "spherical"}, default "full"
        Structure of the covariances.
    tied : bool, str or list of str, default False
        Names of the parameters that all states share. True means the covariances.
    prior : InverseWishart, "auto" or None, default "auto"
        Prior on the covariances. "auto" prevents collapse and has a negligible effect otherwise. None gives pure
        maximum likelihood.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.

    Examples
    --------
    >>> lt.Gaussian(means=[0, 5], covariances=[1, 4]).covariances.shape
    (2, 1, 1)
    """

    saved_type = "Gaussian"
    compiled_arguments = _COMPILED_ARGUMENTS | {"means"}

    _offsets_name, _optional = "means", ("levels",)

    def __init__(
        self,
        means: ArrayLike | None = None,
        covariances: ArrayLike | None = None,
        *,
        inputs: InputNames = None,
        input_coefficients: ArrayLike | None = None,
        levels: LevelsArgument = None,
        structure: str = "full",
        tied: Tied = False,
        prior: CovariancePrior = "auto",
        fixed: Fixed = None,
    ) -> None:
        self._set_linear_parameters(
            means,
            covariances,
            structure,
            tied,
            prior,
            inputs=inputs,
            input_coefficients=input_coefficients,
            levels=levels,
        )
        self.fixed = self._parse_fixed(fixed)

    @property
    @override
    def offsets(self) -> Floats:  # type: ignore[override]
        return self.means
