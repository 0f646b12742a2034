import numpy as np
import pandas as pd
import polars as pl
import pytest

import latentia as lt

MODEL = lt.ARIMA((1, 1, 0))


@pytest.fixture
def sales():
    """Three interleaved monthly series."""
    months, rng = pd.date_range("2020-01", periods=40, freq="MS"), np.random.default_rng(0)
    shops = [pd.DataFrame({"shop": shop, "month": months, "units": rng.normal(size=40).cumsum()}) for shop in "bac"]
    return pd.concat(shops).sort_values("month", kind="stable").reset_index(drop=True)


@pytest.mark.parametrize("source", ["pandas", "polars", "csv", "parquet"])
def test_each_fit_and_forecast_equals_that_of_its_series_alone(sales, source, tmp_path):
    table = sales if source == "pandas" else pl.from_pandas(sales)
    if source in ("csv", "parquet"):
        getattr(table, f"write_{source}")(table := tmp_path / f"sales.{source}")
    fits = lt.fit_many(MODEL, lt.Data(table, by="shop", time="month"))
    forecasts = fits.forecast(2)
    assert list(fits) == list(fits.to_frame()["shop"]) == ["b", "a", "c"]
    assert list(forecasts["shop"]) == list("bbaacc")
    assert str(list(forecasts["month"])[-1]).startswith("2023-06-01")
    for index, (shop, fit) in enumerate(fits.items()):
        y = sales.loc[sales["shop"] == shop, "units"].to_numpy()
        expected = lt.fit(MODEL, y)
        assert fit.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-12)
        assert list(forecasts["units_mean"])[2 * index] == pytest.approx(expected.model.forecast(y, 1).means.item())


@pytest.mark.parametrize("fault", ["constant", "text", "date"])
def test_a_failed_series_is_reported_and_loses_no_other(sales, fault, tmp_path):
    expected = lt.fit_many(MODEL, lt.Data(sales, by="shop", time="month"))
    sales = sales.astype({"units": object})
    if fault == "constant":
        sales.loc[sales["shop"] == "a", "units"] = 1.0
    else:
        sales.loc[10, "units" if fault == "text" else "month"] = "closed" if fault == "text" else sales["month"][0]
    sales.to_csv(tmp_path / "sales.csv", index=False)
    with pytest.warns(lt.FitWarning, match="1 series failed: 'a'"):
        fits = lt.fit_many(MODEL, lt.Data(tmp_path / "sales.csv", by="shop", time="month"))
    assert (list(fits), list(fits.errors)) == (["b", "c"], ["a"])
    assert fits["c"].log_likelihood == pytest.approx(expected["c"].log_likelihood)
    assert [bool(error) for error in fits.to_frame()["error"]] == [False, True, False]
    with pytest.raises(KeyError, match="not fitted"):
        fits["a"]


def test_future_inputs_are_matched_by_key(sales):
    sales["price"] = np.random.default_rng(1).normal(size=len(sales))
    fits = lt.fit_many(lt.ARIMA(regressors=["price"]), lt.Data(sales, by="shop", time="month"))
    with pytest.warns(lt.FitWarning, match="could not be forecast: 'b'"):
        forecasts = fits.forecast(future=pd.DataFrame({"shop": ["c", "a"], "price": [1.0, 2.0]}))
    params = fits["a"].model.params
    assert list(forecasts["shop"]) == ["a", "c"]
    assert forecasts["units_mean"][0] == pytest.approx(params["constant"] + 2 * params["price_coefficient"])


def test_functions_hmms_lists_and_compound_keys(sales):
    fits = lt.fit_many(lt.select_arima, sales.assign(region=1), by=["region", "shop"], time="month", max_order=1)
    assert (
        fits[1, "a"].model
        == lt.select_arima(lt.Data(sales[sales["shop"] == "a"], columns="units", time="month"), max_order=1).best.model
    )
    fits = lt.fit_many(lt.HMM(1, lt.Poisson()), [np.array([1, 3] * 9), np.array([7, 9] * 5)])
    assert [fit.model.emission.rates.item() for fit in fits.values()] == pytest.approx([2, 8], abs=0.01)


def test_invalid_calls_are_rejected(sales):
    with pytest.raises(lt.DataError, match="by="):
        lt.fit_many(MODEL, sales)
    with pytest.raises(lt.ModelError, match="no option season"):
        lt.fit_many(MODEL, sales, by="shop", season=12)
    with pytest.raises(lt.DataError, match="All 3 series failed"):
        lt.fit_many(MODEL, sales[:6], by="shop")


def test_dask_workers_give_the_same_fits(sales):
    distributed = pytest.importorskip("distributed")
    from latentia.io.large.cluster_context import use_client

    data = lt.Data(sales.assign(units=sales["units"].where(sales["shop"] != "a", 0)), by="shop", time="month")
    options = {"processes": False, "protocol": "tcp://", "n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with pytest.warns(lt.FitWarning, match="constant"):
        expected = lt.fit_many(MODEL, data)
    with distributed.Client(**options) as client, use_client(client), pytest.warns(lt.FitWarning, match="constant"):
        fits = lt.fit_many(MODEL, data)
    assert [fit.model for fit in fits.values()] == [fit.model for fit in expected.values()]
