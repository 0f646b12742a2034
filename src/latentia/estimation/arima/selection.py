"""`lt.select_arima`: the stepwise search of Hyndman and Khandakar (2008), on exact likelihoods."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, override

import numpy as np

from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.errors import DataError, ModelError
from latentia.core.threads import parallel_map
from latentia.core.validation import create_generator, validate_choice, validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.estimation.arima.differencing import choose_differences
from latentia.estimation.fit import FitOptions, issue_warnings, run_fit
from latentia.estimation.result import Fit
from latentia.estimation.selection import Selection
from latentia.estimation.specification import FitSpecification
from latentia.models.continuous.arima import ARIMA, MAX_DIFFERENCES, MAX_ORDER, POLYNOMIAL_CONSTRAINTS
from latentia.models.continuous.gaussian import MAX_STATES
from latentia.parameters.lag_polynomials import is_stationary

_MAX_INVERSE_ROOT = 1 / 1.01
_MAX_ROOT_PERIOD = 12  # A longer period counts as this, or any strong seasonal coefficient would be rejected.
_MAX_CANDIDATES = 100
_MIN_ROWS_PER_ORDER = 3
_INITIAL_ORDERS = (2, 2, 1, 1), (0, 0, 0, 0), (1, 0, 1, 0), (0, 1, 0, 1)


class _Candidate(NamedTuple):
    p: int
    q: int
    seasonal_p: int
    seasonal_q: int
    constant: bool


class _Outcome(NamedTuple):
    is_rejected: bool
    aicc: float
    fit: Fit[ARIMA]


@dataclass(frozen=True, eq=False, repr=False)
class ARIMASelection(Selection[ARIMA]):
    """The fits that `lt.select_arima` tried, best first. Those with a root near the unit circle rank last."""

    @property
    @override
    def flaws(self) -> list[str]:
        pairs = zip(self.fits, super().flaws, strict=True)
        return ["root near the unit circle" if _has_unit_root(fit.model) else flaw for fit, flaw in pairs]


def select_arima(
    data: DataSource,
    season: int | None = None,
    *,
    regressors: Sequence[Name] = (),
    differences: int | None = None,
    seasonal_differences: int | None = None,
    constant: bool | None = None,
    max_order: int = 5,
    max_seasonal_order: int = 2,
    seed: Seed = 0,
) -> ARIMASelection:
    """Choose the orders of an ARIMA model.

    The strength of the season and KPSS tests choose the differencing. A stepwise search then minimizes the corrected
    Akaike criterion (AICc). A model with a root of modulus below 1.01 ranks after all others.

    Parameters
    ----------
    data : array_like, table, path or Data
        One observed column, and any regressors.
    season : int, optional
        Seasonal period in rows, such as 12 for monthly data. Defaults to no season.
    regressors : sequence of str, optional
        Input columns that every candidate includes. The tests use the residuals of a regression on them.
    differences, seasonal_differences : int, optional
        The orders d and D, in place of the tests.
    constant : bool, optional
        Whether every candidate has a constant. By default the search decides, and allows one if d + D is at most 1.
    max_order, max_seasonal_order : int, default 5 and 2
        The largest p and q, and the largest P and Q.
    seed : int or numpy.random.Generator, default 0
        Seed of each fit's starts.

    Returns
    -------
    Selection
        The candidates' fits, best first.

    Examples
    --------
    >>> y = np.random.default_rng(0).standard_normal(200).cumsum()
    >>> lt.select_arima(y).best.model.order
    (0, 1, 0)
    """
    if isinstance(data, ARIMA):
        raise ModelError("lt.select_arima takes no model. Its first argument is the data.")
    period = 1 if season is None else validate_integer("season", season, 1, MAX_STATES // 2)
    order_limit = validate_integer("max_order", max_order, 0, MAX_ORDER)
    seasonal_limit = validate_integer("max_seasonal_order", max_seasonal_order, 0, MAX_ORDER)
    validate_choice("constant", constant, (True, False, None))
    options = FitOptions(seed=seed if isinstance(seed, int) else int(create_generator(seed).integers(2**63)))
    # The objective validates the data, and rejects a constant series or collinear regressors.
    dataset = FitSpecification(ARIMA(regressors=regressors), data).create_objective().dataset
    if seasonal_differences is not None:
        validate_integer("seasonal_differences", seasonal_differences, 0, MAX_DIFFERENCES if period > 1 else 0)
    d, seasonal_d = choose_differences(_compute_regression_errors(dataset), period, seasonal_differences)
    d = d if differences is None else validate_integer("differences", differences, 0, MAX_DIFFERENCES)

    row_count = int(np.diff(dataset.sequence_offsets).max())
    order_limit = min(order_limit, row_count // _MIN_ROWS_PER_ORDER)
    if period > 1:
        # A seasonal lag must not reach the lags of the other polynomial, nor exceed the state limit.
        seasonal_limit = min(seasonal_limit, row_count // (_MIN_ROWS_PER_ORDER * period))
        seasonal_limit = min(seasonal_limit, max((MAX_STATES - order_limit - d - 1) // period - seasonal_d, 0))
        order_limit = min(order_limit, period - 1) if seasonal_limit else order_limit
    limits = order_limit, order_limit, *[seasonal_limit * (period > 1)] * 2
    constants = [bool(constant)] if constant is not None else [True, False] if d + seasonal_d <= 1 else [False]

    def fit_candidate(candidate: _Candidate) -> _Outcome | DataError:
        p, q, seasonal_p, seasonal_q, has_constant = candidate
        model = ARIMA((p, d, q), (seasonal_p, seasonal_d, seasonal_q, period), has_constant, regressors)
        try:
            fit = run_fit(FitSpecification(model, dataset), options)
        except DataError as error:
            return error
        spare_rows = fit.n_scored - fit.n_params - 1
        correction = 2 * fit.n_params * (fit.n_params + 1) / spare_rows if spare_rows else math.inf
        return _Outcome(_has_unit_root(fit.model), fit.aic + correction, fit)

    results: dict[_Candidate, _Outcome | DataError] = {}
    pending = [_Candidate._make([*orders, constants[0]]) for orders in np.minimum(_INITIAL_ORDERS, limits).tolist()]
    pending.append(_Candidate(0, 0, 0, 0, constants[-1]))
    while pending := [each for each in dict.fromkeys(pending) if each not in results][: _MAX_CANDIDATES - len(results)]:
        results.update(zip(pending, parallel_map(fit_candidate, pending), strict=True))
        outcomes = {candidate: result for candidate, result in results.items() if isinstance(result, _Outcome)}
        if not outcomes:
            raise next(result for result in reversed(results.values()) if isinstance(result, DataError))
        ranking = sorted(outcomes, key=lambda candidate: outcomes[candidate][:2])
        pending = list(_generate_neighbors(ranking[0], limits, constants))

    fits, scores = tuple(outcomes[each].fit for each in ranking), tuple(outcomes[each].aicc for each in ranking)
    issue_warnings(fits[0].warnings)
    return ARIMASelection("aicc", fits, scores, tuple(fit.model.label for fit in fits), {})


def _compute_regression_errors(dataset: SequenceDataset) -> list[Floats]:
    rows = dataset.get_window(0, len(dataset))
    series = rows.to_floats()[:, 0]
    if rows.inputs is not None:
        observed_mask = ~np.isnan(series)
        inputs = (rows.inputs - rows.inputs[observed_mask].mean(axis=0)) / np.ptp(rows.inputs, axis=0)
        series = series - inputs @ np.linalg.lstsq(inputs[observed_mask], series[observed_mask])[0]
    return np.split(series, dataset.sequence_offsets[1:-1])


def _generate_neighbors(center: _Candidate, limits: Sequence[int], constants: Sequence[bool]) -> Iterator[_Candidate]:
    """Change the two ordinary orders or the two seasonal ones by at most 1 each, or toggle the constant."""
    p, q, seasonal_p, seasonal_q, constant = center
    for first, second in product((-1, 0, 1), repeat=2):
        for orders in (p + first, q + second, seasonal_p, seasonal_q), (p, q, seasonal_p + first, seasonal_q + second):
            if all(0 <= order <= limit for order, limit in zip(orders, limits, strict=True)):
                yield _Candidate(*orders, constant)
    yield from (center._replace(constant=other) for other in constants)


def _has_unit_root(model: ARIMA) -> bool:
    """Test for a root in B of modulus below 1.01. Scaling the coefficients moves that circle onto the unit circle."""
    for key, constraint in POLYNOMIAL_CONSTRAINTS.items():
        if (value := model.params.get(key)) is not None:
            lags = np.arange(1, len(value) + 1) * (min(model.period, _MAX_ROOT_PERIOD) if "seasonal" in key else 1)
            if not is_stationary(constraint.sign * value / _MAX_INVERSE_ROOT**lags):
                return True
    return False
