"""Recover a chaotic field of 120 variables from noisy observations of every second one, with 12 ensemble members."""

import numpy as np
from matplotlib.figure import Figure

import latentia as lt

STATE_COUNT, ROW_COUNT, TIME_STEP = 120, 200, 0.05


def compute_tendency(x):
    return (np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + 8


def advance_state(x):
    k1 = compute_tendency(x)
    k2 = compute_tendency(x + TIME_STEP / 2 * k1)
    k3 = compute_tendency(x + TIME_STEP / 2 * k2)
    return x + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + compute_tendency(x + TIME_STEP * k3))


rng = np.random.default_rng(0)
states = [rng.normal(2, 3, STATE_COUNT)]
while len(states) < ROW_COUNT:
    states.append(advance_state(states[-1]))
truth = np.array(states)
observations = truth[:, ::2] + rng.standard_normal((ROW_COUNT, STATE_COUNT // 2))

model = lt.NonlinearGaussian(
    advance_state,
    np.eye(STATE_COUNT)[::2],
    dynamics_cov=np.zeros(STATE_COUNT),
    observation_cov=np.ones(STATE_COUNT // 2),
    initial_mean=truth[0] + rng.standard_normal(STATE_COUNT),
    initial_cov=np.ones(STATE_COUNT),
)
figure = Figure(figsize=(10, 6), layout="constrained")
field_axes, error_axes = figure.subplots(2, sharex=True)
for label, localization in {"global": None, "localized": lt.GaspariCohn(half_width=5, period=STATE_COUNT)}.items():
    result = model.filter(observations, method=lt.EnKF(12, inflation=1.04, localization=localization))
    errors = np.sqrt(((result.means - truth) ** 2).mean(axis=1))
    print(f"RMSE over the last 100 rows, {label}: {errors[-100:].mean():.2f}")
    error_axes.semilogy(errors, label=f"{label} error")
error_axes.semilogy(np.sqrt(result.variances.mean(axis=1)), "k:", label="localized spread")
error_axes.set(xlabel="row", ylabel="RMSE")
error_axes.legend()
field_axes.imshow(result.means.T, aspect="auto", cmap="RdBu_r")
field_axes.set(ylabel="state", title="Localized analysis mean")
figure.savefig("lorenz96_assimilation.png", dpi=120)
