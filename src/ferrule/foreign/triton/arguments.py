"""Gives a launch's arguments the types that Triton's own launch would."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction, KernelParam

from ferrule.foreign.choices import simplified
from ferrule.foreign.triton.compiling import Path, Request
from ferrule.foreign.triton.descriptors import TensorDescriptor
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Const, Expr
from ferrule.ir.types import BOOL, INT32, INT64, SCALARS, UINT64, DType, Pointer
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current, error
from ferrule.lang.core.slots import SlotTensor
from ferrule.lang.core.values import TypeName, Value

_NAMES = {
    BOOL: "u1",
    **{SCALARS[f"int{bits}"]: f"i{bits}" for bits in (8, 16, 32, 64)},
    **{SCALARS[f"uint{bits}"]: f"u{bits}" for bits in (8, 16, 32, 64)},
    **{SCALARS[f"float{bits}"]: f"fp{bits}" for bits in (16, 32, 64)},
    SCALARS["bfloat16"]: "bf16",
    SCALARS["float8_e4m3fn"]: "fp8e4nv",
    SCALARS["float8_e5m2"]: "fp8e5",
}
_TYPES = {"i1": BOOL} | {name: dtype for dtype, name in _NAMES.items()}


@dataclass(frozen=True)
class Argument:
    """One that is passed at run time."""

    path: Path
    name: str
    value: BufferView | Value | TensorDescriptor
    can_be_hinted: bool = False  # Whether Triton would tell its compiler about a multiple of 16.


def rebuilt(original: Sequence[object], items: Sequence[object]) -> object:
    """Other items in the same kind of tuple or list. A kernel can read a named tuple's fields."""
    return getattr(type(original), "_make", type(original))(items)  # type: ignore[call-arg]


def _name_of(dtype: DType, parameter: str) -> str:
    if dtype not in _NAMES:
        raise error(f"Triton has no type for `{parameter}`, which is {dtype}", "use .view(dtype)")
    return _NAMES[dtype]


def specialise(
    kernel: JITFunction, given: Mapping[str, object], options: Mapping[str, object]
) -> tuple[Request, list[Argument]]:
    """Emits the checks of the run-time arguments, too."""
    binder = _Binder()
    signature = {
        each.name: binder.constant((each.num,), each.name, given[each.name])
        if each.is_constexpr
        else binder.bind((each.num,), each, given[each.name])
        for each in kernel.params
    }
    return Request(kernel, signature, binder.constants, options), binder.arguments


class _Binder:
    def __init__(self) -> None:
        self.constants: dict[Path, object] = {}
        self.arguments: list[Argument] = []

    def constant(self, path: Path, name: str, value: object) -> str:
        if isinstance(value, BufferView | SlotTensor | TensorDescriptor):
            raise error(f"`{name}` is a tl.constexpr, so it cannot be a tensor")
        if isinstance(value, TypeName):
            value = tl.str_to_ty(_name_of(value.type, name), None)
        self.constants[path] = value
        return "constexpr"

    def bind(self, path: Path, parameter: KernelParam, value: object) -> object:
        """Gives the entry of Triton's signature."""
        name = parameter.name
        if value is None or isinstance(value, JITCallable | tl.constexpr):
            return self.constant(path, name, value)
        if isinstance(value, tuple):
            items = [self.bind((*path, i), parameter, item) for i, item in enumerate(value)]
            return rebuilt(value, items)
        if isinstance(value, TensorDescriptor):
            value.require_valid(name)
            self.arguments.append(Argument(path, name, value))
            block = ", ".join(map(str, value.block_shape))
            return f"tensordesc<{_name_of(value.base.ir.dtype, name)}[{block}]>"
        value = value.buffer() if isinstance(value, SlotTensor) else value
        if isinstance(value, BufferView):
            return self._pointer(path, parameter, value, build.pointer_of(value.ir.data))
        if isinstance(value, Value) and isinstance(value.type, Pointer):
            fixed = Value(current().share(value.expr, name))
            return self._pointer(path, parameter, fixed, value.type)
        if not values.is_numeric(value):
            raise error(
                f"`{name}` cannot be {values.describe(value)}",
                "pass a tensor of the plugin, a workspace or a number, or make it a tl.constexpr",
            )
        return self._number(path, parameter, value)

    def _pointer(
        self, path: Path, parameter: KernelParam, value: BufferView | Value, kind: Pointer
    ) -> str:
        name, annotated = parameter.name, parameter.annotation_type
        if kind.scope != "global":
            raise error(f"`{name}` is local to the host code", "use ferrule.workspace")
        if annotated and not annotated.startswith("*"):
            raise error(f"`{name}` is annotated as {annotated}, so it cannot be a tensor")
        self.arguments.append(Argument(path, name, value, _can_be_hinted(parameter)))
        return str(annotated or f"*{'k' * parameter.is_const}{_name_of(kind.pointee, name)}")

    def _number(self, path: Path, parameter: KernelParam, value: object) -> str:
        builder, name, annotated = current(), parameter.name, parameter.annotation_type
        if annotated.startswith("*"):
            raise error(f"`{name}` is annotated as a pointer, so it cannot be a number")
        value = simplified(value) if isinstance(value, Value) else value
        dtype = _TYPES[annotated] if annotated else _natural_type(value)
        if type(value) is int and value == 1 and not (annotated or parameter.do_not_specialize):
            return self.constant(path, name, 1)
        expr = _converted(value, dtype, f"`{name}`")
        is_hinted = dtype.is_integer and not dtype.is_bool and _can_be_hinted(parameter)
        self.arguments.append(Argument(path, name, Value(builder.share(expr, name)), is_hinted))
        return _NAMES[dtype]


def _can_be_hinted(parameter: KernelParam) -> bool:
    return not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)


def _natural_type(value: object) -> DType:
    """Triton types an integer by its value. One that is not known yet is taken to be small."""
    found = values.operand(value)
    if isinstance(found, bool):
        return BOOL
    if isinstance(found, int):
        return next((x for x in (INT32, INT64) if x.lowest <= found <= x.highest), UINT64)
    if isinstance(found, float) or build.dtype_of(found).is_float:
        return SCALARS["float32"]
    return BOOL if found.type == BOOL else INT32


def _converted(value: object, dtype: DType, what: str) -> Expr:
    if dtype.is_float or dtype.is_bool:
        return values.convert(value, dtype)
    if not isinstance(value, Value):
        if not isinstance(value, numbers.Integral):
            raise error(f"{what} must be an integer, not {value}")
        return values.convert(value, dtype)
    builder = current()
    expr = builder.share(values.as_integer(value, what))
    given = build.dtype_of(expr)
    message = (
        f"{builder.span}: {what} of a Triton kernel is {dtype}, unless it is annotated with a "
        "wider type such as tl.int64, so it cannot be "
    )
    fits: Expr = build.TRUE
    if given.lowest < dtype.lowest:
        fits = build.binary(ops.GREATER_EQUAL, expr, Const(dtype.lowest, given))
    if given.highest > dtype.highest:
        is_small = build.binary(ops.LESS_EQUAL, expr, Const(dtype.highest, given))
        fits = build.binary(ops.AND, fits, is_small)
    builder.require(fits, "argument", message, expr)
    return build.cast(expr, dtype)
