"""The backward pass over the rows that have diffuse coefficients (see `diffuse`), and the sampler of state paths.

The sources of such a row are its coefficients δ and then z. Both the state and the sources of the row before are
affine in them, so the recursion is that of `kalman_smoother` in more variables.
"""

from latentia.backends.cpu.kalman.diffuse_output import DETERMINED, get_record_size, mark_infinite
from latentia.backends.cpu.kalman.square_root import triangularize
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.row_vectors import add_product, clear_vectors, copy_entries, copy_vectors, get_entry


@inline_step
def _load_state_map(factors: Floats, record_index: Ints, records: Floats, t: int, n: int, state_map: Floats) -> None:
    """Write row t's state as an affine map of its sources: a row for the constant, and one for each source."""
    offset, prior_count, count = record_index[t, 0], record_index[t, 1], record_index[t, 2]
    copy_vectors((state_map, 0, 0), (factors, t, 0), n)
    for i in range(count):
        copy_vectors((state_map, 1 + i, 0), (records, 0, offset + i * (2 * n + prior_count)), n)
    for i in range(n):
        copy_vectors((state_map, 1 + count + i, 0), (factors, t, (1 + i) * n), n)


@inline_step
def _load_source_map(factors: Floats, record_index: Ints, records: Floats, t: int, n: int, source_map: Floats) -> None:
    """Write the sources of the row before t as an affine map of those of row t.

    After the rows of `_load_state_map` come those of the noise: one for each coefficient that row t retired, and n.
    """
    offset, prior_count, count = record_index[t, 0], record_index[t, 1], record_index[t, 2]
    tail = offset + prior_count * (2 * n + prior_count)
    copy_vectors((source_map, 0, 0), (records, 0, tail + n * prior_count), prior_count)
    copy_vectors((source_map, 0, prior_count), (factors, t, (n + 1) * n), n)
    for i in range(prior_count):
        row, start = 1 + i + n * (i >= count), offset + i * (2 * n + prior_count)
        copy_vectors((source_map, row, 0), (records, 0, start + 2 * n), prior_count)
        copy_vectors((source_map, row, prior_count), (records, 0, start + n), n)
    for i in range(n):
        copy_vectors((source_map, 1 + count + i, 0), (records, 0, tail + i * prior_count), prior_count)
        copy_vectors((source_map, 1 + count + i, prior_count), (factors, t, (n + 2 + i) * n), n)
        clear_vectors((source_map, 1 + prior_count + n + i, 0), prior_count)
        copy_vectors((source_map, 1 + prior_count + n + i, prior_count), (factors, t, (2 * n + 2 + i) * n), n)


@kernel(refcount=False)
def smooth_diffuse_rows(
    factors: Floats,
    record_index: Ints,
    records: Floats,
    ranges: Ints,
    source_means: Floats,
    source_roots: Floats,
    means: Floats,
    covariances: Floats,
    lagged: Floats,
    factor: Floats,
    work: Floats,
    tolerances: Floats,
) -> None:
    """Continue `smooth_rows` over `ranges[s, :2]`, each sequence's rows with coefficients.

    `factor` holds the sources' covariance root. `work` is five matrices of its width: the two maps; the undetermined
    directions and, in row n, the sources' mean; and the roots of x and of the x before.

    Parameters
    ----------
    factors, record_index, records : ndarray
        `Outputs.smoother_factors` and its diffuse records.
    ranges, source_means, source_roots, covariances, lagged, factor : ndarray
    means : ndarray
        Output.
    work : ndarray
        Zeroed scratch, padded to full vectors.
    tolerances : ndarray
        See `triangularize`.
    """
    n, width = means.shape[1], factor.shape[1]
    state_map, source_map, directions, state_root, earlier_root = work[0], work[1], work[2], work[3], work[4]
    zeros, result, mean = (directions, n + 2, 0), (directions, n + 1, 0), (directions, n, 0)
    for s in range(len(ranges)):
        first, last = ranges[s, 0], ranges[s, 1] - 1
        count = record_index[last, 2]
        posterior = record_index[last, 0] + get_record_size(n, record_index[last, 1])
        scales = posterior + count * (count + 1)
        clear_vectors((factor, 0, 0), (count + n) * width)
        for i in range(count):
            is_determined = get_entry((records, 0, scales + i)) == DETERMINED
            copy_entries((factor if is_determined else directions, i, 0), (records, 0, posterior + i * count), count)
        copy_entries(mean, (records, 0, posterior + count * count), count)
        copy_entries((directions, n, count), (source_means, s, 0), n)
        for i in range(n):
            copy_entries((factor, count + i, count), (source_roots, s, i, 0), n)
        final_count = count

        for t in range(last, first - 1, -1):
            prior_count, count = record_index[t, 1], record_index[t, 2]
            size, prior_size = count + n, prior_count + n
            _load_state_map(factors, record_index, records, t, n, state_map)
            _load_source_map(factors, record_index, records, t, n, source_map)
            add_product(result, state_map, mean, 1, (state_map, 1, 0), width, size, n)
            copy_entries((means, t, 0), result, n)
            add_product(result, source_map, mean, 1, (source_map, 1, 0), width, size, prior_size)
            copy_vectors(mean, result, prior_size)
            for i in range(size):
                j = i if t < last else 0  # After one row the factor is triangular.
                add_product((state_root, i, 0), zeros, (factor, i, j), 1, (state_map, 1 + j, 0), width, size - j, n)
                dense_row = (factor, prior_size + i, 0)
                add_product(dense_row, zeros, (factor, i, j), 1, (source_map, 1 + j, 0), width, size - j, prior_size)
            for i in range(n):
                add_product(result, zeros, (state_root, 0, i), width, state_root, width, size, n)
                copy_entries((covariances, t, i * n), result, n)
            for i in range(final_count):
                if get_entry((records, 0, scales + i)) != DETERMINED:
                    add_product(result, zeros, (directions, i, 0), 1, (state_map, 1, 0), width, count, n)
                    mark_infinite(directions, n + 1, n * 0, get_entry((records, 0, scales + i)), covariances, t, n)
                    add_product(result, zeros, (directions, i, 0), 1, (source_map, 1, 0), width, count, prior_count)
                    copy_vectors((directions, i, 0), result, prior_count)
            if len(lagged) and t > first:
                _load_state_map(factors, record_index, records, t - 1, n, state_map)
                for i in range(size):
                    dense_row = (factor, prior_size + i, 0)
                    add_product((earlier_root, i, 0), zeros, dense_row, 1, (state_map, 1, 0), width, prior_size, n)
                for i in range(n):
                    add_product(result, zeros, (state_root, 0, i), width, earlier_root, width, size, n)
                    copy_entries((lagged, t, i * n), result, n)
            clear_vectors((factor, 0, 0), prior_count * width)
            copy_vectors((factor, prior_count, 0), (source_map, 1 + prior_size, 0), n * width)
            copy_vectors((factor, prior_size + size, 0), (source_map, 1 + size, 0), (prior_count - count) * width)
            triangularize(factor, prior_size, prior_size, tolerances)


@kernel(refcount=False)
def draw_paths(
    factors: Floats,
    record_index: Ints,
    records: Floats,
    sequence_offsets: Ints,
    paths: Floats,
    extra_draws: Floats,
    work: Floats,
) -> bool:
    """Turn standard normal draws (paths, rows, n) into paths of the state, in place.

    Parameters
    ----------
    factors, record_index, records : ndarray
        `Outputs.smoother_factors` and its diffuse records.
    sequence_offsets : ndarray of shape (sequences + 1,)
    paths : ndarray
    extra_draws : ndarray of shape (paths, sequences, n)
        Standard normal draws for the diffuse coefficients.
    work : ndarray
        Zeroed scratch, padded to full vectors.

    Returns
    -------
    bool
        Whether all coefficients are determined. If not, the paths are meaningless.
    """
    n, width, state_map, source_map = paths.shape[2], work.shape[2], work[0], work[1]
    sources, partial, x = (work, 2, 0, 0), (work, 2, 1, 0), (work, 2, 2, 0)
    is_determined = True
    for p in range(len(paths)):
        for s in range(len(sequence_offsets) - 1):
            last = sequence_offsets[s + 1] - 1
            count = record_index[last, 2]
            posterior = record_index[last, 0] + get_record_size(n, record_index[last, 1])
            for i in range(count):
                is_determined &= get_entry((records, 0, posterior + count * (count + 1) + i)) == DETERMINED
            mean, root = (records, 0, posterior + count * count), (records, 0, posterior)
            add_product(sources, mean, (extra_draws, p, s, 0), 1, root, count, count, count)
            copy_entries((work, 2, 0, count), (paths, p, last, 0), n)
            for t in range(last, sequence_offsets[s] - 1, -1):
                if t < last and record_index[t + 1, 1]:
                    prior_count = record_index[t + 1, 1]
                    size, prior_size, draws = count + n, prior_count + n, (extra_draws, p, s, count)
                    _load_source_map(factors, record_index, records, t + 1, n, source_map)
                    add_product(x, source_map, sources, 1, (source_map, 1, 0), width, size, prior_size)
                    add_product(partial, x, draws, 1, (source_map, 1 + size, 0), width, prior_count - count, prior_size)
                    add_product(
                        sources, partial, (paths, p, t, 0), 1, (source_map, 1 + prior_size, 0), width, n, prior_size
                    )
                    count = prior_count
                elif t < last:
                    add_product(
                        partial, (factors, t + 1, (n + 1) * n), sources, 1, (factors, t + 1, (n + 2) * n), n, n, n
                    )
                    add_product(sources, partial, (paths, p, t, 0), 1, (factors, t + 1, (2 * n + 2) * n), n, n, n)
                if count:
                    _load_state_map(factors, record_index, records, t, n, state_map)
                    add_product(x, state_map, sources, 1, (state_map, 1, 0), width, count + n, n)
                else:
                    add_product(x, (factors, t, 0), sources, 1, (factors, t, n), n, n, n)
                copy_entries((paths, p, t, 0), x, n)
    return is_determined
