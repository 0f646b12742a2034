"""Vectorized loops along the rows of small matrices, for use in kernels.

`simd` processes many rows of data side by side. Here the operands are the matrices of one row, whose sizes are known
only at run time. At such sizes LLVM's unrolled loops spend more time on setup than on arithmetic, and take seconds to
compile, so a kernel that calls any function here is compiled for size.

A *location* is an array, or `(array, i, j)` for a 2-D array in C order. There are no bounds checks, and `j` may exceed
the row length. Counts are rounded up to a multiple of `VECTOR_LENGTH` unless stated otherwise, so arrays are padded.
Kernels omit the first argument of each function, which is the builder that emits it.
"""

from llvmlite import ir
from llvmlite.ir import Value
from numba import types

from latentia.jit.row_builder import VECTOR_LENGTH, RowBuilder, define_intrinsic
from latentia.jit.simd import WIDTH
from latentia.jit.vector_ir import INT32, INT64

CANCELLATION = 1e-13  # A sum below this fraction of its terms is treated as rounding error.
_NEAR_UNDERFLOW = 1e-290  # Flushing below this keeps decaying values out of the slow subnormal range.


def _flush_to_zero(rows: RowBuilder, vector: Value, term_magnitudes: Value) -> Value:
    tolerance = rows.multiply_add(_NEAR_UNDERFLOW, CANCELLATION, term_magnitudes)
    return rows.builder.select(rows.compare("<=", rows.compute_magnitude(vector), tolerance), rows.zeros, vector)


def _clear_leading_lanes(rows: RowBuilder, vector: Value, count: Value) -> Value:
    return rows.builder.select(rows.compare("<", rows.lane_indices, count), rows.zeros, vector)


def _sum_weighted_rows(
    rows: RowBuilder, weights: Value, weight_stride: Value, matrix: Value, row_stride: Value, count: Value, size: int
) -> list[Value]:
    """Emit the first `size` vectors of Σₖ weights[k · weight_stride] · matrix[k · row_stride :], for k < `count`."""

    def add_row(_: Value, weight_pointer: Value, row: Value, *totals: Value) -> list[Value]:
        weight = rows.builder.load(weight_pointer)
        vectors = (rows.load_vector(row, k * rows.width) for k in range(size))
        sums = [rows.multiply_add(total, weight, vector) for total, vector in zip(totals, vectors, strict=True)]
        return [rows.offset_pointer(weight_pointer, weight_stride), rows.offset_pointer(row, row_stride), *sums]

    return rows.emit_loop(INT64(0), count, 1, add_row, [weights, matrix, *[rows.zeros] * size])[2:]


@define_intrinsic(types.float64)
def get_entry(_rows: RowBuilder, location: Value) -> Value:
    """Read one entry.

    Parameters
    ----------
    location : location
        The entry.

    Returns
    -------
    float
    """
    return _rows.builder.load(location)


@define_intrinsic()
def set_entry(_rows: RowBuilder, location: Value, value: Value) -> None:
    """Write one entry.

    Parameters
    ----------
    location : location
        The entry.
    value : float
        Its new value.
    """
    _rows.builder.store(value, location)


@define_intrinsic()
def clear_vectors(_rows: RowBuilder, target: Value, count: Value) -> None:
    """Set entries to zero.

    Parameters
    ----------
    target : location
        The first entry.
    count : int
        Number of entries.
    """
    _rows.map_vectors(target, count, lambda _: _rows.zeros)


@define_intrinsic()
def copy_vectors(_rows: RowBuilder, target: Value, source: Value, count: Value) -> None:
    """Copy entries.

    Parameters
    ----------
    target, source : location
        The first entries.
    count : int
        Number of entries.
    """
    _rows.map_vectors(target, count, lambda j: _rows.load_vector(source, j))


@define_intrinsic()
def copy_entries(_rows: RowBuilder, target: Value, source: Value, count: Value) -> None:
    """Copy an exact number of entries, one at a time. A masked vector store is slower on some processors.

    Parameters
    ----------
    target, source : location
        The first entries.
    count : int
        Number of entries, which is not rounded up.
    """

    def copy_entry(j: Value) -> None:
        _rows.builder.store(_rows.builder.load(_rows.offset_pointer(source, j)), _rows.offset_pointer(target, j))

    _rows.emit_loop(INT64(0), count, 1, copy_entry)


@define_intrinsic()
def prefetch_entries(_rows: RowBuilder, source: Value, count: Value) -> None:
    """Start to load entries into the second-level cache.

    Parameters
    ----------
    source : location
        The first entry.
    count : int
        Number of entries.
    """
    is_write, locality, is_data = INT32(0), INT32(2), INT32(1)

    def prefetch_vector(j: Value) -> None:
        _rows.call_symbol(
            "llvm.prefetch.p0", ir.VoidType(), _rows.offset_pointer(source, j), is_write, locality, is_data
        )

    _rows.emit_loop(INT64(0), count, VECTOR_LENGTH, prefetch_vector)


@define_intrinsic()
def add_scaled(_rows: RowBuilder, target: Value, factor: Value, source: Value, count: Value) -> None:
    """Compute `target += factor * source`.

    Parameters
    ----------
    target, source : location
        The first entries.
    factor : float
        The scale.
    count : int
        Number of entries.
    """
    _rows.map_vectors(
        target, count, lambda j: _rows.multiply_add(_rows.load_vector(target, j), factor, _rows.load_vector(source, j))
    )


@define_intrinsic()
def write_scaled(_rows: RowBuilder, target: Value, factor: Value, source: Value, count: Value) -> None:
    """Compute `target = factor * source`.

    Parameters
    ----------
    target, factor, source, count
        As for `add_scaled`.
    """
    _rows.map_vectors(target, count, lambda j: _rows.apply_binary("fmul", factor, _rows.load_vector(source, j)))


@define_intrinsic()
def add_to_lane(_rows: RowBuilder, row: Value, index: Value, value: Value) -> None:
    """Compute `row[index] += value` with a vector store. After a scalar store, the next vector load would stall.

    Parameters
    ----------
    row : location
    index : int
    value : float
    """
    builder = _rows.builder
    start = builder.and_(index, INT64(-VECTOR_LENGTH))
    is_lane = _rows.compare("==", _rows.lane_indices, builder.sub(index, start))
    change = builder.select(is_lane, _rows.broadcast_scalar(value), _rows.zeros)
    _rows.store_vector(builder.fadd(_rows.load_vector(row, start), change), row, start)


@define_intrinsic()
def add_and_flush(_rows: RowBuilder, target: Value, factor: Value, source: Value, count: Value) -> None:
    """Compute `target += factor * source`, with an exact zero where the terms cancel to rounding error.

    Parameters
    ----------
    target, factor, source, count
        As for `add_scaled`.
    """

    def compute_vector(j: Value) -> Value:
        previous = _rows.load_vector(target, j)
        total = _rows.multiply_add(previous, factor, _rows.load_vector(source, j))
        return _flush_to_zero(_rows, total, _rows.compute_magnitude(previous))

    _rows.map_vectors(target, count, compute_vector)


@define_intrinsic()
def flush_cancelled(_rows: RowBuilder, target: Value, magnitudes: Value, count: Value) -> None:
    """Set sums to zero where they are only the rounding error of their terms.

    Parameters
    ----------
    target, magnitudes : location
        The sums, and the total magnitudes of their terms.
    count : int
        Number of entries.
    """
    _rows.map_vectors(
        target, count, lambda j: _flush_to_zero(_rows, _rows.load_vector(target, j), _rows.load_vector(magnitudes, j))
    )


@define_intrinsic()
def add_product(
    _rows: RowBuilder, target: Value, base: Value, weights: Value, weight_stride: Value,
    matrix: Value, row_stride: Value, row_count: Value, count: Value,
) -> None:  # fmt: skip
    """Compute `target = base + weights @ matrix`.

    Parameters
    ----------
    target, base, weights, matrix : location
        The first entries.
    weight_stride, row_stride : int
        Distances in entries between consecutive weights, and between rows of `matrix`.
    row_count, count : int
        The shape of `matrix`.
    """

    def compute_vector(j: Value) -> Value:
        columns = _rows.offset_pointer(matrix, j)
        (product,) = _sum_weighted_rows(_rows, weights, weight_stride, columns, row_stride, row_count, 1)
        return _rows.builder.fadd(_rows.load_vector(base, j), product)

    _rows.map_vectors(target, count, compute_vector)


@define_intrinsic()
def write_product(
    _rows: RowBuilder, target: Value, weights: Value, weight_stride: Value,
    matrix: Value, row_stride: Value, row_count: Value, count: Value,
) -> None:  # fmt: skip
    """Compute `target = weights @ matrix`. The code is longer than that of `add_product`, and faster on long rows.

    Parameters
    ----------
    target, weights, weight_stride, matrix, row_stride, row_count, count
        As for `add_product`.
    """

    def write_group(j: Value, size: int) -> None:
        columns = _rows.offset_pointer(matrix, j)
        for k, total in enumerate(
            _sum_weighted_rows(_rows, weights, weight_stride, columns, row_stride, row_count, size)
        ):
            _rows.store_vector(total, _rows.offset_pointer(target, j), k * VECTOR_LENGTH)

    _rows.emit_grouped_loop(INT64(0), count, write_group)


@define_intrinsic()
def add_magnitudes(
    _rows: RowBuilder, target: Value, weights: Value, matrix: Value, row_stride: Value, row_count: Value, count: Value
) -> None:
    """Compute `target = abs(target) + abs(weights) @ abs(matrix)`.

    Parameters
    ----------
    target, weights, matrix, row_stride, row_count, count
        As for `add_product`, with consecutive weights.
    """

    def add_row(k: Value, row: Value, total: Value) -> list[Value]:
        product = _rows.apply_binary(
            "fmul", _rows.builder.load(_rows.offset_pointer(weights, k)), _rows.load_vector(row)
        )
        return [_rows.offset_pointer(row, row_stride), _rows.builder.fadd(total, _rows.compute_magnitude(product))]

    def compute_vector(j: Value) -> Value:
        initial_values = [_rows.offset_pointer(matrix, j), _rows.compute_magnitude(_rows.load_vector(target, j))]
        return _rows.emit_loop(INT64(0), row_count, 1, add_row, initial_values)[1]

    _rows.map_vectors(target, count, compute_vector)


@define_intrinsic()
def apply_reflection(
    _rows: RowBuilder, top: Value, dense: Value, dots: Value, width: Value, row_count: Value,
    j: Value, c: Value, s: Value, h: Value,
) -> None:  # fmt: skip
    """Apply one Householder reflection along v, which is column `j` of `dense`::

        new = c · top + s · dots;   dense −= v · h · (top + new);   top = new

    Parameters
    ----------
    top, dense : location
        The pivot row, and the first of the dense rows. Entries before column `j` are left undefined.
    dots : location
        On entry vᵀ · dense. On exit the same products for column `j + 1`.
    width, row_count, j : int
        The padded row length, the number of dense rows, and the pivot column.
    c, s, h : float
        The coefficients of the formula.
    """
    builder = _rows.builder

    def reflect_group(column: Value, size: int) -> None:
        top_group, dots_group = _rows.offset_pointer(top, column), _rows.offset_pointer(dots, column)
        offsets = range(0, size * VECTOR_LENGTH, VECTOR_LENGTH)
        changes = []
        for offset in offsets:
            old = _rows.load_vector(top_group, offset)
            new = _rows.multiply_add(_rows.apply_binary("fmul", c, old), s, _rows.load_vector(dots_group, offset))
            change = _rows.apply_binary("fmul", builder.fneg(h), builder.fadd(old, new))
            if offset == 0:  # Later groups still read v.
                pivot_lane = builder.sub(j, column)
                new = _clear_leading_lanes(_rows, new, pivot_lane)
                change = _clear_leading_lanes(_rows, change, builder.add(pivot_lane, INT64(1)))
            _rows.store_vector(new, top_group, offset)
            changes.append(change)

        def reflect_row(_: Value, v_pointer: Value, row: Value, *totals: Value) -> list[Value]:
            weight = builder.load(v_pointer)
            vectors = [
                _rows.multiply_add(_rows.load_vector(row, offset), weight, change)
                for offset, change in zip(offsets, changes, strict=True)
            ]
            for offset, vector in zip(offsets, vectors, strict=True):
                _rows.store_vector(vector, row, offset)
            next_weight = builder.load(_rows.offset_pointer(v_pointer, 1))
            sums = [_rows.multiply_add(total, next_weight, x) for total, x in zip(totals, vectors, strict=True)]
            return [_rows.offset_pointer(v_pointer, width), _rows.offset_pointer(row, width), *sums]

        initial_values = [_rows.offset_pointer(dense, j), _rows.offset_pointer(dense, column), *[_rows.zeros] * size]
        next_dots = _rows.emit_loop(INT64(0), row_count, 1, reflect_row, initial_values)[2:]
        for offset, total in zip(offsets, next_dots, strict=True):
            _rows.store_vector(total, dots_group, offset)

    # Each vector needs two registers here, for its change and its dot product, so groups are smaller.
    _rows.emit_grouped_loop(builder.and_(j, INT64(-VECTOR_LENGTH)), width, reflect_group, WIDTH // VECTOR_LENGTH)


@define_intrinsic(types.int64)
def call_address(_rows: RowBuilder, address: Value, context: Value, *arguments: Value) -> Value:
    """Call the C function `int64 f(void *context, ...)`.

    Parameters
    ----------
    address, context : int
        Addresses of the function and of its first argument.
    *arguments : int, float or location
        The other arguments.

    Returns
    -------
    int
    """
    return _rows.call_address(address, INT64, _rows.builder.inttoptr(context, ir.IntType(8).as_pointer()), *arguments)
