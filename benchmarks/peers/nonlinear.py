"""The Lorenz system in dynamax, and stochastic volatility in particles."""

import numpy as np

LORENZ_TIME_STEP = 0.01
VOLATILITY_MEAN, VOLATILITY_PERSISTENCE, VOLATILITY_NOISE = -0.4, 0.98, 0.15


def make_lorenz_step(array_module):
    """Return one Runge-Kutta step of the Lorenz system, for NumPy or for `jax.numpy`."""

    def compute_derivative(x):
        return array_module.array([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]])

    def advance_state(x):
        k1 = compute_derivative(x)
        k2 = compute_derivative(x + LORENZ_TIME_STEP / 2 * k1)
        k3 = compute_derivative(x + LORENZ_TIME_STEP / 2 * k2)
        k4 = compute_derivative(x + LORENZ_TIME_STEP * k3)
        return x + LORENZ_TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return advance_state


def prepare_dynamax(matrices, y, method, operation):
    """`matrices` holds the initial mean and the initial, dynamics and observation covariances."""
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax import nonlinear_gaussian_ssm as ssm

    initial_mean, initial_cov, dynamics_cov, observation_cov, y = map(jax.numpy.asarray, (*matrices, y))
    dynamics = make_lorenz_step(jax.numpy)
    params = ssm.ParamsNLGSSM(initial_mean, initial_cov, dynamics, dynamics_cov, lambda x: x[:1], observation_cov)
    run_inference = getattr(ssm, f"{method}_kalman_{'smoother' if operation == 'smooth' else 'filter'}")
    options = {"hyperparams": ssm.UKFHyperParams(1.0, 2.0, 0.0)} if method == "unscented" else {}

    @jax.jit
    def compute_moments(y):
        result = run_inference(params, y, **options)
        return getattr(result, f"{operation}ed_means"), getattr(result, f"{operation}ed_covariances")

    return lambda: np.asarray(jax.block_until_ready(compute_moments(y))[0])


def prepare_particles(y, particle_count, resampling, smooth=False):
    import particles
    from particles import state_space_models as models

    def run_filter():
        volatility = models.StochVol(mu=VOLATILITY_MEAN, rho=VOLATILITY_PERSISTENCE, sigma=VOLATILITY_NOISE)
        options = {"resampling": resampling, "ESSrmin": 0.5, "collect": "off", "store_history": smooth}
        smc = particles.SMC(fk=models.Bootstrap(volatility, y), N=particle_count, **options)
        smc.run()
        return np.mean(smc.hist.backward_sampling_mcmc(particle_count, nsteps=4), axis=1) if smooth else smc.logLt

    return run_filter
