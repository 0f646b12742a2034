"""Maximum likelihood can collapse a state onto one row, where the likelihood is unbounded. A prior prevents that.

The data and the starting values are from Andrew Fraser's "Hidden Markov Models and Dynamical Systems".
"""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import latentia as lt

y = np.loadtxt(Path(__file__).parents[1] / "tests/cases/fraser_scalar_gaussian.csv", delimiter=",", skiprows=1)[:, 2]

warnings.simplefilter("ignore", lt.FitWarning)  # Continue past the warning that a state is collapsing.

priors = {"Maximum likelihood": None, "Inverse-Wishart prior": lt.InverseWishart(alpha=4, beta=4)}
figure, axes = plt.subplot_mosaic([list(priors), ["history", "history"]], figsize=(9, 6.5), layout="constrained")

for name, prior in priors.items():
    emission = lt.Gaussian(means=[0, 3.6], covariances=[4**2, 0.126**2], prior=prior)
    model = lt.HMM(2, emission, [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5])
    standard_deviations = [0.126]
    try:
        for update in range(1, 41):
            fit = lt.fit(model, y, max_iter=1, tol=0, accelerate=False)  # One plain EM update.
            model = fit.model
            standard_deviations.append(model.emission.covariances[1, 0, 0] ** 0.5)
            if update == (40 if prior else 5):
                lt.plot(fit, "densities", ax=axes[name])
                axes[name].set_xlabel(f"{name}, after {update} updates")
        print(f"{name}: state 1 has a standard deviation of {standard_deviations[-1]:.2f}, and the true value is 1.")
    except lt.CollapseError as error:
        print(f"{name}, at update {update}: {error}")
    axes["history"].semilogy(standard_deviations, ".-", color="black" if prior else "crimson", label=name)

axes["history"].set(xlabel="EM updates", ylabel="standard deviation of state 1")
axes["history"].legend()
figure.savefig("collapse.png")
