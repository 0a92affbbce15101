"""Facts about variables and memory that several stages need."""

from __future__ import annotations

from collections.abc import Iterator

from ferrule.ir import visit
from ferrule.ir.binaries import Binary
from ferrule.ir.intrinsic import Intrinsic, pointee_bytes
from ferrule.ir.intrinsics import arithmetic, host
from ferrule.ir.intrinsics.ptx import barriers, bulk_copies
from ferrule.ir.nodes import (
    Address,
    Allocate,
    Body,
    Call,
    Effect,
    Expr,
    For,
    Launch,
    Let,
    Load,
    Stmt,
    Var,
    node,
)
from ferrule.ir.types import Pointer

# The widest single access of a GPU. Wider vectors are moved in pieces of this size.
MAX_ACCESS_BYTES = 16


def declared(stmt: Stmt) -> Var | None:
    return stmt.var if isinstance(stmt, Let | Allocate | For) else None


def binary_of(launch: Launch) -> Binary | None:
    """The kernel of a launch that another compiler has built."""
    match launch.body:
        case (Effect(op=op),):
            return op.binary
    return None


def free_variables(body: Body) -> list[Var]:
    """The variables that a body uses without declaring them, in order of first use."""
    inner = {declared(stmt) for stmt in visit.statements(body)}
    used = [expr for expr in visit.all_expressions(body) if type(expr) is Var]
    return [var for var in dict.fromkeys(used) if var not in inner]


def exposed_variables(body: Body) -> set[Var]:
    """The variables whose address is taken."""
    parts = visit.all_expressions(body)
    operands = [x.args[0] for x in parts if type(x) is Call and x.op is arithmetic.ADDRESS_OF]
    return {var for var in operands if isinstance(var, Var)}


def mutated_variables(body: Body) -> set[Var]:
    """The variables that may change after their declaration."""
    written = (place for stmt in visit.statements(body) for place in visit.written_places(stmt))
    return {var for var in written if isinstance(var, Var)} | exposed_variables(body)


@node()
class MemoryUse:
    """One access, by the pointer it goes through."""

    pointer: Expr
    writes: bool
    bytes: int


def memory_uses(stmt: Stmt) -> Iterator[MemoryUse]:
    """A statement's own accesses. A pointer that becomes a number counts as written."""
    written = visit.written_places(stmt)
    for expr in visit.subexpressions(*visit.expressions(stmt)):
        if type(expr) is Load:
            scoped = expr.buffer.data.type
            assert isinstance(scoped, Pointer)
            address = Address(expr.buffer, expr.indices, Pointer(expr.buffer.dtype, scoped.scope))
            yield MemoryUse(address, any(expr is place for place in written), expr.type.bytes)
        elif type(expr) is Call and expr.op is arithmetic.REINTERPRET:
            yield from (MemoryUse(x, True, 1) for x in expr.args if isinstance(x.type, Pointer))
    if isinstance(stmt, Effect):
        for access in stmt.op.accesses:
            pointer = stmt.args[access.operand]
            yield MemoryUse(pointer, access.mode != "read", pointee_bytes(access, pointer.type))


class Origins:
    """Traces pointers back to the allocation, parameter or slot that they point into."""

    def __init__(self, body: Body) -> None:
        self._definitions = {
            stmt.var: stmt.value
            for stmt in visit.statements(body)
            if isinstance(stmt, Let) and isinstance(stmt.var.type, Pointer) and stmt.value
        }
        self._body = body

    def of(self, pointer: Expr) -> frozenset[Expr]:
        """Each thing that `pointer` may point into. A slot stands as its index."""
        match pointer:
            case Var() if pointer in self._definitions:
                return self.of(self._definitions[pointer])
            case Address():
                return self.of(pointer.buffer.data)
            case Call(op=arithmetic.POINTER_CAST | barriers.IN_BLOCK | bulk_copies.MAKE_TENSOR_MAP):
                return self.of(pointer.args[0])
            case Call(op=bulk_copies.MAKE_TYPED_TENSOR_MAP):
                return self.of(pointer.args[0])
            case Call(op=arithmetic.SELECT):
                return self.of(pointer.args[1]) | self.of(pointer.args[2])
            case Call(op=host.SLOT_DATA | arithmetic.ADDRESS_OF):
                return frozenset(pointer.args)
            case Call(op=host.TABLE_POINTER):
                return self.of(pointer.args[0])
            case Call() if pointer.op in host.PART_POINTERS:
                return frozenset(pointer.args[:1])
            case _:
                return frozenset((pointer,))

    def uses(self, body: Body | None = None) -> Iterator[tuple[Expr, MemoryUse]]:
        """Every access in the body, with each origin that it may reach."""
        for stmt in visit.statements(self._body if body is None else body):
            for use in memory_uses(stmt):
                for origin in self.of(use.pointer):
                    yield origin, use

    def written(self, body: Body | None = None) -> set[Expr]:
        return {origin for origin, use in self.uses(body) if use.writes}

    def alignments(self) -> dict[Expr, int]:
        """The alignment in bytes that each origin's widest access needs."""
        needed: dict[Expr, int] = {}
        adapted = self.tested_by(host.ADAPTS_TO_ALIGNMENT)
        for origin, use in self.uses():
            width = min(use.bytes, MAX_ACCESS_BYTES)
            if origin in adapted and isinstance(use.pointer.type, Pointer):
                width = min(width, use.pointer.type.pointee.element.bytes)
            needed[origin] = max(needed.get(origin, 1), width)
        return needed

    def tested_by(self, *tests: Intrinsic) -> set[Expr]:
        """The origins that the code asks one of these questions about."""
        calls = [expr for expr in visit.all_expressions(self._body) if type(expr) is Call]
        return {x for call in calls if call.op in tests for x in self.of(call.args[0])}
