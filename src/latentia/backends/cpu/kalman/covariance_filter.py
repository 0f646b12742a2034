"""The forward pass of a linear model in covariance form (see `covariance_form`)."""

import math

from latentia.backends.cpu.kalman.covariance_form import (
    MAGNITUDES,
    NOISE,
    SHARED_MATRIX_COUNT,
    FilterRecords,
    find_pattern,
    pad_width,
    propagate_state,
)
from latentia.backends.cpu.kalman.joint import SystemMatrices, get_stack_index, is_time_varying
from latentia.backends.cpu.kalman.square_root import triangularize
from latentia.backends.cpu.kalman.update import count_observed
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline_step, kernel, subroutine
from latentia.jit.row_vectors import (
    add_product,
    add_scaled,
    add_to_lane,
    clear_vectors,
    copy_entries,
    copy_vectors,
    get_entry,
    set_entry,
    write_scaled,
)
from latentia.jit.small_matrices import add_matrix_product, write_matrix_product, write_sparse_product

# `_CELLS` has a row for each observed column: [S | L⁻¹ if recording | H · state - y], which is reduced by S = L D Lᵀ.
# `_WEIGHTS` is that times -D⁻¹. `_LOADINGS` is Hᵀ, and `_CELL_NOISE` is R.
_CELLS, _WEIGHTS, _LOADINGS, _CELL_NOISE, _CELL_MAGNITUDES, _PREVIOUS, _STEADY, FILTER_MATRIX_COUNT = range(
    SHARED_MATRIX_COUNT, SHARED_MATRIX_COUNT + 8
)
# The last rows of `state`: each state's largest predicted variance, each column's least innovation variance, and
# [mean_count, whether the diffuse coefficients' term is pending, the largest possible entry of their equations].
MAX_VARIANCES, _MIN_VARIANCES, STATUS = -3, -2, -1

MAX_CANCELLATION = 1e6  # Of the terms of a variance to the variance. Its relative error is then about 1e-10.
_MIN_PIVOT_RATIO = 1e-5  # Of a diffuse coefficient's precision root to that with the other coefficients known.
_MIN_RELATIVE_PIVOT = 1e-10  # Of that root to the largest possible entry of an equation.
_NEGLIGIBLE_LOADING = 1e-30
_CHECK_INTERVAL = 16  # Rows between tests for a steady state and for negligible loadings.
_LOG_2PI = math.log(2 * math.pi)


@kernel(refcount=False)
def filter_covariances(
    y: Floats,
    sequence_offsets: Ints,
    is_continuation: bool,
    is_final: bool,
    system: SystemMatrices,
    initial: Floats,
    state: Floats,
    equations: Floats,
    work: Floats,
    patterns: Ints,
    records: FilterRecords,
) -> float:
    """Filter consecutive sequences, or a range of the rows of one.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
    sequence_offsets : ndarray of shape (sequences + 1,)
    is_continuation : bool
        Whether `state` and `equations` are those of the preceding rows.
    is_final : bool
        Whether the sequences end with these rows.
    system : SystemMatrices
        Not flattened.
    initial : ndarray of shape (n + 1, n + 1)
        The initial covariance root with its diffuse mask as a last column, and then the mean.
    state : ndarray
        Padded. Receives the last row's state.
    equations : ndarray
        A triangle of size k + 1, and space for more equations in the k diffuse coefficients.
    work : ndarray of shape (`FILTER_MATRIX_COUNT`, ·, ·)
        Zeroed scratch, as wide as `state`.
    patterns : ndarray of shape (2, max(n, d), n + 1)
        Scratch.
    records : FilterRecords
        Outputs.

    Returns
    -------
    float
        The log-likelihood, or NaN if this form is not accurate enough.
    """
    dynamics, observation, dynamics_root, observation_root, dynamics_offsets, observation_offsets = system
    d, n, k = y.shape[1], dynamics.shape[1], records.triangles.shape[1] - 1
    dynamics_pattern, observation_pattern, zero, false = patterns[0], patterns[1], n * 0, n < 0
    find_pattern(dynamics, false, work, zero + MAGNITUDES, dynamics_pattern)
    find_pattern(observation, false, work, zero + _CELL_MAGNITUDES, observation_pattern)
    is_recording, padded_d, status_row = len(records.gains) > 0, pad_width(d), len(state) + STATUS
    column = padded_d * (1 + is_recording)  # Where the state's part of `_CELLS` starts.
    can_be_steady, log_likelihood = not (is_recording or is_time_varying(system)), 0.0
    first = min(1, len(y) - 1)  # The first row may have no transition, and then has no meaningful noise.
    _load_covariance(dynamics_root, get_stack_index(dynamics_root, first), work, zero + NOISE)

    for s in range(len(sequence_offsets) - 1):
        start, stop = sequence_offsets[s], sequence_offsets[s + 1]
        if not is_continuation:
            _load_initial_state(initial, state, equations, work, d, k)
        mean_count, equation_count = int(get_entry((state, status_row, 0))), zero
        deviance, determinant, complete_run_length, t = 0.0, 1.0, zero, start
        while t < stop:
            if is_continuation or t > start:
                if len(dynamics_root) > 1:
                    _load_covariance(dynamics_root, t, work, zero + NOISE)
                for i in range(n if t <= start + 1 or len(dynamics_offsets) + len(dynamics_root) > 2 else 0):
                    offset = get_entry((dynamics_offsets, get_stack_index(dynamics_offsets, t), i))
                    set_entry((work, NOISE, i, n), offset)
                index = get_stack_index(dynamics, t)
                propagate_state(state, state, dynamics, index, false, dynamics_pattern, work, mean_count)
            for i in range(n):
                largest = (state, len(state) + MAX_VARIANCES, i)
                set_entry(largest, max(get_entry(largest), get_entry((state, i, i))))

            index, width = get_stack_index(observation, t), column + n + mean_count
            if t == 0 or len(observation_root) > 1:
                _load_covariance(observation_root, get_stack_index(observation_root, t), work, zero + _CELL_NOISE)
            for j in range(d if t == 0 or len(observation) > 1 else 0):
                for i in range(n):
                    set_entry((work, _LOADINGS, i, j), get_entry((observation, index, j, i)))
            cells, weights = (work, _CELLS, 0, column), (work, _WEIGHTS, 0, column)
            write_sparse_product(
                cells, (observation, index, 0, 0), False, state, d, observation_pattern, n + mean_count, False
            )
            add_matrix_product(
                (work, _CELLS, 0, 0), (work, _CELL_NOISE, 0, 0), cells, False, (work, _LOADINGS, 0, 0), d, n, d
            )
            for j in range(d):
                offset = get_entry((observation_offsets, get_stack_index(observation_offsets, t), j))
                clear_vectors((work, _CELLS, j, padded_d), column - padded_d)
                add_to_lane((work, _CELLS, j, 0), column + n, offset - get_entry((y, t, j)))
                if is_recording:
                    add_to_lane((work, _CELLS, j, 0), padded_d + j, 1.0)
            complete_run_length += 1
            for j in range(d):
                if math.isnan(get_entry((y, t, j))):
                    clear_vectors((work, _WEIGHTS, j, 0), width)
                    clear_vectors((work, _CELLS, j, 0), width)
                    complete_run_length = zero
                    continue
                if j:
                    cell, factors = (work, _CELLS, j, 0), (work, _CELLS, 0, j)
                    add_matrix_product(cell, cell, factors, True, (work, _WEIGHTS, 0, 0), 1, j, width)
                variance, least = get_entry((work, _CELLS, j, j)), (state, len(state) + _MIN_VARIANCES, j)
                if not 1e-100 < variance < 1e100:
                    return math.nan
                set_entry(least, min(get_entry(least), variance))
                inverse = 1 / variance
                write_scaled((work, _WEIGHTS, j, 0), -inverse, (work, _CELLS, j, 0), width)
                error = get_entry((work, _CELLS, j, column + n))
                if mean_count > 1:
                    row, scale = k + 1 + equation_count, math.sqrt(inverse)
                    write_scaled((equations, row, 0), scale, (work, _CELLS, j, column + n + 1), k)
                    set_entry((equations, row, k), scale * error)
                    equation_count, error = equation_count + 1, 0.0
                deviance, determinant = deviance + (_LOG_2PI + error * error * inverse), determinant * variance
                if not 1e-100 < determinant < 1e100:
                    deviance, determinant = deviance + math.log(determinant), 1.0
            add_matrix_product(state, state, weights, True, cells, n, d, n + mean_count)
            if is_recording:
                inverse_factor, reduced = (work, _CELLS, 0, padded_d), (work, _WEIGHTS, 0, padded_d)
                write_matrix_product((records.gains, t * d, 0), inverse_factor, True, reduced, d, d, width - padded_d)
                records.mean_counts[t] = mean_count
                for i in range(n if len(records.states) else 0):
                    copy_vectors((records.states, t * n + i, 0), (state, i, 0), n + mean_count)
            t += 1

            if t == _CHECK_INTERVAL and not _is_accurate(state, work, n, d, false):  # A huge initial_cov fails early.
                return math.nan
            if mean_count > 1 and (t - start) % _CHECK_INTERVAL == 0 and not _flush_loadings(state, n, k):
                mean_count = zero + 1
            if equation_count and (k + 3 + equation_count + d > len(equations) or t == stop or mean_count == 1):
                triangularize(equations, k + 1, equation_count, equations[len(equations) - 2 :])
                equation_count = zero
            phase = complete_run_length & (_CHECK_INTERVAL - 1)
            if can_be_steady and mean_count == 1 and phase >= _CHECK_INTERVAL - 2:
                is_unchanged = _compare_with_previous(state, work, n)
                if is_unchanged and phase == _CHECK_INTERVAL - 1:
                    t, steady_deviance = _filter_steady_rows(y, t, stop, system, state, work)
                    deviance += steady_deviance

        set_entry((state, status_row, 0), float(mean_count))
        if not _is_accurate(state, work, n, d, is_final):
            return math.nan
        if get_entry((state, status_row, 1)) and (is_final or mean_count == 1):
            deviance += _compute_diffuse_deviance(equations, k, get_entry((state, status_row, 2)))
            set_entry((state, status_row, 1), 0.0)
            for i in range(k + 1 if is_recording else 0):
                copy_vectors((records.triangles, s, i, 0), (equations, i, 0), k + 1)
        log_likelihood -= (deviance + math.log(determinant)) / 2
    return log_likelihood


@inline_step
def _load_covariance(roots: Floats, index: int, work: Floats, matrix_index: int) -> None:
    """Write the covariance that has an upper triangular root."""
    size = roots.shape[1]
    for i in range(size):
        clear_vectors((work, matrix_index, i, 0), size)
    for m in range(size):
        for i in range(m, size):
            weight = get_entry((roots, index, m, i))
            for j in range(m, size if weight else m):
                set_entry(
                    (work, matrix_index, i, j),
                    get_entry((work, matrix_index, i, j)) + weight * get_entry((roots, index, m, j)),
                )


@inline_step
def _load_initial_state(initial: Floats, state: Floats, equations: Floats, work: Floats, d: int, k: int) -> None:
    """Start a sequence.

    A diffuse state also gets the variance of the noise that reaches it. That leaves its prior flat, and keeps the first
    innovation variances positive without observation noise.
    """
    n, count = len(initial) - 1, 0
    clear_vectors(state, state.size)
    clear_vectors(equations, equations.size)
    for i in range(k + 1):
        set_entry((equations, len(equations) - 2, i), -1.0)  # The pivot tolerances.
    for m in range(n):
        set_entry((state, m, n), get_entry((initial, n, m)))
        is_diffuse = get_entry((initial, m, n)) != 0
        count += is_diffuse
        scale = 1.0
        if is_diffuse:
            variance = get_entry((work, NOISE, m, m))
            for j in range(0 if variance else n):
                variance += get_entry((work, MAGNITUDES, m, j)) ** 2 * get_entry((work, NOISE, j, j))
            scale = variance / get_entry((initial, m, m)) ** 2  # The row's direction need not be a coordinate axis.
        for i in range(m, n):
            weight = get_entry((initial, m, i))
            if is_diffuse:
                set_entry((state, i, n + count), weight)
            for j in range(m, n if weight else m):
                set_entry((state, i, j), get_entry((state, i, j)) + scale * weight * get_entry((initial, m, j)))
    for j in range(d):
        set_entry((state, len(state) + _MIN_VARIANCES, j), math.inf)
    set_entry((state, len(state) + STATUS, 0), 1.0 + k)
    set_entry((state, len(state) + STATUS, 1), float(k))


@inline_step
def _flush_loadings(state: Floats, n: int, k: int) -> bool:
    """Set negligible loadings to zero, and return whether any others remain."""
    has_loadings = False
    for i in range(n):
        for j in range(n + 1, n + 1 + k):
            is_negligible = abs(get_entry((state, i, j))) < _NEGLIGIBLE_LOADING
            set_entry((state, i, j), 0.0 if is_negligible else get_entry((state, i, j)))
            has_loadings |= not is_negligible
    return has_loadings


@inline_step
def _compare_with_previous(state: Floats, work: Floats, n: int) -> bool:
    """Return whether the covariance equals that of the last call to rounding error, and retain it."""
    is_unchanged = True
    for i in range(n):
        tolerance = 4e-15 * abs(get_entry((state, i, i))) + 4e-16 * get_entry((state, len(state) + MAX_VARIANCES, i))
        set_entry((work, _PREVIOUS, i, n), tolerance)
        for j in range(i + 1 if is_unchanged else 0):
            change = get_entry((state, i, j)) - get_entry((work, _PREVIOUS, i, j))
            is_unchanged &= change * change <= tolerance * get_entry((work, _PREVIOUS, j, n))
        copy_entries((work, _PREVIOUS, i, 0), (state, i, 0), i + 1)
    return is_unchanged


@inline_step
def _filter_steady_rows(
    y: Floats, start: int, stop: int, system: SystemMatrices, state: Floats, work: Floats
) -> tuple[int, float]:
    """Update only the mean, with the last row's gains, until a cell is missing. Return that row and the deviance."""
    dynamics, _, _, _, dynamics_offsets, observation_offsets = system
    d, n, width = y.shape[1], dynamics.shape[1], work.shape[2]
    column, constant, deviance, t = pad_width(d), 0.0, 0.0, start
    # Row i < n maps state i to the next [observations | state]. Rows n and n + 1 alternate as that joint mean, and
    # row n + 2 is its offset.
    current, following, offsets = n, n + 1, (work, _STEADY, n + 2, 0)
    for i in range(n):
        for m in range(n):
            set_entry((work, _STEADY, i, column + m), get_entry((dynamics, 0, m, i)))
        set_entry((work, _STEADY, current, column + i), get_entry((state, i, n)))
    write_matrix_product((work, _STEADY, 0, 0), (work, _STEADY, 0, column), False, (work, _LOADINGS, 0, 0), n, n, d)
    for j in range(d):
        constant += _LOG_2PI + math.log(get_entry((work, _CELLS, j, j)))
    while t < stop and count_observed(y, t) == d:
        if t == start or len(dynamics_offsets) + len(observation_offsets) > 2:
            copy_entries((work, _STEADY, n + 2, column), (dynamics_offsets, get_stack_index(dynamics_offsets, t), 0), n)
            copy_entries(offsets, (observation_offsets, get_stack_index(observation_offsets, t), 0), d)
            add_product(offsets, offsets, (work, _STEADY, n + 2, column), 1, (work, _LOADINGS, 0, 0), width, n, d)
        joint, mean = (work, _STEADY, following, 0), (work, _STEADY, current, column)
        add_matrix_product(joint, offsets, mean, False, (work, _STEADY, 0, 0), 1, n, column + n)
        for j in range(d):
            error = get_entry((work, _STEADY, following, j)) - get_entry((y, t, j))
            deviance += error * error / get_entry((work, _CELLS, j, j))
            add_scaled(joint, error, (work, _WEIGHTS, j, 0), column + n)
        current, following, t = following, current, t + 1
    for i in range(n):
        set_entry((state, i, n), get_entry((work, _STEADY, current, column + i)))
    return t, deviance + constant * (t - start)


@subroutine
def _is_accurate(state: Floats, work: Floats, n: int, d: int, is_final: bool) -> bool:
    """Test the cancellation in every variance so far, and update the bound on the entries of the equations."""
    is_accurate, bound = True, (state, len(state) + STATUS, 2)
    for row in range(n + d):
        matrix_index, i = (MAGNITUDES, row) if row < n else (_CELL_MAGNITUDES, row - n)
        variance = get_entry((state, len(state) + (MAX_VARIANCES if row < n else _MIN_VARIANCES), i))
        terms, total = 0.0 if row < n else get_entry((work, _CELL_NOISE, i, i)), 0.0
        for m in range(n):
            magnitude = get_entry((work, matrix_index, i, m))
            terms += magnitude * magnitude * get_entry((state, len(state) + MAX_VARIANCES, m))
            total += magnitude
        is_pending = variance == 0 and not is_final  # Noise takes up to n rows to reach a lagged state.
        is_accurate &= (is_pending or terms <= MAX_CANCELLATION * variance) and (
            row >= n or abs(get_entry((state, i, n))) < math.inf
        )
        if row >= n:
            set_entry(bound, max(get_entry(bound), total / math.sqrt(variance)))
    return is_accurate


@inline_step
def _compute_diffuse_deviance(equations: Floats, k: int, entry_bound: float) -> float:
    """Return the diffuse coefficients' term of the deviance, or NaN if they are poorly determined."""
    deviance = get_entry((equations, k, k)) ** 2
    for j in range(k):
        pivot, limit = get_entry((equations, j, j)), _MIN_RELATIVE_PIVOT * entry_bound
        for i in range(j):
            limit = max(limit, _MIN_PIVOT_RATIO * abs(get_entry((equations, i, j))))
        deviance += 2 * math.log(pivot) if pivot > limit else math.nan
    return deviance
