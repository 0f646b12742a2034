"""Every model × every operation × every form of data. A cell obeys an invariance, or is in its case's `rejections`."""

import pickle
import re
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from model_cases import CASES, ROW_COUNT, create_table
from numpy.testing import assert_allclose, assert_array_equal

import latentia as lt
from latentia.reporting.plots.dispatch import list_plots

pytestmark = [
    pytest.mark.filterwarnings("ignore::latentia.FitWarning"),
    pytest.mark.parametrize("name", CASES),
]

TABLE = create_table()
SPLIT = 30  # The length of the first of two sequences.
FIT_OPTIONS = {"starts": 1, "tol": 1e-6}


def to_matrix(result):
    """Return a result's numeric columns, other than the keys of its rows."""
    columns = {name: values for name, values in result.get_columns().items() if name not in ("id", "day", "sequence")}
    return np.column_stack(list(columns.values())).astype(float)


# Each maps a model and data to an array with one row per row of the data.
ROW_OPERATIONS = {
    "filter": lambda model, data: to_matrix(model.filter(data)),
    "smooth": lambda model, data: to_matrix(model.smooth(data)),
    "decode": lambda model, data: to_matrix(model.decode(data)),
    "decode_n_best": lambda model, data: to_matrix(model.decode_n_best(data, 2)[0]),
    "predictive": lambda model, data: to_matrix(model.predictive(data)),
    "residuals": lambda model, data: to_matrix(model.residuals(data)),
    "sample_states": lambda model, data: model.sample_states(data, 2, seed=0).swapaxes(0, 1),
}


def create_columns(case, rows=slice(None)):
    """Return the case's columns, with a missing row and a row whose first cell is missing."""
    table = case.select_columns(TABLE)
    table[case.columns[0]][[7, 35]] = np.nan
    for name in case.columns[1:]:
        table[name][[7, 35] if case.model.requirements.reads_log_likelihoods else 35] = np.nan
    return {name: column[rows] for name, column in table.items()}


def create_data(case, rows=slice(None)):
    return case.create_data(create_columns(case, rows))


def create_equivalent_data(case):
    """Yield the same rows as a pandas frame with dates, a Polars frame and, if no input needs a name, an array."""
    columns = create_columns(case)
    reads_time_steps = "dt" in getattr(case.model, "row_arguments", ())
    yield case.create_data(pd.DataFrame(columns, index=None if reads_time_steps else TABLE["day"]))
    yield case.create_data(pl.DataFrame(columns, nan_to_null=True))
    if not case.inputs:
        yield np.column_stack(list(columns.values()))


def create_two_sequences(case):
    """Return two sequences with interleaved rows, and the index of each row in their concatenation."""
    order = np.argsort(np.r_[:SPLIT, : ROW_COUNT - SPLIT], kind="stable")
    frame = pd.DataFrame(create_columns(case) | {"id": np.where(np.arange(ROW_COUNT) < SPLIT, "a", "b")})
    return case.create_data(frame.iloc[order], by="id"), order


def reload_value(value, case, directory):
    value.save(directory / "saved.json")
    return lt.load(directory / "saved.json", case.functions)


@cache
def fit_case(name):
    return lt.fit(CASES[name].model, create_data(CASES[name]), **FIT_OPTIONS)


@pytest.mark.parametrize("operation", ROW_OPERATIONS)
def test_row_results_do_not_depend_on_the_container(name, operation):
    case, compute_rows = CASES[name], ROW_OPERATIONS[operation]
    with case.expect_outcome(operation):
        expected = compute_rows(case.model, create_data(case))
        assert len(expected) == ROW_COUNT
        assert np.isfinite(expected[10:30]).all()
        for data in create_equivalent_data(case):
            assert_allclose(compute_rows(case.model, data), expected, rtol=1e-9)


@pytest.mark.parametrize("operation", ROW_OPERATIONS)
def test_row_results_of_two_sequences_equal_those_of_each(name, operation):
    case, compute_rows = CASES[name], ROW_OPERATIONS[operation]
    data, order = create_two_sequences(case)
    with case.expect_outcome(operation):
        actual = compute_rows(case.model, data)[order.argsort()]
        parts = [compute_rows(case.model, create_data(case, rows)) for rows in (slice(SPLIT), slice(SPLIT, None))]
        expected = np.concatenate(parts)
        assert_array_equal(np.isfinite(actual), np.isfinite(expected))
        # The second sequence gets other random numbers, which also spread the residuals of discrete values.
        if operation == "sample_states" or (operation == "residuals" and case.columns[0] in ("count", "flag")):
            assert np.corrcoef(*(array[np.isfinite(array)] for array in (actual, expected)))[0, 1] > 0.5
        elif case.is_stochastic or (name, operation) == ("poisson_structural", "smooth"):
            assert np.nanmean(abs(actual - expected)) < 0.25 * np.nanstd(expected)
        else:
            assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


def test_likelihoods_agree(name):
    case = CASES[name]
    model, expected = case.model, case.model.log_likelihood(create_data(case))
    for data in create_equivalent_data(case):
        assert model.log_likelihood(data) == pytest.approx(expected)
    parts = [model.log_likelihood(create_data(case, rows)) for rows in (slice(SPLIT), slice(SPLIT, None))]
    data, tolerance = create_two_sequences(case)[0], 0.05 if case.is_stochastic else 1e-9
    assert model.log_likelihood(data) == pytest.approx(sum(parts), rel=tolerance)
    assert_allclose(model.score_sequences(data), parts, rtol=tolerance)


def test_trailing_missing_row_is_a_forecast(name):
    case = CASES[name]
    extended = {key: np.r_[column, 1 if key in case.inputs else np.nan] for key, column in create_columns(case).items()}
    model, data, extended_data = case.model, create_data(case), case.create_data(extended)
    if name != "final":  # Final weights apply to the last row, whether or not it is missing.
        assert model.log_likelihood(extended_data) == pytest.approx(model.log_likelihood(data))
    with case.expect_outcome("forecast"):
        forecast, prediction = model.forecast(data, **case.create_horizon(1)), model.predictive(extended_data)
        tolerance = 0.1 if case.is_stochastic or name == "poisson_structural" else 1e-9
        assert_allclose(forecast.means[0], prediction.means[-1], rtol=tolerance)


def test_forecasts_of_two_sequences_equal_those_of_each(name):
    case = CASES[name]
    horizon = case.create_horizon(3)
    with case.expect_outcome("forecast"):
        parts = [case.model.forecast(create_data(case, rows), **horizon) for rows in (slice(SPLIT), slice(SPLIT, None))]
        if case.inputs:
            horizon = {"future": case.create_horizon(6)["future"] | {"id": np.repeat(["a", "b"], 3)}}
        forecast = case.model.forecast(create_two_sequences(case)[0], **horizon)
        assert list(forecast.to_frame()["id"]) == ["a"] * 3 + ["b"] * 3
        errors = forecast.means - np.concatenate([part.means for part in parts])
        assert (abs(errors) <= 0.25 * np.sqrt(forecast.variances)).all()  # Some forecasts are simulated.
        assert forecast.sample(5, seed=0).shape == (5, 6, len(case.columns))


def test_sample_is_repeatable_and_can_be_scored(name):
    case = CASES[name]
    rows = case.create_horizon(12).popitem()[1]
    with case.expect_outcome("sample"):
        sample = case.model.sample(rows, seed=0)
        assert_array_equal(to_matrix(case.model.sample(rows, seed=0)), to_matrix(sample))
        table = dict(zip(case.columns, sample.observations.T, strict=True)) | (rows if case.inputs else {})
        assert np.isfinite(case.model.log_likelihood(case.create_data(table)))


def test_saved_stream_continues_like_the_filter(name, tmp_path):
    case = CASES[name]
    stream = reload_value(case.model.stream(), case, tmp_path)
    stream.update(create_data(case, slice(SPLIT)))
    stream = reload_value(stream, case, tmp_path)
    columns = create_columns(case)
    stream.update({key: column[SPLIT] for key, column in columns.items()})
    actual = to_matrix(stream.update(create_data(case, slice(SPLIT + 1, None))))
    expected = to_matrix(case.model.filter(create_data(case)))[SPLIT + 1 :]
    assert_allclose(actual[:-1], expected[:-1], rtol=1e-7, atol=1e-12)  # A stream applies no final weights.
    with case.expect_outcome("forecast"):
        horizon = case.create_horizon(1)
        tolerance = 0.1 if case.is_stochastic or name == "poisson_structural" else 1e-7
        assert_allclose(
            stream.forecast(**horizon).means, case.model.forecast(create_data(case), **horizon).means, tolerance
        )


def test_saved_model_is_equal(name, tmp_path):
    case = CASES[name]
    loaded = reload_value(case.model, case, tmp_path)
    assert loaded == case.model
    assert loaded.log_likelihood(create_data(case)) == case.model.log_likelihood(create_data(case))


def test_fit_improves_the_likelihood_and_can_be_saved(name, tmp_path):
    case = CASES[name]
    with case.expect_outcome("fit"):
        fit, data = fit_case(name), create_data(case)
        assert fit.log_likelihood >= case.model.log_likelihood(data) - case.is_stochastic
        assert fit.model.log_likelihood(data) == pytest.approx(
            fit.log_likelihood, abs=3 if case.is_stochastic else 1e-6
        )
        assert reload_value(fit.model, case, tmp_path) == fit.model
        if not case.functions:
            assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


def test_standard_errors_agree(name):
    case = CASES[name]
    with case.expect_outcome("fit", "parameters"):
        table = (fit := fit_case(name)).parameters()
        regular = table[table["standard_error"] > 0]
        assert len(regular) and ((regular["low"] < regular["estimate"]) & (regular["estimate"] < regular["high"])).all()
        with case.expect_outcome("parameter_covariance"):
            assert_allclose(np.sqrt(np.diag(fit.parameter_covariance())), table["standard_error"], rtol=1e-4)


def test_checkpoint_reproduces_the_fit(name, tmp_path):
    case = CASES[name]
    with case.expect_outcome("fit", "checkpoint"):
        options = FIT_OPTIONS | {"checkpoint": tmp_path / "checkpoint.json"}
        lt.fit(case.model, create_data(case), max_iter=2, **options)
        for _ in range(2):
            resumed = lt.fit(case.model, create_data(case), **options)
            assert resumed.log_likelihood == pytest.approx(fit_case(name).log_likelihood, abs=1e-3)


def test_select_and_fit_many_reproduce_the_fit(name):
    case = CASES[name]
    with case.expect_outcome("fit"):
        expected = fit_case(name)
        with case.expect_outcome("select"):
            ranking = lt.select([case.model], create_data(case), **FIT_OPTIONS)
            assert ranking.best.model == expected.model
            assert np.isfinite(ranking.scores[0]) and ranking.labels[0] in repr(ranking)
        table = pd.DataFrame(create_columns(case) | {"id": "a"})
        fits = lt.fit_many(case.model, case.create_data(table, by="id"), **FIT_OPTIONS)
        assert fits["a"].log_likelihood == expected.log_likelihood


def test_backtest_matches_the_forecasts(name):
    case, start = CASES[name], ROW_COUNT - 3
    horizon = {"future": {key: TABLE[key][start : start + 2] for key in case.inputs}} if case.inputs else {"steps": 2}
    with case.expect_outcome("backtest"):
        table = lt.run_backtest(case.model, create_data(case), 2, start=start, stride=3, details=True)
        forecast = case.model.forecast(create_data(case, slice(start)), **horizon)
        assert (abs(table["mean"] - forecast.means.ravel()) < 0.15 * np.sqrt(forecast.variances.ravel())).all()


def test_posterior_can_be_saved_and_averaged(name, tmp_path):
    case, data = CASES[name], create_data(CASES[name])
    with case.expect_outcome("sample_posterior"):
        posterior = lt.sample_posterior(case.model, data, draws=10, chains=1, warmup=100)
        loaded = reload_value(posterior, case, tmp_path)
        assert loaded == posterior and repr(loaded) == repr(posterior)
        assert np.isfinite(to_matrix(loaded.smooth(data, n=2))).all()
        with case.expect_outcome("forecast"):
            assert np.isfinite(loaded.forecast(data, n=2, **case.create_horizon(1)).means).all()


def test_degenerate_data_gives_a_result_or_a_clear_error(name):
    case = CASES[name]
    model, columns = case.model, case.select_columns(TABLE, slice(12))
    operations = [
        lambda data: model.smooth(data),
        lambda data: model.stream().update(data),
        lambda data: model.forecast(data, **case.create_horizon(1)),
        lambda data: lt.fit(model, data, starts=1, max_iter=1).model.filter(data),
    ]
    sources = [
        case.create_data(case.select_columns(TABLE, slice(1))),
        case.create_data(columns, lengths=[1] * 12),
        case.create_data(columns | {key: np.full(12, np.nan) for key in case.columns}),
        case.create_data(columns | {key: np.ones(12) for key in case.columns}),
    ]
    for data, operation in product(sources, operations[: 3 if case.is_stochastic else 4]):
        with suppress(lt.LatentiaError):
            has_nan = np.isnan(to_matrix(operation(data))).any()
            assert not has_nan or name == "poisson_structural"  # A count with a diffuse level has no predictive mean.
    for table in (case.select_columns(TABLE, slice(0)), columns | {case.columns[0]: np.full(12, np.inf)}):
        with pytest.raises(lt.DataError):
            model.filter(case.create_data(table))


def test_absurd_sizes_are_rejected(name):
    case, data = CASES[name], create_data(CASES[name])
    operations = [
        lambda: case.model.forecast(data, steps=10**7),
        lambda: case.model.forecast(data, **case.create_horizon(1)).sample(10**9),
        lambda: case.model.sample(10**9),
        lambda: case.model.sample_states(data, 10**8),
    ]
    for operation in operations:
        with pytest.raises(lt.ModelError, match="past the limit"):
            operation()


def test_damaged_stream_file_is_rejected(name, tmp_path):
    case, path = CASES[name], tmp_path / "stream.json"
    (stream := case.model.stream()).update(create_data(case, slice(10)))
    stream.save(path)
    text = path.read_text()
    for damaged in (text[: len(text) // 2], text.replace('"n_rows": 10', '"n_rows": 9')):
        path.write_text(damaged)
        with pytest.raises(lt.ModelError, match=r"truncated|checksum"):
            lt.load(path, case.functions)


def test_every_listed_plot_is_drawn_or_explained(
    name,
):
    case, data = CASES[name], create_data(CASES[name])
    subjects = {
        "fit": lambda: fit_case(name),
        "filter": lambda: case.model.filter(data),
        "forecast": lambda: case.model.forecast(data, **case.create_horizon(3)),
        "sample": lambda: case.model.sample(case.create_horizon(12).popitem()[1], seed=0),
    }
    for operation in subjects.keys() - case.rejections.keys():
        subject = subjects[operation]()
        assert repr(subject)
        for index, factory in enumerate(list_plots(subject).values()):
            try:
                factory(None).panels[-1](Figure().subplots())
            except lt.LatentiaError as error:  # The default plot must work.
                assert index and re.search("future values|two states|no distribution", str(error))
