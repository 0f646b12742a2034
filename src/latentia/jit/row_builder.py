"""The builder and the decorator that define the intrinsics of `row_vectors` and `small_matrices`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import Value
from numba import types
from numba.extending import intrinsic

from latentia.jit.numba_internals import (
    Signature,
    TargetContext,
    convert_to_c_arguments,
    get_last_axis_length,
    unpack_tuple,
)
from latentia.jit.vector_ir import INT64, VectorBuilder

VECTOR_LENGTH = 8
_MAX_GROUP_SIZE = 7  # The most vectors that a loop keeps in registers.


def pad_size(size: int) -> int:
    """Round a size up to a multiple of `VECTOR_LENGTH`.

    Parameters
    ----------
    size : int
        Number of entries.

    Returns
    -------
    int
        The padded number of entries.
    """
    return -(-size // VECTOR_LENGTH) * VECTOR_LENGTH


class RowBuilder(VectorBuilder):
    """Emits loops along the rows of small matrices."""

    def emit_grouped_loop(
        self, start: Value, stop: Value, emit_group: Callable[[Value, int], None], max_size: int = _MAX_GROUP_SIZE
    ) -> None:
        """Cover `start:stop` with `emit_group(column, vector_count)`, specialized for each count up to `max_size`.

        Parameters
        ----------
        start, stop : ir.Value
        emit_group : callable
        max_size : int, optional
        """
        builder = self.builder

        def emit_switch(column: Value) -> None:
            full_block, exit_block = builder.append_basic_block("full"), builder.append_basic_block("exit")
            remaining_entries = builder.sub(builder.add(stop, INT64(self.width - 1)), column)
            switch = builder.switch(
                self.apply_binary("lshr", remaining_entries, self.width.bit_length() - 1), full_block
            )
            for size in range(1, max_size + 1):
                block = full_block if size == max_size else builder.append_basic_block("partial")
                if size < max_size:
                    switch.add_case(INT64(size), block)
                builder.position_at_end(block)
                emit_group(column, size)
                builder.branch(exit_block)
            builder.position_at_end(exit_block)

        self.emit_loop(start, stop, max_size * self.width, emit_switch)

    def compute_magnitude(self, vector: Value) -> Value:
        """Emit the absolute value of each lane.

        Parameters
        ----------
        vector : ir.Value

        Returns
        -------
        ir.Value
        """
        return self.call_elementwise("fabs", vector)

    def map_vectors(self, target: Value, count: Value, compute_vector: Callable[[Value], Value]) -> None:
        """Emit `target[j : j + width] = compute_vector(j)` for each vector of the first `count` entries.

        Parameters
        ----------
        target, count : ir.Value
        compute_vector : callable
        """
        self.emit_loop(INT64(0), count, self.width, lambda j: self.store_vector(compute_vector(j), target, j))


def define_intrinsic(
    result_type: types.Type = types.void, wrap_location: Callable[[Value, Value], object] | None = None
) -> Callable[[Callable[..., Value | None]], Callable[..., Any]]:
    """Make `emit(builder, *arguments)` callable from kernels. Locations reach `emit` as pointers.

    Parameters
    ----------
    result_type : numba type, optional
    wrap_location : callable, optional
        Converts a location's pointer and its array's row length to the argument that `emit` receives.

    Returns
    -------
    callable
        A decorator.
    """

    def decorate_emitter(emit: Callable[..., Value | None]) -> Callable[..., Any]:
        def lower_call(
            context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: list[Value]
        ) -> Value:
            rows = RowBuilder(builder, VECTOR_LENGTH)
            rows.disable_unrolling()
            arguments = unpack_tuple(builder, values[0], signature.args[0])
            converted = convert_to_c_arguments(context, builder, arguments)
            for i, (value, value_type) in enumerate(arguments):
                if wrap_location and isinstance(value_type, types.Array | types.BaseTuple):
                    array = unpack_tuple(builder, value, value_type)[0]
                    converted[i] = wrap_location(converted[i], get_last_axis_length(context, builder, array))
            return emit(rows, *converted)

        def infer_types(_: object, *argument_types: types.Type) -> tuple[Signature, object]:
            return result_type(types.StarArgTuple.from_types(argument_types)), lower_call

        infer_types.__name__, infer_types.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(infer_types)

    return decorate_emitter
