"""Refuses tensors that are misaligned for a wide access, which would kill the CUDA context."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ferrule.errors import Span
from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Call, Expr, Fail, For, Function, If, Jump, Launch, Stmt, Var
from ferrule.ir.types import BOOL, INT32, UINT8, Pointer

_BYTES = Pointer(UINT8, "global")


def require_alignment(
    function: Function, names: Mapping[int, str], first_part: int | None
) -> Function:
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
            align, span = min(width, analysis.MAX_ACCESS_BYTES), stmt.span
            if build.known_int(slot) != first_part:
                start = Call(host.SLOT_DATA, (slot,), _BYTES)
                yield _refusal(start, align, f"`{unchecked[slot]}`", span)
                continue
            part = Var("part", INT32)
            start = Call(host.PART_DATA, (slot, part), _BYTES)
            bounds = build.integer(0), Call(host.PART_COUNT, (), INT32), build.integer(1)
            refusal = _refusal(start, align, f"each of `{unchecked[slot]}`", span)
            yield For(part, *bounds, None, (refusal,), span)
        yield stmt

    return replace(function, body=visit.rewrite_statements(function.body, checked))


def _refusal(start: Expr, align: int, subject: str, span: Span) -> If:
    is_aligned = Call(host.IS_ALIGNED, (start, build.integer(align)), BOOL)
    text = f"{subject} must start at a multiple of {align} bytes, but does not; pass a fresh copy"
    refusal = (Fail("argument", (build.text(text),), span), Jump("return", span))
    return If(build.negation(is_aligned), refusal, (), span)


def _is_wide(use: analysis.MemoryUse) -> bool:
    pointer = use.pointer.type
    return isinstance(pointer, Pointer) and use.bytes > pointer.pointee.element.bytes
