import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from support import (
    compute_gaussian_log_densities,
    enumerate_paths,
    read_dataset,
    run_plain_em,
    run_reference_recursions,
)

import latentia as lt

EMISSION = lt.Gaussian([-2, 0, 2], [1, 1, 1])
IDENTITY_EMISSION = lt.Categorical(probs=np.eye(2), fixed="probs")  # The observation is the state.


def create_random_model(rng, lag=0, scale=1.0):
    offsets, coefficients = rng.normal(size=(3, 3)) + np.eye(3), scale * rng.normal(size=(3, 3, 2))
    transitions = lt.Logistic(["a", "b"], lag=lag, offsets=offsets, coefficients=coefficients)
    return lt.HMM(3, EMISSION, transitions, [0.5, 0.3, 0.2])


def create_random_table(rng, n):
    return pd.DataFrame(rng.normal(size=(n, 3)) * [2, 1, 1], columns=["y", "a", "b"])


def compute_expected_matrices(model, frame):
    transitions = model.transitions
    x = np.roll(frame[["a", "b"]].to_numpy(), transitions.lag, axis=0)
    matrices = special.softmax(transitions.offsets + np.einsum("ijp,tp->tij", transitions.coefficients, x), axis=2)
    return model.initial.probs, matrices, compute_gaussian_log_densities(model.emission, frame[["y"]].to_numpy())


def simulate_two_state_chain(rng, n, slope=1.5):
    x, y = rng.normal(size=n), np.zeros(n, int)
    for t in range(1, n):
        y[t] = y[t - 1] ^ (rng.random() < special.expit(slope * x[t] - 1))
    return pd.DataFrame({"y": y, "x": x})


@pytest.mark.parametrize("lag", [0, 1])
def test_likelihood_and_best_path_match_enumeration(lag):
    rng = np.random.default_rng(lag)
    model, frame = create_random_model(rng, lag), create_random_table(rng, 7)
    paths, logs = enumerate_paths(*compute_expected_matrices(model, frame))
    assert model.log_likelihood(frame) == pytest.approx(special.logsumexp(logs), rel=1e-12)
    assert model.decode(frame).states.tolist() == paths[logs.argmax()].tolist()


@pytest.mark.parametrize("scale", [1, 40], ids=["mild", "extreme"])
@pytest.mark.parametrize("lag", [0, 1])
def test_every_operation_matches_the_textbook_on_ragged_sequences(any_tiles, lag, scale):
    rng, lengths = np.random.default_rng(2), [1, 300, 2, 61, 336]
    model, frame = create_random_model(rng, lag, scale), create_random_table(rng, 700)
    frame.loc[rng.random(700) < 0.1, "y"] = np.nan
    expected = [
        run_reference_recursions(*compute_expected_matrices(model, piece))
        for _, piece in frame.groupby(np.repeat(range(5), lengths))
    ]
    data = lt.Data(frame, lengths=lengths)
    smoothed = model.smooth(data, pairs=True)
    assert smoothed.log_likelihood == pytest.approx(sum(w["total"] for w in expected), rel=1e-12)
    assert model.decode(data).log_prob == pytest.approx(sum(w["best"] for w in expected), rel=1e-12)
    actual = {"filtered": model.filter(data).probs, "smoothed": smoothed.probs, "pairs": smoothed.pair_probs}
    for name, value in actual.items():
        assert_allclose(value, np.concatenate([w[name] for w in expected]), atol=1e-9, err_msg=name)


def test_at_gives_the_matrix_for_each_rows_inputs():
    rng = np.random.default_rng(3)
    model, frame = create_random_model(rng), create_random_table(rng, 40)
    for given in (frame, frame[["b", "a"]], frame[["a", "b"]].to_numpy(), lt.Data(frame, inputs=["a", "b"])):
        assert_allclose(model.transitions.at(given), compute_expected_matrices(model, frame)[1], rtol=1e-12)
    with pytest.raises(lt.DataError, match='"b"'):
        model.transitions.at(frame[["y", "a"]])


@pytest.mark.parametrize("fixed_mask", [None, "offsets", "coefficients"])
@pytest.mark.parametrize("prior", [None, 0.1, lt.Dirichlet(20)], ids=repr)
def test_observed_chain_is_a_logistic_regression(any_tiles, prior, fixed_mask):
    frame = simulate_two_state_chain(np.random.default_rng(4), 400)
    frame["x"] = 3 * frame.x + 2
    y, x = frame.y.to_numpy(), frame.x.to_numpy()
    start = {"offsets": [[0, -1.2], [-1.2, 0]], "coefficients": [[0, 0.3], [0.3, 0]]}
    fit = lt.fit(
        lt.HMM(2, IDENTITY_EMISSION, lt.Logistic("x", **start, prior=prior, fixed=fixed_mask), [0.5, 0.5]),
        frame,
        tol=1e-12,
    )

    def compute_log_odds(free):
        return -1.2 if fixed_mask == "offsets" else free[0], 0.3 if fixed_mask == "coefficients" else free[1]

    def compute_loss(free):
        (offset, slope), rows = compute_log_odds(free), np.flatnonzero(y[:-1] == 0) + 1
        value = np.logaddexp(0, (1 - 2 * y[rows]) * (offset + slope * x[rows])).sum()
        if isinstance(prior, lt.Dirichlet):
            return value + 19 * np.logaddexp(0, np.array([1, -1]) * (offset + slope * x.mean())).sum()
        return value + (slope * x.std() / (prior or np.inf)) ** 2 / 2

    transitions = fit.model.transitions
    assert_allclose(
        (transitions.offsets[0, 1], transitions.coefficients[0, 1, 0]),
        compute_log_odds(optimize.minimize(compute_loss, [0, 0]).x),
        1e-4,
    )
    assert fit.n_params == (3 if fixed_mask else 5)


@pytest.mark.parametrize(("scale", "shift"), [(1e-150, 0), (1e160, 0), (1, 1e7), (-1e-6, 1)])
def test_inputs_units_do_not_matter(scale, shift):
    frame = simulate_two_state_chain(np.random.default_rng(5), 300)
    frame["y"] = 3 * frame.y + np.random.default_rng(6).normal(size=300)
    other = frame.assign(x=frame.x * scale + shift)
    a, b = (lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic("x")), f, starts=1) for f in (frame, other))
    assert b.log_likelihood == pytest.approx(a.log_likelihood, abs=1e-6)
    assert_allclose(b.model.transitions.at(other), a.model.transitions.at(frame), atol=1e-5)


@pytest.mark.parametrize("prior", ["auto", None])
def test_input_that_predicts_every_transition_leaves_a_usable_model(prior):
    frame = simulate_two_state_chain(np.random.default_rng(7), 300, slope=1e9)
    fit = lt.fit(lt.HMM(2, IDENTITY_EMISSION, lt.Logistic("x", prior=prior)), frame)
    assert fit.converged and fit.n_iter < 200 and fit.log_likelihood > -0.5
    opposite = frame.assign(x=-frame.x)
    assert np.isfinite(fit.model.log_likelihood(opposite))
    assert lt.fit(
        fit.model, two := simulate_two_state_chain(np.random.default_rng(8), 300)
    ).log_likelihood == pytest.approx(
        lt.fit(lt.HMM(2, IDENTITY_EMISSION, lt.Logistic("x")), two).log_likelihood, abs=1e-3
    )


def test_constant_and_repeated_inputs_add_nothing():
    frame = simulate_two_state_chain(np.random.default_rng(9), 300).assign(one=0.1, again=lambda f: 2 * f.x)
    plain, padded = (
        lt.fit(lt.HMM(2, IDENTITY_EMISSION, lt.Logistic(names)), lt.Data(frame, columns="y"))
        for names in ("x", ["x", "one", "again"])
    )
    assert padded.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-5)


def test_forbidden_transition_stays_forbidden(tmp_path):
    offsets = [[0, -1, -np.inf], [-1, 0, -1], [-1, -1, 0]]
    frame = create_random_table(np.random.default_rng(10), 200)
    fit = run_plain_em(lt.HMM(3, EMISSION, lt.Logistic(["a", "b"], offsets=offsets)), frame, 5)
    assert not fit.model.transitions.at(frame)[:, 0, 2].any()
    assert fit.n_params == 2 + 6 + 5 * 3
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == fit.model


def test_observation_cannot_determine_its_own_row():
    frame = simulate_two_state_chain(np.random.default_rng(11), 50)
    with pytest.raises(lt.DataError, match=r'"x" is observed.*lag=1'):
        lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic("x")), lt.Data(frame, columns="x"))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: lt.Logistic([]), "inputs must be"),
        (lambda: lt.Logistic(np.ones(5)), "inputs must be"),
        (lambda: lt.Logistic("x", lag=2), "lag must be 0 or 1"),
        (lambda: lt.Logistic("x", offsets=[[0, np.nan], [0, 0]]), r"offsets\[0, 1\] is nan"),
        (lambda: lt.Logistic(["a", "b"], coefficients=np.zeros((2, 2))), r"\(states, states, 2\)"),
        (lambda: lt.Logistic("x", prior=-1), "prior must be"),
        (lambda: lt.Logistic("x").at([1.0]), "lt.fit"),
        (lambda: lt.HMM(3, EMISSION, lt.Logistic("x", offsets=np.zeros((2, 2)))), "the model has 3"),
        (lambda: lt.Seasonal("month"), "period must be"),
    ],
)
def test_bad_arguments_are_named(create, message):
    with pytest.raises(lt.ModelError, match=message):
        create()


def create_seasonal_transitions(period):
    """Leaving state 0 has log odds cos φ, and leaving state 1 has sin 2φ."""
    coefficients = np.zeros((2, 2, 4))
    coefficients[0, 1, 0] = coefficients[1, 0, 3] = 1
    return lt.Seasonal(period, 2, offsets=np.zeros((2, 2)), coefficients=coefficients)


@pytest.mark.parametrize(
    ("period", "times", "phases"),
    [
        ("year", pd.to_datetime(["2024-07-02", "1901-01-01", "2023-02-01"]), [0.5, 0, 31 / 365]),
        ("week", np.array(["2024-01-01", "1969-12-31"], "datetime64[D]"), [0, 2 / 7]),
        ("day", pd.Series(pd.to_datetime(["2024-01-01 03:00", "2024-07-01 03:00"]).tz_localize("CET")), [1 / 8] * 2),
        (10, pd.DataFrame({"t": [-1, 12.5]}), [0.9, 0.25]),
        (12, lt.Data({"t": ["1970-02-01", "2001-04-01"]}, time="t", step="1month"), [1 / 12, 0.25]),
    ],
)
def test_phase_comes_from_the_calendar(period, times, phases):
    logits, phase = special.logit(create_seasonal_transitions(period).at(times)), 2 * np.pi * np.array(phases)
    assert_allclose([logits[:, 0, 1], logits[:, 1, 0]], [np.cos(phase), np.sin(2 * phase)], atol=1e-12)


def test_period_must_suit_the_times():
    with pytest.raises(lt.DataError, match="needs dates"):
        create_seasonal_transitions("year").at([1, 2])
    with pytest.raises(lt.DataError, match="has no unit"):
        create_seasonal_transitions(365).at(pd.date_range("2020", periods=2))


def test_fort_collins_data_matches_the_reference():
    frame = read_dataset("fort_collins_precip.csv")
    data = lt.Data(frame.assign(wet=(frame.precip_in > 0).astype(int)), columns="wet", time="date")
    assert lt.fit(lt.HMM(2, IDENTITY_EMISSION), data).log_likelihood == pytest.approx(-18050.4935, abs=0.01)
    fit = lt.fit(lt.HMM(2, IDENTITY_EMISSION, lt.Seasonal("year")), data)
    assert fit.log_likelihood == pytest.approx(-17754.93, abs=1)
    assert fit.model.transitions.at(frame).shape == (len(frame), 2, 2)


@pytest.mark.parametrize(("lag", "expected"), [(1, -248.9722), (0, -247.8915)])
def test_speed_data_matches_the_reference(lag, expected):
    emission = lt.Independent({"rt": lt.Gaussian(), "correct": lt.Bernoulli()})
    fit = lt.fit(lt.HMM(2, emission, lt.Logistic(["Pacc"], lag=lag)), lt.Data(read_dataset("speed.csv"), by="series"))
    assert fit.converged and fit.log_likelihood == pytest.approx(expected, abs=0.01)


def test_elk_data_matches_the_reference():
    emission = lt.Independent({"step_km": lt.ZeroInflated(lt.Gamma()), "angle": lt.VonMises()})
    fit = lt.fit(lt.HMM(2, emission, lt.Logistic(["dist_water"])), lt.Data(read_dataset("elk.csv"), by="id"))
    assert fit.converged and fit.log_likelihood > -1884.746641 - 0.01


def test_last_observation_can_be_the_only_column():
    y = pd.DataFrame({"y": create_random_table(np.random.default_rng(12), 200).y})
    model = lt.HMM(2, lt.Gaussian(), lt.Logistic("y", lag=1))
    shifted = lt.Data(y.assign(before=y.y.shift(fill_value=0)), columns="y")
    fitted = run_plain_em(model, y, 2).model
    same = lt.Logistic("before", **fitted.transitions.get_parameters())
    expected = lt.HMM(2, fitted.emission, same, fitted.initial).log_likelihood(shifted)
    assert fitted.log_likelihood(y) == pytest.approx(expected, rel=1e-12)


def test_rows_without_times_are_counted_within_their_sequence():
    model, y = (
        lt.HMM(2, lt.Gaussian([0, 1], [1, 1]), create_seasonal_transitions(7), [0.5, 0.5]),
        np.random.default_rng(13).normal(size=30),
    )
    timed = lt.Data(y, lengths=[12, 18], time=np.r_[:12, :18])
    assert model.log_likelihood([y[:12], y[12:]]) == model.log_likelihood(timed)
    assert (
        model.sample(30, seed=1).states == model.sample(lt.Data({"t": np.arange(30)}, time="t"), seed=1).states
    ).all()
    assert_allclose(model.forecast(y[:-1], steps=1).probs[0], model.filter(y).predicted[-1])
    stream = model.stream()
    assert_allclose([stream.update(value).probs for value in y], model.filter(y).probs)


def test_seasons_find_the_only_dates_of_a_table(tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=60), "y": np.arange(60) % 7})
    frame.to_csv(tmp_path / "days.csv", index=False)
    model = lt.HMM(2, lt.Poisson(), lt.Seasonal("week"))
    expected = lt.fit(model, lt.Data(frame, time="day"), starts=1).log_likelihood
    for data in (frame, frame.set_index("day"), tmp_path / "days.csv"):
        assert lt.fit(model, data, starts=1).log_likelihood == expected
    with pytest.raises(lt.DataError, match="time="):
        lt.fit(model, frame.assign(other=frame.day))


@pytest.mark.parametrize("names", ["a", "ab"])
def test_table_with_as_many_rows_as_inputs_gives_their_matrices(names):
    n = len(names)
    transitions = lt.Logistic([*names], offsets=np.zeros((2, 2)), coefficients=np.dstack([1 - np.eye(2)] * n))
    values = 1.0 + np.arange(n * n).reshape(n, n)
    for given in (values, dict(zip(names, values.T, strict=True))):
        assert transitions.at(given)[:, 0, 1] == pytest.approx(1 / (1 + np.exp(-values.sum(axis=1))))
