"""Which of a model's modules a checkpoint has quantized, and how each is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ferrule.errors import FileError, did_you_mean
from ferrule.hosts.torch.converting.float_experts import is_experts, layout_of
from ferrule.hosts.torch.converting.float_layers import (
    is_linear,
    is_recomputed,
    matrix_of,
    obstacle,
)
from ferrule.hosts.torch.converting.models import replace
from ferrule.hosts.torch.embedding import give_codes
from ferrule.hosts.torch.experts import QuantizedExperts
from ferrule.hosts.torch.linear import OPTIONAL_STATE, QuantizedLinear
from ferrule.hosts.torch.pretrained.saved import recorded_formats
from ferrule.hosts.torch.pretrained.stacking import plan_experts
from ferrule.onnx_files.plugin_nodes import TACTIC
from ferrule.quantization.checkpoints.reading import Checkpoint, owner
from ferrule.quantization.checkpoints.settings import OURS
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.quantization.formats import Scheme, scheme_of
from ferrule.quantization.weights import QuantizedWeight


class Replacement(NamedTuple):
    names: list[str]  # All that the module has in the model.
    sources: dict[str, Stored]  # The checkpoint's tensors that it accounts for.
    scheme: Scheme
    read: Callable[[], torch.nn.Module]


def read_tensor(stored: Stored) -> torch.Tensor:
    """Without a second copy, which for an embedding can be most of a checkpoint."""
    with torch.inference_mode(False):
        tensor = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype.name), device="cpu")
        if tensor.numel():
            stored.read_into(tensor.view(-1).view(torch.uint8).numpy())
        return tensor


def install(model: torch.nn.Module, names: list[str], new: Any) -> None:
    old = model.get_submodule(names[0])
    if isinstance(old, torch.nn.Embedding):
        give_codes(old, names[0], new)
    else:
        weight = next(old.parameters())
        replace(model, names, new if weight.is_meta else new.to(weight.device))


def replaced_tensors(model: torch.nn.Module, names: list[str]) -> set[str]:
    """The names of the model's tensors that go with the module."""
    old = model.get_submodule(names[0])
    own = ["weight"] if isinstance(old, torch.nn.Embedding) else dict(old.named_parameters())
    return {f"{name}.{key}" for name in names for key in own}


def replacements(model: torch.nn.Module, checkpoint: Checkpoint) -> list[Replacement]:
    """Refuses whatever cannot be loaded, and reads no codes."""
    planner = _Planner(model, checkpoint)
    if checkpoint.settings.method == OURS:
        formats = recorded_formats(checkpoint)
        # Only a part may have been converted, such as the model without its head.
        parts = (f"{name}." if name else "" for name, _ in model.named_modules())
        scaled = (key for key in checkpoint.tensors if key.endswith(".scales"))
        stored = {home for key in scaled for home in (owner(key), owner(owner(key)))}
        part = next((p for p in parts if all(p + name in stored for name in formats)), "")
        return [planner.saved(part + name, options) for name, options in formats.items()]
    found, experts = [], defaultdict(list)
    for name in checkpoint.layers:
        if planner.has_experts(home := owner(owner(name))):
            experts[home].append(name)
        else:
            found.append(planner.foreign(name, name))
    found += [planner.foreign_experts(*each) for each in experts.items()]
    return found + [planner.foreign(*each) for each in planner.tied_to_embeddings()]


class _Planner:
    def __init__(self, model: torch.nn.Module, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._path, self._tensors = (
            checkpoint,
            checkpoint.path,
            checkpoint.tensors,
        )
        self._modules = {
            name: module
            for name, module in model.named_modules(remove_duplicate=False)
            if name
            and (is_linear(module) or is_experts(module) or isinstance(module, torch.nn.Embedding))
        }
        self._aliases: dict[int, list[str]] = {}
        for name, module in self._modules.items():
            self._aliases.setdefault(id(module), []).append(name)

    def has_experts(self, name: str) -> bool:
        return name in self._modules and is_experts(self._modules[name])

    def _place(self, name: str) -> tuple[Any, tuple[int, ...]]:
        """The float module, and its [N, K]."""
        if name not in self._modules or self.has_experts(name):
            raise FileError(
                f"{self._path} has the quantized layer `{name}`, but the model has no such linear "
                f"layer; {did_you_mean(name, self._modules) or 'is it the right model?'}"
            )
        old = self._modules[name]
        if isinstance(old, torch.nn.Embedding):
            reason = None if old.max_norm is None else "it has a `max_norm`"
        else:
            reason = obstacle(old)
        if reason := "it is pruned or normalized" if is_recomputed(old) else reason:
            raise FileError(
                f"the quantized layer `{name}` of {self._path} cannot take the place of the "
                f"model's, because {reason}. Load into a plain layer, and add any hooks afterwards"
            )
        return old, tuple(matrix_of(old).shape)

    def _bias(self, name: str, old: Any, rows: int) -> torch.Tensor | None:
        with self._checkpoint.blaming(name):
            stored = self._checkpoint.bias(name, rows, getattr(old, "bias", None) is not None)
        return stored and read_tensor(stored).to(old.weight.dtype)

    def _sources(self, name: str, parts: Iterable[str]) -> dict[str, Stored]:
        keys = (f"{name}.{part}" for part in (*parts, "bias"))
        return {key: self._tensors[key] for key in keys if key in self._tensors}

    def _check_embedding(self, name: str, is_plain_integers: bool) -> None:
        if isinstance(self._modules[name], torch.nn.Embedding) and not is_plain_integers:
            raise FileError(
                f"the embedding `{name}` of {self._path} is not supported: its codes must be "
                "integers, without act-order"
            )

    def foreign(self, name: str, source: str) -> Replacement:
        """The module `name`, with the weights of another library's layer `source`."""
        (old, shape), layer = self._place(name), self._checkpoint.layer(source)
        if layer.shape != shape:
            raise FileError(f"`{name}` is {shape} in the model, but {layer.shape} in {self._path}")
        self._check_embedding(name, not (layer.scheme.format.float_type or layer.is_reordered))
        bias, weight = self._bias(name, old, shape[0]), partial(self._checkpoint.weight, source)
        return Replacement(
            self._aliases[id(old)],
            self._sources(source, self._checkpoint.layers[source]) | self._sources(name, ()),
            layer.scheme,
            lambda: QuantizedLinear.from_weight(weight(QuantizedWeight), bias),
        )

    def foreign_experts(self, name: str, layers: list[str]) -> Replacement:
        old, checkpoint = self._modules[name], self._checkpoint
        with checkpoint.blaming(name):
            scheme, read = plan_experts(
                checkpoint, name, layout_of(old), layers, old.down_proj.dtype
            )
        sources = {
            f"{layer}.{part}": stored
            for layer in layers
            for part, stored in checkpoint.layers[layer].items()
        }
        return Replacement(self._aliases[id(old)], sources, scheme, read)

    def tied_to_embeddings(self) -> Iterator[tuple[str, str]]:
        """Each module that has no weight of its own in the checkpoint, and its embedding."""
        layers = self._checkpoint.layers
        tables = {
            id(module.weight): name
            for name in layers
            if isinstance(module := self._modules.get(name), torch.nn.Embedding)
        }
        for names in self._aliases.values() if tables else ():
            is_stored = any(name in layers or f"{name}.weight" in self._tensors for name in names)
            weight = getattr(self._modules[names[0]], "weight", None)
            if not is_stored and (table := tables.get(id(weight))):
                yield names[0], table

    def saved(self, name: str, options: dict[str, Any]) -> Replacement:
        """A module that Ferrule saved, whose tensors are its `state_dict`."""
        options = dict(options)
        rounds_x = bool(options.pop("int8_activations", False))
        rounding = options.pop("activations", None), options.pop("activation_scale", None)
        blank: QuantizedExperts | QuantizedLinear
        with self._checkpoint.blaming(name):
            scheme = scheme_of(**options)
            if self.has_experts(name):
                old = self._modules[name]
                dtype = old.down_proj.dtype
                extras = [
                    f"{stack}.{key}"
                    for stack in ("gate_up", "down")
                    for key in ("format", "global_divisor")
                ]
                blank = QuantizedExperts(layout_of(old), [scheme], dtype, "meta")
            else:
                (old, (rows, columns)), extras = self._place(name), [*OPTIONAL_STATE]
                dtype, has_bias = old.weight.dtype, self._bias(name, old, rows) is not None
                blank = QuantizedLinear(columns, rows, has_bias, **options, device="meta")
                blank.round_activations(*rounding).int8_activations = rounds_x
        keys = {part: f"{name}.{part}" for part in (*blank.state_dict(), *extras, TACTIC)}
        if isinstance(old, torch.nn.Embedding):
            keys["weight"] = f"{name}.codes"
            is_reordered = keys["input_order"] in self._tensors
            self._check_embedding(name, not (scheme.format.float_type or is_reordered))
        for key, wanted in blank.named_buffers():
            stored = self._tensors.get(keys[key])
            found = stored and (getattr(torch, stored.dtype.name), stored.shape)
            if not found or found != (found[0] if "bias" in key else wanted.dtype, wanted.shape):
                raise FileError(
                    f"by the settings of {self._path}, `{keys[key]}` is {wanted.dtype} of shape "
                    f"{tuple(wanted.shape)}, but it is {found or 'missing'}"
                )
        present = {key: self._tensors[full] for key, full in keys.items() if full in self._tensors}

        def read() -> torch.nn.Module:
            state = {key: read_tensor(stored) for key, stored in present.items()}
            try:
                blank.load_state_dict(state, assign=True)
            except RuntimeError as error:
                raise FileError(f"{self._path}: `{name}` cannot be read: {error}") from None
            return blank.to(dtype)

        sources = {keys[key]: stored for key, stored in present.items()} | self._sources(name, ())
        return Replacement(self._aliases[id(old)], sources, scheme, read)
