"""Low- and high-volatility regimes in a stock's returns, and a value-at-risk without look-ahead bias.

The prices are Google's from 2004 to 2008, which Matplotlib ships as sample data.
"""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data

import latentia as lt

with get_sample_data("goog.npz") as file:
    prices = file["price_data"]
days, returns = prices["date"][1:], 100 * np.diff(np.log(prices["adj_close"]))
LEVEL, FIRST_TEST_ROW, REFIT_INTERVAL = 0.05, 250, 63

# Walk-forward validation: refit each quarter on earlier rows only, and predict each day from the days before it.
model, quantile_chunks = lt.HMM(2, lt.Gaussian(), initial="stationary"), []
for start in range(FIRST_TEST_ROW, len(returns), REFIT_INTERVAL):
    fitted = lt.fit(model, returns[:start], starts=4).model
    quantile_chunks.append(fitted.predictive(returns[: start + REFIT_INTERVAL]).quantile(LEVEL)[start:, 0])
thresholds = np.concatenate(quantile_chunks)
breach_mask = returns[FIRST_TEST_ROW:] < thresholds
print(f"The loss exceeded the {1 - LEVEL:.0%} value-at-risk on {breach_mask.mean():.1%} of {len(thresholds)} days.")

data = lt.Data({"day": days, "return, %": returns}, time="day")
fit = lt.fit(model, data)
standard_deviations, dwell_times = fit.model.emission.covariances.ravel() ** 0.5, fit.model.dwell_times()
for state in np.argsort(standard_deviations):
    print(f"State {state}: standard deviation {standard_deviations[state]:.1f}%, lasts {dwell_times[state]:.0f} days.")
totals = fit.model.forecast(data, steps=10).sample(20_000, seed=1).sum(axis=1)
print(f"The value-at-risk over the next ten days is {-np.quantile(totals, LEVEL):.1f}%.")

figure, (top, bottom) = plt.subplots(2, figsize=(10, 6), sharex=True, layout="constrained")
lt.plot(fit, ax=top)
top.label_outer()
bottom.plot(days, returns, color="silver", linewidth=0.7)
bottom.plot(
    days[FIRST_TEST_ROW:], thresholds, color="black", linewidth=1, label=f"{LEVEL:.0%} quantile, from earlier rows only"
)
bottom.plot(
    days[FIRST_TEST_ROW:][breach_mask], returns[FIRST_TEST_ROW:][breach_mask], ".", color="crimson", label="breach"
)
bottom.set_ylabel("return, %")
bottom.legend(loc="upper left", ncols=2)
figure.savefig("market_regimes.png")
