"""What a stage of the pipelined kernel holds, and how threads fill it and read it."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.fragments import TILE_K
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.tiles import Partition, Place, Tiling
from ferrule.ops.matmul.mma.warp_sums import load_activations

_SHARED_WORDS = 99 * 1024 // 4  # What every GPU from sm_80 gives a CTA.
_ROW_WORDS = TILE_K // 2  # A token's activations for one step.


class Layout:
    """In 32-bit words: each warp's weights and tables, then each slice's rows of x."""

    def __init__(self, problem: GpuProblem, tiling: Tiling) -> None:
        self.span = problem.fast.span if tiling.is_fast else 16
        self.tile_words = problem.bits * 32
        self.table_words = TILE_K // self.span * (1 if tiling.is_fast else problem.most_planes) * 8
        self.tables_at = tiling.tiles * self.tile_words
        self.warp_words = self.tables_at + tiling.tiles * self.table_words
        self.x_at = tiling.warps * self.warp_words
        self.words = self.x_at + tiling.most_slices * tiling.tokens * _ROW_WORDS
        self.stages = min(_SHARED_WORDS // self.words, tiling.most_stages)

    def in_x(self, row: T.Value, piece: T.Value) -> T.Value:
        """Where 16 bytes of a row lie: swizzled, so that `ldmatrix` has no bank conflicts."""
        return self.x_at + row * _ROW_WORDS + (piece ^ row & 7) * 4


def _kept(number: T.Value) -> T.Value:
    """A shuffle hides how a number was made, so the compiler does not remake it at every step."""
    return T.tvm_warp_shuffle(0xFFFFFFFF, number, T.lane_id())


def _copy(
    target: T.Buffer,
    source: T.Value,
    offset: Index,
    is_present: Condition,
    is_needed: Condition = True,
) -> None:
    """Starts to copy the 16 bytes at a byte offset, or zeros for what is not present."""
    size = T.Select(is_present, T.uint32(16), T.uint32(0))
    T.ptx.cp.async_.cg.shared.global_(
        target.ptr_to([0]), T.ptx.addr(source, offset), 16, size, pred=is_needed
    )


@T.meta_class
class Stages:
    """A thread's view of the stages. In the methods, `stage` is an offset into `shared`."""

    def __init__(
        self,
        problem: GpuProblem,
        tiling: Tiling,
        partition: Partition,
        place: Place,
        shared: T.Buffer,
    ) -> None:
        self._problem, self._tiling, self._place, self._shared = problem, tiling, place, shared
        self._layout = layout = Layout(problem, tiling)
        lane, own = place.lane, place.warp * layout.warp_words
        self._steps, self._depth = T.int32(problem.packed.shape[1]), T.int32(problem.x.shape[1])
        self._slices = partition.slices
        self._first_step = _kept(place.split * partition.turns * partition.slices)

        def in_weights(tile: Index) -> T.Value:
            """Tiles that do not exist repeat the last one; their sums are never stored."""
            return T.int64(T.min(place.first_tile + tile, place.end_tile - 1))

        self._weights_from = [
            _kept((in_weights(i) * self._steps * layout.tile_words + lane * 4) * 4)
            for i in range(tiling.tiles)
        ]
        self._weights_at = _kept(own + lane * 4)

        # A warp's lanes share out its tiles' tables.
        tile, word = divmod(lane * 4, 128 // tiling.tiles)
        self._table_word = _kept(word)
        self._table_words = T.int32(problem.tables.shape[1]) * problem.span_words
        self._tables_from = _kept(in_weights(tile) * self._table_words * 4)
        self._tables_to = _kept(own + layout.tables_at + tile * layout.table_words + word)
        self._tables_at = _kept(own + layout.tables_at + lane // 4)

        # The whole CTA copies the rows of x, slice after slice, with eight threads for a row.
        row, piece = divmod(place.thread, 8)
        self._x_slice, token = divmod(row, tiling.tokens)
        k = self._x_slice * TILE_K + piece * 8
        self._x_from = _kept(((place.first_token + token) * self._depth + k) * 2)
        self._tokens_left, self._depth_left = _kept(place.tokens - token), _kept(self._depth - k)
        self._x_to = _kept(layout.in_x(row, piece))
        row = place.slice * tiling.tokens + lane % 8
        self._x_at = [_kept(layout.in_x(row, half * 4 + lane // 8)) for half in range(2)]

    @T.inline
    def fetch_weights(self, turn: Index, stage: Index) -> None:
        problem, layout, shift = self._problem, T.meta_var(self._layout), self._problem.span_shift
        step = self._first_step + turn * self._slices + self._place.slice
        target = self._shared[stage + self._weights_at :]
        for i, start in enumerate(self._weights_from):
            source = T.ptx.addr(
                problem.packed.data, start + T.int64(step) * (layout.tile_words * 4)
            )
            for word in T.unroll(0, layout.tile_words, 128):
                _copy(target[i * layout.tile_words + word :], source, word * 4, step < self._steps)
        tables = self._shared[stage + self._tables_to :]
        for word in T.unroll(0, layout.table_words, 128 // self._tiling.tiles):
            within = self._table_word + word
            at = (step * TILE_K >> shift) * problem.span_words + within
            is_needed = within < T.max(TILE_K >> shift, 1) * problem.span_words
            offset = self._tables_from + T.int64(at) * 4
            _copy(tables[word:], problem.tables.data, offset, at < self._table_words, is_needed)

    @T.inline
    def fetch_activations(self, turn: Index, stage: Index) -> None:
        tiling, k = self._tiling, (self._first_step + turn * self._slices) * TILE_K
        source = T.ptx.addr(self._problem.x.data, self._x_from + T.int64(k) * 2)
        target, left = self._shared[stage + self._x_to :], self._depth_left - k
        for row in tuple(range(0, tiling.most_slices * tiling.tokens, 4 * tiling.warps)):
            slice, token = T.meta_var(divmod(row, tiling.tokens))
            offset = T.int64(self._depth) * (token * 2) + slice * TILE_K * 2
            is_present = (token < self._tokens_left) & (slice * TILE_K < left)
            is_needed = tiling.most_slices == 1 or self._x_slice + slice < self._slices
            _copy(target[row * _ROW_WORDS :], source, offset, is_present, is_needed)

    @T.inline
    def fetch(self, turn: Index, stage: Index) -> None:
        self.fetch_weights(turn, stage)
        self.fetch_activations(turn, stage)

    def weights(self, stage: Index) -> list[list[T.Value]]:
        own, words = self._shared[stage + self._weights_at :], self._layout.tile_words
        return [
            fragments.load_weight_tile(own[i * words :], self._problem.bits)
            for i in range(self._tiling.tiles)
        ]

    def table_word(self, stage: Index, tile: int, k: int, plane: int) -> T.Value:
        own, problem = self._shared[stage + self._tables_at :], self._problem
        span = own[(k >> problem.span_shift) * problem.span_words :]
        return span[tile * self._layout.table_words + plane * 8]

    @T.inline
    def activations(self, stage: Index, half: int, tokens: int) -> T.Buffer:
        """Half a step at a time, since a whole one would take too many registers."""
        rows = self._shared[stage + self._x_at[half] :]
        b = T.alloc_local((tokens // 8, 4), "uint32")
        for group in T.serial(b.shape[0], unroll=True):
            load_activations(b[group, :], [rows.ptr_to([group * 8 * _ROW_WORDS])])
        return b
