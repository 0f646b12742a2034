"""The distribution of a visit's last age, duration − 1, tabulated until its tail is below rounding error."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from latentia.backends.cpu.hmm.sequential_forward import FIRST_VISIT, MASS, MIN_HAZARD, SURVIVAL
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.jit.simd import MAX_WIDTH, WIDTH
from latentia.numerics.special import safe_log
lazy from latentia.emissions.categorical import Categorical
lazy from latentia.emissions.counts import TrialsFamily
lazy from latentia.emissions.generalized_linear import GeneralizedLinear
lazy from latentia.emissions.wrapper import Wrapper

MAX_GRID_SIZE = 1 << 21
_MIN_GRID_SIZE, _MAX_UNCHECKED_GRID_SIZE = 4 * MAX_WIDTH, 1 << 16
_TAIL_MARGIN = 37.0  # Nats. A survival probability this far above the omitted tail is exact in floating point.


@dataclass(frozen=True, eq=False)
class DurationTables:
    """The durations of all states, on a grid of ages from 0.

    Attributes
    ----------
    length : int
        Number of ages at which the tables are exact. The grid extends beyond them.
    packed : ndarray of shape (7, K, length + WIDTH)
        The tables as `run_sequential_forward` takes them.
    log_masses : ndarray of shape (K, grid size)
        Log probability of each last age.
    survival : ndarray of shape (2, K, grid size)
        Log probability that an ordinary visit, and the first visit of a sequence, reaches each age.
    """

    length: int
    packed: Floats
    log_masses: Floats
    survival: Floats

    @property
    def means(self) -> Floats:
        """The mean durations."""
        return np.asarray(np.exp(self.survival[0]).sum(axis=1))

    def complete_counts(self, counts: Floats, is_stationary: bool) -> Floats:
        """Distribute each visit that the data shows in part over its possible durations.

        Parameters
        ----------
        counts : ndarray of shape (5, K, length)
            As `compute_sequential_posteriors` returns them.
        is_stationary : bool
            Whether first visits began before their sequences.

        Returns
        -------
        ndarray of shape (K, grid size)
            Expected number of visits with each last age.
        """
        padded = np.zeros((len(counts), *self.log_masses.shape))
        padded[:, :, : self.length] = counts
        complete, censored = padded[MASS], padded[SURVIVAL] + padded[FIRST_VISIT + MASS] * is_stationary
        if not is_stationary:
            complete, censored = complete + padded[FIRST_VISIT + MASS], censored + padded[FIRST_VISIT + SURVIVAL]
        log_rates = _divide_counts(censored, self.survival[0])
        if is_stationary:  # A visit that covers a full sequence could have begun at any of several ages.
            log_totals = self.survival[1] + np.log(self.means)[:, None]
            covering = np.logaddexp.accumulate(_divide_counts(padded[FIRST_VISIT + SURVIVAL], log_totals), axis=1)
            log_rates = np.logaddexp(log_rates, covering)
        return np.asarray(complete + np.exp(self.log_masses + np.logaddexp.accumulate(log_rates, axis=1)))


NO_DURATIONS = DurationTables(0, np.empty((0, 0, 0)), np.empty((0, 0)), np.empty((0, 0, 0)))


def tabulate_durations(durations: Emission, state_count: int, min_length: int, is_stationary: bool) -> DurationTables:
    """Tabulate a count family on a grid that doubles until the tables are exact.

    Parameters
    ----------
    durations : Emission
        Distribution of duration − 1.
    state_count, min_length : int
        Number of states, and of ages that the tables must cover.
    is_stationary : bool
        Whether a sequence starts at a random row of a visit, rather than at its first.

    Returns
    -------
    DurationTables
    """
    size, max_size = max(_MIN_GRID_SIZE, 1 << min_length.bit_length()), max(MAX_GRID_SIZE, 4 * min_length)
    while size <= max_size:
        batch, support_mask = get_grid(durations, size)
        if size > _MAX_UNCHECKED_GRID_SIZE:
            means, variances = durations.compute_marginal_moments(get_grid(durations, _MIN_GRID_SIZE)[0])
            if not (means + 30 * variances / (means + 1) < max_size).all():
                break
        log_masses = np.empty((state_count, size))
        durations.compute_log_densities(batch, log_masses)
        log_masses[:, ~support_mask] = -np.inf
        if (abs(np.exp(log_masses).sum(axis=1) - 1) < 1e-8).all():
            log_survival = _sum_tails(log_masses)
            if (length := _count_exact_ages(log_masses, log_survival)) >= min_length:
                return _create_tables(log_masses, log_survival, length, is_stationary)
        size *= 2
    raise ModelError(
        t"The {'durations':parameter} must be distributions on 0, 1, 2, … whose tails become negligible within the "
        t"limit of {MAX_GRID_SIZE:,} rows; got {durations!r}. Use fewer states, or rows that are further apart."
    )


def get_grid(durations: Emission, size: int) -> tuple[PackedBatch, Bools]:
    """Return the ages from 0 as observations of a count family.

    Parameters
    ----------
    durations : Emission
        The family.
    size : int
        Number of ages, a multiple of MAX_WIDTH.

    Returns
    -------
    batch : PackedBatch
        The ages, which are missing where the family would reject them.
    support_mask : ndarray of shape (size,)
        The ages that are not missing.
    """
    while isinstance(durations, Wrapper):
        durations = next(iter(durations.get_wrapped_emissions().values()))
    durations = durations.family if isinstance(durations, GeneralizedLinear) else durations
    ages = np.arange(size, dtype=float)
    support_mask = durations.supports(ages)
    if isinstance(durations, Categorical) and durations.symbols:
        support_mask = np.isin(ages, durations.symbols)
    elif isinstance(durations, TrialsFamily) and isinstance(durations.trials, int):
        support_mask = ages <= durations.trials
    return _create_grid(support_mask.tobytes()), support_mask


@lru_cache(maxsize=16)
def _create_grid(support: bytes) -> PackedBatch:
    """The cache also keeps whatever a family has precomputed from the ages."""
    ages = np.where(np.frombuffer(support, bool), np.arange(len(support)), np.nan)
    return PackedBatch(SequenceDataset(ages[:, None], ("duration − 1",), (None,), np.array([0, len(ages)])))


def _sum_tails(log_values: Floats) -> Floats:
    return np.logaddexp.accumulate(log_values[:, ::-1], axis=1)[:, ::-1]


def _divide_counts(counts: Floats, log_totals: Floats) -> Floats:
    """Return log(counts / totals), which is -inf for a zero count."""
    return np.asarray(safe_log(counts) - np.where(counts > 0, log_totals, 0))


@np.errstate(all="ignore")
def _count_exact_ages(log_masses: Floats, log_survival: Floats) -> int:
    """Count the ages whose survival dwarfs the mass beyond the grid, extrapolated geometrically and summed twice."""
    last, slopes = log_masses[:, -1], log_masses[:, -1] - log_masses[:, -2]
    log_tails = np.where(last == -np.inf, last, last - 2 * np.log(-np.expm1(slopes)))
    return int((log_survival >= log_tails[:, None] + _TAIL_MARGIN).sum(axis=1).min())


@np.errstate(invalid="ignore")
def _compute_bounds(log_masses: Floats) -> Floats:
    """Return B such that log mass(a + n) − log mass(b + n) ≤ B(a) − B(b) for all a > b and n ≥ 0.

    Two visits to one state emit the same later rows, so B bounds their odds under any future data. Its slope is the
    largest later slope of the log mass. It is -inf before the last gap in the support, where there is no bound.
    """
    slopes = np.fmax(np.diff(log_masses), -np.inf)
    max_slopes = np.maximum.accumulate(slopes[:, ::-1], axis=1)[:, ::-1]
    unbounded_mask = max_slopes == np.inf
    bounds = np.cumulative_sum(np.where(unbounded_mask, 0, max_slopes), axis=1, include_initial=True)
    bounds += log_masses[np.arange(len(bounds)), unbounded_mask.sum(axis=1), None]
    bounds[:, :-1][unbounded_mask] = -np.inf
    return np.asarray(bounds)


def _create_tables(log_masses: Floats, log_survival: Floats, length: int, is_stationary: bool) -> DurationTables:
    ordinary = first = np.array([log_masses, log_survival, _compute_bounds(log_masses)])
    if is_stationary:  # The remaining duration of a random row's visit has a mass proportional to the survival.
        first = np.array([_sum_tails(table) for table in ordinary])
        first -= first[SURVIVAL, :, :1].copy()
    hazards = np.exp(log_masses - np.where(log_survival > -np.inf, log_survival, 0))
    packed = np.zeros((7, len(log_masses), length + WIDTH))
    packed[:, :, :length] = np.concatenate([ordinary, first, [hazards * (hazards > MIN_HAZARD)]])[:, :, :length]
    return DurationTables(length, packed, log_masses, np.array([log_survival, first[SURVIVAL]]))
