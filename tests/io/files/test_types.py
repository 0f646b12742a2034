"""Workbooks, JSON and Parquet keep their types, and only directories below the given path are partitions."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import latentia as lt
from latentia.data.roles import DataRequirements


def resolve_source(source, **options):
    return lt.Data(source, **options).resolve_dataset(DataRequirements())


def write_typed(frame, path):
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    else:
        frame.to_json(path, orient="records")
    return path


@pytest.mark.parametrize("suffix", ["xlsx", "json"])
@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_typed_numbers_ignore_the_decimal_mark(tmp_path, suffix, options):
    frame = pd.DataFrame({"grade": "1,5", "flow": [1.125, 2.125, 3.5], "gappy": [1.125, "NA", 2.125]})
    path = write_typed(frame, tmp_path / f"a.{suffix}")
    expected = [[1.125, 1.125], [2.125, np.nan], [3.5, 2.125]]
    assert_array_equal(resolve_source(path, columns=["flow", "gappy"], **options).values, expected)


@pytest.mark.parametrize("suffix", ["xlsx", "json"])
def test_decimal_comma_among_typed_numbers_is_reported(tmp_path, suffix):
    path = write_typed(pd.DataFrame({"flow": [1.125, "1,5", 2.125]}), tmp_path / f"a.{suffix}")
    with pytest.raises(lt.DataError, match='"1,5" at row 1'):
        resolve_source(path).require_numbers()


@pytest.mark.parametrize("suffix", ["xlsx", "json"])
def test_zero_padded_strings_stay_text(tmp_path, suffix):
    path = write_typed(pd.DataFrame({"code": ["007", "7", "010"]}), tmp_path / f"a.{suffix}")
    assert resolve_source(path).levels == (("007", "010", "7"),)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_strings_are_literal_in_any_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps([{"country": c} for c in ("NA", "DE", None)]), encoding=encoding)
    dataset = resolve_source(tmp_path / "a.json", encoding=encoding)
    assert dataset.levels == (("DE", "NA"),)
    assert_array_equal(dataset.values[:, 0], [1, 0, np.nan])


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_parquet_keeps_zones_and_durations(tmp_path, unit, library):
    times = pd.date_range("2024-03-10", periods=6, freq="h", tz="America/Denver", unit=unit)
    frame = library(pd.DataFrame({"time": times, "elapsed": times - times[0]}))
    (frame.to_parquet if library is pd.DataFrame else frame.write_parquet)(tmp_path / "a.parquet")
    dataset = resolve_source(tmp_path / "a.parquet", time="time")
    assert_array_equal(dataset.times, times.tz_localize(None))
    assert_array_equal(dataset.values[:, 0], 3600 * np.arange(6))
    assert_array_equal(dataset.dt[1:], 3600)


def test_only_directories_below_the_root_are_partitions(tmp_path):
    root = tmp_path / "flow=7" / "site=elsewhere"
    for site, year in [("a%20b", 2020), ("it's", 2021)]:
        (directory := root / f"site={site}" / f"year={year}").mkdir(parents=True)
        pd.DataFrame({"flow": [year + 0.5, 1.0]}).to_parquet(directory / "0.parquet")
    dataset = resolve_source(root, by="site")
    assert dataset.keys["site"].tolist() == ["a b", "it's"]
    assert_array_equal(dataset.values, [[2020.5, 2020], [1, 2020], [2021.5, 2021], [1, 2021]])
    assert lt.Data(directory / "0.parquet").table.names == ("flow",)


@pytest.mark.parametrize("values", [[[1], [2]], [{"a": 1}, {"a": 2}]])
def test_nested_column_is_reported_by_name(tmp_path, values):
    pd.DataFrame({"nested": values}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(lt.DataError, match='Column "nested" holds'):
        resolve_source(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d.%m.%y %H:%M:%S", "%Y/%m/%d %H:%M", "%Y-%m-%d %H:%M%:z"],
)
def test_text_timestamps_match_the_dataframe(tmp_path, date_format):
    times = pd.date_range("1999-03-01", periods=700, freq="13h", tz="Europe/Berlin" if "z" in date_format else None)
    frame = pd.DataFrame({"time": times, "flow": 1.0})
    frame.assign(time=[time.to_pydatetime().strftime(date_format) for time in times]).to_csv(tmp_path / "a.csv")
    actual, expected = (resolve_source(source, time="time") for source in (tmp_path / "a.csv", frame))
    assert_array_equal(actual.times, expected.times)
    assert_array_equal(actual.dt, expected.dt)
