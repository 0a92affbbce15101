"""The quantized matmul as a function."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

import ferrule
from ferrule import QuantizedWeight
from ferrule.plugins.calling.access import (
    add_clone,
    built_in_creator,
    dtype_name,
    is_intercepted,
    library_of,
    traceable,
)

# For each weight, the plugins that have used it. Clones share its prepared form.
_plugins: WeakKeyDictionary[QuantizedWeight, dict[Hashable, ferrule.Plugin]] = WeakKeyDictionary()
_orders: WeakKeyDictionary[QuantizedWeight, dict[tuple[str, str], Any]] = WeakKeyDictionary()


def quantized_matmul(
    x: Any,
    w: QuantizedWeight,
    c: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    *,
    output_dtype: object = None,
    activations: str | None = None,
    activation_scale: str | float | None = None,
) -> Any:
    """`alpha * x @ w.dequantize().T + beta * c`, summed in float32.

    `x` is [..., K], and `c` broadcasts to the result. `beta` defaults to 1 when there is a `c`. The
    result has the type of `x` unless `output_dtype` says otherwise. The first call on each device
    packs the weights there, and they stay until `w` is dropped.

    With `activations`, "fp8" or "int8" as the weights are, `x` is first rounded to that format. Its
    `activation_scale` is one for each "token", one for each "group" of 128 values, or a number for
    all. By default it is "group" for weights in blocks, and otherwise "token".
    """
    plugin = _plugin_for(w, alpha, beta, c is not None, output_dtype, activations, activation_scale)
    order = _input_order(w)
    return plugin(x if order is None else _gathered(x, w, order), c)


@traceable
def _plugin_for(
    w: QuantizedWeight,
    alpha: float,
    beta: float | None,
    has_c: bool,
    output_dtype: object,
    activations: str | None,
    activation_scale: str | float | None,
) -> ferrule.Plugin:
    if not isinstance(w, QuantizedWeight):
        raise ferrule.ArgumentError(
            f"`w` must be a QuantizedWeight, but is a {type(w).__name__}. Make one with "
            "ferrule.quantize"
        )
    beta = float(has_c) if beta is None else beta
    for factor in (alpha, beta):
        if type(factor) is not float and not isinstance(factor, Real):
            raise ferrule.ArgumentError(f"alpha and beta must be numbers, not {factor!r:.60}")
    is_exact = activations is None and activation_scale is None
    creator = built_in_creator(w.plugin_name if is_exact else "W8A8MatmulPlugin")
    output_dtype = "" if output_dtype is None else dtype_name(output_dtype)
    key = creator, output_dtype, repr((alpha, beta, activations, activation_scale))
    known = _plugins.setdefault(w, {})
    if (plugin := known.get(key)) is None:
        _, fields = w.plugin_for(activations, activation_scale)
        settings = {"alpha": alpha, "beta": beta, "output_dtype": output_dtype}
        settings |= {name: x for name, x in fields.items() if name.startswith("activation_")}
        plugin = add_clone(known, key, creator, settings, lambda: fields)
    return plugin


@traceable
def _input_order(w: QuantizedWeight) -> Any:
    """Its own array or None, except that `torch.compile` makes the array a tensor."""
    return w.input_order


def _gathered(x: Any, w: QuantizedWeight, order: Any) -> Any:
    """`x` with its last axis in the order of the weight's columns."""
    is_compiled = not isinstance(order, np.ndarray)
    library = "torch" if is_compiled else library_of(x)
    if library not in ("numpy", "cupy", "torch") or tuple(x.shape[-1:]) != w.shape[1:]:
        raise ferrule.ArgumentError(
            "a weight with an `input_order` takes a NumPy, CuPy or PyTorch array whose last axis "
            f"is {w.shape[1]}, but x is a {type(x).__name__} of shape {getattr(x, 'shape', '?')}"
        )
    if is_compiled:
        return x.index_select(-1, order.to(x.device))
    module = sys.modules[library]
    if is_intercepted([x]):  # A tracer's tensor must not outlive its trace.
        return x.index_select(-1, module.tensor(np.array(order), device=x.device))
    orders = _orders.setdefault(w, {})
    if (place := (library, str(x.device))) not in orders:
        if library == "torch":
            with module.inference_mode(False):  # Or no later call could have autograd on.
                orders[place] = module.tensor(np.array(order), device=x.device)
        else:
            orders[place] = module.asarray(order)
    return x.index_select(-1, orders[place]) if library == "torch" else x.take(orders[place], -1)
