"""Starting values of a structural model, and checks that its data can determine it."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import format_names
from latentia.inference.kalman.method import KALMAN
from latentia.inference.kalman.states import compute_moments
from latentia.models.continuous.params import ParamValue
from latentia.models.continuous.structural import Structural
lazy from latentia.parameters.lag_polynomials import compute_coefficients

type Values = dict[str, ParamValue]

GRID_START_COUNT = 12
# Fractions of the mean squared difference. The maxima differ in which component takes the short-term variation.
_VARIANCE_MIXES = (
    {"observation": 0.2, "level": 0.1, "trend": 0.003, "cycle": 0.1, "ar": 0.2},
    {"observation": 0.03, "level": 0.003, "trend": 1e-5, "cycle": 0.3, "ar": 0.6},
    {"observation": 0.3, "level": 0.01, "trend": 0.03, "cycle": 0.02, "ar": 0.02},
    {"observation": 0.02, "level": 0.6, "trend": 1e-4, "cycle": 0.003, "ar": 0.03},
)
_SEASON_FRACTION = 0.01
_CYCLE_DAMPINGS = (0.9, 0.8, 0.95, 0.99)  # One for each mix: the less noise a cycle has, the longer it must last.
_TREND_DAMPINGS = (0.9, 0.98, 0.6, 0.9)
_PARTIALS = ((0.5, 0.0), (0.9, -0.4), (-0.6, 0.0), (0.8, -0.85), (0.0, -0.8), (-0.7, -0.8))
_MAX_FREQUENCY_COUNT = 160


def generate_starting_values(
    signal: Structural, scale: float, length: int, evaluate: Callable[[Values], float], rng: np.random.Generator
) -> Iterator[Values]:
    """Generate values for all parameters: the most likely of a grid for each mix of variances, and then random ones.

    Parameters
    ----------
    signal : Structural
        Determines the parameters.
    scale : float
        Mean squared successive difference of the data, on the scale of the components.
    length : int
        Number of rows in the longest sequence.
    evaluate : callable
        Returns the log-likelihood of some values, or -inf.
    rng : numpy.random.Generator

    Yields
    ------
    dict
        Values by key, which may include keys that the model lacks.
    """
    rankings, variance_keys = [], [key for key in signal.params if key.endswith("_variance")]
    for mix, cycle_damping, trend_damping in zip(_VARIANCE_MIXES, _CYCLE_DAMPINGS, _TREND_DAMPINGS, strict=True):
        base: Values = {key: scale * mix.get(key.split("_")[0], _SEASON_FRACTION) for key in variance_keys}
        base |= {"cycle_damping": cycle_damping, "trend_damping": trend_damping}
        base["ar_coefficients"] = _create_coefficients(_PARTIALS[0], signal.ar)
        periods: list[Values] = [{}]
        if signal.cycle:
            grid = _list_periods(signal, length, 1 - cycle_damping)
            profile = np.array([-np.inf, *(evaluate(base | {"cycle_period": period}) for period in grid), -np.inf])
            peaks = np.flatnonzero((profile[1:-1] >= profile[:-2]) & (profile[1:-1] >= profile[2:]))
            periods = [{"cycle_period": grid[index]} for index in sorted(peaks, key=lambda i: -profile[i + 1])[:3]]
        partials = list(dict.fromkeys(each[: signal.ar] for each in _PARTIALS))
        candidates = [
            base | period | {"ar_coefficients": _create_coefficients(each, signal.ar)}
            for period, each in product(periods, partials)
        ]
        rankings.append(sorted(candidates, key=evaluate, reverse=True))
    rankings.sort(key=lambda ranking: -evaluate(ranking[0]))
    for rank in range(GRID_START_COUNT // len(rankings)):
        yield from (ranking[rank] for ranking in rankings if rank < len(ranking))
    periods_grid = _list_periods(signal, length, 0.05)
    while True:
        values: Values = {key: scale * 10 ** rng.uniform(-4, 0) for key in variance_keys}
        values |= {key: 1 - 10 ** rng.uniform(-2, -0.3) for key in ("cycle_damping", "trend_damping")}
        coefficients = _create_coefficients(tuple(rng.uniform(-0.95, 0.95, 2)), signal.ar)
        yield values | {"cycle_period": rng.choice(periods_grid), "ar_coefficients": coefficients}


def _create_coefficients(partials: tuple[float, ...], order: int) -> Floats:
    return compute_coefficients(np.array([*partials, *[0.0] * order][:order])) if order else np.zeros(0)


def _list_periods(signal: Structural, length: int, bandwidth: float) -> list[float]:
    """Return periods strictly within their bounds, whose frequencies are about `bandwidth` apart or closer."""
    low, high = signal.period_bounds
    high = min(high, max(length, 2 * low))
    count = int(np.clip(2 * np.pi * (1 / low - 1 / high) / max(bandwidth, 3 / length), 3, _MAX_FREQUENCY_COUNT))
    evenly_spaced = 1 / np.linspace(1 / high, 1 / low, count + 2)[1:-1]
    long_periods = np.geomspace(evenly_spaced[0], high, 5)[1:-1]
    return sorted(map(float, [*evenly_spaced, *long_periods]))


def validate_identification(signal: Structural, dataset: SequenceDataset, parameter_count: int) -> None:
    """Raise DataError if there are too few rows, or if the regressors are collinear in every sequence.

    Parameters
    ----------
    signal : Structural
        A model with values for all parameters.
    dataset : SequenceDataset
        Observed rows. Those that are not in memory are not checked.
    parameter_count : int
        Number of rows that must remain once the diffuse states are determined.
    """
    if dataset.store:
        return
    observed_mask, diffuse_count = ~np.isnan(dataset.to_floats()[:, 0]), int(signal.get_initial_state()[2].sum())
    # A regressor that is always zero, such as a planned intervention, is harmless.
    is_used = np.zeros(0, bool) if not signal.regressors else np.asarray(dataset.inputs)[observed_mask].any(axis=0)
    diffuse_count -= int((~is_used).sum())
    counts = np.add.reduceat(observed_mask, dataset.sequence_offsets[:-1], dtype=int)
    if np.maximum(counts - diffuse_count, 0).sum() < parameter_count:
        raise DataError(
            t"There are too few rows: the model needs {diffuse_count} per sequence for its initial state and "
            t"{parameter_count} more for its parameters, but the longest sequence has {counts.max()} observed."
        )
    if is_used.any():
        final_states = KALMAN.create_pass(signal.with_values({"observation_variance": 1.0}), dataset).run_filter()[1]
        variances = compute_moments(final_states)[1].diagonal(axis1=1, axis2=2)[:, -len(is_used) :]
        if (is_collinear := is_used & np.isinf(variances).all(axis=0)).any():
            names = [signal.regressors[index] for index in np.flatnonzero(is_collinear)]
            raise DataError(
                t"The regressor(s) {format_names(names)} are collinear with each other or with the level, trend or "
                t"seasons, so the effect of {names[-1]:column} is undetermined. Remove it from {Option('regressors')}."
            )
