"""Gaussian approximations of each row's likelihood, which turn the model into a linear Gaussian one."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import DataError
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.collapse import CollapsibleSystem, replace_observations
from latentia.inference.kalman.filter_pass import FilterPass
from latentia.inference.kalman.method import KALMAN
from latentia.inference.laplace.families import HERMITE_NODES, HERMITE_WEIGHTS, Family
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import LinearSystem

_MIN_PRECISION = 1e-12  # The signal has no units.
_MAX_SIGNAL_STEP = 3.0
_MAX_ITERATIONS = 100
_MODE_TOLERANCE, _ROUNDING_TOLERANCE = 1e-11, 1e-6
_FILTER_TOLERANCE = 1e-8
_MIN_VARIANCE_RATIO = 1e-6  # Of a prediction to its observation. Below it, matching moments is cancellation.


class Sites(NamedTuple):
    """For each row, an observation of the signal with normal noise that stands in for the true one."""

    means: Floats
    precisions: Floats


def create_sites(signal: Floats, scores: Floats, curvatures: Floats) -> Sites:
    """Create the sites whose log densities have given derivatives.

    Parameters
    ----------
    signal, scores, curvatures : ndarray of shape (rows,)
        The point of expansion, the first derivative there, and the negative of the second.

    Returns
    -------
    Sites
    """
    precisions = np.maximum(curvatures, _MIN_PRECISION)
    return Sites(signal + scores / precisions, precisions)


@dataclass(frozen=True, eq=False)
class SignalProblem:
    """A linear Gaussian signal and its observations.

    Attributes
    ----------
    signal : CollapsibleSystem
        The model of the signal, with one column and no observation noise.
    dataset : SequenceDataset
        Rows in memory, with only the signal's inputs.
    family : Family
    """

    signal: CollapsibleSystem
    dataset: SequenceDataset
    family: Family

    @cached_property
    def y(self) -> Floats:
        """The observations, of shape (rows,)."""
        return self.dataset.to_floats()[:, 0]

    @cached_property
    def observed_mask(self) -> Bools:
        """Whether each row is observed."""
        return ~np.isnan(self.y)

    @cached_property
    def loadings(self) -> Floats:
        """The signal's dependence on the states, of shape (1 or rows, n)."""
        self.signal.get_dimensions(self.dataset)
        return self.signal.evaluate_matrix("observation", RowWindow.from_start(self.dataset))[:, 0]

    def linearize_model(self, sites: Sites) -> tuple[LinearSystem, SequenceDataset]:
        """Create the linear Gaussian model that observes some sites, scaled to unit noise.

        Parameters
        ----------
        sites : Sites

        Returns
        -------
        model : LinearSystem
        dataset : SequenceDataset
        """
        weights = self._get_weights(sites)
        model = self.signal.with_pseudo_observations((weights[:, None] * self.loadings)[:, None])
        values = np.where(self.observed_mask, weights * sites.means, np.nan)
        return model, replace_observations(self.dataset, values[:, None])

    def _get_weights(self, sites: Sites) -> Floats:
        return np.where(self.observed_mask, np.sqrt(sites.precisions), 1)

    @np.errstate(over="ignore", invalid="ignore")
    def compute_log_weights(self, sites: Sites, signal: Floats) -> Floats:
        """Compute each row's true log density minus that of its scaled site.

        Parameters
        ----------
        sites : Sites
        signal : ndarray of shape (..., rows)

        Returns
        -------
        ndarray of shape (..., rows)
            0 for a missing row.
        """
        site_terms = (sites.precisions * (sites.means - signal) ** 2 + math.log(2 * math.pi)) / 2
        return np.where(self.observed_mask, self.family.compute_log_density(self.y, signal) + site_terms, 0)

    def expand_at(self, signal: Floats) -> Sites:
        """Expand each row's log density to second order.

        Parameters
        ----------
        signal : ndarray of shape (rows,)

        Returns
        -------
        Sites
        """
        return create_sites(signal, *self.family.compute_derivatives(self.y, signal))

    def predict_signal(self, sites: Sites, initial_states: GaussianStates | None) -> tuple[Floats, Floats]:
        """Predict each row's signal from the sites before it.

        Parameters
        ----------
        sites : Sites
        initial_states : GaussianStates or None
            The states that the sequences continue from.

        Returns
        -------
        means, variances : ndarray of shape (rows,)
            A variance is inf while a diffuse state is undetermined.
        """
        filter_pass, weights = self.create_pass(sites, initial_states), self._get_weights(sites)
        out = filter_pass.allocate_outputs("predicted", "predicted_observations", "predicted_states")
        filter_pass.run_filter(out)
        return out["predicted"][:, 0] / weights, np.maximum(out["predicted_observations"][:, 0] - 1, 0) / weights**2

    def create_pass(self, sites: Sites, initial_states: GaussianStates | None = None) -> FilterPass:
        """Create a run of the Kalman filter on some sites.

        Parameters
        ----------
        sites : Sites
        initial_states : GaussianStates, optional

        Returns
        -------
        FilterPass
        """
        return KALMAN.create_pass(*self.linearize_model(sites), initial_states)


class Mode(NamedTuple):
    """The most probable signal and states given all rows, and the Laplace approximation of the log-likelihood."""

    signal: Floats
    states: Floats
    log_likelihood: float


def find_mode(problem: SignalProblem, start: Floats | None = None) -> Mode:
    """Maximize the posterior density by Newton's method, each step of which is a pass of the Kalman smoother.

    Parameters
    ----------
    problem : SignalProblem
    start : ndarray of shape (rows,), optional
        A signal near the mode.

    Returns
    -------
    Mode
    """
    signal = np.nan_to_num(problem.family.estimate_signal(problem.y)) if start is None else start
    previous_change = math.inf
    for _ in range(_MAX_ITERATIONS):
        sites = problem.expand_at(signal)
        smoothed = KALMAN.smooth(*problem.linearize_model(sites))
        steps = np.where(problem.observed_mask, np.vecdot(smoothed.means, problem.loadings) - signal, 0)
        signal, change = signal + steps.clip(-_MAX_SIGNAL_STEP, _MAX_SIGNAL_STEP), float(abs(steps).max())
        if change < _MODE_TOLERANCE or previous_change / 2 < change < _ROUNDING_TOLERANCE:
            log_likelihood = smoothed.log_likelihood + problem.compute_log_weights(sites, signal).sum()
            return Mode(signal, smoothed.means, float(log_likelihood))
        previous_change = change
    row = problem.dataset.get_row_number(abs(steps).argmax())
    raise DataError(
        t"The signal at row {row:row} has no finite estimate. This happens if every count is 0, or every trial "
        t"succeeds, in a sequence, at one position of a season or wherever a regressor is not 0. Mark those rows "
        t"missing, or use fewer components."
    )


class FilteredSites(NamedTuple):
    """Sites that each depend only on earlier rows, and each row's predicted signal and log density."""

    sites: Sites
    means: Floats
    variances: Floats
    log_densities: Floats


def filter_sites(problem: SignalProblem, initial_states: GaussianStates | None = None) -> FilteredSites:
    """Run the assumed-density filter, which matches the mean and variance of each row's posterior signal.

    A site depends on its row's prediction, and so on the earlier sites. All are updated at once until none changes.
    Each pass makes at least one more row exact, and the dependence is so weak that a few passes converge.

    Parameters
    ----------
    problem : SignalProblem
    initial_states : GaussianStates, optional
        The states that the sequences continue from.

    Returns
    -------
    FilteredSites
    """
    # A row with a diffuse prediction keeps this site, since its posterior may be improper.
    estimates = problem.family.estimate_signal(problem.y)
    sites = own_sites = Sites(estimates, problem.expand_at(estimates).precisions)
    previous = np.full((2, len(estimates)), np.inf)
    for _ in range(len(estimates) + 1):
        means, variances = problem.predict_signal(sites, initial_states)
        is_proper = problem.observed_mask & np.isfinite(variances)
        matched, log_densities = _match_moments(
            problem, np.where(is_proper, means, 0), np.where(is_proper, variances, 1)
        )
        sites = Sites(*np.where(is_proper, matched, own_sites))
        current = np.where(is_proper, [means, np.log1p(variances)], 0)
        if abs(current - previous).max() < _FILTER_TOLERANCE:
            break
        previous = current
    if (is_diffuse := problem.observed_mask & ~is_proper).any():
        filter_pass = problem.create_pass(sites, initial_states)
        filter_pass.run_filter(out := filter_pass.allocate_outputs("log_densities"))
        diffuse_terms = out["log_densities"][:, 0] + problem.compute_log_weights(sites, estimates)
        log_densities = np.where(is_diffuse, diffuse_terms, log_densities)
    return FilteredSites(sites, means, variances, np.where(problem.observed_mask, log_densities, 0))


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _match_moments(problem: SignalProblem, means: Floats, variances: Floats) -> tuple[Sites, Floats]:
    """Integrate each row's likelihood against its normal prediction, by quadrature around their product's mode."""
    family, y = problem.family, problem.y
    modes = np.where(problem.observed_mask, family.estimate_signal(y), 0)
    min_variances = _MIN_VARIANCE_RATIO / np.maximum(family.compute_derivatives(y, np.minimum(modes, means))[1], 1)
    variances = np.fmax(variances, min_variances)
    for _ in range(_MAX_ITERATIONS):
        scores, curvatures = family.compute_derivatives(y, modes)
        sds = (curvatures + 1 / variances) ** -0.5
        steps = np.nan_to_num((scores + (means - modes) / variances) * sds**2)
        modes = modes + steps.clip(-_MAX_SIGNAL_STEP, _MAX_SIGNAL_STEP)
        if abs(steps).max() < _MODE_TOLERANCE:
            break
    offsets = sds * HERMITE_NODES
    log_terms = family.compute_log_density(y, modes + offsets) - (modes - means + offsets) ** 2 / (2 * variances)
    log_terms += HERMITE_NODES**2 / 2
    terms = HERMITE_WEIGHTS * np.exp(log_terms - (peaks := log_terms.max(axis=0)))
    weights = terms / (totals := terms.sum(axis=0))
    shifts = (weights * offsets).sum(axis=0)
    posterior_variances = (weights * (offsets - shifts) ** 2).sum(axis=0)
    scores = (modes - means + shifts) / variances
    sites = create_sites(modes + shifts, scores, 1 / posterior_variances - 1 / variances)
    return sites, peaks + np.log(totals * sds / np.sqrt(variances))
