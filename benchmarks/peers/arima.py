"""ARIMA fits in statsmodels and statsforecast."""

import os
import warnings
from functools import partial

import numpy as np


def prepare_statsmodels(y, order, seasonal_order):
    """Use the fastest exact settings: differenced data, a profiled variance, one BLAS thread, no standard errors."""
    from statsmodels.tsa.statespace.sarimax import SARIMAX
    from threadpoolctl import ThreadpoolController

    controller = ThreadpoolController()

    def fit_model():
        options = {"simple_differencing": True, "concentrate_scale": True}
        with warnings.catch_warnings(action="ignore"), controller.limit(limits=1):
            model = SARIMAX(y, order=order, seasonal_order=seasonal_order, **options)
            return model.loglike(model.fit(disp=False, return_params=True))

    return fit_model


def prepare_statsforecast(series, steps, orders=None, process_count=None):
    """Fit and forecast each row of `series`, with the given monthly orders or with automatic ones."""
    import pandas as pd
    from statsforecast import StatsForecast
    from statsforecast.models import ARIMA, AutoARIMA

    model = AutoARIMA(season_length=12) if orders is None else ARIMA(orders[0], 12, orders[1][:3])
    forecaster = StatsForecast([model], freq="MS", n_jobs=process_count or os.process_cpu_count())
    return partial(_forecast_series, forecaster, pd.DataFrame(create_long_table(series)), steps)


def create_long_table(series):
    count, length = series.shape
    months = (np.datetime64("2000-01") + np.arange(length)).astype("datetime64[ns]")
    return {"unique_id": np.repeat(np.arange(count), length), "ds": np.tile(months, count), "y": series.ravel()}


def _forecast_series(forecaster, table, steps):
    with warnings.catch_warnings(action="ignore"):
        return forecaster.forecast(df=table, h=steps).iloc[:, -1].to_numpy().reshape(-1, steps)
