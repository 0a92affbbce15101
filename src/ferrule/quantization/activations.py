"""Which weights can meet 8-bit activations, and the fields of the plugin that multiplies them."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ferrule.errors import ArgumentError
from ferrule.quantization.formats import Scheme

_GROUP = 128
_FLOAT32 = np.finfo(np.float32)


def w8a8_fields(
    scheme: Scheme, rows: int, fields: Mapping[str, Any], activations: object, scale: object
) -> dict[str, Any]:
    """From the fields that the same weights have with exact activations."""
    shared = {name: fields[name] for name in ("weight", "scales", "in_features", "group_size")}
    shared |= {"out_features": rows, "group_rows": fields.get("group_rows", 1)}
    return shared | rounding_fields(scheme, activations, scale)


def rounding_fields(scheme: Scheme, activations: object, scale: object) -> dict[str, Any]:
    """Those that say how x is rounded."""
    if not (isinstance(activations, str) and activations in ("fp8", "int8")):
        raise ArgumentError(f"activations is 'fp8', 'int8' or None, not {activations!r:.60}")
    _check_weights(scheme, activations)
    if scale is None:
        scale = "group" if scheme.group_size else "token"
    is_stored = isinstance(scale, Real) and not isinstance(scale, bool)
    is_usable = is_stored and float(_FLOAT32.tiny) <= scale <= float(_FLOAT32.max)  # type: ignore[operator]
    if not is_usable and not (isinstance(scale, str) and scale in ("token", "group")):
        raise ArgumentError(
            f"activation_scale is 'token', 'group' or a positive, normal float32, not {scale!r:.60}"
        )
    return {
        "format": activations,
        "activation_group_size": _GROUP * (not is_stored and scale == "group"),
        "activation_scale": float(scale) if is_stored else 0.0,  # type: ignore[arg-type]
    }


def _check_weights(scheme: Scheme, activations: str) -> None:
    size, rows = scheme.group_size, scheme.group_rows or 1
    if scheme.format.name != activations:
        problem = f"{activations} weights, but these are {scheme.format.name}"
    elif not scheme.symmetric:
        problem = "weights without zero points"
    elif size and (size % _GROUP or rows % _GROUP):
        blocks = ", or for blocks that are multiples of 128 x 128" * (activations == "fp8")
        problem = (
            f"a scale for each row or the whole matrix{blocks}; not for {rows} x {size} weights"
        )
    else:
        return
    raise ArgumentError(
        f"{activations} activations need {problem}. Leave `activations` out to keep x exact"
    )
