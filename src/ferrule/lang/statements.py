"""Turns Python statements into IR, and inlines helpers."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ferrule.errors import KernelError
from ferrule.ir import build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import (
    Assign,
    Block,
    Body,
    Call,
    Const,
    Expr,
    For,
    If,
    Jump,
    Label,
    Let,
    Stmt,
    Var,
    While,
)
from ferrule.ir.types import INT32, INT64, DType, promote
from ferrule.lang import launch, loops, promotion, values
from ferrule.lang.assignments import Assigner
from ferrule.lang.context import Frame, current, error
from ferrule.lang.expressions import bind_arguments, unsupported
from ferrule.lang.loops import Grid, Range, ThreadBinding
from ferrule.lang.source import Scope, Source, assigned_names, returns_value
from ferrule.lang.values import Value, computed

_MAX_INLINE_DEPTH = 24
_MAX_UNROLLED = 4096


@dataclass(frozen=True)
class _Loop:
    """Where `break` and `continue` go."""

    on_break: Literal["break"] | Label | None
    on_continue: Literal["continue", "return"] | Label | None
    kernel: Frame | None


class Interpreter(Assigner):
    """Runs the statements of one function."""

    def __init__(self, file: str, scope: Scope, on_return: Callable[[Any], None]) -> None:
        super().__init__(file, scope)
        self._on_return = on_return
        self._loops: list[_Loop] = []

    def run(self, body: Sequence[ast.stmt]) -> None:
        builder = self.builder
        outer = builder.name_hint, builder.aliases
        for node in body:
            builder.name_hint, builder.aliases = "", []
            with self.at(node):
                method = getattr(self, f"run_{type(node).__name__.lower()}", None)
                if method is None:
                    raise unsupported(node)
                method(node)
            if builder.has_left:
                break
        builder.name_hint, builder.aliases = outer

    def _block(self, kind: Literal["branch", "loop"], body: Sequence[ast.stmt]) -> Body:
        with self.builder.nested(kind) as frame, self.inner_scope():
            self.run(body)
        return frame.body

    def run_pass(self, node: ast.Pass) -> None:
        pass

    def run_expr(self, node: ast.Expr) -> None:
        result = self.evaluate(node.value)
        is_call = isinstance(node.value, ast.Call)
        if not is_call and not isinstance(node.value, ast.Constant):
            if callable(result):
                raise error("this function is never called", "add () after it")
            if isinstance(node.value, ast.Compare):
                raise error("the result of this comparison is not used", "`=` assigns")

    def run_with(self, node: ast.With) -> None:
        raise unsupported(node, "T.device_entry() and T.attr() are statements of their own")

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
            scope = Scope(closure, is_function=not by_name)
            return _Expansion(node, self.file, scope).run(arguments, by_name=by_name)

        self.scope.bind(node.name, call)

    def run_return(self, node: ast.Return) -> None:
        kernel = self.builder.kernel_frame
        if any(loop.on_continue == "return" and loop.kernel is kernel for loop in self._loops):
            raise error("`return` cannot leave a T.parallel loop", "`continue` ends one iteration")
        self._on_return(self.evaluate(node.value) if node.value else None)

    def run_assert(self, node: ast.Assert) -> None:
        condition = self.test(node.test)
        if condition is True:
            return
        text = str(self.evaluate(node.msg)) if node.msg else ast.unparse(node.test)
        if condition is False and not any(
            f.kind in ("branch", "loop") for f in self.builder.frames
        ):
            raise error(f"this assertion always fails: {text}")
        self.builder.require(values.as_condition(condition), "assert", text)

    def run_if(self, node: ast.If) -> None:
        condition = self.test(node.test)
        if isinstance(condition, bool):
            self.run(node.body if condition else node.orelse)
            return
        test = condition.expr
        then, otherwise = self._block("branch", node.body), self._block("branch", node.orelse)
        self.builder.emit(If(test, then, otherwise, self.builder.span))

    def run_break(self, node: ast.Break) -> None:
        self._leave("break", self._loops[-1].on_break)

    def run_continue(self, node: ast.Continue) -> None:
        self._leave("continue", self._loops[-1].on_continue)

    def _leave(self, word: str, to: Any) -> None:
        if to is None or self._loops[-1].kernel is not self.builder.kernel_frame:
            raise error(f"`{word}` cannot leave a loop whose iterations are separate threads")
        self.builder.emit(Jump(to, self.builder.span))

    def _loop_body(self, body: Sequence[ast.stmt], on_break: Any, on_continue: Any) -> None:
        self._loops.append(_Loop(on_break, on_continue, self.builder.kernel_frame))
        self.run(body)
        self._loops.pop()

    def _with_else(self, node: ast.For | ast.While, loop: Callable[[Label | None], None]) -> None:
        if not node.orelse:
            loop(None)
            return
        with self.builder.leavable(label := Label("loop")), self.inner_scope():
            loop(label)
            if not self.builder.has_left:
                self.run(node.orelse)

    def run_while(self, node: ast.While) -> None:
        self._with_else(node, functools.partial(self._while, node))

    def _while(self, node: ast.While, on_break: Label | None) -> None:
        builder = self.builder
        with builder.nested("loop") as frame, self.inner_scope():
            condition = values.as_condition(self.test(node.test))
            if frame.statements or frame.inserted:
                # The test needs statements of its own, which have to run in each round.
                leave = (Jump("break", builder.span),)
                builder.emit(If(build.negation(condition), leave, (), builder.span))
                condition = build.TRUE
            self._loop_body(node.body, on_break or "break", "continue")
        builder.emit(While(condition, frame.body, builder.span))

    def run_for(self, node: ast.For) -> None:
        self._with_else(node, functools.partial(self._for, node))

    def _for(self, node: ast.For, on_break: Label | None) -> None:
        items = self._iterable(node.iter)
        if isinstance(items, Grid):
            self._grid(node, items, on_break)
        elif isinstance(items, ThreadBinding):
            self._bound_to_threads(node, items)
        elif not isinstance(items, Range):
            self._unrolled(node, items, on_break)
        elif items.kind == "unroll":
            bounds = (items.start, items.stop, items.step)
            indices = range(*(values.as_constant(x, "the range of T.unroll") for x in bounds))
            self._unrolled(node, (Value(build.integer(index)) for index in indices), on_break)
        elif items.kind == "parallel" and self.builder.kernel_frame is None:
            self._parallel(node, items)
        else:
            body = functools.partial(self._loop_body, node.body, on_break or "break", "continue")
            self._counted(node.target, items, body)

    def _iterable(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return self.evaluate(node)
        with self.at(node):
            function = self.evaluate(node.func)
            return self.call(loops.serial if function is range else function, node)

    def _name_index(self, target: ast.expr, index: Expr) -> None:
        if not isinstance(target, ast.Name):
            raise error("this loop has one index, so it needs one name")
        self.scope.bind(target.id, Value(index), "loop variable")

    def _bounds(self, items: Range) -> tuple[list[Expr], DType]:
        given = (items.start, items.stop, items.step)
        bounds = [values.as_integer(x, "the bound of a loop") for x in given]
        if build.known_int(bounds[2]) == 0:
            raise error("the step of a loop cannot be 0")
        dtype = functools.reduce(promote, map(build.dtype_of, bounds), INT32)
        signed = (x for x in bounds if build.dtype_of(x).kind == "int")
        if dtype.kind == "uint" and any((k := build.known_int(x)) is None or k < 0 for x in signed):
            dtype = INT64
        if items.dtype is not None:
            dtype = values.as_dtype(items.dtype)
            if not dtype.is_integer or dtype.lanes > 1:
                raise error(f"a loop counts in integers, not {dtype}")
            return [values.convert(x, dtype) for x in given], dtype
        return [build.cast(bound, dtype) for bound in bounds], dtype

    def _counted(self, target: ast.expr, items: Range, run_body: Callable[[], None]) -> None:
        builder = self.builder
        bounds, dtype = self._bounds(items)
        index = Var(getattr(target, "id", "index"), dtype)
        with builder.nested("loop") as frame, self.inner_scope():
            self._name_index(target, index)
            run_body()
        start, stop, step = (
            builder.let(f"{index.name}_{role}", bound) if builder.can_change(bound) else bound
            for bound, role in zip(bounds, ("start", "stop", "step"), strict=True)
        )
        builder.emit(For(index, start, stop, step, items.unroll, frame.body, builder.span))

    def _grid(self, node: ast.For, grid: Grid, on_break: Label | None) -> None:
        targets = node.target.elts if isinstance(node.target, ast.Tuple) else [node.target]
        if len(targets) != len(grid.ranges):
            raise error(f"this grid has {len(grid.ranges)} indices, but {len(targets)} are named")
        label = Label("grid")
        body: Any = functools.partial(self._loop_body, node.body, on_break or label, "continue")
        for target, items in reversed(list(zip(targets, grid.ranges, strict=True))):
            body = functools.partial(self._counted, target, items, body)
        with self.builder.leavable(label):
            body()

    def _unrolled(self, node: ast.For, items: Iterable[Any], on_break: Label | None) -> None:
        with self.builder.leavable(end := Label("unrolled")):
            for count, item in enumerate(items):
                if count == _MAX_UNROLLED:
                    raise error(f"cannot unroll more than {count} iterations", "loop over range()")
                with self.builder.leavable(after := Label("iteration")), self.inner_scope():
                    for target, part in self.unpack(node.target, item):
                        self.scope.bind(ast.unparse(target), part, "loop variable")
                    self._loop_body(node.body, on_break or end, after)
                if self.builder.has_left:
                    break

    def _parallel(self, node: ast.For, items: Range) -> None:
        builder, host = self.builder, self.builder.frame
        bounds, dtype = self._bounds(items)
        start, stop, step = bounds
        count = build.binary(ops.CEILDIV, build.binary(ops.SUB, stop, start), step)
        kernel = launch.Kernel(is_parallel_loop=True)
        builder.frames.append(kernel)
        kernel.declare(kernel.grid, 0, Value(build.binary(ops.MAXIMUM, count, build.integer(0))))
        block = build.cast(Call(threads.BLOCK_INDEX[0], (), INT32), dtype)
        index = build.binary(ops.ADD, start, build.binary(ops.MUL, block, step))
        with self.inner_scope():
            self._name_index(node.target, builder.let(getattr(node.target, "id", "i"), index))
            self._loop_body(node.body, None, "return")
        builder.end_kernel_above(host)

    def _bound_to_threads(self, node: ast.For, axis: ThreadBinding) -> None:
        builder, outer = self.builder, self.builder.frame
        if builder.kernel_frame is None:
            launch.device_entry()
        kernel = launch.current_kernel("T.thread_binding")
        index = launch.axis_id(kernel, axis.of_thread, axis.axis, axis.extent, None).expr
        with builder.leavable(after := Label("thread")), self.inner_scope():
            self._name_index(node.target, builder.let(getattr(node.target, "id", "i"), index))
            self._loop_body(node.body, None, after)
        builder.end_kernel_above(outer)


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
            self._interpreter.run(self._node.body)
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

        for var in outputs:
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

    def __init__(self, function: Callable[..., Any], *, by_value: bool = False) -> None:
        self._source = Source(function)
        self._by_value = by_value
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **options: Any) -> Any:
        source = self._source
        arguments = bind_arguments(source.node.name, source.signature, args, options)
        by_name = not self._by_value and not returns_value(source.node)
        return _Expansion(source.node, source.file, source.scope()).run(arguments, by_name=by_name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a helper that can use every statement of the language.

    One that returns a value takes its arguments by value, as Python does. One that does not is
    a macro: an argument is evaluated at each use, and assigning to it writes the caller's scalar.
    """
    return Inline(function)


def macro(function: Callable[..., Any] | None = None, *, hygienic: bool = True) -> Any:
    """The older name of `inline`."""
    if not hygienic:
        raise error("a macro cannot see its caller's names", "pass them as arguments")
    return inline if function is None else inline(function)


def meta_var(value: Any) -> Any:
    """Name something while parsing, without a variable. An expression is evaluated at each use."""
    alias = _map_values(value, Value.as_reference)
    current().aliases.append(alias)
    return alias


def meta_class(cls: Any) -> Any:
    """Make a class whose instances group buffers, scalars and `inline` methods while parsing."""
    plain = cls.__setattr__

    def store_or_set(self: Any, name: str, value: Any) -> None:
        old = inspect.getattr_static(self, name, None)
        if isinstance(old, Value) and old.is_reference and old.place is not None:
            values.store(old.place, value)
        else:
            plain(self, name, value)

    cls.__setattr__, cls._is_meta_class = store_or_set, True
    return cls
