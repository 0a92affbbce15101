"""Refuses tensors that are misaligned for a wide access, which would kill the CUDA context."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Call, Expr, Fail, Function, If, Jump, Launch, Stmt
from ferrule.ir.types import BOOL, UINT8, Pointer


def require_alignment(function: Function, names: Mapping[int, str]) -> Function:
    """Check the named slots before each launch, but for those whose alignment the code asks for."""
    origins = analysis.Origins(function.body)
    unchecked: dict[Expr, str] = {build.integer(slot): name for slot, name in names.items()}
    for origin in origins.tested_by(host.IS_ALIGNED, host.ADAPTS_TO_ALIGNMENT):
        unchecked.pop(origin, None)

    def checked(stmt: Stmt) -> Iterator[Stmt]:
        needed: dict[Expr, int] = {}
        for origin, use in origins.uses(stmt.body) if isinstance(stmt, Launch) else ():
            if origin in unchecked and _is_wide(use):
                needed[origin] = max(needed.get(origin, 1), use.bytes)
        for slot, width in needed.items():
            align = min(width, analysis.MAX_ACCESS_BYTES)
            start = Call(host.SLOT_DATA, (slot,), Pointer(UINT8, "global"))
            is_aligned = Call(host.IS_ALIGNED, (start, build.integer(align)), BOOL)
            text = build.text(
                f"`{unchecked[slot]}` must start at a multiple of {align} bytes, but does not; "
                "pass a fresh copy"
            )
            refusal = (Fail("argument", (text,), stmt.span), Jump("return", stmt.span))
            yield If(build.negation(is_aligned), refusal, (), stmt.span)
        yield stmt

    return replace(function, body=visit.rewrite_statements(function.body, checked))


def _is_wide(use: analysis.MemoryUse) -> bool:
    pointer = use.pointer.type
    return isinstance(pointer, Pointer) and use.bytes > pointer.pointee.element.bytes
