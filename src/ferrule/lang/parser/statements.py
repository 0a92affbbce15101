"""Turns Python statements into IR."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import (
    Body,
    Call,
    Expr,
    For,
    If,
    Jump,
    Label,
    Var,
    While,
)
from ferrule.ir.types import INT32, INT64, DType, promote
from ferrule.lang.builtins import ids, launch, loops
from ferrule.lang.builtins.loops import Grid, Range, ThreadBinding
from ferrule.lang.core import expansion, values
from ferrule.lang.core.buffers import slice_readers
from ferrule.lang.core.context import Frame, error
from ferrule.lang.core.extensions import LaunchLoop
from ferrule.lang.core.sequences import RunTimeSequence
from ferrule.lang.core.values import Value
from ferrule.lang.parser.assignments import Assigner
from ferrule.lang.parser.diagnostics import unsupported
from ferrule.lang.parser.source import Binding, Scope, hidden_name


@dataclass(frozen=True)
class _Loop:
    """Where `break` and `continue` go."""

    on_break: Literal["break"] | Label | None
    on_continue: Literal["continue", "return"] | Label | None
    kernel: Frame | None
    depth: int  # That of the outermost frame which they leave.


class StatementRunner(Assigner):
    """Runs the statements of one function, but for those that define helpers."""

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
                builder.side_effects.begin_statement()
                method(node)
                builder.side_effects.end_statement()
            if builder.has_left:
                break
        builder.name_hint, builder.aliases = outer

    def _arm(self, body: Sequence[ast.stmt]) -> tuple[Body, dict[object, str]]:
        """An arm of a run-time `if`, and the names that it leaves hidden."""
        builder, before = self.builder, dict(self.builder.hidden)
        with builder.nested("branch") as frame, self.inner_scope():
            self.run(body)
            hidden = {} if body and isinstance(body[-1], ast.Return) else dict(builder.hidden)
        builder.hidden = before
        return frame.body, hidden

    @contextmanager
    def _iteration(self) -> Iterator[None]:
        """The scope of a run-time loop's body, which must leave fit for use the names it needs."""
        builder = self.builder
        builder.loops_begun = begun = builder.loops_begun + 1
        with self.inner_scope():
            yield
        for binding, reason in builder.hidden.items():
            if isinstance(binding, Binding) and binding.was_read_since(begun):
                raise hidden_name(binding.name, f"{reason}, and the next iteration reads it")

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

    def run_return(self, node: ast.Return) -> None:
        kernel = self.builder.kernel_frame
        if any(loop.on_continue == "return" and loop.kernel is kernel for loop in self._loops):
            raise error(
                "`return` cannot leave a T.parallel loop or tile.blocks",
                "`continue` ends one iteration",
            )
        self._on_return(self.evaluate(node.value) if node.value else None)

    def run_assert(self, node: ast.Assert) -> None:
        condition = self.test(node.test)
        if condition is True:
            return
        test = values.as_condition(condition)
        with self.builder.nested("branch") as failing:
            message = self._message(node.msg) if node.msg else [ast.unparse(node.test)]
        if condition is False and not self.builder.is_conditional:
            text = "".join(part if isinstance(part, str) else "..." for part in message)
            raise error(f"this assertion always fails: {text}")
        self.builder.require(test, "assert", *message, first=failing.body)

    def _message(self, node: ast.expr) -> list[str | Expr]:
        """In host code, an f-string can show integers that are only known at run time."""
        if not isinstance(node, ast.JoinedStr) or self.builder.kernel_frame is not None:
            return [str(self.evaluate(node))]
        parts: list[str | Expr] = [""]
        for part in node.values:
            match part:
                case ast.FormattedValue(value=inner, conversion=-1, format_spec=None):
                    value = self.evaluate(inner)
                case _:
                    value = self.evaluate(part)
            is_value = isinstance(value, Value)
            parts.append(
                values.as_integer(value, "a value in a message") if is_value else format(value)
            )
        return parts

    def run_raise(self, node: ast.Raise) -> None:
        if node.exc is None or self.builder.is_conditional:
            raise unsupported(node, "`assert condition, text` reports a failure at run time")
        raise self.evaluate(node.exc)

    def run_if(self, node: ast.If) -> None:
        condition = self.test(node.test)
        if isinstance(condition, bool):
            self.run(node.body if condition else node.orelse)
            return
        test = condition.expr
        (then, first), (otherwise, second) = self._arm(node.body), self._arm(node.orelse)
        self.builder.hidden = first | second
        self.builder.emit(If(test, then, otherwise, self.builder.span))

    def run_break(self, node: ast.Break) -> None:
        self._leave("break", self._loops[-1].on_break)

    def run_continue(self, node: ast.Continue) -> None:
        self._leave("continue", self._loops[-1].on_continue)

    def _leave(self, word: str, to: Any) -> None:
        if to is None or self._loops[-1].kernel is not self.builder.kernel_frame:
            raise error(f"`{word}` cannot leave a loop whose iterations are separate threads")
        self.builder.side_effects.leave_early(self._loops[-1].depth)
        self.builder.emit(Jump(to, self.builder.span))

    def _loop_body(self, body: Sequence[ast.stmt], on_break: Any, on_continue: Any) -> None:
        depth = len(self.builder.frames) + isinstance(on_continue, Label)
        self._loops.append(_Loop(on_break, on_continue, self.builder.kernel_frame, depth))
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
        with builder.nested("loop") as frame, self._iteration():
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
        side_effects = self.builder.side_effects
        side_effects.begin_statement()
        items = self._iterable(node.iter)
        if isinstance(items, list | tuple | dict | Range | RunTimeSequence):  # These never change.
            side_effects.end_statement()
            side_effects.begin_statement()
        self._loop_over(items, node, on_break)
        side_effects.end_statement()

    def _loop_over(self, items: Any, node: ast.For, on_break: Label | None) -> None:
        if isinstance(items, Grid):
            self._grid(node, items, on_break)
        elif isinstance(items, LaunchLoop):
            items.launch(functools.partial(self._launched_body, node))
        elif isinstance(items, ThreadBinding):
            self._bound_to_threads(node, items)
        elif isinstance(items, RunTimeSequence):
            self._over_sequence(node, items, on_break)
        elif not isinstance(items, Range):
            self._unrolled(node, items, on_break)
        elif items.kind == "unroll":
            bounds = (items.start, items.stop, items.step)
            indices = range(*(values.as_constant(x, "the range of T.unroll") for x in bounds))
            self._unrolled(node, map(Value, map(build.integer, indices)), on_break)
        elif items.kind == "parallel" and self.builder.kernel_frame is None:
            self._parallel(node, items)
        else:
            body = functools.partial(self._loop_body, node.body, on_break or "break", "continue")
            self._counted([(node.target, items)], body)

    def _iterable(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return self.evaluate(node)
        with self.at(node):
            function = self.evaluate(node.func)
            if function is reversed and len(node.args) == 1:
                return reversed(self._iterable(node.args[0]))
            return self.call(loops.serial if function is range else function, node)

    def _name_index(self, target: ast.expr, index: Expr) -> None:
        if not isinstance(target, ast.Name):
            raise error("this loop has one index, so it needs one name")
        self.bind_loop_variable(target.id, Value(index))

    def _bounds(self, items: Range) -> tuple[list[Expr], DType]:
        given = (items.start, items.stop, items.step)
        bounds = [values.as_integer(x, "the bound of a loop") for x in given]
        step, problem = build.known_int(bounds[2]), "the step of a loop cannot be 0"
        if step == 0:
            raise error(problem)
        if step is None and not self._is_trusted:
            self.builder.require(values.as_condition(Value(bounds[2])), "assert", problem)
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

    def _counted(
        self,
        nest: Sequence[tuple[ast.expr, Range]],
        run_body: Callable[[], None],
        outer: Sequence[tuple[ast.expr, Var]] = (),
    ) -> None:
        """Nested loops. Their names are bound in the innermost, which may have no iterations."""
        builder, (target, items) = self.builder, nest[0]
        bounds, dtype = self._bounds(items)
        index = Var(getattr(target, "id", "index"), dtype)
        with builder.nested("loop") as frame, self._iteration():
            if len(nest) > 1:
                self._counted(nest[1:], run_body, (*outer, (target, index)))
            else:
                for name, var in (*outer, (target, index)):
                    self._name_index(name, var)
                run_body()
        start, stop, step = (
            builder.let(f"{index.name}_{role}", bound) if builder.can_change(bound) else bound
            for bound, role in zip(bounds, ("start", "stop", "step"), strict=True)
        )
        builder.emit(For(index, start, stop, step, items.unroll, frame.body, builder.span))

    def _over_sequence(self, node: ast.For, items: RunTimeSequence, on_break: Label | None) -> None:
        builder, index = self.builder, Var("index", INT32)
        with builder.nested("loop") as frame, self._iteration():
            for name, part in self.unpack_names(node.target, items.item(Value(index))):
                self.bind_loop_variable(name, part)
            self._loop_body(node.body, on_break or "break", "continue")
        builder.emit(items.loop(index, frame.body))

    def _grid(self, node: ast.For, grid: Grid, on_break: Label | None) -> None:
        targets = node.target.elts if isinstance(node.target, ast.Tuple) else [node.target]
        if len(targets) != len(grid.ranges):
            raise error(f"this grid has {len(grid.ranges)} indices, but {len(targets)} are named")
        label = Label("grid")
        body = functools.partial(self._loop_body, node.body, on_break or label, "continue")
        with self.builder.leavable(label):
            self._counted(list(zip(targets, grid.ranges, strict=True)), body)

    def _unrolled(self, node: ast.For, items: Iterable[Any], on_break: Label | None) -> None:
        builder, scope = self.builder, Scope(None)
        may_stop = any(isinstance(part, ast.Break | ast.Return) for part in ast.walk(node))
        items = iter(items)
        steps = expansion.bounded(
            items, expansion.MAX_UNROLLED, around=builder.copies, may_stop=may_stop
        )
        with builder.leavable(end := Label("unrolled")), self._ending_with_slices(items, end):
            for item, copies in steps:
                scope.is_superseded, after = True, Label("iteration")
                with builder.leavable(after), self.inner_scope() as scope, expansion.copied(copies):
                    for name, part in self.unpack_names(node.target, item):
                        self.bind_loop_variable(name, part)
                    self._loop_body(node.body, on_break or end, after)
                if self.builder.has_left:
                    break

    @contextmanager
    def _ending_with_slices(self, items: Iterable[Any], end: Label) -> Iterator[None]:
        """A loop ends where a slice does, unless Python's objects show that it went further."""
        builder, readers = self.builder, slice_readers(items)
        if not readers:
            yield
            return
        statements, start = builder.frame.statements, len(builder.frame.statements)
        before = builder.rebindings, builder.side_effects.count_changes()
        yield
        if before == (builder.rebindings, builder.side_effects.count_changes()):
            checks = {id(check) for reader in readers for check in reader.checks}
            for position, stmt in enumerate(statements[start:], start):
                if isinstance(stmt, If) and id(stmt) in checks:
                    statements[position] = If(
                        stmt.condition, (Jump(end, stmt.span),), (), stmt.span
                    )

    def _parallel(self, node: ast.For, items: Range) -> None:
        builder, host = self.builder, self.builder.frame
        bounds, dtype = self._bounds(items)
        start, stop, step = bounds
        # In the index's own type, the distance between the bounds could wrap.
        distance = stop
        if build.known_int(start) != 0:
            distance = build.binary(ops.SUB, build.cast(stop, INT64), build.cast(start, INT64))
        count = build.binary(ops.CEILDIV, distance, step)
        kernel = launch.Kernel(is_parallel_loop=True)
        builder.frames.append(kernel)
        kernel.declare(kernel.grid, 0, Value(build.binary(ops.MAXIMUM, count, build.integer(0))))
        block = build.cast(Call(threads.BLOCK_INDEX[0], (), INT32), dtype)
        index = build.binary(ops.ADD, start, build.binary(ops.MUL, block, step))
        with builder.uncertain(repeats=True), self._iteration():
            self._name_index(node.target, builder.let(getattr(node.target, "id", "i"), index))
            self._loop_body(node.body, None, "return")
        builder.end_kernel_above(host)

    def _launched_body(self, node: ast.For, item: object) -> None:
        with self.builder.uncertain(repeats=True), self._iteration():
            for name, part in self.unpack_names(node.target, item):
                self.bind_loop_variable(name, part)
            self._loop_body(node.body, None, "return")

    def _bound_to_threads(self, node: ast.For, axis: ThreadBinding) -> None:
        builder, outer = self.builder, self.builder.frame
        index = ids.launch_thread(axis.thread, axis.extent).expr
        after = Label("thread")
        with builder.leavable(after), self._iteration():
            self._name_index(node.target, builder.let(getattr(node.target, "id", "i"), index))
            self._loop_body(node.body, None, after)
        builder.end_kernel_above(outer)
