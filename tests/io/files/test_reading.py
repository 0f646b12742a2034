"""Irregular files read like clean ones, or raise an error that names the cause and the fix."""

import gzip
import io
import pickle
import warnings
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import get_data_path, read_dataset

import latentia as lt
from latentia.data.roles import DataRequirements
from latentia.io.files.reading import read_table

FRAME = pd.DataFrame(
    {
        "date": pd.date_range("2020-01-05", periods=12),
        "flow": [1234.5, 0.25, np.nan, -3.0, 7.125, 8.0, 1e-3, 2.5, 4.0, 6.5, 1.0, 2.0],
        "count": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8],
    }
)
CLEAN = FRAME.to_csv(index=False)
LINES = CLEAN.splitlines(keepends=True)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y", lineterminator="\r\n")


def write_file(directory, content, name="table.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def resolve_source(source, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return lt.Data(source, **options).resolve_dataset(DataRequirements())


def assert_equals_frame(source, **options):
    data = resolve_source(source, time="date", **options)
    assert_array_equal(data.values, FRAME[["flow", "count"]])
    assert_array_equal(data.times, FRAME["date"])


def format_with_dates(date_format):
    return FRAME.to_csv(index=False, date_format=date_format)


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 4),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", " , "),
    "aligned": FRAME.to_string(index=False),
    "European": EUROPEAN,
    "European thousands": EUROPEAN.replace("1234,5", "1.234,5"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("-3", "−3"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "R write.csv": FRAME.to_csv(quoting=2, na_rep="NA"),
    "R write.table": FRAME.to_csv(sep=" ", index_label=False, na_rep="NA"),
    "R write.csv2": FRAME.to_csv(sep=";", decimal=",", na_rep="NA"),
    "titles": "River report, 2020\nExported 2021-01-01\n\n" + CLEAN,
    "padded titles": "River report,,\n,,\n" + CLEAN + ",,\n,,\n",
    "blank rows": "\n" + "".join(LINES[:4]) + "\n,,\n  \n" + "".join(LINES[4:]) + "\n\n",
    "units": LINES[0] + ",m3/s,(n)\n" + "".join(LINES[1:]),
    "units everywhere": LINES[0] + "[d],[m3/s],[n]\n" + "".join(LINES[1:]),
    "footer": CLEAN + "\nSource: the gauge, at the bridge\n",
    "comments": "# made by hand\n" + "".join(LINES[:4]) + "# a pause\n" + "".join(LINES[4:]),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "capitals": LINES[0].upper() + "".join(LINES[1:]),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON Lines": FRAME.to_json(orient="records", lines=True, date_format="iso"),
    **{word: FRAME.to_csv(index=False, na_rep=word) for word in ("NA", "#N/A", "null", "-", ".")},
    **{
        how: format_with_dates(how)
        for how in ("%d/%m/%Y", "%m/%d/%y", "%Y%m%d", "%d-%b-%Y", "%B %d, %Y", "%m/%d/%Y %I:%M %p")
    },
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_irregular_file_equals_clean_file(tmp_path, name):
    assert_equals_frame(write_file(tmp_path, EQUIVALENT_FILES[name]))


def test_parquet_and_workbooks_and_pipes(tmp_path):
    FRAME.set_axis(FRAME.index[::-1].tolist()).to_parquet(tmp_path / "a [1].parquet")
    assert_equals_frame(tmp_path / "a [1].parquet")
    assert_equals_frame(read_table(io.BytesIO((tmp_path / "a [1].parquet").read_bytes())))
    book = openpyxl.Workbook()
    for row in [["River report"], [], list(FRAME), *FRAME.astype(object).where(FRAME.notna(), None).values.tolist()]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert_equals_frame(str(tmp_path / "a.xlsx"))
    book.create_sheet("Other").append([1])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(lt.DataError, match='sheet="Sheet"'):
        lt.Data(tmp_path / "a.xlsx")
    assert_equals_frame(tmp_path / "a.xlsx", sheet="Sheet")


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN + "Total,1273.876,52\n", 'labeled "Total".*skip_footer=1', {"skip_footer": 1}),
        (CLEAN + ",,52\n", "is the total.*skip_footer=1", {"skip_footer": 1}),
        (CLEAN + "12\n", "line 14 has 1 cell.*skip_footer=1", {"skip_footer": 1}),
        (("Débit\n" + CLEAN).encode("cp1252"), 'encoding="cp1252"', {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), 'encoding="utf-16"', {"encoding": "utf-16"}),
    ],
)
def test_suggested_option_resolves_error(tmp_path, content, message, options):
    path = write_file(tmp_path, content)
    with pytest.raises(lt.DataError, match=message):
        resolve_source(path, time="date")
    assert_equals_frame(path, **options)


@pytest.mark.parametrize(
    ("content", "message", "options", "values"),
    [
        ("x\n1,5\n2,25\n", 'decimal=","', {"decimal": ","}, [1.5, 2.25]),
        ("x\ty\n1,234\t1\n963\t2\n", '1234 with decimal="."', {"decimal": "."}, [1234, 963]),
        ("x;y\n1.120;1\n963;2\n", '1120 with decimal=","', {"decimal": ","}, [1120, 963]),
        ("x\n1\n\n3\n", "blank_rows=", {"blank_rows": "missing"}, [1, np.nan, 3]),
        ("x\n1\n\n3\n", "blank_rows=", {"blank_rows": "skip"}, [1, 3]),
        ("0\n1.5\n2.5\n", "header=True", {"header": True}, [1.5, 2.5]),
    ],
)
def test_ambiguous_numbers_raise(tmp_path, content, message, options, values):
    with pytest.raises(lt.DataError, match=message):
        resolve_source(write_file(tmp_path, content))
    assert_array_equal(resolve_source(tmp_path / "table.csv", **options).values[:, 0], values)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("1\n2\n3", [[1], [2], [3]]),
        ('x\n1\n""\nNA\n\n', [[1], [np.nan], [np.nan]]),
        ("1\nNA\n", [[1], [np.nan]]),
        ("wind speed\n1\n2\n", [[1], [2]]),
        ("1 2 3\n", [[1], [2], [3]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("x;y\n1.120;0,5\n963;1\n", [[1120, 0.5], [963, 1]]),
        ("x,y\nTRUE,1\nfalse,\n", [[1, 1], [0, np.nan]]),
        ("x,y\n,1\n2,3\n", [[np.nan, 1], [2, 3]]),
        ("x,y\n" + "1,2\n" * 30_000 + "1.5,2\n", [[1, 2]] * 30_000 + [[1.5, 2]]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_small_and_headerless_files(tmp_path, content, values):
    assert_array_equal(resolve_source(write_file(tmp_path, content)).values, values)


@pytest.mark.parametrize(
    "content",
    [
        "id,y\nelk,NA\nfox,1\nfox,2\nfox,3\n",
        "id,y\nelk,oops\nelk,1\nelk,2\nfox,3\n",
        "id,y\nNov 2020,1\nDec 2020,2\nJan 2021,\nFeb 2021,\n",
        "id,y\nelk,1\nfox,2\nred deer,\nowl,\n",
        "id,y\n2,2\n3,3\nN/A,\nNone,\n",
    ],
)
def test_row_with_missing_or_invalid_values_is_kept(tmp_path, content):
    data = lt.Data(write_file(tmp_path, content))
    assert (data.table.names, len(data), data.notes) == (("id", "y"), 4, ())


def test_ambiguous_day_month_order_raises(tmp_path):
    path = write_file(tmp_path, "t,x\n03/04/2020 10:00,1\n04/04/2020 11:00,2\n")
    with pytest.raises(lt.DataError, match=r'"03/04/2020 10:00" at row 0.*date_format="%d/%m/%Y"'):
        resolve_source(path, time="t")
    assert resolve_source(path, time="t", date_format="%d/%m/%Y").dt[1] == 25 * 3600


def test_daylight_saving_transition_leaves_no_gap(tmp_path):
    path = write_file(tmp_path, "t,x\n2021-03-28T01:30+01:00,1\n2021-03-28T03:30+02:00,2\n")
    assert resolve_source(path, time="t").dt[1] == 3600


def test_numerically_equal_keys_stay_distinct(tmp_path):
    path = write_file(tmp_path, "id,x\n007,1\n7,2\n1.1,3\n1.10,4\n")
    assert resolve_source(path, by="id").sequence_offsets.tolist() == [0, 1, 2, 3, 4]


def test_skipped_rows_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="1 blank row"):
        lt.Data(write_file(tmp_path, "x,y\n1,2\n,\n3,4\n"))
    assert len(lt.Data(tmp_path / "table.csv", blank_rows="missing")) == 3
    with pytest.warns(UserWarning, match='above the table, from "x"'):
        lt.Data(write_file(tmp_path, "x\noops\n1\n2\n"))
    assert "River report" in lt.Data(write_file(tmp_path, EQUIVALENT_FILES["titles"])).notes[0]
    assert np.isnan(resolve_source(write_file(tmp_path, "x\n1\n-999.0\n"), missing=-999).values[1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "empty"),
        ("a,b\n1,2\n3,4\n5\n6,7\n", "line 4 has 1 cell"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "line 4 has 3 cell"),
        ('a,b\n1,2\n3,4\n5,"6\n7,8\n', "quote"),
        ("a,b\n1,x\n3,4\n5,6\n7,8\n", '"b" has "x" at row 0'),
        ("a,b\n1,-\n3,4\n5,6\n7,1_0\n8,9\n", '"b" has "1_0" at row 3'),
        (gzip.compress(CLEAN.encode())[:-20], "ended before"),
        (b"PAR1 cut short", "Cannot read"),
        (b"PK\x03\x04 cut short", "damaged workbook"),
        (b"\x93NUMPY cut short", "not a complete array"),
        ('{"a": 1}\n{"a": ', "Cannot read"),
        (FRAME.to_json(date_format="iso"), "one JSON object for each row"),
        (">one\n>two\nAC\n", '"one" has no letters'),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_corrupt_file_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(lt.DataError, match=message):
        resolve_source(write_file(tmp_path, content)).require_numbers()


def test_names_are_never_read_as_sql_or_patterns(tmp_path):
    write_file(tmp_path, "x\n9\n", "it's a.csv")
    frame = pd.DataFrame({'a"; drop': [1.5, 2], "<script>": [3, 4], "=1+1": [5, 6], "it's": [7, 8]})
    for content in (frame.to_csv(index=False), frame.to_json(orient="records", lines=True), frame.to_parquet()):
        data = resolve_source(write_file(tmp_path, content, "it's ?.csv"))
        assert data.columns == tuple(frame)
        assert_array_equal(data.values, frame)


def test_file_name_is_not_treated_as_symbols(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = lt.HMM(1, lt.Categorical([[0.1, 0.2, 0.3, 0.4]], symbols="ACGT"), [[1]], [1])
    write_file(tmp_path, ">one\r\nGa\r\nT\r\n>two x\r\nC\r\n", "two.fa")
    write_file(tmp_path, ">one\nTTTT\n", "GATC")
    assert model.log_likelihood("two.fa") == model.log_likelihood("GATC") == pytest.approx(np.log(0.0024))
    assert model.log_likelihood(lt.Data("GATC")) == pytest.approx(4 * np.log(0.4))
    assert resolve_source("two.fa").sequence_offsets.tolist() == [0, 3, 4]
    with pytest.raises(lt.DataError, match=r"no file absent\.csv"):
        model.log_likelihood("absent.csv")


def test_npy_and_pickling(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(3))
    assert_array_equal(resolve_source(tmp_path / "a.npy").values, np.eye(3))
    copy = pickle.loads(pickle.dumps(lt.Data(write_file(tmp_path, EUROPEAN), time="date")))
    assert_array_equal(copy.resolve_dataset(DataRequirements()).values, FRAME[["flow", "count"]])


@pytest.mark.parametrize(
    ("raw", "columns", "reference", "reference_columns"),
    [
        ("LP5.DAT", [0, 1], "tang_laser.csv", ["time", "intensity"]),
        ("earthquakes.txt", None, "earthquakes.csv", ["count"]),
        ("datatraining.txt", ["temperature", "co2"], "occupancy.csv", ["Temperature", "CO2"]),
        ("seattleWeather_1948-2017.csv", ["amount_of_precipitation"], "seattle_weather.csv", ["precip_in"]),
    ],
)
def test_published_files_equal_their_cleaned_versions(raw, columns, reference, reference_columns):
    expected = read_dataset(reference)
    expected = expected[expected["part"] == "train"] if "part" in expected else expected
    assert_allclose(
        resolve_source(get_data_path(f"raw/{raw}"), columns=columns).values, expected[reference_columns], rtol=1e-9
    )


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "gzipped parquet"])
def test_names_that_differ_only_in_case_are_two_columns(tmp_path, kind):
    frame = pd.DataFrame({"t": [1, 2], "T": [20.5, np.nan], "t_2": [5, 6]})
    text = frame.to_csv(index=False) if kind == "csv" else frame.to_json(orient="records", lines=True)
    content = {"parquet": frame.to_parquet(), "gzipped parquet": gzip.compress(frame.to_parquet())}.get(kind, text)
    data = resolve_source(write_file(tmp_path, content))
    assert data.columns == tuple(frame)
    assert_array_equal(data.values, frame)


@pytest.mark.parametrize(
    ("content", "missing"),
    [('{"y": 1.5}\n{"y": -999}\n', -999), ("y\n1.5\n1E30\n", 1e30), ("y;x\n1,5;1\n-99,90;2\n", "-99,9")],
)
def test_numeric_missing_code_matches_any_format(tmp_path, content, missing):
    assert_array_equal(resolve_source(write_file(tmp_path, content), missing=missing).values[:, 0], [1.5, np.nan])


@pytest.mark.parametrize("zone", ["Europe/Berlin", "-03:30", "+01:00", "UTC"])
def test_parquet_keeps_the_wall_clock(tmp_path, zone):
    frame = pd.DataFrame({"t": pd.date_range("2021-03-28", periods=4, freq="h", tz=zone), "y": 1.0})
    actual, expected = (
        resolve_source(write_file(tmp_path, frame.to_parquet()), time="t"),
        resolve_source(frame, time="t"),
    )
    assert_array_equal(actual.times, expected.times)
    assert_array_equal(actual.dt, [0, 3600, 3600, 3600])


def test_long_decimal_keys_in_parquet_stay_distinct(tmp_path):
    frame = pd.DataFrame({"id": [Decimal(10**20), Decimal(10**20 + 1)], "y": 1.0})
    assert resolve_source(write_file(tmp_path, frame.to_parquet()), by="id").keys["id"].tolist() == [10**20, 10**20 + 1]


def test_unusual_headers_do_not_affect_format_detection(tmp_path):
    assert resolve_source(write_file(tmp_path, ">5mm,y\n1,2\n3,4\n")).columns == (">5mm", "y")
    assert len(resolve_source(write_file(tmp_path, "".join(f'{{"k{i}": 1}}\n' for i in range(210)))).columns) == 210


def test_no_parquet_column_is_dropped(tmp_path):
    frame = pd.DataFrame({"a": [1.5, 2], "": [3, 4]})
    data = resolve_source(write_file(tmp_path, frame.to_parquet()))
    assert data.columns == ("a", "")
    assert_array_equal(data.values, frame)
    pq.write_table(pa.table([[1, 2], [3, 4]], names=["a", "a"]), tmp_path / "twice")
    with pytest.raises(lt.DataError, match='two columns named "a"'):
        lt.Data(tmp_path / "twice")


def test_column_named_v_does_not_affect_text(tmp_path):
    frame = pd.DataFrame({"v": [2, np.nan, 1], "word": ["b", "a", None]})
    data = resolve_source(write_file(tmp_path, frame.to_parquet()), columns="word")
    assert data.levels == (("a", "b"),)
    assert_array_equal(data.values[:, 0], [1, 0, np.nan])


def test_a_brace_does_not_make_text_json(tmp_path):
    assert resolve_source(write_file(tmp_path, "{x},y\n1,2\n3,4\n")).columns == ("{x}", "y")
