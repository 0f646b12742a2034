from functools import partial

import numpy as np
import pytest
from matplotlib import image
from scipy.integrate import solve_ivp

import latentia as lt
from latentia.cli import demo
from latentia.reporting.plots import style


def test_simulation_follows_the_lorenz_equations():
    def compute_derivative(t, x):
        return 10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]

    path = demo._simulate_lorenz(5)
    expected = solve_ivp(compute_derivative, (0, 0.6), path[0], t_eval=np.arange(5) * 0.15, rtol=1e-10, atol=1e-10)
    assert path == pytest.approx(expected.y.T, abs=0.01)


def test_demo_saves_its_model_and_draws_each_state_in_its_color(tmp_path, monkeypatch):
    short_path = demo._simulate_lorenz(1500)
    monkeypatch.setattr(demo, "_simulate_lorenz", lambda rows: short_path)
    monkeypatch.setattr(lt, "fit", partial(lt.fit, starts=1, tol=1e-3))
    demo.run_demo(tmp_path / "new")
    visited_states = np.unique(lt.load(tmp_path / "new" / "lorenz.json").decode(short_path).states)
    pixels = np.rint(image.imread(tmp_path / "new" / "lorenz.png") * 255).reshape(-1, 4) @ 256 ** np.arange(4)
    assert len(visited_states) > 8
    assert np.isin(np.rint(style.get_state_colors(12)[visited_states] * 255) @ 256 ** np.arange(4), pixels).all()
