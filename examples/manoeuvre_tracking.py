"""Track a turning vehicle through outliers with an interacting multiple model filter."""

import numpy as np

import latentia as lt

params = {"observation_variance": 9.0, "dynamics_variance": 0.005}
model = lt.SwitchingLinear(
    [lt.coordinated_turn(rate, params=params) for rate in (0, 0.15, -0.15)],
    transitions=[[0.94, 0.03, 0.03], [0.07, 0.93, 0], [0.07, 0, 0.93]],
    initial=[1, 0, 0],
    initial_mean=[0, 0, 6, 0],
    initial_cov=[25, 25, 1, 1],
    regime_names=["straight", "left", "right"],
    method=lt.IMM(),
)
truth = model.sample(150, seed=3)
fixes = truth.observations.copy()
fixes[[40, 75, 110]] += [60, -50]

single_model = lt.fit(lt.kinematic(), fixes).model
tracked = model.filter(fixes, gate=0.9999)
print("Rejected rows:", np.flatnonzero(tracked.rejected))
for name, result in {"constant velocity": single_model.filter(fixes), "gated IMM": tracked}.items():
    errors = result.means[:, :2] - truth.states[:, :2]
    print(f"Position RMSE, {name}: {np.sqrt((errors**2).sum(axis=1).mean()):.2f}")

lt.plot(tracked, "track").savefig("manoeuvre_tracking.png", dpi=120)
