"""One HMM for each code path of the operations, and data simulated from it."""

from functools import cache

import numpy as np
import pandas as pd

import latentia as lt

MATRIX, INITIAL = np.array([[0.8, 0.2], [0.35, 0.65]]), np.array([0.6, 0.4])
SLOPES = {"offsets": [[0, -1.0], [-0.5, 0]], "coefficients": [[0, 1.5], [-1.0, 0]]}
GAUSSIAN = lt.Gaussian([[-1, 0], [2, 1]], [[[1, 0.5], [0.5, 1]], [[0.3, -0.1], [-0.1, 2]]])
AR1 = lt.Autoregressive(1, coefficients=[0.8, -0.4], offsets=[-0.5, 1.5], covariances=[0.3, 1])
VAR2 = lt.Autoregressive(
    2,
    coefficients=[[[0.5, 0.2, -0.2, 0], [0, 0.3, 0.1, 0.2]], [[-0.3, 0, 0.1, 0.3], [0.4, 0.2, 0, -0.2]]],
    offsets=GAUSSIAN.means,
    covariances=GAUSSIAN.covariances,
)
MODELS = {
    name: lt.HMM(2, emission, transitions, INITIAL)
    for name, (emission, transitions) in {
        "gaussian": (GAUSSIAN, MATRIX),
        "poisson": (lt.Poisson([0.7, 9]), MATRIX),
        "letters": (lt.Categorical([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], symbols="abc"), MATRIX),
        "autoregressive": (VAR2, MATRIX),
        "inputs": (AR1, lt.Logistic(["u"], **SLOPES)),
        "lagged inputs": (lt.Poisson([0.7, 9]), lt.Logistic(["u"], lag=1, **SLOPES)),
        "seasonal": (
            lt.Poisson([0.7, 9]),
            lt.Seasonal("week", offsets=SLOPES["offsets"], coefficients=[[[0, 0], [1, 2]], [[-1, 1], [0, 0]]]),
        ),
        "cyclic": (
            lt.Poisson([0.7, 9]),
            lt.Seasonal(7, offsets=SLOPES["offsets"], coefficients=[[[0, 0], [1, 2]], [[-1, 1], [0, 0]]]),
        ),
        "zeros": (lt.ZeroInflated(lt.Gamma([1, 6], [0.8, 3]), [0.7, 0.1]), MATRIX),
        "wrapped": (lt.Independent({"y0": AR1, "y1": lt.Poisson([0.7, 9])}), MATRIX),
        "driven": (AR1, lt.Logistic(["y"], lag=1, **SLOPES)),
    }.items()
} | {"clusters": lt.ClusterWeighted(2, weights=INITIAL, context=lt.Gaussian([-1, 1], [1, 2]), emission=AR1)}


def create_known_rows(name, start, stop):
    """Return the inputs or times of a row range as `sample` and `future=` take them, or else the row count."""
    if "inputs" in name:
        return pd.DataFrame({"u": np.sin(np.arange(start, stop))})
    if name == "seasonal":
        return pd.DataFrame({"time": np.datetime64("2020-01-01") + np.arange(start, stop).astype("m8[D]")})
    return stop - start


@cache
def simulate_table(name, rows, seed=0):
    return (
        MODELS[name]
        .sample(create_known_rows(name, 0, rows), seed=seed)
        .to_frame()
        .drop(columns=["state", "time"][: 1 + (name == "cyclic")])
    )


def create_data(name, frame, **roles):
    if name == "driven":
        roles["columns"] = ["y"]
    return lt.Data(frame, time="time" if name == "seasonal" else None, **roles)


def run_forecast(name, source, start, steps, *data):
    """Forecast from a model and data, or from a stream."""
    future = create_known_rows(name, start, start + steps)
    return source.forecast(*data, **{"steps" if isinstance(future, int) else "future": future})
