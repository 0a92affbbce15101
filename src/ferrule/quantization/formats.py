"""The formats of weights, and which weights share a scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError

SMALLEST_GROUP = 16
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_FLOAT32 = np.dtype(np.float32)

Block: TypeAlias = tuple[int, int] | Literal["tensor"] | None


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    float_type: np.dtype[Any] | None = None  # Of a code, unless that is an integer.
    scale_type: np.dtype[Any] = _FLOAT32
    usual_block: Block = None
    span: int = 1  # What the plugin needs a group to be a multiple of.


FORMATS = {
    format.name: format
    for format in (
        Format("int8", 8),
        Format("int4", 4),
        Format("fp8", 8, E4M3, span=64),
        Format("fp4", 4, E2M1, span=16),
        Format("mxfp4", 4, E2M1, E8M0, (1, 32), span=16),
        Format("nvfp4", 4, E2M1, E4M3, (1, 16), span=16),
    )
}


@dataclass(frozen=True)
class Scheme:
    """A format, and how a matrix is divided among scales."""

    format: Format
    group_size: int | None = None  # How many weights along K share a scale; None for all.
    group_rows: int | None = 1  # The same along N.
    symmetric: bool = True

    @property
    def block(self) -> Block:
        if self.group_rows is None:
            return "tensor"
        return None if self.group_size is None else (self.group_rows, self.group_size)

    def blocks(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many scales a matrix has, down and across."""
        return (
            1 if self.group_rows is None else -(-shape[0] // self.group_rows),
            1 if self.group_size is None else -(-shape[1] // self.group_size),
        )

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.blocks(shape)[: (self.group_rows is not None) + (self.group_size is not None)]

    def spread(self, per_block: NDArray[Any], rows: range, columns: int) -> NDArray[Any]:
        """Values for each block, in a shape that broadcasts against those rows of weights."""
        if self.group_rows is None:
            return per_block.reshape(1, 1)
        per_row = per_block[np.arange(rows.start, rows.stop) // self.group_rows]
        if self.group_size is None:
            return per_row.reshape(-1, 1)
        return per_row[:, np.arange(columns) // self.group_size]


def check_format(bits: int, group_size: int | None) -> None:
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise ArgumentError(f"bits is 8 or 4, not {bits!r}")
    if group_size is not None and (
        not isinstance(group_size, int | np.integer) or not SMALLEST_GROUP <= group_size < 1 << 63
    ):
        raise ArgumentError(
            f"group_size is an integer from {SMALLEST_GROUP} up, or None for one scale per row; "
            f"not {group_size!r}"
        )


def scheme_of(
    bits: int = 8,
    group_size: int | None = None,
    symmetric: bool = True,
    format: str | None = None,
    block: Block = None,
) -> Scheme:
    """What the arguments of `ferrule.quantize` ask for."""
    check_format(bits, group_size)
    if not isinstance(symmetric, int | np.bool_) or symmetric not in (False, True):
        raise ArgumentError(f"symmetric is True or False, not {symmetric!r:.60}")
    if format is not None and not (isinstance(format, str) and format in FORMATS):
        raise ArgumentError(f"format is one of {', '.join(FORMATS)}; not {format!r:.60}")
    chosen = FORMATS[format or f"int{bits}"]
    if bits not in (8, chosen.bits):  # 8 is the default, and so says nothing.
        raise ArgumentError(f"{format} has {chosen.bits} bits, not {bits}")
    if chosen.float_type is None:
        if block is not None:
            raise ArgumentError(f"{chosen.name} takes a group_size, not a block")
        return Scheme(chosen, group_size and int(group_size), 1, bool(symmetric))
    if group_size is not None:
        raise ArgumentError(f"{format} takes no group_size; say block=(1, {group_size})")
    if not symmetric:
        raise ArgumentError(f"{format} has no zero points, so it is always symmetric")
    return _in_blocks(chosen, chosen.usual_block if block is None else block)


def _in_blocks(format: Format, block: object) -> Scheme:
    match block:
        case None:
            return Scheme(format)
        case str("tensor") if format.usual_block is None:
            return Scheme(format, None, None)
        case [int() | np.integer() as rows, int() | np.integer() as columns] if (
            0 < rows < 1 << 31 and 0 < columns < 1 << 31 and int(columns) % format.span == 0
        ):
            return Scheme(format, int(columns), int(rows))
    others = "" if format.usual_block else ", None for a scale for each row, or 'tensor' for one"
    raise ArgumentError(
        f"a block of {format.name} is (rows, a multiple of {format.span}){others}; "
        f"not {block!r:.60}"
    )
