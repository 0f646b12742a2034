"""Products and transposes of whole small matrices, for use in kernels.

A matrix is a location (see `row_vectors`) whose rows are those of its array. Column counts are rounded up to a multiple
of `VECTOR_LENGTH` in products, and both counts to a multiple of `BLOCK_SIZE` in transposes.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import Value

from latentia.jit.row_builder import VECTOR_LENGTH, RowBuilder, define_intrinsic
from latentia.jit.simd import WIDTH
from latentia.jit.vector_ir import INT32, INT64, VectorBuilder

BLOCK_SIZE = 4
_MAX_GROUP_SIZE = 4  # The most vectors of one row that a product keeps in registers.
_TILE_VECTORS = WIDTH // 4  # The sums that fill half of the registers, and hide the latency of a multiply-add.
DENSE = -1


class _Matrix(NamedTuple):
    pointer: Value
    stride: Value

    def get_row(self, rows: VectorBuilder, i: Value, j: Value | int = 0) -> Value:
        """Emit a pointer to entry [i, j]."""
        return rows.offset_pointer(rows.offset_pointer(self.pointer, j), rows.builder.mul(i, self.stride))


class _Product(NamedTuple):
    """The operands of `target = base + weights @ source`, where weight [i, k] is at i · stride + k · `weight_step`."""

    target: _Matrix
    base: _Matrix | None
    weights: _Matrix
    weight_step: Value
    source: _Matrix


def _emit_tile(
    rows: RowBuilder, product: _Product, first_row: Value, column: Value, shape: tuple[int, int], inner: Value | _Matrix
) -> None:
    """Emit a tile of `shape` rows and vectors. `inner` is the inner dimension, or the sparsity pattern of one row."""
    builder, (target, base, weights, weight_step, source) = rows.builder, product
    indices = [builder.add(first_row, INT64(i)) for i in range(shape[0])]
    offsets = range(0, shape[1] * VECTOR_LENGTH, VECTOR_LENGTH)
    row_weights = [_Matrix(weights.get_row(rows, i), weight_step) for i in indices]
    pattern = inner.get_row(rows, first_row) if isinstance(inner, _Matrix) else None

    def add_term(k: Value, *totals: Value) -> list[Value]:
        if pattern is not None:
            k = builder.load(rows.offset_pointer(pattern, builder.add(k, INT64(1))))
        vectors = [rows.load_vector(source.get_row(rows, k, column), offset) for offset in offsets]
        factors = [rows.broadcast_scalar(builder.load(each.get_row(rows, k))) for each in row_weights]
        terms = zip(totals, itertools.product(factors, vectors), strict=True)
        return [rows.multiply_add(total, *term) for total, term in terms]

    cells = list(itertools.product(indices, offsets))
    initial = [rows.load_vector(base.get_row(rows, i, column), j) if base else rows.zeros for i, j in cells]
    totals = rows.emit_loop(INT64(0), inner if pattern is None else builder.load(pattern), 1, add_term, initial)
    for total, (i, offset) in zip(totals, cells, strict=True):
        rows.store_vector(total, target.get_row(rows, i, column), offset)


def _emit_dense_product(
    rows: RowBuilder, product: _Product, row_count: Value, inner_count: Value, column_count: Value, slack: Value
) -> None:
    """Emit a product in tiles of several rows, which share each load of `source`.

    A tile that starts at row i omits the columns from i + `slack`.
    """

    def emit_rows(i: Value, height: int) -> None:
        def emit_columns(column: Value, size: int) -> None:
            _emit_tile(rows, product, i, column, (height, size), inner_count)

        stop = rows.call_symbol("llvm.smin.i64", INT64, column_count, rows.builder.add(i, slack))
        rows.emit_grouped_loop(INT64(0), stop, emit_columns, min(_TILE_VECTORS // height, _MAX_GROUP_SIZE))

    RowBuilder(rows.builder, 1).emit_grouped_loop(INT64(0), row_count, emit_rows, BLOCK_SIZE)


def _emit_sparse_product(
    rows: RowBuilder, product: _Product, row_count: Value, pattern: _Matrix, column_count: Value
) -> None:
    def emit_columns(column: Value, size: int) -> None:
        rows.emit_loop(INT64(0), row_count, 1, lambda i: _emit_tile(rows, product, i, column, (1, size), pattern))

    rows.emit_grouped_loop(INT64(0), column_count, emit_columns, _MAX_GROUP_SIZE)


def _call_dense_product(rows: RowBuilder, product: _Product, *counts: Value) -> None:
    """Emit a call of `_emit_dense_product` as a function, whose one copy serves all call sites in a kernel."""
    target, base, weights, weight_step, source = product
    arguments = [*target, *(base or target), *weights, *source, weight_step, *counts]
    name, module = f"latentia_{'add' if base else 'write'}_matrix_product", rows.builder.module
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [each.type for each in arguments]), name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        body = RowBuilder(ir.IRBuilder(function.append_basic_block()), VECTOR_LENGTH)
        body.disable_unrolling()
        target, own_base, weights, source = (_Matrix(*function.args[k : k + 2]) for k in range(0, 8, 2))
        _emit_dense_product(
            body, _Product(target, base and own_base, weights, function.args[8], source), *function.args[9:]
        )
        body.builder.ret_void()
    rows.builder.call(module.globals[name], arguments)


def _create_product(
    rows: RowBuilder, target: _Matrix, base: _Matrix | None, weights: _Matrix, is_transposed: Value, source: _Matrix
) -> _Product:
    is_transposed, select = rows.compare("!=", is_transposed, 0), rows.builder.select
    oriented = _Matrix(weights.pointer, select(is_transposed, INT64(1), weights.stride))
    return _Product(target, base, oriented, select(is_transposed, weights.stride, INT64(1)), source)


def _emit_product(
    rows: RowBuilder, product: _Product, row_count: Value, inner_count: Value, column_count: Value, slack: Value
) -> None:
    """Emit a dense product. A small one is computed inline, since a call would cost as much as its arithmetic."""

    def emit_row(i: Value) -> None:
        _emit_tile(rows, product, i, INT64(0), (1, 1), inner_count)

    with rows.builder.if_else(rows.compare("<=", column_count, VECTOR_LENGTH)) as (narrow, wide):
        with narrow:
            rows.emit_loop(INT64(0), row_count, 1, emit_row)
        with wide:
            _call_dense_product(rows, product, row_count, inner_count, column_count, slack)


def _define_matrix_intrinsic(emit: Callable[..., None]) -> Callable[..., None]:
    return define_intrinsic(wrap_location=_Matrix)(emit)


@_define_matrix_intrinsic
def write_matrix_product(
    _rows: RowBuilder, target: _Matrix, weights: _Matrix, is_transposed: Value, source: _Matrix,
    row_count: Value, inner_count: Value, column_count: Value,
) -> None:  # fmt: skip
    """Compute `target = weights @ source`.

    Parameters
    ----------
    target, weights, source : location
    is_transposed : bool
        Whether to multiply by the transpose of `weights`.
    row_count, inner_count, column_count : int
    """
    product = _create_product(_rows, target, None, weights, is_transposed, source)
    _emit_product(_rows, product, row_count, inner_count, column_count, column_count)


@_define_matrix_intrinsic
def add_matrix_product(
    _rows: RowBuilder, target: _Matrix, base: _Matrix, weights: _Matrix, is_transposed: Value,
    source: _Matrix, row_count: Value, inner_count: Value, column_count: Value,
) -> None:  # fmt: skip
    """Compute `target = base + weights @ source`.

    Parameters
    ----------
    target, base, weights, source : location
    is_transposed, row_count, inner_count, column_count
        As for `write_matrix_product`.
    """
    product = _create_product(_rows, target, base, weights, is_transposed, source)
    _emit_product(_rows, product, row_count, inner_count, column_count, column_count)


@_define_matrix_intrinsic
def write_lower_product(
    _rows: RowBuilder, target: _Matrix, weights: _Matrix, source: _Matrix, size: Value, inner_count: Value
) -> None:
    """Compute the entries of the square matrix `target = weights @ source` on and below its diagonal.

    Parameters
    ----------
    target, weights, source : location
    size, inner_count : int
    """
    product = _Product(target, None, weights, INT64(1), source)
    _emit_product(_rows, product, size, inner_count, size, INT64(BLOCK_SIZE))


@_define_matrix_intrinsic
def write_sparse_product(
    _rows: RowBuilder, target: _Matrix, weights: _Matrix, is_transposed: Value, source: _Matrix,
    row_count: Value, pattern: _Matrix, column_count: Value, is_symmetric: Value,
) -> None:  # fmt: skip
    """Compute `target = weights @ source` from the nonzero weights.

    Parameters
    ----------
    target, weights, is_transposed, source, row_count, column_count
        As for `write_matrix_product`.
    pattern : location
        Integers. For each row of the result, the number of nonzero weights and then their indices. If
        the first number is `DENSE`, all weights are used.
    is_symmetric : bool
        Whether the result is only needed on and below the diagonal.
    """
    product, builder = _create_product(_rows, target, None, weights, is_transposed, source), _rows.builder
    with builder.if_else(_rows.compare("==", builder.load(pattern.pointer), DENSE)) as (dense, sparse):
        with dense:
            slack = builder.select(_rows.compare("!=", is_symmetric, 0), INT64(BLOCK_SIZE), column_count)
            _call_dense_product(_rows, product, row_count, builder.sub(pattern.stride, INT64(1)), column_count, slack)
        with sparse:
            _emit_sparse_product(_rows, product, row_count, pattern, column_count)


def _load_block(block: VectorBuilder, matrix: _Matrix, i: Value, j: Value) -> list[Value]:
    return [block.load_vector(matrix.get_row(block, block.builder.add(i, INT64(k)), j)) for k in range(BLOCK_SIZE)]


def _store_block(block: VectorBuilder, vectors: Sequence[Value], matrix: _Matrix, i: Value, j: Value) -> None:
    for k, vector in enumerate(vectors):
        block.store_vector(vector, matrix.get_row(block, block.builder.add(i, INT64(k)), j))


def _transpose_block(block: VectorBuilder, vectors: Sequence[Value]) -> list[Value]:
    def shuffle_pair(pair: Sequence[Value], lanes: list[int]) -> Value:
        return block.builder.shuffle_vector(pair[0], pair[1], ir.VectorType(INT32, BLOCK_SIZE)(lanes))

    pairs = [[shuffle_pair(vectors[k : k + 2], [p, p + 4, p + 2, p + 6]) for k in (0, 2)] for p in (0, 1)]
    return [shuffle_pair(pairs[p], [h, h + 1, h + 4, h + 5]) for h in (0, 2) for p in (0, 1)]


@_define_matrix_intrinsic
def transpose_matrix(
    _rows: RowBuilder, target: _Matrix, source: _Matrix, row_count: Value, column_count: Value
) -> None:
    """Write the transpose of `source`.

    Parameters
    ----------
    target, source : location
    row_count, column_count : int
        The shape of `source`.
    """
    block = VectorBuilder(_rows.builder, BLOCK_SIZE)

    def emit_block_row(i: Value) -> None:
        def emit_block(j: Value) -> None:
            _store_block(block, _transpose_block(block, _load_block(block, source, i, j)), target, j, i)

        block.emit_loop(INT64(0), column_count, BLOCK_SIZE, emit_block)

    block.emit_loop(INT64(0), row_count, BLOCK_SIZE, emit_block_row)


@_define_matrix_intrinsic
def add_symmetric(
    _rows: RowBuilder, target: _Matrix, base: _Matrix, square: _Matrix, rest: _Matrix, size: Value, column_count: Value
) -> None:
    """Compute `target = base + [square, rest[:, size:]]`, reading the symmetric `square` on and below its diagonal.

    Parameters
    ----------
    target, base, square, rest : location
    size, column_count : int
        The shape of `target`.
    """
    block, builder = VectorBuilder(_rows.builder, BLOCK_SIZE), _rows.builder

    def store_sums(i: Value, j: Value, terms: Sequence[Value]) -> None:
        _store_block(block, list(map(builder.fadd, _load_block(block, base, i, j), terms, strict=True)), target, i, j)

    def store_upper_block(i: Value, j: Value, terms: Sequence[Value]) -> None:
        is_square = block.compare("<", block.lane_indices, builder.sub(size, j))
        pairs = zip(terms, _load_block(block, rest, i, j), strict=True)
        store_sums(i, j, [builder.select(is_square, *pair) for pair in pairs])

    def emit_block_row(i: Value) -> None:
        def emit_block_pair(j: Value) -> None:
            lower = _load_block(block, square, i, j)
            store_sums(i, j, lower)
            store_upper_block(j, i, _transpose_block(block, lower))

        block.emit_loop(INT64(0), i, BLOCK_SIZE, emit_block_pair)
        diagonal = _load_block(block, square, i, i)
        pairs = enumerate(zip(diagonal, _transpose_block(block, diagonal), strict=True))
        store_upper_block(
            i, i, [builder.select(block.compare("<=", block.lane_indices, k), *pair) for k, pair in pairs]
        )
        block.emit_loop(
            padded_size, column_count, BLOCK_SIZE, lambda j: store_sums(i, j, _load_block(block, rest, i, j))
        )

    padded_size = builder.and_(builder.add(size, INT64(BLOCK_SIZE - 1)), INT64(-BLOCK_SIZE))
    block.emit_loop(INT64(0), size, BLOCK_SIZE, emit_block_row)
