"""The builder of LLVM vector instructions that `simd`, `row_vectors` and the tracer share."""

from collections.abc import Callable, Sequence

from llvmlite import ir

DOUBLE, INT64, INT32, BOOLEAN = ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.IntType(1)
MANTISSA_BITS, EXPONENT_BIAS = 52, 1023
# Adding this to an integer-valued float n leaves the biased exponent of 2ⁿ in the low bits.
EXPONENT_OFFSET = 2.0**MANTISSA_BITS + EXPONENT_BIAS

type Operand = ir.Value | float
type LoopBody = Callable[..., Sequence[ir.Value] | None]


class VectorBuilder:
    """Emits operations on scalars and on vectors of one width.

    A Python number takes the type of the other operand, and a scalar that is combined with a vector is broadcast.
    Floating-point operations may be fused, but are not reassociated.

    Parameters
    ----------
    builder : ir.IRBuilder
        The position at which to emit. It is available as `builder` for other instructions.
    width : int
        Number of lanes.
    """

    def __init__(self, builder: ir.IRBuilder, width: int) -> None:
        self.builder, self.width = builder, width
        self.vector_type = ir.VectorType(DOUBLE, width)

    @property
    def zeros(self) -> ir.Value:
        """A vector of floating-point zeros."""
        return self.vector_type(None)

    @property
    def lane_indices(self) -> ir.Value:
        """The integer vector 0, 1, ..., `width` - 1."""
        return ir.VectorType(INT64, self.width)(list(range(self.width)))

    def broadcast_scalar(self, value: ir.Value) -> ir.Value:
        """Copy a scalar to every lane.

        Parameters
        ----------
        value : ir.Value
            A scalar, or a vector, which is returned unchanged.

        Returns
        -------
        ir.Value
            A vector.
        """
        if isinstance(value.type, ir.VectorType):
            return value
        vector_type = ir.VectorType(value.type, self.width)
        if isinstance(value, ir.Constant):
            splat = ir.FormattedConstant(value.type, f"splat ({value})")
            splat.type = vector_type  # The constructor would repeat the text once per lane.
            return splat
        first_lane = self.builder.insert_element(vector_type(None), value, INT32(0))
        return self.builder.shuffle_vector(first_lane, first_lane, ir.VectorType(INT32, self.width)(None))

    def apply_binary(self, instruction: str, left: Operand, right: Operand) -> ir.Value:
        """Emit a binary operation.

        Parameters
        ----------
        instruction : str
            A method of `ir.IRBuilder`, such as "fadd" or "lshr".
        left, right : ir.Value or number
            The operands.

        Returns
        -------
        ir.Value
            The result.
        """
        flags = ("contract",) if instruction in ("fadd", "fsub", "fmul") else ()
        return getattr(self.builder, instruction)(*self._match_types(left, right), flags=flags)

    def multiply_add(self, total: Operand, left: Operand, right: Operand) -> ir.Value:
        """Emit `total + left * right`.

        Parameters
        ----------
        total, left, right : ir.Value or float
            Floating-point operands.

        Returns
        -------
        ir.Value
            The result, with one rounding where the processor has a fused instruction.
        """
        return self.apply_binary("fadd", total, self.apply_binary("fmul", left, right))

    def compare(self, operator: str, left: Operand, right: Operand) -> ir.Value:
        """Emit a comparison of floats or signed integers. As in Python, only "!=" is true for NaN.

        Parameters
        ----------
        operator : str
            "<", "<=", ">", ">=", "==" or "!=".
        left, right : ir.Value or number
            The operands.

        Returns
        -------
        ir.Value
            A boolean, or a vector of booleans.
        """
        left, right = self._match_types(left, right)
        if _get_element_type(left) != DOUBLE:
            return self.builder.icmp_signed(operator, left, right)
        emit_comparison = self.builder.fcmp_unordered if operator == "!=" else self.builder.fcmp_ordered
        return emit_comparison(operator, left, right)

    def convert_type(self, instruction: str, value: ir.Value, element_type: ir.Type) -> ir.Value:
        """Emit a conversion of a scalar, or of each lane.

        Parameters
        ----------
        instruction : str
            A method of `ir.IRBuilder`, such as "bitcast" or "uitofp".
        value : ir.Value
            The value to convert.
        element_type : ir.Type
            The new scalar type.

        Returns
        -------
        ir.Value
            The result, with the shape of `value`.
        """
        is_vector = isinstance(value.type, ir.VectorType)
        result_type = ir.VectorType(element_type, self.width) if is_vector else element_type
        return getattr(self.builder, instruction)(value, result_type)

    def call_symbol(
        self, name: str, result_type: ir.Type, *arguments: ir.Value, flags: tuple[str, ...] = ()
    ) -> ir.Value:
        """Emit a call to a named function, and declare the function if the module lacks it.

        Parameters
        ----------
        name : str
            Symbol name.
        result_type : ir.Type
            Return type.
        *arguments : ir.Value
            The arguments.
        flags : tuple of str, optional
            Fast-math flags.

        Returns
        -------
        ir.Value
            The result.
        """
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result_type, [argument.type for argument in arguments]), name)
        return self.builder.call(module.globals[name], arguments, fastmath=flags)

    def call_address(self, address: ir.Value, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Emit a call to a C function.

        Parameters
        ----------
        address : ir.Value
            The function's address, as an integer.
        result_type : ir.Type
            Return type.
        *arguments : ir.Value
            The arguments.

        Returns
        -------
        ir.Value
            The result.
        """
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        return self.builder.call(self.builder.inttoptr(address, function_type.as_pointer()), arguments)

    def call_elementwise(self, name: str, *arguments: ir.Value) -> ir.Value:
        """Emit a call to a floating-point intrinsic of LLVM.

        Parameters
        ----------
        name : str
            Base name, such as "fabs".
        *arguments : ir.Value
            Scalars, or vectors.

        Returns
        -------
        ir.Value
            The result, with the type of the arguments.
        """
        value_type = arguments[0].type
        suffix = f"v{self.width}f64" if isinstance(value_type, ir.VectorType) else "f64"
        return self.call_symbol(f"llvm.{name}.{suffix}", value_type, *arguments)

    def reduce_lanes(self, operation: str, vector: ir.Value) -> ir.Value:
        """Emit a reduction over the lanes.

        Parameters
        ----------
        operation : str
            "and" or "or" for booleans. For floats, "fadd", which sums in any order, or "fmax", which assumes no NaN.
        vector : ir.Value
            The operand.

        Returns
        -------
        ir.Value
            A scalar.
        """
        name = f"llvm.vector.reduce.{operation}.v{self.width}"
        if operation == "fadd":
            return self.call_symbol(f"{name}f64", DOUBLE, DOUBLE(0), vector, flags=("reassoc",))
        if operation == "fmax":
            return self.call_symbol(f"{name}f64", DOUBLE, vector, flags=("nnan",))
        return self.call_symbol(f"{name}i1", BOOLEAN, vector)

    def compute_power_of_two(self, biased_exponent: ir.Value) -> ir.Value:
        """Emit 2ⁿ.

        Parameters
        ----------
        biased_exponent : ir.Value
            Integers whose low 12 bits are n + `EXPONENT_BIAS`.

        Returns
        -------
        ir.Value
            Floats.
        """
        return self.convert_type("bitcast", self.apply_binary("shl", biased_exponent, MANTISSA_BITS), DOUBLE)

    def extract_exponent(self, value: ir.Value) -> ir.Value:
        """Emit ⌊log₂ value⌋.

        Parameters
        ----------
        value : ir.Value
            Positive, normal floats.

        Returns
        -------
        ir.Value
            Integer-valued floats.
        """
        biased_exponent = self.apply_binary("lshr", self.convert_type("bitcast", value, INT64), MANTISSA_BITS)
        # With the exponent field of 2⁵², the low bits count units. This avoids an integer-to-float conversion.
        bits = self.apply_binary("or_", biased_exponent, (EXPONENT_BIAS + MANTISSA_BITS) << MANTISSA_BITS)
        return self.builder.fsub(*self._match_types(self.convert_type("bitcast", bits, DOUBLE), EXPONENT_OFFSET))

    def offset_pointer(self, pointer: ir.Value, offset: ir.Value | int) -> ir.Value:
        """Emit pointer arithmetic.

        Parameters
        ----------
        pointer : ir.Value
            The base address.
        offset : ir.Value or int
            Number of elements.

        Returns
        -------
        ir.Value
            The new address.
        """
        return self.builder.gep(pointer, [INT64(offset) if isinstance(offset, int) else offset])

    def load_vector(self, pointer: ir.Value, offset: ir.Value | int = 0, mask: ir.Value | None = None) -> ir.Value:
        """Emit a load of `width` consecutive floats, which need no alignment beyond their own.

        Parameters
        ----------
        pointer, offset
            The address of the first float, as for `offset_pointer`.
        mask : ir.Value, optional
            The lanes to read. The others are zero.

        Returns
        -------
        ir.Value
            A vector.
        """
        address = self._get_vector_address(pointer, offset)
        if mask is None:
            return self.builder.load(address, align=8)
        name = f"llvm.masked.load.v{self.width}f64.p0"
        return self.call_symbol(name, self.vector_type, address, INT32(8), mask, self.zeros)

    def store_vector(
        self, vector: ir.Value, pointer: ir.Value, offset: ir.Value | int = 0, mask: ir.Value | None = None
    ) -> None:
        """Emit a store of `width` consecutive floats.

        Parameters
        ----------
        vector : ir.Value
            The values.
        pointer, offset
            The address of the first float, as for `offset_pointer`.
        mask : ir.Value, optional
            The lanes to write.
        """
        address = self._get_vector_address(pointer, offset)
        if mask is None:
            self.builder.store(vector, address, align=8)
        else:
            self.call_symbol(f"llvm.masked.store.v{self.width}f64.p0", ir.VoidType(), vector, address, INT32(8), mask)

    def emit_loop(
        self, start: ir.Value, stop: ir.Value, step: int, emit_body: LoopBody, initial_values: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        """Emit `for index in range(start, stop, step): values = body(index, *values)`.

        Parameters
        ----------
        start, stop, step
            The range, with a positive step.
        emit_body : callable
            Takes the index and the loop-carried values, emits one iteration, and returns their next values.
        initial_values : sequence of ir.Value, optional
            The loop-carried values on entry.

        Returns
        -------
        list of ir.Value
            The loop-carried values on exit.
        """
        builder, preheader = self.builder, self.builder.block
        header, body, exit_block = (builder.append_basic_block(name) for name in ("header", "body", "exit"))
        builder.branch(header)
        builder.position_at_end(header)
        index, *values = phi_nodes = [builder.phi(value.type) for value in (start, *initial_values)]
        builder.cbranch(builder.icmp_signed("<", index, stop), body, exit_block)
        builder.position_at_end(body)
        next_values = emit_body(index, *values) or ()
        next_index = builder.add(index, INT64(step), flags=("nsw",))
        for phi, initial, updated in zip(phi_nodes, (start, *initial_values), (next_index, *next_values), strict=True):
            phi.add_incoming(initial, preheader)
            phi.add_incoming(updated, builder.block)
        builder.branch(header)
        builder.position_at_end(exit_block)
        return values

    def disable_unrolling(self) -> None:
        """Compile the current function for size, which stops LLVM from unrolling its loops."""
        self.builder.function.attributes.add("optsize")

    def _get_vector_address(self, pointer: ir.Value, offset: ir.Value | int) -> ir.Value:
        return self.builder.bitcast(self.offset_pointer(pointer, offset), self.vector_type.as_pointer())

    def _match_types(self, left: Operand, right: Operand) -> tuple[ir.Value, ir.Value]:
        first = left if isinstance(left, ir.Value) else _get_element_type(right)(left)
        second = right if isinstance(right, ir.Value) else _get_element_type(left)(right)
        if isinstance(first.type, ir.VectorType) or isinstance(second.type, ir.VectorType):
            return self.broadcast_scalar(first), self.broadcast_scalar(second)
        return first, second


def _get_element_type(value: ir.Value) -> ir.Type:
    return value.type.element if isinstance(value.type, ir.VectorType) else value.type
