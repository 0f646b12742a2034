"""Decode a two-state Gaussian HMM with the true parameters, then fit it from poor starting values.

The 100 observations are those of the scalar example in Andrew Fraser's "Hidden Markov Models and Dynamical Systems".
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import latentia as lt

_, states, y = np.loadtxt(
    Path(__file__).parents[1] / "tests/cases/fraser_scalar_gaussian.csv", delimiter=",", skiprows=1, unpack=True
)

true_model = lt.HMM(2, lt.Gaussian(means=[-1, 1], covariances=[1, 1]), [[0.93, 0.07], [0.13, 0.87]], [0.65, 0.35])
decoded = true_model.decode(y)
error_indices = np.flatnonzero(decoded.states != states)
print(f"With the true model, Viterbi's path is incorrect in {len(error_indices)} of {len(y)} rows.")

initial_model = lt.HMM(2, lt.Gaussian(means=[-2, 2], covariances=[4, 4]), [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5])
fit = lt.fit(initial_model, y)
print(fit)
print(f"The true model's log-likelihood is lower, {true_model.log_likelihood(y):.2f}, because the fit adapts to noise.")

figure, axes = plt.subplot_mosaic("AA;BB;CD", figsize=(9, 8), layout="constrained")
lt.plot(decoded, ax=axes["A"])
axes["A"].plot(error_indices, y[error_indices], "x", color="black")
axes["A"].set_title("Decoded with the true model; crosses mark errors", loc="left")
lt.plot(fit, ax=axes["B"])
axes["B"].set_title("Smoothed with the fitted model", loc="left")
lt.plot(fit, "densities", ax=axes["C"])
lt.plot(fit, "convergence", ax=axes["D"])
figure.savefig("scalar_gaussian.png")
