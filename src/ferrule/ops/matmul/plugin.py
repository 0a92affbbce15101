"""The quantized matmul's fields, shapes and choice of kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import ml_dtypes
import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Examples, InputSpec
from ferrule.ops.matmul.cpu import kernel as cpu
from ferrule.ops.matmul.cpu import panels as cpu_panels
from ferrule.ops.matmul.epilogue import DTYPES, Epilogue, FloatTensor
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.cuda_cores import multiply_in_float32
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.hopper import choice as hopper
from ferrule.ops.matmul.mma.streaming import multiply_streaming
from ferrule.ops.matmul.stored import StoredWeights

_MOST_FEATURES = 1 << 26  # Offsets within a tile of weights then fit 32 bits.
_SMALLEST_GROUP = 16


def _has_16_bit_activations(
    plugin: QuantizedMatmulPlugin, x: InputSpec, c: InputSpec | None = None
) -> bool:
    return x.dtype != "float32"


@ferrule.plugin(namespace="ferrule")
class QuantizedMatmulPlugin:
    """alpha * x @ W^T + beta * c, for int8 or int4 weights W of shape [N, K]."""

    x = ferrule.Input(*DTYPES)
    c = ferrule.Input(*DTYPES)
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
        ferrule.require(
            (k >= 0) & (k <= _MOST_FEATURES) & (n <= _MOST_FEATURES),
            f"N and K are from 0 to 2**26, not {n} and {k}",
        )
        ferrule.require(
            (group_size == 0) | ((group_size >= _SMALLEST_GROUP) & (self.in_features > 0)),
            f"group_size is 0, or from {_SMALLEST_GROUP} up together with in_features; not "
            f"{group_size}",
        )
        ferrule.require(
            self.weight.size == n * T.ceildiv(k * self.bits, 8),
            f"weight has {self.weight.size} bytes, which is not {n} rows of {k} {self.bits}-bit "
            "weights",
        )
        groups = (group_size == 0) + (group_size > 0) * T.ceildiv(k, T.max(group_size, 1))
        ferrule.require(
            (scales == n * groups) | (scales == 1),
            f"expected {n} x {groups} scales or one, but got {scales}",
        )
        ferrule.require(
            (self.zero_points.size == 0) | (self.zero_points.size == scales),
            f"there are {scales} scales, but {self.zero_points.size} zero points",
        )

    def outputs(self, x: InputSpec, c: InputSpec | None = None) -> ferrule.TensorSpec:
        ferrule.require(
            x.shape[-1] == self.depth,
            f"x has shape {x.shape}, but the weights take a last axis of {self.depth}",
        )
        if c is None:
            ferrule.require(self.beta == 0, f"beta is {self.beta}, but there is no c")
        else:
            problem = f"c {c.shape} does not broadcast to x {x.shape} with N = {self.channels}"
            ferrule.require(c.ndim <= x.ndim, problem)
            for axis in range(-c.ndim, 0):
                extent = self.channels if axis == -1 else x.shape[axis]
                ferrule.require((c.shape[axis] == 1) | (c.shape[axis] == extent), problem)
        return ferrule.TensorSpec(x.shape[:-1] + (self.channels,), self.output_dtype or x.dtype)  # noqa: RUF005

    @ferrule.prepare
    def panels(self) -> tuple[T.Buffer, T.Buffer, T.Buffer]:
        return cpu_panels.pack_panels(StoredWeights(self))

    @ferrule.prepare
    def packed_weights(self) -> T.Buffer:
        return fragments.pack_weights(StoredWeights(self))

    @ferrule.prepare
    def float16_scales(self) -> tuple[T.Buffer, T.Buffer]:
        return fragments.split_scales(StoredWeights(self), "float16")

    @ferrule.prepare
    def bfloat16_scales(self) -> tuple[T.Buffer, T.Buffer]:
        return fragments.split_scales(StoredWeights(self), "bfloat16")

    @ferrule.prepare
    def float32_tables(self) -> T.Buffer:
        return fragments.group_tables(StoredWeights(self), None, "float32")

    def enqueue(self, x: T.Buffer, c: FloatTensor | None, y: FloatTensor) -> None:
        self._multiply(x, c, y, hopper.multiply)

    @ferrule.tactic(100, device="cuda", compute_capability=(90, 90), when=_has_16_bit_activations)
    def square_wgmma_tiles(self, x: T.Buffer, c: FloatTensor | None, y: FloatTensor) -> None:
        self._multiply(x, c, y, partial(hopper.multiply_in_waves, choices=(hopper.SQUARE,)))

    @ferrule.tactic(101, device="cuda", compute_capability=(90, 90), when=_has_16_bit_activations)
    def wide_wgmma_tiles(self, x: T.Buffer, c: FloatTensor | None, y: FloatTensor) -> None:
        self._multiply(x, c, y, partial(hopper.multiply_in_waves, choices=(hopper.WIDE,)))

    @ferrule.tactic(102, device="cuda", compute_capability=(90, 90), when=_has_16_bit_activations)
    def narrow_mma_tiles(self, x: T.Buffer, c: FloatTensor | None, y: FloatTensor) -> None:
        self._multiply(x, c, y, hopper.multiply_in_narrow_tiles, fragments.TILE_K)

    def _multiply(
        self,
        x: T.Buffer,
        c: FloatTensor | None,
        y: FloatTensor,
        on_hopper: Callable[[GpuProblem], None],
        row_multiple: int = 8,
    ) -> None:
        stored, epilogue = StoredWeights(self), Epilogue(self, c, y)
        rows = x.view(T.prod(x.shape[:-1]), x.shape[-1])
        target = ferrule.target()
        if target.device == "cpu":
            cpu.multiply_on_cpu(rows, self.panels, stored, epilogue, self.int8_activations)
            return
        is_readable = x.dtype == "float32" or T.is_aligned(x, 16)
        if target.compute_capability >= 80 and stored.has_spans_of(16) and is_readable:
            problem = GpuProblem(self, rows, epilogue, row_multiple)
            if target.arch != "sm_90a":
                multiply_streaming(problem)
                return
            if hopper.is_possible(problem):
                on_hopper(problem)
                return
        multiply_in_float32(rows, self.packed_weights, stored, epilogue)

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
            fields = ferrule.quantize(
                rng.standard_normal((n, x_shape[-1])), bits, group_size, symmetric
            ).fields()
            shapes = (x_shape, c_shape) if c_shape else (x_shape,)
            element = getattr(ml_dtypes, dtype, dtype)
            inputs = tuple(rng.standard_normal(shape).astype(element) for shape in shapes)
            yield fields | ({"alpha": 0.5, "beta": 2.0} if c_shape else {}), inputs

    @property
    def tolerance(self) -> float:
        """For `ferrule check`. The reference keeps x exact, as a device is free to."""
        return 0.05 if self.int8_activations else 0.0

    def reference(self, x: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        n, k, has_points = self.channels, self.depth, self.zero_points.size > 0
        stored = self.weight.view(np.uint8).reshape(n, -(-k * self.bits // 8))
        bit = np.arange(k) * self.bits
        weights = (stored[:, bit // 8] >> (bit % 8).astype(np.uint8) & 2**self.bits - 1).astype(
            np.float64
        )
        if not has_points:  # The codes are in two's complement.
            weights -= (weights >= 2 ** (self.bits - 1)) * 2**self.bits
        groups = np.arange(k) // (self.group_size or max(k, 1))
        positions = (np.arange(n)[:, None] * (groups.max(initial=0) + 1) + groups) % max(
            self.scales.size, 1
        )
        if has_points:
            weights -= self.zero_points.view(np.uint8)[positions]
        result: np.ndarray = self.alpha * (
            x.astype(np.float64) @ (weights * self.scales[positions]).T
        )
        if c is not None and self.beta:
            result += self.beta * c.astype(np.float64)
        return result.astype(self.output_dtype or x.dtype)
