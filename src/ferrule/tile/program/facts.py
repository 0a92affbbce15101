"""What is known of a tile kernel's scalar code: what depends on what, and what divides what."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from ferrule.errors import KernelError
from ferrule.ir import analysis, build, nodes, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Allocate, Call, Const, Effect, Expr, For, If, Jump, Let, Var, While
from ferrule.lang.core.context import current
from ferrule.tile.program.operations import Load, Store, Window
from ferrule.tile.program.tree import Node, Program

_MOST_DIVISOR = 1 << 10


def is_thread_index(expr: Expr) -> bool:
    indices = (threads.FLAT_THREAD_INDEX, *threads.THREAD_INDEX)
    return isinstance(expr, Call) and expr.op in indices


def _scope(load: nodes.Load) -> str:
    return build.pointer_of(load.buffer.data).scope


class Facts:
    def __init__(self, program: Program, corner: Mapping[Var, int]) -> None:
        """`corner` has the indices that `tile.blocks` gives, each with its step."""
        self._program, self._corner = program, corner
        body = tuple(node.statement for node in program.body)
        host = tuple(
            stmt
            for frame in current().frames
            for part in (*frame.inserted.values(), frame.statements)
            for stmt in part
        )
        self._origins = analysis.Origins(host + body)
        self._mutated = analysis.mutated_variables(host + body)
        self._declarations = {
            var: stmt for stmt in visit.statements(host + body) if (var := analysis.declared(stmt))
        }
        self._inner = {analysis.declared(stmt) for stmt in visit.statements(body)} | set(corner)
        self._written_by_threads = self._origins.written(body)
        self.uses_thread_index = any(
            is_thread_index(expr) for node in program.nodes for expr in node.expressions()
        )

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
            return (
                visit.rewrite(found.value, expand)
                if isinstance(found, Let) and found.value
                else part
            )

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
        is_global = build.pointer_of(pointer).scope == "global"
        return is_global and self._written().isdisjoint(self._origins.of(pointer))

    def is_contended(self, access: Load | Store) -> bool:
        """Whether another statement of the kernel may touch its memory, and one of them writes."""
        if isinstance(access, Load):
            return not self.is_constant_memory(access.window.buffer.data)
        others = set(self._written_by_threads)
        for node in self._program.nodes:
            if isinstance(node.operation, Load | Store) and node.operation is not access:
                others |= self._reach(node.operation.window)
            for expr in node.expressions():
                if isinstance(expr, nodes.Load | nodes.Address):
                    others |= self._origins.of(expr.buffer.data)
        is_shared = build.pointer_of(access.window.buffer.data).scope != "global"
        return is_shared or not others.isdisjoint(self._reach(access.window))

    def _definers(self) -> defaultdict[Var, list[Node]]:
        found: defaultdict[Var, list[Node]] = defaultdict(list)
        for node in self._program.nodes:
            own = visit.map_bodies(node.statement, lambda _: ())
            for var in (analysis.declared(own), *analysis.mutated_variables((own,))):
                if var is not None:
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
                if is_thread_index(expr) or (
                    isinstance(expr, nodes.Load) and not self.is_constant_memory(expr.buffer.data)
                ):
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

    def require_uniform(self) -> None:
        """A tile operation is done by all the threads together."""

        def varies(expr: Expr) -> bool:
            is_private = isinstance(expr, nodes.Load) and _scope(expr) == "local"
            is_outer = isinstance(expr, nodes.Load) and expr.buffer.data in self._inner
            return is_thread_index(expr) or (is_private and is_outer and self.uses_thread_index)

        # An atomic gives each thread a value of its own.
        atomics = (
            node
            for node in self._program.nodes
            if isinstance(effect := node.statement, Effect)
            and any(access.mode == "atomic" for access in effect.op.accesses)
        )
        for node in sorted(self.dependents(varies, atomics), key=lambda node: node.start):
            if node.operation:
                raise KernelError(
                    node.statement.span,
                    "all the threads of a CTA work on a tile together, but this depends on a value "
                    "that differs between them",
                    "pass the value through shared memory and a barrier, or use tile.arange",
                )

    @property
    def has_thread_level_code(self) -> bool:
        """Whether the kernel means anything else when a single thread runs it."""
        for node in self._program.nodes:
            stmt = node.statement
            if isinstance(stmt, Effect) and not node.operation and stmt.op is not threads.PRINT:
                return True
            if isinstance(stmt, Allocate) and build.pointer_of(stmt.var).scope != "local":
                return True
        return self.uses_thread_index


def decides_control(node: Node) -> bool:
    return isinstance(node.statement, If | For | While)
