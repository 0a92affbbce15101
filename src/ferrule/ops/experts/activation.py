"""What joins the gate and the up projection."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ferrule import lang as T

if TYPE_CHECKING:
    from ferrule.ops.experts.plugin import QuantizedExpertsPlugin

# GELU's approximation by tanh is x * sigmoid(slope * x * (1 + cubic * x**2)).
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


@T.meta_class
class Activation:
    """Made in host code, which reduces the choices to four numbers."""

    def __init__(self, plugin: QuantizedExpertsPlugin) -> None:
        self._slope, self._cubic, self._limit, self._up_offset = _numbers(plugin)

    @T.inline
    def __call__(self, gate: T.Value, up: T.Value) -> T.Value:
        # Unlike `min` and `max`, these keep a NaN.
        capped = T.Select(gate > self._limit, self._limit, gate)
        clamped = T.Select(abs(up) > self._limit, T.copysign(self._limit, up), up)
        power = capped * T.fma(self._cubic * capped, capped, self._slope)
        sigmoid = T.cuda.fdividef(1.0, 1.0 + T.cuda.fast_exp2(power))
        return capped * sigmoid * (clamped + self._up_offset)


@T.inline
def _numbers(plugin: QuantizedExpertsPlugin) -> tuple[T.Value, T.Value, T.Value, float]:
    is_gelu = plugin.activation == "gelu_tanh"
    slope: T.let = -math.log2(math.e) * plugin.alpha * (_GELU_SLOPE if is_gelu else 1.0)
    cubic: T.let = slope * _GELU_CUBIC if is_gelu else 0.0
    limit: T.let = plugin.limit if plugin.limit > 0 else math.inf
    return slope, cubic, limit, plugin.up_offset
