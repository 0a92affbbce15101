"""Tensors and fields as a plugin's compiled host code sees them."""

from __future__ import annotations

from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Buffer, Call, Const, Expr
from ferrule.ir.types import BOOL, INT32, INT64, SCALARS, TYPE_CODES, TYPE_NAMES, UINT8, DType
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView, make_view
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import Value
from ferrule.lang.parser.host import SlotTensor
from ferrule.plugins.authoring.fields import FieldInfo
from ferrule.plugins.authoring.interface import InputInfo


class PluginTensor(SlotTensor):
    """An input or an output. Code that uses only `raw` and `has_dtype` serves all its types."""

    is_type_consulted = False

    @property
    def element(self) -> DType:
        self.is_type_consulted = True
        return self._element

    @element.setter
    def element(self, dtype: DType) -> None:
        self._element = dtype

    @property
    def raw(self) -> Any:
        """Its bytes, as a flat uint8 buffer."""
        return make_view(self.name, self.pointer(UINT8), UINT8, [self.ask(host.SLOT_BYTES)])

    def has_dtype(self, dtype: str) -> Any:
        """Whether it holds `dtype`, as a value that is read at run time."""
        return (
            Value(self.ask(host.SLOT_TYPE, result=INT32))
            == TYPE_CODES[values.as_dtype(dtype).element_name]
        )


class _PerhapsAbsent(PluginTensor):
    """An input that may turn out to be absent at run time, and would then have no type."""

    @property
    def element(self) -> DType:
        raise error(
            f"`{self.name}` may be absent, so its type is not known",
            "use its `shape`, `raw` and `has_dtype`, or declare it without none_if_absent=False",
        )

    @element.setter
    def element(self, dtype: DType) -> None:
        pass


def input_tensor(info: InputInfo, slot: int, type_code: int) -> PluginTensor | None:
    if not info.none_if_absent:
        return _PerhapsAbsent(info.name, slot, UINT8)
    if not type_code:
        return None
    return PluginTensor(info.name, slot, SCALARS[TYPE_NAMES[type_code]], info.ndim)


def _number(name: str, slot: int, dtype: DType) -> Value:
    element = Call(host.SLOT_ELEMENT, (build.integer(slot), build.integer(0)), dtype)
    return Value(current().let_on_entry(name, element))


def prepared(name: str, slot: int, result: Buffer | DType) -> BufferView | Value:
    """What a prepare step kept. Its constant extents stay constants, which simplifies offsets."""
    if isinstance(result, DType):
        return _number(name, slot, result)
    tensor = SlotTensor(name, slot, result.dtype, len(result.shape))
    view = tensor.buffer().ir
    extents = zip(result.shape, view.shape, strict=True)
    shape = [made if isinstance(made, Const) else read for made, read in extents]
    return make_view(name, view.data, result.dtype, shape)


class _ListField(SlotTensor):
    def __getitem__(self, key: Any) -> Any:
        given = Value(current().share(build.cast(values.as_integer(key, "an index"), INT64)))
        index = values.choose(given < 0, given + self.size, given)
        message = (
            f"the field `{self.name}` has ",
            self.size.expr,
            " numbers, so it has no index ",
            given.expr,
        )
        current().require(((index >= 0) & (index < self.size)).expr, "argument", *message)
        return Value(self.ask(host.SLOT_ELEMENT, index.expr, result=self.element))

    def pointer(self, dtype: DType | None = None) -> Expr:
        raise error(
            f"`{self.name}` is a list, which only host code can read",
            "pass its elements one by one, or declare it as a ferrule.Array",
        )


class _TextField:
    def __init__(self, slot: int) -> None:
        self._slot = slot

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, str):
            raise error("a str field can only be compared with a string")
        return Value(
            Call(host.SLOT_EQUALS_TEXT, (build.integer(self._slot), build.text(other)), BOOL)
        )

    def __ne__(self, other: object) -> Any:
        return Value(build.negation((self == other).expr))

    def __bool__(self) -> bool:
        raise error("a str field can only be compared with a string", 'write `!= ""`')

    __hash__ = object.__hash__


def field_value(info: FieldInfo, name: str, slot: int) -> object:
    """A field that is read at run time."""
    if info.dtype == "text":
        return _TextField(slot)
    dtype = SCALARS[info.dtype]
    if info.kind == "scalar":
        return _number(name, slot, dtype)
    return (SlotTensor if info.kind == "array" else _ListField)(name, slot, dtype, 1)
