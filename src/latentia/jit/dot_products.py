"""Dot products of array rows in blocks of two by two, which load half as many vectors as separate products."""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.numba_internals import Signature, TargetContext
from latentia.jit.simd import WIDTH, broadcast_lanes, disable_unrolling, load_lanes, sum_lanes
from latentia.jit.vector_ir import INT32, VectorBuilder


@intrinsic
def _add_products(
    _context: object, total: types.Type, left: types.Type, right: types.Type
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Add `left * right` to the lower half of the lanes. Four such sums then fit in the registers with their inputs."""

    def lower_call(_: TargetContext, builder: ir.IRBuilder, __: Signature, values: list[ir.Value]) -> ir.Value:
        halves = VectorBuilder(builder, WIDTH // 2)

        def select_lanes(first: ir.Value, second: ir.Value, start: int, count: int) -> ir.Value:
            return builder.shuffle_vector(first, second, ir.VectorType(INT32, count)(list(range(start, start + count))))

        lower, upper = ([select_lanes(each, each, start, WIDTH // 2) for each in values] for start in (0, WIDTH // 2))
        return select_lanes(halves.multiply_add(halves.multiply_add(*lower), *upper[1:]), halves.zeros, 0, WIDTH)

    return total(total, left, right), lower_call


@inline_step
def compute_dot_products(
    left: Floats, left_indices: tuple[int, int, int], right: Floats, right_indices: tuple[int, int, int], length: int
) -> tuple[float, float, float, float]:
    """Compute the dot products of two rows of one array with two rows of another.

    Parameters
    ----------
    left, right : ndarray
        Two-dimensional arrays.
    left_indices, right_indices : tuple of int
        The two rows of each, and the first column.
    length : int
        Number of columns, a multiple of WIDTH.

    Returns
    -------
    tuple of float
        The two products of the first left row, and then those of the second.
    """
    disable_unrolling()
    (a, b, left_start), (c, d, right_start) = left_indices, right_indices
    zero = ac = ad = bc = bd = broadcast_lanes(0)
    for t in range(0, length, WIDTH):
        first, second = load_lanes(zero, left, (a, left_start + t)), load_lanes(zero, left, (b, left_start + t))
        third, fourth = load_lanes(zero, right, (c, right_start + t)), load_lanes(zero, right, (d, right_start + t))
        ac, ad = _add_products(ac, first, third), _add_products(ad, first, fourth)
        bc, bd = _add_products(bc, second, third), _add_products(bd, second, fourth)
    return sum_lanes(ac), sum_lanes(ad), sum_lanes(bc), sum_lanes(bd)
