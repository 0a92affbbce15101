"""The types of values: scalars, vectors and pointers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["bool", "int", "uint", "float"]
Scope: TypeAlias = Literal["global", "shared", "shared.dyn", "local"]
Number: TypeAlias = bool | int | float

LANE_COUNTS = (2, 4, 8, 16, 32, 64)
MAX_RANK = 8
# No tensor is larger, which lets most 64-bit index arithmetic be proved free of overflow.
MAX_ELEMENTS = 1 << 48


@dataclass(frozen=True, slots=True)
class DType:
    """A number, or a vector of `lanes` numbers."""

    element_name: str
    kind: Kind
    bits: int
    mantissa_bits: int = 0
    lanes: int = 1

    def __str__(self) -> str:
        return self.element_name if self.lanes == 1 else f"{self.element_name}x{self.lanes}"

    @property
    def element(self) -> DType:
        return SCALARS[self.element_name]

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def is_bool(self) -> bool:
        return self.kind == "bool"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_narrow_float(self) -> bool:
        """Whether arithmetic is done in float32 and rounded back."""
        return self.is_float and self.bits < 32

    @property
    def lowest(self) -> int:
        """The smallest value of an integer or bool type."""
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> int:
        """The largest value of an integer or bool type."""
        return 1 if self.is_bool else (1 << self.bits - (self.kind == "int")) - 1

    @property
    def largest_finite(self) -> float:
        """The largest finite value of a float type."""
        if self.element_name == "float8_e4m3fn":
            return 448.0  # It has no infinity, and spends the top exponent on numbers.
        return math.ldexp(2 - 2.0**-self.mantissa_bits, self._exponent_bias)

    @property
    def _exponent_bias(self) -> int:
        return (1 << self.bits - self.mantissa_bits - 2) - 1

    def with_lanes(self, lanes: int) -> DType:
        return self if lanes == self.lanes else replace(self, lanes=lanes)

    def convert(self, value: Number) -> Number:
        """What a cast of `value` to this type gives at run time."""
        if self.is_bool:
            return bool(value)
        if self.is_float:
            return self._round(value)
        if isinstance(value, float):
            return 0 if math.isnan(value) else int(max(self.lowest, min(self.highest, value)))
        return (value - self.lowest) % (1 << self.bits) + self.lowest

    def _round(self, value: Number) -> float:
        if isinstance(value, int):
            # Rounded as an integer, since passing through float64 could round twice.
            step = 1 << max(abs(value).bit_length() - self.mantissa_bits - 1, 0)
            quotient, rest = divmod(value, step)
            value = float((quotient + (2 * rest + quotient % 2 > step)) * step)
        if math.isfinite(value) and self.bits < 64:
            exponent = max(math.frexp(value)[1] - 1, 1 - self._exponent_bias) - self.mantissa_bits
            rounded = round(math.ldexp(value, -exponent)) * 2.0**exponent
            value = math.copysign(rounded, value)
        if abs(value) > self.largest_finite:
            # The 8-bit floats saturate, as the hardware's conversion does.
            return math.copysign(self.largest_finite if self.bits == 8 else math.inf, value)
        return value


@dataclass(frozen=True, slots=True)
class Pointer:
    """The address of a `pointee` in one kind of memory."""

    pointee: DType
    scope: Scope

    def __str__(self) -> str:
        return f"a pointer to {self.pointee}"


@dataclass(frozen=True, slots=True)
class TensorMapType(Pointer):
    """A tensor map, which to every analysis is a pointer to its tensor."""


Type: TypeAlias = DType | Pointer

BOOL = DType("bool", "bool", 8)
INT8, INT16, INT32, INT64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
FLOAT8_E4M3 = DType("float8_e4m3fn", "float", 8, 3)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 8, 2)
FLOAT16 = DType("float16", "float", 16, 10)
BFLOAT16 = DType("bfloat16", "float", 16, 7)
FLOAT32 = DType("float32", "float", 32, 23)
FLOAT64 = DType("float64", "float", 64, 52)

# A type's position here, counted from 1, is its FerruleType in the C ABI: only ever append.
SCALARS = {
    str(dtype): dtype
    for dtype in (
        *(BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64),
        *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64, FLOAT8_E4M3, FLOAT8_E5M2),
    )
}
TYPE_CODES = {name: code for code, name in enumerate(SCALARS, start=1)}
TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}


@cache
def parse_dtype(name: str) -> DType | None:
    """The type spelled like `float32` or `float32x4`, if there is one."""
    element, _, lanes = name.partition("x")
    if element not in SCALARS:
        return None
    if name == element:
        return SCALARS[name]
    return SCALARS[element].with_lanes(int(lanes)) if lanes in map(str, LANE_COUNTS) else None


def integer_type(bits: int, *, signed: bool) -> DType:
    return SCALARS[f"{'int' if signed else 'uint'}{bits}"]


def promote(left: DType, right: DType) -> DType:
    """The element type in which arithmetic on two values is done."""
    left, right = left.element, right.element
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if left.is_bool or right.is_bool:
        return right if left.is_bool else left
    return max(left, right, key=lambda t: (t.bits, t.kind == "uint", t.mantissa_bits))
