"""A rainfall generator: two hidden weather states, whose transition probabilities depend on the time of year."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import latentia as lt

# Twenty years from a synthetic climate, whose wet state is more frequent and more persistent in winter.
true_emission = lt.ZeroInflated(lt.Gamma(means=[2, 8], shapes=[1, 1]), zero_probs=[0.95, 0.2])
true_transitions = lt.Seasonal(
    "year", offsets=[[0, -2], [-1, 0]], coefficients=[[[0, 0], [0.9, 0.2]], [[-0.6, 0], [0, 0]]]
)
true_model = lt.HMM(["dry", "wet"], true_emission, true_transitions, [0.5, 0.5])
record = pd.DataFrame({"date": pd.date_range("2001-01-01", "2020-12-31")})
record["mm"] = true_model.sample(lt.Data(record, time="date"), seed=1).observations[:, 0]

candidates = [lt.HMM(2, lt.ZeroInflated(lt.Gamma()), transitions) for transitions in (lt.Markov(), lt.Seasonal("year"))]
ranked = lt.select(candidates, lt.Data(record, time="date"), starts=2)
print(ranked)
model = ranked.best.model

year = pd.date_range("2021-01-01", "2021-12-31")
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
for source, target, label in ((0, 1, "dry to wet"), (1, 0, "wet to dry")):
    (line,) = left.plot(year.day_of_year, model.transitions.at(year)[:, source, target], label=label)
    left.plot(year.day_of_year, true_transitions.at(year)[:, source, target], ":", color=line.get_color())
left.set(xlabel="Day of the year", ylabel="Daily probability", title="Fitted, and true (dotted)", ylim=(0, None))
left.legend()

simulated = model.sample(record[["date"]], seed=2).observations[:, 0]
for label, rainfall in (("record", record.mm), ("generator", simulated)):
    right.plot(pd.Series(np.asarray(rainfall) > 0).groupby(record.date.dt.month).mean(), "o-", label=label)
right.set(
    xlabel="Month", ylabel="Fraction of days with rain", title="Recorded and simulated seasonality", ylim=(0, None)
)
right.legend()
figure.savefig("seasonal_weather.png", dpi=120)
