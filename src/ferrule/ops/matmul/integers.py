"""The plugin for int8 and int4 weights."""

from __future__ import annotations

from typing import Literal

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Examples
from ferrule.ops.matmul.epilogue import DTYPES
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.plugin import Matmul, example, unpacked
from ferrule.ops.matmul.stored import StoredIntegers

_SMALLEST_GROUP = 16


@ferrule.plugin(namespace="ferrule")
class QuantizedMatmulPlugin(Matmul):
    """alpha * x @ W^T + beta * c, for int8 or int4 weights W of shape [N, K]."""

    x = ferrule.Input(*DTYPES)
    c = ferrule.Input(*DTYPES, none_if_absent=False)
    weight: ferrule.Array[np.int8]  # Row by row. With 4 bits, each row starts on a byte.
    scales: ferrule.Array[np.float32]  # [N, groups], or one for all.
    # Unsigned, and so are the codes then.
    zero_points: ferrule.Array[np.int8] = ferrule.field(default=())
    bits: Literal[8, 4] = 8
    group_size: int = 0  # 0 makes a whole row one group.
    in_features: int = 0  # K. With 0 it follows from N = len(scales).
    alpha: float = 1.0
    beta: float = 0.0
    output_dtype: Literal["", "float32", "float16", "bfloat16"] = ""  # By default, that of x.
    int8_activations: bool = False  # Lets a CPU round x to int8, in runs of up to 128 along K.

    # Shape rules use these two as well as host code does, so they select by multiplying, not `if`.
    @property
    def depth(self) -> int:
        implied = self.weight.size // T.max(self.scales.size, 1) * (8 // self.bits)
        return self.in_features + (self.in_features == 0) * implied

    @property
    def channels(self) -> int:
        row_bytes = T.max(T.ceildiv(self.in_features * self.bits, 8), 1)
        return (self.in_features == 0) * self.scales.size + (self.in_features > 0) * (
            self.weight.size // row_bytes
        )

    def validate(self) -> None:
        n, k, group_size, scales = self.channels, self.depth, self.group_size, self.scales.size
        self._require_sizes()
        ferrule.require(
            (group_size == 0) | ((group_size >= _SMALLEST_GROUP) & (self.in_features > 0)),
            f"group_size is 0, or from {_SMALLEST_GROUP} up together with in_features; not "
            f"{group_size}",
        )
        self._require_whole_rows()
        groups = (group_size == 0) + (group_size > 0) * T.ceildiv(k, T.max(group_size, 1))
        ferrule.require(
            (scales == n * groups) | (scales == 1),
            f"expected {n} x {groups} scales or one, but got {scales}",
        )
        ferrule.require(
            (self.zero_points.size == 0) | (self.zero_points.size == scales),
            f"there are {scales} scales, but {self.zero_points.size} zero points",
        )

    def stored(self) -> StoredIntegers:
        return StoredIntegers(self)

    def rounds_x(self) -> bool:
        return self.int8_activations

    @ferrule.prepare
    def packed_weights(self) -> T.Buffer:
        return fragments.pack_weights(self.stored(), "float16")

    def packed_for(self, dtype: str) -> T.Buffer:
        packed: T.Buffer = self.packed_weights
        return packed

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        """Ragged sizes in each format. Other numbers of rows are generated from these."""
        for dtype, bits, group_size, symmetric, n, x_shape, c_shape in (
            ("float16", 8, None, True, 40, (13, 272), None),
            ("float16", 8, 64, True, 8, (20, 128), None),
            ("float16", 8, 32, True, 20, (3, 64), None),
            ("float16", 8, 32, False, 8, (40, 128), None),
            ("float16", 8, 16, False, 7, (2, 77), None),
            ("float16", 8, 24, False, 7, (2, 77), None),
            ("bfloat16", 4, 128, False, 72, (13, 400), (72,)),
            ("bfloat16", 4, None, True, 17, (2, 3, 512), (2, 1, 17)),
            ("bfloat16", 4, 32, True, 24, (9, 64), (24,)),
            ("float32", 4, 32, True, 40, (3, 272), None),
            ("float32", 4, 24, False, 9, (3, 33), None),
        ):
            matrix = rng.standard_normal((n, x_shape[-1]))
            weight = ferrule.quantize(matrix, bits, group_size, symmetric)
            yield example(rng, weight, dtype, x_shape, c_shape)

    @property
    def tolerance(self) -> float:
        """For `ferrule check`. The reference keeps x exact, as a device is free to."""
        return 0.05 if self.int8_activations else 0.0

    def _dequantized(self) -> np.ndarray:
        n, k, has_points = self.channels, self.depth, self.zero_points.size > 0
        weights = unpacked(self.weight, (n, k), self.bits).astype(np.float64)
        if not has_points:  # The codes are in two's complement.
            weights -= (weights >= 2 ** (self.bits - 1)) * 2**self.bits
        groups = np.arange(k) // (self.group_size or max(k, 1))
        positions = (np.arange(n)[:, None] * (groups.max(initial=0) + 1) + groups) % max(
            self.scales.size, 1
        )
        if has_points:
            weights -= self.zero_points.view(np.uint8)[positions]
        return np.asarray(weights * self.scales[positions])
