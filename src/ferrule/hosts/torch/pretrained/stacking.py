"""Reads a checkpoint's layers for each expert into one `QuantizedExperts`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.float_experts import Layout
from ferrule.hosts.torch.experts import QuantizedExperts, stacked_scheme
from ferrule.hosts.torch.modules import to_tensor
from ferrule.quantization.checkpoints.reading import Checkpoint
from ferrule.quantization.formats import Scheme
from ferrule.quantization.weights import QuantizedWeight

Places = list[tuple[int, slice]]  # For `QuantizedExperts.put`: where a layer's rows go.


def plan_experts(
    checkpoint: Checkpoint, name: str, layout: Layout, layers: Collection[str], dtype: torch.dtype
) -> tuple[Scheme, Callable[[], QuantizedExperts]]:
    """`layers` are the checkpoint's within the module `name`. Errors are `ArgumentError`."""
    hidden, inner, whole = layout.hidden_size, layout.intermediate_size, slice(None)
    projections: dict[str, tuple[tuple[int, int], Places]]
    if f"{name}.0.gate_up_proj" in layers:
        projections = {"gate_up_proj": ((2 * inner, hidden), list(enumerate(layout.halves())))}
    else:
        projections = {
            "gate_proj": ((inner, hidden), [(0, whole)]),
            "up_proj": ((inner, hidden), [(1, whole)]),
        }
    projections["down_proj"] = (hidden, inner), [(2, whole)]
    wanted = {
        f"{name}.{expert}.{projection}": (expert, *each)
        for expert in range(layout.experts)
        for projection, each in projections.items()
    }
    if odd := wanted.keys() ^ set(layers):
        problem = "is missing, or not quantized" if min(odd) in wanted else "is not one of its own"
        raise ArgumentError(f"`{min(odd)}` {problem}")
    schemes = set()
    for key, (_, shape, places) in wanted.items():
        layer = checkpoint.layer(key)
        if layer.shape != shape:
            raise ArgumentError(f"`{key}` is {shape} in the model, but {layer.shape} here")
        if layer.is_reordered:
            raise ArgumentError(f"`{key}` has act-order, which experts cannot have")
        checkpoint.bias(key, shape[0], layout.has_bias)
        schemes.add(layer.scheme)
        if len(places) > 1 and layout.is_interleaved:  # Its rows part, so each needs its scales.
            schemes.add(Scheme(layer.scheme.format))
    scheme = stacked_scheme(layout, schemes)
    return scheme, partial(_read, checkpoint, layout, scheme, dtype, wanted)


def _read(
    checkpoint: Checkpoint,
    layout: Layout,
    scheme: Scheme,
    dtype: torch.dtype,
    layers: dict[str, tuple[int, Any, Places]],
) -> QuantizedExperts:
    made = QuantizedExperts(layout, [scheme], dtype, "cpu")
    for key, (expert, _, places) in layers.items():
        weight = checkpoint.weight(key, QuantizedWeight)
        bias = to_tensor(checkpoint.tensors[f"{key}.bias"].read()) if layout.has_bias else None
        for position, rows in places:
            made.put(expert, position, weight, bias, rows)
    return made
