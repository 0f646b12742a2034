"""The extended, unscented and particle filters, against dynamax and particles."""

from functools import partial

import latentia as lt
from benchmarks.peers.nonlinear import prepare_dynamax, prepare_particles
from benchmarks.timing import time_subprocess
from benchmarks.workloads import make_lorenz_model, make_volatility_model


def compute_state_means(model, y, method, operation):
    return getattr(model, operation)(y, method=method).means


def compare_gaussian_filters(runner):
    model = make_lorenz_model()
    y = runner.simulate_rows(model, 100_000)
    matrices = model.initial_mean, model.initial_cov, model.dynamics_cov, model.observation_cov
    for operation in ("filter", "smooth"):
        for name, method in (("extended", lt.EKF()), ("unscented", lt.UKF())):
            runner.compare_peers(
                "Lorenz from one coordinate, per row",
                f"{name} {operation}, {len(y):,} rows",
                partial(compute_state_means, model, y, method, operation),
                {"dynamax": partial(prepare_dynamax, matrices, y, name, operation)},
                divisor=len(y),
                atol=1e-4,  # dynamax adds 1e-9 to the diagonal of each linear system.
            )


def compare_particle_filters(runner):
    model = make_volatility_model()
    returns = model.sample(500, seed=1).observations[:, 0]
    for nominal_count, resampling in ((1000, "systematic"), (100_000, "systematic"), (10_000, "multinomial")):
        particle_count = runner.scale_rows(nominal_count)
        runner.compare_peers(
            "Particle filter on stochastic volatility, per particle and row",
            f"N={particle_count:,}, {resampling}",
            partial(model.log_likelihood, returns, method=lt.Particles(particle_count, seed=1, resampling=resampling)),
            {"particles": partial(prepare_particles, returns, particle_count, resampling)},
            divisor=particle_count * len(returns),
            atol=80 / particle_count**0.5,  # Both results are Monte Carlo estimates.
        )
    runner.compare_peers(
        "Particle smoother on stochastic volatility, per particle and row",
        "N=2,000, four Metropolis steps",
        lambda: model.smooth(returns, method=lt.Particles(2000, seed=1)).means[:, 0],
        {"particles": partial(prepare_particles, returns, 2000, "systematic", smooth=True)},
        divisor=2000 * len(returns),
        atol=0.3,
    )


def measure_startup():
    code = "from benchmarks.workloads import make_lorenz_model; make_lorenz_model().smooth([1.0] * 100)"
    return f"{min(time_subprocess(code)[1] for _ in range(2)):.2f} s"


def run_suite(runner):
    compare_gaussian_filters(runner)
    compare_particle_filters(runner)
    runner.report_measurement(
        "A nonlinear filter in a new process", "Lorenz, extended smoother, 100 rows", measure_startup
    )
