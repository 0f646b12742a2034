"""Kernels for the Metropolis steps of backward sampling."""

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import kernel


@kernel
def draw_candidates(weights: Floats, uniforms: Floats, out: Ints) -> None:
    """Draw particle indices in proportion to their weights, in constant expected time each by a guide table.

    Parameters
    ----------
    weights : ndarray of shape (particles,)
        Weights that sum to one.
    uniforms : ndarray of shape (steps, paths)
    out : ndarray of shape (steps, paths)
        Receives one index per uniform.
    """
    n = len(weights)
    cumulative, guide, total = np.empty(n), np.zeros(n + 2, np.int64), 0.0
    for i in range(n):
        total += weights[i]
        cumulative[i], guide[int(total * n) + 1] = total, i + 1
    for k in range(n):
        guide[k + 1] = max(guide[k + 1], guide[k])
    for step in range(out.shape[0]):
        for path in range(out.shape[1]):
            level = uniforms[step, path] * total
            i = min(guide[int(level * n)], n - 1)
            while cumulative[i] <= level and i < n - 1:
                i += 1
            out[step, path] = i


@kernel
def run_metropolis_steps(candidates: Ints, log_densities: Floats, exponentials: Floats) -> None:
    """Accept or reject each path's candidates in turn, and leave the final particle in row 0.

    Parameters
    ----------
    candidates : ndarray of shape (1 + steps, paths)
        Each path's current particle, and then its candidates.
    log_densities : ndarray of shape (1 + steps, paths)
        Their transition log densities. Row 0 is overwritten.
    exponentials : ndarray of shape (1 + steps, paths)
        Standard exponential draws.
    """
    for step in range(1, len(candidates)):
        for path in range(candidates.shape[1]):
            is_accepted = log_densities[step, path] > log_densities[0, path] - exponentials[step, path]
            candidates[0, path] = candidates[step, path] if is_accepted else candidates[0, path]
            log_densities[0, path] = log_densities[step, path] if is_accepted else log_densities[0, path]
