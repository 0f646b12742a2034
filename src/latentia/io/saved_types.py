"""The registry of type names and keys in saved files and checkpoints.

Names and keys are part of the file format, so they never change. To make a class saveable, give it a `saved_type`
attribute, list its keys here, and add the class to `latentia.loading`. Each key is passed to the constructor argument
of the same name, unless `_RENAMED_ARGUMENTS` says otherwise.
"""

_SAVED_KEYS: dict[str, tuple[str, ...]] = {
    "ARIMA": ("order", "seasonal_order", "constant", "regressors", "params", "fixed", "roles"),
    "Autoregressive": (
        "order", "coefficients", "offsets", "covariances", "inputs", "input_coefficients", "structure", "tied", "prior",
        "fixed", "form", "means", "levels",
    ),
    "Bernoulli": ("probs", "prior", "fixed"),
    "Beta": ("alphas", "betas", "prior", "fixed"),
    "Binomial": ("trials", "probs", "prior", "fixed"),
    "Categorical": ("probs", "symbols", "missing", "prior", "fixed", "order"),
    "ClusterWeighted": ("states", "order", "weights", "context", "emission", "prior", "fixed", "roles"),
    "Dirichlet": ("concentration",),
    "DynamicFactor": ("factors", "order", "constant", "params", "fixed", "roles"),
    "EKF": (),
    "EnKF": ("members", "inflation", "localization", "seed"),
    "EnsembleStream": ("model", "method", "key", "ensemble", "n_rows", "log_likelihood", "steps", "recent"),
    "Gamma": ("means", "shapes", "prior", "fixed"),
    "GaspariCohn": ("half_width", "period", "state_coordinates", "observation_coordinates"),
    "Gaussian": (
        "means", "covariances", "inputs", "input_coefficients", "structure", "tied", "prior", "fixed", "levels",
    ),
    "GaussianStream": (
        "model", "method", "state", "opening", "gate", "lag", "window", "n_rows", "log_likelihood", "steps", "recent",
    ),
    "GeneralizedLinear": ("family", "inputs", "exposure", "tied", "levels", "offsets", "input_coefficients", "fixed"),
    "GeneralizedStructural": (
        "family", "level", "trend", "seasons", "regressors", "damped", "cycle", "ar", "trials", "params", "fixed",
        "roles",
    ),
    "HMM": ("states", "emission", "transitions", "initial", "final", "roles"),
    "HMMStream": ("model", "n_rows", "log_likelihood", "log_probs", "origin", "recent", "fed"),
    "HigherOrderCategorical": ("probs", "symbols", "missing", "prior", "fixed", "order"),
    "IMM": (),
    "Independent": ("emissions",),
    "Initial": ("probs", "prior", "fixed", "inputs", "offsets", "coefficients"),
    "InverseWishart": ("alpha", "beta"),
    "Kim": (),
    "Kinematic": ("dimensions", "order", "params", "fixed", "roles"),
    "LaplaceStream": ("model", "state", "n_rows", "log_likelihood", "steps", "recent"),
    "LinearGaussian": (
        "dynamics", "observation", "dynamics_cov", "observation_cov", "initial_mean", "initial_cov", "control",
        "dynamics_offset", "observation_offset", "stationary_dt", "params", "constraints", "fixed", "names", "roles",
    ),
    "LinearTurn": ("turn_rate", "params", "fixed", "roles"),
    "Logistic": ("inputs", "lag", "offsets", "coefficients", "prior", "fixed"),
    "LogLikelihoods": (),
    "LogNormal": (
        "log_means", "log_covariances", "structure", "tied", "prior", "fixed",
        "inputs", "input_coefficients", "levels",
    ),
    "Markov": ("matrix", "prior", "fixed"),
    "MaxEntropy": ("support", "features", "coefficients", "prior", "fixed"),
    "Mixture": ("n_components", "emission", "weights", "prior", "fixed"),
    "MixtureModel": ("states", "emission", "weights", "prior", "fixed", "roles"),
    "MonomialMatrix": ("coefficients", "powers"),
    "Multinomial": ("trials", "probs", "prior", "fixed"),
    "NegativeBinomial": ("means", "shapes", "fixed"),
    "NonlinearGaussian": (
        "dynamics", "observation", "dynamics_cov", "observation_cov", "initial_mean", "initial_cov",
        "dynamics_jacobian", "observation_jacobian", "state_angles", "observation_angles", "method", "stationary_dt",
        "params", "constraints", "fixed", "names", "roles",
    ),
    "NonlinearTurn": ("turn_rate", "sensor", "params", "initial_mean", "initial_cov", "fixed", "roles"),
    "Particles": ("n", "seed", "resampling", "threshold", "proposal", "proposal_log_density", "history"),
    "ParticleStream": ("model", "method", "key", "state", "n_rows", "log_likelihood", "steps", "recent"),
    "Poisson": ("rates", "fixed"),
    "RangeBearing": ("position",),
    "Posterior": ("model", "draws", "priors", "notes"),
    "RegressionObservation": ("loadings",),
    "RegressionOffset": ("coefficients",),
    "Roles": ("columns", "by", "time", "step", "inputs", "missing", "consecutive"),
    "Seasonal": ("period", "harmonics", "offsets", "coefficients", "prior", "fixed", "time"),
    "SemiMarkov": ("durations", "matrix", "prior", "fixed"),
    "SequentialStream": ("model", "n_rows", "log_likelihood", "log_probs", "recent", "state", "origin_state"),
    "SparseMarkov": ("matrix", "prior", "fixed", "indices", "indptr"),
    "SparseMatrix": ("shape", "rows", "columns", "values"),
    "StateSpace": (
        "initial", "dynamics", "log_density", "observation", "dynamics_log_density", "method", "params", "names",
        "roles", "constraints",
    ),
    "Structural": ("level", "trend", "seasons", "regressors", "params", "fixed", "roles", "damped", "cycle", "ar"),
    "StudentT": (
        "means", "scale_matrices", "degrees_of_freedom", "structure", "tied", "prior", "fixed",
        "inputs", "input_coefficients", "levels",
    ),
    "SwitchingLinear": (
        "regimes", "transitions", "initial", "initial_mean", "initial_cov", "tied", "method", "regime_names", "roles",
    ),
    "SwitchingStream": (
        "model", "method", "state", "gate", "lag", "window", "n_rows", "log_likelihood", "steps", "recent",
    ),
    "TurnMatrix": ("turn_rate",),
    "UKF": ("alpha", "beta", "kappa"),
    "VonMises": ("means", "concentrations", "prior", "fixed"),
    "ZeroInflated": ("emission", "zero_probs", "prior", "fixed"),
    "ZeroInflatedRegression": ("emission", "zero_probs", "zeros"),
}  # fmt: skip

# Constructor arguments whose names differ from their keys, as {type name: {key: argument}}.
_RENAMED_ARGUMENTS: dict[str, dict[str, str]] = {}

# For each type name, the constructor argument of each key.
SAVED_TYPES: dict[str, dict[str, str]] = {
    name: {key: key for key in keys} | _RENAMED_ARGUMENTS.get(name, {}) for name, keys in _SAVED_KEYS.items()
}
