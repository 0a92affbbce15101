"""The plugin that rounds x to the 8-bit format of its weights."""

from __future__ import annotations

import math
from typing import Literal, cast

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import Condition, Examples
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats, Epilogue, FloatTensor, any_floats
from ferrule.ops.matmul.plugin import StatedShapes, example
from ferrule.ops.matmul.w8a8 import gpu_tokens, kernel, rounding
from ferrule.ops.matmul.w8a8.rounding import (
    BOOST,
    CODES,
    GROUP,
    LARGEST,
    LEAST_NORMAL,
    LEAST_SUBNORMAL,
)
from ferrule.ops.matmul.w8a8.scales import padded, take_out_token_scales, weight_tables

_MOST_EXACT_DEPTH = 2**17 - 1  # A sum of this many products of int8 fits int32.


@ferrule.plugin(namespace="ferrule")
class W8A8MatmulPlugin(StatedShapes):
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
        is_usable = (stored >= LEAST_NORMAL) & (stored < math.inf)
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
    def scale_tables(self) -> tuple[T.Buffer, T.Buffer, T.Buffer]:
        shape, block = (self.channels, self.depth), (self.group_rows, self.group_size)
        return weight_tables(cast(T.Buffer, self.scales), shape, block, self.alpha)

    def enqueue(self, x: FloatTensor, c: FloatTensor, y: FloatTensor) -> None:
        tokens, n, groups = T.prod(x.shape[:-1]), self.channels, T.ceildiv(self.depth, GROUP)
        # The product's kernel adds a c of one row. Any other takes a pass of its own.
        epilogue = Epilogue(self, c, y, applies_alpha=False)  # That is among the scales.
        has_bias = self.beta != 0 and epilogue.c_rows == 1
        has_pass = self.beta != 0 and not has_bias
        bias = ferrule.workspace((1, padded(n)), "float32")
        sums = ferrule.workspace((tokens * n * 4 if has_pass else 0,), "uint8")
        for first in tile.blocks(n if has_bias else 0, GROUP):
            channels = T.min(first + tile.arange(GROUP), n - 1)
            tile.store(bias, (0, first), tile.map(lambda i: epilogue.finish(0, i, 0.0), channels))

        in_groups, in_blocks = self.activation_group_size > 0, self.group_size > 0
        is_cpu = T.meta_var(ferrule.target().device == "cpu")  # It always multiplies in groups.
        has_groups = is_cpu or in_groups or in_blocks or self.depth > _MOST_EXACT_DEPTH
        has_both = has_groups and not in_blocks
        codes = ferrule.workspace((tokens, groups * GROUP), CODES[self.format])
        rows = T.max(groups, 1) if in_groups else 1
        scales = ferrule.workspace((rows + has_both, padded(tokens)), "float32")
        of_groups, of_tokens = scales[:rows, :], scales[scales.shape[0] - 1 :, :][:1, :]
        if in_groups:
            ferrule.on_demand(rounding.round_groups, any_floats(x), self.depth, codes, of_groups)
        else:
            round_tokens = T.meta_var((rounding if is_cpu else gpu_tokens).round_tokens)
            stored = self.activation_scale
            ferrule.on_demand(round_tokens, any_floats(x), self.depth, stored, codes, of_groups)
        if has_both:
            ferrule.on_demand(take_out_token_scales, scales)

        result = _either(has_pass, AnyFloats(sums, 0), epilogue.y)
        of_blocks, of_channels, has_rest = self.scale_tables
        problem = kernel.Problem(
            codes,
            of_groups,
            not in_blocks,
            of_tokens,
            self.codes,
            of_blocks,
            of_channels,
            has_rest,
            has_bias,
            bias,
            result,
        )
        kernel.multiply(problem, has_groups)
        for i in T.parallel(sums.size // 4):
            epilogue.store(i // n, i % n, sums.view("float32")[i])

    @property
    def tolerance(self) -> float:
        """For `ferrule check`. Hopper cuts each product of FP8 13 bits below the largest."""
        return 2.0**-9 if self.format == "fp8" else 0.0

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
            scales = largest / np.float32(LARGEST[dtype])
            scales[scales < LEAST_NORMAL] += np.float32(LEAST_SUBNORMAL)
            scales[...] = self.activation_scale or scales
            scales[~np.isfinite(largest)] = np.nan
            boosts = np.where(scales < LEAST_NORMAL, BOOST, 1).astype(np.float32)
            scaled = values * boosts * (1 / (scales * boosts))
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
            ("bfloat16", "fp8", None, "group", 8, (3, 141), (8,)),
            ("float32", "fp8", None, 0.01, 3, (1, 4141), None),
            ("bfloat16", "int8", None, "token", 72, (13, 200), None),
        ):
            matrix = rng.standard_normal((n, x_shape[-1]))
            weight = ferrule.quantize(matrix, format=format, block=block)
            fields, inputs = example(rng, weight, dtype, x_shape, c_shape)
            factors = {name: fields[name] for name in ("alpha", "beta") if c_shape}
            yield weight.plugin_for(format, scale)[1] | factors, inputs


def _either(condition: Condition, first: AnyFloats, second: AnyFloats) -> AnyFloats:
    size = T.Select(condition, first.raw.size, second.raw.size)
    raw = T.decl_buffer((size,), "uint8", data=T.Select(condition, first.raw.data, second.raw.data))
    return AnyFloats(raw, T.Select(condition, first.dtype_index, second.dtype_index))
