"""Gives each iteration of a `T.parallel` loop a GPU thread, where the parser gave it a block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ferrule.ir import build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Allocate, Call, Effect, Expr, Function, If, Launch, Let, Stmt, Var
from ferrule.ir.types import INT32, INT64

_THREADS = build.integer(256)
_BLOCK = Call(threads.BLOCK_INDEX[0], (), INT32)
_THREAD = Call(threads.THREAD_INDEX[0], (), INT32)


def pack_parallel_loops(function: Function) -> Function:
    return replace(function, body=visit.rewrite_statements(function.body, _packed))


def _packed(stmt: Stmt) -> Iterator[Stmt]:
    if not isinstance(stmt, Launch) or not stmt.options.is_parallel_loop or _needs_a_block(stmt):
        yield stmt
        return
    count, iteration = Var("iterations", INT64), Var("iteration", INT64)
    narrowed = build.cast(iteration, INT32)

    def renumbered(expr: Expr) -> Expr:
        if isinstance(expr, Call) and expr.op is ops.CAST and expr.args == (narrowed,):
            return build.cast(iteration, build.dtype_of(expr))
        return narrowed if expr == _BLOCK else expr

    width = build.cast(_THREADS, INT64)
    first = build.binary(ops.MUL, build.cast(_BLOCK, INT64), width)
    body = (
        Let(iteration, build.binary(ops.ADD, first, build.cast(_THREAD, INT64)), stmt.span),
        If(
            build.binary(ops.LESS, iteration, count),
            visit.rewrite_expressions(stmt.body, renumbered),
            (),
            stmt.span,
        ),
    )
    yield Let(count, build.cast(stmt.grid[0], INT64), stmt.span)
    yield replace(
        stmt,
        grid=(build.binary(ops.CEILDIV, count, width), *stmt.grid[1:]),
        block=(_THREADS, *stmt.block[1:]),
        body=body,
    )


def _needs_a_block(launch: Launch) -> bool:
    """Whether an iteration would notice that others share its block."""
    return any(
        (isinstance(stmt, Effect) and stmt.op.waits)
        or (isinstance(stmt, Allocate) and build.pointer_of(stmt.var).scope != "local")
        for stmt in visit.statements(launch.body)
    )
