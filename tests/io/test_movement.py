"""Step lengths, turning angles and planar positions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import latentia as lt

NAN, RIGHT = np.nan, np.pi / 2


@pytest.mark.parametrize("convert", [dict, pd.DataFrame, pl.DataFrame])
def test_steps_and_angles_stay_within_interleaved_sequences(convert):
    table = {"id": list("abababaa"), "x": [0, 9, 3, 9, 3, 7, 3, 5], "y": [0, 0, 0, -1, 4, -1, 4, 4], "step": [7] * 8}
    track = lt.compute_movement(lt.Data(convert(table), by="id"))
    assert list(track.columns) == [*table, "step_", "angle"] and list(track["id"]) == table["id"]
    assert_allclose(track["step_"], [3, 1, 4, 2, 0, NAN, 2, NAN])
    assert_allclose(track["angle"], [NAN, NAN, RIGHT, -RIGHT, NAN, NAN, NAN, NAN])


def test_distances_match_the_ellipsoid():
    # The published lengths of a degree of latitude at 45 degrees, and of longitude on the equator.
    assert_allclose(lt.compute_movement({"lat": [44.5, 45.5], "lon": [7, 7]})["step"][0], 111_132, atol=1)
    track = lt.compute_movement({"lat": [NAN, 0, 0, 1], "lon": [0, 179.5, -179.5, -179.5]})
    assert_allclose(track["east"][:3], [NAN, 0, 111_319.5], atol=1)
    assert_allclose(track["angle"], [NAN, NAN, RIGHT, NAN], atol=1e-9)


def test_meridian_over_the_pole_has_no_turn():
    track = lt.compute_movement(lt.Data(np.array([[10, 88], [10, 89.5], [-170, 89], [-170, 80]])), geographic=True)
    assert_allclose(track["angle"][1:3], 0, atol=1e-9)


def test_times_give_speeds_and_absent_rows(tmp_path):
    (path := tmp_path / "track.csv").write_text(
        "id,day,x,y\n007,2024-01-04,8,0\n007,2024-01-02,2,0\n007,2024-01-01,0,0\n"
    )
    track = lt.compute_movement(lt.Data(path, by="id"))
    assert_allclose(track["speed"] * 86400, [NAN, 3, 2])
    assert track["id"][0] == "007" and track["day"][0] == pd.Timestamp("2024-01-04")
    assert_allclose(lt.compute_movement(lt.Data(path, step="1d"))["step"], [NAN, NAN, 2])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"lon": [1, 2], "lat": [1, 95]}, '"lat" has 95 at row 1'),
        ({"a": [1], "b": [1], "c": [1]}, "two coordinates"),
        ({"x": [1, 2], "y": ["1", "far"]}, "needs numbers"),
    ],
)
def test_invalid_coordinates_are_rejected(table, message):
    with pytest.raises(lt.DataError, match=message):
        lt.compute_movement(table)
