"""Replaces the linear layers of a whole model."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from ferrule.errors import ArgumentError, FileError, did_you_mean
from ferrule.files import PathLike
from ferrule.hosts.torch.linear import QuantizedLinear
from ferrule.hosts.torch.modules import to_tensor
from ferrule.quantization.checkpoints import Checkpoint
from ferrule.quantization.weights import QuantizedWeight, check_format


def quantize_model(
    model: Any,
    bits: int = 8,
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    exclude: Iterable[str] | str = (),
    int8_activations: bool = False,
) -> Any:
    """Turns each `nn.Linear` into a `QuantizedLinear`, in place, and returns the model.

    `exclude` has names from `model.named_modules()`, or patterns such as "*.gate". Excluding a
    module excludes all that is inside it.
    """
    check_format(bits, group_size)
    places = _linear_places(model)
    for pattern in [exclude] if isinstance(exclude, str) else list(exclude):
        names = [name for name, _ in model.named_modules(remove_duplicate=False)]
        if not (matches := fnmatch.filter(names, pattern)):
            raise ArgumentError(
                f"`exclude` has {pattern!r}, which matches no module of the model; "
                f"{did_you_mean(pattern, names) or 'see model.named_modules()'}"
            )
        inside = tuple(f"{name}." for name in matches)
        places = [each for each in places if not any(f"{n}.".startswith(inside) for n in each)]
    # Checked first, so that a bad weight does not leave the model half converted.
    for name, *_ in places:
        matrix = _matrix(model.get_submodule(name))
        if not matrix.is_meta and not all(x.isfinite() for x in matrix.detach().aminmax()):
            raise ArgumentError(f"the weight of `{name}` is not finite. Correct it, or exclude it")
    # One at a time, so that each float weight is freed before the next layer is made.
    for names in places:
        old = model.get_submodule(names[0])
        layer = QuantizedLinear._from_floats(_matrix(old), old.bias, bits, group_size, symmetric)
        layer.int8_activations = bool(int8_activations)
        _replace(model, names, layer)
    return model


def load_quantized(model: Any, path: PathLike) -> Any:
    """Fills a model from a GPTQ, AWQ or compressed-tensors checkpoint, and returns it.

    The checkpoint's quantized layers become `QuantizedLinear`, and its other tensors are copied.
    """
    checkpoint, layers = Checkpoint(path), {}
    places = {name: names for names in _linear_places(model) for name in names}
    for name in checkpoint.layers:
        if name not in places:
            raise FileError(
                f"{path} has the quantized layer `{name}`, but the model has no such linear "
                f"layer; {did_you_mean(name, places) or 'is it the right model?'}"
            )
        old, weight = model.get_submodule(name), checkpoint.weight(name, QuantizedWeight)
        if weight.shape != (shape := tuple(_matrix(old).shape)):
            raise FileError(f"`{name}` is {shape} in the model, but {weight.shape} in {path}")
        bias = checkpoint.bias(name)
        if bias is None and old.bias is not None:
            raise FileError(f"{path} has no bias for `{name}`, which has one in the model")
        # Some packers store a bias of zeros for a layer that has none.
        has_bias = bias is not None and (old.bias is not None or bias.any())
        offsets = to_tensor(bias).to(old.weight.dtype) if has_bias else None
        layers[name] = QuantizedLinear.from_weight(weight, offsets)

    state = model.state_dict(keep_vars=True)
    replaced = {alias for name in layers for alias in places[name]}
    wanted = {key: value for key, value in state.items() if key.rpartition(".")[0] not in replaced}
    found = {key: to_tensor(checkpoint.tensor(key)) for key in wanted if key in checkpoint}
    filled = {id(wanted[key]) for key in found}  # Tied weights are stored under one name.
    if missing := [key for key, value in wanted.items() if id(value) not in filled]:
        raise FileError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    for key, value in found.items():
        if value.shape != wanted[key].shape:
            raise FileError(
                f"`{key}` is {tuple(wanted[key].shape)} in the model, but {tuple(value.shape)} in "
                f"{path}"
            )
    unused = [k for k in checkpoint.names if k not in found and k.rpartition(".")[0] not in layers]
    if unused:
        warnings.warn(
            f"the model has no place for {len(unused)} tensors of {path}, such as {unused[0]}. Its "
            "results are wrong if they matter",
            stacklevel=2,
        )
    with torch.no_grad():
        for key, value in found.items():
            if (target := wanted[key]).is_meta:
                value = value.to(target.dtype)
                if isinstance(target, torch.nn.Parameter):
                    value = torch.nn.Parameter(value, target.requires_grad)
                torch.utils.swap_tensors(target, value)
            else:
                target.copy_(value)
    for name, layer in layers.items():
        weight = model.get_submodule(name).weight
        _replace(model, places[name], layer if weight.is_meta else layer.to(weight.device))
    return model


def _is_transposed(module: Any) -> bool:
    """GPT-2 and its relatives in `transformers` have a linear layer of their own."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _matrix(module: Any) -> Any:
    return module.weight.T if _is_transposed(module) else module.weight


def _linear_places(model: Any) -> list[list[str]]:
    """For each linear layer, all the names that it has. A subclass may do more, and is left."""
    if not isinstance(model, torch.nn.Module) or type(model) is torch.nn.Linear:
        raise ArgumentError(
            f"expected a module that holds linear layers, but got a {type(model).__name__}. For "
            "one layer, use QuantizedLinear.from_linear"
        )
    places: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if (type(module) is torch.nn.Linear or _is_transposed(module)) and _matrix(module).numel():
            places.setdefault(id(module), []).append(name)
    return list(places.values())


def _replace(model: Any, names: list[str], layer: QuantizedLinear) -> None:
    layer.train(model.get_submodule(names[0]).training)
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
