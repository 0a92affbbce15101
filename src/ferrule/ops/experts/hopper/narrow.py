"""For a few tokens an expert: both projections in one persistent kernel, so memory is never idle.

This takes `mma.sync`, because a `wgmma` for 8 tokens is too slow to keep up with memory. An SM has
one CTA, of several *teams* that each have a producer and a ring. The producer runs on into the next
tile while the consumers finish one.

A producer draws a *ticket* for each tile, and those of the down projection come last. Such a tile
waits until its rows are activated. All that it waits for is by then in the hands of running teams,
so the CTAs need not all be resident.
"""

from __future__ import annotations

from functools import partial

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.hopper.narrow_tiles import CHANNELS, GRID, TOKENS, Offsets, Product
from ferrule.ops.experts.projections import Projection
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import on_host
from ferrule.ops.matmul.hopper.narrow_tiles import WARP_TILES
from ferrule.ops.matmul.mma.warp_sums import WarpSums
from ferrule.tile import TmaRing

_TEAMS, _CONSUMERS, _GROUPS = 4, GRID.rows * GRID.columns, TOKENS // 8
_SHARED_WORDS, _RESERVED_WORDS = 228 * 256, 256  # Of an SM, and by the driver for each CTA.
_MOST_STAGES, _WHOLE_WARP = 16, 0xFFFFFFFF
# A team has so much beside its ring: barriers, notes, and the sums that its warps swap.
_OTHER_WORDS = 8 * _MOST_STAGES + _CONSUMERS * _GROUPS * 128
# With few tiles a team starts so many nanoseconds after the last, which spreads them over the SMs.
_STAGGER = 700


@T.inline
def multiply(
    projections: tuple[Projection, Projection],
    routing: Routing,
    activation: Activation,
    activated: T.Buffer,
    results: T.Buffer,
) -> None:
    """Each token tile has its own rows of `activated`, so no box reaches into those of another."""
    token_tiles = routing.tiles.shape[0]
    gate_up = Product(routing.rows, projections[0], routing, activated)
    down = Product(activated, projections[1], routing, results)
    ctas = on_host(T.min(token_tiles * (gate_up.columns + down.columns), T.multiprocessors()))
    is_staggered = 2 * token_tiles * gate_up.columns <= 3 * _TEAMS * ctas
    stage_words = on_host(T.max(gate_up.stage.words, down.stage.words))
    room = (_SHARED_WORDS - _RESERVED_WORDS) // _TEAMS - _OTHER_WORDS
    stages = on_host(T.min(room // stage_words, _MOST_STAGES))
    ring_words = on_host(stages * stage_words)

    T.device_entry("experts_narrow")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
    _, thread = T.cta_id([ctas]), T.thread_id([32 * (_CONSUMERS + 1) * _TEAMS])
    # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
    number, lane = T.tvm_warp_shuffle(_WHOLE_WARP, thread // 32, 0), thread % 32
    producer = number - _CONSUMERS * _TEAMS  # The producers are the last warps.
    team = number // _CONSUMERS if producer < 0 else producer
    warp = (number + team) % _CONSUMERS  # So each of an SM's schedulers has warps of both rows.
    column, row = divmod(warp, GRID.rows)
    words = (ring_words + _OTHER_WORDS) * _TEAMS
    shared = T.alloc_buffer((words,), "uint32", scope="shared.dyn", align=1024)
    start = shared.ptr_to([ring_words * _TEAMS])
    rest = T.decl_buffer((_TEAMS, _OTHER_WORDS), "uint32", data=start)
    # A tile's first stage comes with a *note*: its number of rows, or 0 to end a projection; its
    # token tile, or for down its first row; and its first channel in the stack and in its expert.
    notes = rest[team, 4 * _MOST_STAGES : 8 * _MOST_STAGES].view("int32").view(_MOST_STAGES, 4)
    outboxes = rest[team, 8 * _MOST_STAGES :].view("float32").view(_CONSUMERS, _GROUPS, 32, 4)

    def ring_of(team: Index) -> TmaRing:
        return TmaRing(rest[team, : 4 * _MOST_STAGES].view("uint64").view(2, -1), stages)

    ring = ring_of(team)

    def memory(position: Index) -> T.Buffer:
        start = T.ptx.addr(shared.data, 4 * (team * ring_words + position * stage_words))
        return T.decl_buffer((stage_words,), "uint32", data=start)

    def is_activated(token_tile: T.Value) -> T.Value:
        warps = T.alloc_local((1,), "int32")
        T.ptx["ld.acquire.gpu.global.s32"](warps[0], routing.counters.ptr_to([token_tile]))
        return warps[0] == gate_up.columns * _CONSUMERS

    def fetch_tile(product: Product, tile: T.Value) -> None:
        token_tile, across = map(T.int32, divmod(T.uint32(tile), T.uint32(product.columns)))
        expert, first, rows, _ = routing.tile(token_tile)
        is_ready = product is gate_up or is_activated(token_tile)
        channel = expert * product.projection.channels + across * CHANNELS
        stage, height, ahead = product.stage, product.stage.height_for(rows), 0
        source = first if product is gate_up else token_tile * routing.height

        def fetch_weights(index: T.Value) -> None:
            ring.acquire()
            ring.expect(ring.stage, stage.bytes_for(height))
            full, tiles = ring.barrier(ring.stage), GRID.most_tiles
            stage.fetch_weights(memory(ring.stage), full, index, channel // TILE_N, tiles)

        def fetch_rows(position: Index, index: T.Value) -> None:
            stage.fetch_rows(memory(position), ring.barrier(position), index, source, height)

        for at in tuple(range(0, CHANNELS, 32)):  # The consumers read these from global memory.
            own = T.min(channel + at, T.int32(product.problem.channels) - 1)
            T.ptx["prefetch.global.L2"](product.problem.channel_factors.ptr_to([own]))
        ring.acquire()
        place = token_tile if product is gate_up else first
        notes.vstore([ring.stage, 0], T.vector(rows, place, channel, across * CHANNELS))
        if product is down and not is_ready:  # The weights come meanwhile.
            ahead, position = T.min(product.iterations, stages), ring.stage
            for index in T.serial(ahead, unroll=False):
                fetch_weights(index)
                ring.advance()
            while not is_activated(token_tile):
                T.cuda.nano_sleep(64)
            for index in T.serial(ahead, unroll=False):
                fetch_rows(position, index)
                position = 0 if position == stages - 1 else position + 1
        for index in T.serial(ahead, product.iterations, unroll=False):
            fetch_weights(index)
            fetch_rows(ring.stage, index)
            ring.advance()

    def produce() -> None:
        if is_staggered and team > 0:
            T.cuda.nano_sleep(team * _STAGGER)
        count, ticket, earlier = routing.tile(0)[3], T.cuda.atomic_add(routing.tickets(), 1), 0
        for product in (gate_up, down):
            while ticket - earlier < count * product.columns:
                fetch_tile(product, ticket - earlier)
                ticket = T.cuda.atomic_add(routing.tickets(), 1)
            earlier += count * product.columns
            ring.acquire()
            notes.vstore([ring.stage, 0], T.Broadcast(0, 4))
            ring.expect(ring.stage, 0)
            ring.advance()

    def release() -> None:
        T.cuda.warp_sync()
        ring.release(ring.stage, lane == 0)
        ring.advance()

    def multiply_tile(
        product: Product, sums: WarpSums, offsets: Offsets, tokens: int, is_fast: bool
    ) -> None:
        for _ in T.serial(product.iterations - row * product.is_ragged, unroll=False):
            ring.wait()
            own = memory(T.tvm_warp_shuffle(_WHOLE_WARP, ring.stage, 0))
            for step in tuple(range(product.stage.tiling.steps)):
                b, weights = offsets.activations(own, step, tokens), offsets.weights(own, step)
                if is_fast:
                    sums.add_fast_step(weights, b, offsets.fast_scales(own, step))
                else:
                    sums.add_step(weights, b, partial(offsets.table_word, own, step))
            release()
        if is_fast:
            sums.undo_shrinkage()

    def sync_column() -> None:
        T.ptx.bar.sync(1 + team * GRID.columns + column, 32 * GRID.rows)

    def store(product: Product, values: T.Value, token: T.Value, end: T.Value, at: T.Value) -> None:
        """A lane's four results: two tokens from `token`, for each of its two channels."""
        for i in T.unroll(2):
            if token + i < end:
                if product is down:
                    for half in T.unroll(2):
                        results[token + i, at + half * 8 + lane // 4] = values[2 * half + i]
                else:
                    activated[token + i, at // 2 + lane // 4] = activation(values[i], values[2 + i])

    def compute(product: Product, note: list[T.Value]) -> None:
        (rows, place, channel, within), problem = note, product.problem
        first_tile, own_tiles, tiles = channel // TILE_N, column * WARP_TILES, GRID.most_tiles
        sums = WarpSums(problem, (first_tile + own_tiles, first_tile + tiles), WARP_TILES, TOKENS)
        stage = product.stage.with_height(product.stage.height_for(rows))
        offsets = Offsets(stage, stage.tiling, row, own_tiles, first_tile, tiles)
        offsets.pin(product.table_bytes)
        bias_bits = product.projection.load_biases(channel + warp * TILE_N)
        if not problem.is_fast:
            multiply_tile(product, sums, offsets, TOKENS, False)
        elif rows <= 8:
            multiply_tile(product, sums, offsets, 8, True)
        else:
            multiply_tile(product, sums, offsets, TOKENS, True)
        if row * product.is_ragged != 0:
            ring.wait()
            release()
        both = [[sums.scaled(i, group) for i in range(WARP_TILES)] for group in range(_GROUPS)]
        sync_column()  # The other warp has read what this one sent for the tile before.
        for group, (even, odd) in enumerate(both):
            if group == 0 or group * 8 < rows:
                outboxes.vstore([warp, group, lane, 0], odd if row == 0 else even)
        sync_column()
        (low, high), at = product.projection.as_biases(bias_bits), within + warp * TILE_N
        # The down projection loads a whole box, so all of its rows are given values.
        first, count = (place, rows) if product is down else (place * routing.height, stage.tokens)
        for group, (even, odd) in enumerate(both):
            if group * 8 < rows and at < product.projection.channels:
                sent = outboxes.vload([warp ^ 1, group, lane, 0], "float32x4")
                values = (even if row == 0 else odd) + sent + T.vector(low, low, high, high)
                store(product, values, first + group * 8 + lane % 4 * 2, first + count, at)
        if product is gate_up:
            T.ptx["fence.proxy.async.global"]()  # It is TMA that reads them.
            T.cuda.warp_sync()
            counter = routing.counters.ptr_to([place])
            T.ptx["red.release.gpu.global.add.s32"](counter, 1, pred=lane == 0)

    def consume(product: Product) -> None:
        note = T.alloc_local((4,), "int32")

        def read_note() -> None:
            ring.wait()
            T.ptx["ld.shared.v4.s32"](*note, notes.ptr_to([ring.stage, 0]), pred=lane == 0)
            for i in T.unroll(4):
                note[i] = T.tvm_warp_shuffle(_WHOLE_WARP, note[i], 0)

        note.vstore([0], T.Broadcast(0, 4))
        read_note()
        while note[0] > 0:
            compute(product, [*note])
            read_note()
        release()

    if thread == 32:
        gate_up.stage.prefetch_maps()
        down.stage.prefetch_maps()
    for each in tuple(range(_TEAMS)):
        ring_of(each).initialize(_CONSUMERS)
    T.ptx.fence.mbarrier_init.release.cluster()
    T.cuda.cta_sync()
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()
    if producer < 0:
        consume(gate_up)
        consume(down)
    elif T.cuda.elect_sync():
        produce()
