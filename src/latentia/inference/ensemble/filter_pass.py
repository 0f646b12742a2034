"""The row loop of the ensemble filter, and simulation with the same functions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.threads import limit_blas_threads
from latentia.data.dataset import SequenceDataset
from latentia.inference.ensemble.analysis import analyze_globally, analyze_neighborhoods
from latentia.inference.ensemble.localization import Neighborhoods
from latentia.inference.ensemble.system import EnsembleModel, EnsembleSystem, Noise
from latentia.inference.kalman.results import wrap_entries
from latentia.inference.row_window import RowWindow
from latentia.numerics.angles import wrap_angles

_MAX_WINDOW_CELLS = 1 << 21  # Entries of the time-varying matrices in one window.
_MIN_WINDOW_ROWS = 16


class Moments(NamedTuple):
    """Each row's ensemble mean and spread, in the dataset's row order.

    Attributes
    ----------
    means : ndarray of shape (rows, m)
    spreads : ndarray of shape (rows, m) or (rows, m, m)
        Variances or covariances.
    """

    means: Floats
    spreads: Floats

    def store_row(self, row: int, mean: Floats, anomalies: Floats, noise: Noise | None = None) -> None:
        """Write one row.

        Parameters
        ----------
        row : int
        mean : ndarray of shape (m,)
        anomalies : ndarray of shape (m, members)
            Divided by √(members - 1).
        noise : Noise, optional
            Added to the spread.
        """
        self.means[row] = mean
        if self.spreads.ndim == 2:
            self.spreads[row] = np.vecdot(anomalies, anomalies) + (0 if noise is None else noise.sds**2)
            return
        self.spreads[row] = anomalies @ anomalies.T
        if noise is not None:
            self.spreads[row] += np.diag(noise.sds**2) if noise.root is None else noise.root.T @ noise.root


@dataclass(frozen=True)
class EnsemblePass:
    """One run of the ensemble filter. Every run of the same pass gives the same result.

    Attributes
    ----------
    model : EnsembleModel
    dataset : SequenceDataset
    member_count : int
    inflation : float
    neighborhoods : Neighborhoods or None
    keys : sequence of tuple of int
        The seed of each sequence's random numbers.
    ensembles : sequence of ndarray, optional
    origins : ndarray, optional
        If the sequences continue earlier ones, the ensembles that those ended in, and the next time indices.
    """

    model: EnsembleModel
    dataset: SequenceDataset
    member_count: int
    inflation: float
    neighborhoods: Neighborhoods | None
    keys: Sequence[tuple[int, int]]
    ensembles: Sequence[Floats] | None = None
    origins: Ints | None = None

    @limit_blas_threads()  # Waking more threads costs more than a decomposition of members² entries.
    @np.errstate(over="ignore", invalid="ignore")  # Each row's ensemble is checked instead.
    def run_filter(
        self, filtered: Moments | None = None, predicted: Moments | None = None, observed: Moments | None = None
    ) -> tuple[Floats, list[Floats]]:
        """Filter all sequences.

        Parameters
        ----------
        filtered, predicted, observed : Moments, optional
            Receive the moments of the state after and before each analysis, and of the predicted observation.

        Returns
        -------
        log_densities : ndarray of shape (rows,)
        ensembles : list of ndarray of shape (states, members)
            Each sequence's last.
        """
        model, system = self.model, EnsembleSystem(self.model, self.dataset)
        log_densities, ensembles, scale = np.zeros(len(self.dataset)), [], math.sqrt(self.member_count - 1)
        for s, key in enumerate(self.keys):
            ensemble = np.empty(0) if self.ensembles is None else self.ensembles[s]
            for window in _iterate_windows(system, self.dataset, s, self.origins):
                for row, y in enumerate(window.rows.to_floats()):
                    index, t = window.start + row, int(window.t[row])
                    if t:
                        ensemble = system.apply_function("dynamics", ensemble, window, row)
                        mean, anomalies = _center_ensemble(ensemble, model.state_angles)
                        noise = system.get_noise("dynamics_cov", window, row)
                    else:
                        mean, noise = system.get_initial_distribution()
                        anomalies = np.zeros((len(mean), self.member_count))
                    if noise.sds.any():  # A generator per row makes a stream independent of its chunks.
                        draws = noise.draw_samples(self.member_count, np.random.default_rng([*key, t]))
                        anomalies += _center_ensemble(draws, None)[1]
                    if predicted:
                        predicted.store_row(index, mean, anomalies)
                    if (is_observed := not np.isnan(y).all()) or observed:
                        images = system.apply_function("observation", mean[:, None] + scale * anomalies, window, row)
                        image_mean, images = _center_ensemble(images, model.observation_angles)
                        noise = system.get_noise("observation_cov", window, row)
                    if observed:
                        observed.store_row(index, image_mean, images, noise)
                    if is_observed:
                        errors = wrap_entries(y - image_mean, model.observation_angles)
                        increments, anomalies, log_densities[index] = self._analyze_row(
                            anomalies, images, errors, noise
                        )
                        mean, anomalies = mean + increments, self.inflation * anomalies
                    ensemble = mean[:, None] + scale * anomalies
                    if not np.isfinite(ensemble).all():
                        raise ModelError(
                            t"The ensemble overflows at row {window.get_row_number(row):row}. Check whether the "
                            t"dynamics are unstable, and use less {'inflation':parameter}."
                        )
                    if filtered:
                        filtered.store_row(index, mean, anomalies)
            ensembles.append(ensemble)
        for moments, angles in zip(
            (filtered, predicted, observed),
            (model.state_angles, model.state_angles, model.observation_angles),
            strict=True,
        ):
            if moments:
                wrap_entries(moments.means, angles)
        return log_densities, ensembles

    def _analyze_row(
        self, anomalies: Floats, images: Floats, errors: Floats, noise: Noise
    ) -> tuple[Floats, Floats, float]:
        """Return the change of the mean, the new anomalies and the row's log density."""
        mask = ~np.isnan(errors)
        if noise.root is None:
            sds = np.where(mask, noise.sds, np.inf)
            scales = sds[mask]
        elif self.neighborhoods is None:
            root = np.linalg.qr(noise.root[:, mask], mode="r")
            scales = abs(root.diagonal()) * (abs(root.diagonal()) > 1e-14 * noise.sds[mask])
        else:
            raise ModelError(
                t"Localization weights each cell separately, so {'observation_cov':parameter} must be diagonal."
            )
        if not scales.all():
            raise ModelError(
                t"lt.EnKF divides by the observation noise, so {'observation_cov':parameter} must not be singular."
            )
        if noise.root is None:
            images, errors = images / sds[:, None], np.where(mask, errors, 0) / sds
        else:
            images, errors = np.linalg.solve(root.T, images[mask]), np.linalg.solve(root.T, errors[mask])
        if not np.isfinite(precisions := 1 + np.vecdot(images, images)).all():
            return np.full(len(anomalies), np.nan), anomalies, math.nan
        if self.neighborhoods is None:
            increments, anomalies, deviance = analyze_globally(anomalies, images, errors)
        else:
            # Localization distrusts the ensemble's correlations between cells, so the density omits them.
            deviance = (errors**2 / precisions + np.log(precisions)).sum()
            increments = analyze_neighborhoods(anomalies, images, errors, self.neighborhoods)
        return (
            increments,
            anomalies,
            -float(deviance + len(scales) * math.log(2 * math.pi)) / 2 - float(np.log(scales).sum()),
        )


def simulate_ensemble(
    system: EnsembleSystem, dataset: SequenceDataset, origins: Ints | None, starts: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Simulate states and observations, as `GaussianSystem.simulate_paths` does but without tracing large functions.

    Parameters
    ----------
    system : EnsembleSystem
    dataset, origins
        See `RowWindow`.
    starts : ndarray of shape (sequences, states, paths)
    rng : Generator

    Returns
    -------
    states, observations : ndarray of shape (paths, rows, ...)
    """
    model, count = system.model, starts.shape[2]
    states, observations = (np.empty((count, len(dataset), size)) for size in (system.state_count, system.column_count))
    for s, paths in enumerate(starts):
        for window in _iterate_windows(system, dataset, s, origins):
            for row, t in enumerate(window.t):
                if t:
                    noise = system.get_noise("dynamics_cov", window, row).draw_samples(count, rng)
                    paths = system.apply_function("dynamics", paths, window, row) + noise
                noise = system.get_noise("observation_cov", window, row).draw_samples(count, rng)
                states[:, window.start + row] = paths.T
                observations[:, window.start + row] = (
                    system.apply_function("observation", paths, window, row) + noise
                ).T
    return wrap_entries(states, model.state_angles), wrap_entries(observations, model.observation_angles)


def _iterate_windows(
    system: EnsembleSystem, dataset: SequenceDataset, sequence: int, origins: Ints | None
) -> Iterator[RowWindow]:
    start, stop = dataset.sequence_offsets[sequence : sequence + 2].tolist()
    size = max(_MAX_WINDOW_CELLS // (system.state_count + system.column_count) ** 2, _MIN_WINDOW_ROWS)
    return (RowWindow(dataset, row, min(row + size, stop), origins) for row in range(start, stop, size))


def _center_ensemble(ensemble: Floats, angles: Sequence[int] | None) -> tuple[Floats, Floats]:
    """Return the mean, and the anomalies divided by √(members - 1). Angles are averaged around their circular mean."""
    for k in angles or ():
        center = np.angle(np.exp(1j * ensemble[k]).sum())
        ensemble[k] = center + wrap_angles(ensemble[k] - center)
    mean = ensemble.sum(axis=1) / ensemble.shape[1]
    return mean, (ensemble - mean[:, None]) * (1 / math.sqrt(ensemble.shape[1] - 1))
