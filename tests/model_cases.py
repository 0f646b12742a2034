"""One small model of every kind, with all its values, and the operations that it rejects."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import pytest
import saved_models
from scipy import sparse

import latentia as lt

ROW_COUNT = 48
MATRIX, INITIAL = [[0.9, 0.1], [0.15, 0.85]], [0.6, 0.4]
GAUSSIAN = lt.Gaussian([[0, 0], [4, -3]], [np.eye(2), [[1.2, 0.3], [0.3, 1]]])
SCALAR_GAUSSIAN = lt.Gaussian([0, 4], [1, 1.2])
AUTOREGRESSION = lt.Autoregressive(1, coefficients=[0.2, 0.1], offsets=[0, 3.6], covariances=[1, 2])
NONLINEAR_FUNCTIONS = saved_models.FUNCTIONS["drifting"]
STATE_SPACE_FUNCTIONS = {
    "initial": lambda rng: 3 * rng.normal(),
    "dynamics": lambda x, rng, params: 0.8 * x + params["sigma"] * rng.normal(),
    "log_density": lambda y, x: -((y[0] - x[0]) ** 2 / 4 + math.log(8 * math.pi)) / 2,
    "observation": lambda x, rng: x + 2 * rng.normal(),
}


def create_table(row_count=ROW_COUNT):
    """Return columns of floats for every case, and their dates."""
    table = saved_models.create_table(rows=row_count)
    table |= {"score_0": -(table["x"] ** 2) / 2, "score_1": -((table["x"] - 4) ** 2) / 2, "z": table["x"] + table["u"]}
    table["depth"] = np.exp(table["u"] / 4)
    return {name: column.astype(float) if column.dtype.kind == "i" else column for name, column in table.items()}


@dataclass(frozen=True)
class Case:
    """A model and the data that it reads. `rejections` maps an operation to a pattern of its error message."""

    model: object
    columns: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    functions: Mapping[str, Callable] = field(default_factory=dict)
    rejections: Mapping[str, str] = field(default_factory=dict)
    is_stochastic: bool = False

    def select_columns(self, table, rows=slice(None)):
        return {name: table[name][rows].copy() for name in (*self.columns, *self.inputs)}

    def create_data(self, table, **roles):
        return lt.Data(table, columns=self.columns, inputs=self.inputs or None, **roles)

    def create_horizon(self, step_count):
        """Return the keyword arguments of a forecast."""
        if self.inputs:
            return {"future": {name: np.ones(step_count) for name in self.inputs}}
        return {"steps": step_count}

    def expect_outcome(self, *operations):
        """Return a context that requires the error of the first of `operations` that this case rejects, if any."""
        patterns = [self.rejections[name] for name in operations if name in self.rejections]
        return pytest.raises(lt.LatentiaError, match=patterns[0]) if patterns else nullcontext()


def create_hmm(emission, transitions=MATRIX, initial=INITIAL, **options):
    return lt.HMM(2, emission, transitions, initial, **options)


def create_nonlinear_case(method, rejections=frozendict(), **options):
    model = lt.NonlinearGaussian(*NONLINEAR_FUNCTIONS.values(), 2, 2, 0, 9, params={"rate": 0.8}, method=method)
    return Case(model, ("x",), functions=NONLINEAR_FUNCTIONS, rejections=CONTINUOUS | rejections, **options)


def create_switching_case(method):
    regimes = [lt.LinearGaussian(0.9, 1, variance, 1, 0, 9) for variance in (0.1, 9)]
    model = lt.SwitchingLinear(regimes, MATRIX, "stationary", tied="observation_cov", method=method)
    return Case(model, ("x",), rejections=CONTINUOUS)


def reject_operations(pattern, names):
    return dict.fromkeys(names.split(), pattern)


CONTINUOUS = reject_operations("continuous", "decode decode_n_best")
NOISY = reject_operations("noisy estimate", "fit sample_posterior")
CASES = {
    "gaussian": Case(create_hmm(GAUSSIAN), ("x", "y")),
    "autoregressive": Case(create_hmm(AUTOREGRESSION), ("x",)),
    "regression": Case(
        create_hmm(lt.Poisson([2.5, 17], inputs="u", exposure="depth", input_coefficients=[0.1, -0.1])),
        ("count",),
        ("u", "depth"),
    ),
    "logistic": Case(
        create_hmm(
            SCALAR_GAUSSIAN,
            lt.Logistic("u", offsets=[[0, -2], [-2, 0]], coefficients=np.array([[0, 0.3], [-0.2, 0]])[..., None]),
            lt.Initial(inputs="u", offsets=[0, -1], coefficients=[0, 0.5]),
        ),
        ("x",),
        ("u",),
    ),
    "switching_mean": Case(
        create_hmm(lt.Autoregressive(1, form="mean", means=[0, 4], coefficients=[0.2, 0.1], covariances=[1, 1])), ("x",)
    ),
    "higher_order": Case(
        create_hmm(lt.Categorical([[[0.8, 0.2], [0.7, 0.3]], [[0.3, 0.7], [0.1, 0.9]]], symbols=[0, 1], order=1)),
        ("flag",),
    ),
    "semi_markov": Case(create_hmm(GAUSSIAN, lt.SemiMarkov(lt.Poisson([10, 12]))), ("x", "y")),
    "sparse": Case(
        create_hmm(GAUSSIAN, sparse.csr_array(MATRIX)), ("x", "y"), rejections={"sample_posterior": "sparse"}
    ),
    "final": Case(create_hmm(GAUSSIAN, final=[0.2, 1]), ("x", "y")),
    "log_likelihoods": Case(
        create_hmm(lt.LogLikelihoods()),
        ("score_0", "score_1"),
        rejections=reject_operations(
            "no distribution of observations", "predictive residuals forecast sample backtest"
        ),
    ),
    "mixture": Case(lt.MixtureModel(2, GAUSSIAN, INITIAL), ("x", "y")),
    "cluster_weighted": Case(
        lt.ClusterWeighted(2, 1, weights=INITIAL, context=SCALAR_GAUSSIAN, emission=AUTOREGRESSION), ("x",)
    ),
    "linear": Case(
        lt.LinearGaussian(0.9, [[1], [-0.7]], 1, [1, 1], 0, 9, control=0.1), ("x", "y"), ("u",), rejections=CONTINUOUS
    ),
    "kinematic": Case(
        lt.kinematic(params={"dynamics_variance": 0.2, "observation_variance": 1}), ("x", "y"), rejections=CONTINUOUS
    ),
    "coordinated_turn": Case(
        lt.coordinated_turn(
            params={"dynamics_variance": 0.2, "observation_variance": 1, "turn_rate_variance": 1e-3},
            fixed="turn_rate_variance",
            initial_mean=[0, 0, 0.1, 0, 0],
            initial_cov=[9, 9, 1, 1, 0.01],
        ),
        ("x", "y"),
        rejections=CONTINUOUS,
    ),
    "structural": Case(
        lt.structural(regressors="u", params={"level_variance": 1, "observation_variance": 1}),
        ("x",),
        ("u",),
        rejections=CONTINUOUS,
    ),
    "poisson_structural": Case(
        lt.structural(family="poisson", params={"level_variance": 0.3}), ("count",), rejections=CONTINUOUS
    ),
    "arima": Case(lt.ARIMA((1, 1, 0), params={"ar": [-0.3], "variance": 3}), ("x",), rejections=CONTINUOUS),
    "factors": Case(
        lt.DynamicFactor(
            1,
            params={
                "loadings": [[1], [-0.7], [1]],
                "coefficients": [[0.8]],
                "observation_variances": [1, 1, 2],
                "means": [2, -1.5, 2],
            },
        ),
        ("x", "y", "z"),
        rejections=CONTINUOUS,
    ),
    "ekf": create_nonlinear_case(lt.EKF()),
    "ukf": create_nonlinear_case(lt.UKF()),
    "enkf": create_nonlinear_case(lt.EnKF(200, seed=1), NOISY, is_stochastic=True),
    "particles": create_nonlinear_case(lt.Particles(200, seed=1), NOISY, is_stochastic=True),
    "kim": create_switching_case(lt.Kim()),
    "imm": create_switching_case(lt.IMM()),
    "state_space": Case(
        lt.StateSpace(
            **STATE_SPACE_FUNCTIONS,
            method=lt.Particles(200, seed=1),
            params={"sigma": 2.0},
            constraints={"sigma": "positive"},
        ),
        ("x",),
        functions=STATE_SPACE_FUNCTIONS,
        rejections=CONTINUOUS | {"parameter_covariance": "too noisy", "checkpoint": "not supported"},
        is_stochastic=True,
    ),
}
