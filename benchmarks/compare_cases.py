"""The cases of `benchmarks.compare`. Each function does its untimed setup and returns the call to time.

They run against older checkouts too, so they use only the public API, and their data does not depend on how a checkout
simulates. Files are written to the working directory, which is temporary.
"""

import subprocess
import sys
from functools import partial

import duckdb
import numpy as np
import pandas as pd

import latentia as lt
from benchmarks import workloads
from benchmarks.peers.nonlinear import make_lorenz_step
from benchmarks.workloads import make_gaussian_hmm, make_hmm, mask_cells, prepare_operation, run_plain_em


def simulate_states(state_count, row_count):
    """Return a state sequence that stays constant for 20 rows at a time."""
    return np.random.default_rng(0).integers(state_count, size=row_count // 20).repeat(20)


def simulate_gaussian(state_count, column_count, row_count):
    model = make_gaussian_hmm(state_count, column_count)
    noise = np.random.default_rng(1).normal(size=(row_count, column_count))
    return model, model.emission.means[simulate_states(state_count, row_count)] + noise


def prepare_gaussian(operation, *shape):
    return prepare_operation(*simulate_gaussian(*shape), operation)


def prepare_short_sequences():
    model, y = simulate_gaussian(4, 3, 100_000)
    return prepare_operation(model, np.split(y, 5000), "em")


def prepare_banded_chain():
    y = 2 * np.linspace(0, 63, 20_000) + np.random.default_rng(1).normal(size=20_000)
    return prepare_operation(workloads.make_banded_hmm(64, bidirectional=True), y, "em")


def prepare_emission(emission, draw_rows):
    """`draw_rows(rng, states)` returns an observation for each of the states, which are 0, 1 or 2."""
    y = draw_rows(np.random.default_rng(1), simulate_states(3, 50_000))
    return prepare_operation(make_hmm(3, emission), y, "em")


def draw_normal(rng, states):
    return rng.normal(2 * states)


def draw_steps_and_angles(rng, states):
    steps = rng.gamma(2, 1 + 3 * states) * (rng.random(len(states)) > 0.1)
    return np.column_stack([steps, rng.vonmises(states, 2)])


def prepare_transitions(make_transitions, **roles):
    model, y = simulate_gaussian(3, 1, 50_000)
    frame = pd.DataFrame({"y": y[:, 0], "a": np.random.default_rng(2).normal(size=len(y))})
    frame["time"] = pd.date_range("2000", periods=len(y), freq="h")
    model = lt.HMM(3, model.emission, make_transitions(np.log(model.transitions.matrix)), model.initial)
    return partial(run_plain_em, model, lt.Data(frame, columns="y", **roles))


def prepare_missing_cells():
    model, y = simulate_gaussian(4, 3, 100_000)
    return prepare_operation(model, mask_cells(y), "em")


def prepare_mixture_model():
    model, y = simulate_gaussian(4, 3, 100_000)
    return partial(run_plain_em, lt.MixtureModel(4, model.emission, np.full(4, 0.25)), y)


def prepare_default_fit(state_count, column_count, row_count):
    y = simulate_gaussian(state_count, column_count, row_count)[1]
    return partial(lt.fit, lt.HMM(state_count, lt.Gaussian()), y, progress=False)


def prepare_standard_errors():
    model, y = simulate_gaussian(3, 2, 5000)
    return lambda: lt.fit(model, y).parameters()  # A Fit caches its standard errors, so each call needs a new one.


def prepare_kalman(operation, state_count, column_count, row_count):
    y = mask_cells(np.random.default_rng(1).normal(size=(row_count, column_count)))
    return partial(getattr(workloads.make_dense_linear_model(state_count, column_count), operation), y)


def prepare_structural_fit(row_count, **options):
    rng = np.random.default_rng(1)
    y = rng.normal(0, 0.3, row_count).cumsum() + np.sin(np.arange(row_count) * np.pi / 6) + rng.normal(size=row_count)
    return partial(lt.fit, lt.structural(**options), y, progress=False)


def prepare_lorenz(method):
    advance_state, rng, states = make_lorenz_step(np), np.random.default_rng(1), [np.array([1.0, 1, 25])]
    for noise in rng.normal(0, 0.1, (9999, 3)):
        states.append(advance_state(states[-1]) + noise)
    return partial(workloads.make_lorenz_model().smooth, rng.normal(np.array(states)[:, 0]), method=method)


def prepare_particles(operation, particle_count):
    returns, method = np.random.default_rng(1).normal(size=300), lt.Particles(particle_count, seed=1)
    return partial(getattr(workloads.make_volatility_model(), operation), returns, method=method)


def prepare_stream(model, column_count):
    return workloads.prepare_stream_updates(model, list(np.random.default_rng(1).normal(size=(200, column_count))))


def prepare_forecast():
    model, y = simulate_gaussian(4, 3, 1000)
    return lambda: model.forecast(y, 20).quantile(0.05)


def make_frame(row_count):
    model, y = simulate_gaussian(3, 2, row_count)
    return model, pd.DataFrame(y, columns=["a", "b"]).assign(time=pd.date_range("2000", periods=row_count, freq="min"))


def prepare_dataframe(row_count):
    model, frame = make_frame(row_count)
    return lambda: model.decode(lt.Data(frame, time="time")).to_frame()


def write_table(path, row_count):
    model, frame = make_frame(row_count)
    relation = duckdb.from_df(frame)
    (relation.write_csv if path.endswith(".csv") else relation.write_parquet)(path)
    return model


def prepare_file(path):
    model = write_table(path, 200_000)
    return lambda: model.log_likelihood(lt.Data(path, time="time"))


def prepare_process(*arguments):
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def prepare_decode_command():
    write_table("input.csv", 100_000).save("model.json")
    return prepare_process("-m", "latentia.cli", "decode", "model.json", "input.csv", "--out", "states.csv")


SMALL_FIT_SCRIPT = "import numpy as np, latentia as lt; lt.fit(lt.HMM(2, lt.Gaussian()), np.sin(np.arange(200.0) / 9))"
EMISSIONS = {
    "poisson": (lt.Poisson([13, 20, 30]), lambda rng, states: rng.poisson(13 + 8 * states)),
    "negative binomial": (
        lt.NegativeBinomial([2, 10, 40], [1, 3, 9]),
        lambda rng, states: rng.negative_binomial(3, 0.5 / (1 + 3 * states)),
    ),
    "categorical": (lt.Categorical(0.4 * np.eye(3, 6) + 0.1), lambda rng, states: rng.binomial(5, 0.2 + 0.3 * states)),
    "student t": (
        lt.StudentT([0, 2, 4], [1, 2, 3], 5),
        lambda rng, states: 2 * states + rng.standard_t(5, len(states)),
    ),
    "autoregressive": (make_gaussian_hmm(3, 1, order=1).emission, draw_normal),
    "mixture": (lt.Mixture(2, lt.Gaussian(np.arange(6) - 0.5, np.ones(6)), np.full((3, 2), 0.5)), draw_normal),
    "zero-inflated gamma and von mises": (
        lt.Independent([lt.ZeroInflated(lt.Gamma([2, 8, 14], [2] * 3), [0.1] * 3), lt.VonMises([0, 1, 2], [2] * 3)]),
        draw_steps_and_angles,
    ),
}
CASES = {
    **{
        f"hmm {operation} K={shape[0]} D={shape[1]}, {shape[2]:,} rows": partial(prepare_gaussian, operation, *shape)
        for shape in ((2, 1, 100), (4, 3, 300_000))
        for operation in ("em", "score", "decode", "smooth")
    },
    "hmm em K=32 D=8, 20,000 rows": partial(prepare_gaussian, "em", 32, 8, 20_000),
    "hmm em, 5,000 sequences": prepare_short_sequences,
    "hmm em, banded K=64": prepare_banded_chain,
    "hmm em, missing cells": prepare_missing_cells,
    "hmm forecast quantile": prepare_forecast,
    **{f"emission {name}": partial(prepare_emission, *arguments) for name, arguments in EMISSIONS.items()},
    "transitions logistic": partial(prepare_transitions, partial(workloads.make_logistic, "a")),
    "transitions seasonal": partial(prepare_transitions, workloads.make_seasonal, time="time"),
    "mixture model em": prepare_mixture_model,
    "fit K=2 D=1, 100 rows": partial(prepare_default_fit, 2, 1, 100),
    "fit K=3 D=2, 20,000 rows": partial(prepare_default_fit, 3, 2, 20_000),
    "fit with standard errors": prepare_standard_errors,
    **{
        f"kalman {operation} n={shape[0]} D={shape[1]}": partial(prepare_kalman, operation, *shape)
        for shape in ((1, 1, 200_000), (4, 2, 50_000), (30, 8, 2000))
        for operation in ("log_likelihood", "smooth")
    },
    "structural fit, local level": partial(prepare_structural_fit, 100),
    "structural fit, trend and 12 seasons": partial(prepare_structural_fit, 500, trend=True, seasons=[12]),
    "nonlinear ekf smooth": partial(prepare_lorenz, lt.EKF()),
    "nonlinear ukf smooth": partial(prepare_lorenz, lt.UKF()),
    "particles log_likelihood": partial(prepare_particles, "log_likelihood", 10_000),
    "particles smooth": partial(prepare_particles, "smooth", 500),
    "stream hmm": partial(prepare_stream, make_gaussian_hmm(4, 3), 3),
    "stream kalman": partial(prepare_stream, workloads.make_dense_linear_model(4, 2), 2),
    "dataframe 100 rows": partial(prepare_dataframe, 100),
    "dataframe 200,000 rows": partial(prepare_dataframe, 200_000),
    "file csv": partial(prepare_file, "rows.csv"),
    "file parquet": partial(prepare_file, "rows.parquet"),
    "process --help": partial(prepare_process, "-m", "latentia.cli", "--help"),
    "process decode command": prepare_decode_command,
    "process small fit": partial(prepare_process, "-c", SMALL_FIT_SCRIPT),
}
