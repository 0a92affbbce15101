"""What the quantized matmul's plugins share: their shapes, and the choice of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, InputSpec
from ferrule.ops.matmul.cpu import kernel as cpu
from ferrule.ops.matmul.cpu import panels as cpu_panels
from ferrule.ops.matmul.epilogue import Epilogue, FloatTensor
from ferrule.ops.matmul.gpu import fragments, tables
from ferrule.ops.matmul.gpu.cuda_cores import multiply_in_float32
from ferrule.ops.matmul.gpu.problem import GpuProblem, TokenTiles
from ferrule.ops.matmul.hopper import choice as hopper
from ferrule.ops.matmul.mma import choice as mma
from ferrule.ops.matmul.stored import StoredWeights

_MOST_FEATURES = 1 << 26  # Offsets within a tile of weights then fit 32 bits.


def _has_16_bit_activations(plugin: Matmul, x: InputSpec, c: InputSpec | None = None) -> bool:
    return x.dtype != "float32"


def _is_plain_bfloat16(plugin: Matmul, x: InputSpec, c: InputSpec | None = None) -> bool:
    return x.dtype == "bfloat16" and c is None


class MatmulShapes:
    """The shape rule, for a plugin that has these fields."""

    if TYPE_CHECKING:  # Annotations that ran would become the plugins' first fields.
        weight: ferrule.Array[np.int8]
        bits: int
        alpha: float
        beta: float
        output_dtype: str

        @property
        def channels(self) -> int: ...
        @property
        def depth(self) -> int: ...

    def _require_sizes(self) -> None:
        n, k = self.channels, self.depth
        ferrule.require(
            (k >= 0) & (k <= _MOST_FEATURES) & (n >= 0) & (n <= _MOST_FEATURES),
            f"N and K are from 0 to 2**26, not {n} and {k}",
        )

    def _require_whole_rows(self) -> None:
        n, k = self.channels, self.depth
        ferrule.require(
            self.weight.size == n * T.ceildiv(k * self.bits, 8),
            f"weight has {self.weight.size} bytes, which is not {n} rows of {k} {self.bits}-bit "
            "weights",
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


class StatedShapes(MatmulShapes):
    """For a plugin that has N and K among its fields."""

    if TYPE_CHECKING:
        out_features: int
        in_features: int

    @property
    def channels(self) -> int:
        return self.out_features

    @property
    def depth(self) -> int:
        return self.in_features


class Matmul(MatmulShapes):
    """A plugin adds its inputs and fields, and says how its weights are read and packed."""

    if TYPE_CHECKING:

        def stored(self) -> StoredWeights: ...
        def packed_for(self, dtype: str) -> T.Buffer: ...
        def _dequantized(self) -> np.ndarray: ...

    def rounds_x(self) -> bool:
        """Whether a CPU may round x to int8."""
        return False

    @ferrule.prepare
    def panels(self) -> tuple[T.Buffer, ...]:
        return cpu_panels.pack_panels(self.stored())

    @ferrule.prepare
    def float16_scales(self) -> tables.SplitScales:
        return tables.split_scales(self.stored(), "float16")

    @ferrule.prepare
    def bfloat16_scales(self) -> tables.SplitScales:
        return tables.split_scales(self.stored(), "bfloat16")

    @ferrule.prepare
    def float32_tables(self) -> T.Buffer:
        return tables.group_tables(self.stored(), "float32")

    def enqueue(self, x: T.Buffer, c: FloatTensor, y: FloatTensor) -> None:
        self._multiply(x, c, y, hopper.multiply)

    @ferrule.tactic(100, device="cuda", compute_capability=(90, 90), when=_has_16_bit_activations)
    def square_wgmma_tiles(self, x: T.Buffer, c: FloatTensor, y: FloatTensor) -> None:
        self._multiply(x, c, y, partial(hopper.multiply_in_waves, choices=(hopper.SQUARE,)))

    @ferrule.tactic(101, device="cuda", compute_capability=(90, 90), when=_has_16_bit_activations)
    def wide_wgmma_tiles(self, x: T.Buffer, c: FloatTensor, y: FloatTensor) -> None:
        self._multiply(x, c, y, partial(hopper.multiply_in_waves, choices=(hopper.WIDE,)))

    @ferrule.tactic(102, device="cuda", compute_capability=(90, 90), when=_has_16_bit_activations)
    def narrow_mma_tiles(self, x: T.Buffer, c: FloatTensor, y: FloatTensor) -> None:
        self._multiply(x, c, y, hopper.multiply_in_narrow_tiles, fragments.TILE_K)

    @ferrule.tactic(103, device="cuda", compute_capability=(90, 90), when=_is_plain_bfloat16)
    def pipelined_mma_tiles(self, x: T.Buffer, c: FloatTensor, y: FloatTensor) -> None:
        """What other GPUs run. It is here to be tested and timed, so few variants have it."""
        self._multiply(x, c, y, mma.multiply)

    def _multiply(
        self,
        x: T.Buffer,
        c: FloatTensor,
        y: FloatTensor,
        on_hopper: Callable[[GpuProblem], None],
        row_multiple: int = 8,
    ) -> None:
        stored, epilogue = self.stored(), Epilogue(self, c, y)
        rows = x.view(T.prod(x.shape[:-1]), x.shape[-1])
        target = ferrule.target()
        if target.device == "cpu":
            cpu.multiply_on_cpu(rows, self.panels, stored, epilogue, self.rounds_x())
            return
        is_readable = x.dtype == "float32" or T.is_aligned(x, 16)
        is_done = False
        if (
            target.compute_capability >= 80
            and stored.has_spans_of(stored.least_span)
            and is_readable
        ):
            problem = GpuProblem(self, rows, epilogue, row_multiple)
            is_done = target.arch != "sm_90a" or hopper.is_possible(problem)
            if is_done:
                T.meta_var(on_hopper if target.arch == "sm_90a" else mma.multiply)(problem)
        packed, marks, has_marks = self.packed_for(x.dtype), *self._marks(x.dtype, is_done)
        if has_marks or not is_done:
            token_tiles = TokenTiles(rows.shape[0], packed.shape[0])
            multiply_in_float32(rows, packed, stored, epilogue, token_tiles, marks)

    def _marks(self, dtype: str, is_done: Condition) -> tuple[T.Buffer | None, Condition]:
        """Of the weight tiles that tensor cores have not computed well enough, if they have run."""
        if dtype == "float32" or ferrule.target().compute_capability < 80:
            return None, False
        *_, marks, has_marks = getattr(self, f"{dtype}_scales")
        return marks[: marks.size * is_done], has_marks != 0

    def reference(self, x: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        result: np.ndarray = self.alpha * (x.astype(np.float64) @ self._dequantized().T)
        if c is not None and self.beta:
            result += self.beta * c.astype(np.float64)
        return result.astype(self.output_dtype or x.dtype)


def unpacked(weight: ferrule.Array[np.int8], shape: tuple[int, int], bits: int) -> np.ndarray:
    """For references: the bits of each code."""
    rows = weight.view(np.uint8).reshape(shape[0], -(-shape[1] * bits // 8))
    bit = np.arange(shape[1]) * bits
    return np.asarray(rows[:, bit // 8] >> (bit % 8).astype(np.uint8) & 2**bits - 1)


def example(
    rng: np.random.Generator,
    weight: ferrule.QuantizedWeight,
    dtype: str,
    x_shape: tuple[int, ...],
    c_shape: tuple[int, ...] | None,
) -> tuple[Mapping[str, object], tuple[np.ndarray, ...]]:
    shapes = (x_shape, c_shape) if c_shape else (x_shape,)
    element = getattr(ml_dtypes, dtype, dtype)
    inputs = tuple(rng.standard_normal(shape).astype(element) for shape in shapes)
    return weight.fields() | ({"alpha": 0.5, "beta": 2.0} if c_shape else {}), inputs
