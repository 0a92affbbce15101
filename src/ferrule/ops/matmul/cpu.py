"""The kernel for CPUs.

Weights lie in panels of a few vectors of channels, with K running down each panel. A lane owns a
channel, so there are no sums across lanes, and each activation is broadcast.
"""

from __future__ import annotations

from typing import Any

import ferrule
from ferrule import lang as T
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.stored import StoredWeights

_TOKEN_TILE = 6  # With the panel's width, as many sums as the registers hold.
_TOKENS_PER_TASK = 16 * _TOKEN_TILE


def _panel_shape() -> tuple[int, int]:
    """The vectors in a panel's row, and the lanes in each."""
    target = ferrule.target()
    return 4 if target.arch in ("x86-64-v4", "aarch64") else 2, target.vector_bytes // 4


@T.inline
def pack_panels(stored: StoredWeights) -> tuple[Any, Any]:
    """The signed codes, and for each group of each panel its scales and zero points.

    With 4 bits, a byte's halves belong to the same lane of two adjacent vectors.
    """
    vectors, lanes = _panel_shape()
    width, per_byte = vectors * lanes, 8 // stored.bits
    panels = T.ceildiv(stored.channels, width)
    codes = ferrule.workspace((panels, stored.depth, vectors // per_byte, lanes), "int8")
    factors = ferrule.workspace((panels, stored.groups, 2, vectors, lanes), "float32")
    for panel in T.parallel(panels):
        # The last panel is padded with copies of the last channel.
        for k, vector, lane in T.grid(stored.depth, vectors // per_byte, lanes):
            first = panel * width + vector * per_byte * lanes + lane
            parts = [
                stored.code(T.min(first + i * lanes, stored.channels - 1), k)
                for i in range(per_byte)
            ]
            codes[panel, k, vector, lane] = (
                parts[0] - 128 if stored.bits == 8 else parts[0] | (parts[1] ^ 8) << 4
            )
        for group, vector, lane in T.grid(stored.groups, vectors, lanes):
            channel = T.min(panel * width + vector * lanes + lane, stored.channels - 1)
            # A byte's high half is used where it lies, so it counts 16 times.
            is_high = per_byte == 2 and vector % 2 == 1
            point = stored.zero_point(channel, group) - (128 if per_byte == 1 else 8 * is_high)
            factors[panel, group, 0, vector, lane] = stored.scale(channel, group) / (
                16.0 if is_high else 1.0
            )
            factors[panel, group, 1, vector, lane] = point * (16 if is_high else 1)
    return codes, factors


@T.inline
def multiply_on_cpu(
    x: Any, panels: tuple[Any, Any], stored: StoredWeights, epilogue: Epilogue
) -> None:
    codes, factors = panels
    vectors, lanes = _panel_shape()
    floats, width = f"float32x{lanes}", vectors * lanes
    tokens, depth, group_size = x.shape[0], stored.depth, stored.group_size
    activations = _as_float32(x)

    def weights_at(panel: Any, k: Any) -> Any:
        loaded = [
            codes.vload([panel, k, i, 0], f"int8x{lanes}")
            for i in range(vectors * stored.bits // 8)
        ]
        if stored.bits == 8:
            return [T.cast(vector, floats) for vector in loaded]
        wide = [T.cast(vector, f"int32x{lanes}") for vector in loaded]
        return [T.cast(vector & mask, floats) for vector in wide for mask in (15, -16)]

    def add_group(
        results: Any, panel: Any, group: Any, first: Any, count: Any, has_offsets: Any
    ) -> None:
        sums = T.alloc_local((count, vectors), floats)
        for j in T.unroll(sums.size):
            sums.view(-1)[j] = 0.0
        offsets = [factors.vload([panel, group, 1, i, 0], floats) for i in range(vectors)]
        for k in range(group * group_size, T.min((group + 1) * group_size, depth)):
            weights = [
                w - offset if has_offsets else w
                for w, offset in zip(weights_at(panel, k), offsets, strict=True)
            ]
            for token in T.unroll(count):
                value = T.Broadcast(activations[first + token, k], lanes)
                for i in T.unroll(vectors):
                    sums[token, i] = T.fma(value, weights[i], sums[token, i])
        for i in T.unroll(vectors):
            scales = factors.vload([panel, group, 0, i, 0], floats)
            for token in T.unroll(count):
                results[token, i] = T.fma(sums[token, i], scales, results[token, i])

    for task in T.parallel(codes.shape[0] * T.ceildiv(tokens, _TOKENS_PER_TASK)):
        chunk, panel = divmod(task, codes.shape[0])
        first, stop = chunk * _TOKENS_PER_TASK, T.min((chunk + 1) * _TOKENS_PER_TASK, tokens)
        while first < stop:
            left = stop - first
            count = _TOKEN_TILE if left >= _TOKEN_TILE else 4 if left >= 4 else T.min(left, 2)
            results = T.alloc_local((_TOKEN_TILE, vectors), floats)
            for j in range(count * vectors):
                results.view(-1)[j] = 0.0
            for group in range(stored.groups):
                for size in (_TOKEN_TILE, 4, 2, 1):
                    if count == size:
                        if stored.bits == 4 or stored.has_zero_points:
                            add_group(results, panel, group, first, size, True)
                        else:
                            add_group(results, panel, group, first, size, False)
            for token, column in T.grid(count, T.min(stored.channels - panel * width, width)):
                epilogue.store(
                    first + token, panel * width + column, results.view("float32")[token, column]
                )
            first += count


@T.inline
def _as_float32(x: Any) -> Any:
    if x.dtype == "float32":
        return x
    wide = ferrule.workspace(x.shape)
    for token in T.parallel(x.shape[0]):
        for k in range(x.shape[1]):
            wide[token, k] = x[token, k]
    return wide
