"""The expert layer as a function."""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast
from weakref import WeakKeyDictionary

import ferrule
from ferrule import QuantizedWeight
from ferrule.ops.annotations import DLPackTensor, TensorT
from ferrule.ops.experts.fields import fields_of
from ferrule.plugins.calling.access import add_clone, built_in_creator, traceable

# For each pair of weights, the plugins that have used it. Clones share its prepared form.
_plugins: WeakKeyDictionary[
    QuantizedWeight, WeakKeyDictionary[QuantizedWeight, dict[Hashable, ferrule.Plugin]]
] = WeakKeyDictionary()


def quantized_experts(
    x: TensorT,
    expert_ids: DLPackTensor,
    routing_weights: DLPackTensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    gate_up_bias: DLPackTensor | None = None,
    down_bias: DLPackTensor | None = None,
    *,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> TensorT:
    """For each token, the weighted sum of `down(activation(gate(x)) * up(x))` over its experts.

    `x` is [T, H], and the ids and their weights are [T, top_k]. `gate_up` is [E * 2I, H], where
    each expert has its gate's rows and then those of its up projection, and `down` is [E * H, I].
    The biases are [E, 2I] and [E, H].

    `activation` is "silu" or "gelu_tanh", and `alpha` multiplies the argument of its sigmoid. A
    positive `limit` caps the gate and clamps up, to which `up_offset` is then added. gpt-oss has
    `alpha=1.702, limit=7, up_offset=1`.
    """
    plugin = _plugin_for(gate_up, down, activation, alpha, limit, up_offset)
    return cast(TensorT, plugin(x, expert_ids, routing_weights, gate_up_bias, down_bias))


@traceable
def _plugin_for(
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    activation: str,
    alpha: float,
    limit: float,
    up_offset: float,
) -> ferrule.Plugin:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, QuantizedWeight):
            raise ferrule.ArgumentError(
                f"`{name}` must be a QuantizedWeight, but is a {type(weight).__name__}. Make one "
                "with ferrule.quantize"
            )
    creator = built_in_creator("QuantizedExpertsPlugin")
    settings = {"activation": activation, "alpha": alpha, "limit": limit, "up_offset": up_offset}
    key = (creator, *map(repr, settings.values()))
    known = _plugins.setdefault(gate_up, WeakKeyDictionary()).setdefault(down, {})
    return known.get(key) or add_clone(
        known, key, creator, settings, lambda: fields_of(gate_up, down)
    )
