"""A stochastic epidemic model: learn its rates from daily case counts, and forecast the rest of the outbreak."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import latentia as lt

POPULATION, STEPS_PER_DAY, OBSERVED_DAYS = 1000, 4, 16


def simulate_day(x, rng, params):
    susceptible, infected, _ = x
    new_cases = 0
    for _ in range(STEPS_PER_DAY):
        infection_rate = params["contact_rate"] * infected / POPULATION
        infections = rng.binomial(susceptible, 1 - np.exp(-infection_rate / STEPS_PER_DAY))
        recoveries = rng.binomial(infected, 1 - np.exp(-params["recovery_rate"] / STEPS_PER_DAY))
        susceptible, infected = susceptible - infections, infected + infections - recoveries
        new_cases += infections
    return susceptible, infected, new_cases


truth = lt.StateSpace(
    initial=lambda rng, params: simulate_day((POPULATION - 5, 5, 0), rng, params),
    dynamics=simulate_day,
    log_density=lambda y, x, params: stats.poisson.logpmf(y[0], params["reporting"] * x[2]),
    observation=lambda x, rng, params: rng.poisson(params["reporting"] * x[2]),
    params={"contact_rate": 0.8, "recovery_rate": 0.3, "reporting": 0.6},
    constraints={"contact_rate": "positive", "recovery_rate": "positive", "reporting": (0, 1)},
    names=["susceptible", "infected", "new cases"],
)
outbreak = truth.sample(35, seed=1)
reported = {"reported cases": outbreak.observations[:OBSERVED_DAYS, 0]}

# The recovery rate is known from clinical data. The other two parameters start far from their true values.
guess = truth.replace_params(contact_rate=1.5, reporting=0.3)
fit = lt.fit(guess, reported, learn=["contact_rate", "reporting"])
print(fit)
print(fit.parameters()[["parameter", "estimate", "low", "high"]])

figure, (top, bottom) = plt.subplots(2, figsize=(8, 6), sharex=True, layout="constrained")
days = np.arange(len(outbreak.observations))
lt.plot(fit.model.forecast(reported, steps=len(days) - OBSERVED_DAYS), ax=top)
top.plot(days[OBSERVED_DAYS:], outbreak.observations[OBSERVED_DAYS:], ".", color="crimson")
top.set_title("Forecast, with the later counts in red", loc="left")
top.label_outer()
low, high = fit.model.filter(reported).quantile([0.025, 0.975])[..., 1]
bottom.fill_between(days[:OBSERVED_DAYS], low, high, alpha=0.3, label="95% interval from the filter")
bottom.plot(days, outbreak.states[:, 1], color="black", label="truth")
bottom.set(xlabel="day", ylabel="infected")
bottom.legend()
figure.savefig("epidemic.png")
