"""The ensemble Rauch-Tung-Striebel smoother.

Each row's state is `mean + z · factor`, where z has at most as many entries as there are members, and is standard
normal under the filter. The backward pass regresses z on the next row's z, so it forms nothing of size states².
Inflation counts as independent noise, which damps the regression as process noise does.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, override

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.threads import limit_blas_threads
from latentia.inference.ensemble.filter_pass import EnsemblePass, Moments
from latentia.inference.kalman.results import wrap_entries

MAX_STORED_ENTRIES = 500_000_000  # Rows × states × members. Two such arrays are kept.
_RANK_TOLERANCE = 1e-10  # Of a singular value of the standardized anomalies to the largest.


class _Anomalies(Moments):
    """Moments whose spreads are the anomalies themselves, of shape (rows, states, members)."""

    @override
    def store_row(self, row: int, mean: Floats, anomalies: Floats, noise: object = None) -> None:
        self.means[row], self.spreads[row] = mean, anomalies


class _BackwardStep(NamedTuple):
    """For one row, z = offset + (the next row's z) · gain + (standard normal) · noise."""

    row: int
    factor: Floats
    offset: Floats
    gain: Floats
    noise: Floats


class EnsembleSmoother:
    """The ensembles before and after each row's analysis, and the backward pass over them.

    Parameters
    ----------
    filter_pass : EnsemblePass
        The filter, which runs once.

    Attributes
    ----------
    log_likelihood : float
    """

    def __init__(self, filter_pass: EnsemblePass) -> None:
        if filter_pass.neighborhoods is not None:
            raise ModelError(
                t"lt.EnKF cannot smooth with {'localization':parameter}, because the distances between states do not "
                t"apply across rows. Use filter, or enough members to omit it."
            )
        shape = len(filter_pass.dataset), filter_pass.model.n_states, filter_pass.member_count
        if (entry_count := shape[0] * shape[1] * shape[2]) > MAX_STORED_ENTRIES:
            raise ModelError(
                t"Smoothing stores rows × states × {'members':parameter}, which is {entry_count:,}, past the limit of "
                t"{MAX_STORED_ENTRIES:,}. Use filter, or fewer rows."
            )
        self._pass = filter_pass
        self._filtered, self._predicted = (_Anomalies(np.empty(shape[:2]), np.empty(shape)) for _ in range(2))
        self.log_likelihood = float(filter_pass.run_filter(self._filtered, self._predicted)[0].sum())

    @limit_blas_threads()
    def store_moments(self, moments: Moments) -> None:
        """Compute each row's smoothed mean and spread.

        Parameters
        ----------
        moments : Moments
            Receives them, in the dataset's order.
        """
        for steps in self._iterate_sequences():
            mean, root = np.empty(0), np.empty((0, 0))
            for row, factor, offset, gain, noise in steps:
                mean, root = offset + mean @ gain, np.linalg.qr(np.vstack([root @ gain, noise]), mode="r")
                moments.store_row(row, self._filtered.means[row] + mean @ factor, (root @ factor).T)
        wrap_entries(moments.means, self._pass.model.state_angles)

    @limit_blas_threads()
    def draw_paths(self, path_count: int, rng: np.random.Generator) -> Floats:
        """Draw paths from the Gaussian that has the smoothed moments.

        Parameters
        ----------
        path_count : int
        rng : numpy.random.Generator

        Returns
        -------
        ndarray of shape (rows, paths, states)
            In the dataset's order.
        """
        paths = self._filtered.means[:, None].repeat(path_count, axis=1)
        for steps in self._iterate_sequences():
            draws = np.empty((path_count, 0))
            for row, factor, offset, gain, noise in steps:
                draws = offset + draws @ gain + rng.standard_normal((path_count, len(noise))) @ noise
                paths[row] += draws @ factor
        return wrap_entries(paths, self._pass.model.state_angles)

    def _iterate_sequences(self) -> Iterator[Iterator[_BackwardStep]]:
        return (self._iterate_steps(start, stop) for start, stop in pairwise(self._pass.dataset.sequence_offsets))

    def _iterate_steps(self, start: int, stop: int) -> Iterator[_BackwardStep]:
        """Yield the steps of one sequence, last row first."""
        filtered, predicted, next_factor = self._filtered, self._predicted, None
        is_observed = ~np.isnan(self._pass.dataset.get_window(start, stop).to_floats()).all(axis=1)
        for row in range(stop - 1, start - 1, -1):
            basis = _whiten_anomalies(filtered.spreads[row])[1]
            factor, identity = basis @ filtered.spreads[row].T, np.eye(len(basis))
            if next_factor is None:
                yield _BackwardStep(row, factor, np.zeros(len(basis)), identity[:0], identity)
            else:
                whitening, predicted_basis = _whiten_anomalies(predicted.spreads[row + 1])
                correlations = predicted_basis @ basis.T
                increment = wrap_entries(
                    filtered.means[row + 1] - predicted.means[row + 1], self._pass.model.state_angles
                )
                # The next row's analysis, before its inflation, explains this fraction of the variance of its z.
                fraction = self._pass.inflation**-2 if is_observed[row + 1 - start] else 1.0
                gain = next_factor @ whitening @ correlations
                variances, directions = np.linalg.eigh(identity - correlations.T @ correlations)
                noise = [np.sqrt(variances.clip(0))[:, None] * directions.T, np.sqrt(fraction * (1 - fraction)) * gain]
                yield _BackwardStep(
                    row, factor, increment @ whitening @ correlations, fraction * gain, np.vstack(noise)
                )
            next_factor = factor


def _whiten_anomalies(anomalies: Floats) -> tuple[Floats, Floats]:
    """Return W (states, rank) and a basis (rank, members) with orthonormal rows that equals Wᵀ · anomalies."""
    sds = np.linalg.norm(anomalies, axis=1, keepdims=True)
    sds[sds == 0] = np.inf
    left, singular_values, right = np.linalg.svd(anomalies / sds, full_matrices=False)
    mask = singular_values > _RANK_TOLERANCE * singular_values[0]
    return left[:, mask] / singular_values[mask] / sds, right[mask]
