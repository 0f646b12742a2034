"""The backward pass in covariance form (see `covariance_form`): smoothed states, and the log-likelihood's gradient.

It is de Jong's recursion for r and N, the first derivative and the negative second derivative of the log-likelihood of
the later rows with respect to the predicted mean. They form one adjoint matrix [-N | r], with a column of r for the
posterior mean of the diffuse coefficients and one for each row of their posterior covariance root. No noise covariance
is inverted, so the gradient exists where one is singular (Koopman and Shephard 1992).
"""

from typing import NamedTuple

from latentia.backends.cpu.kalman.covariance_form import (
    MAGNITUDES,
    SHARED_MATRIX_COUNT,
    TRANSPOSED,
    FilterRecords,
    find_pattern,
    pad_width,
    propagate_state,
)
from latentia.backends.cpu.kalman.joint import get_stack_index
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.row_vectors import (
    add_scaled,
    clear_vectors,
    copy_entries,
    copy_vectors,
    get_entry,
    prefetch_entries,
    set_entry,
)
from latentia.jit.small_matrices import (
    add_matrix_product,
    add_symmetric,
    transpose_matrix,
    write_lower_product,
    write_matrix_product,
)

# `_PROPAGATED` is the adjoint of the filtered state, and `_TRANSFORM` maps the recorded mean columns to those of r.
# `_CELLS` is [Kᵀ N | u] and `_CURVATURE` is -D, where u and D are for the observations what r and N are for the state.
_PROPAGATED, _TRANSFORM, _OBSERVATION, _CELLS, _CURVATURE, _CROSS, _SMOOTHED, _COLUMNS, _SUM = range(
    SHARED_MATRIX_COUNT, SHARED_MATRIX_COUNT + 9
)
SMOOTHER_MATRIX_COUNT = _SUM + 1
_MAX_CANCELLATION = 1e5  # Of the terms of a smoothed variance to the variance.


class SystemGradients(NamedTuple):
    """Zeroed, padded sums for each of `SystemMatrices`, with one entry for all rows or one for each.

    Those of the two noise roots receive twice the gradient with respect to the covariance. `dynamics_cov` and
    `dynamics_offsets` have one more entry, for the initial state. An array with no entries is not requested.
    """

    dynamics: Floats
    observation: Floats
    dynamics_cov: Floats
    observation_cov: Floats
    dynamics_offsets: Floats
    observation_offsets: Floats


class SmoothedMoments(NamedTuple):
    """The outputs of the smoother, of shapes (rows, n) and (rows, n²)."""

    means: Floats
    covariances: Floats


@kernel(refcount=False)
def smooth_covariances(
    sequence_offsets: Ints,
    first_row: int,
    last_row: int,
    dynamics: Floats,
    observation: Floats,
    records: FilterRecords,
    adjoint: Floats,
    work: Floats,
    pattern: Ints,
    moments: SmoothedMoments | None,
    gradients: SystemGradients | None,
) -> bool:
    """Run the backward pass over the rows from `first_row` up to `last_row`.

    Parameters
    ----------
    sequence_offsets : ndarray of shape (sequences + 1,)
    first_row, last_row : int
    dynamics, observation : ndarray
        Fields of `SystemMatrices`, not flattened.
    records : FilterRecords
    adjoint : ndarray
        That of `last_row` on entry, if the row is inside a sequence, and that of `first_row` on exit.
    work : ndarray of shape (`SMOOTHER_MATRIX_COUNT`, ·, ·)
        Zeroed scratch, as wide as `adjoint`.
    pattern : ndarray of shape (n, n + 1)
        Scratch.
    moments : SmoothedMoments or None
    gradients : SystemGradients or None
        Outputs.

    Returns
    -------
    bool
        Whether this form is accurate enough for `moments`.
    """
    gains, states, mean_counts, triangles = records
    d, n = observation.shape[1], observation.shape[2]
    padded_d, true, is_accurate = pad_width(d), n > 0, True
    propagated_array, transform, loadings = work[_PROPAGATED], (work, _TRANSFORM, 0, 0), (work, _OBSERVATION, 0, 0)
    propagated, cells, curvature = (work, _PROPAGATED, 0, 0), (work, _CELLS, 0, 0), (work, _CURVATURE, 0, 0)
    cross, smoothed, columns = (work, _CROSS, 0, 0), (work, _SMOOTHED, 0, 0), (work, _COLUMNS, 0, 0)
    find_pattern(dynamics, true, work, n * 0 + MAGNITUDES, pattern)

    for s in range(len(sequence_offsets) - 1):
        start, stop = sequence_offsets[s], sequence_offsets[s + 1]
        _solve_coefficients(triangles, s, work, n)
        if stop <= last_row:
            clear_vectors(adjoint, adjoint.size)
            clear_vectors(propagated_array, propagated_array.size)
        for t in range(min(stop, last_row) - 1, max(start, first_row) - 1, -1):
            count = mean_counts[t]
            width, gain, has_successor = n + count, (gains, t * d, padded_d), t < stop - 1
            prefetch_entries((states, t * n, 0), n * states.shape[1])
            if has_successor:
                index = get_stack_index(dynamics, t + 1)
                propagate_state(propagated_array, adjoint, dynamics, index, true, pattern, work, count)
            for j in range(d if len(observation) > 1 or t == min(stop, last_row) - 1 else 0):
                copy_entries((work, _OBSERVATION, j, 0), (observation, get_stack_index(observation, t), j, 0), n)
            write_matrix_product(cells, (gains, t * d, padded_d + n), False, transform, d, count, width)
            add_matrix_product(cells, cells, gain, False, propagated, d, n, width)
            transpose_matrix(columns, gain, d, n)
            add_matrix_product(curvature, (gains, t * d, 0), cells, False, columns, d, n, d)

            if len(states):
                filtered = (states, t * n, 0)
                write_matrix_product(smoothed, (states, t * n, n), False, transform, n, count, width)
                add_matrix_product(smoothed, smoothed, filtered, False, propagated, n, n, width)
                transpose_matrix(columns, (work, _SMOOTHED, 0, n), n, count)
                if moments is not None:
                    is_accurate &= _store_moments(states, t, count, work, moments)
                if gradients is not None and len(gradients.observation):
                    target = (gradients.observation, get_stack_index(gradients.observation, t), 0, 0)
                    add_matrix_product(cross, gain, cells, False, filtered, d, n, n)
                    add_matrix_product(target, target, (work, _CELLS, 0, n), False, columns, d, count, n)
                    for j in range(d):
                        add_scaled((gradients.observation, target[1], j, 0), 1.0, (work, _CROSS, j, 0), n)
                if gradients is not None and len(gradients.dynamics) and has_successor:
                    target = (gradients.dynamics, get_stack_index(gradients.dynamics, t + 1), 0, 0)
                    add_matrix_product(target, target, (work, TRANSPOSED, 0, 0), False, filtered, n, n, n)
                    add_matrix_product(target, target, (adjoint, 0, n), False, columns, n, count, n)

            add_matrix_product(cross, cells, curvature, False, loadings, d, d, n)
            add_matrix_product(adjoint, propagated, loadings, True, cells, n, d, width)
            add_matrix_product(adjoint, adjoint, cross, True, loadings, n, d, n)
            if gradients is not None:
                for part in range(2):
                    target_stack = gradients.dynamics_cov if part else gradients.observation_cov
                    offset_stack = gradients.dynamics_offsets if part else gradients.observation_offsets
                    square, scores = (adjoint, adjoint) if part else (work[_CURVATURE], work[_CELLS])
                    _add_noise_gradients(
                        target_stack, offset_stack, part, t, t == start, square, scores, n, count, work
                    )
    return is_accurate


@inline_step
def _solve_coefficients(triangles: Floats, s: int, work: Floats, n: int) -> None:
    """Write `_TRANSFORM`: a row for the mean, and each diffuse coefficient's posterior mean and covariance root."""
    k = triangles.shape[1] - 1
    set_entry((work, _TRANSFORM, 0, n), 1.0)
    for i in range(k - 1, -1, -1):
        row, inverse = (work, _TRANSFORM, 1 + i, 0), 1 / get_entry((triangles, s, i, i))
        clear_vectors(row, n + 1 + k)
        set_entry((work, _TRANSFORM, 1 + i, n), -inverse * get_entry((triangles, s, i, k)))
        set_entry((work, _TRANSFORM, 1 + i, n + 1 + i), inverse)
        for j in range(i + 1, k):
            add_scaled(row, -inverse * get_entry((triangles, s, i, j)), (work, _TRANSFORM, 1 + j, 0), n + 1 + k)


@inline_step
def _store_moments(states: Floats, t: int, mean_count: int, work: Floats, moments: SmoothedMoments) -> bool:
    """Write row t's smoothed mean and covariance, and return whether the variances are accurate."""
    n, total, filtered = moments.means.shape[1], (work, _SUM, 0, 0), (states, t * moments.means.shape[1], 0)
    write_lower_product(total, (work, _SMOOTHED, 0, 0), filtered, n, n)
    if mean_count > 1:
        add_matrix_product(
            total, total, (work, _SMOOTHED, 0, n + 1), False, (work, _COLUMNS, 1, 0), n, mean_count - 1, n
        )
    add_symmetric((work, _SMOOTHED, 0, 0), filtered, total, total, n, n)
    copy_entries((moments.means, t, 0), (work, _COLUMNS, 0, 0), n)
    amplification, is_accurate = 1.0, True
    for i in range(n):
        if i * n + pad_width(n) <= n * n:
            copy_vectors((moments.covariances, t, i * n), (work, _SMOOTHED, i, 0), n)
        else:
            copy_entries((moments.covariances, t, i * n), (work, _SMOOTHED, i, 0), n)
        amplification = max(amplification, -get_entry((work, _PROPAGATED, i, i)) * get_entry((states, t * n + i, i)))
    for i in range(n):
        terms = amplification * abs(get_entry((states, t * n + i, i)))
        is_accurate &= terms <= _MAX_CANCELLATION * get_entry((work, _SMOOTHED, i, i))
    return is_accurate


@inline_step
def _add_noise_gradients(
    covariance_sums: Floats, offset_sums: Floats, initial_count: int, t: int, is_first: bool,
    curvature: Floats, scores: Floats, n: int, mean_count: int, work: Floats,
) -> None:  # fmt: skip
    """Add `curvature` and the outer products of the mean columns of `scores`, to the entries for row t."""
    size, is_initial = offset_sums.shape[1], initial_count and is_first
    index = len(offset_sums) - 1 if is_initial else t if len(offset_sums) > 1 + initial_count else 0
    for i in range(size):
        set_entry((offset_sums, index, i), get_entry((offset_sums, index, i)) + get_entry((scores, i, n)))
    index = len(covariance_sums) - 1 if is_initial else t if len(covariance_sums) > 1 + initial_count else 0
    columns = (work, _COLUMNS, 0, 0)
    transpose_matrix(columns, (scores, 0, n), size, mean_count)
    add_matrix_product((work, _SUM, 0, 0), curvature, (scores, 0, n), False, columns, size, mean_count, size)
    for i in range(size):
        add_scaled((covariance_sums, index, i, 0), 1.0, (work, _SUM, i, 0), size)
