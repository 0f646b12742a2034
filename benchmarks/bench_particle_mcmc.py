"""Particle MCMC against particles, at equal particle counts, and the fit of an epidemic simulator."""

import math
from functools import partial

import numpy as np
from scipy import stats

import latentia as lt
from benchmarks.peers.nonlinear import VOLATILITY_MEAN, VOLATILITY_NOISE, VOLATILITY_PERSISTENCE
from benchmarks.peers.particle_mcmc import prepare_particles
from latentia.estimation.particles.likelihood import FilterSettings
from latentia.estimation.posterior.particle_target import create_particle_target

ITERATION_COUNT = 12
PRIORS = {"params.mu": stats.norm(0, 2), "params.rho": stats.uniform(-1, 2), "params.sigma": stats.gamma(1)}


def make_volatility_model():
    def sample_initial(rng, params):
        return rng.normal(params["mu"], params["sigma"] / math.sqrt(1 - params["rho"] ** 2))

    def sample_dynamics(x, rng, params):
        return params["mu"] + params["rho"] * (x - params["mu"]) + params["sigma"] * rng.standard_normal()

    return lt.StateSpace(
        sample_initial,
        sample_dynamics,
        log_density=lambda y, x: -0.5 * (math.log(2 * math.pi) + x[0] + y[0] ** 2 * math.exp(-x[0])),
        observation=lambda x, rng: math.exp(x[0] / 2) * rng.standard_normal(),
        params={"mu": VOLATILITY_MEAN, "rho": VOLATILITY_PERSISTENCE, "sigma": VOLATILITY_NOISE},
        constraints={"rho": (-1, 1), "sigma": "positive"},
    )


def make_epidemic_model():
    def simulate_day(x, rng, params):
        susceptible, infected, _ = x
        case_count = 0
        for _ in range(12):
            infections = rng.binomial(susceptible, -np.expm1(-params["contact_rate"] * infected / 1000 / 12))
            recoveries = rng.binomial(infected, -np.expm1(-params["recovery_rate"] / 12))
            susceptible, infected = susceptible - infections, infected + infections - recoveries
            case_count += infections
        return susceptible, infected, case_count

    return lt.StateSpace(
        initial=lambda rng, params: simulate_day((995, 5, 0), rng, params),
        dynamics=simulate_day,
        log_density=lambda y, x, params: stats.poisson.logpmf(y[0], params["reporting"] * x[2] + 0.1),
        observation=lambda x, rng, params: rng.poisson(params["reporting"] * x[2] + 0.1),
        params={"contact_rate": 1.2, "recovery_rate": 0.5, "reporting": 0.6},
        constraints={"contact_rate": "positive", "recovery_rate": "positive", "reporting": (0, 1)},
    )


def compare_particle_mcmc(runner):
    """Time one chain, so that neither side uses threads. The draws are random, so results are not compared."""
    group = "Particle MCMC on stochastic volatility, 500 rows, one chain, per iteration"
    names = {count: f"N={count:,}" for count in (100, 500, 2000)}
    if not any(runner.is_selected(group, name) for name in names.values()):
        return
    model, rng = make_volatility_model(), np.random.default_rng(0)
    returns = model.sample(500, seed=1).observations[:, 0]
    target = create_particle_target(model, returns, None, PRIORS, rng)
    for count, name in names.items():
        log_density = partial(target.create_log_density(), settings=FilterSettings(count))
        sampler = target._replace(create_log_density=lambda fixed=log_density: fixed).create_sampler(
            1, rng, lambda *_: None
        )
        runner.compare_peers(
            group,
            name,
            partial(sampler.run_sampling, ITERATION_COUNT),
            {"particles": partial(prepare_particles, returns, count, ITERATION_COUNT)},
            divisor=ITERATION_COUNT,
            unit="ms",
            rtol=None,
        )


def run_suite(runner):
    compare_particle_mcmc(runner)
    group, model = "An epidemic with 24 binomial draws a row, 25 rows", make_epidemic_model()
    cases = model.sample(25, seed=1).observations
    run_filter = partial(model.log_likelihood, cases, method=lt.Particles(5000, seed=1))
    runner.report_time(group, "Filter, per binomial draw", run_filter, "ns", 5000 * 25 * 24)
    start = model.replace_params(contact_rate=2.0, recovery_rate=1.0, reporting=0.4)
    runner.report_time(group, "Fit of three parameters", partial(lt.fit, start, cases), "s")
