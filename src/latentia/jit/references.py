"""Named tuples that subroutines pass by address.

Numba passes every array of a tuple as about seven machine arguments. For a tuple of many arrays, those copies are most
of the code that a chain of subroutines compiles.
"""

from collections.abc import Callable, Mapping
from typing import Protocol, cast

from llvmlite import ir
from numba import types
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from latentia.jit.numba_internals import AttributeTemplate, Signature, TargetContext

type _Definition = tuple[Signature, Callable[..., ir.Value]]


class _ReferenceType(types.Type):
    """The Numba type of a named tuple's address."""

    def __init__(self, target: types.BaseNamedTuple) -> None:
        self.target = target
        super().__init__(f"reference({target})")

    def get_field_type(self, name: str) -> types.Type:
        """Return the type of a field, which is another reference if the field is a named tuple.

        Parameters
        ----------
        name : str
            Name of the field.

        Returns
        -------
        numba.types.Type
        """
        field_type = self.target[self.target.fields.index(name)]
        return _ReferenceType(field_type) if isinstance(field_type, types.BaseNamedTuple) else field_type


@register_model(_ReferenceType)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Mapping[types.Type, models.DataModel], numba_type: _ReferenceType) -> None:
        super().__init__(manager, numba_type, manager[numba_type.target].get_value_type().as_pointer())


@infer_getattr
class _ReferenceAttributes(AttributeTemplate):
    key = _ReferenceType

    def generic_resolve(self, reference: _ReferenceType, name: str) -> types.Type:
        return reference.get_field_type(name)


@lower_getattr_generic(_ReferenceType)
def _lower_field(
    _: TargetContext, builder: ir.IRBuilder, reference: _ReferenceType, value: ir.Value, name: str
) -> ir.Value:
    address = builder.gep(value, [ir.IntType(32)(0), ir.IntType(32)(reference.target.fields.index(name))])
    return address if isinstance(reference.get_field_type(name), _ReferenceType) else builder.load(address)


def _define_address(_context: object, value: types.BaseNamedTuple) -> _Definition:
    def lower_call(_: TargetContext, builder: ir.IRBuilder, __: Signature, values: list[ir.Value]) -> ir.Value:
        with builder.goto_entry_block():
            address = builder.alloca(values[0].type)
        builder.store(values[0], address)
        return address

    return _ReferenceType(value)(value), lower_call


def _define_load(_context: object, reference: _ReferenceType) -> _Definition:
    return reference.target(reference), lambda _, builder, __, values: builder.load(values[0])


class _Identity(Protocol):
    def __call__[Fields](self, value: Fields, /) -> Fields: ...


# Copies a named tuple to the stack of a kernel with ``refcount=False``. The result has the same attributes, and is
# valid until that kernel returns.
create_reference = cast("_Identity", intrinsic(_define_address))
# Copies the tuple back, for a callee that takes it by value.
dereference = cast("_Identity", intrinsic(_define_load))
