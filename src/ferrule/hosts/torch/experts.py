"""A mixture of experts with quantized weights, in the place of transformers' module."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.float_experts import Layout, layout_of, projections_of
from ferrule.hosts.torch.linear import QuantizedLinear, format_of
from ferrule.hosts.torch.modules import ArrayModule
from ferrule.hosts.torch.operators import operator_for, registered
from ferrule.quantization.formats import Scheme
from ferrule.quantization.weights import QuantizedWeight, quantize
from ferrule.runtime.torch_internals import is_unobserved

_MOST_EXPERTS = 1024
_ALL = slice(None)


def stacked_scheme(layout: Layout, schemes: Iterable[Scheme]) -> Scheme:
    """One that holds matrices of all these schemes without loss, when their rows are stacked."""
    extents = layout.hidden_size, layout.intermediate_size
    if layout.experts > _MOST_EXPERTS or any(extent % 16 for extent in extents):
        raise ArgumentError(
            f"it has {layout.experts} experts of {extents[0]} x {extents[1]}, but there may be at "
            f"most {_MOST_EXPERTS}, with sides that are multiples of 16"
        )
    first, *others = schemes = set(schemes)
    sizes = {scheme.group_size for scheme in schemes if scheme.group_size}
    if len(sizes) > 1 or any(scheme.format != first.format for scheme in others):
        raise ArgumentError("its matrices differ in their format or their group size")
    if (size := min(sizes, default=None)) and size % 16:
        raise ArgumentError(f"experts need groups of a multiple of 16 weights, not {size}")
    # A block must not span two matrices.
    height = math.gcd(*extents, *(scheme.group_rows or 0 for scheme in schemes)) if size else 1
    symmetric = all(scheme.symmetric for scheme in schemes)
    return replace(first, group_size=size, group_rows=height, symmetric=symmetric)


class QuantizedExperts(ArrayModule):
    """Called with the tokens [T, H], and their experts' ids and weights [T, k].

    The layers `gate_up` and `down` only hold the experts' stacked rows, and are never called.
    """

    _key = "QuantizedExpertsPlugin", "1", "ferrule"
    _array_names = ()

    def __init__(
        self, layout: Layout, schemes: Iterable[Scheme], dtype: torch.dtype, device: Any
    ) -> None:
        super().__init__()
        scheme, (experts, hidden, inner) = stacked_scheme(layout, schemes), layout[:3]
        operator_for(self._key)
        options = {"bias": layout.has_bias, "device": device, "dtype": dtype, **format_of(scheme)}
        self.gate_up = QuantizedLinear(hidden, experts * 2 * inner, **options)
        self.down = QuantizedLinear(inner, experts * hidden, **options)
        self.layout, self._height = layout, scheme.group_rows or 1
        self._fields = {
            "experts": experts,
            "hidden_size": hidden,
            "intermediate_size": inner,
            "format": "fp4" if "fp4" in scheme.format.name else scheme.format.name,
            "group_size": scheme.group_size,
            "group_rows": scheme.group_rows,
            **layout.activation,
        }

    @classmethod
    def from_floats(
        cls,
        module: Any,
        scheme: Scheme,
        clip: bool,
        calibrated: Sequence[QuantizedWeight] | None = None,
    ) -> QuantizedExperts:
        """Each expert's three matrices are rounded apart, as a checkpoint's are."""
        layout, down = layout_of(module), module.down_proj
        made = cls(layout, [scheme], down.dtype, "meta" if down.is_meta else "cpu")
        for at, (matrix, bias) in enumerate([] if down.is_meta else projections_of(module, layout)):
            if calibrated:
                weight = calibrated[at]
            else:
                weight = quantize(matrix.cpu().contiguous(), **format_of(scheme), clip=clip)
            made.put(at // 3, at % 3, weight, bias)
        moved: QuantizedExperts = made.to(down.device)
        return moved

    def put(
        self,
        expert: int,
        position: int,
        weight: QuantizedWeight,
        bias: torch.Tensor | None,
        rows: slice = _ALL,
    ) -> None:
        """Makes these rows an expert's gate (0), up projection (1) or down projection (2)."""
        part, chosen = QuantizedLinear.from_weight(weight), torch.arange(weight.shape[0])[rows]
        stack = self.down if position == 2 else self.gate_up
        start = len(chosen) * (expert if position == 2 else 2 * expert + position)
        own_height = part.block[0] if isinstance(part.block, tuple) else 1
        is_per_block = part.format not in ("mxfp4", "nvfp4")  # Of the float32 scales.
        if part.global_divisor is not None:
            if stack.global_divisor is None:
                stack.global_divisor = torch.ones_like(stack.scales)
            stack.global_divisor[start : start + len(chosen)] = part.global_divisor[rows]
        for name in stack._array_names:
            target, source = stack._buffers[name], part._buffers[name]
            if target is None:
                continue
            if source is None:  # Zero points, of which this matrix alone has none.
                source = torch.tensor([[1 << part.bits - 1]], dtype=torch.uint8).view(torch.int8)
            elif name == "weight" and (part.zero_points is None) != (stack.zero_points is None):
                source = (source.view(torch.uint8) ^ (0x88 if part.bits == 4 else 0x80)).char()
            by_row = name == "weight" or (name == "scales" and not is_per_block)
            height, own = (1, 1) if by_row else (self._height, own_height)
            if len(target) == 1 and by_row:  # MXFP4 has no other scale than 1.
                target.copy_(source)
            else:
                picked = source if len(source) == 1 else source[chosen[::height] // own]
                target[start // height : (start + len(chosen)) // height] = picked
        if bias is not None:
            stack.bias[start : start + len(chosen)] = bias[rows]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        arguments = dict(self._fields)
        for name in "gate_up", "down":
            stack = self._modules[name]
            buffers = stack._buffers
            for array in stack._array_names:
                arguments[f"{name}_{array}"] = buffers[array]
            if buffers["bias"] is not None:
                arguments[f"{name}_bias"] = buffers["bias"].view(self.layout.experts, -1)
        if self._in_place_of_operator is not None:
            run = self._in_place_of_operator
        elif is_unobserved(hidden_states) and not top_k_weights.requires_grad:
            run = registered[self._key].run
        else:
            run = torch.ops.ferrule.QuantizedExpertsPlugin.default
        return run(
            hidden_states, top_k_index, top_k_weights, **arguments, tactic=self._pinned_tactic
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._fields.items())
