"""Helpers that are parsed into their callers, and the other tools of parse time."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar, cast

from ferrule.errors import KernelError
from ferrule.ir import build, visit
from ferrule.ir.nodes import (
    Assign,
    Block,
    Body,
    Const,
    If,
    Jump,
    Label,
    Let,
    Stmt,
    Var,
    While,
)
from ferrule.ir.types import DType
from ferrule.lang.core import expansion, promotion, values
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import Value, computed
from ferrule.lang.parser.diagnostics import bind_arguments
from ferrule.lang.parser.expressions import note_defaults
from ferrule.lang.parser.source import Scope, Source, assigned_names, returns_value
from ferrule.lang.parser.statements import StatementRunner

_MAX_INLINE_DEPTH = 24
_Same = TypeVar("_Same")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


class Interpreter(StatementRunner):
    """Runs every statement of one function."""

    def run_nonlocal(self, node: ast.Nonlocal) -> None:
        for name in node.names:
            binding = self.scope.binding(name, past_functions=True)
            if binding is None:
                raise error(f"`{name}` is not a variable of the enclosing kernel")
            self.scope.names[name] = binding

    def run_functiondef(self, node: ast.FunctionDef) -> None:
        decorators = [self.evaluate(decorator) for decorator in node.decorator_list]
        if any(decorator not in (inline, macro) for decorator in decorators):
            raise error("a function inside a kernel can only be decorated with @T.inline")
        signature, closure = self.signature(node.args), self.scope
        by_name = bool(decorators) and not returns_value(node)

        def call(*args: Any, **options: Any) -> Any:
            arguments = bind_arguments(node.name, signature, args, options)
            note_defaults(signature)
            scope = Scope(closure, is_function=not by_name, is_helper=True)
            return _Expansion(node, self.file, scope).run(arguments, by_name=by_name)

        self.hide(node.name, f"line {node.lineno} defines it again in a run-time block")
        self.scope.bind(node.name, call)


class _Expansion:
    """One call of a helper, whose statements go where the call stands."""

    def __init__(self, node: ast.FunctionDef, file: str, scope: Scope) -> None:
        self._node = node
        self._interpreter = Interpreter(file, scope, self._return)
        self._builder = current()
        self._kernel = self._builder.kernel_frame
        # Each `return` jumps to a label of its own until all the results' types are known.
        self._results: dict[Label, Any] = {}

    def _return(self, value: Any) -> None:
        if self._builder.kernel_frame is not self._kernel:
            if value is not None:
                raise error("device code cannot return a value to the host")
            self._builder.emit(Jump("return", self._builder.span))
            return
        self._results[label := Label("return")] = _map_values(value, lambda x: Value(x.expr))
        self._builder.emit(Jump(label, self._builder.span))

    def run(self, arguments: dict[str, Any], *, by_name: bool) -> Any:
        builder, name = self._builder, self._node.name
        if builder.inline_depth == _MAX_INLINE_DEPTH:
            raise error(
                f"`{name}` is inlined more than {_MAX_INLINE_DEPTH} calls deep",
                "recursion must end by a condition that is known while compiling",
            )
        self._bind(arguments, by_name)
        frame, start = builder.frame, len(builder.frame.statements)
        builder.inline_depth += 1
        try:
            with expansion.call_of(self._node, name):
                self._interpreter.run(self._node.body)
            for label in self._results:
                builder.arrive_at(label)
        except KernelError as failure:
            failure.callers.append(builder.span)
            raise
        builder.inline_depth -= 1
        builder.end_kernel_above(frame)
        if not self._results:
            return None
        last = frame.statements[-1]
        if len(self._results) == 1 and isinstance(last, Jump) and last.to in self._results:
            frame.statements.pop()
            (result,) = self._results.values()
            return _map_values(result, Value.read)
        return self._join(frame.cut(start))

    def _bind(self, arguments: dict[str, Any], by_name: bool) -> None:
        scope, assigned = self._interpreter.scope, assigned_names(self._node)
        aliases, self._builder.aliases = self._builder.aliases, []
        for name, value in arguments.items():
            is_value = isinstance(value, Value)
            if by_name and is_value and (value.place is not None or name not in assigned):
                scope.bind(name, value.as_reference())
            elif name in assigned or (is_value and not isinstance(value.expr, Const)):
                self._interpreter.declare(name, value)
            else:
                scope.bind(name, value)
        self._builder.aliases = aliases

    def _join(self, body: Body) -> Any:
        """Make a block that every `return` leaves, after storing its results."""
        builder, name = self._builder, self._node.name
        results = list(self._results.values())
        is_tuple = isinstance(results[0], tuple)
        rows = [() if x is None else x if isinstance(x, tuple) else (x,) for x in results]
        if len({len(row) for row in rows}) > 1 or (rows[0] and not _always_leaves(body)):
            raise error(
                f"`{name}` does not return the same number of values on every path",
                "end it with a `return`",
            )
        columns = [promotion.unify([*map(values.operand, x)]) for x in zip(*rows, strict=True)]
        if not all(isinstance(column[0].type, DType) for column in columns):
            raise error(f"`{name}` returns a pointer from a run-time branch", "return an index")
        outputs = [Var(name, column[0].type) for column in columns]
        end, order = Label(name), {label: row for row, label in enumerate(self._results)}

        def store_results(stmt: Stmt) -> Iterable[Stmt]:
            if not isinstance(stmt, Jump) or stmt.to not in order:
                return (stmt,)
            assert isinstance(stmt.to, Label)
            pairs = zip(outputs, columns, strict=True)
            stores = [Assign(var, column[order[stmt.to]], stmt.span) for var, column in pairs]
            return (*stores, Jump(end, stmt.span))

        for var, column in zip(outputs, columns, strict=True):
            builder.inherit_untyped(var, *column)
            builder.emit(Let(var, None, builder.span))
        builder.emit(Block(end, visit.rewrite_statements(body, store_results), builder.span))
        found = tuple(map(computed, outputs))
        return found if is_tuple else found[0] if found else None


def _map_values(value: Any, change: Callable[[Value], Value]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_map_values(item, change) for item in value)
    return change(value) if isinstance(value, Value) else value


def _always_leaves(body: Body) -> bool:
    match body[-1] if body else None:
        case Jump():
            return True
        case If(then=then, otherwise=otherwise):
            return _always_leaves(then) and _always_leaves(otherwise)
        case While(condition=build.TRUE, body=inner):
            return not any(isinstance(s, Jump) and s.to == "break" for s in visit.statements(inner))
        case _:
            return False


class Inline:
    """A helper whose body is parsed into each place that calls it."""

    _takes_spread = True

    def __init__(self, function: Callable[..., Any], *, by_value: bool = False) -> None:
        self._source = Source(function)
        self._by_value = by_value
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **options: Any) -> Any:
        source = self._source
        arguments = bind_arguments(source.node.name, source.signature, args, options)
        note_defaults(source.signature)
        by_name = not self._by_value and not returns_value(source.node)
        return _Expansion(source.node, source.file, source.scope()).run(arguments, by_name=by_name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def inline(function: _Function) -> _Function:
    """Make a helper that can use every statement of the language.

    One that returns a value takes its arguments by value, as Python does. One that does not is
    a macro: an argument is evaluated at each use, and assigning to it writes the caller's scalar.
    """
    return cast(_Function, Inline(function))


def macro(function: Callable[..., Any] | None = None, *, hygienic: bool = True) -> Any:
    """The older name of `inline`."""
    if not hygienic:
        raise error("a macro cannot see its caller's names", "pass them as arguments")
    return inline if function is None else inline(function)


def meta_var(value: _Same) -> _Same:
    """Name something while parsing, without a variable. An expression is evaluated at each use."""
    listed = list(value) if isinstance(value, Generator) else value
    alias: _Same = _map_values(listed, Value.as_reference)
    current().aliases.append(alias)
    return alias


def meta_class(cls: _Class) -> _Class:
    """Make a class whose instances group buffers, scalars and `inline` methods while parsing."""
    plain: Any = cls.__setattr__

    def store_or_set(self: Any, name: str, value: Any) -> None:
        old = inspect.getattr_static(self, name, None)
        if isinstance(old, Value) and old.is_reference and old.place is not None:
            values.store(old.place, value)
        else:
            plain(self, name, value)

    cls.__setattr__, cls._is_meta_class = store_or_set, True  # type: ignore[assignment, attr-defined, method-assign]
    return cls
