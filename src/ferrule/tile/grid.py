"""The tiles of a launch, and the order in which CTAs take them."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import lang as T
from ferrule.ir import build
from ferrule.ir.nodes import Let, Var
from ferrule.ir.types import INT32
from ferrule.lang.core import values
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import let

# CTAs that run together cover this many rows of tiles, so that they share operands in L2.
_BAND = 16
_LARGEST = 2**31 - 2**20


class Grid:
    """Made in host code."""

    def __init__(self, extents: Sequence[Index], steps: Sequence[int]) -> None:
        builder, self.counts = current(), list[Value]()
        self.corner = {Var("corner", INT32): step for step in steps}
        total = T.int64(1)
        for given, step in zip(extents, steps, strict=True):
            extent = let("extent", T.max(T.int64(Value(values.as_integer(given, "an extent"))), 0))
            self._require_int32(extent, "an extent of tile.blocks")
            self.counts.append(let("tiles", T.uint32(T.ceildiv(extent, step))))
            total = let("tiles", total * self.counts[-1])
            self._require_int32(total, "the number of tiles")
        self.tiles = Value(builder.share(build.cast(total.expr, INT32), "tiles"))
        self._is_banded = len(steps) > 1 and min(steps[-2:]) > 1

    @staticmethod
    def _require_int32(number: Value, what: str) -> None:
        message = (f"{what} can be at most {_LARGEST}, but is ", number.expr)
        current().require((number <= _LARGEST).expr, "argument", *message)

    @property
    def fastest_axis(self) -> int:
        """The axis along which tiles with adjacent numbers lie."""
        return len(self.counts) - 1 - self._is_banded

    def enter(self, number: Value) -> None:
        """Give the corner's indices the values that they have in one tile."""
        rest, indices = let("tile", T.uint32(number)), list[Value]()
        counts = [T.max(count, 1) for count in self.counts]  # So that C++ can simply divide.
        if self._is_banded:
            rows, columns = counts[-2:]
            plane = let("plane", T.max(rows * columns, 1))
            within, rest = (rest, rest) if len(counts) == 2 else (rest % plane, rest // plane)
            band = let("band", T.max(T.min(rows, _BAND) * columns, 1))
            first = let("first_row", within // band * _BAND)
            height, place = let("height", T.max(T.min(rows - first, _BAND), 1)), within % band
            indices, counts = [first + place % height, place // height], counts[:-2]
        for count in reversed(counts[1:]):
            indices.insert(0, rest % count)
            rest = let("tile", rest // count)
        builder, indices = current(), [rest, *indices] if counts else indices
        for (var, step), index in zip(self.corner.items(), indices, strict=True):
            builder.emit(Let(var, (T.int32(index) * step).expr, builder.span))
