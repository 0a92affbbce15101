"""Matrix products on tensor cores, by `mma.sync` or `wgmma`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from itertools import product

from ferrule import lang as T
from ferrule.ir.target import Target
from ferrule.ir.types import FLOAT8_E4M3, FLOAT8_E5M2, FLOAT32, DType
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import assign, let, unrolled
from ferrule.tile.gpu.layouts import Team, WarpGrid
from ferrule.tile.gpu.registers import Registers
from ferrule.tile.gpu.shared import SwizzledTile

STEP_BYTES = 32  # One instruction takes this much of the depth, whatever the type.
_PTX_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "int8": "s8",
    "uint8": "u8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int32": "s32",
}


@dataclass(frozen=True)
class SharedFactor:
    tile: SwizzledTile
    has_depth_last: bool  # Whether the rows in memory run along the depth ("K-major").

    @property
    def dtype(self) -> DType:
        return self.tile.dtype


@dataclass(frozen=True)
class Multiplication:
    sums: Registers
    a: SharedFactor | Registers
    b: SharedFactor
    depth: int
    grid: WarpGrid
    team: Team
    # For `wgmma`, the sums may be a piece of the warp's, from this band and column on.
    first_band: int = 0
    first_column: int = 0

    @property
    def step_depth(self) -> int:
        return STEP_BYTES // self.b.dtype.bytes

    @property
    def steps(self) -> int:
        return self.depth // self.step_depth

    @property
    def types(self) -> str:
        total = "f32" if self.sums.dtype == FLOAT32 else "s32"
        return f"{total}.{_PTX_NAMES[str(self.a.dtype)]}.{_PTX_NAMES[str(self.b.dtype)]}"

    def fragment(self, band: Index, eighth: Index) -> list[Value]:
        """The four sums that a lane has of 16 rows and 8 columns."""
        return [self.sums.words[2 * band + i // 2, 2 * eighth + i % 2] for i in range(4)]

    def held_a(self, band: Index, step: Index) -> list[Value]:
        assert isinstance(self.a, Registers)
        return [self.a.words[2 * band + i % 2, 2 * step + i // 2] for i in range(4)]


def multiply_with_mma(work: Multiplication, target: Target) -> None:
    """Adds the product to the sums, which for FP8 start at zero."""
    grid, team = work.grid, work.team
    lacks_type = work.b.dtype in (FLOAT8_E4M3, FLOAT8_E5M2) and target.compute_capability < 89
    # Through float16 it takes each word's odd bytes, and then its even ones.
    parts = [partial(_mma_in_float16, shift=x) for x in (0, 8)] if lacks_type else [partial(_mma)]
    eighths = grid.warp_columns // 8
    at_once = math.gcd(eighths, 2)
    with unrolled([work.steps]) as (step,):
        a = T.alloc_local((grid.bands, 4), "uint32")
        with unrolled([grid.bands]) as (band,):
            if isinstance(work.a, Registers):
                words = [T.reinterpret("uint32", x) for x in work.held_a(band, step)]
            else:
                words = _load_matrices(work.a, team, grid.first_row(team, band), step, 4, is_a=True)
            for i, word in enumerate(words):
                a[band, i] = word
        with unrolled([eighths], at_once) as (eighth,):
            column = grid.first_column(team) + eighth * 8
            b = _load_matrices(work.b, team, column, step, 2 * at_once, is_a=False)
            with unrolled([grid.bands]) as (band,):
                for mma, j in product(parts, range(at_once)):
                    mma(work, work.fragment(band, eighth + j), list(a[band]), b[2 * j : 2 * j + 2])
    if lacks_type and (count := [work.a.dtype, work.b.dtype].count(FLOAT8_E4M3)):
        work.sums.fill(lambda index: work.sums(index) * 256.0**count, target)


def _load_matrices(
    factor: SharedFactor, team: Team, first: Index, step: Index, count: int, *, is_a: bool
) -> list[Value]:
    """Matrices of 8 rows of A or columns of B, by half a step, in the order of `mma`."""
    tile, lane, half_step = factor.tile, team.lane, STEP_BYTES // 2 // factor.dtype.bytes

    def corner(matrix: Index) -> tuple[Index, Index]:
        outer, half = (matrix % 2, matrix // 2) if is_a else (matrix // 2, matrix % 2)
        return first + 8 * outer, (2 * step + half) * half_step

    if not factor.has_depth_last and factor.dtype.bits == 32:  # `ldmatrix` transposes only 16 bits.
        places = ([k + lane % 4, outer + lane // 4] for outer, k in map(corner, range(count)))
        return [let("word", T.reinterpret("uint32", tile.run_at(place)[0])) for place in places]
    words, (outer, k) = [T.local_scalar("uint32") for _ in range(count)], corner(lane // 8 % count)
    row = [outer + lane % 8, k] if factor.has_depth_last else [k + lane % 8, outer]
    turned = "" if factor.has_depth_last else ".trans"
    T.ptx[f"ldmatrix.sync.aligned.m8n8.x{count}{turned}.shared.b16"](*words, tile.pointer(row))
    return words


def _mma(work: Multiplication, sums: list[Value], a: list[Value], b: list[Value]) -> None:
    total = work.types.partition(".")[0]
    mma = T.ptx[f"mma.sync.aligned.m16n8k{work.step_depth}.row.col.{work.types}.{total}"]
    if work.b.dtype != FLOAT32:
        mma(*sums, *a, *b, *sums)
        return
    # Three products of TF32 parts have float32's accuracy. Tensor cores truncate their sums, so
    # each step starts from zero and is added with rounding.
    (a_high, a_finite, a_low), (b_high, b_finite, b_low) = (
        zip(*map(_split, x), strict=True) for x in (a, b)
    )
    part = [T.local_scalar("float32") for _ in sums]
    mma(*part, *a_low, *b_finite, *[0.0] * 4)
    mma(*part, *a_finite, *b_low, *part)
    mma(*part, *a_high, *b_high, *part)
    for held, value in zip(sums, part, strict=True):
        assign(held, held + value)


def _mma_in_float16(
    work: Multiplication, sums: list[Value], a: list[Value], b: list[Value], shift: int
) -> None:
    factors = [*((x, work.a.dtype) for x in a), *((x, work.b.dtype) for x in b)]
    pairs = [_odd_bytes_as_float16(word << shift, dtype) for word, dtype in factors]
    T.ptx["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"](*sums, *pairs, *sums)


def _odd_bytes_as_float16(word: Value, dtype: DType) -> Value:
    """Exactly, except that E4M3 comes out 256 times too small."""
    if dtype == FLOAT8_E5M2:
        return let("pair", word & 0xFF00FF00)
    magnitudes = let("magnitudes", word & 0x7F007F00)
    nans = (magnitudes + 0x01000100) & 0x80008000  # These fill the exponent.
    return let("pair", word & 0x80008000 | (magnitudes | nans) >> 1)


def _split(word: Value) -> tuple[Value, Value, Value]:
    """A float32's leading TF32 part; that again, but 0 for infinity; and the rest."""
    value = T.reinterpret("float32", word)
    is_finite = let("is_finite", abs(value) < math.inf)
    high = let("high", word & 0xFFFFE000)
    # Half of its last place is added to the rest, because the tensor cores truncate it.
    low = T.reinterpret("uint32", value - T.reinterpret("float32", high)) + 0x1000
    kept = T.Select(T.isnan(value), T.uint32(0x7FC00000), high)
    leading = let("high", kept)
    finite, rest = (let("part", T.Select(is_finite, x, 0)) for x in (high, low))
    return leading, finite, rest


def wgmma_columns(columns: int, b_dtype: DType, period: int) -> int:
    """The columns of one `wgmma`, which starts at a multiple of `period`. 0 if there are none."""
    multiple = math.lcm(16 if b_dtype.is_integer else 8, period)
    widths = range(multiple, 257, multiple)
    return max((width for width in widths if columns % width == 0), default=0)


def _descriptor(factor: SharedFactor, first: Index) -> Value:
    """Of the first step, from row `first` of A or column `first` of B."""
    tile = factor.tile
    offset = tile.unswizzled(*((first, 0) if factor.has_depth_last else (0, first)))
    leading = 16 if factor.has_depth_last else tile.panel_bytes
    start = tile.memory.ptr_to([tile.offset + offset])
    return let("matrix", T.cuda.wgmma.descriptor(start, swizzle=tile.width, leading_bytes=leading))


def _advanced(factor: SharedFactor, descriptor: Value, outer: Index, k: Index) -> Value:
    offset = factor.tile.unswizzled(*((outer, k) if factor.has_depth_last else (k, outer)))
    # Only the address in its low word changes, which saves a carry.
    low = T.uint32(descriptor) + T.uint32(offset // 16)
    return T.reinterpret("uint64", T.vector(low, T.uint32(descriptor >> 32)))


def multiply_with_wgmma(work: Multiplication, *, accumulates: bool) -> None:
    """Starts the product as one group, which must be waited for."""
    grid, team, a, b = work.grid, work.team, work.a, work.b
    bands, columns = work.sums.counts[0] // 2, work.sums.counts[1] * 4
    width = wgmma_columns(columns, b.dtype, 1 if b.has_depth_last else b.tile.panel_columns)
    wgmma = T.ptx[f"wgmma.mma_async.sync.aligned.m64n{width}k{work.step_depth}.{work.types}"]
    shared = [x for x in (a, b) if isinstance(x, SharedFactor)]
    options = [1, 1] * b.dtype.is_float
    options += [int(not factor.has_depth_last) for factor in shared if b.dtype.bits == 16]
    right = _descriptor(b, grid.first_column(team))
    if isinstance(a, SharedFactor):
        left = _descriptor(a, team.warp % grid.down // 4 * 64)
    else:
        a.pin()
    if accumulates:
        work.sums.pin()
    T.ptx.wgmma.fence.sync.aligned()
    with unrolled([work.steps, bands, columns], width) as (step, own_band, own_column):
        sums = [x for j in range(width // 8) for x in work.fragment(own_band, own_column // 8 + j)]
        band, column = work.first_band + own_band, work.first_column + own_column
        k = step * work.step_depth
        operands = (
            [_advanced(a, left, band * 16 * grid.down, k)]
            if isinstance(a, SharedFactor)
            else work.held_a(band, step)
        )
        adds = accumulates or step > 0
        wgmma(*sums, *operands, _advanced(b, right, column, k), adds, *options)
    T.ptx.wgmma.commit_group.sync.aligned()
