"""The symbolic values that a plugin's `outputs` method computes with."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NoReturn

from ferrule.errors import FerruleError
from ferrule.ir.types import MAX_RANK
from ferrule.plugins.rules import formulas
from ferrule.plugins.rules.formulas import (
    Message,
    Op,
    ShapeSlice,
    Slot,
    Term,
    constant,
    negated,
    term,
)
from ferrule.runtime.tensor import dtype_name

_COMPARISONS = (Op.EQUAL, Op.LESS, Op.EQUALS_TEXT, Op.LIKE_FIRST_PART)
_NINE = "a shape rule can use + - * // %, comparisons, min, max and T.ceildiv, on integers"


class Misuse(FerruleError):
    """Something that no shape rule can do, and a hint. The tracer adds the user's line."""

    def __str__(self) -> str:
        return "; ".join(self.args)


class Fork(BaseException):
    """The code has asked for a value that this path has not fixed yet."""

    def __init__(self, subject: Term, cases: tuple[int, ...], otherwise: Message | None) -> None:
        self.subject = subject
        self.cases = cases
        self.otherwise = otherwise  # Why other values are refused, or None to run on with them.


class Refusal(BaseException):
    """A requirement fails on the whole of this path."""


@dataclass
class Path:
    """One run of a traced method, with some answers fixed."""

    answers: dict[Term, int | None]
    field_names: dict[int, str]  # By slot.
    last_input: int  # Any later slot of an input is a part of that one, and has its rank.
    is_variadic: bool
    requirements: list[Term] = field(default_factory=list)
    size_count: int = 0
    shown: list[Term | Slot] = field(default_factory=list)

    def choose(self, subject: Term, cases: Iterable[int], otherwise: Message | None) -> int | None:
        if subject.value is not None:
            return subject.value
        if subject not in self.answers:
            raise Fork(subject, tuple(cases), otherwise)
        return self.answers[subject]

    def choose_among(self, subject: Term, cases: Iterable[int], otherwise: Message = ()) -> int:
        value = self.choose(subject, cases, otherwise or ("unexpected value ", subject))
        assert value is not None
        return value

    def placeholder(self, item: Term | Slot) -> str:
        """Stands in a formatted string for a value that is filled in when the message is shown."""
        self.shown.append(item)
        return f"\0{len(self.shown) - 1}\0"

    def message(self, text: str) -> Message:
        parts = re.split(r"\0(\d+)\0", text)
        return tuple(
            self.shown[int(part)] if i % 2 else part for i, part in enumerate(parts) if part
        )


active_path: ContextVar[Path] = ContextVar("active_path")


def path() -> Path:
    if (found := active_path.get(None)) is None:
        raise FerruleError("this can only be used in a plugin's `outputs` or `validate` method")
    return found


def as_term(value: object) -> Term:
    if isinstance(value, Dim):
        return value.term
    try:
        return constant(operator.index(value))  # type: ignore[arg-type]
    except TypeError:
        raise Misuse(f"expected an integer, found a {type(value).__name__}", _NINE) from None


def _truth(value: object) -> Term:
    return negated(negated(as_term(value)))


def _operator(build: Callable[[Term, Term], Term]) -> Callable[[Any, Any], Any]:
    return lambda a, b: Dim(build(as_term(a), as_term(b)))


def _both_ways(build: Callable[[Term, Term], Term]) -> tuple[Callable[[Any, Any], Any], ...]:
    return _operator(build), _operator(lambda a, b: build(b, a))


def _of(op: Op) -> Callable[[Term, Term], Term]:
    return lambda a, b: term(op, a, b)


def _dividing(build: Callable[[Term, Term], Term]) -> Callable[[Term, Term], Term]:
    def divide(a: Term, b: Term) -> Term:
        _refuse_zero_fields(b)
        return build(a, b)

    return divide


def _refuse_zero_fields(divisor: Term) -> None:
    """An extent of 0 gives a quotient of 0, which suits empty inputs. A field of 0 is a mistake."""
    if divisor.known_from == "fields" and (names := ", ".join(sorted(_fields_in(divisor)))):
        require(Dim(divisor) != 0, f"a shape rule divides by 0. Give {names} another value")
    elif divisor.value == 0:
        require(False, "a shape rule divides by 0")
    elif divisor.op is Op.PRODUCT:
        for factor in divisor.operands:
            assert isinstance(factor, Term)
            _refuse_zero_fields(factor)


def _fields_in(value: Term) -> set[str]:
    if value.op is Op.FIELD:
        return {
            f"`{name}`" for slot, name in path().field_names.items() if slot == value.operands[0]
        }
    return {name for part in value.operands if isinstance(part, Term) for name in _fields_in(part)}


_NAMED = {
    "min": _of(Op.MIN),
    "max": _of(Op.MAX),
    "floordiv": _dividing(_of(Op.FLOOR_DIVIDE)),
    "ceildiv": _dividing(_of(Op.CEIL_DIVIDE)),
    "floormod": _dividing(formulas.remainder),
}


class Dim:
    """An integer that follows from shapes and fields. A comparison gives 0 or 1."""

    def __init__(self, value: Term) -> None:
        self.term = value

    __add__, __radd__ = _both_ways(_of(Op.SUM))
    __sub__, __rsub__ = _both_ways(_of(Op.SUBTRACT))
    __mul__, __rmul__ = _both_ways(_of(Op.PRODUCT))
    __floordiv__, __rfloordiv__ = _both_ways(_NAMED["floordiv"])
    __mod__, __rmod__ = _both_ways(_NAMED["floormod"])
    __lt__, __gt__ = _both_ways(_of(Op.LESS))
    __ge__, __le__ = _both_ways(lambda a, b: negated(term(Op.LESS, a, b)))
    __eq__ = _operator(_of(Op.EQUAL))
    __ne__ = _operator(lambda a, b: negated(term(Op.EQUAL, a, b)))
    __hash__ = object.__hash__

    def __and__(self, other: object) -> Dim:
        return Dim(term(Op.MIN, *self._conditions(other)))

    def __or__(self, other: object) -> Dim:
        return Dim(term(Op.MAX, *self._conditions(other)))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Dim:
        return Dim(negated(self._conditions(True)[0]))

    def _conditions(self, other: object) -> tuple[Term, Term]:
        terms = self.term, as_term(other)
        if not all(map(_is_condition, terms)):
            raise Misuse("in a shape rule, & | and ~ combine comparisons only", _NINE)
        return terms

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Dim:
        return self.shape_operation("max", self, -self)

    def _unsupported(self, *_: object) -> NoReturn:
        raise Misuse("hosts cannot do this operation on an extent", _NINE)

    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __float__ = __xor__ = _unsupported
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _unsupported

    @staticmethod
    def shape_operation(name: str, a: object, b: object) -> Dim:
        """How `T.min` and its kin reach a shape rule."""
        if name not in _NAMED:
            raise Misuse(f"hosts cannot compute T.{name} of an extent", _NINE)
        return Dim(_NAMED[name](as_term(a), as_term(b)))

    def _settled(self) -> Term:
        """The term, with the ranks in it fixed. Only then can Python branch on it."""
        if self.term.known_from != "fields":
            raise Misuse(
                "Python cannot branch on an extent or count up to it, because hosts know it only "
                "symbolically",
                "use min and max, or state a condition with ferrule.require, joining its parts "
                "with & and |, or with all and any",
            )
        return _with_ranks_fixed(self.term)

    def __bool__(self) -> bool:
        return path().choose(_truth(Dim(self._settled())), (0,), None) != 0

    def __index__(self) -> int:
        subject = self._settled()
        refusal = (
            f"a field that picks an axis must be from -{MAX_RANK} to {MAX_RANK}, not ",
            subject,
        )
        return path().choose_among(subject, range(-MAX_RANK, MAX_RANK + 1), refusal)

    def __repr__(self) -> str:
        return path().placeholder(self.term)

    def __format__(self, _: str) -> str:
        return repr(self)


def _is_condition(value: Term) -> bool:
    if value.op in (Op.MIN, Op.MAX):
        return all(isinstance(part, Term) and _is_condition(part) for part in value.operands)
    return value.op in _COMPARISONS or value.value in (0, 1)


def _with_ranks_fixed(value: Term) -> Term:
    if value.op is Op.RANK:
        return constant(path().choose_among(value, range(MAX_RANK + 1)))
    parts = (_with_ranks_fixed(part) if isinstance(part, Term) else part for part in value.operands)
    return term(value.op, *parts)


def rank_of(slot: int) -> Dim:
    return Dim(term(Op.RANK, min(slot, path().last_input)))


def _comparison_of_parts(a: Shape, b: object) -> Term | None:
    """For the same axes of the first part and a later one. It saves a path for each rank."""
    match (*a.parts, *b.parts) if isinstance(b, Shape) and len(a.parts) == 1 else ():
        case (ShapeSlice() as x, ShapeSlice() as y) if x[1:] == y[1:]:
            first, later = sorted((x.slot, y.slot))
            if first == path().last_input:
                return term(Op.LIKE_FIRST_PART, later, x.start, x.stop)
    return None


class Shape(Sequence[Any]):
    """Extents whose number may be unknown. Using that number traces the rule once for each rank."""

    def __init__(self, parts: Iterable[Term | ShapeSlice], slot: int | None = None) -> None:
        self.parts = tuple(parts)
        self._slot = slot  # Set when this is the whole shape of an input.

    @staticmethod
    def of_input(slot: int) -> Shape:
        return Shape([ShapeSlice(slot, constant(0), constant(MAX_RANK))], slot)

    @staticmethod
    def of(extents: Any) -> Shape:
        if isinstance(extents, Shape):
            return extents
        return Shape(map(as_term, extents if isinstance(extents, Iterable) else (extents,)))

    def __iter__(self) -> Iterator[Dim]:
        for part in self.parts:
            if isinstance(part, Term):
                yield Dim(part)
                continue
            axes = range(rank_of(part.slot))[Dim(part.start) : Dim(part.stop)]
            yield from (Dim(term(Op.EXTENT, part.slot, constant(axis), 0)) for axis in axes)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: Any) -> Any:
        if self._slot is None or (isinstance(key, slice) and key.step is not None):
            return tuple(iter(self))[key]
        if not isinstance(key, slice):
            return Dim(term(Op.EXTENT, self._slot, _axis(key), 0))
        start = _axis(0 if key.start is None else key.start)
        return Shape(
            [ShapeSlice(self._slot, start, _axis(MAX_RANK if key.stop is None else key.stop))]
        )

    def __add__(self, other: Any) -> Shape:
        return Shape(self.parts + Shape.of(other).parts)

    def __radd__(self, other: Any) -> Shape:
        return Shape.of(other) + self

    def __eq__(self, other: Any) -> Any:
        if path().is_variadic and (found := _comparison_of_parts(self, other)):
            return Dim(found)
        mine, theirs = list(iter(self)), list(iter(other))
        return len(mine) == len(theirs) and reduce(
            operator.and_, map(operator.eq, mine, theirs), True
        )

    def __ne__(self, other: Any) -> Any:
        return Dim(negated(as_term(self == other)))

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return (
            repr(tuple(iter(self))) if self._slot is None else path().placeholder(Slot(self._slot))
        )


def _axis(value: object) -> Term:
    axis = as_term(value)
    if axis.known_from != "fields":
        raise Misuse("an axis cannot depend on an extent", "pick it with a constant or a field")
    return axis


class TensorSpec:
    """The shape and type of an output."""

    def __init__(self, shape: Any, dtype: object = "float32") -> None:
        self.shape = Shape.of(shape)
        self.dtype = dtype_name(dtype)


class SizeTensor(Dim):
    def __init__(self, upper: Term, optimum: Term, dtype: str) -> None:
        self.ordinal = path().size_count
        path().size_count += 1
        super().__init__(term(Op.SIZE, self.ordinal, upper))
        self.output = formulas.Output(dtype, (), upper, optimum)


def size_tensor(*, upper: Any, opt: Any = None, dtype: object = "int32") -> Any:
    """A scalar output that a kernel writes, and that other outputs can use as an extent.

    It never exceeds `upper`. Builders tune for `opt`, which is half of that by default.
    """
    most = as_term(upper)
    typical = as_term(Dim(most) // 2 if opt is None else opt)
    if "data" in (most.known_from, typical.known_from):
        raise Misuse("a size tensor's bounds cannot depend on another", "use that one's own bound")
    if dtype_name(dtype) not in ("int32", "int64"):
        raise Misuse(f"a size tensor is int32 or int64, not {dtype}")
    return SizeTensor(most, typical, dtype_name(dtype))


def require(condition: Any, message: str) -> None:
    """Refuse the inputs or fields unless `condition` holds. `message` can be an f-string."""
    holds = condition.term if isinstance(condition, Dim) else constant(bool(condition))
    if holds.known_from == "data":
        raise Misuse("a requirement cannot depend on a size tensor", "use `assert` in a kernel")
    if holds.value is None or not holds.value:
        truth = holds if _is_condition(holds) else _truth(condition)
        path().requirements.append(term(Op.REQUIRE, truth, path().message(str(message))))
    if holds.value == 0:
        raise Refusal
