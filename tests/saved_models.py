"""One small model of every kind, with its parameters unset, and matching data."""

import math

import numpy as np

import latentia as lt


def create_table(seed=0, rows=96):
    """Simulate two regimes, with one column per emission family."""
    rng, high = np.random.default_rng(seed), np.arange(rows) // 12 % 2
    heads = rng.binomial(10, 0.3 + 0.4 * high)
    return {
        "day": np.datetime64("2020-01-01") + np.arange(rows).astype("timedelta64[D]"),
        "u": rng.standard_normal(rows),
        "x": 4 * high + rng.standard_normal(rows),
        "y": rng.standard_normal(rows) - 3 * high,
        "count": rng.poisson(rng.gamma(5, 0.5 + 3 * high)),
        "heads": heads,
        "tails": 10 - heads,
        "flag": (rng.random(rows) < 0.15 + 0.7 * high).astype(int),
        "size": rng.gamma(4, 1 + 5 * high),
        "rain": rng.gamma(2, 1 + 5 * high) * (rng.random(rows) < 0.4 + 0.5 * high),
        "share": rng.beta(2 + 6 * high, 8 - 6 * high),
        "angle": rng.vonmises(2 * high, 4),
        "word": np.where(rng.random(rows) < 0.15 + 0.7 * high, "wet", "dry"),
    }


def apply_dynamics(x, params):
    return params["rate"] * x + 0.1 * math.sin(x[0])


def observe_state(x):
    return x


FUNCTIONS = {
    "drifting": {"dynamics": apply_dynamics, "observation": observe_state},
    "particles": {
        "initial": lambda rng: 3 * rng.normal(),
        "dynamics": lambda x, rng: 0.9 * x + 2 * rng.normal(),
        "log_density": lambda y, x: -((y[0] - x[0]) ** 2 + math.log(2 * math.pi)) / 2,
    },
    "max_entropy": {"features": lambda y: [y, y * y]},
}

# Each model, and the roles of the table's columns.
MODELS = {
    "gaussian": (lt.HMM(["low", "high"], lt.Gaussian(), lt.Markov(prior=lt.Dirichlet(2))), {"columns": ["x", "y"]}),
    "autoregressive": (
        lt.HMM(2, lt.Autoregressive(2, inputs="u", prior=lt.InverseWishart(4, 1)), initial="stationary"),
        {"columns": "x"},
    ),
    "categorical": (lt.HMM(2, lt.Categorical()), {"columns": "word"}),
    "logistic": (lt.HMM(2, lt.Poisson(), lt.Logistic("u", lag=1)), {"columns": "count"}),
    "seasonal": (
        lt.HMM(2, lt.ZeroInflated(lt.Gamma()), lt.Seasonal("year")),
        {"columns": "rain", "time": "day", "step": "1d"},
    ),
    "independent": (
        lt.HMM(
            2,
            lt.Independent(
                {
                    "flag": lt.Bernoulli(),
                    "heads": lt.Binomial(10),
                    "count": lt.NegativeBinomial(),
                    "size": lt.LogNormal(),
                    "share": lt.Beta(),
                    "angle": lt.VonMises(),
                    "x": lt.StudentT(),
                }
            ),
        ),
        {},
    ),
    "multinomial": (lt.HMM(2, lt.Multinomial(10)), {"columns": ["heads", "tails"]}),
    "max_entropy": (lt.HMM(2, lt.MaxEntropy(np.arange(11), **FUNCTIONS["max_entropy"])), {"columns": "heads"}),
    "mixture": (lt.HMM(2, lt.Mixture(2, lt.Gaussian(prior=lt.InverseWishart(2, 1)))), {"columns": "x"}),
    "mixture_model": (lt.MixtureModel(2, lt.Gaussian(structure="diagonal", tied=True)), {"columns": ["x", "y"]}),
    "cluster_weighted": (lt.ClusterWeighted(2, order=1), {"columns": "x"}),
    "linear": (
        lt.LinearGaussian([[0.9]], [[1]], [[1]], [[1]], [0], [[9]], control=[[0.1]]),
        {"columns": "x", "inputs": "u"},
    ),
    "structural": (lt.structural(seasons=[4]), {"columns": "x"}),
    "kinematic": (lt.kinematic(1, 1), {"columns": "x"}),
    "drifting": (
        lt.NonlinearGaussian(apply_dynamics, observe_state, [[1]], [[1]], [0], [[9]], params={"rate": 0.8}),
        {"columns": "x"},
    ),
    "particles": (lt.StateSpace(**FUNCTIONS["particles"], method=lt.Particles(200, seed=1)), {"columns": "x"}),
}


def data(name, columns=None):
    return lt.Data(create_table() if columns is None else columns, **MODELS[name][1])
