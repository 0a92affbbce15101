"""Tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule import lang as T
from ferrule.ir.target import Target
from ferrule.ir.types import DType
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import unrolled, when
from ferrule.tile.gpu.layouts import Layout, Team, register_counts, run_of
from ferrule.tile.gpu.registers import Elements, Registers, gather_run, vector_of
from ferrule.tile.program.formulas import Shape

CHUNK = 16  # The bytes of the widest access, which a swizzle moves as one.


@dataclass(frozen=True)
class SharedTile:
    """Row by row, with padding that spreads the rows over the banks."""

    memory: T.Buffer  # Of bytes.
    offset: Index
    shape: Shape
    dtype: DType

    @staticmethod
    def row_bytes(shape: Shape, dtype: DType) -> int:
        exact = shape[-1] * dtype.bytes
        return exact + CHUNK * (exact % (2 * CHUNK) == 0 and math.prod(shape[:-1]) > 1)

    @staticmethod
    def bytes_for(shape: Shape, dtype: DType) -> int:
        return math.prod(shape[:-1]) * SharedTile.row_bytes(shape, dtype)

    def moved(self, bytes: Index) -> SharedTile:
        return replace(self, offset=self.offset + bytes)

    def byte_offset(self, position: Sequence[Index]) -> Index:
        row: Index = 0
        for at, extent in zip(position[:-1], self.shape, strict=False):
            row = row * extent + at
        return row * self.row_bytes(self.shape, self.dtype) + position[-1] * self.dtype.bytes

    def pointer(self, position: Sequence[Index]) -> Value:
        return self.memory.ptr_to([self.offset + self.byte_offset(position)])

    def run_at(self, position: Sequence[Index], count: int = 1) -> T.Buffer:
        """A buffer whose one element is a vector of `count` adjacent columns."""
        return T.decl_buffer((1,), vector_of(self.dtype, count), data=self.pointer(position))

    def _run(self, layout: Layout) -> int:
        return 1 if self.dtype.is_bool else run_of(layout, CHUNK // self.dtype.bytes)

    def write(self, team: Team, layout: Layout, elements: Elements, target: Target) -> None:
        run = self._run(layout)
        with when(team.is_owner(layout)), unrolled(register_counts(layout), run) as index:
            value = gather_run(elements, index, run, target)
            self.run_at(team.positions(layout, index), run)[0] = value

    def read(self, team: Team, registers: Registers) -> None:
        run = self._run(registers.layout)
        with unrolled(registers.counts, run) as index:
            registers.set_run(index, self.run_at(team.positions(registers.layout, index), run)[0])


def can_swizzle(shape: Shape, dtype: DType) -> bool:
    return len(shape) == 2 and shape[0] % 8 == 0 and shape[1] * dtype.bytes % 32 == 0


@dataclass(frozen=True)
class SwizzledTile(SharedTile):
    """As TMA writes it and tensor cores read it: panels of columns, each `width` bytes wide."""

    @property
    def width(self) -> int:
        return math.gcd(self.shape[1] * self.dtype.bytes, 128)

    @property
    def panel_columns(self) -> int:
        return self.width // self.dtype.bytes

    @property
    def panel_bytes(self) -> int:
        return self.shape[0] * self.width

    @staticmethod
    def bytes_for(shape: Shape, dtype: DType) -> int:
        return -(-math.prod(shape) * dtype.bytes // 1024) * 1024  # The period of every swizzle.

    def unswizzled(self, row: Index, column: Index) -> Index:
        """A descriptor and a copy take this offset, and the hardware swizzles it."""
        panel, inside = column // self.panel_columns, column % self.panel_columns
        return panel * self.panel_bytes + row * self.width + inside * self.dtype.bytes

    def byte_offset(self, position: Sequence[Index]) -> Index:
        row, column = position
        twist = row % 8 * self.width // 128 * CHUNK
        inside = column % self.panel_columns * self.dtype.bytes
        return self.unswizzled(row, column // self.panel_columns * self.panel_columns) + (
            inside ^ twist
        )


@dataclass(frozen=True)
class RowTile(SwizzledTile):
    """One row, such as the scales that come with a stage. It needs no swizzle."""

    @property
    def width(self) -> int:
        return self.shape[1] * self.dtype.bytes

    @staticmethod
    def bytes_for(shape: Shape, dtype: DType) -> int:
        return -(-shape[1] * dtype.bytes // 128) * 128  # TMA writes to multiples of this.

    def byte_offset(self, position: Sequence[Index]) -> Index:
        return position[-1] * self.dtype.bytes
