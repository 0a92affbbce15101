"""The plugin for FP8 and FP4 weights."""

from __future__ import annotations

from typing import Literal

import ml_dtypes
import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Examples
from ferrule.ops.matmul.epilogue import DTYPES
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.plugin import Matmul, StatedShapes, example, unpacked
from ferrule.ops.matmul.stored import FLOAT_CODES, FLOAT_SPANS, StoredFloats


@ferrule.plugin(namespace="ferrule")
class FloatQuantizedMatmulPlugin(StatedShapes, Matmul):
    """alpha * x @ W^T + beta * c, for FP8 or FP4 weights W of shape [N, K]."""

    x = ferrule.Input(*DTYPES)
    c = ferrule.Input(*DTYPES, none_if_absent=False)
    weight: ferrule.Array[np.int8]  # Row by row. With 4 bits, each row starts on a byte.
    # One for each block, or one for all. With 8-bit scales, one for each row, or one for all.
    scales: ferrule.Array[np.float32]
    out_features: int
    in_features: int
    # The bits of a scale for each block, in at most one of these.
    e4m3_scales: ferrule.Array[np.int8] = ferrule.field(default=())
    e8m0_scales: ferrule.Array[np.int8] = ferrule.field(default=())
    bits: Literal[8, 4] = 8  # E4M3 or E2M1.
    group_size: int = 0  # A block's extent along K, or 0 for all of it,
    group_rows: int = 1  # and along N.
    alpha: float = 1.0
    beta: float = 0.0
    output_dtype: Literal["", "float32", "float16", "bfloat16"] = ""  # By default, that of x.

    def validate(self) -> None:
        n, k, group_size, scales = self.channels, self.depth, self.group_size, self.scales.size
        self._require_sizes()
        self._require_whole_rows()
        span = FLOAT_SPANS[self.bits]
        ferrule.require(
            (group_size == 0) | ((group_size > 0) & (group_size % span == 0) & (k > 0)),
            f"group_size is 0, or a multiple of {span} if there are weights; not {group_size}",
        )
        ferrule.require(self.group_rows > 0, f"group_rows is positive, not {self.group_rows}")
        down = T.ceildiv(n, T.max(self.group_rows, 1))
        across = (group_size == 0) + (group_size > 0) * T.ceildiv(k, T.max(group_size, 1))
        e4m3, e8m0 = self.e4m3_scales.size, self.e8m0_scales.size
        ferrule.require(e4m3 * e8m0 == 0, "there are both e4m3_scales and e8m0_scales")
        ferrule.require(
            (e4m3 + e8m0 == 0) | (e4m3 + e8m0 == down * across),
            f"expected {down} x {across} scales of 8 bits, but got {e4m3 + e8m0}",
        )
        wanted = (e4m3 + e8m0 == 0) * down * across + (e4m3 + e8m0 > 0) * n
        ferrule.require(
            (scales == wanted) | (scales == 1),
            f"expected {wanted} float32 scales or one, but got {scales}",
        )

    def stored(self) -> StoredFloats:
        return StoredFloats(self)

    @ferrule.prepare
    def float16_weights(self) -> T.Buffer:
        return fragments.pack_weights(self.stored(), "float16")

    @ferrule.prepare
    def bfloat16_weights(self) -> T.Buffer:
        return fragments.pack_weights(self.stored(), "bfloat16")

    def packed_for(self, dtype: str) -> T.Buffer:
        packed: T.Buffer = self.float16_weights if dtype == "float16" else self.bfloat16_weights
        return packed

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        """Ragged sizes in each format. Other numbers of rows are generated from these."""
        for dtype, format, block, n, x_shape, c_shape in (
            ("float16", "fp8", None, 40, (13, 272), None),
            ("float16", "fp8", (16, 64), 20, (20, 141), None),
            ("float16", "fp8", None, 3, (2, 0), None),
            ("bfloat16", "nvfp4", None, 72, (13, 400), (72,)),
            ("bfloat16", "mxfp4", None, 17, (2, 3, 77), (2, 1, 17)),
        ):
            matrix = rng.standard_normal((n, x_shape[-1]))
            weight = ferrule.quantize(matrix, format=format, block=block)
            yield example(rng, weight, dtype, x_shape, c_shape)

    def _dequantized(self) -> np.ndarray:
        n, k = self.channels, self.depth
        codes = unpacked(self.weight, (n, k), self.bits).view(FLOAT_CODES[self.bits])
        groups = np.arange(k) // (self.group_size or max(k, 1))
        blocks = np.arange(n)[:, None] // self.group_rows * (groups.max(initial=0) + 1) + groups
        scales = self.scales.astype(np.float64)
        for array, dtype in (
            (self.e4m3_scales, ml_dtypes.float8_e4m3fn),
            (self.e8m0_scales, ml_dtypes.float8_e8m0fnu),
        ):
            if array.size:
                factors = array.view(dtype).astype(np.float64)[blocks] * scales[:, None]
                return np.asarray(codes.astype(np.float64) * factors)
        return np.asarray(codes.astype(np.float64) * scales[blocks % max(scales.size, 1)])
