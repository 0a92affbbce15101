"""Hopper's TMA moves tiles between global and shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ferrule import lang as T
from ferrule.ir import build
from ferrule.ir.nodes import Expr
from ferrule.ir.target import Target
from ferrule.lang.builtins.tensor_maps import TensorMap
from ferrule.lang.core.buffers import make_view
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import every, let, loop, on_host, otherwise, unrolled, when
from ferrule.tile.gpu.layouts import WARP, Team, WarpGrid
from ferrule.tile.gpu.registers import Elements, gather_run
from ferrule.tile.gpu.shared import CHUNK, SwizzledTile
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.operations import Window
from ferrule.tile.program.windows import Bounds, at_position, is_aligned

_MOST_AXES, _MOST_BOX_ROWS = 5, 256
_FAR = 1 << 30  # Beyond every extent that is given to TMA, and far from overflowing.
_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
_STORE = "cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group"


def host_form(window: Window, facts: Facts) -> tuple[Expr, ...] | None:
    """A window's pointer, extents and strides for the host, if TMA may be able to move it."""
    buffer, scalars = window.buffer, window.scalars()
    if window.gathers or len(window.shape) != 2 or len(buffer.shape) > _MOST_AXES:
        return None
    is_global = build.pointer_of(buffer.data).scope == "global"
    starts_aligned = facts.divisor(scalars[-1]) * buffer.dtype.bytes % CHUNK == 0
    if not is_global or not starts_aligned or buffer.strides[-1] != build.integer(1):
        return None
    found = [facts.on_host(x) for x in (buffer.data, *buffer.shape, *buffer.strides)]
    known = tuple(x for x in found if x is not None)
    return known if len(known) == len(found) else None


@dataclass(frozen=True)
class Mapped:
    """A tensor map, which is valid only where the host has found that its tensor suits TMA."""

    map: TensorMap
    is_usable: Value


class TensorMaps:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.made: dict[tuple[tuple[Expr, ...], int, int], Mapped] = {}

    def of(self, window: Window, rows: int, columns: int) -> Mapped:
        """The map that moves boxes of this size."""
        form = host_form(window, self._facts)
        assert form is not None
        if (form, rows, columns) not in self.made:
            with on_host():
                self.made[form, rows, columns] = _make(window, form, rows, columns)
        return self.made[form, rows, columns]


def _make(window: Window, form: Sequence[Expr], rows: int, columns: int) -> Mapped:
    rank, dtype = len(window.buffer.shape), window.buffer.dtype
    data, shape, strides = form[0], form[1 : 1 + rank], form[1 + rank :]
    is_usable = let(
        "suits_tma",
        every(
            is_aligned(data, (shape[-1], *strides[:-1]), dtype.bytes, CHUNK // dtype.bytes),
            *((Value(x) > 0) & (Value(x) < _FAR) for x in shape),
            *((Value(x) > 0) & (T.int64(Value(x)) < (1 << 36)) for x in strides[:-1]),
        ),
    )
    # The map of an empty tensor is not checked.
    extents = [T.Select(is_usable, Value(shape[0]), 0).expr, *shape[1:]]
    view = make_view(window.buffer.name, data, dtype, extents, strides)
    box = (*[1] * (rank - 2), rows, columns)
    swizzle = columns * dtype.bytes if rows > 1 else 0
    return Mapped(T.tensor_map(view, box, swizzle=swizzle), is_usable)


def _coordinates(window: Window) -> list[Value]:
    """As TMA takes them: int32, and the innermost first."""
    starts = map(Value, reversed(window.scalars()[-len(window.corner) :]))
    wide = (x if x.dtype == "int32" else T.int64(x) for x in starts)
    return [let("at", T.int32(T.min(T.max(x, -_FAR), _FAR))) for x in wide]


def box_rows(rows: int, parts: int) -> int:
    """A tile is copied in boxes of whole swizzle periods, a multiple of `parts` of them."""
    fitting = range(8, _MOST_BOX_ROWS + 1, 8)
    return max((size for size in fitting if rows % (size * parts) == 0), default=0)


def load_boxes(
    window: Window, tile: SwizzledTile, mapped: Mapped, barrier: Value, rank: Value | None
) -> None:
    """One thread starts the copy. With a `rank`, it copies half for both CTAs of a pair."""
    column, row, *others = _coordinates(window)
    rows, height = tile.shape[0], int(mapped.map.box[-2])
    instruction, mask = _LOAD.format(len(window.corner)), []
    first: Index = 0
    if rank is not None:
        instruction, mask, rows = f"{instruction}.multicast::cluster", [T.uint16(3)], rows // 2
        first = rank * rows
    for left in range(0, tile.shape[1], tile.panel_columns):
        for top in range(0, rows, height):
            place = tile.memory.ptr_to([tile.offset + tile.unswizzled(first + top, left)])
            corner = (column + left, row + first + top, *others)
            T.ptx[instruction](place, mapped.map, *corner, barrier, *mask)


def piece_columns(grid: WarpGrid, element_bytes: int) -> int:
    """A warp stores its sums in pieces of 16 rows and this many columns. 0 if it cannot."""
    width = math.gcd(grid.warp_columns * element_bytes, 128)
    return width // element_bytes if width >= 32 else 0


def store_pieces(
    window: Window,
    elements: Elements,
    grid: WarpGrid,
    team: Team,
    staging: Sequence[SwizzledTile],
    mapped: Mapped,
    target: Target,
) -> None:
    """Each warp passes its part through buffers of its own, and goes on while TMA writes it out."""
    bounds, (column, row, *others) = Bounds(window), _coordinates(window)
    is_direct = let("by_tma", every(mapped.is_usable, *(x >= 0 for x in (column, row, *others))))
    columns, is_leader = staging[0].shape[1], let("is_leader", team.lane == 0)
    pieces = [(b, c) for b in range(grid.bands) for c in range(0, grid.warp_columns, columns)]
    for number, (band, left) in enumerate(pieces):
        buffer = staging[number % len(staging)]
        if number == 0 or number >= len(staging):
            pending = len(staging) - 1 if number else 0
            T.ptx.cp.async_.bulk.wait_group.read(pending, pred=is_leader)
            T.cuda.warp_sync()
        _write_piece(buffer, elements, band, left // 4, team, target)
        T.ptx["fence.proxy.async.shared::cta"]()
        T.cuda.warp_sync()
        top, first = let("top", grid.first_row(team, band)), grid.first_column(team) + left
        with when(is_direct), when(is_leader):
            corner = (column + first, row + top, *others)
            T.ptx[_STORE.format(len(corner))](mapped.map, *corner, buffer.pointer([0, 0]))
            T.ptx.cp.async_.bulk.commit_group()
        with otherwise(), loop("turn", 0, 16 * columns // WARP, unroll=False) as turn:
            inside = divmod(turn * WARP + team.lane, columns)
            position = [top + inside[0], first + inside[1]]
            with when(bounds.holds(position)):
                indices, _ = bounds.locate(position, partial(at_position, position=position))
                bounds.buffer[tuple(indices)] = buffer.run_at(inside)[0]


def _write_piece(
    buffer: SwizzledTile, elements: Elements, band: int, first: int, team: Team, target: Target
) -> None:
    """`first` is the piece's first register along the columns. Each 8 columns have two."""
    lane, columns = team.lane, buffer.shape[1]

    def pair(half: Index, eighth: Index) -> Value:
        return gather_run(elements, [2 * band + half, first + 2 * eighth], 2, target)

    if buffer.dtype.bits == 16:
        with unrolled([columns // 8], 2) as (j,):
            words = [T.reinterpret("uint32", pair(i % 2, j + i // 2)) for i in range(4)]
            row_start = buffer.pointer([lane % 16, (j + lane // 16) * 8])
            T.ptx["stmatrix.sync.aligned.m8n8.x4.shared.b16"](row_start, *words)
    else:
        with unrolled([columns // 8, 2]) as (j, half):
            buffer.run_at([lane // 4 + 8 * half, j * 8 + lane % 4 * 2], 2)[0] = pair(half, j)
