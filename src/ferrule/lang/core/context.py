"""The function that is being parsed: its open blocks and what is known of its variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from ferrule.errors import FerruleError, KernelError, Span
from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import (
    Allocate,
    Block,
    Body,
    Call,
    Const,
    Expr,
    Fail,
    If,
    Jump,
    Label,
    Let,
    Load,
    Stmt,
    Var,
)
from ferrule.lang.core import literals
from ferrule.lang.core.side_effects import SideEffects

CUT_SHORT = "a slice is cut short by the end of its axis, but this line needs its full length"


@dataclass(eq=False)
class Frame:
    """A run-time block that is still receiving statements."""

    kind: Literal["function", "kernel", "branch", "loop"]
    statements: list[Stmt] = field(default_factory=list)
    # Declarations added afterwards, by the position of the statement that they precede.
    inserted: defaultdict[int, list[Stmt]] = field(default_factory=lambda: defaultdict(list))
    # A kernel's frame has no `with` of its own. This ends it when the enclosing block ends.
    finish: Callable[[Body], None] | None = None
    body: Body = ()

    def cut(self, start: int) -> Body:
        """Remove the statements from a position on."""
        taken: list[Stmt] = []
        for position, stmt in enumerate(self.statements[start:], start + 1):
            taken += (stmt, *self.inserted.pop(position, ()))
        del self.statements[start:]
        return tuple(taken)


class Builder:
    """Collects the statements of one function."""

    def __init__(self, name: str, span: Span) -> None:
        self.name = name
        self.span = span
        self.frames: list[Frame] = []
        # The name that the statement being parsed assigns to, for whatever its right side makes.
        self.name_hint = ""
        # What that right side asked to have named instead of copied.
        self.aliases: list[object] = []
        self.mutable: set[Var] = set()
        self.from_literal: set[Var] = set()
        # The float32 variables that began as literals, and whether any such number was widened.
        self.untyped: set[Var] = set()
        self.widens_untyped = False
        self.inline_depth = 0
        # For the limits on expansion: the copies of this place, and iterations and calls so far.
        self.copies, self.steps = 1, 0
        self.recursive_calls: dict[object, int] = {}
        self.side_effects = SideEffects()
        # The bindings that may not hold what their names would in Python, each with the reason.
        self.hidden: dict[object, str] = {}
        self.loops_begun = self.rebindings = 0
        # For each label that a jump may already have gone to, what has been bound again since.
        self._rebound: dict[Label, list[object]] = {}
        # The run-time lengths of slices, each with what it is unless the axis cuts the slice short.
        self.uncut_lengths: dict[Expr, Expr] = {}
        # What the variables of each frame's `inserted` hold.
        self.inserted_values: dict[Var, Expr] = {}
        # The variables that are known to hold one of a few values.
        self.choices: dict[Expr, tuple[int, ...]] = {}
        self._definitions: dict[Expr, Expr] = {}
        self._from_constants: set[Var] = set()
        self._used_as_constant: dict[Var, Span] = {}
        self._prologue: dict[Expr, Var] = {}

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def kernel_frame(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.kind == "kernel"), None)

    @property
    def has_left(self) -> bool:
        """Whether the last statement jumped away, so that nothing after it can run."""
        return bool(self.frame.statements) and isinstance(self.frame.statements[-1], Jump)

    def emit(self, stmt: Stmt) -> None:
        for place in visit.written_places(stmt):
            if isinstance(place, Var):
                self.note_assignment(place)
        self.frame.statements.append(stmt)
        if isinstance(stmt, Jump) and isinstance(stmt.to, Label):
            self.may_jump_to(stmt.to)

    def may_jump_to(self, label: Label) -> None:
        """What is parsed from here to the label may be skipped at run time."""
        self._rebound.setdefault(label, [])
        self.side_effects.open(label, len(self.frames) + 1)

    def arrive_at(self, label: Label) -> None:
        self.side_effects.close(label)
        for binding in self._rebound.pop(label, ()):
            self.hidden[binding] = "it was bound again after a jump that depends on run-time values"

    def note_rebinding(self, binding: object) -> None:
        self.rebindings += 1
        for bindings in self._rebound.values():
            bindings.append(binding)

    def can_assign(self, var: Var, declared_in: Frame) -> bool:
        """Whether a store here would be accepted."""
        if var in self._used_as_constant or declared_in not in self.frames:
            return False
        return self.kernel_frame not in self.frames[self.frames.index(declared_in) + 1 :]

    def note_assignment(self, var: Var) -> None:
        if var in self._used_as_constant:
            line = self._used_as_constant[var].line
            raise error(
                f"`{var.name}` cannot change, because line {line} needs its value while compiling",
                "use a second variable for the value that changes",
            )
        self._definitions.pop(var, None)

    def let(self, name: str, value: Expr, *, mutable: bool = False) -> Var:
        var = Var(name, value.type)
        self.emit(Let(var, value, self.span))
        self._definitions[var] = value
        self.inherit_untyped(var, value)
        if not self._varies(value):
            self._from_constants.add(var)
        if mutable:
            self.mutable.add(var)
        return var

    def inherit_untyped(self, var: Var, *first_values: Expr) -> None:
        if all(literals.is_untyped(value, self.untyped) for value in first_values):
            self.untyped.add(var)

    def share(self, value: Expr, name: str = "value") -> Expr:
        """The same value in a form that is cheap to repeat and never changes."""
        if isinstance(value, Const) or (isinstance(value, Var) and value not in self.mutable):
            return value
        return self.let(name, value)

    def let_on_entry(self, name: str, value: Expr) -> Var:
        """A variable, visible everywhere, for a fact about the call's arguments."""
        if value not in self._prologue:
            self._prologue[value] = var = Var(name, value.type)
            self.frames[0].inserted[0].append(Let(var, value, self.span))
            self.inserted_values[var] = value
        return self._prologue[value]

    def can_change(self, expr: Expr) -> bool:
        return any(
            isinstance(part, Load) or (isinstance(part, Var) and part in self.mutable)
            for part in visit.subexpressions(expr)
        )

    def _varies(self, expr: Expr) -> bool:
        """Rules out a constant quickly, without following long chains of variables."""
        return any(
            part not in self._from_constants
            if isinstance(part, Var)
            else isinstance(part, Call) and not part.args
            for part in visit.subexpressions(expr)
        )

    @property
    def is_conditional(self) -> bool:
        """Whether the place being parsed is inside a run-time branch or loop."""
        return any(frame.kind in ("branch", "loop") for frame in self.frames)

    @property
    def is_in_loop(self) -> bool:
        return any(frame.kind == "loop" for frame in self.frames)

    def is_changed_by(self, expr: Expr, statements: Iterable[Stmt]) -> bool:
        """Whether running the statements may give the expression another value."""
        return self.can_change(expr) and not all(
            isinstance(stmt, Let | Allocate) for stmt in statements
        )

    def expand(self, expr: Expr, wanted: Callable[[Expr], bool]) -> Expr | None:
        """Replace variables by their only values until the expression is as wanted."""
        expanded: dict[Var, Expr] = {}
        result = self._expand(expr, wanted, expanded)
        if not wanted(result):
            return None
        for var in (var for var, value in expanded.items() if value is not var):
            self._used_as_constant.setdefault(var, self.span)
        return result

    def definition(self, var: Var, *, relied_on: bool) -> Expr | None:
        """The only value that a variable has had so far. A loop that relies on it must keep it."""
        if relied_on and self.is_in_loop and var in self._definitions:
            self._used_as_constant.setdefault(var, self.span)
        return self._definitions.get(var) or self.inserted_values.get(var)

    def peek(self, expr: Expr) -> int | None:
        """The integer that an expression has been so far. Its variables may still change."""
        if self._varies(expr):
            return None
        return build.known_int(self._expand(expr, lambda part: isinstance(part, Const), {}))

    def _expand(
        self, expr: Expr, wanted: Callable[[Expr], bool], expanded: dict[Var, Expr]
    ) -> Expr:
        def substitute(part: Expr) -> Expr:
            if not isinstance(part, Var) or part not in self._definitions or wanted(part):
                return part
            if part not in expanded:
                value = visit.rewrite(self._definitions[part], substitute)
                expanded[part] = value if wanted(value) else part
            return expanded[part]

        return visit.rewrite(expr, substitute)

    def constant(self, expr: Expr) -> Const | None:
        """The expression's value, if its variables keep theirs. From now on they must."""
        if self._varies(expr):
            return None
        found = self.expand(expr, lambda part: isinstance(part, Const))
        return found if isinstance(found, Const) else None

    def needed_constant(self, expr: Expr) -> Const | None:
        """Like `constant`, where nothing else will do. `B[i : i + 4]` must then have 4 elements."""
        if (found := self.constant(expr)) is not None:
            return found
        if (whole := self.uncut_length(expr)) is not None:
            self.require(build.binary(ops.EQUAL, expr, whole), "assert", CUT_SHORT)
        return whole

    def uncut_length(self, expr: Expr) -> Const | None:
        """The constant that a run-time value is unless a slice is cut short."""
        if not self.uncut_lengths or self.constant(expr) is not None:
            return None
        definitions, self._definitions = self._definitions, self._definitions | self.uncut_lengths
        whole = self.expand(expr, lambda part: isinstance(part, Const))
        self._definitions = definitions
        return whole if isinstance(whole, Const) else None

    @contextmanager
    def nested(self, kind: Literal["function", "branch", "loop"]) -> Iterator[Frame]:
        """Collect statements in a new block, whose `body` is ready afterwards."""
        frame = Frame(kind)
        self.frames.append(frame)
        if kind == "function":
            yield frame
        else:
            with self.uncertain(repeats=kind == "loop"):
                yield frame
        self.end_kernel_above(frame)
        self._close()
        if kind == "function" and self.widens_untyped:
            frame.body = literals.restore_precision(frame.body, self.untyped)

    @contextmanager
    def uncertain(self, *, repeats: bool) -> Iterator[None]:
        """The rest of the innermost frame, which may not run at all, or may run many times."""
        owner, hidden = object(), dict(self.hidden)
        self.side_effects.open(owner, len(self.frames), repeats=repeats)
        yield
        self.side_effects.close(owner)
        self.hidden |= hidden

    def end_kernel_above(self, frame: Frame) -> None:
        if self.frame is not frame:
            kernel = self.frame
            assert kernel.finish is not None
            kernel.finish(self._close())

    def _close(self) -> Body:
        frame = self.frames.pop()
        frame.body = (*frame.inserted.pop(0, ()), *frame.cut(0))
        return frame.body

    @contextmanager
    def leavable(self, label: Label) -> Iterator[None]:
        """Statements that may jump to `label`. They get a block only if they need one."""
        frame, start, span = self.frame, len(self.frame.statements), self.span
        yield
        self.arrive_at(label)
        self.end_kernel_above(frame)
        if len(frame.statements) > start and _jumps_to(frame.statements[-1], label):
            frame.statements.pop()
        if any(_jumps_to(stmt, label) for stmt in visit.statements(frame.statements[start:])):
            frame.statements.append(Block(label, frame.cut(start), span))

    def require(
        self,
        condition: Expr,
        status: Literal["argument", "assert"],
        *message: str | Expr,
        first: Body = (),
    ) -> None:
        """At run time, report a failure and stop unless the condition holds.

        `first` computes what the message needs.
        """
        if condition != build.TRUE:
            parts = tuple(build.text(part) if isinstance(part, str) else part for part in message)
            failure = (*first, Fail(status, parts, self.span), Jump("return", self.span))
            self.emit(If(build.negation(condition), failure, (), self.span))


def _jumps_to(stmt: Stmt, label: Label) -> bool:
    return isinstance(stmt, Jump) and stmt.to is label


def declared_variables(body: Body) -> set[Var]:
    return {var for stmt in visit.statements(body) if (var := analysis.declared(stmt))}


active: ContextVar[Builder | None] = ContextVar("active_builder", default=None)


def current() -> Builder:
    builder = active.get()
    if builder is None:
        raise FerruleError(
            "this part of the kernel language only works inside a function decorated with "
            "@T.prim_func or @T.jit, or in a plugin's enqueue"
        )
    return builder


def error(problem: str, hint: str = "") -> FerruleError:
    """An error at the place that is being parsed, if there is one."""
    builder = active.get()
    if builder is None:
        return FerruleError(f"{problem}; {hint}" if hint else problem)
    return KernelError(builder.span, problem, hint)


def require_device(what: str) -> Builder:
    builder = current()
    if builder.kernel_frame is None:
        raise error(f"{what} is only possible in device code", "call T.device_entry() before it")
    return builder


def require_host(what: str) -> Builder:
    builder = current()
    if builder.kernel_frame is not None:
        raise error(f"{what} is only possible in host code", "move it before T.device_entry()")
    return builder
