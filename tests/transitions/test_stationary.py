import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import latentia as lt
from latentia.transitions.stationary import compute_stationary_distribution

CYCLE = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]])
TRANSIENT = np.array([[0.5, 0.3, 0.2], [0, 0.6, 0.4], [0, 0.1, 0.9]])


def test_tiny_and_zero_probabilities_keep_their_precision():
    assert_allclose(compute_stationary_distribution(np.array([[1, 1e-30], [3e-30, 1]])), [0.75, 0.25], rtol=1e-15)
    assert_allclose(compute_stationary_distribution(TRANSIENT), [0, 0.2, 0.8], rtol=1e-15)
    with pytest.raises(lt.ModelError, match="no unique"):
        compute_stationary_distribution(np.eye(2))


@pytest.mark.parametrize("sequences", [1, 40])
@pytest.mark.parametrize(("matrix", "fixed_mask"), [(np.full((3, 3), 1 / 3), 2), (CYCLE, 0), (TRANSIENT, 0)])
def test_m_step_finds_what_a_general_optimizer_does(matrix, fixed_mask, sequences):
    rng, mask = np.random.default_rng(0), np.arange(9).reshape(3, 3) % 4 == 3 if fixed_mask else np.zeros((3, 3), bool)
    counts, free = rng.gamma(2, 5, (3, 3)) * (matrix > 0), (matrix > 0) & ~mask
    reached = compute_stationary_distribution(matrix) > 0
    firsts = sequences * rng.dirichlet(np.ones(3)) * reached

    def build_matrix(logits):
        shares = special.softmax(np.where(free, logits.reshape(3, 3), -np.inf), axis=1)
        return np.where(free, shares * (matrix * free).sum(axis=1, keepdims=True), matrix)

    def compute_loss(logits):
        probs = np.linalg.matrix_power(build_matrix(logits), 4096)[0]
        return -special.xlogy(counts, build_matrix(logits)).sum() - special.xlogy(firsts, probs).sum()

    actual = lt.Markov(matrix, fixed={"matrix": mask}).update_stationary(counts, firsts).matrix
    assert_allclose(actual, build_matrix(optimize.minimize(compute_loss, np.zeros(9), jac="3-point").x), atol=1e-4)
