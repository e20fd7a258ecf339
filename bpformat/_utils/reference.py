"""Passing a named tuple between kernel functions by reference.

numba passes a tuple as one argument for each machine word, so a tuple of many arrays makes every call slow to compile.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from bpformat._utils.intrinsics import IntrinsicDefinition


class Reference(types.Type):
    """A pointer to a named tuple. A field that is itself a named tuple is read as another reference."""

    def __init__(self, tuple_type: types.BaseNamedTuple) -> None:
        self.tuple_type = tuple_type
        super().__init__(f"Reference({tuple_type})")

    def get_field_type(self, name: str) -> types.Type:
        field_type = self.tuple_type[self.tuple_type.fields.index(name)]
        return Reference(field_type) if isinstance(field_type, types.BaseNamedTuple) else field_type


@intrinsic
def create_reference(_: Context, value: types.BaseNamedTuple) -> IntrinsicDefinition:
    """Return a reference that is valid until the calling function returns. It does not count references to arrays."""
    return Reference(value)(value), lambda context, builder, signature, args: cgutils.alloca_once_value(builder, *args)


@register_model(Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, reference: Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.tuple_type).get_value_type().as_pointer())


@infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = Reference

    def generic_resolve(self, reference: Reference, name: str) -> types.Type:
        return reference.get_field_type(name)


@lower_getattr_generic(Reference)
def _load_field(
    context: BaseContext, builder: ir.IRBuilder, reference: Reference, pointer: ir.Value, name: str
) -> ir.Value:
    field = cgutils.gep_inbounds(builder, pointer, 0, reference.tuple_type.fields.index(name))
    return field if isinstance(reference.get_field_type(name), Reference) else builder.load(field)
