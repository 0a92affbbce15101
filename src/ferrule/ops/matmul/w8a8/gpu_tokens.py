"""Rounds whole tokens on a GPU. A CTA holds one in its registers, in the type that x has.

On tiles it would be held as float32, which takes more instructions and leaves fewer bytes on their
way from memory.
"""

from __future__ import annotations

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index, Numeric
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats
from ferrule.ops.matmul.w8a8.rounding import ROUNDER, boost, inverse, scale_for

_CHUNKS = 4  # Of 16 bytes, that a thread holds.
_MOST_WARPS = 16
_MOST_KEPT_BYTES = 16 << 20  # A larger x gives way in L2 to its codes, which are read next.


@T.inline
def round_tokens(
    x: AnyFloats, depth: Index, stored: Numeric, codes: T.Buffer, scales: T.Buffer
) -> None:
    row_bytes = depth * T.Select(x.dtype_index == 0, 4, 2)
    warps = T.int32(T.min(T.max(T.ceildiv(row_bytes, 32 * _CHUNKS * 16), 1), _MOST_WARPS))
    is_aligned = T.is_aligned(x.raw, 16) and row_bytes % 16 == 0
    tokens = codes.shape[0]
    T.device_entry()
    token, thread = T.cta_id([scales.shape[1]]), T.thread_id([32 * warps])
    maxima = T.alloc_buffer((_MOST_WARPS,), "int32", scope="shared")
    if ferrule.target().compute_capability >= 90:
        T.ptx.griddepcontrol.wait()
        T.ptx.griddepcontrol.launch_dependents()
    scale, policy = T.float32(0), T.uint64(0)
    if x.raw.size > _MOST_KEPT_BYTES:
        T.ptx["createpolicy.fractional.L2::evict_first.b64"](policy)
    else:
        T.ptx["createpolicy.fractional.L2::evict_normal.b64"](policy)
    for index, dtype in enumerate(DTYPES):
        if x.dtype_index == index and token < tokens:
            row = x.matrix(dtype, tokens, depth)[token, :]
            share = _Share(row, is_aligned, policy, codes[token, :], thread, warps)
            scale = share.round(stored, maxima)
    if thread == 0:
        scales[0, token] = scale


@T.meta_class
class _Share:
    """A thread's chunks of a token. One that is too long for the CTA takes several turns."""

    def __init__(
        self,
        row: T.Buffer,
        is_aligned: T.Value,
        policy: T.Value,
        codes: T.Buffer,
        thread: T.Value,
        warps: T.Value,
    ) -> None:
        self.row, self.is_aligned, self.policy, self.codes = row, is_aligned, policy, codes
        self.thread, self.warps, self.width = thread, warps, T.int32(codes.size)
        self.run = 4 if row.dtype == "float32" else 8
        self.chunks = T.alloc_local((_CHUNKS,), "uint32x4")

    def start(self, turn: Index, chunk: Index) -> T.Value:
        """A warp's chunks are adjacent, so their addresses differ by constants."""
        warp, lane = self.thread >> 5, self.thread & 31
        return (((turn * self.warps + warp) * _CHUNKS + chunk) * 32 + lane) * self.run

    @T.inline
    def load(self, turn: Index) -> None:
        row, depth = self.row, T.int32(self.row.shape[0])
        if self.is_aligned:
            for i in T.serial(_CHUNKS, unroll=True):
                at, words = self.start(turn, i), [T.local_scalar("uint32") for _ in range(4)]
                self.chunks[i] = 0
                if at < depth:
                    T.ptx["ld.global.L1::no_allocate.L2::cache_hint.v4.b32"](
                        *words, row.ptr_to([at]), self.policy
                    )
                    self.chunks[i] = T.vector(*words)
        else:
            for i in T.serial(_CHUNKS, unroll=True):
                places = [self.start(turn, i) + j for j in range(self.run)]
                values = [row[at] if at < depth else T.cast(0, row.dtype) for at in places]
                self.chunks[i] = T.reinterpret("uint32x4", T.vector(*values))

    @T.inline
    def largest(self) -> T.Value:
        """The bits of the largest magnitude, as a float32. Among integers NaN is the greatest."""
        mask = T.meta_var(0x7FFFFFFF if self.run == 4 else 0x7FFF7FFF)
        high, low = T.uint32(0), T.uint32(0)
        for i in T.serial(_CHUNKS, unroll=True):
            words = self.chunks[i] & mask
            high = T.max(T.max(T.max(T.max(high, words[0]), words[1]), words[2]), words[3])
            words <<= 16
            low = T.max(T.max(T.max(T.max(low, words[0]), words[1]), words[2]), words[3])
        if self.run == 4:
            return T.int32(high)
        top = T.reinterpret(self.row.dtype, T.uint16(T.max(high, low) >> 16))
        return T.reinterpret("int32", T.float32(top)) & 0x7FFFFFFF

    @T.inline
    def store(self, turn: Index, scale: T.Value, is_usual: bool) -> None:
        """With a usual scale, nothing needs a boost or has to be clamped."""
        factor, dtype = inverse(scale), self.codes.dtype
        for i in T.serial(_CHUNKS, unroll=True):
            values = T.cast(
                T.reinterpret(f"{self.row.dtype}x{self.run}", self.chunks[i]), f"float32x{self.run}"
            )
            if not is_usual:
                values *= boost(scale)
            values *= factor
            if dtype == "int8" and not is_usual:
                values = T.min(T.max(values, -128.0), 127.0)
            words = [
                _four_codes([values[j + k] for k in range(4)], dtype) for j in range(0, self.run, 4)
            ]
            at = self.start(turn, i)
            if at < self.width:
                self.codes.vstore(
                    [at],
                    T.reinterpret(
                        f"{dtype}x{self.run}", T.vector(*words) if words[1:] else words[0]
                    ),
                )

    @T.inline
    def round(self, stored: Numeric, maxima: T.Buffer) -> T.Value:
        """It goes along the token for its scale, and back to round it."""
        last = T.max(self.width - 1, 0) // (_MOST_WARPS * 32 * _CHUNKS * self.run)
        largest, scale = T.int32(0), T.float32(0)
        for step in T.serial(2 * last + 1, unroll=False):
            turn = last - abs(step - last)
            self.load(turn)
            if step <= last:
                largest = T.max(largest, self.largest())
            if step == last:
                scale = scale_for(self.of_cta(largest, maxima), stored, self.codes.dtype)
            if step < last:
                pass
            elif boost(scale) == 1 and (self.codes.dtype != "int8" or stored == 0):
                self.store(turn, scale, True)
            else:
                self.store(turn, scale, False)
        return scale

    @T.inline
    def of_cta(self, own: T.Value, maxima: T.Buffer) -> T.Value:
        lane, largest = self.thread & 31, T.int32(0)
        T.ptx.redux.sync.max.s32(largest, own, 0xFFFFFFFF)
        if lane == 0:
            maxima[self.thread >> 5] = largest
        T.cuda.cta_sync()
        T.ptx.redux.sync.max.s32(largest, maxima[T.min(lane, self.warps - 1)], 0xFFFFFFFF)
        return largest


@T.inline
def _four_codes(values: list[T.Value], dtype: str) -> T.Value:
    if dtype == "int8":
        a, b, c, d = [T.reinterpret("uint32", value + ROUNDER) for value in values]
        return _bytes(_bytes(a, b, 0x40), _bytes(c, d, 0x40), 0x5410)
    if ferrule.target().compute_capability < 89:
        return T.reinterpret("uint32", T.cast(T.vector(*values), f"{dtype}x4"))
    low, high = T.uint16(0), T.uint16(0)
    T.ptx["cvt.rn.satfinite.e4m3x2.f32"](low, values[1], values[0])
    T.ptx["cvt.rn.satfinite.e4m3x2.f32"](high, values[3], values[2])
    return T.reinterpret("uint32", T.vector(low, high))


@T.inline
def _bytes(first: T.Value, second: T.Value, selector: int) -> T.Value:
    word = T.uint32(0)
    T.ptx.prmt.b32(word, first, second, selector)
    return word
