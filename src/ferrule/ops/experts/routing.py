"""From tokens to rows in the order of their experts, and back. No count ever reaches the host."""

from __future__ import annotations

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.any_floats import AnyFloats, UntypedTensor
from ferrule.ops.matmul.gpu.problem import on_host

MOST_EXPERTS = 1024  # Their counts are kept in shared memory.
ID_TYPES = ("int32", "int64")
_WHOLE_WARP = 0xFFFFFFFF
_BATCH = 8  # Loads that a thread has in flight.
_TILE_MULTIPLE = 16  # Of the rows of a tile, but for an expert's last.
_LINE_WORDS = 33  # Enough to reach the next line of the cache.
_SUM_THREADS, _SUM_LANES = 128, 8


@T.meta_class
class _Ids:
    """The experts' ids, whose type is read at run time so that it adds no variants."""

    def __init__(self, ids: UntypedTensor, experts: Index) -> None:
        self._raw, self._experts = ids.raw, experts
        self._is_wide = ids.has_dtype("int64")

    @T.inline
    def read(self, pairs: list[T.Value]) -> T.Buffer:
        """With -1 for an id that names no expert."""
        found = T.alloc_local((len(pairs),), "int32")
        for dtype, size in zip(ID_TYPES, (4, 8), strict=True):
            if self._is_wide == (size == 8):
                pointer = T.reinterpret(T.handle(dtype), self._raw.data)
                ids = T.decl_buffer((self._raw.size // size,), dtype, data=pointer)
                for i, given in enumerate([ids[pair] for pair in pairs]):
                    found[i] = T.Select((given >= 0) & (given < self._experts), given, -1)
        return found


@T.meta_class
class Routing:
    """Made in host code, where it launches the sort.

    `rows` has a copy of x's row for each pair, and `row_of` says which, or -1 for a bad id. Such a
    pair still has a row, among expert 0's, so the products need know nothing of it.

    Each expert's rows are cut into *token tiles* of at most `height`. An entry of `tiles` has the
    expert, the first row, the number of rows, and the number of all tiles. There are entries for
    the most tiles that any ids could make, and the spare ones have no rows.

    `counters` are set to 0, for a kernel whose CTAs wait for each other: one for each entry, and
    the one at `tickets()`.
    """

    def __init__(self, x: T.Buffer, ids: UntypedTensor, experts: Index, height: Index) -> None:
        pairs = ids.shape[0] * ids.shape[1]
        self.height = on_host(height)
        self.rows = ferrule.workspace((pairs, x.shape[1]), x.dtype)
        self.row_of = ferrule.workspace(tuple(ids.shape[:2]), "int32")
        most = T.min(pairs, pairs // T.max(height, 1) + experts)
        self.tiles = ferrule.workspace((most, 4), "int32")
        self.counters = ferrule.workspace((most + _LINE_WORDS,), "int32")
        _sort(self, x, _Ids(ids, experts), on_host(experts))

    def tickets(self) -> T.Value:
        """It is in another line of the cache than the counters that are polled."""
        return self.counters.ptr_to([self.counters.size - 1])

    @T.inline
    def tile(self, index: Index) -> list[T.Value]:
        entry = self.tiles.vload([index, 0], "int32x4")
        return [entry[i] for i in range(4)]


@T.inline
def _sum_of_earlier_lanes(own: Index) -> T.Value:
    total = own
    for distance in (1, 2, 4, 8, 16):
        earlier = T.tvm_warp_shuffle_up(_WHOLE_WARP, total, distance, 32)
        total += earlier if T.lane_id() >= distance else 0
    return T.int32(total - own)


@T.inline
def _sort(routing: Routing, x: T.Buffer, ids: _Ids, experts: T.Value) -> None:
    """Every CTA counts all the ids, which takes less time than to share the counts would.

    The order of an expert's rows can differ from run to run. No row's result depends on its place.
    """
    threads = T.meta_var(32 if ferrule.target().device == "cpu" else 512)
    row_of, height = routing.row_of.view(-1), routing.height
    pairs, top_k = on_host(row_of.size), on_host(routing.row_of.shape[1])
    share = on_host(T.max(T.ceildiv(pairs, T.multiprocessors()), 2))
    copiers, is_aligned = on_host(T.ceildiv(pairs, share)), T.is_aligned(x, 16)

    T.device_entry("sort_by_expert")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
    cta, thread = T.cta_id([copiers + 1]), T.thread_id([threads])  # The last CTA lists the tiles.
    warp, lane = divmod(thread, 32)
    # Each expert's pairs before this CTA's, and its others. The first then become its next row.
    counts = T.alloc_shared((2, MOST_EXPERTS), "int32")
    first = T.min(cta * share, pairs)
    line = T.meta_var(8 if x.dtype == "float32" else 16)  # The elements in a sector of the cache.
    per_lane = T.ceildiv(experts, 32)
    own_experts = T.min(lane * per_lane, experts), T.min((lane + 1) * per_lane, experts)

    def count() -> None:
        for start in T.serial(thread, pairs, threads * _BATCH, unroll=False):
            batch = [start + i * threads for i in range(_BATCH)]
            found = ids.read([T.min(pair, pairs - 1) for pair in batch])
            for i, pair in enumerate(batch):
                if pair < pairs:
                    T.cuda.atomic_add(
                        counts.ptr_to([T.int32(pair >= first), T.max(found[i], 0)]), 1
                    )

    def rows_of(expert: T.Value) -> T.Value:
        return counts[0, expert] + counts[1, expert]

    def first_own_row() -> T.Value:
        total = 0
        for expert in T.serial(*own_experts, unroll=False):
            total += rows_of(expert)
        return _sum_of_earlier_lanes(total)

    def tiles_for(rows: T.Value) -> T.Value:
        return T.int32(T.uint32(rows + height - 1) // T.uint32(height))

    def list_tiles() -> None:
        own_tiles = 0
        for expert in T.serial(*own_experts, unroll=False):
            own_tiles += tiles_for(rows_of(expert))
        row, index = first_own_row(), _sum_of_earlier_lanes(own_tiles)
        total = T.tvm_warp_shuffle(_WHOLE_WARP, index + own_tiles, 31)
        for expert in T.serial(*own_experts, unroll=False):
            size = left = rows_of(expert)
            if left > height:  # Tiles of one size waste the least.
                even = T.ceildiv(left, tiles_for(left) * _TILE_MULTIPLE) * _TILE_MULTIPLE
                size = T.min(even, height)
            while left > 0:
                rows = T.min(left, size)
                routing.tiles.vstore([index, 0], T.vector(expert, row, rows, total))
                index, row, left = index + 1, row + rows, left - rows
        for spare in T.serial(total + lane, T.int32(routing.tiles.shape[0]), 32, unroll=False):
            routing.tiles.vstore([spare, 0], T.vector(0, 0, 0, total))

    def find_next_rows() -> None:
        row = first_own_row()
        for expert in T.serial(*own_experts, unroll=False):
            rows = rows_of(expert)
            counts[0, expert] += row
            row += rows

    def place(pair: T.Value) -> None:
        row = 0
        if lane == 0:
            expert = ids.read([pair])[0]
            row = T.cuda.atomic_add(counts.ptr_to([0, T.max(expert, 0)]), 1)
            row_of[pair] = row if expert >= 0 else -1
        row = T.tvm_warp_shuffle(_WHOLE_WARP, row, 0)
        _copy_row(x[T.uint32(pair) // T.uint32(top_k), :], routing.rows[row, :], is_aligned)

    for expert in T.serial(thread, experts, threads, unroll=False):
        counts[0, expert] = counts[1, expert] = 0
    T.ptx.griddepcontrol.launch_dependents()
    T.cuda.cta_sync()
    T.ptx.griddepcontrol.wait()
    if first < pairs and thread * line < x.shape[1]:  # The first row to copy comes meanwhile.
        T.ptx["prefetch.global.L1"](x.ptr_to([T.uint32(first) // T.uint32(top_k), thread * line]))
    if cta == copiers:
        for i in T.serial(thread, T.int32(routing.counters.size), threads, unroll=False):
            routing.counters[i] = 0
    count()
    T.cuda.cta_sync()
    if warp == 0:
        if cta == copiers:
            list_tiles()
        else:
            find_next_rows()
    T.cuda.cta_sync()
    for pair in T.serial(first + warp, T.min(first + share, pairs), threads // 32, unroll=False):
        place(pair)


@T.inline
def _copy_row(source: T.Buffer, target: T.Buffer, is_aligned: T.Value) -> None:
    """By a warp."""
    lanes, length = T.meta_var(4 if source.dtype == "float32" else 8), T.int32(source.size)
    if not is_aligned:
        for i in T.serial(T.lane_id(), length, 32, unroll=False):
            target[i] = source[i]
        return
    for start in T.serial(T.lane_id() * lanes, length, 32 * lanes * 12, unroll=False):
        places = [start + i * 32 * lanes for i in range(12)]
        vector = f"{source.dtype}x{lanes}"
        pieces = [source.vload([T.min(at, length - lanes)], vector) for at in places]
        for at, piece in zip(places, pieces, strict=True):
            if at < length:
                target.vstore([at], piece)


@T.inline
def add_up(routing: Routing, results: T.Buffer, weights: AnyFloats, y: T.Buffer) -> None:
    """Each token's rows of `results` times their weights, in float32, in the order of its ids."""
    top_k, width = on_host(routing.row_of.shape[1]), on_host(y.shape[1])
    pieces = T.uint32(T.ceildiv(width, _SUM_THREADS * _SUM_LANES))
    is_aligned, floats = T.is_aligned(y, 16), f"float32x{_SUM_LANES}"

    T.device_entry("add_up_experts")
    token, piece = divmod(T.cta_id([y.shape[0] * pieces], dtype="uint32"), pieces)
    column = (T.int32(piece) * _SUM_THREADS + T.thread_id([_SUM_THREADS])) * _SUM_LANES
    T.ptx.griddepcontrol.launch_dependents()
    T.ptx.griddepcontrol.wait()
    if column < width:
        total, is_known = T.Broadcast(0.0, _SUM_LANES), True
        factors = T.alloc_local((_BATCH,), "float32")
        for start in T.serial(0, top_k, _BATCH, unroll=False):
            slots = [T.min(start + i, top_k - 1) for i in range(_BATCH)]
            rows = [routing.row_of[token, slot] for slot in slots]
            for dtype, holds in weights.holds.items():
                if holds:
                    for i, slot in enumerate(slots):
                        factors[i] = weights.view(dtype)[T.int64(token) * top_k + slot]
            vector = f"{results.dtype}x{_SUM_LANES}"
            terms = [results.vload([T.max(row, 0), column], vector) for row in rows]
            for i, term in enumerate(terms):
                is_known &= rows[i] >= 0
                if start + i < top_k:
                    total += T.cast(term, floats) * factors[i]
        if not is_known:  # A GPU reports the failure only later.
            total = T.Broadcast(float("nan"), _SUM_LANES)
        if is_aligned:
            y.vstore([token, column], T.cast(total, f"{y.dtype}x{_SUM_LANES}"))
        else:
            for i in T.unroll(_SUM_LANES):
                y[token, column + i] = total[i]
        assert is_known, "an expert id is negative, or not less than the number of experts"
