"""Property: a random table gives the same result from a file in any format as from the dataframe."""

import decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import latentia as lt
from latentia.data.roles import DataRequirements

SYMBOLS = ["fog, light", 'hail "large"', "rain\nshowers", "sun", "évaporation"]
NUMERIC_DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "bool", "Int32", "Float64", "boolean"),
]
ZONES = [None, "UTC", "America/Denver", "Asia/Kolkata", "Australia/Lord_Howe"]


def generate_table(rng, row_count, numeric_dtypes):
    """Return a table with interleaved sequences, missing values and columns in random order."""
    columns = {}
    for dtype in numeric_dtypes:  # Multiples of 1/8 are exact in every dtype and format.
        values = rng.integers(0, 2 if "bool" in dtype else 100, row_count) / (8 if "loat" in dtype else 1)
        series = pd.Series(values).astype(dtype)
        is_nullable = dtype[0].isupper() or dtype in ("float32", "float64", "boolean")
        columns[f"{dtype} value" + "s" * dtype[0].isupper()] = (
            series.mask(rng.random(row_count) < 0.1) if is_nullable else series
        )
    weather = pd.Series(rng.choice(SYMBOLS, row_count)).mask(rng.random(row_count) < 0.05)
    seconds = pd.to_timedelta(rng.integers(1, 2 * 10**7 // row_count + 2, row_count).cumsum(), unit="s")
    times = (pd.Timestamp("2023-02-20", tz="UTC") + seconds).tz_convert(rng.choice(ZONES))
    columns |= {
        "weather": weather.astype(rng.choice(["str", "category"]).item()),
        "site": rng.choice(["007", "7", "north"], row_count),
        "time": times.as_unit(rng.choice(["ms", "us", "ns"]).item()),
        "flow": rng.normal(size=row_count).round(6),
    }
    return pd.DataFrame({name: columns[name] for name in rng.permutation(list(columns)).tolist()})


def format_times(frame):
    return frame.assign(time=[time.isoformat() for time in frame["time"]])


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", na_rep="NA"),
    "european.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-8-sig"),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False, lineterminator="\r\n"),
    "json": lambda frame, path: format_times(frame).to_json(path, orient="records"),
    "jsonl": lambda frame, path: format_times(frame).to_json(path, orient="records", lines=True),
    "xlsx": lambda frame, path: (format_times(frame) if frame["time"].dt.tz else frame).to_excel(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=len(frame) // 7 + 1),
    "polars.parquet": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
}


def save_model():
    emission = lt.Independent(
        {
            "flow": lt.Gaussian([-0.5, 0.5], [1, 1]),
            "weather": lt.Categorical([[0.1, 0.2, 0.3, 0.3, 0.1], [0.3, 0.1, 0.1, 0.2, 0.3]], symbols=SYMBOLS),
        }
    )
    (model := lt.HMM(2, emission, [[0.8, 0.2], [0.3, 0.7]], [0.6, 0.4])).save("model.json")
    return model


def assert_equivalent(run_cli, frame, path):
    """Compare the loaded dataset in Python, and the command line's output row by row."""
    roles = {"columns": [name for name in frame if name not in ("site", "time")], "by": "site", "time": "time"}
    actual, expected = (lt.Data(source, **roles).resolve_dataset(DataRequirements()) for source in (path, frame))
    assert actual.levels == expected.levels
    assert actual.keys["site"].tolist() == expected.keys["site"].tolist()
    for field in ("values", "sequence_offsets", "times", "dt"):
        assert_array_equal(getattr(actual, field), getattr(expected, field), err_msg=field)

    expected_probs = save_model().smooth(lt.Data(frame, by="site")).probs
    run_cli(f"smooth model.json {path} --by site --out out.parquet")
    output = pd.read_parquet("out.parquet")
    assert_allclose(output[["prob_0", "prob_1"]], expected_probs, rtol=1e-9)
    assert_array_equal(output["flow"], frame["flow"])
    assert (output["site"] == frame["site"]).all()


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("seed", range(3))
def test_random_table(run_cli, suffix, seed):
    rng = np.random.default_rng([seed, len(suffix)])
    frame = generate_table(rng, int(rng.integers(20, 400)), NUMERIC_DTYPES)
    WRITERS[suffix](frame, path := Path(f"table.{suffix}"))
    assert_equivalent(run_cli, frame, path)


@pytest.fixture(scope="module")
def large_frame():
    frame = generate_table(np.random.default_rng(1), 500_000, ["Int32"])
    return frame.assign(time=frame["time"].dt.tz_localize(None).sort_values(ignore_index=True))


@pytest.mark.parametrize("method", ["write_csv", "write_ndjson", "write_parquet"])
def test_table_that_is_scanned_on_several_threads(run_cli, large_frame, method):
    getattr(pl.from_pandas(large_frame), method)(path := Path("table.data"))
    lt.set_threads(4)
    assert_equivalent(run_cli, large_frame, path)


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "float32", ">f8", "longdouble", "bool", "m8[ms]"])
def test_npy_array(run_cli, model, dtype):
    np.save("table.npy", array := np.random.default_rng(0).integers(0, 6, 50).astype(dtype))
    run_cli("smooth model.json table.npy --out out.parquet")
    assert_allclose(pd.read_parquet("out.parquet")[["prob_0", "prob_1"]], model.smooth(array).probs)


@pytest.fixture
def typed_frame():
    times = pd.date_range("2024-03-10 00:00:00.123456789", periods=5, freq="h", tz="America/Denver", unit="ns")
    columns = {"y": [0.5, 4, 5, 0, 1], "day": times.date, "clock": times.time, "list": [[1, 2]] * 5, "bytes": b"a"}
    for unit in ("ms", "us", "ns"):
        columns |= {f"zoned {unit}": times.as_unit(unit), f"naive {unit}": times.as_unit(unit).tz_localize(None)}
        columns[f"duration {unit}"] = pd.Series((times - times[0]).as_unit(unit)).shift()
    columns |= {"category": pd.Categorical(list("babab")), "half": np.float16(1.5), "price": decimal.Decimal("1.25")}
    return pd.DataFrame(columns | {"offset": times.tz_convert("-03:30"), "null": None})


def test_parquet_output_keeps_every_input_type(run_cli, model, typed_frame):
    typed_frame.to_parquet("pandas.parquet")
    pl.from_pandas(typed_frame.drop(columns="offset")).write_parquet("polars.parquet")
    assert "Warning" not in run_cli("decode model.json pandas.parquet --out pandas_out.parquet").stderr
    run_cli("decode model.json polars.parquet --out polars_out.parquet")
    pd.testing.assert_frame_equal(
        *(pq.read_table(f"{name}.parquet").to_pandas()[list(typed_frame)] for name in ("pandas_out", "pandas")),
        check_categorical=False,
    )
    actual, expected = pl.read_parquet("polars_out.parquet").drop("state"), pl.read_parquet("polars.parquet")
    assert actual.schema == expected.schema
    assert actual.equals(expected)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_text_output_has_utc_offsets_and_seconds(run_cli, model, typed_frame, suffix):
    typed_frame.to_parquet("in.parquet")
    run_cli(f"decode model.json in.parquet --out out.{suffix}")
    output = pl.read_csv("out.csv") if suffix == "csv" else pl.read_ndjson("out.jsonl")
    for name in ("zoned ns", "zoned us", "offset"):
        assert output[name].to_list() == [str(time) for time in typed_frame[name]]
    assert output["duration ms"].to_list() == output["duration ns"].to_list() == [None, 0, 3600, 7200, 10800]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_forecast_times_keep_their_zone(run_cli, model, suffix):
    times = pd.date_range("2024-11-02 20:00", periods=8, freq="h", tz="America/Denver")
    pd.DataFrame({"time": times[:5], "y": 1.0}).to_parquet("in.parquet")
    run_cli(f"forecast model.json in.parquet --time time --steps 3 --out out.{suffix}")
    if suffix == "csv":
        assert pd.read_csv("out.csv")["time"].tolist() == [time.isoformat() for time in times[5:]]
    else:
        assert pd.read_parquet("out.parquet")["time"].map(str).tolist() == list(map(str, times[5:]))


@pytest.mark.parametrize(("suffix", "code"), [("csv", -999), ("parquet", -999), ("xlsx", -999), ("csv", "ERR")])
def test_model_remembers_missing_codes(run_cli, frame, suffix, code):
    expected = frame.assign(y=frame["y"].mask(frame.index % 9 == 4), time=frame["day"]).drop(columns=["id", "day"])
    WRITERS[suffix](expected.assign(y=[code if np.isnan(y) else y for y in expected["y"]]), path := f"in.{suffix}")
    message = run_cli(f"fit {path} --states 2", 2).stderr
    assert "--missing" in message
    assert "lt." not in message
    run_cli(f"fit {path} --states 2 --starts 1 --missing={code} --out model.json")
    run_cli(f"smooth model.json {path} --out out.csv")
    assert_allclose(pd.read_csv("out.csv")["prob_0"], lt.load("model.json").smooth(expected).probs[:, 0])


def test_fasta_results_have_record_names_and_positions(run_cli):
    Path("dna.fa").write_text(">chr2 first\nAAAG\nG\n>chr1\nGGA\n")
    emission = lt.Categorical([[0.99, 0.01], [0.01, 0.99]], symbols="AG")
    lt.HMM(2, emission, [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5]).save("model.json")
    lines = run_cli("decode model.json dna.fa").stdout.splitlines()
    assert [lines[0], *lines[5:7]] == ["record,position,symbol,state", "chr2,5,G,1", "chr1,1,G,1"]
    run_cli("decode model.json dna.fa --segments --out out.csv")
    segments = pd.read_csv("out.csv")[["record", "start_position", "end_position"]]
    assert segments.values.tolist() == [["chr2", 1, 3], ["chr2", 4, 5], ["chr1", 1, 2], ["chr1", 3, 3]]
