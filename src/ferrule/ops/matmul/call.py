"""The quantized matmul as a function."""

from __future__ import annotations

from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import ferrule
from ferrule.ops.matmul.weights import QuantizedWeight
from ferrule.runtime.tensor import dtype_name

_MOST_SETTINGS = 16
# For each weight, the plugins that have used it. Clones share its prepared form.
_plugins: WeakKeyDictionary[QuantizedWeight, dict[tuple[Any, ...], ferrule.Plugin]] = (
    WeakKeyDictionary()
)


def quantized_matmul(
    x: Any,
    w: QuantizedWeight,
    c: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    *,
    output_dtype: object = None,
) -> Any:
    """`alpha * x @ w.dequantize().T + beta * c`, summed in float32.

    `x` is [..., K], and `c` broadcasts to the result. `beta` defaults to 1 when there is a `c`. The
    result has the type of `x` unless `output_dtype` says otherwise. The first call on each device
    packs the weights there, and they stay until `w` is dropped.
    """
    if not isinstance(w, QuantizedWeight):
        raise ferrule.ArgumentError(
            f"`w` must be a QuantizedWeight, but is a {type(w).__name__}. Make one with "
            "ferrule.quantize"
        )
    beta = float(c is not None) if beta is None else beta
    for factor in (alpha, beta):
        if type(factor) is not float and not isinstance(factor, Real):
            raise ferrule.ArgumentError(f"alpha and beta must be numbers, not {factor!r:.60}")
    creator = ferrule.registry.find("QuantizedMatmulPlugin", "1", "ferrule")
    key, known = (creator, alpha, beta, output_dtype), _plugins.setdefault(w, {})
    if (plugin := known.get(key)) is None:
        settings = {
            "alpha": alpha,
            "beta": beta,
            "output_dtype": "" if output_dtype is None else dtype_name(output_dtype),
        }
        relatives = [other for other in list(known.values()) if other.creator is creator]
        plugin = (
            relatives[-1].clone(**settings)
            if relatives
            else creator.create(w.fields() | settings, borrow=True)
        )
        if len(known) >= _MOST_SETTINGS:
            known.clear()
        known[key] = plugin
    return plugin(x, c)
