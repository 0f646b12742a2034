import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import latentia as lt
from latentia.data.roles import DataRequirements, Roles
from latentia.io.data import resolve_dataset
from latentia.io.future import create_future_rows, match_past_sequences


def create_rows_after(data, requirements=None, steps=None, future=None):
    requirements = requirements or DataRequirements()
    return create_future_rows(resolve_dataset(data, requirements), requirements, steps, future)


@pytest.mark.parametrize("freq", ["D", "15min", "MS", "ME", "QE", "YS", "B", "W"])
@pytest.mark.parametrize("as_index", [False, True])
def test_dates_continue_as_in_pandas(freq, as_index):
    dates = pd.date_range("2019-12-30", periods=20, freq=freq)
    table = pd.DataFrame({"y": np.ones(14)}, index=dates[:14])
    rows = create_rows_after(table if as_index else lt.Data(table.reset_index(), time="index"), steps=6)
    assert_array_equal(rows.times, dates[14:].to_numpy())
    assert np.isnan(rows.values).all() and rows.columns == ("y",)
    if not as_index:
        assert_allclose(rows.dt, np.diff(dates[13:].to_numpy()) / np.timedelta64(1, "s"))


def test_uneven_times_are_not_extrapolated():
    data = lt.Data(np.ones(3), time=np.array([0.0, 1, 3]))
    assert create_rows_after(data, steps=2).times is None
    with pytest.raises(lt.DataError, match="not evenly spaced"):
        create_rows_after(data, DataRequirements(requires_time=True), steps=2)
    assert_allclose(create_rows_after(data, DataRequirements(requires_time=True), future=[3.5, 5]).dt, [0.5, 1.5])
    with pytest.raises(lt.DataError, match=r"goes back to 2.0 at row 0"):
        create_rows_after(data, future=[2.0, 5])


def test_future_rows_find_their_sequences_and_fill_skipped_steps():
    table = pd.DataFrame({"who": list("aabb"), "t": [0, 1, 4, 5], "y": 1.0})
    requirements = DataRequirements(fills_skipped_steps=True)
    past = resolve_dataset(lt.Data(table, by="who", time="t", step=1), requirements)
    assert_array_equal(create_future_rows(past, requirements, 2).times, [2, 3, 6, 7])
    rows = create_future_rows(past, requirements, future=pd.DataFrame({"who": list("bab"), "t": [7, 2, 9]}))
    assert_array_equal(match_past_sequences(past, rows), [1, 0])
    assert_array_equal(rows.times, [6, 7, 8, 9, 2])
    assert_array_equal(rows.sequence_offsets, [0, 4, 5])
    assert_array_equal(rows.to_input_order(rows.times), [7, 2, 9])
    with pytest.raises(lt.DataError, match=r'2 sequence.*"who"'):
        create_future_rows(past, requirements, future={"t": [7, 8]})
    with pytest.raises(lt.DataError, match='"c" at row 1'):
        create_future_rows(past, requirements, future={"who": ["a", "c"], "t": [7, 8]})


def test_inputs_come_from_the_future_table():
    requirements, table = DataRequirements(inputs=("u",)), {"y": [1.0, 2], "u": [0.0, 1]}
    assert_array_equal(create_rows_after(table, requirements, future={"other": [0, 0], "u": [5, 6]}).inputs, [[5], [6]])
    assert_array_equal(create_rows_after(table, requirements, future=np.array([5, 6])).inputs, [[5], [6]])
    assert_array_equal(create_rows_after(lt.Data(np.ones(2), inputs=np.eye(2)), future=[[5, 6]]).inputs, [[5, 6]])
    for arguments, row in (({"steps": 2}, 0), ({"future": {"v": [1]}}, 0), ({"future": {"u": [1, None]}}, 1)):
        with pytest.raises(lt.DataError, match=f'input "u" has no value at row {row}'):
            create_rows_after(table, requirements, **arguments)
    with pytest.raises(lt.ModelError, match="either steps"):
        create_rows_after(table, requirements, steps=1, future={"u": [1]})


def test_rows_with_no_past():
    requirements = DataRequirements(Roles(["y"], time="date"), requires_time=True)
    dates = pd.date_range("2020-01-01", periods=3)
    for table in ({"date": dates.to_numpy()}, dates, pd.DataFrame({"x": 0}, index=dates)):
        rows = create_future_rows(None, requirements, future=table)
        assert_array_equal(rows.times, dates.to_numpy())
        assert_array_equal(rows.dt, [0, 86400, 86400])
    with pytest.raises(lt.DataError, match='"date"'):
        create_future_rows(None, requirements, 3)
