"""From two quantized weights to the plugin's fields, and from the fields to floats."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

import ferrule
from ferrule import QuantizedWeight
from ferrule.ops.experts.projections import ARRAYS, NAMES
from ferrule.ops.matmul.plugin import unpacked
from ferrule.ops.matmul.stored import FLOAT_CODES

if TYPE_CHECKING:
    from ferrule.ops.experts.plugin import QuantizedExpertsPlugin


def fields_of(gate_up: QuantizedWeight, down: QuantizedWeight) -> dict[str, object]:
    (rows, hidden), (down_rows, inner) = gate_up.shape, down.shape
    experts = down_rows // max(hidden, 1)
    if (rows, down_rows) != (experts * 2 * inner, experts * hidden):
        raise ferrule.ArgumentError(
            "for E experts, gate_up must be [E * 2I, H] and down [E * H, I], but they are "
            f"{gate_up.shape} and {down.shape}"
        )
    if (gate_up.format, gate_up.block) != (down.format, down.block):
        raise ferrule.ArgumentError(
            f"gate_up and down need one format, but are {gate_up} and {down}"
        )
    is_float = not down.format.startswith("int")
    fields: dict[str, object] = {
        "experts": experts,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "format": f"{'fp' if is_float else 'int'}{down.bits}",
    }
    for name, weight in zip(NAMES, (gate_up, down), strict=True):
        if weight.input_order is not None:
            raise ferrule.ArgumentError(f"{name} has an input_order, which experts cannot have")
        own = weight.fields()
        fields |= {f"{name}_{array}": own[array] for array in ARRAYS if array in own}
        fields |= {"group_size": own["group_size"], "group_rows": own.get("group_rows", 1)}
    return fields


def dequantized(plugin: QuantizedExpertsPlugin, name: str) -> np.ndarray:
    """For the reference: a stack as [experts, rows, columns]."""
    weight, scales, points, e4m3, e8m0 = (getattr(plugin, f"{name}_{array}") for array in ARRAYS)
    bits, depth = int(plugin.format[-1]), plugin.intermediate_size
    depth = depth if name == "down" else plugin.hidden_size
    rows = weight.size * 8 // bits // depth
    codes, groups = unpacked(weight, (rows, depth), bits), np.arange(depth)
    groups //= plugin.group_size or depth
    blocks = np.arange(rows)[:, None] // plugin.group_rows * (groups[-1] + 1) + groups
    if plugin.format.startswith("fp"):
        values = codes.view(FLOAT_CODES[bits]).astype(np.float64)
    elif points.size:
        values = codes.astype(np.float64) - points.view(np.uint8)[blocks % points.size]
    else:
        values = codes - (codes >> bits - 1) * 2.0**bits
    if e4m3.size + e8m0.size:
        narrow = e4m3.view(ml_dtypes.float8_e4m3fn) if e4m3.size else e8m0.view("float8_e8m0fnu")
        values *= narrow.astype(np.float64)[blocks] * scales[:, None]
    else:
        values *= scales[blocks % scales.size]
    return np.asarray(values).reshape(plugin.experts, -1, depth)
