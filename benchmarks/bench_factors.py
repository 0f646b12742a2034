"""Dynamic factor fits, against statsmodels' DynamicFactorMQ."""

import warnings
from functools import partial

import numpy as np

import latentia as lt

# Column count, factor count, order and row count.
SHAPES = ((10, 1, 2, 200), (50, 2, 1, 300), (150, 3, 1, 300))


def simulate_panel(column_count, factor_count, order, row_count):
    """Simulate centered columns with 5% of cells missing and ragged ends."""
    rng = np.random.default_rng(0)
    params = {
        "loadings": rng.normal(size=(column_count, factor_count)),
        "coefficients": [np.diag(np.linspace(0.8, 0.3, factor_count)) / order] * order,
        "observation_variances": rng.uniform(1, 4, column_count),
    }
    y = lt.DynamicFactor(factor_count, order, constant=False, params=params).sample(row_count, seed=0).observations
    y[rng.random(y.shape) < 0.05] = np.nan
    y[np.arange(row_count)[:, None] >= row_count - rng.integers(4, size=column_count)] = np.nan
    return y


def prepare_statsmodels(y, factor_count, order):
    from statsmodels.tsa.statespace.dynamic_factor_mq import DynamicFactorMQ

    def fit_peer():
        with warnings.catch_warnings(action="ignore"):
            peer = DynamicFactorMQ(
                y, factor_orders=order, factor_multiplicities=factor_count, idiosyncratic_ar1=False, standardize=False
            )
            return peer.loglike(peer.fit(disp=False, return_params=True))

    return fit_peer


def run_suite(runner):
    for column_count, factor_count, order, row_count in SHAPES:
        y, model = (
            simulate_panel(column_count, factor_count, order, row_count),
            lt.DynamicFactor(factor_count, order, False),
        )
        name = f"{column_count} columns, {factor_count}-factor model of order {order}, {row_count} rows"
        peers = {"statsmodels": partial(prepare_statsmodels, y, factor_count, order)}
        # The peer's EM stops short of the maximum.
        call = partial(lambda model, y: lt.fit(model, y).log_likelihood, model, y)
        runner.compare_peers("Dynamic factor fit", name, call, peers, unit="ms", rtol=2e-3)
