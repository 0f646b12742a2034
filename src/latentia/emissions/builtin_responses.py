"""The `Response` of each built-in family."""

from collections.abc import Collection, Sequence
from typing import override

import numpy as np
lazy from scipy import special, stats

from latentia.core.arrays import Array, Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.emissions.base import Emission
from latentia.emissions.beta import Beta
from latentia.emissions.binomial import Binomial
from latentia.emissions.categorical import Categorical
from latentia.emissions.family import FrozenDistribution
from latentia.emissions.gamma import Gamma
from latentia.emissions.gaussian import Gaussian
from latentia.emissions.large_counts import LARGE_COUNT, compute_log_poisson
from latentia.emissions.links import IDENTITY, LOG, LOGIT
from latentia.emissions.log_normal import LogNormal
from latentia.emissions.multinomial import Multinomial
from latentia.emissions.negative_binomial import NegativeBinomial, compute_log_masses, differentiate_in_shape
from latentia.emissions.poisson import Poisson
from latentia.emissions.predictive import UNIT_ROUNDOFF, create_diagonal_covariances
from latentia.emissions.response import Predictors, Response, RowDerivatives
from latentia.emissions.student_t import StudentT
from latentia.emissions.von_mises import VonMises
from latentia.numerics.special import digamma_remainder, log_gamma_remainder, trigamma_remainder


class _PoissonResponse(Response):
    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        rates = LOG.to_parameter(predictors[0])
        if y.max() > LARGE_COUNT:
            return compute_log_poisson(y, rates)
        return y * predictors[0] - rates - batch.get_cached(_compute_log_factorials)

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        rates = LOG.to_parameter(predictors[0])
        return [y - rates], {(0, 0): rates}

    @override
    def _freeze_distribution(self, predictors: Predictors, batch: PackedBatch) -> FrozenDistribution:
        return stats.poisson(LOG.to_parameter(predictors[0]))


class _NegativeBinomialResponse(Response):
    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        means, shapes = map(LOG.to_parameter, predictors)
        return compute_log_masses(y, batch.get_cached(_compute_log_factorials), means, shapes)

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        means, r = map(LOG.to_parameter, predictors)
        gradient, curvature = differentiate_in_shape(y, means, r)
        fraction = r / (r + means)
        curvatures = {(0, 0): means * fraction * (r + y) / (r + means), (1, 1): -r * (r * curvature + gradient)}
        return [(y - means) * fraction, r * gradient], curvatures


class _GammaResponse(Response):
    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        log_y, shapes = np.log(y), LOG.to_parameter(predictors[1])
        log_ratios = log_y - predictors[0]
        return shapes * (log_ratios - np.expm1(log_ratios)) + (predictors[1] / 2 - log_gamma_remainder(shapes)) - log_y

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        log_ratios, shapes = np.log(y) - predictors[0], LOG.to_parameter(predictors[1])
        errors = np.expm1(log_ratios)
        gradients = [shapes * errors, shapes * (log_ratios - errors + digamma_remainder(shapes))]
        return gradients, {(0, 0): shapes * (1 + errors), (1, 1): shapes**2 * trigamma_remainder(shapes)}


class _BinomialResponse(Response):
    family: Binomial | Multinomial

    @override
    def read_observations(self, batch: PackedBatch) -> tuple[Floats, Bools]:
        missing_mask = super().read_observations(batch)[1]
        batch.reject_cells(batch.values > self.family.get_trials(batch), "that is more than its number of trials.")
        return np.where(missing_mask, 0, batch.values), missing_mask

    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        trials, logits = self.family.get_trials(batch), predictors[0]
        log_base = 0 if self.family.trials == 1 else -np.log1p(trials) - special.betaln(trials - y + 1, y + 1)
        return np.asarray(log_base - y * np.logaddexp(0, -logits) - (trials - y) * np.logaddexp(0, logits))

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        trials = self.family.get_trials(batch)
        probs, complements = LOGIT.to_parameter(predictors[0]), LOGIT.to_parameter(-predictors[0])
        return [y * complements - (trials - y) * probs], {(0, 0): trials * probs * complements}

    @override
    def _freeze_distribution(self, predictors: Predictors, batch: PackedBatch) -> FrozenDistribution:
        trials = np.nan_to_num(self.family.get_trials(batch)).astype(np.int64)
        return stats.binom(trials, self._to_parameters(predictors)["probs"])


class _SimplexResponse(_BinomialResponse):
    """Counts of each outcome. The curvature has the columns on two axes: (K, D, D, N or 1)."""

    is_simplex = True

    @override
    def read_observations(self, batch: PackedBatch) -> tuple[Floats, Bools]:
        missing_mask = np.isnan(batch.values)
        reason = "a Multinomial with inputs needs each row to be complete or entirely missing."
        batch.reject_cells(~missing_mask & missing_mask.any(axis=0), reason)
        uniform = self.create_family([np.full((1, len(missing_mask)), 1 / len(missing_mask))])
        uniform.compute_log_densities(batch, np.empty((1, batch.size)))  # Validates the counts and their sums.
        return np.where(missing_mask, 0, batch.values), missing_mask

    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        log_base = special.gammaln(y.sum(axis=0) + 1) / len(y) - special.gammaln(y + 1)
        return np.asarray(y * special.log_softmax(predictors[0], axis=1) + log_base)

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        probs, totals = self._to_parameters(predictors)["probs"], y.sum(axis=0)
        return [y - totals * probs], {(0, 0): totals * _compute_indicator_covariances(probs)}

    @override
    def compute_moments(self, predictors: Predictors, batch: PackedBatch) -> tuple[Floats, Floats]:
        probs, trials = self._to_parameters(predictors)["probs"], self.family.get_trials(batch)
        return trials * probs, trials * _compute_indicator_covariances(probs)

    @override
    def sample_batch(self, predictors: Predictors, batch: PackedBatch, rng: np.random.Generator) -> Floats:
        trials = np.nan_to_num(self.family.get_trials(batch)[0]).astype(np.int64)
        return rng.multinomial(trials, self._to_parameters(predictors)["probs"][0].T).T.astype(float)


class _CategoricalResponse(_SimplexResponse):
    @property
    def _symbol_values(self) -> Floats:
        assert isinstance(self.family, Categorical)
        return self.family.symbol_values

    @override
    def read_observations(self, batch: PackedBatch) -> tuple[Floats, Bools]:
        indicators = self.family.encode_observations(batch) == self._symbol_values[:, None]
        return indicators.astype(float), np.broadcast_to(~indicators.any(axis=0), indicators.shape)

    @override
    def compute_moments(self, predictors: Predictors, batch: PackedBatch) -> tuple[Floats, Floats]:
        probs, values = self._to_parameters(predictors)["probs"], self._symbol_values[:, None]
        means = (probs * values).sum(axis=1, keepdims=True)
        return means, (probs * (values - means) ** 2).sum(axis=1)[:, None, None]

    @override
    def compute_cdf(self, predictors: Predictors, batch: PackedBatch, x: Floats, upper: bool) -> Floats:
        included_mask = (self._symbol_values[:, None] > x) == upper
        tails = (self._to_parameters(predictors)["probs"] * included_mask).sum(axis=1, keepdims=True)
        return np.where(np.isnan(x), np.nan, np.where(included_mask.all(axis=0), 1, tails))

    @override
    def compute_quantile(self, predictors: Predictors, batch: PackedBatch, level: float | Floats) -> Floats:
        order = self._symbol_values.argsort()
        cumulative = self._to_parameters(predictors)["probs"][:, order[:-1]].cumsum(axis=1)
        return np.asarray(self._symbol_values[order][(cumulative < level).sum(axis=1, keepdims=True)])

    @override
    def sample_batch(self, predictors: Predictors, batch: PackedBatch, rng: np.random.Generator) -> Floats:
        return np.asarray(self.compute_quantile(predictors, batch, rng.random(batch.size))[0])


class _BetaMeanResponse(Response):
    """Beta regression: the parameters are the mean α / (α + β) and the precision α + β."""

    def __init__(self, family: Emission) -> None:
        self.family, self.links = family, {"means": LOGIT, "precisions": LOG}

    @override
    def read_values(self, family: Emission) -> dict[str, Floats | None]:
        alphas, betas = vars(family)["alphas"], vars(family)["betas"]
        if alphas is None and betas is None:
            return dict.fromkeys(self.links)
        if alphas is None or betas is None:
            raise ModelError(t"With {Option('inputs')} on its mean, Beta takes both alphas and betas, or neither.")
        return {"means": alphas / (alphas + betas), "precisions": alphas + betas}

    @override
    def create_family(self, values: Sequence[Floats]) -> Emission:
        return self.family.replace_unchecked(alphas=values[0] * values[1], betas=(1 - values[0]) * values[1])

    @override
    def _to_parameters(self, predictors: Predictors) -> dict[str, Floats]:
        precisions = LOG.to_parameter(predictors[1])
        alphas, betas = (LOGIT.to_parameter(sign * predictors[0]) * precisions for sign in (1, -1))
        return {"alphas": alphas, "betas": betas}


class _VonMisesResponse(Response):
    has_uniform_limit = True

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        kappa, errors = LOG.to_parameter(predictors[1]), y - predictors[0]
        resultants = special.i1e(kappa) / special.i0e(kappa)
        # The information about log κ tends to ½, where its formula suffers cancellation.
        information = np.where(kappa < 1e4, kappa * (kappa * (1 - resultants**2) - resultants), 0.5)
        gradients = [kappa * np.sin(errors), kappa * (np.cos(errors) - resultants)]
        return gradients, {(0, 0): kappa * np.cos(errors), (1, 1): information - gradients[1]}

    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        kappa = LOG.to_parameter(predictors[1])
        return np.asarray(-2 * kappa * np.sin((y - predictors[0]) / 2) ** 2 - np.log(2 * np.pi * special.i0e(kappa)))

    @override
    def compute_moments(self, predictors: Predictors, batch: PackedBatch) -> tuple[Floats, Floats]:
        means = self._to_parameters(predictors)["means"]
        return means, create_diagonal_covariances(np.zeros(means.shape))

    @override
    def compute_resultants(self, predictors: Predictors) -> Array:
        kappa = LOG.to_parameter(predictors[1])
        return special.i1e(kappa) / special.i0e(kappa) * np.exp(1j * predictors[0])

    @override
    def compute_cdf(self, predictors: Predictors, batch: PackedBatch, x: Floats, upper: bool) -> Floats:
        frozen = self._freeze_distribution(predictors, batch)
        below = frozen.cdf(np.clip(x, -np.pi, np.pi)) - frozen.cdf(np.array(-np.pi))
        return np.clip(1 - below if upper else below, UNIT_ROUNDOFF * (abs(x) < np.pi), 1)

    @override
    def compute_quantile(self, predictors: Predictors, batch: PackedBatch, level: float) -> Floats:
        x = np.zeros(np.broadcast_shapes(*map(np.shape, predictors)))
        for iteration in range(1, 48):
            x += np.where(self.compute_cdf(predictors, batch, x, False) < level, np.pi, -np.pi) / 2**iteration
        return x

    @override
    def _freeze_distribution(self, predictors: Predictors, batch: PackedBatch) -> FrozenDistribution:
        means, concentrations = self._to_parameters(predictors).values()
        return stats.vonmises(concentrations, means)


class _GaussianResponse(Response):
    """Independent columns, whose variances are the second parameter."""

    def __init__(self, family: Emission) -> None:
        location_name, *scale_names = family.get_constraints()
        self.family, self.links = family, {location_name: IDENTITY, **dict.fromkeys(scale_names, LOG)}

    @override
    def read_values(self, family: Emission) -> dict[str, Floats | None]:
        values = super().read_values(family)
        return {name: None if value is None else value.reshape(len(value), -1) for name, value in values.items()}

    @override
    def create_family(self, values: Sequence[Floats]) -> Emission:
        variances = values[1] if self.family.get_arguments()["structure"] != "full" else values[1][:, :, None]
        return super().create_family([values[0], variances, *(degrees[:, 0] for degrees in values[2:])])

    @override
    def get_units(self, predictors: Predictors) -> list[Floats | float]:
        return [LOG.to_parameter(predictors[1] / 2), *[1.0] * (len(predictors) - 1)]

    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        squares = (y - predictors[0]) ** 2 * LOG.to_parameter(-predictors[1])
        return np.asarray(-(squares + predictors[1] + np.log(2 * np.pi)) / 2)

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        errors, precisions = y - predictors[0], LOG.to_parameter(-predictors[1])
        gradients = [errors * precisions, (errors**2 * precisions - 1) / 2]
        return gradients, {(0, 0): precisions, (1, 1): np.array(0.5)}

    @override
    def _freeze_distribution(self, predictors: Predictors, batch: PackedBatch) -> FrozenDistribution:
        return stats.norm(predictors[0], LOG.to_parameter(predictors[1] / 2))


class _LogNormalResponse(_GaussianResponse):
    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        return np.asarray(super().compute_log_densities(np.log(y), predictors, batch) - np.log(y))

    @override
    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        return super().compute_derivatives(np.log(y), predictors, batch)

    @override
    def _freeze_distribution(self, predictors: Predictors, batch: PackedBatch) -> FrozenDistribution:
        return stats.lognorm(LOG.to_parameter(predictors[1] / 2), scale=LOG.to_parameter(predictors[0]))


class _StudentTResponse(_GaussianResponse):
    compute_derivatives = Response.compute_derivatives

    @override
    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        return self._freeze_distribution(predictors, batch).logpdf(y)

    @override
    def _freeze_distribution(self, predictors: Predictors, batch: PackedBatch) -> FrozenDistribution:
        return stats.t(LOG.to_parameter(predictors[2]), predictors[0], LOG.to_parameter(predictors[1] / 2))


_RESPONSE_TYPES: dict[type[Emission], type[Response]] = {
    Poisson: _PoissonResponse,
    NegativeBinomial: _NegativeBinomialResponse,
    Gamma: _GammaResponse,
    Binomial: _BinomialResponse,
    Multinomial: _SimplexResponse,
    Categorical: _CategoricalResponse,
    VonMises: _VonMisesResponse,
    Gaussian: _GaussianResponse,
    LogNormal: _LogNormalResponse,
    StudentT: _StudentTResponse,
}


def create_response(family: Emission, parameter_names: Collection[str]) -> Response:
    """Create the response of a family.

    Parameters
    ----------
    family : Emission
        The family.
    parameter_names : collection of str
        The parameters that the options name, which select between parameterizations.

    Returns
    -------
    Response
    """
    if isinstance(family, Beta) and not {"alphas", "betas"} & set(parameter_names):
        return _BetaMeanResponse(family)
    return next((_RESPONSE_TYPES[cls] for cls in type(family).__mro__ if cls in _RESPONSE_TYPES), Response)(family)


def _compute_log_factorials(batch: PackedBatch) -> Floats:
    return np.asarray(special.gammaln(batch.values + 1))


def _compute_indicator_covariances(probs: Floats) -> Floats:
    return create_diagonal_covariances(probs) - probs[:, :, None] * probs[:, None]
