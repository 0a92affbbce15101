"""Fills a model from a quantized checkpoint. All is checked before anything is changed."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import torch

from ferrule.errors import ArgumentError, FileError, did_you_mean
from ferrule.files import PathLike
from ferrule.hosts.torch.float_layers import is_recomputed, matrix_of, obstacle
from ferrule.hosts.torch.linear import QuantizedLinear
from ferrule.hosts.torch.models import linear_places, replace
from ferrule.hosts.torch.modules import to_tensor
from ferrule.quantization.checkpoints import ACTIVATION_PARTS, Checkpoint
from ferrule.quantization.weights import QuantizedWeight

# Earlier versions of transformers saved these tables, which a model computes from its settings.
_COMPUTED = (".inv_freq", ".position_ids", ".masked_bias", ".attn.bias", ".attention.bias")


def load_quantized(model: Any, path: PathLike) -> Any:
    """Fills a model from a GPTQ, AWQ or compressed-tensors checkpoint, and returns it.

    The checkpoint's quantized layers become `QuantizedLinear`, and its other tensors are copied.
    """
    checkpoint = Checkpoint(path)
    places = {name: names for names in linear_places(model) for name in names}
    layers = {name: _read_layer(model, checkpoint, name, places) for name in checkpoint.layers}
    for name, layer in layers.items():
        twin = next(alias for alias in places[name] if alias in layers)
        if twin != name and not _hold_the_same(layer, layers[twin]):
            raise FileError(
                f"`{twin}` and `{name}` are one layer in the model, but differ in {path}"
            )
    replaced = {alias for name in layers for alias in places[name]}
    copies = _read_others(model, checkpoint, replaced)
    _check_unused(model, checkpoint, copies, layers)
    _check_nothing_is_left(model, replaced, {id(target) for target, _ in copies.values()})

    with torch.no_grad():
        for target, value in copies.values():
            if target.is_meta:
                value = value.to(target.dtype)
                if isinstance(target, torch.nn.Parameter):
                    value = torch.nn.Parameter(value, target.requires_grad)
                torch.utils.swap_tensors(target, value)
            else:
                target.copy_(value)
    for names, layer in {tuple(places[name]): layer for name, layer in layers.items()}.items():
        weight = model.get_submodule(names[0]).weight
        replace(model, list(names), layer if weight.is_meta else layer.to(weight.device))
    return model


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


def _hold_the_same(a: Any, b: Any) -> bool:
    one, other = a.state_dict(), b.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def _read_layer(
    model: Any, checkpoint: Checkpoint, name: str, linear: Collection[str]
) -> QuantizedLinear:
    path = checkpoint.path
    if name not in linear:
        raise FileError(
            f"{path} has the quantized layer `{name}`, but the model has no such linear "
            f"layer; {did_you_mean(name, linear) or 'is it the right model?'}"
        )
    old = model.get_submodule(name)
    if reason := "it is pruned or normalized" if is_recomputed(old) else obstacle(old):
        raise FileError(
            f"the quantized layer `{name}` of {path} cannot take the place of the model's, because "
            f"{reason}. Load into a plain nn.Linear, and add any hooks afterwards"
        )
    weight = checkpoint.weight(name, QuantizedWeight)
    if weight.shape != (shape := tuple(matrix_of(old).shape)):
        raise FileError(f"`{name}` is {shape} in the model, but {weight.shape} in {path}")
    bias = checkpoint.bias(name)
    if bias is None and old.bias is not None:
        raise FileError(f"{path} has no bias for `{name}`, which has one in the model")
    # Some packers store a bias of zeros for a layer that has none.
    has_bias = bias is not None and (old.bias is not None or bias.any())
    return QuantizedLinear.from_weight(
        weight, to_tensor(bias).to(old.weight.dtype) if has_bias else None
    )


def _read_others(
    model: Any, checkpoint: Checkpoint, replaced: set[str]
) -> dict[str, tuple[Any, Any]]:
    """By name, each of the model's tensors that the checkpoint has, and its value there."""
    path, state = checkpoint.path, model.state_dict(keep_vars=True)
    # A buffer that is not saved keeps what the model computed, unless it has no memory.
    blank = {key: b for key, b in model.named_buffers() if b.is_meta and key in checkpoint}
    wanted = {key: value for key, value in (state | blank).items() if _owner(key) not in replaced}
    found = {key: to_tensor(checkpoint.tensor(key)) for key in wanted if key in checkpoint}
    sources = {id(wanted[key]): key for key in found}  # Tied weights may be stored under one name.
    if missing := [key for key, value in wanted.items() if id(value) not in sources]:
        raise FileError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    for key, value in found.items():
        target = wanted[key]
        if value.shape != target.shape:
            raise FileError(
                f"`{key}` is {tuple(target.shape)} in the model, but {tuple(value.shape)} in {path}"
            )
        is_weight = isinstance(target, torch.nn.Parameter) and target.is_floating_point()
        if is_weight and not value.is_floating_point():
            raise FileError(f"`{key}` is {target.dtype} in the model, but {value.dtype} in {path}")
        twin = sources[id(target)]
        if twin != key and not torch.equal(value.to(target.dtype), found[twin].to(target.dtype)):
            raise FileError(f"`{key}` and `{twin}` are tied in the model, but differ in {path}")
    return {key: (wanted[key], value) for key, value in found.items()}


def _check_unused(
    model: Any, checkpoint: Checkpoint, used: Collection[str], layers: Collection[str]
) -> None:
    """A tensor may be left out only if it belongs to a whole part that the model does not have."""
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    blocks = {_owner(name) for name in layers} - {""}
    unused = [key for key in checkpoint.names if key not in used and _owner(key) not in layers]
    for key in unused:
        owner, _, last = key.rpartition(".")
        if key in buffers or last in ACTIVATION_PARTS or f".{key}".endswith(_COMPUTED):
            continue
        if last == "bias" and not checkpoint.tensor(key).any():
            continue
        home = owner
        while home not in modules:
            home = _owner(home)
        if home == owner or home in blocks or "scale" in last:
            raise FileError(
                f"{checkpoint.path} has the tensor `{key}`, which the model has no place for, and "
                "its results would be wrong without it. Give the model a module that applies it"
            )
    if unused:
        warnings.warn(
            f"the model has no place for {len(unused)} tensors of {checkpoint.path}, such as "
            f"{unused[0]}. Its results are wrong if they matter",
            stacklevel=3,
        )


def _check_nothing_is_left(model: Any, replaced: set[str], filled: set[int]) -> None:
    for name, module in model.named_modules():
        if name in replaced:
            continue
        parameters = dict(module.named_parameters(recurse=False))
        held = vars(module) | dict(module.named_buffers(recurse=False)) | parameters
        for key, value in held.items():
            if not isinstance(value, torch.Tensor) or id(value) in filled:
                continue
            key = f"{name}.{key}" if name else key
            if value.is_meta:
                raise ArgumentError(
                    f"`{key}` is on the `meta` device, and the checkpoint does not have it, since "
                    "a model computes it. Make the module that holds it on a real device"
                )
            if any(value is each for each in parameters.values()):
                raise ArgumentError(
                    f"`{key}` would not be loaded, because the model's `state_dict` hides or "
                    "copies it. Remove the hook that does so"
                )
