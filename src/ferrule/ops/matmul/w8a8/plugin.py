"""The plugin that rounds x to the 8-bit format of its weights."""

from __future__ import annotations

import math
from typing import Literal, cast

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import Condition, Examples, Index
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats, Epilogue, FloatTensor, any_floats
from ferrule.ops.matmul.plugin import MatmulShapes, example
from ferrule.ops.matmul.w8a8 import kernel
from ferrule.ops.matmul.w8a8.rounding import CODES, GROUP, LARGEST, LEAST_SCALE, round_x

_MOST_EXACT_DEPTH = 2**17 - 1  # A sum of this many products of int8 fits int32.


@ferrule.plugin(namespace="ferrule")
class W8A8MatmulPlugin(MatmulShapes):
    """alpha * x @ W^T + beta * c, with x rounded to FP8 or int8, as the weights W [N, K] are."""

    x = ferrule.Input(*DTYPES)
    c = ferrule.Input(*DTYPES, none_if_absent=False)
    weight: ferrule.Array[np.int8]  # Row by row.
    scales: ferrule.Array[np.float32]  # One for each block, or one for all.
    out_features: int
    in_features: int
    format: Literal["fp8", "int8"] = "fp8"
    group_size: int = 0  # A block's extent along K, or 0 for all of it,
    group_rows: int = 1  # and along N.
    activation_group_size: int = 0  # How many values of x share a scale: 128, or 0 for a token.
    activation_scale: float = 0.0  # For all of x. With 0, scales follow from its values.
    alpha: float = 1.0
    beta: float = 0.0
    output_dtype: Literal["", "float32", "float16", "bfloat16"] = ""  # By default, that of x.

    bits = 8

    @property
    def depth(self) -> int:
        return self.in_features

    @property
    def channels(self) -> int:
        return self.out_features

    @property
    def blocks_across(self) -> int:
        size = self.group_size
        return (size == 0) + (size > 0) * T.ceildiv(self.depth, T.max(size, 1))

    def validate(self) -> None:
        size, rows, stored = self.group_size, self.group_rows, self.activation_scale
        self._require_sizes()
        self._require_whole_rows()
        are_whole_groups = (size > 0) & (size % GROUP == 0) & (rows % GROUP == 0)
        ferrule.require(
            (rows > 0) & ((size == 0) | (are_whole_groups & (self.depth > 0))),
            f"a block is whole rows, or multiples of 128 x 128 weights; not {rows} x {size}",
        )
        wanted = T.ceildiv(self.channels, T.max(rows, 1)) * self.blocks_across
        ferrule.require(
            (self.scales.size == wanted) | (self.scales.size == 1),
            f"expected {wanted} scales or one, but got {self.scales.size}",
        )
        ferrule.require(
            (self.activation_group_size == 0) | (self.activation_group_size == GROUP),
            f"activation_group_size is 0 or 128, not {self.activation_group_size}",
        )
        is_usable = (stored >= LEAST_SCALE) & (stored < math.inf)
        ferrule.require(
            (stored == 0) | (is_usable & (self.activation_group_size == 0)),
            f"activation_scale is 0, or finite and from 2**-126 up with no groups; not {stored}",
        )

    @ferrule.prepare
    def codes(self) -> T.Buffer:
        n, k, weight = self.channels, self.depth, cast(T.Buffer, self.weight)
        codes = ferrule.workspace((T.ceildiv(k, GROUP), n, GROUP), CODES[self.format])
        for i in T.parallel(codes.size):
            group, channel, column = i // GROUP // n, i // GROUP % n, i % GROUP
            at = group * GROUP + column
            code = weight[channel * k + at] if at < k else T.int8(0)
            codes[group, channel, column] = T.reinterpret(codes.dtype, code)
        return codes

    @ferrule.prepare
    def scale_tables(self) -> tuple[T.Buffer, T.Buffer]:
        """For blocks of 128 x 128, and for channels. One of the two has only ones."""
        n, groups, scales = self.channels, T.ceildiv(self.depth, GROUP), cast(T.Buffer, self.scales)
        of_blocks = ferrule.workspace((T.ceildiv(n, GROUP), groups, 4), "float32")
        of_channels = ferrule.workspace((1, _padded(n)), "float32")
        for i in T.parallel(of_blocks.size):
            down, group = divmod(i // 4, groups)
            at = down * GROUP // self.group_rows * self.blocks_across
            at += group * GROUP // T.max(self.group_size, 1)
            of_blocks[down, group, i % 4] = scales[at % scales.size] if self.group_size else 1.0
        for channel in T.parallel(of_channels.size):
            at = channel // self.group_rows % scales.size
            of_channels[0, channel] = 1.0 if self.group_size else scales[at]
        return of_blocks, of_channels

    def enqueue(self, x: FloatTensor, c: FloatTensor, y: FloatTensor) -> None:
        tokens, n, groups = T.prod(x.shape[:-1]), self.channels, T.ceildiv(self.depth, GROUP)
        # The product's kernel adds a c of one row. Any other takes a pass of its own.
        epilogue = Epilogue(self, c, y)
        has_bias = self.beta != 0 and epilogue.c_rows == 1
        has_pass = self.beta != 0 and not has_bias
        bias = ferrule.workspace((1, _padded(n)), "float32")
        sums = ferrule.workspace((tokens * n * 4 if has_pass else 0,), "uint8")
        for first in tile.blocks(n if has_bias else 0, GROUP):
            channels = T.min(first + tile.arange(GROUP), n - 1)
            tile.store(bias, (0, first), tile.map(lambda i: epilogue.finish(0, i, 0.0), channels))

        in_groups = self.activation_group_size > 0
        codes = ferrule.workspace((tokens, groups * GROUP), CODES[self.format])
        rows = T.max(groups, 1) if in_groups else 1
        scales = ferrule.workspace((rows, _padded(tokens)), "float32")
        round_x(any_floats(x), self.depth, in_groups, self.activation_scale, codes, scales)

        of_blocks, of_channels = self.scale_tables
        alpha = 1.0 if has_pass else self.alpha
        result = _either(has_pass, AnyFloats(sums, 0), epilogue.y)
        problem = kernel.Problem(
            codes, scales, self.codes, of_blocks, of_channels, alpha, has_bias, bias, result
        )
        kernel.multiply(problem, in_groups or self.group_size > 0 or self.depth > _MOST_EXACT_DEPTH)
        for i in T.parallel(sums.size // 4):
            epilogue.store(i // n, i % n, sums.view("float32")[i])

    def reference(self, x: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        n, k = self.channels, self.depth
        blocks = np.arange(n)[:, None] // self.group_rows * int(self.blocks_across)
        blocks = blocks + np.arange(k) // (self.group_size or max(k, 1))
        weights = self.weight.view(CODES[self.format]).reshape(n, k).astype(np.float64)
        weights *= self.scales[blocks % max(self.scales.size, 1)]
        result: np.ndarray = self.alpha * (self._rounded(x) @ weights.T)
        if c is not None and self.beta:
            result += self.beta * c.astype(np.float64)
        return result.astype(self.output_dtype or x.dtype)

    def _rounded(self, x: np.ndarray) -> np.ndarray:
        dtype, size = CODES[self.format], self.activation_group_size or max(self.depth, 1)
        rounded = np.empty(x.shape)
        for k in range(0, self.depth, size):
            values = x[..., k : k + size].astype(np.float32)
            largest = abs(values).max(-1, keepdims=True)
            scales = np.maximum(largest / np.float32(LARGEST[dtype]), np.float32(LEAST_SCALE))
            scales[...] = self.activation_scale or scales
            scales[~np.isfinite(largest)] = np.nan
            scaled = values * (1 / scales)
            if dtype == "int8":
                codes = np.rint(scaled).clip(-128, 127)
            else:
                codes = scaled.clip(-448, 448).astype(dtype)
            rounded[..., k : k + size] = codes.astype(np.float64) * scales
        return rounded

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        """Ragged sizes with each kind of scale. Other numbers of rows are generated from these."""
        for dtype, format, block, scale, n, x_shape, c_shape in (
            ("float16", "fp8", None, "token", 40, (13, 272), (40,)),
            ("bfloat16", "fp8", (128, 128), "group", 136, (2, 3, 141), (2, 1, 136)),
            ("float32", "fp8", None, 0.01, 3, (1, 4141), None),
            ("bfloat16", "int8", None, "token", 72, (13, 200), None),
        ):
            matrix = rng.standard_normal((n, x_shape[-1]))
            weight = ferrule.quantize(matrix, format=format, block=block)
            fields, inputs = example(rng, weight, dtype, x_shape, c_shape)
            factors = {name: fields[name] for name in ("alpha", "beta") if c_shape}
            yield weight.plugin_for(format, scale)[1] | factors, inputs


def _padded(count: Index) -> Index:
    """A row of float32 is then plainly whole chunks of 16 bytes, as TMA needs."""
    return T.ceildiv(count, 4) * 4


def _either(condition: Condition, first: AnyFloats, second: AnyFloats) -> AnyFloats:
    size = T.Select(condition, first.raw.size, second.raw.size)
    raw = T.decl_buffer((size,), "uint8", data=T.Select(condition, first.raw.data, second.raw.data))
    return AnyFloats(raw, T.Select(condition, first.dtype_index, second.dtype_index))
