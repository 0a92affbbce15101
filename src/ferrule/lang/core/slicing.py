"""What a slice selects along one axis, by Python's rules."""

from __future__ import annotations

from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Call, Const, Expr, Var
from ferrule.ir.types import INT32, INT64
from ferrule.lang.core.authorship import is_own_file
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import as_constant, as_integer

_ZERO = build.integer(0)


def select(part: slice, whole: Expr, name: str) -> tuple[Expr, Expr, Expr]:
    """The first index, the length and the step of a slice of an axis with `whole` elements."""
    start = _ZERO if part.start is None else as_integer(part.start, "a slice's start")
    stop = whole if part.stop is None else as_integer(part.stop, "a slice's end")
    step = build.integer(1 if part.step is None else as_constant(part.step, "a slice's step"))
    if step.value < 1:
        raise error(f"the step of a slice of a buffer must be positive, not {step.value}")
    if start == _ZERO and stop == whole:
        return start, build.binary(ops.CEILDIV, whole, step), step

    types = [build.dtype_of(x) for x in (start, stop, whole)]
    dtype = INT32 if all(x.highest <= INT32.highest for x in types) else INT64
    first, last = (
        bound if bound in (_ZERO, whole) else build.call(ops.SLICE_BOUND, (bound, whole), dtype)
        for bound in (start, stop)
    )
    distance = build.binary(ops.SUB, build.cast(last, dtype), build.cast(first, dtype))
    length = build.binary(ops.CEILDIV, build.binary(ops.MAXIMUM, distance, _ZERO), step)
    if not isinstance(length, Const):
        length = _named(length, start, stop, step, f"{name}_extent")
    if isinstance(start, Const):
        return first if start.value < 0 or isinstance(first, Const) else start, length, step
    if is_own_file(current().span.file):  # No slice in Ferrule's libraries starts from the end.
        return start, length, step
    return Call(ops.SLICE_START, (start, whole), dtype), length, step


def _named(length: Expr, start: Expr, stop: Expr, step: Expr, name: str) -> Var:
    """A variable for the length, which remembers what it is if the slice lies within its axis."""
    builder = current()
    if isinstance(stop, Call) and stop.op is ops.ADD and stop.args[0] == start:
        distance = stop.args[1]  # As in `B[i : i + 4]`.
    else:
        distance = build.binary(ops.SUB, stop, start)
    uncut = build.binary(ops.CEILDIV, distance, step)
    if any(isinstance(bound, Const) and bound.value < 0 for bound in (start, stop)):
        return builder.let(name, length)
    # A length that fits in an int32 keeps the view's offsets in 32 bits.
    if build.dtype_of(uncut).highest <= INT32.highest and length.type != INT32:
        length = build.cast(build.binary(ops.MINIMUM, length, build.integer(INT32.highest)), INT32)
    var = builder.let(name, length)
    builder.uncut_lengths[var] = uncut
    return var
