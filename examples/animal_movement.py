"""From an animal's GPS fixes to its behaviors: steps and turning angles, a covariate, and a map of the states."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import latentia as lt

# Simulate an animal that travels more in warm hours.
hours = np.arange(720)
fixes = pd.DataFrame({"temperature": 10 + 8 * np.sin(2 * np.pi * hours / 24)})
truth = lt.HMM(
    2,
    lt.Independent({"step": lt.Gamma([40, 400], [1.2, 3]), "angle": lt.VonMises([np.pi, 0], [0.5, 4])}),
    lt.Logistic(["temperature"], offsets=[[0, -4], [0, 0]], coefficients=[[0, 0.15], [-0.15, 0]]),
    [1, 0],
)
steps, angles = truth.sample(fixes, seed=1).observations.T
meters = np.append(0, (steps * np.exp(1j * angles.cumsum())).cumsum()[:-1])
fixes["lon"], fixes["lat"] = 11 + meters.real / 77_500, 46 + meters.imag / 111_200

track = lt.compute_movement(fixes)
emission = lt.Independent({"step": lt.Gamma(), "angle": lt.VonMises()})
fit = lt.fit(lt.HMM(["foraging", "traveling"], emission, lt.Logistic(["temperature"])), track)
print(fit)

figure, axes = plt.subplot_mosaic("MD;ME", figsize=(12, 6.5), layout="constrained")
axes["M"].plot(track["east"], track["north"], color="0.8", linewidth=0.8)
states = fit.model.decode(track).states
axes["M"].scatter(track["east"], track["north"], s=9, c=np.array(["#0072b2", "#e69f00"])[states], zorder=2)
axes["M"].set(xlabel="east, m", ylabel="north, m", aspect="equal", adjustable="datalim")
lt.plot(fit, "densities", ax=axes["D"], columns="step")
lt.plot(fit, "effects", ax=axes["E"])
figure.savefig("animal_movement.png", dpi=120)
