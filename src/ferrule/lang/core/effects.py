"""Emitting operations that have an effect."""

from __future__ import annotations

from typing import overload

from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.nodes import Effect, Expr, Let, Var
from ferrule.ir.types import DType
from ferrule.lang.core.context import current, require_device
from ferrule.lang.core.values import Value, computed


@overload
def perform(op: Intrinsic, *args: Expr, result: DType) -> Value: ...
@overload
def perform(op: Intrinsic, *args: Expr, result: None = None) -> None: ...
def perform(op: Intrinsic, *args: Expr, result: DType | None = None) -> Value | None:
    """Emit an effect, and give its result if it has one."""
    builder = require_device(f"`{op.name}`") if op.where == "device" else current()
    if result is None:
        builder.emit(Effect(op, (), args, builder.span))
        return None
    var = Var(builder.name_hint or "result", result)
    builder.emit(Let(var, None, builder.span))
    builder.emit(Effect(op, (var,), args, builder.span))
    return computed(var)
