"""The local analyses of the ensemble transform Kalman filter.

State i has anomalies x, one per member. With S and δ its nearby observations' weighted anomalies and innovations, the
analysis adds x (I + SᵀS)⁻¹ Sᵀδ to its mean and replaces x by x (I + SᵀS)^(-1/2). Both apply a smooth function of one
small matrix to one vector, so a Chebyshev series gives them to rounding error, without an eigendecomposition.
"""

import math

from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel
from latentia.jit.row_vectors import add_scaled, clear_vectors, copy_entries, get_entry, write_product
from latentia.jit.small_matrices import write_matrix_product

MIN_BOUND, LEVELS_PER_OCTAVE = (
    1 / 16,
    2,
)  # Series k is valid for eigenvalues up to MIN_BOUND · 2^(k / LEVELS_PER_OCTAVE).


@kernel(refcount=False)
def analyze_locally(
    observations: Floats,
    neighbors: Ints,
    weights: Floats,
    series: Floats,
    term_counts: Ints,
    anomalies: Floats,
    increments: Floats,
    is_skipped: Bools,
    scratch: Floats,
) -> None:
    """Run the local analysis of each state, for N members.

    Parameters
    ----------
    observations : ndarray of shape (d, width)
        Each row holds a cell's scaled anomalies and then its scaled innovation, padded with zeros to full vectors.
    neighbors, weights : ndarray of shape (n, p)
        Each state's nearby cells, and the square roots of their localization weights.
    series : ndarray of shape (levels, terms, 2)
        Chebyshev coefficients of (1 + λ)^(-1/2) and (1 + λ)⁻¹.
    term_counts : ndarray of shape (levels,)
    anomalies : ndarray of shape (n, N)
        Updated in place.
    increments : ndarray of shape (n,)
        Receives the change of each mean.
    is_skipped : ndarray of shape (n,)
        Receives whether the observations are too precise for any series, so that the state was left unchanged.
    scratch : ndarray of shape (p + N + 6, width)
    """
    member_count, width, matrix = anomalies.shape[1], observations.shape[1], neighbors.shape[1]
    terms, root_product, inverse_product, projection = (
        matrix + member_count, len(scratch) - 3, len(scratch) - 2, len(scratch) - 1
    )  # fmt: skip
    for i in range(len(anomalies)):
        clear_vectors((scratch, 0, 0), matrix * width)
        for j in range(matrix):
            add_scaled((scratch, j, 0), weights[i, j], (observations, neighbors[i, j], 0), width)
        clear_vectors((scratch, terms, 0), 6 * width)
        write_matrix_product((scratch, matrix, 0), scratch, True, scratch, member_count, matrix, width)
        for a in range(member_count):
            scratch[projection, a], scratch[matrix + a, member_count] = scratch[matrix + a, member_count], 0.0
        squares = 0.0
        for a in range(member_count):
            for b in range(width):
                squares += get_entry((scratch, matrix + a, b)) ** 2
        norm = math.sqrt(squares)  # The Frobenius norm bounds the eigenvalues.
        level = math.ceil(LEVELS_PER_OCTAVE * math.log2(max(norm / MIN_BOUND, 1.0))) if norm < 1e300 else len(series)
        increments[i], is_skipped[i] = 0.0, level >= len(series)
        if is_skipped[i] or norm == 0:
            continue
        scale = 4 / (MIN_BOUND * 2 ** (level / LEVELS_PER_OCTAVE))
        previous, current, following = terms + 2, terms, terms + 1
        copy_entries((scratch, current, 0), (anomalies, i, 0), member_count)
        for k in range(term_counts[level]):
            add_scaled((scratch, root_product, 0), series[level, k, 0], (scratch, current, 0), width)
            add_scaled((scratch, inverse_product, 0), series[level, k, 1], (scratch, current, 0), width)
            write_product(
                (scratch, following, 0), (scratch, current, 0), 1, (scratch, matrix, 0), width, member_count, width
            )
            # The recurrence of Chebyshev polynomials in 2 SᵀS / bound - I. The next term replaces the previous one.
            factor = 1.0 if k else 0.5
            add_scaled((scratch, previous, 0), -2.0, (scratch, previous, 0), width)
            add_scaled((scratch, previous, 0), -2 * factor, (scratch, current, 0), width)
            add_scaled((scratch, previous, 0), scale * factor, (scratch, following, 0), width)
            previous, current = current, previous
        for a in range(member_count):
            increments[i] += scratch[inverse_product, a] * scratch[projection, a]
        copy_entries((anomalies, i, 0), (scratch, root_product, 0), member_count)
