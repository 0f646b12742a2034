"""Declared missing-value codes equal NaN, and undeclared ones stop a fit."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import latentia as lt
from latentia.io import large

MODEL = lt.HMM(2, lt.Gaussian([10, 13], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
VALUES = MODEL.sample(200, seed=1).observations[:, 0]
IS_MISSING = np.isin(np.arange(200), [5, 50, 51, 170])
WITH_NAN, WITH_CODE = (np.where(IS_MISSING, code, VALUES) for code in (np.nan, -999))
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("code", [-999, -9999, -99.99, -999.9, 9999, 99.9, -32768, 65535, -200, 1e20, 9.96921e36])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_error_suggests_a_code_that_works(code, dtype):
    values = np.where(IS_MISSING, code, VALUES).astype(dtype)
    with pytest.raises(lt.DataError, match="in 4 rows") as error:
        lt.fit(MODEL, values)
    suggested = float(re.search(r"missing=\[(.+?)\]", str(error.value))[1])
    assert_allclose(MODEL.log_likelihood(lt.Data(values, missing=suggested)), MODEL.log_likelihood(WITH_NAN), 1e-5)


@pytest.mark.parametrize("model", [lt.structural(), lt.HMM(2, lt.Poisson()), lt.HMM(2, lt.Gamma())])
def test_every_model_rejects_a_code_beside_a_heavy_tail(model):
    with pytest.raises(lt.DataError, match=r"missing=\[-999\]"):
        lt.fit(model, np.where(IS_MISSING, -999, np.exp(RNG.normal(5, 3, 200)).round() + 1))


def test_two_codes_are_reported_together():
    with pytest.raises(lt.DataError, match=r"missing=\[-9999, -999\]"):
        lt.fit(MODEL, np.r_[WITH_CODE, -9999, -9999])


LEGITIMATE = {
    "zero inflation": np.where(IS_MISSING, 0, VALUES + 1000),
    "heavy tails": RNG.standard_cauchy(5000).round(),
    "heavy-tailed counts": RNG.zipf(1.5, 5000),
    "saturation": RNG.normal(900, 100, 500).clip(max=999),
    "signal floor": RNG.normal(-85, 8, 500).round().clip(min=-99),
    "switched load": RNG.choice([0, 1, 2000], 200),
    "prices": RNG.choice([499, 799, 999], 200),
    "signs": RNG.choice([-1, 1], 200),
    "one outlier": np.r_[VALUES, 1e6],
    "declared real": lt.Data(WITH_CODE, missing=[]),
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_no_false_positive(name):
    assert np.isfinite(lt.fit(lt.HMM(1, lt.Gaussian()), LEGITIMATE[name]).log_likelihood)


def test_every_source(tmp_path, monkeypatch):
    import dask.array

    frame = pd.DataFrame({"y": WITH_CODE})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", WITH_CODE)
    sources = [WITH_CODE, frame, pl.from_pandas(frame), dask.array.from_array(WITH_CODE, 64), *tmp_path.iterdir()]
    for limits in (large.LIMITS, large.Limits(loaded=10, partition=64)):
        monkeypatch.setattr(large, "LIMITS", limits)
        for source in sources:
            assert_allclose(MODEL.log_likelihood(lt.Data(source, missing=-999)), MODEL.log_likelihood(WITH_NAN))
            with pytest.raises(lt.DataError, match="in 4 rows"):
                lt.fit(MODEL, source)
    assert (WITH_CODE[IS_MISSING] == -999).all()


def test_text_codes():
    for cells in (VALUES.astype(object), VALUES.astype(str)):
        frame = pd.DataFrame({"y": np.where(IS_MISSING, "M", cells)})
        assert_allclose(MODEL.log_likelihood(lt.Data(frame, missing="M")), MODEL.log_likelihood(WITH_NAN))
    model = lt.fit(lt.HMM(1, lt.Categorical()), lt.Data(["a", "?", "b", "b"], missing="?")).model
    assert list(model.emission.symbols) == ["a", "b"]


@pytest.mark.parametrize("template", [MODEL, lt.structural()])
def test_saved_model_and_stream_remember_the_codes(template, tmp_path):
    lt.fit(template, lt.Data(WITH_CODE, missing=-999)).model.save(tmp_path / "model.json")
    model = lt.load(tmp_path / "model.json")
    stream = model.stream()
    for value in WITH_CODE:
        stream.update(value)
    assert_allclose([model.log_likelihood(WITH_CODE), stream.log_likelihood], model.log_likelihood(WITH_NAN))
