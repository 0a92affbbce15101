"""A Python function's syntax tree, and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any, Literal

from ferrule.errors import FerruleError, KernelError, Span, did_you_mean
from ferrule.lang.core.context import Frame, current, error
from ferrule.lang.core.provenance import witness


class Source:
    """The definition of a function, read when it is decorated."""

    def __init__(self, function: Callable[..., Any]) -> None:
        function = inspect.unwrap(function)
        if not inspect.isfunction(function):
            raise FerruleError(f"expected a function defined with `def`, found {function!r}")
        self.function = function
        self.file = function.__code__.co_filename
        self.signature = inspect.signature(function)
        self.node = self._read()
        self._surroundings = _locals_of_definer(function, self.node)

    def _read(self) -> ast.FunctionDef:
        where = Span(self.file, self.function.__code__.co_firstlineno)
        try:
            lines, first = inspect.getsourcelines(self.function)
        except OSError:
            raise KernelError(
                where,
                f"the source of `{self.function.__name__}` cannot be read",
                "define it in a file or a notebook cell, not in a string or at the plain prompt",
            ) from None
        # An indented definition is parsed under a header, which keeps its columns.
        header = ["if True:\n"] if lines[0][:1].isspace() else []
        node: ast.stmt | None = None
        with suppress(SyntaxError):
            module = ast.parse("".join(header + lines))
            node = ast.increment_lineno(module, first - 1 - len(header)).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
        if not isinstance(node, ast.FunctionDef):
            raise KernelError(where, "expected a function defined with a plain `def` here")
        if node.name != self.function.__code__.co_name:
            raise KernelError(
                where, "the file has changed since it was imported", "import it again"
            )
        return node

    @property
    def span(self) -> Span:
        start = self.node.col_offset + len("def ")
        return Span(self.file, self.node.lineno, start, start + len(self.node.name))

    def scope(self) -> Scope:
        """A new scope in which the function's globals and closure are visible."""
        return scope_of(self.function, self._surroundings)

    def scope_as_of_now(self) -> Callable[[], Scope]:
        """Makes scopes that do not see names being bound again, for parsing at a later time."""
        outer = tuple(map(dict, self.scope().outer))
        return lambda: Scope(None, outer, is_function=True)


def scope_of(function: FunctionType, *surroundings: Mapping[str, Any]) -> Scope:
    outer = (_Closure(function), *surroundings, function.__globals__, vars(builtins))
    return Scope(None, outer, is_function=True)


class _Closure(Mapping[str, Any]):
    """The variables that a function shares with those around it, as they are when looked up."""

    def __init__(self, function: FunctionType) -> None:
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __contains__(self, name: object) -> bool:
        return name in self._cells and super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _locals_of_definer(function: Any, node: ast.FunctionDef) -> dict[str, Any]:
    """Names that only postponed annotations use are not in the closure, but are found here."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not any(c is function.__code__ for c in frame.f_code.co_consts):
        frame = frame.f_back
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    used = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    wanted = used.difference(function.__code__.co_names)
    return {name: value for name, value in frame.f_locals.items() if name in wanted}


@dataclass(slots=True, eq=False)
class Binding:
    name: str
    value: Any
    # A "variable" is stored to, an "alias" can be bound again in its block, the rest are fixed.
    kind: Literal["variable", "alias", "parameter", "T.let", "loop variable", "size"]
    frame: Frame
    # Times are counts of the run-time loops begun. For each assignment, that of its latest read.
    assigned_at: int
    reads: dict[int, int] = field(default_factory=dict)

    def note_assignment(self) -> None:
        builder = current()
        self.assigned_at = builder.loops_begun
        builder.hidden.pop(self, None)

    def was_read_since(self, time: int) -> bool:
        """Whether a value from before that time has been read after it."""
        return any(assigned < time <= read for assigned, read in self.reads.items())


@dataclass(eq=False)
class Scope:
    """The names bound in one block."""

    parent: Scope | None
    outer: tuple[Mapping[str, Any], ...] = ()
    # Whether assignment makes a new name here, even if an enclosing scope has it.
    is_function: bool = False
    # Whether it is the outermost of a helper, even of a macro that assigns to its caller's names.
    is_helper: bool = False
    names: dict[str, Binding] = field(default_factory=dict)
    # Names whose block has ended.
    ended: set[str] = field(default_factory=set)
    # Whether it is an unrolled iteration that another has followed.
    is_superseded: bool = False

    def _chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def bind(self, name: str, value: Any, kind: Any = "alias") -> None:
        builder = current()
        self.names[name] = Binding(name, value, kind, builder.frame, builder.loops_begun)

    def shadowed(self, name: str) -> list[Binding]:
        """The bindings of the same function that Python would overwrite by binding a name here."""
        found = []
        for scope in self._chain():
            scope.ended.add(name)  # From now on it means no global.
            if name in scope.names:
                found.append(scope.names[name])
            if scope.is_function or scope.is_helper:
                break
        return found

    def binding(self, name: str, *, past_functions: bool = False) -> Binding | None:
        """What an assignment to the name would change."""
        for scope in self._chain():
            if name in scope.names:
                return scope.names[name]
            if scope.is_function and not past_functions:
                break
        return None

    def lookup(self, name: str) -> Any:
        return self.find(name)[0]

    def find(self, name: str) -> tuple[Any, Frame | None]:
        """A name's value, and the frame that bound it. That is None for a global."""
        has_ended = False
        for scope in self._chain():
            if binding := scope.names.get(name):
                builder = current()
                if binding in builder.hidden:
                    raise hidden_name(name, builder.hidden[binding])
                if scope.is_superseded:
                    raise error(
                        f"`{name}` is from an earlier iteration, but Python would use the latest",
                        f"pass it as a default argument: `{name}={name}`",
                    )
                binding.reads[binding.assigned_at] = builder.loops_begun
                return binding.value, binding.frame
            has_ended = has_ended or name in scope.ended
            if has_ended and (scope.is_function or scope.is_helper):
                raise error(
                    f"`{name}` is not defined here, because the block that assigned it has ended",
                    f"give `{name}` a first value before that block",
                )
        scopes = list(self._chain())
        for namespace in scopes[-1].outer:
            if name in namespace:
                if onlooker := witness.get():
                    onlooker.note_name(namespace, name)
                return namespace[name], None
        known = [key for names in (*scopes[-1].outer, *(s.names for s in scopes)) for key in names]
        raise error(f"`{name}` is not defined", did_you_mean(name, known))


def hidden_name(name: str, reason: str) -> FerruleError:
    return error(
        f"`{name}` does not have the value here that it would have in Python: {reason}",
        "use two names, or start it as a variable of the same type and only assign to it",
    )


@lru_cache(maxsize=1024)
def assigned_names(function: ast.FunctionDef) -> frozenset[str]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))


@lru_cache(maxsize=4096)
def returns_value(node: ast.AST) -> bool:
    """Whether a function's own body has a `return` with a value."""
    return any(
        child.value is not None if isinstance(child, ast.Return) else returns_value(child)
        for child in ast.iter_child_nodes(node)
        if not isinstance(child, ast.FunctionDef | ast.expr)
    )
