"""Stream-K for the `wgmma` kernel's last wave, when it has fewer tiles than the GPU has room for.

Each of those tiles has an *owner*. The CTAs that would have been idle are *helpers*: they multiply
*pieces* of the tiles' K, and leave the sums in the workspace. The owner multiplies the rest of K,
adds the pieces in a fixed order, and stores the result. All tiles are cut at the same places, so
CTAs still read the same x and the same weights at the same time, as L2 needs.

An owner waits only for CTAs that were started before it, and helpers never wait.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper.wgmma_tiles import Place, TileScheduler, Tiling

_HAND_OVER = 256  # Storing a piece's sums takes as long as multiplying this much of K.
_WARPS_PER_SM = 8  # The consumers, in every tiling.
_THREADS = 128


@dataclass(frozen=True)
class LastWave:
    room: Index  # The CTAs that the GPU runs at once.
    owners: Index
    all_pieces: Index
    helpers: Index
    rounds: Index  # A helper's most pieces.
    piece_iterations: Index
    fits: Condition


@T.inline
def last_wave(tiling: Tiling, tiles: Index, iterations: Index, pieces: Index) -> LastWave:
    """How it is divided, if each of its tiles has so many pieces. Shape rules can follow this."""
    room = T.multiprocessors() * tiling.ctas_per_sm
    owners = tiles % room
    all_pieces = owners * pieces
    helpers = T.min(room - owners, all_pieces)
    rounds = T.ceildiv(all_pieces, T.max(helpers, 1))
    spare = T.max(iterations - rounds * _HAND_OVER // tiling.depth, 0)
    piece_iterations = T.max(spare // T.max(pieces + rounds, 1), 1)
    # No more pieces than CTAs, which bounds the workspace.
    fits = (owners > 0) & (all_pieces <= room) & (pieces < iterations)
    return LastWave(room, owners, all_pieces, helpers, rounds, piece_iterations, fits)


@T.meta_class
class PartialSums:
    """The workspace, for tiles that are at most so wide. A width of 0 takes none."""

    def __init__(self, width: Index) -> None:
        warps = T.multiprocessors() * _WARPS_PER_SM
        self.width = width
        self.sums = ferrule.workspace((warps * TILE_N * width,))
        self.is_done = ferrule.workspace((T.min(width, 1) * warps,), "int32")  # By helper's warp.

    @T.inline
    def clear_for(self, pieces: Index) -> None:
        if pieces > 0:
            _clear(self.is_done)


@dataclass(frozen=True)
class Division:
    """How a launch divides the tokens and K. Several `splits` and `pieces` exclude each other."""

    width: Index  # The most tokens in a tile: one of the tiling's widths.
    splits: Index  # For split-K over a cluster. K has at least so many stages.
    pieces: Index  # For stream-K. If there are any, the `LastWave` fits.
    partial_sums: PartialSums


@T.jit
def _clear(flags: T.Buffer) -> None:
    T.device_entry()
    index = T.cta_id([T.ceildiv(flags.size, _THREADS)]) * _THREADS + T.thread_id([_THREADS])
    T.ptx.griddepcontrol.launch_dependents()
    T.ptx.griddepcontrol.wait()
    if index < flags.size:
        flags[index] = 0


@T.meta_class
class StreamKScheduler(TileScheduler):
    """Without pieces it is a `TileScheduler`.

    Its *jobs* are numbered: the whole tiles, every last tile's first piece, every one's second, and
    so on, and then the owners' parts.
    """

    def __init__(
        self,
        problem: GpuProblem,
        tiling: Tiling,
        channels: tuple[Index, Index],
        tokens: T.Value,
        splits: Index,
        is_persistent: T.Value,
        division: Division,
    ) -> None:
        super().__init__(problem, tiling, channels, tokens, splits, is_persistent)
        wave = last_wave(tiling, self.tiles, self.iterations, division.pieces)
        self._partial = division.partial_sums
        self._owners = on_host((division.pieces > 0) * wave.owners)
        self._helpers, self._all_pieces = on_host(wave.helpers), on_host(wave.all_pieces)
        self._length = on_host(wave.piece_iterations)
        self._whole = on_host(self.tiles - self._owners)
        self._first_owned = on_host(self._whole + self._all_pieces)
        self._jobs = on_host(self._first_owned + self._owners)
        ctas = self._whole + self._helpers + self._owners
        self.clusters = on_host(T.Select(is_persistent, T.min(ctas, wave.room), ctas))
        self._warp_floats = on_host(division.width * TILE_N)

    def count_tiles(self, cluster: T.Value) -> T.Value:
        return self._jobs

    def first_tile(self, cluster: T.Value) -> T.Value:
        """The CTAs after the helpers skip the pieces that those take in later rounds."""
        skipped = self._all_pieces - self._helpers
        return T.Select(cluster < self._whole + self._helpers, cluster, cluster + skipped)

    def next_tile(self, job: T.Value) -> T.Value:
        piece = T.Select(job + self._helpers < self._first_owned, job + self._helpers, self._jobs)
        return T.Select(job < self._whole, self.first_tile(job + self.clusters), piece)

    @T.inline
    def locate(self, job: T.Value) -> Place:
        tile = job if job < self._whole else job - self._part(job) * self._owners
        return TileScheduler.locate(self, tile)

    @T.inline
    def span(self, job: T.Value, split: T.Value) -> tuple[T.Value, T.Value]:
        if job < self._whole:
            return TileScheduler.span(self, job, split)
        first = self._part(job) * self._length
        return first, T.Select(job < self._first_owned, first + self._length, self.iterations)

    def _part(self, job: T.Value) -> T.Value:
        return T.int32(T.uint32(job - self._whole) // T.uint32(self._owners))

    @T.inline
    def completes(self, sums: T.Buffer, job: T.Value, warp: T.Value) -> Condition:
        if job >= self._first_owned:
            piece = job - self._first_owned
            while piece < self._all_pieces:
                self._collect(sums, piece, warp)
                piece += self._owners
        elif job >= self._whole:
            self._hand_over(sums, job - self._whole, warp)
        return (job < self._whole) | (job >= self._first_owned)

    @T.inline
    def _hand_over(self, sums: T.Buffer, piece: T.Value, warp: T.Value) -> None:
        memory, is_done = self._slot(piece, warp)
        for first, end in itertools.pairwise((0, *self.tiling.widths)):
            if first == 0 or first < self._tokens:
                for i in T.unroll(first // 2, end // 2, 4):
                    memory.vstore([i * 32], T.vector(*sums[i : i + 4]))
        if piece + self._helpers >= self._all_pieces:  # A release is slow, so one serves for all.
            T.cuda.warp_sync()
            if T.lane_id() == 0:
                T.ptx.st.release.gpu.global_.s32(is_done, 1)

    @T.inline
    def _collect(self, sums: T.Buffer, piece: T.Value, warp: T.Value) -> None:
        (memory, is_done), seen = self._slot(piece, warp), 0
        while seen == 0:
            T.ptx.ld.acquire.gpu.global_.s32(seen, is_done)
        # A branch for each load would keep them from overlapping.
        for first, end in itertools.pairwise((0, *self.tiling.widths)):
            if first == 0 or first < self._tokens:
                for i in T.serial(first // 2, end // 2, 4, unroll=True):
                    addends = memory.vload([i * 32], "float32x4")
                    for j in T.unroll(4):
                        sums[i + j] += addends[j]

    def _slot(self, piece: T.Value, warp: T.Value) -> tuple[T.Buffer, T.Value]:
        """A lane's sums of a piece, in the order of its registers, and its helper's flag."""
        warps, helper = 4 * self.tiling.consumers, T.uint32(piece) % T.uint32(self._helpers)
        start = (piece * warps + warp) * self._warp_floats + T.lane_id() * 4
        flag = self._partial.is_done.ptr_to([T.int32(helper) * warps + warp])
        return self._partial.sums[start:], flag
