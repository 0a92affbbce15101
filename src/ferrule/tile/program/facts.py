"""What is known of a tile kernel's scalar code: what depends on what, and what divides what."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from ferrule.errors import KernelError
from ferrule.ir import analysis, build, nodes, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import (
    Allocate,
    Assign,
    Body,
    Call,
    Const,
    Effect,
    Expr,
    For,
    If,
    Jump,
    Let,
    Stmt,
    Var,
    While,
)
from ferrule.ir.types import Pointer
from ferrule.lang.core.context import Frame, current, declared_variables
from ferrule.tile.program.operations import Load, Store, Window
from ferrule.tile.program.tree import Node, Program

_MOST_DIVISOR = 1 << 10
# These mean the same whether one thread works on a tile or many.
_FOR_ANY_TEAM = (threads.PRINT, threads.FENCE, threads.BLOCK_BARRIER)


def is_thread_index(expr: Expr) -> bool:
    indices = (threads.FLAT_THREAD_INDEX, *threads.THREAD_INDEX)
    return isinstance(expr, Call) and expr.op in indices


def _scope(pointer: Expr) -> str:
    return build.pointer_of(pointer).scope


def _is_local_array(origin: Expr) -> bool:
    return isinstance(origin.type, Pointer) and origin.type.scope == "local"


def is_atomic(stmt: Stmt) -> bool:
    return isinstance(stmt, Effect) and any(x.mode == "atomic" for x in stmt.op.accesses)


def _written_memory(stmt: Stmt) -> list[Expr]:
    """The pointers through which a statement itself writes to global or shared memory."""
    pointers = (use.pointer for use in analysis.memory_uses(stmt) if use.writes)
    return [pointer for pointer in pointers if _scope(pointer) != "local"]


def _host_statements(frames: Iterable[Frame]) -> Body:
    parts = (part for frame in frames for part in (*frame.inserted.values(), frame.statements))
    return tuple(stmt for part in parts for stmt in part)


def _carried_by_host() -> set[Var]:
    """The variables that the rest of a loop on the host, which is not parsed yet, may change."""
    builder = current()
    loops = [depth for depth, frame in enumerate(builder.frames) if frame.kind == "loop"]
    outside = _host_statements(builder.frames[: max(loops, default=0)])
    return builder.mutable & declared_variables(outside)


class Facts:
    def __init__(self, program: Program, corner: Mapping[Var, int]) -> None:
        """`corner` has the indices that `tile.blocks` gives, each with its step."""
        self._program, self._corner = program, corner
        body = tuple(node.statement for node in program.body)
        host = _host_statements(current().frames)
        self._origins = analysis.Origins(host + body)
        self._mutated = analysis.mutated_variables(host + body) | _carried_by_host()
        self._declarations = {
            var: stmt for stmt in visit.statements(host + body) if (var := analysis.declared(stmt))
        }
        self._inner = {analysis.declared(stmt) for stmt in visit.statements(body)} | set(corner)
        self._written_by_threads = self._origins.written(body)
        effects = (x.statement for x in program.nodes if not x.operation)
        # Without any, the scalar code runs as if one thread did it, once for each tile.
        self.has_thread_level_code = any(
            isinstance(x, Effect) and x.op not in _FOR_ANY_TEAM and not is_atomic(x)
            for x in effects
        ) or any(is_thread_index(expr) for node in program.nodes for expr in node.expressions())

    def divisor(self, expr: Expr) -> int:
        """A power of two that divides the expression's value."""
        match expr:
            case Const():
                return math.gcd(int(expr.value), _MOST_DIVISOR)
            case Var() if expr in self._corner:
                return math.gcd(self._corner[expr], _MOST_DIVISOR)
            case Var() if expr not in self._mutated:
                match self._declarations.get(expr):
                    case Let(value=value) if value is not None:
                        return self.divisor(value)
                    case For(start=start, step=step):
                        return min(self.divisor(start), self.divisor(step))
            case Call(op=ops.MUL):
                return min(math.prod(map(self.divisor, expr.args)), _MOST_DIVISOR)
            case Call(op=ops.ADD | ops.SUB | ops.NEGATE | ops.MINIMUM | ops.MAXIMUM | ops.SELECT):
                return min(map(self.divisor, expr.args[-2:]))
            case Call(op=ops.CAST, args=(inner,)) if build.dtype_of(inner).is_integer:
                return self.divisor(inner)
        return 1

    def on_host(self, expr: Expr) -> Expr | None:
        """The expression in terms that the host can evaluate, if there are any."""

        def expand(part: Expr) -> Expr:
            if not isinstance(part, Var) or part not in self._inner or part in self._mutated:
                return part
            found = self._declarations.get(part)
            value = found.value if isinstance(found, Let) else None
            return part if value is None else visit.rewrite(value, expand)

        result = visit.rewrite(expr, expand)
        for part in visit.subexpressions(result):
            is_on_device = isinstance(part, Call) and part.op.where == "device"
            is_inner = isinstance(part, Var) and part in self._inner
            if is_on_device or is_inner or isinstance(part, nodes.Load):
                return None
        return result

    def _written(self) -> set[Expr]:
        stores = (x for _, x in self._program.steps if isinstance(x, Store))
        return self._written_by_threads.union(*(self._reach(x.window) for x in stores))

    def _reach(self, window: Window) -> frozenset[Expr]:
        return self._origins.of(window.buffer.data)

    def is_constant_memory(self, pointer: Var) -> bool:
        """Whether this is global memory that the kernel does not write."""
        return _scope(pointer) == "global" and self._written().isdisjoint(self._origins.of(pointer))

    def is_contended(self, access: Load | Store) -> bool:
        """Whether another statement of the kernel may touch its memory, and one of them writes."""
        pointer = access.window.buffer.data
        if isinstance(access, Load):
            return not self.is_constant_memory(pointer)
        (own,) = (node for node, operation in self._program.steps if operation is access)
        others = (x for x in self._program.nodes if x is not own and not own.excludes(x))
        touched = self._touched(others) | self._written_by_threads
        return _scope(pointer) != "global" or not touched.isdisjoint(self._origins.of(pointer))

    def _touched(self, statements: Iterable[Node]) -> set[Expr]:
        touched = set[Expr]()
        for node in statements:
            if isinstance(node.operation, Load | Store):
                touched |= self._reach(node.operation.window)
            for expr in node.expressions():
                if isinstance(expr, nodes.Load | nodes.Address):
                    touched |= self._origins.of(expr.buffer.data)
            touched.update(*map(self._origins.of, _written_memory(node.statement)))
        return touched

    def is_done_once(self, node: Node) -> bool:
        """Whether one thread runs a statement for all: a print, a scalar store or an atomic."""
        stmt = node.statement
        if isinstance(stmt, Effect) and stmt.op is threads.PRINT:
            return node not in self._divergent
        is_store = isinstance(stmt, Assign) and isinstance(stmt.place, nodes.Load)
        is_write = is_atomic(stmt) or (is_store and bool(_written_memory(stmt)))
        return is_write and not self.has_thread_level_code

    def needs_barriers(self, node: Node) -> bool:
        """Whether the other threads must keep in step with one that does a statement for them."""
        if not self.is_done_once(node):
            return False
        touched = self._touched(x for x in self._program.nodes if x is not node)
        written = map(self._origins.of, _written_memory(node.statement))
        return is_atomic(node.statement) or not all(map(touched.isdisjoint, written))

    def shared_result(self, node: Node) -> Var | None:
        """The old value of an atomic that one thread does, if the others use it."""
        if not is_atomic(node.statement) or not self.is_done_once(node):
            return None
        used = {
            x for other in self._program.nodes if other is not node for x in other.expressions()
        }
        return next(iter(analysis.mutated_variables((node.statement,)) & used), None)

    def _definers(self) -> defaultdict[Var, list[Node]]:
        found: defaultdict[Var, list[Node]] = defaultdict(list)
        for node in self._program.nodes:
            own = visit.map_bodies(node.statement, lambda _: ())
            arrays = (x for x in self._origins.written((own,)) if _is_local_array(x))
            for var in (analysis.declared(own), *analysis.mutated_variables((own,)), *arrays):
                if isinstance(var, Var):
                    found[var].append(node)
        return found

    def slice(self, roots: Collection[Node], within: Node | None = None) -> set[Node] | None:
        """The statements that decide whether the roots run, and with what numbers.

        None if other threads could not run just those, ahead of time. With `within`, they are
        those of one turn of that loop, and must not depend on the turns before.
        """
        definers, kept = self._definers(), set[Node]()
        jumps = [node for node in self._program.nodes if isinstance(node.statement, Jump)]
        pending = [*roots, *(x for x in jumps if x.jump_target is None)]

        def is_inside(node: Node) -> bool:
            return within is None or (node in within and node is not within)

        while pending:
            node = pending.pop()
            if node in kept or not is_inside(node):
                continue
            kept.add(node)
            if isinstance(node.statement, Effect | Allocate) and node not in roots:
                return None
            pending += [node.parent] if node.parent else []
            pending += (jump for jump in jumps if jump.jump_target is node)
            for expr in node.expressions():
                memory = expr.buffer.data if isinstance(expr, nodes.Load) else None
                if is_thread_index(expr) or (memory and not self.is_constant_memory(memory)):
                    return None
                if isinstance(expr, Var):
                    if len(set(map(is_inside, definers[expr]))) > 1:
                        return None
                    pending += definers[expr]
        return kept

    def dependents(
        self, is_source: Callable[[Expr], bool], seeds: Iterable[Node] = ()
    ) -> set[Node]:
        """The statements whose numbers depend on a source, and those inside such statements."""
        definers, found = self._definers(), set(seeds)
        while True:
            before = len(found)
            for node in self._program.nodes:
                if node.parent in found or any(
                    is_source(x) or (isinstance(x, Var) and not found.isdisjoint(definers[x]))
                    for x in node.expressions()
                ):
                    found.add(node)
                if node in found and isinstance(node.statement, Jump) and node.jump_target:
                    found.add(node.jump_target)
            if len(found) == before:
                return found

    @cached_property
    def _divergent(self) -> set[Node]:
        """The statements that may differ from thread to thread."""
        if not self.has_thread_level_code:
            return set()
        # An atomic gives each thread a value of its own, and an election picks one thread.
        seeds = (
            node
            for node in self._program.nodes
            if isinstance(stmt := node.statement, Effect)
            and (is_atomic(stmt) or stmt.op.name.startswith("elect"))
        )
        return self.dependents(is_thread_index, seeds)

    def require_uniform(self) -> None:
        """A tile operation is done by all the threads together."""
        for node in sorted(self._divergent, key=lambda node: node.start):
            if node.operation:
                raise KernelError(
                    node.statement.span,
                    "all the threads of a CTA work on a tile together, but this depends on a value "
                    "that differs between them",
                    "pass the value through shared memory and a barrier, or use tile.arange",
                )


def decides_control(node: Node) -> bool:
    return isinstance(node.statement, If | For | While)
