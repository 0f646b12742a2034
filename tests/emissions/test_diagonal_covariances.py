"""Diagonal structures agree with column-by-column models, and take memory linear in the columns."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import latentia as lt


def test_diagonal_regression_equals_independent_columns():
    rng = np.random.default_rng(0)
    table = dict(zip("abcuv", rng.normal(size=(5, 400)) + np.repeat([0, 2], 200), strict=True))
    table["a"][::7] = np.nan
    fixed = {"means": [[False, True, False]] * 2}
    means, options = np.array([[0.0] * 3, [2.0] * 3]), {"inputs": ["u", "v"], "prior": None}
    diagonal = lt.Gaussian(means, structure="diagonal", fixed=fixed, **options)
    columns = {name: lt.Gaussian([0, 2], fixed="means" if name == "b" else None, **options) for name in "abc"}
    actual, expected = (
        lt.fit(lt.HMM(2, emission), table, tol=1e-12) for emission in (diagonal, lt.Independent(columns))
    )
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=1e-9)
    assert_allclose(
        actual.model.emission.covariances[:, 1, 1], expected.model.emission["b"].covariances.ravel(), rtol=1e-4
    )


@pytest.mark.parametrize(
    "emission",
    [
        lt.Gaussian(structure="diagonal"),
        lt.StudentT(structure="spherical", tied=True),
        lt.LogNormal(structure="diagonal"),
    ],
)
def test_no_operation_allocates_a_matrix_of_the_columns(emission, tmp_path):
    def run_operations(column_count):
        y = np.random.default_rng(0).normal(size=(32, column_count)) + 10 + (np.arange(32) // 8 % 2)[:, None]
        y[::5, ::3] = np.nan
        model = lt.fit(lt.HMM(2, emission), y, starts=2, max_iter=5, tol=0).model
        model.decode(y)
        model.sample(20, seed=0)
        model.save(tmp_path / "model.json")
        assert lt.load(tmp_path / "model.json") == model

    run_operations(4)  # Compiles the kernels.
    tracemalloc.start()
    try:
        run_operations(2000)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * 2000**2
