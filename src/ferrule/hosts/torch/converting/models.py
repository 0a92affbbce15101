"""Replaces the linear layers of a whole model."""

from __future__ import annotations

import fnmatch
import logging
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from ferrule.errors import ArgumentError, did_you_mean
from ferrule.hosts.torch.converting.float_experts import is_experts, layout_of, matrices_of
from ferrule.hosts.torch.converting.float_layers import is_linear, matrix_of, obstacle
from ferrule.hosts.torch.experts import QuantizedExperts, stacked_scheme
from ferrule.hosts.torch.linear import QuantizedLinear
from ferrule.hosts.torch.pretrained.saved import make_savable
from ferrule.quantization.activations import rounding_fields
from ferrule.quantization.formats import Block, Scheme, scheme_of

# A larger share of the weights, left in floats though not excluded, gets a warning.
_USUAL_SHARE = 0.1


def quantize_model(
    model: Any,
    bits: int = 8,
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    format: str | None = None,
    block: Block = None,
    clip: bool = False,
    calibration: Iterable[object] | None = None,
    activations: str | None = None,
    exclude: Iterable[str] | str = (),
    int8_activations: bool = False,
) -> Any:
    """Quantizes each `nn.Linear`, and transformers' experts, in place, and returns the model.

    `exclude` has names from `model.named_modules()`, or patterns such as "*.gate". Excluding a
    module excludes all that is inside it. A layer that does more than multiply is kept, and a
    warning names it. With `calibration`, batches of what the model takes, weights are rounded by
    GPTQ. A mapping is passed by keyword, and a tuple or list by position.
    """
    if format is None and activations == "fp8" and bits == 8:
        format = "fp8"
    rounding: dict[str, Any] = {"bits": bits, "group_size": group_size}
    rounding |= {"symmetric": bool(symmetric), "format": format, "block": block}
    scheme = scheme_of(**rounding)
    if scheme.format.float_type is not None and int8_activations:
        raise ArgumentError(f"int8_activations is for integer weights, not {format}")
    if activations is not None:
        rounding_fields(scheme, activations, None)  # It refuses a bad pairing.
    places, excluded = layer_places(model), _excluded(model, exclude)
    places = [names for names in places if not any(f"{n}.".startswith(excluded) for n in names)]
    reasons = {names[0]: _obstacle(model.get_submodule(names[0]), scheme) for names in places}
    kept = {name: reason for name, reason in reasons.items() if reason}
    places = [
        names
        for names in places
        if names[0] not in kept and _matrices(model.get_submodule(names[0]))[0].numel()
    ]
    # Checked first, so that a bad weight does not leave the model half converted.
    for name, *_ in places:
        for matrix in _matrices(model.get_submodule(name)):
            if not matrix.is_meta and not all(x.isfinite() for x in matrix.detach().aminmax()):
                raise ArgumentError(
                    f"the weight of `{name}` is not finite. Correct it, or exclude it"
                )
    # Before any change too, for those who make warnings errors.
    _report(model, {name for names in places for name in names}, kept, excluded)
    weights = {}
    if calibration is not None:
        from ferrule.hosts.torch.converting.calibration import (
            calibrate,  # Only this needs greenlet.
        )

        weights = calibrate(model, [name for name, *_ in places], scheme, calibration)
    # One at a time, so that each float weight is freed before the next layer is made.
    for names in places:
        old, calibrated = model.get_submodule(names[0]), weights.pop(names[0], None)
        if is_experts(old):
            replace(model, names, QuantizedExperts.from_floats(old, scheme, clip, calibrated))
            continue
        if calibrated:
            layer = QuantizedLinear.from_weight(calibrated[0], old.bias, device=old.weight.device)
        else:
            layer = QuantizedLinear._from_floats(matrix_of(old), old.bias, clip=clip, **rounding)
        layer.int8_activations = bool(int8_activations)
        replace(model, names, layer.round_activations(activations))
    make_savable(model)
    return model


def _obstacle(layer: torch.nn.Module, scheme: Scheme) -> str | None:
    if not is_experts(layer):
        return obstacle(layer)
    try:
        stacked_scheme(layout_of(layer), [scheme])
    except ArgumentError as error:
        return str(error)
    return None


def _matrices(layer: torch.nn.Module) -> tuple[torch.Tensor, ...]:
    return matrices_of(layer) if is_experts(layer) else (matrix_of(layer),)


def _excluded(model: Any, exclude: Iterable[str] | str) -> tuple[str, ...]:
    """The prefixes of the names of all that is inside the excluded modules."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    prefixes: list[str] = []
    for pattern in [exclude] if isinstance(exclude, str) else list(exclude):
        if not (matches := fnmatch.filter(names, pattern)):
            raise ArgumentError(
                f"`exclude` has {pattern!r}, which matches no module of the model; "
                f"{did_you_mean(pattern, names) or 'see model.named_modules()'}"
            )
        prefixes += [f"{name}." for name in matches]
    return tuple(prefixes)


def _report(
    model: Any, converted: set[str], kept: dict[str, str], excluded: tuple[str, ...]
) -> None:
    """Says what share of the weights stays in floats. Biases and other vectors are not counted."""
    layers = set(map(model.get_submodule, converted))
    earlier = (m for m in model.modules() if isinstance(m, QuantizedLinear))
    done = sum(matrix.numel() for m in layers for matrix in _matrices(m))
    done += sum(m.in_features * m.out_features for m in earlier)
    left: dict[int, tuple[int, str]] = {}
    chosen = set()
    for name, weight in model.named_parameters(remove_duplicate=False):
        is_left = name.rpartition(".")[0] not in converted
        if is_left and not torch.nn.parameter.is_lazy(weight) and weight.ndim > 1:
            left.setdefault(id(weight), (weight.numel(), name))
            if name.startswith(excluded):
                chosen.add(id(weight))
    count = sum(size for size, _ in left.values())
    total = max(count + done, 1)
    message = f"quantize_model left {count / total:.1%} of the weights alone"
    unasked = sorted((each for key, each in left.items() if key not in chosen), key=lambda x: -x[0])
    if unasked:
        message += f", such as {', '.join(f'`{name}`' for _, name in unasked[:3])}"
    for reason in dict.fromkeys(kept.values()):
        first, *others = (name for name in kept if kept[name] == reason)
        more = f" (as were {len(others)} more)" if others else ""
        message += f". `{first}` was kept{more}, because {reason}"
    if kept or sum(size for size, _ in unasked) > _USUAL_SHARE * total:
        warnings.warn(
            f"{message}. Name what should stay in `exclude` to silence this", stacklevel=3
        )
    else:
        logging.getLogger("ferrule").info(message)


def layer_places(model: Any) -> list[list[str]]:
    """For each linear layer and each module of experts, all the names that it has."""
    if not isinstance(model, torch.nn.Module) or type(model) is torch.nn.Linear:
        raise ArgumentError(
            f"expected a module that holds linear layers, but got a {type(model).__name__}. For "
            "one layer, use QuantizedLinear.from_linear"
        )
    places: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (is_linear(module) or is_experts(module)):
            places.setdefault(id(module), []).append(name)
    return list(places.values())


def replace(model: Any, names: list[str], layer: QuantizedLinear | QuantizedExperts) -> None:
    old = model.get_submodule(names[0])
    layer.train(old.training)
    layer.__dict__.update(
        {key: value for key, value in vars(old).items() if not hasattr(layer, key)}
    )
    if isinstance(layer, QuantizedLinear):
        layer._replaces = names[0], tuple(old.weight.shape), old.weight.dtype
    for name in names:
        *path, last = name.split(".")
        parent = model
        # The fused paths of these two read their layers' float weights, instead of calling them.
        for step in path:
            if isinstance(parent, torch.nn.TransformerEncoder):
                parent.use_nested_tensor = False
            parent = getattr(parent, step)
        if isinstance(parent, torch.nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        setattr(parent, last, layer)
