"""The plugin: its fields, its shapes, and the order of its kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias, cast

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Examples, Index, InputSpec
from ferrule.ops.any_floats import FLOATS, AnyFloats, UntypedTensor
from ferrule.ops.experts import cuda_cores, portable, projections
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.fields import dequantized, fields_of
from ferrule.ops.experts.hopper import narrow, narrow_tiles, wgmma
from ferrule.ops.experts.projections import NAMES, Prepared, Projection, either
from ferrule.ops.experts.routing import ID_TYPES, MOST_EXPERTS, Routing, add_up
from ferrule.ops.matmul.cpu import kernel as cpu
from ferrule.ops.matmul.cpu.panels import pack_panels
from ferrule.ops.matmul.epilogue import FloatTensor, any_floats
from ferrule.ops.matmul.gpu.cuda_cores import TOKENS
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N

# With these, the kernels can count rows, channels and tiles in 32 bits.
_MOST_FEATURES, _MOST_CHOICES, _MOST_PAIRS = 1 << 16, 1024, 1 << 24
# Hopper's narrow kernel is chosen up to so many rows that an expert has, on average.
_MOST_NARROW_ROWS = 14
# Each tiling with the most such rows. The lower its tiles, the more stages of weights fit.
_Tilings: TypeAlias = Sequence[tuple[wgmma.Tiling | portable.Tiling, int]]
_ON_HOPPER: _Tilings = (
    (wgmma.Tiling(48, consumers=3, steps=2, narrower=(24, 32), shares_loop=True), 36),
    (wgmma.Tiling(96, consumers=3, steps=2, narrower=(32, 48, 64, 80), shares_loop=True), 72),
    (
        wgmma.Tiling(160, consumers=3, narrower=(32, 64, 96, 128, 144), shares_loop=True),
        _MOST_PAIRS,
    ),
)
_ELSEWHERE: _Tilings = (
    (portable.Tiling((8, 16), warps=8, most_slices=4, most_stages=6), 12),
    (portable.Tiling((32, 64), warps=4, most_slices=1, most_stages=4), _MOST_PAIRS),
)


@ferrule.plugin(namespace="ferrule")
class QuantizedExpertsPlugin:
    """A quantized mixture-of-experts layer: the weighted sum of each token's experts."""

    x = ferrule.Input(*FLOATS, ndim=2)
    expert_ids = ferrule.Input(*ID_TYPES, ndim=2)
    routing_weights = ferrule.Input(*FLOATS, ndim=2)
    gate_up_bias = ferrule.Input(*FLOATS, none_if_absent=False)
    down_bias = ferrule.Input(*FLOATS, none_if_absent=False)
    # The arrays are those of a matmul's plugin, for two stacks of the experts' rows. In gate_up,
    # [E * 2I, H], an expert has its gate's rows and then those of its up projection.
    gate_up_weight: ferrule.Array[np.int8]
    gate_up_scales: ferrule.Array[np.float32]
    down_weight: ferrule.Array[np.int8]  # [E * H, I]
    down_scales: ferrule.Array[np.float32]
    experts: int
    hidden_size: int
    intermediate_size: int
    gate_up_zero_points: ferrule.Array[np.int8] = ferrule.field(default=())
    gate_up_e4m3_scales: ferrule.Array[np.int8] = ferrule.field(default=())
    gate_up_e8m0_scales: ferrule.Array[np.int8] = ferrule.field(default=())
    down_zero_points: ferrule.Array[np.int8] = ferrule.field(default=())
    down_e4m3_scales: ferrule.Array[np.int8] = ferrule.field(default=())
    down_e8m0_scales: ferrule.Array[np.int8] = ferrule.field(default=())
    format: Literal["int8", "int4", "fp8", "fp4"] = "int8"  # Of the codes.
    group_size: int = 0  # 0 makes a whole row one group.
    group_rows: int = 1  # How many rows of FP8 or FP4 codes share their scales.
    activation: str = "silu"  # Or "gelu_tanh".
    alpha: float = 1.0  # Multiplies the argument of the activation's sigmoid.
    limit: float = 0.0  # Unless it is 0, the most for the gate, and for the size of up.
    up_offset: float = 0.0  # Is added to up after that.

    def validate(self) -> None:
        experts, hidden, inner = self.experts, self.hidden_size, self.intermediate_size
        ferrule.require(
            (experts >= 1) & (experts <= MOST_EXPERTS),
            f"there can be from 1 to {MOST_EXPERTS} experts, not {experts}",
        )
        for name, size in (("hidden_size", hidden), ("intermediate_size", inner)):
            ferrule.require(
                (size > 0) & (size % TILE_N == 0) & (size <= _MOST_FEATURES),
                f"{name} is a multiple of {TILE_N} from {TILE_N} to {_MOST_FEATURES}, not {size}",
            )
        span, is_float = 64 if self.format == "fp8" else 16, self.format.startswith("fp")
        ferrule.require(
            (self.group_size >= 0) & (self.group_size % span == 0),
            f"group_size is 0, or for {self.format} a multiple of {span}; not {self.group_size}",
        )
        ferrule.require(
            self.group_rows > 0 if is_float else self.group_rows == 1,
            f"group_rows is positive, and 1 for integers; not {self.group_rows}",
        )
        ferrule.require(
            self.activation in ("silu", "gelu_tanh"), 'activation is "silu" or "gelu_tanh"'
        )
        ferrule.require(self.limit >= 0, f"limit is positive, or 0 for none; not {self.limit}")
        self._require_arrays("gate_up", experts * 2 * inner, hidden)
        self._require_arrays("down", experts * hidden, inner)

    def _require_arrays(self, name: str, rows: int, depth: int) -> None:
        weight, scales, points, e4m3, e8m0 = (
            getattr(self, f"{name}_{array}").size for array in projections.ARRAYS
        )
        ferrule.require(
            weight == rows * depth * int(self.format[-1]) // 8,
            f"{name}_weight has {weight} bytes, which is not {rows} rows of {depth} {self.format}",
        )
        size = self.group_size
        across = (size == 0) + (size > 0) * T.ceildiv(depth, T.max(size, 1))
        blocks, narrow = T.ceildiv(rows, T.max(self.group_rows, 1)) * across, e4m3 + e8m0
        if self.format.startswith("int"):
            ferrule.require(narrow == 0, f"{name} has 8-bit scales, which integers cannot have")
            ferrule.require(
                (points == 0) | (points == scales),
                f"{name} has {scales} scales, but {points} zero points",
            )
        else:
            ferrule.require(points == 0, f"{name} has zero points, which {self.format} cannot have")
            ferrule.require(
                (e4m3 * e8m0 == 0) & ((narrow == 0) | (narrow == blocks)),
                f"{name} needs {blocks} 8-bit scales of one type or none, not {e4m3} and {e8m0}",
            )
        wanted = (narrow == 0) * blocks + (narrow > 0) * rows
        ferrule.require(
            (scales == wanted) | (scales == 1),
            f"{name}_scales needs {wanted} numbers or one, but has {scales}",
        )

    def outputs(
        self,
        x: InputSpec,
        expert_ids: InputSpec,
        routing_weights: InputSpec,
        gate_up_bias: InputSpec | None = None,
        down_bias: InputSpec | None = None,
    ) -> ferrule.TensorSpec:
        (tokens, hidden), top_k = x.shape, expert_ids.shape[1]
        ferrule.require(
            hidden == self.hidden_size,
            f"x has shape {x.shape}, but the experts take a last axis of {self.hidden_size}",
        )
        ferrule.require(
            (top_k >= 1) & (top_k <= _MOST_CHOICES) & (tokens * top_k <= _MOST_PAIRS),
            f"expert_ids {expert_ids.shape} needs from 1 to {_MOST_CHOICES} ids for each token, "
            "and at most 2**24 in all",
        )
        for name, given, (rows, columns) in (
            ("expert_ids", expert_ids, (tokens, top_k)),
            ("routing_weights", routing_weights, (tokens, top_k)),
            ("gate_up_bias", gate_up_bias, (self.experts, 2 * self.intermediate_size)),
            ("down_bias", down_bias, (self.experts, hidden)),
        ):
            if given is not None:
                problem = f"{name} must have shape ({rows}, {columns}), but has {given.shape}"
                ferrule.require(given.ndim == 2, problem)
                ferrule.require((given.shape[0] == rows) & (given.shape[1] == columns), problem)
        return ferrule.TensorSpec(x.shape, x.dtype)

    @ferrule.prepare
    def panels(self) -> tuple[T.Buffer, ...]:
        gate_up, down = projections.stored(self, False), projections.stored(self, True)
        return (*pack_panels(gate_up), *pack_panels(down))

    @ferrule.prepare
    def for_float32(self) -> Prepared:
        return projections.packed_for_a_gpu(self, "float32")

    @ferrule.prepare
    def for_float16(self) -> Prepared:
        return projections.packed_for_a_gpu(self, "float16")

    @ferrule.prepare
    def for_bfloat16(self) -> Prepared:
        return projections.packed_for_a_gpu(self, "bfloat16")

    def enqueue(
        self,
        x: T.Buffer,
        expert_ids: UntypedTensor,
        routing_weights: UntypedTensor,
        gate_up_bias: FloatTensor,
        down_bias: FloatTensor,
        y: T.Buffer,
    ) -> None:
        if x.shape[0] == 0:
            return
        is_cpu, dtype = T.meta_var((ferrule.target().device == "cpu", x.dtype))
        is_fused = T.meta_var(not is_cpu and projections.uses_wgmma(dtype))
        has_tilings = T.meta_var(not is_cpu and projections.uses_tensor_cores(dtype))
        pairs, inner = x.shape[0] * expert_ids.shape[1], self.intermediate_size
        tilings = T.meta_var((_ON_HOPPER if is_fused else _ELSEWHERE) if has_tilings else ())
        chosen = sum(T.int32(pairs > most * self.experts) for _, most in tilings[:-1])
        is_narrow = is_fused and self._suits_narrow_kernel(pairs)
        height = T.int64(cpu.MOST_TOKENS_PER_TASK if is_cpu else TOKENS)
        for position, (tiling, _) in enumerate(tilings):
            height = T.Select(chosen == position, tiling.tokens, height)
        height = T.min(T.Select(is_narrow, narrow_tiles.TOKENS, height), x.shape[0])
        routing = Routing(x, expert_ids, self.experts, height)
        activation, biases = Activation(self), [any_floats(gate_up_bias), any_floats(down_bias)]
        prepared = self.panels if is_cpu else getattr(self, f"for_{dtype}")
        projection_of = partial(Projection, self, prepared=prepared, biases=biases)
        all_rows = T.Select(is_narrow, routing.tiles.shape[0] * routing.height, pairs)
        activated = ferrule.workspace((all_rows, inner), dtype)
        has_marks = has_tilings and projections.has_marks(prepared)
        if is_fused:
            # The copies of x have served by then, unless one kernel has both projections.
            apart = ferrule.workspace((T.Select(is_narrow, pairs, 0), self.hidden_size), dtype)
            memory = apart.data if is_narrow else routing.rows.data
            first, last = activated, T.decl_buffer(routing.rows.shape, dtype, data=memory)
        else:
            sums = ferrule.workspace((pairs * T.max(2 * inner, self.hidden_size),), "float32")
            first, last = (
                T.decl_buffer((pairs, n), data=sums.data) for n in (2 * inner, self.hidden_size)
            )

        def project(is_down: T.Value) -> None:
            projection = projection_of(is_down)
            rows, results = either(is_down, routing.rows, activated), either(is_down, first, last)
            if is_cpu:
                portable.multiply_on_cpu(rows, projection, routing, results)
            elif not has_tilings:
                cuda_cores.multiply(rows, projection, routing, results, activation)
            else:
                problem = portable.problem_of(rows, projection, routing, results)
                for position, (tiling, _) in enumerate(tilings):
                    if chosen == position and not is_narrow:
                        launch = cast(Callable[..., None], tiling.multiply)
                        ferrule.on_demand(launch, problem, projection, routing, results, activation)
                if has_marks:  # The narrow kernel cannot be mended halfway, so it has not run.
                    marks = projection.prepared[-1]
                    own = marks[: 0 if is_narrow else marks.size]
                    cuda_cores.multiply(rows, projection, routing, results, activation, own)
            if not is_fused and not is_down:
                portable.activate(activation, first, activated)

        if is_fused and is_narrow and not has_marks:
            both = projection_of(False), projection_of(True)
            ferrule.on_demand(narrow.multiply, both, routing, activation, activated, last)
        else:
            for step in T.serial(2, unroll=False):
                project(step == 1)
        add_up(routing, last, AnyFloats(routing_weights), y)

    def _suits_narrow_kernel(self, pairs: Index) -> Condition:
        """It reads x in whole steps."""
        is_whole = (self.hidden_size % TILE_K == 0) & (self.intermediate_size % TILE_K == 0)
        return is_whole & (pairs <= _MOST_NARROW_ROWS * self.experts)

    def reference(
        self,
        x: np.ndarray,
        expert_ids: np.ndarray,
        routing_weights: np.ndarray,
        gate_up_bias: np.ndarray | None = None,
        down_bias: np.ndarray | None = None,
    ) -> np.ndarray:
        if ((expert_ids < 0) | (expert_ids >= self.experts)).any():
            raise IndexError("an expert id is out of range")
        gate_up, down = (dequantized(self, name) for name in NAMES)
        y, limit = np.zeros(x.shape), self.limit or np.inf
        for expert in np.unique(expert_ids):
            tokens, slots = np.nonzero(expert_ids == expert)
            both = x[tokens].astype(np.float64) @ gate_up[expert].T
            both += 0 if gate_up_bias is None else gate_up_bias[expert].astype(np.float64)
            gate, up = np.split(both, 2, axis=1)
            gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + self.up_offset
            is_gelu = self.activation == "gelu_tanh"
            half = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3) if is_gelu else gate / 2
            rows = (gate * (1 + np.tanh(self.alpha * half)) / 2 * up) @ down[expert].T
            rows += 0 if down_bias is None else down_bias[expert].astype(np.float64)
            np.add.at(y, tokens, rows * routing_weights[tokens, slots, None].astype(np.float64))
        return y.astype(x.dtype)

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        """Few and many tokens for each expert. The last expert gets none."""
        clamped = {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}
        experts = 4
        for hidden, inner, group_size, symmetric, tokens, first_group, options in (
            (64, 64, 32, False, 5, 1, clamped),
            (80, 48, None, True, 17, 1, {"activation": "gelu_tanh"}),
            (32, 16, 16, True, 73, 1e-9, {}),  # Too small for tensor cores, beside the second.
            (16, 16, None, True, 146, 1, {}),
        ):
            matrices = [
                rng.standard_normal((experts * n, k)) / k**0.5
                for n, k in ((2 * inner, hidden), (hidden, inner))
            ]
            matrices[0][:8, :16] *= first_group
            gate_up, down = (ferrule.quantize(x, 4, group_size, symmetric) for x in matrices)
            biases = [(experts, 2 * inner), (experts, hidden)] if options is clamped else []
            x, weights, *others = (
                rng.standard_normal(shape).astype(np.float16)
                for shape in ((tokens, hidden), (tokens, 2), *biases)
            )
            ids = rng.integers(0, experts - 1, (tokens, 2), np.int32)
            yield fields_of(gate_up, down) | options, (x, ids, weights, *others)
