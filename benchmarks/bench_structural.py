"""Structural models with a cycle or with counts, and backtests, against statsmodels where it has them."""

import warnings

import numpy as np

import latentia as lt

VARIANCES = {"observation_variance": 1, "level_variance": 0.1}
CYCLE = {"cycle_variance": 0.3, "cycle_period": 17, "cycle_damping": 0.9}


def create_peer(y, **options):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    return UnobservedComponents(y, "local level", use_exact_diffuse=True, **options)


def compare_cycle_fit(runner):
    y = lt.structural(cycle=True, params=VARIANCES | CYCLE).sample(300, seed=0).observations

    def fit_peer():
        with warnings.catch_warnings(action="ignore"):
            return create_peer(y, cycle=True, stochastic_cycle=True, damped_cycle=True).fit(disp=False).llf

    # The peer starts its cycle diffuse, so the likelihoods are not comparable.
    for starts in (1, "auto"):
        runner.compare_peers(
            "Structural fit",
            f"level and cycle, 300 rows, starts={starts}",
            lambda starts=starts: lt.fit(lt.structural(cycle=True), y, starts=starts).log_likelihood,
            {"statsmodels, one start": lambda: fit_peer},
            unit="ms",
            rtol=None,
        )


def compare_backtest(runner, row_count=400, horizon=12):
    model = lt.structural(params=VARIANCES)
    y = model.sample(row_count, seed=0).observations[:, 0]

    def run_peer():
        result, errors = create_peer(y).filter(list(VARIANCES.values())), []
        for origin in range(row_count // 2, row_count - horizon + 1):
            means = result.predict(origin, origin + horizon - 1, dynamic=True)
            errors.append(abs(means[-1] - y[origin + horizon - 1]))
        return np.mean(errors)

    runner.compare_peers(
        "Backtest",
        f"local level, {row_count // 2} origins, horizon {horizon}",
        lambda: lt.run_backtest(model, y, horizon)["mae"].iloc[-1],
        {"statsmodels": lambda: run_peer},
        unit="ms",
        rtol=1e-6,
    )


def run_suite(runner):
    compare_cycle_fit(runner)
    compare_backtest(runner)
    counts = np.random.default_rng(0).poisson(
        10 * np.exp(np.sin(np.arange(192) * np.pi / 6) / 3 - np.arange(192) / 300)
    )
    model = lt.structural(seasons=12, family="poisson")
    runner.report_time("Poisson structural fit", "level and season, 192 rows", lambda: lt.fit(model, counts), "ms")
