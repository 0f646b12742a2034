"""Track the Lorenz system from one noisy coordinate.

Three filters use the equations to estimate the unobserved coordinates. Two other models are fitted to the observations
alone. All five are scored by one-step-ahead log loss on the same rows. The extended filter underestimates its variance
where the orbit switches between the attractor's lobes, and diverges temporarily.
"""

import matplotlib.pyplot as plt
import numpy as np

import latentia as lt

TIME_STEP, TRAIN_ROW_COUNT, TEST_ROW_COUNT = 0.15, 3000, 300


def compute_lorenz_derivative(x):
    return 10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]


model = lt.NonlinearGaussian(
    dynamics=lt.discretize(compute_lorenz_derivative, dt=TIME_STEP, substeps=5),
    observation=lambda x: x[0],
    dynamics_cov=0.02 * np.eye(3),
    observation_cov=1.0,
    initial_mean=[1, 1, 25],
    initial_cov=np.eye(3),
)
sample = model.sample(TRAIN_ROW_COUNT + TEST_ROW_COUNT, seed=1)
y, true_z = sample.observations, sample.states[TRAIN_ROW_COUNT:, 2]
time = TIME_STEP * np.arange(TEST_ROW_COUNT)

figure, axes = plt.subplot_mosaic([["observed", "loss"], ["hidden", "loss"]], width_ratios=[3, 1], figsize=(12, 5))
axes["observed"].plot(time, y[TRAIN_ROW_COUNT:], ".", color="0.3", markersize=3)
axes["observed"].set(title="Observations", ylabel="x, with noise")
axes["hidden"].plot(time, true_z, color="0.8", linewidth=4, label="true state")

losses = {}
for name, method in {"Extended": lt.EKF(), "Unscented": lt.UKF(), "Particles": lt.Particles(3000, seed=1)}.items():
    filtered = model.filter(y, method=method)
    losses[name] = -filtered.log_densities[TRAIN_ROW_COUNT:].mean()
    rmse = np.sqrt(np.mean((filtered.means[TRAIN_ROW_COUNT:, 2] - true_z) ** 2))
    axes["hidden"].plot(time, filtered.means[TRAIN_ROW_COUNT:, 2], linewidth=0.8, label=f"{name}, RMSE {rmse:.2f}")
axes["hidden"].set(title="State estimates", xlabel="time", ylabel="z, never observed", ylim=(0, 56))
axes["hidden"].legend(ncols=4, loc="upper center", frameon=False, fontsize=8)

unfitted_models = {"HMM": lt.HMM(8, lt.Autoregressive(order=2)), "Cluster-weighted": lt.ClusterWeighted(8, order=3)}
for name, unfitted_model in unfitted_models.items():
    fitted = lt.fit(unfitted_model, y[:TRAIN_ROW_COUNT], starts=1, tol=1e-5).model
    losses[name] = -fitted.predictive(y).log_densities[TRAIN_ROW_COUNT:].mean()

bars = axes["loss"].barh(list(losses), list(losses.values()), color=["C0", "C1", "C2", "0.6", "0.6"])
axes["loss"].bar_label(bars, fmt="%.2f", padding=-30, color="white")
axes["loss"].invert_yaxis()
axes["loss"].set(title="One-step-ahead prediction", xlabel="log loss, nats per row (lower is better)")
figure.tight_layout()
figure.savefig("lorenz_tracking.png", dpi=120)
