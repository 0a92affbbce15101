"""Prints statements as C++. Kernels and host code differ only in what subclasses supply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import assert_never

from ferrule.compiler.expressions import ExpressionPrinter
from ferrule.compiler.names import line_directive
from ferrule.errors import Span
from ferrule.ir import build
from ferrule.ir.nodes import (
    Allocate,
    Assign,
    Block,
    Body,
    Effect,
    Fail,
    For,
    If,
    Jump,
    Label,
    Launch,
    Let,
    Stmt,
    While,
)

STATUS_NAMES = {
    "argument": "FERRULE_BAD_ARGUMENT",
    "assert": "FERRULE_ASSERT_FAILED",
    "overflow": "FERRULE_OVERFLOW",
}
_MOST_UNROLLED = 64


class Listing:
    """Lines of C++, each with the Python line that it came from."""

    def __init__(self) -> None:
        self._lines: list[tuple[str, Span | None]] = []
        self._depth = 0
        self.span: Span | None = None

    def add(self, text: str = "") -> None:
        self._lines.append(("  " * self._depth + text if text else "", self.span))

    def extend(self, other: Listing) -> None:
        self._lines += other._lines

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def braces(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        with self.indented():
            yield
        self.add(closing)

    def text(self, *, line_directives: bool = False) -> str:
        parts = []
        for text, span in self._lines:
            if line_directives and span:
                parts.append(f"{line_directive(span.line, span.file)}\n")
            parts.append(f"{text}\n")
        return "".join(parts)


class StatementPrinter(ABC):
    def __init__(self, expression: ExpressionPrinter) -> None:
        self.expression = expression
        self.out = Listing()
        self._labels: dict[Label, str] = {}

    @abstractmethod
    def allocate(self, stmt: Allocate) -> None: ...

    @abstractmethod
    def fail(self, stmt: Fail) -> None: ...

    def launch(self, stmt: Launch) -> None:
        raise AssertionError("only host code launches kernels")

    def effect(self, stmt: Effect) -> None:
        result = stmt.outputs[0].type if stmt.outputs else None
        self.out.add(f"{self.expression.apply(stmt.op, (*stmt.outputs, *stmt.args), result)};")

    def loop_body(self, body: Body) -> None:
        self.body(body)

    def body(self, body: Body) -> None:
        for stmt in body:
            self.out.span = stmt.span
            self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        out, expression = self.out, self.expression
        match stmt:
            case Let(var, value):
                start = "" if value is None else f" = {expression(value)}"
                out.add(f"{expression.type(var.type)} {expression.declare(var)}{start};")
            case Assign(place, value):
                out.add(f"{expression(place)} = {expression(value)};")
            case Allocate():
                self.allocate(stmt)
            case Effect():
                self.effect(stmt)
            case Fail():
                self.fail(stmt)
            case If():
                self._branch(stmt)
            case For():
                self._loop(stmt)
            case While():
                with out.braces(f"while ({expression(stmt.condition)})"):
                    self.loop_body(stmt.body)
            case Block():
                label = self._labels[stmt.label] = expression.names.fresh(f"{stmt.label.name}_end")
                with out.braces("", f"}} {label}:;"):
                    self.body(stmt.body)
            case Jump(to):
                out.add(f"goto {self._labels[to]};" if isinstance(to, Label) else f"{to};")
            case Launch():
                self.launch(stmt)
            case _:
                assert_never(stmt)

    def _branch(self, stmt: If, opening: str = "if") -> None:
        self.out.add(f"{opening} ({self.expression(stmt.condition)}) {{")
        with self.out.indented():
            self.body(stmt.then)
        match stmt.otherwise:
            case ():
                self.out.add("}")
            case (If() as chained,):
                self.out.span = chained.span
                self._branch(chained, "} else if")
            case _:
                with self.out.braces("} else"):
                    self.body(stmt.otherwise)

    def _loop(self, loop: For) -> None:
        expression, step = self.expression, build.known_int(loop.step)
        assert step, "lower_arithmetic makes every step a constant"
        if pragma := self.unroll_pragma(loop, step):
            self.out.add(pragma)
        start, stop = expression(loop.start), expression(loop.stop, 11)
        name = expression.declare(loop.var)
        advance = {1: f"++{name}", -1: f"--{name}"}.get(step, f"{name} += {expression(loop.step)}")
        test = f"{name} {'<' if step > 0 else '>'} {stop}"
        with self.out.braces(
            f"for ({expression.type(loop.var.type)} {name} = {start}; {test}; {advance})"
        ):
            self.loop_body(loop.body)

    def unroll_pragma(self, loop: For, step: int) -> str:
        if loop.unroll is None:
            return ""
        factor = max(int(loop.unroll), 1)
        if self.expression.for_cuda:
            return "#pragma unroll" if loop.unroll is True else f"#pragma unroll {factor}"
        if loop.unroll is True:
            start, stop = build.known_int(loop.start), build.known_int(loop.stop)
            if start is None or stop is None:
                return ""
            factor = max(len(range(start, stop, step)), 1)
        return f"#pragma GCC unroll {min(factor, _MOST_UNROLLED)}"
