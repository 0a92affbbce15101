"""What a stage of the pipelined kernel holds, and how threads fill it and read it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.gpu.fragments import TILE_K
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.tiles import SHARED_BYTES, Partition, Place, Tiling
from ferrule.ops.matmul.mma.warp_sums import zeros

_ROW = TILE_K * 2  # The bytes of a token's activations for one step.
_ENTRY = 32  # The bytes that the tables have for a tile, a span and a plane.
_WARP_COPY = 32 * 16


class Layout:
    """In bytes: each warp's weights and tables, then each slice's rows of x."""

    def __init__(self, problem: GpuProblem, tiling: Tiling) -> None:
        self.span = problem.fast.span if tiling.is_fast else 16
        self.planes = 1 if tiling.is_fast else problem.most_planes
        self.tile = problem.bits * 128
        # Entries are repeated where the format's spans are longer, so their places are constants.
        self.plane = TILE_K // self.span * _ENTRY
        self.table = self.planes * self.plane
        self.tables_at = tiling.tiles * self.tile
        self.warp = self.tables_at + tiling.tiles * self.table
        self.x_at = tiling.warps * self.warp
        self.size = self.x_at + tiling.most_slices * tiling.tokens * _ROW
        self.stages = min(SHARED_BYTES // self.size, tiling.most_stages)
        # A step is read in *bites* of this many sixteens of K. Smaller ones take fewer registers.
        self.bite = 1 if tiling.is_large else 2

    def in_x(self, row: T.Value, piece: T.Value) -> T.Value:
        """Where 16 bytes of a row lie: swizzled, so that `ldmatrix` has no bank conflicts."""
        return self.x_at + row * _ROW + (piece ^ row & 7) * 16


def _kept(number: T.Value) -> T.Value:
    """A shuffle hides how a number was made, so the compiler does not remake it at every step."""
    return T.tvm_warp_shuffle(0xFFFFFFFF, number, T.lane_id())


def _kept_address(buffer: T.Buffer, offset: T.Value) -> T.Value:
    return T.ptx.addr(buffer.data, _kept(offset))


def _moved(address: T.Value, count: Index, stride: Index) -> T.Value:
    """Both factors have 32 bits, so this is one instruction."""
    return T.ptx.addr(address, T.int64(count) * T.int64(stride))


@T.meta_class
class Stages:
    """Fills the stages. In the methods, `stage` is an offset into `shared`.

    What lies past the end of the CTA's share of K is filled with zeros.
    """

    def __init__(
        self,
        problem: GpuProblem,
        tiling: Tiling,
        partition: Partition,
        place: Place,
        shared: T.Buffer,
    ) -> None:
        self._problem, self._tiling, self.shared = problem, tiling, shared
        self._layout = layout = Layout(problem, tiling)
        self._slices = partition.slices
        lane, own = place.lane, place.warp * layout.warp
        steps, depth = T.int32(problem.packed.shape[1]), T.int32(problem.x.shape[1])
        first_step = place.split * place.turns * partition.slices
        end_step = T.min(first_step + place.turns * partition.slices, steps)
        self._first_step, self._end_step = _kept(first_step + place.slice), _kept(end_step)

        def in_weights(tile: Index) -> T.Value:
            """Tiles that do not exist repeat the last one; their sums are never stored."""
            return T.int64(T.min(place.first_tile + tile, place.end_tile - 1))

        self._weights_from = [
            _kept_address(problem.packed, in_weights(i) * steps * layout.tile + lane * 16)
            for i in range(tiling.tiles)
        ]
        self.weights_at = _kept(own + lane * 16)

        # A warp's lanes share out its tiles' tables.
        tile, byte = divmod(lane * 16, _WARP_COPY // tiling.tiles)
        plane, within = divmod(byte, layout.plane)
        self._span_bytes = _ENTRY if tiling.is_fast else problem.span_words * 4
        row_bytes = T.int32(problem.tables.shape[1]) * self._span_bytes
        start = in_weights(tile) * row_bytes + plane * _ENTRY + within % _ENTRY
        self._tables_from, self._table_plane = _kept_address(problem.tables, start), plane
        self._table_k, self._depth = within // _ENTRY * layout.span, T.int32(problem.depth)
        self._tables_to = _kept(own + layout.tables_at + tile * layout.table + byte)

        # The whole CTA copies the rows of x, slice after slice, with eight threads for a row.
        row, piece = divmod(place.thread, 8)
        self._x_slice, token = divmod(row, tiling.tokens)
        k = (first_step + self._x_slice) * TILE_K + piece * 8
        self._x_from = _kept_address(problem.x, ((place.first_token + token) * depth + k) * 2)
        self._tokens_left, self._row_bytes = _kept(place.tokens - token), depth * 2
        self._depth_left = _kept(T.min(depth, end_step * TILE_K) - k)
        self._x_to = _kept(layout.in_x(row, piece))

    def _copy(
        self, to: Index, source: T.Value, is_present: Condition, is_needed: Condition = True
    ) -> None:
        """Starts to copy 16 bytes, or zeros for what is not present."""
        size = T.Select(is_present, T.uint32(16), T.uint32(0))
        target = T.ptx.addr(self.shared.data, to)
        T.ptx.cp.async_.cg.shared.global_(target, source, 16, size, pred=is_needed)

    @T.inline
    def fetch_weights(self, turn: Index, stage: Index) -> None:
        layout, shift = T.meta_var(self._layout), self._problem.span_shift
        step, to = self._first_step + turn * self._slices, stage + self.weights_at
        for i, start in enumerate(self._weights_from):
            source = _moved(start, step, layout.tile)
            for byte in T.unroll(0, layout.tile, _WARP_COPY):
                self._copy(
                    to + (i * layout.tile + byte), T.ptx.addr(source, byte), step < self._end_step
                )
        k = step * TILE_K + self._table_k
        source = _moved(self._tables_from, k >> shift, self._span_bytes)
        for byte in tuple(range(0, layout.table, _WARP_COPY // self._tiling.tiles)):
            further = T.meta_var(byte // layout.plane)
            plane, address = self._table_plane + further, T.ptx.addr(source, further * _ENTRY)
            is_present = k < self._depth
            if layout.planes > 1:
                is_present &= plane * _ENTRY < self._span_bytes
            self._copy(stage + self._tables_to + byte, address, is_present, plane < layout.planes)

    @T.inline
    def fetch_activations(self, width: int, turn: Index, stage: Index) -> None:
        tiling, steps = self._tiling, turn * self._slices
        source, left = _moved(self._x_from, steps, _ROW), self._depth_left - steps * TILE_K
        for row in tuple(range(0, tiling.most_slices * tiling.tokens, 4 * tiling.warps)):
            slice, token = T.meta_var(divmod(row, tiling.tokens))
            if token < width:
                is_present = (token < self._tokens_left) & (slice * TILE_K < left)
                is_sure = T.meta_var(row + 4 * tiling.warps <= tiling.least_slices * tiling.tokens)
                is_needed = is_sure or self._x_slice + slice < self._slices
                address = T.ptx.addr(_moved(source, token, self._row_bytes), slice * _ROW)
                self._copy(stage + self._x_to + row * _ROW, address, is_present, is_needed)

    @T.inline
    def fetch(self, width: int, turn: Index, stage: Index) -> None:
        self.fetch_weights(turn, stage)
        self.fetch_activations(width, turn, stage)


@T.meta_class
class Operands:
    """A lane's registers of the weights, the tables and x, which it reads a bite ahead of use."""

    def __init__(self, problem: GpuProblem, tiling: Tiling, place: Place, stages: Stages) -> None:
        self._problem, self._tiling, self._shared = problem, tiling, stages.shared
        self._layout = layout = Layout(problem, tiling)
        lane, own = place.lane, place.warp * layout.warp
        self._weights_at = stages.weights_at
        self._tables_at = _kept(own + layout.tables_at + lane // 4 * 4)
        # One `ldmatrix` takes a bite of as many tokens as make up four matrices.
        pieces = 2 * layout.bite
        row = place.slice * tiling.tokens + lane // (8 * pieces) * 8 + lane % 8
        self._x_at = [_kept(layout.in_x(row, i + lane // 8 % pieces)) for i in range(0, 8, pieces)]
        self.weights = zeros((tiling.tiles, problem.bits), "uint32")
        self.tables = zeros((TILE_K // layout.span, layout.planes, tiling.tiles), "uint32")
        self.x = zeros((4 // layout.bite, tiling.tokens // 8, pieces), "uint32")

    def _words(self, offset: Index) -> T.Buffer:
        pointer = T.reinterpret(T.handle("uint32"), T.ptx.addr(self._shared.data, offset))
        return T.decl_buffer((4,), "uint32", data=pointer)

    @T.inline
    def read(self, stage: Index, parts: Sequence[int], width: int) -> None:
        """What these sixteens of K are the first to need."""
        problem, layout, tiles = T.meta_var((self._problem, self._layout, self._tiling.tiles))
        for part, i in itertools.product(parts, range(tiles)):
            load, within = T.meta_var(divmod(part * problem.bits, 16))
            if within == 0:
                at = stage + self._weights_at + (i * layout.tile + load * _WARP_COPY)
                quad = self._words(at).vload([0], "uint32x4")
                for j in T.unroll(4):
                    self.weights[i, load * 4 + j] = quad[j]
            if part * 16 % layout.span == 0:
                span = T.meta_var(part * 16 // layout.span)
                for plane in T.unroll(layout.planes):
                    within = i * layout.table + plane * layout.plane + span * _ENTRY
                    self.tables[span, plane, i] = self._words(stage + self._tables_at + within)[0]
        bite = T.meta_var(parts[0] // layout.bite)
        rows, registers = stage + self._x_at[bite], self.x[bite, :].view(-1, 4)
        for i in T.serial(T.ceildiv(width * layout.bite, 16), unroll=True):
            address = T.ptx.addr(self._shared.data, rows + i * (16 // layout.bite * _ROW))
            T.ptx.ldmatrix.sync.aligned.m8n8.x4.shared.b16(*registers[i, :], address)
