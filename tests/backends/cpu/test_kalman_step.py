"""`filter_row`, called from another kernel as a switching filter would call it."""

import math

import numpy as np
from kalman_support import add_missing_values, assert_close, draw_linear_model

from latentia.backends.cpu.kalman.kalman_step import UNLOADED, filter_row
from latentia.backends.cpu.kalman.layout import Outputs
from latentia.backends.cpu.kalman.update import extract_state_mean, load_state, store_state
from latentia.backends.cpu.kalman.workspace import EMPTY, NO_RECORD_INDEX, allocate_workspace
from latentia.inference.row_window import RowWindow
from latentia.jit.decorators import kernel


@kernel
def filter_bank(y, systems, angles, means, roots, workspace, out, log_likelihoods):
    """Run one filter per system, interleaved row by row in one workspace."""
    d, n = y.shape[1], means.shape[1]
    zero = n * 0
    for t in range(len(y)):
        for s in range(len(systems)):
            load_state(means, roots, s, workspace.joint, workspace.means, d)
            layout, total = (zero + UNLOADED, zero), (0.0, 1.0)
            result = filter_row(y, t, t > 0, t < 0, systems[s], None, angles, workspace, None, zero, layout, total, out)
            deviance, determinant = result[4]
            log_likelihoods[s] -= deviance / 2 + math.log(determinant)
            extract_state_mean(workspace.means, angles, d, n)
            store_state(means, roots, s, workspace.joint, workspace.means, d)


def test_interleaved_steps_match_separate_filters():
    rng, n, d = np.random.default_rng(0), 3, 2
    models, y = [draw_linear_model(rng, n, d) for _ in range(2)], add_missing_values(rng, rng.normal(size=(12, d)))
    systems = tuple(model.get_flat_system(RowWindow.from_start(model.prepare_data(y))) for model in models)
    means, roots, _ = map(np.array, zip(*(model.get_initial_state() for model in models), strict=True))
    out, log_likelihoods = Outputs(*[EMPTY] * 7, NO_RECORD_INDEX, EMPTY), np.zeros(2)
    filter_bank(
        y, systems, np.zeros(d + n, bool), means, roots, allocate_workspace(n, d, 0, False), out, log_likelihoods
    )
    expected = [model.filter(y) for model in models]
    assert_close(log_likelihoods, [result.log_likelihood for result in expected])
    assert_close(means, [result.means[-1] for result in expected])
    assert_close(roots.mT @ roots, [result.covariances[-1] for result in expected])
