import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import create_random_hmm, simulate_two_levels

import latentia as lt
from latentia.data.roles import DataRequirements, Roles
from latentia.io.data import resolve_dataset

MODEL = create_random_hmm(np.random.default_rng(0), 2, 2)
Y = np.rint(abs(MODEL.sample(40, seed=0).observations) * 2)


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda y, dtype=dtype: y.astype(dtype) for dtype in ("u1", ">i2", "f2", "f4", "i8", object)),
        np.asfortranarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda y: pd.DataFrame(y, columns=["a", "b"]).astype("Int64"),
        lambda y: pl.DataFrame(y, schema=["a", "b"]).lazy(),
        lambda y: {"a": y[:, 0], "b": list(y[:, 1])},
        lambda y: lt.Data(np.c_[y[:, ::-1], y], columns=[1, 0]),
    ],
)
def test_every_container_gives_the_same_likelihood(convert):
    assert MODEL.log_likelihood(convert(Y)) == MODEL.log_likelihood(Y)


def test_nulls_and_masks_are_missing_cells():
    incomplete = np.where(np.arange(80).reshape(40, 2) % 7 == 0, np.nan, Y)
    forms = (
        np.ma.array(Y, mask=np.isnan(incomplete)),
        pd.DataFrame(incomplete).astype("Int64"),
        pl.DataFrame(incomplete, nan_to_null=True),
        np.where(np.isnan(incomplete), None, Y).tolist(),
    )
    assert {MODEL.log_likelihood(form) for form in forms} == {MODEL.log_likelihood(incomplete)}


@pytest.mark.parametrize("library", [pd, pl])
def test_interleaved_groups_return_in_input_order(library):
    groups = np.random.default_rng(0).choice(["u", "v", "w"], 40)
    frame = library.DataFrame({"id": groups, "a": Y[:, 0], "b": Y[:, 1]})
    result = MODEL.smooth(lt.Data(frame, by="id"))
    for name in "uvw":
        assert_allclose(result.probs[groups == name], MODEL.smooth(Y[groups == name]).probs, atol=1e-12)
    assert isinstance(result.to_frame(), library.DataFrame)


def test_a_fitted_model_finds_its_columns_by_name():
    y = simulate_two_levels()[0]
    frame = pd.DataFrame({"id": np.arange(200) // 50, "a": y, "b": y[::-1] ** 2}, index=np.arange(200) * 3)
    fit = lt.fit(lt.HMM(2, lt.Gaussian()), lt.Data(frame, by="id"))
    shuffled = frame.assign(note="x")[["b", "note", "id", "a"]]
    assert fit.model.log_likelihood(shuffled) == pytest.approx(fit.log_likelihood, abs=1e-9)
    assert_array_equal(fit.model.decode(shuffled).to_frame().index, frame.index)
    with pytest.raises(lt.DataError, match='no column "b"'):
        fit.model.decode(frame.drop(columns="b"))


@pytest.mark.parametrize(("frequency", "step"), [("D", "1d"), ("15min", pd.Timedelta("15min")), ("ME", "month")])
def test_skipped_steps_are_missing_rows(frequency, step):
    kept = np.arange(40) % 7 != 3
    frame = pd.DataFrame(
        {
            "t": pd.date_range("2021-03-20", periods=40, freq=frequency, tz="Europe/Paris"),
            "a": Y[:, 0],
            "b": Y[:, 1],
        }
    )
    expected = MODEL.smooth(np.where(kept[:, None], Y, np.nan)).probs[kept]
    assert_allclose(MODEL.smooth(lt.Data(frame[kept], time="t", step=step)).probs, expected, atol=1e-12)


def test_strings_are_sequences_of_characters():
    model = lt.HMM(1, lt.Categorical([[0.1, 0.2, 0.3, 0.4]], symbols="ACGT", missing="N"), [[1]], [1])
    for data in (
        "GANT",
        ["GA", "NT"],
        list("GANT"),
        pd.Series(["G", "A", None, "T"]),
        pl.Series(["G", "A", None, "T"]),
    ):
        assert model.log_likelihood(data) == pytest.approx(np.log(0.3 * 0.1 * 0.4))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: [], "empty"),
        (lambda: pd.DataFrame({"a": [], "b": []}), "empty"),
        (lambda: [Y, Y[:0]], "Sequence 1 is empty"),
        (lambda: np.where(np.arange(80).reshape(40, 2) == 35, np.inf, Y), "Column 1 has inf at row 17"),
        (lambda: pd.DataFrame({"a": [1, 2, 3], "b": ["1.5", "2", "n/a?"]}), r'"b" has "n/a\?" at row 2'),
        (lambda: [[1, 2], [3, "x"]], 'Column 1 has "x" at row 1'),
        (lambda: Y[:, :1], r"2 column\(s\), but the data has 1"),
        (lambda: [[1, 2], [3]], "differ in length"),
        (lambda: [Y, Y[:, :1]], "share their columns"),
        (lambda: Y + 1j, "real numbers"),
        (lambda: lt.Data(Y, lengths=[10, 10]), "sum to the data's 40 rows"),
        (lambda: lt.Data(Y, time=abs(np.arange(40) - 5)), "backwards at row 1"),
        (lambda: lt.Data(Y, time=np.arange(40) / 2, step=1), "integer number of steps"),
        (lambda: lt.Data(Y, by=np.full(40, np.nan)), "no value at row 0"),
    ],
)
def test_bad_data_is_rejected_with_its_cause(data, message):
    with pytest.raises(lt.DataError, match=message):
        MODEL.log_likelihood(data())


def test_a_bad_count_is_found_in_long_data(any_tiles):
    counts = np.ones(3000)
    counts[[1717, 2500]] = -3
    with pytest.raises(lt.DataError, match='Column "count" has -3 at row 1717, but Poisson needs'):
        lt.fit(lt.HMM(2, lt.Poisson([1, 2])), pd.Series(counts, name="count"))


def test_the_array_fast_path_matches_assign_roles():
    for columns in (None, ("a", "b"), (1, 0)):
        requirements = DataRequirements(Roles(columns))
        fast, general = resolve_dataset(Y, requirements), lt.Data(Y).resolve_dataset(requirements)
        assert (fast.columns, fast.roles, fast.sequence_offsets.tolist()) == (
            general.columns,
            general.roles,
            general.sequence_offsets.tolist(),
        )
        assert_array_equal(fast.values, general.values)


def test_roles_as_tuples_of_values_in_the_index_or_in_another_case():
    ids = np.arange(40) // 25
    expected = MODEL.log_likelihood(lt.Data(Y, lengths=[25, 15]))
    frame = pd.DataFrame({"Id": ids, "t": np.arange(40), "a": Y[:, 0], "b": Y[:, 1]})
    for data in (
        lt.Data(Y, by=tuple(ids.tolist())),
        lt.Data(frame, by="id", time="T"),
        lt.Data(frame.set_index(["Id", "t"]), by="Id", time="t"),
        lt.Data(frame.to_dict("records"), by=0, time=1),
    ):
        assert MODEL.log_likelihood(data) == expected


def test_objects_with_pandas_nulls_and_zones():
    assert MODEL.log_likelihood([[1, pd.NA], [2, 3]]) == MODEL.log_likelihood([[1, np.nan], [2, 3]])
    times = list(pd.date_range("2021-03-28", periods=40, freq="h", tz="Europe/Paris").to_pydatetime())
    assert set(lt.Data(Y, time=times).resolve_dataset(DataRequirements()).dt[1:]) == {3600}


def test_lagged_observations_serve_as_inputs_in_a_table_or_an_array():
    requirements = DataRequirements(Roles(("a", "b"), inputs=("b",)), inputs=("b",))
    for source in (Y, {"b": Y[:, 1], "a": Y[:, 0]}):
        data = resolve_dataset(source, requirements)
        assert_array_equal(np.c_[data.values, data.inputs], Y[:, [0, 1, 1]])


def test_long_keys_never_merge_two_sequences():
    ids = [2**60, 2**60, 2**60 + 1]
    assert resolve_dataset(
        lt.Data(np.zeros(3), by=np.array(ids, object)), DataRequirements()
    ).sequence_offsets.tolist() == [0, 2, 3]
    with pytest.raises(lt.DataError, match="more digits than a float"):
        resolve_dataset(lt.Data([[key, 0.5] for key in ids], by=0), DataRequirements())


def test_sequences_may_differ_in_their_type_of_number_but_not_in_their_library():
    integers, floats = pl.DataFrame({"y": [1]}), pl.DataFrame({"y": [2.5]})
    for sequences in ([integers, floats], [integers["y"], floats["y"]], [pd.Series([1]), pd.Series([2.5])]):
        assert resolve_dataset(sequences, DataRequirements()).values.tolist() == [[1], [2.5]]
    with pytest.raises(lt.DataError, match="one library"):
        resolve_dataset([integers, pd.DataFrame({"y": [2.5]})], DataRequirements())


@pytest.mark.parametrize(
    "labels", [pd.MultiIndex.from_product([["close"], ["a", "b"]]), pd.date_range("2020", periods=2)]
)
def test_a_model_of_columns_with_any_labels_can_be_saved(labels, tmp_path):
    frame = pd.DataFrame(Y, columns=labels)
    model = lt.fit(MODEL, lt.Data(frame, columns=list(labels)), tol=0, max_iter=1).model
    model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json").log_likelihood(frame.iloc[:, ::-1]) == model.log_likelihood(Y)


@pytest.mark.parametrize("names", [["a", "b"], ["A", "B"]])
def test_names_are_names_in_a_table_with_as_many_rows(names):
    assert lt.Data({"a": [1.0, 2], "b": [3.0, 4]}, inputs=names).inputs == ("a", "b")


def test_inputs_may_be_a_path(tmp_path):
    (path := tmp_path / "inputs.csv").write_text("u\n1\n2\n3\n")
    dataset = lt.Data(np.zeros(3), inputs=path).resolve_dataset(DataRequirements())
    assert dataset.input_names == ("u",)
    assert_array_equal(dataset.inputs, [[1], [2], [3]])


@pytest.mark.parametrize(
    ("table", "roles", "column", "row", "option"),
    [
        ({"a": [1, np.inf], "b": [1, 2]}, {}, "a", 1, None),
        ({"a": [1, 2], "b": ["3", "x"]}, {}, "b", 1, "missing"),
        ({"a": [1, 2], "b": [1, 2], "t": ["03/04/2020", "04/04/2020"]}, {"time": "t"}, "t", 0, "date_format"),
        ({"a": [1, 2, 3], "b": [1, 2, 3], "t": [1, 3, 2]}, {"time": "t"}, "t", 2, "by"),
        ({"a": [1, 2], "b": np.array(["2020", "2021"], "datetime64[D]")}, {"columns": ["a", "b"]}, "b", None, "time"),
    ],
)
def test_errors_have_structured_fields(table, roles, column, row, option):
    with pytest.raises(lt.DataError) as error:
        MODEL.log_likelihood(lt.Data(table, **roles))
    assert (error.value.column, error.value.row, getattr(error.value.option, "name", None)) == (column, row, option)


def test_text_dtypes_give_the_same_sorted_levels():
    cells = ["b", None, "a", "b"]
    sources = [
        pd.Series(cells, dtype="str"),
        pd.Series(cells, dtype=pd.CategoricalDtype(["unused", "b", "a"])),
        pl.Series(cells, dtype=pl.Categorical),
        pl.Series(cells, dtype=pl.Enum(["unused", "b", "a"])),
    ]
    for source in sources:
        table = lt.Data(source).table
        column = table.get_column(table.names[0])
        assert column.levels == ("a", "b")
        assert_array_equal(column.values, [1, np.nan, 0, 1])
