"""Run-time values as Python sees them while a kernel is parsed, and the rules of their types."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any

from ferrule.errors import did_you_mean
from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic, Promoted, Signature, op_of
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import math
from ferrule.ir.nodes import Assign, Call, Const, Expr, Let, Place, Var
from ferrule.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    SCALARS,
    UINT64,
    DType,
    Number,
    Pointer,
    integer_type,
    parse_dtype,
    promote,
)
from ferrule.lang.context import Frame, active, current, error

Operand = Expr | Number


def _operator(op: Intrinsic, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    if reflected:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


class Value:
    """A number, vector or pointer that is known when the kernel runs.

    One made by `computed` keeps the value that it had then, as in Python: if it is used after
    statements that could change it, a variable is inserted where it was made. One made by the
    constructor is a reference, which is evaluated anew wherever it is used.
    """

    __slots__ = ("_expr", "_made_at", "place")
    # Makes NumPy's scalars leave arithmetic to the reflected operators.
    __array_ufunc__ = None

    def __init__(self, expr: Expr, place: Place | None = None) -> None:
        self._expr = expr
        self._made_at: tuple[Frame, int] | None = None
        self.place = place

    @property
    def expr(self) -> Expr:
        builder = active.get()
        if self._made_at is None or builder is None:
            return self._expr
        frame, position = self._made_at
        if frame is builder.frame and position == len(frame.statements):
            return self._expr
        if not builder.can_change(self._expr):
            return self._expr
        if frame not in builder.frames:
            raise error(
                "this value was computed in a block that has ended",
                "declare a variable before the block, and assign to it inside",
            )
        inner = builder.frames[builder.frames.index(frame) + 1 :]
        later = chain(frame.statements[position:], *(block.statements for block in inner))
        may_repeat = any(block.kind != "branch" for block in inner)
        if may_repeat or builder.is_changed_by(self._expr, later):
            saved = Var(self._expr.name if isinstance(self._expr, Var) else "value", self.type)
            frame.inserted[position].append(Let(saved, self._expr, builder.span))
            self._expr = saved
        return self._expr

    @property
    def type(self) -> DType | Pointer:
        return self._expr.type

    @property
    def is_reference(self) -> bool:
        return self._made_at is None

    @property
    def dtype(self) -> Any:
        """The name of the value's type, which can be called to convert to it."""
        return TypeName(self.type) if isinstance(self.type, DType) else "handle"

    @property
    def ty(self) -> Value:
        """TIRx spells the type `value.ty.dtype`."""
        return self

    def astype(self, dtype: str) -> Any:
        """The value converted to another type."""
        return cast(self, dtype)

    def as_reference(self) -> Value:
        return Value(self.place or self._expr, self.place)

    def read(self) -> Value:
        """What a reference holds at this point of the program."""
        return computed(self._expr, self.place) if self.is_reference else self

    def known(self, use: str, hint: str = "") -> Number:
        known = current().constant(self.expr)
        if known is None:
            raise error(f"{use} needs a constant, but this value is only known at run time", hint)
        return known.value

    def __bool__(self) -> bool:
        hint = "decorate the function with @T.inline, or use T.if_then_else(condition, a, b)"
        return bool(self.known("a condition in plain Python", hint))

    def __index__(self) -> int:
        hint = "loop with T.unroll, or keep the data in a buffer from T.alloc_local"
        known = self.known("Python", hint)
        if isinstance(known, float):
            raise error(f"expected an integer, found {self.type}")
        return int(known)

    def __float__(self) -> float:
        return float(self.known("Python", "use the functions of T, such as T.exp or T.float32"))

    def __format__(self, spec: str) -> str:
        return format(self.known("a string", "print run-time values with T.cuda.printf"), spec)

    def __repr__(self) -> str:
        return str(self._expr.value) if isinstance(self._expr, Const) else f"<{self.type}>"

    def __getitem__(self, lane: Any) -> Any:
        vector = self.expr
        if not isinstance(vector.type, DType) or vector.type.lanes == 1:
            raise error(
                f"only buffers and vectors can be indexed, but this is {vector.type}",
                "T.decl_buffer(shape, dtype, data=pointer) makes a buffer from a pointer",
            )
        index = as_integer(lane, "a lane")
        if isinstance(index, Const) and not 0 <= index.value < vector.type.lanes:
            raise error(f"{vector.type} has no lane {index.value}")
        return computed(
            build.call(ops.LANE, (vector, build.cast(index, INT32)), vector.type.element)
        )

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.type, DType) or self.type.lanes == 1:
            raise error(f"cannot unpack or loop over a single {self.type}")
        shared = Value(current().share(self.expr))
        return iter([shared[lane] for lane in range(self.type.lanes)])

    __add__, __radd__ = _operator(ops.ADD), _operator(ops.ADD, reflected=True)
    __sub__, __rsub__ = _operator(ops.SUB), _operator(ops.SUB, reflected=True)
    __mul__, __rmul__ = _operator(ops.MUL), _operator(ops.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(ops.DIVIDE), _operator(ops.DIVIDE, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(ops.FLOORDIV), _operator(ops.FLOORDIV, reflected=True)
    __mod__, __rmod__ = _operator(ops.FLOORMOD), _operator(ops.FLOORMOD, reflected=True)
    __and__, __rand__ = _operator(ops.BIT_AND), _operator(ops.BIT_AND, reflected=True)
    __or__, __ror__ = _operator(ops.BIT_OR), _operator(ops.BIT_OR, reflected=True)
    __xor__, __rxor__ = _operator(ops.BIT_XOR), _operator(ops.BIT_XOR, reflected=True)
    __lshift__, __rlshift__ = _operator(ops.SHIFT_LEFT), _operator(ops.SHIFT_LEFT, reflected=True)
    __rshift__, __rrshift__ = _operator(ops.SHIFT_RIGHT), _operator(ops.SHIFT_RIGHT, reflected=True)
    __lt__, __le__ = _operator(ops.LESS), _operator(ops.LESS_EQUAL)
    __gt__, __ge__ = _operator(ops.GREATER), _operator(ops.GREATER_EQUAL)

    def __eq__(self, other: object) -> Any:
        return apply(ops.EQUAL, self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return apply(ops.NOT_EQUAL, self, other) if is_numeric(other) else NotImplemented

    def __hash__(self) -> int:
        hint = "loop with T.unroll, or keep the data in a buffer from T.alloc_local"
        return hash(self.known("a key", hint))

    def __neg__(self) -> Any:
        return apply(ops.NEGATE, self)

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return apply(ops.INVERT, self)

    def __abs__(self) -> Any:
        return apply(ops.ABSOLUTE, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int) and 1 <= exponent <= (2 if _is_float(self) else 64):
            base = Value(current().share(self.expr))
            return reduce(lambda a, b: a * b, [base] * exponent)
        return _power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return _power(base, self)


def _is_float(value: object) -> bool:
    return _natural_type(operand(value)).is_float


def _power(base: object, exponent: object) -> Any:
    if not _is_float(base) and not _is_float(exponent):
        raise error(
            "an integer can only be raised to a constant power from 1 to 64",
            "write 1 << n for a power of two, or convert the base to a float",
        )
    return apply(op_of(math.pow), base, exponent)


def computed(expr: Expr, place: Place | None = None) -> Value:
    """The value that an expression has at this point of the program."""
    value, frame = Value(expr, place), current().frame
    value._made_at = (frame, len(frame.statements))
    return value


class Size(Value):
    """An integer that gets its value from the shape of an argument."""

    __slots__ = ("name",)

    def __init__(self, dtype: DType, name: str | None) -> None:
        builder = active.get()
        super().__init__(Var(name or (builder and builder.name_hint) or "size", dtype))
        self.name = name


class TypeName(str):
    """The name of a type. Calling it converts a value; with no value it declares a size."""

    type: DType

    def __new__(cls, dtype: DType | str) -> TypeName:
        self = super().__new__(cls, str(dtype))
        self.type = as_dtype(dtype)
        return self

    @property
    def bits(self) -> int:
        return self.type.bits

    @property
    def bytes(self) -> int:
        return self.type.bytes

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def __call__(self, value: Any = None) -> Any:
        if isinstance(value, str) and self.type.is_float:
            value = float(value)
        if value is not None and not isinstance(value, str):
            return cast(value, self)
        if not self.type.is_integer or self.type.lanes > 1:
            raise error(f"a size is an integer, not {self}", "use T.int32() or T.int64()")
        return Size(self.type, value)

    def __getitem__(self, key: Any) -> Any:
        # `T.f32[4]` is the annotation of a local array, but slicing a name still gives text.
        if isinstance(key, slice):
            return str(self)[key]
        return LocalArray(self.type, key if isinstance(key, tuple) else (key,))


class LocalArray:
    def __init__(self, dtype: DType, shape: tuple[object, ...]) -> None:
        self.dtype, self.shape = dtype, shape


def as_dtype(name: object) -> DType:
    if isinstance(name, DType):
        return name
    if dtype := parse_dtype(str(name)) if not isinstance(name, Value) else None:
        return dtype
    hint = did_you_mean(str(name), SCALARS) or 'write a name such as "float32" or "int8x4"'
    raise error(f"{name!r} is not a type", hint)


def is_numeric(value: object) -> bool:
    return isinstance(value, Value | numbers.Real) or _is_array_scalar(value)


def _is_array_scalar(value: object) -> bool:
    return type(value).__module__ in ("numpy", "ml_dtypes") and getattr(value, "ndim", 1) == 0


def describe(value: object) -> str:
    if isinstance(value, Value):
        return str(value.type)
    if hasattr(value, "misuse_as_value"):
        return "a buffer"
    return "None" if value is None else f"a Python {type(value).__name__}"


def operand(value: Any) -> Operand:
    """An expression, or a Python number that has no type yet."""
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, bool):
        return value
    if _is_array_scalar(value):
        return operand(value.item())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "misuse_as_value"):
        raise value.misuse_as_value()
    hint = "a function that gives a value needs a `return`" if value is None else ""
    raise error(f"expected a number, found {describe(value)}", hint)


def _fits(number: int, dtype: DType) -> bool:
    return dtype.lowest <= number <= dtype.highest


def _natural_type(value: Operand) -> DType:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, float):
        return FLOAT32
    if isinstance(value, int):
        for dtype in (INT32, INT64, UINT64):
            if _fits(value, dtype):
                return dtype
        raise error(f"{value} does not fit in 64 bits")
    if isinstance(value.type, Pointer):
        raise error(
            f"expected a number, found {value.type}",
            'take another address with buffer.ptr_to([i]), or use T.reinterpret("uint64", p)',
        )
    return value.type


def _to(value: Operand, dtype: DType) -> Expr:
    if isinstance(value, int | float):
        return build.cast(build.const(value, dtype.element), dtype)
    if _natural_type(value).lanes not in (1, dtype.lanes):
        raise error(f"expected {dtype}, found {value.type}", "the numbers of lanes must agree")
    return build.cast(value, dtype)


def as_expr(value: object) -> Expr:
    """The expression of a value; a literal is an int32, an int64, a float32 or a bool."""
    found = operand(value)
    return _to(found, _natural_type(found)) if isinstance(found, int | float) else found


def as_integer(value: object, what: str) -> Expr:
    expr = as_expr(value)
    if not isinstance(expr.type, DType) or expr.type.is_float or expr.type.lanes > 1:
        raise error(f"{what} must be an integer, but this is {expr.type}", "convert with T.int32()")
    return build.cast(expr, INT32) if expr.type.is_bool else expr


def as_constant(value: object, what: str) -> int:
    known = current().constant(as_integer(value, what))
    if known is None:
        raise error(
            f"{what} must be a constant, but this value is only known at run time",
            "use a Python number, or a T.constexpr parameter of a @T.jit function",
        )
    return int(known.value)


def as_pointer(value: object, what: str) -> Expr:
    if isinstance(value, Value) and isinstance(value.type, Pointer):
        return value.expr
    raise error(f"{what} must be a pointer, but this is {describe(value)}", "use B.ptr_to([i])")


def as_condition(value: object) -> Expr:
    """Whether a value counts as true, by Python's rules."""
    if not isinstance(value, Value):
        return Const(bool(value), BOOL)
    if _natural_type(value.expr).lanes > 1:
        raise error(f"a condition cannot be {value.type}", "T.Select chooses lane by lane")
    return build.cast(value.expr, BOOL)


def convert(value: object, dtype: DType) -> Expr:
    """The implicit conversion of a store, which refuses a literal that does not fit."""
    found = operand(value)
    if isinstance(found, int) and dtype.is_integer and not _fits(found, dtype):
        raise error(f"{found} does not fit in {dtype}", f"T.{dtype}({found}) wraps it around")
    return _to(found, dtype)


def cast(value: Any, dtype: str) -> Any:
    """Convert to another type. Floats round to nearest, and truncate on becoming integers."""
    target, found = as_dtype(dtype), operand(value)
    if target.lanes == 1 and not isinstance(found, int | float):
        target = target.with_lanes(_natural_type(found).lanes)
    converted = _to(found, target)
    return computed(converted) if active.get() else Value(converted)


def store(place: Place, value: object) -> None:
    builder = current()
    if isinstance(place.type, Pointer):
        raise error("a pointer cannot change", "give the new pointer another name")
    if isinstance(place, Var):
        _check_nothing_is_lost(place, place.type, operand(value))
    builder.emit(Assign(place, convert(value, place.type), builder.span))


def _check_nothing_is_lost(var: Var, held: DType, value: Operand) -> None:
    arriving = _natural_type(value)
    wider = arriving.bits > held.bits and arriving.is_float == held.is_float
    if (
        (arriving.is_float and not held.is_float)
        or (held.is_bool and not arriving.is_bool and value not in (0, 1))
        or (wider and var in current().from_literal)
    ):
        raise error(
            f"`{var.name}` began as {held}, so it cannot hold this {arriving}",
            f"start it as `{var.name} = T.{arriving}(...)`, or convert with T.{held}(...)",
        )


def common_type(operands: Sequence[Operand]) -> DType:
    """The type in which values meet. A literal adapts to the others."""
    types = [_natural_type(x) for x in operands if not isinstance(x, int | float)]
    lanes = max((dtype.lanes for dtype in types), default=1)
    common = reduce(promote, types, BOOL)
    for literal in operands:
        if isinstance(literal, float):
            common = promote(common, FLOAT32)
        elif type(literal) is int and not common.is_float:
            is_held = common.bits >= 32 and _fits(literal, common)
            common = common if is_held else promote(common, _natural_type(literal))
    return common.with_lanes(lanes)


def _comparison_type(operands: Sequence[Operand]) -> DType:
    """A type that holds both sides exactly, where there is one."""
    types = {_natural_type(x).element for x in operands if not isinstance(x, int | float)}
    common = common_type(operands)
    if len(types) == 1 and (only := min(types, key=str)).is_float:
        literals = (abs(x) for x in operands if isinstance(x, int | float))
        common = common if max(literals, default=0) > only.largest_finite else only
        if common.is_narrow_float and any(type(x) is int for x in operands):
            common = FLOAT32
    elif common.is_float and types != {common.element}:
        is_wide = any(t.is_integer and t.bits > 16 for t in types)
        common = FLOAT64 if is_wide else promote(common, FLOAT32)
    elif common.kind == "uint" and any(map(_may_be_negative, operands)):
        common = integer_type(min(2 * common.bits, 64), signed=common.bits < 64)
    return common.with_lanes(common_type(operands).lanes)


def _may_be_negative(value: Operand) -> bool:
    if isinstance(value, Const):
        return value.value < 0
    return value < 0 if isinstance(value, int | float) else _natural_type(value).kind == "int"


_SYMBOLS = {ops.FLOORDIV: "//", ops.FLOORMOD: "%", ops.SHIFT_LEFT: "<<", ops.SHIFT_RIGHT: ">>"}
_HINTS = {
    ops.DIVIDE: "use // to divide integers, or convert one side with T.float32()",
    ops.FLOORDIV: "for floats, use T.floor(a / b)",
    ops.FLOORMOD: "for floats, use T.fmod(a, b)",
    ops.INVERT: "`not` negates a bool",
}


def _operand_type(op: Intrinsic, rule: Promoted, operands: Sequence[Operand]) -> DType:
    if rule is ops.COMPARABLE:
        return _comparison_type(operands)
    common = common_type(operands)
    if op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT) and common.is_integer:
        # The type of the count never decides whether the sign is shifted in.
        left = operands[0]
        if not isinstance(left, int | float) and _natural_type(left).bits == common.bits:
            common = _natural_type(left).with_lanes(common.lanes)
    if common.kind == "uint" and op is not ops.BIT_AND:
        for literal in operands:
            if isinstance(literal, int) and literal < 0:
                raise error(f"{literal} is not a {common}", "convert the other side to int64")
    if common.kind in rule.kinds:
        return common
    if rule.otherwise is not None:
        return rule.otherwise.with_lanes(common.lanes)
    if common.is_bool and "int" in rule.kinds and op is not ops.INVERT:
        return INT32.with_lanes(common.lanes)
    symbol = _SYMBOLS.get(op) or (op.cpu.replace("$0", "").replace("$1", "").strip())
    name = symbol if op.precedence or op in _SYMBOLS else op.name
    wanted = "floats" if "float" in rule.kinds else "integers"
    raise error(f"`{name}` takes {wanted}, not {common}", _HINTS.get(op, "convert it first"))


def apply(op: Intrinsic, *values: object) -> Value:
    """Apply a pure operation by its type rule."""
    operands = [operand(value) for value in values]
    if isinstance(op.rule, Signature):
        assert op.rule.result is not None
        args = tuple(map(convert, values, op.rule.operands))
        return computed(build.call(op, args, op.rule.result))
    assert op.rule is not None
    common = _operand_type(op, op.rule, operands)
    args = tuple(_to(x, common) for x in operands)
    result = lanewise(op, args, (op.rule.result or common).with_lanes(common.lanes))
    if op.rule is ops.COMPARABLE and common.element == UINT64:
        # No type holds both an int64 and a uint64, so a negative side is decided apart.
        for side, signed in enumerate(operands):
            if _may_be_negative(signed):
                assert op.reference is not None
                verdict = op.reference(*((-1, 0), (0, -1))[side])
                is_negative = apply(ops.LESS, values[side], 0)
                return choose(is_negative, verdict, Value(result))
    return computed(result)


def lanewise(op: Intrinsic, args: tuple[Expr, ...], result: DType) -> Expr:
    """Apply an operation to whole vectors if it can take them, and else to each lane."""
    if result.lanes == 1 or op.vector is not None:
        return build.call(op, args, result)
    lanes = zip(*(lanes_of(arg) for arg in args), strict=True)
    return Call(ops.MAKE_VECTOR, tuple(build.call(op, x, result.element) for x in lanes), result)


def lanes_of(vector: Expr) -> list[Expr]:
    dtype = build.dtype_of(vector)
    if isinstance(vector, Call) and vector.op is ops.BROADCAST:
        return [current().share(vector.args[0])] * dtype.lanes
    if not isinstance(vector, Var) and getattr(vector, "op", None) is not ops.MAKE_VECTOR:
        vector = current().share(vector)
    indices = map(build.integer, range(dtype.lanes))
    return [build.call(ops.LANE, (vector, index), dtype.element) for index in indices]


def unify(operands: Sequence[Operand]) -> list[Expr]:
    """Alternatives for one value, converted to one type."""
    exprs = [x for x in operands if not isinstance(x, int | float)]
    if any(isinstance(x.type, Pointer) for x in exprs):
        if len(exprs) != len(operands) or len({x.type for x in exprs}) > 1:
            raise error("pointers to choose from must have the same type and kind of memory")
        return exprs
    common = common_type(operands)
    if common.kind == "uint" and any(isinstance(x, int) and x < 0 for x in operands):
        raise error(f"one choice is {common} and another is negative", "convert both to one type")
    return [_to(x, common) for x in operands]


def choose(condition: object, if_true: object, if_false: object) -> Value:
    """One of two values; lane by lane when the condition is a vector."""
    first, second = unify([operand(if_true), operand(if_false)])
    lanes = _natural_type(operand(condition)).lanes
    if lanes == 1:
        return computed(
            build.call(ops.SELECT, (as_condition(condition), first, second), first.type)
        )
    result = _natural_type(first).with_lanes(lanes)
    args = (convert(condition, BOOL.with_lanes(lanes)), _to(first, result), _to(second, result))
    return computed(lanewise(ops.SELECT, args, result))
