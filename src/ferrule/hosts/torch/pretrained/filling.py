"""Fills a model from a quantized checkpoint.

Names, shapes and formats are checked before weights are read, and all is read before the model is
changed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ferrule.errors import ArgumentError, FileError
from ferrule.files import PathLike
from ferrule.hosts.torch.converting.float_experts import is_experts
from ferrule.hosts.torch.converting.float_layers import is_linear
from ferrule.hosts.torch.converting.models import layer_places
from ferrule.hosts.torch.modules import to_tensor
from ferrule.hosts.torch.pretrained.replacements import (
    Replacement,
    install,
    read_tensor,
    replaced_tensors,
    replacements,
)
from ferrule.hosts.torch.pretrained.saved import make_savable
from ferrule.quantization.activations import rounding_fields
from ferrule.quantization.checkpoints.layers import ACTIVATION_PARTS, Layer
from ferrule.quantization.checkpoints.reading import Checkpoint, owner
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.quantization.weights import QuantizedWeight

# Earlier versions of transformers saved these tables, which a model computes from its settings.
_COMPUTED = (".inv_freq", ".position_ids", ".masked_bias", ".attn.bias", ".attention.bias")


class Source(NamedTuple):
    """Of one of a model's tensors that is not quantized."""

    like: torch.Tensor  # On `meta`.
    read: Callable[[], torch.Tensor]

    @staticmethod
    def of(stored: Stored) -> Source:
        like = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype.name), device="meta")
        return Source(like, lambda: read_tensor(stored))


def load_quantized(model: Any, path: PathLike) -> Any:
    """Fills a model from a quantized checkpoint, and returns it.

    The checkpoint's quantized layers become `QuantizedLinear`, and its other tensors are copied.
    """
    checkpoint = Checkpoint(path)
    layer_places(model)  # It refuses what is not a model.
    fill(model, checkpoint, {}, iter)
    return model


def fill(
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    derived: Mapping[str, Source],
    progress: Callable[[list[Any]], Iterable[Any]],
    activations: str | None = None,
) -> None:
    """`derived` has the model's tensors that are computed from some of the checkpoint's."""
    derived = {**derived, **_take_routers(model, checkpoint)}
    planned = replacements(model, checkpoint)
    roundings = _activation_scales(model, checkpoint, planned, activations) if activations else {}
    replaced = {key for each in planned for key in replaced_tensors(model, each.names)}
    copies = _plan_copies(model, checkpoint, derived, replaced)
    used = {key for each in planned for key in each.sources} | copies.keys()
    blocks = {home for each in planned for name in each.names for home in (name, owner(name))} - {
        ""
    }
    _check_unused(model, checkpoint, used, blocks)
    _check_nothing_is_left(model, replaced, {id(target) for target, _ in copies.values()})

    # The largest first: reading one takes several times its size, for a moment.
    steps: list[tuple[int, Replacement | str]] = []
    steps += [(sum(x.nbytes for x in each.sources.values()), each) for each in planned]
    steps += [(source.like.nbytes, key) for key, (_, source) in copies.items()]
    steps.sort(key=lambda step: -step[0])
    modules: dict[tuple[str, ...], torch.nn.Module] = {}
    values: dict[int, tuple[str, torch.Tensor]] = {}
    for _, step in progress(steps):
        if isinstance(step, str):
            target, source = copies[step]
            value = source.read().to(target.dtype)
            twin, first = values.setdefault(id(target), (step, value))
            if twin != step and not torch.equal(first, value):
                raise FileError(
                    f"`{step}` and `{twin}` are tied in the model, but differ in {checkpoint.path}"
                )
            del value
        else:
            first = modules.setdefault(tuple(step.names), module := step.read())
            if first is not module and not _hold_the_same(first, module):
                raise FileError(
                    f"`{'` and `'.join(step.names)}` are one layer in the model, but differ in "
                    f"{checkpoint.path}"
                )

    for key, value in values.values():
        _assign(copies[key][0], value)
    for names, module in modules.items():
        # A layer that was saved with these activations keeps their scale.
        if names[0] in roundings and module.activations != activations:
            module.round_activations(activations, roundings[names[0]])
        install(model, list(names), module)
    make_savable(model)


def _take_routers(model: torch.nn.Module, checkpoint: Checkpoint) -> dict[str, Source]:
    """transformers' routers multiply by their own small `weight`, so they need it as floats."""
    routers = {
        f"{name}.{key}"
        for name, module in model.named_modules()
        if any(map(is_experts, module.children()))
        for key, child in module.named_children()
        if hasattr(child, "weight") and type(child) is not torch.nn.Linear
    } & checkpoint.layers.keys()

    def source(layer: Layer, name: str) -> Source:
        def read() -> torch.Tensor:
            with checkpoint.blaming(name):
                return to_tensor(layer.read(QuantizedWeight).dequantize())

        return Source(torch.empty(layer.shape, device="meta"), read)

    sources = {f"{name}.weight": source(checkpoint.layer(name), name) for name in routers}
    checkpoint.rename(lambda key: None if owner(key) in routers and key[-5:] != ".bias" else key)
    return sources


def _activation_scales(
    model: torch.nn.Module, checkpoint: Checkpoint, planned: list[Replacement], activations: str
) -> dict[str, float | None]:
    """For each linear layer whose weights take these activations, its stored scale, if any."""
    scales: dict[str, float | None] = {}
    problem = "it has no quantized linear layer"
    for name, scheme in ((each.names[0], each.scheme) for each in planned):
        if not is_linear(model.get_submodule(name)):
            continue
        try:
            rounding_fields(scheme, activations, None)
        except ArgumentError as error:
            problem = str(error)
            continue
        scales[name] = checkpoint.input_scale(name)
        with checkpoint.blaming(name):
            rounding_fields(scheme, activations, scales[name])
    if not scales:
        raise ArgumentError(f"no layer of {checkpoint.path} can round its activations: {problem}")
    return scales


def _assign(target: torch.Tensor, value: torch.Tensor) -> None:
    with torch.no_grad():
        if not target.is_meta:
            target.copy_(value)
        elif isinstance(target, torch.nn.Parameter):
            torch.utils.swap_tensors(target, torch.nn.Parameter(value, target.requires_grad))
        else:
            torch.utils.swap_tensors(target, value)


def _hold_the_same(a: torch.nn.Module, b: torch.nn.Module) -> bool:
    one, other = a.state_dict(), b.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def _plan_copies(
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    derived: Mapping[str, Source],
    replaced: set[str],
) -> dict[str, tuple[torch.Tensor, Source]]:
    """By name, each of the model's other tensors that the checkpoint has, and where it is."""
    path, stored, state = checkpoint.path, checkpoint.tensors, model.state_dict(keep_vars=True)
    # A buffer that is not saved keeps what the model computed, unless it has no memory.
    blank = {key: b for key, b in model.named_buffers() if b.is_meta and key in stored}
    wanted = {key: value for key, value in (state | blank).items() if key not in replaced}
    found = {key: Source.of(stored[key]) for key in wanted if key in stored}
    found |= {key: source for key, source in derived.items() if key in wanted}
    filled = {id(wanted[key]) for key in found}  # Tied weights may be stored under one name.
    if missing := [key for key, value in wanted.items() if id(value) not in filled]:
        raise FileError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    for key, (like, _) in found.items():
        target = wanted[key]
        if like.shape != target.shape:
            raise FileError(
                f"`{key}` is {tuple(target.shape)} in the model, but {tuple(like.shape)} in {path}"
            )
        is_weight = isinstance(target, torch.nn.Parameter) and target.is_floating_point()
        are_codes = not like.is_floating_point() or like.itemsize == 1
        if is_weight and are_codes and like.dtype != target.dtype:
            raise FileError(
                f"`{key}` is {target.dtype} in the model, but {like.dtype} in {path}, with no "
                "scales that Ferrule can apply"
            )
    return {key: (wanted[key], source) for key, source in found.items()}


def _check_unused(
    model: torch.nn.Module, checkpoint: Checkpoint, used: Collection[str], blocks: Collection[str]
) -> None:
    """A tensor may be left out only if it belongs to a whole part that the model does not have."""
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    unused = [key for key in checkpoint.tensors if key not in used]
    for key in unused:
        holder, _, last = key.rpartition(".")
        if key in buffers or last in ACTIVATION_PARTS or f".{key}".endswith(_COMPUTED):
            continue
        if last == "bias" and not checkpoint.tensors[key].read().any():
            continue
        home = holder
        while home not in modules:
            home = owner(home)
        if home == holder or home in blocks or "scale" in last:
            raise FileError(
                f"{checkpoint.path} has the tensor `{key}`, which the model has no place for, and "
                "its results would be wrong without it. Give the model a module that applies it"
            )
    if unused:
        warnings.warn(
            f"the model has no place for {len(unused)} tensors of {checkpoint.path}, such as "
            f"{unused[0]}. Its results are wrong if they matter",
            stacklevel=4,
        )


def _check_nothing_is_left(model: torch.nn.Module, replaced: set[str], filled: set[int]) -> None:
    for name, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        held = vars(module) | dict(module.named_buffers(recurse=False)) | parameters
        for key, value in held.items():
            key = f"{name}.{key}" if name else key
            if not isinstance(value, torch.Tensor) or id(value) in filled or key in replaced:
                continue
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
