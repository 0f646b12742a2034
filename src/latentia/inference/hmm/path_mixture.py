"""The forecast of a switching autoregression. Given the states it is Gaussian, so it is a mixture over state paths."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.numerics.quantiles import invert_cdf

_MAX_PATH_COUNT = 4096
_MAX_COVARIANCE_CELLS = 1 << 23  # Over all paths.
_SEARCH_CELLS = 1 << 13  # Paths × columns in one search for quantiles.


@dataclass(frozen=True)
class PathMixture:
    """Weighted state paths, each with a Gaussian distribution of its last `order` rows, latest row first.

    Attributes
    ----------
    weights, states : ndarray of shape (paths,)
        Probability and last state of each path.
    means, covariances : ndarray of shapes (paths, order · D) and (paths, order · D, order · D)
        Moments of the last rows.
    column_count : int
        D.
    """

    weights: Floats
    states: Ints
    means: Floats
    covariances: Floats
    column_count: int

    @classmethod
    def from_context(cls, probs: Floats, context: Floats) -> PathMixture:
        """Create one path per state from observed rows.

        Parameters
        ----------
        probs, context : ndarray of shapes (K,) and (order, D)
            State probabilities at the last row, and the rows in time order.

        Returns
        -------
        PathMixture
            Paths with zero covariance.
        """
        state_count, size = len(probs), context.size
        means = np.tile(context[::-1].ravel(), (state_count, 1))
        return cls(probs, np.arange(state_count), means, np.zeros((state_count, size, size)), context.shape[1])

    def transition_and_merge(self, matrix: Floats) -> PathMixture:
        """Apply a transition and merge the paths into each state, which keeps the first two moments exact.

        Parameters
        ----------
        matrix : ndarray of shape (K, K)
            Transition probabilities.

        Returns
        -------
        PathMixture
            One path per reachable state.
        """
        joint = self.weights[:, None] * matrix[self.states]
        states = np.flatnonzero(joint.any(axis=0))
        weights = joint.sum(axis=0)[states]
        fractions = joint.T[states] / weights[:, None]
        means = fractions @ self.means
        deviations = self.means - means[:, None]
        between = (deviations * fractions[:, :, None]).mT @ deviations
        covariances = np.tensordot(fractions, self.covariances, 1) + between
        return PathMixture(weights, states, means, covariances, self.column_count)

    def transition_and_branch(self, matrix: Floats, rng: np.random.Generator) -> PathMixture:
        """Apply a transition along every branch or, once there are too many, along a stratified sample of them.

        Parameters
        ----------
        matrix : ndarray of shape (K, K)
            Transition probabilities.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        PathMixture
            The extended paths.
        """
        joint = (self.weights * matrix.T[:, self.states]).ravel()
        max_count = max(min(_MAX_PATH_COUNT, _MAX_COVARIANCE_CELLS // self.covariances[0].size), len(matrix))
        branches = np.flatnonzero(joint)
        if len(branches) <= max_count:
            weights = joint[branches]
        else:
            cumulative = joint.cumsum()
            thresholds = (np.arange(1, max_count + 1) - rng.random(max_count)) / max_count * cumulative[-1]
            branches, counts = np.unique(cumulative.searchsorted(thresholds), return_counts=True)
            weights = counts / max_count
        states, parents = np.divmod(branches, len(self.weights))
        return PathMixture(weights, states, self.means[parents], self.covariances[parents], self.column_count)

    @np.errstate(over="ignore", invalid="ignore")
    def append_row(self, coefficients: Floats, offsets: Floats, noise_covariances: Floats) -> PathMixture:
        """Append y = A x + c + noise in each path's state, and drop the oldest row.

        Parameters
        ----------
        coefficients, offsets, noise_covariances : ndarray
            A, c and the noise covariance, by state.

        Returns
        -------
        PathMixture
            The paths one row later.
        """
        slopes, width = coefficients[self.states], self.column_count
        means, covariances = np.empty_like(self.means), np.empty_like(self.covariances)
        means[:, :width] = np.einsum("pdx,px->pd", slopes, self.means) + offsets[self.states]
        means[:, width:] = self.means[:, :-width]
        cross = slopes @ self.covariances
        covariances[:, :width, :width] = cross @ slopes.mT + noise_covariances[self.states]
        covariances[:, :width, width:], covariances[:, width:, :width] = cross[:, :, :-width], cross[:, :, :-width].mT
        covariances[:, width:, width:] = self.covariances[:, :-width, :-width]
        if not (np.isfinite(covariances).all() and np.isfinite(means).all()):
            raise ModelError(t"The autoregression is unstable: its forecast overflowed. Reduce {Option('steps')}.")
        return PathMixture(self.weights, self.states, means, covariances, width)

    def condition_on_row(self, row: Floats) -> PathMixture:
        """Condition on the observed cells of the latest row.

        Parameters
        ----------
        row : ndarray of shape (D,)
            Observations, with NaN where missing.

        Returns
        -------
        PathMixture
            The posterior.
        """
        observed = np.flatnonzero(~np.isnan(row))
        if not len(observed):
            return self
        cholesky = np.linalg.cholesky(self.covariances[:, observed[:, None], observed])
        whitened = np.linalg.solve(cholesky, (row[observed] - self.means[:, observed])[:, :, None])
        gain = np.linalg.solve(cholesky, self.covariances[:, observed])
        half_log_determinants = np.log(cholesky.diagonal(axis1=1, axis2=2)).sum(axis=1)
        log_weights = np.log(self.weights) - (whitened**2).sum(axis=(1, 2)) / 2 - half_log_determinants
        weights = np.exp(log_weights - log_weights.max())
        means, covariances = self.means + (gain * whitened).sum(axis=1), self.covariances - gain.mT @ gain
        means[:, observed], covariances[:, observed], covariances[:, :, observed] = row[observed], 0, 0
        return PathMixture(weights / weights.sum(), self.states, means, covariances, self.column_count)

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Compute the moments of the latest row.

        Returns
        -------
        mean, covariance : ndarray of shapes (D,) and (D, D)
            Moments of the mixture.
        """
        width = self.column_count
        mean = self.weights @ self.means[:, :width]
        deviations = self.means[:, :width] - mean
        within = np.tensordot(self.weights, self.covariances[:, :width, :width], 1)
        return mean, within + deviations.T * self.weights @ deviations

    def cdf(self, x: Floats) -> Floats:
        """Evaluate the marginal distribution functions of the latest row.

        Parameters
        ----------
        x : ndarray of shape (D,)
            One value per column.

        Returns
        -------
        ndarray of shape (D,)
            P(y ≤ x).
        """
        scores = (x - self.means[:, : self.column_count]) / self.compute_standard_deviations()
        return np.minimum(self.weights @ special.ndtr(scores), 1)

    def sample_contexts(self, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Sample the last state and the last rows.

        Parameters
        ----------
        count : int
            Number of samples.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        states, contexts : ndarray of shapes (count,) and (count, order, D)
            The samples, with rows in time order.
        """
        paths = rng.choice(len(self.weights), count, p=self.weights / self.weights.sum())
        contexts = self.means[paths]
        if self.covariances.any():
            # Decomposing the correlations keeps the precision of columns with different scales.
            scales = np.sqrt(np.maximum(self.covariances.diagonal(axis1=1, axis2=2), 0))[:, :, None]
            divisors = scales + (scales == 0)
            eigenvalues, eigenvectors = np.linalg.eigh(self.covariances / divisors / divisors.mT)
            square_roots = scales * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
            for j in range(contexts.shape[1]):
                contexts += square_roots[paths, :, j] * rng.standard_normal((count, 1))
        return self.states[paths], contexts.reshape(count, -1, self.column_count)[:, ::-1]

    def compute_standard_deviations(self) -> Floats:
        """Compute each path's standard deviations of the latest row.

        Returns
        -------
        ndarray of shape (paths, columns)
        """
        return np.sqrt(self.covariances.diagonal(axis1=1, axis2=2)[:, : self.column_count])


def iterate_quantiles(mixtures: Iterable[PathMixture], level: float) -> Iterator[Floats]:
    """Compute the marginal quantiles of each mixture's latest row. Small mixtures share one search.

    Parameters
    ----------
    mixtures : iterable of PathMixture
    level : float
        Strictly between 0 and 1.

    Yields
    ------
    ndarray of shape (columns,)
    """
    batch, cell_count = [], 0
    for mixture in mixtures:
        means = mixture.means[:, : mixture.column_count].copy()  # A view would keep every lag in memory.
        batch.append((mixture.weights, means, mixture.compute_standard_deviations()))
        if (cell_count := cell_count + means.size) >= _SEARCH_CELLS:
            yield from _search_quantiles(batch, level)
            batch, cell_count = [], 0
    if batch:
        yield from _search_quantiles(batch, level)


def _search_quantiles(batch: list[tuple[Floats, Floats, Floats]], level: float) -> Floats:
    """Return the quantiles of normal mixtures, each given by its weights, means and standard deviations."""
    sizes = np.array([len(weights) for weights, *_ in batch])
    starts, (weights, means, deviations) = sizes.cumsum() - sizes, map(np.concatenate, zip(*batch, strict=True))

    def compute_cdf(x: Floats) -> Floats:
        probs = weights[:, None] * special.ndtr((x.repeat(sizes, axis=0) - means) / deviations)
        return np.minimum(np.add.reduceat(probs, starts), 1)

    quantiles = means + special.ndtri(level) * deviations
    return invert_cdf(compute_cdf, level, *(bound.reduceat(quantiles, starts) for bound in (np.minimum, np.maximum)))
