"""The IR as text in the style of a kernel's source. It is for reading, not for parsing again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import assert_never

from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import (
    Address,
    Allocate,
    Assign,
    Block,
    Body,
    Buffer,
    Call,
    Const,
    Effect,
    Expr,
    Fail,
    For,
    Function,
    If,
    Jump,
    Label,
    Launch,
    Let,
    Load,
    Stmt,
    TensorParam,
    Text,
    Var,
    While,
)
from ferrule.ir.types import BOOL, FLOAT32, INT32, DType, Type

# Python's operators from the loosest to the tightest.
_LEVELS = (
    {ops.OR: "or"},
    {ops.AND: "and"},
    {ops.NOT: "not "},
    {ops.LESS: "<", ops.LESS_EQUAL: "<=", ops.GREATER: ">", ops.GREATER_EQUAL: ">="}
    | {ops.EQUAL: "==", ops.NOT_EQUAL: "!="},
    {ops.BIT_OR: "|"},
    {ops.BIT_XOR: "^"},
    {ops.BIT_AND: "&"},
    {ops.SHIFT_LEFT: "<<", ops.SHIFT_RIGHT: ">>"},
    {ops.ADD: "+", ops.SUB: "-"},
    {ops.MUL: "*", ops.DIVIDE: "/", ops.FLOORDIV: "//", ops.FLOORMOD: "%"},
    {ops.NEGATE: "-", ops.INVERT: "~"},
)
_OPERATORS = {op: (text, i) for i, level in enumerate(_LEVELS, 1) for op, text in level.items()}


def _type(kind: Type) -> str:
    if isinstance(kind, DType):
        return f"T.{kind}"
    return f'T.handle("{kind.pointee}", "{kind.scope}")'


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Var | Label, str] = {}
        self._taken: set[str] = set()
        self._shapes: dict[Var, tuple[Expr, ...]] = {}

    def name(self, thing: Var | Label) -> str:
        if thing not in self._names:
            name, copies = thing.name, 0
            while name in self._taken:
                name = f"{thing.name}_{(copies := copies + 1)}"
            self._names[thing] = name
            self._taken.add(name)
        return self._names[thing]

    def _buffer(self, buffer: Buffer) -> str:
        """A pointer's name stands for its parameter's shape, or else for a flat buffer."""
        name, is_dense = self.name(buffer.data), buffer.strides == build.dense_strides(buffer.shape)
        declared = self._shapes.get(buffer.data)
        if is_dense and (
            buffer.shape == declared if declared is not None else len(buffer.shape) == 1
        ):
            return name
        strides = "" if is_dense else f", strides=[{self.listed(buffer.strides)}]"
        return f"{name}.view({self.listed(buffer.shape)}{strides})"

    def listed(self, exprs: Iterable[Expr]) -> str:
        return ", ".join(map(self.expression, exprs))

    def expression(self, expr: Expr, context: int = 0) -> str:
        match expr:
            case Const():
                is_plain = expr.type in (BOOL, INT32, FLOAT32)
                return repr(expr.value) if is_plain else f"T.{expr.type}({expr.value!r})"
            case Var():
                return self.name(expr)
            case Text():
                return repr(expr.value)
            case Load() if expr.type == expr.buffer.dtype:
                return f"{self._buffer(expr.buffer)}[{self.listed(expr.indices) or '()'}]"
            case Load():
                indices = self.listed(expr.indices)
                return f'{self._buffer(expr.buffer)}.vload([{indices}], "{expr.type}")'
            case Address():
                return f"{self._buffer(expr.buffer)}.ptr_to([{self.listed(expr.indices)}])"
            case Call():
                text, level = self._call(expr)
                return f"({text})" if level < context else text
            case _:
                assert_never(expr)

    def _call(self, call: Call) -> tuple[str, int]:
        args, tightest = call.args, len(_LEVELS) + 1
        if call.op in _OPERATORS:
            symbol, level = _OPERATORS[call.op]
            if len(args) == 1:
                return symbol + self.expression(args[0], level), level
            left = self.expression(args[0], level + (call.op.rule is ops.COMPARABLE))
            return f"{left} {symbol} {self.expression(args[1], level + 1)}", level
        if call.op is ops.SELECT:
            condition, first, second = (self.expression(arg, 1) for arg in args)
            return f"{first} if {condition} else {second}", 0
        if call.op is ops.LANE:
            return f"{self.expression(args[0], tightest)}[{self.expression(args[1])}]", tightest
        if call.op in (ops.CAST, ops.BROADCAST):
            return f"{_type(call.type)}({self.listed(args)})", tightest
        if call.op in (ops.REINTERPRET, ops.POINTER_CAST):
            return f"T.reinterpret({_type(call.type)}, {self.listed(args)})", tightest
        return f"T.{call.op.name}({self.listed(args)})", tightest

    def block(self, header: str, body: Body) -> Iterator[str]:
        yield f"{header}:"
        lines = [line for stmt in body for line in self._statement(stmt)]
        yield from (f"    {line}" for line in lines or ["pass"])

    def _statement(self, stmt: Stmt) -> Iterator[str]:
        show = self.expression
        match stmt:
            case Let():
                value = "" if stmt.value is None else f" = {show(stmt.value)}"
                yield f"{self.name(stmt.var)}: {_type(stmt.var.type)}{value}"
            case Assign(place=Load() as place) if place.type != place.buffer.dtype:
                indices = self.listed(place.indices)
                yield f"{self._buffer(place.buffer)}.vstore([{indices}], {show(stmt.value)})"
            case Assign():
                yield f"{show(stmt.place)} = {show(stmt.value)}"
            case Allocate():
                kind = build.pointer_of(stmt.var)
                details = f'({show(stmt.count)},), "{kind.pointee}", scope="{kind.scope}"'
                yield f"{self.name(stmt.var)} = T.alloc_buffer({details}, align={stmt.align})"
            case Effect():
                name = stmt.op.name
                function = f"T.{name}" if name.isidentifier() else f'T.ptx["{name}"]'
                results = f"{self.listed(stmt.outputs)} = " if stmt.outputs else ""
                yield f"{results}{function}({self.listed(stmt.args)})"
            case Fail():
                yield f'T.fail("{stmt.status}", {self.listed(stmt.message)})'
            case If():
                yield from self.block(f"if {show(stmt.condition)}", stmt.then)
                if stmt.otherwise:
                    yield from self.block("else", stmt.otherwise)
            case For():
                bounds = self.listed((stmt.start, stmt.stop, stmt.step))
                hinted = f"T.serial({bounds}, unroll={stmt.unroll})"
                items = f"range({bounds})" if stmt.unroll is None else hinted
                yield from self.block(f"for {self.name(stmt.var)} in {items}", stmt.body)
            case While():
                yield from self.block(f"while {show(stmt.condition)}", stmt.body)
            case Block():
                yield from self.block(f"with T.block() as {self.name(stmt.label)}", stmt.body)
            case Jump():
                yield stmt.to if isinstance(stmt.to, str) else f"T.leave({self.name(stmt.to)})"
            case Launch():
                details = f"grid=[{self.listed(stmt.grid)}], block=[{self.listed(stmt.block)}]"
                if build.known_int(stmt.dynamic_shared_bytes) != 0:
                    details += f", shared_bytes={show(stmt.dynamic_shared_bytes)}"
                if build.known_int(stmt.cluster_size) != 1:
                    details += f", cluster={show(stmt.cluster_size)}"
                details += "".join(f", {k}={v}" for k, v in asdict(stmt.options).items() if v)
                yield from self.block(f'with T.launch("{stmt.name}", {details})', stmt.body)
            case _:
                assert_never(stmt)

    def parameter(self, param: TensorParam | Var) -> str:
        if isinstance(param, Var):
            return f"{self.name(param)}: {_type(param.type)}"
        buffer = param.buffer
        self._shapes[buffer.data] = buffer.shape
        shape = self.listed(buffer.shape) + "," * (len(buffer.shape) == 1)
        return f'{self.name(buffer.data)}: T.Buffer(({shape}), "{buffer.dtype}")'


def expression(expr: Expr) -> str:
    return _Printer().expression(expr)


def script(function: Function) -> str:
    printer = _Printer()
    params = ", ".join(map(printer.parameter, function.params))
    return "\n".join(
        ("@T.prim_func", *printer.block(f"def {function.name}({params})", function.body))
    )
