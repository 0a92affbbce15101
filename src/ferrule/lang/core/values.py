"""Run-time values as Python sees them while a kernel is parsed."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from ferrule.errors import did_you_mean
from ferrule.ir import build, visit
from ferrule.ir.intrinsic import Intrinsic, Signature, op_of
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import math
from ferrule.ir.nodes import Assign, Const, Expr, Let, Place, Var
from ferrule.ir.types import (
    BOOL,
    ELEMENTS,
    INT32,
    UINT64,
    DType,
    Number,
    Pointer,
    parse_dtype,
)
from ferrule.lang.core.authorship import acts_for_user
from ferrule.lang.core.context import Frame, active, current, error
from ferrule.lang.core.extensions import Aggregate, over_aggregates
from ferrule.lang.core.literals import Literal, is_untyped
from ferrule.lang.core.promotion import (
    Operand,
    fits,
    lanewise,
    may_be_negative,
    natural_type,
    operand_type,
    to_type,
    unify,
)

_LARGEST_EXPRESSION = 96

Index: TypeAlias = "Value | int"
Numeric: TypeAlias = "Value | float"
# A name such as "int32", or `T.int32`, which type checkers take for the class Value.
TypeLike: TypeAlias = "str | type[Value]"


def _operator(op: Intrinsic, *, reflected: bool = False) -> Callable[[Value, Numeric], Value]:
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

    if TYPE_CHECKING:  # The second form is a conversion such as `T.int32(x)`.

        @overload
        def __init__(self, expr: Expr, place: Place | None = None) -> None: ...
        @overload
        def __init__(self, value: Numeric | str | None = None, /) -> None: ...

    def __init__(self, expr: Expr, place: Place | None = None) -> None:  # type: ignore[misc]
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
            builder.inserted_values[saved] = self._expr
            builder.inherit_untyped(saved, self._expr)
            self._expr = saved
        return self._expr

    @property
    def type(self) -> DType | Pointer:
        return self._expr.type

    @property
    def is_reference(self) -> bool:
        return self._made_at is None

    @property
    def dtype(self) -> TypeName:
        """The name of the value's type, which can be called to convert to it."""
        return TypeName(self.type) if isinstance(self.type, DType) else "handle"  # type: ignore[return-value]

    @property
    def ty(self) -> Value:
        """TIRx spells the type `value.ty.dtype`."""
        return self

    def astype(self, dtype: TypeLike) -> Value:
        """The value converted to another type."""
        return cast(self, dtype)

    def as_reference(self) -> Value:
        return Value(self.place or self._expr, self.place)

    def read(self) -> Value:
        """What a reference holds at this point of the program."""
        return computed(self._expr, self.place) if self.is_reference else self

    def known(self, use: str, hint: str = "") -> Number:
        expr = self.expr
        known = expr if isinstance(expr, Const) else current().needed_constant(expr)
        if known is None:
            raise error(f"{use} needs a constant, but this value is only known at run time", hint)
        return known.exact if isinstance(known, Literal) else known.value

    def __bool__(self) -> bool:
        hint = "decorate the function with @T.inline, or use T.if_then_else(condition, a, b)"
        return bool(self.known("a condition in plain Python", hint))

    def __index__(self) -> int:
        hint = "loop with T.unroll, or keep the data in a buffer from T.alloc_local"
        known = self.known("Python's own index or range", hint)
        if isinstance(known, float):
            raise error(f"expected an integer, found {self.type}")
        return int(known)

    def __int__(self) -> int:
        return int(self.known("this Python function", "convert with T.int32"))

    def __float__(self) -> float:
        return float(
            self.known("this Python function", "use the functions of T, such as T.exp or T.float32")
        )

    def __format__(self, spec: str) -> str:
        return format(self.known("a string", "print run-time values with T.cuda.printf"), spec)

    def __repr__(self) -> str:
        if isinstance(self._expr, Const):
            return str(self._expr.value)
        builder = active.get()
        if builder and acts_for_user(sys._getframe(1), builder.span.file):
            return str(self.known("a string", 'the kernel can show it with print(f"{value}")'))
        return f"<{self.type}>"

    def __getitem__(self, lane: Index) -> Value:
        vector = self.expr
        if not isinstance(vector.type, DType) or vector.type.lanes == 1:
            raise error(
                f"only buffers and vectors can be indexed, but this is {vector.type}",
                "T.decl_buffer(shape, dtype, data=pointer) makes a buffer from a pointer",
            )
        index = lane_index(lane, vector.type)
        return computed(build.call(ops.LANE, (vector, index), vector.type.element))

    def __iter__(self) -> Iterator[Value]:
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

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return apply(ops.EQUAL, self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return apply(ops.NOT_EQUAL, self, other) if is_numeric(other) else NotImplemented

    def __hash__(self) -> int:
        hint = "loop with T.unroll, or keep the data in a buffer from T.alloc_local"
        return hash(self.known("a key", hint))

    def __neg__(self) -> Value:
        return apply(ops.NEGATE, self)

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        return apply(ops.INVERT, self)

    def __abs__(self) -> Value:
        return apply(ops.ABSOLUTE, self)

    def __divmod__(self, other: Numeric) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Numeric) -> tuple[Value, Value]:
        return other // self, other % self

    def __pow__(self, exponent: Numeric) -> Value:
        if isinstance(exponent, Value) and build.known_int(exponent.expr) is not None:
            exponent = operator.index(exponent)
        if isinstance(exponent, int) and exponent == 0:
            return cast(1, self.dtype)
        if isinstance(exponent, int) and 1 <= exponent <= (2 if _is_float(self) else 64):
            base = Value(current().share(self.expr))
            return reduce(lambda a, b: a * b, [base] * exponent)
        return _power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        if isinstance(base, int) and (known := build.known_int(self.expr)) is not None:
            return base**known
        return _power(base, self)


def lane_index(lane: object, vector: DType) -> Expr:
    """As in Python, a negative index counts from the end."""
    index = as_integer(lane, "a lane")
    if not isinstance(index, Const):
        return build.cast(index, INT32)
    if not -vector.lanes <= index.value < vector.lanes:
        raise error(f"{vector} has no lane {index.value}")
    return build.integer(int(index.value) % vector.lanes)


def _is_float(value: object) -> bool:
    return natural_type(operand(value)).is_float


def _power(base: object, exponent: object) -> Value:
    if not _is_float(base) and not _is_float(exponent):
        raise error(
            "an integer can only be raised to a constant power from 0 to 64",
            "write 1 << n for a power of two, or convert the base to a float",
        )
    return apply(op_of(math.pow), base, exponent)


def computed(expr: Expr, place: Place | None = None) -> Value:
    """The value that an expression has at this point of the program."""
    value = Value(expr, place)
    if builder := active.get():  # Outside a kernel there are only constants.
        value._made_at = (builder.frame, len(builder.frame.statements))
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

    def __call__(self, value: Any = None) -> Value:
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
    hint = did_you_mean(str(name), ELEMENTS) or 'write a name such as "float32" or "int8x4"'
    raise error(f"{name!r} is not a type", hint)


def storable(dtype: DType) -> DType:
    """The type of some memory or of a parameter."""
    if not dtype.is_storable:
        raise error(
            f"{dtype} is a type of values, not of memory or parameters",
            f'keep the bits in integers, and use T.reinterpret("{dtype}", bits)',
        )
    return dtype


def is_numeric(value: object) -> bool:
    return isinstance(value, Value | numbers.Real) or _is_array_scalar(value)


def _is_array_scalar(value: object) -> bool:
    return type(value).__module__ in ("numpy", "ml_dtypes") and getattr(value, "ndim", 1) == 0


def describe(value: object) -> str:
    if isinstance(value, Value):
        return str(value.type)
    if hasattr(value, "misuse_as_value"):
        return "a buffer"
    if isinstance(value, Aggregate):
        return repr(value)
    return "None" if value is None else f"a Python {type(value).__name__}"


def operand(value: Any) -> Operand:
    """An expression, or a Python number that has no type yet."""
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, bool) or type(value) is int:
        return value
    if _is_array_scalar(value):
        return operand(value.item())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "misuse_as_value"):
        raise value.misuse_as_value()
    hint = "a function that gives a value needs a `return`" if value is None else ""
    hint = value._is_no_number if isinstance(value, Aggregate) else hint
    raise error(f"expected a number, found {describe(value)}", hint)


def as_expr(value: object) -> Expr:
    """The expression of a value; a literal is an int32, an int64, a float32 or a bool."""
    found = operand(value)
    return to_type(found, natural_type(found)) if isinstance(found, int | float) else found


def as_integer(value: object, what: str) -> Expr:
    expr = as_expr(value)
    if not isinstance(expr.type, DType) or expr.type.is_float or expr.type.lanes > 1:
        raise error(f"{what} must be an integer, but this is {expr.type}", "convert with T.int32()")
    return build.cast(expr, INT32) if expr.type.is_bool else expr


def as_constant(value: object, what: str) -> int:
    known = current().needed_constant(as_integer(value, what))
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
    if natural_type(value.expr).lanes > 1:
        raise error(f"a condition cannot be {value.type}", "T.Select chooses lane by lane")
    return build.cast(value.expr, BOOL)


def convert(value: object, dtype: DType) -> Expr:
    """The implicit conversion of a store, which refuses a literal that does not fit."""
    found = operand(value)
    if isinstance(found, int) and dtype.is_integer and not fits(found, dtype):
        raise error(f"{found} does not fit in {dtype}", f"T.{dtype}({found}) wraps it around")
    return to_type(found, dtype)


@over_aggregates
def cast(value: Any, dtype: TypeLike) -> Value:
    """Convert to another type. Floats round to nearest, and truncate on becoming integers."""
    target, found = as_dtype(dtype), operand(value)
    if target.lanes == 1 and not isinstance(found, int | float):
        target = target.with_lanes(natural_type(found).lanes)
    return computed(typed(to_type(found, target)))


def typed(expr: Expr) -> Expr:
    """A value whose type was asked for, so that a float32 stays rounded if it is widened."""
    if isinstance(expr, Literal):
        return Const(expr.value, expr.type)
    if (builder := active.get()) and is_untyped(expr, builder.untyped):
        builder.untyped.remove(expr := builder.let("rounded", expr))
    return expr


def store(place: Place, value: object) -> None:
    builder = current()
    if isinstance(place.type, Pointer):
        raise error("a pointer cannot change", "give the new pointer another name")
    if isinstance(place, Var):
        _check_nothing_is_lost(place, place.type, operand(value))
    builder.emit(Assign(place, convert(value, place.type), builder.span))


def _check_nothing_is_lost(var: Var, held: DType, value: Operand) -> None:
    arriving = natural_type(value)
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


@over_aggregates
def apply(op: Intrinsic, *values: object) -> Value:
    """Apply a pure operation by its type rule."""
    operands = [operand(value) for value in values]
    if isinstance(op.rule, Signature):
        assert op.rule.result is not None
        args = tuple(map(convert, values, op.rule.operands))
        return computed(build.call(op, args, op.rule.result))
    assert op.rule is not None
    common = operand_type(op, op.rule, operands)
    args = tuple(to_type(x, common) for x in operands)
    result = lanewise(op, args, (op.rule.result or common).with_lanes(common.lanes))
    if op.rule is ops.COMPARABLE and common.element == UINT64:
        # No type holds both an int64 and a uint64, so a negative side is decided apart.
        for side, signed in enumerate(operands):
            if may_be_negative(signed):
                assert op.reference is not None
                verdict = op.reference(*((-1, 0), (0, -1))[side])
                is_negative = apply(ops.LESS, values[side], 0)
                return choose(is_negative, verdict, Value(result))
    return _bounded(result)


def _bounded(expr: Expr) -> Value:
    """A loop in plain Python can build an expression too deep for any later stage."""
    is_large = len(visit.subexpressions(expr)) > _LARGEST_EXPRESSION
    return computed(current().share(expr) if is_large else expr)


@over_aggregates
def choose(condition: object, if_true: object, if_false: object) -> Value:
    """One of two values; lane by lane when the condition is a vector."""
    first, second = unify([operand(if_true), operand(if_false)])
    lanes = natural_type(operand(condition)).lanes
    if lanes == 1:
        return _bounded(
            build.call(ops.SELECT, (as_condition(condition), first, second), first.type)
        )
    result = natural_type(first).with_lanes(lanes)
    args = (
        convert(condition, BOOL.with_lanes(lanes)),
        to_type(first, result),
        to_type(second, result),
    )
    return computed(lanewise(ops.SELECT, args, result))
