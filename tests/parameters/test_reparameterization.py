import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize

import latentia as lt
from latentia.parameters.constraints import ANGLE, NON_NEGATIVE, POSITIVE, PROBABILITY, SIMPLEX, Constraint
from latentia.parameters.covariances import Covariance
from latentia.parameters.group import create_vector_reader
from latentia.parameters.intervals import Interval
from latentia.parameters.semidefinite import SemidefiniteCovariance
from latentia.parameters.variances import Variances

MATRIX = np.array([[2.0, 0.5, -0.3], [0.5, 1, 0.2], [-0.3, 0.2, 3]])
STACK = np.array([MATRIX, 2 * MATRIX + np.eye(3)])
PROBABILITIES = [[0.2, 0.5, 0.3], [0.6, 0, 0.4], [0.1, 0.2, 0.7]]

# Each case has a constraint, a base value, the flat indices of the fixed entries and the number of coordinates.
CASES = {
    "real": (Constraint(np.array([2.0, 3, 5])), [1, -2, 0], [1], 2),
    "real scalar": (Constraint(2.0), 1, [], 1),
    "angle": (ANGLE, [0.5, -2], [], 2),
    "positive": (POSITIVE, [0.5, 2, 7], [0], 2),
    "non-negative": (NON_NEGATIVE, [0.5, 0, 7], [], 2),
    "probability": (PROBABILITY, [0.2, 0, 1, 0.9, 0.5], [4], 2),
    "simplex": (SIMPLEX, PROBABILITIES, [], 5),
    "simplex, partly fixed": (SIMPLEX, PROBABILITIES, [1, 6, 7, 8], 2),
    "lower bound": (Interval(low=1), [1.5, 4, 9], [2], 2),
    "upper bound": (Interval(low=-np.inf, high=2), [1.5, -4], [], 2),
    "two bounds": (Interval(low=-1, high=1), [-0.5, 0.9], [], 2),
    "on bounds": (Interval(low=-1, high=1), [-1, 1], [], 2),
    "covariance": (Covariance(), STACK, [], 12),
    "covariance of one column": (Covariance(), STACK[:, :1, :1], [], 2),
    "covariance, one state fixed": (Covariance(), STACK, range(9), 6),
    "covariance, partly fixed": (Covariance(), STACK, [1, 17], 10),
    "tied covariance": (Covariance(tied=True), [MATRIX, MATRIX], [], 6),
    "diagonal": (Variances(), [[1, 2], [3, 4]], [0], 3),
    "spherical": (Variances(is_spherical=True), [[1, 1], [3, 3]], [], 2),
    "tied diagonal": (Variances(tied=True), [[1, 2], [1, 2]], [], 2),
    "semidefinite": (SemidefiniteCovariance(), MATRIX, [], 6),
    "semidefinite of rank one": (SemidefiniteCovariance(), np.outer([1, 2], [1, 2]), [], 1),
    "semidefinite, partly fixed": (SemidefiniteCovariance(), MATRIX, [0, 5], 4),
    "semidefinite blocks": (SemidefiniteCovariance(), linalg.block_diag(MATRIX[:2, :2], 3, 0), [2, 6], 4),
}


def assert_gradient_matches_differences(reparameterization, vector, weights):
    expected = optimize.approx_fprime(
        vector, lambda point: (weights * reparameterization.from_unconstrained(point)).sum()
    )
    assert_allclose(reparameterization.transform_gradient(vector, weights), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("constraint", "base", "fixed_indices", "size"), CASES.values(), ids=CASES)
def test_coordinates_are_invertible_and_have_the_right_gradient(constraint, base, fixed_indices, size):
    rng, base = np.random.default_rng(0), np.array(base, float)
    fixed_mask = np.isin(np.arange(base.size), list(fixed_indices)).reshape(base.shape)
    reparameterization = constraint.create_reparameterization(base, fixed_mask)
    assert reparameterization.size == size
    assert_allclose(reparameterization.from_unconstrained(np.zeros(size)), base, atol=1e-14)

    vector = rng.uniform(0.05, 0.2, size)
    value = constraint.validate_value("value", reparameterization.from_unconstrained(vector))
    assert_allclose(value[fixed_mask], base[fixed_mask], rtol=1e-15)
    assert_allclose(reparameterization.to_unconstrained(value), vector)
    assert_allclose(constraint.from_unconstrained(base, create_vector_reader(vector), fixed_mask), value)
    assert_allclose(reparameterization.move_origin(value).to_unconstrained(value), 0, atol=1e-12)

    weights = rng.normal(size=base.shape)
    if isinstance(constraint, Covariance | SemidefiniteCovariance):
        weights = weights + weights.mT
    assert_gradient_matches_differences(reparameterization, vector, weights)


def test_singular_covariance_can_regain_its_starting_rank():
    start = SemidefiniteCovariance().create_reparameterization(MATRIX, np.zeros((3, 3), bool))
    singular = start.move_origin(np.outer([1.0, 2, -1], [1, 2, -1]))
    assert singular.describe_boundaries("noise") == ["noise is singular (its rank fell by 2)"]
    assert_allclose(singular.from_unconstrained(singular.to_unconstrained(MATRIX)), MATRIX)
    assert_gradient_matches_differences(singular, np.full(6, 0.3), MATRIX)


@pytest.mark.parametrize(
    ("parameterized", "size"),
    [
        (lt.Markov(PROBABILITIES), 5),
        (lt.Poisson([1, 5, 9], fixed={"rates": [True, False, False]}), 2),
        (lt.LinearGaussian(np.eye(2), [1, 0], [1, 0], 2, [0, 0], [np.inf, 1], fixed=["dynamics", "initial_mean"]), 5),
        (lt.LinearGaussian(lambda params: params["a"], 1, 1, 1, params={"a": 0.5}, constraints=(-1, 1)), 4),
        (lt.kinematic(params={"observation_variance": 1, "dynamics_variance": 2}, fixed="dynamics_variance"), 1),
    ],
)
def test_components_and_continuous_models_share_one_interface(parameterized, size):
    values = parameterized.get_parameters()
    assert list(parameterized.get_constraints()) == list(values)
    assert parameterized.list_unset_parameters() == [] and parameterized.compute_log_prior() == 0
    vector = np.linspace(0.1, 0.3, size)
    moved = parameterized.from_unconstrained(create_vector_reader(vector))
    assert_allclose(parameterized.to_unconstrained(moved), vector)
    for name, value in moved.get_parameters().items():
        fixed_mask = parameterized.get_fixed_mask(name)
        assert_array_equal(value[fixed_mask], values[name][fixed_mask])


def test_fixed_accepts_the_names_that_a_fit_reports():
    params = {"level_variance": 1}
    model = lt.structural(params=params, fixed="params.level_variance")
    assert model == lt.structural(params=params, fixed="level_variance")
    assert model.list_unset_parameters() == ["params.observation_variance"]
