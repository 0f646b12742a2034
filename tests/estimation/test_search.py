import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import create_random_hmm, read_dataset, simulate_two_levels

import latentia as lt
from latentia.estimation import search
from latentia.estimation.checkpoint import Checkpoint
from latentia.estimation.hmm.objective import HMMObjective
from latentia.estimation.monitor import Monitor

OVERLAPPING = lt.HMM(3, lt.Gaussian([0, 1, 2.5], [1, 1, 1]), 0.6 * np.eye(3) + 0.4 / 3, np.ones(3) / 3)


@pytest.mark.parametrize("seed", range(4))
def test_default_fit_does_as_well_as_em_from_the_truth(seed):
    truth = create_random_hmm(np.random.default_rng(seed), 4, 2)
    y = truth.sample(600, seed=seed).observations
    fit = lt.fit(lt.HMM(4, lt.Gaussian()), y)
    assert fit.log_likelihood > lt.fit(truth, y).log_likelihood - 0.1
    assert 1 <= fit.n_best <= fit.n_starts


def test_left_to_right_chain_is_found_from_its_zeros():
    matrix = 0.9 * np.eye(4) + 0.1 * np.eye(4, k=1) + np.diag([0, 0, 0, 0.1])
    truth = lt.HMM(4, lt.Gaussian([3, 0, 6, -3], np.ones(4)), matrix, [1, 0, 0, 0])
    sequences = [truth.sample(50, seed=seed).observations for seed in range(12)]
    fit = lt.fit(lt.HMM(4, lt.Gaussian(), matrix, [1, 0, 0, 0]), sequences)
    np.testing.assert_allclose(fit.model.emission.means, truth.emission.means, atol=0.4)


@pytest.mark.parametrize(("mean", "sd"), [(5, 1), (0.7, 0.02)])
def test_rare_state_that_the_samples_miss_is_found(mean, sd):
    y = lt.HMM(2, lt.Gaussian([0, 1.5], [1, 1]), 0.95 * np.eye(2) + 0.025, [1, 0]).sample(90_000, seed=0).observations
    y[40_400:40_600, 0] = np.random.default_rng(0).normal(mean, sd, 200)
    states = lt.fit(lt.HMM(3, lt.Gaussian()), y).model.decode(y).states
    rare = np.flatnonzero(states == states[40_500])
    assert abs(rare[[0, -1]] - [40_400, 40_599]).max() <= 3


def test_tied_values_cause_no_collapse():
    fit = lt.fit(lt.HMM(2, lt.Gaussian()), read_dataset("geyser.csv")["duration"])
    assert not fit.degenerate and fit.model.emission.covariances.min() > 0.01


def test_acceleration_reaches_the_same_optimum_in_far_fewer_passes():
    y = OVERLAPPING.sample(1500, seed=0).observations
    plain, fast = (lt.fit(OVERLAPPING, y, accelerate=accelerate) for accelerate in (False, True))
    assert plain.e_steps > max(100, 3 * fast.e_steps)
    assert fast.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-3)
    assert (np.diff(fast.history) > -1e-9).all()


def test_slow_progress_is_not_taken_for_convergence():
    y = OVERLAPPING.sample(1500, seed=0).observations
    loose, tight = (lt.fit(OVERLAPPING, y, accelerate=False, tol=tol, max_iter=9999) for tol in (1e-6, 1e-12))
    assert tight.log_likelihood - loose.log_likelihood < 2 * 1e-6 * 1500


def interrupt_fit(monkeypatch, after, *arguments, **options):
    """Return the exception of a fit that receives Ctrl-C when a run reports its state for time number `after`."""
    record_run, calls = Monitor._record_run, iter(range(10**9))

    def record_run_until_interrupt(*run_arguments):
        if next(calls) == after:
            raise KeyboardInterrupt
        record_run(*run_arguments)

    with monkeypatch.context() as patch, pytest.raises(lt.FitInterrupted) as caught:
        patch.setattr(Monitor, "_record_run", record_run_until_interrupt)
        lt.fit(*arguments, **options)
    return caught.value


def test_ctrl_c_keeps_the_best_model_so_far(monkeypatch):
    y = simulate_two_levels()[0]
    fit = interrupt_fit(monkeypatch, 5, lt.HMM(2, lt.Gaussian()), y).fit
    assert not fit.converged and "interrupted" in str(fit)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y))
    assert fit.log_likelihood > lt.fit(lt.HMM(2, lt.Gaussian()), y).log_likelihood - 1


def test_resumed_fit_equals_the_uninterrupted_fit(monkeypatch, tmp_path):
    model, y, path = lt.HMM(3, lt.Autoregressive(1)), OVERLAPPING.sample(400, seed=0).observations, tmp_path / "c.json"
    uninterrupted = lt.fit(model, y, starts=4)
    for after in (3, 10):
        interrupt_fit(monkeypatch, after, model, y, starts=4, checkpoint=path)
    resumed = lt.fit(model, y, starts=4, checkpoint=path)
    assert resumed.model == uninterrupted.model and resumed.e_steps == uninterrupted.e_steps
    assert_array_equal(resumed.history, uninterrupted.history)
    monkeypatch.setattr(HMMObjective, "run_m_step", None)
    assert lt.fit(model, y, starts=4, checkpoint=path).model == uninterrupted.model


def test_checkpoint_is_written_while_the_fit_runs(monkeypatch, tmp_path):
    """The final write is disabled, as in a process that is killed."""
    monkeypatch.setattr("latentia.estimation.checkpoint._MIN_WRITE_INTERVAL", 0)
    monkeypatch.setattr("latentia.estimation.checkpoint._MAX_WRITE_TIME_FRACTION", np.inf)
    monkeypatch.setattr("latentia.estimation.monitor.Monitor.close", lambda _: None)
    y, seen, resume = OVERLAPPING.sample(3000, seed=0).observations, [], Checkpoint.restore_run
    interrupt_fit(monkeypatch, 1, OVERLAPPING, y, accelerate=False, tol=0, max_iter=450, checkpoint=tmp_path / "c")
    monkeypatch.setattr(Checkpoint, "restore_run", lambda *arguments: seen.append(resume(*arguments)) or seen[-1])
    resumed = lt.fit(OVERLAPPING, y, accelerate=False, tol=0, max_iter=450, checkpoint=tmp_path / "c")
    assert 0 < seen[0].update_count < 450
    assert resumed.model == lt.fit(OVERLAPPING, y, accelerate=False, tol=0, max_iter=450).model


def test_checkpoint_of_another_fit_is_rejected_and_kept(tmp_path):
    y, path = simulate_two_levels()[0], tmp_path / "c.json"
    lt.fit(lt.HMM(2, lt.Gaussian()), y, checkpoint=path)
    saved = path.read_text()
    with pytest.raises(lt.ModelError, match="differs in its data"):
        lt.fit(lt.HMM(2, lt.Gaussian()), np.append(y[:-1], 0), checkpoint=path)
    with pytest.raises(lt.ModelError, match="differs in its model"):
        lt.fit(lt.HMM(3, lt.Gaussian()), y, checkpoint=path)
    assert path.read_text() == saved
    path.write_text(saved[:-40])
    with pytest.raises(lt.ModelError, match="damaged"):
        lt.fit(lt.HMM(2, lt.Gaussian()), y, checkpoint=path)


def test_fit_pickles():
    fit = lt.fit(lt.HMM(2, lt.Gaussian()), simulate_two_levels()[0])
    fit.parameters()
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


def test_runs_far_behind_are_dropped_where_e_steps_are_costly(monkeypatch):
    model = lt.HMM(4, lt.Gaussian([0, 4, 8, 40], [1, 1, 1, 25]), 0.9 * np.eye(4) + 0.025, [1, 0, 0, 0])
    y, decisions, is_outpaced = model.sample(2000, seed=0).observations, [], search.Search._is_outpaced
    monkeypatch.setattr(
        search.Search, "_is_outpaced", lambda *each: decisions.append(is_outpaced(*each)) or decisions[-1]
    )
    expected = lt.fit(lt.HMM(4, lt.Gaussian()), y, starts=16)
    assert not any(decisions)
    monkeypatch.setattr(search, "_COST_BUDGET", 0)
    actual = lt.fit(lt.HMM(4, lt.Gaussian()), y, starts=16)
    assert any(decisions)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_search_of_several_rounds_is_identical_on_any_thread_count(seed):
    y, outcomes = create_random_hmm(np.random.default_rng(seed), 5, 1).sample(1500, seed=seed).observations, []
    for thread_count in (1, 2):
        lt.set_threads(thread_count)
        fit = lt.fit(lt.HMM(5, lt.Gaussian()), y, seed=(rng := np.random.default_rng(seed)))
        outcomes.append((fit.model, fit.n_starts, fit.n_best, fit.history.tolist(), rng.random()))
    assert fit.n_starts > 24
    assert outcomes[0] == outcomes[1]
