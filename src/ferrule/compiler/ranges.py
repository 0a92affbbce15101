"""The range of values that each integer expression can take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ferrule.ir import analysis, build
from ferrule.ir.intrinsic import Bounds, Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host, threads
from ferrule.ir.nodes import Body, Call, Const, Expr, For, Launch, Var
from ferrule.ir.types import DType, Type

# Each comparison as `smaller + gap <= larger`: the position of the smaller operand, and the gap.
_ORDERINGS = {
    ops.LESS: (0, 1),
    ops.LESS_EQUAL: (0, 0),
    ops.GREATER: (1, 1),
    ops.GREATER_EQUAL: (1, 0),
}


def is_scalar_integer(dtype: Type) -> bool:
    return isinstance(dtype, DType) and dtype.lanes == 1 and not dtype.is_float


def fits(bounds: Bounds | None, dtype: DType) -> bool:
    return bounds is not None and dtype.lowest <= bounds[0] and bounds[1] <= dtype.highest


class Ranges:
    """What is known at one point of a walk through a function in program order."""

    def __init__(self, body: Body) -> None:
        self.mutated = analysis.mutated_variables(body)
        self._known: dict[Var | Intrinsic, Bounds] = {}

    def of(self, expr: Expr) -> Bounds | None:
        """None for anything but a scalar integer."""
        operands = [self.of(arg) for arg in expr.args] if isinstance(expr, Call) else []
        return self.given(expr, operands)

    def given(self, expr: Expr, operands: Sequence[Bounds | None]) -> Bounds | None:
        """The range of `expr` from those of its operands."""
        dtype = expr.type
        if type(dtype) is not DType or dtype.lanes > 1 or dtype.is_float:
            return None
        bounds = None
        if isinstance(expr, Var):
            bounds = self._known.get(expr)
        elif isinstance(expr, Const):
            bounds = int(expr.value), int(expr.value)
        elif isinstance(expr, Call):
            bounds = self.exact(expr, operands)
        return bounds if fits(bounds, dtype) else (dtype.lowest, dtype.highest)

    def exact(self, call: Call, operands: Sequence[Bounds | None]) -> Bounds | None:
        """The range of a call's result if nothing wrapped."""
        if call.op in self._known:
            return self._known[call.op]
        known = [bounds for bounds in operands if bounds is not None]
        if len(known) < len(operands):
            return None
        if call.op is host.CHECKED_EXTENT:
            return max(known[0][0], 0), min(known[0][1], build.dtype_of(call).highest)
        return call.op.bounds(*known) if call.op.bounds else None

    def define(self, var: Var, bounds: Bounds | None) -> None:
        if bounds is not None and var not in self.mutated:
            self._known[var] = bounds

    def enter_loop(self, loop: For) -> None:
        start, stop, step = (self.of(bound) for bound in (loop.start, loop.stop, loop.step))
        assert start
        assert stop
        assert step
        low = start[0] if step[0] >= 0 else min(start[0], stop[0] + 1)
        high = start[1] if step[1] <= 0 else max(start[1], stop[1] - 1)
        if step[0] >= 0:
            high = max(stop[1] - 1, low)
        self.define(loop.var, (low, high))

    def enter_launch(self, launch: Launch) -> None:
        indices = (*threads.BLOCK_INDEX, *threads.THREAD_INDEX)
        extents = (*launch.grid, *launch.block)
        limits = (*threads.MAX_GRID, *threads.MAX_BLOCK)
        for index, extent, limit in zip(indices, extents, limits, strict=True):
            bounds = self.of(extent)
            assert bounds
            self._known[index] = 0, max(min(bounds[1], limit) - 1, 0)

    @contextmanager
    def assuming(self, condition: Expr) -> Iterator[None]:
        """Narrow the ranges of the variables that `condition` compares."""
        narrowed = list(self._consequences(condition))
        before = {var: self._known.get(var) or self.of(var) for var, _ in narrowed}
        for var, (low, high) in narrowed:
            current = self.of(var)
            if current and max(low, current[0]) <= min(high, current[1]):
                self.define(var, (max(low, current[0]), min(high, current[1])))
        yield
        for var, bounds in before.items():
            self.define(var, bounds)

    def _consequences(self, condition: Expr) -> Iterator[tuple[Var, Bounds]]:
        if not isinstance(condition, Call):
            return
        if condition.op is ops.AND:
            for part in condition.args:
                yield from self._consequences(part)
        elif condition.op in _ORDERINGS:
            position, gap = _ORDERINGS[condition.op]
            smaller, larger = condition.args[position], condition.args[1 - position]
            below, above = self.of(smaller), self.of(larger)
            if below and above and isinstance(smaller, Var):
                yield smaller, (below[0], above[1] - gap)
            if below and above and isinstance(larger, Var):
                yield larger, (below[0] + gap, above[1])
