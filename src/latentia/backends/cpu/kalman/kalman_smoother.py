"""The backward pass of every Gaussian smoother, compiled.

The forward pass wrote each state as x = mean + z · root with z standard normal, and each z in terms of the next.
Going back needs only products and QR updates, so nothing is inverted and a singular covariance is no special case.
On a sequence's first rows the diffuse coefficients δ join z, and `diffuse_backward` takes over.
"""

from latentia.backends.cpu.kalman.scalar import smooth_scalar_row
from latentia.backends.cpu.kalman.square_root import triangularize, write_covariance
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import kernel
from latentia.jit.row_builder import VECTOR_LENGTH
from latentia.jit.row_vectors import (
    add_product,
    copy_entries,
    copy_vectors,
    get_entry,
    prefetch_entries,
    set_entry,
    write_product,
)


@kernel(refcount=False)
def smooth_rows(
    factors: Floats,
    ranges: Ints,
    source_means: Floats,
    source_roots: Floats,
    means: Floats,
    covariances: Floats,
    lagged: Floats,
    work: Floats,
    tolerances: Floats,
) -> None:
    """Compute smoothed means (rows, n), covariances (rows, n²) and lagged[t] = Cov(x_t, x_t-1), where those have rows.

    `ranges[s, 1:]` is the start and stop of some rows of sequence s. `source_means` and `source_roots` hold the
    Gaussian of z at the last of them on entry, and before the first on exit. `work` is padded scratch of
    4n + 4 rows: the factor of z (2n), roots of x and of the x before, and means.

    Parameters
    ----------
    factors : ndarray
        `Outputs.smoother_factors` and its diffuse records.
    ranges, source_means, source_roots, covariances, lagged : ndarray
    means : ndarray
        Output.
    work : ndarray
        Zeroed scratch, padded to full vectors.
    tolerances : ndarray
        See `triangularize`.
    """
    n, width, zero = tolerances.shape[1], work.shape[1], len(work) * 0
    # A literal 0 in place of `zero` would compile each callee once more.
    # Rows of `work`, and then offsets in a row of `factors`.
    x, earlier, z, result = 2 * n, 3 * n, 4 * n, 4 * n + 1
    root, shift, slopes, noise = n, (n + 1) * n, (n + 2) * n, (2 * n + 2) * n
    for s in range(len(ranges)):
        copy_entries((work, z, 0), (source_means, s, 0), n)
        for i in range(n):
            copy_entries((work, i, 0), (source_roots, s, i, 0), n)
        for t in range(ranges[s, 2] - 1, ranges[s, 1] - 1, -1):
            if n == 1 and len(means) and not len(lagged):
                mean, sd = smooth_scalar_row(
                    factors, t, get_entry((work, z, 0)), get_entry((work, 0, 0)), means, covariances
                )
                set_entry((work, z, 0), mean)
                set_entry((work, 0, 0), sd)
                continue
            if len(means):
                add_product((work, result, 0), (factors, t, 0), (work, z, 0), 1, (factors, t, root), n, n, n)
                copy_entries((means, t, 0), (work, result, 0), n)
            add_product((work, result, 0), (factors, t, shift), (work, z, 0), 1, (factors, t, slopes), n, n, n)
            copy_vectors((work, z, 0), (work, result, 0), n)
            for i in range(n):
                # Hardware prefetch does not run backwards.
                prefetch_entries((factors, t - 1, 3 * n * i), 3 * n * (n >= VECTOR_LENGTH))
                for row, matrix in ((x + i, root), (n + i, slopes)):
                    write_product((work, row, 0), (work, i, i), 1, (factors, t, matrix + i * n), n, n - i, n)
                copy_vectors((work, i, 0), (factors, t, noise + i * n), n)
            if len(means):
                write_covariance(work, x, n, zero, n, covariances, t, n >= VECTOR_LENGTH)
            if len(lagged) and t > 0:
                for i in range(n):
                    write_product((work, earlier + i, 0), (work, n + i, 0), 1, (factors, t - 1, root), n, n, n)
                for i in range(n):
                    write_product((work, result, 0), (work, x, i), width, (work, earlier, 0), width, n, n)
                    copy_entries((lagged, t, i * n), (work, result, 0), n)
            triangularize(work, n, n, tolerances)
        copy_entries((source_means, s, 0), (work, z, 0), n)
        for i in range(n):
            copy_entries((source_roots, s, i, 0), (work, i, 0), n)
