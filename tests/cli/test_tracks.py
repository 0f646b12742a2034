"""From a GPS export to a smoothed track."""

import numpy as np
import pandas as pd


def test_track_in_degrees_with_an_outlier(run_cli):
    rng = np.random.default_rng(0)
    seconds = rng.integers(1, 20, 150).cumsum()
    latitudes = 60 + (2 * seconds + rng.normal(size=150) + 900 * (np.arange(150) == 70)) / 111_412
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")
    fixes = {"time": times, "lat": latitudes, "lon": rng.normal(5, 2e-5, 150), "ele": rng.normal(size=150)}
    pd.DataFrame(fixes).to_csv("gps.csv", index=False)
    assert 'columns "lon", "lat", with time' in run_cli("fit gps.csv --kinematic 1").stderr
    run_cli("movement gps.csv --out track.csv")
    assert "rejected 1 of 150" in run_cli("fit track.csv --kinematic 1 --gate 0.99999 --out model.json").stdout
    run_cli("smooth model.json track.csv --gate 0.99999 --out smoothed.csv")
    smoothed = pd.read_csv("smoothed.csv")
    assert np.flatnonzero(smoothed["rejected"]).tolist() == [70]
    np.testing.assert_allclose(smoothed["y_velocity"], 2, atol=0.05)
