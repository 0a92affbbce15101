"""The types of values: scalars, vectors and pointers."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias, cast

Kind: TypeAlias = Literal["bool", "int", "uint", "float"]
Scope: TypeAlias = Literal["global", "shared", "shared.dyn", "local"]
Number: TypeAlias = bool | int | float

LANE_COUNTS = (2, 4, 8, 16, 32, 64)
MAX_RANK = 8
# No tensor is larger, which lets most 64-bit index arithmetic be proved free of overflow.
MAX_ELEMENTS = 1 << 48


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """A number, or a vector of `lanes` numbers. Each type is one object, so comparing is quick."""

    element_name: str
    kind: Kind
    bits: int
    mantissa_bits: int = 0
    lanes: int = 1
    largest_finite: float = field(default=0.0, repr=False)  # Of a float type.
    # The compiler asks for these all the time, so they are worked out once.
    is_bool: bool = field(init=False, repr=False)
    is_integer: bool = field(init=False, repr=False)
    is_float: bool = field(init=False, repr=False)
    is_narrow_float: bool = field(init=False, repr=False)  # Its arithmetic is done in float32.
    lowest: int = field(init=False, repr=False)  # Of an integer or bool type,
    highest: int = field(init=False, repr=False)  # as this is.

    def __post_init__(self) -> None:
        kind, bits = self.kind, self.bits
        for name, value in (
            ("is_bool", kind == "bool"),
            ("is_integer", kind in ("int", "uint")),
            ("is_float", kind == "float"),
            ("is_narrow_float", kind == "float" and bits < 32),
            ("lowest", -(1 << bits - 1) if kind == "int" else 0),
            ("highest", 1 if kind == "bool" else (1 << bits - (kind == "int")) - 1),
        ):
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return self.element_name if self.lanes == 1 else f"{self.element_name}x{self.lanes}"

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (self.element_name, self.lanes)

    @property
    def element(self) -> DType:
        return ELEMENTS[self.element_name]

    @property
    def is_storable(self) -> bool:
        """Whether tensors and buffers can have this type, which otherwise only values do."""
        return self.element_name in SCALARS

    @property
    def bytes(self) -> int:
        return self.bytes_for(1)

    def bytes_for(self, count: int) -> int:
        """The size of `count` values, which share bytes if they are narrower than one."""
        return (count * self.lanes * self.bits + 7) // 8

    @property
    def _exponent_bias(self) -> int:
        return (1 << self.bits - self.mantissa_bits - 2) - 1

    def with_lanes(self, lanes: int) -> DType:
        return self if lanes == self.lanes else _named(self.element_name, lanes)

    def convert(self, value: Number) -> Number:
        """What a cast of `value` to this type gives at run time."""
        if self.is_bool:
            return bool(value)
        if self.element == FLOAT8_E8M0:
            return _nearest_power_of_two(value)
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
        if math.isnan(value) and self.element == FLOAT4_E2M1:
            return self.largest_finite
        if abs(value) > self.largest_finite:
            # The floats of 8 and 4 bits saturate, as the hardware's conversion does.
            return math.copysign(self.largest_finite if self.bits <= 8 else math.inf, value)
        return value


def _nearest_power_of_two(value: Number) -> float:
    if not value >= 0:
        return math.nan
    value = min(max(value, 2.0**-127), 2.0**127)
    below = 2.0 ** (math.frexp(value)[1] - 1)
    return below * 2 if value >= below * 1.5 else below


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


@dataclass(frozen=True, slots=True)
class PartTableType(Pointer):
    """One fact of each part of a variadic input, which a kernel takes by value."""


Type: TypeAlias = DType | Pointer


def _read_table() -> dict[int, DType]:
    """The rows of `types.def`, by their codes in the C ABI."""
    table = Path(__file__).with_name("types.def").read_text(encoding="utf-8")
    rows = (row.replace(" ", "").split(",") for row in re.findall(r"(?m)^FR_TYPE\((.*)\)", table))
    return {
        int(code): DType(name, cast(Kind, kind), int(bits), int(mantissa), 1, float(largest))
        for code, name, _, kind, bits, mantissa, largest, *_ in rows
    }


_BY_CODE = _read_table()
SCALARS = {str(dtype): dtype for dtype in _BY_CODE.values()}
TYPE_NAMES = {code: str(dtype) for code, dtype in _BY_CODE.items()}
TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}

BOOL = SCALARS["bool"]
INT8, INT16, INT32, INT64 = (SCALARS[f"int{bits}"] for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (SCALARS[f"uint{bits}"] for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (SCALARS[f"float{bits}"] for bits in (16, 32, 64))
BFLOAT16 = SCALARS["bfloat16"]
FLOAT8_E4M3, FLOAT8_E5M2 = SCALARS["float8_e4m3fn"], SCALARS["float8_e5m2"]
# Libraries disagree on how a tensor holds these, so memory has their bits as integers.
FLOAT4_E2M1 = DType("float4_e2m1fn", "float", 4, 1, largest_finite=6.0)
FLOAT8_E8M0 = DType("float8_e8m0fnu", "float", 8, 0, largest_finite=2.0**127)
ELEMENTS = SCALARS | {str(dtype): dtype for dtype in (FLOAT4_E2M1, FLOAT8_E8M0)}
_WITH_LANES = {(name, 1): dtype for name, dtype in ELEMENTS.items()}


def _named(element: str, lanes: int) -> DType:
    key = element, lanes
    return _WITH_LANES.get(key) or _WITH_LANES.setdefault(
        key, replace(ELEMENTS[element], lanes=lanes)
    )


@cache
def parse_dtype(name: str) -> DType | None:
    """The type spelled like `float32` or `float32x4`, if there is one."""
    element, _, lanes = name.partition("x")
    if element not in ELEMENTS:
        return None
    if name == element:
        return ELEMENTS[name]
    return ELEMENTS[element].with_lanes(int(lanes)) if lanes in map(str, LANE_COUNTS) else None


def integer_type(bits: int, *, signed: bool) -> DType:
    return SCALARS[f"{'int' if signed else 'uint'}{bits}"]


@cache
def promote(left: DType, right: DType) -> DType:
    """The element type in which arithmetic on two values is done."""
    left, right = left.element, right.element
    if left != right and BOOL not in (left, right):
        # Neither of these could hold what it makes with another type.
        left, right = (FLOAT32 if x in (FLOAT4_E2M1, FLOAT8_E8M0) else x for x in (left, right))
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if left.is_bool or right.is_bool:
        return right if left.is_bool else left
    return max(left, right, key=lambda t: (t.bits, t.kind == "uint", t.mantissa_bits))
