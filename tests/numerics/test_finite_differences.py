import numpy as np
from numpy.testing import assert_allclose

from latentia.numerics.differences import compute_gradient, compute_hessian, compute_second_differences


def test_differences_are_exact_for_an_array_valued_quadratic():
    rng = np.random.default_rng(0)
    gradients, roots, steps = rng.normal(size=(2, 4)), rng.normal(size=(2, 4, 4)), rng.normal(size=(3, 4))
    hessians = roots + roots.mT

    def evaluate_quadratic(point):
        return 5 + gradients @ point + hessians @ point @ point / 2

    assert_allclose(compute_gradient(evaluate_quadratic, steps), steps @ gradients.T)
    assert_allclose(compute_gradient(evaluate_quadratic, steps, np.sum), steps @ gradients.sum(axis=0))
    actual = compute_hessian(lambda stack: compute_second_differences(evaluate_quadratic, stack, 5.0), steps)
    assert_allclose(actual, np.einsum("ia,kab,jb->ijk", steps, hessians, steps))
