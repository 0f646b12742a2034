import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compute_gaussian_log_densities, create_random_hmm, run_reference_recursions

import latentia as lt
from latentia.inference.hmm.engine_factory import create_engine


@pytest.mark.parametrize("is_reused", [False, True])
def test_one_engine_runs_any_parameters_of_its_structure(is_reused, any_tiles):
    rng = np.random.default_rng(0)
    template, y = lt.HMM(3, lt.Gaussian()), rng.normal(size=(300, 2))
    engine = create_engine(template, template.prepare_data(y), is_reused=is_reused)
    for has_zeros in (False, True):
        model = create_random_hmm(rng, 3, 2, zeros=has_zeros)
        expected = run_reference_recursions(
            model.initial.probs, model.transitions.matrix, compute_gaussian_log_densities(model.emission, y)
        )
        parameters = model.hmm_parameters
        log_likelihood, (initial_counts, transition_counts, _) = engine.run_e_step(parameters)
        assert_allclose([log_likelihood, engine.compute_log_likelihood(parameters)], expected["total"], rtol=1e-12)
        assert_allclose(initial_counts, expected["smoothed"][0], atol=1e-10)
        assert_allclose(transition_counts, expected["pairs"].sum(axis=0), atol=1e-9)
        assert_allclose(engine.filter(parameters)[1][0], expected["filtered"], atol=1e-10)
        assert_allclose(engine.smooth(parameters, with_pairs=True)[1][1], expected["pairs"], atol=1e-10)
        assert_allclose(engine.decode(parameters)[0], expected["best"], rtol=1e-12)


def test_engine_results_include_skipped_steps():
    model = lt.HMM(2, lt.Gaussian([0, 9], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
    dataset = model.prepare_data(lt.Data([0.0, 9, 9], time=np.array([0, 1, 4]), step=1))
    _, (states,) = create_engine(model, dataset).decode(model.hmm_parameters)
    assert states.tolist() == [0, 1, 1, 1, 1]
    assert model.count_scored_rows(dataset) == 3
