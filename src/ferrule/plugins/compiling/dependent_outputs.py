"""Passes for plugins whose output shapes depend on data: bounds on writes, and the two halves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ferrule.errors import KernelError, Span
from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import (
    Assign,
    Block,
    Body,
    Buffer,
    Call,
    Effect,
    Expr,
    Fail,
    Function,
    If,
    Label,
    Launch,
    LaunchOptions,
    Let,
    Load,
    Stmt,
    Var,
)
from ferrule.ir.types import BOOL, INT64, UINT8, UINT32, UINT64, DType, Pointer, Type
from ferrule.lang.parser.binding import returning_to


@dataclass(frozen=True)
class OutputSlot:
    name: str
    position: int  # Among the outputs.
    dtype: DType
    is_size_tensor: bool
    is_dependent: bool


def _ask(op: Intrinsic, slot: Expr, result: Type = INT64) -> Expr:
    return Call(op, (slot,), result)


class _Guard:
    """Rewrites one launch so that it cannot write past an output, or a size past its bound."""

    def __init__(self, origins: analysis.Origins, outputs: Mapping[Expr, OutputSlot]) -> None:
        self._origins = origins
        self._outputs = outputs
        self._facts: dict[Expr, Var] = {}
        self.unguarded_sizes: dict[Expr, Span] = {}

    def launch(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Launch) and analysis.binary_of(stmt):
            for slot, _ in self._origins.uses(stmt.body):
                if slot in self._outputs and self._outputs[slot].is_size_tensor:
                    self.unguarded_sizes[slot] = stmt.span
        elif isinstance(stmt, Launch):
            self._facts = {}
            stmt = replace(stmt, body=visit.rewrite_statements(stmt.body, self._statement))
            yield from (Let(var, value, stmt.span) for value, var in self._facts.items())
        yield stmt

    def _fact(self, name: str, value: Expr) -> Var:
        return self._facts.setdefault(value, Var(name, value.type))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        for use in analysis.memory_uses(stmt):
            origins = self._origins.of(use.pointer)
            for slot in origins & self._outputs.keys() if use.writes else ():
                output = self._outputs[slot]
                is_plain = len(origins) == 1 and isinstance(stmt, Assign | Effect)
                if output.is_dependent:
                    if not is_plain or (isinstance(stmt, Effect) and stmt.op.waits):
                        raise KernelError(
                            stmt.span,
                            f"this write to `{output.name}`, whose size depends on data, cannot be "
                            "kept within bounds",
                            "store to it by index; give tile.store its rows: `m + tile.arange(n)`",
                        )
                    stmt = self._bounded_write(stmt, use, slot)
                elif (
                    output.is_size_tensor
                    and is_plain
                    and isinstance(stmt, Assign)
                    and stmt.value.type == output.dtype
                ):
                    size = Var(f"{output.name}_value", output.dtype)
                    bound = self._fact(f"{output.name}_bound", _ask(host.SLOT_BOUND, slot))
                    yield Let(size, stmt.value, stmt.span)
                    yield _clamp(size, bound, output, stmt.span)
                    yield self._mirror_store(size, slot, stmt.span)
                    stmt = replace(stmt, value=size)
                elif output.is_size_tensor:
                    self.unguarded_sizes[slot] = stmt.span
        yield stmt

    def _mirror_store(self, size: Var, slot: Expr, span: Span) -> Stmt:
        output = self._outputs[slot]
        address = _ask(host.OUTPUT_MIRROR, build.integer(output.position), UINT64)
        arguments = self._fact(f"{output.name}_mirror", address), build.cast(size, INT64)
        return Effect(host.MIRROR_SIZE, (), arguments, span)

    def _bounded_write(self, stmt: Stmt, use: analysis.MemoryUse, slot: Expr) -> Stmt:
        name = self._outputs[slot].name
        start = self._fact(f"{name}_start", _ask(host.SLOT_DATA, slot, Pointer(UINT8, "global")))
        capacity = self._fact(f"{name}_capacity", _ask(host.SLOT_CAPACITY, slot))
        fits = Call(
            host.IS_WITHIN, (use.pointer, build.const(use.bytes, INT64), start, capacity), BOOL
        )
        failure = Fail(
            "overflow",
            (build.text(f"a write is beyond the end of the output `{name}`"),),
            stmt.span,
        )
        return If(fits, (stmt,), (failure,), stmt.span)


def _clamp(size: Var | Load, bound: Expr, output: OutputSlot, span: Span) -> Stmt:
    # As an unsigned number, a negative size is too large as well.
    is_outside = build.binary(ops.GREATER, build.cast(size, UINT64), build.cast(bound, UINT64))
    failure = Fail(
        "overflow", (build.text(f"the size tensor `{output.name}` is outside its bounds"),), span
    )
    return If(is_outside, (failure, Assign(size, build.cast(bound, output.dtype), span)), (), span)


def _final_clamp(slot: Expr, output: OutputSlot, span: Span) -> Body:
    """A launch of one thread that checks a size which atomics have built up."""
    data, bound = Var(output.name, Pointer(output.dtype, "global")), Var("bound", INT64)
    size = Load(Buffer(output.name, data, output.dtype, (), ()), (), output.dtype, span)
    one, runs = (build.integer(1),) * 3, Var("runs", BOOL)
    launch = Launch(
        f"clamp_{output.name}_kernel",
        one,
        one,
        build.integer(0),
        LaunchOptions(),
        (_clamp(size, bound, output, span),),
        span,
    )
    return (
        Let(data, _ask(host.SLOT_DATA, slot, data.type), span),
        Let(bound, _ask(host.SLOT_BOUND, slot), span),
        Let(runs, None, span),
        # It changes only a size that the host would refuse anyway, so it counts as writing nothing.
        Effect(host.ENTER_LAUNCH, (runs,), (build.FALSE, build.const(0, UINT32)), span),
        If(runs, (launch,), (), span),
    )


def protect_and_split(function: Function, outputs: Mapping[int, OutputSlot]) -> Function:
    """Bound the writes, mirror the sizes, and let the host run the launches before and after the
    first that needs a data-dependent output on their own."""
    if not any(output.is_size_tensor for output in outputs.values()):
        return function
    by_origin: dict[Expr, OutputSlot] = {build.integer(slot): out for slot, out in outputs.items()}
    origins = analysis.Origins(function.body)
    dependent = {origin for origin, output in by_origin.items() if output.is_dependent}

    def reads_unguarded(stmt: Stmt) -> bool:
        uses = [use for use in analysis.memory_uses(stmt) if origins.of(use.pointer) & dependent]
        return any(replace(use, writes=True) not in uses for use in uses)

    def in_its_half(stmt: Stmt) -> Iterator[Stmt]:
        if not isinstance(stmt, Launch):
            yield stmt
            return
        reached = {origin for origin, _ in origins.uses(stmt.body)} & by_origin.keys()
        needs_dependent = build.const(any(by_origin[slot].is_dependent for slot in reached), BOOL)
        # Another compiler's kernel may write whatever it is given, and nothing can guard it.
        is_binary = analysis.binary_of(stmt) is not None
        changed = reached if is_binary else origins.written(stmt.body) & reached
        written = sum(1 << by_origin[slot].position for slot in changed)
        if (is_binary and reached & dependent) or any(
            map(reads_unguarded, visit.statements(stmt.body))
        ):
            # While the sizes may still change, a host allocates the bound that this can read up to.
            written |= sum(1 << out.position for out in outputs.values() if out.is_size_tensor)
        runs = Var("runs", BOOL)
        yield Let(runs, None, stmt.span)
        yield Effect(
            host.ENTER_LAUNCH, (runs,), (needs_dependent, build.const(written, UINT32)), stmt.span
        )
        yield If(runs, (stmt,), (), stmt.span)

    guard = _Guard(origins, by_origin)
    body = visit.rewrite_statements(
        visit.rewrite_statements(function.body, in_its_half), guard.launch
    )
    if guard.unguarded_sizes:
        end = Label(function.name)
        clamps = (
            s
            for slot, span in guard.unguarded_sizes.items()
            for s in _final_clamp(slot, by_origin[slot], span)
        )
        body = (Block(end, returning_to(end, body), function.span), *clamps)
    # The mirror of a size that atomics change would be out of date.
    mirrored = sum(
        1 << output.position
        for slot, output in by_origin.items()
        if output.is_size_tensor and slot not in guard.unguarded_sizes
    )
    note = Effect(host.NOTE_MIRRORED, (), (build.const(mirrored, UINT32),), function.span)
    return replace(function, body=(note, *body))
