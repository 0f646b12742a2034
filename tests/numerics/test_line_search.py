import numpy as np

from latentia.numerics.line_search import backtrack_step


def test_returns_the_first_acceptable_step():
    result = backtrack_step(
        lambda step: step[0] ** 2, lambda value: value < 2, np.array([9.0]), divisor=3, max_trials=5
    )
    assert result.is_accepted
    assert (result.step[0], result.value) == (1, 1)


def test_shrinks_only_the_rejected_entries_of_a_batch():
    result = backtrack_step(abs, lambda value: value <= 1, np.array([1.0, -4.0, 64.0]), divisor=2, max_trials=3)
    assert result.is_accepted.tolist() == [True, True, False]
    assert result.step.tolist() == [1, -1, 8]


def test_stops_at_min_step():
    trials = []
    result = backtrack_step(trials.append, lambda _: False, np.array([1.0]), divisor=2, max_trials=99, min_step=0.25)
    assert not result.is_accepted
    assert np.ravel(trials).tolist() == [1, 0.5]
