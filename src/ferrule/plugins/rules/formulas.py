"""Integer formulas over shapes and fields, which the native library evaluates."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from ferrule.runtime.abi import Operation


class Op(IntEnum):
    """`FerruleOperation`, continued as in `native/definition.h`, which explains each."""

    SUM = Operation.SUM
    PRODUCT = Operation.PRODUCT
    MAX = Operation.MAX
    MIN = Operation.MIN
    SUBTRACT = Operation.SUBTRACT
    EQUAL = Operation.EQUAL
    LESS = Operation.LESS
    FLOOR_DIVIDE = Operation.FLOOR_DIVIDE
    CEIL_DIVIDE = Operation.CEIL_DIVIDE
    CONSTANT = Operation.CONSTANT
    INPUT_VALUE = Operation.INPUT_VALUE
    SIZE = Operation.SIZE
    SELECT = 13
    UNKNOWN = 14
    BOUND = 15
    EXTENT = 16
    EXTENT_PRODUCT = 17
    RANK = 18
    TYPE = 19
    FIELD = 20
    CHOICE = 21
    COMPARE_FLOAT = 22
    EQUALS_TEXT = 23
    MULTIPROCESSORS = 24
    REQUIRE = 25
    PART_COUNT = 26
    LIKE_FIRST_PART = 27


class Slot(NamedTuple):
    """In a message, the shape of an input or the value of a field."""

    number: int


Message: TypeAlias = tuple["str | Term | Slot", ...]
Operand: TypeAlias = "Term | int | Message"


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """Made only by `term`, so that equal terms are one object."""

    op: Op
    operands: tuple[Operand, ...]
    # The latest thing that its value depends on. `fields` includes the inputs' types and ranks.
    known_from: Literal["fields", "shapes", "data"]

    @property
    def value(self) -> int | None:
        first = self.operands[0] if self.op is Op.CONSTANT else None
        return first if isinstance(first, int) else None


_FOLD: dict[Op, Callable[[int, int], int]] = {
    Op.SUM: operator.add,
    Op.PRODUCT: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
    Op.SUBTRACT: operator.sub,
    Op.EQUAL: operator.eq,
    Op.LESS: operator.lt,
    Op.FLOOR_DIVIDE: lambda a, b: a // b if b else 0,
    Op.CEIL_DIVIDE: lambda a, b: -(-a // b) if b else 0,
}
_SHAPE_OPS = (Op.EXTENT, Op.EXTENT_PRODUCT, Op.INPUT_VALUE, Op.LIKE_FIRST_PART)
_LARGEST = (1 << 63) - 1


@cache
def term(op: Op, *operands: Operand) -> Term:
    terms = [operand for operand in operands if isinstance(operand, Term)]
    if op in _FOLD:
        a, b = terms[0].value, terms[1].value
        if a is not None and b is not None:
            return constant(_FOLD[op](a, b))
        if op in (Op.SUM, Op.PRODUCT) and int(op is Op.PRODUCT) in (a, b):
            return terms[b is None]
    if op is Op.SELECT and (terms[0].value is not None or terms[1] is terms[2]):
        return terms[1] if terms[0].value else terms[2]
    sources = {part.known_from for part in terms}
    if op is Op.SIZE or "data" in sources:
        return Term(op, operands, "data")
    return Term(op, operands, "shapes" if op in _SHAPE_OPS or "shapes" in sources else "fields")


def constant(value: int) -> Term:
    return term(Op.CONSTANT, max(-_LARGEST, min(int(value), _LARGEST)))


def unknown(low: int, high: int) -> Term:
    """A value of which only the range is known. Each is distinct from every other."""
    return Term(Op.UNKNOWN, (max(low, -_LARGEST), min(high, _LARGEST)), "shapes")


def negated(condition: Term) -> Term:
    return term(Op.EQUAL, condition, constant(0))


def remainder(a: Term, b: Term) -> Term:
    return term(Op.SUBTRACT, a, term(Op.PRODUCT, term(Op.FLOOR_DIVIDE, a, b), b))


class ShapeSlice(NamedTuple):
    slot: int
    start: Term
    stop: Term


@dataclass(frozen=True, slots=True)
class Output:
    dtype: str
    shape: tuple[Term | ShapeSlice, ...]
    upper: Term | None = None  # These two are set for a size tensor.
    optimum: Term | None = None
    same_as: int | None = None  # The in-place input that it is.


@dataclass(frozen=True, slots=True)
class Decision:
    """After its requirements, a choice of branch by the value of `subject`, or else the outputs."""

    requirements: tuple[Term, ...]
    subject: Term | None = None
    cases: tuple[int, ...] = ()
    branches: tuple[Decision, ...] = ()  # One for each case, and then one for all other values.
    outputs: tuple[Output, ...] | None = None  # None where a requirement always fails.
    # The position among the outputs of each size tensor, in the order in which they were made.
    size_outputs: tuple[int, ...] = ()

    def results(self, known: dict[Term, int] | None = None) -> Iterator[tuple[Output, ...]]:
        """The outputs of every path that agrees with the `known` values."""
        if self.outputs is not None:
            yield self.outputs
        elif known and self.subject in known:
            value = known[self.subject]
            position = self.cases.index(value) if value in self.cases else -1
            yield from self.branches[position].results(known)
        else:
            for branch in self.branches:
                yield from branch.results(known)
