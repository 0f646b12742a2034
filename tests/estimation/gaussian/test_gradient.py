import numpy as np
import pytest
from kalman_support import add_missing_values, draw_covariance, draw_linear_model

import latentia as lt
from latentia.estimation.gaussian.objective import GaussianObjective

MATRIX_KEYS = ["dynamics", "observation", "dynamics_cov", "observation_cov", "dynamics_offset", "observation_offset"]


def create_case(kind):
    """Return a model, its data and the parameters to learn."""
    rng = np.random.default_rng(0)
    y, u, t = add_missing_values(rng, rng.normal(size=(60, 2))), rng.normal(size=60), rng.uniform(0.2, 2, 60).cumsum()
    table = {"x": y[:, 0], "y": y[:, 1], "u": u, "t": t}
    matrices = {"dynamics": 0.3 * rng.normal(size=(3, 3)), "dynamics_offset": [1, 2, 0], "observation_offset": [0, 1]}
    match kind:
        case "known start":
            model = draw_linear_model(rng, 3, 2, control=[1, 0.5, 2], **matrices)
            data = lt.Data(table, columns=["x", "y"], inputs=["u"], lengths=[25, 35])
            return model, data, [*MATRIX_KEYS, "control", "initial_mean", "initial_cov"]
        case "stationary start" | "diffuse start":
            initial_cov = "stationary" if kind == "stationary start" else None
            return draw_linear_model(rng, 3, 2, initial_mean=None, initial_cov=initial_cov, **matrices), y, MATRIX_KEYS
        case "singular noise":
            return (
                lt.LinearGaussian([[0.5, 0.2], [1, 0]], [1, 0.4], [1, 0], 0, None, "stationary"),
                y[:, 0],
                MATRIX_KEYS[:3],
            )
        case "params":
            model = lt.LinearGaussian(
                lambda dt, params: np.diag([1, np.exp(-params["rate"] * dt)]),
                lambda params: [[1, 1], [params["loading"], 0]],
                lambda dt, params: [dt, params["sd"] ** 2],
                draw_covariance(rng, 2),
                initial_cov=[np.inf, "stationary"],
                params={"rate": 0.5, "loading": 2, "sd": 0.7},
                constraints={"rate": (0, 2), "sd": "positive"},
            )
            return model, lt.Data(table, columns=["x", "y"], time="t"), None
        case "structural":
            return lt.structural(trend=True, seasons=4, regressors=["u"]), lt.Data(table, columns=["x"]), None
    return lt.kinematic(), lt.Data(table, columns=["x", "y"], time="t"), None


@pytest.mark.parametrize(
    "kind", ["known start", "stationary start", "diffuse start", "singular noise", "params", "structural", "kinematic"]
)
def test_the_gradient_equals_differences_of_the_likelihood(kind):
    model, data, learn = create_case(kind)
    objective, rng = GaussianObjective(model, data, learn), np.random.default_rng(1)
    base = model if kind == "diffuse start" else next(objective.generate_starts(rng))
    vector = 0.02 * rng.normal(size=len(objective.to_unconstrained(base, base)))

    def score_point(point):
        return objective.compute_log_likelihood(objective.from_unconstrained(base, point))

    value, gradient = objective.compute_gradient(base, vector)
    expected = [(score_point(vector + step) - score_point(vector - step)) / 2e-5 for step in 1e-5 * np.eye(len(vector))]
    assert value == pytest.approx(score_point(vector), rel=1e-12)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_bfgs_reaches_the_maximum_that_newton_finds(seed, monkeypatch):
    model, rng = lt.structural(trend=True, seasons=4), np.random.default_rng(seed)
    variances = dict(zip(model.params, 10 ** rng.uniform(-3, 0, 4), strict=True))
    y = lt.structural(trend=True, seasons=4, params=variances).sample(120, seed=seed).observations
    actual = lt.fit(model, y)
    monkeypatch.setattr(GaussianObjective, "_gradient", None)
    expected = lt.fit(model, y)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)
    assert actual.model.params == pytest.approx(expected.model.params, rel=0.01, abs=0)
