"""Which of a model's modules a checkpoint has quantized, and how each is read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ferrule.errors import FileError, did_you_mean
from ferrule.hosts.torch.embedding import give_codes
from ferrule.hosts.torch.float_layers import is_linear, is_recomputed, matrix_of, obstacle
from ferrule.hosts.torch.linear import QuantizedLinear
from ferrule.hosts.torch.models import replace
from ferrule.hosts.torch.modules import to_tensor
from ferrule.hosts.torch.pretrained.saved import recorded_formats
from ferrule.onnx_files.plugin_nodes import TACTIC
from ferrule.quantization.checkpoints.reading import Checkpoint
from ferrule.quantization.checkpoints.settings import OURS
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.quantization.formats import Scheme, scheme_of
from ferrule.quantization.weights import QuantizedWeight


class Replacement(NamedTuple):
    names: list[str]  # All that the module has in the model.
    sources: dict[str, Stored]  # The checkpoint's tensors that it accounts for.
    scheme: Scheme
    read: Callable[[], torch.nn.Module]


def install(model: torch.nn.Module, names: list[str], new: Any) -> None:
    old = model.get_submodule(names[0])
    if isinstance(old, torch.nn.Embedding):
        give_codes(old, names[0], new)
    else:
        replace(model, names, new if old.weight.is_meta else new.to(old.weight.device))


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
        stored = checkpoint.tensors
        part = next(
            (p for p in parts if all(f"{p}{name}.scales" in stored for name in formats)), ""
        )
        return [planner.saved(part + name, options) for name, options in formats.items()]
    found = [planner.foreign(name, name) for name in checkpoint.layers]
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
            if name and (is_linear(module) or isinstance(module, torch.nn.Embedding))
        }
        self._aliases: dict[int, list[str]] = {}
        for name, module in self._modules.items():
            self._aliases.setdefault(id(module), []).append(name)

    def _place(self, name: str) -> tuple[Any, tuple[int, ...]]:
        """The float module, and its [N, K]."""
        if name not in self._modules:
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
        stored, has_bias = self._tensors.get(f"{name}.bias"), getattr(old, "bias", None) is not None
        if stored is None:
            if has_bias:
                raise FileError(
                    f"{self._path} has no bias for `{name}`, which has one in the model"
                )
            return None
        if stored.shape != (rows,):
            raise FileError(f"`{name}.bias` is {stored.shape} in {self._path}, for {rows} rows")
        # Some packers store a bias of zeros for a layer that has none.
        if not (bias := stored.read()).any() and not has_bias:
            return None
        if isinstance(old, torch.nn.Embedding):
            raise FileError(f"{self._path} has a bias for the embedding `{name}`")
        return to_tensor(bias).to(old.weight.dtype)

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

    def tied_to_embeddings(self) -> Iterator[tuple[str, str]]:
        """Each module that has no weight of its own in the checkpoint, and its embedding."""
        layers = self._checkpoint.layers
        tables = {
            id(module.weight): name
            for name in layers
            if isinstance(module := self._modules[name], torch.nn.Embedding)
        }
        for names in self._aliases.values() if tables else ():
            is_stored = any(name in layers or f"{name}.weight" in self._tensors for name in names)
            if not is_stored and (table := tables.get(id(self._modules[names[0]].weight))):
                yield names[0], table

    def saved(self, name: str, options: dict[str, Any]) -> Replacement:
        """A layer that Ferrule saved, whose tensors are its `state_dict`."""
        (old, (rows, columns)), options = self._place(name), dict(options)
        bias, rounds_x = self._bias(name, old, rows), options.pop("int8_activations", False)
        rounding = options.pop("activations", None), options.pop("activation_scale", None)
        with self._checkpoint.blaming(name):
            blank = QuantizedLinear(columns, rows, bias=False, **options, device="meta")
            blank.round_activations(*rounding)
        blank.int8_activations = bool(rounds_x)
        parts = *blank.state_dict(), "format", "input_order", TACTIC
        keys = {part: f"{name}.{part}" for part in parts}
        if isinstance(old, torch.nn.Embedding):
            keys["weight"] = f"{name}.codes"
        is_reordered = keys["input_order"] in self._tensors
        self._check_embedding(name, blank.format.startswith("int") and not is_reordered)
        for key, wanted in blank.named_buffers():
            stored = self._tensors.get(keys[key])
            found = stored and (getattr(torch, stored.dtype.name), stored.shape)
            if found != (wanted.dtype, wanted.shape):
                raise FileError(
                    f"by the settings of {self._path}, `{keys[key]}` is {wanted.dtype} of shape "
                    f"{tuple(wanted.shape)}, but it is {found or 'missing'}"
                )
        present = {key: self._tensors[full] for key, full in keys.items() if full in self._tensors}

        def read() -> QuantizedLinear:
            state = {key: to_tensor(stored.read()) for key, stored in present.items()}
            try:
                blank.load_state_dict(state, assign=True)
            except RuntimeError as error:
                raise FileError(f"{self._path}: `{name}` cannot be read: {error}") from None
            blank.bias = bias
            return blank

        sources = {keys[key]: stored for key, stored in present.items()} | self._sources(name, ())
        return Replacement(self._aliases[id(old)], sources, scheme_of(**options), read)
