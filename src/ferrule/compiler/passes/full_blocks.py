"""On the CPU, gives the blocks in which every thread passes `if i < n` a body without that test.

The test would make every vector access a masked one, and those hide a stream from the prefetcher.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Call, Effect, Expr, Function, If, Launch, Let, Load, Stmt
from ferrule.ir.types import INT32

_THREAD = Call(threads.THREAD_INDEX[0], (), INT32)
_MOST_STATEMENTS = 32  # Larger bodies are seldom bound by memory, or worth compiling twice.


def split_full_blocks(function: Function) -> Function:
    def split(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Launch) and (is_full := _fullness(stmt)) is not None:
            *start, guard = stmt.body
            assert isinstance(guard, If)
            stmt = replace(stmt, body=(*start, If(is_full, guard.then, (guard,), guard.span)))
        yield stmt

    return replace(function, body=visit.rewrite_statements(function.body, split))


def _fullness(launch: Launch) -> Expr | None:
    """A condition, the same for a whole row of threads, under which all of them pass the guard."""
    inner, width = list(visit.statements(launch.body)), build.known_int(launch.block[0]) or 0
    if width < 2 or len(inner) > _MOST_STATEMENTS or any(isinstance(s, Effect) for s in inner):
        return None
    match launch.body:
        case (*start, If(Call(op=ops.LESS) as condition, otherwise=())):
            pass
        case _:
            return None
    mutated, definitions = analysis.mutated_variables(launch.body), dict[Expr, Expr]()

    def expanded(expr: Expr) -> Expr:
        return visit.rewrite(expr, lambda part: definitions.get(part, part))

    for stmt in start:
        if not isinstance(stmt, Let) or stmt.value is None:
            return None
        if sum(1 for _ in visit.subexpressions(expanded(stmt.value))) > _MOST_STATEMENTS:
            return None
        definitions[stmt.var] = expanded(stmt.value)
    index, limit = map(expanded, condition.args)
    if any(isinstance(x, Load) or x in mutated for x in visit.subexpressions(index, limit)):
        return None
    if not _counts_threads(index) or _varies(limit):
        return None
    first, last = (_at_thread(index, thread) for thread in (0, width - 1))
    has_not_wrapped = build.binary(ops.LESS_EQUAL, first, last)
    return build.binary(ops.AND, has_not_wrapped, build.binary(ops.LESS, last, limit))


def _varies(expr: Expr) -> bool:
    return _THREAD in visit.subexpressions(expr)


def _counts_threads(index: Expr) -> bool:
    """Whether it is the thread's position plus something that the row shares."""
    if not isinstance(index, Call) or build.dtype_of(index).kind != "int":
        return False
    varying = [arg for arg in index.args if _varies(arg)]
    is_offset = index.op in (ops.ADD, ops.CAST) and build.dtype_of(index).bits >= 32
    return index == _THREAD or (is_offset and len(varying) == 1 and _counts_threads(varying[0]))


def _at_thread(index: Expr, thread: int) -> Expr:
    return visit.rewrite(index, lambda part: build.integer(thread) if part == _THREAD else part)
