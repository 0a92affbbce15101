"""Which thread holds which element of a tile, and in which of its registers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from ferrule import lang as T
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import assign, every, let
from ferrule.tile.program.formulas import Axes, Shape

WARP = 32


@dataclass(frozen=True)
class Digit:
    """A digit of an index. A lane's or a warp's is `id // stride % extent`."""

    kind: Literal["register", "lane", "warp"]
    extent: int
    stride: int = 1


# An axis lists the digits of its index, the most significant first. Threads that differ only in
# digits which no axis has hold the same elements.
Axis: TypeAlias = tuple[Digit, ...]
Layout: TypeAlias = tuple[Axis, ...]


@dataclass(frozen=True)
class Team:
    """Some whole warps that work together, and this thread's place among them."""

    warps: int
    thread: Value
    warp: Value
    lane: Value
    barrier: int | None = None  # A named barrier, if the CTA has other threads too.

    @property
    def size(self) -> int:
        return self.warps * WARP

    def sync(self) -> None:
        if self.barrier is None:
            T.cuda.cta_sync()
        else:
            T.ptx.bar.sync(self.barrier, self.size)

    def unhoisted(self) -> Team:
        """The same, but what follows from its indices is computed here, and not kept in registers.

        The compiler would move that out of every loop, even from a branch that is seldom taken.
        """
        thread = T.local_scalar("int32")
        assign(thread, self.thread)
        T.cuda.wgmma.noop_barrier(thread)
        opaque = let("thread", thread)
        return replace(self, thread=opaque % self.size, lane=opaque % WARP)

    def digit(self, digit: Digit) -> Value:
        return (self.lane if digit.kind == "lane" else self.warp) // digit.stride % digit.extent

    def position(self, axis: Axis, register: Index) -> Value:
        """The index along an axis of the element that this thread has in one of its registers."""
        total, weight, below = T.int32(0), 1, 1
        for digit in reversed(axis):
            if digit.kind == "register":
                total = total + register // below % digit.extent * weight
                below *= digit.extent
            else:
                total = total + self.digit(digit) * weight
            weight *= digit.extent
        return total

    def positions(self, layout: Layout, registers: Sequence[Index]) -> list[Value]:
        return [self.position(*pair) for pair in zip(layout, registers, strict=True)]

    def is_owner(self, layout: Layout) -> Value:
        """Whether this is the first of the threads that hold the same elements."""
        tests = []
        for kind, own, count in (("lane", self.lane, WARP), ("warp", self.warp, self.warps)):
            digits = [digit for axis in layout for digit in axis if digit.kind == kind]
            if math.prod(digit.extent for digit in digits) < count:
                tests.append(own == sum(self.digit(digit) * digit.stride for digit in digits))
        return every(*tests)


def axis_of(digits: Iterable[Digit]) -> Axis:
    """In one form, so that equal layouts compare equal."""
    merged: list[Digit] = []
    for digit in (digit for digit in digits if digit.extent > 1):
        if merged and digit.kind == merged[-1].kind == "register":
            digit = Digit("register", digit.extent * merged.pop().extent)
        merged.append(digit)
    return tuple(merged)


def register_counts(layout: Layout) -> list[int]:
    return [math.prod(d.extent for d in axis if d.kind == "register") for axis in layout]


def run_of(layout: Layout, most: int) -> int:
    """How many adjacent columns a thread has in adjacent registers: a power of two up to `most`."""
    last = layout[-1][-1:]
    return math.gcd(last[0].extent, most) if last and last[0].kind == "register" else 1


def project(layout: Layout, axes: Axes) -> Layout:
    return tuple(() if axis is None else layout[axis] for axis in axes)


def striped(shape: Shape, warps: int, widest_run: int) -> Layout:
    """Adjacent lanes have adjacent runs of columns, which suits global memory."""
    run = math.gcd(shape[-1], widest_run)
    while run > 1 and math.prod(shape) < run * WARP:
        run //= 2
    runs = [1] * (len(shape) - 1) + [run]
    left = [extent // own for extent, own in zip(shape, runs, strict=True)]

    def share(kind: Literal["lane", "warp"], count: int, order: Iterable[int]) -> dict[int, Digit]:
        digits, used = {}, 1
        for axis in order:
            digits[axis] = Digit(kind, extent := math.gcd(left[axis], count // used), used)
            left[axis], used = left[axis] // extent, used * extent
        return digits

    # Warps take whole rows first, so that reducing a row needs no barrier.
    order = range(len(shape))
    lanes, own_warps = share("lane", WARP, reversed(order)), share("warp", warps, order)
    return tuple(
        axis_of((Digit("register", left[i]), own_warps[i], lanes[i], Digit("register", runs[i])))
        for i in order
    )


@dataclass(frozen=True)
class WarpGrid:
    """How warps share out a product of `rows` x `columns`. Each has bands of 16 rows."""

    rows: int
    columns: int
    down: int
    across: int

    @property
    def bands(self) -> int:
        return self.rows // (16 * self.down)

    @property
    def warp_columns(self) -> int:
        return self.columns // self.across

    def first_row(self, team: Team, band: Index) -> Value:
        return (team.warp % self.down + band * self.down) * 16

    def first_column(self, team: Team) -> Index:
        return 0 if self.across == 1 else team.warp // self.down % self.across * self.warp_columns

    def _with_columns(self, count: int, run: int, *outer: Digit) -> Layout:
        rows = (
            Digit("register", self.bands),
            Digit("warp", self.down),
            Digit("register", 2),
            Digit("lane", 8, 4),
        )
        inner = (Digit("register", count // (4 * run)), Digit("lane", 4), Digit("register", run))
        return axis_of(rows), axis_of((*outer, *inner))

    @property
    def sums(self) -> Layout:
        """That of the accumulators, which `mma.sync` and `wgmma` share."""
        return self._with_columns(self.warp_columns, 2, Digit("warp", self.across, self.down))

    def left_factor(self, depth: int, element_bytes: int) -> Layout:
        """With 16 bits and one warp across it is that of the sums: a chain moves nothing."""
        return self._with_columns(depth, 4 // element_bytes)
