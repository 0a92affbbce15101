"""A quantized layer split over the ranks of a process group."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.distributed as dist

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.float_layers import added_behaviour
from ferrule.hosts.torch.linear import QuantizedLinear


class ShardedLinear(torch.nn.Module):
    """This rank's part of a `QuantizedLinear`, split `by` the rows or columns of its [N, K] weight.

    It takes the whole input and gives the whole result. With `local`, a split by rows gives only
    this rank's outputs, and a split by columns takes only its inputs: the two then follow each
    other with a single all-reduce.
    """

    def __init__(
        self,
        layer: QuantizedLinear,
        by: Literal["rows", "columns"],
        *,
        local: bool = False,
        group: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(layer, QuantizedLinear) or by not in ("rows", "columns"):
            raise ArgumentError(
                "expected a QuantizedLinear, and 'rows' or 'columns'; but got a "
                f"{type(layer).__name__} and {by!r:.40}"
            )
        if behaviour := added_behaviour(layer, QuantizedLinear):
            raise ArgumentError(f"a share of this layer would compute something else: {behaviour}")
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise ArgumentError(
                "this process is not in the process group. Call "
                "torch.distributed.init_process_group first"
            )
        self._by, self._local, self._group = by, local, group
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._ranks = dist.get_world_size(group)
        extent = self.out_features if by == "rows" else self.in_features
        self._share = -(-extent // self._ranks)
        self._start = dist.get_rank(group) * self._share
        self._stop = min(self._start + self._share, extent)
        # Every rank must refuse what one does, or the others would wait for it.
        if (self._ranks - 1) * self._share >= extent:
            raise ArgumentError(f"{extent} {by} are too few to share among {self._ranks} ranks")
        weight, bias, order = layer.quantized_weight(), layer.bias, None
        if by == "rows":
            part = weight.rows(self._start, self._stop)
            finest = weight.rows(*[self._share * (self._ranks > 1)] * 2)
            inner_bias, bias = None if bias is None else bias[self._start : self._stop], None
        else:
            # Refuses, on every rank, shares that would cut the groups too small.
            finest = weight.rows(0, 0).columns(self._share * (self._ranks > 1), extent)
            if layer.input_order is not None:
                if local:
                    raise ArgumentError(
                        "with act-order, a share of the columns needs inputs from every rank. "
                        "Leave out `local`, here and in the layer before"
                    )
                order = layer.input_order[self._start : self._stop].clone()
            part, inner_bias = weight.columns(self._start, self._stop), None
        finest.plugin_for(layer.activations, layer.activation_scale)  # Every rank refuses alike.
        self.part = QuantizedLinear.from_weight(part, inner_bias, device=layer.scales.device)
        self.part.int8_activations = layer.int8_activations
        self.part.round_activations(layer.activations, layer.activation_scale)
        self.register_buffer("bias", None if bias is None else bias.clone())
        self.register_buffer("input_order", order)

    def forward(self, x: Any) -> Any:
        if self._by == "rows":
            return self.part(x) if self._local else self._gather(self.part(x))
        if not self._local:
            if x.shape[-1] != self.in_features:
                raise ArgumentError(
                    f"x has shape {tuple(x.shape)}, but the weights take a last axis of "
                    f"{self.in_features}"
                )
            order = self.input_order
            x = x[..., self._start : self._stop] if order is None else x.index_select(-1, order)
        # Summed in float32 and rounded once, as the whole layer would.
        total = self.part._multiply(x, "float32")
        dist.all_reduce(total, group=self._group)
        return (total if self.bias is None else total + self.bias).to(x.dtype)

    def _gather(self, mine: Any) -> Any:
        if mine.shape[-1] < self._share:
            mine = torch.nn.functional.pad(mine, (0, self._share - mine.shape[-1]))
        parts = [torch.empty_like(mine) for _ in range(self._ranks)]
        dist.all_gather(parts, mine, group=self._group)
        parts[-1] = parts[-1][..., : self.out_features - (self._ranks - 1) * self._share]
        return torch.cat(parts, dim=-1)

    def extra_repr(self) -> str:
        return f"{self._by} {self._start} to {self._stop}, local={self._local}"
