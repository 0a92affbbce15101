"""Constants that are chosen at run time, by host code with a branch for each value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ferrule.ir import build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Call, Const, Expr, If, Var
from ferrule.ir.types import BOOL, INT32, DType, Number
from ferrule.lang.core.context import current, error, require_host
from ferrule.lang.core.values import Index, Value, as_constant, as_integer

_Settled = Mapping[Expr, Const]


def bucket(size: Index, *choices: int) -> Index:
    """The smallest of the choices that is at least `size`. A call with a larger size is refused.

    The result can be a `tl.constexpr` of a Triton kernel, which is compiled for each choice.
    """
    builder = require_host("ferrule.bucket")
    listed = tuple(sorted({as_constant(choice, "a choice") for choice in choices}))
    if not listed:
        raise error("ferrule.bucket needs choices", "write ferrule.bucket(n, 256, 1024, 4096)")
    problem = f"ferrule.bucket has choices up to {listed[-1]}, but the size is "
    wanted = builder.share(as_integer(size, "a size"), "size")
    if (known := builder.constant(wanted)) is not None:
        if known.value > listed[-1]:
            raise error(f"{problem}{known.value}", "add a larger choice")
        return next(choice for choice in listed if choice >= known.value)

    def fits(choice: int) -> Expr:
        return build.binary(ops.LESS_EQUAL, wanted, build.integer(choice))

    builder.require(fits(listed[-1]), "argument", f"{builder.span}: {problem}", wanted)
    chosen: Expr = build.const(listed[-1], INT32)
    for choice in reversed(listed[:-1]):
        chosen = build.call(ops.SELECT, (fits(choice), build.const(choice, INT32), chosen), INT32)
    var = builder.let(builder.name_hint or "bucket", chosen)
    builder.choices[var] = listed
    return Value(var)


def branch(cases: Sequence[tuple[Expr, Callable[[], None]]]) -> None:
    """Emit the first case whose condition holds. The last one's is taken to hold."""
    builder, (condition, emit) = current(), cases[0]
    if len(cases) == 1 or condition == build.TRUE:
        return emit()
    with builder.nested("branch") as this:
        emit()
    with builder.nested("branch") as later:
        branch(cases[1:])
    builder.emit(If(condition, this.body, later.body, builder.span))


def is_enumerable(value: Value) -> bool:
    """Whether a value follows from constants, buckets and conditions alone."""
    return _decided_by(value.expr, {}) is not None


def simplified(value: Value) -> Value | int:
    """A Python integer, if the value is sure to be that one. A loop's next turn may change any."""
    is_integer = isinstance(value.type, DType) and value.type.is_integer
    if not is_integer or (current().is_in_loop and not isinstance(value.expr, Const)):
        return value
    folded = _folded(value, {})
    return int(folded.value) if isinstance(folded, Const) else value


def for_each_choice(values: Sequence[Value], emit: Callable[[list[Number]], None]) -> None:
    """Call `emit`, in a branch of its own, for each combination that enumerable values can have."""
    builder = current()

    def settle(settled: _Settled) -> None:
        undecided = [x for value in values for x in _decided_by(value.expr, settled) or ()]
        if not undecided:
            return emit([_number(value, settled) for value in values])
        first = undecided[0]

        def case(choice: int) -> tuple[Expr, Callable[[], None]]:
            constant = build.const(choice, build.dtype_of(first))
            test = first if first.type == BOOL else build.binary(ops.EQUAL, first, constant)
            return test, lambda: settle({**settled, first: constant})

        branch([case(choice) for choice in builder.choices.get(first, (True, False))])

    settle({})


def _decided_by(expr: Expr, settled: _Settled) -> list[Expr] | None:
    """The buckets and conditions that still decide an expression, or None if more does."""
    builder = current()
    known: dict[Expr, list[Expr] | None] = {}
    own = set(visit.subexpressions(expr))

    def is_testable(condition: Expr) -> bool:
        """An earlier line's condition is tested again at the launch, and must not have changed."""
        variables = (x for x in visit.subexpressions(condition) if isinstance(x, Var))
        return condition in own or all(
            x not in builder.mutable or builder.definition(x, relied_on=True) for x in variables
        )

    def of(part: Expr) -> list[Expr] | None:
        if isinstance(part, Const) or part in settled:
            return []
        if part in builder.choices:
            return [part]
        if part not in known:
            inner = [of(x) for x in _sources(part)] or [None]
            joined = list(dict.fromkeys(x for each in inner for x in each or ()))
            is_condition = part.type == BOOL
            # Several conditions that are joined into one take two branches, and not four.
            if None in inner or (is_condition and sum(x.type == BOOL for x in joined) > 1):
                known[part] = [part] if is_condition and is_testable(part) else None
            else:
                known[part] = joined
        return known[part]

    return of(expr)


def _sources(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, Var):
        value = current().definition(expr, relied_on=False)
        return () if value is None else (value,)
    return expr.args if isinstance(expr, Call) and expr.op.where == "anywhere" else ()


def _folded(value: Value, settled: _Settled) -> Expr:
    builder = current()
    known: dict[Expr, Expr] = dict(settled)

    def folded(part: Expr) -> Expr:
        if part not in known:
            defined = builder.definition(part, relied_on=True) if isinstance(part, Var) else None
            known[part] = folded(defined) if defined else visit.map_operands(part, folded)
        return known[part]

    return value.expr if isinstance(value.expr, Const) else folded(value.expr)


def _number(value: Value, settled: _Settled) -> Number:
    if not isinstance(result := _folded(value, settled), Const):
        raise error(
            "a kernel's constant cannot be computed from floats in host code",
            "compute it outside the plugin's methods, or pass it as a plain argument",
        )
    return Value(result).known("a constant")
