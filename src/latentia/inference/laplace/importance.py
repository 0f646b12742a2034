"""The posterior of the states given all rows, by importance sampling from a linear Gaussian approximation."""

from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.inference.continuous_results import Smoothed
from latentia.inference.kalman.method import KALMAN
from latentia.inference.laplace.families import HERMITE_NODES, HERMITE_WEIGHTS
from latentia.inference.laplace.sites import Mode, SignalProblem, Sites, create_sites

PAIR_COUNT = 1000  # Antithetic pairs of paths.
_PILOT_PAIR_COUNT = 32
_MAX_BATCH_CELLS = 1 << 22
_MAX_LOG_WEIGHT_VARIANCE = 2.5  # Beyond it, a few paths would carry all of the weight.
_MAX_REFINEMENTS, _REFINEMENT_TOLERANCE = 40, 1e-6
_CANDIDATE_COUNT = 16  # Proposals from which each posterior path is selected.


class Proposal(NamedTuple):
    """A linear Gaussian approximation: its sites, and its smoothed states."""

    sites: Sites
    smoothed: Smoothed


def fit_proposal(problem: SignalProblem, mode: Mode) -> Proposal:
    """Find the Gaussian that is nearest to the posterior in Kullback-Leibler divergence, starting from the mode.

    Its sites have the log densities' derivatives averaged over the signal, which corrects the mode for skewness.

    Parameters
    ----------
    problem : SignalProblem
    mode : Mode

    Returns
    -------
    Proposal
        The Laplace approximation itself, if the data leaves a diffuse state undetermined.
    """
    sites, previous = problem.expand_at(mode.signal), mode.signal + 1
    smoothed = KALMAN.smooth(*problem.linearize_model(sites))
    for _ in range(_MAX_REFINEMENTS if np.isfinite(smoothed.covariances).all() else 0):
        means = np.where(problem.observed_mask, np.vecdot(smoothed.means, problem.loadings), 0)
        if abs(means - previous).max() < _REFINEMENT_TOLERANCE:
            break
        variances = np.vecdot(np.matvec(smoothed.covariances, problem.loadings), problem.loadings)
        nodes = means + np.sqrt(np.maximum(variances, 0) * problem.observed_mask) * HERMITE_NODES
        derivatives = problem.family.compute_derivatives(problem.y, nodes)
        target = create_sites(means, *((HERMITE_WEIGHTS * values).sum(axis=0) for values in derivatives))
        # A full step can oscillate where the counts are small.
        precisions = (sites.precisions + 2 * target.precisions) / 3
        sites = Sites(sites.means + (target.means - sites.means) * 2 * target.precisions / (3 * precisions), precisions)
        smoothed, previous = KALMAN.smooth(*problem.linearize_model(sites)), means
    return Proposal(sites, smoothed)


class _Sampler:
    """Draws deviations from a proposal's means, and weighs each sequence of a path separately."""

    def __init__(self, problem: SignalProblem, proposal: Proposal, rng: np.random.Generator) -> None:
        self._problem, self._proposal, self._rng = problem, proposal, rng
        self._linearized = problem.linearize_model(proposal.sites)
        self._signal = np.vecdot(proposal.smoothed.means, problem.loadings)
        self._reference = problem.compute_log_weights(proposal.sites, self._signal)
        self.offsets = problem.dataset.sequence_offsets
        self.sequences = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def draw_pairs(self, count: int) -> tuple[Floats, Floats]:
        """Draw antithetic pairs of paths.

        Parameters
        ----------
        count : int

        Returns
        -------
        deviations : ndarray of shape (count, rows, n)
        log_weights : ndarray of shape (2, count, sequences)
            Of the proposal's means plus the deviations, and minus them.
        """
        deviations = KALMAN.sample_states(*self._linearized, count, self._rng)
        deviations -= self._proposal.smoothed.means
        changes = np.vecdot(deviations, self._problem.loadings)
        with np.errstate(over="ignore"):
            terms = self._problem.compute_log_weights(
                self._proposal.sites, self._signal + np.array([changes, -changes])
            )
        return deviations, np.add.reduceat(terms - self._reference, self.offsets[:-1], axis=-1)


def estimate_moments(problem: SignalProblem, proposal: Proposal) -> tuple[Floats, Floats, Floats]:
    """Estimate the posterior moments of the states, with the proposal's exact moments as control variates.

    Parameters
    ----------
    problem : SignalProblem
    proposal : Proposal

    Returns
    -------
    means, covariances : ndarray of shape (rows, n) and (rows, n, n)
    ess : ndarray of shape (sequences,)
        Effective number of paths. It is 0 where the weights are too uneven, and the proposal's moments are returned.
    """
    means, covariances = proposal.smoothed.means, proposal.smoothed.covariances
    sampler = _Sampler(problem, proposal, np.random.default_rng(0))
    unused = np.zeros(len(sampler.offsets) - 1)
    if not np.isfinite(covariances).all():
        return means, covariances, unused
    batch_size = max(_MAX_BATCH_CELLS // means.size, 1)

    def list_batch_sizes(total: int) -> list[int]:
        return [min(batch_size, total - start) for start in range(0, total, batch_size)]

    pilot = np.concatenate([sampler.draw_pairs(size)[1] for size in list_batch_sizes(_PILOT_PAIR_COUNT)], axis=1)
    if not (is_usable := pilot.var(axis=(0, 1)) < _MAX_LOG_WEIGHT_VARIANCE).any():
        return means, covariances, unused
    centers, totals, squares = pilot.mean(axis=(0, 1)), unused.copy(), unused.copy()
    shifts, (weighted_scatter, scatter) = np.zeros(means.shape), np.zeros((2, *covariances.shape))
    for size in list_batch_sizes(PAIR_COUNT):
        deviations, log_weights = sampler.draw_pairs(size)
        weights = np.exp(np.where(is_usable, log_weights - centers, 0))
        totals, squares = totals + weights.sum(axis=(0, 1)), squares + (weights**2).sum(axis=(0, 1))
        forward, backward = weights[:, :, sampler.sequences].mT
        by_row = np.ascontiguousarray(deviations.swapaxes(0, 1))
        shifts += np.vecmat(forward - backward, by_row)
        weighted_scatter += (by_row * (forward + backward)[:, :, None]).mT @ by_row
        scatter += by_row.mT @ by_row
    shifts /= (row_totals := totals[sampler.sequences, None])
    changes = weighted_scatter / row_totals[:, :, None] - scatter / PAIR_COUNT - shifts[:, :, None] * shifts[:, None]
    return means + shifts, covariances + (changes + changes.mT) / 2, np.where(is_usable, totals**2 / squares, 0)


def draw_posterior_paths(problem: SignalProblem, proposal: Proposal, count: int, rng: np.random.Generator) -> Floats:
    """Draw independent paths, each selected from its own proposals with probability proportional to their weights.

    Parameters
    ----------
    problem : SignalProblem
    proposal : Proposal
    count : int
    rng : numpy.random.Generator

    Returns
    -------
    ndarray of shape (count, rows, n)
    """
    sampler, means = _Sampler(problem, proposal, rng), proposal.smoothed.means
    selected, best_keys = np.zeros((count, *means.shape)), np.full((count, len(sampler.offsets) - 1), -np.inf)
    for _ in range(_CANDIDATE_COUNT // 2):
        deviations, log_weights = sampler.draw_pairs(count)
        for sign, keys in zip((1, -1), log_weights + rng.gumbel(size=log_weights.shape), strict=True):
            is_better, best_keys = (keys > best_keys)[:, sampler.sequences], np.maximum(keys, best_keys)
            selected[is_better] = sign * deviations[is_better]
    return selected + means
