"""Gaussian mixtures in square-root form, with weights in logarithms."""

import math
from typing import NamedTuple

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.square_root import triangularize
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step, subroutine
from latentia.jit.row_vectors import clear_vectors, copy_entries, get_entry, set_entry


class Mixtures(NamedTuple):
    """One Gaussian per regime for each row or sequence."""

    log_probs: Floats  # (·, K)
    means: Floats  # (·, K, n)
    roots: Floats  # (·, K, n, n), upper triangular covariance square roots.


@inline_step
def select_system(systems: SystemMatrices, regime: int) -> SystemMatrices:
    """Return one regime's matrices.

    Parameters
    ----------
    systems : SystemMatrices
        Flattened matrices with a leading axis of regimes.
    regime : int

    Returns
    -------
    SystemMatrices
    """
    return SystemMatrices(
        systems[0][regime], systems[1][regime], systems[2][regime], systems[3][regime], systems[4][regime],
        systems[5][regime],
    )  # fmt: skip


@subroutine
def normalize_weights(weights: Floats) -> float:
    """Replace log weights by weights that sum to 1, or by zeros if all are -inf.

    Parameters
    ----------
    weights : ndarray of shape (components,)

    Returns
    -------
    float
        Logarithm of the original sum.
    """
    maximum, total = -math.inf, 0.0
    for i in range(len(weights)):
        maximum = max(maximum, weights[i])
    for i in range(len(weights)):
        weights[i] = (
            0.0 if weights[i] == -math.inf else 1.0 if weights[i] == maximum else math.exp(weights[i] - maximum)
        )
        total += weights[i]
    for i in range(len(weights) if total else 0):
        weights[i] /= total
    return maximum + math.log(total)


@subroutine
def collapse_mixture(
    weights: Floats, means: Floats, roots: Floats, mean: Floats, root: Floats, factor: Floats, tolerances: Floats
) -> None:
    """Compute the Gaussian with the mean and covariance of a mixture. A component of weight 0 is not read.

    Parameters
    ----------
    weights, means, roots : ndarray of shape (K,), (K, n) and (K, n, n)
    mean, root : ndarray of shape (n,) and (n, n)
        Outputs.
    factor : ndarray
        Padded scratch with (K + 1)(n + 1) rows.
    tolerances : ndarray of shape (1, n)
        Negative values, so that `triangularize` skips no variable.
    """
    n, row, heaviest = len(mean), len(mean), 0
    clear_vectors((factor, 0, 0), len(factor) * factor.shape[1])
    for i in range(len(weights)):
        heaviest = i if weights[i] > weights[heaviest] else heaviest
    for k in range(n):
        # Summing differences keeps the mean exact where the components agree.
        shift = 0.0
        for i in range(len(weights)):
            shift += weights[i] * (means[i, k] - means[heaviest, k]) if weights[i] else 0.0
        mean[k] = means[heaviest, k] + shift if weights[heaviest] else 0.0
    for i in range(len(weights)):
        if not weights[i]:
            continue
        scale, first_row = math.sqrt(weights[i]), 0 if i == heaviest else row + 1
        for k in range(n):
            set_entry((factor, row, k), scale * (means[i, k] - mean[k]))
            for j in range(k, n):
                set_entry((factor, first_row + k, j), scale * get_entry((roots, i, k, j)))
        row += 1 if i == heaviest else 1 + n
    triangularize(factor, n, row - n, tolerances)
    for k in range(n):
        copy_entries((root, k, 0), (factor, k, 0), n)


@subroutine
def store_moments(weights: Floats, means: Floats, roots: Floats, mean: Floats, covariance: Floats) -> None:
    """Compute the mean and covariance of a mixture.

    Parameters
    ----------
    weights, means, roots : ndarray of shape (K,), (K, n) and (K, n, n)
    mean, covariance : ndarray of shape (n,) and (n, n)
        Outputs.
    """
    n = len(mean)
    for k in range(n):
        total = 0.0
        for i in range(len(weights)):
            total += weights[i] * means[i, k]
        mean[k] = total
        for j in range(k + 1):
            total = 0.0
            for i in range(len(weights)):
                product = (means[i, k] - mean[k]) * (means[i, j] - mean[j])
                for m in range(j + 1):
                    product += roots[i, m, k] * roots[i, m, j]
                total += weights[i] * product if weights[i] else 0.0
            covariance[k, j] = covariance[j, k] = total
