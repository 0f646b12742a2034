import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import latentia as lt

MODEL = lt.HMM(2, lt.Gaussian([20, 26], [2, 4]), [[0.95, 0.05], [0.05, 0.95]], "stationary")


def simulate_values(row_count):
    return MODEL.sample(row_count, seed=1).observations[:, 0]


def get_drawn_spacings(data):
    """Return the horizontal extent of each segment of the series' line."""
    spacings = np.diff(lt.plot(MODEL.smooth(data)).axes[0].lines[-1].get_xydata(), axis=0)
    return spacings[np.isfinite(spacings).all(axis=1), 0]


@pytest.mark.parametrize("row_count, gap_length", [(200, 1), (200, 500), (20_000, 3000)])
def test_line_and_shading_stop_at_a_gap(row_count, gap_length):
    times = np.arange(row_count) + gap_length * (np.arange(row_count) >= 100)
    data = lt.Data(simulate_values(row_count), time=times)
    assert get_drawn_spacings(data).max() <= max(gap_length / 10, 1)
    paths = [path for area in lt.plot(MODEL.smooth(data)).axes[0].collections for path in area.get_paths()]
    assert any(path.contains_point((50.2, 0.5)) for path in paths)
    assert not any(path.contains_point((99.5 + gap_length / 2, 0.5)) for path in paths)


def test_weekends_between_business_days_are_not_gaps():
    assert len(get_drawn_spacings(pd.Series(simulate_values(200), pd.bdate_range("2024", periods=200)))) == 199


def test_line_breaks_between_many_short_sequences():
    assert len(get_drawn_spacings(lt.Data(simulate_values(900), lengths=[3] * 300))) == 600


@pytest.mark.parametrize("resolution", [1, 0.5, 0.2, 5 / 9])
def test_histogram_bins_hold_equal_numbers_of_grid_points(resolution):
    values = (simulate_values(5000) / resolution).round() * resolution
    bars = lt.plot(MODEL.smooth(values), "densities").axes[0].containers[0]
    positions = np.array([bar.get_x() for bar in bars]) / resolution
    assert_allclose(positions % 1, 0.5, atol=1e-6)
