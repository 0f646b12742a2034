"""A family's distribution when each row has its own parameters, given as linear predictors.

Predictors have shape (K, D, N or 1), and a list holds one for each parameter. The derivatives here are finite
differences; `builtin_responses` has closed forms.
"""

from collections.abc import Sequence

import numpy as np

from latentia.core.arrays import Array, Bools, Floats
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.emissions.base import Emission
from latentia.emissions.family import FrozenDistribution
from latentia.emissions.links import IDENTITY, Link, select_link
from latentia.emissions.numerical import fill_missing_values
from latentia.emissions.predictive import UNIT_ROUNDOFF, create_diagonal_covariances
from latentia.numerics.differences import compute_gradient, compute_hessian, compute_second_differences

type Predictors = Sequence[Floats]
# The log density's derivative in each predictor, and the nonzero entries of its negated Hessian's upper triangle.
type RowDerivatives = tuple[Sequence[Floats], dict[tuple[int, int], Floats]]

_GRADIENT_STEP, _CURVATURE_STEP = 1e-5, 0.03


class Response:
    """The base class, which needs only a family's `log_density` and `distribution`.

    Parameters
    ----------
    family : Emission
        The family, with its options and any summary of the training data. Its parameters are ignored.

    Attributes
    ----------
    links : dict of str to Link
        The link of each parameter. The first is the location.
    """

    has_uniform_limit = False  # Whether the density stays bounded as the second parameter tends to zero.
    is_simplex = False  # Whether the columns of a parameter are the probabilities of one distribution.

    def __init__(self, family: Emission) -> None:
        self.family = family
        self.links: dict[str, Link] = {name: select_link(each) for name, each in family.get_constraints().items()}

    def read_values(self, family: Emission) -> dict[str, Floats | None]:
        """Read a family's parameters.

        Parameters
        ----------
        family : Emission
            An instance whose parameters may be unset.

        Returns
        -------
        dict
            An array of shape (K, D), or None, for each key of `links`.
        """
        return {name: vars(family)[name] for name in self.links}

    def create_family(self, values: Sequence[Floats]) -> Emission:
        """Invert `read_values`.

        Parameters
        ----------
        values : sequence of ndarray
            The parameters, in the order of `links`.

        Returns
        -------
        Emission
        """
        return self.family.replace_unchecked(**dict(zip(self.links, values, strict=True)))

    def get_units(self, predictors: Predictors) -> list[Floats | float]:
        """Return the change in each predictor that changes a log density by about 1.

        Parameters
        ----------
        predictors : sequence of ndarray
            Values near the estimate.

        Returns
        -------
        list
            Each broadcasts to (K, D, N). It is 1 for a dimensionless predictor.
        """
        scaling = self.family.step_scaling
        return [
            scaling.units[i].min(axis=0)[:, None] if scaling and link is IDENTITY else 1.0
            for i, link in enumerate(self.links.values())
        ]

    def read_observations(self, batch: PackedBatch) -> tuple[Floats, Bools]:
        """Validate a batch.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        y, missing_mask : ndarray, shape (D, N)
            The values, in which a missing one is replaced by a valid one, and the mask of those.
        """
        return fill_missing_values(self.family, batch)

    def compute_log_densities(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> Floats:
        """Compute the log density of each value.

        Parameters
        ----------
        y, predictors, batch
            The values from `read_observations`, the predictors, and the rows.

        Returns
        -------
        ndarray, shape (K, D, N)
        """
        return np.asarray(self.family.log_density(y, **self._to_parameters(predictors)), float)

    def compute_derivatives(self, y: Floats, predictors: Predictors, batch: PackedBatch) -> RowDerivatives:
        """Differentiate `compute_log_densities`. The curvature may be the expected one.

        Parameters
        ----------
        y, predictors, batch
            As for `compute_log_densities`.

        Returns
        -------
        gradients : sequence of ndarray
        curvatures : dict of ndarray
        """
        units, axes = self.get_units(predictors), np.eye(len(predictors))
        center = self.compute_log_densities(y, predictors, batch)

        def evaluate_step(step: Floats) -> Floats:
            shifted = [value + size * unit for value, size, unit in zip(predictors, step, units, strict=True)]
            return self.compute_log_densities(y, shifted, batch)

        def compute_curvatures(directions: Floats) -> Floats:
            return compute_second_differences(evaluate_step, _CURVATURE_STEP * directions, center) / _CURVATURE_STEP**2

        gradients = compute_gradient(evaluate_step, _GRADIENT_STEP * axes) / _GRADIENT_STEP
        hessian = compute_hessian(compute_curvatures, axes)
        pairs = [(i, j) for j in range(len(units)) for i in range(j + 1)]
        curvatures = {(i, j): -hessian[i, j] / units[i] / units[j] for i, j in pairs}
        return [gradient / unit for gradient, unit in zip(gradients, units, strict=True)], curvatures

    def compute_moments(self, predictors: Predictors, batch: PackedBatch) -> tuple[Floats, Floats]:
        """Implement `Predictive.compute_moments`.

        Parameters
        ----------
        predictors, batch
            The predictors, and their rows.

        Returns
        -------
        means, covariances : ndarray
        """
        frozen = self._freeze_distribution(predictors, batch)
        return frozen.mean(), create_diagonal_covariances(frozen.var())

    def compute_resultants(self, predictors: Predictors) -> Array | None:
        """Compute E[exp(iy)], if the observations are angles.

        Parameters
        ----------
        predictors : sequence of ndarray
            The predictors.

        Returns
        -------
        ndarray of complex, shape (K, D, N or 1), or None
        """
        return None

    def compute_cdf(self, predictors: Predictors, batch: PackedBatch, x: Floats, upper: bool) -> Floats:
        """Implement `Predictive.compute_cdf`.

        Parameters
        ----------
        predictors, batch, x, upper
            The predictors, and the arguments of that method.

        Returns
        -------
        ndarray, shape (K, D, N)
        """
        frozen = self._freeze_distribution(predictors, batch)
        x = np.floor(x) if self.family.discrete or hasattr(frozen, "pmf") else x
        if not upper:
            return frozen.cdf(x)
        return frozen.sf(x) if hasattr(frozen, "sf") else np.maximum(1 - frozen.cdf(x), UNIT_ROUNDOFF)

    def compute_quantile(self, predictors: Predictors, batch: PackedBatch, level: float) -> Floats:
        """Implement `Predictive.compute_quantile`.

        Parameters
        ----------
        predictors, batch, level
            The predictors, and the arguments of that method.

        Returns
        -------
        ndarray, shape (K, D, N or 1)
        """
        return self._freeze_distribution(predictors, batch).ppf(level)

    def sample_batch(self, predictors: Predictors, batch: PackedBatch, rng: np.random.Generator) -> Floats:
        """Sample one encoded observation per row.

        Parameters
        ----------
        predictors : sequence of ndarray, shape (1, D, N)
            Those of each row's own state.
        batch, rng
            The rows, and the source of randomness.

        Returns
        -------
        ndarray, shape (D, N)
        """
        return np.asarray(
            self._freeze_distribution(predictors, batch).rvs(size=predictors[0].shape, random_state=rng), float
        )[0]

    def _to_parameters(self, predictors: Predictors) -> dict[str, Floats]:
        pairs = zip(self.links.items(), predictors, strict=True)
        return {name: link.to_parameter(predictor) for (name, link), predictor in pairs}

    def _freeze_distribution(self, predictors: Predictors, batch: PackedBatch) -> FrozenDistribution:
        frozen = self.family.distribution(**self._to_parameters(predictors))
        if frozen is None:
            raise ModelError(f"{type(self.family).__name__} needs a method distribution() to sample and predict.")
        return frozen
