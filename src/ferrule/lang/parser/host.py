"""Host code: what the runtime and the plugin compiler ask of the language."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule.errors import KernelError, Span
from ferrule.ir import build, visit
from ferrule.ir.nodes import Allocate, Buffer, Function, Jump, Stmt
from ferrule.lang.builtins.allocation import workspace
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current, error
from ferrule.lang.core.slots import SlotTensor
from ferrule.lang.parser import binding
from ferrule.lang.parser.functions import checked, parsing
from ferrule.lang.parser.inlining import Inline, Interpreter
from ferrule.lang.parser.source import Source

__all__ = [
    "SlotTensor",
    "current_span",
    "emit",
    "inline_method",
    "ir_buffer",
    "launcher",
    "parse_host",
    "workspace",
]


def launcher(kernel: Function) -> Function:
    """A function that binds parameter i from slot i, checks the shapes and runs the kernel."""
    for stmt in visit.statements(kernel.body):
        if isinstance(stmt, Allocate) and build.pointer_of(stmt.var).scope == "global":
            hint = "pass the memory as a parameter, or launch the kernel from a plugin"
            raise KernelError(stmt.span, "only a plugin has workspace to allocate from", hint)
    with parsing(kernel.name, kernel.span) as frame:
        binding.bind_slots(kernel)
    return Function(kernel.name, (), frame.body + kernel.body, kernel.span)


def parse_host(
    function: Callable[..., Any],
    make_arguments: Callable[[], Sequence[object]],
    *,
    name: str,
    on_return: Callable[[object], None] | None = None,
) -> Function:
    """Parse a plain function as host code to whose parameters `make_arguments` gives one each.

    Both callbacks run in the parsing context. `on_return` gets the value of a `return` that is
    outside any run-time block.
    """
    source = Source(function)

    def leave(value: object) -> None:
        builder = current()
        if value is not None:
            if on_return is None:
                raise error(f"`{source.node.name}` cannot return a value", "write to the outputs")
            if len(builder.frames) > 1:
                raise error("a value can only be returned outside any run-time block")
            on_return(value)
        builder.emit(Jump("return", builder.span))

    with parsing(name, source.span) as frame:
        interpreter = Interpreter(source.file, source.scope(), leave)
        for parameter, value in zip(source.signature.parameters, make_arguments(), strict=True):
            interpreter.scope.bind(parameter, value)
        interpreter.run(source.node.body)
        if current().frame is frame and current().has_left:
            frame.statements.pop()
    return checked(Function(name, (), frame.body, source.span))


def emit(stmt: Stmt) -> None:
    """Add a statement at the place that is being parsed."""
    current().emit(stmt)


def current_span() -> Span:
    return current().span


def inline_method(function: Callable[..., Any], self_object: object) -> Callable[..., Any]:
    """A callable that inlines a plain method, passing its arguments by value."""
    helper = function if isinstance(function, Inline) else Inline(function, by_value=True)
    return functools.partial(helper, self_object)


def ir_buffer(buffer: object) -> Buffer:
    """The IR behind a buffer or a tensor of the language."""
    if isinstance(buffer, SlotTensor):
        return buffer.buffer().ir
    if isinstance(buffer, BufferView):
        return buffer.ir
    raise error(f"expected a buffer, found {values.describe(buffer)}")
